"""Everything public is documented and typed, and the examples in docstrings run.

An example may use ``sp``, ``np``, ``acts`` and ``labels``. A method's example continues that of its class.
"""

import doctest
import importlib
import inspect
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import shapeprobe as sp
from shapeprobe.testing import check_shape

SOURCE = Path(sp.__file__).parent
ACTS = {"layer": np.random.default_rng(0).standard_normal((2000, 8))}
LABELS = {"inside": abs(ACTS["layer"][:, 0]) < 0.7}


def list_parameters(value):
    if inspect.ismodule(value) or (inspect.isclass(value) and issubclass(value, dict | Exception)):
        return []
    return [name for name in inspect.signature(value).parameters if name != "self"]


def collect_public_api():
    """Map qualified names to each public object and each public method that takes arguments."""
    values = [*(getattr(sp, name) for name in sp.__all__), check_shape]
    for kind in [kind for value in values if inspect.isclass(value) for kind in value.__mro__]:
        if kind.__module__.startswith("shapeprobe."):
            members = [getattr(kind, name) for name in vars(kind) if name == "__call__" or not name.startswith("_")]
            methods = [member for member in members if inspect.isroutine(member) and callable(member)]
            values += [m for m in methods if m.__module__.startswith("shapeprobe.") and list_parameters(m)]
    return {v.__name__ if inspect.ismodule(v) else f"{v.__module__}.{v.__qualname__}": v for v in values}


PUBLIC = collect_public_api()
DOCTEST_MODULES = [
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def list_docstring_errors(value):
    summary, *rest = re.split(r"^(\w+)\n-{3,}\n", inspect.cleandoc(value.__doc__ or ""), flags=re.MULTILINE)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    entries = sections.get("Parameters", "") + sections.get("Attributes", "")
    listed = re.findall(r"\w+", " ".join(re.findall(r"^\S[^:\n]*", entries, re.MULTILINE)))
    errors = [f"does not list {name}" for name in list_parameters(value) if name not in listed]
    if not summary.strip():
        errors.append("has no summary")
    if inspect.isroutine(value) and inspect.signature(value).return_annotation and "Returns" not in sections:
        errors.append("has no Returns")
    if ">>> " not in sections.get("Examples", ""):
        errors.append("has no Examples")
    return errors


def test_public_docstrings_have_parameters_returns_and_examples():
    assert {"shapeprobe.probing.explain.explain", "shapeprobe.shapes.fitted.FittedShape.write"} < set(PUBLIC)
    assert [f"{name} {error}" for name, value in PUBLIC.items() for error in list_docstring_errors(value)] == []


def test_summary_only_docstring_is_rejected():
    def double(x: int) -> int:
        """Twice x."""

    assert list_docstring_errors(double) == ["does not list x", "has no Returns", "has no Examples"]


@pytest.fixture(scope="module")
def explain_once():
    """Return an ``explain`` that caches the call that many examples share. Its result is immutable."""
    explain = sp.explain
    explain_default = cache(lambda: explain(ACTS, LABELS))

    def explain_cached(acts, labels, **keywords):
        return (
            explain_default()
            if acts is ACTS and labels is LABELS and not keywords
            else explain(acts, labels, **keywords)
        )

    return explain_cached


@pytest.mark.parametrize("name", DOCTEST_MODULES)
def test_module_doctests_pass(name, tmp_path, monkeypatch, explain_once):
    monkeypatch.setattr(sp, "explain", explain_once)
    module, report, namespaces = importlib.import_module(name), [], {}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    # Sorted by name, so a class comes before its methods.
    for test in doctest.DocTestFinder().find(module):
        for example in test.examples:
            compile(example.source, test.name, "single")  # Skipped examples must also compile.
        (tmp_path / test.name).mkdir()
        monkeypatch.chdir(tmp_path / test.name)
        owner = test.name.rpartition(".")[0]
        test.globs = {} if test.name in PUBLIC else dict(vars(module))
        test.globs |= {"sp": sp, "np": np, "acts": ACTS, "labels": LABELS}
        test.globs |= {} if owner == name else namespaces.get(owner, {})
        runner.run(test, out=report.append, clear_globs=False)
        namespaces[test.name] = test.globs
    assert not report, "".join(report)


def test_mypy_resolves_public_types(tmp_path, monkeypatch):
    from mypy import api

    program = """
import shapeprobe as sp
finding = sp.explain("acts.npz", "labels.csv", seed=1)[0]
reveal_type(finding.accuracy)
reveal_type(sp.analogy("gpt2", "man", "king", "woman")["answer"])
sp.explain("acts.npz", "labels.csv", seed="one")
"""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MYPYPATH", str(SOURCE.parent))
    # Reading PyTorch's own types too would take a minute.
    flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"]
    output = api.run([*flags, "-c", program])[0]
    assert re.findall(r'Revealed type is "(?:builtins\.)?(.*)"', output) == ["float", "str"]
    assert re.findall(r":(\d+): error.*\[(.*)\]", output) == [("6", "arg-type")]
