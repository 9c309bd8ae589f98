"""Verdict stability: a verdict is settled if it is insensitive to the decision thresholds."""

from dataclasses import replace

from shapeprobe.analysis.search.cell import SearchCell
from shapeprobe.analysis.search.comparison import ShapeCandidate
from shapeprobe.analysis.search.verdict import decide_verdict, find_disagreement
from shapeprobe.probing.evidence.scoring import HeldOutScore
from shapeprobe.probing.results.evidence import AlternativeVerdict
from shapeprobe.probing.results.finding import ABSENT


def find_alternative_verdict(cell: SearchCell, score: HeldOutScore) -> AlternativeVerdict | None:
    scores, policy = cell.representative.scores, cell.policy
    if cell.verdict_override:
        return _build_alternative(cell.verdict, decide_verdict(scores, policy), vetoed=True)
    lenient = policy.at(policy.discovery_z - policy.doubt_z, policy.preference_z / 2)
    strict = policy.at(policy.discovery_z + policy.doubt_z, policy.preference_z)
    for other in (lenient, strict) if len(cell.members) == 1 else ():
        if pair := find_disagreement(scores, policy, other):
            return _build_alternative(*pair)
    if not cell.shape.is_named and score.accuracy < policy.good_enough:
        # An unnamed reader with such a low score may have fitted only part of a named shape.
        return replace(_build_alternative(cell.verdict, None), other="a named shape")
    if cell.verdict:
        return _build_alternative(cell.verdict, None) if score.z < policy.discovery_z else None
    return _build_alternative(None, scores.linear) if score.interval[1] > score.baseline + policy.ruled_out else None


def _build_alternative(
    verdict: ShapeCandidate | None, other: ShapeCandidate | None, *, vetoed: bool = False
) -> AlternativeVerdict:
    names = [
        ABSENT if c is None else c.shape.name + f" ({c.dims}-D)" * (c.shape.is_named and not c.shape.is_linear)
        for c in (verdict, other)
    ]
    return AlternativeVerdict(verdict=names[0], other=names[1], vetoed=vetoed)
