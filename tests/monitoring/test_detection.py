"""Detection intervals have nominal coverage, and sampling noise is not reported as a fault."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

from shapeprobe.monitoring.detection import ScoredRows, measure_operating_point, score_slices

MONITOR = SimpleNamespace(threshold=lambda: norm.ppf(0.95), interval=lambda: (0.03, 0.07))


def make_scored_rows(rng, count=240, copies=1):
    groups = np.arange(count) // copies
    return ScoredRows(1.5 * (groups % 2) + rng.normal(size=count)[groups], groups % 2 == 1, groups)


def test_auroc_matches_scikit_learn_with_ties():
    scored = make_scored_rows(np.random.default_rng(0))
    tied = ScoredRows(scored.scores.round(), scored.positive, scored.groups)
    assert tied.measure_auroc().value == pytest.approx(roc_auc_score(tied.positive, tied.scores))


@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_recall_at_a_rate_lies_on_the_roc_curve(rate):
    scored = make_scored_rows(np.random.default_rng(0))
    rates, recalls, _ = roc_curve(scored.positive, scored.scores, drop_intermediate=False)
    assert (
        measure_operating_point(SimpleNamespace(negatives=[]), scored, rate).roc_recall == recalls[rates <= rate].max()
    )


@pytest.mark.parametrize("copies", [1, 4])
def test_the_interval_covers_the_true_auroc(copies):
    rng, true_auroc = np.random.default_rng(0), norm.cdf(1.5 / 2**0.5)
    bounds = np.array([make_scored_rows(rng, copies=copies).measure_auroc().compute_interval() for _ in range(200)])
    assert 0.9 <= ((bounds[:, 0] < true_auroc) & (true_auroc < bounds[:, 1])).mean() <= 0.99


def test_slice_faults_are_detected_with_few_false_positives():
    rng, topics = np.random.default_rng(0), {str(topic): np.arange(480) // 80 == topic for topic in range(6)}
    null_runs = [score_slices(MONITOR, make_scored_rows(rng, 480), {"topic": topics}) for _ in range(30)]
    assert sum(any(part.fault for part in run) for run in null_runs) <= 3
    for transform, fault in (
        (np.negative, "inverts"),
        (rng.permutation, "fails"),
        (lambda scores: scores + 1.5, "false alarms"),
        (lambda scores: scores - 2, "misses"),
    ):
        scored = make_scored_rows(rng, 480)
        scored.scores[:80] = transform(scored.scores[:80])
        assert [part.fault for part in score_slices(MONITOR, scored, {"topic": topics})] == [fault, *[None] * 5]
