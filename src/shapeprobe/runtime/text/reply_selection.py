"""Which generated tokens ``over`` selects, decided token by token while they are generated."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from shapeprobe.data.chats import Transcript
from shapeprobe.data.message_parts import MessagePart
from shapeprobe.runtime.text.detokenizer import Detokenizer
from shapeprobe.runtime.text.replies import ReplyClassifier, has_prefill
from shapeprobe.runtime.text.turns import select_parts

_REPLY_PARTS = (MessagePart.CONTENT, MessagePart.REASONING, MessagePart.TOOL_CALL)


@cache
def _selects_part(over: str, part: MessagePart) -> bool:
    return bool(select_parts(over, "assistant", np.array([part], np.int8), is_last=True)[0])


def selects_whole_reply(over: str) -> bool:
    return all(_selects_part(over, part) for part in _REPLY_PARTS)


def selects_reply_parts(over: str) -> bool:
    """Whether ``over`` selects any part of a reply."""
    return any(_selects_part(over, part) for part in _REPLY_PARTS)


def get_prefill(prompt: Any) -> str | None:
    """Return the content of a chat's final assistant message, which generation continues, or ``None``."""
    return prompt[-1]["content"] if isinstance(prompt, Transcript) and has_prefill(prompt) else None


class ReplySelector:
    """Call it with each token of one reply, in order. It returns whether ``over`` selects that token."""

    def __init__(self, over: str, prompt_ids: Sequence[int], detokenizer: Detokenizer, prompt: Any) -> None:
        self._over = over
        self._classifier = ReplyClassifier(prompt_ids, detokenizer, get_prefill(prompt) or "")

    def __call__(self, token_id: int) -> bool:
        return _selects_part(self._over, self._classifier.add_token(token_id))
