"""Plot rows on a globe from three viewpoints. Plotly's geo maps fetch their outlines, so they fail offline."""

from collections import defaultdict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from shapeprobe.probing.results.view import SphereLocations
from shapeprobe.reporting.figure import CONTINUOUS_SCALE, GREY, UNLABELLED_AXIS, Figure, PlotlyJson
from shapeprobe.reporting.labels import CHARACTER_WIDTH, build_label_trace, select_non_overlapping

FloatArray = NDArray[np.float64]

# A label is omitted from a hemisphere if its cosine with the view direction is below this.
_MIN_LABEL_COSINE = 0.35
_AXIS_LIMIT = 1.08
# The plot size for label overlap tests, reduced because the globe fills its figure and uses a small font.
_EFFECTIVE_PLOT_SIZE = 1.6


def plot_globe(locations: SphereLocations, point_data: PlotlyJson, reader: str, rows_description: str) -> list[Figure]:
    """Plot up to three hemispheres, the first centred on the mean longitude. ``point_data`` has per-point lists."""
    longitudes = np.radians(np.array(locations.read)[:, 1])
    mean_longitude = 10 * round(np.degrees(np.angle(np.exp(1j * longitudes).sum())) / 10)
    view_longitudes = [(mean_longitude + offset + 180) % 360 - 180 for offset in (0, -120, 120)]
    return [
        figure
        for view_longitude in view_longitudes
        if (figure := _plot_hemisphere(locations, point_data, reader, rows_description, view_longitude))
    ]


def project_orthographic(view_longitude: float, latitude: ArrayLike, longitude: ArrayLike) -> FloatArray:
    """Project orthographically from above the equator at ``view_longitude``. Return rows of (x, y, depth)."""
    north, east = (
        np.radians(np.asarray(latitude, float)),
        np.radians(np.asarray(longitude, float)) - np.radians(view_longitude),
    )
    return np.stack(np.broadcast_arrays(np.cos(north) * np.sin(east), np.sin(north), np.cos(north) * np.cos(east)), -1)


def _plot_hemisphere(
    locations: SphereLocations, point_data: PlotlyJson, reader: str, rows_description: str, view_longitude: int
) -> Figure | None:
    points = project_orthographic(view_longitude, *np.array(locations.read).T).round(3)
    visible = np.flatnonzero(points[:, 2] >= 0).tolist()
    if not visible:
        return None
    errors = [error for error in locations.errors if error is not None] or [0.0]
    marker = {
        "size": 5,
        "color": [locations.errors[row] for row in visible],
        "colorscale": CONTINUOUS_SCALE,
        "cmin": 0,
        "cmax": max(float(np.quantile(errors, 0.95)), 1.0),
        "colorbar": {"thickness": 8, "len": 0.7, "orientation": "h", "y": 0, "yanchor": "top"}
        | {"title": {"text": "error, °"}},
    }
    scatter: PlotlyJson = {
        "type": "scatter",
        "mode": "markers",
        "marker": marker,
        "hoverinfo": "text",
        "showlegend": False,
    }
    scatter |= {"x": points[visible, 0].tolist(), "y": points[visible, 1].tolist()}
    scatter |= {key: [values[row] for row in visible] for key, values in point_data.items()}
    label_traces = _build_label_traces(locations, points)
    axis = UNLABELLED_AXIS | {"range": [-_AXIS_LIMIT, _AXIS_LIMIT]}
    caption = (
        f"Each row is at the latitude and longitude that {reader} gives it, whatever its radius, and is coloured by"
        f" the angle to its true place (median {np.median(errors):.1f}°). Drawn: {rows_description};"
        f" {len(visible):,} of them are on this side."
    )
    return Figure(
        f"The globe, facing {abs(view_longitude)}°{'W' if view_longitude < 0 else 'E'}",
        [*_build_graticule(view_longitude), scatter, *label_traces],
        {"xaxis": axis, "yaxis": axis | {"scaleanchor": "x"}, "height": 480},
        caption,
    )


def _build_label_traces(locations: SphereLocations, points: FloatArray) -> list[PlotlyJson]:
    """Label each location at the median of its predicted points, giving priority to locations with more rows."""
    members = defaultdict(list)
    for row, name in enumerate(locations.names):
        members[name].append(row)
    medians = {name: np.median(points[members[name]], 0) for name in sorted(members, key=lambda n: -len(members[n]))}
    visible = [name for name, median in medians.items() if name and median[2] > _MIN_LABEL_COSINE]
    names = [
        name
        for name in visible
        if abs(medians[name][0]) + CHARACTER_WIDTH * _EFFECTIVE_PLOT_SIZE * len(name) / 2 < _AXIS_LIMIT
    ]
    positions = [medians[name][:2].round(3).tolist() for name in names]
    selected = select_non_overlapping(positions, names, plot_size=_EFFECTIVE_PLOT_SIZE)
    return (
        [build_label_trace([positions[k] for k in selected], [names[k] for k in selected], size=11)] if selected else []
    )


def _build_graticule(view_longitude: int) -> list[PlotlyJson]:
    """Return traces for the outline, and for meridians and parallels every 30°."""
    latitudes, angles = np.linspace(-90, 90, 37), np.linspace(0, 2 * np.pi, 91)
    lines = [project_orthographic(view_longitude, latitudes, east) for east in range(0, 360, 30)]
    lines += [
        project_orthographic(view_longitude, north, [view_longitude - 90, view_longitude + 90])
        for north in range(-60, 61, 30)
    ]
    grid = [point for line in lines for point in [*line[line[:, 2] > -1e-9, :2].round(3).tolist(), [None, None]]]
    outline = np.stack([np.cos(angles), np.sin(angles)], 1).round(3).tolist()
    style = {"type": "scatter", "mode": "lines", "hoverinfo": "skip", "showlegend": False}
    return [
        style | {"x": [x for x, _ in path], "y": [y for _, y in path], "line": {"color": GREY, "width": width}}
        for path, width in ((grid, 0.5), (outline, 1.5))
    ]
