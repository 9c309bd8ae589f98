"""Labelled examples: which columns are inputs, which are concepts, and which rows are for testing."""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.files import PathLike
from shapeprobe.core.text import as_list, is_media_path
from shapeprobe.data.chats import contains_chats, parse_transcript
from shapeprobe.data.label_lists import expand_label_lists
from shapeprobe.data.readers.cells import (
    LIST_NAMES,
    TEXT_NAMES,
    contains_words,
    format_cell,
    is_array,
    is_blank,
    is_chat,
    is_measurement,
    is_prose,
    is_sentence_pair,
    parse_floats,
    sample_cells,
)
from shapeprobe.data.readers.conversations import InputParts, find_input_parts, has_input_column, parse_chat_columns
from shapeprobe.data.readers.pairs import PAIR_NAME, expand_pairs
from shapeprobe.data.readers.parsed_table import ParsedTable, TableOptions, parse_column_names
from shapeprobe.data.readers.tables import Table, drop_empty_rows, read_names, read_source

FILE_COLUMN = "file"
#: These names only break ties between several text columns, since such a column may also contain numbers.
_INPUT_NAMES = ("inputs", "input")
_DEFAULT_OPTIONS = TableOptions()
_NOTES_KEY = "shapeprobe_notes"


@dataclass(frozen=True, eq=False)
class Examples:
    """A table with one row for each model input, and metadata from the sources that it was read from."""

    table: pd.DataFrame
    test: NDArray[np.bool_] | None
    named: list[str]  # the concept columns that a names file, or a list of labels, specifies
    added: list[str]  # derived columns, which serve only as contexts
    directories: Sequence[Path | None]  # the directory of each row's source file
    #: If rows are tokens: the index of each row's sequence, and the text up to its token.
    sequences: NDArray[np.int64] | None = None
    token_texts: Sequence[str] | None = None
    #: Sentences that report the omitted or rearranged rows of each source.
    notes: tuple[str, ...] = ()
    #: Whether the layout has a label for each word, and so is read by token.
    labels_words: bool = False
    #: Whether a source stores its numbers as text.
    untyped: bool = False
    #: The name of the column that was made from the file names, where several sources were given.
    file_column: str | None = None
    #: The prompt and completion columns whose contents are in the column of inputs.
    input_parts: InputParts = field(default_factory=InputParts)
    #: The indicator columns that replaced each column of class lists.
    indicators: dict[str, list[str]] = field(default_factory=dict)
    #: The column by which the layout groups its rows, unless the user gives another.
    group_column: str | None = None

    @classmethod
    def read(
        cls,
        data: Table | Sequence[Table],
        *,
        test: Table | None = None,
        names: PathLike | list[str] | None = None,
        rows: Collection[int] = (),
        by_token: bool = False,
        options: TableOptions = _DEFAULT_OPTIONS,
    ) -> "Examples":
        """Read and concatenate the tables in ``data`` and ``test``, with one row for each model input.

        Empty rows are dropped and pairs become two rows, unless the unmodified row count is in ``rows``.
        """
        sources = list(data) if isinstance(data, list | tuple) else [data]
        all_sources = [*sources, *([] if test is None else [test])]
        parsed_tables = _arrange_rows([read_source(source, options) for source in all_sources], options, rows)
        notes = tuple(
            f"{Path(source).name if isinstance(source, str | Path) else 'The table'}: {'; '.join(parsed.notes)}."
            for source, parsed in zip(all_sources, parsed_tables, strict=True)
            if parsed.notes
        )
        notes += tuple(note for source in all_sources for note in getattr(source, "attrs", {}).get(_NOTES_KEY, ()))
        canonical_names = {name.casefold(): name for name in parsed_tables[0].table}
        tables = [parsed_tables[0].table]
        tables += [
            parsed.table.rename(columns=lambda name: canonical_names.get(name.casefold(), name))
            for parsed in parsed_tables[1:]
        ]
        # A treebank's columns are the features that happen to occur in it.
        missing_columns = [name for name in tables[0] if name not in tables[-1] and not parsed_tables[-1].by_token]
        if test is not None and missing_columns:
            raise InputError(
                f"the test table lacks {format_names(missing_columns)}; it has: {format_names(tables[-1].columns)}"
            )
        table, system = parse_chat_columns(pd.concat(_disambiguate_pair_ids(tables), ignore_index=True), options.text)
        if system is not None:
            notes += (f"The column {system} is the system prompt of each chat that has none.",)
        if rows and len(table) not in rows:
            message = f"there are {len(table):,} rows of labels but {min(rows):,} rows of activations"
            raise InputError(". ".join([message, *notes]))
        source_indices = np.repeat(np.arange(len(tables)), [len(part) for part in tables])
        prompt, completion = _find_redundant_columns(table, options.text)
        file_column = None
        if len(sources) > 1:
            file_column = f"source {FILE_COLUMN}" if FILE_COLUMN in table else FILE_COLUMN
            table[file_column] = np.array([*_name_sources(sources), None], dtype=object)[source_indices]
        added = [name for name in (*parsed_tables[0].contexts, prompt, system, file_column) if name is not None]
        named = None if names is None else read_names(names)
        labels_words = any(parsed.by_token for parsed in parsed_tables)
        indicators: dict[str, list[str]] = {}
        # By token, a list holds one label for each token, not one for each concept.
        if not by_token and not labels_words:
            table, named, indicators = expand_label_lists(table, named, parse_column_names(options.text))
        held_out = source_indices == len(sources)
        if test is None:
            held_out = np.concatenate(
                [np.zeros(len(s.table), bool) if s.test is None else s.test for s in parsed_tables]
            )
        directories = np.array([_get_directory(source) for source in all_sources], object)
        return cls(
            table,
            held_out if held_out.any() else None,
            named or list(parsed_tables[0].concepts),
            added,
            list(directories[source_indices]),
            notes=notes,
            labels_words=labels_words,
            untyped=any(parsed.untyped for parsed in parsed_tables),
            file_column=file_column,
            input_parts=InputParts(prompt, completion),
            indicators=indicators,
            group_column=parsed_tables[0].group_column,
        )

    def resolve_column(self, name: str) -> str:
        matches = [column for column in self.table if column.casefold() == name.strip().casefold()]
        if name not in self.table and len(matches) != 1:
            raise unknown("column", name, self.table.columns)
        return name if name in self.table else matches[0]

    def find_text_column(self, name: str | None, *, required: bool = False) -> str | None:
        if name is not None:
            return self.resolve_column(name)
        table = self.table.drop(columns=[part for part in self.input_parts if part in self.table])
        arrays = [column for column in table if is_array(table[column])]
        list_columns = [c for c in arrays if c.casefold() in LIST_NAMES or ("," in c and is_sentence_pair(table[c]))]
        standard = list_columns[:1] or [c for c in table if c.casefold() in TEXT_NAMES and _contains_inputs(table[c])]
        prose = standard or [
            c
            for c in table
            if (contains_words(table[c]) and is_prose(table[c])) or _contains_inputs(table[c], lists_only=True)
        ]
        prose = [column for column in prose if column.casefold() in _INPUT_NAMES] or prose
        if len(prose) == 1:
            return prose[0]
        if prose and required:
            column_pair = shlex.quote(",".join(prose[:2]))
            raise InputError(
                f"several columns could be the text ({format_names(prose)}); choose one with --text, read two as a"
                f" sentence pair with --text {column_pair}, or as a contrast pair with --pair {column_pair}"
            )
        return None

    def get_positions(self, column: str) -> list[Any]:
        """Return each row's read position from ``column``: a word, a character span or a token index."""
        cells = [(c["start"], c["end"]) if isinstance(c, dict) else c for c in self.table[column].tolist()]
        are_integers = all(re.fullmatch(r"\s*[-+]?\d{1,9}(\.0*)?\s*", str(cell)) for cell in cells)
        if are_integers and (self.untyped or not any(isinstance(cell, str) for cell in cells)):
            return [int(float(str(cell))) for cell in cells]
        return cells

    def get_texts(self, column: str) -> list[str]:
        """Return each cell of ``column`` as one string, for display and duplicate detection."""
        blank = is_blank(self.table[column])
        return ["" if empty else format_cell(cell) for cell, empty in zip(self.table[column], blank, strict=True)]

    def get_cells(self, column: str) -> list[Any]:
        """Return each cell of ``column`` as a text, or as a list of messages, words or token ids."""
        if (blank := is_blank(self.table[column])).any():
            raise InputError(f"{column} is empty in row {blank.idxmax()}")
        if is_array(self.table[column]):
            return [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in self.table[column]]
        return self.get_texts(column)

    def get_inputs(self, column: str) -> list[Any]:
        """Return the cells of ``column``, with image and audio paths resolved against the source's directory."""
        cells = self.get_cells(column)
        if not all(isinstance(cell, str) and is_media_path(cell) for cell in cells):
            return cells
        return [
            str(directory / cell) if directory and (directory / cell).is_file() else cell
            for cell, directory in zip(cells, self.directories, strict=True)
        ]

    def build_chats(self, column: str) -> list[Any]:
        """Return the inputs in ``column``, converting a text prompt and completion to a two-message chat."""
        prompt, completion = self.input_parts
        if prompt is None or completion is None or contains_chats(self.table[column]):
            return self.get_inputs(column)
        return [
            parse_transcript([{"role": "user", "content": question}, {"role": "assistant", "content": reply}])
            for question, reply in zip(self.get_texts(prompt), self.get_texts(completion), strict=True)
        ]

    def to_frame(self) -> pd.DataFrame:
        """Return the table with resolved media paths and the notes in ``attrs``, so that it can be read again."""
        first_row = {name: self.table[name].iloc[0] for name in self.table if len(self.table)}
        media = [name for name, cell in first_row.items() if isinstance(cell, str) and is_media_path(cell)]
        frame = self.table.assign(**{n: self.get_inputs(n) for n in media if not is_blank(self.table[n]).any()})
        frame.attrs[_NOTES_KEY] = list(self.notes)
        return frame

    def find_input_columns(self, patterns: Sequence[str], concepts: Sequence[str]) -> list[str]:
        """Return the columns that match ``patterns``; by default the array or numeric columns that are not labels."""
        if patterns:
            return self.match_columns(patterns)
        labels = {*self.named, *self.match_columns(concepts)}
        candidates = [name for name in self.table if name not in labels]
        columns = [name for name in candidates if is_array(self.table[name])]
        columns = columns or [
            name for name in candidates if is_measurement(self.table[name], allow_integers=bool(self.named))
        ]
        if not columns:
            raise InputError(
                f"no column holds text or numeric inputs; name one with --text or --input: {format_names(candidates)}"
            )
        return columns

    def stack_numbers(self, columns: Sequence[str]) -> NDArray[Any]:
        blocks = []
        for name in columns:
            cells = self.table[name]
            try:
                block = np.stack(cells.tolist()) if is_array(cells) else parse_floats(cells)[:, None]
                finite = np.isfinite(block.reshape(len(block), -1)).all(1)
            except (ValueError, TypeError) as error:
                raise InputError(f"input column {name} must hold numbers, equally many in every row") from error
            if not finite.all():
                raise InputError(f"input column {name} is empty or not finite in row {finite.argmin()}")
            blocks.append(block)
        return blocks[0] if len(blocks) == 1 else np.concatenate([b.reshape(len(b), -1) for b in blocks], 1)

    def match_columns(self, patterns: str | Sequence[str]) -> list[str]:
        """Return the columns that match the names or globs in ``patterns``."""
        columns: list[str] = []
        for pattern in as_list(patterns):
            globbed = [] if pattern in self.table else [name for name in self.table if fnmatchcase(name, pattern)]
            columns += globbed or self.indicators.get(pattern) or [self.resolve_column(pattern)]
        return columns


