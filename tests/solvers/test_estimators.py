import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge, RidgeCV
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import shapeprobe as sp
from shapeprobe.core.numerics import apply_linear
from shapeprobe.solvers.scores import compute_auroc, compute_score_interval, estimate_mean
from shapeprobe.solvers.target import Target


def make_correlated_data(rows=600, width=20, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, width)) @ (np.eye(width) + 0.3 * rng.standard_normal((width, width))) + 5
    return x, (x - 5) @ rng.standard_normal((width, 3)) / 3 + rng.standard_normal((rows, 3))


def make_target(labels):
    return Target(
        "y", torch.as_tensor(labels), torch.ones(len(labels), dtype=torch.bool), tuple(map(str, np.unique(labels)))
    )


@pytest.mark.parametrize("C", [0.01, 1.0, 1e4])
@pytest.mark.parametrize(("rows", "width"), [(600, 20), (60, 200)])
def test_logistic_probabilities_match_scikit_learn(C, rows, width):
    x, scores = make_correlated_data(rows, width)
    labels = np.stack([scores[:, 0] > 0, scores.argmax(1), scores[:, 1] > 1], 1).astype(int)
    actual = sp.LinearProbe(C=C, tol=1e-7).fit(x, labels)
    standard = StandardScaler().fit_transform(x)
    for column, result in zip(labels.T, actual.predict_proba(x), strict=True):
        expected = LogisticRegression(alpha=1 / C, tol=1e-10, max_iter=5000).fit(standard, column)
        np.testing.assert_allclose(result, expected.predict_proba(standard), atol=5e-3)
    assert actual.converged_


def test_class_weights_match_scikit_learn():
    x, scores = make_correlated_data()
    y, weights = scores.argmax(1), {0: 5.0, 2: 0.5}
    standard = StandardScaler().fit_transform(x)
    expected = LogisticRegression(alpha=50, class_weight=weights, tol=1e-10).fit(standard, y).predict_proba(standard)
    actual = sp.LinearProbe(C=0.02, class_weight=weights, tol=1e-7).fit(x, y).predict_proba(x)
    np.testing.assert_allclose(actual, expected, atol=5e-3)


def test_coefficients_are_in_the_units_of_x():
    x, scores = make_correlated_data()
    probe = sp.LinearProbe(C=1.0).fit(x, np.where(scores[:, 0] > 0, "yes", "no"))
    np.testing.assert_allclose(probe.decision_function(x), x @ probe.coef_[0] + probe.intercept_[0], atol=1e-3)
    assert set(probe.predict(x)) == {"yes", "no"}


def test_predictions_are_invariant_to_scaled_constant_and_duplicate_units():
    x, scores = make_correlated_data()
    transformed = np.column_stack([x * np.r_[1e4, np.ones(19)], np.full(len(x), 3.0), np.zeros(len(x))])
    reference, scaled = (sp.LinearProbe(C=1.0, tol=1e-7).fit(rows, scores[:, 0] > 0) for rows in (x, transformed))
    np.testing.assert_allclose(reference.decision_function(x), scaled.decision_function(transformed), atol=0.02)
    doubled = sp.LinearProbe().fit(np.hstack([x, x]), scores[:, 0] > 0)
    assert doubled.converged_ and (doubled.predict(np.hstack([x, x])) == reference.predict(x)).mean() > 0.95


def test_tuning_penalises_noise_more_than_signal():
    x, _ = make_correlated_data()
    probe = sp.LinearProbe().fit(x, np.stack([x[:, 0] > 5, np.arange(len(x)) % 2], 1))
    assert probe.C_[0] > 100 * probe.C_[1]


def test_failure_to_converge_is_reported(monkeypatch):
    monkeypatch.setattr("shapeprobe.solvers.logistic.MAX_STEPS", 2)
    x, scores = make_correlated_data()
    with pytest.warns(RuntimeWarning, match="did not converge"):
        assert not sp.LinearProbe(C=100.0).fit(x, scores[:, 0] > 0).converged_


@pytest.mark.parametrize(("rows", "width"), [(600, 20), (60, 200)])
def test_ridge_matches_scikit_learn_with_and_without_tuning(rows, width):
    x, y = make_correlated_data(rows, width)
    standard = StandardScaler().fit_transform(x)
    np.testing.assert_allclose(
        sp.RidgeProbe(3.0).fit(x, y).predict(x), Ridge(3.0).fit(standard, y).predict(standard), atol=1e-3
    )
    tuned = RidgeCV(sp.RidgeProbe.ALPHAS, alpha_per_target=True).fit(standard, y)
    np.testing.assert_allclose(sp.RidgeProbe().fit(x, y).predict(x), tuned.predict(standard), atol=0.02)


