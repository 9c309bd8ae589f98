"""Figures of interventions."""

from collections.abc import Mapping, Sequence
from typing import Any

from shapeprobe.reporting.charts import lines
from shapeprobe.reporting.figure import Figure


def plot_dose_response(curve: Sequence[Mapping[Any, Any]]) -> Figure:
    measure = "judge" if "judge" in curve[0] else "perplexity"
    names = dict.fromkeys(point["direction"] for point in curve)
    series = {name: [point[measure] for point in curve if point["direction"] == name] for name in names}
    caption = "Measured on the texts generated at each dose, for each direction that was added."
    return lines("Dose and response", sorted({point["dose"] for point in curve}), series, ("dose", measure), caption)
