"""Scatter plots of a finding: their Plotly data, and their rendering in a browser."""

import html
import io
import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import shapeprobe as sp
from shapeprobe.probing.report.figures import plot_finding
from shapeprobe.probing.report.globe import project_orthographic
from shapeprobe.probing.report.scatter import plot_view
from shapeprobe.probing.results.finding import Causal
from shapeprobe.reporting.charts import heat_map
from shapeprobe.studies.calendar import CYCLES
from shapeprobe.toolkit import places


def explain_shell(dims, rows, **settings):
    rng = np.random.default_rng(0)
    outer, direction = np.arange(rows) % 2, rng.normal(size=(rows, dims))
    x = (0.6 + 1.4 * outer)[:, None] * direction / np.linalg.norm(direction, axis=1, keepdims=True)
    x = np.c_[x, np.zeros((rows, 2))] + 0.08 * rng.normal(size=(rows, dims + 2))
    findings = sp.explain({"h2": x}, {"outer": outer, "text": [f"row {k}" for k in range(rows)]}, **settings)
    assert (findings[0].shape, findings[0].dims) == ("shell", dims)
    return findings


@pytest.fixture(scope="module")
def ring():
    return explain_shell(2, 2400, split=np.arange(2400) >= 900)


@pytest.fixture(scope="module")
def ball():
    return explain_shell(3, 1600, split=np.arange(1600) >= 1200)


@pytest.fixture(scope="module")
def months():
    rng = np.random.default_rng(0)
    member = np.arange(12).repeat(40)
    x = np.c_[np.cos(member * np.pi / 6), np.sin(member * np.pi / 6), 0 * member] + 0.04 * rng.normal(size=(480, 3))
    return sp.explain({"h2": x}, {"month": np.array(CYCLES["month"])[member]})


@pytest.fixture(scope="module")
def earth():
    table = places().sample(1500, replace=True, random_state=0).reset_index(drop=True)
    north, east = np.radians(table[["latitude", "longitude"]].to_numpy().T)
    x = np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north), 0 * east]
    table["text"] = [f"Trip {k} was to {name}." for k, name in enumerate(table["country"])]
    labels = table[["text", "latitude", "longitude"]]
    x += 0.01 * np.random.default_rng(0).normal(size=x.shape)
    return table, sp.explain({"h2": x}, labels, concepts="longitude", split=np.arange(1500) >= 1000)


def stretch_view(view):
    return replace(view, points=(np.array(view.points) * [1, 1, 5])[:, ::-1].tolist())


def get_point_traces(figure):
    return [trace for trace in figure.data if "customdata" in trace]


def test_captions_name_the_reader_and_count_the_rows(ring, ball):
    for name in ("shape", "3d", "histogram-shape"):
        caption = ring.figure(f"h2/outer/{name}").caption
        assert "the shell reader at h2" in caption and "a random 1,200 of the 1,500 test rows" in caption
    assert "all 400 test rows" in ball.figure("h2/outer/pca").caption
    assert all("rows" in figure.caption for figure in ring.figures().values())
    assert len({figure.file_name for figure in ring.figures().values()}) == len(ring.figures())


def test_each_point_stores_row_index(ring):
    traces = get_point_traces(ring.figure("h2/outer/shape"))
    assert sum(len(trace["x"]) for trace in traces) == 1200
    for label, trace in enumerate(traces):
        assert trace["text"] == [f"row {row}" for row in trace["customdata"]]
        assert all(row % 2 == label and row >= 900 for row in trace["customdata"])


def test_cross_section_of_3d_shell_is_not_captioned_as_boundary(ring, ball):
    assert "line is its boundary" in ring.figure("h2/outer/shape").caption
    section = ball.figure("h2/outer/shape")
    assert "is its boundary" not in section.caption and "only a flat cut" in section.caption
    # The outer half of the rows are on a sphere of radius 2, whose caps fall inside a cut of radius about 1.3.
    fraction = int(re.search(r"(\d+)% of rows", section.caption)[1]) / 100
    assert fraction == pytest.approx((1 - np.sqrt(1 - (1.3 / 2) ** 2)) / 2, abs=0.06)


