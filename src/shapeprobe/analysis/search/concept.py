"""The shape search for one concept. It prunes unpromising shapes and adds folds only for uncertain verdicts."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from scipy.special import ndtri

from shapeprobe.analysis.search.comparison import ShapeCandidate
from shapeprobe.analysis.search.fits import ConceptFits
from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.analysis.search.verdict import decide_verdict, find_disagreement, matches_best
from shapeprobe.core.policy import Policy
from shapeprobe.shapes import Curved, FittedShape, Linear, Plane, ProjectedShape, Shape
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.scores import FOLD_OVERLAP_FACTOR

# These constants only prune the search. The policy decides the verdict.
#: Up to this rank, the MLP detects any nonlinear remainder of a nearly linear concept.
_MAX_LOW_RANK = 4
#: The search stops at a named shape whose loss is below this and close to the best.
_SOLVED_LOSS = 0.01
#: Paired z scores: the gain over the linear probe needed to continue, and the deficit at which a shape is dropped.
_MIN_GAIN_Z, _PRUNING_Z = 1.5, 4.5
#: Minimum relative gains: to refine a coarse fit (absolute, and as a ratio to the best coarse fit), and to grow it.
_MIN_REFINE_GAIN, _MIN_REFINE_RATIO, _MIN_GROWTH_GAIN = 0.2, 0.45, 0.6
#: Another fold is fitted if the verdict changes under these discovery and preference thresholds.
_LENIENT_Z_THRESHOLDS, _HIGH_PREFERENCE_Z = (2.0, 0.8), 2.6
_REFERENCE_TEST_COUNT = 10
_MAX_GROWTH_STEPS = 6
_MAX_HINT_DIMS = 3


@dataclass(frozen=True, eq=False)
class ShapeSearch:
    """The fixed inputs of a search. Each step takes the current fits and returns updated fits."""

    folds: FoldSamples
    kinds: Sequence[type[Shape]]
    policy: Policy
    #: The shape already found in an enclosing space. If set, the search stops at the first full-rank shape that either
    #: matches the MLP or wins as the same kind.
    expected: Shape | None = None

    def fit_linear(self, concept: str) -> ConceptFits:
        return ConceptFits(tuple(Problem(sample, concept) for sample in self.folds.samples)).fit_coarse([Linear()])

    def can_improve(self, fits: ConceptFits) -> bool:
        """Return whether any reader could still beat the linear probe by ``policy.margin``."""
        return fits.scores.compute_accuracy(fits.scores.linear) < 1 - self.policy.margin

    def is_unexplained(self, fits: ConceptFits) -> bool:
        """Return whether the linear probe has low accuracy or is worse than the MLP."""
        scores, policy = fits.scores, self.policy
        linear = scores.compute_accuracy(scores.linear)
        gap = scores.compute_accuracy(scores.select_best()) - linear
        if fits.problems[0].sample.basis.rank <= _MAX_LOW_RANK:
            return self.can_improve(fits) and (linear < 0.75 or gap > 0.6 * policy.margin)
        return self.can_improve(fits) and (linear < policy.good_enough or gap > 0.5 * policy.margin)

    def run(self, fits: ConceptFits, *, extra_folds: bool = True) -> ConceptFits:
        fits, guide = fits.fit_coarse(_list_variants(fits, (kind for kind in self.kinds if kind.refines_linear))), None
        if self.is_unexplained(fits) and self._passes_screening(fits):
            fits, guide = self._search_shapes(fits)
        while extra_folds and len(fits.problems) < self.folds.count and self._is_uncertain(fits):
            fits = self._add_fold(fits, guide)
        return fits

    def _passes_screening(self, fits: ConceptFits) -> bool:
        pooled: Counter[Hashable] = Counter()
        for problem in fits.problems:
            pooled.update(problem.screening_statistics)
        skips_screening = any(kind.always_tried for kind in self.kinds)
        fold_count = len(fits.problems)
        # Correct for multiple testing: the maximum of many z scores exceeds the maximum of a few by chance.
        correction = float(ndtri(1 / max(len(pooled), _REFERENCE_TEST_COUNT)) - ndtri(1 / _REFERENCE_TEST_COUNT))
        return (
            skips_screening
            or max(pooled.values()) / fold_count**0.5 / (FOLD_OVERLAP_FACTOR if fold_count > 1 else 1) + correction
            > self.policy.trace_z
        )

    def _search_shapes(self, fits: ConceptFits) -> tuple[ConceptFits, Shape | None]:
        kinds, tried = [kind for kind in self.kinds if not kind.refines_linear], []
        for batch in [[kind] for kind in kinds] if self.expected else [kinds]:
            tried += (shapes := _list_variants(fits, batch))
            fits = _try_shapes(fits, [shape for shape in shapes if shape.size <= 2])
            if not _is_solved(fits):
                fits = _try_shapes(fits, shapes)
            if self.expected and self._has_full_rank_match(fits, shapes):
                return fits, None
        if fits.scores.compute_paired_z(fits.scores.select_best(), fits.scores.linear) < _MIN_GAIN_Z:
            return fits, None
        fits = _try_shapes(fits, [shape for kind in kinds for shape in kind.runners_up(fits.problems[0])])
        fits = _try_shapes(fits, _list_variants(fits, [Plane]), always_refine=True)
        for _ in range(_MAX_GROWTH_STEPS):
            if not (larger := [shape for shape in _list_larger_shapes(fits) if shape not in tried]):
                break
            tried += larger
            fits = _try_shapes(fits, larger)
        best = fits.scores.select_best()
        if fits.scores.compute_accuracy(best) < 1 - self.policy.margin or not best.shape.is_named:
            fits = _try_shapes(fits, _list_variants(fits, [Curved]))
        return self._refit_in_subspace(fits, kinds)

    def _refit_in_subspace(self, fits: ConceptFits, kinds: list[type[Shape]]) -> tuple[ConceptFits, Shape | None]:
        """Refit simpler ``kinds`` in a flexible winner's subspace, since it may have won only by finding that."""
        winner = decide_verdict(fits.scores, self.policy)
        if winner is None or not winner.shape.is_flexible or winner.dims > _MAX_HINT_DIMS:
            return fits, None
        fits = replace(fits, problems=tuple(map(_add_subspace_hint, fits.problems, fits.active[winner.shape].by_fold)))
        simpler = [kind for kind in kinds if issubclass(kind, ProjectedShape) and not isinstance(winner.shape, kind)]
        for shape in dict.fromkeys(_list_variants(fits, simpler)):
            if shape.size == winner.dims:
                refitted = fits.refine_fit(shape, (problem.fit_coarse(shape) for problem in fits.problems))
                before, after = fits.active.get(shape), refitted.active.get(shape)
                fits = refitted if before is None or (after and after.loss < before.loss) else fits
        return fits, winner.shape

    def _has_full_rank_match(self, fits: ConceptFits, shapes: list[Shape]) -> bool:
        scores, rank = fits.scores, fits.problems[0].sample.basis.rank
        full_rank = [c for c in scores.candidates if c.shape in shapes and c.dims == rank]
        strict = replace(self.policy, preference_z=1.0)
        return self._matches_expected(fits) or any(
            matches_best(scores, c, scores.select_best(), strict) for c in full_rank
        )

    def _matches_expected(self, fits: ConceptFits) -> bool:
        verdict = decide_verdict(fits.scores, self.policy)
        if self.expected is None or verdict is None or verdict.shape.is_linear or not verdict.shape.is_named:
            return False
        return verdict.shape.is_called_as(self.expected) and verdict.dims == fits.problems[0].sample.basis.rank

    def _is_uncertain(self, fits: ConceptFits) -> bool:
        if self._matches_expected(fits):
            return False
        scores, policy = fits.scores, self.policy
        verdict = decide_verdict(scores, policy)
        # For nearly perfect readers, one fold has too few errors for a test to distinguish them.
        is_suboptimal = (
            verdict
            and not verdict.shape.is_linear
            and scores.compute_loss(verdict) > 1.5 * scores.compute_loss(scores.select_best())
        )
        if is_suboptimal and len(fits.problems) < 3:
            return True
        return any(
            find_disagreement(scores, policy, other)
            for other in (policy.at(*_LENIENT_Z_THRESHOLDS), replace(policy, preference_z=_HIGH_PREFERENCE_Z))
        )

    def _add_fold(self, fits: ConceptFits, guide: Shape | None) -> ConceptFits:
        """Refit the active shapes on the next fold."""
        scores = fits.scores
        for candidate in scores.candidates:
            is_required = candidate.shape in (Linear(), guide) or candidate.shape.refines_linear
            if not is_required and scores.compute_paired_z(scores.select_best(), candidate) > _PRUNING_Z:
                fits = fits.drop_shape(candidate.shape)
        problem = Problem(self.folds.sample(len(fits.problems)), fits.concept, fits.problems[0].related)
        fitted = {}
        if guide is not None and guide in fits.active:
            fitted[guide] = _fit_shape(guide, problem)
            problem = _add_subspace_hint(problem, fitted[guide])
        extended = ConceptFits((*fits.problems, problem), dropped=fits.dropped)
        for shape, fit in fits.active.items():
            extended = extended.with_fit(
                shape, (*fit.by_fold, fitted[shape] if shape in fitted else _fit_shape(shape, problem))
            )
        return extended


