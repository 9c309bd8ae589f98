"""Basic charts: heat maps, line charts and bar charts."""

from collections.abc import Mapping, Sequence
from colorsys import hls_to_rgb
from typing import Any

from shapeprobe.reporting.figure import COLOURS, DIVERGING_SCALE, SEQUENTIAL_SCALE, Figure, PlotlyJson, escape_markup

_MAX_LABELLED_CELLS = 400


def generate_colours(count: int) -> list[str]:
    """Return ``count`` distinct colours: the colour-blind-safe palette, or evenly spaced hues if it is too short."""
    if count <= len(COLOURS):
        return COLOURS[:count]
    rgb_values = (hls_to_rgb((0.58 + k / count) % 1, 0.6 if k % 2 else 0.4, 0.7) for k in range(count))
    return ["#" + bytes(round(255 * channel) for channel in colour).hex() for colour in rgb_values]


def build_axis_titles(x: str, y: str) -> PlotlyJson:
    return {"xaxis": {"title": {"text": escape_markup(x)}}, "yaxis": {"title": {"text": escape_markup(y)}}}


def heat_map(
    title: str,
    values: Sequence[Sequence[float | None]],
    rows: Sequence[str],
    columns: Sequence[str],
    limits: tuple[float, float],
    axes: tuple[str, str] = ("", ""),
    notes: Sequence[Sequence[str]] | None = None,
    caption: str = "",
) -> Figure:
    texts = [["" if value is None else f"{value:.2f}" for value in row] for row in values]
    if notes:
        texts = [
            ["<br>".join([text, *map(escape_markup, note.split())]) for text, note in zip(*pair, strict=True)]
            for pair in zip(texts, notes, strict=True)
        ]
    trace = {
        "type": "heatmap",
        "z": values,
        "x": [escape_markup(c) for c in columns],
        "y": [escape_markup(r) for r in rows],
        "text": texts,
        "zmin": limits[0],
        "zmax": limits[1],
        "colorscale": DIVERGING_SCALE if limits[0] < 0 else SEQUENTIAL_SCALE,
        "xgap": 2,
        "ygap": 2,
        "hovertemplate": "%{y}, %{x}: %{text}<extra></extra>",
        "colorbar": {"thickness": 10, "outlinewidth": 0},
    }
    if len(rows) * len(columns) <= _MAX_LABELLED_CELLS and len(columns) <= 20:
        trace |= {"texttemplate": "%{text}", "textfont": {"size": 11 if len(columns) < 10 else 9}}
    layout = build_axis_titles(*axes)
    layout["xaxis"] |= {"type": "category", "showgrid": False}
    layout["yaxis"] |= {"type": "category", "autorange": "reversed", "showgrid": False}
    return Figure(title, [trace], layout | {"height": min(900, 100 + (46 if notes else 28) * len(rows))}, caption)


def lines(
    title: str,
    x: Sequence[Any],
    series: Mapping[str, Sequence[float | None]],
    axes: tuple[str, str],
    caption: str = "",
) -> Figure:
    x_values = [escape_markup(value) if isinstance(value, str) else value for value in x]
    data = [
        {
            "type": "scatter",
            "mode": "lines+markers",
            "name": escape_markup(name),
            "x": x_values,
            "y": list(values),
            "line": {"color": colour},
        }
        for colour, (name, values) in zip(generate_colours(len(series)), series.items(), strict=True)
    ]
    layout = build_axis_titles(*axes)
    layout["xaxis"] |= {"type": "category"} if any(isinstance(value, str) for value in x) else {}
    return Figure(title, data, layout | {"showlegend": True}, caption)


def bars(
    title: str,
    x: Sequence[Any],
    series: Mapping[str, Sequence[float]],
    axes: tuple[str, str],
    caption: str = "",
    *,
    overlay: bool = False,
) -> Figure:
    x_values = list(x) if overlay else [escape_markup(value) for value in x]
    data = [
        {
            "type": "bar",
            "name": escape_markup(name),
            "x": x_values,
            "y": list(values),
            "marker": {"color": colour},
            "opacity": 0.7 if overlay else 1,
        }
        for colour, (name, values) in zip(generate_colours(len(series)), series.items(), strict=True)
    ]
    layout: PlotlyJson = build_axis_titles(*axes) | ({"barmode": "overlay", "bargap": 0} if overlay else {})
    if not overlay:
        layout["xaxis"]["type"] = "category"
        # Plotly rotates the tick labels when there are many, which needs extra height.
        layout["height"] = 340 + min(200, 6 * max(map(len, x_values), default=0)) * (len(x_values) > 6)
    return Figure(title, data, layout, caption)
