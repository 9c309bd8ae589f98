"""The ``Figure`` class: interactive in reports and notebooks, and exportable without a browser."""

import html
import io
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shapeprobe.core.errors import InputError
from shapeprobe.core.files import PathLike, atomic, write_text

#: A fragment of a Plotly JSON specification.
PlotlyJson = dict[str, Any]

#: Okabe and Ito's colours, which stay distinct under every common colour-vision deficiency.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", "#F0E442"]
TEXT_COLOUR, GREY = "#1d2733", "#8a96a3"
SEQUENTIAL_SCALE = [[0, "#f7fbff"], [0.5, "#9ecae1"], [1, "#2171b5"]]
DIVERGING_SCALE = [[0, "#E69F00"], [0.5, "#ffffff"], [1, "#0072B2"]]
CONTINUOUS_SCALE = [[0, "#440154"], [0.25, "#3b528b"], [0.5, "#21918c"], [0.75, "#5ec962"], [1, "#fde725"]]
#: An axis without tick labels or grid lines, for arbitrary units.
UNLABELLED_AXIS: PlotlyJson = {"showticklabels": False, "showgrid": False}
#: A 3-D scene at equal scale, with the camera far enough away to show the axis titles.
SCENE_LAYOUT: PlotlyJson = {
    "aspectmode": "data",
    "camera": {"eye": {"x": 1.55, "y": 1.55, "z": 1.1}, "center": {"z": -0.2}},
}

_INVALID_XML_CHARACTERS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_MAX_NAME_LENGTH = 60


def escape_control_characters(text: object) -> str:
    """Return ``text`` with control characters, which are invalid in SVG, written as escape sequences."""
    return _INVALID_XML_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(text))


def escape_markup(text: object) -> str:
    """Escape ``text`` so that Plotly does not interpret tags, entities, TeX or templates in it."""
    return html.escape(escape_control_characters(text), quote=False).replace("$", "&#36;").replace("%{", "%&#123;")


def choose_column_count(panel_count: int) -> int:
    return 2 if panel_count == 4 else min(panel_count, 3)


@dataclass(frozen=True, eq=False)
class Figure:
    """A figure of a report. It displays in a notebook, and ``to_plotly`` converts it to a Plotly figure.

    Parameters
    ----------
    title
        The heading above it, as plain text.
    data, layout
        Plotly's traces and layout. Plotly reads markup in their strings, so escape untrusted text with ``html.escape``.
    caption
        The text below it.
    subject
        A prefix for the title and file name of a saved figure, such as ``"country at h2"``.

    Examples
    --------
    >>> figure = sp.Figure("Scores", [{"type": "scatter", "mode": "lines", "x": [0, 1], "y": [0.6, 0.9]}])
    >>> len(figure.spec()["data"])
    1
    """

    title: str
    data: list[PlotlyJson] = field(repr=False)
    layout: PlotlyJson = field(default_factory=dict, repr=False)
    caption: str = ""
    subject: str = ""

    @property
    def full_title(self) -> str:
        """The title prefixed with ``subject``, for display outside a report."""
        return f"{self.subject}: {self.title}" if self.subject else self.title

    @property
    def file_name(self) -> str:
        """The download file name, without a suffix."""
        parts = ("-".join(re.findall(r"\w+", part.lower()))[:_MAX_NAME_LENGTH] for part in (self.subject, self.title))
        return "-".join(filter(None, parts)) or "figure"

    def spec(self) -> PlotlyJson:
        axis: PlotlyJson = {"automargin": True, "zeroline": False, "gridcolor": "#eceff2"}
        layout: PlotlyJson = {
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": TEXT_COLOUR},
            "margin": {"l": 10, "r": 10, "t": 30, "b": 10},
            "legend": {"orientation": "h", "y": 1.02, "yanchor": "bottom", "itemsizing": "constant"},
            "colorway": COLOURS,
            "height": 340,
            "meta": {
                "title": escape_markup(self.full_title),
                "caption": escape_markup(self.caption),
                "name": self.file_name,
            },
        } | self.layout
        return {
            "data": self.data,
            "layout": layout | {name: axis | layout.get(name, {}) for name in ("xaxis", "yaxis")},
        }

    def panels(self) -> list[tuple[str, PlotlyJson]]:
        """Return the title and Plotly specification of each panel."""
        return [(self.title, self.spec())]

    def to_plotly(self) -> Any:
        from plotly.graph_objects import Figure as PlotlyFigure

        return PlotlyFigure(self._build_titled_spec()).update_layout(template="plotly_white")

    def _build_titled_spec(self) -> PlotlyJson:
        spec = self.spec()
        title = {"text": escape_markup(self.full_title), "font": {"size": 15}, "y": 0.98, "yanchor": "top"}
        title_layout = {"margin": spec["layout"].get("margin", {}) | {"t": 80}, "height": spec["layout"]["height"] + 50}
        return spec | {"layout": spec["layout"] | title_layout | {"title": title}}

    @property
    def _config(self) -> PlotlyJson:
        return {"displaylogo": False, "toImageButtonOptions": {"filename": self.file_name}}

    def save(self, path: PathLike) -> None:
        """Write the figure to a file.

        Parameters
        ----------
        path
            An ``.svg``, ``.pdf`` or ``.png`` file, or an interactive ``.html``.

        Examples
        --------
        >>> figure.save("scores.svg")
        """
        path = Path(path)
        if path.suffix == ".html":
            write_text(path, self.to_plotly().to_html(config=self._config))
        elif path.suffix in (".svg", ".pdf", ".png"):
            with atomic(path) as temporary_path:
                self._draw_static(temporary_path)
        else:
            raise InputError(f"path must end in .svg, .pdf, .png or .html, got {path.name!r}")

    def _repr_mimebundle_(self, include: Any = None, exclude: Any = None) -> PlotlyJson:
        return {
            "application/vnd.plotly.v1+json": json.loads(
                json.dumps(self._build_titled_spec() | {"config": self._config})
            ),
            "text/html": self._repr_html_(),
        }

    def _repr_html_(self) -> str:
        self._draw_static(buffer := io.StringIO())
        return buffer.getvalue()[buffer.getvalue().index("<svg") :]

    def _draw_static(self, target: Path | io.StringIO) -> None:
        from shapeprobe.reporting.static import draw_figure

        panels = [(escape_control_characters(title), spec) for title, spec in self.panels()]
        draw_figure(escape_control_characters(self.full_title), panels, choose_column_count(len(panels)), target)
