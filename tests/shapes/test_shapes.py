"""Every shape passes ``check_shape``, and ``explain`` identifies each planted shape."""

import numpy as np
import pytest
import torch

import shapeprobe as sp
from shapeprobe.probing.evidence.slices import SliceProbes
from shapeprobe.shapes import (
    Arcs,
    Band,
    Circle,
    ClassRing,
    Curved,
    Gated,
    Linear,
    Nonlinear,
    Polytope,
    Shell,
    SignFlip,
    Sphere,
    problem,
)
from shapeprobe.studies.planted import CODES, plant
from shapeprobe.testing import check_shape

CONTRACT_CASES = [
    (Linear(), "linear"),
    (Linear(), "linear-number"),
    (Band(), "band"),
    (Shell(2), "shell-2"),
    (Shell(3), "shell-3"),
    (SignFlip(), "xor"),
    (Gated(by=("context_0",)), "xor-named"),
    (Arcs(arcs=6), "arcs-6"),
    (ClassRing(), "cycle"),
    (Circle(), "dial"),
    (Sphere("latitude"), "globe"),
    (Polytope(2, 3), "triangle"),
]


@pytest.mark.parametrize(("shape", "code"), CONTRACT_CASES, ids=str)
def test_named_shape_passes_contract(shape, code):
    case = plant(code, width=10, rows=2000, seed=1)
    check_shape(shape, case.activations, case.labels, "concept")


@pytest.mark.parametrize("shape", [Nonlinear(), Curved(2)], ids=str)
def test_mlp_shape_passes_contract(shape):
    case = plant("ring", width=10, rows=2000, seed=1)
    check_shape(shape, case.activations, case.labels, "concept", imposable=False)


def test_contract_rejects_shape_that_does_not_fit():
    case = plant("xor", width=10, rows=2000, seed=1)
    with pytest.raises(AssertionError):
        check_shape(Linear(), case.activations, case.labels, "concept")


@pytest.mark.parametrize("code", CODES)
def test_planted_shape_is_identified(code):
    case = plant(code, width=16, rows=2400, seed=5)
    finding = sp.explain({"site": case.activations}, case.labels, concepts="concept")[0]
    actual = finding.to_dict() | finding.details
    assert {key: actual[key] for key in case.truth} == case.truth


def make_noise(rows, width, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, width))


