"""Turning logits into probabilities: a temperature, a bias for each class, and a floor for label noise."""

from dataclasses import replace

import torch
from torch import Tensor

from shapeprobe.solvers.lbfgs import ObjectiveValue, minimize
from shapeprobe.solvers.target import Target

_MAX_ROWS = 4000


def apply_calibration(logits: Tensor, calibration: Tensor) -> Tensor:
    """Convert ``logits`` to probabilities. ``calibration`` is ``[log temperature, noise floor logit, *biases]``."""
    logits = torch.nn.functional.pad(logits, (int(logits.shape[-1] == 1), 0))
    floor = calibration[1].sigmoid()
    return (logits * calibration[0].exp() + calibration[2:]).softmax(-1) * (1 - floor) + floor / logits.shape[-1]


def fit_calibration(logits: Tensor, target: Target) -> Tensor:
    if target.numeric:
        return logits.new_zeros(0)
    stride = -(-len(target) // _MAX_ROWS)
    logits, target = logits[::stride], replace(target[::stride], balanced=False)
    # Readers are trained with balanced classes, so initialise the biases from the observed class frequencies.
    start = torch.cat([logits.new_tensor([0.0, -5.0]), (target.class_counts + 1.0).log()])[None]
    prior = 0.5 / max(int(target.known.sum()), 1)

    def evaluate_objective(values: Tensor) -> ObjectiveValue:
        with torch.enable_grad():
            values = values.detach().requires_grad_()
            true_class_probability = apply_calibration(logits, values[0]).gather(1, target.values[:, None])[:, 0]
            loss = -true_class_probability.log() @ target.weights + prior * (values - start).square().sum()
            return ObjectiveValue(
                loss.detach()[None], torch.autograd.grad(loss, values)[0], torch.full_like(start, 4.0)
            )

    return minimize(evaluate_objective, start, steps=25, tolerance=1e-3).x[0]
