"""Inferring the type of a label column: binary, categorical, numeric or unusable."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.core.text import format_count, join_names
from shapeprobe.data.classes import merge_spellings, normalise_truth_values
from shapeprobe.data.missing_codes import MISSING_CODES, find_missing_codes
from shapeprobe.data.readers.cells import is_blank
from shapeprobe.data.readers.quantities import (
    MISSING_WORDS,
    DecimalMark,
    has_dates,
    infer_decimal_mark,
    parse_dates,
    parse_numbers,
    strip_number_format,
)

ConceptKind = Literal["categorical", "numeric"]

MAX_CLASSES = 200
MIN_ROWS_PER_CLASS = 10
#: Integer columns with more distinct values than this are quantities, not class ids.
MAX_INTEGER_CLASSES = 20
#: A column that was not requested is skipped if its rare classes contain more than this fraction of its rows.
MAX_RARE_FRACTION = 0.1
#: Non-numeric cells in a numeric column count as typos up to this fraction of the rows, or this many rows.
_MAX_TYPO_FRACTION, _MAX_TYPO_ROWS = 0.02, 3
_CODE_SPELLINGS = frozenset(map(str, MISSING_CODES))
#: The spreadsheet serial dates of 1927 and 2064.
_MIN_SERIAL_DATE, _MAX_SERIAL_DATE = 10_000, 60_000

_DATE_NAME = re.compile(r"(^|[_ ])date($|[_ ])", re.IGNORECASE)
ID_NAME = re.compile(r"(?i:(^|[_ ])(ids?|idx|index|row|uid|uuid|guid)$|^(unnamed: 0|column0+|c0)$)|[a-z](ID|Id)$")
_COUNTER_NAME = re.compile(r"(^|[_ ])(item|example|sample|record|line|key|no\.?|nr\.?|#)$", re.IGNORECASE)


class UnusableColumnError(Exception):
    """The column cannot be probed. The message says why; it is saved with results, so it quotes no cell."""

    def __init__(self, reason: str, covariate: "Concept | None" = None) -> None:
        super().__init__(reason)
        #: The column with every class kept, if it is categorical and only its class counts prevent probing.
        self.covariate = covariate


@dataclass(frozen=True, eq=False)
class Concept:
    """A parsed label column, with one value for each row and a mask of the rows whose value is known."""

    name: str
    values: NDArray[Any]  # class indices, or numbers when there are no classes; zero where unknown
    known: NDArray[np.bool_]
    classes: tuple[str, ...] = ()
    #: The row count of each rare class, and of each typo in a numeric column. Their rows count as unknown.
    rare: dict[str, int] = field(default_factory=dict)
    #: Sentences on how the cells were interpreted. They are saved with results, so they quote no cell.
    notes: tuple[str, ...] = ()


def parse_concept(
    name: str,
    column: pd.Series,
    fitting: NDArray[np.bool_],
    kind: ConceptKind | None = None,
    *,
    is_requested: bool = False,
    decimal: DecimalMark | None = None,
    is_family_member: bool = False,
) -> Concept:
    """Parse ``column`` as a categorical or numeric concept, or raise ``UnusableColumnError``.

    ``fitting`` masks the non-test rows, on which class sizes are counted. ``is_requested`` is true if the user named
    the column, and ``decimal`` is the table's decimal mark. With ``kind`` or ``is_family_member`` (such as a board of
    −1, 0 and 1), an ambiguous missing-value code is treated as a value.
    """
    is_requested = is_requested or kind is not None
    if isinstance(column.dtype, pd.CategoricalDtype):
        kind, column = kind or "categorical", column.astype(object)
    codes, words = _factorize_cells(column)
    known = codes >= 0
    counts = np.bincount(codes[known], minlength=len(words))
    has_numeric_dtype = pd.api.types.is_numeric_dtype(column)
    numbers, notes = _parse_quantities(name, words, counts, "." if has_numeric_dtype else decimal, kind)
    # "NA" is a missing value in a numeric column, but a class in a text column.
    is_non_numeric = np.isnan(numbers)
    is_non_numeric[is_non_numeric] = [words[i].casefold() not in MISSING_WORDS for i in np.flatnonzero(is_non_numeric)]
    if kind == "numeric" and (is_non_numeric.any() or np.isnan(numbers).all()):
        raise InputError(f"{name} cannot be numeric: it contains {words[is_non_numeric.argmax()]!r}")
    values, is_ambiguous = numbers[codes], False
    if np.isnan(numbers).all() or not _are_typos(is_non_numeric, counts):
        if len(words) > MAX_INTEGER_CLASSES and 0 < is_non_numeric.mean() < 0.1 and kind is None:
            raise UnusableColumnError(
                f"it holds numbers, but row {(known & is_non_numeric[codes]).argmax()} is not a number"
            )
        # In a text column, a number is a missing-value code only if it is the only number.
        levels = np.unique(numbers[~np.isnan(numbers)])
        missing_codes = [int(level) for level in levels if len(levels) == 1 and level < 0 and level in MISSING_CODES]
        is_missing = known & np.isin(values, missing_codes)
        concept = _parse_word_classes(name, codes, words, known & ~is_missing, fitting, is_requested)
    else:
        if (infinite := np.flatnonzero(known & np.isinf(values))).size:
            raise InputError(f"{name} is infinite in row {infinite[0]}")
        known &= ~np.isnan(values)
        missing_codes = find_missing_codes(values[known], keep_ambiguous=kind is not None or is_family_member)
        is_ambiguous = bool(missing_codes) and not find_missing_codes(values[known], keep_ambiguous=True)
        is_missing = known & np.isin(values, missing_codes)
        concept = _build_from_numbers(name, values, known & ~is_missing, fitting, kind, is_requested)
        rare = concept.rare | {words[i]: int(counts[i]) for i in np.flatnonzero(is_non_numeric)}
        concept = replace(concept, rare=rare, notes=notes)
    if not missing_codes:
        return concept
    note = f"In {name}, {join_names(list(map(str, missing_codes)))} marks a missing label"
    note += f" ({format_count(int(is_missing.sum()), 'row')})"
    if is_ambiguous:
        note += f"; --kind {name}={'categorical' if concept.classes else 'numeric'} keeps it as a value"
    return replace(concept, notes=(*concept.notes, f"{note}."))


def _parse_word_classes(
    name: str,
    codes: NDArray[np.int64],
    words: list[str],
    known: NDArray[np.bool_],
    fitting: NDArray[np.bool_],
    is_requested: bool,
) -> Concept:
    """Build a categorical concept from ``codes``, which index the distinct spellings in ``words``."""
    present, counts = np.unique(codes[known], return_counts=True)
    spellings = [words[index] for index in present]
    class_indices = np.zeros(len(words), np.int64)
    class_indices[present], classes, has_case_pairs = merge_spellings(spellings, counts)
    notes = []
    if len(classes) < len(set(spellings)):
        notes.append(f"In {name}, {len(set(spellings)):,} spellings are merged into {len(classes):,} classes.")
    if has_case_pairs:
        notes.append(f"In {name}, symbols that differ only in letter case are separate classes.")
    return replace(
        _build_categorical(name, class_indices[codes], known, classes, fitting, is_requested), notes=tuple(notes)
    )


def _factorize_cells(column: pd.Series) -> tuple[NDArray[np.int64], list[str]]:
    """Return each row's index among the distinct cells of ``column`` (−1 if blank), and those cells as text."""
    try:
        codes, cells = pd.factorize(column)
    except TypeError:
        raise UnusableColumnError(
            "its cells are lists or objects; a label for each token needs --pool tokens"
        ) from None
    is_filled = ~is_blank(pd.Series(cells)).to_numpy()
    if not is_filled.any():
        raise UnusableColumnError("it is empty")
    # The appended entry maps the code −1 of a missing cell to −1.
    codes = np.append(np.where(is_filled, is_filled.cumsum() - 1, -1), -1)[codes]
    return codes, [unicodedata.normalize("NFKC", str(cell)).strip() for cell in cells[is_filled]]


