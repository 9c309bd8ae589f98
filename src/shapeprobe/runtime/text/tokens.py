"""Tokenising texts, pairs, chats and word lists, and selecting the token positions to pool."""

import re
from bisect import bisect_right
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.words import join_words
from shapeprobe.runtime.inputs import ModelInputs, Pool
from shapeprobe.runtime.text.chat_tokens import ChatTokenizer
from shapeprobe.runtime.text.detokenizer import Detokenizer
from shapeprobe.runtime.text.tokenised import TokenSequence
from shapeprobe.runtime.text.truncation import truncate_tokens
from shapeprobe.runtime.text.turns import parse_span

_BATCH_SIZE = 1024
_PLACEHOLDER = "\ue000"


def tokenise_inputs(
    inputs: ModelInputs, tokenizer: Any, limit: int | None, prompt: str = "", *, reply: bool = False
) -> list[TokenSequence]:
    """Return each input's tokens, at most ``limit`` of them.

    A chat that awaits the assistant ends with the generation prompt. With ``reply``, a final message from the
    assistant is a prefill, and is left open.
    """
    needs_spans = inputs.pool == "tokens" or any(
        value is not None for value in (inputs.at, inputs.over, inputs.truncate)
    )
    if inputs.kind == "ids":
        per_token = {name: values for name, values in inputs.keywords.items() if isinstance(values, list)}
        rows = [
            TokenSequence(tuple(ids), None, {name: tuple(values[row]) for name, values in per_token.items()})
            for row, ids in enumerate(inputs.items)
        ]
    elif inputs.kind == "chat":
        rows = ChatTokenizer(tokenizer, reply=reply, needs_spans=needs_spans).tokenise(inputs.items)
    else:
        tokenise_batch, rows = _tokenise_pairs if inputs.kind == "pair" else _tokenise_texts, []
        for first_row in range(0, len(inputs), _BATCH_SIZE):
            rows += tokenise_batch(inputs.items[first_row : first_row + _BATCH_SIZE], tokenizer, prompt, needs_spans)
        if needs_spans and any(tokens.spans is None for tokens in rows):
            has_character_at = any(not isinstance(location, int) for location in inputs.at or ())
            if has_character_at or inputs.over is not None or inputs.truncate is not None:
                raise InputError("over, truncate and a word or span in at need a tokenizer that reports offsets")
            rows = [TokenSequence(tokens.ids, None, tokens.keywords) for tokens in rows]
    return [truncate_tokens(tokens, row, limit, inputs, tokenizer) for row, tokens in enumerate(rows)]


def get_answer_context(inputs: ModelInputs, row: int, tokenizer: Any) -> str:
    """Return the text that precedes the answer: the input's text, or a chat rendered with its generation prompt."""
    item = inputs.items[row]
    if inputs.kind == "chat":
        chat_tokenizer = ChatTokenizer(tokenizer)
        if item[-1]["role"] == "assistant":
            return chat_tokenizer.render_text(item, row)
        prompt_text = chat_tokenizer.render_text(item, row)
        answer = {"role": "assistant", "content": _PLACEHOLDER}
        answered = chat_tokenizer.render_text(item.with_messages([*item, answer]), row)
        return prompt_text + " " * (f" {_PLACEHOLDER}" in answered and not prompt_text[-1:].isspace())
    if inputs.kind == "ids":
        return tokenizer.decode(item[-8:])
    return item if inputs.kind == "text" else join_words(item)[0]


def _encode_texts(tokenizer: Any, *texts: list[str], offsets: bool) -> Any:
    return tokenizer(*texts, return_offsets_mapping=offsets, return_attention_mask=False, verbose=False)


def _tokenise_texts(items: list[Any], tokenizer: Any, prompt: str, needs_spans: bool) -> list[TokenSequence]:
    """Tokenise plain texts or word lists, each prefixed with ``prompt``."""
    joined = [(item, [(0, len(item))]) if isinstance(item, str) else join_words(item) for item in items]
    texts = [prompt + text for text, _ in joined]
    has_offsets = needs_spans and getattr(tokenizer, "is_fast", False)
    detokenizer = (
        Detokenizer(tokenizer) if needs_spans and not has_offsets and hasattr(tokenizer, "all_special_ids") else None
    )
    encoded, rows = _encode_texts(tokenizer, texts, offsets=has_offsets), []
    # Encoders have no chat templates, and must get exactly what their tokenizer gives.
    bos = None if getattr(tokenizer, "cls_token", None) else getattr(tokenizer, "bos_token", None)
    for row, (ids, text, (_, word_ranges)) in enumerate(zip(encoded["input_ids"], texts, joined, strict=True)):
        offsets, is_exact = (encoded["offset_mapping"][row], True) if has_offsets else ([], False)
        if detokenizer is not None:
            offsets, is_exact = detokenizer.compute_offsets(ids, text)
        spans = _locate_tokens(offsets, word_ranges, len(prompt)) if is_exact else None
        tokens = TokenSequence(tuple(ids), spans)
        # A chat that was rendered to a string already starts with a BOS token.
        if bos and text.startswith(bos) and ids[:2] == [tokenizer.bos_token_id] * 2 and not text.startswith(2 * bos):
            tokens = tokens.apply_mask(np.arange(len(ids)) > 0)
        rows.append(tokens)
    return rows


