"""Draws the manual's picture of each shape from a real finding on generated data."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import shapeprobe as sp
from shapeprobe.reporting.figure import COLOURS
from shapeprobe.studies.planted import plant

CODES = {
    "absent": "null",
    "linear": "linear",
    "band": "band",
    "shell": "ring",
    "gated": "xor",
    "angular": "arcs-6",
    "polytope": "triangle",
}


def draw(name, x, y):
    finding = sp.explain({"site": x}, {"y": y})[0]
    if finding.shape != name:
        raise SystemExit(f"expected {name}, but found {finding.shape}")
    figure = Figure((1.6, 1.6))
    axes = figure.add_axes((0, 0, 1, 1), xticks=[], yticks=[], frame_on=False)
    if view := finding.view:
        points, classes = np.array(view["points"]), view["values"]
        axes.contour(*view["grid"].values(), view["levels"][0], [0], colors="#1d2733", linewidths=1)
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())
    else:
        read = x[:600, 0] if name == "absent" else finding.reader.coordinates(x[:600])[:, 0]
        points, classes = np.stack([read, np.random.default_rng(1).standard_normal(600)], 1), y[:600]
    axes.scatter(points[:, 0], points[:, 1], s=4, c=np.array(COLOURS)[classes], linewidths=0)
    figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=100)


if __name__ == "__main__":
    for name, code in CODES.items():
        case = plant(code, width=8, rows=3000, seed=0, condition=3)
        draw(name, case.activations, case.labels["concept"])
    board = np.random.default_rng(0).uniform(0, 3, (4000, 4))
    draw("nonlinear", board, (board[:, :2] // 1).sum(1).astype(int) % 2)
