"""Stratified, group-aware splitting of rows into training, validation and test sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.concepts import Concept

FOLD_COUNT = 5
#: With no test set and fewer rows or groups than these, every row is tested once, by cross-validation.
CROSS_VALIDATE_BELOW_ROWS = 1500
CROSS_VALIDATE_BELOW_GROUPS = 50
#: With fewer entities than this, too few can be held out to estimate accuracy on unseen entities.
MIN_ENTITY_COUNT = 10

Index = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Fold:
    """The row indices of one training, validation and test partition."""

    train: Index
    val: Index
    test: Index

    @property
    def fitting(self) -> Index:
        """The training and validation rows."""
        return np.concatenate([self.train, self.val])


@dataclass(frozen=True, eq=False)
class Split:
    """Five folds. Only the first ``scored`` are tested; the rest add validation rows for near-tied comparisons."""

    folds: list[Fold]
    scored: int
    groups: Index
    dropped: int  # rows left out of training because a given test row shares their group
    unscored: int = 0  # test rows left out because a training row is identical
    gap: int = 0  # rows left out between contiguous blocks, where rows are serially correlated


def merge_groups(keys: Sequence[Index]) -> Index:
    """Return each row's connected component under shared ``keys``, identified by its lowest row index."""
    merged = np.arange(len(keys[0]))
    while True:
        previous = merged
        for key in keys:
            lowest = np.full(key.max() + 1, len(merged))
            np.minimum.at(lowest, key, merged)
            merged = lowest[key]
        merged = merged[merged]
        if np.array_equal(merged, previous):
            return merged


def make_split(
    groups: Index, concepts: Sequence[Concept], test: NDArray[np.bool_] | None, seed: int, *, every_fold: bool = False
) -> Split:
    """Split ``groups`` into folds stratified by ``concepts``. ``test`` masks the user's test rows, if any."""
    is_available = np.ones(len(groups), bool) if test is None else ~np.isin(groups, groups[test])
    order = _stratify_groups(groups, is_available, concepts, seed)
    if len(order) < FOLD_COUNT:
        raise InputError(
            f"only {len(order)} groups of rows are left to train on, and {FOLD_COUNT} are needed;"
            " copies of one input, and rows of one --group, count once"
        )

    def get_rows(members: Index) -> Index:
        return np.flatnonzero(np.isin(groups, members))

    is_small = len(groups) < CROSS_VALIDATE_BELOW_ROWS or len(order) < CROSS_VALIDATE_BELOW_GROUPS
    scored = FOLD_COUNT if test is None and (is_small or every_fold) else 1
    folds = []
    for fold_index in range(FOLD_COUNT):
        test_groups = order[fold_index % scored :: FOLD_COUNT] if test is None else order[:0]
        fitting_groups = order[~np.isin(order, test_groups)]
        validation_groups = fitting_groups[fold_index % len(fitting_groups) :: FOLD_COUNT]
        test_rows = get_rows(test_groups) if test is None else np.flatnonzero(test)
        folds.append(
            Fold(get_rows(np.setdiff1d(fitting_groups, validation_groups)), get_rows(validation_groups), test_rows)
        )
    return Split(folds, scored, groups, 0 if test is None else int((~is_available & ~test).sum()))


def drop_seen_duplicates(split: Split, copies: Index) -> Split:
    """Drop validation rows duplicated in training, and test rows duplicated in either, by the ids in ``copies``."""
    folds = []
    for fold in split.folds:
        val = fold.val[~np.isin(copies[fold.val], copies[fold.train])]
        test = fold.test[~np.isin(copies[fold.test], copies[fold.fitting])]
        folds.append(Fold(fold.train, val, test))
    unscored = sum(len(a.test) - len(b.test) for a, b in zip(split.folds[: split.scored], folds, strict=False))
    return replace(split, folds=folds, unscored=unscored)


def _stratify_groups(groups: Index, is_available: NDArray[np.bool_], concepts: Sequence[Concept], seed: int) -> Index:
    """Shuffle the groups, then sort them by label, rarest first, so that round-robin assignment is stratified."""
    group_ids = np.random.default_rng(seed).permutation(np.unique(groups[is_available]))
    # A column whose rare classes were dropped has classes of the minimum size, so it would always sort first.
    complete = [concept for concept in concepts if not concept.rare] or concepts
    categorical = [concept for concept in complete if concept.classes]
    if not len(group_ids) or not categorical:
        return group_ids
    categorical.sort(key=lambda c: np.bincount(c.values[c.known & is_available], minlength=len(c.classes)).min())
    keys = [np.where(concept.known, concept.values, -1)[group_ids] for concept in categorical[:3]]
    return group_ids[np.lexsort(keys[::-1])]


def has_one_vector_for_each_class(classes: Index, copies: Index) -> bool:
    """Return whether duplicate rows share their class, and most classes have fewer than three distinct rows."""
    if copies.max() >= len(copies) // 2:
        return False
    pairs = np.unique(np.stack([classes, copies]), axis=1)
    return pairs.shape[1] == len(np.unique(copies)) and bool(np.median(np.unique(pairs[0], return_counts=True)[1]) < 3)


def hold_out_entities(
    split: Split, entities: Index, concepts: Sequence[Concept], test_is_given: bool, seed: int
) -> Split:
    """Return a version of ``split`` in which the rows of each of ``entities`` are also on one side.

    If entities span several groups or a given test set, the two splits are intersected: each fold keeps only the rows
    that are on the same side of both.
    """
    merged = merge_groups([split.groups, entities])
    if not test_is_given and np.bincount(merged).max() <= len(merged) / 4:
        return make_split(merged, concepts, None, seed)
    first, entity_split = (
        split.folds[0],
        make_split(entities := merge_groups([entities]), concepts, None, seed, every_fold=True),
    )
    folds = [
        Fold(
            np.intersect1d(first.train, f.train),
            np.intersect1d(first.fitting, f.val),
            np.intersect1d(first.test, f.test),
        )
        for f in entity_split.folds
    ]
    return Split(folds, FOLD_COUNT, entities, split.dropped)
