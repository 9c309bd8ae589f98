"""Capturing the chunks of a store on a Ray cluster. Workers compute activations, and only the caller writes them."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.cluster import run_on_cluster
from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import pick_device
from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model

SiteArrays = dict[str, NDArray[np.float32]]


@dataclass(frozen=True, eq=False)
class _CaptureRequest:
    key: str
    model: Model
    identity: dict[str, str] | None
    inputs: ModelInputs
    patterns: list[str]


# Per-worker cache of the prepared job, so that the model is loaded once for all chunks.
_prepared_jobs: dict[str, CaptureJob] = {}


def _run_part(request: _CaptureRequest, rows: range) -> SiteArrays:
    if request.key not in _prepared_jobs:
        _prepared_jobs.clear()
        # Ray exposes to a worker only its assigned GPU, if any.
        model = replace(request.model, device=pick_device(None))
        if model.is_pretrained and model.identity(load=True) != request.identity:
            raise InputError(f"the revision of {request.model.name} on a worker differs from the local revision")
        _prepared_jobs[request.key] = CaptureJob.prepare(model.body, request.inputs, request.patterns)
    return _prepared_jobs[request.key].capture_deduplicated(rows)


def capture_parts(
    address: str, model: Model, inputs: ModelInputs, patterns: list[str], parts: list[range]
) -> Iterator[tuple[range, SiteArrays]]:
    """Capture each row range in ``parts`` on the Ray cluster at ``address``, and yield it with its activations."""
    # The copy is serialized without loaded weights. Workers use the local dtype, which the store records.
    worker_model = replace(model, head=None, dtype=model.body.dtype if model.is_pretrained else model.dtype)
    request = _CaptureRequest(uuid.uuid4().hex, worker_model, model.identity(load=True), inputs, patterns)
    # A module that the caller passed is deserialized on its original device type.
    allows_any_device = isinstance(model.source, str) and not model.device_is_named
    gpu = None if allows_any_device else model.body.device.type == "cuda"
    return run_on_cluster(address, _run_part, request, parts, gpu=gpu)
