import json
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import shapeprobe as sp
from shapeprobe.auditing import track as tracking
from shapeprobe.auditing.results import TrackedCell, detect_events

X = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
LABELS = {"east": X[:, 0] > 0}
SETTINGS = {"inputs": X, "sites": "0"}


def build_network(encodes, uses):
    """Return a network whose first unit encodes ``east`` if ``encodes``, and whose output reads it if ``uses``."""
    model = nn.Sequential(nn.Linear(3, 2, bias=False), nn.Linear(2, 1, bias=False)).requires_grad_(False)
    model[0].weight.copy_(torch.tensor([[encodes, 0, 1 - encodes], [0, 1, 0]]))
    model[1].weight.copy_(torch.tensor([[5 * uses, 0.1]]))
    return model


def test_a_concept_becomes_readable_and_later_used(tmp_path):
    model_references = []

    def iterate_checkpoints():
        for step, stage in ((10, (0, 0)), (20, (1, 0)), (30, (1, 1))):
            assert not any(model() for model in model_references)
            model_references.append(weakref.ref(model := build_network(*stage)))
            yield step, model
            del model

    timeline = sp.track(iterate_checkpoints(), LABELS, count=3, outputs={"east": 0}, out=tmp_path, **SETTINGS)
    assert (timeline.first("east"), timeline.first("east", "used")) == ("20", "30")
    assert timeline.sentences == ["At 0, east is readable (linear) at 20; is used at 30."]
    assert json.loads((tmp_path / "track.json").read_text())["events"][0]["checkpoint"] == "20"
    assert "is used at 30" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def audits(monkeypatch):
    """The findings of each audit that runs. An entry of ``None`` interrupts the next."""
    results = []

    def audit(*arguments, **keywords):
        if results[1:2] == [None] and results[0] is not None:
            results.pop()
            raise KeyboardInterrupt
        results.insert(0, sp.audit(*arguments, **keywords))
        return results[0]

    monkeypatch.setattr(tracking, "audit", audit)
    return results


def test_checkpoints_use_one_split_and_correction_despite_duplicate_activations(audits):
    coarse = build_network(1, 1)
    coarse[0].register_forward_hook(lambda module, inputs, output: output.round(decimals=1))
    sp.track([build_network(1, 1), coarse], LABELS, causal="none", **SETTINGS)
    single_audit = sp.audit(coarse, LABELS, causal="none", **SETTINGS)
    second, first, independent = (findings.summary.folds.folds[0].test.tolist() for findings in (*audits, single_audit))
    assert first == second != independent
    assert audits[0].summary.policy.false_discovery_rate == single_audit.summary.policy.false_discovery_rate / 2


def test_interrupted_run_resumes_unless_inputs_changed(audits, tmp_path):
    def run_track(first, labels=LABELS):
        return sp.track([first, build_network(1, 1)], labels, causal="none", out=tmp_path, **SETTINGS)

    def interrupt_track():
        audits[:] = [None]
        with pytest.raises(KeyboardInterrupt):
            run_track(build_network(1, 0))

    interrupt_track()
    assert not (tmp_path / "track.json").exists()
    resumed = run_track(build_network(1, 0))
    assert [checkpoint.resumed for checkpoint in resumed.checkpoints] == [True, False]
    assert (
        resumed.cells == sp.track([build_network(1, 0), build_network(1, 1)], LABELS, causal="none", **SETTINGS).cells
    )
    for changed in ((build_network(1, 1),), (build_network(1, 0), {"east": X[:, 0] > 0.1})):
        interrupt_track()
        assert not run_track(*changed).checkpoints[0].resumed


def test_changes_of_shape_and_geometry_and_losses_are_events():
    stages = [("absent", None), ("band", None), ("linear", "line"), ("linear", "helix"), ("absent", None)]
    cells = [
        TrackedCell.from_finding(
            str(step),
            {
                "site": "s",
                "concept": "c",
                "shape": shape,
                "geometry": kind and {"kind": kind, "variance_explained": 0.9, "line_variance": 0.3},
            },
        )
        for step, (shape, kind) in enumerate(stages)
    ]
    assert [(event.checkpoint, event.change, event.after) for event in detect_events(cells)] == [
        ("1", "readable", True),
        ("2", "shape", "linear"),
        ("2", "geometry", "line"),
        ("3", "geometry", "helix"),
        ("4", "readable", False),
        ("4", "geometry", None),
    ]


@pytest.mark.parametrize(
    ("models", "message"), [([], "no checkpoints"), ("gpt2", "a list of models"), (["./nowhere"], "nowhere")]
)
def test_invalid_models_raise_a_specific_error(models, message):
    with pytest.raises(sp.InputError, match=message):
        sp.track(models, LABELS, **SETTINGS)


@pytest.mark.parametrize(("index", "layer"), [(0, 0), (1, 0), (2, 1)])
def test_a_nan_checkpoint_is_marked_and_the_others_are_reported(tmp_path, index, layer):
    models = {f"step{step}": build_network(1, 1) for step in range(3)}
    models[f"step{index}"][layer].weight[0, 0] = torch.nan
    sp.track(models, LABELS, causal="none", out=tmp_path, **SETTINGS)
    saved = json.loads((tmp_path / "track.json").read_text())
    errors = {entry["name"]: entry["error"] for entry in saved["checkpoints"] if "error" in entry}
    assert errors == {f"step{index}": f"its parameter {layer}.weight holds NaN"}
    assert {entry["checkpoint"] for entry in saved["findings"]} == set(models) - set(errors)
    assert f"could not be audited (step{index})" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_error_in_every_checkpoint_is_raised():
    with pytest.raises(sp.InputError, match=r"no checkpoint could be audited; checkpoint 0: .* holds NaN"):
        sp.track([build_network(torch.nan, 1)], LABELS, **SETTINGS)
    with pytest.raises(sp.InputError, match="checkpoint 0: there is no site 'block9'"):
        sp.track([build_network(1, 1)] * 2, LABELS, inputs=X, sites="block9")
