"""Reject a verdict that contradicts its test scores. Test rows are not used for any other selection."""

from collections.abc import Mapping
from typing import NamedTuple

from scipy.special import ndtr, ndtri

from shapeprobe.analysis.search.cell import SearchCell
from shapeprobe.analysis.search.comparison import ShapeCandidate
from shapeprobe.analysis.search.verdict import decide_verdict
from shapeprobe.probing.evidence.scoring import HeldOutScore
from shapeprobe.probing.results.evidence import DistributionShift
from shapeprobe.shapes import Linear, Shape

# A threshold counts as shifted if the optimal threshold would score this much higher.
_MIN_THRESHOLD_GAIN = 0.1


class CheckedVerdict(NamedTuple):
    """The cell with its final verdict, and that verdict's test score."""

    cell: SearchCell
    score: HeldOutScore
    shift: DistributionShift | None = None


def check_on_test_rows(
    cell: SearchCell, score: HeldOutScore, competing: Mapping[Shape, HeldOutScore], test_is_given: bool
) -> CheckedVerdict:
    """Confirm or overrule the verdict of ``cell``, given its test ``score`` and the ``competing`` shapes' scores."""
    policy, linear = cell.policy, competing[Linear()]
    if cell.verdict and test_is_given and (shift := _detect_shift(cell, score)):
        return CheckedVerdict(cell, score, shift)
    # A reader that clearly outscores a linear probe which beats the baseline has beaten it too.
    outscores = linear.beats_baseline and score.accuracy > linear.interval[1]
    if cell.verdict and (score.beats_baseline or outscores):
        if cell.shape.can_hide and score.accuracy <= linear.accuracy and linear.beats_baseline:
            return CheckedVerdict(cell.override_verdict(_get_candidate(cell, Linear())), linear)
        return CheckedVerdict(cell, score)
    scores = cell.representative.scores
    for candidate in filter(
        None, (scores.linear, decide_verdict(scores, policy.at(1.0, policy.preference_z)), scores.select_best())
    ):
        candidate_score = competing.get(candidate.shape)
        if (
            candidate_score
            and candidate_score.beats_baseline
            and candidate_score.z > policy.discovery_z
            and candidate_score.accuracy >= candidate_score.baseline + policy.margin
        ):
            is_decisive = (
                candidate.shape.is_linear or candidate_score.accuracy > linear.interval[1] or not linear.beats_baseline
            )
            return (
                CheckedVerdict(cell.override_verdict(candidate), candidate_score)
                if is_decisive
                else CheckedVerdict(cell.override_verdict(scores.linear), linear)
            )
    return CheckedVerdict(cell.override_verdict(None) if cell.verdict else cell, linear)


def _get_candidate(cell: SearchCell, shape: Shape) -> ShapeCandidate:
    return cell.representative.active[shape].candidate


def _detect_shift(cell: SearchCell, score: HeldOutScore) -> DistributionShift | None:
    """Detect an inverted or shifted threshold on a user-supplied test set."""
    expected = cell.representative.active[cell.shape].accuracy
    if not cell.representative.target.binary or score.auroc is None or abs(score.auroc_z) < cell.policy.discovery_z:
        return None
    if score.auroc < 0.5:
        return DistributionShift(kind="inverted", validation_accuracy=expected)
    # The accuracy of the optimal threshold on two Gaussian classes of equal variance.
    optimal_accuracy = float(ndtr(ndtri(score.auroc) / 2**0.5))
    shifted = optimal_accuracy > max(score.accuracy + _MIN_THRESHOLD_GAIN, score.interval[1])
    return DistributionShift(kind="threshold", validation_accuracy=expected) if shifted else None
