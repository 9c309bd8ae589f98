"""Smoothed histograms of many standardised coordinates at once."""

import torch
from torch import Tensor

BIN_COUNT, MAX_ABS_VALUE = 384, 12.0
BIN_WIDTH = 2 * MAX_ABS_VALUE / BIN_COUNT


def assign_bins(coordinates: Tensor) -> Tensor:
    """Return the bin index of each value. Values beyond ``MAX_ABS_VALUE`` are assigned to the outermost bins."""
    return coordinates.div(BIN_WIDTH).add_(BIN_COUNT / 2).clamp_(0, BIN_COUNT - 1).long()


def get_bin_centres(device: torch.device) -> Tensor:
    return (torch.arange(BIN_COUNT, device=device) + 0.5) * BIN_WIDTH - MAX_ABS_VALUE


def count_bins(bins: Tensor) -> Tensor:
    """Return the ``[k, BIN_COUNT]`` histograms of the ``[k, rows]`` indices ``bins``."""
    ones = torch.ones(1, 1, device=bins.device).expand_as(bins)
    return ones.new_zeros(len(bins), BIN_COUNT).scatter_add_(1, bins, ones)


def build_smoothing_kernel(bandwidth: float, device: torch.device) -> Tensor:
    """Return a matrix ``kernel`` such that ``counts @ kernel`` is smoothed by a Gaussian of this ``bandwidth``."""
    positions = torch.arange(BIN_COUNT, device=device) * (BIN_WIDTH / bandwidth)
    # Clamp the exponent to avoid subnormal numbers, which are slow.
    weights = (positions[:, None] - positions).square().mul(-0.5).clamp_min(-30).exp()
    return weights / weights[BIN_COUNT // 2].sum()
