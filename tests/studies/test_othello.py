import numpy as np
import pytest
import torch

import shapeprobe as sp
from shapeprobe.studies.othello import training
from shapeprobe.studies.othello.boards import BoardPositions
from shapeprobe.studies.othello.checkpoint import load_gpt
from shapeprobe.studies.othello.edit_results import evaluate_edits
from shapeprobe.studies.othello.editing import EditCases
from shapeprobe.studies.othello.engine import (
    SQUARES,
    count_flips,
    generate_random_games,
    perft,
    replay_games,
    unpack_bitboards,
)
from shapeprobe.studies.othello.gpt import GPTConfig, tokenize_moves
from shapeprobe.studies.othello.pgn import read_pgn
from shapeprobe.studies.othello.probing import CapturedPositions, fit_linear_probe
from shapeprobe.studies.othello.symmetry import TOKEN_AXIS


def test_perft_matches_published_counts():
    assert [perft(depth) for depth in range(1, 10)] == [4, 12, 56, 244, 1396, 8200, 55092, 390216, 3005288]


def list_flipped_squares(board, square, player):
    """Return the squares flipped when ``player`` moves on ``square``: a reference implementation of the rules."""
    flipped = []
    for step in ((a, b) for a in (-1, 0, 1) for b in (-1, 0, 1) if a or b):
        row, column, run = square // 8 + step[0], square % 8 + step[1], []
        while 0 <= row < 8 and 0 <= column < 8 and board[8 * row + column] == 3 - player:
            run.append(8 * row + column)
            row, column = row + step[0], column + step[1]
        flipped += run if 0 <= row < 8 and 0 <= column < 8 and board[8 * row + column] == player else []
    return [] if board[square] else flipped


def test_random_games_match_reference_rules_including_passes():
    games, passes = generate_random_games(25, 0), 0
    for game in range(25):
        board, player, positions = np.zeros(64, int), 1, BoardPositions(games[[game]])
        board[[28, 35]], board[[27, 36]] = 1, 2
        for ply, (square, colours) in enumerate(zip(games.moves[game].tolist(), positions.colour, strict=False)):
            assert list_flipped_squares(board, square, player)
            assert np.flatnonzero(unpack_bitboards(games.flipped[game])[ply]).tolist() == sorted(
                list_flipped_squares(board, square, player)
            )
            board[[square, *list_flipped_squares(board, square, player)]] = player
            can_reply = any(list_flipped_squares(board, s, 3 - player) for s in range(64))
            player, passes = (3 - player, passes) if can_reply else (player, passes + 1)
            assert (colours == board).all() and games.black_to_move[game, ply] == (player == 1)
            assert unpack_bitboards(games.legal[game, ply : ply + 1])[0].tolist() == [
                bool(list_flipped_squares(board, s, player)) for s in range(64)
            ]
            flip_counts = count_flips(games.mine[game, ply : ply + 1], games.theirs[game, ply : ply + 1])[0]
            assert flip_counts.tolist() == [len(list_flipped_squares(board, s, player)) for s in range(64)]
    assert passes


def test_first_moves_are_uniform():
    counts = np.unique(generate_random_games(8000, 0).moves[:, :2], axis=0, return_counts=True)[1]
    assert len(counts) == 12 and abs(counts / 8000 - 1 / 12).max() < 0.012


def test_pgn_round_trip_and_illegal_moves(tmp_path):
    games = generate_random_games(3, 1)
    records = (
        " ".join(f"{i // 2 + 1}. " * (i % 2 == 0) + SQUARES[s].lower() for i, s in enumerate(moves) if s >= 0)
        for moves in games.moves
    )
    (tmp_path / "games.pgn").write_text(
        "".join(f'[Event "A1 é"]\r\n{{ b2 }} {record} 33-31\r\n\r\n' for record in records)
    )
    assert (read_pgn(tmp_path / "games.pgn").mine == games.mine).all()
    with pytest.raises(sp.InputError, match="move 1 of game 1, A1, is not legal"):
        replay_games([[0]])


def test_every_tournament_game_replays(outside_data):
    games = read_pgn(outside_data / "othello" / "WTH_2024.pgn")
    passed = (games.black_to_move != (np.arange(60) % 2 == 1)) & (games.legal != 0)
    assert (len(games), passed.any(1).sum()) == (2833, 1808)


def test_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_STEPS_PER_SAVE", 2)
    config = training.TrainingConfig(GPTConfig(1, 16, 2, 16), steps=4, batch=2)
    generate_games = training.generate_random_games
    expected_path = training.train_gpt(config, tmp_path / "uninterrupted")
    monkeypatch.setattr(
        training, "generate_random_games", lambda count, seed: generate_games(count, seed) if seed[1] == 1 else 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        training.train_gpt(config, tmp_path / "resumed")
    monkeypatch.setattr(
        training, "generate_random_games", lambda count, seed: generate_games(count, seed) if seed[1] > 1 else 1 / 0
    )
    assert training.train_gpt(config, tmp_path / "resumed").read_bytes() == expected_path.read_bytes()


def test_trained_model_is_equivariant_to_board_symmetries(tmp_path):
    model = load_gpt(training.train_gpt(training.TrainingConfig(GPTConfig(2, 32, 4, 16), steps=3, batch=2), tmp_path))[
        0
    ]
    tokens = tokenize_moves(generate_random_games(2, 0).moves)
    assert len(np.unique(TOKEN_AXIS, axis=0)) == 8
    for symmetry in torch.from_numpy(TOKEN_AXIS):
        torch.testing.assert_close(model(symmetry[tokens])[..., symmetry], model(tokens))


@pytest.mark.parametrize("norm", ["LN", "LNPre"])
def test_transformer_lens_checkpoint_reproduces_logits(norm, tmp_path):
    """The fixture is a random-weight model that TransformerLens built and ran; see make_lens_fixture.py."""
    from pathlib import Path

    from safetensors.torch import load_file

    saved = load_file(Path(__file__).parents[1] / "fixtures" / f"lens-{norm}.safetensors")
    tokens, logits = saved.pop("tokens"), saved.pop("logits")
    torch.save(saved, tmp_path / "synthetic_model.pth")
    torch.testing.assert_close(load_gpt(tmp_path / "synthetic_model.pth")[0](tokens), logits, atol=1e-4, rtol=1e-4)


def test_bundled_model_plays_legally_and_has_editable_relative_board():
    model = load_gpt()[0]
    train, test = (
        CapturedPositions.from_positions(model, BoardPositions(generate_random_games(count, count)))
        for count in (200, 60)
    )
    assert test.positions.measure_legal_rate(model) > 0.99
    probes = {site: fit_linear_probe(train.acts[site], train.positions.relative, None) for site in list(train.acts)[2:]}
    assert probes["block5"].score(test.acts["block5"], test.positions.relative) > 0.95
    colours = fit_linear_probe(train.acts["block5"], train.positions.colour, None)
    assert colours.score(test.acts["block5"], test.positions.colour) < 0.77
    errors = evaluate_edits(model, train, probes, {}, EditCases.sample_random(30, 1), EditCases.sample_random(100, 2))[
        1
    ]["errors"]
    assert errors["add"] < 0.25 * min(errors["none"], errors["random"])
