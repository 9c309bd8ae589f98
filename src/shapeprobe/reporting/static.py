"""Render a figure's traces with Matplotlib, since Plotly needs a browser to export an image."""

import html
import io
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

_PlotlyJson = dict[str, Any]

_RC_PARAMS: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
#: For each word of Plotly's text positions, an offset in points and Matplotlib's alignment.
_TEXT_ALIGNMENTS = {
    "top": (3, "bottom"),
    "middle": (0, "center"),
    "bottom": (-3, "top"),
    "left": (-3, "right"),
    "center": (0, "center"),
    "right": (3, "left"),
}
_MARKERS = {"circle": "o", "diamond": "D", "square": "s", "star": "*"}
_LINE_STYLES = {"dash": "--", "dot": ":"}
# Matplotlib points per Plotly pixel.
_POINTS_PER_PIXEL = 0.75
_MAX_TICK_COUNT = 32


def draw_figure(title: str, panels: list[tuple[str, _PlotlyJson]], columns: int, target: Path | io.StringIO) -> None:
    """Draw ``panels`` in a grid of ``columns`` columns. Titles must contain no control characters."""
    rows, is_3d = -(-len(panels) // columns), ["scene" in spec["layout"] for _, spec in panels]
    with rc_context(_RC_PARAMS):
        if len(panels) == 1:
            figure = Figure((_compute_width(panels[0][1]), panels[0][1]["layout"]["height"] / 80))
        else:
            figure = Figure((3.3 * columns, 3.1 * rows + 0.3), layout="constrained")
            figure.suptitle(title)
        for index, (panel_title, spec) in enumerate(panels):
            axes = figure.add_subplot(rows, columns, index + 1, projection="3d" if is_3d[index] else None)
            _draw_panel(axes, spec, is_3d[index])
            axes.set_title(title if len(panels) == 1 else panel_title)
        file_format = target.suffix[1:] if isinstance(target, Path) else "svg"
        # A tight bounding box grows around long labels, where a fixed size would shrink the plot area.
        # Matplotlib omits 3-D axis titles from that box unless they are passed explicitly.
        labels = [axis.label for axes in figure.axes if axes.name == "3d" for axis in _get_xyz_axes(axes)]
        extra_artists = [*figure.get_default_bbox_extra_artists(), *labels]
        figure.savefig(target, format=file_format, dpi=150, bbox_inches="tight", bbox_extra_artists=extra_artists)


def _compute_width(spec: _PlotlyJson) -> float:
    """Return the figure width in inches, wide enough for the text in heat map cells."""
    maps = [trace for trace in spec["data"] if trace["type"] == "heatmap" and "texttemplate" in trace]
    words = [word for trace in maps for row in trace["text"] for text in row for word in text.split("<br>")]
    return max(6.2, 0.1 * len(maps[0]["x"]) * (1 + max(map(len, words)))) if words else 6.2


def _get_xyz_axes(axes: Any) -> list[Any]:
    return [axes.xaxis, axes.yaxis, axes.zaxis]


def _draw_panel(axes: Any, spec: _PlotlyJson, is_3d: bool) -> None:
    layout, bars = spec["layout"], [trace for trace in spec["data"] if trace["type"] == "bar"]
    for trace in spec["data"]:
        if trace["type"] == "bar":
            _draw_bars(axes, trace, bars, layout.get("barmode") == "overlay")
        else:
            {"heatmap": _draw_heatmap, "contour": _draw_contour}.get(trace["type"], _draw_scatter)(axes, trace)
    for letter in "xyz" if is_3d else "xy":
        settings = layout.get("scene", layout).get(f"{letter}axis", {})
        axes.set(**{f"{letter}label": html.unescape(settings.get("title", {}).get("text", ""))})
        if settings.get("type") == "log":
            axes.set(**{f"{letter}scale": "log"})
        if "nticks" in settings:
            axes.locator_params(letter, nbins=settings["nticks"])
        if "tickvals" in settings:
            limits = getattr(axes, f"get_{letter}lim")()
            axes.set(
                **{f"{letter}ticks": settings["tickvals"], f"{letter}ticklabels": _unescape_texts(settings["ticktext"])}
            )
            axes.set(**{f"{letter}lim": limits})
        if "range" in settings:
            axes.set(**{f"{letter}lim": settings["range"]})
        if not settings.get("showticklabels", True):
            axes.set(**{f"{letter}ticks": []})
        if "scaleanchor" in settings:
            axes.set_aspect("equal", adjustable="box" if "range" in settings else "datalim")
    if layout["xaxis"].get("type") == "category" and len(ticks := axes.get_xticklabels()) > 1:
        step = -(-len(ticks) // _MAX_TICK_COUNT)
        names = [tick.get_text() for tick in ticks[::step]]
        rotation = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if sum(map(len, names)) > 45 else {}
        axes.set_xticks(axes.get_xticks()[::step], names, **rotation)
    if not is_3d and not (len(axes.get_xticks()) or len(axes.get_yticks())):
        axes.set_frame_on(False)
    if layout.get("scene", {}).get("aspectmode") in ("data", "cube"):
        axes.set_aspect("equal")
    if any(axes.get_legend_handles_labels()[1]):
        legend_position = {"loc": "center left", "bbox_to_anchor": (1.12 if is_3d else 1, 0.5)}
        for handle in axes.legend(frameon=False, **legend_position).legend_handles:
            if hasattr(handle, "set_sizes"):
                handle.set_sizes([30])


def _unescape_texts(values: list[Any]) -> list[Any]:
    return [html.unescape(value).replace("<br>", "\n") if isinstance(value, str) else value for value in values]


def _get_legend_label(trace: _PlotlyJson) -> str:
    return html.unescape(trace.get("name", "")) if trace.get("showlegend", True) else ""


def _build_colormap(scale: list[Any]) -> LinearSegmentedColormap:
    return LinearSegmentedColormap.from_list("scale", [tuple(stop) for stop in scale])


def _draw_scatter(axes: Any, trace: _PlotlyJson) -> None:
    values = [_unescape_texts(trace[letter]) for letter in "xyz" if letter in trace]
    marker, line = trace.get("marker", {}), trace.get("line", {})
    if "lines" in trace.get("mode", "lines+markers"):
        style = {
            "linestyle": _LINE_STYLES.get(line.get("dash"), "-"),
            "linewidth": _POINTS_PER_PIXEL * line.get("width", 2),
            "marker": "o" if "markers" in trace.get("mode", "lines+markers") else "",
        }
        axes.plot(*values, color=line.get("color"), label=_get_legend_label(trace), markersize=2.5, **style)
    elif "colorscale" in marker:
        size, colormap = marker.get("size", 5) ** 2 / 3 + 2, _build_colormap(marker["colorscale"])
        limits = {"vmin": marker.get("cmin"), "vmax": marker.get("cmax")}
        colour_values = np.array(marker["color"], float)
        collection = axes.scatter(*values, s=size, c=colour_values, cmap=colormap, linewidths=0, zorder=3, **limits)
        if marker.get("showscale", True):
            label = html.unescape(marker.get("colorbar", {}).get("title", {}).get("text", ""))
            axes.figure.colorbar(collection, label=label, shrink=0.7, pad=0.14 if len(values) == 3 else 0.04)
    elif "markers" in trace.get("mode", "lines+markers"):
        symbol, _, hollow = marker.get("symbol", "circle").partition("-")
        colour = marker.get("color")
        axes.scatter(
            *values,
            s=max((_POINTS_PER_PIXEL * marker.get("size", 4)) ** 2, 6),
            marker=_MARKERS.get(symbol, "o"),
            alpha=marker.get("opacity"),
            label=_get_legend_label(trace),
            **({"facecolors": "none", "edgecolors": colour} if hollow else {"color": colour, "linewidths": 0}),
        )
    if "text" in trace.get("mode", "lines+markers"):
        _draw_labels(axes, trace, values)


def _draw_labels(axes: Any, trace: _PlotlyJson, values: list[list[Any]]) -> None:
    text_positions = trace.get("textposition", "middle right")
    text_positions = [text_positions] * len(trace["text"]) if isinstance(text_positions, str) else text_positions
    for *point, text, text_position in zip(*values, _unescape_texts(trace["text"]), text_positions, strict=True):
        (dy, vertical), (dx, horizontal) = (_TEXT_ALIGNMENTS[word] for word in text_position.split())
        style: _PlotlyJson = {
            "ha": horizontal,
            "va": vertical,
            "path_effects": [withStroke(linewidth=2, foreground="white")],
        }
        style |= {"size": min(9, _POINTS_PER_PIXEL * trace.get("textfont", {}).get("size", 12)), "zorder": 1000}
        if len(point) == 3:
            axes.text(*point, text, **style)
        else:
            axes.annotate(text, point, (dx, dy), textcoords="offset points", **style)


def _draw_bars(axes: Any, trace: _PlotlyJson, bars: list[_PlotlyJson], overlay: bool) -> None:
    style = {"color": trace["marker"]["color"], "label": _get_legend_label(trace)}
    if overlay:
        axes.bar(trace["x"], trace["y"], trace["x"][1] - trace["x"][0], alpha=0.65, **style)
        return
    width, positions = 0.8 / len(bars), np.arange(len(trace["x"]))
    axes.bar(positions + width * (bars.index(trace) - (len(bars) - 1) / 2), trace["y"], width, **style)
    axes.set_xticks(positions, _unescape_texts(trace["x"]))


def _draw_heatmap(axes: Any, trace: _PlotlyJson) -> None:
    values = np.array(trace["z"], float)
    image = axes.imshow(
        values, cmap=_build_colormap(trace["colorscale"]), vmin=trace["zmin"], vmax=trace["zmax"], aspect="auto"
    )
    axes.set_xticks(range(len(trace["x"])), _unescape_texts(trace["x"]))
    axes.set_yticks(range(len(trace["y"])), _unescape_texts(trace["y"]))
    for row, texts in enumerate(trace["text"] if "texttemplate" in trace else []):
        for column, text in enumerate(_unescape_texts(texts)):
            dark = np.dot(image.to_rgba(values[row, column])[:3], [0.3, 0.59, 0.11]) < 0.5
            axes.text(column, row, text, ha="center", va="center", fontsize=7, color="white" if dark else "black")
    if trace.get("showscale", True):
        axes.figure.colorbar(image)


def _draw_contour(axes: Any, trace: _PlotlyJson) -> None:
    line = trace["line"]
    dashes = _LINE_STYLES.get(line.get("dash"), "-")
    axes.contour(
        trace["x"],
        trace["y"],
        trace["z"],
        [0],
        colors=line["color"],
        linewidths=_POINTS_PER_PIXEL * line["width"],
        linestyles=dashes,
    )
