"""``track``: running one audit on each of several checkpoints."""

import gc
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from shapeprobe.auditing.audit import audit
from shapeprobe.auditing.report import Timeline
from shapeprobe.auditing.results import TrackedCell, TrackedCheckpoint
from shapeprobe.auditing.resuming import (
    ResumeCache,
    compute_model_key,
    compute_resume_key,
    deserialise_split,
    serialise_split,
)
from shapeprobe.core.errors import InputError
from shapeprobe.core.export import to_json
from shapeprobe.core.files import TRACK, PathLike, check_directory, collect_paths
from shapeprobe.core.files.local_paths import strip_directories
from shapeprobe.core.policy import Policy
from shapeprobe.data.readers.tables import Table
from shapeprobe.runtime.model import Model, ModelSource, load

Checkpoints = Mapping[Any, ModelSource] | Iterable[ModelSource | tuple[Any, ModelSource]]

_DEFAULT_CHECKPOINT_COUNT = 100
#: These options do not affect the result, so the resume key excludes them.
_UNKEYED_OPTIONS = ("cache", "n_jobs", "ray", "show_progress")


def track(
    models: Checkpoints,
    data: Table | Sequence[Table],
    *,
    out: PathLike | None = None,
    count: int | None = None,
    **keywords: Any,
) -> Timeline:
    """Audit each checkpoint on one split, holding one model in memory at a time.

    Parameters
    ----------
    models : iterable or mapping
        In order: directories, Hub names with ``@revision``, or modules, each optionally as ``(name, model)``. A
        generator may repeatedly yield the module that it is training. A checkpoint whose audit fails, for example on
        NaN, is marked with its ``error``, and the others are still reported.
    data : table or path
        The inputs and the labels, passed to ``audit``.
    out : path, optional
        The output directory. An interrupted call resumes from its last checkpoint when it is repeated.
    count : int, optional
        How many checkpoints a generator will yield; by default 100. The false discovery rate is controlled over
        all cells of all checkpoints.
    **keywords
        Passed to ``audit``. Activations are not cached unless ``cache=True``.

    Returns
    -------
    Timeline

    Examples
    --------
    >>> import torch
    >>> models = {"early": torch.nn.Sequential(torch.nn.Tanh()), "late": torch.nn.Sequential(torch.nn.SELU())}
    >>> x = acts["layer"][:400]
    >>> sp.track(models, {"east": x[:, 0] > 0}, inputs=x, sites="0", causal="none").first("east")
    'early'
    """
    if isinstance(models, str | Path | nn.Module | Model):
        raise InputError(f"models must be a list of models, not one {type(models).__name__}; for one model, use audit")
    count = len(models) if isinstance(models, Sized) else _DEFAULT_CHECKPOINT_COUNT if count is None else count
    if count < 1:
        raise InputError(f"there are no checkpoints to track: the checkpoint count is {count}")
    # Validate all model names before auditing any checkpoint.
    model_paths = (
        [source for _, source in _name_checkpoints(models) if isinstance(source, str | Path)]
        if isinstance(models, Sized)
        else []
    )
    for path in model_paths:
        load(path)
    sources = collect_paths(model_paths, data, *(keywords.get(name) for name in ("test", "head", "names")))
    if out is not None:
        check_directory(out, TRACK, inputs=sources)
    policy = keywords.get("policy") or Policy()
    corrected_policy = replace(policy, false_discovery_rate=policy.false_discovery_rate / count)
    keywords = {"cache": False} | keywords | {"policy": corrected_policy}
    request_key = (
        None
        if out is None
        else compute_resume_key(data, {k: v for k, v in keywords.items() if k not in _UNKEYED_OPTIONS})
    )
    resume_cache, checkpoints, cells = ResumeCache(out), list[TrackedCheckpoint](), list[TrackedCell]()
    # enumerate would keep a reference to each model while the next one is built.
    for name, source in _name_checkpoints(models):
        try:
            result, resumed = _audit_checkpoint(
                len(checkpoints), source, data, keywords, request_key, resume_cache, not cells
            )
        except InputError as error:
            # Until one checkpoint has passed, an error about anything but NaN is one in the data or the arguments.
            if not cells and "NaN" not in str(error):
                raise InputError(f"checkpoint {name}: {error}") from error
            reason = str(error).replace(str(source), name) if isinstance(source, str | Path) else str(error)
            reason = " ".join(map(strip_directories, reason.split())).rstrip(".")
            result = {"model": {"model_accuracy": None, "causal_skipped": None, "error": reason}, "findings": []}
            resumed = False
        if result["findings"] and not cells:
            keywords["folds"] = deserialise_split(result["split"])
            request_key = request_key and compute_resume_key(request_key, json.dumps(result["split"]))
        checkpoints.append(TrackedCheckpoint(name=name, **result["model"], resumed=resumed))
        cells += [TrackedCell.from_finding(name, finding) for finding in result["findings"]]
        del source
    if not checkpoints:
        raise InputError("models yielded no checkpoints to track")
    if not cells:
        raise InputError(f"no checkpoint could be audited; checkpoint {checkpoints[0].name}: {checkpoints[0].error}")
    timeline = Timeline(checkpoints, cells, count, sources)
    if out is not None:
        timeline.save(out)
        resume_cache.clear_results()
    return timeline


