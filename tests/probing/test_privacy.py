"""Markers are planted in directory names, unnamed columns and texts, and every output is searched for them."""

import base64
import gzip
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import generate_ring_data, generate_texts

import shapeprobe as sp
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.core.files.local_paths import format_command

PATH, COLUMN, TEXT = "zzpath", "zzcolumn", "zztext"
ROW_COUNT = 400


def decompress_payloads(content):
    """Return ``content`` followed by every gzip payload in it, decompressed recursively."""
    payloads = re.findall(rb"H4sI[A-Za-z0-9+/]+=*", content)
    return content + b"".join(decompress_payloads(gzip.decompress(base64.b64decode(payload))) for payload in payloads)


def find_markers(directory):
    """Return the markers present in each file under ``directory``, by file name."""
    markers_by_file = {}
    for path in filter(lambda path: path.is_file(), directory.rglob("*")):
        content = decompress_payloads(path.read_bytes()).lower()
        if path.suffix == ".npz":
            content += json.dumps(sp.Activations.open(path).provenance).encode()
        if markers := {marker for marker in (PATH, COLUMN, TEXT) if marker.encode() in content}:
            markers_by_file[path.name] = markers
    return markers_by_file


@pytest.fixture(autouse=True)
def omit_plotly(monkeypatch):
    """Omit the 5 MB Plotly script, which would dominate the time of each search."""
    from shapeprobe.probing.report.page import _get_environment

    monkeypatch.setitem(_get_environment().globals, "plotly", lambda: "")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tiny_folder):
    """A model, a table and activations with a ring and a two-level variable, under a directory with a marker."""
    directory = tmp_path_factory.mktemp("inputs") / f"{PATH} user"
    shutil.copytree(tiny_folder, directory / "model")
    x, labels = generate_ring_data(ROW_COUNT, copy=False)
    rows, is_east, is_flagged = np.arange(ROW_COUNT), labels["east"], np.arange(ROW_COUNT) % 3 == 0
    x[:, 3] += 3 * is_flagged
    np.savez(directory / "acts.npz", site=x)
    columns = {
        "text": [
            f"{text} {TEXT}{'ab'[a]} {TEXT}{'cd'[b]}"
            for text, a, b in zip(generate_texts(ROW_COUNT), is_east, is_flagged.astype(int), strict=True)
        ],
        "outer": labels["outer"],
        "email": [f"{COLUMN}{side}@example.org" for side in is_east],
        "system": [f"You are the {COLUMN} assistant number {int(flag)}" for flag in is_flagged],
        "constant": f"{COLUMN}@example.org",
        "rare": [f"{COLUMN}{row}@example.org" if row < 3 else "none" for row in rows],
        "number": [f"{COLUMN}@example.org" if row == 0 else f"{row % 37}.5" for row in rows],
    }
    table = pd.DataFrame(columns)
    table.to_csv(directory / "default.csv", index=False)
    table.assign(team=[f"{COLUMN}{'ab'[side]}" for side in labels["north"]]).to_csv(directory / "t.csv", index=False)
    return directory


COMMANDS = {
    "scan": "scan {}/acts.npz --labels={}/default.csv",
    "discover": "discover {}/acts.npz --labels {}/t.csv",
    "audit": "audit --model {}/model --data {}/t.csv --concept outer --site embed --causal none",
    "monitor": "monitor --model {}/model --data {}/t.csv --concept outer --site block0 --pooling mean",
    "track": "track --model {}/model --data {}/t.csv --concept outer --site embed",
    "capture": "capture --model {}/model --data {}/t.csv --site embed",
}


def run_command(run, line, inputs, output, *options):
    status, printed, errors = run(*(part.format(inputs) for part in line.split()), "--out", output, *options)
    assert status == 0, errors
    return printed


