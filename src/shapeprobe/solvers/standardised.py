"""Logistic regression on standardised units, using the solver with the lower estimated cost.

A ``WhiteningBasis`` minimises the step count, but its cost is amortised only over many concepts. A
``LowRankPreconditioner`` costs as much as a few steps.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.solvers import logistic
from shapeprobe.solvers.conjugate_gradient import solve_conjugate_gradient
from shapeprobe.solvers.linear import (
    PATH_TOLERANCE,
    PENALTY_STRENGTHS,
    fit_linear,
    is_improving,
    iter_target_batches,
    tune_linear,
    warn_unconverged,
)
from shapeprobe.solvers.preconditioner import OUTLIER_NORM_RATIO, LowRankPreconditioner
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis

# Costs are counted in the multiply-adds of a large float32 product that would take as long.
_STEP_OVERHEAD = 8e6
_COST_PER_LOGIT = 700
_COST_PER_COPY = 400
_EIGH_COST_FACTOR = 20
# Reading the rows from memory takes as long as multiplying them by this many vectors.
_MEMORY_READ_COST = 12
# The solver holds about ten arrays of logits.
_LOGITS_PER_BATCH = 2_000_000


@dataclass(frozen=True, eq=False)
class StandardisedFit:
    """A fitted model with logits ``(x − mean) @ coef.T + offset``."""

    mean: Tensor
    coef: Tensor
    offset: Tensor
    strengths: list[float]
    converged: bool


def fit_standardised(
    x: Tensor, targets: list[Target], strengths: list[float] | None, val_mask: Tensor | None, tolerance: float
) -> StandardisedFit:
    """Minimise ``mean loss + ½ strength · ‖w‖²``. If ``strengths`` is ``None``, tune them on ``val_mask`` first."""
    outputs = sum(target.output_count for target in targets)
    if steps := estimate_step_budget(len(x), x.shape[1], outputs, tuned=strengths is None):
        with torch.inference_mode():
            fit = _fit_preconditioned(x, targets, strengths, val_mask, tolerance, min(steps, logistic.MAX_STEPS))
        if fit.converged:
            return fit
    return _fit_whitened(x, targets, strengths, val_mask, tolerance)


def _estimate_step_cost(row_count: int, width: int, outputs: int) -> float:
    return _STEP_OVERHEAD + row_count * (2 * width * (_MEMORY_READ_COST + outputs) + _COST_PER_LOGIT * outputs)


def estimate_step_budget(row_count: int, width: int, outputs: int, *, tuned: bool) -> int:
    """Return the step limit for conjugate gradients before falling back to whitening; 0 if whitening is cheaper."""
    rank = min(row_count, width)
    factorisation_cost = (row_count * width * (2 * rank + _COST_PER_COPY) + _EIGH_COST_FACTOR * rank**3) * (
        2 if tuned else 1
    )
    steps = 50 if tuned else 20
    whitened_cost = factorisation_cost + steps * (
        3 * _STEP_OVERHEAD + row_count * outputs * (2 * rank + 0.8 * _COST_PER_LOGIT)
    )
    break_even_steps = whitened_cost / _estimate_step_cost(row_count, width, outputs)
    return int(4 * break_even_steps) if break_even_steps > steps else 0


def _choose_preconditioner_rank(row_count: int, width: int, outputs: int) -> int:
    """Return a rank at which the preconditioner, whose cost is quadratic in it, costs about a few solver steps."""
    rank = int(math.sqrt(row_count * (1 + outputs / 6)))
    return width if 4 * rank >= width and row_count > width else min(rank, row_count, width)


def _exclude_outliers(val_mask: Tensor, norms: Tensor) -> Tensor:
    """Remove rows with outlier ``norms`` from ``val_mask``: one such misclassified row would dominate the loss."""
    return val_mask.masked_scatter(val_mask, norms <= OUTLIER_NORM_RATIO * norms.median())


def _fit_preconditioned(
    x: Tensor,
    targets: list[Target],
    strengths: list[float] | None,
    val_mask: Tensor | None,
    tolerance: float,
    steps: int,
) -> StandardisedFit:
    outputs = sum(target.output_count for target in targets)
    preconditioner = LowRankPreconditioner.fit(
        x, _choose_preconditioner_rank(len(x), x.shape[1], outputs * (1 if val_mask is None else 6))
    )
    best_strengths = list(strengths or [0.0] * len(targets))
    weights: dict[int, Tensor] = {}
    converged = True
    if val_mask is not None:
        val_mask = _exclude_outliers(val_mask, torch.linalg.vector_norm(preconditioner.z[val_mask], dim=1))
    for indices in iter_target_batches(targets, _LOGITS_PER_BATCH):
        batch, start = [targets[i] for i in indices], None
        if val_mask is not None:
            tuned, start = _tune_penalties(preconditioner, batch, val_mask, steps)
            for i, strength in zip(indices, tuned, strict=True):
                best_strengths[i] = strength
        result = solve_conjugate_gradient(
            preconditioner, batch, x.new_tensor([best_strengths[i] for i in indices]), start, tolerance, steps
        )
        weights.update(zip(indices, result.weights, strict=True))
        converged &= result.converged
    stacked = torch.cat([weights[i] for i in range(len(targets))])
    return StandardisedFit(
        preconditioner.mean, stacked[:, :-1] * preconditioner.inverse_std, stacked[:, -1], best_strengths, converged
    )


def _tune_penalties(
    preconditioner: LowRankPreconditioner, targets: list[Target], val_mask: Tensor, steps: int
) -> tuple[list[float], Tensor]:
    """Follow the regularisation path of ``tune_linear``, fitting several penalties at once where that is cheap."""
    rows, width = preconditioner.z.shape
    train_targets, val_targets = [t.mask_labels(~val_mask) for t in targets], [t[val_mask] for t in targets]
    starts = preconditioner.z.new_zeros(len(targets), targets[0].output_count, width)
    best_strengths, weights = [PENALTY_STRENGTHS[0]] * len(targets), starts.clone()
    min_losses, previous = [math.inf] * len(targets), [math.inf] * len(targets)
    active, offset = list(range(len(targets))), 0
    while active and offset < len(PENALTY_STRENGTHS):
        fixed_cost = _estimate_step_cost(rows, width, 0)
        marginal_cost = _estimate_step_cost(rows, width, len(active) * targets[0].output_count) - fixed_cost
        # The weakest penalties are the slowest to fit and the least often selected, so later batches are smaller.
        max_batch_size = 3 if offset else 8
        strengths = PENALTY_STRENGTHS[offset : offset + max(1, min(max_batch_size, int(fixed_cost / marginal_cost)))]
        target_indices = [i for i in active for _ in strengths]
        batch = starts.new_tensor(strengths * len(active))
        result = solve_conjugate_gradient(
            preconditioner,
            [train_targets[i] for i in target_indices],
            batch,
            starts[target_indices],
            PATH_TOLERANCE,
            steps,
        )
        for k, (i, logits) in enumerate(zip(target_indices, result.logits[..., val_mask].mT, strict=True)):
            if i not in active:
                continue
            strength_index = offset + k % len(strengths)
            loss = float(val_targets[i].compute_losses(logits) @ val_targets[i].weights)
            starts[i] = result.weights[k]
            if loss < min_losses[i]:
                min_losses[i], best_strengths[i], weights[i] = (
                    loss,
                    PENALTY_STRENGTHS[strength_index],
                    result.weights[k],
                )
            if strength_index >= 2 and not is_improving(previous[i], loss):
                active.remove(i)
            previous[i] = loss
        offset += len(strengths)
    return best_strengths, weights


def _fit_whitened(
    x: Tensor, targets: list[Target], strengths: list[float] | None, val_mask: Tensor | None, tolerance: float
) -> StandardisedFit:
    # A strong penalty suppresses the low-variance axes that float32 cannot resolve.
    basis = WhiteningBasis.fit(x, precise=strengths is None or min(strengths) * len(x) < 0.099)
    z, metric = basis(x), 1 / basis.variance
    design, starts = logistic.DesignMatrix(z), None
    if val_mask is not None:
        val_mask = _exclude_outliers(val_mask, (z[val_mask].square() @ basis.variance + 1).sqrt())
        starts = tune_linear(
            design, [t.mask_labels(~val_mask) for t in targets], z[val_mask], [t[val_mask] for t in targets], [metric]
        )
        strengths = [float(fit.penalty[0] / metric[0]) for fit in starts]
    assert strengths is not None
    fits = fit_linear(design, targets, [s * metric for s in strengths], starts=starts, tolerance=tolerance)
    warn_unconverged(fits, targets)
    weights = torch.cat([fit.weights for fit in fits])
    converged = all(fit.converged for fit in fits)
    return StandardisedFit(basis.mean, weights[:, :-1] @ basis.whiten.T, weights[:, -1], strengths, converged)
