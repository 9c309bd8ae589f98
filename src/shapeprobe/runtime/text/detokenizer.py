"""The text and the character offsets of given token ids, where no encoding supplies them."""

from collections.abc import Sequence
from typing import Any

_INCOMPLETE_CHARACTER = "\ufffd"


class Detokenizer:
    """Decodes one token at a time, with the space before it. Create one for many sequences: it caches each token."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._special_ids = set(tokenizer.all_special_ids)
        self._special_ids |= {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        # SentencePiece drops the space before the first token, so every token is decoded after this context.
        self._context_ids = tokenizer.encode("A", add_special_tokens=False)
        self._context_length = len(self._decode(self._context_ids))
        self._cache: dict[tuple[int, ...], str] = {}

    def decode_next(self, pending_ids: list[int], token_id: int) -> str:
        """Return the text that ``token_id`` completes. ``pending_ids`` accumulates the ids of a partial character."""
        key = (*pending_ids, token_id)
        if key not in self._cache:
            self._cache[key] = self._decode([*self._context_ids, *key])[self._context_length :]
        if self._cache[key].endswith(_INCOMPLETE_CHARACTER):
            pending_ids.append(token_id)
            return ""
        pending_ids.clear()
        return self._cache[key]

    def decode_tokens(self, token_ids: Sequence[int]) -> list[str]:
        """Return each token's text. A character of several tokens is in the last of them."""
        pending_ids: list[int] = []
        return [self.decode_next(pending_ids, token_id) for token_id in token_ids]

    def compute_offsets(self, token_ids: Sequence[int], text: str) -> tuple[list[tuple[int, int]], bool]:
        """Return each token's start and end in ``text``, and whether the tokens spell exactly that text.

        A special token that is not in ``text`` gets an empty range.
        """
        offsets: list[tuple[int, int]] = []
        pending_ids: list[int] = []
        cursor, is_exact = 0, True
        for count, token_id in enumerate(token_ids, 1):
            if pending_ids and token_id in self._special_ids:
                continue
            piece = self.decode_next(pending_ids, token_id)
            if pending_ids:
                continue
            start = cursor
            if text.startswith(piece, cursor):
                cursor += len(piece)
            else:
                # The text and the decoder may disagree on whitespace, as where tokens are joined by spaces.
                piece, first = piece.strip(), cursor
                while text[first : first + 1].isspace():
                    first += 1
                if text.startswith(piece, first):
                    start, cursor = first, first + len(piece)
                elif token_id not in self._special_ids:
                    cursor, is_exact = min(first + len(piece), len(text)), False
            offsets += [(start, cursor)] * (count - len(offsets))
        offsets += [(cursor, len(text))] * (len(token_ids) - len(offsets))
        return offsets, is_exact and not text[cursor:].strip()

    def _decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
