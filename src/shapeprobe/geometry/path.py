"""The layout of a numeric label: a smooth trend, and a circle for each period."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from shapeprobe.geometry.manifold import find_nearest_values

Spacing = Literal["even", "log", "rank"]

_MAX_CANDIDATE_VALUES = 4096


@dataclass(frozen=True)
class ValueAxis:
    """The range and distribution of a numeric label. Frequencies are measured in turns per ``span``."""

    low: float
    high: float
    #: The length after which the values would close a loop: 24 for the hours 0 to 23.
    span: float
    #: The span extrapolated from the central 80% of the values, which is robust to outliers.
    bulk: float
    #: The grid spacing of the values, or 0 if they are not on a grid.
    step: float
    #: Evenly spaced quantiles.
    knots: tuple[float, ...]

    @classmethod
    def from_levels(cls, levels: Tensor, max_steps: int) -> "ValueAxis":
        """Build an axis from sorted distinct ``levels``. A grid may have at most ``max_steps`` steps."""
        low, high, gaps = float(levels[0]), float(levels[-1]), levels.diff()
        step = (
            1.0 if bool((levels == levels.round()).all()) and gaps.min() > 2 and gaps.std() > 0 else float(gaps.min())
        )
        if step == 1:
            step = float(np.gcd.reduce(gaps.round().long().numpy()))
        step = (high - low) / round((high - low) / step) if step else 0.0
        grid_positions = (levels - low) / (step or 1)
        if not step or grid_positions[-1] > max_steps or (grid_positions - grid_positions.round()).abs().max() > 0.02:
            step = 0.0
        span = high - low + (step if step and len(levels) > 0.5 * grid_positions[-1] else 2 * float(gaps.mean()))
        knots = levels.quantile(torch.linspace(0, 1, 11, dtype=levels.dtype))
        bulk = float(knots[-2] - knots[1]) / 0.8 * span / (high - low)
        return cls(low, high, span, min(span, bulk), step, tuple(knots.tolist()))

    @property
    def stretch(self) -> float:
        """The number of turns over ``span`` per turn over the central values; above 1 only for long tails."""
        return max(1.0, self.span / self.bulk / 1.6)

    @property
    def nyquist(self) -> float:
        """The Nyquist frequency, in turns: that of a period of two grid steps."""
        return self.span / self.step / 2 if self.step else math.inf

    def fold_frequency(self, turns: float) -> float:
        """Return the lowest frequency that aliases to ``turns`` on the grid."""
        return abs(math.remainder(turns, 2 * self.nyquist))

    def compute_positions(self, values: Tensor, spacing: Spacing) -> Tensor:
        """Map ``values`` to positions under ``spacing``, from 0 at ``low`` to 1 at ``high``."""
        if spacing == "even":
            return (values - self.low) / (self.high - self.low)
        if spacing == "rank":
            return torch.from_numpy(np.interp(values.numpy(), self.knots, np.linspace(0, 1, len(self.knots))))
        origin = 0.0 if self.low > 0 else self.low - (self.span - self.high + self.low)
        ratio = (values.clamp_min(self.low) - origin) / (self.low - origin)
        return ratio.log() / math.log((self.high - origin) / (self.low - origin))

    def compute_sinusoids(self, values: Tensor, turns: Tensor) -> Tensor:
        """Return the cosine and sine of ``values`` at each of ``turns``, ``[frequencies, values, 2]``."""
        angles = turns[:, None] * ((values - self.low) * (2 * math.pi / self.span))
        return torch.stack([angles.cos(), angles.sin()], -1)


@dataclass(frozen=True)
class Path:
    """A layout of ``degree`` smooth trend functions, followed by a cosine and a sine for each of ``turns``."""

    axis: ValueAxis
    spacing: Spacing = "even"
    degree: int = 0
    turns: tuple[float, ...] = ()

    size = 0

    def compute_trend_basis(self, values: Tensor, degree: int) -> Tensor:
        """Return the first ``degree`` trend functions (linear, quadratic, then cosines), with unconstrained ends."""
        position = self.axis.compute_positions(values, self.spacing)[:, None]
        cosines = (position.clamp(0, 1) * torch.arange(1, max(degree - 1, 1), dtype=position.dtype) * math.pi).cos()
        return torch.cat([2 * position - 1, (2 * position - 1).square(), cosines], 1)[:, :degree]

    def compute_features(self, values: Tensor) -> Tensor:
        circles = self.axis.compute_sinusoids(values, values.new_tensor(self.turns)).transpose(0, 1).flatten(1)
        return torch.cat([self.compute_trend_basis(values, self.degree), circles[:, self._sinusoid_columns]], 1)

    @cached_property
    def _sinusoid_columns(self) -> list[int]:
        # The sine is zero at the Nyquist frequency.
        return [2 * i + part for i, turns in enumerate(self.turns) for part in range(1 + (turns != self.axis.nyquist))]

    @cached_property
    def blocks(self) -> list[list[int]]:
        """The feature column indices of each circle."""
        columns = self._sinusoid_columns
        return [[self.degree + c for c, k in enumerate(columns) if k // 2 == i] for i in range(len(self.turns))]

    def decode_values(self, evidence: Tensor, metric: Tensor) -> Tensor:
        candidates = self.list_candidate_values()
        # Values one period apart have identical features, so search only the first period.
        if not self.degree and self.turns:
            min_turns = min(self.turns)
            if all(
                abs(self.axis.fold_frequency(round(turns / min_turns) * min_turns) - turns) < 1e-9
                for turns in self.turns
            ):
                candidates = candidates[candidates < self.axis.low + self.axis.span / min_turns - self.axis.step / 2]
        return find_nearest_values(candidates, self.compute_features(candidates), evidence, metric)

    def list_candidate_values(self) -> Tensor:
        """Return the values that ``decode_values`` searches."""
        axis = self.axis
        if axis.step:
            return (
                torch.arange(round((axis.high - axis.low) / axis.step) + 1, dtype=torch.float64) * axis.step + axis.low
            )
        knots = np.linspace(0, 1, len(axis.knots))
        return torch.from_numpy(np.interp(np.linspace(0, 1, _MAX_CANDIDATE_VALUES), knots, axis.knots))
