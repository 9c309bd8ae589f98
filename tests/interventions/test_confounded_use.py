"""Verdicts and edits where the label is correlated with another variable, on networks with known weights."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import shapeprobe as sp
from shapeprobe.analysis.adjusted_edits import adjust_edit
from shapeprobe.analysis.confounds.candidates import ConfoundCandidate
from shapeprobe.shapes import FittedShape, Shell
from shapeprobe.shapes.circle import Circle
from shapeprobe.shapes.frame import Frame
from shapeprobe.solvers.target import Target

ROW_COUNT = 1000


def make_data(agreement=0.8, numeric=False):
    """Unit 0 encodes the cause and unit 1 the concept. For numbers, ``agreement`` is their correlation."""
    rng = np.random.default_rng(0)
    if numeric:
        cause, concept = rng.multivariate_normal([0, 0], [[1, agreement], [agreement, 1]], ROW_COUNT).T
    else:
        cause = rng.integers(2, size=ROW_COUNT)
        concept = np.where(rng.random(ROW_COUNT) < agreement, cause, 1 - cause)
    x = 0.3 * rng.standard_normal((ROW_COUNT, 8))
    x[:, :2] += np.c_[cause, concept] if numeric else 2 * np.c_[cause, concept] - 1
    return x.astype("float32"), {"concept": concept, "cause": cause}


def build_network(*weights):
    network = nn.Sequential(nn.Identity(), nn.Linear(8, 1, bias=False))
    network[1].weight.data = torch.tensor([[*weights, *[0.0] * (8 - len(weights))]])
    return network


def run_audit(weights, x, table, has_column=True):
    table = table if has_column else {"concept": table["concept"]}
    options = {"concepts": "concept", "sites": "0", "outputs": {"concept": 0}, "cache": False}
    # Every code here is linear, so the search for curved shapes is skipped.
    options["policy"] = sp.Policy(trace_z=100)
    return sp.audit(build_network(*weights), table, inputs=x, **options)


@pytest.mark.parametrize(("agreement", "has_column"), list(product([0.7, 0.9], [True, False])))
def test_concept_with_zero_weight_is_not_used(agreement, has_column):
    findings = run_audit([4.0], *make_data(agreement), has_column)
    causal, direction = findings[0].causal, findings[0].reader.direction
    assert causal.verdict == "not used" and abs(causal.edit_share) < 0.05
    assert causal.held_fixed == ["cause" if has_column else "the model's own answer"]
    assert direction[:2].tolist() == pytest.approx([0, 2], abs=0.15)
    assert f"with {causal.held_fixed[0]} held fixed" in causal.sentence


@pytest.mark.parametrize("has_column", [True, False])
def test_table_sorted_by_the_confound_gives_the_same_verdict(has_column):
    x, table = make_data()
    order = table["cause"].argsort(stable=True)
    findings = run_audit([4.0], x[order], {name: values[order] for name, values in table.items()}, has_column)
    assert findings[0].causal.verdict == "not used"


def test_column_adjustment_recovers_the_direct_effect():
    causal = run_audit([4.0, 1.0], *make_data())[0].causal
    assert causal.used and causal.edit_effect == pytest.approx(2, rel=0.15)
    assert causal.column_adjustment.retained == pytest.approx(2 / 6.8, abs=0.05)
    assert causal.confound_shifts["cause"] < 0.1


def test_answer_adjustment_recovers_the_effect_without_the_column():
    causal = run_audit([4.0, 1.0], *make_data(), has_column=False)[0].causal
    assert causal.used and causal.answer_adjustment.retained == pytest.approx(2 / 6.8, abs=0.05)


@pytest.mark.parametrize("noise_weight", [0.0, 10.0])
def test_concept_that_alone_drives_the_output_is_used(noise_weight):
    """Without output noise the answer equals the label and cannot be held fixed. With it, the result is a bound."""
    causal = run_audit([0.0, 4.0, noise_weight], *make_data(), has_column=False)[0].causal
    assert causal.used and causal.edit_effect == pytest.approx(8, rel=0.1) and causal.held_fixed is None
    if noise_weight:
        assert 0.25 < causal.answer_adjustment.retained < 0.55 and "lower bound" in causal.sentence
    else:
        assert causal.answer_adjustment is None


def test_probe_that_reads_only_the_answer_is_no_evidence_of_use():
    x, table = make_data()
    x[:, 1] = x[:, 2] ** 2
    assert run_audit([4.0], x, table, has_column=False)[0].causal.verdict == "cannot be tested"


@pytest.mark.parametrize(
    ("concept_weight", "has_column", "verdict"),
    [(0.0, True, "not used"), (2.0, True, "used"), (0.0, False, "cannot be tested"), (2.0, False, "used")],
)
def test_numeric_concept_verdict_with_a_continuous_confound(concept_weight, has_column, verdict):
    causal = run_audit([4.0, concept_weight], *make_data(0.7, numeric=True), has_column)[0].causal
    assert causal.verdict == verdict
    if has_column:
        assert causal.slope == pytest.approx(concept_weight, abs=0.25)


def test_alignment_search_matches_sources_on_confounds():
    x, table = make_data()
    unmatched, matched = (
        sp.align(build_network(4.0, 2.0), x, table["concept"], "0", output=0, rank=1, confounds=confounds).scores
        for confounds in (None, {"cause": table["cause"]})
    )
    assert (unmatched.gap, matched.gap) == pytest.approx((8.8, 4), abs=0.6)


def test_explain_saves_and_exports_the_adjusted_edit(tmp_path):
    from safetensors.torch import load_file

    x, table = make_data()
    sp.explain({"site": x}, table, concepts="concept")[0].reader.save(tmp_path / "reader.safetensors")
    reader = sp.load_reader(tmp_path / "reader.safetensors")
    sp.export_directions({"site": reader}, tmp_path / "direction.safetensors")
    assert reader.held_fixed == ("cause",)
    assert load_file(tmp_path / "direction.safetensors")["site"][:2].tolist() == pytest.approx([0, 2], abs=0.12)
    edited = reader.write(x, to=1)
    assert (reader.predict(edited) == 1).all() and np.abs(edited.numpy() - x)[:, 0].max() < 0.15


def test_geometry_is_written_with_the_confound_held_fixed():
    x, table = make_data(0.7, numeric=True)
    geometry = sp.explain({"site": x}, table, concepts="concept")[0].geometry
    assert (geometry.write(x, 1.0, start=0.0).numpy() - x)[0, :2] == pytest.approx([0, 1], abs=0.08)


@pytest.mark.parametrize("shares_plane", [False, True])
def test_radius_edit_holds_a_confound_fixed(shares_plane):
    """The confound is either the shell's third coordinate, or the sign of its first."""
    rng, (x, table) = np.random.default_rng(1), make_data()
    sign, angle = 2 * table["cause"] - 1, rng.uniform(-np.pi / 2, np.pi / 2, ROW_COUNT)
    side = sign if shares_plane else rng.choice([-1, 1], ROW_COUNT)
    plane = (1 + 2 * table["concept"])[:, None] * np.c_[side * np.cos(angle), np.sin(angle)]
    x = torch.tensor(np.c_[plane, sign * (not shares_plane)] + 0.2 * x[:, 5:]).float()
    target = Target("concept", torch.tensor(1 - table["concept"]), torch.ones(ROW_COUNT).bool(), ("outer", "inner"))
    frame = Frame(torch.tensor([0, 0, -1.0 * (not shares_plane)]), torch.eye(3), torch.zeros(3), torch.eye(3))
    params = {"radius": torch.tensor([2.4]), "polarity": torch.ones(1), "floor": torch.tensor([-9.0])}
    shell = FittedShape(Shell(3), frame, params, target[:0], torch.ones(2), x.std(0))
    confounds = [ConfoundCandidate("cause", table["cause"])]
    adjusted = adjust_edit(shell, x, target, torch.arange(ROW_COUNT), confounds, lambda directions: directions)
    opposite, toward = 1 - target.values, 2 * target.encoded - 1
    before, after = (((fitted.write(x, opposite) - x) * toward).mean(0) for fitted in (shell, adjusted))
    if shares_plane:
        edited = adjusted.write(x, opposite)
        assert (adjusted.predict(edited) == opposite).float().mean() > 0.95
        assert (edited[:, 0].sign() == x[:, 0].sign()).float().mean() > 0.95
    else:
        assert before[2] > 0.3 and abs(after[2]) < 0.15 * before[2]


