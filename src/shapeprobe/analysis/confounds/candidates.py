"""Variables that may confound a concept, and the design matrix that holds them fixed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from shapeprobe.data.concepts import Concept
from shapeprobe.data.labels import Labels

LENGTH_IN_TOKENS = "length in tokens"
LENGTH_IN_CHARACTERS = "length in characters"
TOKEN_IDENTITY = "token identity"
TOKEN_POSITION = "token position"

type RowIndices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class ConfoundCandidate:
    """A variable with one value for each row.

    Attributes
    ----------
    name
        The column's name, or that of a built-in variable.
    values
        Non-negative category codes with −1 where missing; or, if ``is_numeric``, numbers with NaN where missing.
    is_numeric
        Whether ``values`` are numbers.
    is_builtin
        Whether it is a property of the inputs, such as their length, rather than a column of the table.
    cut_points
        For a number, the sorted boundaries of the strata within which it counts as fixed.
    """

    name: str
    values: NDArray[Any]
    is_numeric: bool = False
    is_builtin: bool = False
    cut_points: NDArray[np.float64] | None = None

    @classmethod
    def from_column(cls, column: Concept) -> "ConfoundCandidate":
        """Build a candidate from a parsed label ``column``."""
        is_numeric = not column.classes
        return cls(column.name, np.where(column.known, column.values, np.nan if is_numeric else -1), is_numeric)

    def assign_strata(self, rows: RowIndices) -> NDArray[np.int64]:
        """Return the 0-based stratum index of each of ``rows``. Missing values form a separate stratum."""
        codes = self.values[rows]
        if self.is_numeric:
            cut_points = np.zeros(0) if self.cut_points is None else self.cut_points
            codes = np.where(np.isnan(codes), -1, cut_points.searchsorted(codes))
        return np.unique(codes, return_inverse=True)[1]


def collect_column_candidates(labels: Labels, concept: str) -> list[ConfoundCandidate]:
    """Return every column of ``labels``, including the source file, except ``concept`` and family members."""
    excluded = {concept, *(member for family in labels.families.values() for member in family)}
    columns = labels.covariates | labels.columns
    return [ConfoundCandidate.from_column(column) for name, column in columns.items() if name not in excluded]


def build_design_matrix(candidates: Sequence[ConfoundCandidate], rows: RowIndices) -> sparse.csr_array:
    """Build a ``[rows, features]`` matrix: an intercept, stratum indicators and standardised numeric values."""
    blocks = [sparse.csr_array(np.ones((len(rows), 1)))]
    for candidate in candidates:
        strata = candidate.assign_strata(rows)
        blocks.append(sparse.csr_array((np.ones(len(rows)), (np.arange(len(rows)), strata))))
        if candidate.is_numeric and not np.isnan(numbers := candidate.values[rows].astype(float)).all():
            standardised = np.nan_to_num(numbers - np.nanmean(numbers)) / (np.nanstd(numbers) or 1.0)
            blocks.append(sparse.csr_array(standardised[:, None]))
    return sparse.hstack(blocks, format="csr")
