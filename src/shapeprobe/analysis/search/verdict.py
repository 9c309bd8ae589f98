"""The verdict, as a pure function of validation scores and a policy."""

from shapeprobe.analysis.search.comparison import ShapeCandidate, ShapeComparison
from shapeprobe.core.policy import Policy


def beats_chance(scores: ShapeComparison, candidate: ShapeCandidate, policy: Policy) -> bool:
    """Return whether ``candidate`` exceeds chance significantly and by ``policy.margin``."""
    exceeds_margin = scores.compute_accuracy(candidate) >= scores.target.baseline + policy.margin
    return exceeds_margin and scores.compute_chance_z(candidate) > policy.discovery_z


def beats_candidate(
    scores: ShapeComparison, candidate: ShapeCandidate, other: ShapeCandidate, z: float, margin: float
) -> bool:
    return (
        scores.compute_accuracy(candidate) - scores.compute_accuracy(other) >= margin
        and scores.compute_paired_z(candidate, other) > z
    )


def matches_best(scores: ShapeComparison, candidate: ShapeCandidate, best: ShapeCandidate, policy: Policy) -> bool:
    """Return whether ``candidate`` is not significantly worse than ``best``."""
    tolerance = max(policy.trivial_loss, policy.trivial_share * scores.compute_loss(best))
    gap = scores.compute_loss(candidate) - scores.compute_loss(best)
    return gap <= tolerance or scores.compute_paired_z(best, candidate) < policy.preference_z


def is_variance_artifact(scores: ShapeComparison, candidate: ShapeCandidate, policy: Policy) -> bool:
    """Return whether two classes are linearly separated and ``candidate`` gains only from unequal variances."""
    if not scores.target.binary or candidate.confirmed:
        return False
    gain, linear = (scores.compute_accuracy(c) - scores.target.baseline for c in (candidate, scores.linear))
    return linear >= policy.linear_share * gain and candidate.gaussian_gap() < policy.gaussian_share * (gain - linear)


def decide_verdict(scores: ShapeComparison, policy: Policy) -> ShapeCandidate | None:
    """Return the simplest candidate that matches the best, or ``None`` if the concept is absent."""
    linear = scores.linear
    readers = [c for c in scores.candidates if not c.shape.is_linear and beats_chance(scores, c, policy)]
    is_linear_significant = beats_chance(scores, linear, policy)
    # A marginally significant linear probe must be beaten at the same threshold as a significant one.
    is_linear_marginal = beats_chance(scores, linear, policy.at(policy.preference_z, policy.preference_z))
    min_z = policy.discovery_z if is_linear_significant or is_linear_marginal else policy.preference_z
    winners = [c for c in readers if beats_candidate(scores, c, linear, min_z, policy.margin)]
    if winners and not (is_linear_significant and is_variance_artifact(scores, scores.select_best(winners), policy)):
        return _select_simplest(scores, readers, winners, policy)
    if not (is_linear_significant or (readers and is_linear_marginal)):
        return None
    refinements = [c for c in readers if c.shape.refines_linear]
    refinements = [c for c in refinements if not beats_candidate(scores, linear, c, policy.preference_z, policy.margin)]
    return min(refinements, key=lambda c: c.complexity, default=linear)


def _select_simplest(
    scores: ShapeComparison, readers: list[ShapeCandidate], winners: list[ShapeCandidate], policy: Policy
) -> ShapeCandidate:
    """Select the simplest candidate that matches the best. An MLP must beat every named shape by the margin."""
    best = scores.select_best(winners)
    midpoint_loss = (scores.compute_loss(scores.linear) + scores.compute_loss(best)) / 2
    eligible = [c for c in readers if c.shape.is_named and scores.compute_loss(c) < midpoint_loss]
    if not best.shape.is_named:
        if not eligible or beats_candidate(
            scores, best, scores.select_best(eligible), policy.preference_z, policy.margin
        ):
            eligible = [c for c in winners if not c.shape.is_named]
        best = scores.select_best(eligible)
    return min((c for c in eligible if matches_best(scores, c, best, policy)), key=lambda c: c.complexity, default=best)


def find_disagreement(
    scores: ShapeComparison, policy: Policy, other: Policy
) -> tuple[ShapeCandidate | None, ShapeCandidate | None] | None:
    """Return the verdicts under ``policy`` and ``other`` if they differ, otherwise ``None``."""
    pair = decide_verdict(scores, policy), decide_verdict(scores, other)
    names = {c and ((c.dims, c.shape.simplicity) if c.shape.is_named else "unnamed") for c in pair}
    return pair if len(names) > 1 else None