def read_table(
    data: Table | Sequence[Table],
    *,
    encoding: str | None = None,
    columns: str | Sequence[str] | None = None,
    pair: str | Sequence[str] | None = None,
    text: str | None = None,
) -> pd.DataFrame:
    """Read examples as ``audit`` does, into a DataFrame with one row for each input of the model.

    Parameters
    ----------
    data : path, DataFrame, mapping of columns, or a list of these
        A table, an Inspect log, a treebank or a directory of classes. Several are concatenated, with a column ``file``.
    encoding : str, optional
        The encoding of a text file; by default UTF-8.
    columns : str or list of str, optional
        The column names of a file that has no header.
    pair : str or list of str, optional
        Two columns that hold contrast pairs. Each member becomes a row, and the two share a ``pair_id``.
    text : str, optional
        The column of inputs, or two with a comma between them for a sentence pair.

    Returns
    -------
    pandas.DataFrame
        The cells of a CSV file stay text. ``attrs["shapeprobe_notes"]`` lists omitted or rearranged rows.

    Examples
    --------
    >>> sp.read_table({"calm": ["A quiet day"], "cross": ["A vile day"]}, pair="calm,cross")
              text  calm  pair_id
    0  A quiet day     1        0
    1   A vile day     0        0
    """
    return Examples.read(data, by_token=True, options=TableOptions(encoding, columns, pair, text)).to_frame()


