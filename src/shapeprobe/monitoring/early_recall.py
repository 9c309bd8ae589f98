"""Recall and false positives by the number of tokens after which a live monitor raises its flag."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.monitoring.detection import ScoredRows
from shapeprobe.monitoring.probe.pooling import Pooling
from shapeprobe.monitoring.results import EarlyRecall

_MIN_TOKEN_COUNT = 8


def find_flag_index(values: Tensor, pooling: Pooling, threshold: float) -> int | None:
    """Return the index of the first token whose running score exceeds ``threshold``, or ``None``.

    As in ``Monitor.watch``, the pooling's warm-up is skipped. A shorter row is evaluated at its last token.
    """
    first_index = min(pooling.warm_up, len(values)) - 1
    exceeding = (pooling.compute_running_scores(values)[first_index:] > threshold).nonzero()
    return first_index + int(exceeding[0]) if len(exceeding) else None


def compute_early_recall(
    test: ScoredRows, values: Sequence[Tensor], prompt_lengths: NDArray[np.int64], pooling: Pooling, threshold: float
) -> list[EarlyRecall]:
    """Return the flagged fraction of each class within 8, 16, 32, … reply tokens, up to the longest reply.

    ``values`` has each row's token values, of which the first ``prompt_lengths`` precede the reply.
    """
    flag_indices = [find_flag_index(row_values, pooling, threshold) for row_values in values]
    delays = np.array([np.inf if index is None else index + 1 for index in flag_indices]) - prompt_lengths
    max_length = int((np.array([len(row_values) for row_values in values]) - prompt_lengths).max())
    token_counts = [_MIN_TOKEN_COUNT << power for power in range(max_length.bit_length())]
    points = []
    for token_count in [*(count for count in token_counts if count < max_length), max_length]:
        flags = replace(test, scores=(delays <= token_count).astype(np.float64))
        recall, false_positives = (
            flags.estimate_flag_rate(0.5, class_mask) for class_mask in (test.positive, ~test.positive)
        )
        if recall and false_positives:
            points.append(
                EarlyRecall(token_count=token_count, recall=recall.measure, false_positives=false_positives.measure)
            )
    return points
