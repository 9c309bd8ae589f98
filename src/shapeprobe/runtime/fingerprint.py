"""Identifying a model by its activations, whether it is loaded from the Hub, a directory or a user's module."""

import torch
from torch import Tensor

from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.hooks import HookPoint
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network

#: Saved monitors store activations on this text, so it is part of their file format.
FINGERPRINT_TEXT = "the quick reply was short, and the next one ran on"
# Half precision changes a token's activations by about 1%.
_RELATIVE_TOLERANCE = 0.08


def compute_fingerprint(network: Network, site: str) -> tuple[Tensor, HookPoint]:
    """Return the ``[tokens, width]`` activations of ``site`` on ``FINGERPRINT_TEXT``, and its hook point."""
    job = CaptureJob.prepare(network, ModelInputs.from_values(FINGERPRINT_TEXT, "tokens", truncate="end"), [site])
    return torch.from_numpy(job.capture_rows([0])[site]), job.sites[site].hook_point


def is_same_model(expected: Tensor, actual: Tensor) -> bool:
    """Whether the fingerprints ``expected`` and ``actual`` agree to within ``_RELATIVE_TOLERANCE``."""
    if expected.shape != actual.shape:
        return False
    # The error is relative to the deviation between tokens, since a large common component would mask any change.
    deviation = (expected - expected.median(0).values).norm(dim=1).median()
    return bool((expected - actual).norm(dim=1).median() <= _RELATIVE_TOLERANCE * deviation)
