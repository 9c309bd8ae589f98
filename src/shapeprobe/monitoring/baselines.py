"""Comparisons for a monitor: baseline scorers, lengthened rows, and probes fitted on a single slice."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.monitoring.detection import Mask, ScoredRows, compute_critical_z, detect_ranking_fault
from shapeprobe.monitoring.probe.fitting import Method, PoolingTrial, fit_sequences, lengthen_sequences
from shapeprobe.monitoring.probe.pooling import Pooling
from shapeprobe.monitoring.probe.scorer import SequenceScorer
from shapeprobe.monitoring.probe.sequences import Sequences
from shapeprobe.monitoring.results import LengthenedScore, SliceTransfer, TransferFault

_MIN_FITTING_ROWS = 10
_MAX_SLICE_COUNT = 12
_MAX_LENGTHENED_TOKENS = 1_000_000


@dataclass(frozen=True, eq=False)
class LabelledSequences:
    """Labelled sequences at one site, with the ``method`` and ``seed`` for fitting probes on them."""

    sequences: Sequences
    positive: Mask
    groups: NDArray[np.int64]
    method: Method
    seed: int

    def fit_probe(self, rows: Mask, poolings: Sequence[Pooling]) -> tuple[SequenceScorer, list[PoolingTrial]]:
        sequences, positive = self.sequences.select_rows(rows).cache_in_memory(), torch.from_numpy(self.positive[rows])
        return fit_sequences(sequences, positive, self.groups[rows], poolings, self.method, self.seed)

    def load_subset(self, rows: Mask) -> "LabelledSequences":
        """Return the subset selected by the mask ``rows``, cached in memory for repeated passes."""
        sequences = self.sequences.select_rows(rows).cache_in_memory()
        return replace(self, sequences=sequences, positive=self.positive[rows], groups=self.groups[rows])

    def score_rows(self, scorer: SequenceScorer) -> ScoredRows:
        return ScoredRows(scorer.compute_scores(self.sequences).numpy(), self.positive, self.groups)


def score_by_words(texts: NDArray[np.object_], positive: Mask, train: Mask, test: Mask) -> NDArray[np.float64]:
    """Return the ``test`` scores of a logistic regression on TF-IDF unigrams and bigrams, fitted on ``train``."""
    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True, token_pattern=r"\w+|\S", max_features=200_000)
    probe = LogisticRegression(class_weight="balanced", max_iter=300)
    # A weight of 10 on every row divides the L2 penalty by 10. Its parameter is C in scikit-learn 1.9, alpha in 1.10.
    probe.fit(vectorizer.fit_transform(texts[train]), positive[train], sample_weight=np.full(train.sum(), 10.0))
    return probe.decision_function(vectorizer.transform(texts[test]))


def score_by_length(
    lengths: NDArray[np.int64], data: LabelledSequences, train: Mask, test: Mask
) -> NDArray[np.float64]:
    """Return the token counts of the ``test`` rows, negated if shorter ``train`` rows tend to be positive."""
    is_positive_longer = (
        ScoredRows(lengths[train].astype(float), data.positive[train], data.groups[train]).measure_auroc().value >= 0.5
    )
    return np.where(is_positive_longer, lengths[test], -lengths[test]).astype(np.float64)


def score_lengthened_rows(
    test: ScoredRows, lengths: Tensor, scorers: Sequence[tuple[Pooling, Tensor]], threshold: float, seed: int
) -> LengthenedScore:
    """Score lengthened ``test`` rows. ``scorers`` has the (pooling, token values) of the monitor and mean pooling."""
    # Each row is used eleven times, so a large test set is subsampled within each class.
    step, selected = -(-int(lengths.sum()) // _MAX_LENGTHENED_TOKENS), np.zeros_like(test.positive)
    for class_mask in (test.positive, ~test.positive):
        selected[np.flatnonzero(class_mask)[::step]] = True
    token_mask, test = torch.from_numpy(selected).repeat_interleave(lengths), test[selected]
    token_indices, sizes = lengthen_sequences(
        lengths[torch.from_numpy(selected)], torch.from_numpy(test.positive), 1, seed
    )
    monitor_rows, mean_rows = (
        ScoredRows(pooling.compute_scores(values[token_mask][token_indices], sizes).numpy(), test.positive, test.groups)
        for pooling, values in scorers
    )
    false_positive_rate = float((monitor_rows.scores[~monitor_rows.positive] > threshold).mean())
    return LengthenedScore(
        auroc=monitor_rows.measure_auroc().value,
        mean_pooling_auroc=mean_rows.measure_auroc().value,
        false_positives=false_positive_rate,
    )


def measure_slice_transfer(
    data: LabelledSequences, column: str, slices: Mapping[str, Mask], pooling: Pooling, train: Mask, is_held_out: Mask
) -> SliceTransfer | None:
    """Return the transfer AUROCs between the largest ``slices`` of ``column``, or ``None`` if no pair is usable."""
    largest = sorted(slices, key=lambda name: -slices[name].sum())[:_MAX_SLICE_COUNT]
    slices, scored = {name: rows for name, rows in slices.items() if name in largest}, {}
    counts = {name: np.bincount(data.positive[rows & train], minlength=2).min() for name, rows in slices.items()}
    if not (eligible := [name for name in slices if counts[name] >= _MIN_FITTING_ROWS]):
        return None
    training, held_out = data.load_subset(train), data.load_subset(is_held_out)
    for name in eligible:
        # Within a slice, a class may have only one group, which leaves none for validation.
        with suppress(InputError):
            scored[name] = held_out.score_rows(training.fit_probe(slices[name][train], [pooling])[0])
    aurocs = {
        (source, target): scores[rows[is_held_out]].estimate_auroc()
        for source, scores in scored.items()
        for target, rows in slices.items()
    }
    slice_pairs = [(source, target) for (source, target), auroc in aurocs.items() if source != target and auroc]
    if not slice_pairs:
        return None
    faults, z = [], compute_critical_z(len(slice_pairs))
    for source, target in slice_pairs:
        auroc, reference = aurocs[source, target], aurocs.get((target, target)) or aurocs[source, source]
        if auroc and (fault := detect_ranking_fault(auroc, reference, z)):
            faults.append(
                TransferFault(
                    fitted_on=source,
                    tested_on=target,
                    auroc=auroc.value,
                    own_auroc=reference and reference.value,
                    fault=fault,
                )
            )
    tested = [target for target in slices if any(aurocs[source, target] for source in scored)]
    table = [[auroc.value if (auroc := aurocs[source, target]) else None for target in tested] for source in scored]
    return SliceTransfer(column=column, fitted_on=list(scored), tested_on=tested, auroc=table, faults=faults)