def test_used_shape_figures_are_named_and_captioned_separately(ring):
    causal = object.__new__(Causal)
    object.__setattr__(causal, "used_as", ring[0])
    linear = replace(ring[0], shape="linear", view=None, causal=causal)
    figures = {name: f for name, f in plot_finding(linear, [linear], ring[0].view).items() if name != "mlp"}
    assert set(figures) == {"used-shape", "used-3d", "used-histogram-shape"}
    assert all("that the network reads" in figure.caption for figure in figures.values())


def test_every_month_is_labelled_at_its_cluster_under_rotation(months):
    view = months[0].view
    for rotation in np.exp(1j * np.linspace(0, 2 * np.pi, 40)):
        points = np.array(view.points)[:, :2] @ [rotation, 1j * rotation]
        rotated = replace(view, points=np.c_[points.real, points.imag].tolist(), axes=view.axes[:2])
        figure = plot_view(rotated, "month", "")["shape"]
        names = next(trace for trace in figure.data if trace.get("mode") == "text")
        assert sorted(names["text"]) == sorted(view.classes)
        for name, x, y in zip(names["text"], names["x"], names["y"], strict=True):
            assert abs(points[np.equal(view.labels, view.classes.index(name))].mean() - complex(x, y)) < 0.7


def test_globe_plots_countries_at_true_locations(earth):
    table, findings = earth
    assert findings[0].sentence.startswith(
        "At h2, longitude is angular: on a sphere it runs round the equator, and latitude"
    )
    hemispheres = [findings.figure(f"h2/longitude/{name}") for name in ("shape", "shape-2", "shape-3")]
    assert {row for hemisphere in hemispheres for row in get_point_traces(hemisphere)[0]["customdata"]} == set(
        findings[0].view.rows
    )
    for hemisphere in hemispheres:
        degrees, direction = re.search(r"(\d+)°([EW])", hemisphere.title).groups()
        expected = project_orthographic(
            int(degrees) * (-1 if direction == "W" else 1), table["latitude"], table["longitude"]
        )[:, :2]
        points, names = get_point_traces(hemisphere)[0], hemisphere.data[-1]
        assert np.abs(np.c_[points["x"], points["y"]] - expected[points["customdata"]]).max() < 0.05
        assert len(names["text"]) >= 5
        for name, *position in zip(names["text"], names["x"], names["y"], strict=True):
            prefix = html.unescape(name).rstrip("…").replace(".", "")
            is_match = table["country"].str.replace(".", "").str.startswith(prefix)
            assert np.abs(expected[is_match] - position).max(1).min() < 0.05


def test_projection_maps_east_to_x_and_north_to_y():
    np.testing.assert_allclose(project_orthographic(30, [0, 90, 0], [120, 0, 30]), np.eye(3), atol=1e-12)


@pytest.fixture(scope="module")
def phone(ring, months, earth, browser, tmp_path_factory):
    """Yield a function that returns a named plot, rendered at 390 px in dark mode."""
    names = [f"checkpoint{k}" for k in range(12)]
    figures = {
        "ring": ring.figure("h2/outer/shape"),
        "months": months.figure("h2/month/shape"),
        "means": months.figure("h2/month/geometry-class-means"),
        "globe": earth[1].figure("h2/longitude/shape"),
        "map": heat_map("Map\x07", [[0.5] * 12] * 2, ["a\x07", "b"], names, (0, 1), notes=[["polytope"] * 12] * 2),
        "3d": ring.figure("h2/outer/3d"),
        "long 3d": plot_view(stretch_view(ring[0].view), "outer", "the reader")["3d"],
    }
    study = sp.Study("Figures", {}, [sp.Section("All", figures=list(figures.values()))])
    page = browser.new_page(viewport={"width": 390, "height": 800}, color_scheme="dark", has_touch=True)
    page.route(re.compile("^https?:"), lambda route: route.abort())
    page.goto(study.save(tmp_path_factory.mktemp("figures")).as_uri())

    def get_plot(name):
        locator = page.locator(".plot").nth(list(figures).index(name))
        locator.scroll_into_view_if_needed()
        locator.locator(".modebar-btn").first.wait_for(state="attached")
        return locator

    yield get_plot
    page.close()


