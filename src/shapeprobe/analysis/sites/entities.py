"""Detect repeated entities: rows that share a label and also a column value, a word or a tight cluster.

A probe can memorise such a label per entity, so it must also be scored on held-out entities.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.analysis.sites.clusters import compute_leading_components, find_tight_clusters
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.numerics import Random, compute_gram
from shapeprobe.data.splits import FOLD_COUNT, MIN_ENTITY_COUNT, Index, has_one_vector_for_each_class
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.solvers.target import Target

_MIN_ENTITIES_PER_CLASS = 4
# Minimum intraclass correlation (the fraction of label variance between entities). The second threshold applies with
# singleton rows counted as unexplained.
_MIN_ICC, _MIN_COVERED_ICC = 0.9, 0.65
_MIN_WORD_COUNT, _MIN_COVERAGE = 3, 0.9
_MAX_TEXT_COUNT = 100_000
_MAX_UNSCREENED_ROWS = 2000
# The fraction of label variance that ridge regression may leave unexplained on held-out entities.
_MAX_HELD_OUT_ERROR = 0.35


class Entities(NamedTuple):
    """An entity id for each row, derived from a ``column`` value, a ``word`` of its text, or a ``cluster``."""

    ids: Index
    kind: Literal["column", "word", "cluster"]
    column: str | None = None


def find_repeated_entities(
    site: Site, sample: SiteSample, concepts: Sequence[str], known: Sequence[Entities]
) -> list[tuple[Entities, list[str]]]:
    """Return each entity grouping with the ``concepts`` that are constant within it, using the first match."""
    data, pending, groupings = site.dataset, list(concepts), []
    fold, texts = data.split.folds[0], data.labels.texts
    fitting = fold.fitting
    labels = {name: data.columns[name][torch.from_numpy(fitting).to(data.device)] for name in concepts}

    leading = cache(partial(compute_leading_components, site, sample))

    def compute_error(name: str, ids: Index) -> float:
        return _compute_held_out_error(leading()[fitting], labels[name], ids[fitting])

    def generate_candidates() -> Iterator[tuple[Entities, list[str]]]:
        for name, ids in sorted(data.labels.repeated.items(), key=lambda entry: entry[1].max()):
            yield Entities(ids, "column", name), [other for other in pending if other != name]
        if texts is not None and len(texts) <= _MAX_TEXT_COUNT:
            occurrences = _index_word_occurrences(texts)
            for name in pending:
                if (by_word := _group_by_word(occurrences, labels[name], fitting, len(texts))) is not None:
                    yield Entities(by_word, "word"), [name]
        yield from ((entities, pending) for entities in known)
        # Tokens always cluster by identity and position, which does not indicate leakage.
        needs_clustering = pending and not data.labels.by_token
        clusterings = (
            list(find_tight_clusters(leading(), sample.basis.variance, sample.seed)) if needs_clustering else []
        )
        by_clustering: dict[int, list[str]] = {}
        for name in pending:
            if constant := [i for i, ids in enumerate(clusterings) if _is_constant(labels[name], ids[fitting])]:
                by_clustering.setdefault(max(constant, key=lambda i: compute_error(name, clusterings[i])), []).append(
                    name
                )
        yield from ((Entities(clusterings[i], "cluster"), names) for i, names in by_clustering.items())

    for entities, names in generate_candidates():
        # Entities that the split already keeps on one side cannot leak.
        if np.isin(entities.ids[fold.val], entities.ids[fold.train]).mean() < 0.1:
            continue
        constant = [name for name in names if _is_constant(labels[name], entities.ids[fitting])]
        pending = [name for name in pending if name not in constant]
        if len(fitting) > _MAX_UNSCREENED_ROWS and entities.kind != "column":
            # A second split of many rows is expensive, and unnecessary if ridge regression generalises.
            constant = [name for name in constant if compute_error(name, entities.ids) > _MAX_HELD_OUT_ERROR]
        if constant:
            groupings.append((entities, constant))
    return groupings


def _is_constant(target: Target, ids: Index) -> bool:
    """Return whether ``target`` is constant within entities ``ids``, and there are enough entities to hold out.

    A class that is a single entity, such as a weekday, has no held-out entities to be scored on.
    """
    known = target.known.cpu().numpy()
    # Numeric labels match only if equal: similar values with similar activations are not leakage.
    ids, values = ids[known], np.unique(target.values.cpu().numpy()[known], return_inverse=True)[1]
    sizes = np.bincount(ids)
    # Use the effective entity count too, so that many tiny clusters beside a few large ones do not pass.
    if (sizes > 1).sum() < MIN_ENTITY_COUNT or len(ids) ** 2 < MIN_ENTITY_COUNT * np.square(sizes).sum():
        return False
    cells, rows = np.unique(values * len(sizes) + ids, return_counts=True)
    within = (len(ids) - (rows**2 / sizes[cells % len(sizes)]).sum()) / (len(ids) - np.count_nonzero(sizes))
    between = 1 - within / max(1 - np.square(np.bincount(values) / len(ids)).sum(), 1e-12)
    if between < _MIN_ICC and between * (sizes[ids] > 1).mean() < _MIN_COVERED_ICC:
        return False
    return target.numeric or bool(np.median(np.bincount(cells // len(sizes))) >= _MIN_ENTITIES_PER_CLASS)


def _compute_held_out_error(z: Tensor, target: Target, ids: Index) -> float:
    """Return the fraction of variance that ridge regression leaves unexplained on held-out entities ``ids``.

    A clustering that divides an entity gives a lower error.
    """
    parts = torch.from_numpy(np.unique(ids, return_inverse=True)[1] % FOLD_COUNT).to(z.device)
    z, y = z * target.known[:, None], target.centred * target.known[:, None]
    total, cross, error = compute_gram(z) + 0.05 * len(z) * torch.eye(z.shape[1], device=z.device), z.T @ y, 0.0
    for is_held_out in (parts == part for part in range(FOLD_COUNT)):
        weights = torch.linalg.solve(total - compute_gram(z[is_held_out]), cross - z[is_held_out].T @ y[is_held_out])
        error += float((z[is_held_out] @ weights - y[is_held_out]).square().sum())
    return error / max(float(y.square().sum()), 1e-12)


def _index_word_occurrences(texts: Sequence[str]) -> tuple[Index, Index]:
    """Return row indices and word ids, with one entry for each distinct word of each text."""
    words = [sorted(set(re.findall(r"\w+", text.casefold()))) for text in texts]
    return np.repeat(np.arange(len(texts)), list(map(len, words))), pd.factorize(np.array([*chain(*words)], object))[0]


def _group_by_word(occurrences: tuple[Index, Index], target: Target, fitting: Index, count: int) -> Index | None:
    """Group rows by their most frequent word that determines the label; ``None`` if too few rows have one."""
    (rows, words), values = occurrences, np.full(count, np.nan)
    values[fitting] = target.values.double().masked_fill(~target.known, np.nan).cpu().numpy()
    labelled = ~np.isnan(values[rows])
    word_statistics = pd.Series(values[rows][labelled]).groupby(words[labelled]).agg(["min", "max", "size"])
    word_counts = word_statistics["size"][
        (word_statistics["min"] == word_statistics["max"])
        & word_statistics["size"].between(_MIN_WORD_COUNT, len(fitting) / MIN_ENTITY_COUNT)
    ]
    rank = np.full(words.max(initial=0) + 1, len(word_counts))
    rank[word_counts.sort_values(ascending=False, kind="stable").index] = np.arange(len(word_counts))
    ids = np.full(count, len(word_counts))
    np.minimum.at(ids, rows, rank[words])
    coverage = torch.from_numpy(ids[fitting] < len(word_counts)).to(target.weights) @ target.weights
    return (
        np.where(ids < len(word_counts), ids, len(word_counts) + np.arange(count)) if coverage > _MIN_COVERAGE else None
    )


def is_class_embedding(site: Site, sample: SiteSample, concept: str) -> bool:
    """Return whether each class of ``concept`` is one vector, as in an embedding, so none can be held out."""
    target = site.dataset.columns[concept]
    if not target.classes:
        return False

    def compute_vector_ids() -> NDArray[np.int64]:
        direction = Random(0, target.values.device).normal(len(sample.basis.mean))
        return (
            torch.cat([(block * direction).sum(1) for _, block in site.iter_blocks()])
            .unique(return_inverse=True)[1]
            .cpu()
            .numpy()
        )

    known = target.known.cpu().numpy()
    return has_one_vector_for_each_class(
        target.values.cpu().numpy()[known], sample.get_or_compute("vectors", compute_vector_ids)[known]
    )
