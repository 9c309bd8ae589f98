"""Building a table from the lines of a CSV file or a worksheet.

Each line is read, or is named in a note as a title, a blank, a repeated header or totals, or causes an error.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import islice, zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapeprobe.core.text import format_count
from shapeprobe.data.readers.cells import LABEL_NAMES, LIST_NAMES, TEXT_NAMES
from shapeprobe.data.readers.parsed_table import ParsedTable, describe_omission
from shapeprobe.data.readers.quantities import MISSING_WORDS, is_quantity
from shapeprobe.data.readers.totals import find_totals_rows

#: The number of non-blank lines from which the header and the separator are inferred.
SAMPLE_LINE_COUNT = 200
_STANDARD_NAMES = {*TEXT_NAMES, *LIST_NAMES, *LABEL_NAMES, "id"}


class TableLine(NamedTuple):
    """The cells of one line, with its 1-based line number in the file."""

    number: int
    cells: list[Any]

    @property
    def words(self) -> list[str]:
        return [str(cell).strip() for cell in self.cells]

    @property
    def is_blank(self) -> bool:
        return not any(str(cell).strip() for cell in self.cells)


class CellCounts(NamedTuple):
    """How many cells of a line resemble the values of their columns, and how many resemble column names."""

    values: int
    #: Standard column names, and words above a column of numbers.
    names: int
    #: Words above a column of classes that lacks them. Each is a column name or a rare class.
    unseen_words: int

    @property
    def is_data(self) -> bool:
        return self.values > self.names + self.unseen_words


def classify_cells(line: TableLine, other_lines: Sequence[TableLine]) -> CellCounts:
    """Compare each cell of ``line`` with its column in ``other_lines``."""
    words = line.words
    columns = zip_longest(*(row for other in other_lines if (row := other.words) != words), fillvalue="")
    values = names = unseen_words = 0
    for word, cells in zip(words, columns, strict=False):
        column = [cell for cell in cells if cell and cell.casefold() not in MISSING_WORDS]
        if not word or not column or word.casefold() in MISSING_WORDS:
            continue
        if column.count(word) > 1:
            values += 1
        elif word.casefold() in _STANDARD_NAMES:
            names += 1
        elif 2 * sum(map(is_quantity, column)) > len(column):
            values += is_quantity(word)
            names += not is_quantity(word)
        elif 4 * len(set(column)) <= len(column):
            unseen_words += word not in column
        else:
            values += len(word.split()) >= 3 and 2 * sum(len(cell.split()) >= 3 for cell in column) > len(column)
    return CellCounts(values, names, unseen_words)


def get_modal_width(lines: Sequence[TableLine]) -> int:
    """Return the most frequent cell count of ``lines``; on a tie, the largest."""
    counts = Counter(len(line.cells) for line in lines)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def find_first_full_line(sample: Sequence[TableLine]) -> int:
    """Return the index of the first line of modal width that fills every mostly filled column but the first."""
    width = get_modal_width(sample)
    indices = [index for index, line in enumerate(sample) if len(line.cells) == width]
    is_filled = np.array([[bool(word) for word in sample[index].words] for index in indices])
    required = np.flatnonzero(is_filled.mean(0) > 0.5)[1:]
    filled_counts = is_filled.sum(1)
    return indices[(is_filled[:, required].all(1) & (filled_counts >= min(2, int(filled_counts.max()) - 1))).argmax()]


def build_table(lines: Sequence[TableLine], names: Sequence[str] = ()) -> ParsedTable:
    """Build a table from ``lines``; ``names`` overrides the header. ``ValueError`` names a malformed line."""
    sample = list(islice((line for line in lines if not line.is_blank), SAMPLE_LINE_COUNT))
    if not sample:
        return ParsedTable(pd.DataFrame())
    header = _replace_header(sample, names) if names else _find_header(sample)
    notes = describe_omission("title", [line.number for line in sample if line.number < header.number])
    if names and header.number:
        notes += describe_omission("the header that --columns replaces", [header.number])

    width, header_words = len(header.cells), header.words
    body, blank, repeated = [], [], []
    for line in lines:
        if line.is_blank and (line.number < header.number or len(line.cells) < 2 <= width):
            blank.append(line.number)
        elif line.number > header.number:
            if width > 1 and str(line.cells[0]).strip() == header_words[0] and line.words == header_words:
                repeated.append(line.number)
            else:
                body.append(TableLine(line.number, _fit_to_header(line, header)))
    filled = [line for line in body if not line.is_blank]
    totals_indices, has_unconfirmed_total = find_totals_rows([line.cells for line in filled])
    totals = {filled[index].number for index in totals_indices}
    notes += (
        describe_omission("blank", blank)
        + describe_omission("the header again", repeated)
        + describe_omission("totals", sorted(totals))
    )
    if has_unconfirmed_total:
        notes.append(f"kept line {filled[-1].number:,}, which is labelled as a total but is not the sum of the rows")
    body = [line for line in body if line.number not in totals]

    cells = pd.DataFrame([line.cells for line in body], columns=range(width), dtype=object)
    cells = cells.where(cells != "", None)
    selected = [index for index, name in enumerate(header_words) if name or cells[index].notna().any()]
    columns = [header_words[index] or f"column{position}" for position, index in enumerate(selected)]
    return ParsedTable(cells[selected].set_axis(columns, axis=1), tuple(notes), [line.number for line in body])


def _is_numbered_header(line: TableLine) -> bool:
    """Return whether the line ends in consecutive integers: pandas' default names 0, 1, 2, or years after a name."""
    numbers = [int(word) for word in line.words if word.isdecimal() and len(word) < 10]
    is_consecutive = bool(numbers) and line.words[-len(numbers) :] == [str(numbers[0] + i) for i in range(len(numbers))]
    is_default = is_consecutive and numbers[0] == 0 and len(numbers) == sum(map(bool, line.words))
    return is_default or (is_consecutive and len(numbers) > 1 and 1800 <= numbers[0] <= 2200)


