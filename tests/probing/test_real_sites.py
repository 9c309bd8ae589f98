"""Properties of real activations and labels: wide sites, few rows, heavy tails and repeated entities."""

import numpy as np
import pandas as pd
import pytest

import shapeprobe as sp
from shapeprobe.studies.planted import plant, plant_in

RNG = np.random.default_rng


def explain_first_concept(x, labels, **options):
    labels = labels if isinstance(labels, dict) else {"y": labels}
    return sp.explain({"site": x}, labels, concepts=next(iter(labels)), **options)[0]


def make_power_law_site(rows, width, seed=0):
    """Generate activations whose k-th principal component has variance 1 / k, with varying row norms."""
    rng = RNG(seed)
    mixing = np.linalg.qr(rng.standard_normal((width, width)))[0] / np.arange(1, width + 1)[:, None] ** 0.5
    return (rng.standard_normal((rows, width)) @ mixing * rng.lognormal(0, 0.15, (rows, 1))).astype(np.float32)


@pytest.mark.parametrize("code", ["band", "shell-2", "xor"])
def test_strong_shape_is_identified_with_fewer_rows_than_units(code):
    case = plant_in(make_power_law_site(600, 768), code, spread=10**-0.5, seed=1)
    finding = explain_first_concept(case.activations, case.labels["concept"], split=np.arange(600) >= 480)
    assert (finding.shape, finding.dims) == (case.truth["shape"], case.truth["dims"]) and finding.accuracy > 0.75


def test_absent_verdict_reports_attainable_detection_limit():
    x = make_power_law_site(1500, 200)
    finding = explain_first_concept(x, RNG(1).integers(2, size=1500))
    component = finding.evidence.sensitivity.component
    assert finding.shape == "absent" and f"component {component} " in finding.notes[-1]
    assert 3 <= component < 200
    case = plant_in(x, "shell-2", spread=component**-0.5, seed=2)
    assert explain_first_concept(case.activations, case.labels["concept"]).shape == "shell"


def test_absent_verdict_is_settled_only_with_enough_rows():
    x, y = RNG(0).standard_normal((8000, 6)), RNG(1).integers(2, size=8000)
    assert explain_first_concept(x, y).settled and not explain_first_concept(x[:120], y[:120]).settled


def make_noun_data(seed=0):
    rng, noun, template = RNG(seed), np.arange(600) // 12, np.arange(600) % 12
    x = rng.standard_normal((50, 96))[noun] + 2 * rng.standard_normal((12, 96))[template]
    return x + 0.2 * rng.standard_normal(x.shape), noun, template, rng.permutation(50)[noun] % 2


@pytest.mark.parametrize("scenario", ["clusters", "column", "words", "crossed with a group", "given test set"])
def test_random_label_per_noun_is_absent_on_unseen_nouns(scenario):
    x, noun, template, random_label = make_noun_data()
    texts = [f"frame{t} holds the noun{n} here" for t, n in zip(template, noun, strict=True)]
    labels = {"y": random_label} | {"column": {"noun": [f"n{n}" for n in noun]}, "words": {"text": texts}}.get(
        scenario, {}
    )
    author = RNG(7).integers(60, size=600)
    options = {"crossed with a group": {"group": author}, "given test set": {"split": author >= 42}}.get(scenario, {})
    finding = explain_first_concept(x, labels, **options)
    leakage = finding.evidence.leakage
    assert finding.shape == "absent" and leakage.leaks and leakage.seen_accuracy > 0.95 and 25 <= leakage.entities <= 60
    assert "unseen " + {"column": "values of noun", "words": "words"}.get(scenario, "clusters") in finding.sentence
    assert f"{leakage.seen_accuracy:.1%}" in finding.sentence and f"{finding.accuracy:.1%}" in finding.sentence


def test_clusters_detected_at_one_site_are_held_out_at_all_sites():
    x, noun, _, random_label = make_noun_data()
    weak_site = RNG(1).standard_normal((600, 96)) + 0.4 * RNG(2).standard_normal((50, 96))[noun]
    # In order, the rows of a noun would be held out as a block of correlated rows.
    order = RNG(3).permutation(len(random_label))
    x, weak_site, random_label = x[order], weak_site[order], random_label[order]
    assert sp.explain({"faint": weak_site}, {"y": random_label})[0].shape == "linear"
    assert [finding.shape for finding in sp.explain({"faint": weak_site, "plain": x}, {"y": random_label})] == [
        "absent"
    ] * 2


def test_true_entity_level_concept_generalises_to_unseen_nouns():
    x, _, _, kind = make_noun_data()
    finding = explain_first_concept(x + 1.5 * kind[:, None], kind)
    assert finding.shape == "linear" and finding.evidence.leakage.unseen_accuracy > 0.95 and finding.settled


