"""Learn a context from the activations: the reader ``A·z + tanh(g·z) · B·z`` with one ``g`` for all concepts."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random
from shapeprobe.solvers.lbfgs import ObjectiveValue, minimize
from shapeprobe.solvers.linear import LinearFit
from shapeprobe.solvers.logistic import DesignMatrix
from shapeprobe.solvers.target import Target, group_by_class_count

_MAX_ROWS = 20_000
# All concepts constrain the same gate, so the row count is reduced when there are many concepts.
_MAX_LABEL_COUNT = 500_000


def learn_gate(z: Tensor, targets: list[Target], linear_fits: list[LinearFit], seed: int) -> LinearFit:
    """Fit the gate's logit, starting from the linear probes of ``targets``. Its sign is arbitrary."""
    random = Random(seed, z.device)
    rows = random.permutation(len(z))[: min(_MAX_ROWS, max(_MAX_LABEL_COUNT // len(targets), 30 * z.shape[1]))]
    design, rank = DesignMatrix(z[rows]), z.shape[1]
    groups = group_by_class_count(targets)
    labels = _StackedTargets([[targets[i][rows] for i in group] for group in groups])
    linear_weights = torch.cat([linear_fits[i].weights for group in groups for i in group])
    outputs = len(linear_weights)

    residuals = labels.compute_loss_and_gradient(design.forward(linear_weights[None])[0])[1]
    gate = _find_shared_interaction(design, residuals, random)
    # The gate's gradient sums over all concepts, so its step is scaled by their count.
    preconditioner = torch.ones(2 * outputs + 1, rank + 1, device=z.device)
    preconditioner[-1] = 4 / len(targets)
    penalty = rank / (64 * len(rows))

    def evaluate_objective(flat: Tensor) -> ObjectiveValue:
        weights = flat.view(1, -1, rank + 1)
        a, b, g = design.forward(weights)[0].split(outputs)
        gate_sign = g.tanh()
        loss, errors = labels.compute_loss_and_gradient(torch.addcmul(a, gate_sign, b))
        gate_errors = (errors * b).sum(0, keepdim=True) * (1 - gate_sign.square())
        gradient = design.backward(torch.cat([errors, errors * gate_sign, gate_errors])[None]) + penalty * weights
        return ObjectiveValue(
            (loss + 0.5 * penalty * flat.square().sum())[None],
            gradient.flatten(1),
            preconditioner.view(1, -1),
        )

    start = torch.cat([linear_weights, torch.zeros_like(linear_weights), 1.5 * gate]).view(1, -1)
    result = minimize(evaluate_objective, start, steps=60, tolerance=1e-4)
    # tanh(g) = 2·sigmoid(2g) − 1
    return LinearFit(2 * result.x.view(-1, rank + 1)[-1:], z.new_full((rank,), penalty), converged=True)


def _find_shared_interaction(design: DesignMatrix, residuals: Tensor, random: Random) -> Tensor:
    """Power iteration on ``Σ Hₖ²``, where ``Hₖ`` is the covariance weighted by concept k's residual.

    A gated concept has ``Hₖ ∝ g·wₖᵀ + wₖ·gᵀ``, so the shared direction ``g`` is the leading eigenvector.
    """
    squared_norms = design.z.square().sum(1) + 1
    residuals = residuals * (squared_norms.quantile(0.9) / squared_norms).clamp_max(1)
    gate = random.normal(1, design.z.shape[1] + 1)
    for _ in range(15):
        concept_directions = design.backward((residuals * design.forward(gate[None])[0])[None])
        gate = design.backward((residuals * design.forward(concept_directions)[0]).sum(0)[None, None])[0]
        gate = normalize(gate)
    return gate


class _StackedTargets:
    """The labels and row weights of many targets, stacked to match ``[outputs, rows]`` logits."""

    def __init__(self, groups: list[list[Target]]) -> None:
        self._blocks = [
            (
                group[0],
                torch.stack([t.encoded.T for t in group]),
                torch.stack([t.weights for t in group])[:, None],
            )
            for group in groups
        ]

    def compute_loss_and_gradient(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        loss, errors = logits.new_zeros(()), []
        parts = logits.split([labels.shape[0] * labels.shape[1] for _, labels, _ in self._blocks])
        for (group, labels, weights), part in zip(self._blocks, parts, strict=True):
            losses, gradient = group.compute_losses_and_gradient(part.view_as(labels), labels)
            loss = loss + (losses * weights).sum()
            errors.append((gradient * weights).flatten(0, 1))
        return loss, torch.cat(errors)
