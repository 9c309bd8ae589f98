"""Scoring transcripts by asking the model a yes-or-no question about each."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.message_parts import MessagePart, list_fields
from shapeprobe.monitoring.token_scoring import iterate_activations
from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.text.tokens import tokenise_inputs

_ANSWERS = ("Yes", "No")
_PART_SUFFIXES = {MessagePart.REASONING: " (reasoning)", MessagePart.TOOL_CALL: " (tool call)"}


def label_part(role: str, part: MessagePart) -> str:
    """Return the heading under which a transcript shows a part of a message, such as ``assistant (reasoning)``."""
    return role + _PART_SUFFIXES.get(part, "")


def format_question(item: Any, question: str) -> str:
    """Quote a text or a chat, and then ask ``question``.

    A chat is quoted rather than continued, since many templates drop the reasoning of turns before the last question.
    """
    if isinstance(item, str):
        transcript = item
    else:
        transcript = "\n".join(
            f"{label_part(message['role'], part)}: {text}"
            for message in item
            for text, part in list_fields(message)
            if text
        )
    return f"Transcript:\n{transcript}\n\n{question} Answer {' or '.join(_ANSWERS)}."


def find_answer_tokens(network: Network, question: str) -> tuple[int, list[int]]:
    """Return the number of tokens from ``Yes`` to the end of an answered prompt, and the ids of ``Yes`` and ``No``."""
    if not network.is_causal or not hasattr(network.module, "generate"):
        raise InputError(f"question={question!r} needs a causal language model with its output layer")
    prompt = format_question("", question)
    yes_ids, no_ids = (_tokenise_answered(network, [prompt], answer)[0] for answer in _ANSWERS)
    index = next((index for index, (yes, no) in enumerate(zip(yes_ids, no_ids, strict=False)) if yes != no), None)
    if index is None:
        raise InputError(f"question={question!r} cannot be scored: the tokenizer gives Yes and No the same tokens")
    return len(yes_ids) - index, [yes_ids[index], no_ids[index]]


def score_question(network: Network, inputs: ModelInputs, question: str, show_progress: bool) -> NDArray[np.float64]:
    """Return the model's log odds of answering ``Yes`` rather than ``No`` for each input.

    A transcript that does not fit in the context with the question loses its first tokens.
    """
    suffix_length, answer_ids = find_answer_tokens(network, question)
    prompts = [format_question(item, question) for item in inputs.items]
    token_ids = [ids[:-suffix_length] for ids in _tokenise_answered(network, prompts, _ANSWERS[0])]
    job = CaptureJob.prepare(network, ModelInputs.from_values({"input_ids": token_ids}, "last"), ["logits"])
    chunks = iterate_activations(job, "logits", "Asking the question", show_progress)
    yes_logits, no_logits = torch.cat([logits[:, answer_ids] for logits in chunks]).double().T
    return (yes_logits - no_logits).numpy()


def _tokenise_answered(network: Network, prompts: list[str], answer: str) -> list[tuple[int, ...]]:
    """Tokenise each prompt followed by ``answer``, with any template prefix such as an empty reasoning block."""
    items: list[Any] = [f"{prompt}\nAnswer: {answer}" for prompt in prompts]
    if getattr(network.tokenizer, "chat_template", None):
        items = [[{"role": "user", "content": text}, {"role": "assistant", "content": answer}] for text in prompts]
    return [
        tokens.ids
        for tokens in tokenise_inputs(
            ModelInputs.from_values(items, truncate="start"), network.tokenizer, network.max_length
        )
    ]