@pytest.mark.parametrize("noise_std", [0, 0.05])
def test_duplicates_and_near_duplicates_with_random_labels_are_absent(noise_std):
    source = RNG(0).integers(150, size=1500)
    x = RNG(1).standard_normal((150, 24))[source] + noise_std * RNG(2).standard_normal((1500, 24))
    assert explain_first_concept(x, RNG(3).integers(2, size=150)[source]).shape == "absent"


@pytest.mark.parametrize("has_other_column", [False, True])
def test_single_vector_classes_get_generalisation_caveat(has_other_column):
    day = np.arange(280) % 7
    labels = {"day": day} | ({"other": RNG(1).integers(2, size=280)} if has_other_column else {})
    finding = sp.explain({"embed": RNG(0).standard_normal((7, 32))[day]}, labels)[0]
    assert finding.is_found and finding.accuracy > 0.99 and "says nothing of new inputs" in finding.sentence


def test_five_sparse_features_in_two_dimensions_are_all_found():
    features = RNG(0).random((4000, 5)) * (RNG(1).random((4000, 5)) < 0.05)
    angles = 2 * np.pi * np.arange(5) / 5
    findings = sp.explain(
        {"s": features @ np.c_[np.cos(angles), np.sin(angles)]}, pd.DataFrame(features).add_prefix("f")
    )
    assert all(f.is_found and f.dims <= 2 and f.accuracy > 0.7 for f in findings)


def test_a_skewed_number_is_linear_on_a_log_scale(tmp_path):
    x = RNG(0).standard_normal((2000, 16))
    finding = explain_first_concept(x, np.exp(2 * x[:, 0]))
    assert finding.shape == "linear" and finding.accuracy > 0.99 and "on a log scale" in finding.sentence
    finding.reader.save(tmp_path / "reader.safetensors")
    reader = sp.load_reader(tmp_path / "reader.safetensors")
    np.testing.assert_allclose(reader.predict(x[:50]), np.exp(2 * x[:50, 0]), rtol=0.05)
    np.testing.assert_allclose(reader.write(x[:50], to=20.0)[:, 0], np.log(20) / 2, atol=0.03)


def test_linearly_encoded_skewed_label_is_not_log_transformed():
    x = RNG(0).standard_normal((2000, 16))
    x[:, 0] = np.exp(x[:, 0])
    finding = explain_first_concept(x, x[:, 0])
    assert finding.shape == "linear" and finding.accuracy > 0.99 and not finding.evidence.log_scale


def test_outlier_label_is_reported_and_excluded():
    x = RNG(0).standard_normal((2000, 16))
    finding = explain_first_concept(x, np.where(np.arange(2000) == 77, 8765, x[:, 0]))
    assert finding.shape == "linear" and finding.accuracy > 0.99 and "8765 (row 77)" in finding.notes[0]
    assert not finding.evidence.log_scale


def test_linear_verdict_is_robust_to_norm_outliers(tmp_path):
    x = RNG(0).standard_normal((1200, 12)).astype(np.float32)
    x[(is_outlier := RNG(1).random(1200) < 0.03)] *= 100
    finding = explain_first_concept(x, x[:, 1] > 0)
    assert finding.shape == "linear" and finding.accuracy > 0.98 and finding.evidence.shortened_rows == is_outlier.sum()
    finding.reader.save(tmp_path / "reader.safetensors")
    reader = sp.load_reader(tmp_path / "reader.safetensors")
    assert reader.logits(x).allclose(finding.reader.logits(x)) and reader.predict(reader.write(x, to=1)).all()


def test_linear_probe_is_robust_to_sparse_units():
    y = RNG(0).standard_normal(400)
    dense = y[:, None] + RNG(1).standard_normal((400, 20))
    sparse = (RNG(2).random((400, 600)) < 0.006) * RNG(3).random((400, 600)) ** 4
    finding = explain_first_concept(np.c_[dense, sparse], y)
    assert finding.shape == "linear" and finding.accuracy > 0.9


@pytest.mark.parametrize("width", [2, 16])
def test_shifted_class_with_double_std_is_linear(width):
    y = RNG(0).integers(2, size=3000)
    x = RNG(1).standard_normal((3000, width)) * (1 + y[:, None])
    x[:, 0] += 3 * y
    finding = explain_first_concept(x, y)
    assert finding.shape == "linear" and finding.evidence.unequal_spread.wider == "1"


def test_weak_band_is_not_classified_as_xor_with_its_sign_column():
    case = plant_in(make_power_law_site(700, 96, seed=3), "band", spread=0.25, seed=3)
    assert (
        explain_first_concept(case.activations, {"y": case.labels["concept"], "side": case.latent[:, 0] > 0}).shape
        == "band"
    )


def test_off_centre_band_is_classified_as_band():
    x = RNG(0).standard_normal((3000, 6))
    assert explain_first_concept(x, np.abs(x[:, 0] - 0.8) < 0.45).shape == "band"


