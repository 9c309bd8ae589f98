"""Measuring an intervention's effect on the outputs other than its target."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shapeprobe.runtime.outputs import OtherOutputs

#: A numeric output counts as unchanged if it shifts by at most this many standard deviations.
_MAX_UNCHANGED_SHIFT = 0.5
_MIN_UNCHANGED_FRACTION, _MAX_DIVERGENCE = 0.8, 0.5


class SideEffects(NamedTuple):
    """Worst-case metrics over the other outputs. A metric is ``None`` if no output supports it."""

    unchanged_fraction: float | None  # the fraction of predictions that the edit does not change
    divergence: float | None  # mean KL(before ‖ after), in nats

    @classmethod
    def from_batches(cls, batches: Iterable[tuple[OtherOutputs, OtherOutputs]]) -> "SideEffects":
        """Compute the metrics from ``batches``, each a pair of other outputs before and after the edit."""
        matches, divergences, numbers = [], [], []
        for before, after in batches:
            if pairs := list(zip(before.log_probabilities, after.log_probabilities, strict=True)):
                matches.append(torch.cat([old.argmax(2) == new.argmax(2) for old, new in pairs], 1))
                divergences.append(torch.cat([_compute_divergence(old, new) for old, new in pairs], 1))
            if before.numbers is not None and after.numbers is not None:
                numbers.append(torch.stack([before.numbers, after.numbers], 2))
        unchanged = [torch.cat(matches)] if matches else []
        if numbers:
            old, new = torch.cat(numbers).unbind(2)
            unchanged.append((new - old).abs() <= _MAX_UNCHANGED_SHIFT * old.std(0))
        return cls(
            float(torch.cat(unchanged, 1).float().mean(0).min()) if unchanged else None,
            max(float(torch.cat(divergences).mean(0).max()), 0.0) if divergences else None,
        )

    def are_large(self, in_vocabulary: bool) -> bool | None:
        if self.unchanged_fraction is None:
            return None
        return (
            (self.divergence or 0) > _MAX_DIVERGENCE
            if in_vocabulary
            else self.unchanged_fraction < _MIN_UNCHANGED_FRACTION
        )


def _compute_divergence(before: Tensor, after: Tensor) -> Tensor:
    return (before.exp() * (before - after).nan_to_num(0, 0, 0)).sum(2)
