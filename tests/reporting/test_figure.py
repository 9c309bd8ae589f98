"""Static export of figures."""

from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from shapeprobe import Figure
from shapeprobe.reporting.charts import generate_colours, heat_map, lines
from shapeprobe.reporting.figure import SCENE_LAYOUT


def read_svg_texts(path):
    return ["".join(node.itertext()) for node in ElementTree.parse(path).iterfind(".//{*}text")]


def test_control_characters_are_escaped_in_svg(tmp_path):
    names = ["a\x07", "a\x00", "b\ufffe"]
    for figure in (
        lines("bell\x07", names, {name: [1, 2, 3] for name in names}, ("x\x1b", "y")),
        heat_map("bell\x07", [[0.5] * 3] * 3, names, names, (0, 1)),
    ):
        figure.save(tmp_path / "figure.svg")
        assert {r"bell\x07", r"a\x07", r"a\x00", r"b\ufffe"} <= set(read_svg_texts(tmp_path / "figure.svg"))


def test_every_format_includes_subject_in_title_and_file_name(tmp_path):
    figure = Figure("The shape", [{"type": "scatter", "x": [0], "y": [0]}], subject="../país <b> at h2")
    assert figure.file_name == "país-b-at-h2-the-shape"
    figure.save(tmp_path / "figure.svg")
    assert "../país <b> at h2: The shape" in read_svg_texts(tmp_path / "figure.svg")
    bundle = figure._repr_mimebundle_()["application/vnd.plotly.v1+json"]
    assert (
        bundle["layout"]["title"]["text"]
        == figure.to_plotly().layout.title.text
        == "../país &lt;b&gt; at h2: The shape"
    )
    assert bundle["config"]["toImageButtonOptions"]["filename"] == figure.file_name


def test_saved_3d_figure_is_not_clipped(tmp_path):
    axes = {f"{letter}axis": {"title": {"text": "the sentiment direction"}} for letter in "xyz"}
    scatter = {"type": "scatter3d", "mode": "markers", "x": [-100, 100], "y": [-100, 100], "z": [-100, 100]}
    Figure("T", [scatter], {"scene": SCENE_LAYOUT | axes}).save(tmp_path / "figure.png")
    pixels = np.asarray(Image.open(tmp_path / "figure.png").convert("L"))
    assert all((edge == 255).all() for edge in (pixels[:3], pixels[-3:], pixels[:, :3], pixels[:, -3:]))
    # The z-axis title is inside the right margin, and is much taller than a tick label.
    dark_rows = np.flatnonzero((pixels[:, -35:] < 100).any(1))
    assert len(dark_rows) > 100 and np.diff(dark_rows).max() < 20


def test_a_saved_figure_keeps_its_log_axis(tmp_path):
    ticks = {"type": "log", "tickvals": [0.01, 0.1, 1], "ticktext": ["1%", "10%", "100%"]}
    Figure("T", [{"type": "scatter", "x": [0.01, 1], "y": [0, 1]}], {"xaxis": ticks}).save(tmp_path / "log.svg")
    x_positions = {node.text: node.get("x") for node in ElementTree.parse(tmp_path / "log.svg").iterfind(".//{*}text")}
    first, second = np.diff([float(x_positions[text]) for text in ticks["ticktext"]])
    assert first == pytest.approx(second, rel=1e-3)


def test_generated_colours_are_distinct():
    assert all(len(set(generate_colours(count))) == count for count in range(1, 200))


def test_figure_repr_omits_trace_data():
    text = repr(lines("Scores", list(range(500)), {"linear": [0.5] * 500}, ("x", "y")))
    assert "Scores" in text and len(text) < 200
