"""Matching each row of the user's batch to one of the ``prompts`` of ``Monitor.watch``."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.message_parts import MessagePart
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.text.reply_selection import get_prefill
from shapeprobe.runtime.text.tokenised import TokenSequence, align_tokens
from shapeprobe.runtime.text.tokens import tokenise_inputs
from shapeprobe.runtime.text.turns import select_tokens

_WORD = re.compile(r"\w+")


class WatchedPrompts:
    """Matches batch rows to ``prompts``, in any order and rendered with any tools and template arguments."""

    def __init__(self, prompts: ModelInputs, tokenizer: Any) -> None:
        self._prompts, self._tokenizer = prompts, tokenizer

    @cached_property
    def _rendered(self) -> dict[tuple[int, ...], tuple[Any, TokenSequence]]:
        inputs = self._prompts
        if inputs.kind == "chat" and not self._tokenizer.chat_template and all(len(chat) == 1 for chat in inputs.items):
            # A model without a chat template continues the text of the user's message.
            inputs = ModelInputs.from_values([chat[0]["content"] for chat in inputs.items])
        rows = tokenise_inputs(replace(inputs, pool="tokens", over=None), self._tokenizer, None, reply=True)
        return {tokens.ids: (item, tokens) for item, tokens in zip(self._prompts.items, rows, strict=True)}

    def find_prompt(self, token_ids: tuple[int, ...], row: int) -> tuple[Any, TokenSequence]:
        """Return the prompt that ``token_ids`` were rendered from, and each token's message and part."""
        if token_ids in self._rendered:
            return self._rendered[token_ids]
        matches, distinct_ids = [], set(token_ids)
        for item, rendered in self._rendered.values():
            # The set comparison rejects most prompts before the slower alignment.
            if distinct_ids.issuperset(rendered.apply_mask(rendered.parts != MessagePart.TEMPLATE).ids):  # type: ignore[arg-type]
                aligned = align_tokens(rendered, token_ids)
                if aligned is not None and not self._has_further_messages(aligned, rendered):
                    matches.append((item, aligned))
        if not matches:
            raise InputError(
                f"row {row} of the batch matches none of the prompts; tokenise them with the chat template"
                " and add_generation_prompt=True, or continue_final_message=True for a prefill."
                " A prompt can be given with its tools and template arguments as a Transcript"
            )
        # One prompt may be contained in another.
        return max(matches, key=lambda match: np.count_nonzero(np.asarray(match[1].parts)))

    def _has_further_messages(self, aligned: TokenSequence, rendered: TokenSequence) -> bool:
        """Whether the tokens that ``aligned`` adds to ``rendered`` are conversation, and not the template's.

        Tools, dates and template arguments add text before the last message, in at most one further turn. From that
        message on, a template adds only words that its own source contains.
        """
        spans: Any = aligned.spans
        message_positions = np.flatnonzero(rendered.parts)  # type: ignore[arg-type]
        if not len(message_positions):
            return True
        # A token that closes a turn follows a message.
        following_ids = {rendered.ids[index + 1] for index in message_positions if index + 1 < len(rendered.ids)}
        closing_ids = following_ids & self._tokenizer.added_tokens_decoder.keys()
        if any(aligned.ids.count(token) > rendered.ids.count(token) + 1 for token in closing_ids):
            return True
        is_after_start = np.arange(len(spans)) > spans[:, 2].argmax()
        added_text = self._tokenizer.decode(aligned.apply_mask(is_after_start & (spans[:, 2] < 0)).ids)
        known_text = str(self._tokenizer.chat_template) + self._tokenizer.decode(
            rendered.ids[message_positions[-1] + 1 :]
        )
        return not set(_WORD.findall(added_text)) <= set(_WORD.findall(known_text.replace("\\n", " ")))


def select_prompt_tokens(over: str, prompt: Any, tokens: TokenSequence) -> NDArray[np.bool_]:
    """Return a mask of the prompt ``tokens`` that ``over`` selects once the reply is the last message."""
    if get_prefill(prompt) is None:
        over = ",".join(name for name in over.split(",") if name != "last-turn")
    return select_tokens(over, prompt, tokens) if over else np.zeros(len(tokens.ids), bool)
