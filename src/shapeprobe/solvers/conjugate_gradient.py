"""Logistic regression by preconditioned conjugate gradients, for a small batch of problems.

The logits are cached, so a step makes two passes over the rows regardless of the number of line search iterations. On
small sites the run time is dominated by the number of tensor operations, so they are fused where possible.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from shapeprobe.core.numerics import MAX_MEMORY_BOUND_VECTORS, apply_linear
from shapeprobe.solvers.preconditioner import LowRankPreconditioner
from shapeprobe.solvers.target import Target

_MAX_LINE_SEARCH_STEPS = 12
# A line search stops when the directional derivative falls to this fraction of its initial value.
_SLOPE_RATIO_TOLERANCE = 0.15
# Keeps denormal numbers, which are very slow, out of the products.
_MIN_LOGIT = -30.0
_MIN_DENOMINATOR = 1e-30
# A directional derivative below this is rounding error and does not trigger further line search steps.
_SLOPE_EPSILON = 1e-12


class LogisticSolution(NamedTuple):
    weights: Tensor  # [problems, outputs, width + 1], intercept last
    logits: Tensor  # [problems, outputs, rows]
    converged: bool


def _compute_dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2), keepdim=True)


class _LogisticLoss:
    """Weighted binary log loss. ``update_derivatives`` caches its gradient and Hessian diagonal in the logits."""

    def __init__(self, targets: list[Target]) -> None:
        self.weights = torch.stack([target.weights for target in targets])[:, None]
        self.signs = 1 - 2 * torch.stack([target.encoded.T for target in targets])
        self.signed_weights = self.signs * self.weights

    def update_derivatives(self, logits: Tensor) -> None:
        error_probability = (logits * self.signs).clamp_min_(_MIN_LOGIT).sigmoid_()
        self.errors = error_probability * self.signed_weights
        self.curvatures = error_probability.addcmul_(error_probability, error_probability, value=-1).mul_(self.weights)

    def compute_curvature(self, change: Tensor) -> Tensor:
        return _compute_dot(self.curvatures * change, change)

    def compute_loss(self, logits: Tensor) -> Tensor:
        return _compute_dot(softplus((logits * self.signs).clamp_min_(_MIN_LOGIT)), self.weights)


class _SoftmaxLoss:
    """Weighted multiclass cross-entropy, with the interface of ``_LogisticLoss``."""

    def __init__(self, targets: list[Target]) -> None:
        self.weights = torch.stack([target.weights for target in targets])[:, None]
        self.labels = torch.stack([target.encoded.T for target in targets])

    def update_derivatives(self, logits: Tensor) -> None:
        self.probabilities = logits.log_softmax(1).clamp_min_(_MIN_LOGIT).exp_()
        # The true class's gradient is minus the sum of the others, which avoids the cancellation in 1 − p.
        weighted_errors = torch.addcmul(self.probabilities, self.probabilities, self.labels, value=-1).mul_(
            self.weights
        )
        self.errors = weighted_errors.addcmul_(self.labels, weighted_errors.sum(1, keepdim=True), value=-1)
        self.curvatures = torch.addcmul(self.probabilities, self.probabilities, self.probabilities, value=-1).mul_(
            self.weights
        )

    def compute_curvature(self, change: Tensor) -> Tensor:
        centred = change - (self.probabilities * change).sum(1, keepdim=True)
        return _compute_dot(centred.square_().mul_(self.probabilities), self.weights)

    def compute_loss(self, logits: Tensor) -> Tensor:
        return -_compute_dot(logits.log_softmax(1) * self.labels, self.weights)


def solve_conjugate_gradient(
    preconditioner: LowRankPreconditioner,
    targets: list[Target],
    strengths: Tensor,
    start: Tensor | None,
    tolerance: float,
    steps: int,
) -> LogisticSolution:
    """Minimise ``Σᵢ weightᵢ · lossᵢ + ½ strength · ‖w‖²`` for ``targets`` with the same class count.

    As in scikit-learn, a problem has converged when no gradient component exceeds ``tolerance``. Along the
    preconditioner's axes, where curvature is high, it suffices that a step reduces the loss by less than ``tolerance /
    10``. On separable data all gradients are small, so the reduction must also be small relative to the objective.
    """
    z, axes = preconditioner.z, preconditioner.axes
    columns, axes_transposed = z.T, axes.T
    # For a few vectors ``apply_linear`` is no faster, and its dispatch check takes as long as the product.
    product = (
        torch.nn.functional.linear
        if len(targets) * targets[0].output_count <= MAX_MEMORY_BOUND_VECTORS
        else apply_linear
    )
    loss = _LogisticLoss(targets) if targets[0].binary else _SoftmaxLoss(targets)
    strengths = strengths.view(-1, 1, 1)
    penalty, axis_penalty = strengths.repeat(1, 1, z.shape[1]), strengths.repeat(1, 1, len(axes))
    penalty[..., -1] = axis_penalty[..., -1] = 0
    size = (len(targets), targets[0].output_count)
    weights = z.new_zeros(*size, z.shape[1]) if start is None else start.clone()
    logits = z.new_zeros(*size, len(z)) if start is None else apply_linear(weights, z)
    loss.update_derivatives(logits)
    is_full_rank = math.isinf(preconditioner.residual_variance)
    min_strength = float(strengths.min())
    # With a weak penalty, a small gradient still allows a loss reduction of up to gradient² / (2 · strength).
    gradient_tolerance = max(
        min(tolerance * min(1.0, 1.5 * preconditioner.typical_magnitude), math.sqrt(20 * min_strength * tolerance)),
        1e-7,
    )
    # The lowest-variance axes are inaccurate, which matters unless the penalty dominates their curvature.
    axes_reliable = min_strength > 1e-8 * float(preconditioner.variance.max())
    direction = previous_gradient = None
    for _ in range(steps):
        penalty_gradient = penalty * weights
        gradient = product(loss.errors, columns).add_(penalty_gradient)

        # Approximate the Hessian as mean curvature × the preconditioner's second moments + penalty.
        curvature = loss.curvatures.sum(2, keepdim=True).add_(1e-12)
        projected = gradient @ axes_transposed
        step = (projected / torch.addcmul(axis_penalty, curvature, preconditioner.variance)) @ axes
        if not is_full_rank:
            residual_gradient = gradient - projected @ axes
            step.addcdiv_(residual_gradient, torch.add(strengths, curvature, alpha=preconditioner.residual_variance))

        if direction is None or previous_gradient is None:
            direction = step
        else:
            # The Hestenes–Stiefel update, which tolerates a variable preconditioner.
            change = previous_gradient.sub_(gradient)
            beta = (
                _compute_dot(step, change)
                .div_(_compute_dot(direction, change).clamp_min_(_MIN_DENOMINATOR))
                .clamp_max_(0)
            )
            direction = step.addcmul_(beta, direction, value=-1)
        previous_gradient = gradient

        slope = _compute_dot(gradient, direction)
        step_length, logits = _search_line(
            loss, logits, product(direction, z), slope, penalty_gradient, penalty, direction
        )
        weights.addcmul_(step_length, direction, value=-1)

        reduction = step_length.mul_(slope).mul_(0.5)
        if float(reduction.max()) <= 3 * tolerance:
            # The loss reduction is uninformative about low-variance directions outside the preconditioner's axes.
            is_stalled = reduction <= 0.1 * tolerance * axes_reliable
            converged = (
                is_stalled if is_full_rank else is_stalled & _is_stationary(residual_gradient, gradient_tolerance)
            ) | _is_stationary(gradient, gradient_tolerance)
            if converged.all():
                objective = loss.compute_loss(logits) + 0.5 * _compute_dot(penalty * weights, weights)
                converged = reduction <= max(50 * tolerance, 1e-6) * objective
                if converged.all():
                    return LogisticSolution(weights, logits, True)
    return LogisticSolution(weights, logits, False)


def _is_stationary(gradient: Tensor, gradient_tolerance: float) -> Tensor:
    return gradient.abs().amax((1, 2), keepdim=True) <= gradient_tolerance


def _search_line(
    loss: _LogisticLoss | _SoftmaxLoss,
    logits: Tensor,
    change: Tensor,
    slope: Tensor,
    penalty_gradient: Tensor,
    penalty: Tensor,
    direction: Tensor,
) -> tuple[Tensor, Tensor]:
    """Find the step length along ``-direction`` by bracketed Newton iteration.

    Return it with the new logits, at which the derivatives of ``loss`` are left cached.
    """
    penalty_slope, penalty_curvature = (
        _compute_dot(penalty_gradient, direction),
        _compute_dot(penalty * direction, direction).add_(_MIN_DENOMINATOR),
    )
    step_length = slope / loss.compute_curvature(change).add_(penalty_curvature)
    bracket = None
    for attempt in range(_MAX_LINE_SEARCH_STEPS):
        new_logits = torch.addcmul(logits, step_length, change, value=-1)
        loss.update_derivatives(new_logits)
        new_slope = (
            _compute_dot(loss.errors, change).add_(penalty_slope).addcmul_(step_length, penalty_curvature, value=-1)
        )
        slope_ratio = new_slope / (slope + _SLOPE_EPSILON)
        if not float(slope_ratio.abs().max()) > _SLOPE_RATIO_TOLERANCE or attempt == _MAX_LINE_SEARCH_STEPS - 1:
            break
        undershoots = slope_ratio > 0
        low, high = bracket or (torch.zeros_like(step_length), step_length * 1e6)
        low, high = bracket = torch.where(undershoots, step_length, low), torch.where(undershoots, high, step_length)
        newton = torch.addcdiv(step_length, new_slope, loss.compute_curvature(change).add_(penalty_curvature))
        step_length = torch.where((newton - low) * (high - newton) >= 0, newton, (low + high) / 2)
    return step_length, new_logits
