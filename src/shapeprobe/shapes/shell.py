"""A radius in two or more dimensions: ``radius − ‖u‖``, an ellipsoid in the site's original units."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import equalise_directions, require_binary
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.projected import ProjectedShape
from shapeprobe.solvers.target import Target


@dataclass(frozen=True)
class Shell(ProjectedShape):
    name = "shell"
    edit = "change only the radius"

    @classmethod
    def variants(cls, problem: Problem) -> list["Shell"]:
        return [cls(2), cls(3)]

    def larger(self) -> list["Shell"]:
        return [Shell(self.dims + 1)]

    def start(self, count: int, random: Random) -> Params:
        return {"radius": (2 + 0.5 * random.uniform(count, 1)) * self.dims**0.5}

    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        return params["radius"] - (coordinates.square().sum(-1) + 0.01).sqrt()

    def is_proper(self, coordinates: Tensor, params: Params) -> bool:
        """Whether the outer rows surround the centre. Otherwise the boundary is only a slightly curved plane."""
        radii = coordinates.norm(dim=1)
        outer = coordinates[radii > min(float(params["radius"]), float(radii.quantile(0.98)))]
        return bool(normalize(outer).mean(0).norm() < 0.8)

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        """Place class 1 at an outer radius and class 0 at an inner one, each uniformly over all directions."""
        require_binary(self, target)
        return (0.6 + 1.4 * target.values)[:, None] * equalise_directions(coordinates, target)

    def phrase(self, fitted: FittedShape) -> str:
        return f"a {self.dims}-D shell: {self.inside(fitted)} near the centre and {self.outside(fitted)} around it"
