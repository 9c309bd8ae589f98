import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler

import shapeprobe as sp
from shapeprobe.solvers import standardised
from shapeprobe.solvers.row_identity import compute_duplicate_ids, compute_row_ids


def make_activations(rows, width, seed=0):
    """Return activations with a power-law spectrum and three large offset units, and three noisy linear scores."""
    rng = np.random.default_rng(seed)
    latent = rng.standard_normal((rows, width)) / np.sqrt(np.arange(1, width + 1))
    x = latent @ np.linalg.qr(rng.standard_normal((width, width)))[0]
    x[:, :3] = 100 * x[:, :3] + 1000
    return x.astype(np.float32), latent @ rng.standard_normal((width, 3)) + 0.5 * rng.standard_normal((rows, 3))


@pytest.fixture
def force_solver(monkeypatch):
    def select_solver(solver):
        monkeypatch.undo()
        monkeypatch.setattr(standardised, "estimate_step_budget", lambda *_, **__: 1000 * (solver == "preconditioned"))
        if solver == "preconditioned":
            monkeypatch.setattr(
                standardised, "_fit_whitened", lambda *_: pytest.fail("conjugate gradients did not converge")
            )

    return select_solver


def compute_relative_gap(x, y, C, **options):
    """Return the relative gap between the objective that ``LinearProbe`` reaches and scikit-learn's minimum."""
    scaler = StandardScaler().fit(x.astype(float))
    standard = scaler.transform(x.astype(float))
    best = LogisticRegression(alpha=1 / C, tol=1e-10, solver="newton-cholesky").fit(standard, y)
    actual = sp.LinearProbe(C=C, **options).fit(x, y)
    result = C * log_loss(y, actual.predict_proba(x), normalize=False) + np.sum((actual.coef_ * scaler.scale_) ** 2) / 2
    return result / (C * log_loss(y, best.predict_proba(standard), normalize=False) + np.sum(best.coef_**2) / 2) - 1


@pytest.mark.parametrize("solver", ["preconditioned", "whitened"])
@pytest.mark.parametrize(("rows", "width"), [(500, 30), (500, 150), (80, 150)])
@pytest.mark.parametrize("C", [0.01, 1.0, 100.0])
def test_each_solver_reaches_scikit_learn_minimum(force_solver, solver, rows, width, C):
    force_solver(solver)
    x, scores = make_activations(rows, width)
    for y in (scores[:, 0] > 2, scores.argmax(1)):
        assert abs(compute_relative_gap(x, y, C, tol=1e-6)) < 3e-4
        assert abs(compute_relative_gap(x, y, C)) < 0.03


@pytest.mark.parametrize("width", [20, 200])
def test_low_variance_direction_outside_preconditioner_is_fitted(force_solver, width):
    force_solver("preconditioned")
    x, _ = make_activations(1500, width)
    low_variance_feature = np.random.default_rng(1).standard_normal(len(x))
    x[:, -1] = x[:, -2] + 3e-3 * x[:, -2].std() * low_variance_feature
    assert abs(compute_relative_gap(x, low_variance_feature > 0, 1e4)) < 5e-3


@pytest.mark.parametrize("distribution", ["outlier rows", "sparse units", "few distinct rows", "constant"])
def test_inaccurate_preconditioner_does_not_change_minimum(force_solver, distribution):
    force_solver("preconditioned")
    x, scores = make_activations(600, 150)
    x -= x.mean(0)
    if distribution == "outlier rows":
        x[::33] *= 100
    elif distribution == "sparse units":
        x *= np.random.default_rng(0).random(x.shape) < 0.005
    else:
        x = x[np.arange(len(x)) % (5 if distribution == "few distinct rows" else 1)]
    assert abs(compute_relative_gap(x, scores[:, 0] > 1, 1.0)) < 5e-3


@pytest.mark.parametrize("solver", ["preconditioned", "whitened"])
def test_tuning_is_robust_to_outlier_rows(force_solver, solver):
    force_solver(solver)
    x, scores = make_activations(3000, 200)
    x, y = x - x.mean(0), scores[:, 0] > 0
    clean = sp.LinearProbe().fit(x[:1500], y[:1500]).score(x[1500:], y[1500:])
    x[::33] *= 100
    assert sp.LinearProbe().fit(x[:1500], y[:1500]).score(x[1500:], y[1500:]) > clean - 0.025


def test_both_solvers_select_same_penalties_and_refit_on_all_rows(force_solver):
    x, scores = make_activations(500, 150)
    y = np.stack([scores[:, 0] > 0, scores.argmax(1), np.arange(len(x)) % 2, x[:, 5] > 0], 1)
    force_solver("whitened")
    expected = sp.LinearProbe().fit(x, y).C_
    force_solver("preconditioned")
    probe = sp.LinearProbe(tol=1e-7).fit(x, y)
    np.testing.assert_allclose(probe.C_[:3], expected[:3], rtol=1e-4)
    for column, C, result in zip(y.T, probe.C_, probe.predict_proba(x), strict=True):
        np.testing.assert_allclose(result, sp.LinearProbe(C=C, tol=1e-7).fit(x, column).predict_proba(x), atol=5e-3)


def test_batching_preserves_column_order(force_solver, monkeypatch):
    force_solver("preconditioned")
    x, scores = make_activations(200, 40)
    y = np.column_stack([scores[:, 0] > 0, scores.argmax(1), scores[:, 1:] > 0])
    single_batch = sp.LinearProbe(C=0.1, tol=1e-7).fit(x, y)
    monkeypatch.setattr(standardised, "_LOGITS_PER_BATCH", 1)
    np.testing.assert_allclose(sp.LinearProbe(C=0.1, tol=1e-7).fit(x, y).coef_, single_batch.coef_, atol=0.02)


def test_exhausted_step_budget_falls_back_to_whitening(monkeypatch):
    monkeypatch.setattr(standardised, "estimate_step_budget", lambda *_, **__: 2)
    x, scores = make_activations(300, 100)
    assert abs(compute_relative_gap(x, scores[:, 0] > 0, 1.0)) < 5e-3


def test_whitening_is_selected_only_for_many_concepts():
    assert standardised.estimate_step_budget(3000, 4096, 1, tuned=False) > 0
    assert standardised.estimate_step_budget(20_000, 512, 500, tuned=False) == 0


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_float32_rows_are_still_checked_for_missing_values(value):
    x, scores = make_activations(50, 10)
    x[7, 3] = value
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        sp.LinearProbe(C=1.0).fit(x, scores[:, 0] > 0)


def test_fit_does_not_mutate_input():
    x, scores = make_activations(100, 200)
    before = x.copy()
    sp.LinearProbe().fit(x, scores[:, 0] > 0)
    np.testing.assert_array_equal(x, before)


def test_duplicate_ids_match_row_ids_grouping():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(60, 64, generator=generator) * (torch.rand(60, 64, generator=generator) < 0.1)
    x = x[torch.randint(60, (150,), generator=generator)]
    x[::2] += 0.0
    actual, full = compute_duplicate_ids(x), compute_row_ids([[x]])
    np.testing.assert_array_equal(actual[:, None] == actual, full[:, None] == full)
