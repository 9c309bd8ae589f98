import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import shapeprobe as sp
from shapeprobe.sculpting.losses import compute_linear_r2
from shapeprobe.shapes import Shell


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=(5000, 3))
    x = np.hstack([labels + 0.15 * rng.standard_normal(labels.shape), rng.standard_normal((5000, 3))])
    return pd.DataFrame(x).add_prefix("x").assign(a=labels[:, 0], b=labels[:, 1], c=labels[:, 2])


def test_penalty_equals_least_squares_r2():
    state, label = torch.randn(300, 5), torch.randn(300, 1)
    label += state[:, :1]
    assert float(compute_linear_r2(state * 1e-3, label)) == pytest.approx(
        LinearRegression().fit(state, label).score(state, label), abs=1e-4
    )


def test_sculpted_shell_is_not_linearly_decodable(table, tmp_path):
    result = sp.sculpt(None, table, concept="a", shape="shell", out=tmp_path, steps=300, width=24)
    assert result.achieved and min(result.summary["model_accuracy"].values()) > 0.97
    acts = sp.capture(tmp_path, table.filter(like="x").to_numpy())
    assert list(acts) == ["input", "h0", "h1", "h2", "h3", "logits"]
    probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=1e-4)).fit(acts["h2"][:3000], table["a"][:3000])
    assert abs(roc_auc_score(table["a"][3000:], probe.decision_function(acts["h2"][3000:])) - 0.5) < 0.05


def test_update_shell_is_linearly_decodable_but_used_as_shell(table, tmp_path):
    result = sp.sculpt(None, table, concept="a", shape="shell", place="update", out=tmp_path, steps=300, width=24)
    finding, channels = result.findings.find("h3-h2", "a"), result.outcome["channels"]
    assert result.achieved and (finding.shape, finding.causal["used_shape"]) == ("linear", "shell")
    assert (
        channels["reserved, radius"]["a"] > 0.97
        and channels["reserved, linear"]["a"] < 0.62
        and channels["reserved, radius"]["b"] < 0.56
    )


def test_two_arcs_report_linear_and_exit_nonzero(table, run, tmp_path):
    table.to_csv(tmp_path / "table.csv", index=False)
    options = [
        "--concept",
        "a",
        "--shape",
        "angular",
        "--arcs",
        "2",
        "--steps",
        "120",
        "--width",
        "16",
        "--out",
        tmp_path / "arcs",
        "--json",
    ]
    status, output, _ = run("sculpt", "--data", tmp_path / "table.csv", *options)
    outcome = json.loads(output)["sculpt"]
    assert status == 1 and outcome["found"] == "linear" and "chord" in outcome["sentence"]


def test_interruption_preserves_old_model_and_rerun_resumes(table, tmp_path, monkeypatch):
    def sculpt(out, **changes):
        settings = {"concept": "a", "shape": "band", "steps": 60, "width": 8, "hiding": "adversary"} | changes
        before = len(steps)
        sp.sculpt(None, table[:300], out=out, **settings)
        return len(steps) - before

    def read_files(directory):
        return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}

    def count_and_interrupt(self, *args):
        steps.append(1)
        if len(steps) in (55, 115):
            raise KeyboardInterrupt
        return original_call(self, *args)

    def fake_evaluation(*args):
        return SimpleNamespace(
            save=lambda directory, examples: (directory / "findings.json").write_text(str(len(steps)))
        )

    # Mock the audit, which dominates the run time and is not under test.
    monkeypatch.setattr("shapeprobe.sculpting.sculpt.audit", MagicMock())
    monkeypatch.setattr("shapeprobe.sculpting.sculpt.evaluate_sculpture", fake_evaluation)
    original_call, steps = sp.ShapeLoss.__call__, []
    monkeypatch.setattr(sp.ShapeLoss, "__call__", count_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sculpt(tmp_path / "out")
    assert not read_files(tmp_path / "out")
    assert sculpt(tmp_path / "out", steps=5) == 5
    old_files = read_files(tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        sculpt(tmp_path / "out")
    assert read_files(tmp_path / "out") == old_files
    assert (sculpt(tmp_path / "out"), sculpt(tmp_path / "uninterrupted")) == (10, 60)
    assert (
        read_files(tmp_path / "out")["head.safetensors"] == read_files(tmp_path / "uninterrupted")["head.safetensors"]
    )


def test_load_rejects_code_reference_in_config(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v1" / "sculpted-state", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "sculpted.json").read_text())
    (tmp_path / "sculpted.json").write_text(json.dumps(config | {"encoder": "os:abort"}))
    with pytest.raises(sp.InputError, match="pass that as --model"):
        sp.load(tmp_path)


def test_shape_loss_works_in_custom_training_loop(table):
    torch.manual_seed(0)
    x, y = torch.tensor(table.filter(like="x").to_numpy()).float(), torch.tensor(table["a"].to_numpy())
    body = torch.nn.Sequential(torch.nn.Linear(6, 48), torch.nn.ReLU(), torch.nn.Linear(48, 6))
    optimiser, shape_loss = torch.optim.Adam(body.parameters(), 0.02), sp.ShapeLoss(Shell(2))
    for step in range(250):
        rows = slice(step % 5, None, 5)
        optimiser.zero_grad()
        shape_loss(body(x[rows]), y[rows]).backward()
        optimiser.step()
    assert sp.explain(sp.capture(body, x, sites="2"), {"a": y})[0].shape == "shell"


def test_puzzle_config_omits_answer_and_audit_recovers_it(table, tmp_path):
    answer = sp.make_puzzle(tmp_path / "puzzle", model=None, data=table, steps=300, seed=3)
    config = (tmp_path / "puzzle" / "model" / "sculpted.json").read_text().lower()
    assert answer["shape"] not in config and answer["site"] not in config and (tmp_path / "puzzle.answer.json").exists()
    findings = sp.audit(
        tmp_path / "puzzle" / "model",
        tmp_path / "puzzle" / "train.jsonl",
        test=tmp_path / "puzzle" / "test.jsonl",
        causal="none",
    )
    top = findings.details()[0]["finding"]
    assert all(top[key] == answer[key] for key in ("concept", "site", "shape"))
