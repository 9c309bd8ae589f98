"""Findings on planted confounds, through the public API."""

import json

import numpy as np
import pytest

import shapeprobe as sp

ROW_COUNT = 2000


def make_data(agreement=0.92, concept_strength=0.0, confound_strength=6.0, seed=0):
    generator = np.random.default_rng(seed)
    label = generator.integers(2, size=ROW_COUNT)
    topic = label ^ (generator.random(ROW_COUNT) > agreement)
    x = generator.standard_normal((ROW_COUNT, 8))
    x[:, 0] += confound_strength * topic
    x[:, 1] += concept_strength * label
    return x, {"label": label, "topic": topic}


def explain_label(x, labels, **keywords):
    return sp.explain(x if isinstance(x, sp.Activations) else {"site": x}, labels, concepts="label", **keywords)[0]


def get_first_sentence(finding):
    return finding.sentence.split(". ")[0]


def test_column_that_accounts_for_the_score_is_named_first():
    x, labels = make_data()
    finding = explain_label(x, labels)
    (test,) = finding.evidence.confounds.tests
    assert finding.confounded_by == ["topic"]
    assert "confounded by topic" in get_first_sentence(finding)
    assert test.own_interval[0] < 0.92 < test.own_interval[1]
    assert test.adjusted_accuracy == pytest.approx(0.5, abs=0.03)
    assert not finding.evidence.confounds.refit.beats_baseline
    rows = finding.evidence.confounds.discordant_rows
    assert len(rows) > 20
    assert (labels["label"][rows] != labels["topic"][rows]).all()


def test_probe_that_reads_the_concept_is_not_confounded():
    finding = explain_label(*make_data(concept_strength=5))
    assert finding.confounded_by == []
    assert finding.evidence.confounds.tests[0].adjusted_accuracy > 0.9


def test_balanced_reader_generalises_to_reversed_correlation():
    finding = explain_label(*make_data(concept_strength=1.6))
    x, labels = make_data(agreement=0.08, concept_strength=1.6, seed=1)
    assert finding.confounded_by == ["topic"]
    assert finding.evidence.confounds.refit.beats_baseline
    assert (finding.reader.predict(x).numpy() == labels["label"]).mean() < 0.5
    assert (finding.balanced_reader.predict(x).numpy() == labels["label"]).mean() > 0.72


@pytest.mark.parametrize("label_type", ["binary", "categorical", "numeric"])
def test_numeric_confound_is_named(label_type):
    x = np.random.default_rng(0).standard_normal((ROW_COUNT, 8))
    latent = x[:, 0] + 0.5 * np.random.default_rng(1).standard_normal(ROW_COUNT)
    label = {"binary": latent > 0, "categorical": np.digitize(latent, [-0.5, 0.5]), "numeric": latent}[label_type]
    assert explain_label(x, {"label": label, "age": np.exp(x[:, 0])}).confounded_by == ["age"]


def test_columns_that_confound_only_together_are_named():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((ROW_COUNT, 8))
    label = x[:, :4].sum(1) + generator.standard_normal(ROW_COUNT) > 0
    finding = explain_label(x, {"label": label} | {f"c{index}": x[:, index] for index in range(5)})
    assert len(finding.confounded_by) > 1
    assert set(finding.confounded_by) <= {"c0", "c1", "c2", "c3"}


def test_confounded_band_is_named_and_refitted():
    generator = np.random.default_rng(0)
    x = generator.standard_normal((ROW_COUNT, 4))
    inside = abs(x[:, 0]) < 0.7
    finding = explain_label(x, {"label": inside ^ (generator.random(ROW_COUNT) < 0.1), "inside": inside})
    assert finding.confounded_by == ["inside"]
    assert not finding.evidence.confounds.refit.beats_baseline


def test_column_equal_to_the_label_is_named_and_others_are_still_tested():
    x, labels = make_data()
    copy = {"label_name": np.where(labels["label"], "spam", "ham")}
    assert explain_label(x, labels | copy).confounded_by == ["topic"]
    finding = explain_label(*make_data(agreement=1.0))
    assert finding.confounded_by == []
    assert "topic determines the label" in get_first_sentence(finding)


@pytest.mark.parametrize("agreement", [0.9, 1.0])
def test_length_is_tested_without_a_column(agreement):
    x, labels = make_data(agreement)
    token_counts = 5 + 10 * labels["topic"] + np.random.default_rng(1).integers(5, size=ROW_COUNT)
    statistics = np.stack([token_counts, token_counts - 1, np.zeros(ROW_COUNT)], 1).astype(np.int32)
    activations = sp.Activations({"site": x}, token_statistics=statistics)
    assert explain_label(activations, {"label": labels["label"]}).confounded_by == ["length in tokens"]


def test_final_token_is_tested_without_a_column():
    x, labels = make_data()
    statistics = np.stack([np.full(ROW_COUNT, 9), np.full(ROW_COUNT, 8), 13 + labels["topic"]], 1).astype(np.int32)
    activations = sp.Activations({"site": x}, token_statistics=statistics)
    assert explain_label(activations, {"label": labels["label"]}).confounded_by == ["token identity"]


def test_balanced_test_set_separates_a_column_that_determines_the_training_labels():
    (x, labels), (test_x, test_labels) = make_data(1.0, 6, 0), make_data(0.5, 6, 0, seed=1)
    labels = {name: np.r_[values, test_labels[name]] for name, values in labels.items()}
    finding = explain_label(np.r_[x, test_x], labels, split=np.arange(2 * ROW_COUNT) >= ROW_COUNT)
    assert finding.evidence.confounds.determined_by == []
    assert finding.evidence.confounds.tests[0].adjusted_accuracy > 0.98


def test_best_site_is_not_the_confounded_one(tmp_path):
    x, labels = make_data(agreement=0.95)
    findings = sp.explain({"shortcut": x, "real": make_data(0.95, 2.4, 0)[0]}, labels, concepts="label")
    assert findings.find("shortcut", "label").accuracy > findings.find("real", "label").accuracy
    assert findings.best("label").site == "real"
    report = findings.save(tmp_path / "out").read_text()
    saved = json.loads((tmp_path / "out" / "findings.json").read_text())["findings"]
    assert [finding["confounded_by"] for finding in saved] == [["topic"], []]
    assert report.count('class="confounded"') == 1


def test_scan_marks_confounded_cells():
    x, labels = make_data()
    assert [cell.confounded_by for cell in sp.scan({"site": x}, labels).cells] == [["topic"], []]


def test_bag_of_words_is_a_baseline_and_not_a_confound():
    x, labels = make_data(concept_strength=6, confound_strength=0)
    texts = [f"row {row} is {'warm' if topic else 'cold'}" for row, topic in enumerate(labels["topic"])]
    finding = explain_label(x, {"label": labels["label"], "text": texts})
    assert finding.evidence.bag_of_words == pytest.approx(0.92, abs=0.04)
    assert finding.confounded_by == []
