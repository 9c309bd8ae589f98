"""Plane geometry: a vector label embedded linearly."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Flat:
    """A linear layout whose features are the values' principal coordinates, one fewer if the columns sum to 1."""

    middle: tuple[float, ...]
    axes: tuple[tuple[float, ...], ...]  # [k, size]
    spreads: tuple[float, ...]

    @classmethod
    def from_values(cls, values: Tensor) -> "Flat":
        stds = values.std(0).clamp_min(1e-30)
        _, singular_values, axes = torch.linalg.svd((values - values.mean(0)) / stds, full_matrices=False)
        # Rounded probabilities sum to 1 only approximately.
        axes = axes[singular_values > 0.03 * singular_values[0]]
        return cls(tuple(values.mean(0).tolist()), tuple(map(tuple, axes.tolist())), tuple(stds.tolist()))

    def restrict_to_line(self, weights: Tensor) -> "Flat":
        """Return a one-dimensional layout along the linear combination ``weights`` of the axes."""
        return replace(self, axes=(tuple((weights @ weights.new_tensor(self.axes)).tolist()),))

    @property
    def size(self) -> int:
        return len(self.middle)

    def compute_features(self, values: Tensor) -> Tensor:
        mean, axes, stds = map(values.new_tensor, (self.middle, self.axes, self.spreads))
        return (values - mean) / stds @ axes.T

    def decode_values(self, evidence: Tensor, metric: Tensor) -> Tensor:
        mean, axes, stds = map(evidence.new_tensor, (self.middle, self.axes, self.spreads))
        return evidence @ torch.linalg.pinv(metric, rtol=1e-6) @ axes * stds + mean


def compute_quadratic_features(features: Tensor) -> Tensor:
    """Return the pairwise products of the first three ``features``, for testing curvature."""
    first, second = torch.triu_indices(*[min(features.shape[1], 3)] * 2)
    return features[:, first] * features[:, second]
