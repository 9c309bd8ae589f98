"""Logistic and ridge regression for many concepts at once: each step is two matrix products."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot

from shapeprobe.core.numerics import MAX_MEMORY_BOUND_VECTORS, apply_linear
from shapeprobe.solvers.lbfgs import MinimizeResult, ObjectiveValue, minimize
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis

MAX_STEPS = 1000
_LOGITS_PER_BLOCK = 1 << 17

#: Maps a row slice and its ``[problems, outputs, rows]`` logits to the loss gradient with respect to those logits.
LogitGradient = Callable[[slice, Tensor], Tensor]


class SupportsGradient(Protocol):
    def compute_gradient(self, weights: Tensor, logit_gradient: LogitGradient) -> Tensor:
        """Return the gradient with respect to ``[problems, outputs, rank + 1]`` weights, in one pass over the rows."""


class DesignMatrix:
    """Whitened rows in memory, with an implicit column of ones for the intercept."""

    def __init__(self, z: Tensor, *, reused: bool = True) -> None:
        self.z, self._reused = z, reused

    @cached_property
    def _columns(self) -> Tensor:
        return self.z.T.contiguous()

    def _select_rows(self, rows: slice, outputs: int) -> Tensor:
        """Return ``z[rows]``, in column-major order for few ``outputs``: on a CPU that product is much faster."""
        is_memory_bound = self._reused and self.z.is_cpu and outputs <= MAX_MEMORY_BOUND_VECTORS
        return self._columns.T[rows] if is_memory_bound else self.z[rows]

    def forward(self, weights: Tensor, rows: slice = slice(None)) -> Tensor:
        """Map ``[problems, outputs, rank + 1]`` weights to ``[problems, outputs, rows]`` logits."""
        flat = weights.flatten(0, 1)
        logits = apply_linear(flat[:, :-1].contiguous(), self._select_rows(rows, len(flat))).add_(flat[:, -1:])
        return logits.unflatten(0, weights.shape[:2])

    def backward(self, errors: Tensor, rows: slice = slice(None)) -> Tensor:
        flat = errors.flatten(0, 1)
        weight_gradient = apply_linear(flat, self._select_rows(rows, len(flat)).T)
        return torch.cat([weight_gradient, flat.sum(1, keepdim=True)], 1).unflatten(0, errors.shape[:2])

    def compute_gradient(self, weights: Tensor, logit_gradient: LogitGradient) -> Tensor:
        # On a CPU, processing rows in blocks keeps the logits in cache between the two products.
        step = max(512, _LOGITS_PER_BLOCK // weights.shape[:2].numel()) if self.z.is_cpu else len(self.z)
        gradient = torch.zeros_like(weights)
        for rows in (slice(start, start + step) for start in range(0, len(self.z), step)):
            gradient += self.backward(logit_gradient(rows, self.forward(weights, rows)), rows)
        return gradient


class StreamedDesignMatrix:
    """Rows read from disk on every pass. Whitening is applied to the weights, which is cheaper than to the rows."""

    def __init__(self, blocks: Callable[[], Iterable[tuple[int, Tensor]]], basis: WhiteningBasis) -> None:
        self.blocks, self.basis = blocks, basis

    def compute_gradient(self, weights: Tensor, logit_gradient: LogitGradient) -> Tensor:
        whiten = self.basis.whiten
        unwhitened = torch.cat([weights[..., :-1] @ whiten.T, weights[..., -1:]], -1)
        gradient = torch.zeros_like(unwhitened)
        for start, block in self.blocks():
            design = DesignMatrix(block.to(unwhitened.device) - self.basis.mean, reused=False)
            gradient += design.backward(logit_gradient(slice(start, start + len(block)), design.forward(unwhitened)))
        return torch.cat([gradient[..., :-1] @ whiten, gradient[..., -1:]], -1)


def solve_regression(
    design: SupportsGradient, targets: list[Target], penalty: Tensor, start: Tensor | None, tolerance: float
) -> MinimizeResult:
    """Minimise ``Σᵢ weightᵢ · lossᵢ + ½ Σⱼ penaltyⱼ wⱼ²`` for ``targets`` with the same class count.

    ``penalty`` is ``[targets, rank]``; the result is ``[targets, outputs, rank + 1]``, intercept last.
    The rows are whitened, so the Hessian is close to ``mean curvature + penalty`` on its diagonal. For a
    numeric target with no label missing that is exact, and the first step is the closed form.
    """
    first_target = targets[0]
    size = (len(targets), first_target.output_count, penalty.shape[1] + 1)
    weights = torch.stack([target.weights for target in targets])[:, None]
    labels = torch.stack([target.encoded.T for target in targets])
    penalty = torch.nn.functional.pad(penalty, (0, 1))[:, None]

    def evaluate_objective(flat: Tensor) -> ObjectiveValue:
        w = flat.view(size)
        penalty_gradient = penalty * w
        loss = 0.5 * (penalty_gradient * w).sum((1, 2)) + 1e-9
        curvature = w.new_full(size[:2], float(first_target.numeric))

        def logit_gradient(rows: slice, logits: Tensor) -> Tensor:
            losses, errors = first_target.compute_losses_and_gradient(logits, labels[..., rows])
            loss.add_(vecdot(losses, weights[..., rows])[:, 0])
            if first_target.numeric:
                return errors.mul_(weights[..., rows])
            # p(1 − p), from the error p − y of a label that is 0 or 1.
            error_probability = errors.abs()
            curvature.add_(
                vecdot(error_probability.addcmul_(error_probability, error_probability, value=-1), weights[..., rows])
            )
            return errors.mul_(weights[..., rows])

        gradient = design.compute_gradient(w, logit_gradient) + penalty_gradient
        return ObjectiveValue(
            loss, gradient.flatten(1), (curvature[..., None] + penalty + 1e-12).reciprocal().flatten(1)
        )

    start = penalty.new_zeros(size) if start is None else start
    result = minimize(evaluate_objective, start.flatten(1), steps=MAX_STEPS, tolerance=tolerance)
    return result._replace(x=result.x.view(size))
