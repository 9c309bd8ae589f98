"""Two numbers encoded as latitude and longitude: ``(cos φ cos λ, cos φ sin λ, sin φ)``."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.circle import build_angle_params, decode_angle, embed_on_circle, fit_point_probes
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.target import Target

_MAX_PARTNER_COUNT = 8


def _get_original_values(column: Target) -> Tensor:
    return column.to_original_units(column.values)


def infer_full_turn(latitude: Target, longitude: Target) -> float | None:
    """Return 2π or 360 if the ranges of ``latitude`` and ``longitude`` are valid in that unit, else ``None``."""
    north, east = _get_original_values(latitude)[latitude.known], _get_original_values(longitude)[longitude.known]
    for turn in (2 * math.pi, 360.0):
        if north.abs().max() <= 0.2501 * turn and 0.5 * turn < east.max() - east.min() <= 1.001 * turn:
            return turn
    return None


def embed_on_sphere(latitude: Tensor, longitude: Tensor, turn: float) -> Tensor:
    ring, height = embed_on_circle(latitude, turn).unbind(-1)
    return torch.cat([ring[:, None] * embed_on_circle(longitude, turn), height[:, None]], 1)


@dataclass(frozen=True)
class Sphere(Shape):
    """The concept is the latitude if ``is_latitude``, else the longitude; ``partner`` is the other."""

    partner: str = ""
    is_latitude: bool = False
    turn: float = 360.0

    name = "angular"
    edit = "move over the sphere"
    refines_linear = True

    @classmethod
    def variants(cls, problem: Problem) -> list["Sphere"]:
        target, variants = problem.target, []
        for name in problem.sample.contexts:
            partner = problem.sample.train.columns[name]
            if target.numeric and partner.numeric and name != problem.concept:
                for is_latitude, pair in ((True, (target, partner)), (False, (partner, target))):
                    if turn := infer_full_turn(*pair):
                        variants.append(cls(name, is_latitude, turn))
        return variants[:_MAX_PARTNER_COUNT]

    @property
    def context(self) -> tuple[str, ...]:
        return (self.partner,)

    def is_confirmed(self, problem: Problem, fitted: FittedShape) -> bool:
        return True

    def fit(self, problem: Problem) -> FittedShape | None:
        names = (problem.concept, self.partner) if self.is_latitude else (self.partner, problem.concept)
        points, known = [], []
        for rows in (problem.sample.train, problem.sample.val):
            latitude, longitude = (rows.columns[name] for name in names)
            # Measure from the mean longitude, to match the standardised values that ``decode_angle`` uses.
            east = longitude.values * longitude.scale
            points.append(
                torch.cat(
                    [
                        embed_on_sphere(_get_original_values(latitude), east, self.turn),
                        embed_on_circle(east, self.turn),
                    ],
                    1,
                )
            )
            known.append(latitude.known & longitude.known)
        weights, unexplained = fit_point_probes(problem, points[0], points[1], (known[0], known[1]))
        # Reject a cylinder, on which the unit circle is predicted better than the circle scaled by cos(latitude).
        if unexplained[:3].max() > 0.6 or unexplained[:2].sum() > unexplained[3:].sum():
            return None
        period = unexplained.new_tensor(self.turn / problem.target.scale)
        return FittedShape.of(
            self, problem, weights[:3], build_angle_params(problem.target, period, unexplained[:2].mean() / 3)
        )

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        if not self.is_latitude:
            return decode_angle(coordinates[..., :2], params)
        angle = torch.atan2(coordinates[..., 2:], coordinates[..., :2].norm(dim=-1, keepdim=True))
        return (angle * self.turn / (2 * math.pi) - form.centre) / form.scale

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        flat, height = coordinates[:, :2], coordinates[:, 2:]
        if not self.is_latitude:
            return torch.cat([flat.norm(dim=1, keepdim=True) * embed_on_circle(to, fitted.params["period"]), height], 1)
        longitude = torch.atan2(flat[:, 1], flat[:, 0]) * self.turn / (2 * math.pi)
        latitude = to * fitted.form.scale + fitted.form.centre
        return coordinates.norm(dim=1, keepdim=True) * embed_on_sphere(latitude, longitude, self.turn)

    def details(self, fitted: FittedShape) -> Details:
        return Details(sphere="latitude") if self.is_latitude else Details(sphere="longitude", period=self.turn)

    def on_globe(
        self, fitted: FittedShape, coordinates: Tensor, columns: Mapping[str, Target]
    ) -> tuple[Tensor, Tensor]:
        pair = columns[fitted.form.name], columns[self.partner]
        latitude, longitude = pair if self.is_latitude else pair[::-1]
        x, y, z = coordinates.T
        north, east = (angle * self.turn / (2 * math.pi) for angle in (z.atan2(x.hypot(y)), y.atan2(x)))
        # The coordinates measure longitude from its mean.
        predicted = embed_on_sphere(north, east + longitude.centre, self.turn)
        return predicted, embed_on_sphere(_get_original_values(latitude), _get_original_values(longitude), self.turn)

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        pair = _get_original_values(target), _get_original_values(others[self.partner])
        latitude, longitude = pair if self.is_latitude else pair[::-1]
        return 2 * embed_on_sphere(latitude, longitude, self.turn)

    @property
    def size(self) -> int:
        return 3

    def phrase(self, fitted: FittedShape) -> str:
        role, partner = ("latitude", "longitude") if self.is_latitude else ("longitude", "latitude")
        descriptions = {"latitude": "from pole to pole", "longitude": "round the equator"}
        return f"angular: on a sphere it runs {descriptions[role]}, and {self.partner} runs {descriptions[partner]}"
