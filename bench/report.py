"""The size and speed of a large report: 32 sites × 20 concepts, 30 non-linear findings and 10,000 test rows.

Only one site is searched. The others are copies of it with resampled scores and errors, so that they
compress no better than real ones would. The texts are random words with the frequencies of Zipf's law.
"""

import shutil
import string
import sys
import tempfile
from dataclasses import replace
from statistics import median

import numpy as np
from common import time_call
from playwright.sync_api import sync_playwright

import shapeprobe as sp
from shapeprobe.probing.results.summary import ConceptCosines, LayerTransfer

SITES, CONCEPTS, NONLINEAR_COUNT, TRAIN_ROW_COUNT, TEST_ROW_COUNT, WORDS = 32, 20, 30, 2000, 10_000, 20
RNG = np.random.default_rng(0)

# The first screen ends with the heat map's legend, so it is complete at the first frame that has the legend.
FIRST_SCREEN = """window.firstScreen = new Promise(done => requestAnimationFrame(function look() {
    if (document.querySelector(".key")) setTimeout(() => done(performance.now()));
    else requestAnimationFrame(look);
}))"""
COUNT_FIGURES = """async () => (await Promise.all([...document.querySelectorAll(".map a.curved")].map(async tile =>
    (await unpack(document.querySelectorAll("script.pack")[tile.dataset.pack]))[tile.getAttribute("href")]
))).filter(html => html.includes("customdata")).length"""
SEARCH = """query => {
    const input = document.querySelector("[data-part=search]"), started = performance.now();
    input.value = query;
    input.dispatchEvent(new Event("input"));
    return new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now() - started))));
}"""


def explain_one_site():
    rows = TRAIN_ROW_COUNT + TEST_ROW_COUNT
    x = RNG.standard_normal((rows, CONCEPTS + 4))
    labels = {"outer": np.linalg.norm(x[:, :3], axis=1) > 1.54}
    labels |= {f"concept {k}": x[:, k + 3] + 0.2 * RNG.standard_normal(rows) > 0 for k in range(1, CONCEPTS)}
    vocabulary = ["".join(RNG.choice(list(string.ascii_lowercase), RNG.integers(2, 9))) for _ in range(20_000)]
    frequency = 1 / np.arange(1, len(vocabulary) + 1)
    labels["text"] = [" ".join(row) for row in RNG.choice(vocabulary, (rows, WORDS), p=frequency / frequency.sum())]
    return sp.explain({"block0": x}, labels, split=np.arange(rows) >= TRAIN_ROW_COUNT, contexts=[], n_jobs=1)


def copy_finding(finding, site, concept):
    (readings,) = finding.readings.values()
    rate = RNG.uniform(0.01, 0.3)
    is_error = RNG.random(len(readings.rows)) < rate
    error_margin = (np.where(is_error, 1, -1) * RNG.random(len(is_error))).astype(np.float16)
    readings = replace(
        readings,
        predicted=readings.predicted ^ (is_error != readings.misread),
        misread=is_error,
        error_margin=error_margin,
    )
    scores = {"accuracy": 1 - rate, "ceiling_accuracy": 1 - 0.9 * rate, "interval": [0.99 - rate, 1.01 - rate]}
    scores |= {} if finding.is_curved else {"linear_accuracy": 1 - rate}
    texts = {key: getattr(finding, key).replace("block0", site) for key in ("sentence", "headline")}
    return replace(finding, site=site, concept=concept, best=False, readings={concept: readings}, **scores, **texts)


def build_large_findings():
    findings, sites = explain_one_site(), [f"block{k}" for k in range(SITES)]
    concepts = [finding.concept for finding in findings]
    cells = [
        copy_finding(findings[1] if finding.is_curved and index >= NONLINEAR_COUNT else finding, site, finding.concept)
        for index, site in enumerate(sites)
        for finding in findings
    ]
    transfer = {concept: RNG.uniform(0.5, 1, (SITES, SITES)).round(4).tolist() for concept in concepts}
    cosines = RNG.uniform(-1, 1, (SITES, CONCEPTS, CONCEPTS)).round(3).tolist()
    return replace(findings, cells=cells).with_summary(
        layer_transfer=LayerTransfer(sites=sites, accuracy=transfer),
        concept_cosines={s: ConceptCosines(concepts=concepts, cosine=c) for s, c in zip(sites, cosines, strict=True)},
    )


def measure_in_browser(report, chromium):
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--enable-unsafe-swiftshader"]
        browser, first_screen_times, load_times = (
            playwright.chromium.launch(executable_path=chromium, args=flags),
            [],
            [],
        )
        for _ in range(3):
            for context in browser.contexts:
                context.close()
            page = browser.new_page(viewport={"width": 1280, "height": 900})
            page.add_init_script(FIRST_SCREEN)
            page.goto(report.as_uri())
            first_screen_times.append(page.evaluate("window.firstScreen"))
            load_times.append(page.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart"))
        print(
            f"first screen: {median(first_screen_times):.0f} ms (target 1,000); all loaded: {median(load_times):.0f} ms"
        )
        count_text = page.locator("[data-part=count]").first.inner_text()
        searches = [page.evaluate(SEARCH, query) for query in ("e", "ab", "qzx", "a e i", "no such words", "")]
        print(f"search of {count_text.split(';')[0]}, until painted: at most {max(searches):.0f} ms (target 100)")
        print(f"non-linear findings with their pictures: {page.evaluate(COUNT_FIGURES)}")


def main():
    findings = build_large_findings()
    with tempfile.TemporaryDirectory() as directory:
        seconds, report = time_call(lambda: findings.save(directory))
        nonlinear_count, size = sum(finding.is_curved for finding in findings), report.stat().st_size / 1e6
        print(
            f"{len(findings)} cells, {nonlinear_count} non-linear: {size:.2f} MB (target 8), saved in {seconds:.1f} s"
        )
        if chromium := shutil.which("chromium") or shutil.which("chromium-browser"):
            measure_in_browser(report, chromium)
        else:
            print("skipped: Chromium is not installed", file=sys.stderr)


if __name__ == "__main__":
    main()
