"""The conditional test against closed forms."""

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score, r2_score

from shapeprobe.analysis.confounds.candidates import ConfoundCandidate
from shapeprobe.analysis.confounds.conditional import ConditionalTest
from shapeprobe.analysis.confounds.selection import select_confounds
from shapeprobe.analysis.confounds.weighting import compute_balancing_weights
from shapeprobe.core.policy import Policy
from shapeprobe.data.splits import Fold
from shapeprobe.solvers.target import Target


def make_target(values):
    values = torch.as_tensor(values)
    classes = () if values.is_floating_point() else tuple(map(str, range(int(values.max()) + 1)))
    return Target("label", values.float() if not classes else values, torch.ones(len(values), dtype=bool), classes)


def build_test(labels, predictions):
    rows = np.arange(len(labels))
    return ConditionalTest(
        make_target(labels), make_target(predictions).values, torch.tensor(rows), [Fold(rows, rows[:0], rows)]
    )


def draw_classes(generator, row_count, class_count, agreement):
    labels = generator.integers(class_count, size=row_count)
    return labels, np.where(
        generator.random(row_count) < agreement, labels, generator.integers(class_count, size=row_count)
    )


def predict_mixture(generator, labels, confound):
    return np.where(generator.random(len(labels)) < 0.6, labels, confound)


@pytest.mark.parametrize("class_count", [2, 5])
def test_adjusted_accuracy_equals_accuracy_under_independence(class_count):
    generator = np.random.default_rng(0)
    labels, confound = draw_classes(generator, 40_000, class_count, 0.8)
    adjusted = build_test(labels, predict_mixture(generator, labels, confound)).adjust_score(
        [ConfoundCandidate("c", confound)]
    )
    labels, confound = draw_classes(generator, 40_000, class_count, 0.0)
    expected = balanced_accuracy_score(labels, predict_mixture(generator, labels, confound))
    assert adjusted.accuracy == pytest.approx(expected, abs=0.015)


def test_adjusted_r2_equals_r2_under_independence():
    labels, independent, noise = np.random.default_rng(0).standard_normal((3, 40_000))
    confound = 0.8 * labels + 0.6 * independent
    test = build_test(labels, 0.5 * labels + 0.3 * confound + 0.2 * noise)
    expected = r2_score(labels, 0.5 * labels + 0.3 * independent + 0.2 * noise)
    assert test.adjust_score([ConfoundCandidate("c", confound, is_numeric=True)]).accuracy == pytest.approx(
        expected, abs=0.01
    )


def test_adjusted_interval_has_nominal_coverage():
    generator, covered = np.random.default_rng(1), []
    for _ in range(200):
        labels, confound = draw_classes(generator, 500, 2, 0.7)
        test = build_test(labels, predict_mixture(generator, labels, confound))
        low, high = test.adjust_score([ConfoundCandidate("c", confound)]).interval
        covered.append(low < 0.8 < high)
    assert 0.92 <= np.mean(covered) <= 0.99


def test_overlap_weights_remove_the_correlation():
    labels, confound = draw_classes(np.random.default_rng(0), 1000, 2, 0.8)
    weights = compute_balancing_weights(make_target(labels), [ConfoundCandidate("c", confound)], np.arange(1000))
    assert np.cov(labels, confound, aweights=weights)[0, 1] == pytest.approx(0, abs=1e-6)


def test_selection_separates_associated_determining_and_independent_variables():
    generator = np.random.default_rng(0)
    labels, topic = draw_classes(generator, 1000, 2, 0.5)
    candidates = [
        ConfoundCandidate("topic", topic),
        ConfoundCandidate("radius", (labels + generator.normal(0, 0.5, 1000)) * generator.choice([-1, 1], 1000), True),
        ConfoundCandidate("timestamp", 1e12 + 10 * labels + generator.random(1000), True),
        ConfoundCandidate("noise", generator.integers(200, size=1000)),
    ]
    selection = select_confounds(make_target(labels), candidates, torch.arange(1000), np.arange(1000), Policy())
    assert {candidate.name for candidate in selection.associated} == {"topic", "radius"}
    assert [candidate.name for candidate in selection.determining] == ["timestamp"]