def test_checkerboard_is_reported_as_nonlinear():
    x = np.random.default_rng(0).uniform(0, 3, (4000, 5))
    finding = sp.explain({"site": x}, {"y": (x[:, :2] // 1).sum(1) % 2})[0]
    assert finding.shape == "nonlinear" and finding.accuracy > 0.9


def test_conjunction_is_reported_as_polytope():
    x = make_noise(3000, 8)
    finding = sp.explain({"site": x}, {"y": (x[:, 0] > -0.5) & (x[:, 1] > -0.5)})[0]
    assert (finding.shape, finding.dims, finding.details["faces"]) == ("polytope", 2, 2)
    assert len(finding.view.boundary.faces) == 2


def test_four_arcs_and_xor_are_reported_as_equivalent():
    x = make_noise(2000, 8)
    finding = sp.explain({"site": x}, {"y": np.arctan2(x[:, 0], x[:, 1]) // (np.pi / 2) % 2})[0]
    assert finding.shape == "gated" and "4 alternating arcs" in finding.details["equivalent"][0]
    assert "angular" in [entry["shape"] for entry in finding.also_fits]


def test_cyclic_order_is_recovered_from_shuffled_names():
    rng = np.random.default_rng(0)
    names, class_index = list("dagfbec"), rng.integers(7, size=1600)
    x = make_noise(1600, 12) * 0.1
    x[:, :2] += np.stack([np.cos(class_index * 2 * np.pi / 7), np.sin(class_index * 2 * np.pi / 7)], 1)
    order = "".join(sp.explain({"site": x}, {"day": np.array(names)[class_index]})[0].details["order"])
    assert order in "dagfbec" * 2 or order[::-1] in "dagfbec" * 2


def test_withheld_gate_is_learned_matched_and_exported():
    case = plant("xor-named", width=24, rows=2400, seed=3)
    findings = sp.explain({"site": case.activations}, case.labels, concepts="concept", contexts=[])
    agreement = (findings.new_columns().to_numpy() == case.labels["context_0"][:, None]).mean(0)
    assert np.maximum(agreement, 1 - agreement).max() > 0.95
    assert findings[0].details["gate_matches"][0]["column"] == "context_0"


def test_class_permutation_by_context_is_recovered():
    rng = np.random.default_rng(0)
    latent, turn = rng.integers(3, size=2500), rng.integers(2, size=2500)
    x = 0.25 * make_noise(2500, 10) + np.eye(10)[latent] * 2 + np.eye(10)[5] * 2 * turn[:, None]
    colour = np.array(["empty", "black", "white"])[np.where(turn, -latent % 3, latent)]
    finding = sp.explain({"site": x}, {"square": colour, "turn": turn}, concepts="square")[0]
    assert finding.context == ["turn"] and "swaps black with white and leaves empty alone" in finding.sentence


def test_band_with_side_as_context_is_not_reported_as_xor():
    x = make_noise(2500, 6)
    finding = sp.explain({"site": x}, {"y": np.abs(x[:, 0]) < 0.7, "side": x[:, 0] > 0}, concepts="y")[0]
    table = finding.evidence["slices"][0]
    assert (finding.shape, finding.context) == ("band", ["side"])
    assert table["looks_like_xor"] and table["cosine"][0][1] < -0.9 and table["fold"]["after"] > 0.95
    assert finding.evidence["convexity"]["1"] > 0.95 > 0.7 > finding.evidence["convexity"]["0"]


def patch_slicing_strength(z, monkeypatch):
    rank_slicings = problem.rank_slicings
    monkeypatch.setattr(
        problem, "rank_slicings", lambda *a, **k: [s._replace(strength=z) for s in rank_slicings(*a, **k)]
    )


def test_named_gate_is_identified_when_screening_misses_it(monkeypatch):
    patch_slicing_strength(0.0, monkeypatch)
    case = plant("xor-named", width=8, rows=1500, seed=0)
    finding = sp.explain({"site": case.activations}, case.labels, concepts="concept")[0]
    assert finding.details.gate == "named" and "flips with context_0" in finding.sentence


def test_column_pair_that_determines_label_is_not_used_for_slicing(monkeypatch):
    patch_slicing_strength(5.0, monkeypatch)
    x = make_noise(2500, 6)
    inside, coin = np.hypot(x[:, 0], x[:, 1]) < 1.2, x[:, 2] > 0
    finding = sp.explain({"site": x}, {"y": inside, "coin": coin, "rest": inside ^ coin}, concepts="y")[0]
    assert finding.shape == "shell" and [len(table.context) for table in finding.evidence.slices] == [1, 1]


def test_named_gate_is_never_slice_proof(monkeypatch):
    """With few rows, per-slice probes can score below a reader that pools the slices."""
    assess_linearity = SliceProbes.assess_linearity
    monkeypatch.setattr(
        SliceProbes, "assess_linearity", lambda self, cut, *_: assess_linearity(self, cut, 1.0, 1.0, 0.02)
    )
    case = plant("xor-named", width=8, rows=1500, seed=0)
    finding = sp.explain({"site": case.activations}, case.labels, concepts="concept")[0]
    assert not finding.evidence.slice_proof and finding.notes[-1].startswith("Relabelled by context_0")


def test_angular_finding_reports_wraparound_error():
    rng = np.random.default_rng(0)
    hour = rng.uniform(0, 24, 2000)
    latent = (hour + 0.5 * rng.standard_normal(2000)) * np.pi / 12
    x = np.c_[np.cos(latent), np.sin(latent), make_noise(2000, 4)]
    finding = sp.explain({"site": x}, {"hour": hour}, split=np.arange(2000) >= 1000)[0]
    rows, turn = finding.readings["hour"], finding.details.period
    errors = np.abs(rows.predicted - hour[rows.rows])
    circular_r2 = 1 - np.mean(np.minimum(errors, turn - errors) ** 2) / hour[rows.rows].var()
    assert (
        finding.evidence.seam.accuracy == pytest.approx(circular_r2, abs=1e-3) and circular_r2 > finding.accuracy + 0.02
    )
    assert finding.evidence.seam.rows == (errors > turn / 2).sum() and "short way round" in finding.notes[-1]


def test_ring_is_slice_proof_and_detected_after_removing_linear_feature():
    case = plant("ring", width=8, rows=2000, seed=0)
    x = np.column_stack([case.labels["concept"] + 0.1 * make_noise(2000, 1)[:, 0], case.activations])
    run_explain = lambda **options: sp.explain({"site": x}, case.labels, concepts="concept", **options)[0]  # noqa: E731
    assert run_explain().shape == "linear"
    assert run_explain(erase_linear=True).shape == "shell"
    limited = run_explain(units=range(1, 9))
    assert limited.shape == "shell" and limited.evidence["slice_proof"]
    assert torch.equal(limited.reader.write(torch.tensor(x).float())[:, 0], torch.tensor(x).float()[:, 0])


def test_radius_edit_preserves_angle():
    case = plant("ring", width=8, rows=2000, seed=0)
    reader = sp.explain({"site": case.activations}, case.labels, concepts="concept")[0].reader
    before, after = reader.coordinates(case.activations), reader.coordinates(reader.write(case.activations))
    assert torch.cosine_similarity(before, after).quantile(0.02) > 0.999
