"""Tokenising transcripts: each token gets its message, its offsets in that message, and its part."""

import re
import warnings
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.chats import GeneratedTokenIds, Transcript
from shapeprobe.data.message_parts import MessagePart, get_message_text
from shapeprobe.runtime.text.chat_markers import FieldType
from shapeprobe.runtime.text.chat_spans import RenderedChat, RenderedSpan, render_chat, render_chats
from shapeprobe.runtime.text.chat_template import ChatTemplate, Ending
from shapeprobe.runtime.text.detokenizer import Detokenizer
from shapeprobe.runtime.text.replies import has_prefill, is_prompt_unchanged, join_reply, matches_reply, remove_reply
from shapeprobe.runtime.text.tokenised import TokenSequence

_BATCH_SIZE = 256
_WORD = re.compile(r"\w+")
# The longest escape of one character is a surrogate pair in JSON, such as \ud83d\ude00.
_MAX_ESCAPE_LENGTH = 12


class ChatTokenizer:
    """Renders and tokenises transcripts with ``tokenizer``'s chat template.

    A transcript that awaits the assistant ends with the generation prompt. With ``reply``, one that ends with the
    assistant's message is left open, so that generation continues it.
    """

    def __init__(self, tokenizer: Any, *, reply: bool = False, needs_spans: bool = False) -> None:
        self.tokenizer, self.reply, self.needs_spans = tokenizer, reply, needs_spans
        self.template = ChatTemplate(tokenizer)
        self._has_template = bool(getattr(tokenizer, "chat_template", None))
        self._warned_rows: dict[str, list[int]] = {}

    def tokenise(self, transcripts: Sequence[Transcript]) -> list[TokenSequence]:
        """Return each transcript's tokens. Warn once about each type of text that the template omits."""
        self._warned_rows = {}
        tokens = []
        for first_row in range(0, len(transcripts), _BATCH_SIZE):
            tokens += self._tokenise_batch(transcripts[first_row : first_row + _BATCH_SIZE], first_row)
        for message, rows in self._warned_rows.items():
            warnings.warn(f"{message} ({len(set(rows)):,} of {len(tokens):,} rows, first row {rows[0]})", stacklevel=2)
        return tokens

    def render_text(self, transcript: Transcript, row: int) -> str:
        """Return the text that the model reads, without locating the messages."""
        if (generated := self._get_reply(transcript, row)) is not None:
            if is_prompt_unchanged(transcript, generated):
                return self.tokenizer.decode([*generated.prompt, *generated.reply])
            return self.tokenizer.decode(self._tokenise_batch([transcript], row)[0].ids)
        try:
            return self.template.find_adapter(transcript, self._choose_ending(transcript, self.reply))[1]
        except InputError as error:
            raise InputError(f"row {row}: {error}") from error

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        return Detokenizer(self.tokenizer)

    def _tokenise_batch(self, transcripts: Sequence[Transcript], first_row: int) -> list[TokenSequence]:
        replies = [self._get_reply(transcript, row) for row, transcript in enumerate(transcripts, first_row)]
        prompts, endings = [], []
        for transcript, generated in zip(transcripts, replies, strict=True):
            prompts.append(transcript if generated is None else remove_reply(transcript, generated))
            endings.append(self._choose_ending(prompts[-1], self.reply or generated is not None))
        if not self._has_template and all(replies):
            chats = list(map(_concatenate_messages, prompts))
        else:
            attempts = zip(render_chats(self.template, prompts, endings), prompts, endings, strict=True)
            chats = [self._complete_rendering(*attempt, row) for row, attempt in enumerate(attempts, first_row)]

        has_offsets = self.needs_spans and getattr(self.tokenizer, "is_fast", False)
        encoded = self.tokenizer(
            [chat.text for chat in chats],
            # A template adds its own special tokens.
            add_special_tokens=not self._has_template,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )
        token_ids = list(encoded["input_ids"])
        offsets: list[Any] = (
            [_flatten_ranges(encoding.offsets) for encoding in encoded.encodings]
            if has_offsets
            else [None] * len(chats)
        )
        if self._has_template and getattr(self.tokenizer, "sanitize_control_tokens", False):
            # This tokenizer encodes a control token within a message as ordinary text.
            for index, chat in enumerate(chats):
                sanitized_ids = self.template.apply(prompts[index], endings[index], chat.adapter, tokenize=True)
                if sanitized_ids != token_ids[index]:
                    token_ids[index], offsets[index] = sanitized_ids, None

        if self.needs_spans:
            for index in (index for index, row_offsets in enumerate(offsets) if row_offsets is None):
                ranges, is_exact = self._detokenizer.compute_offsets(token_ids[index], chats[index].text)
                offsets[index] = _flatten_ranges(ranges)
                if not is_exact:
                    raise InputError(f"row {first_row + index}: the tokenizer reports no offsets to locate messages by")
            tokens = _assign_tokens(token_ids, offsets, chats, prompts)
        else:
            tokens = [TokenSequence(tuple(row_ids)) for row_ids in token_ids]
        return [
            prompt if generated is None else join_reply(prompt, transcript, generated, self._detokenizer)
            for prompt, transcript, generated in zip(tokens, transcripts, replies, strict=True)
        ]

    def _get_reply(self, transcript: Transcript, row: int) -> GeneratedTokenIds | None:
        generated = transcript.generated_token_ids
        if generated is None or matches_reply(transcript, generated, self.tokenizer):
            return generated
        message = "generated_token_ids do not decode to the last message with this tokenizer, so its text is tokenised"
        self._warned_rows.setdefault(message, []).append(row)
        return None

    @staticmethod
    def _choose_ending(transcript: Transcript, reply: bool) -> Ending:
        if reply and has_prefill(transcript):
            return "continued"
        return "generation_prompt" if reply or transcript[-1]["role"] != "assistant" else "closed"

    def _complete_rendering(
        self, chat: RenderedChat | None, transcript: Transcript, ending: Ending, row: int
    ) -> RenderedChat:
        """Render ``transcript`` if its batch did not give ``chat``, and record what the template omitted."""
        try:
            chat = chat or render_chat(self.template, transcript, ending)
        except InputError as error:
            raise InputError(f"row {row}: {error}") from error
        if chat.spans is None and self.needs_spans:
            raise InputError(
                f"row {row}: the model's chat template changes its layout with the text of a message, so the tokens"
                " of each message cannot be located"
            )
        # Reasoning is not reported: templates remove that of earlier turns by design.
        omitted = {
            "tool calls" if field.type is FieldType.CALL_NAME else f"{transcript[field.message]['role']} text"
            for field in chat.omitted
            if field.part != MessagePart.REASONING and field.type in (FieldType.TEXT, FieldType.CALL_NAME)
        }
        if transcript.tools and not _mentions_tool(chat.text, transcript.tools[0]):
            omitted.add("tool schemas")
        for name in sorted(omitted):
            message = f"the model's chat template omits {name}, which the model therefore does not read"
            self._warned_rows.setdefault(message, []).append(row)
        return chat


