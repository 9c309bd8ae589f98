"""Parsing numbers and dates in locale-specific and spreadsheet formats."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DecimalMark = Literal[".", ","]

#: The lower-case spellings of a missing number.
MISSING_WORDS = frozenset({"na", "n/a", "#n/a", "nan", "null", "none", "#div/0!", "#value!", "#ref!", "#num!"})

_NUMBER_PATTERNS = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}([, ]\d{3})+)(\.\d*)?(e[-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([. ]\d{3})+)(,\d+)?(e[-+]?\d+)?"),
}
#: If this many numbers all have three digits after a point, and others are integers, the point separates thousands.
_MIN_GROUPED_COUNT = 20
_NEGATIVE = re.compile(r"\((\d[\d., ]*)\)|(\d[\d., ]*)-")
_UNIT = re.compile(r"[$€£¥]\s?|\s?[%€]$")
_DATE = re.compile(
    r"\d{4}([-/.])\d\d?\1\d|\d\d?([-/.])\d\d?\2\d\d|\d{4}-\d\d$|(\d\d?[ -][a-z]{3,9}|[a-z]{3,9} \d\d?,)[ -]\d\d",
    re.IGNORECASE,
)
_DAY_AND_MONTH_FORMATS = (
    *(f"%{first}{separator}%{second}{separator}" for separator in "/.-" for first, second in ("dm", "md")),
    *(template.format(month) for template in ("%d %{} ", "%d-%{}-", "%{} %d, ") for month in "bB"),
)
_DATE_FORMATS = (
    "ISO8601",
    *(
        date + time
        for date in ("%y-%m-%d", *(start + year for start in _DAY_AND_MONTH_FORMATS for year in ("%Y", "%y")))
        for time in ("", " %H:%M", " %H:%M:%S")
    ),
)
#: The dates from which the candidate formats are selected.
_DATE_SAMPLE_SIZE = 20
#: Two-digit years are 1969 to 2068. Dates on both sides of that limit appear further apart than this.
_MAX_TWO_DIGIT_YEAR_RANGE = 50


def infer_decimal_mark(words: Iterable[str]) -> DecimalMark | None:
    """Return the decimal mark of most unambiguous ``words``, such as "1,5" and "1.234,5" but not "1,234"."""
    point_majority = sum(
        bool(_NUMBER_PATTERNS["."].fullmatch(word)) - bool(_NUMBER_PATTERNS[","].fullmatch(word)) for word in words
    )
    return None if point_majority == 0 else "." if point_majority > 0 else ","


def parse_numbers(words: Sequence[str], default: DecimalMark | None = None) -> NDArray[np.float64]:
    """Parse ``words`` as floats, NaN on failure. ``default`` is the decimal mark to use if theirs is ambiguous."""
    if infer_decimal_mark(words[:_MIN_GROUPED_COUNT]) == "." or not any("." in word for word in words):
        with suppress(ValueError):  # Fast path for standard notation.
            return np.array(words, float)
    words = [word.casefold().replace("−", "-") for word in words]
    mark = infer_decimal_mark(words)
    if mark is None:
        point_count, integer_count = sum("." in word for word in words), sum(word.isdecimal() for word in words)
        mark = default or ("," if point_count >= _MIN_GROUPED_COUNT and integer_count > 1 else ".")
    thousands = "," if mark == "." else "."
    pattern, translation = _NUMBER_PATTERNS[mark], str.maketrans({thousands: None, " ": None, mark: "."})
    return np.array(
        [_parse_float(word.translate(translation) if pattern.fullmatch(word) else word) for word in words], float
    )


def _parse_float(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return np.nan


def strip_number_format(word: str) -> str:
    """Remove a currency or percent sign from ``word``, and convert the accounting forms "(12)" and "12-" to "-12"."""
    if word[-1:].isdecimal() and word.isascii() and "$" not in word:
        return word
    word = _UNIT.sub("", word)
    return f"-{negative[1] or negative[2]}" if (negative := _NEGATIVE.fullmatch(word)) else word


def is_quantity(word: str) -> bool:
    """Return whether the word is a number or a date, in any of the forms read here."""
    stripped = strip_number_format(word.casefold().replace("−", "-"))
    is_number = any(pattern.fullmatch(stripped) for pattern in _NUMBER_PATTERNS.values())
    return any(map(str.isdecimal, stripped)) and (is_number or bool(_DATE.match(word)))


def has_dates(words: Sequence[str]) -> bool:
    """Return whether most of the words have the form of a date."""
    return 2 * sum(bool(_DATE.match(word)) for word in words) > len(words)


def parse_dates(words: Sequence[str]) -> NDArray[np.float64]:
    """Parse ``words`` as fractional years in the date format that matches most of them; NaN on failure.

    Raises ``ValueError`` if no format fits most words, or if the order of the fields or the century is ambiguous.
    """
    advice = "write dates as YYYY-MM-DD"
    sample = words[:: max(1, len(words) // _DATE_SAMPLE_SIZE)]
    years_by_format = {
        date_format: _parse_years(words, date_format)
        for date_format in _DATE_FORMATS
        if pd.to_datetime(sample, format=date_format, errors="coerce", utc=True).notna().any()
    }
    parsed_counts = {date_format: int(np.isfinite(years).sum()) for date_format, years in years_by_format.items()}
    max_count = max(parsed_counts.values(), default=0)
    if 2 * max_count <= len(words):
        raise ValueError(f"its dates have no single known format; {advice}")
    best, *tied = (date_format for date_format, count in parsed_counts.items() if count == max_count)
    years = years_by_format[best]
    if any((abs(years_by_format[date_format] - years) > 0).any() for date_format in tied):
        raise ValueError(f"in its dates the order of day, month and year is ambiguous; {advice}")
    if "%y" in best and np.nanmax(years) - np.nanmin(years) > _MAX_TWO_DIGIT_YEAR_RANGE:
        raise ValueError(f"its dates have two-digit years, and their century is ambiguous; {advice}")
    return years


def _parse_years(words: Sequence[str], date_format: str) -> NDArray[np.float64]:
    dates = pd.to_datetime(words, format=date_format, errors="coerce", utc=True)
    days = dates.day_of_year - 1 + (dates - dates.normalize()) / pd.Timedelta(days=1)
    return np.asarray(dates.year + days / (365 + dates.is_leap_year), float)
