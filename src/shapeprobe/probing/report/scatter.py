"""A finding's examples drawn in the shape's own coordinates."""

import math
import textwrap
from collections.abc import Sequence
from functools import lru_cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from shapeprobe.probing.report.globe import plot_globe
from shapeprobe.probing.results.view import DecisionBoundary, ShapeView
from shapeprobe.reporting.charts import bars, build_axis_titles, generate_colours
from shapeprobe.reporting.figure import (
    CONTINUOUS_SCALE,
    GREY,
    SCENE_LAYOUT,
    TEXT_COLOUR,
    Figure,
    PlotlyJson,
    escape_markup,
)
from shapeprobe.reporting.labels import (
    CHARACTER_WIDTH,
    LINE_HEIGHT,
    avoids_overlap,
    build_label_trace,
    compute_label_margins,
)

# Below this agreement, the plotted contour is only a cross-section of the decision boundary.
_MIN_PLANAR_AGREEMENT = 0.98
_MAX_LEGEND_ENTRIES = 24
_SYMBOLS = ["circle", "diamond", "square"]


def plot_view(view: ShapeView, concept: str, reader: str) -> dict[str, Figure]:
    """Return the figures of ``view`` by name. ``reader`` names the fitted shape, as in "the shell reader at h2"."""
    rows_description = describe_plotted_rows(view)
    if view.places:
        hemispheres = plot_globe(view.places, _build_point_data(view, range(len(view.rows))), reader, rows_description)
        figures = dict(zip(["shape", "shape-2", "shape-3"], hemispheres, strict=False))
    else:
        figures = {"shape": _plot_shape(view, concept, reader)}
    if len(view.axes) == 3:
        axes = {
            f"{letter}axis": {"title": {"text": escape_markup(n)}, "nticks": 5, "range": limits}
            for letter, n, limits in zip("xyz", view.axes, _compute_cube_ranges(view.points), strict=True)
        }
        figures["3d"] = Figure(
            "In three dimensions",
            _build_scatter_traces(view, concept, view.points),
            {"scene": SCENE_LAYOUT | axes | {"aspectmode": "cube"}, "height": 440},
            f"Three axes of {reader}, at equal scale. Drawn: {rows_description}.",
        )
    readers = {"shape": ("Read through the shape", reader), "linear": ("Read by the linear probe", "the linear probe")}
    for name, (title, reader_name) in readers.items():
        if histogram := view.histograms.get(name):
            series = {f"{concept} = {k}": counts for k, counts in zip(view.classes, histogram.counts, strict=True)}
            caption = f"The logits of {reader_name}. Counted: {rows_description}."
            axis_names = ("logit", "test rows")
            figures[f"histogram-{name}"] = bars(title, histogram.centres, series, axis_names, caption, overlay=True)
    if len(view.pca[0]) > 1:
        caption = f"No reader: a plain PCA of the site, at equal scale. Drawn: {rows_description}."
        layout = _build_equal_axes("PC 1", "PC 2") | {"margin": compute_label_margins(view.classes)}
        figures["pca"] = Figure("Principal components", _build_scatter_traces(view, concept, view.pca), layout, caption)
    return figures


def describe_plotted_rows(view: ShapeView) -> str:
    """Describe the rows in ``view``, as in "a random 1,200 of the 1,500 test rows"."""
    rows = f"{view.tested:,} test rows" + f" of one fold in {view.folds}" * (view.folds > 1)
    return f"all {rows}" if len(view.rows) == view.tested else f"a random {len(view.rows):,} of the {rows}"


def _build_equal_axes(x_title: str, y_title: str) -> PlotlyJson:
    layout = build_axis_titles(x_title, y_title)
    layout["yaxis"]["scaleanchor"] = "x"
    return layout


@lru_cache(maxsize=4096)
def _format_hover_text(text: str) -> str:
    return "<br>".join(escape_markup(line) for line in textwrap.wrap(text, 40))


def _build_point_data(view: ShapeView, indices: Sequence[int]) -> PlotlyJson:
    """Return the hover ``text`` and the label table row (``customdata``) of the points at ``indices``."""
    return {"text": [_format_hover_text(view.texts[k]) for k in indices], "customdata": [view.rows[k] for k in indices]}


def _build_scatter_traces(view: ShapeView, concept: str, points: list[list[float]]) -> list[PlotlyJson]:
    """Return one trace per class plus the cluster labels, or a single trace coloured by numeric value."""
    is_3d = len(points[0]) == 3

    def build_trace(indices: Sequence[int], marker: PlotlyJson) -> PlotlyJson:
        return {
            "type": "scatter3d" if is_3d else "scatter",
            "mode": "markers",
            "marker": {"size": 2.5 if is_3d else 5, "opacity": 0.75} | marker,
            **{letter: [points[k][axis] for k in indices] for axis, letter in enumerate("xyz"[: len(points[0])])},
            **_build_point_data(view, indices),
            "hoverinfo": "text+name" if view.classes else "text",
        }

    if not view.classes:
        colorbar = {"thickness": 10, "title": {"text": escape_markup(concept), "side": "right"}}
        scale = {"color": view.labels, "colorscale": CONTINUOUS_SCALE, "colorbar": colorbar}
        return [build_trace(range(len(points)), scale) | {"showlegend": False}]
    class_count = len(view.classes)
    label_positions = (
        _position_class_labels(view, np.array(points)) if class_count > (_MAX_LEGEND_ENTRIES if is_3d else 2) else {}
    )
    show_legend = len(label_positions) < class_count <= _MAX_LEGEND_ENTRIES
    data = [
        build_trace(
            [row for row, value in enumerate(view.labels) if value == k],
            {"color": colour, "symbol": _SYMBOLS[k % 3 if class_count > 8 else 0]},
        )
        | {"name": escape_markup(f"{concept} = {name}" if class_count < 5 else name), "showlegend": show_legend}
        for k, (name, colour) in enumerate(zip(view.classes, generate_colours(class_count), strict=True))
    ]
    return (
        [*data, build_label_trace(list(label_positions.values()), list(label_positions))] if label_positions else data
    )


