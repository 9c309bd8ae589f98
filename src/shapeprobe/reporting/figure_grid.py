"""A figure composed of several panels."""

from collections.abc import Sequence
from dataclasses import dataclass

from shapeprobe.reporting.figure import Figure, PlotlyJson, choose_column_count, escape_markup

_PANEL_HEIGHT = 300


@dataclass(frozen=True, eq=False)
class FigureGrid(Figure):
    """A grid with one panel for each of ``figures``. The inherited ``data`` is empty."""

    figures: Sequence[Figure] = ()

    def panels(self) -> list[tuple[str, PlotlyJson]]:
        return [(figure.title, figure.spec()) for figure in self.figures]

    def spec(self) -> PlotlyJson:
        from plotly.subplots import make_subplots

        columns = choose_column_count(len(self.figures))
        rows = -(-len(self.figures) // columns)
        subplot_specs = [{"type": "scene" if "scene" in figure.layout else "xy"} for figure in self.figures]
        subplot_specs += [{}] * (rows * columns - len(subplot_specs))
        grid = make_subplots(
            rows,
            columns,
            specs=[subplot_specs[start : start + columns] for start in range(0, len(subplot_specs), columns)],
            subplot_titles=[escape_markup(figure.title) for figure in self.figures],
        )
        for index, figure in enumerate(self.figures):
            position = {"row": index // columns + 1, "col": index % columns + 1}
            for trace in figure.data:
                grid.add_trace(trace | ({"showscale": False} if trace["type"] == "heatmap" else {}), **position)
            if "scene" in figure.layout:
                grid.update_scenes(figure.layout["scene"], **position)
                continue
            aspect_lock = (
                {"scaleanchor": grid.data[-1].xaxis} if "scaleanchor" in figure.layout.get("yaxis", {}) else {}
            )
            grid.update_xaxes(figure.layout.get("xaxis", {}), **position)
            grid.update_yaxes(figure.layout.get("yaxis", {}) | aspect_lock, **position)
        grid.update_traces(marker_showscale=False, selector={"mode": "markers"})
        meta = super().spec()["layout"]["meta"]
        return grid.update_layout(height=_PANEL_HEIGHT * rows, template="plotly_white", meta=meta).to_dict()