def _name_checkpoints(models: Checkpoints) -> Iterator[tuple[str, ModelSource]]:
    """Yield each checkpoint of ``models`` with a unique name."""
    names: list[str] = []
    paths = {str(entry) for entry in models if isinstance(entry, str | Path)} if isinstance(models, Sequence) else ()
    # Of local paths, only as many trailing components are kept as tell them apart.
    component_count = next(
        (count for count in (1, 2, 3) if len({strip_directories(path, count) for path in paths}) == len(paths)), 1
    )
    for entry in models.items() if isinstance(models, Mapping) else models:
        if isinstance(entry, str | Path):
            entry = strip_directories(str(entry), component_count), entry
        name, source = entry if isinstance(entry, tuple) else (len(names), entry)
        names.append(f"{name} ({len(names)})" if str(name) in names else str(name))
        yield names[-1], source
        # The next model may be built as soon as the iterator advances.
        del entry, source
        gc.collect()


def _check_parameters(model: Model) -> None:
    """Raise ``InputError`` if a weight is NaN, which causes obscure errors or silently invalidates interventions."""
    for name, parameter in model.body.module.named_parameters() if model.is_loaded else ():
        if not parameter.is_meta and parameter.isnan().any():
            raise InputError(f"its parameter {name} holds NaN")


def _audit_checkpoint(
    index: int,
    source: ModelSource,
    data: Table | Sequence[Table],
    keywords: Mapping[str, Any],
    request_key: str | None,
    resume_cache: ResumeCache,
    needs_split: bool,
) -> tuple[Any, bool]:
    """Return the audit as JSON values, with no reference to the model, and whether it was loaded from the cache."""
    load_options = {name: keywords[name] for name in ("head", "activation", "tokenizer", "device") if name in keywords}
    model = load(source, **load_options)
    initial_key = request_key and compute_model_key(model)
    if result := resume_cache.load_result(index, initial_key and compute_resume_key(request_key, initial_key)):
        return result, True
    try:
        findings = audit(model, data, **keywords)
    except Exception:
        _check_parameters(model)
        raise
    _check_parameters(model)
    summary = findings.summary
    result = {
        "model": {"model_accuracy": summary.model_accuracy, "causal_skipped": summary.causal_skipped},
        "findings": [TrackedCell.from_finding("", finding).to_dict() for finding in findings],
        "split": serialise_split(summary.folds) if needs_split and summary.folds else None,
    }
    result = json.loads(to_json(result))
    # A revision that was downloaded just now had no cache key before the audit.
    model_key = (
        initial_key or (request_key and model.is_pretrained and compute_model_key(load(source, **load_options))) or None
    )
    resume_cache.save_result(index, model_key and compute_resume_key(request_key, model_key), result)
    return result, False