def _are_typos(is_outlier: NDArray[np.bool_], counts: NDArray[np.int64]) -> bool:
    """Return whether the values masked by ``is_outlier`` have few enough rows in ``counts`` to be typos."""
    is_rare = counts[is_outlier].sum() <= min(max(_MAX_TYPO_ROWS, _MAX_TYPO_FRACTION * counts.sum()), counts.sum() / 2)
    return bool(is_rare and (counts[is_outlier] < MIN_ROWS_PER_CLASS).all())


def _parse_quantities(
    name: str, words: list[str], counts: NDArray[np.int64], decimal: DecimalMark | None, kind: ConceptKind | None
) -> tuple[NDArray[np.float64], tuple[str, ...]]:
    """Parse ``words`` as numbers or dates (NaN on failure), with a note if the interpretation is ambiguous."""
    truth_values = normalise_truth_values(words)
    is_other = np.array([word not in ("0", "1") for word in truth_values])
    is_other[is_other] = [words[i] not in _CODE_SPELLINGS for i in np.flatnonzero(is_other)]
    if _are_typos(is_other, counts):
        words = truth_values
    # With few distinct values, dates, prices and parenthesised numbers are class names.
    is_quantitative = kind == "numeric" or (kind is None and len(words) > MAX_INTEGER_CLASSES)
    stripped = [strip_number_format(word) for word in words] if is_quantitative else words
    numbers = parse_numbers(stripped, decimal)
    if is_quantitative and np.isnan(numbers).mean() > 0.5 and has_dates(words):
        try:
            return parse_dates(words), (f"The dates in {name} are read as years, with a fraction.",)
        except ValueError as error:
            raise UnusableColumnError(str(error)) from None
    if _DATE_NAME.search(name) and np.mean((numbers >= _MIN_SERIAL_DATE) & (numbers <= _MAX_SERIAL_DATE)) > 0.5:
        return numbers, (f"{name} looks like spreadsheet serial dates, and is read in days, not years.",)
    marks = (
        match[1] for i in np.flatnonzero(abs(numbers) >= 1000) if (match := re.search(r"([.,])\d{3}$", stripped[i]))
    )
    if (mark := next(marks, None)) is not None and infer_decimal_mark(stripped) is None:
        return numbers, (f"In {name}, {mark!r} before three digits is read as a thousands separator.",)
    return numbers, ()