def get_bounding_boxes(plot, selector):
    """Return the left, top, right and bottom of each element that matches ``selector``."""
    script = "all => all.map(one => one.getBoundingClientRect()).map(box => [box.left, box.top, box.right, box.bottom])"
    return np.array(plot.locator(selector).evaluate_all(script))


def find_overlaps(first, second):
    return (np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2]) > 1).all(-1)


def test_ring_has_equal_aspect_and_toolbar_does_not_overlap(phone):
    plot = phone("ring")
    points = get_bounding_boxes(plot, ".scatterlayer .point")
    width, height = np.ptp(points[:, :2], axis=0)
    assert width / height == pytest.approx(1, abs=0.08) and width > 200
    assert not find_overlaps(
        get_bounding_boxes(plot, ".modebar-btn"), np.r_[get_bounding_boxes(plot, ".legend"), points]
    ).any()
    assert plot.evaluate("plot => plot._fullLayout.dragmode") is False


@pytest.mark.parametrize(("name", "expected"), [("months", CYCLES["month"]), ("means", CYCLES["month"]), ("globe", [])])
def test_labels_are_in_bounds_disjoint_and_light_in_dark_mode(phone, name, expected):
    plot = phone(name)
    texts, (frame,) = plot.locator(".textpoint text"), get_bounding_boxes(plot, ".svg-container")
    assert set(texts.all_text_contents()) >= set(expected) and texts.count() >= 8
    names = get_bounding_boxes(plot, ".textpoint text")
    assert find_overlaps(names, names).sum() == len(names)
    assert (names[:, :2] >= frame[:2]).all() and (names[:, 2:] <= frame[2:]).all()
    assert min(map(int, re.findall(r"\d+", texts.first.evaluate("text => text.style.fill")))) > 200


def test_wide_heatmap_labels_do_not_overlap(phone):
    plot = phone("map")
    cells = get_bounding_boxes(plot, ".heatmap-label text")
    assert len(cells) == find_overlaps(cells, cells).sum() == 24 and (cells[:, 2] - cells[:, 0]).min() > 30
    assert plot.page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize(
    ("name", "file", "title"),
    [("months", "month-at-h2-the-shape.svg", "month at h2: The shape"), ("map", "map.svg", r"Map\x07")],
)
def test_downloaded_figure_has_file_name_and_title(phone, name, file, title):
    plot = phone(name)
    with plot.page.expect_download() as saving:
        plot.locator(".modebar-btn").first.click()
    assert saving.value.suggested_filename == file
    heading = next(text for text in ElementTree.parse(saving.value.path()).iterfind(".//{*}text") if text.text == title)
    assert "fill: rgb(29, 39, 51)" in heading.get("style")


@pytest.mark.parametrize("name", ["3d", "long 3d"])
def test_3d_axis_titles_are_visible(phone, name):
    plot = phone(name)

    def capture_pixels():
        return np.asarray(Image.open(io.BytesIO(plot.locator("canvas").first.screenshot())).convert("L"), int)

    titled = capture_pixels()
    plot.evaluate("(plot, blank) => Plotly.relayout(plot, blank)", {f"scene.{k}axis.title.text": " " for k in "xyz"})
    titles = ndimage.binary_dilation(np.abs(titled - capture_pixels()) > 60, iterations=5)
    assert ndimage.label(titles)[1] == 3 and titles[1:-1, 1:-1].sum() == titles.sum()
