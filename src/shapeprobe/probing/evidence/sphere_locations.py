"""A reader's predicted locations on a sphere, and a name for each location."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from shapeprobe.analysis.sites.site import Site
from shapeprobe.probing.results.view import SphereLocations
from shapeprobe.shapes import FittedShape

_MAX_NAME_LENGTH = 24


def locate_on_sphere(site: Site, fitted: FittedShape, x: Tensor, rows: Tensor) -> SphereLocations | None:
    """Return the predicted locations of ``rows`` from their activations ``x``; ``None`` for a non-spherical shape."""
    labels, involved = site.dataset.labels, (fitted.form.name, *fitted.shape.context)
    columns = {name: column[rows] for name, column in site.dataset.columns.items() if name in involved}
    if (unit_vectors := fitted.shape.on_globe(fitted, fitted.coordinates(x), columns)) is None:
        return None
    predicted, labelled = (points.cpu().double() for points in unit_vectors)
    known = torch.stack([column.known for column in columns.values()]).all(0).tolist()
    errors = (
        torch.linalg.cross(predicted, labelled)
        .norm(dim=1)
        .atan2((predicted * labelled).sum(1))
        .rad2deg()
        .round(decimals=1)
    )
    angles = torch.stack(
        [predicted[:, 2].atan2(predicted[:, :2].norm(dim=1)), predicted[:, 1].atan2(predicted[:, 0])], 1
    )
    location_by_row = list(zip(*(site.dataset.columns[name].values.tolist() for name in involved), strict=True))
    names = infer_group_names(labels.texts, location_by_row) if labels.texts else {}
    return SphereLocations(
        read=angles.rad2deg().round(decimals=2).tolist(),
        errors=[error if is_known else None for error, is_known in zip(errors.tolist(), known, strict=True)],
        names=[
            names.get(location_by_row[row], "") * is_known for row, is_known in zip(rows.tolist(), known, strict=True)
        ],
    )


def infer_group_names(texts: Sequence[str], groups: Sequence[Hashable]) -> dict[Hashable, str]:
    """Name each group by the span of its first text that covers the words shared by all its ``texts``.

    Words shared by most groups belong to the template and are ignored.
    """
    members: dict[Hashable, list[str]] = defaultdict(list)
    for text, group in zip(texts, groups, strict=True):
        members[group].append(text)
    shared = {
        group: set.intersection(*(set(re.findall(r"\w+", text)) for text in group_texts))
        for group, group_texts in members.items()
    }
    counts = Counter(word for words in shared.values() for word in words)
    names = {}
    for group, (first, *_) in members.items():
        distinctive = {word for word in shared[group] if counts[word] <= len(members) / 2}
        if matches := [match for match in re.finditer(r"\w+", first) if match[0] in distinctive]:
            name = first[matches[0].start() : matches[-1].end()]
            name += ")" * (name.count("(") > name.count(")"))
            names[group] = name if len(name) <= _MAX_NAME_LENGTH else f"{name[: _MAX_NAME_LENGTH - 1]}…"
    return names
