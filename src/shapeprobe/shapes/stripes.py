"""Two classes that alternate along one axis: ``λ · (cos(u / λ − phase) − level)``."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.nonlinear import Nonlinear
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.projected import START_SCALE, ProjectedShape

_WAVE_SCALE = 3.0
_MIN_STRIPE_COUNT = 4  # three stripes are a band


@dataclass(frozen=True)
class Stripes(ProjectedShape):
    dims: int = 1
    name = Nonlinear.name
    is_named = False
    edit = "move along the axis to the next stripe"

    @classmethod
    def variants(cls, problem: Problem) -> list["Stripes"]:
        return [cls()] if problem.has_alternation("stripes") else []

    def projections(self, problem: Problem, random: Random) -> Tensor:
        wave = problem.alternations.get("stripes")
        axis = (wave.directions if wave else problem.pool[:1]) @ problem.pool.T
        return (axis * _WAVE_SCALE / START_SCALE).expand(self.starts, -1, -1)

    def start(self, count: int, random: Random) -> Params:
        zero = 0 * random.uniform(count, 1)
        # Adjacent restarts have opposite signs, so phases from 0 to π cover all cases.
        return {
            "level": zero,
            "phase": zero + torch.arange(count, device=zero.device)[:, None] // 2 * 2 * math.pi / count,
        }

    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        return _WAVE_SCALE * ((coordinates[..., 0] / _WAVE_SCALE - params["phase"]).cos() - params["level"])

    def _compute_stripe_position(self, coordinates: Tensor, params: Params) -> Tensor:
        return (coordinates[..., 0] / _WAVE_SCALE - params["phase"]) / math.pi

    def is_proper(self, coordinates: Tensor, params: Params) -> bool:
        row_counts = self._compute_stripe_position(coordinates, params).round().unique(return_counts=True)[1]
        return int((row_counts > 0.03 * len(coordinates)).sum()) >= _MIN_STRIPE_COUNT

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        """Move each row not predicted as ``to`` to the middle of the nearest stripe of that class."""
        needs_edit = fitted.form.predict_values(self.logits(coordinates, fitted.params, fitted.form)) != to
        odd = ((to == 1) != (fitted.params["polarity"][0] > 0)).float()
        stripe = ((self._compute_stripe_position(coordinates, fitted.params) - odd) / 2).round() * 2 + odd
        return torch.where(
            needs_edit[:, None], ((stripe * math.pi + fitted.params["phase"]) * _WAVE_SCALE)[:, None], coordinates
        )

    def details(self, fitted: FittedShape) -> Details:
        return Details()

    def phrase(self, fitted: FittedShape) -> str:
        return "non-linear: its two classes alternate in stripes along one axis"
