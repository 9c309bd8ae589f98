"""Expanding a column of lists into one label column for each position, or for each class that the lists name."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.data.classes import merge_spellings
from shapeprobe.data.concepts import MAX_CLASSES
from shapeprobe.data.messages import parse_json_value
from shapeprobe.data.readers.cells import LIST_NAMES, is_array, is_blank, sample_cells

_LABEL_LIST_NAMES = ("labels", "label", "y", "targets")
#: If a larger fraction of the lists repeat an entry, they hold a label for each position or token, and are not sets.
_MAX_REPEAT_FRACTION = 0.05
#: Up to four words. Entries become column names in saved results, so addresses, paths and sentences must not match.
_CLASS_NAME = re.compile(r"\s*([\w.&+'-]{1,60}(\s+|$)){0,4}")


class ExpandedTable(NamedTuple):
    table: pd.DataFrame
    #: The columns that ``names``, or the list of labels, specifies as the concepts.
    concepts: list[str]
    #: The indicator columns that replaced each column of class lists.
    indicators: dict[str, list[str]]


def expand_label_lists(table: pd.DataFrame, names: list[str] | None, excluded: Collection[str] = ()) -> ExpandedTable:
    """Expand each list column of ``table`` not in ``excluded``; ``names`` names the list positions or classes."""
    if names is not None and len(set(names)) < len(names):
        raise InputError(f"names must be unique, but the names repeat: {format_names(names)}")
    candidates = (name for name in table if name.casefold() not in {*LIST_NAMES, *map(str.casefold, excluded)})
    lists = {name: rows for name in candidates if (rows := _parse_lists(table[name])) is not None}
    source = next((name for name in lists if name.casefold() in _LABEL_LIST_NAMES), None)
    concepts, indicators = names or [], {}
    if names is not None and all(name in table for name in names):
        source = None
    elif source is None and names is not None:
        if not lists:
            raise unknown("column", next(name for name in names if name not in table), table.columns)
        source = min(lists, key=lambda name: abs(max(len(row) for row in lists[name] if row is not None) - len(names)))
    for name, rows in lists.items():
        is_source = name == source
        if _are_class_sets(rows, is_source=is_source):
            block = _encode_class_sets(name, rows, names if is_source else None)
            if block is None:
                continue
            block = block.rename(columns={c: f"{name}={c}" for c in block if not is_source or c in table})
            indicators[name] = list(block)
        elif is_source:
            block = _split_positions(name, rows, names)
            if conflicts := [column for column in block if column in table and column != name]:
                raise InputError(f"{conflicts[0]} is both a name in the list of {name} and a column")
        else:
            continue
        table = pd.concat([table.drop(columns=name), block], axis=1)
        concepts = list(block) if is_source else concepts
    return ExpandedTable(table, concepts, indicators)


def _parse_lists(column: pd.Series) -> list[Any] | None:
    """Return each cell's list (None if blank), parsing JSON or Python literals; None if it is not a list column."""
    if is_array(column):
        return [cell if isinstance(cell, list | tuple | np.ndarray) else None for cell in column.tolist()]
    sample = [] if pd.api.types.is_numeric_dtype(column) else sample_cells(column)
    if not sample or not all(isinstance(cell, str) and cell[:1] + cell[-1:] == "[]" for cell in sample):
        return None
    rows = [None if blank else parse_json_value(cell) for cell, blank in zip(column, is_blank(column), strict=True)]
    return rows if all(row is None or isinstance(row, list) for row in rows) else None


def _are_class_sets(rows: list[Any], *, is_source: bool) -> bool:
    """Return whether each list in ``rows`` is a set of class names or, if ``is_source``, of class indices."""
    lists = [row for row in rows if row is not None]
    has_equal_lengths = len(set(map(len, lists))) == 1
    if has_equal_lengths and not is_source:
        return False
    has_names = all(
        isinstance(entry, str) and (is_source or _CLASS_NAME.fullmatch(entry)) for row in lists for entry in row
    )
    has_indices = is_source and all(
        isinstance(entry, int | np.integer) and entry >= 0 for row in lists for entry in row
    )
    if not has_names and (has_equal_lengths or not has_indices):
        return False
    if np.mean([len(set(row)) < len(row) for row in lists]) > _MAX_REPEAT_FRACTION:
        return False
    # In lists of equal length, each position is its own variable unless a name occurs in several positions.
    by_position = [set(entries) for entries in zip(*lists, strict=False)]
    return not has_equal_lengths or sum(map(len, by_position)) > len(set().union(*by_position))


def _encode_class_sets(column: str, rows: list[Any], names: list[str] | None) -> pd.DataFrame | None:
    """Return one indicator column for each class in ``rows``, or None if there are no classes or too many."""
    counts = Counter(entry for row in rows if row is not None for entry in row if str(entry).strip())
    entries = list(counts)
    if not entries:
        return None
    if isinstance(entries[0], str):
        spellings = [entry.strip() for entry in entries]
        indices, classes, _ = merge_spellings(spellings, np.array(list(counts.values())))
    else:
        if names is not None and max(entries) >= len(names):
            raise InputError(f"{column} has the class index {max(entries)}, but there are {len(names)} names")
        class_ids, indices = np.unique(entries, return_inverse=True)
        classes = [f"{column}_{class_id}" if names is None else names[class_id] for class_id in class_ids]
    if names is None and len(classes) > MAX_CLASSES:
        return None
    index_by_entry = dict(zip(entries, indices, strict=True))
    indicators = np.zeros((len(rows), len(classes)), np.float32)
    for row_index, row in enumerate(rows):
        if row is None:
            indicators[row_index] = np.nan
        else:
            indicators[row_index, [index_by_entry[entry] for entry in row if entry in index_by_entry]] = 1
    block = pd.DataFrame(indicators, columns=classes)
    if names is None:
        return block
    if isinstance(entries[0], str) and (absent := [name for name in names if name not in classes]):
        raise unknown(f"class in {column} named", absent[0], classes)
    return block.reindex(columns=names, fill_value=0)


def _split_positions(column: str, rows: list[Any], names: list[str] | None) -> pd.DataFrame:
    width = len(names or next(row for row in rows if row is not None))
    for row_index, row in enumerate(rows):
        if row is not None and len(row) != width:
            expected = f"there are {width} names" if names else f"the first row has {width}"
            raise InputError(
                f"row {row_index} has {len(row)} {column}, but {expected}; a label for each token needs --pool tokens"
            )
    values = [[None] * width if row is None else np.ma.asarray(row).tolist() for row in rows]
    return pd.DataFrame(values, columns=names or [f"{column}_{index}" for index in range(width)])
