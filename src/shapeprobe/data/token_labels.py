"""Expanding a table from one row for each sequence to one row for each token.

A label may be one value for the whole sequence; a list with a value for each token, word or chat message;
a list of character spans; or an extra key of the chat messages.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.examples import Examples
from shapeprobe.data.message_parts import get_message_text
from shapeprobe.data.messages import STANDARD_KEYS
from shapeprobe.data.readers.cells import format_cell
from shapeprobe.data.words import join_words

OUTSIDE_LABEL = "O"
POSITION_PERIODS = (2, 3, 4)
_MAX_CONTEXT_LENGTH = 80


@dataclass(frozen=True, eq=False)
class _TokenTexts(Sequence[str]):
    """The text up to each token, with the token in brackets. Built lazily, as there can be millions."""

    sources: list[Any]
    tokens: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.tokens)

    @overload
    def __getitem__(self, row: int) -> str: ...
    @overload
    def __getitem__(self, row: slice) -> Sequence[str]: ...
    def __getitem__(self, row: int | slice) -> str | Sequence[str]:
        if isinstance(row, slice):
            return _TokenTexts(self.sources, self.tokens[row])
        sequence, position, start, end, part = self.tokens[row].tolist()
        source = self.sources[sequence]
        if part < 0:
            return f"position {position} of: {format_cell(source)[:_MAX_CONTEXT_LENGTH]}"
        if isinstance(source, str):
            before, text = "", source
        elif isinstance(source[part], Mapping):
            before, text = format_cell(source[:part]) + " ", get_message_text(source[part])
        else:
            joined, word_ranges = join_words(
                word if isinstance(word, str) else str(word) for word in source[: part + 1]
            )
            before, text = joined[: word_ranges[-1][0]], joined[word_ranges[-1][0] :]
        return f"{(before + text[:start])[-_MAX_CONTEXT_LENGTH:]}[{text[start:end]}]"


def expand_to_tokens(
    examples: Examples, index: NDArray[np.int32], text: str | None, excluded: Sequence[str] = ()
) -> Examples:
    """Return ``examples`` with one row for each token, without the ``text`` and ``excluded`` columns.

    ``index`` is ``[tokens, 5]``: sequence, position, start and end character, and word or message index.
    """
    table, sequence = examples.table, index[:, 0]
    tokens = np.split(index, np.flatnonzero(np.diff(sequence)) + 1)
    sources: list[Any] = [None] * len(table) if text is None else examples.get_cells(text)
    columns: dict[str, list[object] | NDArray[Any]] = {}
    for name in table:
        if name == text or name in excluded:
            continue
        cells = table[name].tolist()
        if any(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
            labelled = any(_parse_span(span)[2] is not None for cell in cells if _is_spans(cell) for span in cell)
            has_spans = any(_is_spans(cell) for cell in cells)
            rows = enumerate(zip(cells, tokens, sources, strict=True))
            values = (
                _align_spans(name, row, cell, row_tokens, source, labelled)
                if has_spans
                else _align_label_list(name, row, cell, row_tokens, source)
                for row, (cell, row_tokens, source) in rows
            )
            columns[name] = [value for part in values for value in part]
        else:
            columns[name] = table[name].array[sequence]

    contexts = _build_position_contexts(index)
    if _is_chat(sources[0]):
        metadata_keys = (key for chat in sources for message in chat for key in message if key not in STANDARD_KEYS)
        keys = dict.fromkeys(["role", *metadata_keys])
        message_columns = {
            key: [sources[s][part].get(key) if part >= 0 else None for s, part in index[:, [0, 4]]] for key in keys
        }
        turn = np.where(index[:, 4] >= 0, index[:, 4], np.nan)
        contexts |= {"role": message_columns.pop("role"), "turn": turn, "turn mod 2": turn % 2}
        columns |= message_columns
    contexts = {name: values for name, values in contexts.items() if name not in columns}
    input_ids = np.arange(len(table)) if text is None else pd.factorize(np.array(examples.get_texts(text), object))[0]
    return replace(
        examples,
        table=pd.DataFrame(columns | contexts),
        test=None if examples.test is None else examples.test[sequence],
        added=[*examples.added, *contexts],
        sequences=input_ids[sequence],
        token_texts=None if text is None else _TokenTexts(sources, index),
    )


def add_token_contexts(examples: Examples, index: NDArray[np.int32]) -> Examples:
    """Add position contexts and sequence ids from ``index`` to a table that already has a row for each token."""
    contexts = {name: values for name, values in _build_position_contexts(index).items() if name not in examples.table}
    table = examples.table.assign(**contexts)
    return replace(examples, table=table, added=[*examples.added, *contexts], sequences=index[:, 0].astype(np.int64))


def _build_position_contexts(index: NDArray[np.int32]) -> dict[str, list[object] | NDArray[Any]]:
    position = index[:, 1]
    # The 0.5 offset prevents a short sequence's positions from being parsed as classes.
    return {"position": position + 0.5, **{f"position mod {period}": position % period for period in POSITION_PERIODS}}


def _is_spans(cell: Any) -> bool:
    if not isinstance(cell, list | tuple | np.ndarray) or not len(cell):
        return False
    first = cell[0]
    if isinstance(first, Mapping):
        return "start" in first and "end" in first
    is_triple = isinstance(first, list | tuple | np.ndarray) and len(first) == 3 and isinstance(first[2], str)
    return is_triple and str(first[0]).isdigit() and str(first[1]).isdigit()


def _is_chat(source: Any) -> bool:
    return isinstance(source, list) and isinstance(source[0], Mapping)


def _parse_span(span: Any) -> tuple[int, int, Any, int | None]:
    """Return the start, the end, the label and the message index. The last two may be ``None``."""
    if not isinstance(span, Mapping):
        return int(span[0]), int(span[1]), span[2], None
    other_values = (value for key, value in span.items() if key not in ("start", "end", "text", "message"))
    message = None if span.get("message") is None else int(span["message"])
    return int(span["start"]), int(span["end"]), span.get("label", next(other_values, None)), message


def _align_spans(
    name: str, row: int, spans: Any, tokens: NDArray[np.int32], source: Any, labelled: bool
) -> NDArray[Any]:
    """Label ``tokens`` from character ``spans``. In a chat, offsets index a span's ``message``, by default the last."""
    values = np.full(len(tokens), None, object)
    values[tokens[:, 4] >= 0] = OUTSIDE_LABEL if labelled else "0"
    for start, end, label, message in map(_parse_span, spans if np.iterable(spans) else ()):
        mask = (tokens[:, 2] < end) & (tokens[:, 3] > start)
        if _is_chat(source):
            message = -1 if message is None else message
            if not -len(source) <= message < len(source):
                raise InputError(
                    f"{name} in row {row} names message {message}, but the chat has {len(source)} messages"
                )
            mask &= (tokens[:, 4] == message % len(source)) & (tokens[:, 2] < len(source[message]["content"]))
        values[mask] = "1" if label is None else str(label).strip('"')
    return values


