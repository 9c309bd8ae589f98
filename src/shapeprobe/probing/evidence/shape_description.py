"""The description of a curved shape: its axes, plot data, decision regions and discovered labels."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shapeprobe.analysis.search.cell import SearchCell
from shapeprobe.analysis.sites.site import Site
from shapeprobe.probing.evidence import regions
from shapeprobe.probing.evidence.axes import LabelledAxes, describe_axis_ends, find_interpretable_axes
from shapeprobe.probing.evidence.discovered import collect_discovered_columns, decode_column, match_gates
from shapeprobe.probing.evidence.views import build_view
from shapeprobe.probing.results.evidence import Evidence, ShapeAxis
from shapeprobe.probing.results.view import ShapeView
from shapeprobe.shapes import Linear, Nonlinear
from shapeprobe.shapes.details import GateMatch
from shapeprobe.shapes.sample import SiteSample

_MAX_REGION_ROWS = 3000
_MAX_AXIS_ROWS = 6000


@dataclass(frozen=True, eq=False)
class ShapeDescription:
    #: Columns aligned with the shape's axes that are not already part of its definition.
    aligned_columns: list[str]
    gate_matches: list[GateMatch]
    columns: dict[str, NDArray[np.object_]]
    view: ShapeView
    evidence: Evidence


def describe_shape(site: Site, cell: SearchCell, fold: int, evidence: Evidence) -> ShapeDescription:
    """Describe the shape of ``cell`` in the coordinates of one ``fold``, and extend ``evidence`` with the results."""
    fits, data = cell.representative, site.dataset
    fitted, sample = fits.get_reader(cell.shape, fold), fits.problems[fold].sample
    axes, columns = (
        find_interpretable_axes(fitted, sample, data.standalone_columns),
        collect_discovered_columns(site, cell, fold),
    )
    rows = site.get_rows("test", [fold])[:_MAX_REGION_ROWS]
    x, target = site.take_rows(rows), data.columns[fits.concept][rows]
    # A named shape is convex or not by definition, so convexity is measured with the MLP probe.
    reference_reader = fits.get_reader(Nonlinear() if Nonlinear() in fits.tried else cell.shape, fold)
    units = None
    if next_site := data.get_next_site(site.name):
        units = regions.find_bounding_units(next_site, data.activations.take(next_site, rows).to(x.device), target)
    return ShapeDescription(
        [name for name in axes.column_names if name not in fitted.shape.context] if len(cell.members) == 1 else [],
        match_gates(site, columns),
        {name: decode_column(column) for name, column in columns.items()},
        build_view(site, sample, fitted, fits.get_reader(Linear(), fold), axes, fold),
        replace(
            evidence,
            centroids=regions.compute_centroid_distances(x, target),
            convexity=regions.measure_convexity(reference_reader.logits, x, target) or None,
            bounding_units=units,
            axes=_describe_axes(site, sample, fold, axes),
        ),
    )


def _describe_axes(site: Site, sample: SiteSample, fold: int, axes: LabelledAxes) -> list[ShapeAxis]:
    if (texts := site.dataset.labels.texts) is None:
        return [ShapeAxis(label=label) for label in axes.labels]
    stride = -(-len(sample.train.z) // _MAX_AXIS_ROWS)
    sampled_texts = [texts[row] for row in site.get_rows("train", [fold])[::stride].tolist()]
    values = (sample.train.z[::stride] @ axes.directions[:3].T).T
    return [describe_axis_ends(label, axis, sampled_texts) for label, axis in zip(axes.labels, values, strict=False)]
