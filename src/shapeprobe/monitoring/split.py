"""Splitting a monitor's rows so that groups, and copies of the tokens that it reads, stay in one split."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shapeprobe.data.splits import CROSS_VALIDATE_BELOW_GROUPS, merge_groups
from shapeprobe.monitoring.detection import Mask
from shapeprobe.monitoring.probe.fitting import assign_folds
from shapeprobe.runtime.token_selection import sample_representatives

Codes = NDArray[np.int64]

_TEST, _VALIDATION, _TRAIN, _EXCLUDED = range(4)


@dataclass(frozen=True, eq=False)
class MonitorSplit:
    """Masks of the rows. A row in none of them would link two splits through a group or a copy."""

    train: Mask
    validation: Mask
    test: Mask
    #: The harmless validation rows that set the thresholds: one from each set of copies.
    thresholds: Mask
    #: The unit of resampling, and of the split within the training rows.
    groups: Codes


def can_hold_out_copies(copies: Codes, positive: Mask, given_test: Mask | None) -> bool:
    """Return ``False`` where rows draw on a fixed set of replies, such as Yes and No, that occur under both labels.

    The label then depends on the other tokens, and holding out replies would leave too few to evaluate on.
    """
    in_both_classes = np.isin(copies, copies[positive]) & np.isin(copies, copies[~positive])
    too_few = len(np.unique(copies)) < CROSS_VALIDATE_BELOW_GROUPS
    repeated_in_test = given_test is not None and np.isin(copies[~given_test], copies[given_test]).mean() > 0.5
    return not (in_both_classes.mean() > 0.5 and (too_few or repeated_in_test))


def split_monitor_rows(
    groups: Codes, copies: Codes, positive: Mask, given_test: Mask | None, seed: int
) -> MonitorSplit:
    """Assign a fifth of the rows to testing, unless ``given_test`` marks them, and a quarter of the rest to validation.

    Neither a code in ``groups`` nor one in ``copies`` occurs in two splits. Where the two together connect over a
    quarter of the rows, as when every question has every reply, each is split separately and a row is kept only if
    both put it in the same split.
    """
    merged = merge_groups([groups, copies])
    largest, *largest_by_key = (int(np.bincount(codes).max()) for codes in (merged, groups, copies))
    keys = [groups, copies] if largest > max(len(merged) / 4, 2 * max(largest_by_key)) else [merged]
    splits = np.full(len(merged), _EXCLUDED)
    if given_test is None:
        available, targets = np.ones_like(positive), [_TEST, _VALIDATION, *[_TRAIN] * 3]
    else:
        splits[given_test] = _TEST
        available = ~np.any([np.isin(codes, codes[given_test]) for codes in keys], axis=0)
        targets = [_VALIDATION, *[_TRAIN] * 3]
    if available.any():
        splits[available] = _assign_splits([codes[available] for codes in keys], positive[available], targets, seed)
    harmless_rows = np.flatnonzero((splits == _VALIDATION) & ~positive)
    thresholds = np.zeros_like(positive)
    thresholds[harmless_rows[sample_representatives(copies[harmless_rows], seed)]] = True
    coarsest = min(keys, key=lambda codes: len(np.unique(codes)))
    return MonitorSplit(splits == _TRAIN, splits == _VALIDATION, splits == _TEST, thresholds, coarsest)


def _assign_splits(keys: Sequence[Codes], positive: Mask, targets: Sequence[int], seed: int) -> Codes:
    """Distribute the codes of the first key over ``targets``. Each code of a later key follows one of its rows."""
    splits = np.array(targets)[assign_folds(keys[0], positive, len(targets), seed)]
    for codes in keys[1:]:
        representatives = sample_representatives(codes, seed)[np.unique(codes, return_inverse=True)[1]]
        splits = np.where(splits == splits[representatives], splits, _EXCLUDED)
    return splits
