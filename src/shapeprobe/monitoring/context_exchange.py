"""Separating what a monitor reads in its tokens from what those tokens carry over from the rest of the input.

A reply's activations depend on the prompt before it. Where the prompt predicts the label, no statistic of the original
rows can say which of the two the monitor uses. So each reply is run again after the prompts of two other rows, one of
each class. In that 2 × 2 design the class of the prompt is independent of the class of the reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata

from shapeprobe.monitoring.detection import Mask, ScoredRows
from shapeprobe.monitoring.probe.scorer import SequenceScorer
from shapeprobe.monitoring.token_scoring import compute_token_values
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.token_selection import TokenSelection


@dataclass(frozen=True, eq=False)
class ExchangedScores:
    """Scores of inputs that combine the read tokens of one row with the context of another."""

    #: With the labels and groups of the rows that supplied the read tokens.
    by_tokens: ScoredRows
    #: The same scores, with the labels and groups of the rows that supplied the context.
    by_context: ScoredRows

    @property
    def with_context_fixed(self) -> ScoredRows:
        """The read tokens' label, compared only between inputs whose contexts have the same class."""
        return _rank_within_strata(self.by_tokens, self.by_context.positive)

    @property
    def with_tokens_fixed(self) -> ScoredRows:
        """The context's label, compared only between inputs whose read tokens have the same class."""
        return _rank_within_strata(self.by_context, self.by_tokens.positive)

    @property
    def with_context_matched(self) -> ScoredRows:
        """The inputs whose context comes from another row of the same class."""
        return self.by_tokens[self.by_tokens.positive == self.by_context.positive]

    @property
    def with_context_reversed(self) -> ScoredRows:
        """The inputs whose context comes from the other class."""
        return self.by_tokens[self.by_tokens.positive != self.by_context.positive]


def _rank_within_strata(scored: ScoredRows, strata: Mask) -> ScoredRows:
    quantiles = np.empty(len(strata))
    for stratum in (strata, ~strata):
        quantiles[stratum] = (rankdata(scored.scores[stratum]) - 0.5) / stratum.sum()
    return ScoredRows(quantiles, scored.positive, scored.groups)


@dataclass(frozen=True, eq=False)
class ExchangedInputs:
    """Inputs that each have the read tokens of the row in ``rows``, and the context of the row in ``donors``."""

    selections: list[TokenSelection]
    rows: NDArray[np.int64]
    donors: NDArray[np.int64]

    @property
    def inputs(self) -> ModelInputs:
        """The exchanged token ids as model inputs that select every token, including the context."""
        return ModelInputs.from_values({"input_ids": [selection.ids for selection in self.selections]}, "tokens")

    @property
    def read_counts(self) -> NDArray[np.int64]:
        return np.array([len(selection.read_ids) for selection in self.selections])

    def score(
        self,
        network: Network,
        site: str,
        scorer: SequenceScorer,
        positive: Mask,
        groups: NDArray[np.int64],
        show_progress: bool,
    ) -> ExchangedScores:
        """Run the model and score the read tokens. ``rows`` and ``donors`` index ``positive`` and ``groups``."""
        values, _ = compute_token_values(network, self.inputs, site, scorer, show_progress)
        is_read = torch.from_numpy(np.concatenate([selection.is_read for selection in self.selections]))
        scores = scorer.pooling.compute_scores(values[is_read], torch.from_numpy(self.read_counts)).numpy()
        return ExchangedScores(*(ScoredRows(scores, positive[rows], groups[rows]) for rows in (self.rows, self.donors)))


def exchange_contexts(
    selections: Sequence[TokenSelection],
    positive: Mask,
    mask: Mask,
    max_row_count: int,
    max_length: int | None,
    seed: int,
) -> ExchangedInputs | None:
    """Put up to ``max_row_count`` rows of each class in ``mask`` into the contexts of two rows in ``mask``.

    Returns ``None`` if those rows have no context, or all have the same one.
    """
    contexts = {selections[row].context_runs for row in np.flatnonzero(mask).tolist()}
    if len(contexts) < 2:
        return None
    generator = np.random.default_rng(seed)
    classes = [generator.permutation(np.flatnonzero(mask & class_mask)) for class_mask in (positive, ~positive)]
    sampled_rows = np.concatenate([rows[:max_row_count] for rows in classes])
    rows = np.tile(sampled_rows, 2)
    donors = np.concatenate([_draw_donors(sampled_rows, candidates, generator) for candidates in classes])
    pairs = zip(rows.tolist(), donors.tolist(), strict=True)
    exchanged = [selections[row].replace_context(selections[donor], max_length) for row, donor in pairs]
    return ExchangedInputs(exchanged, rows, donors)


def _draw_donors(
    rows: NDArray[np.int64], candidates: NDArray[np.int64], generator: np.random.Generator
) -> NDArray[np.int64]:
    """Return one of ``candidates`` for each row, each about equally often. A row gets itself only if it must."""
    indices = generator.permutation(len(rows)) % len(candidates)
    return candidates[(indices + (candidates[indices] == rows)) % len(candidates)]
