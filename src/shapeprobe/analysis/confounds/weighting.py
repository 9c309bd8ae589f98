"""Row weights under which a label is independent of its confounds."""

from collections.abc import Sequence

import numpy as np

from shapeprobe.analysis.confounds.candidates import ConfoundCandidate, RowIndices, build_design_matrix
from shapeprobe.analysis.confounds.regression import Matrix, SparseRegression, encode_target
from shapeprobe.solvers.target import Target

_CLIPPED_QUANTILE = 0.99


def compute_balancing_weights(target: Target, candidates: Sequence[ConfoundCandidate], rows: RowIndices) -> Matrix:
    """Return a weight for each of ``rows`` that makes ``target`` independent of ``candidates``.

    Classes get overlap weights, the probability of any other class given the candidates (Li, Morgan and Zaslavsky
    2018). A number gets the ratio of its marginal to its conditional Gaussian density, clipped against outliers.
    """
    labels, weights = encode_target(target)
    residuals = SparseRegression(build_design_matrix(candidates, rows), weights).compute_residuals(labels)
    if not target.numeric:
        return np.clip((residuals * (2 * labels - 1 if target.binary else labels)).sum(1), 0, 1)
    conditional, marginal = np.square(residuals[:, 0]), np.square(labels[:, 0] - weights @ labels)
    log_ratio = (conditional / (weights @ conditional) - marginal / (weights @ marginal)) / 2
    return np.exp(np.minimum(log_ratio - np.quantile(log_ratio[weights > 0], _CLIPPED_QUANTILE), 0))