def _position_class_labels(view: ShapeView, points: NDArray[np.float64]) -> dict[str, list[float]]:
    """Return a label position for each class: above its median, or beside it if that would overlap.

    A class whose median lies among other classes, such as a ring, appears only in the legend.
    """
    labels, plot_size = np.array(view.labels), 1.15 * float(np.ptp(points[:, :2], axis=0).max())
    positions: dict[str, list[float]] = {}
    # The longest labels are the most constrained, so they are positioned first.
    for k, name in sorted(enumerate(view.classes), key=lambda entry: -len(entry[1])):
        if not len(class_points := points[labels == k]):
            continue
        median = np.median(class_points, 0)
        nearest = labels[np.linalg.norm(points - median, axis=1).argsort()[: max(1, len(class_points) // 2)]]
        if np.bincount(nearest.astype(int)).argmax() != k:
            continue
        low, high = np.quantile(class_points[:, -1], [0.1, 0.9])
        line_height, half_width = LINE_HEIGHT * plot_size, CHARACTER_WIDTH * plot_size * len(name) / 2
        for x_offset, height in product(
            (0, -half_width, half_width), (high, low - 1.5 * line_height, high + line_height / 2)
        ):
            position = np.r_[median[0] + x_offset, median[1:-1], height].round(3).tolist()
            if avoids_overlap(position, name, positions.items(), plot_size):
                positions[name] = position
                break
    return positions


def _compute_cube_ranges(points: list[list[float]]) -> list[list[float]]:
    """Return equal-length axis ranges around ``points``. An elongated box would push axis titles out of view."""
    limits = [(min(axis), max(axis)) for axis in zip(*points, strict=True)]
    half_length = 0.52 * max(high - low for low, high in limits) or 1.0
    return [[(low + high) / 2 - half_length, (low + high) / 2 + half_length] for low, high in limits]


def _plot_shape(view: ShapeView, concept: str, reader: str) -> Figure:
    if len(view.axes) == 1:
        points = [[point[0], row % 50 / 50] for row, point in enumerate(view.points)]
        layout, caption = build_axis_titles(view.axes[0], "spread for legibility"), f"The one axis of {reader}."
    else:
        points, layout = [point[:2] for point in view.points], _build_equal_axes(*view.axes[:2])
        caption = f"Two axes of {reader}, at equal scale, in standard deviations."
    edges = []
    if boundary := view.boundary:
        edges = _build_boundary_traces(boundary)
        layout["xaxis"]["range"], layout["yaxis"]["range"] = ([boundary[k][0], boundary[k][-1]] for k in "xy")
        layout["xaxis"]["constrain"] = layout["yaxis"]["constrain"] = "domain"
        caption += (
            " The solid line is its boundary."
            if boundary.agreement >= _MIN_PLANAR_AGREEMENT
            else " It reads more dimensions than these, so the dotted line is only a flat cut through its boundary:"
            f" {1 - boundary.agreement:.0%} of rows are read otherwise than their side of the line suggests."
        )
        caption += " Dashed lines continue its flat faces." * bool(
            boundary.faces and boundary.agreement >= _MIN_PLANAR_AGREEMENT
        )
    data = [*_build_scatter_traces(view, concept, points), *edges]
    return Figure(
        "The shape",
        data,
        layout | {"height": 440, "margin": compute_label_margins(view.classes)},
        f"{caption} Drawn: {describe_plotted_rows(view)}.",
    )


def _build_boundary_traces(boundary: DecisionBoundary) -> list[PlotlyJson]:
    is_planar = boundary.agreement >= _MIN_PLANAR_AGREEMENT
    line: PlotlyJson = (
        {"color": TEXT_COLOUR, "width": 1.5} if len(boundary.levels) == 1 else {"color": GREY, "width": 0.7}
    )
    style = {
        "type": "contour",
        "autocontour": False,
        "contours": {"start": 0, "end": 0, "size": 1, "coloring": "none"},
        "line": line | ({} if is_planar else {"dash": "dot"}),
        "hoverinfo": "skip",
        "showlegend": False,
        "showscale": False,
    }
    edges = [style | {"x": boundary.x, "y": boundary.y, "z": level} for level in boundary.levels]
    return edges + [
        _build_face_trace(face, boundary) for face in boundary.faces if is_planar and math.hypot(*face[:2]) > 1e-6
    ]


def _build_face_trace(face: list[float], boundary: DecisionBoundary) -> PlotlyJson:
    a, b, offset = (value / math.hypot(*face[:2]) for value in face)
    half_length = 2 * max(abs(value) for k in "xy" for value in boundary[k])
    endpoints = {
        "x": [a * offset - b * half_length, a * offset + b * half_length],
        "y": [b * offset + a * half_length, b * offset - a * half_length],
    }
    return {
        "type": "scatter",
        "mode": "lines",
        **endpoints,
        "line": {"color": GREY, "dash": "dash", "width": 1},
        "showlegend": False,
        "hoverinfo": "skip",
    }
