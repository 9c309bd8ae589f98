"""The helix and the torus as sculpting targets. The blind audit reports them as geometries, not as shapes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.geometry import Geometry
from shapeprobe.shapes import Linear
from shapeprobe.shapes.layouts import to_unit_circle
from shapeprobe.solvers.target import Target

#: The number of turns of each circle over the range of the values, if ``periods`` is empty.
_DEFAULT_TURNS = {"helix": (3.0,), "torus": (2.0, 5.0)}
_PERIOD_TOLERANCE = 0.02
_COSINE_BASIS_SIZE = 24


@dataclass(frozen=True)
class Coil(Linear):
    """A circle for each of ``periods``, in the label's units; a ``helix`` has a line from ``low`` to ``high``."""

    kind: str = "helix"
    periods: tuple[float, ...] = ()
    low: float = 0.0
    high: float = 1.0

    @classmethod
    def from_target(cls, kind: str, target: Target, periods: Sequence[float]) -> "Coil":
        if not target.numeric:
            raise InputError(f"shape={kind!r} needs a numeric concept, but {target.name} is categorical")
        values = target.to_original_units(target.values[target.known])
        low, high = float(values.min()), float(values.max())
        periods = periods or [float(f"{(high - low) / turns:.2g}") for turns in _DEFAULT_TURNS[kind]]
        if not all(0 < period <= (high - low) / 1.5 for period in periods):
            raise InputError(
                f"periods must be above 0 and at most {(high - low) / 1.5:.3g} to repeat in {target.name},"
                f" got {list(periods)}"
            )
        if kind == "torus" and all(abs(math.remainder(max(periods) / period, 1)) < 0.05 for period in periods):
            raise InputError(f"a torus needs two periods or more that are not all harmonics of one, got {periods=}")
        return cls((), kind, tuple(periods), low, high)

    @property
    def size(self) -> int:
        return 2 * len(self.periods) + (self.kind == "helix")

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        values = target.to_original_units(target.values) - self.low
        circles = [2 * to_unit_circle(values / period) for period in self.periods]
        line = 5 * (values / (self.high - self.low) - 0.5)
        return torch.cat([line[:, None], *circles] if self.kind == "helix" else circles, 1)

    def compute_excess_variance(self, state: Tensor, target: Target) -> Tensor:
        """Return the variance of ``state`` explained by ``target`` beyond the layout: unintended trends and periods."""
        position = (target.to_original_units(target.values) - self.low) / (self.high - self.low)
        cosines = (position[:, None] * torch.arange(_COSINE_BASIS_SIZE, device=state.device) * math.pi).cos()
        intended = torch.cat([cosines[:, :1], self.layout(state, target, {})], 1)
        basis = torch.linalg.qr(torch.cat([intended, cosines[:, 1:]], 1)).Q
        return (basis[:, intended.shape[1] :].T @ state).square().sum() / len(state)

    def matches_geometry(self, geometry: Geometry | None) -> bool:
        if geometry is None or geometry.kind != self.kind:
            return False
        strongest = sorted(geometry.periods[: len(self.periods)])
        within_tolerance = (
            abs(actual / expected - 1) <= _PERIOD_TOLERANCE
            for actual, expected in zip(strongest, sorted(self.periods), strict=False)
        )
        return len(strongest) == len(self.periods) and all(within_tolerance)
