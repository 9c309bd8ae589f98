"""Assembling one input from several columns: a prompt and its completion, or a chat and its tools and system prompt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapeprobe.core.errors import InputError
from shapeprobe.data.chats import contains_chats, is_transcript, parse_chat_cells, parse_transcript
from shapeprobe.data.concepts import MAX_INTEGER_CLASSES
from shapeprobe.data.messages import parse_json_value
from shapeprobe.data.readers.cells import (
    LABEL_NAMES,
    LIST_NAMES,
    TEXT_NAMES,
    contains_words,
    find_column,
    format_cell,
    is_array,
    is_blank,
    is_chat,
    is_prose,
    sample_cells,
)
from shapeprobe.data.readers.parsed_table import ParsedTable

PROMPT_NAMES = ("prompt", "question", "instruction", "input", "goal")
COMPLETION_NAMES = ("completion", "response", "answer", "output")
#: Columns of prose that a prompt refers to, and that go before it.
_PASSAGE_NAMES = ("context", "passage", "article")
#: These two names may also denote a reference answer, so each is a completion only beside this prompt column.
_REQUIRED_PROMPTS = {"answer": "question", "output": "instruction"}
#: A cell with more words is a text, and not the name of a class.
_MAX_CLASS_NAME_WORDS = 2


class InputParts(NamedTuple):
    """The columns whose contents are also in the column of inputs."""

    prompt: str | None = None
    completion: str | None = None


def find_input_parts(table: pd.DataFrame) -> InputParts:
    """Return the prompt and completion columns of ``table``. Class names or numbers are labels, not completions."""
    prompt, completion = find_column(table, PROMPT_NAMES), find_column(table, COMPLETION_NAMES)
    chats = find_column(table, LIST_NAMES)
    if completion is None or (prompt is None and (chats is None or not contains_chats(table[chats]))):
        return InputParts()
    column, name = table[completion], completion.casefold()
    if name in _REQUIRED_PROMPTS:
        is_completion = (prompt or "").casefold() == _REQUIRED_PROMPTS[name] and (
            contains_chats(column) or (contains_words(column) and is_prose(column))
        )
    elif contains_chats(column) or (
        contains_words(column) and not is_array(column) and not _contains_class_names(column)
    ):
        is_completion = True
    else:
        has_other_label = table.shape[1] > 2 if name == "completion" else find_column(table, LABEL_NAMES) is not None
        is_completion = has_other_label and not is_array(column) and bool(sample_cells(column))
    return InputParts(prompt, completion) if is_completion else InputParts()


def _contains_class_names(column: pd.Series) -> bool:
    values = {str(cell) for cell in sample_cells(column)}
    is_repeated = len(values) <= min(MAX_INTEGER_CLASSES, len(column) // 2)
    return is_repeated and all(len(value.split()) <= _MAX_CLASS_NAME_WORDS for value in values)


def has_input_column(table: pd.DataFrame) -> bool:
    """Return whether a column other than ``prompt`` has a standard name for inputs."""
    return find_column(table, [name for name in TEXT_NAMES + LIST_NAMES if name != "prompt"]) is not None


def join_completions(parsed: ParsedTable) -> ParsedTable:
    """Add the column ``text``, with each prompt followed by its completion, if the table has no other inputs."""
    table = parsed.table.copy(deep=False)
    prompt, completion = find_input_parts(table)
    if has_input_column(table):
        return parsed
    if prompt is None or completion is None:
        prompt, unread = find_column(table, ["prompt"]), find_column(table, COMPLETION_NAMES)
        if prompt is None or unread is None or not contains_words(table[unread]):
            return parsed
        return parsed.with_notes(f"{unread} is not part of the input; --text {prompt},{unread} includes it")
    prompts, completions = pop_prompts(table, prompt), parse_inputs(table[completion])
    if _find_tools_column(table) is not None:
        prompts = parse_chat_cells(prompts)
    texts = pd.Series(list(map(append_completion, prompts, completions)), dtype=object, name="text")
    # Both parts stay as strings, for --group and --over.
    table[prompt], table[completion] = prompts.map(format_cell), completions.map(format_cell)
    note = f"read {prompt} followed by {completion} as one input; --text {prompt} reads it alone"
    return replace(parsed, table=pd.concat([texts, table], axis=1)).with_notes(note)


def parse_inputs(column: pd.Series) -> pd.Series:
    """Return the cells of ``column`` as transcripts if any is a chat, else as strings. A blank cell becomes ``""``."""
    cells = ["" if blank else cell for cell, blank in zip(column.tolist(), is_blank(column), strict=True)]
    column = pd.Series(cells, dtype=object, name=column.name)
    return parse_chat_cells(column) if contains_chats(column) else column.map(str).astype(object)


def pop_prompts(table: pd.DataFrame, name: str) -> pd.Series:
    """Remove from ``table`` and join the prompt column ``name``, its passages and an instruction's ``input``."""
    prompts = parse_inputs(table.pop(name))
    if contains_chats(prompts):
        return prompts
    passages = [column for column in table if column.casefold() in _PASSAGE_NAMES and is_prose(table[column])]
    parts = [*(parse_inputs(table.pop(column)) for column in reversed(passages)), prompts]
    if name.casefold() == "instruction" and (argument := find_column(table, ["input"])) is not None:
        parts.append(parse_inputs(table.pop(argument)))
    return pd.Series(["\n".join(map(format_cell, filter(None, row))) for row in zip(*parts, strict=True)], dtype=object)


