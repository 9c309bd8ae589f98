"""L-BFGS over a batch of independent problems, one objective call per step.

Each problem keeps its own history and step length, so a hard one does not slow the others' progress.
The two-loop recursion is written as two triangular solves (Byrd, Nocedal and Schnabel 1994).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular, vecdot

_HISTORY_SIZE = 8


class ObjectiveValue(NamedTuple):
    loss: Tensor  # [problems]
    gradient: Tensor  # [problems, parameters]
    preconditioner: Tensor  # an estimate of the inverse Hessian's diagonal


class MinimizeResult(NamedTuple):
    x: Tensor
    loss: Tensor
    converged: Tensor


def minimize(
    objective: Callable[[Tensor], ObjectiveValue], x: Tensor, *, steps: int, tolerance: float
) -> MinimizeResult:
    """Minimise ``objective`` from the ``[problems, parameters]`` initial values ``x``, for at most ``steps`` steps.

    A problem has converged when the predicted reduction of its loss is at most ``tolerance × loss``.
    """
    loss, gradient, preconditioner = objective(x)
    step_history = gradient_history = x.new_zeros(len(x), 0, x.shape[1])
    rate, scale = torch.ones_like(loss), torch.ones_like(loss)
    converged = torch.zeros_like(loss, dtype=torch.bool)
    for _ in range(steps):
        direction = _compute_direction(gradient, step_history, gradient_history, preconditioner * scale[:, None])
        slope = vecdot(direction, gradient)
        # A step below float32 resolution cannot make further progress.
        converged |= (slope.abs() <= tolerance * loss) | (rate < 1e-6)
        if converged.all():
            break
        step = direction * (rate * ~converged)[:, None]
        trial = objective(x + step)
        gradient_change = trial.gradient - gradient
        curvature = vecdot(step, gradient_change)
        accepted = (trial.loss <= loss + 1e-4 * rate * slope) & ~converged
        has_curvature = accepted & (curvature > 1e-7 * loss)
        scale = torch.where(
            has_curvature, curvature / vecdot(gradient_change * trial.preconditioner, gradient_change), scale
        )
        step_history = _append_history(step_history, step, has_curvature)
        gradient_history = _append_history(gradient_history, gradient_change, has_curvature)
        # An accepted step without positive curvature means that the loss is locally linear or concave: double the rate.
        rate = torch.where(has_curvature, 1.0, rate * torch.where(accepted, 2.0, 0.3))
        loss = torch.where(accepted, trial.loss, loss)
        x = torch.where(accepted[:, None], x + step, x)
        gradient = torch.where(accepted[:, None], trial.gradient, gradient)
        preconditioner = torch.where(accepted[:, None], trial.preconditioner, preconditioner)
    return MinimizeResult(x, loss, converged)


def _append_history(history: Tensor, entry: Tensor, has_curvature: Tensor) -> Tensor:
    return torch.cat([history[:, 1 - _HISTORY_SIZE :], torch.where(has_curvature[:, None], entry, 0)[:, None]], 1)


def _compute_direction(
    gradient: Tensor, step_history: Tensor, gradient_history: Tensor, preconditioner: Tensor
) -> Tensor:
    products = step_history @ gradient_history.mT
    curvatures = products.diagonal(dim1=1, dim2=2)
    curvatures.masked_fill_(curvatures == 0, 1)
    alpha = solve_triangular(products, vecdot(step_history, gradient[:, None])[..., None], upper=True)
    step = preconditioner * (gradient - (alpha.mT @ gradient_history)[:, 0])
    remainder = curvatures[..., None] * alpha - vecdot(gradient_history, step[:, None])[..., None]
    beta = solve_triangular(products.mT, remainder, upper=False)
    return -(step + (beta.mT @ step_history)[:, 0])
