"""Rescaling rows with outlier norms, such as attention sinks, which would dominate means and covariances."""

from dataclasses import dataclass

import torch
from torch import Tensor

_MAX_NORM_RATIO = 4.0


@dataclass(frozen=True)
class NormLimit:
    """Rescales each row whose norm exceeds ``limit`` to the norm ``usual``, the median."""

    limit: float
    usual: float

    @classmethod
    def fit(cls, x: Tensor) -> "NormLimit | None":
        """Fit a limit to ``x``, or return ``None`` unless rows with outlier norms account for most of the variance."""
        norms = x.norm(dim=1)
        median_norm = float(norms.median())
        is_outlier = norms > _MAX_NORM_RATIO * median_norm
        if not median_norm or not is_outlier.any():
            return None
        squares = (x - x[~is_outlier].mean(0)).square().sum(1)
        return (
            cls(_MAX_NORM_RATIO * median_norm, median_norm)
            if squares[is_outlier].sum() > squares[~is_outlier].sum()
            else None
        )

    def compute_factors(self, x: Tensor) -> Tensor:
        """Return the ``[..., 1]`` scale factor of each row of ``x``."""
        norms = x.norm(dim=-1, keepdim=True)
        return torch.where(norms > self.limit, self.usual / norms, 1.0)

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.compute_factors(x)
