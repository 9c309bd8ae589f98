"""Deciding which spellings in a column name the same class."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.text import BOOLEAN_ALIASES
from shapeprobe.data.readers.quantities import is_quantity

_TRUTH_DIGITS = {"0": "0", "0.0": "0", "1": "1", "1.0": "1"}
_TRUTH_INITIALS = {"y": "1", "t": "1", "n": "0", "f": "0"}


def normalise_truth_values(spellings: Sequence[str]) -> list[str]:
    """Return ``spellings`` with each Boolean spelling replaced by ``"1"`` or ``"0"``."""
    folded = {spelling.casefold() for spelling in spellings}
    replacements = BOOLEAN_ALIASES | _TRUTH_DIGITS
    has_both_words = len({BOOLEAN_ALIASES[word] for word in folded & BOOLEAN_ALIASES.keys()}) == 2
    if has_both_words and all(word in _TRUTH_INITIALS for word in folded if len(word) == 1 and word.isalpha()):
        replacements |= _TRUTH_INITIALS
    return [replacements.get(spelling.casefold(), spelling) for spelling in spellings]


def merge_spellings(spellings: Sequence[str], counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], list[str], bool]:
    """Merge the distinct ``spellings`` that differ in letter case, or that are the same truth value.

    Letter case distinguishes symbols, such as the chess pieces ``P`` and ``p`` or the formulas ``Co`` and ``CO``. These
    are single characters, and the entries of a column that has nothing longer than two.

    Returns
    -------
    indices
        The class index of each spelling.
    classes
        The name of each class, which is its most frequent spelling according to ``counts``.
    has_case_pairs
        Whether two classes differ only in letter case.
    """
    folded = {spelling.casefold() for spelling in spellings}
    max_symbol_length = 0 if folded in ({"y", "n"}, {"t", "f"}) else 2 if max(map(len, folded)) <= 2 else 1
    # In a column with other numbers, 0 and 1 are counts and not truth values.
    has_counts = any(is_quantity(word) for word in folded - _TRUTH_DIGITS.keys())
    keys = []
    for spelling, normalised in zip(spellings, normalise_truth_values(spellings), strict=True):
        if normalised in ("0", "1") and not (has_counts and spelling in _TRUTH_DIGITS):
            keys.append("true" if normalised == "1" else "false")
        else:
            keys.append(spelling if len(spelling) <= max_symbol_length else spelling.casefold())
    name_by_key = {keys[index]: spellings[index] for index in counts.argsort(kind="stable")}
    classes = sorted(name_by_key.values(), key=lambda name: (name.casefold(), name))
    index_by_name = {name: index for index, name in enumerate(classes)}
    indices = np.array([index_by_name[name_by_key[key]] for key in keys], np.int64)
    return indices, classes, len({name.casefold() for name in classes}) < len(classes)
