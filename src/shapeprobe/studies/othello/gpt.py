"""A pre-norm GPT over move sequences, in the published model's vocabulary: 0 pads, 1–60 are the squares."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from shapeprobe.toolkit import seeded

CONTEXT_LENGTH = 59
VOCABULARY_SIZE = 61
#: The square of each token from 1 on; the four centre squares are never played.
TOKEN_SQUARES = np.array([square for square in range(64) if square not in (27, 28, 35, 36)])


def tokenize_moves(moves: NDArray[np.int8]) -> Tensor:
    return torch.from_numpy(np.where(moves >= 0, TOKEN_SQUARES.searchsorted(moves) + 1, 0)[:, :CONTEXT_LENGTH])


@dataclass(frozen=True)
class GPTConfig:
    layers: int
    width: int
    heads: int
    hidden: int


class TransformerBlock(nn.Module):
    def __init__(self, size: GPTConfig) -> None:
        super().__init__()
        self.heads = size.heads
        self.attention_norm = nn.LayerNorm(size.width)
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.attention_out = nn.Linear(size.width, size.width)
        self.mlp_norm = nn.LayerNorm(size.width)
        self.mlp_in = nn.Linear(size.width, size.hidden)
        self.mlp_out = nn.Linear(size.hidden, size.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        # Attention is explicit because the fused kernel trains at half the speed on a CPU.
        causal_mask = q.new_full((x.shape[1], x.shape[1]), -torch.inf).triu(1)
        attended = ((q * q.shape[-1] ** -0.5) @ k.mT + causal_mask).softmax(-1) @ v
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp_out(nn.functional.gelu(self.mlp_in(self.mlp_norm(x))))


class OthelloGPT(nn.Module):
    def __init__(self, size: GPTConfig) -> None:
        super().__init__()
        self.size = size
        self.embedding = nn.Embedding(VOCABULARY_SIZE, size.width)
        self.position = nn.Embedding(CONTEXT_LENGTH, size.width)
        self.blocks = nn.Sequential(*(TransformerBlock(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.unembedding = nn.Linear(size.width, VOCABULARY_SIZE)

    def _embed_tokens(self, tokens: Tensor) -> Tensor:
        return self.embedding(tokens) + self.position.weight[: tokens.shape[1]]

    def compute_hidden_states(self, tokens: Tensor) -> list[Tensor]:
        """Return the residual stream after each block."""
        return list(accumulate(self.blocks, lambda x, block: block(x), initial=self._embed_tokens(tokens)))[1:]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.unembedding(self.norm(self.blocks(self._embed_tokens(tokens))))


def build_gpt(size: GPTConfig, seed: int) -> OthelloGPT:
    with seeded(seed):
        return OthelloGPT(size)
