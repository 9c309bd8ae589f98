"""The tokens of one input, with their character offsets and message parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from shapeprobe.data.message_parts import MessagePart


@dataclass(frozen=True, eq=False)
class TokenSequence:
    """``spans`` has a row per token: its start and end offsets, and the index of its word or message.

    In a pair, a chat or a list of words, offsets count from the start of that text, message or word. −1 marks a token
    that the tokenizer or the chat template added. ``keywords`` are further inputs for each token, such as its segment.
    ``parts`` has each token's ``MessagePart``, wherever there are ``spans``.
    """

    ids: tuple[int, ...]
    spans: NDArray[np.int32] | None = None
    keywords: dict[str, tuple[int, ...]] = field(default_factory=dict)
    parts: NDArray[np.int8] | None = None

    def __post_init__(self) -> None:
        if self.spans is not None and self.parts is None:
            parts = np.where(self.spans[:, 2] >= 0, MessagePart.CONTENT, MessagePart.TEMPLATE).astype(np.int8)
            object.__setattr__(self, "parts", parts)

    def apply_mask(self, mask: NDArray[np.bool_]) -> "TokenSequence":
        """Return the tokens at which ``mask`` is true."""
        keywords = {name: tuple(compress(values, mask)) for name, values in self.keywords.items()}
        spans = None if self.spans is None else self.spans[mask]
        parts = None if self.parts is None else self.parts[mask]
        return TokenSequence(tuple(compress(self.ids, mask)), spans, keywords, parts)


def align_tokens(
    tokens: TokenSequence, token_ids: Sequence[int], *, allow_missing: bool = False
) -> TokenSequence | None:
    """Transfer the spans and parts of ``tokens`` to ``token_ids``, another rendering of the same messages.

    The two may differ in template tokens, such as a date. The result is ``None`` if ``token_ids`` lacks a token of a
    message, unless ``allow_missing`` is set, as it is for a prompt that may have been truncated.
    """
    source, target = tokens.ids, tuple(token_ids)
    if source == target:
        return tokens
    if tokens.spans is None or tokens.parts is None:
        return TokenSequence(target)
    # SequenceMatcher is quadratic, so it gets only what lies between the common prefix and the common suffix.
    prefix = _count_common_prefix(source, target)
    suffix = _count_common_prefix(source[prefix:][::-1], target[prefix:][::-1])
    matcher = SequenceMatcher(None, source[prefix : len(source) - suffix], target[prefix : len(target) - suffix], False)
    blocks = [(prefix + first, prefix + second, size) for first, second, size in matcher.get_matching_blocks()]
    spans, parts = np.full((len(target), 3), -1, np.int32), np.zeros(len(target), np.int8)
    for first, second, size in [(0, 0, prefix), *blocks, (len(source) - suffix, len(target) - suffix, suffix)]:
        spans[second : second + size] = tokens.spans[first : first + size]
        parts[second : second + size] = tokens.parts[first : first + size]
    is_complete = np.count_nonzero(parts) == np.count_nonzero(tokens.parts)
    return TokenSequence(target, spans, parts=parts) if is_complete or allow_missing else None


def _count_common_prefix(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)
