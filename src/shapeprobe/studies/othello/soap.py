"""SOAP (Vyas et al., 2024): Adam, run in the eigenbases of each weight matrix's gradient covariances."""

from collections.abc import Iterable
from typing import Any, TypedDict

import torch
from torch import Tensor

_BETA1, _BETA2 = 0.95, 0.99
_STEPS_PER_BASIS = 20


def _compute_eigenbasis(covariance: Tensor) -> Tensor:
    ridge = 1e-6 * covariance.diagonal().mean() + 1e-30
    return torch.linalg.eigh(covariance + torch.diag(ridge.expand(len(covariance))))[1]


class _SoapState(TypedDict, total=False):
    """One matrix's step count, its gradients' two covariances with their eigenbases, and Adam's moments."""

    step: int
    rows: Tensor
    columns: Tensor
    left: Tensor
    right: Tensor
    mean: Tensor
    square: Tensor


class SoapOptimizer(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in (w for w in group["params"] if w.grad is not None):
            update = self._compute_update(self.state[weight], weight.grad)
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

    @staticmethod
    def _compute_update(state: _SoapState, gradient: Tensor) -> Tensor:
        if not state:
            rows, columns = gradient @ gradient.T, gradient.T @ gradient
            state |= {"step": 0, "rows": rows, "columns": columns}
            state |= {"left": _compute_eigenbasis(rows), "right": _compute_eigenbasis(columns)}
            state |= {"mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
        state["step"] += 1
        step, left, right = state["step"], state["left"], state["right"]
        rotated = left.T @ gradient @ right
        mean = state["mean"].lerp_(rotated, 1 - _BETA1) / (1 - _BETA1**step)
        square = state["square"].lerp_(rotated.square(), 1 - _BETA2) / (1 - _BETA2**step)
        update = left @ (mean / (square.sqrt() + 1e-12)) @ right.T

        state["rows"].addmm_(gradient, gradient.T, beta=_BETA2)
        state["columns"].addmm_(gradient.T, gradient, beta=_BETA2)
        if step % _STEPS_PER_BASIS == 0:
            state["left"], state["right"] = _compute_eigenbasis(state["rows"]), _compute_eigenbasis(state["columns"])
            to_left, to_right = state["left"].T @ left, right.T @ state["right"]
            state["mean"] = to_left @ state["mean"] @ to_right
            state["square"] = to_left.square() @ state["square"] @ to_right.square()
        return update
