"""The conditional test: whether a probe still predicts its label with other variables held fixed.

A probe's held-out predictions ``p`` are regressed on the label ``y``, alone and then with the candidates ``c``::

    p = total · y + ε          p = direct · y + g(c) + ε

Classes are indicator vectors with balanced weights, so a slope is a balanced accuracy rescaled to run from 0 at chance
to 1. The candidates contribute ``total − direct``. Reversing their correlation with the label reverses the sign of
that part, which leaves ``2 · direct − total``. A probe is confounded unless this is significantly above 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from shapeprobe.analysis.confounds.candidates import TOKEN_IDENTITY, ConfoundCandidate, RowIndices, build_design_matrix
from shapeprobe.analysis.confounds.regression import Matrix, SparseRegression, encode_target
from shapeprobe.analysis.confounds.results import Confounds, ConfoundTest
from shapeprobe.analysis.confounds.selection import ConfoundSelection, is_determined
from shapeprobe.core.policy import Policy
from shapeprobe.data.splits import Fold
from shapeprobe.solvers.scores import FOLD_OVERLAP_FACTOR, MeanEstimate, compute_score_interval
from shapeprobe.solvers.target import Target

_MAX_LISTED_ROWS = 50
# Fewer discordant test rows than this may only lie between a cut point and the true threshold.
_MIN_DISCORDANT_ROWS = 5


class _Slope(NamedTuple):
    value: float
    #: Each row's contribution to the estimation error.
    influence: Matrix
    #: The largest change that one row's prediction can make to the slope.
    max_leverage: float


class AdjustedScore(NamedTuple):
    """A probe's score with some variables held fixed, and the z scores that describe it."""

    accuracy: float
    interval: list[float]
    #: The z scores of the adjusted slope, its decrease from the unadjusted slope, and the reversed-correlation slope.
    direct_z: float
    drop_z: float
    reversed_z: float


class ConditionalTest:
    """The conditional test of one probe's predictions.

    Parameters
    ----------
    target, groups
        The label and the group index of every row.
    folds
        The folds whose test rows were scored.
    predictions
        For those test rows in order: predicted class indices, or numbers on the scale of ``target.values``.
    """

    def __init__(self, target: Target, predictions: Tensor, groups: Tensor, folds: Sequence[Fold]) -> None:
        self._full_target, self._folds = target, folds
        self.rows = np.concatenate([fold.test for fold in folds])
        self.target, self._groups = target[groups.new_tensor(self.rows)], groups[groups.new_tensor(self.rows)]
        self._labels, self._weights = encode_target(self.target)
        self._predictions = encode_target(replace(self.target, values=predictions))[0]
        self._group_indices = np.unique(self._groups.cpu().numpy(), return_inverse=True)[1]
        self._group_count = int(np.count_nonzero(np.bincount(self._group_indices, self._weights)))
        self._error_scale = FOLD_OVERLAP_FACTOR if len(folds) > 1 else 1.0
        self._total = self._estimate_slope([])

    def adjust_score(self, candidates: Sequence[ConfoundCandidate]) -> AdjustedScore:
        """Return the probe's score with ``candidates`` held fixed."""
        total, direct = self._total, self._estimate_slope(candidates)

        def estimate_contrast(direct_factor: float, total_factor: float) -> MeanEstimate:
            influence = direct_factor * direct.influence + total_factor * total.influence
            # If all informative rows are correct, the sample variance is 0, so add the variance of two errors.
            variance = np.square(np.bincount(self._group_indices, influence)).sum()
            error = self._error_scale * float(np.sqrt(variance + 2 * (direct_factor * direct.max_leverage) ** 2))
            return MeanEstimate(direct_factor * direct.value + total_factor * total.value, error, self._group_count)

        slope = estimate_contrast(1, 0)
        half_width = float(stdtrit(max(self._group_count - 1, 1), 0.975)) * slope.error
        accuracy, low, high = (self._convert_to_score(slope.value + step) for step in (0, -half_width, half_width))
        # In a user-supplied test set the correlation may already be reversed.
        reversed_z = min(estimate_contrast(2, -1).z, estimate_contrast(0, 1).z)
        return AdjustedScore(accuracy, [low, high], slope.z, estimate_contrast(-1, 1).z, reversed_z)

    def score_candidates(self, candidates: Sequence[ConfoundCandidate]) -> tuple[float, list[float]]:
        """Return the test score, and its interval, of predicting the label from ``candidates`` alone."""
        fitted = []
        for fold in self._folds:
            rows = np.concatenate([fold.fitting, fold.test])
            is_fitting = self._groups.new_tensor(np.arange(len(rows)) < len(fold.fitting)).bool()
            labels, weights = encode_target(self._full_target[self._groups.new_tensor(rows)].mask_labels(is_fitting))
            # A prior of half a row shrinks rare strata, and those that only test rows have, to the label's mean.
            regression = SparseRegression(build_design_matrix(candidates, rows), weights, 0.5 / len(fold.fitting))
            mean = weights @ labels
            fitted.append((regression.predict(labels - mean) + mean)[len(fold.fitting) :])
        logits = torch.from_numpy(np.concatenate(fitted) - 0.5 * self.target.binary).to(self.target.weights)
        bounds = compute_score_interval(logits, self.target, self._groups, self._error_scale)
        return min(self.target.score(logits), 1.0), list(bounds)

    def find_discordant_rows(self, candidates: Sequence[ConfoundCandidate]) -> RowIndices:
        """Return the test rows whose labels ``candidates`` mispredict, in descending order of error."""
        design = build_design_matrix(candidates, self.rows)
        residuals = SparseRegression(design, self._weights).compute_residuals(self._labels)
        errors = np.square(residuals).sum(1) * (self._weights > 0)
        order = np.argsort(-errors, kind="stable")[:_MAX_LISTED_ROWS]
        # A squared error above the label's variance is worse than predicting the mean.
        variance = self._weights @ np.square(self._labels - self._weights @ self._labels).sum(1)
        return self.rows[order[errors[order] > variance]]

    @property
    def accuracy(self) -> float:
        """The probe's unadjusted score."""
        return self._convert_to_score(self._total.value)

    def _estimate_slope(self, candidates: Sequence[ConfoundCandidate]) -> _Slope:
        """Regress the prediction residuals on the label residuals, given ``candidates`` (Frisch–Waugh)."""
        regression = SparseRegression(build_design_matrix(candidates, self.rows), self._weights)
        labels, predictions = (regression.compute_residuals(values) for values in (self._labels, self._predictions))
        squares = self._weights * np.square(labels).sum(1)
        products, variance = self._weights * (labels * predictions).sum(1), max(float(squares.sum()), 1e-300)
        slope = float(products.sum()) / variance
        return _Slope(slope, (products - slope * squares) / variance, float(squares.max()) / variance)

    def _convert_to_score(self, slope: float) -> float:
        """Convert a direct ``slope`` to the score on rows where the candidates are independent of the label."""
        if not self.target.numeric:
            return min(max(self.target.chance + slope * (1 - self.target.chance), 0.0), 1.0)
        variance = max(float(self._weights @ np.square(self._labels - self._weights @ self._labels)[:, 0]), 1e-12)
        r2 = 1 - float(self._weights @ np.square(self._predictions - self._labels)[:, 0]) / variance
        # The squared error gains the covariance that the candidates' part of the prediction had with the label.
        slope = min(slope, (1 + self._total.value) / 2)
        return min(r2 - 2 * (self._total.value - slope) * (1 - slope), 1.0)


