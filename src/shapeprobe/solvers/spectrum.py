"""Priors over principal components, on the assumption that features used by a network have high variance.

Whitening weights all directions equally, so a search needs a row count proportional to the site's width. Searching the
leading components first makes it proportional to the depth: the number of leading components that contain the shape.
"""

import torch
from torch import Tensor

_MIN_DEPTH = 12
_MAX_DEPTH_COUNT = 6
#: With this many rows for each dimension, no prior is needed.
_ROWS_PER_DIM_WITHOUT_PRIOR = 12
#: With fewer rows per dimension than this, covariance estimates are dominated by noise.
_MIN_ROWS_PER_DIM = 2
_DEFAULT_ROWS_PER_DIM = 4
#: The spacing of the smoothing knots, in the logarithm of the component index.
_KNOT_STEP = 0.18


def list_search_depths(row_count: int, rank: int) -> list[int]:
    """Return the numbers of leading components to search: doubling up to the limit that ``row_count`` supports."""
    if row_count >= _ROWS_PER_DIM_WITHOUT_PRIOR * rank:
        return [rank]
    depths = [
        _MIN_DEPTH << step
        for step in range(_MAX_DEPTH_COUNT)
        if _MIN_DEPTH << step < min(rank, max(row_count / 3, _MIN_DEPTH + 1))
    ]
    return depths + ([rank] if row_count >= _MIN_ROWS_PER_DIM * rank or not depths else [])


def compute_window_prior(variance: Tensor, depth: int) -> Tensor:
    """Return prior variances of the first ``2 × depth`` components for a shape near component ``depth / 2``.

    A direction mixes with components of similar variance, and very little with those of much higher variance.
    """
    ratio = variance[: 2 * depth] / variance[depth // 2]
    ratio = ratio.clamp_max(1) if depth <= _MIN_DEPTH else ratio
    return (4 * ratio / (1 + ratio).square()) ** 4


def compute_shrinkage(variance: Tensor, depth: int) -> Tensor:
    """Return each whitened component's prior variance: near 1 before ``depth``, then decaying as in ridge."""
    if depth >= len(variance):
        return torch.ones_like(variance)
    return variance / (variance + variance[depth])


def choose_default_depth(row_count: int, rank: int) -> int:
    """Return the largest depth that ``row_count`` rows support reliably, for a search that tries only one."""
    return (
        rank
        if row_count >= _DEFAULT_ROWS_PER_DIM * rank
        else min(rank, max(row_count // _DEFAULT_ROWS_PER_DIM, _MIN_DEPTH))
    )


def estimate_shrinkage(weights: Tensor) -> Tensor:
    """Estimate a prior from the squared ``[k, rank]`` weights, smoothed along the spectrum (empirical Bayes).

    A shape with the variance of the 50th component lies in the components around the 50th, and very little in the first
    ten.
    """
    log_indices = torch.arange(3, weights.shape[1] + 3, device=weights.device).log()
    knots = torch.arange(float(log_indices[0]), float(log_indices[-1]) + _KNOT_STEP, _KNOT_STEP, device=weights.device)
    kernel = ((knots[:, None] - log_indices) / _KNOT_STEP).square().mul(-0.5).exp()
    energy = kernel @ weights.square().sum(0) / kernel.sum(1)
    prior = energy @ kernel / kernel.sum(0)
    return (prior / prior.max()).clamp_min(1e-5)
