"""Statistical validity of ``explain``: null labels, leakage, invariances and controls."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import torch

import shapeprobe as sp
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.options import Options
from shapeprobe.studies.planted import plant

RNG = np.random.default_rng


def explain_shape(x, labels, **options):
    return sp.explain({"site": x}, labels, **options)[0].shape


def test_more_units_than_rows_with_random_labels_is_absent():
    finding = sp.explain({"site": RNG(0).standard_normal((200, 600))}, {"y": RNG(1).integers(2, size=200)})[0]
    assert finding.shape == "absent" and not finding.settled and "too few" in finding.sentence


def test_a_constant_site_is_absent():
    assert explain_shape(np.zeros((200, 8)), {"y": RNG(0).integers(2, size=200)}) == "absent"


def test_a_rare_unrelated_label_is_absent():
    finding = sp.explain({"site": RNG(0).standard_normal((2000, 16))}, {"y": RNG(1).random(2000) < 0.04})[0]
    assert finding.shape == "absent" and finding.interval[0] < 0.5 < finding.interval[1]


def test_a_correlation_between_labels_is_not_a_gate():
    other = RNG(1).integers(2, size=2000)
    labels = {"y": other ^ (RNG(2).random(2000) < 0.1), "other": other}
    x = RNG(0).standard_normal((2000, 16))
    assert explain_shape(x, labels, concepts="y") == "absent"
    x[:, 0] += 6 * other
    assert sp.explain({"site": x}, labels, concepts="y")[0].confounded_by == ["other"]


def test_sixty_null_cells_give_no_false_positive():
    acts = {f"site{i}": RNG(i).standard_t(4, (1600, 3)) for i in range(6)}
    assert {f.shape for f in sp.explain(acts, {f"y{i}": RNG(100 + i).integers(2, size=1600) for i in range(10)})} == {
        "absent"
    }


def test_verdict_is_invariant_to_row_order_scale_and_dead_units():
    case = plant("band", width=8, rows=1800, seed=0)
    order = np.argsort(case.labels["concept"])
    x = np.column_stack([case.activations * np.r_[1e4, np.ones(7)], np.zeros(1800), case.activations[:, :2]])
    assert explain_shape(x[order], {"y": case.labels["concept"][order]}) == "band"


def test_fitted_reader_is_independent_of_test_labels():
    case = plant("band", width=8, rows=1800, seed=0)
    is_test, y = np.arange(1800) >= 1500, case.labels["concept"]
    original, flipped = (
        sp.explain({"s": case.activations}, {"y": labels}, split=is_test)[0] for labels in (y, y ^ is_test)
    )
    assert torch.equal(original.reader.frame.read, flipped.reader.frame.read)
    assert original.accuracy + flipped.accuracy == pytest.approx(1)


def test_duplicates_and_groups_do_not_cross_splits():
    source, group = RNG(0).integers(400, size=3000), RNG(1).permutation(400) // 2
    x, y = RNG(2).standard_normal((400, 64))[source], RNG(3).integers(2, size=400)[source]
    for keys, options in ((source, Options()), (group[source], Options(group=group[source]))):
        for fold in Dataset.load({"s": x}, {"y": y}, options).split.folds:
            partitions = [set(keys[rows]) for rows in (fold.train, fold.val, fold.test)]
            assert sum(map(len, partitions)) == len(set.union(*partitions))
    assert explain_shape(x, {"y": y}) == "absent"


def test_training_duplicates_of_test_rows_are_dropped():
    x = RNG(0).standard_normal((500, 4))
    x[:30] = x[-30:]
    result = sp.scan({"s": x}, {"y": x[:, 0] > 0}, split=np.arange(500) >= 400)
    assert result.summary["split"]["dropped_from_training"] == 30


def test_shared_first_rows_do_not_merge_groups():
    x, game = RNG(0).standard_normal((3000, 4)), np.arange(3000) // 10
    x[::10] = 1.0
    split = Dataset.load({"s": x}, {"y": x[:, 0] > 0}, Options(group=game)).split
    assert len(split.folds[0].test) == 540 and not (split.folds[0].test % 10 == 0).any()


def test_small_dataset_is_cross_validated():
    x = RNG(0).standard_normal((300, 5))
    result = sp.scan({"a": x, "b": 3 * x}, {"y": x[:, 0] > 0, "size": x[:, 1]}, sites=["a", "b-a"])
    assert result.summary["split"]["kind"] == "cross-validation" and result.summary["split"]["test"] == 300
    table = result.to_frame()
    assert list(table["site"]) == ["a", "a", "b-a", "b-a"] and list(table["baseline"]) == [0.5, 0, 0.5, 0]
    assert (table["linear_accuracy"] > 0.95).all() and (table["interval_low"] <= table["accuracy"]).all()


def test_seed_is_reproducible_and_global_rng_state_is_unchanged():
    case = plant("band", width=8, rows=1600, seed=0)
    get_rng_states = lambda: (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())  # noqa: E731
    before = get_rng_states()
    runs = [
        sp.explain({"s": case.activations}, {"y": case.labels["concept"]}, seed=seed).to_json() for seed in (1, 1, 2)
    ]
    assert runs[0] == runs[1] != runs[2] and get_rng_states() == before


def test_unusable_columns_are_skipped_and_empty_cells_counted():
    x = RNG(0).standard_normal((400, 4))
    labels = pd.DataFrame(
        {
            "y": np.where(np.arange(400) < 25, None, x[:, 0] > 0),
            "same": 1,
            "id": np.arange(400),
            "rare": np.arange(400) < 3,
        }
    )
    document = json.loads(sp.explain({"s": x}, labels).to_json())
    assert [f["concept"] for f in document["findings"]] == ["y"] and document["empty_labels"] == {"y": 25}
    assert (
        "one class" in document["skipped"]["same"]
        and "id" in document["skipped"]["id"]
        and "3 training rows" in document["skipped"]["rare"]
    )


@pytest.mark.parametrize(
    ("corrupt", "options", "message"),
    [
        (lambda x: np.where(np.arange(100)[:, None] == 17, np.nan, x), {}, "site s holds NaN or inf in row 17"),
        (lambda x: x[:90], {}, "100 rows of labels but 90 rows of activations"),
        (lambda x: x, {"sites": "t"}, "no site 't'; available: s"),
        (lambda x: x, {"concepts": "z"}, "no column 'z'; available: y"),
        (lambda x: x, {"group": np.arange(100) % 3}, "only 3 groups"),
        (lambda x: x, {"colour": 1}, "no option 'colour'"),
    ],
)
def test_invalid_input_error_names_cause(corrupt, options, message):
    x = RNG(0).standard_normal((100, 3))
    with pytest.raises(sp.InputError, match=message):
        sp.explain({"s": corrupt(x)}, {"y": x[:, 0] > 0}, **options)


def test_a_probe_that_inverts_in_another_slice_is_flagged():
    y, negated = RNG(0).integers(2, size=(2, 2400))
    x = RNG(1).standard_normal((2400, 6))
    x[:, 0] += 4.5 * y
    x[:, 1] += 12 * (y ^ negated)
    finding = sp.explain({"s": x}, {"y": y, "negated": negated}, concepts="y")[0]
    assert finding.shape == "linear" and "inverts" in finding.warnings[0]
    table = sp.slice_transfer({"s": x}, {"y": y, "negated": negated}, "negated")[0]
    assert table["transfer"][0][1] < 0.2 < 0.95 < table["transfer"][0][0]
    x[:, 1] = x[:, 2]
    assert not sp.explain({"s": x}, {"y": y, "negated": negated}, concepts="y")[0].warnings


def test_controls_and_transfer_between_layers():
    x = RNG(0).standard_normal((1600, 6))
    y = x[:, 0] > 0
    labels = {
        "y": y,
        "z": x[:, 0] + x[:, 1] > 0,
        "text": [f"row {i} is {'good' if v else 'bad'}" for i, v in enumerate(y)],
    }
    findings = sp.explain({"a": x, "shifted": x + 3, "turned": x[:, ::-1]}, labels, controls=True)
    controls = findings.find("a", "y").evidence["controls"]
    assert (
        controls["bag_of_words"] == pytest.approx(1)
        and 0.4 < controls["shuffled_labels"] < 0.6
        and controls["selectivity"] > 0.35
    )
    from_a = findings.summary["layer_transfer"]["accuracy"]["y"][0]
    assert from_a[1] > 0.97 and from_a[2] < 0.62
    assert findings.summary["concept_cosines"]["a"]["cosine"][0][1] == pytest.approx(0.5**0.5, abs=0.08)


def test_bounding_units_are_inactive_on_inner_class():
    x = RNG(0).standard_normal((1800, 4))
    next_activations = np.maximum(np.stack([x[:, 0] - 0.7, x[:, 1], -x[:, 0] - 0.7], 1), 0)
    units = sp.explain({"a": x, "b": next_activations}, {"y": np.abs(x[:, 0]) < 0.7}, sites="a")[0].evidence[
        "bounding_units"
    ]
    assert (units["site"], units["units"], units["silent_on"], round(units["accuracy"], 4)) == ("b", [0, 2], "1", 1)


def test_streamed_site_matches_in_memory_site(tmp_path):
    x = RNG(0).standard_normal((30_000, 100)).astype(np.float32)
    labels = {"y": x[:, :50].sum(1) + RNG(1).standard_normal(30_000) > 0}
    sp.Activations({"s": x}).save(tmp_path / "store")
    in_memory, streamed = (sp.scan(tmp_path / "store", labels, memory=memory).cells[0] for memory in (2.0, 0.001))
    assert streamed["accuracy"] == pytest.approx(in_memory["accuracy"], abs=0.003)
    assert streamed["interval"] == pytest.approx(in_memory["interval"], abs=0.004)
    assert sp.explain(tmp_path / "store", labels, memory=0.001)[0].shape == "linear"


@pytest.mark.parametrize("rotated", [False, True])
def test_band_on_a_high_variance_unit_is_found_in_any_basis(rotated):
    x = RNG(1).standard_normal((1500, 256), dtype="float32")
    x[:, 0] *= 5
    label = abs(x[:, 0]) < 3.4
    x = x @ np.linalg.qr(RNG(2).standard_normal((256, 256))).Q if rotated else x * np.r_[np.ones(255), 1e4]
    finding = sp.explain({"site": x}, {"label": label})[0]
    assert finding.shape == "band"
    assert finding.accuracy > 0.9


@pytest.mark.parametrize("transform", [lambda p: p, lambda p: (100 * p).round(), lambda p: 2 * p - 1])
def test_sigmoid_of_a_direction_is_linear(transform, tmp_path):
    x = RNG(0).standard_normal((1500, 8))
    label = transform(1 / (1 + np.exp(-3 * x[:, 0])))
    finding = sp.explain({"site": x}, {"label": label})[0]
    assert finding.shape == "linear"
    assert finding.evidence.logit_scale
    finding.reader.save(tmp_path / "reader.safetensors")
    predicted = sp.load_reader(tmp_path / "reader.safetensors").predict(x).numpy()
    assert np.abs(predicted - label).max() < 0.05 * np.ptp(label)


@pytest.mark.parametrize(("scale", "offset"), [(1e-25, 0), (1e25, 0), (1, 1e9)])
def test_verdict_and_reader_are_invariant_to_scale_and_offset(scale, offset, tmp_path):
    x = RNG(0).standard_normal((1500, 4))
    label, x = abs(x[:, 0]) < 0.7, (x * scale + offset if offset else (x * scale).astype("float32"))
    finding = sp.explain({"site": x}, {"label": label})[0]
    assert finding.shape == "band"
    finding.reader.save(tmp_path / "reader.safetensors")
    reader = sp.load_reader(tmp_path / "reader.safetensors")
    assert (reader.predict({"site": x}).numpy() == label).mean() > 0.97
    assert (reader.predict(reader.write(x, to=1)).numpy() == 1).mean() > 0.97


def test_exact_copies_of_wide_rows_do_not_change_the_verdict():
    x = RNG(0).standard_normal((340, 400), dtype="float32") * np.linspace(3, 0.1, 400, dtype="float32") ** 3
    x[:, :40] += 60 * (label := RNG(1).integers(2, size=340))[:, None]
    rows = np.r_[np.arange(340), np.arange(60)]
    assert explain_shape(x[rows], {"label": label[rows]}) == "linear"
