"""Storing the token ids of a generated reply in a transcript, and reading the same ids back."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.data.chats import GeneratedTokenIds, Transcript
from shapeprobe.data.message_parts import DELIMITERS, MessagePart, find_opening_tag
from shapeprobe.data.messages import GENERATED_KEY
from shapeprobe.runtime.text.detokenizer import Detokenizer
from shapeprobe.runtime.text.tokenised import TokenSequence, align_tokens

# Enough tokens to contain any tag of DELIMITERS, even if each character is a token.
_TAG_TOKEN_COUNT = 32


def has_prefill(transcript: Transcript) -> bool:
    """Whether generation continues the last message of ``transcript`` instead of opening a new one."""
    return transcript[-1]["role"] == "assistant" and not transcript[-1].get("tool_calls")


def append_reply(
    transcript: Transcript, prompt_ids: Sequence[int], reply_ids: Sequence[int], tokenizer: Any
) -> Transcript:
    """Return ``transcript`` with the decoded ``reply_ids`` as its last message, which also stores the ids.

    ``reply_ids`` excludes the final end-of-text token and padding. A prefill is extended in its own message.
    """
    prompt, reply = tuple(map(int, prompt_ids)), tuple(map(int, reply_ids))
    history, message = list(transcript), {"role": "assistant", "content": ""}
    if has_prefill(transcript):
        message = history.pop()
    prefill = message["content"]
    if (previous := transcript.generated_token_ids) and previous.prompt + previous.reply == prompt:
        prompt, reply, prefill = previous.prompt, previous.reply + reply, prefill[: previous.prefill_length]
    stored: dict[str, Any] = {"prompt": list(prompt), "reply": list(reply), "prefill_length": len(prefill)}
    stored["prompt_digest"] = _compute_digest([*history, message | {"content": prefill}])
    for name, value in (("tools", transcript.tools), ("template_arguments", transcript.template_arguments)):
        if value:
            stored[name] = json.dumps(value, default=str)
    content = prefill + _decode_reply(prompt, reply, prefill, tokenizer)
    return transcript.with_messages([*history, message | {"content": content, GENERATED_KEY: stored}])


def matches_reply(transcript: Transcript, generated: GeneratedTokenIds, tokenizer: Any) -> bool:
    """Whether ``generated.reply`` decodes to the last message. It does not after an edit or for another tokenizer."""
    content, prefill_length = transcript[-1]["content"], generated.prefill_length
    if not has_prefill(transcript) or min((*generated.prompt, *generated.reply), default=0) < 0:
        return False
    decoded = _decode_reply(generated.prompt, generated.reply, content[:prefill_length], tokenizer)
    return decoded.strip() == content[prefill_length:].strip()


def is_prompt_unchanged(transcript: Transcript, generated: GeneratedTokenIds) -> bool:
    """Whether the messages before the reply are those that it was generated from."""
    prefill = transcript[-1] | {"content": transcript[-1]["content"][: generated.prefill_length]}
    return generated.prompt_digest in (None, _compute_digest([*transcript[:-1], prefill]))


def remove_reply(transcript: Transcript, generated: GeneratedTokenIds) -> Transcript:
    """Return the transcript that the last message was generated from."""
    message = transcript[-1] | {"content": transcript[-1]["content"][: generated.prefill_length]}
    has_prompt_text = generated.prefill_length or message.get("reasoning_content") or len(transcript) == 1
    return transcript.with_messages([*transcript[:-1], message] if has_prompt_text else transcript[:-1])


def join_reply(
    prompt: TokenSequence, transcript: Transcript, generated: GeneratedTokenIds, detokenizer: Detokenizer
) -> TokenSequence:
    """Return the stored prompt and reply tokens. ``prompt`` is the current rendering of ``remove_reply(transcript)``.

    If the earlier messages were edited after generation, ``prompt`` replaces the stored prompt.
    """
    content, prefill_length = transcript[-1]["content"], generated.prefill_length
    if is_prompt_unchanged(transcript, generated):
        # An empty reply matches any tokenizer, so only a complete alignment shows that the ids are this one's.
        prompt = align_tokens(prompt, generated.prompt, allow_missing=bool(generated.reply)) or prompt
    token_ids = prompt.ids + generated.reply
    if prompt.spans is None or prompt.parts is None:
        return TokenSequence(token_ids)
    offsets, _ = detokenizer.compute_offsets(generated.reply, content[prefill_length:])
    spans = np.full((len(offsets), 3), len(transcript) - 1, np.int32)
    spans[:, :2] = np.reshape(offsets, (-1, 2)) + prefill_length
    parts = classify_reply_tokens(prompt.ids, generated.reply, detokenizer, content[:prefill_length])
    return TokenSequence(token_ids, np.concatenate([prompt.spans, spans]), parts=np.concatenate([prompt.parts, parts]))


class ReplyClassifier:
    """Assigns a ``MessagePart`` to each token of a reply during generation, without using later tokens.

    Tokens between the tags of ``DELIMITERS`` are reasoning or a tool call. The tags and all other tokens are content.
    ``tokenizer`` may be a ``Detokenizer``, to share its cache. ``prefill`` is the content of a continued message.
    """

    def __init__(self, prompt_ids: Sequence[int], tokenizer: Any, prefill: str = "") -> None:
        self._detokenizer = tokenizer if isinstance(tokenizer, Detokenizer) else Detokenizer(tokenizer)
        self._pending_ids: list[int] = []
        self._closing_tag, self._part, self._text = "", MessagePart.CONTENT, ""
        # A generation prompt may end with an opening tag, such as <think>.
        ending = "".join(self._detokenizer.decode_tokens(list(map(int, prompt_ids[-_TAG_TOKEN_COUNT:])))).rstrip()
        self._add_text(prefill or next((tag for tag in DELIMITERS if ending.endswith(tag)), ""))

    def add_token(self, token_id: int) -> MessagePart:
        """Return the part of the next token."""
        return self._add_text(self._detokenizer.decode_next(self._pending_ids, int(token_id)))

    def _add_text(self, piece: str) -> MessagePart:
        """Advance over ``piece``. It belongs to a delimited part if any of its characters is inside one."""
        part, piece_length = MessagePart.CONTENT, len(piece)
        self._text += piece
        while True:
            if self._closing_tag:
                end = self._text.find(self._closing_tag)
                inside_length = end if end >= 0 else len(self._text) - self._count_partial_tag()
                if inside_length > max(len(self._text) - piece_length, 0) or not piece:
                    part = self._part
                if end < 0:
                    break
                self._text, self._closing_tag = self._text[end + len(self._closing_tag) :], ""
            elif opening := find_opening_tag(self._text):
                self._closing_tag, self._part = DELIMITERS[opening.group()]
                self._text = self._text[opening.end() :]
            else:
                break
        self._text = self._text[-_TAG_TOKEN_COUNT:]
        return part

    def _count_partial_tag(self) -> int:
        """Return how many of the latest characters may be the start of the closing tag."""
        lengths = range(len(self._closing_tag) - 1, 0, -1)
        return next((length for length in lengths if self._text.endswith(self._closing_tag[:length])), 0)


def classify_reply_tokens(
    prompt_ids: Sequence[int], reply_ids: Sequence[int], tokenizer: Any, prefill: str = ""
) -> NDArray[np.int8]:
    """Return the ``MessagePart`` that ``ReplyClassifier`` assigns to each of ``reply_ids``."""
    classifier = ReplyClassifier(prompt_ids, tokenizer, prefill)
    return np.array([classifier.add_token(token_id) for token_id in reply_ids], np.int8)


def _decode_reply(prompt_ids: tuple[int, ...], reply_ids: tuple[int, ...], prefill: str, tokenizer: Any) -> str:
    # After a prefill, the space before the first token depends on the tokens before it.
    context_ids = list(prompt_ids[-_TAG_TOKEN_COUNT:]) if prefill else []
    context = tokenizer.decode(context_ids, skip_special_tokens=True)
    text = tokenizer.decode([*context_ids, *reply_ids], skip_special_tokens=True)[len(context) :]
    # A template may trim the prefill's trailing whitespace, which the model then writes again.
    return text.removeprefix(prefill[len(prefill.rstrip()) :]) if not context[-1:].isspace() else text


def _compute_digest(messages: list[dict[str, Any]]) -> str:
    """Hash the messages' content, ignoring key order and metadata, which a file format may change."""
    fields = [
        [message.get(key) for key in ("role", "content", "reasoning_content", "tool_calls")] for message in messages
    ]
    return hashlib.blake2b(json.dumps(fields, sort_keys=True, default=str).encode(), digest_size=8).hexdigest()
