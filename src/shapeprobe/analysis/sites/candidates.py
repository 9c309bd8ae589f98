"""The candidate confounds of a dataset: its other columns and the input statistics stored with its activations."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from shapeprobe.analysis.confounds.candidates import (
    LENGTH_IN_CHARACTERS,
    LENGTH_IN_TOKENS,
    TOKEN_IDENTITY,
    TOKEN_POSITION,
    ConfoundCandidate,
    collect_column_candidates,
)
from shapeprobe.analysis.confounds.selection import ConfoundSelection, select_confounds
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.core.text import is_media_path
from shapeprobe.data.splits import Split
from shapeprobe.data.store.activations import Activations

# A selection uses no activations, so the sites that one process searches share it. A label's centre identifies
# the scale that it is read on.
_selections: WeakKeyDictionary[Split, dict[tuple[str, float], ConfoundSelection]] = WeakKeyDictionary()


def collect_input_candidates(activations: Activations, texts: Sequence[str] | None) -> list[ConfoundCandidate]:
    """Return each row's input length and, for single-token pooling, the token and its position."""
    statistics, tokens = activations.token_statistics, activations.tokens
    variables = {}
    if tokens is not None:
        inputs = tokens[:, 0]
        token_counts = np.bincount(inputs) if statistics is None else statistics[:, 0]
        variables = {LENGTH_IN_TOKENS: token_counts[inputs], TOKEN_POSITION: tokens[:, 1]}
        variables |= {} if activations.token_ids is None else {TOKEN_IDENTITY: activations.token_ids}
    elif statistics is not None:
        token_counts, positions, token_ids = statistics.T
        variables = {LENGTH_IN_TOKENS: token_counts, TOKEN_IDENTITY: token_ids}
        # The last token's position duplicates the length.
        variables |= {TOKEN_POSITION: positions} if np.ptp(token_counts - positions) else {}
    elif texts is not None:
        variables = {LENGTH_IN_CHARACTERS: np.array([len(text) for text in texts])}
    return [
        ConfoundCandidate(
            name, values.astype(int if name == TOKEN_IDENTITY else float), name != TOKEN_IDENTITY, is_builtin=True
        )
        for name, values in variables.items()
        if np.ptp(values)
    ]


def collect_candidates(dataset: Dataset, concept: str) -> list[ConfoundCandidate]:
    """Return every variable of ``dataset`` that could confound ``concept``."""
    labels = dataset.labels
    texts = None if labels.texts and all(map(is_media_path, labels.texts)) else labels.texts
    return [*collect_column_candidates(labels, concept), *collect_input_candidates(dataset.activations, texts)]


def select_dataset_confounds(dataset: Dataset, concept: str) -> ConfoundSelection:
    """Select the candidates associated with ``concept`` on the first fold's training and validation rows."""
    target, cached = dataset.columns[concept], _selections.setdefault(dataset.split, {})
    if (key := (concept, target.centre)) not in cached:
        candidates, rows = collect_candidates(dataset, concept), dataset.split.folds[0].fitting
        cached[key] = select_confounds(target, candidates, dataset.groups, rows, dataset.policy)
    return cached[key]
