"""A loss that imposes a shape on a concept's representation, for use in any training loop."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.core.numerics import select_analysis_device
from shapeprobe.sculpting.periodic_shapes import Coil
from shapeprobe.shapes import Shape
from shapeprobe.solvers.target import Target

Hiding = Literal["ridge", "means", "adversary", "none"]

_RIDGE = 1e-5
_LAYOUT_WEIGHT = 3.0
# The range of a numeric label is fixed after this many distinct values.
_MAX_LEVELS = 4096


def compute_linear_r2(state: Tensor, labels: Tensor) -> Tensor:
    """Return the sum over the columns of ``labels`` of the R² of a ridge regression on ``state``, in this batch.

    Unlike a distance between class means it is scale-invariant, and unlike an adversary it is always converged.
    """
    state, labels = state - state.mean(0), labels - labels.mean(0)
    covariance = state.T @ state
    ridge = torch.diag(_RIDGE * covariance.diagonal().detach() + 1e-8)
    with torch.no_grad():
        weights = torch.linalg.solve((covariance + ridge).double(), (state.T @ labels).double()).float()
    # At the best weights the R² does not depend on them to first order, so they need no gradient.
    residual_sum = (labels - state @ weights).square().sum(0)
    return (1 - residual_sum / labels.square().sum(0).clamp_min(1e-8)).clamp_min(0).mul(labels.any(0)).sum()


class ShapeLoss:
    """A loss that imposes ``shape`` on the first ``shape.size`` units of a state, and penalises linear leakage.

    Batches should have many more rows than the state has units.

    Parameters
    ----------
    shape : Shape
        A shape whose ``abilities`` include ``impose``.
    hiding : {"ridge", "means", "adversary", "none"}, optional
        The penalty on linear leakage from the full state. If ``shape.can_hide``, the default is ``ridge``, which also
        applies within the slices of the other labels. ``means`` and ``adversary`` are weaker baselines.
    strength : float
        The weight of the leakage penalty in the loss.
    values : array, optional
        Every value that the labels take, such as the full column. A label's target position depends on these, not on
        its batch. By default it depends on the values in all batches so far.

    Examples
    --------
    >>> shaping = sp.ShapeLoss(sp.shapes.Shell(dims=2))
    >>> shaping.hiding
    'ridge'
    """

    def __init__(
        self, shape: Shape, *, hiding: Hiding | None = None, strength: float = 1.5, values: Any = None
    ) -> None:
        if "impose" not in shape.abilities:
            raise InputError(
                f"shape={type(shape).__name__} cannot be trained into a network: its abilities lack 'impose'"
            )
        self.shape, self.strength = shape, strength
        self.hiding = hiding or ("ridge" if shape.can_hide else "none")
        if self.hiding not in ("ridge", "means", "adversary", "none"):
            raise unknown("hiding method", hiding, ["ridge", "means", "adversary", "none"])
        self._adversary: Tensor | None = None
        self._levels = None if values is None else _flatten_labels(values).unique()

    def __call__(
        self, state: Tensor, labels: Any, others: Mapping[str, Any] | None = None, guide: Tensor | None = None
    ) -> Tensor:
        """Return the loss of one batch, to add to the task loss.

        Parameters
        ----------
        state : Tensor
            The activations, ``[rows, units]``.
        labels, others
            The concept, and a mapping of the other label columns: class indices, or floats for numbers.
        guide : Tensor, optional
            ``[rows, shape.size]`` features that are available to the network and independent of the labels, such as a
            projection of its input. They determine the shape's free coordinates, which are otherwise unconstrained.

        Returns
        -------
        Tensor
            A scalar.

        Examples
        --------
        >>> import torch
        >>> state = torch.tensor(acts["layer"], requires_grad=True)
        >>> shaping(state, labels["inside"]).backward()
        """
        if state.ndim != 2 or state.shape[1] < self.shape.size or len(labels) != len(state):
            raise InputError(
                f"state must have {len(labels)} rows of at least {self.shape.size} units, got {tuple(state.shape)}"
            )
        device = select_analysis_device(state.device)
        guide = None if guide is None else guide.to(device)
        return self._compute_loss(state.to(device), labels, others, guide).to(state.device)

    def _build_target(self, labels: Any, device: torch.device) -> Target:
        batch_values = (labels.values[labels.known] if isinstance(labels, Target) else _flatten_labels(labels)).to(
            device
        )
        levels = batch_values[:0] if self._levels is None else self._levels.to(device)
        self._levels = levels = torch.cat([levels, batch_values]).unique() if len(levels) < _MAX_LEVELS else levels
        if isinstance(labels, Target):
            return replace(labels, levels=levels)
        target = _convert_to_target("the concept", batch_values, device, levels)
        return replace(target, levels=(levels - target.centre) / target.scale)

    def _compute_loss(
        self, state: Tensor, labels: Any, others: Mapping[str, Any] | None, guide: Tensor | None
    ) -> Tensor:
        target = self._build_target(labels, state.device)
        known = target.known
        state, target = state.float()[known], target[known]
        columns = {
            name: _convert_to_target(name, values, state.device)[known] for name, values in (others or {}).items()
        }
        loss = _LAYOUT_WEIGHT * self.shape.impose(
            state[:, : self.shape.size], target, columns, None if guide is None else guide[known]
        )
        if isinstance(self.shape, Coil):
            return loss + self.strength * self.shape.compute_excess_variance(state, target)
        if self.hiding == "none" or target.numeric:
            return loss
        if self.hiding == "ridge" and self.shape.size == 1 and guide is not None:
            # If the sign of ``guide`` is decodable from a band's middle rows, the four clusters form an XOR.
            side = (guide[known] - guide[known].median()).sign()
            loss = loss + self.strength * compute_linear_r2(state, side * target.encoded)
        penalty = {
            "ridge": self._compute_ridge_penalty,
            "means": self._compute_means_penalty,
            "adversary": self._compute_adversarial_penalty,
        }[self.hiding]
        return loss + self.strength * penalty(state, target, columns)

    def _compute_ridge_penalty(self, state: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        pooled_r2 = compute_linear_r2(state, target.encoded)
        contexts = [column.to_categorical() for name, column in others.items() if name not in self.shape.context]
        if not contexts:
            return pooled_r2
        # Within a label's slices, that label's variance masks nothing, and the leakage may differ between slices.
        # So the regression takes the other labels as inputs, and also predicts the concept times each of them.
        labels = torch.cat([column.centred * column.known[:, None] for column in contexts], 1)
        interactions = torch.cat([target.encoded, labels * target.centred[:, :1]], 1)
        slice_r2 = compute_linear_r2(torch.cat([state, labels], 1), interactions)
        # The shape's free coordinates must not encode another label, or the concept would be linear in its slices.
        context_r2 = compute_linear_r2(state[:, : self.shape.size], labels)
        return pooled_r2 + slice_r2 + context_r2

    def _compute_means_penalty(self, state: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        return target.compute_class_means(state).diff(dim=0).square().sum()

    def _compute_adversarial_penalty(self, state: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        """Update a linear probe for ``target`` by one step, and return its negated loss on ``state``."""
        inputs = torch.nn.functional.pad(state, (0, 1), value=1)
        if self._adversary is None:
            self._adversary = inputs.new_zeros(inputs.shape[1], target.output_count)
        with torch.no_grad():
            errors = (target.compute_expectation(inputs @ self._adversary) - target.encoded) * target.weights[:, None]
            self._adversary = self._adversary - 0.01 * (inputs.T @ errors).sign()
        return -target.compute_losses(inputs @ self._adversary) @ target.weights


def _flatten_labels(values: Any) -> Tensor:
    values = values.detach() if isinstance(values, Tensor) else torch.tensor(np.asarray(values))
    return (values.float() if values.is_floating_point() else values.long()).flatten()


def _convert_to_target(name: str, values: Any, device: torch.device, levels: Tensor | None = None) -> Target:
    """Convert ``values`` to a ``Target`` whose kind, classes and scale come from ``levels`` (default: ``values``)."""
    if isinstance(values, Target):
        return values
    values = _flatten_labels(values).to(device)
    known, levels = torch.ones_like(values, dtype=torch.bool), values if levels is None else levels
    if levels.is_floating_point() and not ((levels == 0) | (levels == 1)).all():
        centre, scale = float(levels.mean()), float(levels.std(correction=0)) or 1.0
        return Target(name, (values.float() - centre) / scale, known, centre=centre, scale=scale)
    return Target(name, values.long(), known, tuple(map(str, range(max(2, int(levels.max()) + 1)))))
