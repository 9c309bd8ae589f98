import numpy as np
import pytest
import torch
from scipy import stats

from shapeprobe.geometry.distances import compute_squared_distances, remove_offsets
from shapeprobe.geometry.regression import ValueMeans


def make_means(y):
    y = torch.tensor(y)
    return ValueMeans(torch.arange(len(y)).double(), y - y.mean(0), torch.ones(len(y)).double())


def test_univariate_p_value_equals_regression_f_test():
    x, noise = np.random.default_rng(0).normal(size=(2, 40))
    y, column = 0.4 * x + noise, torch.tensor(x)[:, None]
    means, expected = make_means(y[:, None]), stats.linregress(x, y).pvalue
    assert float(means.null_fit.compute_gain(column[None]).p) == pytest.approx(expected)
    assert float(means.fit(column).compute_partial_p([[0]])) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("columns", [1, 2, 4])
def test_false_positive_rate_of_random_columns_is_at_most_alpha(columns):
    rng = np.random.default_rng(0)
    means = make_means(rng.normal(size=(60, 40)) * np.geomspace(1, 0.01, 40))
    p = (
        means.fit(torch.tensor(rng.normal(size=(60, 3))))
        .compute_gain(torch.tensor(rng.normal(size=(4000, 60, columns))))
        .p
    )
    assert 0.01 < (p < 0.05).double().mean() < 0.055


def test_u_centred_distances_of_irregular_simplex_are_zero():
    inner = torch.diag(torch.tensor([1.0, 2, 3, 5, 8]))
    assert remove_offsets(compute_squared_distances(inner)).abs().max() < 1e-5
