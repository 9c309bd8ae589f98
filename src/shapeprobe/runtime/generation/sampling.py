"""Choosing each next token from a random stream that belongs to its sequence, and not to the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from shapeprobe.core.errors import InputError


def check_integer(name: str, value: object, minimum: int) -> int:
    """Return ``value`` as an ``int``, or raise an ``InputError`` that names the parameter."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class DecodingSettings:
    """Every setting that decides the generated tokens. A checkpoint's ``generation_config`` supplies none of them."""

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        # Values are converted to built-in types, so that NumPy scalars can be recorded as JSON.
        minimums = {"max_new_tokens": 1, "seed": 0} | ({} if self.top_k is None else {"top_k": 1})
        for name, minimum in minimums.items():
            object.__setattr__(self, name, check_integer(name, getattr(self, name), minimum))
        for name, description, is_valid in (
            ("temperature", "0 (greedy decoding) or a finite positive number", lambda value: 0 <= value < math.inf),
            ("top_p", "above 0 and at most 1", lambda value: 0 < value <= 1),
            ("repetition_penalty", "a finite positive number", lambda value: 0 < value < math.inf),
        ):
            if not isinstance(value := getattr(self, name), Real) or not is_valid(value):
                raise InputError(f"{name} must be {description}, not {value!r}")
            object.__setattr__(self, name, float(value))

    def choose_tokens(self, token_ids: Tensor, logits: Tensor, stream_keys: Sequence[int], step: int) -> Tensor:
        """Choose each row's next token from its ``logits``, ``[rows, vocabulary]``, and its ``token_ids`` so far."""
        from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

        if self.repetition_penalty != 1:
            logits = RepetitionPenaltyLogitsProcessor(self.repetition_penalty)(token_ids, logits)
        largest_logits, greedy_tokens = logits.max(1, keepdim=True)
        if not largest_logits.isfinite().all():
            raise InputError("the model's logits are NaN or inf; a half-precision model may need dtype float32")
        if not self.temperature:
            return greedy_tokens[:, 0]
        # Subtracting the maximum keeps a very small temperature from overflowing.
        logits = (logits - largest_logits) / max(self.temperature, torch.finfo(logits.dtype).tiny)
        if self.top_k is not None:
            logits = TopKLogitsWarper(self.top_k)(token_ids, logits)
        if self.top_p < 1:
            logits = TopPLogitsWarper(self.top_p)(token_ids, logits)
        return sample_tokens(logits, stream_keys, step)


def sample_tokens(logits: Tensor, stream_keys: Sequence[int], step: int) -> Tensor:
    """Draw from ``softmax(logits)``, with noise that depends only on each row's stream key and on ``step``.

    The Gumbel-max trick is applied twice: to blocks of the vocabulary, and then within the chosen block. That is exact,
    and needs ``2 √vocabulary`` random numbers for a row. Unlike an inverse CDF, it changes its choice under rounding
    error only where the two best candidates tie.
    """
    row_count, vocabulary_size = logits.shape
    block_size = math.isqrt(vocabulary_size - 1) + 1
    blocks = pad(logits, (0, block_size**2 - vocabulary_size), value=-math.inf).view(row_count, block_size, block_size)
    draws = [np.random.default_rng([key, step]).gumbel(size=(2, block_size)) for key in stream_keys]
    noise = torch.from_numpy(np.array(draws, np.float32)).to(logits.device)
    block_indices = (blocks.logsumexp(2) + noise[:, 0]).argmax(1)
    chosen_blocks = blocks.take_along_dim(block_indices[:, None, None], 1)[:, 0]
    return block_indices * block_size + (chosen_blocks + noise[:, 1]).argmax(1)