def _build_from_numbers(
    name: str,
    values: NDArray[np.float64],
    known: NDArray[np.bool_],
    fitting: NDArray[np.bool_],
    kind: ConceptKind | None,
    is_requested: bool,
) -> Concept:
    levels, codes = np.unique(np.where(known, values, values[known].min()), return_inverse=True)
    is_integer = bool((levels == levels.round()).all())
    if not is_requested and is_integer and len(levels) > MAX_INTEGER_CLASSES:
        is_counter = len(levels) == known.sum() == levels[-1] - levels[0] + 1
        if ID_NAME.search(name) or (is_counter and _COUNTER_NAME.search(name)):
            raise UnusableColumnError("it is an id")
    has_few_levels = len(levels) <= (MAX_INTEGER_CLASSES if is_integer else 2)
    if kind == "categorical" or len(levels) < 2 or (kind is None and has_few_levels):
        return _build_categorical(name, codes, known, [f"{level:.12g}" for level in levels], fitting, is_requested)
    if (known & fitting).sum() < 2 * MIN_ROWS_PER_CLASS or np.ptp(values[known & fitting]) == 0:
        raise UnusableColumnError("too few of its training rows have a value")
    return Concept(name, np.where(known, values, 0.0), known)


def _build_categorical(
    name: str,
    codes: NDArray[Any],
    known: NDArray[np.bool_],
    classes: list[str],
    fitting: NDArray[np.bool_],
    is_requested: bool,
) -> Concept:
    if len(classes) < 2:
        raise UnusableColumnError("it has one class")
    if len(classes) > max(0.5 * known.sum(), MAX_INTEGER_CLASSES):
        raise UnusableColumnError("nearly every row has its own value, as an id or a text does")
    train_counts, row_counts = (np.bincount(codes[mask], minlength=len(classes)) for mask in (known & fitting, known))
    covariate = Concept(name, np.where(known, codes, 0).astype(np.int64), known, tuple(classes))
    is_frequent = train_counts >= MIN_ROWS_PER_CLASS
    if is_frequent.sum() > MAX_CLASSES:
        raise UnusableColumnError(f"it has {len(classes):,} classes, and the limit is {MAX_CLASSES}", covariate)
    if is_frequent.sum() < 2:
        second_count = np.sort(train_counts)[-2]
        raise UnusableColumnError(
            f"its second largest class has {second_count} training rows, and {MIN_ROWS_PER_CLASS} are needed",
            covariate,
        )
    rare_fraction = row_counts[~is_frequent].sum() / row_counts.sum()
    if not is_requested and rare_fraction > MAX_RARE_FRACTION and row_counts[~is_frequent].sum() >= MIN_ROWS_PER_CLASS:
        raise UnusableColumnError(
            f"{rare_fraction:.0%} of its rows are in classes with fewer than {MIN_ROWS_PER_CLASS} training rows;"
            " name it with --concept to probe the rest",
            covariate,
        )
    known = known & is_frequent[codes]
    values = np.where(known, (is_frequent.cumsum() - 1)[codes], 0).astype(np.int64)
    rare = {classes[i]: int(row_counts[i]) for i in np.flatnonzero(~is_frequent)}
    return Concept(name, values, known, tuple(classes[i] for i in np.flatnonzero(is_frequent)), rare)
