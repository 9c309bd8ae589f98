"""Inserting markers into a transcript's messages, so that a second rendering shows where the template puts each one.

A marker is a string of digits, which escaping, quoting and changes of case all leave intact. It goes inside the
whitespace and the tags that a template trims or splits at.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from shapeprobe.data.chats import Transcript
from shapeprobe.data.message_parts import MessagePart, get_content_part, list_fields, split_reply
from shapeprobe.data.messages import Message

#: A marker is a prefix and then this many digits: twice the index of its field, plus 1 if it ends the field.
INDEX_DIGITS = 7

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|/\w+")


class FieldType(Enum):
    """What a marker is attached to."""

    TEXT = auto()
    CALL_NAME = auto()
    ARGUMENT_KEY = auto()
    ARGUMENT_STRING = auto()


class MarkedField(NamedTuple):
    """A marked string: ``source[start:end]``, where ``source`` starts at ``offset`` in the message's text.

    All fields of one tool call have that call's JSON as their ``source``. ``value`` is a name, or a key and its value.
    For a text beside unmarked tags, it is the ``start`` and ``end`` extended over those.
    """

    type: FieldType
    message: int
    part: MessagePart
    source: str
    offset: int
    start: int
    end: int
    value: Any = None


@dataclass(frozen=True)
class MarkerStrategy:
    """How to insert markers. A template that inspects its messages may need other than the default."""

    #: Leave outside of the markers every tag that the template's source mentions, such as ``/no_think``.
    avoids_tags: bool = False
    #: Give equal user messages equal markers, for a template that compares messages.
    preserves_equality: bool = False
    #: Replace each text with one marker, for a template that truncates or capitalises it.
    replaces_text: bool = False
    #: The order of argument keys that the markers preserve: that of ``dictsort``, or of ``tojson(sort_keys=true)``.
    sort_key: Callable[[str], str] = str.lower


STRATEGIES = (
    MarkerStrategy(),
    MarkerStrategy(avoids_tags=True, sort_key=str),
    MarkerStrategy(avoids_tags=True, preserves_equality=True),
    MarkerStrategy(replaces_text=True),
)


def choose_marker_prefix(text: str) -> str:
    """Return digits that do not occur in ``text``. Only the first is an 8, so no two occurrences can overlap."""
    number = 0o7305126
    while (prefix := f"8{number:o}") in text:
        number += 1
    return prefix


class MarkedTranscript:
    """``transcript`` with markers, and the ``fields`` that they refer to."""

    def __init__(self, transcript: Transcript, strategy: MarkerStrategy, prefix: str, template_source: str) -> None:
        self.strategy, self.prefix, self._template_source = strategy, prefix, template_source
        self.fields: list[MarkedField] = []
        #: With ``preserves_equality``: for the first of several equal messages, the indices of all of them.
        self.equal_messages: dict[int, list[int]] = {}
        messages: list[Message] = []
        first_indices: dict[str, int] = {}
        for index, message in enumerate(transcript):
            if strategy.preserves_equality and message["role"] == "user":
                first = first_indices.setdefault(repr(message), index)
                self.equal_messages.setdefault(first, []).append(index)
                if first < index:
                    messages.append(messages[first])
                    continue
            messages.append(self._mark_message(message, index))
        self.transcript = transcript.with_messages(messages)

    def _add_field(self, field: MarkedField) -> tuple[str, str]:
        """Return the markers of the start and the end of ``field``."""
        number = 2 * len(self.fields)
        self.fields.append(field)
        return self.prefix + str(number).zfill(INDEX_DIGITS), self.prefix + str(number + 1).zfill(INDEX_DIGITS)

    def _mark_message(self, message: Message, index: int) -> Message:
        content = message["content"]
        part = get_content_part(message)
        sections = split_reply(content) if message["role"] == "assistant" else [(0, len(content), part)]
        marked = message | {"content": self._mark_text(content, sections, index, 0)}
        if "reasoning_content" not in message and "tool_calls" not in message:
            return marked
        offset, calls = len(content) + 1, list[dict[str, Any]]()
        for source, part in list_fields(message)[1:]:
            if part == MessagePart.REASONING:
                marked["reasoning_content"] = self._mark_text(source, [(0, len(source), part)], index, offset)
            else:
                field = MarkedField(FieldType.CALL_NAME, index, part, source, offset, 0, len(source))
                calls.append(self._mark_call(message["tool_calls"][len(calls)], field))
            offset += len(source) + 1
        return marked | {"tool_calls": calls} if calls else marked

    def _mark_text(self, text: str, sections: list[Any], index: int, offset: int) -> str:
        if self.strategy.avoids_tags:
            sections = self._split_at_tags(text, sections)
        ranges, has_tags = [], len(sections) > 1
        for start, end, part in sections:
            if stripped := text[start:end].strip():
                start = text.index(stripped[0], start)
                ranges.append((start, start + len(stripped), part))
        pieces, cursor = list[str](), 0
        for number, (start, end, part) in enumerate(ranges, 1):
            extent = (cursor, ranges[number][0] if number < len(ranges) else len(text)) if has_tags else None
            opening, closing = self._add_field(
                MarkedField(FieldType.TEXT, index, part, text, offset, start, end, extent)
            )
            pieces += (
                text[cursor:start],
                opening if self.strategy.replaces_text else opening + text[start:end] + closing,
            )
            cursor = end
        return "".join(pieces) + text[cursor:] if pieces else text

    def _split_at_tags(self, text: str, sections: list[Any]) -> list[tuple[int, int, MessagePart]]:
        split = []
        for start, end, part in sections:
            for tag in _TAG.finditer(text, start, end):
                if tag.group() in self._template_source:
                    split.append((start, tag.start(), part))
                    start = tag.end()
            split.append((start, end, part))
        return split

    def _mark_call(self, call: dict[str, Any], field: MarkedField) -> dict[str, Any]:
        function = call["function"]
        name = self._add_field(field._replace(value=function["name"]))[0] + function["name"]
        string_end = self._add_field(field._replace(type=FieldType.ARGUMENT_STRING))[1]
        arguments = self._mark_value(function["arguments"], field, string_end)
        return call | {"function": function | {"name": name, "arguments": arguments}}

    def _mark_value(self, value: Any, field: MarkedField, string_end: str) -> Any:
        """Mark the start of every key and the end of every string. A number cannot carry a marker."""
        if isinstance(value, str):
            stripped = value.rstrip()
            return stripped + string_end + value[len(stripped) :] if stripped else value
        if isinstance(value, list):
            return [self._mark_value(item, field, string_end) for item in value]
        if not isinstance(value, dict):
            return value
        markers = {
            key: self._add_field(MarkedField(FieldType.ARGUMENT_KEY, *field[1:-1], (str(key), value[key])))[0]
            for key in sorted(value, key=lambda key: self.strategy.sort_key(str(key)))
        }
        return {f"{markers[key]}{key}": self._mark_value(item, field, string_end) for key, item in value.items()}
