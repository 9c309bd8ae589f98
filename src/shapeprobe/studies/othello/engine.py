"""Vectorised Othello on bitboards. Bit ``8·row + column`` is a square; A1 is bit 0."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe import InputError

Bitboards = NDArray[np.uint64]

MAX_MOVES = 60
SQUARES = [f"{column}{row}" for row in range(1, 9) for column in "ABCDEFGH"]
_BLACK_START, _WHITE_START = 1 << 28 | 1 << 35, 1 << 27 | 1 << 36
_ONE = np.uint64(1)
# A run of discs that lies on the A or H file cannot be outflanked sideways; masking it also stops wrap-around.
_INNER_FILES = np.uint64(0x7E7E7E7E7E7E7E7E)
_GAMES_PER_BATCH = 4096


def _find_runs(start: Bitboards, theirs: Bitboards) -> list[tuple[Bitboards, Bitboards]]:
    """Return, for each direction, the contiguous run of ``theirs`` adjacent to ``start`` and the square after it."""
    inner = theirs & _INNER_FILES
    runs = []
    for step, discs in ((1, inner), (7, inner), (8, theirs), (9, inner)):
        for shift in (np.left_shift, np.right_shift):
            run = shift(start, np.uint64(step)) & discs
            run |= shift(run, np.uint64(step)) & discs
            pairs = shift(discs, np.uint64(step)) & discs
            run |= shift(run, np.uint64(2 * step)) & pairs
            run |= shift(run, np.uint64(2 * step)) & pairs
            runs.append((run, shift(run, np.uint64(step))))
    return runs


def find_legal_moves(mine: Bitboards, theirs: Bitboards) -> Bitboards:
    ends = np.zeros_like(mine)
    for _, end in _find_runs(mine, theirs):
        ends |= end
    return ends & ~(mine | theirs)


def apply_move(mine: Bitboards, theirs: Bitboards, move: Bitboards) -> tuple[Bitboards, Bitboards]:
    """Return the board after ``move`` (0 for a pass), from the opponent's perspective."""
    flipped = np.zeros_like(mine)
    for run, end in _find_runs(move, theirs):
        flipped |= run * ((end & mine) != 0)
    return theirs ^ flipped, mine | flipped | move


def count_flips(mine: Bitboards, theirs: Bitboards) -> NDArray[np.uint8]:
    """Return the number of discs that a move on each square would flip, on a new last axis of length 64."""
    counts, empty, inner = np.zeros((*mine.shape, 64), np.uint8), ~(mine | theirs), theirs & _INNER_FILES
    for step, discs in ((1, inner), (7, inner), (8, theirs), (9, inner)):
        for shift in (np.left_shift, np.right_shift):
            run, ends_by_length = mine, []
            for _ in range(6):
                run = shift(run, np.uint64(step)) & discs
                ends_by_length.append(shift(run, np.uint64(step)) & empty)
            # A square ends at most one run in each direction, so the run's length can be added bit by bit.
            for bit in (1, 2, 4):
                counts += unpack_bitboards(
                    np.bitwise_or.reduce([e for n, e in enumerate(ends_by_length, 1) if n & bit])
                ) * np.uint8(bit)
    return counts


def unpack_bitboards(bits: Bitboards) -> NDArray[np.bool_]:
    """Unpack ``bits`` into booleans, on a new last axis of length 64."""
    return np.unpackbits(bits[..., None].astype("<u8").view(np.uint8), axis=-1, bitorder="little").view(bool)


def perft(depth: int) -> int:
    """Count the move sequences of ``depth`` plies, where a pass is a ply."""
    mine, theirs = np.array([_BLACK_START], np.uint64), np.array([_WHITE_START], np.uint64)
    for _ in range(depth - 1):
        legal = find_legal_moves(mine, theirs)
        boards, squares = np.nonzero(unpack_bitboards(legal))
        passes = np.flatnonzero(legal == 0)
        moves = np.concatenate([_ONE << squares.astype(np.uint64), legal[passes]])
        boards = np.concatenate([boards, passes])
        mine, theirs = apply_move(mine[boards], theirs[boards], moves)
    return int(np.maximum(np.bitwise_count(find_legal_moves(mine, theirs)), 1).sum())


