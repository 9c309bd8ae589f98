"""Command-line workflows, report export, and the use of fitted readers."""

import csv
import json
import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import generate_ring_data, generate_texts

import shapeprobe as sp

INJECTION_PAYLOAD = '=1+1<script>window.hacked=1</script><img src=x onerror="window.hacked=1">$x$'
FIELDS = {
    "site",
    "concept",
    "shape",
    "dims",
    "context",
    "accuracy",
    "interval",
    "baseline",
    "linear_accuracy",
    "ceiling_accuracy",
    "also_fits",
}


@pytest.fixture(scope="module")
def ring():
    x, labels = generate_ring_data(copy=False)
    table = pd.DataFrame(
        {
            INJECTION_PAYLOAD: labels["outer"],
            "east": labels["east"],
            "noise": np.arange(len(x)) // 7 % 2,
            "text": [f"{INJECTION_PAYLOAD} row {i}" for i in range(len(x))],
        }
    )
    return x, table, sp.explain({"<b>ring</b>": x, "other": x[:, :1]}, table)


def test_every_figure_exports_as_svg(ring, tmp_path):
    figures = {name: figure for name, figure in ring[2].figures().items() if not name.startswith("other")}
    assert {"shape", "3d", "pca", "path", "mlp", "histogram-shape"} <= {name.rpartition("/")[2] for name in figures}
    for figure in figures.values():
        figure.save(tmp_path / "figure.svg")
        texts = "".join(ElementTree.parse(tmp_path / "figure.svg").getroot().itertext())
        assert figure.title in texts
    assert figures["heatmap"].to_plotly().data[0].type == "heatmap"


def test_earliest_tied_site_ranks_first(ring):
    from shapeprobe.probing.report.summary import select_notable

    cells = [("h1", 0.67), ("h2", 0.505), ("h3", 0.5)]
    findings = [replace(ring[2][0], site=site, accuracy=1.0, linear_accuracy=linear) for site, linear in cells]
    assert [finding.site for finding in select_notable(findings, ring[2].summary)] == ["h2", "h3", "h1"]


def test_csv_formulas_and_html_markup_are_escaped(ring, tmp_path):
    ring[2].to_csv(tmp_path / "table.csv")
    rows = list(csv.DictReader((tmp_path / "table.csv").open()))
    assert rows[0]["concept"] == f"'{INJECTION_PAYLOAD}" and float(rows[0]["accuracy"]) > 0.95
    assert "<script>" not in ring[2]._repr_html_() and "&lt;script&gt;" in ring[2]._repr_html_()


