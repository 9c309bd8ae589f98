"""Shortening an input to the number of tokens that the model reads."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.text.tokenised import TokenSequence


def truncate_tokens(
    tokens: TokenSequence, row: int, limit: int | None, inputs: ModelInputs, tokenizer: Any
) -> TokenSequence:
    """Return at most ``limit`` tokens, cut at the end that ``inputs.truncate`` names."""
    token_count = len(tokens.ids)
    if token_count == 0:
        raise InputError(f"the input in row {row} has no tokens")
    if limit is None or token_count <= limit:
        return tokens
    if inputs.truncate is None:
        raise InputError(
            f"the input in row {row} has {token_count:,} tokens, but the model reads {limit:,};"
            " choose which end to cut with --truncate start or end"
        )
    indices = np.zeros(token_count, np.int32) if tokens.spans is None else tokens.spans[:, 2]
    if inputs.kind != "chat":
        return tokens.apply_mask(_mask_text(indices, limit, inputs))
    if inputs.truncate == "start":
        has_bos = tokens.ids[0] == getattr(tokenizer, "bos_token_id", None)
        return tokens.apply_mask(_mask_chat_start(indices, limit, int(has_bos)))
    # The tokens after the last message end the turn, and open the reply that is to be generated.
    closing_count = min(int((indices[::-1] >= 0).argmax()), limit // 2)
    return tokens.apply_mask(_mask_range(token_count, limit - closing_count, token_count - limit))


def _mask_range(token_count: int, start: int, removed_count: int) -> NDArray[np.bool_]:
    mask = np.ones(token_count, bool)
    mask[start : start + removed_count] = False
    return mask


def _mask_chat_start(message_indices: NDArray[np.int32], limit: int, bos_count: int) -> NDArray[np.bool_]:
    """Keep the end of a chat. If only its first message is cut, the template tokens before that message stay too."""
    removed_count = len(message_indices) - limit
    first = int((message_indices >= 0).argmax())
    is_within_message = (
        first <= limit // 2 and (message_indices[first : first + removed_count + 1] == message_indices[first]).all()
    )
    return _mask_range(len(message_indices), first if is_within_message else bos_count, removed_count)


def _mask_text(text_indices: NDArray[np.int32], limit: int, inputs: ModelInputs) -> NDArray[np.bool_]:
    """Special tokens such as ``[CLS]`` and ``[SEP]`` stay. Of a pair, the longer text is cut first."""
    texts = [text_indices == 0, text_indices == 1] if inputs.kind == "pair" else [text_indices >= 0]
    positions = [np.flatnonzero(text)[:: -1 if inputs.truncate == "start" else 1] for text in texts]
    depths = np.concatenate([np.arange(len(text_positions)) for text_positions in positions])
    mask = np.ones(len(text_indices), bool)
    mask[np.concatenate(positions)[depths.argsort(stable=True)[limit - len(text_indices) :]]] = False
    return mask & (mask.cumsum() <= limit)
