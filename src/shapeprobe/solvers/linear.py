"""Linear probes for any mix of concepts, with the penalty given or tuned on validation rows."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.core.numerics import apply_linear
from shapeprobe.solvers.logistic import MAX_STEPS, DesignMatrix, SupportsGradient, solve_regression
from shapeprobe.solvers.target import Target, group_by_class_count

# In decreasing order, so that each solution warm-starts the next.
PENALTY_STRENGTHS = [10.0 ** (1 - 0.75 * step) for step in range(15)]
PATH_TOLERANCE = 2e-3
_NEGLIGIBLE_LOSS = 2e-3
# Bounds the solver's working memory, whatever the number of concepts.
_LOGITS_PER_BATCH = 8_000_000


@dataclass(frozen=True, eq=False)
class LinearFit:
    weights: Tensor  # [outputs, rank + 1], intercept last
    penalty: Tensor  # [rank]
    converged: bool

    def __call__(self, z: Tensor) -> Tensor:
        return apply_linear(z, self.weights[:, :-1]) + self.weights[:, -1]


def iter_target_batches(targets: list[Target], max_logits: int = _LOGITS_PER_BATCH) -> Iterator[list[int]]:
    """Yield lists of indices into ``targets`` that have equal class counts and at most ``max_logits`` logits."""
    for group in group_by_class_count(targets):
        first = targets[group[0]]
        batch_size = max(1, max_logits // (len(first) * first.output_count))
        yield from (group[offset : offset + batch_size] for offset in range(0, len(group), batch_size))


def fit_linear(
    design: SupportsGradient,
    targets: list[Target],
    penalties: list[Tensor],
    *,
    starts: list[LinearFit] | None = None,
    tolerance: float = 1e-3,
) -> list[LinearFit]:
    fits: dict[int, LinearFit] = {}
    for batch in iter_target_batches(targets):
        start = torch.stack([starts[i].weights for i in batch]) if starts else None
        penalty = torch.stack([penalties[i] for i in batch])
        result = solve_regression(design, [targets[i] for i in batch], penalty, start, tolerance)
        for i, weights, converged in zip(batch, result.x, result.converged.tolist(), strict=True):
            fits[i] = LinearFit(weights, penalties[i], converged)
    return [fits[i] for i in range(len(targets))]


def tune_linear(
    design: DesignMatrix,
    targets: list[Target],
    z_val: Tensor,
    val_targets: list[Target],
    metrics: list[Tensor],
    *,
    coarse: bool = False,
) -> list[LinearFit]:
    """Decrease the penalty ``strength × metric`` until validation loss stops improving; return the best fits."""
    paths = [(i, metric) for i in range(len(targets)) for metric in metrics]
    best: dict[int, tuple[float, LinearFit]] = {}
    starts: list[LinearFit] = []
    previous = [float("inf")] * len(paths)
    for step, strength in enumerate(PENALTY_STRENGTHS[1::2] if coarse else PENALTY_STRENGTHS):
        fits = fit_linear(
            design,
            [targets[i] for i, _ in paths],
            [strength * metric for _, metric in paths],
            starts=starts,
            tolerance=PATH_TOLERANCE,
        )
        stacked = torch.cat([fit.weights for fit in fits])
        logits = (apply_linear(z_val, stacked[:, :-1]) + stacked[:, -1]).split([len(f.weights) for f in fits], 1)
        active = []
        for path, fit, scores, previous_loss in zip(paths, fits, logits, previous, strict=True):
            i = path[0]
            loss = float(val_targets[i].compute_losses(scores) @ val_targets[i].weights)
            if i not in best or loss < best[i][0]:
                best[i] = (loss, fit)
            if step < 2 - coarse or is_improving(previous_loss, loss):
                active.append((path, fit, loss))
        if not active:
            break
        paths, starts, previous = (list(column) for column in zip(*active, strict=True))
    return [best[i][1] for i in range(len(targets))]


def is_improving(previous_loss: float, loss: float) -> bool:
    """Whether to try a weaker penalty, given the previous and the current validation loss."""
    return _NEGLIGIBLE_LOSS < loss < previous_loss - 3e-4


def warn_unconverged(fits: list[LinearFit], targets: list[Target]) -> None:
    unconverged = [target.name for fit, target in zip(fits, targets, strict=True) if not fit.converged]
    if unconverged:
        message = f"the linear probe did not converge in {MAX_STEPS} steps for {', '.join(unconverged)}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
