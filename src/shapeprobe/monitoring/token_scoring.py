"""Running a model and scoring each token of one site, without keeping the activations."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.progress import progress
from shapeprobe.monitoring.probe.scorer import SequenceScorer
from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network

_MAX_CHUNK_ELEMENTS = 1 << 25


def iterate_activations(job: CaptureJob, site: str, description: str, show_progress: bool) -> Iterator[Tensor]:
    """Yield the activations of ``site`` for consecutive ranges of the job's inputs."""
    boundaries = (np.flatnonzero(np.diff(job.ends * job.widths[site] // _MAX_CHUNK_ELEMENTS)) + 1).tolist()
    with progress(description, len(job.ends), show=show_progress) as advance:
        for rows in map(range, [0, *boundaries], [*boundaries, len(job.ends)]):
            yield torch.from_numpy(job.capture_deduplicated(rows, advance=advance)[site])


def compute_token_values(
    network: Network, inputs: ModelInputs, site: str, scorer: SequenceScorer, show_progress: bool
) -> tuple[Tensor, NDArray[np.int32]]:
    """Return the value of each token that ``inputs`` selects, ``[token_count]``, and the index of those tokens."""
    job = CaptureJob.prepare(network, inputs, [site])
    values = [scorer.project_tokens(chunk) for chunk in iterate_activations(job, site, "Scoring", show_progress)]
    return torch.cat(values), np.asarray(job.build_token_index())
