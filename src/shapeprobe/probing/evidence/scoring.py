"""Score already selected readers on the test rows of a site."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor

from shapeprobe.analysis.search.probes import Readers
from shapeprobe.analysis.sites.site import Site
from shapeprobe.probing.results.evidence import WraparoundErrors
from shapeprobe.probing.results.readings import RowPredictions
from shapeprobe.solvers.scores import (
    FOLD_OVERLAP_FACTOR,
    compute_above_chance_z,
    compute_auroc,
    compute_family_interval,
    compute_score_interval,
    estimate_mean,
)
from shapeprobe.solvers.target import Target

# Five folds of equal readers exceed this ratio of variances about one time in four.
_NULL_VARIANCE_RATIO = 1.3


@dataclass(frozen=True)
class HeldOutScore:
    """Balanced accuracy on test rows (R² for a numeric concept), with its 95% interval."""

    accuracy: float
    interval: list[float]
    auroc: float | None
    plain_accuracy: float
    members: list[float]
    metric: str
    baseline: float
    #: The z scores of the accuracy and of the AUROC against chance; for a family, of its first member.
    z: float
    auroc_z: float
    #: Each concept's logits on the test rows.
    logits: dict[str, Tensor] = field(default_factory=dict, repr=False, compare=False)

    @property
    def beats_baseline(self) -> bool:
        return self.interval[0] > self.baseline


@dataclass(frozen=True, eq=False)
class HeldOutScorer:
    site: Site

    @cached_property
    def test_activations(self) -> list[Tensor]:
        """The test activations of each scored fold: all rows, unless the site is streamed."""
        return [self.site.take_rows(self.site.get_rows("test", [fold])) for fold in self.site.scored_folds]

    def score_readers(self, entries: Sequence[Readers], searched: Container[str] = ()) -> list[HeldOutScore]:
        """Score the readers in ``entries`` on every test row, in one pass.

        Concepts in ``searched`` get a wider interval, because a search's result can vary greatly between folds.
        """
        data, flat = self.site.dataset, [readers for entry in entries for readers in entry.values()]
        logits = iter(self._stream_logits(flat) if self.site.is_streamed else map(self._compute_logits, flat))
        rows = data.get_rows("test")
        groups, scores = data.groups[rows], []
        targets = {name: data.columns[name][rows] for entry in entries for name in entry}
        for entry in entries:
            outputs = [(next(logits), targets[name]) for name in entry]
            # In float32 the rows' weights can add up to just over 1.
            members = [min(target.score(values), 1.0) for values, target in outputs]
            unweighted = min(fmean(replace(target, balanced=False).score(values) for values, target in outputs), 1.0)
            aurocs = [
                auroc_value for values, target in outputs if (auroc_value := compute_auroc(values, target)) is not None
            ]
            bounds = (
                compute_score_interval(
                    *outputs[0],
                    groups,
                    self._compute_interval_scale(*outputs[0], groups, outputs[0][1].name in searched),
                )
                if len(outputs) == 1
                else compute_family_interval([r[0] for r in outputs], [r[1] for r in outputs], groups)
            )
            auroc_value, chance = fmean(aurocs) if aurocs else None, fmean(target.chance for _, target in outputs)
            first_target = outputs[0][1]
            z = compute_above_chance_z(*outputs[0], groups) / (FOLD_OVERLAP_FACTOR if data.split.scored > 1 else 1.0)
            # Under the null, the AUROC's variance is that of the Mann–Whitney statistic.
            auroc_z = (
                (aurocs[0] - 0.5) * (12 / float(first_target.class_counts.clamp_min(1).reciprocal().sum())) ** 0.5
                if aurocs
                else 0.0
            )
            logits_by_concept = {name: values for name, (values, _) in zip(entry, outputs, strict=True)}
            scores.append(
                HeldOutScore(
                    fmean(members),
                    list(bounds),
                    auroc_value,
                    unweighted,
                    members,
                    first_target.metric,
                    chance,
                    z,
                    auroc_z,
                    logits_by_concept,
                )
            )
        return scores

    def get_predictions(self, score: HeldOutScore) -> dict[str, RowPredictions]:
        """Return the per-row predictions behind ``score``, by concept."""
        data = self.site.dataset
        rows = data.get_rows("test")
        return {
            name: RowPredictions.from_logits(rows, logits, data.columns[name][rows])
            for name, logits in score.logits.items()
        }

    def detect_wraparound(self, score: HeldOutScore, period: float | None, margin: float) -> WraparoundErrors | None:
        """Detect wraparound errors, such as 359° predicted as 1°, that lower R² by more than ``margin``."""
        if period is None or score.metric != "r2" or len(score.logits) > 1:
            return None
        ((name, logits),), data = score.logits.items(), self.site.dataset
        target = data.columns[name][data.get_rows("test")]
        errors, scaled_period = target.predict_values(logits) - target.values, period / target.scale
        wrap_counts = (errors / scaled_period).round() * target.known
        accuracy = target.score(logits - scaled_period * wrap_counts[:, None])
        return (
            WraparoundErrors(rows=int(wrap_counts.count_nonzero()), accuracy=accuracy)
            if accuracy > score.accuracy + margin
            else None
        )

    def _compute_interval_scale(self, logits: Tensor, target: Target, groups: Tensor, searched: bool) -> float:
        """Return the interval's scale factor, which allows for variance between the folds' readers."""
        sizes = [len(fold.test) for fold in self.site.dataset.split.folds[: len(self.site.scored_folds)]]
        if len(sizes) == 1 or not searched:
            return FOLD_OVERLAP_FACTOR if len(sizes) > 1 else 1.0
        hits = target.score_rows(logits)
        error, influence = estimate_mean(hits, target, groups).error, target.compute_influence(hits)
        between_fold_variance = (
            sum(float(part.sum()) ** 2 for part in influence.split(sizes)) * len(sizes) / (len(sizes) - 1)
        )
        # For identical readers this estimates the squared error. Any excess is variance between readers.
        return (
            FOLD_OVERLAP_FACTOR**2
            + (len(sizes) - 1) * max(between_fold_variance / max(error, 1e-9) ** 2 - _NULL_VARIANCE_RATIO, 0)
        ) ** 0.5

    def _compute_logits(self, readers: Sequence[Callable[[Tensor], Tensor]]) -> Tensor:
        return torch.cat([reader(x) for reader, x in zip(readers, self.test_activations, strict=True)])

    def _stream_logits(self, entries: list[Sequence[Callable[[Tensor], Tensor]]]) -> list[Tensor]:
        data = self.site.dataset
        test_rows = [data.get_rows("test", [fold]) for fold in self.site.scored_folds]
        chunks: list[list[list[Tensor]]] = [[[] for _ in test_rows] for _ in entries]
        for start, block in self.site.iter_blocks():
            for fold, rows in enumerate(test_rows):
                x = block[rows[(rows >= start) & (rows < start + len(block))] - start]
                for readers, reader_chunks in zip(entries, chunks, strict=True):
                    reader_chunks[fold].append(readers[fold](x))
        return [torch.cat([chunk for fold in reader_chunks for chunk in fold]) for reader_chunks in chunks]
