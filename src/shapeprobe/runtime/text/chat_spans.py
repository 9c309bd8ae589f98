"""Rendering a transcript, and finding the characters of each of its parts in the rendered text.

The transcript is rendered a second time with markers. Their positions are used only if removing them gives exactly the
first rendering, which proves that they did not change what the template does.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from shapeprobe.data.chats import Transcript
from shapeprobe.data.message_parts import DELIMITERS, MessagePart
from shapeprobe.runtime.text.chat_markers import (
    INDEX_DIGITS,
    STRATEGIES,
    FieldType,
    MarkedField,
    MarkedTranscript,
    choose_marker_prefix,
)
from shapeprobe.runtime.text.chat_template import Adapter, ChatTemplate, Ending, remove_null_content

# The most template text that may lie between a tool call's name or last value and the tag that encloses the call.
_MAX_CALL_SYNTAX_LENGTH = 80
_DELIMITED_PARTS = frozenset(part for _, part in DELIMITERS.values())
_SCALAR = r"(?:-?\d[\d.eE+-]*|[Tt]rue|[Ff]alse|null|None)\b"
_CALL_OPENING = re.compile(r"""\{\s*["']name["']:\s*["']\Z""")
_NO_ARGUMENTS = re.compile(r"""(?:["'],\s*["']\w+["']:\s*)?["']?[{(]""")
_EMPTY_VALUE = re.compile(r"""["']?\s*[:=]\s*[\[{("']*""")
_CALL_CLOSING = re.compile(rf"""(?:["'\])}}]|,\s*[\[{{]*{_SCALAR})*""")


class RenderedSpan(NamedTuple):
    """``text[start:end]`` renders the characters from ``source_start`` to ``source_end`` of a message's text."""

    start: int
    end: int
    message: int
    part: MessagePart
    source_start: int
    source_end: int
    #: A tag such as ``<think>``. A token that overlaps both a tag and the text beside it belongs to the text.
    is_tag: bool = False


class RenderedChat(NamedTuple):
    """``spans`` are in order and do not overlap. They are ``None`` if no strategy could locate the messages."""

    text: str
    spans: list[RenderedSpan] | None
    #: The fields that the template did not render.
    omitted: list[MarkedField]
    adapter: Adapter


#: A position in the rendered text, the index of a field, and 1 at that field's end or 0 at its start.
_Marker = tuple[int, int, int]


def render_chats(
    template: ChatTemplate, transcripts: Sequence[Transcript], endings: Sequence[Ending]
) -> list[RenderedChat | None]:
    """Render in batches with the default strategy. The result is ``None`` where ``render_chat`` is needed."""
    texts = template.apply_all(transcripts, endings)
    marked = {
        index: MarkedTranscript(transcripts[index], STRATEGIES[0], choose_marker_prefix(text), template.source)
        for index, text in enumerate(texts)
        if text is not None
    }
    marked_texts = template.apply_all([item.transcript for item in marked.values()], [endings[i] for i in marked])
    chats: list[RenderedChat | None] = [None] * len(texts)
    for (index, item), marked_text in zip(marked.items(), marked_texts, strict=True):
        if marked_text is not None:
            chats[index] = _locate_fields(item, marked_text, str(texts[index]), remove_null_content)
    return chats


def render_chat(template: ChatTemplate, transcript: Transcript, ending: Ending) -> RenderedChat:
    """Render ``transcript`` and locate its messages."""
    adapter, text = template.find_adapter(transcript, ending)
    prefix = choose_marker_prefix(text)
    for strategy in STRATEGIES:
        marked = MarkedTranscript(transcript, strategy, prefix, template.source)
        try:
            marked_text = template.apply(marked.transcript, ending, adapter)
        except Exception:  # The template rejects these markers, with any exception.
            continue
        if chat := _locate_fields(marked, marked_text, text, adapter):
            return chat
        # A template that prints the time can change its output between two renderings.
        text = template.apply(transcript, ending, adapter)
        if chat := _locate_fields(marked, marked_text, text, adapter):
            return chat
    return RenderedChat(text, None, [], adapter)


def _locate_fields(marked: MarkedTranscript, marked_text: str, text: str, adapter: Adapter) -> RenderedChat | None:
    markers = _locate_markers(marked, marked_text, text)
    if markers is None or (spans := _build_spans(marked, markers, text)) is None:
        return None
    unrendered = set(range(len(marked.fields))).difference([field_index for _, field_index, _ in markers])
    return RenderedChat(text, spans, [marked.fields[index] for index in unrendered], adapter)


def _locate_markers(marked: MarkedTranscript, marked_text: str, text: str) -> list[_Marker] | None:
    """Return each marker's position in ``text``, or ``None`` if the markers changed the rendering."""
    first, *chunks = marked_text.split(marked.prefix)
    pieces, markers, position, limit = [first], [], len(first), 2 * len(marked.fields)
    for chunk in chunks:
        digits = chunk[:INDEX_DIGITS]
        if not digits.isdecimal() or (number := int(digits)) >= limit:
            return None
        markers.append((position, number >> 1, number & 1))
        pieces.append(chunk[INDEX_DIGITS:])
        position += len(chunk) - INDEX_DIGITS
    if marked.strategy.replaces_text:
        return _locate_replaced_texts(marked, markers, "".join(pieces), text)
    return markers if "".join(pieces) == text else None


def _locate_replaced_texts(
    marked: MarkedTranscript, markers: list[_Marker], skeleton: str, text: str
) -> list[_Marker] | None:
    """Locate ``markers`` by matching ``skeleton``, which is ``text`` without the messages; ``None`` if ambiguous."""
    bounds = [0, *(position for position, index, _ in markers if marked.fields[index].type is FieldType.TEXT)]
    bounds.append(len(skeleton))
    literals = [skeleton[start:end] for start, end in pairwise(bounds)]
    starts = _match_literals(literals, text)
    reversed_starts = _match_literals([literal[::-1] for literal in literals[::-1]], text[::-1])
    if starts is None or reversed_starts is None:
        return None
    if starts != [
        len(text) - start - len(literal) for start, literal in zip(reversed_starts[::-1], literals, strict=True)
    ]:
        return None
    located, literal_index = [], 0
    for position, field_index, is_end in markers:
        located.append((position - bounds[literal_index] + starts[literal_index], field_index, is_end))
        if marked.fields[field_index].type is FieldType.TEXT:
            literal_index += 1
            located.append((starts[literal_index], field_index, 1))
    return located


def _match_literals(literals: list[str], text: str) -> list[int] | None:
    """Return the earliest start of each literal, in order. The first must start ``text``, and the last must end it."""
    starts, cursor = [], 0
    for literal in literals[:-1]:
        if (start := text.find(literal, cursor)) < 0:
            return None
        starts.append(start)
        cursor = start + len(literal)
    starts.append(len(text) - len(literals[-1]))
    return starts if starts[0] == 0 and starts[-1] >= cursor and text.endswith(literals[-1]) else None


def _build_spans(marked: MarkedTranscript, markers: list[_Marker], text: str) -> list[RenderedSpan] | None:
    """Convert ``markers`` to spans. Return ``None`` if the template removed one marker of a pair."""
    spans: list[RenderedSpan] = []
    located_calls: set[tuple[int, int]] = set()
    fields, index, has_tags, marker_count = marked.fields, 0, False, len(markers)
    markers = [*markers, (len(text), -1, 0)]
    while index < marker_count:
        start, field_index, is_end = markers[index]
        field = fields[field_index]
        has_tags |= field.part in _DELIMITED_PARTS
        lower_bound = spans[-1].end if spans else 0
        if field.type is FieldType.TEXT:
            if is_end or markers[index + 1][1:] != (field_index, 1):
                return None
            source_start, source_end = field.offset + field.start, field.offset + field.end
            span = RenderedSpan(start, markers[index + 1][0], field.message, field.part, source_start, source_end)
            index += 2
            if field.value is None:
                spans.append(span)
            else:
                spans += _add_source_tags(span, field, text, lower_bound, markers[index][0])
            continue
        call, first = (field.message, field.offset), index
        while index < marker_count and _get_call(fields[markers[index][1]]) == call:
            index += 1
        # A template may repeat the name in the header of the call's result.
        if call not in located_calls:
            located_calls.add(call)
            start, end = _find_call_range(markers[first:index], fields, text, lower_bound, markers[index][0])
            spans.append(RenderedSpan(start, end, field.message, field.part, field.offset, field.offset + field.end))
    if has_tags:
        spans = _add_enclosing_tags(spans, text)
    return _separate_equal_messages(spans, marked.equal_messages) if marked.equal_messages else spans


def _get_call(field: MarkedField) -> tuple[int, int] | None:
    return None if field.type is FieldType.TEXT else (field.message, field.offset)


def _add_source_tags(
    span: RenderedSpan, field: MarkedField, text: str, lower_bound: int, upper_bound: int
) -> list[RenderedSpan]:
    """Add the unmarked tags before and after ``field`` in its message, where the template rendered them unchanged."""
    before, after = (
        field.source[field.value[0] : field.start].lstrip(),
        field.source[field.end : field.value[1]].rstrip(),
    )
    part = field.part if field.part == MessagePart.TOOL_RESULT else MessagePart.CONTENT
    spans = [span]
    if before and text.endswith(before, lower_bound, span.start):
        source_range = span.source_start - len(before), span.source_start
        spans.insert(0, RenderedSpan(span.start - len(before), span.start, span.message, part, *source_range, True))
    if after and text.startswith(after, span.end, upper_bound):
        source_range = span.source_end, span.source_end + len(after)
        spans.append(RenderedSpan(span.end, span.end + len(after), span.message, part, *source_range, True))
    return spans


def _find_call_range(
    markers: list[_Marker], fields: list[MarkedField], text: str, lower_bound: int, upper_bound: int
) -> tuple[int, int]:
    """Return the range from a call's name to its last argument, with the JSON punctuation around them."""
    names: list[tuple[int, int]] = []
    arguments: list[tuple[int, int]] = []
    for position, field_index, _ in markers:
        (names if fields[field_index].type is FieldType.CALL_NAME else arguments).append((position, field_index))
    names_before = [name for name in names if arguments and name < arguments[0]]
    selected = sorted([*(names_before[-1:] or names[:1]), *arguments])
    start, end, last_field = selected[0][0], selected[-1][0], fields[selected[-1][1]]
    suffix = None
    if last_field.type is FieldType.CALL_NAME:
        end += len(last_field.value)
        suffix = _NO_ARGUMENTS.match(text, end, upper_bound)
    elif last_field.type is FieldType.ARGUMENT_KEY:
        key, value = last_field.value
        end += len(key)
        suffix = _EMPTY_VALUE.match(text, end, upper_bound)
        for scalar in _list_scalars(value):
            spelling = re.compile(rf"(?<!\w)(?:{re.escape(json.dumps(scalar))}|{re.escape(str(scalar))})(?!\w)")
            if match := spelling.search(text, end, min(upper_bound, end + _MAX_CALL_SYNTAX_LENGTH + len(str(scalar)))):
                end, suffix = match.end(), None
    if closing := _CALL_CLOSING.match(text, suffix.end() if suffix else end, upper_bound):
        end = closing.end()
    opening = _CALL_OPENING.search(text, max(lower_bound, start - _MAX_CALL_SYNTAX_LENGTH), start)
    return opening.start() if opening else start, min(end, upper_bound)


def _list_scalars(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from _list_scalars(item)
    elif value is None or isinstance(value, int | float):
        yield value


def _add_enclosing_tags(spans: list[RenderedSpan], text: str) -> list[RenderedSpan]:
    """Add the ``DELIMITERS`` that the template puts around reasoning and tool calls, which a model writes itself.

    A tool call's span is extended to everything between its tags.
    """
    extended: list[RenderedSpan] = []
    for index, span in enumerate(spans):
        if span.part not in _DELIMITED_PARTS:
            extended.append(span)
            continue
        lower_bound = max(extended[-1].end if extended else 0, span.start - _MAX_CALL_SYNTAX_LENGTH)
        upper_bound = min(
            spans[index + 1].start if index + 1 < len(spans) else len(text), span.end + _MAX_CALL_SYNTAX_LENGTH
        )
        before, after = text[lower_bound : span.start], text[span.end : upper_bound]
        opening, closing = list[RenderedSpan](), list[RenderedSpan]()
        for opening_tag, (closing_tag, part) in DELIMITERS.items():
            if part != span.part or (opening_tag not in before and closing_tag not in after):
                continue
            _, tag, inside = before.rpartition(opening_tag)
            if (
                tag
                and not opening
                and closing_tag not in inside
                and (part == MessagePart.TOOL_CALL or not inside.strip())
            ):
                start = span.start - len(inside.lstrip())
                source_range = span.source_start, span.source_start
                opening = [
                    RenderedSpan(
                        span.start - len(tag + inside), start, span.message, MessagePart.CONTENT, *source_range, True
                    )
                ]
                span = span._replace(start=start)
            inside, tag, rest = after.partition(closing_tag)
            if (
                tag
                and not closing
                and opening_tag not in inside
                and (part == MessagePart.TOOL_CALL or not inside.strip())
            ):
                end, source_range = span.end + len(inside.rstrip()), (span.source_end, span.source_end)
                tag_end = span.end + len(after) - len(rest)
                closing = [RenderedSpan(end, tag_end, span.message, MessagePart.CONTENT, *source_range, True)]
                span = span._replace(end=end)
        extended += [*opening, span, *closing]
    # The whitespace between a tag and the same message's next span is part of the tag.
    for index, (first, second) in enumerate(pairwise(extended)):
        if first.message == second.message and text[first.end : second.start].isspace():
            if first.is_tag:
                extended[index] = extended[index]._replace(end=second.start)
            elif second.is_tag:
                extended[index + 1] = second._replace(start=first.end)
    return extended


def _separate_equal_messages(
    spans: list[RenderedSpan], equal_messages: dict[int, list[int]]
) -> list[RenderedSpan] | None:
    """Assign the occurrences of a shared marker to the equal messages, in order, if there is one for each."""
    counts = Counter((span.message, span.source_start) for span in spans if span.message in equal_messages)
    if any(count != len(equal_messages[message]) for (message, _), count in counts.items()):
        return None
    seen, separated = Counter[tuple[int, int]](), []
    for span in spans:
        if (key := (span.message, span.source_start)) in counts:
            span = span._replace(message=equal_messages[span.message][seen[key]])
            seen[key] += 1
        separated.append(span)
    return separated