def test_saved_reader_reproduces_outputs_in_new_process(ring, tmp_path):
    x, _, findings = ring
    findings.save(tmp_path)
    np.save(tmp_path / "x.npy", x)
    script = (
        "import sys, numpy, shapeprobe as sp; r = sp.load_reader('.', site='<b>ring</b>', concept=sys.argv[1]);"
        " x = numpy.load('x.npy'); numpy.savez('got', p=r.probabilities(x), w=r.write(x)); assert 'transformers'"
        " not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, INJECTION_PAYLOAD], cwd=tmp_path, check=True)
    actual = np.load(tmp_path / "got.npz")
    np.testing.assert_allclose(actual["p"], findings[0].reader.probabilities(x), atol=1e-6)
    np.testing.assert_allclose(actual["w"], findings[0].reader.write(x), atol=1e-5)


def test_probabilities_and_false_positive_rate_are_calibrated():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((40_000, 3))
    true_probability = 1 / (1 + np.exp(1.5 - 2 * x[:, 0]))
    y = rng.random(len(x)) < true_probability
    reader = sp.explain({"s": x[:20_000]}, {"y": y[:20_000]})[0].reader
    scores = reader.score(x[20_000:], false_positive_rate=0.05)
    assert np.abs(scores["p(1)"] - true_probability[20_000:]).mean() < 0.02
    assert scores["flagged"][~y[20_000:]].mean() == pytest.approx(0.05, abs=0.012)
    with pytest.raises(sp.InputError, match="no lower than"):
        reader.threshold(1e-6)


def test_cli_pipeline_from_capture_to_steering(run, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    texts = list(dict.fromkeys(generate_texts(400)))
    pd.DataFrame(
        {"text": texts, "cat": [t.startswith("the cat") for t in texts], "dice": np.arange(len(texts)) % 2}
    ).to_csv("data.csv", index=False)
    model, data = ("--model", tiny_folder), ("--data", "data.csv")
    assert "mlp1" in run("sites", *model)[1]
    assert run("capture", *model, *data, "--pool", "mean", "--site", "block*", "--out", "store")[0] == 0
    assert "block1" in run("scan", "store", "--labels", "data.csv")[1]
    status, output, _ = run("explain", "store", "--labels", "data.csv", "--json", "--out", "out")
    document = json.loads(output)
    assert status == 0 and document == json.loads((tmp_path / "out" / "findings.json").read_text())
    assert document["schema"] == 1 and all(set(finding) >= FIELDS for finding in document["findings"])
    assert [finding["shape"] for finding in document["findings"]] == ["linear", "absent"] * 2
    assert "shapeprobe explain store" in (tmp_path / "out" / "report.html").read_text()

    scores = json.loads(run("score", "out", "--site", "block1", *model, *data, "--fpr", "0.1", "--json")[1])["scores"]
    assert np.mean([(row["prediction"] == "1") == row["text"].startswith("the cat") for row in scores]) > 0.85
    run("capture", *model, *data, "--pool", "last", "--out", "last")
    assert "another pooling" in run("score", "out", "last", "--site", "block1")[2]
    run("capture", *model, *data, "--pool", "mean", "--site", "block0", "--out", "early")
    assert "no site 'block1'" in run("score", "out", "early", "--site", "block1")[2]

    steered = run(
        "steer",
        *model,
        "--reader",
        "out",
        "--site",
        "block1",
        "--prompt",
        "a dog",
        "--max-new-tokens",
        "3",
        "--export",
        "v.gguf",
        "--json",
    )
    assert len(json.loads(steered[1])["curve"]) == 10 and (tmp_path / "v.gguf").exists()

    pd.read_csv("data.csv").assign(cat=lambda table: table["dice"]).to_csv("scrambled.csv", index=False)
    run("audit", *model, "--data", "scrambled.csv", "--site", "block1", "--concept", "cat", "--out", "first")
    compared = json.loads(run("compare", "out", "first", "--json")[1])["comparison"]
    assert [(row["site"], row["shape_b"]) for row in compared if row["shape_changed"]] == [("block1", "absent")]


def test_reader_rejects_activations_of_another_model():
    x, labels = generate_ring_data(300)
    models = [torch.nn.Sequential(torch.nn.Linear(6, 6)) for _ in range(2)]
    reader = sp.explain(sp.capture(models[0], x), labels, sites="0", concepts="east")[0].reader
    assert len(reader.predict(sp.capture(models[0], x[:5]))) == 5
    with pytest.raises(sp.InputError, match="another model"):
        reader.predict(sp.capture(models[1], x))


def test_audit_loads_module_by_name_for_numeric_table(run, tmp_path):
    x, labels = generate_ring_data(copy=False)
    pd.DataFrame(x).add_prefix("x").assign(**labels).to_csv(tmp_path / "table.csv", index=False)
    status, output, _ = run(
        "audit",
        "--model",
        "conftest:RingNetwork",
        "--data",
        tmp_path / "table.csv",
        "--site",
        "state",
        "--out",
        tmp_path,
    )
    assert (
        status == 0
        and "outer is a 2-D shell" in output
        and "The network uses it" in output
        and "own accuracy: outer 1.000" in output
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "absent.csv"], "absent.csv does not exist"),
        (["--concept", "colour"], "no column 'colour'; available: text, y"),
        (["--site", "block9"], "no site 'block9'; available: embed, block0"),
        (["--pool", "median"], "no pooling 'median'"),
        (["--head", "head.pt"], "the head takes 7 inputs"),
        (["--head", "data.csv"], "is not one of"),
        (["--device", "abacus"], "device 'abacus' cannot be used"),
        (["--out", "data.csv"], "is a file, not a folder"),
        (["--model", "./nowhere"], "nowhere does not exist"),
        (["--model", "conftest:Nothing"], "Nothing"),
    ],
)
def test_invalid_input_prints_one_line_error_and_writes_nothing(
    run, tiny_folder, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"text": generate_texts(80), "y": np.arange(80) % 2}).to_csv("data.csv", index=False)
    torch.save(torch.nn.Linear(7, 1).state_dict(), "head.pt")
    status, output, errors = run("audit", "--model", tiny_folder, "--data", "data.csv", "--out", "out", *arguments)
    assert (
        status == 2 and not output and message in errors and errors.count("\n") == 1 and not (tmp_path / "out").exists()
    )


def test_cli_import_loads_no_heavy_dependencies():
    script = (
        "import sys, shapeprobe.cli.app; sys.exit(bool({'torch', 'pandas', 'numpy', 'transformers'} &"
        " set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_the_public_puzzle_is_solved(outside_data):
    from shapeprobe.studies.puzzle import run_study

    study = run_study(outside_data / "puzzle")
    curved = [finding for finding in study.data["findings"] if finding["shape"] != "linear"]
    assert [(f["site"], f["concept"], f["shape"], f["dims"], set(f["context"])) for f in curved] == [
        ("h2", "country", "shell", 2, {"food", "sentiment"})
    ]
    finding_record, causal = curved[0], curved[0]["causal"]
    assert (
        finding_record["accuracy"] >= 0.955
        and finding_record["linear_accuracy"] < 0.56
        and {"band", "gated"} <= {e["shape"] for e in finding_record["also_fits"]}
    )
    assert causal["rank"] == 2 and causal["interchange_accuracy"] >= 0.95 and causal["random_subspace"] < 0.1
    assert causal["edit_success"] >= 0.98 and causal["others_kept"] >= 0.97
