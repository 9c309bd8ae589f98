"""An interval on one axis: ``half_width − |u|``."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import compute_class_quantiles, require_binary
from shapeprobe.shapes.projected import ProjectedShape, compute_min_fraction
from shapeprobe.solvers.target import Target


@dataclass(frozen=True)
class Band(ProjectedShape):
    dims: int = 1

    name = "band"
    edit = "move along the axis, on the same side of its centre"

    def start(self, count: int, random: Random) -> Params:
        return {"half_width": 1.5 + random.uniform(count, 1)}

    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        return params["half_width"] - (coordinates[..., 0].square() + 0.01).sqrt()

    def is_proper(self, coordinates: Tensor, params: Params) -> bool:
        axis = coordinates[:, 0]
        edge = min(float(params["half_width"]), float(axis.abs().quantile(0.98)))
        return compute_min_fraction(axis[axis.abs() > edge] > 0, 2) > 0.03

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        require_binary(self, target)
        side = 2 * (compute_class_quantiles(coordinates[:, 0], target) > 0.5) - 1
        return (2.0 * side * (1 - target.values))[:, None]

    def phrase(self, fitted: FittedShape) -> str:
        return f"a band: {self.inside(fitted)} in the middle of one axis and {self.outside(fitted)} on both sides"
