"""Classes in cyclic order around a circle, like weekdays: ``logitₖ = u · (cos θₖ, sin θₖ)``."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.geometry.classes import is_ring_closed
from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import to_unit_circle
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.target import Target

MIN_CLASS_COUNT = 5
# Fewer class means than this form a ring by chance too often, unless they are coplanar.
_MIN_OFF_PLANE_CLASS_COUNT = 7


class RingProjection(NamedTuple):
    """Class means projected onto their first two principal components."""

    points: Tensor  # [classes, 2], with equal variance on both axes
    order: list[int]
    variance_fraction: float  # of the means' variance that lies in the plane
    roundness: float  # 1 for a regular polygon
    neighbour_fraction: float  # of adjacent classes on the ring that are among a class's two nearest neighbours


def project_class_means(means: Tensor) -> RingProjection:
    count = len(means)
    means = means - means.mean(0)
    left, singular, _ = torch.linalg.svd(means, full_matrices=False)
    points = left[:, :2] * math.sqrt(count / 2)
    order = torch.atan2(points[:, 1], points[:, 0]).argsort()
    corners = torch.polar(torch.ones_like(order).float(), torch.arange(count).to(points) * 2 * math.pi / count)
    roundness = (torch.view_as_complex(points[order].contiguous()) * corners.conj()).mean().abs().square()
    nearest = torch.cdist(means, means)[order].topk(3, largest=False).indices[:, 1:]
    adjacent = torch.stack([order.roll(1), order.roll(-1)], 1)
    neighbour_fraction = (adjacent[:, :, None] == nearest[:, None]).any(-1).float().mean()
    variance_fraction = singular[:2].square().sum() / singular.square().sum()
    return RingProjection(points, order.tolist(), float(variance_fraction), float(roundness), float(neighbour_fraction))


def _is_closed(ring: RingProjection, problem: Problem) -> bool:
    """Whether the ends of ``ring`` meet. After whitening, an open arc of ordered classes also appears circular."""
    sample, known = problem.sample, problem.target.known
    x = sample.train.z[known] @ sample.basis.unwhiten
    return is_ring_closed(x, problem.target.values[known], sample.train.groups[known], ring.order)


@dataclass(frozen=True)
class ClassRing(Shape):
    """Classes on a circle, ordered by the geometry of their means, since accuracy alone does not imply an order.

    Either the whitened means are coplanar, or the leading plane of the standardised means contains a nearly regular
    polygon whose adjacent vertices are also nearest neighbours in the full space. The ring must also be closed.
    """

    name = "angular"
    edit = "turn the angle and keep the radius"
    refines_linear = True

    @classmethod
    def variants(cls, problem: Problem) -> list["ClassRing"]:
        return [cls()] if len(problem.target.classes) >= MIN_CLASS_COUNT and problem.sample.basis.rank > 1 else []

    def _find_ring(self, problem: Problem) -> RingProjection | None:
        sample, target = problem.sample, problem.target
        means = target.compute_class_means(sample.train.z)
        ring = project_class_means(means)
        # Training means are noisy in every direction; their cross-product with validation means is unbiased.
        is_present = (problem.val_target.class_counts > 0)[:, None]
        agreement = (means - means.mean(0)) @ (problem.val_target.compute_class_means(sample.val.z) * is_present).T
        plane = normalize(ring.points, dim=0)
        in_plane = (plane.T @ agreement @ plane).diagonal()
        if in_plane.sum() > 0.8 * agreement.trace() and in_plane.min() > 0.25 * in_plane.max() > 0:
            return ring if ring.roundness > 0.85 else None
        ring = project_class_means(means * sample.basis.variance.sqrt())
        is_ring = ring.roundness > 0.88 and ring.neighbour_fraction > 0.7 and ring.variance_fraction < 0.8
        return ring if is_ring and len(means) >= _MIN_OFF_PLANE_CLASS_COUNT else None

    def fit(self, problem: Problem) -> FittedShape | None:
        if (ring := self._find_ring(problem)) is None or not _is_closed(ring, problem):
            return None
        class_directions = normalize(ring.points)
        train, val = (
            [Target(target.name, axis[target.values], target.known) for axis in class_directions.T]
            for target in (problem.target, problem.val_target)
        )
        fits = problem.sample.tune_probes(train, val)
        z = problem.sample.val.z
        noise = sum(float(t.compute_losses(fit(z)) @ t.weights) for fit, t in zip(fits, val, strict=True)) / 2
        weights = torch.cat([fit.weights for fit in fits]) / max(noise, 1e-3)
        return FittedShape.of(self, problem, weights, {"spokes": class_directions})

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        return coordinates @ params["spokes"].T

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        needs_edit = self.logits(coordinates, fitted.params, fitted.form).argmax(-1) != to
        rotated = coordinates.norm(dim=-1, keepdim=True) * fitted.params["spokes"][to]
        return torch.where(needs_edit[:, None], rotated, coordinates)

    def get_class_order(self, fitted: FittedShape) -> list[str]:
        """Return the class names in cyclic order, from the first class toward its neighbour with the lower index."""
        u, v = fitted.params["spokes"].T
        order = torch.atan2(v, u).argsort().tolist()
        first, *rest = order[order.index(0) :] + order[: order.index(0)]
        return [fitted.form.classes[k] for k in (first, *min(rest, rest[::-1]))]

    def details(self, fitted: FittedShape) -> Details:
        return Details(order=self.get_class_order(fitted), equivalent=["linear: a direction for each class"])

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        return 2 * to_unit_circle(target.values / len(target.classes))

    def phrase(self, fitted: FittedShape) -> str:
        return f"angular: its classes lie round a circle in the order {', '.join(self.get_class_order(fitted))}"
