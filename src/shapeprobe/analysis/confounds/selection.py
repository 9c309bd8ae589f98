"""Select the candidates that are associated with a label or determine it. No activations are used."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import spearmanr
from torch import Tensor

from shapeprobe.analysis.confounds.candidates import ConfoundCandidate, RowIndices, build_design_matrix
from shapeprobe.analysis.confounds.regression import Matrix, SparseRegression, count_discordant_rows, encode_target
from shapeprobe.core.policy import Policy
from shapeprobe.solvers.target import Target

_FOLD_COUNT = 5
_QUANTILE_COUNT = 8
_MAX_STRATUM_COUNT = 12
_MIN_STRATUM_ROWS = 5
_MAX_SCREENED_ROWS = 20_000
MAX_CONFOUND_COUNT = 16


class ConfoundSelection(NamedTuple):
    """The candidates associated with one label, strongest association first."""

    #: Candidates that can each be held fixed.
    associated: list[ConfoundCandidate]
    #: Candidates that determine the label, and so cannot be held fixed.
    determining: list[ConfoundCandidate]
    #: The subset of ``associated`` that can be held fixed jointly.
    joint: list[ConfoundCandidate]


def select_confounds(
    target: Target, candidates: Sequence[ConfoundCandidate], groups: Tensor, rows: RowIndices, policy: Policy
) -> ConfoundSelection:
    """Test each candidate for association with a label.

    Parameters
    ----------
    target, groups
        The label and the group index of every row.
    candidates
        The variables to test.
    rows
        The rows to use, which exclude the test rows.
    policy
        Supplies ``association_z`` and ``determined_fraction``.
    """
    rows = rows[target.known.cpu().numpy()[rows]]
    if len(rows) > _MAX_SCREENED_ROWS:
        rows = np.random.default_rng(0).choice(rows, _MAX_SCREENED_ROWS, replace=False)
    selection = ConfoundSelection([], [], [])
    if not candidates or len(rows) < 2 * _MIN_STRATUM_ROWS:
        return selection
    target = target[groups.new_tensor(rows)]
    responses, weights = encode_target(target)
    group_indices = np.unique(groups.cpu().numpy()[rows], return_inverse=True)[1]
    centred = responses - weights @ responses
    z_scores = [
        _compute_association_z(_cut_at_quantiles(c, rows), rows, centred, weights, group_indices) for c in candidates
    ]
    ranked = [candidates[i] for i in np.argsort(z_scores)[::-1].tolist() if z_scores[i] > policy.association_z]
    for candidate in ranked[:MAX_CONFOUND_COUNT]:
        candidate = _cut_by_label(candidate, rows, responses, weights)
        if is_determined(target, [candidate], rows, policy):
            selection.determining.append(candidate)
            continue
        selection.associated.append(candidate)
        if not selection.joint or not is_determined(target, [*selection.joint, candidate], rows, policy):
            selection.joint.append(candidate)
    return selection


def is_determined(
    target: Target,
    candidates: Sequence[ConfoundCandidate],
    rows: RowIndices,
    policy: Policy,
    min_discordant_rows: float = 0.25,
) -> bool:
    """Return whether ``target``, the label on ``rows``, is a function of ``candidates``.

    A categorical label is if fewer than ``min_discordant_rows`` contradict it. One such row counts as 0.5 or more.
    """
    responses, weights = encode_target(target)
    residuals = SparseRegression(build_design_matrix(candidates, rows), weights).compute_residuals(responses)
    if not target.numeric:
        return count_discordant_rows(target, residuals) < min_discordant_rows
    unexplained = weights @ np.square(residuals[:, 0]) / (weights @ np.square(responses[:, 0] - weights @ responses))
    # Strata only approximate a curved relation, but ranks show a monotonic one exactly.
    for candidate in candidates:
        if candidate.is_numeric and np.ptp(numbers := candidate.values[rows][weights > 0]) > 0:
            unexplained = min(unexplained, 1 - spearmanr(numbers, responses[weights > 0, 0]).statistic ** 2)
    return bool(unexplained < policy.determined_fraction)


def _compute_association_z(
    candidate: ConfoundCandidate, rows: RowIndices, centred: Matrix, weights: Matrix, groups: NDArray[np.int64]
) -> float:
    """Return the z score of the covariance between the label and its stratum's mean in the other folds."""
    strata = candidate.assign_strata(rows)
    stratum_count = int(strata.max()) + 1
    # Multiplicative hashing, since groups in their given order may alternate between classes.
    cells = (groups * 2654435761 >> 16) % _FOLD_COUNT * stratum_count + strata

    def sum_other_folds(values: Matrix) -> Matrix:
        sums = np.bincount(cells, values, _FOLD_COUNT * stratum_count).reshape(_FOLD_COUNT, -1)
        return (sums.sum(0) - sums).ravel()[cells]

    stratum_weights = sum_other_folds(weights) + weights.mean()
    products = sum(column * sum_other_folds(weights * column) for column in centred.T) / stratum_weights
    covariance = float(weights @ products)
    return covariance / max(float(np.linalg.norm(np.bincount(groups, weights * (products - covariance)))), 1e-12)


def _cut_at_quantiles(candidate: ConfoundCandidate, rows: RowIndices) -> ConfoundCandidate:
    if not candidate.is_numeric or np.isnan(numbers := candidate.values[rows]).all():
        return candidate
    return replace(candidate, cut_points=np.nanquantile(numbers, np.arange(1, _QUANTILE_COUNT) / _QUANTILE_COUNT))


def _cut_by_label(
    candidate: ConfoundCandidate, rows: RowIndices, responses: Matrix, weights: Matrix
) -> ConfoundCandidate:
    """Stratify a numeric ``candidate`` where the label's mean changes, minimising within-stratum association."""
    if not candidate.is_numeric:
        return candidate
    from sklearn.tree import DecisionTreeRegressor

    known = ~np.isnan(candidate.values[rows])
    # The tree computes in float32, which holds ranks exactly.
    levels, ranks = np.unique(candidate.values[rows][known], return_inverse=True)
    min_rows = max(_MIN_STRATUM_ROWS, len(rows) // 200)
    tree = DecisionTreeRegressor(max_leaf_nodes=_MAX_STRATUM_COUNT, min_samples_leaf=min_rows, random_state=0)
    nodes = tree.fit(ranks[:, None], responses[known], sample_weight=weights[known]).tree_
    below = np.sort(nodes.threshold[nodes.feature == 0]).astype(int)
    return replace(candidate, cut_points=(levels[below] + levels[below + 1]) / 2)
