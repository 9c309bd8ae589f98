"""Figures of a geometry: the labelled curve, one panel per period, the spectrum and the tree."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.geometry.results import Geometry, PlotPanel, TreeBranch, format_significant
from shapeprobe.probing.results.finding import Finding
from shapeprobe.reporting.charts import build_axis_titles, heat_map
from shapeprobe.reporting.figure import (
    COLOURS,
    CONTINUOUS_SCALE,
    GREY,
    SCENE_LAYOUT,
    TEXT_COLOUR,
    UNLABELLED_AXIS,
    Figure,
    PlotlyJson,
    escape_markup,
)
from shapeprobe.reporting.figure_grid import FigureGrid
from shapeprobe.reporting.labels import build_label_trace, compute_label_margins, select_non_overlapping

#: A cyclic colour scale for phases: the first and last colours are equal.
_CYCLIC_SCALE = [[0, "#0072B2"], [0.25, "#009E73"], [0.5, "#E69F00"], [0.75, "#CC79A7"], [1, "#0072B2"]]
_MAX_LABEL_COUNT = 40


def plot_geometry(geometry: Geometry, concept: str) -> dict[str, Figure]:
    """Return the panels of ``geometry`` by name. A geometry loaded from a file has none."""
    plot_data = geometry.picture
    if plot_data is None:
        return {}
    plots = {"tree": _plot_tree(geometry.tree)} if geometry.tree else {}
    vector = [] if geometry.tree else geometry.columns or []
    for index, panel in enumerate(plot_data.panels):
        colour_column = vector[index] if vector else None
        plots[panel.title.replace(" ", "-")] = _plot_panel(panel, vector[0] if vector else concept, colour_column)
    if plot_data.spectrum is not None:
        plots["spectrum"] = _plot_spectrum(plot_data.spectrum, geometry, concept)
    if plot_data.distances is not None and len(names := plot_data.panels[0].labels) <= _MAX_LABEL_COUNT:
        relative = plot_data.distances / plot_data.distances.max()
        title, caption = "Distances between class means", "As shares of the longest, discounting noisy directions."
        plots["distances"] = heat_map(title, relative.tolist(), names, names, (0, 1), caption=caption)
        if len(names) > 8:
            plots["distances"].data[0].pop("texttemplate", None)
    site = geometry.manifold.site
    rows = f"{plot_data.rows:,} training and validation rows" if geometry.held_out else f"all {plot_data.rows:,} rows"
    source = f"No reader: the geometry at {site}, from {rows}."
    return {
        name: replace(figure, caption=f"{figure.caption} {source}".strip(), subject=f"{concept} at {site}")
        for name, figure in plots.items()
    }


def plot_geometry_grid(finding: Finding) -> Figure:
    """Combine all geometry panels of ``finding`` into one figure."""
    panels = list(plot_geometry(finding.geometry, finding.concept).values()) if finding.geometry else []
    title = (finding.geometry and finding.geometry.shown_kind) or "geometry"
    return FigureGrid(
        title, [], caption=finding.sentence, subject=f"{finding.concept} at {finding.site}", figures=panels
    )


def _encode_coordinates(points: Tensor) -> PlotlyJson:
    scale = points.abs().max().clamp_min(1e-30).log10().floor()
    return dict(zip("xyz", points.round(decimals=4 - int(scale)).T.tolist(), strict=False))


def _choose_label_positions(points: Tensor, non_overlapping: Container[int]) -> list[str]:
    """Return each label's text position: away from the centre if in ``non_overlapping``, otherwise toward it."""
    positions = []
    for k, (x, y) in enumerate(normalize(points[:, :2] - points[:, :2].mean(0)).tolist()):
        dx, dy = (x, y) if k in non_overlapping else (-x, -y)
        column = "center" if abs(dx) > 0.8 else "right" if dx > 0 else "left"
        positions.append(f"{'top' if dy > 0 else 'bottom'} {column}")
    return positions


def _plot_panel(panel: PlotPanel, concept: str, colour_column: str | None) -> Figure:
    is_3d = panel.points.shape[1] == 3
    trace: PlotlyJson = {"type": "scatter3d" if is_3d else "scatter", "showlegend": False}
    data = []
    if panel.line is not None:
        line = {"mode": "lines", "line": {"color": GREY, "width": 1.5}, "hoverinfo": "skip"}
        data.append(trace | line | _encode_coordinates(panel.line))
    marker = {
        "size": 2.5 if is_3d else 5 if len(panel.points) > _MAX_LABEL_COUNT else 9,
        "color": [float(f"{shade:.6g}") for shade in panel.colour_values.tolist()],
        "colorscale": CONTINUOUS_SCALE,
        "showscale": not panel.against_value and bool(colour_column or not panel.labels),
        "colorbar": {"thickness": 10, "title": {"text": escape_markup(colour_column or concept), "side": "right"}},
    }
    marker |= {"colorscale": _CYCLIC_SCALE, "cmin": 0, "cmax": panel.period} if panel.period else {}
    hover_text = {"text": [escape_markup(label) for label in panel.labels], "hoverinfo": "text"}
    hover = hover_text if panel.label_points is panel.points else {"hoverinfo": "skip"}
    data.append(trace | {"mode": "markers", "marker": marker} | hover | _encode_coordinates(panel.points))
    if panel.labels:
        data.append(_build_label_trace(panel))
    layout: PlotlyJson
    if is_3d:
        blank_axis = {"title": {"text": ""}, "showticklabels": False}
        layout = {"scene": SCENE_LAYOUT | {f"{letter}axis": blank_axis for letter in "xyz"}}
    elif panel.against_value:
        layout = build_axis_titles(concept, "along the layout")
        layout["yaxis"] |= UNLABELLED_AXIS
    else:
        layout = {
            "xaxis": UNLABELLED_AXIS,
            "yaxis": UNLABELLED_AXIS | {"scaleanchor": "x"},
            "margin": compute_label_margins(panel.labels),
        }
    count_text = (
        f"{len(panel.points):,} of {panel.total_count:,}"
        if panel.total_count > len(panel.points)
        else f"all {len(panel.points):,}"
    )
    return Figure(panel.title[0].upper() + panel.title[1:], data, layout, f"{panel.caption} Drawn: {count_text} means.")


