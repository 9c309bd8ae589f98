"""XOR of two learned directions: ``log (eᵘ + eᵛ) / (1 + eᵘ⁺ᵛ)``. Applied twice, it is the parity of three."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import softplus

from shapeprobe.core.numerics import Random
from shapeprobe.shapes.contexts import binarise_by_sign
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import compute_class_quantiles, require_binary
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.projected import ProjectedShape, compute_min_fraction
from shapeprobe.solvers.scores import compute_auroc
from shapeprobe.solvers.target import Target


@dataclass(frozen=True)
class SignFlip(ProjectedShape):
    """An XOR or parity of coordinates. By convention the last is the direction and the others are gates."""

    name = "gated"
    discovers_labels = True
    edit = "flip the direction and leave the gate alone"

    @classmethod
    def variants(cls, problem: Problem) -> list["SignFlip"]:
        if not problem.target.binary:
            return []
        return [cls(), cls(3)] if problem.has_alternation("parity") else [cls()]

    def projections(self, problem: Problem, random: Random) -> Tensor:
        if self.dims == 2 or "parity" not in problem.alternations:
            return super().projections(problem, random)
        return (problem.alternations["parity"].directions @ problem.pool.T).expand(2, -1, -1)

    @property
    def parts(self) -> int:
        return 1

    def start(self, count: int, random: Random) -> Params:
        return {}

    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        return reduce(lambda u, v: torch.logaddexp(u, v) - softplus(u + v), coordinates.unbind(-1))

    def is_proper(self, coordinates: Tensor, params: Params) -> bool:
        orthant = reduce(lambda code, side: 2 * code + side, (coordinates > 0).long().unbind(-1))
        return compute_min_fraction(orthant, 2**self.dims) > 0.005

    def polish(self, problem: Problem, fitted: FittedShape) -> FittedShape | None:
        if (refined := super().polish(problem, fitted)) is None or self.dims > 2:
            return refined
        u, v = (refined.coordinates(problem.sample.train.x) / refined.spread).T
        areas = [compute_auroc(diagonal.abs()[:, None], problem.target) or 0.5 for diagonal in (u + v, u - v)]
        return replace(refined, params=refined.params | {"diagonals": u.new_tensor(areas)})

    def is_confirmed(self, problem: Problem, fitted: FittedShape) -> bool:
        """Whether both diagonals separate the classes as bands, as for four XOR clusters. A true band has only one."""
        return "diagonals" in fitted.params and bool(((fitted.params["diagonals"] - 0.5).abs() > 0.38).all())

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        needs_edit = fitted.form.predict_values(self.logits(coordinates, fitted.params, fitted.form)) != to
        *gates, direction = coordinates.unbind(-1)
        mirrored = -direction.sign() * direction.abs().clamp_min(fitted.typical[to])
        return torch.stack([*gates, torch.where(needs_edit, mirrored, direction)], -1)

    def new_columns(self, fitted: FittedShape, coordinates: Tensor, columns: Mapping[str, Target]) -> dict[str, Target]:
        roles = [*["gate", "second gate"][: self.dims - 1], "direction"]
        return {role: binarise_by_sign(role, axis) for role, axis in zip(roles, coordinates.T, strict=True)}

    def details(self, fitted: FittedShape) -> Details:
        return Details(gate="learned", equivalent=["angular: 4 alternating arcs"] if self.dims == 2 else None)

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        require_binary(self, target)
        if self.dims > 2:
            return super().layout(coordinates, target, others)
        gate = 2.0 * (compute_class_quantiles(coordinates[:, 0], target) > 0.5) - 1
        return 1.5 * torch.stack([gate, gate * (1 - 2 * target.values)], 1)

    def phrase(self, fitted: FittedShape) -> str:
        if self.dims > 2:
            return "gated: a direction whose sign flips along each of two others (the parity of three factors)"
        return "gated: a direction whose sign flips along a second one (an XOR, or equally four alternating arcs)"