def _flatten_ranges(ranges: list[tuple[int, int]]) -> NDArray[np.int64]:
    return np.fromiter(chain.from_iterable(ranges), np.int64, 2 * len(ranges))


def _mentions_tool(text: str, tool: Any) -> bool:
    name = tool.get("function", {}).get("name", "") if isinstance(tool, dict) else tool.__name__
    return all(word in text for word in _WORD.findall(str(name)))


def _concatenate_messages(transcript: Transcript) -> RenderedChat:
    """Render ``transcript`` as its concatenated contents, for a model with no chat template."""
    text, spans = "", []
    for index, message in enumerate(transcript):
        content = message["content"]
        spans.append(RenderedSpan(len(text), len(text) + len(content), index, MessagePart.CONTENT, 0, len(content)))
        text += content
    return RenderedChat(text, spans, [], list)


def _assign_tokens(
    token_ids: list[list[int]], offsets: list[Any], chats: list[RenderedChat], transcripts: list[Transcript]
) -> list[TokenSequence]:
    """Assign each token to the first span that it overlaps. The texts are concatenated, to vectorise the search."""
    token_counts = [len(row_ids) for row_ids in token_ids]
    span_counts = [len(chat.spans or ()) for chat in chats]
    text_starts = np.cumsum([0, *(len(chat.text) + 1 for chat in chats)])
    ranges = np.concatenate(offsets).reshape(-1, 2)
    ranges += np.repeat(text_starts[:-1], token_counts)[:, None]
    # Two spans past the end of the last text keep every index below within bounds.
    all_spans = [
        *chain.from_iterable(chat.spans or () for chat in chats),
        *[RenderedSpan(0, 1, -1, MessagePart.TEMPLATE, 0, 1)] * 2,
    ]
    table = np.fromiter(chain.from_iterable(all_spans), np.int64).reshape(len(all_spans), -1)
    span_rows = np.repeat(np.arange(len(chats) + 1), [*span_counts, 2])
    table[:, :2] += text_starts[span_rows, None]
    starts, ends, messages, parts, source_starts, source_ends, is_tag = np.ascontiguousarray(table.T)

    indices = np.searchsorted(ends, ranges[:, 0], "right")
    indices += is_tag[indices] & (starts[indices + 1] < ranges[:, 1])
    inside = np.flatnonzero(starts[indices] < ranges[:, 1])
    indices = indices[inside]
    lengths, source_lengths = ends - starts, source_ends - source_starts
    relative = (ranges[inside] - starts[indices, None]).clip(0, lengths[indices, None])
    # Proportional offsets are exact for a verbatim span. A tool call has no finer correspondence with its JSON.
    source_offsets = relative * source_lengths[indices, None] // np.maximum(lengths[indices, None], 1)
    for index in np.flatnonzero((lengths != source_lengths) & (is_tag == 0) & (parts != MessagePart.TOOL_CALL)):
        span, row = all_spans[index], span_rows[index]
        source = get_message_text(transcripts[row][span.message])[span.source_start : span.source_end]
        selected = slice(*np.searchsorted(indices, [index, index + 1]))
        source_offsets[selected] = _map_offsets(relative[selected], chats[row].text[span.start : span.end], source)

    token_spans, token_parts = np.full((len(ranges), 3), -1, np.int32), np.zeros(len(ranges), np.int8)
    token_spans[inside, :2] = source_offsets + source_starts[indices, None]
    token_spans[inside, 2], token_parts[inside] = messages[indices], parts[indices]
    token_ends = np.cumsum(token_counts).tolist()
    return [
        TokenSequence(
            tuple(row_ids), token_spans[end - len(row_ids) : end], parts=token_parts[end - len(row_ids) : end]
        )
        for row_ids, end in zip(token_ids, token_ends, strict=True)
    ]


def _map_offsets(ranges: NDArray[np.int64], rendered: str, source: str) -> NDArray[np.int64]:
    """Convert ``[start, end]`` ranges in an escaped text to its source: exactly in words, linearly between them."""
    rendered_knots, source_knots = [0], [0]
    for word in _WORD.finditer(source):
        start, end = word.span()
        cursor, gap = rendered_knots[-1], start - source_knots[-1]
        # Escaping lengthens a text, so a word is looked for from its unescaped position on, and only then before it.
        search_end = cursor + _MAX_ESCAPE_LENGTH * gap + end - start
        if (index := rendered.find(word.group(), cursor + gap, search_end)) < 0:
            index = rendered.find(word.group(), cursor, search_end)
        if index >= 0:
            rendered_knots += index, index + end - start
            source_knots += start, end
    mapped = np.interp(ranges, [*rendered_knots, len(rendered)], [*source_knots, len(source)])
    return np.stack([np.floor(mapped[:, 0]), np.ceil(mapped[:, 1])], 1).astype(np.int64)
