"""Result records of ``track``: the findings at each checkpoint, and the changes between checkpoints."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, Self

from shapeprobe.core.record import Record, record
from shapeprobe.geometry.results import get_shown_kind
from shapeprobe.probing.results.finding import ABSENT

Change = Literal["readable", "shape", "geometry", "used"]


@record
class TrackedCell(Record):
    """A finding without its readers and figures. ``geometry`` and ``causal`` have the schema of ``findings.json``."""

    checkpoint: str
    site: str
    concept: str
    shape: str
    dims: int
    accuracy: float
    interval: list[float]
    baseline: float
    linear_accuracy: float
    settled: bool
    sentence: str
    geometry: Mapping[str, Any] | None
    causal: Mapping[str, Any] | None

    @classmethod
    def from_finding(cls, checkpoint: str, finding: Mapping[str, Any]) -> Self:
        values: Any = {name: finding.get(name) for name in cls.__annotations__}
        return cls(**values | {"checkpoint": checkpoint})

    @property
    def is_found(self) -> bool:
        return self.shape != ABSENT

    @property
    def kind(self) -> str | None:
        """The kind of its geometry, if the explained variance supports it; otherwise ``None``."""
        return get_shown_kind(self.geometry) if self.geometry else None

    @property
    def used(self) -> bool | None:
        """Whether the network uses the concept, or ``None`` if that was not or could not be tested."""
        return self.causal.get("used") if self.causal else None


@record
class TrackedCheckpoint(Record):
    """One audited checkpoint. ``resumed`` is true if its findings were loaded from an interrupted call."""

    name: str
    model_accuracy: Mapping[str, float] | None
    causal_skipped: str | None
    resumed: bool
    #: Why the audit failed, such as NaN weights. It then has no findings.
    error: str | None = None


@record
class TimelineEvent(Record):
    """A change of state at ``checkpoint``. The initial state at the first checkpoint also counts as a change."""

    checkpoint: str
    site: str
    concept: str
    change: Change
    before: str | bool | None
    after: str | bool | None
    #: Completes "the concept …".
    words: str


def detect_events(cells: Sequence[TrackedCell]) -> list[TimelineEvent]:
    """Return the state changes in ``cells``, which must be in checkpoint order."""
    states: dict[tuple[str, str, Change], str | bool | None] = {}
    events = []
    for cell in cells:
        for change, after, description in _iterate_states(cell):
            before = states.get((cell.site, cell.concept, change))
            states[cell.site, cell.concept, change] = after
            # The "readable" event already names the first shape, and an initially absent concept has no event.
            if before != after and (before or (after and change != "shape")):
                location = {"checkpoint": cell.checkpoint, "site": cell.site, "concept": cell.concept}
                events.append(TimelineEvent(**location, change=change, before=before, after=after, words=description))
    return events


def _iterate_states(cell: TrackedCell) -> Iterator[tuple[Change, str | bool | None, str]]:
    yield "readable", cell.is_found, f"is readable ({cell.shape})" if cell.is_found else "is no longer readable"
    if cell.is_found:
        yield "shape", cell.shape, f"changes shape to {cell.shape}"
    yield "geometry", cell.kind, f"has the geometry of a {cell.kind}" if cell.kind else "loses its geometry"
    if cell.used is not None:
        yield "used", cell.used, "is used" if cell.used else "is no longer shown to be used"
