"""Example tables, the methods paragraph and terminal output."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, r2_score

import shapeprobe as sp


@pytest.fixture(scope="module")
def findings():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((400, 6))
    noisy = x + 0.4 * rng.standard_normal(x.shape)
    kind = np.array(["a", "b", "c"], object)[noisy[:, :3].argmax(1)]
    kind[::10] = None
    labels = {"label": kind, "year": 1990 + 8 * noisy[:, 3], "pair": list((noisy[:, 4:] > 0).astype(int))}
    return sp.explain({"s": x}, labels, seed=3, policy=sp.Policy(margin=0.07), contexts=[])


def test_examples_reproduce_cross_validated_scores(findings):
    kinds, years = findings.examples("s", "label"), findings.examples("s", "year")
    assert sorted(kinds["row"]) == [row for row in range(400) if row % 10]
    assert balanced_accuracy_score(kinds["label"], kinds["read_as"]) == pytest.approx(findings[0].accuracy, abs=1e-5)
    assert kinds["misread"].equals(kinds["label"] != kinds["read_as"]) and kinds["misread"].is_monotonic_decreasing
    assert r2_score(years["label"], years["read_as"]) == pytest.approx(findings.find("s", "year").accuracy, abs=1e-4)
    errors = (years["label"] - years["read_as"]).abs()
    assert errors[0] == errors.max() and errors[years["misread"]].min() == pytest.approx(years["label"].std() / 2, 0.1)
    assert years["label (column)"].isna().equals(years["row"] % 10 == 0)
    members = [findings.examples("s", f"pair[{k}]") for k in range(2)]
    scores = [balanced_accuracy_score(rows["label"], rows["read_as"]) for rows in members]
    assert np.mean(scores) == pytest.approx(findings.find("s", "pair").accuracy, abs=1e-5)


def test_page_predictions_match_api_for_classes_numbers_and_families(findings, browser, tmp_path):
    page, report = browser.new_page(), findings.save(tmp_path).as_uri()
    for subject, concept in (("label", "label"), ("year", "year"), ("pair", "pair[1]")):
        page.goto(f"{report}#site=s&concept={subject}")
        page.locator(".subject", has_text=f"{subject} at s").wait_for()
        if subject != concept:
            page.get_by_label("Member").select_option(concept)
        page.locator(".rows td").first.wait_for()
        with page.expect_download() as download:
            page.get_by_text("Download CSV").click()
        findings.examples("s", concept).to_csv(tmp_path / "python.csv", index=False)
        actual, expected = (pd.read_csv(path) for path in (download.value.path(), tmp_path / "python.csv"))
        assert actual["row"][:10].equals(expected["row"][:10])
        pd.testing.assert_frame_equal(
            *(t.set_index("row").sort_index() for t in (actual, expected)), rtol=0, atol=0.006
        )
    page.close()


def test_examples_rejects_invalid_arguments(findings):
    with pytest.raises(sp.InputError, match=r"pair\[0\]"):
        findings.examples("s", "pair")
    with pytest.raises(sp.InputError, match="no site 't'"):
        findings.examples("t", "year")
    with pytest.raises(sp.InputError, match="another shape"):
        findings.examples("s", "year", used=True)


def test_methods_paragraph_reflects_run_settings(findings):
    paragraph, summary = findings.methods(), findings.summary
    expected = ["5-fold", "400 rows", "by 0.07", f"z > {summary.policy.discovery_z:.2f}", "seed 3", "R² for numbers"]
    assert all(
        phrase in paragraph for phrase in [*expected, f"torch {summary.versions['torch']}", "No intervention was run"]
    )
    assert "erased" not in paragraph and "erased" in findings.with_summary(linear_erased=True).methods()
    assert "of tuned (" in findings.with_summary(model="/home/someone/tuned").methods()


@pytest.mark.parametrize(("sites", "concepts"), [(1, 3), (32, 1), (32, 20), (2, 300)])
def test_terminal_output_fits_window_height(findings, capsys, monkeypatch, sites, concepts):
    for name, value in {
        "TTY_COMPATIBLE": "1",
        "NO_COLOR": "1",
        "TERM": "xterm",
        "COLUMNS": "80",
        "LINES": "24",
    }.items():
        monkeypatch.setenv(name, value)
    cells = [
        replace(findings[0], site=f"block{s}", concept=f"concept{c}", best=not s)
        for s in range(sites)
        for c in range(concepts)
    ]
    cells[-1] = replace(cells[-1], shape="band", headline="The last is a band.")
    replace(findings, cells=cells).show()
    printed = capsys.readouterr().out
    assert printed.count("\n") <= 22 and f"concept{concepts - 1} " in printed and "The last is a band." in printed
    assert "Rows left out" in " ".join(printed.split())
