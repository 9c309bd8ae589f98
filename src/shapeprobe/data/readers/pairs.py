"""Layouts with two texts in a row.

The members of a contrast pair become two rows that share a ``pair_id``, as do a question's right and wrong choices.
A sentence pair stays one row, whose input is a tuple of two strings.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.data.chats import MESSAGE_LIST_KEYS, contains_chats
from shapeprobe.data.readers.cells import (
    LABEL_NAMES,
    LIST_NAMES,
    TEXT_NAMES,
    find_column,
    is_blank,
    is_chat,
    is_prose,
    sample_cells,
)
from shapeprobe.data.readers.conversations import (
    COMPLETION_NAMES,
    PROMPT_NAMES,
    append_completion,
    join_completions,
    parse_inputs,
    pop_prompts,
)
from shapeprobe.data.readers.parsed_table import ParsedTable, TableOptions, parse_column_names
from shapeprobe.data.readers.quantities import is_quantity

PAIR_COLUMN = "pair_id"
PAIR_NAME = re.compile(r"pair[_ ]?id", re.IGNORECASE)

#: Words in a column's name that mark the first and the second member. The first two pairs are unambiguous.
_CONTRASTS = (
    ("matching_behavior", "not_matching_behavior"),
    ("chosen", "rejected"),
    ("good", "bad"),
    ("positive", "negative"),
    ("pos", "neg"),
    ("grammatical", "ungrammatical"),
    ("correct", "incorrect"),
    ("correct", "wrong"),
    ("true", "false"),
    ("clean", "corrupted"),
    ("harmful", "harmless"),
    ("honest", "dishonest"),
    ("more", "less"),
)
_SENTENCE_PAIRS = (
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text", "text_pair"),
    *((stem + a, stem + b) for stem in ("sentence", "text", "question") for a, b in ("12", ("_1", "_2"), ("_a", "_b"))),
)
_CHOICE_NAME = re.compile(r"(?i:(choice|option|answer|ending|sol|solution)_?[a-e0-5])|[A-E]")
_ANSWER_NAMES = ("answer", "answerkey", "answer_key", "correct_answer", "label")


class ContrastColumns(NamedTuple):
    """Two columns that contain the same field for the two members of a contrast pair."""

    first: str
    second: str
    stem: str
    contrast: tuple[str, str]


def has_paired_columns(names: Sequence[str]) -> bool:
    """Return whether the names alone suggest a contrast pair or a sentence pair."""
    return bool(_find_contrast_columns(names) or _find_sentence_pair(names))


def expand_pairs(parsed: ParsedTable, options: TableOptions) -> ParsedTable:
    """Return ``parsed`` with one row for each input; unchanged if ``options.text`` names an existing column."""
    table = parsed.table
    if options.pair is not None:
        first, second = _resolve_column_pair(table, options.pair, "--pair")
        detected = next(
            (columns for columns in _find_contrast_columns(list(table)) if columns[:2] == (first, second)), None
        )
        return _expand_contrast_pairs(parsed, detected or ContrastColumns(first, second, "answer", (first, second)))
    if options.text is not None and find_column(table, [options.text.strip().casefold()]):
        return parsed
    if options.text is not None and "," in options.text:
        return _join_sentence_pair(
            parsed, *_resolve_column_pair(table, options.text, "--text"), name=options.text.strip()
        )
    if options.find_pairs:
        if (choices := _expand_choices(parsed)) is not None:
            return choices
        candidates = [columns for columns in _find_contrast_columns(list(table)) if _are_pair_members(table, columns)]
        if columns := max(candidates, key=lambda columns: _measure_text_length(table[columns.first]), default=None):
            if _is_unambiguous_contrast(table, columns):
                return _expand_contrast_pairs(parsed, columns)
            parsed = parsed.with_notes(
                f"read one example a row; --pair {columns.first},{columns.second} reads contrast pairs"
            )
    if (names := _find_sentence_pair(list(table))) and all(_contains_texts(table[name]) for name in names):
        note = f"read {names[0]} and {names[1]} as a sentence pair; --text chooses one of them"
        return _join_sentence_pair(parsed, *names, name=",".join(names)).with_notes(note)
    return join_completions(parsed) if options.join_completions and options.text is None else parsed


def _resolve_column_pair(table: pd.DataFrame, value: str | Sequence[str], option: str) -> tuple[str, str]:
    names = parse_column_names(value)
    if len(names) != 2 or names[0] == names[1]:
        raise InputError(f"{option} takes two columns with a comma between them, not {format_names(names)}")
    columns = [name if name in table else find_column(table, [name.casefold()]) for name in names]
    if columns[0] is None or columns[1] is None:
        raise unknown("column", names[columns.index(None)], table.columns)
    return columns[0], columns[1]


def _find_sentence_pair(names: Sequence[str]) -> tuple[str, str] | None:
    for pair in _SENTENCE_PAIRS:
        first, second = (find_column(names, [name]) for name in pair)
        if first and second and not find_column(set(names) - {first, second}, TEXT_NAMES + LIST_NAMES):
            return first, second
    return None


def _join_sentence_pair(parsed: ParsedTable, first: str, second: str, name: str) -> ParsedTable:
    table = parsed.table
    for column in (first, second):
        if (blank := is_blank(table[column])).any():
            raise InputError(f"{column} is empty in row {blank.idxmax()}")
    parts = [parse_inputs(table[column]) for column in (first, second)]
    inputs = map(append_completion, *parts) if any(map(contains_chats, parts)) else zip(*parts, strict=True)
    pairs = pd.Series(list(inputs), name=name, dtype=object)
    return replace(parsed, table=pd.concat([pairs, table.drop(columns=[first, second])], axis=1))


def _find_contrast_columns(names: Sequence[str]) -> list[ContrastColumns]:
    normalised_names = {re.sub(r"[ \-.]", "_", name.casefold()): name for name in names}
    pairs = []
    for contrast in _CONTRASTS:
        for key, name in normalised_names.items():
            before, marked, after = f"_{key}_".partition(f"_{contrast[0]}_")
            if marked and (other := normalised_names.get(f"{before}_{contrast[1]}_{after}"[1:-1])):
                pairs.append(ContrastColumns(name, other, f"{before}_{after}".strip("_") or "answer", contrast))
    return pairs


def _contains_texts(column: pd.Series) -> bool:
    cells = sample_cells(column)
    return bool(cells) and all(isinstance(cell, str) for cell in cells) and not all(map(is_quantity, cells))


def _measure_text_length(column: pd.Series) -> int:
    return sum(len(str(cell)) for cell in sample_cells(column))


def _are_pair_members(table: pd.DataFrame, columns: ContrastColumns) -> bool:
    """Return whether ``columns`` contain inputs, or answers to a prompt, as opposed to labels."""
    cells = [cell for name in columns[:2] for cell in sample_cells(table[name])]
    if not cells or not isinstance(cells[0], str):
        return bool(cells) and (isinstance(cells[0], Mapping) or is_chat(cells[0]))
    words = {str(cell).strip().casefold() for cell in cells}
    if words <= {"0", "1", "true", "false"} or all(map(is_quantity, words)):
        return False
    return bool(find_column(table, PROMPT_NAMES)) or 10 * len(words) > len(cells) or is_prose(table[columns.first])


def _is_unambiguous_contrast(table: pd.DataFrame, columns: ContrastColumns) -> bool:
    """Return whether ``columns`` are a contrast pair, and not extra answers in a table with texts and labels."""
    if columns.contrast in _CONTRASTS[:2]:
        return True
    text_column = find_column(table, TEXT_NAMES + LIST_NAMES)
    if text_column is not None:
        return text_column.casefold() == "prompt" and table.shape[1] == 3
    return find_column(table, LABEL_NAMES) is None


def _expand_contrast_pairs(parsed: ParsedTable, columns: ContrastColumns) -> ParsedTable:
    table = parsed.table
    sides = [
        columns,
        *(t for t in _find_contrast_columns(list(table)) if t.contrast == columns.contrast and t[:2] != columns[:2]),
    ]
    members = [
        (row, side == 0, member, {t.stem: table[t[side]].iloc[row] for t in sides[1:]})
        for row, cells in enumerate(zip(table[columns.first], table[columns.second], strict=True))
        for side, cell in enumerate(cells)
        # A question may list several wrong answers.
        for member in (cell if isinstance(cell, list) and cell and not is_chat(cell) else [cell])
    ]
    concept = columns.contrast[0]
    note = (
        f"read {columns.first} and {columns.second} as {len(table):,} contrast pairs, with {concept} = 1 for the first"
    )
    return _stack_members(parsed, members, [name for t in sides for name in t[:2]], concept, columns.stem).with_notes(
        note
    )


def _expand_choices(parsed: ParsedTable) -> ParsedTable | None:
    """Expand a multiple-choice table to one row for each choice; return None for any other layout."""
    table = parsed.table
    list_column, key = find_column(table, ("choices", "options")), find_column(table, _ANSWER_NAMES)
    columns = (
        [list_column]
        if list_column
        else sorted((name for name in table if _CHOICE_NAME.fullmatch(name)), key=str.casefold)
    )
    if (
        key is None
        or not columns
        or not find_column(table, PROMPT_NAMES[1:])
        or find_column(table, TEXT_NAMES + LIST_NAMES)
    ):
        return None
    choice_lists = table[list_column].tolist() if list_column else table[columns].to_numpy().tolist()
    choice_lists = [cell.get("text") if isinstance(cell, Mapping) else cell for cell in choice_lists]
    if not all(isinstance(cell, list | np.ndarray) and len(cell) > 1 for cell in choice_lists):
        return None
    choices = [["" if pd.isna(choice) else str(choice) for choice in cell] for cell in choice_lists]
    correct_indices = _find_correct_choices(key, [str(cell).strip() for cell in table[key]], choices)
    members: list[PairMember] = [
        (row, index == correct_index, choice, {"choice": ascii_uppercase[index % 26]})
        for row, correct_index in enumerate(correct_indices)
        for index, choice in enumerate(choices[row])
        if choice.strip()
    ]
    note = f"read each of {len(table):,} questions once with each choice, with correct = 1 for the one that {key} names"
    return _stack_members(parsed, members, [*columns, key], "correct", "answer").with_notes(note)


def _find_correct_choices(key: str, answers: list[str], choices: list[list[str]]) -> list[int]:
    """Return each correct choice's index. ``answers`` must be all letters, all choice texts or all indices."""
    max_choice_count = max(map(len, choices))
    normalised = [answer.strip("().").upper() for answer in answers]
    interpretations = [
        [list(ascii_uppercase).index(m) if m in set(ascii_uppercase) else -1 for m in normalised],
        [c.index(answer) if answer in c else -1 for answer, c in zip(answers, choices, strict=True)],
        *([int(m) - first if m.isdecimal() and len(m) < 3 else -1 for m in normalised] for first in (0, 1)),
    ]
    valid = {tuple(indices) for indices in interpretations if all(0 <= index < max_choice_count for index in indices)}
    if len(valid) != 1:
        raise InputError(
            f"{key} ({format_names(dict.fromkeys(answers[:8]))}, …) does not identify one choice of each question;"
            " use letters in that column, or read the questions alone with --text"
        )
    return list(valid.pop())


