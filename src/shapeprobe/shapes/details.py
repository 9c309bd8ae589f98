"""The properties of a fitted shape that are reported besides its name and dimension."""

from shapeprobe.core.record import Record, record


@record
class GateMatch(Record):
    """The fraction of test rows on which a learned gate, or the direction that it gates, agrees with ``column``."""

    role: str
    column: str
    agreement: float


@record
class Details(Record):
    """Shape-specific properties. A field is ``None`` for shapes to which it does not apply."""

    #: The class, or the end of the range, that is inside a band, a shell or a polytope.
    inside: str | None = None
    arcs: int | None = None
    faces: int | None = None
    #: The classes in their order round a circle.
    order: list[str] | None = None
    #: One turn of a circle, in the label's units.
    period: float | None = None
    #: Whether the concept is the ``latitude`` or the ``longitude`` on a sphere.
    sphere: str | None = None
    #: Whether the gate is ``named`` by a column or ``learned``.
    gate: str | None = None
    true_relabelling: bool | None = None
    shared_with: list[str] | None = None
    #: For each slice, the mapping from its classes to the matching classes of the first slice.
    permutations: list[dict[str, str]] | None = None
    #: Equivalent descriptions of the same shape.
    equivalent: list[str] | None = None
    gate_matches: list[GateMatch] | None = None
