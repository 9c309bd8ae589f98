"""Fitting a direction and choosing a pooling, when only some of a sequence's tokens carry its label.

The direction starts as logistic regression on the sequences' means. Then, as in multiple-instance learning, each
pooling selects the tokens that it weights most, and the direction is refitted on those. All poolings share one pass
over the tokens, and only a few pooled rows per sequence are stored.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.core.numerics import Random
from shapeprobe.monitoring.probe.pooling import POOLING_CLASSES, Attention, Pooling, Window
from shapeprobe.monitoring.probe.scorer import SequenceScorer
from shapeprobe.monitoring.probe.sequences import Rows, Sequences
from shapeprobe.monitoring.probe.token_passes import ClippedTokens
from shapeprobe.solvers.linear import LinearFit, fit_linear, tune_linear
from shapeprobe.solvers.logistic import DesignMatrix
from shapeprobe.solvers.row_identity import compute_row_ids
from shapeprobe.solvers.scores import compute_auroc, find_best_threshold
from shapeprobe.solvers.target import Target

Method = Literal["logistic", "mean-difference"]

#: Ordered by complexity, which breaks ties. During fitting, token values have a standard deviation of one.
POOLINGS = (Pooling(), Window(64), Window(32), Window(8), Attention(2.0))
#: A lengthened sequence is concatenated with this many negative sequences.
FILLER_COUNT = 10

_LENGTHENED_TOKENS = 400_000
_SEARCHED_SEQUENCES = 4000
_ROUND_COUNT = 6
_MIN_GAIN = 0.005
_TOLERANCE = 5e-3


class PoolingTrial(NamedTuple):
    """A pooling, its fitted direction, and its AUROC on the original and the lengthened validation rows."""

    pooling: Pooling
    direction: Tensor
    auroc: float
    lengthened_auroc: float

    @property
    def selection_score(self) -> float:
        return (self.auroc + self.lengthened_auroc) / 2


def select_poolings(name: str, method: str, window_size: int | None = None) -> list[Pooling]:
    """Return the poolings to try, or the one window of ``window_size`` tokens."""
    if method not in get_args(Method):
        raise unknown("method", method, get_args(Method))
    if name != "auto" and name not in POOLING_CLASSES:
        raise unknown("pooling", name, ["auto", *POOLING_CLASSES])
    if window_size is not None:
        if not isinstance(window_size, int) or window_size < 1:
            raise InputError(f"window_size must be a positive integer, not {window_size!r}")
        if name not in ("auto", Window.name):
            raise InputError(f"window_size={window_size} applies to pooling='window', not to pooling={name!r}")
        return [Window(window_size)]
    return [pooling for pooling in POOLINGS if name in ("auto", pooling.name)]


def fit_sequences(
    sequences: Sequences, positive: Tensor, groups: Rows | None, poolings: Sequence[Pooling], method: Method, seed: int
) -> tuple[SequenceScorer, list[PoolingTrial]]:
    """Select a pooling on a fifth of ``groups``, then fit on all rows.

    Returns the scorer and each pooling's best trial, with the selected one first.
    """
    tokens = ClippedTokens.from_sequences(sequences, seed)
    folds = assign_folds(compute_row_ids([[tokens.means]]) if groups is None else groups, positive.numpy(), 5, seed)
    usable_folds = [
        fold
        for fold in range(5)
        if all(len(positive[rows.tolist()].unique()) == 2 for rows in (folds == fold, folds != fold))
    ]
    if not usable_folds:
        raise InputError("each class of y needs sequences in two groups at least: one for training, one for validation")
    is_validation = torch.from_numpy(folds == usable_folds[0])
    labels = Target("label", positive.long(), torch.ones_like(positive), ("0", "1"))
    search_mask = _draw_balanced_sample(positive, is_validation, seed)
    trials, strength = _search_poolings(
        tokens.select_rows(search_mask), labels[search_mask], is_validation[search_mask], poolings, method, seed
    )
    pooling, direction = trials[0].pooling, trials[0].direction
    if method == "mean-difference":
        direction = _fit_mean_difference(tokens, labels)
    elif pooling == Pooling():
        direction = _refit_direction(tokens, [], labels, strength, direction)
    else:
        # No validation rows remain for this final refit, so it is averaged with the validated direction.
        pooled_rows = tokens.pool_tokens([(pooling, direction)])
        direction = _normalise_direction(
            direction + _refit_direction(tokens, pooled_rows, labels, _compute_penalty_strength(labels), direction)
        )
    return _calibrate_scorer(tokens, labels, pooling, direction), trials


def assign_folds(groups: Rows, positive: NDArray[np.bool_], fold_count: int, seed: int) -> Rows:
    """Return each row's fold index, stratified by ``positive``. All rows of a group get the same fold."""
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    order = shuffled[(np.bincount(group_indices, positive) / sizes)[shuffled].argsort(stable=True)]
    return order.argsort()[group_indices] % fold_count


