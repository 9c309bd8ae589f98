"""The shapes fitted for one concept. Immutable: each search step returns a new instance."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from itertools import starmap
from statistics import fmean
from typing import Self

import torch

from shapeprobe.analysis.search.comparison import ShapeCandidate, ShapeComparison
from shapeprobe.analysis.search.unequal_variance import compute_gaussian_gap
from shapeprobe.shapes import FittedShape, Linear, Shape
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.target import Target


@dataclass(frozen=True, eq=False)
class ShapeFit:
    """One shape's fit on each fold (``None`` if it failed), and its validation scores."""

    by_fold: tuple[FittedShape | None, ...]
    candidate: ShapeCandidate
    loss: float
    accuracy: float

    @property
    def first(self) -> FittedShape:
        return next(fitted for fitted in self.by_fold if fitted)


@dataclass(frozen=True, eq=False)
class ConceptFits:
    #: One fitting problem for each fold in use.
    problems: tuple[Problem, ...]
    active: Mapping[Shape, ShapeFit] = field(default_factory=dict)
    #: Pruned shapes. They are reported, but not fitted again.
    dropped: Mapping[Shape, ShapeFit] = field(default_factory=dict)

    @property
    def concept(self) -> str:
        return self.problems[0].concept

    @cached_property
    def target(self) -> Target:
        """The concept's labels on the concatenated validation rows of all folds."""
        return Target.concatenate([problem.val_target for problem in self.problems])

    @cached_property
    def scores(self) -> ShapeComparison:
        groups = torch.cat([problem.sample.val.groups for problem in self.problems])
        return ShapeComparison(self.target, groups, [fit.candidate for fit in self.active.values()], len(self.problems))

    @property
    def tried(self) -> Mapping[Shape, ShapeFit]:
        return {**self.active, **self.dropped}

    def get_reader(self, shape: Shape, fold: int) -> FittedShape:
        """Return the fit of ``shape`` on ``fold``, falling back to the linear probe if there is none."""
        by_fold = self.tried[shape].by_fold if shape in self.tried else ()
        return next(filter(None, by_fold[fold : fold + 1]), None) or Linear().fit(self.problems[fold])

    def with_fit(self, shape: Shape, by_fold: Iterable[FittedShape | None]) -> Self:
        """Return a copy with ``by_fold`` as the fit of ``shape``, or without ``shape`` if most folds failed."""
        by_fold, dropped = tuple(by_fold), {other: fit for other, fit in self.dropped.items() if other != shape}
        if 2 * sum(fitted is not None for fitted in by_fold) < len(by_fold):
            return replace(self, active={s: fit for s, fit in self.active.items() if s != shape}, dropped=dropped)
        pairs, target = zip(by_fold, self.problems, strict=True), self.target
        logits = torch.cat(
            [(fitted or Linear().fit(problem)).logits(problem.sample.val.x) for fitted, problem in pairs]
        )
        first, losses = next(filter(None, by_fold)), target.compute_calibrated_losses(logits)
        fitted = [(fitted, problem) for fitted, problem in zip(by_fold, self.problems, strict=True) if fitted]
        gap = cache(lambda: fmean(starmap(compute_gaussian_gap, fitted)))
        confirmed = fmean(shape.is_confirmed(problem, fold_fit) for fold_fit, problem in fitted) > 0.5
        candidate = ShapeCandidate(shape, first.dims, logits, losses, target.score_rows(logits), confirmed, gap)
        fit = ShapeFit(by_fold, candidate, float(losses @ target.weights), target.score(logits))
        return replace(self, active={**self.active, shape: fit}, dropped=dropped)

    def fit_coarse(self, shapes: Iterable[Shape]) -> Self:
        """Add an unrefined fit for each of ``shapes`` that has not been tried."""
        for shape in dict.fromkeys(shapes):
            if shape not in self.tried:
                self = self.with_fit(shape, (problem.fit_coarse(shape) for problem in self.problems))
        return self

    def refine_fit(self, shape: Shape, coarse_fits: Iterable[FittedShape | None]) -> Self:
        return self.with_fit(shape, map(Problem.refine_fit, self.problems, coarse_fits))

    def drop_shape(self, shape: Shape) -> Self:
        active = {other: fit for other, fit in self.active.items() if other != shape}
        return replace(self, active=active, dropped={**self.dropped, shape: self.active[shape]})
