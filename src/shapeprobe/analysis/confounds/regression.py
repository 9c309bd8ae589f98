"""Weighted least squares on a sparse design matrix, and labels as its responses."""

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.linalg import splu

from shapeprobe.solvers.target import Target

type Matrix = NDArray[np.float64]

# Indicators of strata are collinear. This ridge penalty, as a fraction of the total weight, makes the solution unique.
_RIDGE = 1e-11


class SparseRegression:
    """One factorisation of the normal equations, for any number of responses. Rows of weight 0 are only predicted."""

    def __init__(self, design: sparse.csr_array, weights: Matrix, ridge: float = _RIDGE) -> None:
        self._design = design
        self._weighted_transpose = (design * weights[:, None]).T.tocsr()
        penalty = ridge * weights.sum() * sparse.eye_array(design.shape[1])
        self._factorisation = splu((self._weighted_transpose @ design + penalty).tocsc())

    def predict(self, responses: Matrix) -> Matrix:
        """Return the fitted values of ``[rows, outputs]`` ``responses``."""
        return self._design @ self._factorisation.solve(self._weighted_transpose @ responses)

    def compute_residuals(self, responses: Matrix) -> Matrix:
        """Return ``responses`` minus their fitted values."""
        return responses - self.predict(responses)


def encode_target(target: Target) -> tuple[Matrix, Matrix]:
    """Return ``target`` as ``[rows, outputs]`` responses, and class-balancing row weights that sum to 1."""
    return target.encoded.cpu().numpy().astype(float), target.weights.cpu().numpy().astype(float)


def count_discordant_rows(target: Target, residuals: Matrix) -> float:
    """Return the residual sum of squares, in units of one misclassified row or of a numeric label's variance."""
    return float(np.square(residuals[target.known.cpu().numpy()]).sum()) / (1 if target.output_count == 1 else 2)