def _tokenise_pairs(
    items: list[tuple[str, str]], tokenizer: Any, prompt: str, needs_spans: bool
) -> list[TokenSequence]:
    # A tokenizer without a separator token would concatenate the two texts, so a space is inserted.
    has_separator = tokenizer.num_special_tokens_to_add(pair=True) > tokenizer.num_special_tokens_to_add()
    prefixes = prompt, "" if has_separator else " "
    sides = [[prefix + item[side] for item in items] for side, prefix in enumerate(prefixes)]
    has_offsets = needs_spans and getattr(tokenizer, "is_fast", False)
    encoded, rows = _encode_texts(tokenizer, *sides, offsets=has_offsets), []
    for row, ids in enumerate(encoded["input_ids"]):
        spans = None
        if has_offsets:
            spans = np.full((len(ids), 3), -1, np.int32)
            for side, prefix in enumerate(prefixes):
                located = _locate_tokens(encoded["offset_mapping"][row], [(0, len(items[row][side]))], len(prefix))
                mask = np.array([index == side for index in encoded.sequence_ids(row)], bool) & (located[:, 2] == 0)
                spans[mask, :2], spans[mask, 2] = located[mask, :2], side
        segments = {name: tuple(encoded[name][row]) for name in ("token_type_ids",) if name in encoded}
        rows.append(TokenSequence(tuple(ids), spans, segments))
    return rows


def _locate_tokens(offsets: list[tuple[int, int]], word_ranges: list[tuple[int, int]], shift: int) -> NDArray[np.int32]:
    """Assign each token to the word that it overlaps most, the first on ties. ``shift`` is the prompt's length."""
    word_ends = [end for _, end in word_ranges]
    spans = np.full((len(offsets), 3), -1, np.int32)
    for position, (token_start, token_end) in enumerate(offsets):
        token_start, token_end, max_overlap = token_start - shift, token_end - shift, 0
        index = bisect_right(word_ends, token_start)
        while index < len(word_ranges) and (word_start := word_ranges[index][0]) < token_end:
            start, end = max(token_start, word_start), min(token_end, word_ends[index])
            if end - start > max_overlap:
                max_overlap, spans[position] = end - start, (start - word_start, end - word_start, index)
            index += 1
    return spans


def select_pooled_positions(
    count: int, pool: Pool, location: Any, row: int, spans: NDArray[np.int32] | None = None, text: Any = None
) -> list[int]:
    """Return the positions, out of ``count``, that ``pool`` and ``location`` select for one row."""
    selected = list(range(count))
    if isinstance(location, str):
        location = parse_span(location) or location
    if isinstance(location, int):
        if not -count <= location < count:
            raise InputError(f"row {row} has {count} positions, so there is no position {location}")
        return [location % count]
    if location is not None:
        if spans is None or not isinstance(text, str):
            raise InputError(
                f"at={location!r:.60} is a word or a character span, which only plain texts have; give token positions"
            )
        start, end = _resolve_character_span(location, text, row)
        selected = np.flatnonzero((spans[:, 0] < end) & (spans[:, 1] > start)).tolist()
        if not selected:
            raise InputError(f"no token of row {row} overlaps at={location!r}")
    return selected[-1:] if pool == "last" else selected[:1] if pool == "first" else selected


def _resolve_character_span(location: Any, text: str, row: int) -> tuple[int, int]:
    if not isinstance(location, str):
        if not isinstance(location, list | tuple) or len(location) != 2:
            raise InputError(f"row {row} must name a word, a position or a span [start, end], not {location!r}")
        return location[0], location[1]
    word = re.escape(location.strip())
    word_pattern = rf"(?<!\w){word}(?!\w)"
    match = re.search(word_pattern, text) or re.search(word_pattern, text, re.IGNORECASE) or re.search(word, text)
    if not match or not word:
        raise InputError(f"the text in row {row} does not contain {location!r}")
    return match.span()
