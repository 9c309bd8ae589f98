"""Scores, intervals and paired tests in which a group of rows counts as one observation.

Standard errors come from the infinitesimal jackknife over groups: the closed form of resampling them.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from scipy.special import ndtri, stdtr, stdtrit
from torch import Tensor

from shapeprobe.solvers.target import Target

#: Folds share training rows, so pooled scores vary by this factor more than those of independent rows.
FOLD_OVERLAP_FACTOR = 1.25
# With fewer degrees of freedom, a log-scale interval would be arbitrarily wide.
_MIN_DEGREES_OF_FREEDOM = 6


class MeanEstimate(NamedTuple):
    value: float
    error: float
    groups: int

    @property
    def z(self) -> float:
        """The z score of ``value`` against zero, converted from Student's t with ``groups − 1`` degrees of freedom."""
        if self.groups < 2 or self.value == 0:
            return 0.0
        t = abs(self.value) / max(self.error, 1e-12)
        return math.copysign(-float(ndtri(max(stdtr(self.groups - 1, -t), 1e-300))), self.value)


def estimate_mean(values: Tensor, target: Target, groups: Tensor) -> MeanEstimate:
    """Return the class-balanced mean of the per-row ``values``, with its standard error over ``groups``."""
    return _build_estimate(float(values @ target.weights), target.compute_influence(values), target, groups)


def compute_above_chance_z(logits: Tensor, target: Target, groups: Tensor) -> float:
    """Return the z score by which ``logits`` outperform a constant prediction of ``target``."""
    if target.numeric:
        # Use ranks, since the variance due to a few extreme values would mask a clear relationship.
        predicted, actual = (_compute_centred_ranks(values, target) for values in (logits[:, 0], target.values))
        # With few groups the rank products vary even for a perfect reader, whose R² does not.
        return max(
            estimate_mean(predicted * actual, target, groups).z,
            estimate_mean(target.score_rows(logits), target, groups).z,
        )
    # The variance under the null hypothesis is known, and bounds the error even if every prediction is correct.
    estimate = estimate_mean(target.score_rows(logits) - target.chance, target, groups)
    min_error = (target.chance * (1 - target.chance) * float(target.weights.square().sum())) ** 0.5
    return estimate._replace(error=max(estimate.error, min_error)).z


def _compute_centred_ranks(values: Tensor, target: Target) -> Tensor:
    values, ordered = values.contiguous(), values[target.known].sort().values
    ranks = (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)) / max(
        len(ordered), 1
    )
    return ranks - ranks @ target.weights


def compute_family_interval(logits: list[Tensor], targets: list[Target], groups: Tensor) -> tuple[float, float]:
    """Return a 95% confidence interval for the mean score of several ``targets`` on the same rows."""
    row_scores = [target.score_rows(scores) for scores, target in zip(logits, targets, strict=True)]
    mean = sum(float(h @ target.weights) for h, target in zip(row_scores, targets, strict=True)) / len(targets)
    influence = torch.stack([target.compute_influence(h) for h, target in zip(row_scores, targets, strict=True)]).mean(
        0
    )
    labelled = replace(targets[0], known=torch.stack([target.known for target in targets]).any(0))
    _, error, count = _build_estimate(mean, influence, labelled, groups)
    half_width = float(stdtrit(max(count - 1, 1), 0.975)) * error
    return mean - half_width, min(mean + half_width, 1.0)


def _build_estimate(value: float, influence: Tensor, target: Target, groups: Tensor) -> MeanEstimate:
    totals = _sum_by_group(influence, target, groups)
    count = len(totals)
    return MeanEstimate(value, math.sqrt(float(totals.square().sum()) * count / max(count - 1, 1)), count)


def _sum_by_group(values: Tensor, target: Target, groups: Tensor) -> Tensor:
    ids, index = groups[target.known].unique(return_inverse=True)
    return values.new_zeros(len(ids)).index_add_(0, index, values[target.known])


def compute_score_interval(
    logits: Tensor, target: Target, groups: Tensor, width_factor: float = 1.0
) -> tuple[float, float]:
    """Return a 95% confidence interval for balanced accuracy (Wilson's, on the effective row count) or for R²."""
    row_scores = target.score_rows(logits)
    score, error, count = estimate_mean(row_scores, target, groups)
    t = width_factor * float(stdtrit(max(count - 1, 1), 0.975))
    if target.numeric:
        unexplained = max(1 - score, 1e-12)
        squared_deviations = target.centred[:, 0].square()
        influence = (1 - row_scores) / unexplained - squared_deviations / (
            squared_deviations @ target.weights
        ).clamp_min(1e-12)
        error = _build_estimate(score, target.weights * influence, target, groups).error
        # Satterthwaite's degrees of freedom, which are low if a few groups account for most of the error.
        squares = _sum_by_group(target.weights * influence, target, groups).double().square()
        degrees_of_freedom = 2 * float(squares.sum().square() / squares.square().sum().clamp_min(1e-300))
        t = width_factor * float(
            stdtrit(max(min(max(degrees_of_freedom, _MIN_DEGREES_OF_FREEDOM), count - 1), 1), 0.975)
        )
        factor = math.exp(min(t * error, 20))
        return 1 - unexplained * factor, 1 - unexplained / factor
    if error > 1e-9:
        effective_rows = min(score * (1 - score) / error**2, float(target.known.sum()))
    else:
        effective_rows = 1 / max(float(_sum_by_group(target.weights, target, groups).square().sum()), 1e-12)
    score, k = min(score, 1.0), t * t / max(effective_rows, 1e-6)
    half_width = math.sqrt(k * score * (1 - score) + k * k / 4)
    return max(0.0, (score + k / 2 - half_width) / (1 + k)), min(1.0, (score + k / 2 + half_width) / (1 + k))


def compute_auroc(logits: Tensor, target: Target) -> float | None:
    """Return the area under the ROC curve: the one-vs-rest mean if multiclass, and ``None`` if numeric."""
    if target.numeric:
        return None
    scores = (logits if target.binary else logits.log_softmax(-1))[target.known]
    areas = []
    for score, member in zip(scores.T, target.encoded[target.known].T.bool(), strict=True):
        positives, negatives = score[member], score[~member].sort().values
        if len(positives) and len(negatives):
            below = torch.searchsorted(negatives, positives) + torch.searchsorted(negatives, positives, right=True)
            areas.append(float(below.sum()) / (2 * len(positives) * len(negatives)))
    return sum(areas) / len(areas) if areas else None


def find_best_threshold(values: Tensor, target: Target) -> tuple[float, float]:
    """Return the threshold on ``values`` and the sign that maximise balanced accuracy for a binary ``target``."""
    ordered, order = values.sort()
    cumulative_balance = (target.weights * (2 * target.values - 1))[order].cumsum(0)
    best = int(cumulative_balance.abs().argmax())
    return float(ordered[best : best + 2].mean()), -1.0 if cumulative_balance[best] > 0 else 1.0
