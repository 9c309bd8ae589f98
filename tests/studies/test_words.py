import math

import pytest
import torch

from shapeprobe import Study
from shapeprobe.studies.words import construct_word_vectors


@pytest.fixture(scope="module")
def page(browser, tmp_path_factory):
    """Open a page whose ``real`` vectors have a residual of 3 outside the gender–royalty plane and 0.2 inside it."""
    real = construct_word_vectors() + torch.tensor([[1], [-1], [-1], [1]]) * torch.tensor([0.05, 0, 0.75, 0])
    data = {"model": "a model", "constructed": construct_word_vectors().tolist(), "real": real.tolist()}
    page = browser.new_page()
    page.goto(Study("Words", {}, [], data, "words.html").save(tmp_path_factory.mktemp("words")).as_uri())
    yield page
    page.close()


def test_out_of_plane_residual_is_drawn_at_full_length(page):
    def measure_length(selector):
        return page.locator(f"#real {selector}").evaluate("line => line.getTotalLength()")

    # The step from man to woman is 1.9 long in the plane.
    scale = measure_length(".above .step") / 1.9
    assert measure_length(".edge-on .miss") / scale == pytest.approx(math.hypot(3, 0.2), rel=1e-3)
    assert "3.007" in page.locator("#real .witness").inner_text()
    assert "0.20 of 3.01" in page.locator("#real .above").inner_text()
    assert page.locator("#real .edge-on").is_visible() and not page.locator("#constructed .edge-on").is_visible()


def test_slider_and_result_agree_after_back_navigation(page):
    page.locator("#constructed .tilt").fill("30")
    assert "FAILS" in page.locator("#constructed .witness").inner_text()
    page.goto("about:blank")
    page.go_back()
    # A browser restores its controls a moment after the page has loaded.
    page.wait_for_timeout(200)
    degrees = page.locator("#constructed .tilt").input_value()
    assert page.locator("#constructed .degrees").inner_text() == f"{degrees}°"
    assert ("holds" in page.locator("#constructed .witness").inner_text()) == (degrees == "0")
