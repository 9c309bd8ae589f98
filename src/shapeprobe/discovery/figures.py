"""Figures of the variables and structures that ``discover`` returns."""

from dataclasses import replace

import torch

from shapeprobe.discovery.results import Structure, Variable
from shapeprobe.discovery.sentences import name_members
from shapeprobe.reporting.charts import bars, build_axis_titles, generate_colours
from shapeprobe.reporting.figure import TEXT_COLOUR, Figure, PlotlyJson
from shapeprobe.reporting.labels import build_label_trace, compute_label_margins

_BIN_COUNT, _MAX_POINTS = 60, 1200


def plot_variable(variable: Variable) -> Figure:
    coordinate, levels = variable.sample
    low, high = coordinate.quantile(coordinate.new_tensor([0.002, 0.998])).tolist()
    edges = torch.linspace(low, high + 1e-6, _BIN_COUNT + 1)
    series = {
        f"level {k}": coordinate[levels == k].histogram(edges).hist.int().tolist() for k in range(len(variable.levels))
    }
    bin_centres = [float(f"{centre:.4g}") for centre in ((edges[1:] + edges[:-1]) / 2).tolist()]
    axis_label = "coordinate" if len(variable.levels) > 2 else "log odds of level 1"
    caption = f"{len(coordinate):,} random rows, as the reader of {variable.name} reads them."
    figure = bars(
        f"{variable.name} at {variable.site}", bin_centres, series, (axis_label, "rows"), caption, overlay=True
    )
    return replace(figure, layout=figure.layout | {"height": 260})


def plot_structure(structure: Structure) -> Figure:
    points, levels = (part[:_MAX_POINTS] for part in structure.sample)
    names, present_levels = name_members(structure.members), levels.unique().tolist()

    def build_trace(rows: torch.Tensor, **style: object) -> PlotlyJson:
        x, y = rows.double().round(decimals=3).T.tolist()
        return {"type": "scatter", "x": x, "y": y, "hoverinfo": "skip", "showlegend": False, **style}

    one_point_per_member = len(points) == len(names)
    data = [
        build_trace(
            points[levels == level], mode="markers", marker={"color": colour, "size": 9 if one_point_per_member else 4}
        )
        for level, colour in zip(present_levels, generate_colours(len(present_levels)), strict=True)
    ]
    if names:
        centroids = torch.stack([points[levels == level].mean(0) for level in present_levels])
        if structure.kind != "clusters":
            path = torch.cat([centroids, centroids[:1]]) if structure.kind == "loop" else centroids
            data.insert(0, build_trace(path, mode="lines", line={"color": TEXT_COLOUR, "width": 1}))
        data.append(build_label_trace(centroids.tolist(), [names[level] for level in present_levels]))
    layout = build_axis_titles("", "")
    layout["yaxis"] |= {"scaleanchor": "x", "showticklabels": False}
    layout["xaxis"] |= {"showticklabels": False}
    caption = (
        "Its members in their widest plane, with both axes made as wide. The order comes from all their distances."
        if one_point_per_member
        else f"{len(points):,} random rows in its plane"
        + (
            f", coloured by {structure.variables[-(structure.kind == 'signs')]}."
            if not names and len(present_levels) > 1
            else "."
        )
    )
    return Figure(
        f"{structure.name} at {structure.site}", data, layout | {"margin": compute_label_margins(names)}, caption
    )
