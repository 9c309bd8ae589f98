"""Conversion of user-facing shape names into ``Shape`` objects."""

from collections.abc import Mapping, Sequence

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.sculpting.periodic_shapes import Coil
from shapeprobe.shapes import (
    Arcs,
    Band,
    Circle,
    ClassRing,
    Gated,
    Linear,
    Polytope,
    Shape,
    Shell,
    SignFlip,
    Sphere,
)
from shapeprobe.shapes.sphere import infer_full_turn
from shapeprobe.solvers.target import Target

_SYNONYMS = {
    "ring": "shell",
    "xor": "gated",
    "arcs": "angular",
    "globe": "angular",
    "sphere": "angular",
    "coordinates": "linear",
}
_SHAPE_NAMES = ("linear", "band", "shell", "gated", "angular", "polytope", "helix", "torus")


def choose_shape(
    name: str,
    concept: str,
    columns: Mapping[str, Target],
    partners: Sequence[str],
    dims: int,
    arcs: int,
    faces: int | None,
    periods: Sequence[float] = (),
) -> Shape:
    kind, target = _SYNONYMS.get(name, name), columns[concept]
    if kind not in _SHAPE_NAMES:
        raise unknown("shape", name, [*_SHAPE_NAMES, *_SYNONYMS])
    if not 2 <= dims <= 8 or arcs < 2 or arcs % 2:
        raise InputError(f"dims must be from 2 to 8, and arcs an even number of at least 2; got {dims=} and {arcs=}")
    if kind in ("helix", "torus"):
        return Coil.from_target(kind, target, periods)
    if periods:
        raise InputError(f"periods applies only to a helix or a torus, got shape={name!r}")
    if kind == "linear":
        return Linear(tuple(partners))
    if kind == "gated":
        return Gated(by=tuple(partners)) if partners else SignFlip()
    if kind != "angular":
        return Band() if kind == "band" else Shell(dims) if kind == "shell" else Polytope(dims, faces or dims + 1)
    if not target.numeric:
        return Arcs(arcs=arcs) if target.binary else ClassRing()
    if not partners and name not in ("globe", "sphere"):
        return Circle()
    partner = columns[partners[0]] if len(partners) == 1 else None
    for is_latitude in (False, True) if partner is not None and partner.numeric else ():
        if partner is not None and (
            full_turn := infer_full_turn(*((target, partner) if is_latitude else (partner, target)))
        ):
            return Sphere(partner.name, is_latitude, full_turn)
    raise InputError(
        "a globe needs a longitude and a latitude, in degrees or radians: one as --concept and one as --with"
    )
