"""The report in a browser: its heat map, explorer, tables and layouts."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import RingNetwork, generate_ring_data

import shapeprobe as sp
from shapeprobe.probing.report import explorer

INJECTION_PAYLOAD = '=1+1<script>window.hacked=1</script><img src=x onerror="window.hacked=1">$x$'
EAST = "east & <b>#1</b>"


@pytest.fixture(scope="module")
def findings():
    """Audit results in which ``outer`` is linear at ``state`` through an unused copy; the network uses the shell."""
    x, labels = generate_ring_data(1600)
    east = np.where(np.arange(len(x)) % 37 == 0, 1 - labels["east"], labels["east"])
    texts = [f'{INJECTION_PAYLOAD if row % 3 == 0 else "Plain, “é”"} "row" {row}' for row in range(len(x))]
    table = pd.DataFrame({"text": texts, "outer": labels["outer"], EAST: east, "north": labels["north"]})
    return sp.audit(RingNetwork(), table, inputs=x, sites=["state", "spare"], n_jobs=1)


@pytest.fixture(scope="module")
def report(findings, tmp_path_factory):
    return findings.save(tmp_path_factory.mktemp("report")).as_uri()


@pytest.fixture(scope="module")
def visit(browser):
    """Open a URL in one shared tab, and assert at teardown that it raised no error and made no network request."""
    page, violations = browser.new_page(viewport={"width": 1280, "height": 900}), []
    page.on("pageerror", violations.append)
    page.on(
        "request", lambda request: request.url.startswith(("file:", "data:", "blob:")) or violations.append(request)
    )

    def visit(url):
        page.goto(url)
        return page

    yield visit
    assert page.evaluate("window.hacked") is None and not violations
    page.close()


def open_east_finding(visit, report):
    page = visit(f"{report}#site=state&concept=east%20%26%20%3Cb%3E%231%3C%2Fb%3E")
    page.locator(".subject", has_text=f"{EAST} at state").wait_for()
    page.locator(".rows .text").first.wait_for()
    return page


def download_csv(page, part=".readable"):
    with page.expect_download() as download:
        page.locator(f"{part} [data-part=download]").click()
    return pd.read_csv(download.value.path(), dtype=str, encoding="utf-8-sig")


def test_used_shape_and_decodable_shape_have_separate_sections(findings, visit, report):
    finding, page = findings.find("state", "outer"), visit(report)
    shell = finding.used_as
    assert finding.is_linear and finding.causal.edit_share < 0.1 < 0.8 < shell.causal.edit_share
    readable, used = (page.locator(f"#open-finding .{part}").text_content() for part in ("readable", "used"))
    assert shell.description not in readable and "shell reader" not in readable
    scores = [page.locator(f".{part} .numbers").last.locator("td").all_inner_texts() for part in ("readable", "used")]
    assert scores[0][0].startswith(f"{finding.accuracy:.1%}") and scores[1][1] == f"{shell.linear_accuracy:.1%}"
    assert shell.description in used and "Edit through the shell reader" in page.inner_html(".used tr.chosen")
    assert page.locator(".used figcaption", has_text="shell reader").count() == page.locator(".used figure").count() > 0
    assert f"{round(100 * shell.causal.edit_share)}%" in page.locator(".card .numbers").last.inner_text()
    row = page.locator("#use ~ .scroll tbody tr").first.locator("td").all_inner_texts()
    assert row[:2] == ["state", "outer"] and row[9:11] == ["shell reader", f"{shell.causal.edit_share:.3f}"]


def test_heatmap_cell_opens_by_mouse_keyboard_and_url(findings, visit, report):
    page = visit(report)
    assert page.locator(".map a").count() == len(findings)
    page.locator(".map tr", has_text="north").locator("a").first.click()
    page.locator(".subject", has_text="north at state").wait_for()
    assert page.url.endswith("#site=state&concept=north") and page.locator(".subject").bounding_box()["y"] < 200
    page.locator(".map a[tabindex='0']").focus()
    for key in ("ArrowUp", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    page.locator(".subject", has_text=f"{EAST} at spare").wait_for()
    assert page.evaluate("document.activeElement.className") == "subject"
    page.reload()
    assert page.inner_text(".readable .lead") == findings.find("spare", EAST).headline
    page.go_back()
    page.locator(".subject", has_text="north at state").wait_for()
    assert visit(f"{report}#site=nowhere&concept=north").locator("#no-such-cell").wait_for() is None


def test_explorer_rows_and_csv_match_api(findings, visit, report):
    page, rows = open_east_finding(visit, report), findings.examples("state", EAST)
    assert page.locator(".rows td.row").all_inner_texts() == rows["row"][:10].astype(str).tolist()
    escaped = rows.astype(str).assign(text=rows["text"].str.replace("^=", "'=", regex=True))
    assert sorted(download_csv(page).itertuples(index=False)) == sorted(escaped.itertuples(index=False))
    page.get_by_label("Search").fill("<SCRIPT> hacked")
    page.get_by_label("Show", exact=False).select_option("right")
    page.locator("[data-part=label]").select_option(label="1")
    page.get_by_label("Slice").select_option(label="north = 0")
    expected = rows[(rows["row"] % 3 == 0) & ~rows["misread"] & (rows["label"] == "1") & (rows["north"] == "0")]
    assert len(expected) > 5 and sorted(download_csv(page)["row"].astype(int)) == sorted(expected["row"])
    assert page.locator(".rows .text").first.inner_text().startswith(INJECTION_PAYLOAD)
    page.reload()
    page.locator("[data-part=outcome]").select_option("misread")
    assert page.inner_text("[data-part=count]").startswith(f"{rows['misread'].sum()} of {len(rows)} rows")


def test_points_selected_in_a_figure_are_listed(findings, visit, report):
    page, view = visit(f"{report}#site=state&concept=outer"), findings.find("state", "outer").used_as.view
    plot = page.locator(".used .plot").first
    page.locator(".used .rows td").first.wait_for()
    plot.evaluate("plot => plot.scrollIntoView({block: 'center'})")
    plot.locator(".scatterlayer .point").first.hover(force=True)
    assert re.search("=1\\+1<script>|Plain", plot.locator(".hovertext").text_content())
    plot.locator("[data-title='Box Select']").click()
    page.wait_for_function("plot => plot.layout.dragmode === 'select'", arg=plot.element_handle())
    box = plot.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 12, box["y"] + 12)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] - 12, steps=3)
    page.mouse.up()
    area = page.wait_for_function("plot => plot.layout.selections?.[0]", arg=plot.element_handle()).json_value()
    (left, right), (low, high) = (sorted([area[f"{axis}0"], area[f"{axis}1"]]) for axis in "xy")
    inside = [row for row, p in zip(view.rows, view.points, strict=True) if left < p[0] < right and low < p[1] < high]
    assert 20 < len(inside) < len(view.rows) and sorted(download_csv(page, ".used")["row"].astype(int)) == sorted(
        inside
    )
    page.locator(".used [data-part=selection]").click()
    assert page.inner_text(".used [data-part=count]").startswith(f"{len(view.rows)} rows")


def test_explorer_reports_sampling_and_retains_errors(findings, visit, tmp_path, monkeypatch):
    monkeypatch.setattr(explorer, "MAX_ROW_COUNT", 40)
    east = replace(findings, cells=[findings.find("state", EAST)])
    page, rows = open_east_finding(visit, east.save(tmp_path).as_uri()), findings.examples("state", EAST)
    assert f"40 of the {len(rows)} test rows. Mistakes were kept first" in page.inner_text("[data-part=sampling]")
    assert set(rows["row"][rows["misread"]]) < set(download_csv(page)["row"].astype(int))
    lead = page.locator(".card .lead").first
    assert lead.inner_text() == east[0].headline and east[0].is_linear and lead.bounding_box()["y"] < 300


def test_long_tables_have_sorting_filtering_sticky_headers_and_tooltips(visit, tmp_path):
    rows = [[f"block{k}", (k - 20) / 10, None if k == 3 else k % 7] for k in range(60)]
    sections = [sp.Section("Many rows", table=[["site", "AUROC", "n"], *rows]), sp.Section("The end", ["Done."])]
    page = visit(sp.Study("Long", {}, sections).save(tmp_path).as_uri())
    assert page.locator("nav a").all_inner_texts() == ["Top", "Many rows", "The end"]
    sites, header = page.locator("tbody tr:visible td:first-child"), page.get_by_role("button", name="AUROC")
    header.focus()
    assert "0.5 is chance" in page.inner_text("#tip")
    for order in (rows, rows[::-1], rows):
        page.keyboard.press("Enter")
        assert sites.all_inner_texts() == [row[0] for row in order]
    top = header.bounding_box()["y"]
    assert page.locator(".scroll").evaluate("box => (box.scrollTop = 500, box.scrollTop)") == 500
    assert header.bounding_box()["y"] == pytest.approx(top, abs=1)
    page.get_by_role("searchbox").fill("BLOCK4 -1.6")
    assert sites.all_inner_texts() == ["block4"]


def test_edit_with_large_side_effect_is_flagged(findings, visit, tmp_path, capsys):
    east = findings.find("state", EAST)
    assert not east.causal.large_side_effect
    broken = replace(east, causal=replace(east.causal, others_kept=0.35, large_side_effect=True))
    result = replace(findings, cells=[findings.find("state", "north"), broken])
    page = visit(result.save(tmp_path).as_uri())
    assert "keeps only 35%" in page.inner_text(".card .warning")
    assert page.locator("#use ~ .scroll td:last-child:has(.flag)").all_inner_texts() == ["0.350 side effect"]
    result.show()
    assert "keeps only 35%" in capsys.readouterr().out


def test_page_supports_mobile_dark_mode_and_printing(browser, report):
    size = {"width": 390, "height": 800}
    page = browser.new_page(viewport=size, color_scheme="dark", has_touch=True, is_mobile=True)
    page.goto(report)
    assert page.evaluate("document.documentElement.scrollHeight") < 8000
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    plot = page.locator(".used .plot").first
    plot.scroll_into_view_if_needed()
    toolbar, legend = (plot.locator(part).bounding_box() for part in (".modebar", ".legend"))
    assert toolbar["y"] + toolbar["height"] <= legend["y"] and plot.evaluate("plot => plot.layout.dragmode") is False

    def measure_brightness(selector, style):
        colour = page.locator(selector).first.evaluate(f"node => getComputedStyle(node).{style}")
        return np.mean([int(part) for part in re.findall(r"\d+", colour)[:3]])

    assert measure_brightness("body", "backgroundColor") < 40 and measure_brightness("body", "color") > 200
    assert measure_brightness(".used .xtick text", "fill") > 200
    page.close()

    page = browser.new_page(color_scheme="dark")
    # This listener runs before the page's listener, which purges the printed figures.
    page.add_init_script(
        """addEventListener("afterprint", () => window.printed = [...document.querySelectorAll("#open-finding .plot")]
            .map(plot => [plot.querySelectorAll(".point").length, plot.layout?.font.color]))"""
    )
    page.goto(report)
    page.pdf()
    printed = page.evaluate("window.printed")
    assert len(printed) >= 3 and all(points > 0 and colour == "#1d2733" for points, colour in printed)
    page.close()


def test_images_render_as_thumbnails_without_directory_path(visit, tmp_path):
    from PIL import Image

    bright = np.arange(60) % 2
    for row, light in enumerate(bright):
        Image.new("RGB", (200, 100), (255 * int(light),) * 3).save(tmp_path / f"{row}.png")
    labels = {"image": [str(tmp_path / f"{row}.png") for row in range(60)], "bright": bright}
    x = bright[:, None] + np.random.default_rng(0).normal(0, 0.1, (60, 2))
    scan = sp.scan({"s": x}, labels)
    (tmp_path / "59.png").unlink()
    page = visit(scan.save(tmp_path / "out").as_uri())
    page.locator("[data-part=more]").click()
    page.wait_for_function("[...document.images].every(image => image.naturalWidth === 64)")
    assert page.locator(".rows img").count() == 59 and str(tmp_path) not in page.inner_text("main")
