"""Serially correlated rows are held out in contiguous blocks, and rows that are merely sorted are not."""

import numpy as np
import pytest
from scipy.signal import lfilter

import shapeprobe as sp
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.options import Options
from shapeprobe.data.blocks import make_block_split
from shapeprobe.data.splits import make_split
from shapeprobe.data.store.activations import Activations

ROW_COUNT = 2000
ROWS = np.arange(ROW_COUNT)
# The probes alone decide whether a concept is detected, and the shape search is slow on autocorrelated rows.
PROBES_ONLY = sp.Policy(trace_z=np.inf)


def simulate_series(coefficient, width, row_count=ROW_COUNT, seed=0):
    """Independent stationary AR(1) series of unit variance."""
    innovations = np.random.default_rng(seed).standard_normal((row_count, width))
    innovations[1:] *= (1 - coefficient**2) ** 0.5
    return lfilter([1], [1, -coefficient], innovations, axis=0)


def embed_levels(levels, seed=1, width=16):
    return np.random.default_rng(seed).standard_normal((levels.max() + 1, width))[levels]


def load_dataset(x, labels, **options):
    return Dataset.load({"site": x}, labels, Options(device="cpu", **options))


def measure_distance(first_rows, second_rows):
    return np.abs(first_rows[:, None] - second_rows).min()


def test_independent_autoregressive_site_and_label_are_absent():
    series = lfilter([1], [1, -0.99], np.random.default_rng(0).standard_normal((2500, 129)), axis=0)[500:]
    findings = sp.explain({"layer": series[:, 1:]}, {"regime": series[:, 0] > 0}, policy=PROBES_ONLY)
    assert findings[0].shape == "absent" and findings[0].interval[0] < 0.5 < findings[0].interval[1]
    assert f"a gap of {findings.summary.folds.gap} rows" in " ".join(findings[0].notes)


def test_scan_predicts_function_of_dependent_rows_but_not_unrelated_series():
    series = simulate_series(0.97, 17)
    result = sp.scan({"site": series[:, 1:]}, {"unrelated": series[:, 0], "function": series[:, 1] > 0})
    unrelated, function = result.cells
    assert unrelated.ceiling_accuracy < 0.05 and function.interval[0] > 0.9
    assert "contiguous blocks" in result.summary.table_notes[0]


def test_numeric_function_has_a_geometry_and_an_unrelated_series_has_none():
    series = simulate_series(0.99, 5)
    labels = {"unrelated": series[:, 0], "function": series[:, 1]}
    unrelated, function = sp.explain({"site": series[:, 1:]}, labels, policy=PROBES_ONLY, contexts=[])
    assert (unrelated.shape, unrelated.geometry) == ("absent", None)
    assert function.shape == "linear" and function.geometry is not None


@pytest.mark.parametrize("coefficient", [0.5, 0.9, 0.98])
def test_gap_is_the_lag_where_the_product_of_autocorrelations_is_negligible(coefficient):
    series = simulate_series(coefficient, 17, 20_000)
    expected = np.log(sp.Policy().min_serial_correlation) / np.log(coefficient**2)
    assert 0.8 * expected <= load_dataset(series[:, 1:], {"y": series[:, 0]}).split.gap <= 1.5 * expected + 1


def test_slow_drift_under_independent_noise_is_detected():
    series = simulate_series(0.999, 65, seed=1)
    x = simulate_series(0, 64) + 0.3 * series[:, 1:]
    assert load_dataset(x, {"y": series[:, 0] > np.median(series[:, 0])}).split.gap > 50


def test_one_drifting_unit_among_independent_ones_is_detected():
    x = simulate_series(0, 256)
    x[:, 0], label = simulate_series(0.995, 2, seed=4).T
    assert abs(np.corrcoef(x[:, 0], label)[0, 1]) > 0.3
    assert load_dataset(x, {"y": label > np.median(label)}).split.gap > 20


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"group": ROWS // 7},
        {"group": np.random.default_rng(0).integers(400, size=ROW_COUNT)},
        {"split": ROWS >= 1500},
        {"split": ROWS % 4 == 0},
    ],
    ids=["default", "contiguous groups", "scattered groups", "contiguous test rows", "interleaved test rows"],
)
def test_fold_partitions_are_separated_by_gap_and_share_no_group(options):
    series = simulate_series(0.9, 17)
    split = load_dataset(series[:, 1:], {"y": series[:, 0] > 0}, **options).split
    groups, is_test = options.get("group", ROWS), options.get("split")
    assert split.gap >= 10 and (np.diff(split.groups) >= 0).all()
    for fold in split.folds:
        for first, second in ((fold.train, fold.val), (fold.train, fold.test), (fold.val, fold.test)):
            assert measure_distance(first, second) > split.gap
            assert not np.isin(groups[first], groups[second]).any()
    if is_test is not None:
        tested_rows = np.concatenate([fold.test for fold in split.folds[: split.scored]])
        assert np.array_equal(np.sort(tested_rows), np.flatnonzero(is_test))