def _draw_balanced_sample(positive: Tensor, is_validation: Tensor, seed: int) -> Tensor:
    """Return a mask of rows for the pooling search, capped per class so that a rare class is not subsampled."""
    selected, order = torch.zeros_like(positive), Random(seed).permutation(len(positive))
    for split_mask, fraction in ((is_validation, 0.125), (~is_validation, 0.375)):
        for class_mask in (positive, ~positive):
            selected[order[(split_mask & class_mask)[order]][: int(fraction * _SEARCHED_SEQUENCES)]] = True
    return selected


def _search_poolings(
    tokens: ClippedTokens, labels: Target, is_validation: Tensor, poolings: Sequence[Pooling], method: Method, seed: int
) -> tuple[list[PoolingTrial], float]:
    """Return each pooling's best trial, the selected one first, and the tuned penalty strength for mean pooling."""
    training, training_labels, validation = (
        tokens.select_rows(~is_validation),
        labels[~is_validation],
        _ValidationSet(tokens.select_rows(is_validation), labels[is_validation], seed),
    )
    if method == "mean-difference":
        direction = _fit_mean_difference(training, training_labels)
        return _rank_trials(validation.evaluate_trials([(pooling, direction) for pooling in poolings])), 0.0
    direction, strength = _tune_direction(training, training_labels, tokens.means[is_validation], labels[is_validation])
    best_trials = {
        trial.pooling: trial for trial in validation.evaluate_trials([(Pooling(), direction)] * (Pooling() in poolings))
    }
    initial_direction = _refit_direction(
        training, [], training_labels, _compute_penalty_strength(training_labels), direction
    )
    active = [(pooling, initial_direction) for pooling in poolings if pooling != Pooling()]
    for _ in range(_ROUND_COUNT):
        if not active:
            break
        pooled = zip(active, training.pool_tokens(active), strict=True)
        trials = validation.evaluate_trials(
            [
                (p, _refit_direction(training, [rows], training_labels, _compute_penalty_strength(training_labels), d))
                for (p, d), rows in pooled
            ]
        )
        gains = [
            trial.selection_score - (best_trials[trial.pooling].selection_score if trial.pooling in best_trials else 0)
            for trial in trials
        ]
        best_trials |= {trial.pooling: trial for trial, gain in zip(trials, gains, strict=True) if gain > _MIN_GAIN}
        best_score = max(trial.selection_score for trial in best_trials.values())
        # A pooling stays active while it improves, and two more equal gains would reach the best score.
        active = [
            (trial.pooling, trial.direction)
            for trial, gain in zip(trials, gains, strict=True)
            if gain > _MIN_GAIN and trial.selection_score + 2 * gain >= best_score
        ]
    return _rank_trials([best_trials[pooling] for pooling in poolings]), strength


def _compute_penalty_strength(labels: Target) -> float:
    """Return the L2 strength for max-like poolings, which amplify noise in the direction more than a mean does."""
    return 3.5 / len(labels) ** 0.5


def _rank_trials(trials: list[PoolingTrial]) -> list[PoolingTrial]:
    """Return ``trials`` with the simplest one within ``_MIN_GAIN`` of the best score moved to the front."""
    best_score = max(trial.selection_score for trial in trials)
    selected = next(trial for trial in trials if trial.selection_score >= best_score - _MIN_GAIN)
    return [selected, *(trial for trial in trials if trial is not selected)]


