"""Makes the pictures of the tutorial, the README and the page on numbers, by running those pages' own code."""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path

import jupytext
from PIL import Image
from playwright.sync_api import sync_playwright

PICTURES = Path(__file__).resolve().parent


def run(page):
    names = {}
    for cell in jupytext.read(PICTURES.parent / page).cells:
        if cell.cell_type == "code":
            exec(cell.source, names)
    return names


def keep(picture, name, width):
    image = Image.open(picture).convert("RGB")
    image.thumbnail((width, 2 * width), Image.Resampling.LANCZOS)
    image.quantize(256, Image.Quantize.FASTOCTREE).save(PICTURES / name, optimize=True)


def screenshot(report):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 830})
        page.goto(report.resolve().as_uri())
        page.wait_for_selector(".plot[data-drawn]")
        return io.BytesIO(page.screenshot())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run("tutorial.md")["findings"].figure("embed/praise/shape").save("gated.png")
        keep("gated.png", "tutorial-gated.png", 560)
        keep(screenshot(Path("out/tutorial/report.html")), "report.png", 1100)
        run("numbers.md")
        keep("helix.png", "geometry.png", 860)
