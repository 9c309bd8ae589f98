"""Splitting a CSV or TSV file into lines of cells. The quote is always the double quote."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypedDict

from shapeprobe.data.readers.header import (
    SAMPLE_LINE_COUNT,
    TableLine,
    classify_cells,
    find_first_full_line,
    get_modal_width,
)

_SEPARATORS = "\t;,|"
_MAX_CELL_LENGTH = 2**31 - 1


class _Dialect(TypedDict):
    delimiter: str
    skipinitialspace: bool


def split_lines(text: str, suffix: str, names: Sequence[str] = ()) -> list[TableLine]:
    """Split ``text`` into lines of cells, given any column ``names``. ``ValueError`` names a malformed line."""
    if len(names) == 1 and suffix == ".txt":
        return [
            TableLine(number, [line.rstrip("\r\n")]) for number, line in enumerate(_iterate_physical_lines(text), 1)
        ]
    with _allow_long_cells():
        separator = _infer_separator(text, suffix)
        dialect: _Dialect = {"delimiter": separator, "skipinitialspace": _has_initial_spaces(text, separator)}
        # Many TSV files quote nothing, so that a quotation mark is part of the text.
        unquoted = _parse_unquoted(text, dialect) if separator == "\t" and '"' in text else None
        try:
            lines = list(_parse_lines(text, strict=True, **dialect))
            _reject_merged_rows(lines, separator)
        except ValueError:
            if unquoted is None:
                raise
            return unquoted
        return unquoted if unquoted is not None and _has_bare_quotes(unquoted, lines) else lines


@contextmanager
def _allow_long_cells() -> Iterator[None]:
    previous_limit = csv.field_size_limit(_MAX_CELL_LENGTH)
    try:
        yield
    finally:
        csv.field_size_limit(previous_limit)


def _iterate_physical_lines(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")


def _parse_lines(text: str, **dialect: Any) -> Iterator[TableLine]:
    reader, start = csv.reader(_iterate_physical_lines(text), **dialect), 1
    try:
        for cells in reader:
            yield TableLine(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"line {start:,} has a cell that opens with a quote and does not end with one;"
            " put the whole cell in quotes, and write each quote inside it as two, with no backslash"
        ) from error


def _sample_lines(text: str, separator: str, **dialect: Any) -> list[TableLine]:
    return list(
        islice(
            (line for line in _parse_lines(text, delimiter=separator, **dialect) if not line.is_blank),
            SAMPLE_LINE_COUNT,
        )
    )


def _infer_separator(text: str, suffix: str) -> str:
    """Return a tab for a TSV file that has one, else the separator with the fewest lines of irregular width."""
    default = "\t" if suffix in (".tsv", ".tab") else ","
    if default == "\t" and default in text:
        return default
    irregular_counts = {}
    for separator in (separator for separator in _SEPARATORS if separator in text):
        sample = _sample_lines(text, separator, skipinitialspace=True)
        if (width := get_modal_width(sample)) < 2:
            continue
        # A character that occurs only inside cells does not split the header, so the first line that it splits is data.
        index = find_first_full_line(sample)
        if not index or not classify_cells(sample[index], sample[index + 1 :]).is_data:
            irregular_counts[separator] = sum(len(line.cells) != width for line in sample)
    return min(irregular_counts, key=irregular_counts.__getitem__, default=default)


def _has_initial_spaces(text: str, separator: str) -> bool:
    """Return whether a space or an opening quote follows every separator, the header's too."""
    if separator + " " not in text or not (sample := _sample_lines(text, separator, quoting=csv.QUOTE_NONE)):
        return False
    width = get_modal_width(_sample_lines(text, separator, skipinitialspace=True))
    rows = [line.cells[1:] for line in sample if len(line.cells) == width]
    return bool(rows) and width > 1 and all(cell.startswith((" ", '"')) for cells in rows for cell in cells if cell)


def _parse_unquoted(text: str, dialect: _Dialect) -> list[TableLine] | None:
    """Parse ``text`` without quoting; return None unless all lines from the header on have equal width."""
    lines = list(_parse_lines(text, quoting=csv.QUOTE_NONE, **dialect))
    non_blank = [line for line in lines if not line.is_blank]
    table = non_blank[find_first_full_line(non_blank[:SAMPLE_LINE_COUNT]) :]
    return lines if len({len(line.cells) for line in table}) == 1 else None


def _has_bare_quotes(unquoted: Sequence[TableLine], quoted: Sequence[TableLine]) -> bool:
    """Return whether a quote occurs in an unquoted cell, which shows that the file does not use quoting."""
    starts = {line.number for line in quoted}
    return any('"' in cell and cell[0] != '"' for line in unquoted if line.number in starts for cell in line.cells)


def _reject_merged_rows(lines: Sequence[TableLine], separator: str) -> None:
    """Raise ``ValueError`` if two unmatched quotes merged several regular rows into one multi-line cell."""
    spanning = [line for line in lines if any("\n" in cell or "\r" in cell for cell in line.cells)]
    if len(spanning) > max(2, len(lines) // 100):
        return
    others = [line for line in lines[:SAMPLE_LINE_COUNT] if line not in spanning]
    max_empty_count = max((line.cells.count("") for line in others), default=0)
    for line in spanning:
        inner = [part.rstrip("\r\n").split(separator) for part in _iterate_physical_lines(separator.join(line.cells))]
        is_regular = min(len(inner), len(line.cells)) > 1 and all(len(cells) == len(line.cells) for cells in inner)
        # A doubled quote inside the cell shows that the enclosing quotes are intentional.
        if is_regular and '"' not in "".join(line.cells) and all(cells.count("") <= max_empty_count for cells in inner):
            counts = [classify_cells(TableLine(line.number, cells), others) for cells in inner[:SAMPLE_LINE_COUNT]]
            if all(count.values and not count.names and not count.unseen_words for count in counts):
                raise ValueError(
                    f"a quote on line {line.number:,} is not closed until line {line.number + len(inner) - 1:,},"
                    " and makes one cell of the rows between; put each of those two texts in quotes, and double"
                    " those inside it"
                )
