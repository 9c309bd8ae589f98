"""Files saved by commit 1771a67 load with the values that it read from them; see fixtures/make_v2.py."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shapeprobe as sp
from shapeprobe.core.files import SCAN, replace_outputs, write_text
from shapeprobe.core.files.commit import list_relative_files

V1, V2 = (Path(__file__).parents[1] / "fixtures" / name for name in ("v1", "v2"))
EXPECTED = dict(np.load(V2 / "expected.npz"))
assert_close = partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("suffix", ["", ".npz"])
@pytest.mark.parametrize("name", ["store", "token-store"])
def test_activations_match_saved_values(name, suffix):
    acts = sp.Activations.open(V2 / f"{name}{suffix}")
    for site in ("embed", "block0-embed"):
        np.testing.assert_array_equal(acts[site], EXPECTED[f"{name}/{site}"])
    np.testing.assert_array_equal(acts.tokens, EXPECTED.get(f"{name}/tokens"))
    np.testing.assert_array_equal(acts.input_hashes, EXPECTED[f"{name}/hashes"])


def test_npz_with_sampled_hashes():
    np.testing.assert_array_equal(sp.Activations.open(V2 / "sampled.npz").input_hashes, EXPECTED["sampled/hashes"])


@pytest.mark.parametrize("code", [name.removesuffix("/score") for name in EXPECTED if name.endswith("/score")])
def test_readers_reproduce_saved_scores(code):
    reader, x = sp.load_reader(V2 / "readers" / f"{code}.safetensors"), EXPECTED[f"{code}/x"]
    assert_close(reader.logits(x).cpu(), EXPECTED[f"{code}/logits"])
    assert_close(reader.score(x).iloc[:, -1], EXPECTED[f"{code}/score"])
    if f"{code}/thresholds" in EXPECTED:
        assert_close([reader.threshold(0.1, name) for name in reader.form.classes], EXPECTED[f"{code}/thresholds"])
    if f"{code}/geometry" in EXPECTED:
        assert reader.geometry.kind == EXPECTED[f"{code}/geometry"]
        assert_close(reader.geometry.predict(x).cpu(), EXPECTED[f"{code}/values"])


@pytest.mark.parametrize("name", ["monitor", "mean.safetensors", "window.safetensors"])
def test_monitors_reproduce_saved_scores_and_thresholds(name):
    monitor, texts = sp.load_monitor(V2 / name), pd.read_csv(V1 / "texts.csv")["text"][:12].tolist()
    assert_close(monitor.score(V1 / "model", texts)["score"], EXPECTED[f"{name}/scores"])
    assert_close(monitor.threshold(), EXPECTED[f"{name}/threshold"])
    assert_close(monitor.threshold(running=True), EXPECTED[f"{name}/running_threshold"])


def test_stored_provenance_matches_a_new_capture():
    texts = pd.read_csv(V1 / "texts.csv")["text"][:2]
    stored, captured = sp.Activations.open(V2 / "store").provenance, sp.capture(V1 / "model", texts).provenance
    assert (stored["model"], stored["pool"]) == (captured["model"], captured["pool"])


@pytest.mark.parametrize("name", ["audit", "discovery"])
def test_readers_of_a_results_directory(name):
    assert_close(sp.load_reader(V2 / name).logits(EXPECTED[f"{name}/x"]).cpu(), EXPECTED[f"{name}/logits"])


def test_findings_load_and_compare():
    written = json.loads((V2 / "audit" / "findings.json").read_text())["findings"][0]
    row = sp.compare(V2 / "audit", V2 / "audit" / "findings.json").iloc[0]
    assert (row["shape_a"], row["dims_a"], row["accuracy_b"]) == ("linear", 1, written["accuracy"])


@pytest.mark.parametrize("name", ["audit", "scan", "track", "monitor", "discovery"])
def test_manifest_lets_a_new_run_replace_the_results(tmp_path, name):
    shutil.copytree(V2 / name, tmp_path, dirs_exist_ok=True)
    with replace_outputs(tmp_path, SCAN) as staged:
        write_text(staged / "findings.json", "{}")
    assert list_relative_files(tmp_path) == ["findings.json"]


def test_timeline_json_round_trips():
    from shapeprobe.auditing.results import TrackedCell, TrackedCheckpoint

    written = json.loads((V2 / "track" / "track.json").read_text())
    checkpoints = [TrackedCheckpoint(**entry) for entry in written["checkpoints"]]
    cells = [TrackedCell(**entry) for entry in written["findings"]]
    assert sp.Timeline(checkpoints, cells, written["corrected_for"]).to_dict() == written
