"""The tokens of each prompt to generate from, and which of its tokens and of the new ones are edited."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.text.detokenizer import Detokenizer
from shapeprobe.runtime.text.reply_selection import ReplySelector, selects_reply_parts, selects_whole_reply
from shapeprobe.runtime.text.tokenised import TokenSequence
from shapeprobe.runtime.text.tokens import tokenise_inputs
from shapeprobe.runtime.text.turns import normalise_over, select_tokens

#: Which tokens are edited. A list gives each prompt its own position or positions.
PositionSpec = Literal["all", "prompt", "last", "generated"] | int | Sequence[int | Sequence[int]]

_NAMED_POSITIONS = ("all", "prompt", "last", "generated")


class PreparedPrompt(NamedTuple):
    ids: tuple[int, ...]
    #: Whether each prompt token is edited, followed by one entry for all generated tokens.
    edited: list[bool]
    #: Where only some parts of a response are edited, creates the function that decides it for each new token.
    create_selector: Callable[[], Callable[[int], bool]] | None = None


def prepare_prompts(
    network: Network, inputs: ModelInputs, at: PositionSpec, over: str | Sequence[str] | None, max_new_tokens: int
) -> list[PreparedPrompt]:
    """Render each prompt for generation. A chat that ends with the assistant's message continues that message."""
    if isinstance(at, str) and at not in _NAMED_POSITIONS:
        raise unknown("value of at", at, _NAMED_POSITIONS)
    if over is not None and (not isinstance(at, str) or at != "all"):
        raise InputError(f"at={at!r:.60} and over={over!r} both select the tokens to edit; give one of them")
    if over is not None and inputs.kind == "ids":
        raise InputError(f"over={over!r} selects among the tokens of texts or chats, but the prompts are token ids")
    if inputs.kind not in ("text", "pair", "chat", "words", "ids"):
        raise InputError(f"prompts must be texts, chats or lists of token ids, not {inputs.kind} inputs")
    positions: Any = at if np.iterable(at) else [at] * len(inputs)
    if not isinstance(at, str) and len(positions) != len(inputs):
        raise InputError(f"at has {len(positions):,} entries for {len(inputs):,} prompts")
    rows = tokenise_inputs(
        inputs if over is None else replace(inputs, pool="tokens"), network.tokenizer, None, reply=True
    )
    prompts, limit, detokenizer = [], network.max_length, Detokenizer(network.tokenizer)
    for row, tokens in enumerate(rows):
        length = len(tokens.ids)
        if limit is not None and length + max_new_tokens > limit:
            raise InputError(
                f"prompt {row} has {length:,} tokens, and with max_new_tokens={max_new_tokens} that exceeds"
                f" the model's context length of {limit:,}"
            )
        if over is not None:
            prompts.append(_select_role(normalise_over(over), inputs.items[row], tokens, detokenizer, row))
        elif isinstance(at, str):
            edited = [at in ("all", "prompt")] * (length - 1) + [True, at in ("all", "generated")]
            prompts.append(PreparedPrompt(tokens.ids, edited))
        else:
            selected = _resolve_positions(positions[row], length, row)
            prompts.append(PreparedPrompt(tokens.ids, [position in selected for position in range(length + 1)]))
    return prompts


def _select_role(over: str, item: Any, tokens: TokenSequence, detokenizer: Detokenizer, row: int) -> PreparedPrompt:
    edited = [*select_tokens(over, item, tokens).tolist(), False]
    if selects_whole_reply(over):
        # The first new token is predicted at the last prompt token, which in a chat belongs to the template.
        edited[-2:] = True, True
    elif selects_reply_parts(over):
        return PreparedPrompt(tokens.ids, edited, partial(ReplySelector, over, tokens.ids, detokenizer, item))
    if not any(edited):
        raise InputError(f"prompt {row} has no {over} text")
    return PreparedPrompt(tokens.ids, edited)


def _resolve_positions(entry: Any, length: int, row: int) -> set[int]:
    """Convert one entry of ``at`` to non-negative token positions."""
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    positions = list(entry) if np.iterable(entry) else [entry]
    if not positions or not all(isinstance(value, Integral) and not isinstance(value, bool) for value in positions):
        raise InputError(f"at must give prompt {row} a token position or a list of them, not {entry!r:.60}")
    if out_of_range := [position for position in positions if not -length <= position < length]:
        raise InputError(f"at names position {out_of_range[0]}, but prompt {row} has {length} tokens")
    return {position % length for position in positions}
