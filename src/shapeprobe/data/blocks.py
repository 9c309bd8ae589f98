"""Splitting serially correlated rows into contiguous blocks, with a gap between the sides of the split."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.concepts import Concept
from shapeprobe.data.splits import (
    CROSS_VALIDATE_BELOW_GROUPS,
    CROSS_VALIDATE_BELOW_ROWS,
    FOLD_COUNT,
    Fold,
    Index,
    Split,
)

Mask = NDArray[np.bool_]

# The default and the minimum length of a held-out interval, in gaps. The gaps then cost 12% and 30% of the rows.
_GAPS_PER_INTERVAL, _MIN_GAPS_PER_INTERVAL = 5, 2
#: A longer gap than this fraction of the rows would leave a fold no validation rows.
MAX_GAP_FRACTION = 1 / (2 * FOLD_COUNT)


def make_block_split(split: Split, gap: int, concepts: Sequence[Concept], test: Mask | None, seed: int) -> Split:
    """Split the rows of ``split`` again, so that rows within ``gap`` of each other are never on two sides.

    The rows are cut into intervals, which are assigned to the five parts in rotation. The groups of ``split`` stay on
    one side. The groups of the result, which intervals and tests resample, are blocks of at least ``gap`` rows.
    ``test`` marks the test rows that the user gave.
    """
    groups = split.groups
    is_free = np.ones(len(groups), bool) if test is None else ~np.isin(groups, groups[test])
    gap = max(1, min(gap, int(MAX_GAP_FRACTION * is_free.sum())))
    # Where rows are sorted by class, shorter intervals put each class in every part.
    class_lengths = _list_class_lengths(concepts)
    interval_length = min([_GAPS_PER_INTERVAL * gap, *(length // FOLD_COUNT for length in class_lengths)])
    interval_count = FOLD_COUNT * max(
        1, int(is_free.sum()) // (FOLD_COUNT * max(interval_length, _MIN_GAPS_PER_INTERVAL * gap))
    )
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    intervals = assign_blocks(groups, interval_count, is_free)
    # Each round starts two parts later, or a periodic label could have the same values held out in every round.
    row_parts = (intervals + seed + (0 if class_lengths else 2 * (intervals // FOLD_COUNT))) % FOLD_COUNT
    group_parts = row_parts[first_rows[group_indices]]
    is_small = len(groups) < CROSS_VALIDATE_BELOW_ROWS or interval_count < CROSS_VALIDATE_BELOW_GROUPS

    def make_fold(test_part: int | None, validation_part: int, parts: Index, test_rows: Mask) -> Fold:
        """Build a fold of the rows whose entry in ``parts`` is on the same side as their group's part."""
        both_parts = np.stack([parts, group_parts])
        validation_rows = is_free & (both_parts == validation_part).all(0)
        train_rows = is_free & ((both_parts != validation_part) & (both_parts != test_part)).all(0)
        train_rows &= ~mark_neighbours(validation_rows | test_rows, gap)
        validation_rows &= ~mark_neighbours(test_rows, gap)
        return Fold(*map(np.flatnonzero, (train_rows, validation_rows, test_rows)))

    if test is not None:
        scored, folds = 1, [make_fold(None, part, group_parts, test) for part in range(FOLD_COUNT)]
    elif is_small:
        scored, folds = (
            FOLD_COUNT,
            [make_fold(p, (p + 1) % FOLD_COUNT, group_parts, group_parts == p) for p in range(FOLD_COUNT)],
        )
    else:
        scored, folds = 1, [make_fold(0, part, group_parts, group_parts == 0) for part in range(1, FOLD_COUNT)]
    if min(len(fold.train) for fold in folds) < is_free.sum() / 4:
        # Groups or given test rows are interleaved with the other rows, so the gaps would remove the training rows.
        test_rows = [
            (row_parts == part) & (group_parts == part if test is None else test) for part in range(FOLD_COUNT)
        ]
        scored, folds = (
            FOLD_COUNT,
            [make_fold(p, (p + 1) % FOLD_COUNT, row_parts, test_rows[p]) for p in range(FOLD_COUNT)],
        )
    folds = [fold for fold in folds if all(len(rows) for rows in (fold.train, fold.val, fold.test))]
    if not folds:
        raise InputError(
            f"the {len(groups):,} rows are correlated up to {gap:,} rows apart, and their groups and test rows leave no"
            " contiguous blocks to hold out; give more rows"
        )
    blocks = assign_blocks(groups, len(groups) // gap)
    return replace(split, folds=folds, scored=min(scored, len(folds)), groups=blocks, gap=gap)


def _list_class_lengths(concepts: Sequence[Concept]) -> list[int]:
    """Return the median run length of each concept whose classes are each one contiguous run of rows."""
    classes = [concept.values[concept.known] for concept in concepts if concept.classes]
    return [
        int(np.median(np.bincount(values))) for values in classes if np.count_nonzero(np.diff(values)) <= values.max()
    ]


def assign_halves(groups: Index, gap: int) -> tuple[Index, Index]:
    """Return each row's block of at least ``gap`` rows, and its half: 0, 1, or −1 for a row that is left out.

    The halves alternate, with one block left out between them. No group is in both.
    """
    blocks = assign_blocks(groups, len(groups) // gap)
    period = min(_GAPS_PER_INTERVAL, (int(blocks.max()) + 1) // 2) + 1
    halves = np.where(blocks % period == period - 1, -1, blocks // period % 2)
    _, first_rows, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    return blocks, np.where(halves == halves[first_rows[group_indices]], halves, -1)


def assign_blocks(groups: Index, block_count: int, is_counted: Mask | None = None) -> Index:
    """Number at most ``block_count`` contiguous blocks of equal size. A run of rows of one group is never divided.

    With ``is_counted``, only those rows count toward the size of a block.
    """
    weights = np.ones(len(groups), bool) if is_counted is None else is_counted
    positions = np.minimum(weights.cumsum() - weights, weights.sum() - 1)
    run_positions = np.maximum.accumulate(np.where(np.r_[True, groups[1:] != groups[:-1]], positions, 0))
    return np.unique(run_positions * block_count // weights.sum(), return_inverse=True)[1]


def mark_neighbours(is_marked: Mask, gap: int) -> Mask:
    """Mark the rows that are at most ``gap`` rows from a marked row."""
    totals, rows = np.r_[0, is_marked.cumsum()], np.arange(len(is_marked))
    return totals[np.minimum(rows + gap + 1, len(rows))] > totals[np.maximum(rows - gap, 0)]
