"""The parts of a message: content, reasoning, tool calls and tool results.

A message's *text* is its content, then its reasoning, then the JSON of each tool call, joined by newlines. Character
offsets index into that text, so an offset within the content means the same with or without the other parts.
"""

import json
import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple


class MessagePart(IntEnum):
    """The part of a message that a transcript token belongs to."""

    TEMPLATE = 0
    CONTENT = 1
    REASONING = 2
    TOOL_CALL = 3
    TOOL_RESULT = 4


class MessageSection(NamedTuple):
    """A range of characters that belong to one part."""

    start: int
    end: int
    part: MessagePart


#: The opening and closing tags with which models write reasoning and tool calls inside their text.
DELIMITERS = {
    "<think>": ("</think>", MessagePart.REASONING),
    "<thinking>": ("</thinking>", MessagePart.REASONING),
    "[THINK]": ("[/THINK]", MessagePart.REASONING),
    "<|channel>thought": ("<channel|>", MessagePart.REASONING),
    "<|channel|>analysis<|message|>": ("<|end|>", MessagePart.REASONING),
    "<tool_call>": ("</tool_call>", MessagePart.TOOL_CALL),
    "<|tool_call>": ("<tool_call|>", MessagePart.TOOL_CALL),
    "<|tool_call_start|>": ("<|tool_call_end|>", MessagePart.TOOL_CALL),
}
_encode_json = json.JSONEncoder(ensure_ascii=False, default=str).encode
_OPENING_TAG = re.compile("|".join(map(re.escape, DELIMITERS)))


def find_opening_tag(text: str, start: int = 0) -> re.Match[str] | None:
    """Return the first opening tag of ``DELIMITERS`` in ``text``, at or after ``start``."""
    return _OPENING_TAG.search(text, start)


def split_reply(text: str) -> list[MessageSection]:
    """Split an assistant's ``text`` at ``DELIMITERS``. The tags themselves are in no section.

    A section that is never closed extends to the end. A ``</think>`` with no opening tag closes reasoning that the
    generation prompt opened.
    """
    sections, cursor = [], 0
    if (end := text.find("</think>")) >= 0 and "<think>" not in text[:end]:
        sections, cursor = [MessageSection(0, end, MessagePart.REASONING)], end + len("</think>")
    while opening := find_opening_tag(text, cursor):
        closing_tag, part = DELIMITERS[opening.group()]
        end = text.find(closing_tag, opening.end())
        end = len(text) if end < 0 else end
        sections += [
            MessageSection(cursor, opening.start(), MessagePart.CONTENT),
            MessageSection(opening.end(), end, part),
        ]
        cursor = min(end + len(closing_tag), len(text))
    return [*sections, MessageSection(cursor, len(text), MessagePart.CONTENT)]


def list_fields(message: Mapping[str, Any]) -> list[tuple[str, MessagePart]]:
    """Return the content, the reasoning and each tool call of ``message``, in the order of its text."""
    content = message.get("content")
    fields = [("" if content is None else str(content), get_content_part(message))]
    if reasoning := message.get("reasoning_content"):
        fields.append((str(reasoning), MessagePart.REASONING))
    for call in message.get("tool_calls") or ():
        fields.append((_encode_json(call.get("function", call)), MessagePart.TOOL_CALL))
    return fields


def get_content_part(message: Mapping[str, Any]) -> MessagePart:
    """Return the ``MessagePart`` of the ``content`` of ``message``, which depends on its role."""
    return MessagePart.TOOL_RESULT if message.get("role") == "tool" else MessagePart.CONTENT


def get_message_text(message: Mapping[str, Any]) -> str:
    """Return the content, reasoning and tool calls of ``message``, joined by newlines."""
    return "\n".join(text for text, _ in list_fields(message))


def list_sections(message: Mapping[str, Any]) -> list[MessageSection]:
    """Return the sections of ``get_message_text(message)``, including those that tags delimit within the content."""
    sections, offset = list[MessageSection](), 0
    for text, part in list_fields(message):
        is_reply = part == MessagePart.CONTENT and message.get("role") == "assistant"
        sections += split_reply(text) if is_reply else [MessageSection(offset, offset + len(text), part)]
        offset += len(text) + 1
    return sections
