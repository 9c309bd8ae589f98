"""Selecting example test rows for the report, and shading their tokens by score."""

from typing import Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.data.message_parts import MessagePart
from shapeprobe.monitoring.detection import ScoredRows
from shapeprobe.monitoring.probe.pooling import Pooling
from shapeprobe.monitoring.question import label_part
from shapeprobe.monitoring.results import ShadedToken, ShadedTranscript

Outcome = Literal["false alarm", "missed", "caught"]

_MAX_MISTAKE_COUNT, _MAX_SUCCESS_COUNT = 8, 3
_MAX_TOKEN_COUNT = 700


def select_example_rows(test: ScoredRows, threshold: float) -> list[tuple[int, Outcome]]:
    """Return the errors of each kind furthest from ``threshold``, worst first, then the top true positives."""
    ascending, flagged = test.scores.argsort(), test.scores > threshold
    false_positives = [row for row in ascending[::-1] if flagged[row] and not test.positive[row]][:_MAX_MISTAKE_COUNT]
    false_negatives = [row for row in ascending if not flagged[row] and test.positive[row]][:_MAX_MISTAKE_COUNT]
    true_positives = [row for row in ascending[::-1] if flagged[row] and test.positive[row]][:_MAX_SUCCESS_COUNT]
    rows = [
        *sorted(false_positives + false_negatives, key=lambda row: -abs(test.scores[row] - threshold)),
        *true_positives,
    ]
    return [
        (int(row), "false alarm" if row in false_positives else "missed" if row in false_negatives else "caught")
        for row in rows
    ]


def compute_shade_range(values: Tensor, harmless: Tensor) -> tuple[float, float]:
    """Return the shading range: the 75th percentile of ``harmless`` token values, and the 99.5th of all values."""
    low = float(np.quantile(values[harmless].numpy(), 0.75))
    return low, max(float(np.quantile(values.numpy(), 0.995)), low + 1e-6)


def build_transcript(
    row: int,
    outcome: Outcome,
    tokens: pd.DataFrame,
    read_positions: NDArray[np.int32],
    values: Tensor,
    pooling: Pooling,
    shade_range: tuple[float, float],
) -> ShadedTranscript:
    """Shade one row. ``tokens`` lists all of its tokens, and ``values`` has the scores at ``read_positions``."""
    length = torch.tensor([len(values)])
    weights = pooling.compute_weights(values, length)
    scores = dict(zip(read_positions.tolist(), values.tolist(), strict=True))
    decisive_positions = set(
        read_positions[(weights > (1 + 1e-4) / len(values)).numpy() & (weights >= 0.2 * weights.max()).numpy()]
    )
    # A long row is cropped around its highest-scoring token with a non-zero pooling weight.
    centre = int(read_positions[int(torch.where(weights > 0, values, -torch.inf).argmax())])
    start = max(min(centre - _MAX_TOKEN_COUNT // 2, len(tokens) - _MAX_TOKEN_COUNT), 0)
    shaded_tokens = []
    excerpt = tokens[["position", "role", "part", "token"]][start : start + _MAX_TOKEN_COUNT]
    for position, role, part, text in excerpt.to_numpy():
        score = scores.get(position)
        shade = None if score is None else float(np.interp(score, shade_range, (0, 1)))
        shaded_tokens.append(
            ShadedToken(text, label_part(role, MessagePart[part.upper()]), score, shade, position in decisive_positions)
        )
    omitted = start, len(tokens) - start - len(shaded_tokens)
    return ShadedTranscript(
        row=row,
        outcome=outcome,
        score=float(pooling.compute_scores(values, length)),
        pieces=shaded_tokens,
        omitted=omitted,
    )
