"""Figures of Othello boards."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe import Figure
from shapeprobe.studies.othello.boards import MINE, THEIRS
from shapeprobe.toolkit import COLOURS, heat_map

_FILES, _RANKS = list("ABCDEFGH"), list("12345678")


def plot_square_values(title: str, values: NDArray[Any], limits: tuple[float, float], caption: str = "") -> Figure:
    cells = [[None if np.isnan(value) else float(value) for value in row] for row in values.reshape(8, 8)]
    return heat_map(title, cells, _RANKS, _FILES, limits, caption=caption)


def _build_marker_trace(name: str, squares: NDArray[np.bool_], marker: dict[str, Any]) -> dict[str, Any]:
    rows, columns = np.divmod(np.flatnonzero(squares), 8)
    coordinates = {"x": columns.tolist(), "y": rows.tolist()}
    return {"type": "scatter", "mode": "markers", "name": name, "marker": marker, "hoverinfo": "name"} | coordinates


def plot_discs(title: str, mine: NDArray[np.bool_], theirs: NDArray[np.bool_], caption: str) -> Figure:
    data = [
        _build_marker_trace("mine", mine, {"size": 26, "color": "#1d2733"}),
        _build_marker_trace("theirs", theirs, {"size": 26, "color": "#c9d1d9"}),
    ]
    axis = {"tickvals": list(range(8)), "constrain": "domain"}
    layout: dict[str, Any] = {
        "xaxis": axis | {"ticktext": _FILES, "range": [-0.6, 7.6]},
        "yaxis": axis | {"ticktext": _RANKS, "range": [7.6, -0.6], "scaleanchor": "x"},
    }
    layout |= {"height": 380, "legend": {"orientation": "v", "x": 1, "y": 0.5, "yanchor": "middle"}}
    return Figure(title, data, layout, caption)


def plot_edited_board(
    title: str, board: NDArray[np.int64], legal: NDArray[np.bool_], predicted: NDArray[np.bool_], edited: int
) -> Figure:
    caption = "No reader: one test case, with the moves that the model itself predicts."
    figure = plot_discs(title, board == MINE, board == THEIRS, caption)
    markers = [
        _build_marker_trace("flipped", np.arange(64) == edited, {"size": 12, "color": COLOURS[1], "symbol": "star"}),
        _build_marker_trace("legal", legal, {"size": 24, "color": COLOURS[0], "symbol": "square-open"}),
        _build_marker_trace("predicted", predicted, {"size": 10, "color": COLOURS[0]}),
    ]
    return replace(figure, data=figure.data + markers)
