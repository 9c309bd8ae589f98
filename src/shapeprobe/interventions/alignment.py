"""Distributed Alignment Search (Geiger et al. 2024): the smallest subspace whose interchange transfers a concept.

An interchange gives a row another row's coordinates in an orthonormal subspace ``Q``:
``x + (source − x) Q Qᵀ``. It succeeds when the model then outputs the source's label or, where even the full patch
rarely changes the prediction, when the output moves at least half as far as under the full patch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random
from shapeprobe.interventions.pairs import InterchangePairs
from shapeprobe.solvers.lbfgs import ObjectiveValue, minimize

RANKS = (1, 2, 3, 4, 6, 8, 12, 16)
#: A rank is sufficient when its success rate is within this of the full patch's.
ACCURACY_TOLERANCE = 0.03
# A large model gets fewer steps, because its small minibatch is quickly overfitted.
_STEPS_PER_ROUND, _LARGE_MODEL_STEPS_PER_ROUND = 12, 6
_MAX_ROUND_COUNT = 8
_INITIAL_STEP_SIZE = 0.1


@dataclass(frozen=True, eq=False)
class SubspaceSearch:
    """Fits subspaces on the minibatches ``train``, within the span of ``allowed_basis``, and selects on ``val``."""

    train: list[InterchangePairs]
    val: InterchangePairs
    random: Random
    allowed_basis: Tensor | None = None
    #: Continue optimising for accuracy gains below one percentage point.
    thorough: bool = True

    def _compute_margin_gradient(self, pairs: InterchangePairs, delta: Tensor) -> Tensor:
        with torch.enable_grad():
            logits, target = pairs.compute_search_logits(delta.requires_grad_()), pairs.source_target
            return compute_gradient(target.compute_margins(logits, target.values) @ target.weights, delta)

    @cached_property
    def _path_gradients(self) -> tuple[Tensor, Tensor]:
        """The margin's gradient at a random point between each row and its source, and the pairs' differences."""
        batches = self.train[:1] if len(self.train[0].target) > 200 else self.train[:2]
        deltas = [pairs.differences * self.random.uniform(len(pairs.target), 1) for pairs in batches]
        gradients = [self._compute_margin_gradient(pairs, delta) for pairs, delta in zip(batches, deltas, strict=True)]
        return torch.cat(gradients), torch.cat([pairs.differences for pairs in batches])

    @cached_property
    def responsive_basis(self) -> Tensor:
        """Orthonormal columns that span the directions to which the output responds."""
        gradients = self._path_gradients[0][:192]
        is_wide = gradients.shape[1] > len(gradients)
        values, vectors = torch.linalg.eigh(gradients @ gradients.T if is_wide else gradients.T @ gradients)
        is_retained = values > 1e-5 * values[-1]
        return (
            gradients.T @ vectors[:, is_retained] / values[is_retained].sqrt() if is_wide else vectors[:, is_retained]
        )

    @cached_property
    def _first_order_basis(self) -> Tensor:
        """Eigenvectors of ``M + Mᵀ``, ``M = Σ gradient · differenceᵀ``; an interchange gains about ``tr(Qᵀ M Q)``."""
        gradients, differences = self._path_gradients
        basis = (
            self._orthonormalise_columns(self.responsive_basis)
            if self.allowed_basis is not None
            else self.responsive_basis
        )
        effect = (gradients @ basis).T @ (differences @ basis)
        return basis @ torch.linalg.eigh(effect + effect.T)[1].flip(1)

    def _orthonormalise_columns(self, columns: Tensor) -> Tensor:
        if self.allowed_basis is None:
            return torch.linalg.qr(columns).Q
        return self.allowed_basis @ torch.linalg.qr(self.allowed_basis.T @ columns).Q

    def _create_initial_subspaces(self, rank: int, previous_subspace: Tensor | None) -> list[Tensor]:
        first_order = self._first_order_basis
        padding = self.random.normal(len(first_order), rank)
        pairs = self.train[0]
        means = pairs.target.to_categorical().compute_class_means(pairs.batched.x).diff(dim=0).T
        if previous_subspace is not None:
            candidates = [first_order, torch.cat([previous_subspace, first_order[:, previous_subspace.shape[1] :]], 1)]
        else:
            # A patch along the bisector of the class-mean difference and the output gradient reads from the first and
            # writes to the second.
            first = first_order[:, :1] * (
                1 if not first_order.shape[1] or first_order[:, 0] @ self._class_gradient > 0 else -1
            )
            candidates = [
                first_order,
                *(
                    torch.cat([leading, first_order[:, 1:]], 1)
                    for leading in (means, normalize(means[:, :1], dim=0) + first.sum(1, keepdim=True))
                ),
            ]
        return [self._orthonormalise_columns(torch.cat([candidate, padding], 1)[:, :rank]) for candidate in candidates]

    @cached_property
    def _class_gradient(self) -> Tensor:
        """The mean gradient of the output toward the second class, ``[width]``."""
        gradients, target = self._path_gradients[0], self.train[0].source_target
        return target.centred[:, min(1, target.output_count - 1)] @ gradients[: len(target)]

    def _optimise_subspace(self, pairs: InterchangePairs, subspace: Tensor) -> Tensor:
        """Run L-BFGS on one minibatch. The loss depends only on the span, so the columns are unconstrained."""
        differences, target = pairs.differences, pairs.source_target
        preconditioners: list[Tensor] = []

        def evaluate_objective(flat: Tensor) -> ObjectiveValue:
            columns = flat.view(subspace.shape)
            dual = torch.linalg.solve(columns.T @ columns, columns.T).T
            coordinates = differences @ dual
            with torch.enable_grad():
                delta = (coordinates @ columns.T).requires_grad_()
                # The probability floor keeps a few outlier pairs from dominating the loss.
                loss = (
                    target.compute_losses(pairs.compute_search_logits(delta), delta.new_tensor(0.01)) @ target.weights
                )
                delta_gradient = compute_gradient(loss, delta)
            gradient = delta_gradient.T @ coordinates + differences.T @ (delta_gradient @ dual)
            gradient = gradient - columns @ (dual.T @ gradient)
            if self.allowed_basis is not None:
                gradient = self.allowed_basis @ (self.allowed_basis.T @ gradient)
            if not preconditioners:
                preconditioners.append((_INITIAL_STEP_SIZE / gradient.norm().clamp_min(1e-12)).expand_as(flat))
            return ObjectiveValue(loss.detach()[None], gradient.reshape(1, -1), preconditioners[0])

        steps = _STEPS_PER_ROUND if pairs.batched.downstream.runner.is_small else _LARGE_MODEL_STEPS_PER_ROUND
        result = minimize(evaluate_objective, subspace.reshape(1, -1), steps=steps, tolerance=1e-4)
        return self._orthonormalise_columns(result.x.view(subspace.shape))

    def fit(self, rank: int, target_accuracy: float, previous_subspace: Tensor | None = None) -> tuple[Tensor, float]:
        """Return a subspace and its validation accuracy. Stop at ``target_accuracy`` or when accuracy stalls."""
        scored = [
            (candidate, self.val.compute_success_rate(candidate))
            for candidate in self._create_initial_subspaces(rank, previous_subspace)
        ]
        best = max(scored, key=lambda entry: entry[1])
        subspace, stall_count = best[0], 0
        for round_index in range(_MAX_ROUND_COUNT):
            # A rank that stalls far below target_accuracy will not reach it.
            if best[1] >= target_accuracy or stall_count > (
                self.thorough and best[1] > target_accuracy - 2 * ACCURACY_TOLERANCE
            ):
                break
            batch = self.train[round_index % len(self.train)]
            subspace = self._optimise_subspace(batch.redraw_sources(self.random), subspace)
            accuracy = self.val.compute_success_rate(subspace)
            stall_count = 0 if accuracy > best[1] + (0.003 if self.thorough else 0.02) else stall_count + 1
            best = max((subspace, accuracy), best, key=lambda entry: entry[1])
        return best

    def find_smallest_rank(self, full_accuracy: float, ranks: Sequence[int] = RANKS) -> tuple[int, dict[int, Tensor]]:
        """Return the smallest sufficient rank, or else the most accurate, and the subspace of every rank tried."""
        width = self.val.batched.x.shape[1] if self.allowed_basis is None else self.allowed_basis.shape[1]
        fits: dict[int, tuple[Tensor, float]] = {}
        previous_subspace, previous_accuracy = None, 0.0
        for rank in [rank for rank in ranks if rank <= width] or [width]:
            previous_subspace, accuracy = fits[rank] = self.fit(
                rank, full_accuracy - (0 if self.thorough else ACCURACY_TOLERANCE / 2), previous_subspace
            )
            if (
                accuracy >= full_accuracy - ACCURACY_TOLERANCE
                or previous_accuracy + 0.01 > accuracy > 0.85 * full_accuracy
            ):
                break
            previous_accuracy = accuracy
        threshold = min(max(accuracy for _, accuracy in fits.values()) - 0.01, full_accuracy - ACCURACY_TOLERANCE)
        return next(r for r, (_, accuracy) in fits.items() if accuracy >= threshold), {
            r: q for r, (q, _) in fits.items()
        }


def compute_gradient(value: Tensor, delta: Tensor) -> Tensor:
    """Return the gradient of ``value`` with respect to ``delta``, or zeros if it does not depend on ``delta``."""
    if not value.requires_grad:
        return torch.zeros_like(delta)
    return torch.autograd.grad(value, delta, materialize_grads=True)[0]


def draw_random_subspace(width: int, rank: int, random: Random) -> Tensor:
    return torch.linalg.qr(random.normal(width, rank)).Q
