"""The solvers, called directly, reach the same solutions as SciPy does in float64."""

import numpy as np
import pytest
import torch
from scipy import linalg, optimize, special

from shapeprobe.solvers.conjugate_gradient import solve_conjugate_gradient
from shapeprobe.solvers.lbfgs import ObjectiveValue, minimize
from shapeprobe.solvers.logistic import DesignMatrix, solve_regression
from shapeprobe.solvers.preconditioner import LowRankPreconditioner
from shapeprobe.solvers.ridge import solve_least_squares
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis

ROW_COUNT, WIDTH = 300, 12
STRENGTHS = (0.1, 0.003)


def make_classification_data(class_count):
    """Return correlated activations, and one target with noisy and partly missing labels for each of ``STRENGTHS``."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((ROW_COUNT, WIDTH)) @ (np.eye(WIDTH) + 0.3 * rng.standard_normal((WIDTH, WIDTH)))
    targets = []
    for _ in STRENGTHS:
        logits = 0.4 * x @ rng.standard_normal((WIDTH, class_count)) + np.arange(class_count)
        labels = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        known = rng.random(ROW_COUNT) < 0.9
        targets.append(Target("y", torch.tensor(labels), torch.tensor(known), tuple(map(str, range(class_count)))))
    return torch.tensor(x).float(), targets


def assert_matches_scipy_logistic(weights, z, target, penalty):
    """Compare ``[outputs, width + 1]`` weights, intercept last, with SciPy's minimum of the penalised log loss."""
    design = np.column_stack([z.double().numpy(), np.ones(len(z))])
    penalty, row_weights = np.pad(penalty, (0, 1)), target.weights.double().numpy()
    one_hot = np.eye(len(target.classes))[target.values.numpy()]

    def evaluate_objective(flat):
        candidate = flat.reshape(weights.shape)
        logits = np.pad(design @ candidate.T, ((0, 0), (int(target.binary), 0)))
        log_probabilities = special.log_softmax(logits, 1)
        loss = -row_weights @ (one_hot * log_probabilities).sum(1) + 0.5 * (penalty * candidate**2).sum()
        errors = (np.exp(log_probabilities) - one_hot)[:, -len(candidate) :]
        return loss, (errors.T * row_weights @ design + penalty * candidate).ravel()

    result = optimize.minimize(evaluate_objective, np.zeros(weights.numel()), jac=True, method="BFGS", tol=1e-7)
    assert result.success
    actual, expected = weights.double().numpy(), result.x.reshape(weights.shape)
    assert evaluate_objective(actual.ravel())[0] == pytest.approx(result.fun, abs=1e-5)
    if not target.binary:
        # Softmax is invariant to a common shift of the unpenalised intercepts.
        actual, expected = actual - actual.mean(0), expected - expected.mean(0)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def test_lbfgs_matches_scipy_on_batch_of_rosenbrock_problems():
    starts = np.array([[-1.2, 1.0, 0.5], [2.0, 2.0, 2.0], [0.0, 0.0, 0.0]])

    def evaluate_objective(points):
        # The tolerance is relative to the loss, so the minimum must be positive.
        losses = torch.tensor([1 + optimize.rosen(point) for point in points.numpy()])
        gradients = torch.tensor(np.stack([optimize.rosen_der(point) for point in points.numpy()]))
        return ObjectiveValue(losses, gradients, torch.ones_like(points))

    result = minimize(evaluate_objective, torch.tensor(starts), steps=500, tolerance=1e-10)
    expected = [optimize.minimize(optimize.rosen, start, jac=optimize.rosen_der, tol=1e-10).x for start in starts]
    assert result.converged.all()
    np.testing.assert_allclose(result.x.numpy(), expected, atol=1e-3)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("rank", [3, WIDTH])
def test_conjugate_gradient_matches_scipy(class_count, rank):
    x, targets = make_classification_data(class_count)
    preconditioner = LowRankPreconditioner.fit(x, rank)
    solution = solve_conjugate_gradient(preconditioner, targets, torch.tensor(STRENGTHS), None, 1e-7, 500)
    assert solution.converged
    for weights, target, strength in zip(solution.weights, targets, STRENGTHS, strict=True):
        assert_matches_scipy_logistic(weights, preconditioner.z[:, :-1], target, np.full(WIDTH, strength))


@pytest.mark.parametrize("class_count", [2, 4])
def test_logistic_regression_matches_scipy(class_count):
    x, targets = make_classification_data(class_count)
    basis = WhiteningBasis.fit(x)
    z, penalties = basis(x), torch.tensor(STRENGTHS)[:, None] / basis.variance
    result = solve_regression(DesignMatrix(z), targets, penalties, None, 1e-7)
    assert result.converged.all()
    for weights, target, penalty in zip(result.x, targets, penalties.numpy(), strict=True):
        assert_matches_scipy_logistic(weights, z, target, penalty)


def test_weighted_least_squares_matches_scipy():
    rng = np.random.default_rng(0)
    x, row_weights = rng.standard_normal((ROW_COUNT, 4)), rng.random(ROW_COUNT)
    y = x @ rng.standard_normal((4, 2)) + 2 + rng.standard_normal((ROW_COUNT, 2))
    scale = np.sqrt(row_weights)[:, None]
    expected = linalg.lstsq(np.column_stack([x, np.ones(ROW_COUNT)]) * scale, y * scale)[0]
    actual = solve_least_squares(*(torch.tensor(array).float() for array in (x, y, row_weights)))
    # solve_least_squares adds a relative ridge penalty of 1e-4.
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-3)
