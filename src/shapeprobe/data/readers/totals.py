"""Finding the rows of a spreadsheet that are labelled as totals."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from shapeprobe.data.readers.quantities import parse_numbers, strip_number_format

_TOTAL = re.compile(
    r"\s*((grand |sub-? ?|overall )?totals?(?P<qualifier> .{1,20})?"
    r"|sum|summe|gesamt|合计|合計|итого|average|avg\.?|mean):?\s*",
    re.IGNORECASE,
)
#: The last rows, which are totals even without a matching sum if they lack a cell that every data row has.
_FOOTER_ROW_COUNT = 3
#: Totals are often rounded.
_SUM_TOLERANCE, _MEAN_TOLERANCE = 1e-4, 5e-3


def find_totals_rows(rows: Sequence[Sequence[Any]]) -> tuple[list[int], bool]:
    """Return the indices of the ``rows`` that are labelled as totals and are not data rows with that label.

    ``rows`` are non-blank and equally long. Also returns whether the last row is labelled so but is not among them.
    """
    footer_start = len(rows) - _FOOTER_ROW_COUNT
    candidates = {}
    for index, cells in enumerate(rows):
        for column, cell in enumerate(cells if index >= footer_start else cells[:2]):
            if isinstance(cell, str) and (match := _TOTAL.fullmatch(cell)):
                candidates[index] = column, match
    # A label that repeats in its column is a class, unless it is that of subtotals.
    repeat_counts = {
        (column, label): sum(cells[column] == label for cells in rows)
        for column, label in {(column, match[0]) for column, match in candidates.values()}
    }
    matches = {
        index: match
        for index, (column, match) in candidates.items()
        if repeat_counts[column, match[0]] == 1 or match[0].strip().casefold().startswith("sub")
    }
    if not 0 < len(matches) < len(rows):
        return [], False
    words = [[str(cell).strip() for cell in column] for column in zip(*rows, strict=True)]
    numbers = np.stack([parse_numbers([strip_number_format(word) for word in column]) for column in words], 1)
    is_empty = np.array([[not word for word in column] for column in words]).T
    is_data = ~np.isin(np.arange(len(rows)), list(matches))
    is_required = ~is_empty[is_data].any(0)
    totals: list[int] = []
    for index, match in matches.items():
        # A subtotal covers the rows since the previous one.
        sections = [numbers[start:index][is_data[start:index]] for start in (0, *totals[-1:])]
        is_incomplete_footer = index >= footer_start and not match["qualifier"] and is_empty[index, is_required].any()
        if is_incomplete_footer or any(_is_aggregate(numbers[index], section) for section in sections):
            totals.append(index)
    last = len(rows) - 1
    return totals, last in matches and last not in totals and not matches[last]["qualifier"]


def _is_aggregate(row: np.ndarray, section: np.ndarray) -> bool:
    """Return whether a number in ``row`` is the sum or mean of its ``section`` column, and not a repeated value."""
    sums, counts = np.nansum(section, 0), np.isfinite(section).sum(0)
    is_match = np.isclose(row, sums, rtol=_SUM_TOLERANCE) | np.isclose(row, sums / counts.clip(1), rtol=_MEAN_TOLERANCE)
    return bool((is_match & (counts > 2) & (section != row).all(0)).any())
