"""MLP shapes for concepts with no named geometry: one on the full site, and one on a low-dimensional projection."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random
from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.projected import ProjectedShape
from shapeprobe.solvers.target import Target

_HIDDEN_WIDTH = 16


@dataclass(frozen=True)
class Nonlinear(Shape):
    """The MLP probe. Its coordinates are the hidden units before their ReLU."""

    name = "nonlinear"
    is_named = False
    is_flexible = True
    edit = "follow the MLP probe's gradient"

    def fit(self, problem: Problem) -> FittedShape:
        network = problem.sample.get_mlp_probes([problem.concept])[0]
        return FittedShape.of(self, problem, network.first, {"second": network.second})

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        return coordinates.relu() @ params["second"][:, :-1].T + params["second"][:, -1]

    def count_dims(self, fitted: FittedShape) -> int:
        return round(float((fitted.frame.write @ fitted.frame.read).trace()))

    def phrase(self, fitted: FittedShape) -> str:
        return "non-linear: an MLP reads it, and no named shape does"


@dataclass(frozen=True)
class Curved(ProjectedShape):
    """An MLP on a learned projection. On a wide site it needs far fewer rows than the MLP probe."""

    name = Nonlinear.name
    is_named = False
    is_flexible = True
    edit = Nonlinear.edit
    starts: ClassVar[int] = 2
    steps: ClassVar[tuple[int, int]] = (80, 80)

    @classmethod
    def variants(cls, problem: Problem) -> list["Curved"]:
        return [cls(2), cls(3)]

    def projections(self, problem: Problem, random: Random) -> Tensor:
        return torch.eye(self.dims, len(problem.pool), device=problem.pool.device).expand(self.starts, -1, -1)

    def start(self, count: int, random: Random) -> Params:
        return {
            "normals": normalize(random.normal(count, 1, _HIDDEN_WIDTH, self.dims), dim=-1),
            "offsets": 2 * random.normal(count, 1, _HIDDEN_WIDTH),
        }

    def _initialise_readout(self, coordinates: Tensor, params: Params, target: Target, signs: Tensor) -> Params:
        mixing = signs.new_zeros(len(signs), target.output_count, _HIDDEN_WIDTH)
        return {"mixing": mixing, "intercept": mixing[..., :1].mT, "floor": signs[..., 0] * 0 - 3.5}

    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        return self._compute_outputs(coordinates, params)[..., 0]

    def _compute_outputs(self, coordinates: Tensor, params: Params) -> Tensor:
        hidden = params["normals"].squeeze(-3) @ coordinates.mT + params["offsets"].mT
        return (params["mixing"] @ torch.nn.functional.silu(hidden)).mT + params["intercept"]

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        return self._compute_outputs(coordinates, params)

    def details(self, fitted: FittedShape) -> Details:
        return Details()

    def phrase(self, fitted: FittedShape) -> str:
        return f"non-linear: an MLP reads it from {self.dims} dimensions, and no named shape does"
