"""Inferring the type of a column from a sample of its cells."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.data.message_parts import get_message_text
from shapeprobe.data.readers.quantities import parse_numbers
from shapeprobe.data.words import join_words

#: The standard names of columns of string inputs, of list inputs, and of labels.
TEXT_NAMES = ("image", "audio", "text", "sentence", "statement", "prompt")
LIST_NAMES = ("messages", "conversation", "conversations", "tokens", "words", "input_ids")
LABEL_NAMES = ("labels", "label", "y", "targets", "target")


def format_cell(cell: Any) -> str:
    if not isinstance(cell, list | tuple | np.ndarray):
        return str(cell)
    return join_words(part if isinstance(part, str) else _format_part(part) for part in cell)[0]


def _format_part(part: Any) -> str:
    return f"{part.get('role')}: {get_message_text(part)}" if isinstance(part, Mapping) else str(part)


def find_column(columns: Iterable[Any], names: Iterable[str]) -> str | None:
    """Return the column that matches the earliest of the lower-case ``names``, ignoring case."""
    folded = {str(column).casefold(): column for column in columns}
    return next((folded[name] for name in names if name in folded), None)


def sample_cells(column: pd.Series) -> list[Any]:
    cells = column.dropna()
    return cells.iloc[:: max(1, len(cells) // 500)].tolist()


def is_blank(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        return column.isna()
    if isinstance(column.dtype, pd.StringDtype):
        return (column.fillna("").str.strip() == "").astype(bool)
    return column.isna() | np.array([isinstance(cell, str) and not cell.strip() for cell in column.tolist()], bool)


def is_array(column: pd.Series) -> bool:
    return any(isinstance(cell, list | tuple | np.ndarray) for cell in sample_cells(column)[:1])


def parse_floats(column: pd.Series) -> NDArray[np.float64]:
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan)
    words = column.astype(str)
    if words.str.contains("[,−]").any():
        return parse_numbers([str(word).strip() for word in words])
    return pd.to_numeric(words, errors="coerce").to_numpy(float, na_value=np.nan)


def is_measurement(column: pd.Series, *, allow_integers: bool = False) -> bool:
    """Return whether ``column`` is finite and numeric. Integer columns, often labels, need ``allow_integers``."""
    values = parse_floats(pd.Series(sample_cells(column)))
    return bool(len(values) and np.isfinite(values).all() and (allow_integers or (values != values.round()).any()))


def contains_words(column: pd.Series) -> bool:
    return any(isinstance(cell, str) and any(map(str.isalpha, cell)) for cell in sample_cells(column))


def is_prose(column: pd.Series) -> bool:
    cells = [str(cell) for cell in sample_cells(column)]
    long_count = sum(len(cell.split()) >= 3 or (len(cell) >= 8 and not cell.isascii()) for cell in cells)
    return long_count > 0.5 * len(cells) and len(set(cells)) > 0.2 * len(cells)


def is_sentence_pair(column: pd.Series) -> bool:
    cells = sample_cells(column)
    return bool(cells) and all(isinstance(cell, tuple) and list(map(type, cell)) == [str, str] for cell in cells)


def is_chat(cell: Any) -> bool:
    """Return whether one cell is a list of messages."""
    return (
        isinstance(cell, list | tuple | np.ndarray)
        and len(cell) > 0
        and all(isinstance(part, Mapping) and ("role" in part or {"from", "value"} <= part.keys()) for part in cell)
    )
