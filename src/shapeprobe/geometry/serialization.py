"""Convert a geometry to and from the JSON values and tensors of a reader file."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import Tensor

from shapeprobe.geometry.manifold import Manifold
from shapeprobe.geometry.path import Path, ValueAxis
from shapeprobe.geometry.plane import Flat
from shapeprobe.geometry.points import Points
from shapeprobe.geometry.results import Geometry, PeriodicComponent, TreeBranch
from shapeprobe.geometry.sphere import Globe

_LAYOUTS = {layout.__name__: layout for layout in (Path, Points, Flat, Globe)}
_TENSOR_NAMES = ("centre", "loadings", "readout", "adjusted_loadings")


def serialize_geometry(geometry: Geometry) -> tuple[Mapping[str, object], dict[str, Tensor]]:
    """Return the JSON entry and the tensors of ``geometry``, omitting its plot data."""
    manifold = geometry.manifold
    layout = {"class": type(manifold.layout).__name__, "fields": asdict(manifold.layout)}  # type: ignore[call-overload]
    entry = {"fields": geometry.to_dict(), "layout": layout, "classes": manifold.classes, "site": manifold.site}
    return entry, {name: tensor for name in _TENSOR_NAMES if (tensor := getattr(manifold, name)) is not None}


def deserialize_geometry(entry: Any, tensors: Mapping[str, Tensor]) -> Geometry:
    settings = {name: _convert_to_tuples(value) for name, value in entry["layout"]["fields"].items()}
    if "axis" in settings:
        settings["axis"] = ValueAxis(**{name: _convert_to_tuples(value) for name, value in settings["axis"].items()})
    layout = _LAYOUTS[entry["layout"]["class"]](**settings)
    manifold = Manifold(layout, **tensors, classes=tuple(entry["classes"]), site=entry["site"])
    fields = dict(entry["fields"])
    fields["circles"] = [PeriodicComponent(**circle) for circle in fields["circles"]]
    fields["tree"] = _parse_branch(fields["tree"]) if "tree" in fields else None
    return Geometry(**fields, manifold=manifold)


def _convert_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_to_tuples, value)) if isinstance(value, list) else value


def _parse_branch(entry: Any) -> TreeBranch:
    return TreeBranch(name=entry["name"], children=[_parse_branch(child) for child in entry["children"]])
