"""Unsupervised recovery of the board state. Labels are used only afterwards, to match variables with squares."""

from typing import TypedDict

import numpy as np
import torch
from numpy.typing import NDArray

import shapeprobe as sp
from shapeprobe import Section
from shapeprobe.studies.othello.boards import MINE, THEIRS, BoardPositions
from shapeprobe.studies.othello.drawing import plot_discs, plot_square_values
from shapeprobe.studies.othello.engine import generate_random_games
from shapeprobe.studies.othello.gpt import OthelloGPT
from shapeprobe.studies.othello.probing import CapturedPositions

GAME_COUNT = 1600
_THRESHOLD_COUNT = 128

Features = NDArray[np.float32]
BinaryLabels = NDArray[np.bool_]


class UnlabelledSummary(TypedDict):
    site: str
    variables: int
    mean_f1: float
    above_90: int
    finished: bool


def build_square_labels(positions: BoardPositions) -> BinaryLabels:
    """Return ``[rows, 128]`` labels: whether each square is mine, then whether each is theirs."""
    return np.hstack([positions.relative == MINE, positions.relative == THEIRS])


def score_best_features(
    features: Features, labels: BinaryLabels, test_features: Features, test_labels: BinaryLabels
) -> tuple[Features, BinaryLabels]:
    """Return each label's test F1 and predictions, using the feature and threshold with the best training F1."""
    x, y = torch.tensor(features), torch.tensor(labels).float()
    step, total = max(1, len(x) // _THRESHOLD_COUNT), y.sum(0)
    below = torch.arange(1, len(x) // step + 1)[:, None] * step
    best, predictions = torch.full_like(total, -1), torch.zeros(test_labels.shape, dtype=torch.bool)
    for feature, test_feature in zip(x.T, torch.tensor(test_features).T, strict=True):
        values, order = (part[: int(below[-1])] for part in feature.sort())
        cuts, true_positives = values[step - 1 :: step], y[order].unflatten(0, (-1, step)).sum(1).cumsum(0)
        half_f1 = torch.cat([true_positives / (below + total), (total - true_positives) / (len(x) - below + total)])
        # Exclude thresholds inside a long run of tied values, whose counts would be wrong.
        is_valid = torch.searchsorted(values, cuts.contiguous(), right=True)[:, None] - below < step
        scores, indices = (half_f1 * is_valid.repeat(2, 1)).nan_to_num().max(0)
        better = scores > best
        predictions[:, better] = (test_feature[:, None] > cuts[indices[better] % len(cuts)]) == (
            indices[better] >= len(cuts)
        )
        best = best.maximum(scores)
    predicted = predictions.numpy()
    return 2 * (predicted & test_labels).sum(0) / np.maximum(predicted.sum(0) + test_labels.sum(0), 1), predicted


def find_board(
    model: OthelloGPT, site: str, train: CapturedPositions, test: CapturedPositions, seed: int, device: str | None
) -> tuple[Section, UnlabelledSummary]:
    games = BoardPositions(generate_random_games(GAME_COUNT, 10 * seed + 8))
    acts = sp.capture(model, games.sequences, sites=site, pool="tokens")
    discovery = sp.discover(acts, seed=seed, device=device, show_progress=True)
    labels = build_square_labels(test.positions)
    features = discovery.coordinates(train.acts[site][::2]), discovery.coordinates(test.acts[site])
    scores, predictions = score_best_features(
        features[0], build_square_labels(train.positions)[::2], features[1], labels
    )
    summary: UnlabelledSummary = {
        "site": site,
        "variables": len(discovery),
        "mean_f1": float(scores.mean()),
        "above_90": int((scores > 0.9).sum()),
        "finished": discovery.searches[0].finished,
    }
    text = [
        f"With no labels at all, {len(discovery)} variables are found at {site} in {acts.rows:,} positions."
        f" Of the 128 facts that a square is mine or is theirs, {summary['above_90']} are read by one of them at an F1"
        f" above 0.9 on fresh games, and the mean is {summary['mean_f1']:.2f}.",
        "Labels only choose, on other games, which variable and threshold stands for each fact.",
    ]
    # Plot the first position after 30 moves, regardless of its accuracy.
    row = int(np.argmax(test.positions.move_number == 30))
    caption = f"On {len(labels):,} fresh positions at {site}."
    figures = [
        plot_discs("A fresh position after 30 moves", labels[row, :64], labels[row, 64:], "The true board."),
        plot_discs(
            "The same, drawn from the variables",
            predictions[row, :64],
            predictions[row, 64:],
            "A square read as both shows theirs.",
        ),
        plot_square_values("F1 of the best variable for mine", scores[:64], (0.5, 1), caption),
        plot_square_values("F1 of the best variable for theirs", scores[64:], (0.5, 1), caption),
    ]
    return Section("Found with no labels", text, figures=figures), summary
