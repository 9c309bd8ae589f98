"""Board positions as model inputs, and their labels."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import shapeprobe as sp
from shapeprobe.studies.othello.engine import GameBatch, unpack_bitboards
from shapeprobe.studies.othello.gpt import CONTEXT_LENGTH, TOKEN_SQUARES, OthelloGPT, tokenize_moves

EMPTY, MINE, THEIRS = 0, 1, 2
CORNERS = [0, 7, 56, 63]


@dataclass(frozen=True, eq=False)
class BoardPositions:
    """The positions in ``games`` that have a legal next move, one per row."""

    games: GameBatch

    @property
    def row_mask(self) -> NDArray[np.bool_]:
        return self.games.legal[:, :CONTEXT_LENGTH] != 0

    def _flatten_games(self, values: NDArray[Any]) -> NDArray[Any]:
        return values[:, :CONTEXT_LENGTH][self.row_mask]

    @property
    def sequences(self) -> list[list[int]]:
        return [
            tokens[:count].tolist()
            for tokens, count in zip(tokenize_moves(self.games.moves), self.row_mask.sum(1), strict=True)
        ]

    @property
    def relative(self) -> NDArray[np.int64]:
        """The ``[rows, 64]`` board as EMPTY, MINE and THEIRS, relative to the player to move."""
        return MINE * unpack_bitboards(self._flatten_games(self.games.mine)) + THEIRS * unpack_bitboards(
            self._flatten_games(self.games.theirs)
        )

    @property
    def black_to_move(self) -> NDArray[np.bool_]:
        return self._flatten_games(self.games.black_to_move)

    @property
    def colour(self) -> NDArray[np.int64]:
        """The ``[rows, 64]`` board as 0 for empty, 1 for black and 2 for white."""
        return np.where(self.black_to_move[:, None], self.relative, -self.relative % 3)

    @property
    def move_number(self) -> NDArray[np.int64]:
        return np.nonzero(self.row_mask)[1] + 1

    def capture_activations(self, model: OthelloGPT) -> "sp.Activations":
        return sp.capture(model, self.sequences, sites="block[0-9]*", pool="tokens")

    def measure_legal_rate(self, model: OthelloGPT) -> float:
        device = model.embedding.weight.device
        with torch.no_grad():
            top_moves = torch.cat(
                [
                    model(batch.to(device))[..., 1:].argmax(-1).cpu()
                    for batch in tokenize_moves(self.games.moves).split(64)
                ]
            )
        squares = TOKEN_SQUARES[top_moves.numpy()[self.row_mask]]
        return float(unpack_bitboards(self._flatten_games(self.games.legal))[np.arange(len(squares)), squares].mean())


def select_top_moves(logits: Tensor, legal: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return a ``[rows, 64]`` mask of the top-k moves in ``logits``, where k is the number of ``legal`` moves."""
    ranks = logits[:, 1:].argsort(1, descending=True).argsort(1).cpu().numpy()
    selected = np.zeros_like(legal)
    selected[:, TOKEN_SQUARES] = ranks < legal.sum(1, keepdims=True)
    return selected
