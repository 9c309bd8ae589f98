"""Several classes in order along one direction, as ``discover`` finds them."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import pad

from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.linear import Linear
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.target import Target


@dataclass(frozen=True)
class Levels(Shape):
    """One coordinate, with the thresholds ``cuts`` between classes. It is never fitted to labels."""

    name = Linear.name
    is_linear = True
    edit = Linear.edit

    def fit(self, problem: Problem) -> None:
        return None

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        return pad((coordinates - params["cuts"]).cumsum(-1), (1, 0))

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        """Move each row not predicted as ``to`` to the centre of that level."""
        stays = self.logits(coordinates, fitted.params, fitted.form).argmax(-1) == to
        return coordinates.where(stays[:, None], fitted.params["centres"][to, None])

    def phrase(self, fitted: FittedShape) -> str:
        return f"a direction with {len(fitted.form.classes)} levels"