@pytest.mark.parametrize("code", ["parity", "stripes"])
def test_parity_and_stripes_are_found(code):
    case = plant(code, width=32, rows=1600, seed=0)
    finding = explain_first_concept(case.activations, case.labels["concept"])
    assert (finding.shape, finding.dims) == (case.truth["shape"], case.truth["dims"]) and finding.accuracy > 0.9
    flipped = finding.reader.predict(finding.reader.write(case.activations))
    assert (flipped != finding.reader.predict(case.activations)).float().mean() > 0.97


def test_eight_arcs_in_wide_site_are_detected_or_noted_as_limitation():
    case = plant("arcs-8", width=64, rows=2000, seed=0)
    finding = explain_first_concept(case.activations, case.labels["concept"])
    expected_notes = {
        "angular": "",
        "nonlinear": "could make it a named shape",
        "absent": "many arcs or stripes may be beyond",
    }
    assert expected_notes[finding.shape] in " ".join(finding.notes)


def test_threshold_shift_on_given_test_set_is_reported():
    y, is_test = RNG(0).integers(2, size=2000), np.arange(2000) >= 1400
    x = RNG(1).standard_normal((2000, 8))
    x[:, 0] += 1.1 * y + 6 * is_test
    finding = explain_first_concept(x, y, split=is_test)
    assert finding.evidence.shift.kind == "threshold" and "threshold has shifted" in finding.sentence
    assert finding.accuracy < 0.52 and finding.auroc > 0.72


def test_verdict_contradicted_by_test_rows_is_absent():
    x, is_test = RNG(0).standard_normal((2000, 8)), np.arange(2000) >= 1400
    finding = explain_first_concept(x, np.where(is_test, RNG(1).integers(2, size=2000), x[:, 0] > 0), split=is_test)
    assert finding.shape == "absent" and not finding.settled and "do not bear that out" in finding.notes[0]


def make_topic_data(seed, shared):
    """Generate data with one label direction per topic, plus a common direction of strength ``shared``."""
    rng, y, topic = RNG(seed), RNG(seed + 1).integers(2, size=2400), np.arange(2400) % 4
    x = rng.standard_normal((2400, 24)) + 3 * RNG(9).standard_normal((4, 24))[topic] * (np.arange(24) > 4)
    x[np.arange(2400), topic] += 5 * (2 * y - 1)
    x[:, 4] += shared * y
    return x, {"y": y, "topic": topic}


def test_transfer_warning_matches_scores_across_seeds():
    for seed in range(3):
        finding = explain_first_concept(*make_topic_data(seed, shared=0), seed=seed)
        (failure,) = finding.evidence.slice_failures
        assert finding.warnings[0].startswith("A probe fitted in one slice of topic fails in the others")
        assert failure.across < 0.6 and failure.within > 0.95 and f"{failure.across:.2f}" in finding.warnings[0]
    assert not explain_first_concept(*make_topic_data(0, shared=20)).warnings


def test_slices_that_share_no_class_give_no_warning():
    y = RNG(0).integers(4, size=2000)
    x = RNG(1).standard_normal((2000, 8)) + 4 * np.eye(4, 8)[y]
    assert not explain_first_concept(x, {"y": y, "half": y // 2}).warnings


def test_slice_probe_is_independent_of_other_slices_training_rows():
    x, labels = make_topic_data(0, shared=1)
    is_test, first = np.arange(2400) >= 1800, labels["topic"] == 0
    corrupted = np.where((~is_test & ~first)[:, None], 50 * RNG(5).standard_normal(x.shape) ** 3, x)
    rows = [sp.slice_transfer({"s": v}, labels, "topic", split=is_test)[0].transfer[0] for v in (x, corrupted)]
    assert rows[0] == rows[1]


def test_the_best_site_is_marked_everywhere_and_controls_are_printed(capsys):
    x = RNG(0).standard_normal((1600, 4))
    acts = {name: x + noise * RNG(1).standard_normal(x.shape) for name, noise in (("a", 1), ("b", 0.1), ("c", 0.5))}
    for analyse in (sp.explain, sp.scan):
        result = analyse(acts, {"y": x[:, 0] > 0}, controls=True)
        assert result.best("y").site == "b" and result.to_frame()["best"].tolist() == [False, True, False]
        assert "★" in result.figure("heatmap").data[0]["text"][0][1]
        result.show()
        printed = capsys.readouterr().out
        assert printed.count(" *\n") + printed.count(" * \n") == 1 and "shuffled labels" in printed
        assert all(cell.ceiling_accuracy >= cell.linear_accuracy for cell in result.cells)


def test_inapplicable_options_are_rejected():
    x = RNG(0).standard_normal((100, 3))
    with pytest.raises(sp.InputError, match="no option 'erase_linear'"):
        sp.scan({"s": x}, {"y": x[:, 0] > 0}, erase_linear=True)
    with pytest.raises(sp.InputError):
        sp.explain({"s": x}, {})