def _align_label_list(name: str, row: int, cell: Any, tokens: NDArray[np.int32], source: Any) -> list[Any]:
    if not isinstance(cell, list | tuple | np.ndarray):
        return [None] * len(tokens)
    values = list(cell) if np.ndim(cell[:1]) > 1 else np.ma.asarray(cell, object).tolist()
    is_content = tokens[:, 4] >= 0
    alignments: list[tuple[int, Any]] = [(len(tokens), np.arange(len(tokens)))]
    if is_content.any():
        alignments.append((int(is_content.sum()), np.where(is_content, is_content.cumsum() - 1, -1)))
    if isinstance(source, list) and is_content.any():
        # Labels of words or messages take precedence if their count also equals the token count.
        alignments.insert(0, (len(source), tokens[:, 4]))
    elif isinstance(source, str):
        starts = [word.start() for word in re.finditer(r"\S+", source)]
        alignments.append(
            (len(starts), np.where(is_content, np.searchsorted(starts, tokens[:, 3] - 1, "right") - 1, -1))
        )
    for count, indices in alignments:
        if count == len(values):
            return [values[index] if index >= 0 else None for index in indices]
    counts = " or ".join(dict.fromkeys(str(count) for count, _ in alignments))
    raise InputError(f"{name} has {len(values)} labels in row {row}, but expected {counts} (tokens, words or messages)")