def _replace_header(sample: Sequence[TableLine], names: Sequence[str]) -> TableLine:
    """Return a header of ``names``, with the line number of the header that it replaces, or 0 if there is none."""
    for index, line in enumerate(sample[: find_first_full_line(sample) + 1]):
        counts = classify_cells(line, sample[index + 1 :])
        if len(line.cells) == len(names) and (line.words == list(names) or counts.names > counts.values):
            return TableLine(line.number, list(names))
        if counts.is_data:
            break
    return TableLine(0, list(names))


def _find_header(sample: Sequence[TableLine]) -> TableLine:
    """Return the first full line or, if that is data, a partly filled line above it. Earlier lines are titles."""
    index = find_first_full_line(sample)
    counts = classify_cells(sample[index], sample[index + 1 :])
    is_data = counts.is_data and not _is_numbered_header(sample[index])
    # Without evidence of column names, a line is not the header if one above it has several cells.
    has_names = counts.names or counts.unseen_words or _follows_blank_line(sample, index)
    partial_lines = [line for line in sample[:index] if sum(map(bool, line.words)) > 1]
    if is_data or (partial_lines and not has_names):
        for line in partial_lines or sample[:index]:
            if not classify_cells(line, sample[index:]).is_data:
                return line
        width = len(sample[index].cells)
        advice = f"its {width} columns with --columns a,b,…" if width > 1 else "its column, as in --columns text"
        raise ValueError(f"it has no header: line {sample[0].number} looks like the data below it; name {advice}")
    if index + 2 >= len(sample) or sample[index + 1].words == sample[index].words:
        return sample[index]
    below = classify_cells(sample[index + 1], sample[index + 2 :])
    is_separated = _follows_blank_line(sample, index + 1)
    if below.values or not (below.names or (below.unseen_words and is_separated)):
        return sample[index]
    upper, lower = (_STANDARD_NAMES.intersection(map(str.casefold, line.words)) for line in sample[index : index + 2])
    is_title = bool(lower) and not upper and len(" ".join(sample[index].words).split()) > 1
    if is_title or (below.names and is_separated):
        return sample[index + 1]
    raise ValueError(
        f"lines {sample[index].number} and {sample[index + 1].number} both look like headers;"
        " delete the one that is a title or a row of units"
    )


def _follows_blank_line(sample: Sequence[TableLine], index: int) -> bool:
    return index > 0 and sample[index].number > sample[index - 1].number + 1


def _fit_to_header(line: TableLine, header: TableLine) -> list[Any]:
    """Pad or truncate ``line`` to the width of ``header``. Only empty cells after the last named column may differ."""
    width, count = len(header.cells), len(line.cells)
    if count == width:
        return line.cells
    named_width = max((index + 1 for index, word in enumerate(header.words) if word), default=width)
    if line.is_blank or (count >= named_width and not any(line.words[width:])):
        return (line.cells + [""] * width)[:width]
    source = f"the header on line {header.number:,} has" if header.number else "--columns names"
    advice = "; a text that contains the separator needs double quotes around it" if count > width else ""
    raise ValueError(f"line {line.number:,} has {format_count(count, 'cell')}, but {source} {width}{advice}")