def test_mean_difference_is_the_difference_of_means():
    x, scores = make_correlated_data()
    y = scores[:, 0] > 0
    np.testing.assert_allclose(sp.MeanDifferenceProbe().fit(x, y).coef_[0], x[y].mean(0) - x[~y].mean(0), atol=1e-4)


@pytest.mark.parametrize("shared", [False, True])
def test_mlp_probe_fits_xor_and_linear_probe_does_not(shared):
    x = np.random.default_rng(0).standard_normal((2000, 6))
    y = np.stack([x[:, 0] * x[:, 1] > 0, x[:, 0] * x[:, 2] > 0], 1)
    assert sp.MLPProbe(shared=shared).fit(x[:1500], y[:1500]).score(x[1500:], y[1500:]) > 0.93
    assert sp.LinearProbe().fit(x[:1500], y[:1500]).score(x[1500:], y[1500:]) < 0.6


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("probe", [sp.LinearProbe(C=1.0), sp.RidgeProbe(1.0)])
def test_probe_passes_scikit_learn_estimator_checks(probe):
    rounding = dict.fromkeys(["check_methods_subset_invariance", "check_methods_sample_order_invariance"], "float32")
    check_estimator(probe, expected_failed_checks=rounding)


def test_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    labels = (rng.random(500) < 0.2).astype(int)
    logits = torch.tensor(rng.standard_normal(500) + labels).round(decimals=1).float()[:, None]
    assert make_target(labels).score(logits) == pytest.approx(
        balanced_accuracy_score(labels, logits[:, 0] > 0), abs=1e-6
    )
    assert compute_auroc(logits, make_target(labels)) == pytest.approx(roc_auc_score(labels, logits[:, 0]))


@pytest.mark.parametrize("copies", [1, 8])
def test_interval_has_nominal_coverage_with_grouped_rows(copies):
    rng, covered = np.random.default_rng(0), 0
    groups = torch.arange(200).repeat_interleave(copies)
    for _ in range(600):
        labels, is_correct = (rng.random(200) < 0.3).astype(int), rng.random(200) < 0.85
        logits = torch.tensor(np.where(is_correct, 1.0, -1.0) * (2 * labels - 1)).float()[groups, None]
        low, high = compute_score_interval(logits, make_target(labels[groups]), groups)
        covered += low <= 0.85 <= high
    assert 0.925 <= covered / 600 <= 0.975


def test_standard_error_agrees_with_a_bootstrap_of_groups():
    rng = np.random.default_rng(0)
    groups, labels = rng.integers(80, size=900), rng.integers(2, size=900)
    values = rng.standard_normal(80)[groups] + rng.standard_normal(900)
    draws = (np.bincount(rng.integers(80, size=80), minlength=80)[groups] for _ in range(2000))
    means = [np.mean([np.average(values[labels == k], weights=w[labels == k]) for k in (0, 1)]) for w in draws]
    result = estimate_mean(torch.tensor(values).float(), make_target(labels), torch.tensor(groups))
    assert result.error == pytest.approx(np.std(means), rel=0.08)


def test_apply_linear_matches_matmul():
    x, weight, bias = torch.randn(3, 200, 300), torch.randn(300, 400), torch.randn(400)
    torch.testing.assert_close(apply_linear(x, weight.T, bias), x @ weight + bias, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("probe_type", [sp.LinearProbe, sp.MLPProbe, sp.SequenceProbe])
def test_random_state_follows_scikit_learn_conventions(probe_type):
    x = np.random.default_rng(0).standard_normal((60, 2))
    labels = x[:, 0] > 0
    x[:, 0] += 6 * labels
    inputs = list(x[:, None]) if probe_type is sp.SequenceProbe else x
    global_state = np.random.get_state()[1].copy()
    assert probe_type(random_state=None).fit(inputs, labels).score(inputs, labels) > 0.9
    np.testing.assert_array_equal(np.random.get_state()[1], global_state)
    first, second = (probe_type(random_state=np.random.RandomState(1)).fit(inputs, labels) for _ in range(2))
    np.testing.assert_array_equal(first.decision_function(inputs), second.decision_function(inputs))
    with pytest.raises(sp.InputError, match=r"random_state must be .*, not -1"):
        probe_type(random_state=-1).fit(inputs, labels)
