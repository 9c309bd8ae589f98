"""The search result for one subject at one site."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from shapeprobe.analysis.search.comparison import ShapeCandidate
from shapeprobe.analysis.search.fits import ConceptFits
from shapeprobe.analysis.search.probes import Readers
from shapeprobe.analysis.search.verdict import decide_verdict
from shapeprobe.core.policy import Policy
from shapeprobe.shapes import Linear, Shape


@dataclass(frozen=True, eq=False)
class SearchCell:
    """The fits and verdict of one subject at one site. A family's verdict is the mode of its members'."""

    subject: str
    members: list[ConceptFits]
    policy: Policy
    #: A 1-tuple with the verdict that test rows impose over the validation verdict; ``(None,)`` means absent.
    verdict_override: tuple[ShapeCandidate | None] | None = None

    def override_verdict(self, verdict: ShapeCandidate | None) -> "SearchCell":
        return replace(self, verdict_override=(verdict,))

    @cached_property
    def verdicts(self) -> list[ShapeCandidate | None]:
        return [decide_verdict(member.scores, self.policy) for member in self.members]

    @cached_property
    def _representative_index(self) -> int:
        indices_by_shape: dict[str | None, list[int]] = {}
        for index, verdict in enumerate(self.verdicts):
            indices_by_shape.setdefault(verdict.shape.name if verdict else None, []).append(index)
        majority_indices = max(indices_by_shape.values(), key=len)
        return max(majority_indices, key=lambda i: len(self.members[i].target.classes))

    @property
    def representative(self) -> ConceptFits:
        """The fits of the concept, or of a family member that has the family's verdict."""
        return self.members[self._representative_index]

    @property
    def verdict(self) -> ShapeCandidate | None:
        return self.verdict_override[0] if self.verdict_override else self.verdicts[self._representative_index]

    @property
    def shape(self) -> Shape:
        """The verdict's shape, or ``Linear`` if the concept is absent."""
        return self.verdict.shape if self.verdict else Linear()

    @property
    def is_curved(self) -> bool:
        return not self.shape.is_linear

    def get_readers(self, by_fold: list[Shape]) -> Readers:
        return {
            m.concept: [m.get_reader(shape, fold).logits for fold, shape in enumerate(by_fold)] for m in self.members
        }

    @cached_property
    def competitors(self) -> list[Shape]:
        """The shapes fitted for most members, sorted by loss, with active shapes before dropped ones."""
        representative, tried = self.representative, self.representative.tried
        shapes = sorted(tried, key=lambda shape: (shape in representative.dropped, tried[shape].loss))
        counts = Counter(shape for member in self.members for shape in member.tried)
        return [shape for shape in shapes if 2 * counts[shape] > len(self.members) or shape in (self.shape, Linear())]