def _fit_shape(shape: Shape, problem: Problem) -> FittedShape | None:
    return problem.refine_fit(problem.fit_coarse(shape))


def _add_subspace_hint(problem: Problem, guide: FittedShape | None) -> Problem:
    if guide is None:
        return problem
    return replace(problem, hint=torch.linalg.qr(guide.frame.to_whitened(problem.sample.basis)[:, :-1].T).Q.T)


def _list_variants(fits: ConceptFits, kinds: Iterable[type[Shape]]) -> list[Shape]:
    return [shape for kind in kinds for problem in fits.problems for shape in kind.variants(problem)]


def _is_solved(fits: ConceptFits) -> bool:
    max_loss = min(_SOLVED_LOSS, fits.scores.compute_loss(fits.scores.select_best()) + _SOLVED_LOSS / 3)
    return any(fit.loss < max_loss for shape, fit in fits.active.items() if shape.is_named)


def _list_larger_shapes(fits: ConceptFits) -> list[Shape]:
    """Return larger versions of each competitive kind's best variant, unless the concept is solved."""
    if _is_solved(fits):
        return []
    kinds: dict[type, list[ShapeCandidate]] = {}
    for candidate in fits.scores.candidates:
        kinds.setdefault(type(candidate.shape), []).append(candidate)
    best_variants = [fits.scores.select_best(members) for members in kinds.values()]
    return [
        shape
        for c in best_variants
        if fits.scores.compute_relative_gain(c) > _MIN_GROWTH_GAIN
        for shape in c.shape.larger()
    ]


def _try_shapes(fits: ConceptFits, shapes: list[Shape], always_refine: bool = False) -> ConceptFits:
    """Fit ``shapes`` coarsely, refine those with enough relative gain, and drop the rest."""
    before, fits = fits.tried, fits.fit_coarse(shapes)
    scores = fits.scores
    coarse_candidates = [c for c in scores.candidates if c.shape not in before]
    max_gain = max(map(scores.compute_relative_gain, coarse_candidates), default=0.0)
    has_gain = scores.compute_paired_z(scores.select_best(), scores.linear) > _MIN_GAIN_Z
    for candidate in coarse_candidates:
        if always_refine or (
            has_gain and scores.compute_relative_gain(candidate) > max(_MIN_REFINE_RATIO * max_gain, _MIN_REFINE_GAIN)
        ):
            fits = fits.refine_fit(candidate.shape, fits.active[candidate.shape].by_fold)
        else:
            fits = fits.drop_shape(candidate.shape)
    return fits
