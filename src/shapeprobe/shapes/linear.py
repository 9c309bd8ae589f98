"""Linear shapes: one direction, or one per class for a multiclass concept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random
from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.projected import ProjectedShape
from shapeprobe.solvers.target import Target


@dataclass(frozen=True)
class Linear(Shape):
    """The tuned logistic or ridge probe. Its coordinates are its logits.

    When imposed, the columns ``beside`` the concept become further coordinates.
    """

    beside: tuple[str, ...] = ()

    name = "linear"
    is_linear = True
    edit = "move along the direction"

    def fit(self, problem: Problem) -> FittedShape:
        weights = problem.linear.weights
        # Softmax is shift-invariant. Remove the mean weights, whose near-zero variance would make edits very large.
        return FittedShape.of(self, problem, weights - weights.mean(0) if len(weights) > 1 else weights, {})

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        return coordinates

    def count_dims(self, fitted: FittedShape) -> int:
        return min(max(fitted.form.output_count - 1, 1), len(fitted.frame.mean))

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        if target.output_count > 1:
            raise InputError(f"{target.name} has more than two classes; use the shape angular to place them on a ring")
        # Subtract a constant, not the batch mean, so that positions do not depend on the batch's label frequencies.
        concept, *other_columns = (
            column.encoded - column.baseline for column in (target, *(others[n] for n in self.beside))
        )
        return torch.cat([concept * (1 if target.numeric else 4), *other_columns], 1)

    @property
    def size(self) -> int:
        return 1 + len(self.beside)

    def phrase(self, fitted: FittedShape) -> str:
        return "a direction" if fitted.form.output_count == 1 else "linear, with a direction for each class"


@dataclass(frozen=True)
class Plane(ProjectedShape):
    """A direction fitted with the non-linear shapes' optimiser, as a control for gains due to the optimiser alone."""

    dims: int = 1

    name = Linear.name
    is_linear = True
    edit = Linear.edit
    starts: ClassVar[int] = 1

    @classmethod
    def variants(cls, problem: Problem) -> list["Plane"]:
        return [cls()] if problem.target.binary else []

    def fit(self, problem: Problem) -> FittedShape:
        one = torch.ones(1, 1, device=problem.linear.weights.device)
        return FittedShape.of(self, problem, problem.linear.weights, {"polarity": one, "floor": -2 * one[0]})

    def start(self, count: int, random: Random) -> Params:
        return {}

    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        return coordinates[..., 0]

    def details(self, fitted: FittedShape) -> Details:
        return Details()

    def phrase(self, fitted: FittedShape) -> str:
        return Linear().phrase(fitted)