def append_completion(prompt: Any, completion: Any) -> Any:
    """Append ``completion`` to ``prompt``, unless it already starts with ``prompt``. Each is a string or a chat."""
    if is_chat(prompt):
        messages = completion if is_chat(completion) else [{"role": "assistant", "content": completion}]
        return prompt.with_messages(messages if messages[: len(prompt)] == prompt else [*prompt, *messages])
    if is_chat(completion):
        has_prompt = not prompt or any(message["role"] == "user" for message in completion)
        return completion if has_prompt else [{"role": "user", "content": prompt}, *completion]
    if completion.startswith(prompt):
        return completion
    if not completion or prompt[-1].isspace() or completion[0].isspace():
        return prompt + completion
    return prompt + ("\n" if "\n" in prompt and not prompt.endswith(":") else " ") + completion


def parse_chat_columns(table: pd.DataFrame, text: str | None) -> tuple[pd.DataFrame, str | None]:
    """Parse the chats in the column named for the inputs, or in any column if there is no such name.

    Each transcript gets its row's ``tools``, ``chat_template_kwargs`` and ``system``. The first two columns are
    removed. Returns the table, and the name of the column of system prompts if there is one.
    """
    input_names = [text.strip().casefold()] if text else TEXT_NAMES + LIST_NAMES
    named = [name for name in table if name.casefold() in input_names]
    candidates = named or [name for name in table if contains_words(table[name]) or is_array(table[name])]
    sources = {
        "tools": _find_tools_column(table),
        "template_arguments": find_column(table, ["chat_template_kwargs"]),
        "system": _find_system_column(table),
    }
    chat_columns = [name for name in candidates if contains_chats(table[name])]
    if not chat_columns and sources["tools"] is not None:
        # Only a chat template can render tools.
        chat_columns = [name for name in named if contains_words(table[name])][:1]
    if not chat_columns:
        return table, None
    arguments = {keyword: table[name].tolist() for keyword, name in sources.items() if name is not None}
    parsed = {name: _parse_transcripts(table[name], arguments) for name in chat_columns}
    consumed = [name for keyword, name in sources.items() if name is not None and keyword != "system"]
    if (system := sources["system"]) is not None and is_array(table[system]):
        consumed, system = [*consumed, system], None
    return table.assign(**parsed).drop(columns=consumed), system


def _parse_transcripts(column: pd.Series, arguments: Mapping[str, list[Any]]) -> pd.Series:
    chats = column.tolist()
    for row, cell in enumerate(chats):
        if cell.strip() if isinstance(cell, str) else is_transcript(cell):
            try:
                chats[row] = parse_transcript(cell, **{keyword: cells[row] for keyword, cells in arguments.items()})
            except InputError as error:
                raise InputError(f"{column.name} in row {row}: {error}") from None
    return pd.Series(chats, index=column.index, dtype=object)


def _find_tools_column(table: pd.DataFrame) -> str | None:
    """Return the column of tool schemas. A ``tools`` column of class names or counts is a label."""
    name = find_column(table, ["tools", "functions"])
    cells = () if name is None else table[name].tolist()
    return name if any(map(_contains_schemas, cells)) else None


def _contains_schemas(cell: Any) -> bool:
    if isinstance(cell, str):
        return cell.lstrip('[ \n\t"').startswith("{")
    if isinstance(cell, list | tuple | np.ndarray):
        return any(isinstance(parse_json_value(tool), Mapping) or callable(tool) for tool in cell)
    return isinstance(cell, Mapping)


def _find_system_column(table: pd.DataFrame) -> str | None:
    """Return the column of system prompts. A ``system`` column of short names, such as of models, is a label."""
    name = find_column(table, ["system"])
    cells = () if name is None else table[name].dropna().tolist()
    is_prompt = (
        len(cell.split()) > _MAX_CLASS_NAME_WORDS or cell.endswith((".", "。")) for cell in map(format_cell, cells)
    )
    return name if any(is_prompt) or (name is not None and is_array(table[name])) else None