class _ValidationSet:
    """Held-out sequences, and copies of them concatenated with negative sequences."""

    def __init__(self, tokens: ClippedTokens, labels: Target, seed: int) -> None:
        self.tokens, self.labels, self.lengths = tokens, labels, tokens.sequences.lengths
        copies = min(max(_LENGTHENED_TOKENS // ((FILLER_COUNT + 1) * int(self.lengths.sum())), 1), 4)
        self.token_indices, self.lengthened_lengths = lengthen_sequences(
            self.lengths, labels.values.bool(), copies, seed
        )
        self.lengthened_labels = Target.concatenate([labels] * copies)

    def evaluate_trials(self, candidates: list[tuple[Pooling, Tensor]]) -> list[PoolingTrial]:
        if not candidates:
            return []
        trials = []
        for (pooling, direction), values in zip(
            candidates, self.tokens.project_tokens([d for _, d in candidates]), strict=True
        ):
            auroc = compute_auroc(pooling.compute_scores(values, self.lengths)[:, None], self.labels)
            lengthened_auroc = compute_auroc(
                pooling.compute_scores(values[self.token_indices], self.lengthened_lengths)[:, None],
                self.lengthened_labels,
            )
            trials.append(PoolingTrial(pooling, direction, auroc or 0.0, lengthened_auroc or 0.0))
        return trials


def lengthen_sequences(lengths: Tensor, positive: Tensor, copies: int, seed: int) -> tuple[Tensor, Tensor]:
    """Insert each sequence, ``copies`` times, at a random position among ``FILLER_COUNT`` negative sequences.

    Returns the new sequences' tokens as indices into the original tokens, and the new lengths.
    """
    generator, count = np.random.default_rng(seed), copies * len(lengths)
    members: NDArray[np.int64] = generator.choice(np.flatnonzero(~positive.numpy()), (count, FILLER_COUNT + 1))
    members[np.arange(count), generator.integers(FILLER_COUNT + 1, size=count)] = np.arange(count) % len(lengths)
    member_indices = members.ravel().tolist()
    sizes = lengths[member_indices]
    shifts = (lengths.cumsum(0) - lengths)[member_indices] - (sizes.cumsum(0) - sizes)
    return torch.arange(int(sizes.sum())) + shifts.repeat_interleave(sizes), sizes.view(count, -1).sum(1)


def _normalise_direction(direction: Tensor) -> Tensor:
    return direction / direction.norm().clamp_min(1e-30)


def _fit_mean_difference(tokens: ClippedTokens, labels: Target) -> Tensor:
    unwhiten = tokens.basis.unwhiten
    return _normalise_direction(unwhiten @ (labels.compute_class_means(tokens.means).diff(dim=0)[0] @ unwhiten))


class _PooledRows(NamedTuple):
    """Pooled rows standardised to unit variance for the solver, and the penalty metric in those units."""

    design: DesignMatrix
    std: Tensor
    metric: Tensor

    @classmethod
    def from_rows(cls, blocks: list[Tensor], labels: Target, variance: Tensor) -> "_PooledRows":
        z = torch.cat(blocks)
        for rows in z.split(len(labels)):
            # Tokens selected for high values are high in both classes, so each block is centred separately.
            rows -= labels.weights @ rows
        std = (z.norm(dim=0) / len(z) ** 0.5).clamp_min(1e-6)
        metric = 1 / (variance * std.square())
        # All standardised token features get the same penalty, scaled by the variance of these rows.
        return cls(DesignMatrix(z.div_(std), reused=z.numel() < 1 << 24), std, metric * metric.reciprocal().mean())


def _tune_direction(
    tokens: ClippedTokens, labels: Target, validation_means: Tensor, validation_labels: Target
) -> tuple[Tensor, float]:
    rows = _PooledRows.from_rows([tokens.means], labels, tokens.basis.variance)
    validation_rows = (validation_means - labels.weights @ tokens.means) / rows.std
    (fit,) = tune_linear(rows.design, [labels], validation_rows, [validation_labels], [rows.metric])
    return _normalise_direction(fit.weights[0, :-1] / rows.std), float(fit.penalty[0] / rows.metric[0])


def _refit_direction(
    tokens: ClippedTokens, pooled_rows: list[Tensor], labels: Target, strength: float, direction: Tensor
) -> Tensor:
    """Fit logistic regression on ``pooled_rows`` and on the means, which prevent overfitting to the selected tokens."""
    rows = _PooledRows.from_rows([tokens.means, *pooled_rows], labels, tokens.basis.variance)
    start = LinearFit(
        torch.nn.functional.pad(_normalise_direction(direction * rows.std), (0, 1))[None], rows.metric, False
    )
    targets = [Target.concatenate([labels] * (1 + len(pooled_rows)))]
    (fit,) = fit_linear(rows.design, targets, [strength * rows.metric], starts=[start], tolerance=_TOLERANCE)
    return _normalise_direction(fit.weights[0, :-1] / rows.std)


def _calibrate_scorer(tokens: ClippedTokens, labels: Target, pooling: Pooling, direction: Tensor) -> SequenceScorer:
    """Return a scorer whose offset puts the threshold with the best balanced accuracy at zero."""
    scores = pooling.compute_scores(tokens.project_tokens([direction])[0], tokens.sequences.lengths).float()
    return SequenceScorer(
        tokens.clip, tokens.basis.whiten @ direction, -find_best_threshold(scores, labels)[0], pooling
    )
