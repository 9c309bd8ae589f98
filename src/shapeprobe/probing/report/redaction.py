"""Copies of results without the inputs' texts, for ``--no-examples`` and for JSON."""

from dataclasses import replace

from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.probing.results.view import ShapeView


def remove_finding_texts[Cell: Finding | ScanCell](cell: Cell) -> Cell:
    """Return ``cell`` without its axis examples and words, and with row numbers in place of point texts."""
    if not isinstance(cell, Finding):
        return cell
    axes, causal = cell.evidence.axes, cell.causal
    if causal and causal.used_as:
        causal = replace(causal, used_as=remove_finding_texts(causal.used_as))
    evidence = replace(cell.evidence, axes=axes and [replace(axis, low=None, high=None) for axis in axes])
    return replace(cell, evidence=evidence, causal=causal, view=cell.view and _remove_view_texts(cell.view))


def _remove_view_texts(view: ShapeView) -> ShapeView:
    places = view.places and replace(view.places, names=[""] * len(view.places.names))
    return replace(view, texts=[f"row {row}" for row in view.rows], places=places)