def assess_confounds(test: ConditionalTest, selection: ConfoundSelection, policy: Policy) -> Confounds | None:
    """Test each candidate in ``selection``, then all jointly. Return ``None`` if there is none to report."""
    # A user-supplied test set may separate variables that the training rows do not.
    testable = [
        c for c in selection.determining if not is_determined(test.target, [c], test.rows, policy, _MIN_DISCORDANT_ROWS)
    ]
    testable += [c for c in selection.associated if not is_determined(test.target, [c], test.rows, policy)]
    determining = [c for c in (*selection.determining, *selection.associated) if c not in testable]
    if not testable and not determining:
        return None
    tests = [_test_candidates(test, [candidate], policy) for candidate in testable]
    confounds = [candidate for candidate, result in zip(testable, tests, strict=True) if result.confounded]
    joint = [candidate for candidate in selection.joint if candidate in testable]
    if len(joint) > 1 and not is_determined(test.target, joint, test.rows, policy):
        joint_test = _test_candidates(test, joint, policy)
        tests.append(joint_test)
        if joint_test.confounded and not confounds:
            confounds = _find_minimal_set(test, joint, policy)
            tests += [_test_candidates(test, confounds, policy)] if len(confounds) < len(joint) else []
    names = [c.name for c in determining if _is_shortcut(c, test.target)] + [c.name for c in confounds]
    return Confounds(
        tests=tests,
        confounded_by=names,
        determined_by=[candidate.name for candidate in determining],
        discordant_rows=test.find_discordant_rows(confounds).tolist() if confounds else None,
    )


def _test_candidates(test: ConditionalTest, candidates: Sequence[ConfoundCandidate], policy: Policy) -> ConfoundTest:
    adjusted, (own_accuracy, own_interval) = test.adjust_score(candidates), test.score_candidates(candidates)
    score_drops = adjusted.drop_z > policy.confound_z
    # With few discordant rows nothing is significant, so report a variable that could supply half the score.
    could_account = len(candidates) == 1 and 2 * own_accuracy - test.target.chance >= test.accuracy
    return ConfoundTest(
        variables=[candidate.name for candidate in candidates],
        own_accuracy=own_accuracy,
        own_interval=own_interval,
        adjusted_accuracy=adjusted.accuracy,
        adjusted_interval=adjusted.interval,
        score_drops=score_drops,
        confounded=adjusted.reversed_z <= policy.confound_z
        and (abs(adjusted.drop_z) > policy.confound_z or could_account),
    )


def _find_minimal_set(
    test: ConditionalTest, candidates: list[ConfoundCandidate], policy: Policy
) -> list[ConfoundCandidate]:
    """Reduce confounding ``candidates`` by backward elimination, weakest association first."""
    for removed in reversed(candidates):
        remaining = [candidate for candidate in candidates if candidate is not removed]
        if len(remaining) > 1 and _test_candidates(test, remaining, policy).confounded:
            candidates = remaining
    return candidates


def _is_shortcut(candidate: ConfoundCandidate, target: Target) -> bool:
    """Return whether ``candidate``, which determines ``target``, is a shortcut rather than a restatement.

    A column may restate the label. A number that length determines is a length, and a label of many classes that the
    token determines is a property of that token.
    """
    return candidate.is_builtin and (target.binary or not (target.numeric or candidate.name == TOKEN_IDENTITY))
