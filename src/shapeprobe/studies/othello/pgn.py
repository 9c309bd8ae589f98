"""Reading Othello games in PGN, the format of the WTHOR tournament records. Passes may be omitted."""

import re
from pathlib import Path

from shapeprobe import InputError
from shapeprobe.studies.othello.engine import SQUARES, GameBatch, replay_games
from shapeprobe.toolkit import existing

_TOKEN_PATTERN = re.compile(r"(?P<tag>\[[^\]\n]*\])|\{[^}]*\}|(?P<first>(?<![\d\w])1\.)|(?P<move>[A-Ha-h][1-8])")


def read_pgn(path: Path) -> GameBatch:
    """Read the games in ``path``. A tag or the move number 1 starts a new game."""
    games: list[list[int]] = [[]]
    # Only the moves are parsed, and they are ASCII whatever the encoding of the players' names.
    for token in _TOKEN_PATTERN.finditer(existing(path).read_text(encoding="latin-1")):
        if token["move"]:
            games[-1].append(SQUARES.index(token["move"].upper()))
        elif (token["tag"] or token["first"]) and games[-1]:
            games.append([])
    if not games[0]:
        raise InputError(f"{path} contains no Othello moves")
    return replay_games([game for game in games if game])
