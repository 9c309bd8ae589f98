"""Rows paired with sources of a different label, and the effect of a change on the output for those labels."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random
from shapeprobe.data.splits import Fold
from shapeprobe.interventions.effects import PairSampling
from shapeprobe.interventions.source_matching import SourceMatching
from shapeprobe.runtime.downstream import BatchedRows, SiteRunner
from shapeprobe.runtime.outputs import ConceptOutput
from shapeprobe.solvers.target import Target

# A graded search rescales the logits so that the full patch has this mean effect.
_GRADED_LOGIT_SCALE = 8.0


@dataclass(frozen=True, eq=False)
class GroupedRows:
    """Batched rows with their groups. ``paired_rows`` is the batch index of each row's minimal pair, or its own."""

    batched: BatchedRows
    groups: Tensor
    paired_rows: Tensor


@dataclass(frozen=True, eq=False)
class RowSplit:
    """The row indices of each partition, and each row's group and paired row (itself, if it is unpaired)."""

    train: Tensor
    val: Tensor
    test: Tensor
    groups: Tensor
    paired_rows: Tensor

    @classmethod
    def from_fold(
        cls, fold: Fold, groups: NDArray[np.int64], pairs: NDArray[np.int64] | None, device: torch.device
    ) -> "RowSplit":
        paired_rows = np.arange(len(groups))
        if pairs is not None:
            paired_rows[pairs] = pairs[:, ::-1]
        return cls(
            *(torch.tensor(rows, device=device) for rows in (fold.train, fold.val, fold.test, groups, paired_rows))
        )

    def shuffle_rows(self, rows: Tensor, random: Random) -> Tensor:
        """Shuffle ``rows`` with pairs adjacent and unpaired rows last, so an even split index separates no pair."""
        pair = rows.minimum(self.paired_rows[rows]).unique(return_inverse=True)[1]
        is_unpaired = pair.bincount()[pair] < 2
        return rows[(random.permutation(len(rows))[pair] + len(rows) * is_unpaired).argsort(stable=True)]

    def batch_rows(self, site_runner: SiteRunner, rows: Tensor) -> GroupedRows:
        indices = torch.arange(len(rows), device=rows.device)
        is_paired = self.paired_rows[rows][:, None] == rows
        paired_rows = torch.where(is_paired.any(1), is_paired.int().argmax(1), indices)
        return GroupedRows(site_runner.batch_rows(rows.tolist()), self.groups[rows], paired_rows)


def _draw_other_class_rows(target: Target, random: Random) -> Tensor:
    # Sorted by label, the rows of other classes are all those outside one contiguous range.
    order = target.values.masked_fill(~target.known, len(target.classes)).argsort(stable=True)
    counts = target.class_counts
    starts, class_sizes = (counts.cumsum(0) - counts)[target.values], counts[target.values]
    draws = (random.uniform(len(target)) * (counts.sum() - class_sizes)).long().minimum(counts.sum() - class_sizes - 1)
    return order[draws + class_sizes * (draws >= starts)]


def has_label_variation(target: Target) -> bool:
    return len(target.values[target.known].unique()) > 1