@pytest.mark.parametrize("name", COMMANDS)
def test_only_report_contains_texts_and_no_file_contains_paths_or_unnamed_columns(inputs, tmp_path, run, name):
    run_command(run, COMMANDS[name], inputs, tmp_path / PATH / "out")
    assert find_markers(tmp_path) == ({} if name in ("track", "capture") else {"report.html": {TEXT}})


@pytest.mark.parametrize("name", ["discover", "monitor"])
def test_no_examples_flag_removes_texts_of_named_column(inputs, tmp_path, run, name):
    printed = run_command(run, COMMANDS[name], inputs, tmp_path, "--no-examples", "--text", "text", "--json")
    assert (tmp_path / "report.html").exists() and find_markers(tmp_path) == {} and "zz" not in printed


def test_axis_and_slice_evidence_contains_only_named_columns(inputs, tmp_path):
    findings = sp.explain(inputs / "acts.npz", inputs / "t.csv", concepts="outer", text="text")
    assert {"email", "team"} <= {table.context[0] for table in findings[0].evidence.slices}
    assert findings.examples("site", "outer")["email"].str.startswith(COLUMN).all()
    findings.save(tmp_path / "named")
    assert find_markers(tmp_path / "named") == {"findings.json": {TEXT}, "report.html": {TEXT}}
    assert TEXT not in findings.with_summary(examples=replace(findings.summary.examples, saves_texts=False)).to_json()
    findings.save(tmp_path / "without" / "findings", examples=False)
    study = sp.Study("A study", {}, [sp.Section(findings=findings), sp.Section("Details", details=findings.details())])
    study.save(tmp_path / "without" / "study", examples=False)
    assert find_markers(tmp_path / "without") == {}


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, {"team"}),
        ({"concepts": "outer"}, set()),
        ({"concepts": ["outer", "em*"], "contexts": "system"}, {"email", "system"}),
    ],
)
def test_class_names_are_kept_for_named_columns_and_plain_default_concepts(inputs, keywords, expected):
    columns = Dataset.load(inputs / "acts.npz", inputs / "t.csv", sp.Options(**keywords)).labels.columns
    assert {name for name, column in columns.items() if COLUMN in str(column.classes)} == expected
    assert "system" in expected or columns["system"].classes == ("the value in row 1", "the value in row 0")


def test_provenance_of_an_earlier_release_is_saved_without_its_path(tmp_path):
    x, labels = generate_ring_data(200)
    acts = sp.Activations({"site": x}, {"name": f"/home/{PATH}/model"})
    for name in ("store", "acts.npz"):
        acts.save(tmp_path / name)
    sp.explain(acts, labels, concepts="east").save(tmp_path / "out")
    assert find_markers(tmp_path) == {} and sp.load_reader(tmp_path / "out").source == {"name": "model"}


def test_a_sculpted_model_finds_its_local_encoder_without_recording_the_path(inputs, tmp_path, monkeypatch):
    output, table = tmp_path / PATH / "net", pd.read_csv(inputs / "default.csv")[["text", "outer"]][:200]
    sp.sculpt(inputs / "model", table, concept="outer", shape="linear", out=output, steps=2, width=8, examples=False)
    assert find_markers(tmp_path) == {} and sp.load(output).source == str(inputs / "model")
    monkeypatch.setattr(
        "shapeprobe.runtime.loading.sculpted.user_state_path", lambda name: tmp_path / "another machine"
    )
    with pytest.raises(sp.InputError, match=r"\(model\); pass that as --model"):
        sp.load(output)
    assert sp.load(inputs / "model", head=output).output_names == ["outer"]


def test_recorded_command_keeps_hub_names_and_drops_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    arguments = (
        r"audit --model org/name@v1 --head=~/a/h.pt --data data/x/t.csv --test C:\a\u.csv ../a/n.py:f --out new/run"
    )
    assert (
        format_command(arguments.split())
        == "audit --model org/name@v1 --head=h.pt --data t.csv --test u.csv n.py:f --out run"
    )
