"""Selecting tokens by role, by part or by span. Template tokens belong to none of them."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.data.message_parts import MessagePart, get_message_text, list_fields, list_sections
from shapeprobe.runtime.text.tokenised import TokenSequence

_PARTS = {"reasoning": MessagePart.REASONING, "tool_call": MessagePart.TOOL_CALL}
#: The names that ``over`` takes.
OVER_NAMES: tuple[str, ...] = ("assistant", "user", "system", "tool", *_PARTS, "last-turn")


def parse_over(over: Any) -> str | None:
    """Return the names in ``over`` joined by commas, in ``OVER_NAMES`` order, or ``None`` if it is not names.

    ``over`` is a name, a comma-separated string, or a collection of distinct names.
    """
    names = _split_names(over)
    if not names or not all(name in OVER_NAMES for name in names):
        return None
    # A list that repeats a name is a phrase for each row.
    is_distinct = isinstance(over, str) or len(set(names)) == len(names)
    return ",".join(name for name in OVER_NAMES if name in names) if is_distinct else None


def normalise_over(over: Any) -> str:
    """Return ``parse_over(over)``, or raise an error for the first unknown name."""
    if (names := parse_over(over)) is None:
        raise unknown(
            "role", next((name for name in _split_names(over) if name not in OVER_NAMES), str(over)), OVER_NAMES
        )
    return names


def _split_names(over: Any) -> list[str]:
    values = [over] if isinstance(over, str) else over
    if not isinstance(values, list | tuple | set | frozenset) or not all(isinstance(value, str) for value in values):
        return []
    return [name.strip() for value in values for name in value.split(",")]


def parse_span(text: str) -> list[int] | None:
    """Parse a character span such as ``3:10`` or ``[3, 10]``. Return ``None`` if ``text`` is not one."""
    numbers = re.fullmatch(r"\s*[\[(]?(\d+)\s*[:,]\s*(\d+)[\])]?\s*", text)
    return [int(number) for number in numbers.groups()] if numbers else None


def _list_messages(item: Any) -> list[Mapping[str, Any]]:
    """Return the messages of ``item``. A plain text, or each text of a pair, is a user message."""
    parts = [item] if isinstance(item, str) else item
    return [part if isinstance(part, Mapping) else {"role": "user", "content": part} for part in parts]


def list_role_texts(item: Any) -> list[tuple[str, str]]:
    """Return the role and the text of each message, including its reasoning and tool calls."""
    return [(message["role"], get_message_text(message)) for message in _list_messages(item)]


def select_parts(over: str, role: Any, parts: Any, is_last: Any) -> NDArray[np.bool_]:
    """Return the mask of ``parts`` that ``over`` selects. ``role`` and ``is_last`` broadcast against ``parts``."""
    parts, mask = np.asarray(parts), np.zeros(np.shape(parts), bool)
    for name in over.split(","):
        mask |= (
            is_last if name == "last-turn" else parts == _PARTS[name] if name in _PARTS else np.asarray(role) == name
        )
    return mask & (parts != MessagePart.TEMPLATE)


def select_tokens(over: str | list[Any], item: Any, tokens: TokenSequence, row: int = 0) -> NDArray[np.bool_]:
    """Return the mask of tokens that ``over`` selects. ``over`` is a string of names, or a list of spans by row."""
    messages, spans = _list_messages(item), np.asarray(tokens.spans)
    if isinstance(over, str):
        roles = np.array([message["role"] for message in messages])
        return select_parts(over, roles[spans[:, 2]], tokens.parts, spans[:, 2] == len(messages) - 1)
    # The rendering of a tool call has no exact offsets in its JSON, so phrases are not looked for there.
    texts = [
        "\n".join(text for text, part in list_fields(message) if part != MessagePart.TOOL_CALL) for message in messages
    ]
    mask = np.zeros(len(spans), bool)
    for index, start, end in _parse_ranges(over[row], texts, row):
        mask |= (spans[:, 2] == index) & (spans[:, 0] < min(end, len(texts[index]))) & (spans[:, 1] > start)
    return mask


def _has_text(over: str, item: Any) -> bool:
    """Whether the names in ``over`` select any text of one input, before it is rendered."""
    messages = _list_messages(item)
    return any(
        get_message_text(message)[start:end].strip()
        and select_parts(over, message["role"], part, index == len(messages) - 1)
        for index, message in enumerate(messages)
        for start, end, part in list_sections(message)
    )


def find_selected_positions(over: str | list[Any], item: Any, tokens: TokenSequence, row: int) -> list[int]:
    """Return the positions that ``select_tokens`` selects, or raise ``InputError`` if there are none."""
    if (mask := select_tokens(over, item, tokens, row)).any():
        return np.flatnonzero(mask).tolist()
    if not isinstance(over, str):
        raise InputError(f"row {row} has no token in {over[row]!r:.60}")
    names = over.replace(",", " or ")
    if _has_text(over, item):
        raise InputError(f"row {row} has no {names} tokens: the chat template or truncation removed that text")
    roles = dict.fromkeys(message["role"] for message in _list_messages(item))
    raise InputError(f"row {row} has no {names} text; its roles are: {format_names(roles)}")


def _parse_ranges(cell: Any, texts: list[str], row: int) -> list[tuple[int, int, int]]:
    """Parse ``cell`` into ``(message, start, end)`` ranges. The default message is the last."""
    last = len(texts) - 1
    cell = cell.tolist() if isinstance(cell, np.ndarray) else cell
    if isinstance(cell, Mapping):
        message = cell.get("message")
        cell = [last if message is None else message, cell.get("start"), cell.get("end")]
    elif isinstance(cell, str):
        cell = parse_span(cell) or cell
    if isinstance(cell, str):
        indices = [index for index, text in enumerate(texts) if cell.strip() and cell in text]
        if not indices:
            raise InputError(f"the text in row {row} does not contain {cell!r:.60}")
        start = texts[indices[-1]].index(cell)
        return [(indices[-1], start, start + len(cell))]
    if isinstance(cell, list | tuple):
        if all(isinstance(span, list | tuple | Mapping | np.ndarray | str) for span in cell):
            return [parsed for span in cell for parsed in _parse_ranges(span, texts, row)]
        if len(cell) in (2, 3) and all(isinstance(number, int | np.integer) for number in cell):
            index = cell[0] if len(cell) == 3 else last
            if not -len(texts) <= index <= last:
                raise InputError(f"row {row} has {len(texts)} messages, so there is no message {index}")
            return [(index % len(texts), cell[-2], cell[-1])]
    raise InputError(f"row {row} must give a phrase, a span [start, end] or a list of them, not {cell!r:.60}")