@dataclass(frozen=True, eq=False)
class GameBatch:
    """``[games, 60]`` arrays of each move and the resulting position, relative to the player to move.

    Passes are not recorded. After the last move of a game, ``moves`` is −1; from that move on, ``legal`` is 0.
    """

    moves: NDArray[np.int8]
    mine: Bitboards
    theirs: Bitboards
    legal: Bitboards
    black_to_move: NDArray[np.bool_]

    def __len__(self) -> int:
        return len(self.moves)

    def __getitem__(self, games: Any) -> "GameBatch":
        return GameBatch(*(array[games] for array in vars(self).values()))

    @property
    def flipped(self) -> Bitboards:
        """The bitboards of the discs that each move flipped."""
        black = np.where(self.black_to_move, self.mine, self.theirs)
        white = black ^ self.mine ^ self.theirs
        black_changes, white_changes = (
            discs ^ np.insert(discs[:, :-1], 0, start, axis=1)
            for discs, start in ((black, _BLACK_START), (white, _WHITE_START))
        )
        return np.bitwise_and(black_changes, white_changes, dtype=np.uint64)


def _sample_set_bit(bits: Bitboards, rng: np.random.Generator) -> Bitboards:
    """Sample one set bit of each of ``bits`` uniformly, by bisection on population counts."""
    rank = (rng.random(len(bits)) * np.bitwise_count(bits)).astype(np.uint8)
    square = np.zeros_like(bits)
    for width in (32, 16, 8, 4, 2, 1):
        below = np.bitwise_count((bits >> square) & np.uint64((1 << width) - 1))
        higher = rank >= below
        rank -= below * higher
        square += higher * np.uint64(width)
    return (_ONE << square) & bits


def _simulate_games(
    count: int, rng: np.random.Generator | None, fixed_moves: NDArray[np.int8] | None
) -> list[NDArray[Any]]:
    mine, theirs = np.full(count, _BLACK_START, np.uint64), np.full(count, _WHITE_START, np.uint64)
    legal, black = find_legal_moves(mine, theirs), np.ones(count, bool)
    history = []
    for ply in range(MAX_MOVES):
        if fixed_moves is not None:
            move = (_ONE << fixed_moves[:, ply].clip(0).astype(np.uint64)) * (fixed_moves[:, ply] >= 0)
            if (illegal := np.flatnonzero(move & ~legal)).size:
                game = illegal[0]
                raise InputError(f"move {ply + 1} of game {game + 1}, {SQUARES[fixed_moves[game, ply]]}, is not legal")
        elif rng is not None:
            move = _sample_set_bit(legal, rng)
        mine, theirs = apply_move(mine, theirs, move)
        legal, black = find_legal_moves(mine, theirs), ~black
        if (must_pass := np.flatnonzero(legal == 0)).size:
            mine[must_pass], theirs[must_pass] = theirs[must_pass], mine[must_pass]
            legal[must_pass], black[must_pass] = find_legal_moves(mine[must_pass], theirs[must_pass]), ~black[must_pass]
        square = np.where(move != 0, np.bitwise_count(move - _ONE).astype(np.int8), np.int8(-1))
        history.append((square, mine, theirs, legal * (move != 0), black))
    return [np.stack(column).T for column in zip(*history, strict=True)]


def generate_random_games(count: int, seed: int | list[int]) -> GameBatch:
    """Generate ``count`` games in which each move is sampled uniformly from the legal moves."""
    rng = np.random.default_rng(seed)
    parts = [
        _simulate_games(min(_GAMES_PER_BATCH, count - start), rng, None) for start in range(0, count, _GAMES_PER_BATCH)
    ]
    return GameBatch(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def replay_games(games: list[list[int]]) -> GameBatch:
    fixed_moves = np.full((len(games), MAX_MOVES), -1, np.int8)
    for index, squares in enumerate(games):
        if len(squares) > MAX_MOVES:
            raise InputError(f"game {index + 1} has {len(squares)} moves, but the maximum is {MAX_MOVES}")
        fixed_moves[index, : len(squares)] = squares
    return GameBatch(*_simulate_games(len(games), None, fixed_moves))
