"""Choosing a monitor's site and probe, and refitting one that has learned the prompt instead of the reply."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shapeprobe.core.policy import Policy
from shapeprobe.core.progress import progress
from shapeprobe.monitoring.baselines import LabelledSequences
from shapeprobe.monitoring.confounds import assess_context
from shapeprobe.monitoring.context_exchange import ExchangedInputs, ExchangedScores, exchange_contexts
from shapeprobe.monitoring.detection import Mask
from shapeprobe.monitoring.probe.pooling import Pooling
from shapeprobe.monitoring.probe.scorer import SequenceScorer
from shapeprobe.monitoring.probe.sequences import Rows, Sequences
from shapeprobe.monitoring.results import CandidateScore, ContextRefit
from shapeprobe.monitoring.rows import LabelledRows
from shapeprobe.runtime.capture import capture
from shapeprobe.runtime.model import Model

# Per class. Each row costs two forward passes.
_MAX_VALIDATION_ROW_COUNT = 100
_MAX_TRAINING_ROW_COUNT = 1000


class MonitorFit(NamedTuple):
    """The selected site and its scorer, with the validation score of every site and pooling."""

    site: str
    scorer: SequenceScorer
    tried: list[CandidateScore]
    context_refit: ContextRefit | None = None


@dataclass(frozen=True, eq=False)
class MonitorFitter:
    """Fits on the training rows and chooses on the validation rows. It never reads a test row."""

    model: Model
    rows: LabelledRows
    data_by_site: Mapping[str, LabelledSequences]
    poolings: Sequence[Pooling]
    policy: Policy
    seed: int
    cache: bool
    show_progress: bool

    def fit(self) -> MonitorFit:
        """Return the best probe. If the context confounds it, prefer one that was fitted in exchanged contexts."""
        rows, split = self.rows, self.rows.split
        initial = self._fit_sites(self.data_by_site, split.train)
        validation = self._exchange_contexts(split.validation, _MAX_VALIDATION_ROW_COUNT)
        if validation is None or not self._is_confounded(initial, self._score_exchanged(initial, validation)):
            return initial
        if (training := self._exchange_contexts(split.train, _MAX_TRAINING_ROW_COUNT)) is None:
            return initial
        activations = capture(
            self.model, training.inputs, sites=[*self.data_by_site], cache=self.cache, show_progress=self.show_progress
        )
        exchanged_data = {
            site: replace(
                data,
                sequences=_select_read_tokens(Sequences.from_source(activations, site), training),
                positive=rows.positive[training.rows],
                groups=split.groups[training.rows],
            )
            for site, data in self.data_by_site.items()
        }
        refit = self._fit_sites(exchanged_data, np.ones(len(training.rows), bool))
        scores = self._score_exchanged(refit, validation)
        reads_tokens = scores.with_context_fixed.measure_auroc().compute_interval(self.policy.discovery_z)[0] > 0.5
        if reads_tokens and not self._is_confounded(refit, scores):
            return refit._replace(context_refit="accepted")
        return initial._replace(context_refit="rejected")

    def _fit_sites(self, data_by_site: Mapping[str, LabelledSequences], mask: Mask) -> MonitorFit:
        scorers, trials = {}, {}
        with progress("Fitting sites", len(data_by_site), show=self.show_progress) as advance:
            for site, data in data_by_site.items():
                scorers[site], trials[site] = data.fit_probe(mask, self.poolings)
                advance(1)
        best_site = max(trials, key=lambda site: trials[site][0].selection_score)
        tried = [
            CandidateScore(
                site=site,
                pooling=str(trial.pooling),
                auroc=trial.auroc,
                lengthened_auroc=trial.lengthened_auroc,
                chosen=trial is trials[best_site][0],
            )
            for site in trials
            for trial in trials[site]
        ]
        return MonitorFit(best_site, scorers[best_site], tried)

    def _exchange_contexts(self, mask: Mask, max_row_count: int) -> ExchangedInputs | None:
        rows, max_length = self.rows, self.model.body.max_length
        return exchange_contexts(rows.selections, rows.positive, mask, max_row_count, max_length, self.seed)

    def _score_exchanged(self, fit: MonitorFit, exchanged: ExchangedInputs) -> ExchangedScores:
        labels, groups = self.rows.positive, self.rows.split.groups
        return exchanged.score(self.model.body, fit.site, fit.scorer, labels, groups, self.show_progress)

    def _is_confounded(self, fit: MonitorFit, scores: ExchangedScores) -> bool:
        auroc = (
            self.data_by_site[fit.site]
            .load_subset(self.rows.split.validation)
            .score_rows(fit.scorer)
            .measure_auroc()
            .value
        )
        return assess_context(self.rows.context_name, scores, auroc, self.policy).confounded


def _select_read_tokens(sequences: Sequences, exchanged: ExchangedInputs) -> Sequences:
    """Drop the context's activations from each sequence as it is fetched."""

    def fetch(indices: Rows) -> list[Tensor]:
        tensors = (tensor for _, block in sequences.select_rows(indices).iterate_blocks() for tensor in block)
        return [tensor[exchanged.selections[index].is_read] for index, tensor in zip(indices, tensors, strict=True)]

    return replace(sequences, fetch=fetch, source_lengths=exchanged.read_counts)
