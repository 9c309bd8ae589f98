"""Encoding answer words as the token ids that would follow a given prompt."""

import re
from collections.abc import Collection
from itertools import chain, islice
from typing import Any

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random
from shapeprobe.runtime.input_types import NON_TEXT_INPUT_TYPES
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.text.tokens import get_answer_context

# Prompt endings that no space follows: whitespace, an opening bracket or quote, or an unspaced operator ("2+3=").
_NO_SPACE_SUFFIX = re.compile(r"""(\s|[(\[{<$#@]|(^|\s)["'“‘`*]+|\S[=+\-/_])\Z""")
_NO_SPACE_PREFIX = re.compile(r"[.,;:!?)\]}]|['’](s|t|d|m|re|ve|ll)\Z")
_SUFFIX_LENGTH = 12
_CONTROL_WORDS = ("dog", "give", "table", "green", "river", "slowly", "music", "seven", "window", "bread")


def get_prompt_endings(inputs: ModelInputs, tokenizer: Any) -> list[str]:
    """Return the last character before each input's answer, or a space where the answer needs a leading one."""
    if inputs.kind in NON_TEXT_INPUT_TYPES:
        return [" "] * len(inputs)
    texts = [get_answer_context(inputs, row, tokenizer)[-_SUFFIX_LENGTH:] for row in range(len(inputs))]
    # The chat template already determines whether a space follows.
    exact = [inputs.kind == "chat" and item[-1]["role"] != "assistant" for item in inputs.items]
    return [
        text[-1:] if is_exact or _NO_SPACE_SUFFIX.search(text) else " "
        for text, is_exact in zip(texts, exact, strict=True)
    ]


def _list_tokenizations(word: str, ending: str, tokenizer: Any) -> list[list[int]]:
    """Return the tokenizations of ``word`` after ``ending``, most likely first. A leading space in it is retained."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    if word[:1].isspace():
        return [encode(word)]
    if ending == " " and not _NO_SPACE_PREFIX.match(word):
        return [encode(f" {word}"), encode(word)]
    # Some tokenizers prepend a space to any text, so ``word`` is encoded after ``ending`` and after a newline.
    return [
        combined_ids[len(prefix_ids) :]
        for prefix in (ending.replace(" ", "a"), "\n")
        if (combined_ids := encode(prefix + word))[: len(prefix_ids := encode(prefix))] == prefix_ids
    ] + [encode(word)]


def encode_single_token(word: str, ending: str, tokenizer: Any) -> int:
    """Return the id of the single token that encodes ``word`` after the character ``ending``."""
    for ids in _list_tokenizations(word, ending, tokenizer):
        if len(ids) == 1:
            return ids[0]
    raise InputError(f"{word!r} is not a single token for this model")


def encode_first_token(word: str, ending: str, tokenizer: Any) -> int:
    """Return the id of the first token of ``word`` after ``ending``, skipping whitespace-only tokens."""
    for token in chain.from_iterable(_list_tokenizations(word, ending, tokenizer)):
        if tokenizer.decode([token]).strip() or word.isspace():
            return token
    raise InputError(f"the answer {word!r} has no tokens")


def encode_answers(words: list[str], inputs: ModelInputs, tokenizer: Any) -> list[int]:
    """Return the first token id of each of ``words``, encoded as the answer to the corresponding input."""
    if tokenizer is None:
        raise InputError("answer words can express a concept only in a language model")
    answer_keys = list(zip(words, get_prompt_endings(inputs, tokenizer), strict=True))
    token_ids = {key: encode_first_token(*key, tokenizer) for key in set(answer_keys)}
    return [token_ids[key] for key in answer_keys]


def select_control_tokens(count: int, excluded_ids: Collection[int], tokenizer: Any) -> list[int]:
    """Return ``count`` token ids unrelated to the concept: those of common words first, then random ones."""
    words = (ids[0] for word in _CONTROL_WORDS if len(ids := _list_tokenizations(word, " ", tokenizer)[0]) == 1)
    ineligible_ids = {*excluded_ids, *tokenizer.all_special_ids}
    candidates = dict.fromkeys(chain(words, Random(0).permutation(len(tokenizer))[: 2 * count + 1000].tolist()))
    return list(islice((token for token in candidates if token not in ineligible_ids), count))
