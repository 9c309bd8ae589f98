"""Labels discovered by the search: learned gates and relabelled concepts."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shapeprobe.analysis.search.cell import SearchCell
from shapeprobe.analysis.sites.site import Site
from shapeprobe.shapes.details import GateMatch
from shapeprobe.solvers.target import Target

_MIN_GATE_AGREEMENT = 0.9


def collect_discovered_columns(site: Site, cell: SearchCell, fold: int) -> dict[str, Target]:
    columns: dict[str, Target] = {}
    if not cell.shape.discovers_labels:
        return columns
    members = [member for member in cell.members if cell.shape in member.active]
    fits = {m.concept: fit for m in members if (fit := m.active[cell.shape].by_fold[fold]) is not None}
    data = site.dataset
    blocks = [[fit.coordinates(block) for fit in fits.values()] for _, block in site.iter_blocks()]
    for (concept, fit), coordinates in zip(fits.items(), zip(*blocks, strict=True), strict=True):
        for role, column in fit.shape.new_columns(fit, torch.cat(coordinates), data.columns).items():
            # All members of a family share one gate.
            owner = concept if role == "relabelled" else cell.subject
            columns.setdefault(f"{owner} {role} at {site.name}", replace(column, name=role))
    return columns


def match_gates(site: Site, columns: dict[str, Target]) -> list[GateMatch]:
    """Return, for each learned gate in ``columns``, the binary label column that matches it up to sign."""
    matches = []
    for gate in (column for column in columns.values() if column.name != "relabelled"):

        def compute_agreement(name: str, rows: torch.Tensor, gate: Target = gate) -> float:
            other = site.dataset.columns[name][rows]
            match_rate = float((other.values == gate.values[rows])[other.known].float().mean())
            return max(match_rate, 1 - match_rate)

        candidates = [name for name in site.dataset.standalone_columns if site.dataset.columns[name].binary]
        best = max(candidates, key=lambda name: compute_agreement(name, site.get_rows("val")), default=None)
        if best and compute_agreement(best, site.get_rows("val")) >= _MIN_GATE_AGREEMENT:
            matches.append(
                GateMatch(role=gate.name, column=best, agreement=compute_agreement(best, site.get_rows("test")))
            )
    return matches


def decode_column(column: Target) -> Any:
    names = np.array([int(name) if name.isdecimal() else name for name in column.classes], object)
    return np.where(column.known.cpu().numpy(), names[column.values.cpu().numpy()], None)
