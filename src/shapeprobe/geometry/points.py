"""The layout of a categorical label: one point per class."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.geometry.manifold import find_nearest_values


@dataclass(frozen=True)
class Points:
    """A layout in which class ``k`` has features ``table[k]``, or a one-hot vector if ``table`` is empty.

    A numeric label with few distinct ``values`` also uses it, with each input mapped to the nearest value.
    """

    count: int
    table: tuple[tuple[float, ...], ...] = ()
    values: tuple[float, ...] = ()

    size = 0

    @classmethod
    def from_features(cls, features: Tensor) -> "Points":
        return cls(len(features), tuple(map(tuple, features.tolist())))

    def compute_features(self, values: Tensor) -> Tensor:
        table = values.new_tensor(self.table) if self.table else torch.eye(self.count, dtype=values.dtype)
        if self.values:
            return table[(values[:, None] - values.new_tensor(self.values)).abs().argmin(1)]
        return table[values.long()]

    def decode_values(self, evidence: Tensor, metric: Tensor) -> Tensor:
        candidates = evidence.new_tensor(self.values) if self.values else torch.arange(self.count)
        return find_nearest_values(candidates, self.compute_features(candidates.double()), evidence, metric)
