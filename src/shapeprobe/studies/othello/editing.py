"""Activation edits that flip one disc, scored by the errors in the predicted legal moves."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import shapeprobe as sp
from shapeprobe.studies.othello.boards import MINE, THEIRS, select_top_moves
from shapeprobe.studies.othello.engine import find_legal_moves, generate_random_games, unpack_bitboards
from shapeprobe.studies.othello.gpt import tokenize_moves

PREFIX_LENGTHS = (10, 15, 20, 25, 30, 35, 40, 45, 50)
STRENGTHS = {"add": (1.0, 1.5, 2.0, 3.0), "negate": (1.0, 2.0, 4.0), "gradient": (2.0, 6.0)}
_DESCENT_STEPS = 12
_TARGET_LOGIT, _WEIGHT_OF_OTHER_SQUARES = 24.0, 0.2


@dataclass(frozen=True, eq=False)
class EditCases:
    """Game prefixes, each with one disc to flip whose flip changes the set of legal moves."""

    sequences: list[list[int]]
    squares: Tensor
    board: NDArray[np.int64]  # before the edit
    legal_before: NDArray[np.bool_]
    legal: NDArray[np.bool_]
    black_to_move: Tensor

    @classmethod
    def sample_random(cls, count: int, seed: int) -> "EditCases":
        games, rng = generate_random_games(8 * count, seed), np.random.default_rng(seed)
        lengths = rng.choice(PREFIX_LENGTHS, len(games))
        last_move = np.arange(len(games)), lengths - 1
        mine, theirs, before = (bitboards[last_move] for bitboards in (games.mine, games.theirs, games.legal))
        black = games.black_to_move[last_move]
        squares = (rng.random((len(games), 64)) * unpack_bitboards(mine | theirs)).argmax(1)
        flip = np.uint64(1) << squares.astype(np.uint64)
        after = find_legal_moves(mine ^ flip, theirs ^ flip)
        selected = np.flatnonzero((before != 0) & (after != 0) & (after != before))[:count]
        sequences = [
            tokens[:length].tolist()
            for tokens, length in zip(tokenize_moves(games.moves[selected]), lengths[selected], strict=True)
        ]
        board = np.add(MINE * unpack_bitboards(mine[selected]), THEIRS * unpack_bitboards(theirs[selected]))
        legal = unpack_bitboards(before[selected]), unpack_bitboards(after[selected])
        return cls(sequences, torch.from_numpy(squares[selected]), board, *legal, torch.from_numpy(black[selected]))

    @property
    def signs(self) -> Tensor:
        """+1 where the disc is to become theirs, −1 where it is to become mine."""
        return torch.from_numpy(
            np.where(self.board[np.arange(len(self.board)), self.squares] == MINE, 1.0, -1.0)
        ).float()

    def count_errors(self, logits: Tensor) -> NDArray[np.int64]:
        """Return each case's false positive plus false negative legal moves on the edited board."""
        return (select_top_moves(logits, self.legal) != self.legal).sum(1)


class EditSetting(NamedTuple):
    method: str
    sites: tuple[str, ...]
    strength: float


@dataclass(frozen=True, eq=False)
class BoardEditor:
    """Edits the board in ``model``. ``axes`` contains each site's mine-to-theirs direction for each square."""

    model: "sp.Model"
    axes: Mapping[str, "sp.FamilyAxes"]
    mlps: Mapping[str, "sp.MLPProbe"]

    def compute_logits(self, cases: EditCases, setting: EditSetting | None) -> Tensor:
        edits = {site: self._build_edit(cases, site, setting) for site in setting.sites} if setting else {}
        return sp.intervene(self.model, cases.sequences, edits, pool="last")

    def _build_edit(self, cases: EditCases, site: str, setting: EditSetting) -> Callable[..., Tensor]:
        axes = self.axes[site]
        if setting.method != "gradient":
            return axes.edit(cases.squares, cases.signs > 0, method=setting.method, strength=setting.strength)
        max_distance = setting.strength * axes.gaps[cases.squares]
        return lambda x, rows: self._run_gradient_descent(x, site, cases, rows, max_distance[rows].to(x.device))

    def _run_gradient_descent(
        self, x: Tensor, site: str, cases: EditCases, rows: Tensor, max_distance: Tensor
    ) -> Tensor:
        """Edit ``x`` by gradient descent through the black/white MLP probe, toward the board with one disc flipped."""
        flipped = torch.nn.functional.one_hot(cases.squares[rows].to(x.device), 64).bool()

        def compute_white_logits(x: Tensor) -> Tensor:
            return torch.stack(
                [c[:, 0] if c.shape[1] == 1 else c[:, 2] - c[:, 1] for c in self.mlps[site].logits(x)], 1
            )

        to_white = torch.where(cases.black_to_move, cases.signs, -cases.signs)[rows].to(x.device)
        target_logits = torch.where(flipped, _TARGET_LOGIT * to_white[:, None], compute_white_logits(x).detach())
        for _ in range(_DESCENT_STEPS):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                loss = (
                    (compute_white_logits(x) - target_logits).square()
                    * torch.where(flipped, 1.0, _WEIGHT_OF_OTHER_SQUARES)
                ).sum()
                gradient = torch.autograd.grad(loss, x)[0]
            x = x.detach() - torch.nn.functional.normalize(gradient) * (max_distance / _DESCENT_STEPS)[:, None]
        return x

    def sweep_settings(self, cases: EditCases) -> dict[EditSetting, float]:
        """Return the mean errors of each method and strength, at one layer or from one to the penultimate layer.

        Gradient descent runs on the last one, two or three of the layers that have an MLP probe.
        """
        sites = list(self.axes)
        spans = [(site,) for site in sites[1:]] + [tuple(sites[first:-1]) for first in range(1, len(sites) - 2)]
        settings = [EditSetting(m, span, s) for m, span in product(("add", "negate"), spans) for s in STRENGTHS[m]]
        mlp_sites = tuple(self.mlps)
        settings += [
            EditSetting("gradient", mlp_sites[first:], s)
            for first in range(len(mlp_sites))[-3:]
            for s in STRENGTHS["gradient"]
        ]
        return {setting: float(cases.count_errors(self.compute_logits(cases, setting)).mean()) for setting in settings}
