"""Ridge regression in closed form."""

import torch
from torch import Tensor

from shapeprobe.core.numerics import apply_linear, compute_gram


def compute_ridge_path(z: Tensor, y: Tensor, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights ``[penalties, columns, rank]`` and exact leave-one-out errors ``[penalties, columns]``.

    ``z`` must be whitened on these same rows and ``y`` centred, which makes the normal equations diagonal.
    """
    row_count = len(z)
    unpenalised, shrinkage = y.T @ z / row_count, penalties / (1 + penalties)
    # Residuals and 1 − leverage can be tiny, so compute them as increments to those of the unpenalised fit.
    interpolates = z.shape[1] >= row_count - 1
    residuals = apply_linear(shrinkage[:, None] * unpenalised, z) + (
        0 if interpolates else y.T - apply_linear(unpenalised, z)
    )
    squares = z.square()
    leverage_complement = apply_linear(shrinkage, squares) / row_count + (
        0 if interpolates else (1 - (squares.sum(1) + 1) / row_count).clamp_min(0)
    )
    return (1 - shrinkage)[:, None] * unpenalised, (
        residuals / leverage_complement.clamp_min(1e-12)[:, None]
    ).square().mean(-1)


def solve_least_squares(x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """Regress ``y`` on a few columns ``x`` with row ``weights``. Return ``[columns + 1, outputs]``, intercept last."""
    x = torch.cat([x, x.new_ones(len(x), 1)], 1)
    moments = compute_gram(x * weights.sqrt()[:, None])
    return torch.linalg.solve(moments + torch.diag(1e-4 * moments.diagonal() + 1e-12), (x.T * weights) @ y)
