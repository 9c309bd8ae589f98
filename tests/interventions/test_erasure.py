import numpy as np
import pandas as pd
import pytest
import torch
from conftest import generate_ring_data
from scipy.linalg import sqrtm
from sklearn.linear_model import LinearRegression, LogisticRegression

import shapeprobe as sp
from shapeprobe.solvers.erasure import fit_leace, fit_orthogonal_eraser


def make_mixed_data(row_count, width, seed=0):
    """Activations with correlated units, and two label columns that they encode."""
    rng = np.random.default_rng(seed)
    labels = rng.standard_normal((row_count, 2))
    x = rng.standard_normal((row_count, width)) + labels @ rng.standard_normal((2, width))
    return x @ rng.standard_normal((width, width)) + 5, labels


def compute_cross_covariance(x, labels):
    return (labels - labels.mean(0)).T @ np.asarray(x) / len(labels)


def test_leace_equals_the_closed_form_of_its_paper():
    x, labels = make_mixed_data(300, 6)
    whiten = np.linalg.inv(sqrtm(np.cov(x.T)))
    whitened = whiten @ compute_cross_covariance(x, labels).T
    expected = x - (x - x.mean(0)) @ (np.linalg.inv(whiten) @ whitened @ np.linalg.pinv(whitened) @ whiten).T
    np.testing.assert_allclose(fit_leace(torch.tensor(x), torch.tensor(labels))(torch.tensor(x)), expected, atol=1e-3)


@pytest.mark.parametrize(("row_count", "width", "scale"), [(300, 6, 1.0), (20, 50, 1.0), (300, 6, 1e-12)])
def test_leace_removes_the_covariance_with_the_least_squared_change(row_count, width, scale):
    x, labels = (torch.tensor(values) for values in make_mixed_data(row_count, width))
    x = torch.cat([x, x[:, :1], torch.ones(row_count, 1)], 1) * scale
    redundant_labels = torch.cat([labels * torch.tensor([1e6, 1e-6]), labels[:, :1]], 1)
    erased, projected = (fit(x, redundant_labels)(x) for fit in (fit_leace, fit_orthogonal_eraser))
    for result in (erased, projected):
        assert np.abs(compute_cross_covariance(result, labels.numpy())).max() < 1e-8 * scale
    assert ((erased - x).square().sum(0) <= 1.0001 * (projected - x).square().sum(0) + 1e-20 * scale**2).all()


@pytest.mark.parametrize("convert", [np.asarray, torch.tensor, pd.DataFrame, np.ndarray.tolist])
def test_every_column_of_a_label_matrix_is_erased(convert):
    x, labels = make_mixed_data(100, 6)
    assert np.abs(compute_cross_covariance(sp.eraser(x, convert(labels))(x), labels)).max() < 1e-5


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.eye(9), {}, r"labels has shape \(9, 9\)"),
        (np.full((100, 2), "a"), {}, "labels is a matrix"),
        (np.full((100, 2), np.nan), {}, "labels is a matrix"),
        (np.eye(100, 2), {"method": "shape"}, "method='shape' needs"),
        (np.arange(100) % 2, {"confounds": {"topic": [0, 1]}}, r"confounds\['topic'\] has shape"),
        (np.arange(100) % 2, {"confounds": np.zeros(100)}, "confounds must be"),
    ],
)
def test_errors_name_invalid_labels_and_confounds(labels, options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.eraser(make_mixed_data(100, 6)[0], labels, **options)


@pytest.mark.parametrize("method", ["leace", "project"])
def test_erasure_preserves_a_confound_that_is_held_fixed(method):
    rng = np.random.default_rng(0)
    cause = rng.integers(2, size=600)
    concept = np.where(rng.random(600) < 0.8, cause, 1 - cause)
    x = 0.2 * rng.standard_normal((600, 4)) + np.c_[cause, concept] @ (2 * np.eye(2, 4))
    adjusted, unadjusted = (
        LinearRegression()
        .fit(np.c_[cause, concept], sp.eraser(x, concept, method=method, confounds=confounds)(x))
        .coef_
        for confounds in ({"cause": cause}, None)
    )
    assert np.abs(adjusted[:, 1]).max() < 1e-4 and adjusted[0, 0] == pytest.approx(2, abs=0.1)
    assert abs(unadjusted[0, 1]) > 0.5


@pytest.mark.parametrize("method", ["leace", "project"])
def test_logistic_regression_has_zero_weights_after_erasure(method):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1500)
    x = (rng.standard_normal((1500, 8)) + 3 * np.eye(8)[y]) @ rng.standard_normal((8, 8))
    erased = sp.eraser(x, y, method=method)(x).numpy()
    assert LogisticRegression(max_iter=1000).fit(x, y).score(x, y) > 0.9
    assert np.abs(LogisticRegression(tol=1e-10, max_iter=2000).fit(erased - erased.mean(0), y).coef_).max() < 1e-3


def test_auto_erasure_uses_the_shape_when_class_means_coincide():
    x, labels = generate_ring_data(copy=False)
    assert "can do nothing" in sp.eraser(x, labels["outer"], method="leace").note
    remove = sp.eraser(x, labels["outer"])
    noisy_erased = remove(x).numpy() + 0.03 * np.random.default_rng(0).standard_normal(x.shape)
    accuracies = {cell["concept"]: cell["mlp_accuracy"] for cell in sp.scan({"s": noisy_erased}, labels).cells}
    assert remove.method == "shape" and accuracies["outer"] < 0.6 and accuracies["east"] > 0.95
