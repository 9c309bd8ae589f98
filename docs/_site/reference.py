"""The generated reference: a page for each public name, and every command's options."""

import inspect
import re
import shutil
from collections.abc import Iterator
from typing import Any

import typer
from sphinx.application import Sphinx

import shapeprobe as sp
from shapeprobe.cli.app import app as command_line

CLASSES = [name for name in sp.__all__ if inspect.isclass(getattr(sp, name))]
FUNCTIONS = [name for name in sp.__all__ if inspect.isfunction(getattr(sp, name))]
MODULES = ["shapes", "testing", "toolkit"]


def write_pages(app: Sphinx) -> None:
    folder = app.srcdir / "reference"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    every_member = "\n   :members:\n   :undoc-members:\n   :inherited-members:"
    directives = {
        **{name: f"autofunction:: shapeprobe.{name}" for name in FUNCTIONS},
        **{name: f"autoclass:: shapeprobe.{name}{every_member}" for name in CLASSES},
        **{name: f"automodule:: shapeprobe.{name}\n   :members:" for name in MODULES},
    }
    for name, directive in directives.items():
        page = f"{name}\n{'=' * len(name)}\n\n.. {directive}\n"
        (folder / f"{page_name(name)}.rst").write_text(page, encoding="utf-8")


def page_name(name: str) -> str:
    # Monitor and monitor would be one file on Windows and macOS.
    return f"class-{name}" if name in CLASSES else name


def names() -> str:
    sections = []
    for title, group in (("Functions", FUNCTIONS), ("Classes", CLASSES), ("Modules", MODULES)):
        summaries = "".join(f"   ~shapeprobe.{name}\n" for name in group)
        pages = "".join(f"   reference/{page_name(name)}\n" for name in group)
        body = f".. autosummary::\n   :nosignatures:\n\n{summaries}\n.. toctree::\n   :hidden:\n\n{pages}"
        sections.append(f"## {title}\n\n```{{eval-rst}}\n{body}```\n")
    return "\n".join(sections)


def as_text(words: str) -> str:
    """Help is plain text, so nothing in it may be read as Markdown."""
    return re.sub(r"([\\`*_<\[|])", r"\\\1", words)


def commands(command: Any, context: typer.Context, depth: int = 2) -> Iterator[str]:
    for name, child in getattr(command, "commands", {}).items():
        inner = typer.Context(child, parent=context, info_name=name)
        yield f"{'#' * depth} {inner.command_path.removeprefix('shapeprobe ')}\n\n{as_text(child.help)}\n"
        yield f"```\n{inner.command_path} {' '.join(child.collect_usage_pieces(inner))}\n```\n"
        if records := [record for option in child.params if (record := option.get_help_record(inner))]:
            rows = [f"| `{usage.replace('|', ',')}` | {as_text(meaning)} |\n" for usage, meaning in records]
            yield "| Option | Meaning |\n| --- | --- |\n" + "".join(rows)
        yield from commands(child, inner, depth + 1)


def append_generated(app: Sphinx, name: str, source: list[str]) -> None:
    if name == "api":
        source[0] += "\n" + names()
    elif name == "commands":
        root = typer.main.get_command(command_line)
        source[0] += "\n" + "\n".join(commands(root, typer.Context(root, info_name="shapeprobe")))


def skip_foreign(app: Sphinx, what: str, name: str, member: object, skip: bool, options: object) -> bool:
    """Leave out what a class inherits from the standard library or scikit-learn."""
    defined = getattr(member, "fget", member)
    return skip or not (getattr(defined, "__module__", None) or "").startswith("shapeprobe")


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", write_pages)
    app.connect("source-read", append_generated)
    app.connect("autodoc-skip-member", skip_foreign)
