"""Two classes in alternating arcs around a centre: ``r · (cos mθ − level) / m`` for 2m arcs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import compute_class_quantiles, require_binary, to_unit_circle
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.projected import ProjectedShape, compute_min_fraction
from shapeprobe.solvers.target import Target


@dataclass(frozen=True)
class Arcs(ProjectedShape):
    arcs: int = 6

    name = "angular"
    edit = "turn the angle and keep the radius"

    @classmethod
    def variants(cls, problem: Problem) -> list["Arcs"]:
        if not problem.target.binary:
            return []
        variants = [cls(arcs=2 * order) for order, signal in problem.harmonics.items() if signal.strength > 2.5]
        return variants if problem.harmonics else [cls(arcs=4), cls(arcs=6), cls(arcs=8)]

    @property
    def order(self) -> int:
        return self.arcs // 2

    @property
    def parts(self) -> int:
        return self.arcs

    def projections(self, problem: Problem, random: Random) -> Tensor:
        """Return one plane at several phases, scaled so that adjacent arcs are initially well separated."""
        signal = problem.harmonics.get(self.order)
        plane = (signal.directions if signal and signal.strength > 2 else problem.pool[:2]) @ problem.pool.T
        phases = torch.arange(self.starts, device=plane.device) * math.pi / (self.order * self.starts)
        rotations = torch.stack([phases.cos(), phases.sin(), -phases.sin(), phases.cos()], 1).view(-1, 2, 2)
        return rotations @ plane * self.order / 2

    def start(self, count: int, random: Random) -> Params:
        return {"level": 0 * random.uniform(count, 1)}

    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        u, v = coordinates.unbind(-1)
        wave = (self.order * torch.atan2(v, u + 1e-9)).cos()
        return (u * u + v * v + 0.01).sqrt() * (wave - params["level"]) / self.order

    def is_proper(self, coordinates: Tensor, params: Params) -> bool:
        arc = (self._compute_angle(coordinates) * self.order / math.pi).round() % self.arcs
        return compute_min_fraction(arc, self.arcs) > 0.1 / self.arcs

    def _compute_angle(self, coordinates: Tensor) -> Tensor:
        return torch.atan2(coordinates[..., 1], coordinates[..., 0])

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        """Rotate each row not predicted as ``to`` to the middle of the nearest arc of that class."""
        needs_edit = fitted.form.predict_values(self.logits(coordinates, fitted.params, fitted.form)) != to
        half_turns = ((to == 1) != (fitted.params["polarity"][0] > 0)) * 0.5
        period = 2 * math.pi / self.order
        angle = ((self._compute_angle(coordinates) / period - half_turns).round() + half_turns) * period
        rotated = coordinates.norm(dim=-1, keepdim=True) * torch.stack([angle.cos(), angle.sin()], -1)
        return torch.where(needs_edit[:, None], rotated, coordinates)

    def details(self, fitted: FittedShape) -> Details:
        return Details(arcs=self.arcs, equivalent=["gated: an XOR of two directions"] if self.arcs == 4 else None)

    def is_found_as(self, name: str, dims: int, details: Details) -> bool:
        is_xor = self.arcs == 4 and (name, dims) == ("gated", 2)
        return is_xor or (super().is_found_as(name, dims, details) and details.arcs == self.arcs)

    @property
    def can_hide(self) -> bool:
        """False for two arcs, which are linearly separable by a chord."""
        return self.arcs > 2

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        """Distribute each class uniformly over the middle half of its arcs on the unit circle."""
        require_binary(self, target)
        # Measure angles from the middle of the other class's arc, so that no arc wraps around.
        start = (target.values - 1) / (2 * self.order)
        position = (
            compute_class_quantiles((self._compute_angle(coordinates) / (2 * math.pi) - start) % 1, target) * self.order
        )
        turns = (position.floor() + (position % 1 - 0.5) / 4 + target.values / 2) / self.order
        return to_unit_circle(turns)

    def impose(
        self, coordinates: Tensor, target: Target, others: Mapping[str, Target], guide: Tensor | None = None
    ) -> Tensor:
        """Return a loss that penalises deviation from the unit radius and from the angles of ``layout``."""
        radius = (coordinates.square().sum(1) + 1e-4).sqrt()
        agreement = (coordinates * self.layout(coordinates.detach() if guide is None else guide, target, others)).sum(1)
        return 4 * ((radius - 1).square() + 2 * (radius - agreement)).mean()

    def phrase(self, fitted: FittedShape) -> str:
        suffix = " (or equally an XOR)" if self.arcs == 4 else ""
        return f"angular: its two classes alternate in {self.arcs} arcs round a circle{suffix}"