def test_column_that_is_a_function_of_the_label_does_not_block_its_edit():
    rng = np.random.default_rng(0)
    month = rng.integers(6, size=300)
    x = 2 * np.eye(6, 8)[month] + 0.2 * rng.standard_normal((300, 8))
    table = {"month": np.array(list("abcdef"))[month], "half": month // 3}
    reader = sp.explain({"site": x}, table, concepts="month")[0].reader
    assert reader.held_fixed == ("half",) and (reader.predict(reader.write(x, to="f")) == 5).all()


def test_angle_is_written_across_the_categories_of_a_coarser_column():
    rng = np.random.default_rng(0)
    angle = rng.uniform(0, 2 * np.pi, 400)
    x = torch.tensor(np.c_[np.cos(angle), np.sin(angle), np.zeros(400)] + 0.03 * rng.standard_normal((400, 3))).float()
    target = Target("angle", torch.tensor(angle).float(), torch.ones(400).bool())
    frame = Frame(torch.zeros(3), torch.eye(3, 2), torch.zeros(2), torch.eye(2, 3))
    circle = FittedShape(Circle(), frame, {"period": torch.tensor(2 * np.pi)}, target[:0], torch.ones(0), torch.ones(2))
    confounds = [ConfoundCandidate("quadrant", (angle // (np.pi / 2)).astype(int))]
    adjusted = adjust_edit(circle, x, target, torch.arange(400), confounds, lambda directions: directions)
    torch.testing.assert_close(adjusted.frame.write, frame.write, atol=0.03, rtol=0)


def test_edit_that_moves_a_confound_is_no_evidence_of_use(monkeypatch):
    monkeypatch.setattr(
        "shapeprobe.probing.build_findings.adjust_site_edit", lambda reader, *_: replace(reader, held_fixed=("cause",))
    )
    causal = run_audit([4.0, 1.0], *make_data())[0].causal
    assert causal.confound_shifts["cause"] == pytest.approx(1.2, abs=0.2)
    assert causal.verdict == "cannot be tested" and "probe for cause" in causal.reason


@pytest.mark.parametrize("has_column", [True, False])
def test_sentiment_classifier_does_not_use_a_correlated_pronoun(has_column):
    adjectives = [
        "awful",
        "boring",
        "dreadful",
        "terrible",
        "poor",
        "dull",
        "wonderful",
        "great",
        "superb",
        "lovely",
        "brilliant",
        "excellent",
    ]
    rows = list(product(range(12), ["film", "meal", "book", "show", "hotel", "song"], ["thought", "said", "felt"]))
    sentiment = np.array([index >= 6 for index, *_ in rows])
    is_she = sentiment ^ (np.random.default_rng(0).random(len(rows)) < 0.2)
    texts = [
        f"{'She' if she else 'He'} {verb} the {noun} was {adjectives[index]}."
        for she, (index, noun, verb) in zip(is_she, rows, strict=True)
    ]
    table = pd.DataFrame({"text": texts, "she": is_she} | ({"sentiment": sentiment} if has_column else {}))
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    options = {"concepts": "she", "sites": "block4", "outputs": {"she": "POSITIVE"}, "policy": sp.Policy(trace_z=100)}
    causal = sp.audit(model, table.sample(frac=1, random_state=0, ignore_index=True), **options)[0].causal
    assert causal.verdict == "not used", causal.sentence
    assert causal.gap > 5 and abs(causal.edit_effect) < 0.5