def _arrange_rows(parsed_tables: list[ParsedTable], options: TableOptions, rows: Collection[int]) -> list[ParsedTable]:
    non_empty = [drop_empty_rows(parsed) for parsed in parsed_tables]
    for candidate in (parsed_tables, non_empty) if options.pair is None else ():
        if sum(len(parsed.table) for parsed in candidate) in rows:
            return [expand_pairs(parsed, replace(options, find_pairs=False)) for parsed in candidate]
    return [expand_pairs(parsed, options) for parsed in non_empty]


def _disambiguate_pair_ids(tables: list[pd.DataFrame]) -> list[pd.DataFrame]:
    """Add the table number to integer pair ids, so that pairs from different ``tables`` have distinct ids."""
    result = []
    for number, table in enumerate(tables):
        for name in (name for name in table if number and PAIR_NAME.fullmatch(name)):
            ids = table[name].dropna().astype(str)
            if ids.duplicated().any() and ids.str.isdecimal().all():
                table = table.assign(**{name: ids + f" of table {number + 1}"})
        result.append(table)
    return result


def _find_redundant_columns(table: pd.DataFrame, text: str | None) -> InputParts:
    """Return the prompt and completion columns, if another column has the inputs and ``text`` names neither."""
    parts = find_input_parts(table) if has_input_column(table) else InputParts()
    return InputParts() if text and text.strip().casefold() in (part and part.casefold() for part in parts) else parts


def _contains_inputs(column: pd.Series, *, lists_only: bool = False) -> bool:
    """Return whether ``column`` contains chats, sentence pairs or, unless ``lists_only``, non-numeric strings."""
    cells = sample_cells(column)
    if cells and (is_chat(cells[0]) or is_sentence_pair(column)):
        return True
    return not lists_only and any(isinstance(c, str) for c in cells) and not is_measurement(column, allow_integers=True)


def _get_directory(source: Table) -> Path | None:
    if not isinstance(source, str | Path):
        return None
    path = Path(source).expanduser()
    return path if path.is_dir() else path.parent


def _name_sources(sources: list[Table]) -> list[str]:
    names = [Path(s).stem if isinstance(s, str | Path) else f"table {i + 1}" for i, s in enumerate(sources)]
    return names if len(set(names)) == len(names) else [f"{name} ({i + 1})" for i, name in enumerate(names)]