@dataclass(frozen=True, eq=False)
class InterchangePairs:
    """Rows with the index of each one's source. Only pairs where ``target.known`` is true are scored."""

    rows: GroupedRows
    target: Target
    sources: Tensor
    output: ConceptOutput
    #: Orthonormal columns. If set, the full patch is restricted to their span.
    patched_subspace: Tensor | None = None
    #: −1 if the output decreases as a numeric label increases.
    sign: float = 1.0
    #: If true, the search targets half of the full patch's effect on each pair, instead of a changed prediction.
    graded: bool = False
    #: If set, the search optimises this output's change in place of the change in ``output``.
    control_output: ConceptOutput | None = None
    #: How the sources were matched on the label's confounds, if it has any.
    matching: SourceMatching | None = None

    @classmethod
    def from_random_sources(
        cls, rows: GroupedRows, target: Target, output: ConceptOutput, random: Random
    ) -> "InterchangePairs":
        """Use each row's paired row as its source if their labels differ, or else a random row of another label."""
        if not has_label_variation(target):
            raise InputError(f"interchange needs rows with two values of {target.name} on each side of the split")
        ranks = target.values.unique(return_inverse=True)[1] if target.numeric else target.values
        classes = target.classes or tuple(map(str, range(int(ranks.max()) + 1)))
        random_sources = _draw_other_class_rows(Target(target.name, ranks, target.known, classes), random)
        is_paired = target.known[rows.paired_rows] & (target.values[rows.paired_rows] != target.values)
        return cls(rows, target, torch.where(is_paired, rows.paired_rows, random_sources), output)

    def redraw_sources(self, random: Random) -> "InterchangePairs":
        if self.matching:
            return replace(self, sources=self.matching.draw_sources(random))
        return replace(
            self, sources=InterchangePairs.from_random_sources(self.rows, self.target, self.output, random).sources
        )

    @property
    def batched(self) -> BatchedRows:
        return self.rows.batched

    @cached_property
    def differences(self) -> Tensor:
        """Source minus row activations, ``[rows, width]``, corrected for inexact matching of the confounds."""
        x = self.batched.x - self.matching.activation_offsets if self.matching else self.batched.x
        return x[self.sources] - x

    @property
    def source_logits(self) -> Tensor:
        """Each source's unedited logits, corrected for inexact matching of the confounds."""
        if not self.matching:
            return self.baseline_logits[self.sources]
        return (self.baseline_logits - self.matching.output_offsets)[self.sources] + self.matching.output_offsets

    @property
    def label_distances(self) -> Tensor:
        """The distance between row and source labels: 1 for classes, or the absolute standardised difference."""
        return (self.target.encoded[self.sources] - self.target.encoded).abs().amax(1)

    def compute_change(self, subspace: Tensor | None) -> Tensor:
        """Return ``differences`` projected onto ``subspace``, or unprojected if it is ``None``."""
        return self.differences if subspace is None else self.differences @ subspace @ subspace.T

    @cached_property
    def sampling(self) -> PairSampling:
        known, groups = self.target.known, self.rows.groups
        return PairSampling(known / known.sum(), groups, groups[self.sources])

    @cached_property
    def source_target(self) -> Target:
        """The target of the search: the source's class, or for a numeric label whether the source's is greater."""
        target, source_values = self.target, self.target.values[self.sources]
        values = (source_values > target.values).long() if target.numeric else source_values
        return Target(target.name, values, target.known, target.classes or ("less", "more"), balanced=False)

    @property
    def baseline_logits(self) -> Tensor:
        return self.batched.get_baseline_logits(self.output)

    @cached_property
    def full_patch_logits(self) -> Tensor:
        return self.compute_logits(self.compute_change(self.patched_subspace))

    def compute_logits(self, change: Tensor) -> Tensor:
        return self.batched.compute_logits(self.output, change)

    def compute_effects(self, logits: Tensor, baseline: Tensor | None = None) -> Tensor:
        """Return each pair's change in log odds toward the source's class, or in a numeric output toward its label."""
        signs = (self.target.encoded[self.sources] - self.target.encoded).sign() * self.sign
        return ((logits - (self.baseline_logits if baseline is None else baseline)) * signs).sum(1)

    @property
    def source_effects(self) -> Tensor:
        """Each pair's effect of replacing the entire input by its source."""
        return self.compute_effects(self.source_logits)

    def matches_source(self, logits: Tensor) -> Tensor:
        """Whether ``logits`` predict the source's class, or for a number are nearer its output than the baseline."""
        if self.target.numeric:
            return ((logits - self.source_logits).abs() < (logits - self.baseline_logits).abs())[:, 0]
        return self.source_target.predict_values(logits) == self.source_target.values

    def compute_accuracy(self, logits: Tensor) -> float:
        return float(self.matches_source(logits)[self.target.known].float().mean())

    def to_search_logits(self, logits: Tensor) -> Tensor:
        """Convert ``logits`` to scores that predict ``source_target`` when the interchange succeeds."""
        if not self.graded:
            return logits
        mean_effect = (self.compute_effects(self.full_patch_logits).abs() @ self.sampling.weights).clamp_min(1e-12)
        midpoint = (self.baseline_logits + self.full_patch_logits) / 2
        return (logits - midpoint) * (self.sign * _GRADED_LOGIT_SCALE / mean_effect)

    def compute_search_logits(self, change: Tensor) -> Tensor:
        if self.control_output is None:
            return self.to_search_logits(self.compute_logits(change))
        return self.to_search_logits(
            self.baseline_logits
            + self.batched.compute_logits(self.control_output, change)
            - self.batched.get_baseline_logits(self.control_output)
        )

    def compute_success_rate(self, subspace: Tensor | None) -> float:
        """Return the fraction of pairs on which patching ``subspace`` succeeds. ``None`` means the full patch."""
        if subspace is None:
            return self.source_target.score(self.to_search_logits(self.full_patch_logits))
        return self.source_target.score(self.compute_search_logits(self.compute_change(subspace)))

    def with_objective(self, *, graded: bool, control_output: ConceptOutput | None = None) -> "InterchangePairs":
        """Return a copy with another search objective, which reuses the cached full patch."""
        other = replace(self, graded=graded, control_output=control_output)
        cached_names = {"full_patch_logits", "differences"} & vars(self).keys()
        vars(other).update({name: vars(self)[name] for name in cached_names})
        return other