def list_sorted_cases():
    noise, classes, number = simulate_series(0, 16), ROWS * 5 // ROW_COUNT, ROWS % 100
    quarter, topic, drift = ROWS // 500, ROWS // 50, simulate_series(0.99, 16, seed=1)
    helix = np.c_[ROWS / 500, np.cos(ROWS / 30), np.sin(ROWS / 30)] @ embed_levels(np.arange(3))
    return {
        "by class": (noise + embed_levels(classes), {"y": classes}, {}),
        "by class with no noise": (embed_levels(classes), {"y": classes}, {}),
        "by number": (0.1 * noise + helix, {"y": ROWS / 7}, {}),
        "by class and unnamed file": (noise + embed_levels(quarter), {"y": quarter // 2}, {}),
        "by group": (noise + embed_levels(topic), {"y": topic >= 20}, {"group": topic}),
        "by another column": (noise + embed_levels(topic), {"y": topic >= 20, "topic": topic.astype(str)}, {}),
        "by template and number": (noise + embed_levels(number) + embed_levels(quarter, 2), {"y": number / 7}, {}),
        "by class and similar templates": (0.3 * noise + simulate_series(0.9, 16, 50)[ROWS % 50], {"y": topic / 7}, {}),
        "by template, with classes in rotation": (drift, {"y": ROWS % 12}, {"group": ROWS // 12}),
        "by pair": (drift, {"y": ROWS % 2}, {"group": ROWS // 2}),
        "dependent rows and independent label": (drift, {"y": noise[:, 0] > 0}, {}),
    }


@pytest.mark.parametrize("name", list_sorted_cases())
def test_sorted_rows_keep_the_random_split(name):
    x, labels, options = list_sorted_cases()[name]
    dataset = load_dataset(x, labels, **options)
    assert dataset.split is dataset.random_split and not dataset.split.gap


def test_every_class_of_sorted_dependent_rows_is_trained_on_and_tested():
    classes = ROWS // 40
    split = load_dataset(simulate_series(0.5, 16) + embed_levels(classes), {"y": [f"c{k}" for k in classes]}).split
    assert split.gap and all(len(set(classes[rows])) == 50 for rows in (split.folds[0].train, split.folds[0].test))


def test_periodic_label_keeps_every_value_in_the_training_rows():
    """Five intervals of five gaps equal one period, so a fixed rotation would always hold out the same values."""
    split = make_block_split(make_split(ROWS, [], None, 0), 10, [], None, 0)
    assert all(len(set(fold.train % 250)) == 250 for fold in split.folds)


def test_independent_labels_skip_activation_pass(monkeypatch):
    x, reads, read_blocks = simulate_series(0.99, 4), [], Activations.blocks
    monkeypatch.setattr(Activations, "blocks", lambda *arguments: reads.append(1) or read_blocks(*arguments))
    labels = {"y": np.random.default_rng(1).integers(2, size=ROW_COUNT)}
    folds = load_dataset(x, labels).split
    read_count = len(reads)
    load_dataset(x, labels, folds=folds)
    assert len(reads) == 2 * read_count


def test_independent_label_keeps_random_split_beside_autocorrelated_label():
    x, is_on = simulate_series(0.99, 8), np.random.default_rng(1).integers(2, size=ROW_COUNT)
    x[:, 1] += 8 * is_on
    slow, independent = sp.explain({"site": x}, {"slow": x[:, 0], "independent": is_on})
    assert slow.evidence.serial_blocks.gap > 50 and independent.evidence.serial_blocks is None
    assert slow.shape == independent.shape == "linear"


def test_given_folds_are_reused_with_their_gap():
    series = simulate_series(0.9, 9)
    first = load_dataset(series[:, 1:], {"y": series[:, 0]})
    second = load_dataset(simulate_series(0, 8, seed=1), {"y": series[:, 0]}, folds=first.split, seed=3)
    assert second.split is first.split and second.partition_by_split() == [second]


def test_discover_finds_nothing_in_autoregressive_noise():
    discovery = sp.discover(simulate_series(0.99, 256, 1000))
    assert not discovery.variables and not discovery.structures and discovery.searches[0].gap > 50
    assert "contiguous blocks" in discovery.to_json()


@pytest.mark.parametrize("is_sorted", [False, True])
def test_discover_finds_a_variable_in_dependent_or_sorted_rows(is_sorted):
    is_on = ROWS // 50 % 2 if is_sorted else np.random.default_rng(1).integers(2, size=ROW_COUNT)
    x = simulate_series(0 if is_sorted else 0.9, 6) + 8 * is_on[:, None] * np.eye(6)[: 1 + 3 * is_sorted].sum(0)
    discovery = sp.discover(x, {"is_on": is_on})
    assert [variable.match.column for variable in discovery] == ["is_on"]
    assert (discovery.searches[0].gap is None) == is_sorted
