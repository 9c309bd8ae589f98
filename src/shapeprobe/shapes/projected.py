"""Shapes defined by a boundary in a few linear coordinates. A subclass only provides the signed distance."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random
from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import require_binary, whiten_points
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.lbfgs import MinimizeResult, ObjectiveValue, minimize
from shapeprobe.solvers.logistic import DesignMatrix
from shapeprobe.solvers.spectrum import compute_shrinkage, estimate_shrinkage
from shapeprobe.solvers.target import Target

_COARSE_FIT_ROWS = 1000
START_SCALE = 2.5
# The prior on a coordinate's scale: logits change by about this much per standard deviation.
_SHARPNESS = 10.0
# With few rows the classes overlap, and a stronger penalty estimates the boundary more accurately.
_LOW_DATA_PENALTY_FACTOR = 5.0
_PILOT_STEPS = 10
_CURVATURE = 0.03
_MIN_SHARPENING_LOSS, _MAX_SHARPENING_LOSS = 0.003, 0.04


@dataclass(frozen=True)
class ProjectedShape(Shape):
    """A shape fitted from several restarts within ``problem.pool``, then refined on the full site.

    ``distance`` should have a gradient norm of about 1, like a signed distance. The projection's scale then determines
    the sharpness of the boundary, and one penalty suits every shape.
    """

    dims: int = 2

    starts: ClassVar[int] = 6
    steps: ClassVar[tuple[int, int]] = (20, 50)  # the step limits of ``fit`` and ``polish``

    @abstractmethod
    def start(self, count: int, random: Random) -> Params:
        """Return initial parameters for ``count`` restarts, each ``[count, 1, ...]``. Coordinates have scale 2.5."""

    @abstractmethod
    def distance(self, coordinates: Tensor, params: Params) -> Tensor:
        """Map ``[..., rows, dims]`` coordinates to ``[..., rows]`` signed distances, positive inside the boundary."""

    def is_proper(self, coordinates: Tensor, params: Params) -> bool:
        """Return false if part of the shape contains no rows, so that the fit is equivalent to a simpler shape."""
        return True

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        logits = self.distance(coordinates, params)[..., None] * normalize(params["polarity"], dim=-1)
        return logits if form.binary else logits + params["intercept"]

    @property
    def size(self) -> int:
        return self.dims

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        """Whiten and scale ``coordinates``, then move class 1 inside the initial boundary and class 0 outside."""
        require_binary(self, target)
        params = {name: value[0] for name, value in self.start(1, Random(0, coordinates.device)).items()}
        positions = START_SCALE * whiten_points(coordinates)
        for _ in range(8):
            with torch.enable_grad():
                margin = self.distance(positions.requires_grad_(), params) * (2 * target.values - 1)
                positions = (
                    positions - 0.35 * torch.autograd.grad((1 - margin).relu().square().sum(), positions)[0]
                ).detach()
        return positions

    def inside(self, fitted: FittedShape) -> str:
        """Describe the class, or the end of the numeric range, that is farthest inside the boundary."""
        return self._describe_extreme(fitted, fitted.params["polarity"][0])

    def outside(self, fitted: FittedShape) -> str:
        return self._describe_extreme(fitted, -fitted.params["polarity"][0])

    def _describe_extreme(self, fitted: FittedShape, polarity: Tensor) -> str:
        form = fitted.form
        if form.numeric:
            return "high values" if polarity[0] > 0 else "low values"
        return f"class {form.classes[int(form.predict_values(polarity))]}"

    def details(self, fitted: FittedShape) -> Details:
        return Details(inside=self.inside(fitted).removeprefix("class "))

    def projections(self, problem: Problem, random: Random) -> Tensor:
        """Return ``[starts, dims, pool]`` initial projections.

        Two use the strongest signals, two add the linear probe's direction, and the rest are random combinations.
        """
        size = len(problem.pool)
        decay = 0.6 ** torch.arange(size, device=problem.pool.device)
        decay[-1] = 0.5
        combinations = random.normal(self.starts, size, self.dims) * decay[:, None]
        combinations[:4, self.dims :] *= 0.02
        combinations[2:4, -1] = combinations[2:4, self.dims - 1].clone() * 5
        return torch.linalg.qr(combinations).Q.mT if self.dims == 1 else _rotate_randomly(combinations, random)

    def fit(self, problem: Problem) -> FittedShape | None:
        pool, random = problem.pool, problem.create_random()
        if len(pool) < self.dims:
            return None
        rows = _sample_balanced_rows(problem.target, random)
        target = problem.target[rows]
        projections = torch.nn.functional.pad(START_SCALE * self.projections(problem, random), (0, 1))
        count = len(projections)
        params = self.start(count, random)
        signs = 1 - 2 * (torch.arange(count, device=pool.device) % 2.0)[:, None, None]
        design = DesignMatrix(problem.sample.train.z[rows] @ pool.T)
        params = self._initialise_readout(design.forward(projections).mT, params, target, signs) | params
        prior = compute_shrinkage(problem.sample.basis.variance, problem.depth)
        if target.numeric:
            projections = projections / START_SCALE
        weights, params = self._minimize_loss(
            design, target, projections, params, self.steps[0], _compute_penalty(problem, prior)
        )
        weights = torch.cat([weights[:, :-1] @ pool, weights[:, -1:]], 1)
        return FittedShape.of(self, problem, weights, params)

    def _initialise_readout(self, coordinates: Tensor, params: Params, target: Target, signs: Tensor) -> Params:
        polarity = signs
        if target.output_count > 1:
            polarity = ((self.distance(coordinates, params) * target.weights) @ target.centred)[:, None]
        intercept = torch.zeros_like(polarity)
        return {
            "polarity": normalize(polarity, dim=-1),
            "intercept": intercept,
            "floor": intercept[..., 0] - 3.5,
        }

    def polish(self, problem: Problem, fitted: FittedShape) -> FittedShape | None:
        basis, steps = problem.sample.basis, self.steps[1]
        prior = torch.ones_like(basis.variance)
        penalty = _compute_penalty(problem, prior)
        if problem.depth < basis.rank:
            # A short pilot fit under a generic prior locates the shape in the spectrum; the final prior is based on it.
            prior = compute_shrinkage(basis.variance, problem.depth // 2)
            weights = self._minimize_from_fit(
                problem, fitted, _PILOT_STEPS, _LOW_DATA_PENALTY_FACTOR * _compute_penalty(problem, prior), prior
            )[0]
            prior, steps = estimate_shrinkage(weights[:, :-1]), steps // 2
            penalty = _LOW_DATA_PENALTY_FACTOR * _compute_penalty(problem, prior)
        refined = self._refit_shape(problem, fitted, steps, penalty, prior)
        # If the classes are almost separated, a weaker penalty can estimate the boundary more accurately.
        if (
            refined
            and _MIN_SHARPENING_LOSS < (loss := _compute_validation_loss(problem, refined)) < _MAX_SHARPENING_LOSS
        ):
            sharper = self._refit_shape(problem, fitted, steps, penalty / 100, prior)
            if sharper and _compute_validation_loss(problem, sharper) < loss:
                return sharper
        return refined

    def _minimize_from_fit(
        self, problem: Problem, fitted: FittedShape, steps: int, penalty: float, prior: Tensor
    ) -> tuple[Tensor, Params]:
        weights, params = (
            fitted.frame.to_whitened(problem.sample.basis)[None],
            {k: v[None] for k, v in fitted.params.items()},
        )
        return self._minimize_loss(problem.sample.design, problem.target, weights, params, steps, penalty, prior)

    def _refit_shape(
        self, problem: Problem, fitted: FittedShape, steps: int, penalty: float, prior: Tensor
    ) -> FittedShape | None:
        sample = problem.sample
        weights, params = self._minimize_from_fit(problem, fitted, steps, penalty, prior)
        if not self.is_proper(sample.design.forward(weights[None])[0].T[problem.target.known], params):
            return None
        return FittedShape.of(self, problem, weights, params)

    def _minimize_loss(
        self,
        design: DesignMatrix,
        target: Target,
        weights: Tensor,
        params: Params,
        steps: int,
        penalty: float,
        prior: Tensor | None = None,
    ) -> tuple[Tensor, Params]:
        """Minimise the penalised loss from all restarts as one batch. Return the best weights and parameters."""
        shapes = [weights.shape, *(value.shape for value in params.values())]
        sizes = [shape[1:].numel() for shape in shapes]

        def unpack_parameters(flat: Tensor) -> tuple[Tensor, Params]:
            first, *rest = (part.view(shape) for part, shape in zip(flat.split(sizes, 1), shapes, strict=True))
            return first, dict(zip(params, rest, strict=True))

        start = torch.cat([value.flatten(1) for value in (weights, *params.values())], 1)
        decay = torch.full_like(start[0], 0.02 * penalty)
        decay[: sizes[0]].view(shapes[0][1:])[:, :-1] = penalty if prior is None else penalty / prior
        # Strongly penalised components have high curvature, so the preconditioner shortens their steps.
        preconditioner = (1 / (1 + (decay - penalty).clamp_min(0) / _CURVATURE)).expand_as(start)

        def evaluate_objective(flat: Tensor) -> ObjectiveValue:
            with torch.enable_grad():
                flat = flat.detach().requires_grad_()
                projection, head = unpack_parameters(flat)
                coordinates = design.forward(projection.detach()).requires_grad_()
                floor = 0.6 * head["floor"].sigmoid() + 1e-5
                loss = (
                    target.compute_losses(self.logits(coordinates.mT, head, target).clamp(-40, 40), floor)
                    @ target.weights
                )
                coordinate_gradient, gradient = torch.autograd.grad(loss.sum(), (coordinates, flat))
            flat = flat.detach()
            gradient = gradient + decay * flat
            gradient[:, : sizes[0]] += design.backward(coordinate_gradient.contiguous()).flatten(1)
            return ObjectiveValue(loss.detach() + 0.5 * flat.square() @ decay, gradient, preconditioner)

        result: MinimizeResult = minimize(evaluate_objective, start, steps=steps, tolerance=2e-4)
        best = result.loss.argmin()
        weights, params = unpack_parameters(result.x)
        return weights[best], {name: value[best] for name, value in params.items()}


def _compute_penalty(problem: Problem, prior: Tensor) -> float:
    target = problem.target
    effective_rows = 1 / float(target.weights.square().sum())
    return float(prior.sum()) / (_SHARPNESS**2 * effective_rows) * (0.1 if target.numeric else 1.0)


def _compute_validation_loss(problem: Problem, fitted: FittedShape) -> float:
    target = problem.val_target
    return float(target.compute_calibrated_losses(fitted.logits(problem.sample.val.x)) @ target.weights)


def _rotate_randomly(combinations: Tensor, random: Random) -> Tensor:
    count, _, dims = combinations.shape
    return torch.linalg.qr(random.normal(count, dims, dims)).Q @ torch.linalg.qr(combinations).Q.mT


def _sample_balanced_rows(target: Target, random: Random) -> Tensor:
    """Sample up to ``_COARSE_FIT_ROWS`` labelled row indices by weight, so that rare classes are represented."""
    keys = random.uniform(len(target)).log() / target.weights
    return keys.topk(min(_COARSE_FIT_ROWS, int(target.known.sum()))).indices


def compute_min_fraction(labels: Tensor, count: int) -> float:
    """Return the relative frequency of the rarest of the ``count`` classes in ``labels``."""
    return float(torch.bincount(labels.long(), minlength=count).min()) / max(len(labels), 1)
