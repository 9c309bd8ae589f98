"""The options and the result type that all table readers share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.core.errors import format_names


@dataclass(frozen=True)
class TableOptions:
    """User-supplied options for parsing a table. A list of columns may also be a comma-separated string."""

    #: The encoding of a text file; by default UTF-8.
    encoding: str | None = None
    #: The column names of a file that has no header.
    columns: str | Sequence[str] | None = None
    #: The two columns that hold the members of each contrast pair.
    pair: str | Sequence[str] | None = None
    #: The column of inputs, or the two that make a sentence pair.
    text: str | None = None
    #: Whether to recognise contrast pairs and choices that ``pair`` does not name. A prompt to continue has no answer.
    find_pairs: bool = True
    #: Whether a completion column is appended to the prompt column. A prompt to continue is read alone.
    join_completions: bool = True


def parse_column_names(names: str | Sequence[str] | None) -> list[str]:
    return [str(name).strip() for name in (names.split(",") if isinstance(names, str) else names or [])]


@dataclass(frozen=True, eq=False)
class ParsedTable:
    """The table read from one source, with metadata that its layout implies."""

    table: pd.DataFrame
    #: Phrases for the results' summary that report omitted or rearranged rows.
    notes: tuple[str, ...] = ()
    #: The line of the file on which each row starts.
    lines: Sequence[int] | None = None
    #: The columns that the layout itself marks as the labels.
    concepts: tuple[str, ...] = ()
    test: NDArray[np.bool_] | None = None
    by_token: bool = False
    #: Whether the format stores numbers as text, as CSV does.
    untyped: bool = False
    #: The columns that the layout marks as contexts only.
    contexts: tuple[str, ...] = ()
    #: The column by which the layout groups its rows, unless the user gives another.
    group_column: str | None = None

    def with_notes(self, *notes: str) -> "ParsedTable":
        return replace(self, notes=(*self.notes, *notes))


def describe_omission(reason: str, numbers: Sequence[int], unit: str = "line") -> list[str]:
    """Return a note such as "left out lines 1, 2 (title)" in a list, which is empty if ``numbers`` is."""
    return [f"left out {unit}{'s' * (len(numbers) > 1)} {format_names(numbers)} ({reason})"] if len(numbers) else []


def build_class_columns(paths: Sequence[Sequence[str]]) -> dict[str, list[str | None]]:
    """Convert ``paths`` of nested class names, outermost first, to the columns ``label``, ``label2``, …"""
    return {
        f"label{level + 1}" if level else "label": [path[level] if level < len(path) else None for path in paths]
        for level in range(max(map(len, paths), default=0))
    }