def _build_label_trace(panel: PlotPanel) -> PlotlyJson:
    """Build the label trace of ``panel``. With many labels, overlapping ones are shown only on hover."""
    plot_size = float((panel.label_points.amax(0) - panel.label_points.amin(0)).max())
    non_overlapping = select_non_overlapping(panel.label_points.tolist(), panel.labels, plot_size)
    selected, positions = (
        non_overlapping if len(panel.labels) > _MAX_LABEL_COUNT else range(len(panel.labels)),
        _choose_label_positions(panel.label_points, non_overlapping),
    )
    coordinates = list(zip(*_encode_coordinates(panel.label_points).values(), strict=True))
    trace = build_label_trace([coordinates[k] for k in selected], [panel.labels[k] for k in selected])
    # Labels are bold when they are drawn over other points.
    trace["textfont"]["weight"] = 400 if panel.label_points is panel.points else 700
    return trace | {"textposition": [positions[k] for k in selected]}


def _plot_spectrum(spectrum: Tensor, geometry: Geometry, concept: str) -> Figure:
    frequencies, fractions = spectrum.T
    line = {"mode": "lines", "line": {"color": COLOURS[0], "width": 1.2}}
    data = [{"type": "scatter", "showlegend": False, **line, "x": frequencies.tolist(), "y": fractions.tolist()}]
    periods: list[float] = []
    for circle in geometry.circles:
        if all(abs(1 / circle.period - 1 / period) > 0.07 * frequencies[-1] for period in periods):
            periods.append(circle.period)
    peak_heights = [float(fractions[(frequencies - 1 / period).abs().argsort()[:3]].max()) for period in periods]
    text = {"mode": "text", "text": [format_significant(period) for period in periods], "textposition": "top center"}
    positions = {
        "x": [1 / period for period in periods],
        "y": peak_heights,
        "cliponaxis": False,
        "textfont": {"color": TEXT_COLOUR},
    }
    data.append({"type": "scatter", "showlegend": False, "hoverinfo": "skip"} | text | positions)
    layout = build_axis_titles(f"turns for one unit of {concept}", "share of variance")
    layout["yaxis"]["range"] = [0, 1.1 * float(fractions.max())]
    return Figure(
        "Spectrum", data, layout, "Of the values' means, less a line. The widest peaks are labelled with their periods."
    )


def _plot_tree(root: TreeBranch) -> Figure:
    lines: dict[str, list[Any]] = {"x": [], "y": []}
    names: list[tuple[int, float, str]] = []
    groups: list[tuple[float, float, str]] = []

    def compute_height(branch: TreeBranch) -> int:
        return 1 + max(map(compute_height, branch.children)) if branch.children else 0

    def position_node(branch: TreeBranch) -> tuple[int, float]:
        """Stack the leaves at x = 0, and put each internal node one unit left of its children."""
        if not branch.children:
            names.append((0, -len(names), branch.name))
            return names[-1][:2]
        node_x, children = -compute_height(branch), [position_node(child) for child in branch.children]
        node_y = (children[0][1] + children[-1][1]) / 2
        for x, y in children:
            lines["x"] += [node_x, node_x, x, None]
            lines["y"] += [node_y, y, y, None]
        if branch.name:
            groups.append((node_x - 0.3, node_y, branch.name))
        return node_x, node_y

    left = position_node(root)[0]
    trace = {"type": "scatter", "showlegend": False, "hoverinfo": "skip"}
    data = [trace | {"mode": "lines", "line": {"color": TEXT_COLOUR, "width": 1.5}} | lines]
    for labels, position in ((names, "middle right"), (groups, "top center")):
        if labels:
            x, y, text = zip(*labels, strict=True)
            text_trace = {
                "mode": "text",
                "text": [escape_markup(f" {name}") for name in text],
                "textposition": position,
            }
            data.append(trace | text_trace | {"x": list(x), "y": list(y), "cliponaxis": False})
    layout = {"xaxis": UNLABELLED_AXIS | {"range": [left - 0.1, -left / 2]}, "yaxis": UNLABELLED_AXIS}
    return Figure(
        "Tree", data, layout | {"height": max(340, min(900, 16 * len(names)))}, "Branch lengths mean nothing."
    )
