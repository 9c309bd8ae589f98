"""Minimal pairs tokenised for one model: the position of each slot, and the token id of each answer."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.data.splits import merge_groups
from shapeprobe.interventions.minimal_pairs import MinimalPairs
from shapeprobe.runtime.answers import encode_answers
from shapeprobe.runtime.downstream import NetworkRunner
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.text.tokens import select_pooled_positions
from shapeprobe.runtime.token_batching import TokenLoader


@dataclass(frozen=True, eq=False)
class TokenisedPairs:
    """A row for each prompt: the first members, then the second."""

    runner: NetworkRunner
    slots: list[str]
    positions: Tensor  # [rows, slots]
    answers: Tensor

    @classmethod
    def from_pairs(cls, model: Model, pairs: MinimalPairs) -> "TokenisedPairs":
        if model.head is not None or not model.body.is_causal or model.body.tokenizer is None:
            raise InputError(f"minimal pairs are scored on the next token, but {model.name} is not a causal LM")
        # Setting ``at`` makes the loader keep each token's character offsets.
        inputs = ModelInputs.from_values(pairs.texts, at=-1)
        runner = NetworkRunner.from_model(model, inputs, "input")
        tokens = cast(TokenLoader, runner.loader).tokens
        positions = [
            [
                select_pooled_positions(len(sequence.ids), "last", spans[row], row, sequence.spans, text)[0]
                for spans in pairs.slots.values()
            ]
            for row, (sequence, text) in enumerate(zip(tokens, pairs.texts, strict=True))
        ]
        answers = torch.tensor(encode_answers(pairs.answers, inputs, model.body.tokenizer), device=runner.device)
        if (identical := (answers[: len(pairs)] == answers[len(pairs) :]).nonzero()).numel():
            pair = int(identical[0])
            words = f"{pairs.answers[pair]!r} and {pairs.answers[pair + len(pairs)]!r}"
            raise InputError(f"the answers of pair {pair}, {words}, begin with the same token")
        return cls(runner, list(pairs.slots), torch.tensor(positions), answers)

    def __len__(self) -> int:
        return len(self.answers) // 2

    def get_member_rows(self, pairs: Tensor) -> Tensor:
        """Return the row indices of the first members of ``pairs``, followed by those of the second members."""
        return torch.cat([pairs, pairs + len(self)])


def swap_members(values: Tensor) -> Tensor:
    """Swap the two halves of ``values``, so that each row gets the value of its paired row."""
    return values.roll(len(values) // 2, 0)


def group_linked_pairs(pairs: MinimalPairs) -> Tensor:
    """Return a group id for each pair. Pairs that share a text are in the same group."""
    texts = np.unique(pairs.texts, return_inverse=True)[1]
    return torch.from_numpy(merge_groups([np.tile(np.arange(len(pairs)), 2), texts])[: len(pairs)])
