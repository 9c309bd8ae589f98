"""A preconditioner from the leading principal axes of standardised rows, much cheaper than a ``WhiteningBasis``."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from shapeprobe.core.numerics import apply_linear, compute_gram
from shapeprobe.solvers.whitening import invert_std

# The number of rows sampled per estimated axis.
_ROWS_PER_AXIS = 12
# Variances below this fraction of the largest are not resolved in float32.
_MIN_RELATIVE_VARIANCE = 1e-6
#: A row is an outlier if its norm exceeds this multiple of the median norm.
OUTLIER_NORM_RATIO = 3
_VALUES_PER_BLOCK = 1 << 17
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True, eq=False)
class LowRankPreconditioner:
    """Standardised rows ``z = [(x − mean) · inverse_std, 1]`` and a low-rank estimate of their second moments.

    The moments are about ``variance`` along ``axes`` and ``residual_variance`` elsewhere; the latter is infinite if
    ``axes`` has full rank. The last axis is the column of ones. An inaccurate estimate slows convergence but does not
    change the minimum.
    """

    mean: Tensor
    inverse_std: Tensor
    z: Tensor  # [rows, width + 1]
    axes: Tensor  # [rank + 1, width + 1], orthonormal
    variance: Tensor  # [rank + 1]
    residual_variance: float
    #: The root mean square of the median row: far below 1 if a few rows account for most of the variance.
    typical_magnitude: float

    @classmethod
    def fit(cls, x: Tensor, rank: int) -> "LowRankPreconditioner":
        rows, width = x.shape
        # NumPy asks the system for huge pages, which makes the first write several times faster.
        z = torch.from_numpy(np.empty((rows, width + 1), np.float32)) if x.is_cpu else x.new_empty(rows, width + 1)
        mean, units = x.mean(0), z[:, :-1]
        squares = torch.zeros_like(mean)
        step = max(32, _VALUES_PER_BLOCK // width) if x.is_cpu else rows
        for block, centred in zip(x.split(step), units.split(step), strict=True):
            squares += torch.sub(block, mean, out=centred).square().sum(0)
        inverse_std = invert_std(mean, squares.div_(rows).sqrt_())
        units *= inverse_std
        z[:, -1] = 0
        is_full_rank = rank >= width
        sample, norm = _clip_outlier_rows(_subsample_rows(z, _ROWS_PER_AXIS * rank * (8 if is_full_rank else 1)))
        variance, axes = _compute_all_axes(sample) if is_full_rank else _compute_leading_axes(sample, rank)
        residual_variance = math.inf if is_full_rank else float(variance[0])
        z[:, -1] = 1
        axes = torch.nn.functional.pad(axes, (0, 0, 0, 1))
        axes[-1, -1] = 1
        return cls(
            mean,
            inverse_std,
            z,
            axes,
            torch.nn.functional.pad(variance, (0, 1), value=1),
            residual_variance,
            norm / width**0.5,
        )


def _subsample_rows(z: Tensor, count: int) -> Tensor:
    """Select ``count`` rows of ``z`` at golden-ratio strides, which cover sorted or periodic data evenly."""
    if count >= len(z):
        return z
    return z.index_select(
        0, torch.from_numpy((np.arange(count) * _INVERSE_GOLDEN_RATIO % 1 * len(z)).astype(np.int64)).to(z.device)
    )


def _clip_outlier_rows(sample: Tensor) -> tuple[Tensor, float]:
    """Return ``sample`` with outlier norms clipped, and the median norm.

    Correctly classified outlier rows add variance but no curvature.
    """
    norms = torch.linalg.vector_norm(sample, dim=1, keepdim=True)
    median = float(norms.median())
    return sample * (OUTLIER_NORM_RATIO * median / norms).clamp_max_(
        1
    ) if 0 < OUTLIER_NORM_RATIO * median < norms.max() else sample, median


def _compute_all_axes(sample: Tensor) -> tuple[Tensor, Tensor]:
    moments = compute_gram(sample)[:-1, :-1] / len(sample)
    # A sparse unit may be zero in every sampled row.
    moments.diagonal().clamp_min_(0.5 * moments.diagonal().median())
    variance, axes = torch.linalg.eigh(moments)
    return variance.clamp_min_(_compute_variance_floor(variance)), torch.nn.functional.pad(axes.T, (0, 1))


def _compute_leading_axes(sample: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """Estimate ``rank`` variances and axes by one step of subspace iteration (Halko, Martinsson and Tropp 2011)."""
    span = torch.linalg.qr(apply_linear(sample, _subsample_rows(sample, rank)))[0]
    factor = apply_linear(span.T, sample.T).double()
    squares, rotation = torch.linalg.eigh(factor @ factor.T)
    squares.clamp_min_(_compute_variance_floor(squares))
    return (squares / len(sample)).float(), ((rotation * squares.rsqrt()).T @ factor).float()


def _compute_variance_floor(ascending: Tensor) -> float:
    return _MIN_RELATIVE_VARIANCE * max(float(ascending[-1]), 1e-3)
