"""A number encoded as an angle: ridge regression predicts ``(cos, sin)``, and the posterior mean decodes it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import to_unit_circle
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.target import Target

_MAX_GRID_SIZE = 180


def fit_point_probes(
    problem: Problem, train: Tensor, val: Tensor, known: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor]:
    """Return ridge weights for each column of ``train``, and each one's unexplained variance fraction on ``val``."""
    train_targets, val_targets = (
        [Target(problem.concept, column, rows) for column in points.T]
        for points, rows in zip((train, val), known, strict=True)
    )
    fits = problem.sample.tune_probes(train_targets, val_targets)
    unexplained = [1 - target.score(fit(problem.sample.val.z)) for fit, target in zip(fits, val_targets, strict=True)]
    return torch.cat([fit.weights for fit in fits]), train.new_tensor(unexplained)


def embed_on_circle(values: Tensor, period: Tensor | float) -> Tensor:
    return to_unit_circle(values / period)


def build_angle_params(target: Target, period: Tensor, noise: Tensor) -> Params:
    """Return the parameters of ``decode_angle``: the target's distinct values, ``period`` and ``noise``."""
    values = target.values[target.known]
    levels = values.unique()
    if len(levels) > _MAX_GRID_SIZE:
        levels = torch.linspace(float(levels[0]), float(levels[-1]), _MAX_GRID_SIZE, device=values.device)
    return {"levels": levels, "period": period, "noise": noise.clamp_min(5e-4)}


def decode_angle(coordinates: Tensor, params: Params) -> Tensor:
    posterior = (coordinates @ embed_on_circle(params["levels"], params["period"]).T / params["noise"]).softmax(-1)
    return posterior @ params["levels"][:, None]


@dataclass(frozen=True)
class Circle(Shape):
    name = "angular"
    edit = "turn the angle and keep the radius"

    @classmethod
    def variants(cls, problem: Problem) -> list["Circle"]:
        return [cls()] if problem.target.numeric else []

    def fit(self, problem: Problem) -> FittedShape | None:
        target, val, z = problem.target, problem.val_target, problem.sample.train.z
        levels = target.values[target.known].unique()
        # The shortest period is the range plus one step, as 24 for hours 0 to 23. Longer ones give partial circles.
        min_period = (levels[-1] - levels[0]) * len(levels) / max(len(levels) - 1, 1)
        periods = min_period * 1.01 ** torch.arange(71, device=z.device)
        points = embed_on_circle(target.values, periods[:, None])
        points = (points - (target.weights @ points)[:, None]) * target.weights.sqrt()[:, None]
        explained = (points.mT * target.weights.sqrt() @ z).square().sum(-1) / points.square().sum(1)
        period = periods[explained.sum(1).argmax()]
        known = (target.known, val.known)
        weights, unexplained = fit_point_probes(
            problem, embed_on_circle(target.values, period), embed_on_circle(val.values, period), known
        )
        if unexplained.max() > 0.8:
            return None
        noise = unexplained.mean() / 2
        return FittedShape.of(self, problem, weights, build_angle_params(target, period, noise))

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        return decode_angle(coordinates, params)

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        return coordinates.norm(dim=-1, keepdim=True) * embed_on_circle(to, fitted.params["period"])

    def details(self, fitted: FittedShape) -> Details:
        return Details(period=float(fitted.params["period"]) * fitted.form.scale)

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        """Map the range of ``target`` to one full turn, with a gap of one level between its ends."""
        levels = target.values.unique() if target.levels is None else target.levels
        span = (levels[-1] - levels[0]).clamp_min(1e-12)
        return 2 * to_unit_circle((target.values - levels[0]) / span * (1 - 1 / len(levels)))

    def phrase(self, fitted: FittedShape) -> str:
        # Decoding an angle does not show whether the values cover the full circle.
        return f"angular: an angle, at one turn for every {self.details(fitted).period:.3g}"