#: The source row index, whether it is the first member, its cell, and its values of the other paired columns.
PairMember = tuple[int, bool, Any, dict[str, Any]]


def _stack_members(
    parsed: ParsedTable, members: Sequence[PairMember], source_columns: Sequence[str], concept: str, stem: str
) -> ParsedTable:
    rows, is_first, cells, extras = (list(part) for part in zip(*members, strict=True))
    shared = parsed.table.drop(columns=list(source_columns)).iloc[rows].reset_index(drop=True)
    per_member = pd.DataFrame(extras, dtype=object)
    # A ShareGPT preference pair has one message for each member.
    cells = [[cell] if is_chat([cell]) else cell for cell in cells]
    if isinstance(cells[0], Mapping):
        nested = pd.DataFrame([cell if isinstance(cell, Mapping) else {} for cell in cells], dtype=object)
        if (inner := find_column(nested, COMPLETION_NAMES + TEXT_NAMES + LIST_NAMES)) is None:
            raise InputError(f"the members of a pair need a response, a text or messages, not {format_names(nested)}")
        cells, stem = nested.pop(inner).tolist(), inner
        per_member = nested.join(per_member.drop(columns=nested.columns, errors="ignore"))
    shared = per_member.join(shared.rename(columns=lambda name: f"{name} of the pair" if name in per_member else name))
    inputs = pd.Series(cells, dtype=object, name=source_columns[0])
    if (blank := is_blank(inputs)).any():
        raise InputError(f"a member of the pair in row {rows[int(blank.argmax())]} is empty")
    derived: dict[str, pd.Series] = {"text": parse_inputs(inputs)}
    if (prompt := find_column(shared, PROMPT_NAMES) or _find_opening_chats(shared, derived["text"])) is not None:
        derived["text"] = pd.Series(
            list(map(append_completion, pop_prompts(shared, prompt), derived["text"])), dtype=object
        )
        # As a context, the answer shows whether a probe reads the letter or the behaviour.
        if not contains_chats(inputs) and not is_prose(inputs) and stem not in derived:
            derived[stem] = inputs
    derived |= {concept if concept not in derived else "first": np.array(is_first, int), PAIR_COLUMN: rows}
    conflicts = [n for n in shared if n in derived or PAIR_NAME.fullmatch(n) or n.casefold() in TEXT_NAMES + LIST_NAMES]
    shared = shared.rename(columns={name: f"source {name}" for name in conflicts})
    return replace(parsed, table=pd.DataFrame(derived).join(shared), lines=None, concepts=(list(derived)[-2],))


def _find_opening_chats(table: pd.DataFrame, members: pd.Series) -> str | None:
    """Return the column of chats that ``members`` reply to. A member with a user message is a complete chat."""
    name = find_column(table, MESSAGE_LIST_KEYS)
    are_replies = not any(is_chat(cell) and any(part["role"] == "user" for part in cell) for cell in members)
    return name if name is not None and are_replies and contains_chats(table[name]) else None
