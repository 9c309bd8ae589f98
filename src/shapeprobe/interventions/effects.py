"""The mean effect of an intervention over pairs, and the ratio of two effects, with 95% confidence intervals."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from scipy.special import stdtrit
from torch import Tensor


class IntervalEstimate(NamedTuple):
    value: float
    low: float
    high: float

    @property
    def interval(self) -> list[float]:
        return [self.low, self.high]


@dataclass(frozen=True, eq=False)
class PairSampling:
    """Weights and groups of pairs, for standard errors clustered by both the base's and the source's group."""

    weights: Tensor  # sum to 1
    groups: Tensor
    source_groups: Tensor

    @classmethod
    def from_groups(cls, groups: Tensor) -> "PairSampling":
        """Create equally weighted pairs whose base and source are both in the given group."""
        return cls(torch.full(groups.shape, 1 / len(groups), device=groups.device), groups, groups)

    @classmethod
    def concatenate(cls, parts: "list[PairSampling]") -> "PairSampling":
        """Concatenate ``parts``, with equal weights for all pairs of non-zero weight."""
        is_included = torch.cat([part.weights > 0 for part in parts])
        groups, sources = torch.cat([part.groups for part in parts]), torch.cat([part.source_groups for part in parts])
        return cls(is_included / is_included.sum(), groups, sources)

    def estimate_mean(self, values: Tensor, confidence: float = 0.95) -> IntervalEstimate:
        mean = float(values @ self.weights)
        return self._compute_interval(mean, values - mean, confidence)

    def estimate_ratio(self, values: Tensor, denominators: Tensor) -> IntervalEstimate:
        """Estimate ``mean(values) / mean(denominators)`` by the delta method. The divisor must be non-zero."""
        total = float(denominators @ self.weights)
        ratio = float(values @ self.weights) / total
        return self._compute_interval(ratio, (values - ratio * denominators) / total, 0.95)

    def _compute_interval(self, value: float, residuals: Tensor, confidence: float) -> IntervalEstimate:
        is_included = self.weights > 0
        influence, bases, sources = (
            x[is_included] for x in (self.weights * residuals, self.groups, self.source_groups)
        )
        ids, index = torch.cat([bases, sources]).unique(return_inverse=True)
        totals = influence.new_zeros(len(ids)).index_add_(
            0, index, torch.cat([influence, influence * (bases != sources)])
        )
        # With two groups the clustered variance is degenerate, so the unclustered variance is a lower bound.
        variance = max(float(totals.square().sum()), float(influence.square().sum())) * len(ids) / max(len(ids) - 1, 1)
        half_width = float(stdtrit(max(len(ids) - 1, 1), (1 + confidence) / 2)) * variance**0.5
        return IntervalEstimate(value, value - half_width, value + half_width)
