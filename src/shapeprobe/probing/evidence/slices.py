"""Linear probes of a concept fitted inside the slices of other columns.

Decisions (linearity, true XOR, transfer failure) use validation rows; the reported scores use test rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import fmean

import torch
from torch import Tensor

from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.core.policy import Policy
from shapeprobe.probing.evidence.scoring import HeldOutScorer
from shapeprobe.probing.results.evidence import FoldScores, Slices
from shapeprobe.shapes.contexts import cross_contexts, match_classes, relabel_target, split_by_context
from shapeprobe.shapes.frame import Frame
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.solvers.linear import fit_linear
from shapeprobe.solvers.norms import NormLimit
from shapeprobe.solvers.scores import compute_auroc, estimate_mean, find_best_threshold
from shapeprobe.solvers.target import Target

SliceKey = tuple[str, tuple[str, ...]]  # a concept, and the columns that slice it

_MIN_FAILURE_DROP = 0.15
# The median of a squared normal error, as a fraction of its mean.
_MEDIAN_TO_MEAN = 0.45


@dataclass(frozen=True, eq=False)
class _SlicePredictions:
    """The logits of every slice's probe on one set of held-out rows."""

    target: Target
    context: Target
    logits: Tensor  # [slices, rows, outputs]
    groups: Tensor

    @cached_property
    def slice_targets(self) -> list[Target]:
        return split_by_context(self.target, self.context)

    @cached_property
    def transfer_matrix(self) -> Tensor:
        """The score of each probe in each slice, ``[fitted in, tested in]``."""
        return torch.stack([part.score_rows(self.logits) @ part.weights for part in self.slice_targets], 1)

    @property
    def cosine_matrix(self) -> Tensor:
        """Cosines between the probes, measured within slices because a probe's weight on the context is arbitrary."""
        logits = self.logits[..., 0].T
        logits = (logits - self.context.compute_class_means(logits)[self.context.values])[self.context.known]
        return torch.corrcoef(logits.T).nan_to_num()

    @property
    def within_slice_score(self) -> float:
        return float(self.transfer_matrix.diagonal().mean())


def _fit_slice_probes(sample: SiteSample, key: SliceKey, tolerance: float | None) -> list[Callable[[Tensor], Tensor]]:
    """Fit one probe per slice of ``key``, with centring and scaling estimated on that slice only."""
    concept, names = key
    contexts = [cross_contexts([rows.columns[name] for name in names]) for rows in (sample.train, sample.val)]
    probes: list[Callable[[Tensor], Tensor]] = []
    for slice_index in range(len(contexts[0].classes)):
        train, val = (context.known & (context.values == slice_index) for context in contexts)
        if train.sum() < 2:
            probes.append(lambda x: x.new_zeros(len(x), sample.train.columns[concept].output_count))
            continue
        slice_sample = sample.get_or_compute(("slice", names, slice_index), partial(sample.select_rows, train, val))
        target = slice_sample.train.columns[concept]
        if tolerance is None:
            fit = slice_sample.tune_probes([target], [slice_sample.val.columns[concept]], coarse=True)[0]
        else:
            penalty = 1 / (slice_sample.basis.variance * target.known.sum().clamp_min(1))
            fit = fit_linear(slice_sample.design, [target], [penalty], tolerance=tolerance)[0]
        probes.append(Frame.from_whitened(slice_sample.basis, fit.weights))
    return probes


class SliceProbes:
    """Linear probes for every slice of each concept and context in ``keys``."""

    def __init__(
        self, scorer: HeldOutScorer, folds: FoldSamples, keys: Sequence[SliceKey], *, tolerance: float | None = None
    ) -> None:
        """With a ``tolerance``, fit standard probes with C = 1; otherwise tune the penalty on validation rows."""
        self.site, self._test, self._samples = scorer.site, scorer, folds.samples
        self._probes = [{key: _fit_slice_probes(sample, key, tolerance) for key in keys} for sample in self._samples]

    def _get_activations(self, part: str) -> list[Tensor]:
        return self._test.test_activations if part == "test" else [sample.val.x for sample in self._samples]

    def _predict_held_out(self, key: SliceKey, part: str) -> _SlicePredictions:
        rows, data = self.site.get_rows(part), self.site.dataset
        folds = zip(self._probes, self._get_activations(part), strict=True)
        logits = [torch.stack([probe(x) for probe in probes[key]]) for probes, x in folds]
        context = cross_contexts([data.columns[name][rows] for name in key[1]])
        target, x = data.columns[key[0]][rows], torch.cat(self._get_activations(part))
        if target.numeric and (limit := NormLimit.fit(x)):
            # Squared error is unbounded, so a few sink tokens would decide the R² of a probe that never saw one.
            target = target.mask_labels(x.norm(dim=1) <= limit.limit)
        return _SlicePredictions(target, context, torch.cat(logits, 1), data.groups[rows])

    def build_table(self, key: SliceKey) -> Slices:
        test = self._predict_held_out(key, "test")
        table = Slices(
            context=list(key[1]),
            slices=list(test.context.classes),
            accuracy=test.transfer_matrix.diagonal().tolist(),
            transfer=test.transfer_matrix.tolist(),
            validation_transfer=self._predict_held_out(key, "val").transfer_matrix.tolist(),
        )
        if test.target.output_count == 1:
            table = replace(table, cosine=test.cosine_matrix.tolist())
        if test.target.binary:
            aurocs = [[compute_auroc(logits, part) for part in test.slice_targets] for logits in test.logits]
            table = replace(table, transfer_flipped=(1 - test.transfer_matrix).tolist(), transfer_auroc=aurocs)
        return table

    def assess_linearity(self, key: SliceKey, linear_score: float, best_score: float, margin: float) -> Slices:
        """Test whether slicing by ``key`` makes the concept linear, given the unsliced validation scores."""
        val = self._predict_held_out(key, "val")
        is_linear = val.within_slice_score >= linear_score + max(0.75 * (best_score - linear_score), margin)
        table = replace(self.build_table(key), unfolds=is_linear)
        if val.target.numeric:
            return table
        relabelled = self._score_relabelled(key)
        is_relabelling = is_linear and relabelled["val"] >= val.within_slice_score - 1.5 * margin
        table = replace(table, relabelled_accuracy=relabelled["test"], true_relabelling=is_relabelling)
        if not (val.target.binary and val.context.binary):
            return table
        opposite = bool(val.transfer_matrix[0, 1] + val.transfer_matrix[1, 0] < 1 or val.cosine_matrix[0, 1] < -0.5)
        return replace(
            table, fold=self._score_sign_flip(key), looks_like_xor=is_linear and opposite and not is_relabelling
        )

    def _score_relabelled(self, key: SliceKey) -> dict[str, float]:
        scores: dict[str, list[float]] = {"val": [], "test": []}
        for fold in self.site.scored_folds:
            sample, rows = self._samples[fold], self.site.get_rows("test", [fold])
            test = {name: self.site.dataset.columns[name][rows] for name in (key[0], *key[1])}
            pairs = [
                (c[key[0]], cross_contexts([c[n] for n in key[1]]))
                for c in (sample.train.columns, sample.val.columns, test)
            ]
            permutations = match_classes(sample.train.z, split_by_context(*pairs[0]))
            if pairs[0][0].binary and pairs[0][1].binary:
                # The only possible relabelling is the XOR.
                permutations = permutations.new_tensor([[0, 1], [1, 0]])
            targets = [relabel_target(target, context, permutations) for target, context in pairs]
            fit = sample.tune_probes(targets[:1], targets[1:2], coarse=True)[0]
            for part, target in zip(scores, targets[1:], strict=True):
                scores[part].append(target.score(fit(sample.basis(self._get_activations(part)[fold]))))
        return {part: fmean(values) for part, values in scores.items()}

    def _score_sign_flip(self, key: SliceKey) -> FoldScores:
        scores = {}
        for name, signed in (("before", False), ("after", True)):
            projections = []
            for predictions in (self._predict_held_out(key, "val"), self._predict_held_out(key, "test")):
                axis = predictions.logits[1] - predictions.logits[0]
                projections.append(
                    (
                        axis,
                        (2 * predictions.context.encoded - 1) if signed else 1,
                        predictions.target.mask_labels(predictions.context.known),
                    )
                )
            (axis, sign, target), (test_axis, test_sign, test_target) = projections
            centre = target.weights @ axis
            threshold, direction = find_best_threshold(((axis - centre) * sign)[:, 0], target)
            scores[name] = test_target.score(direction * ((test_axis - centre) * test_sign - threshold))
        return FoldScores(**scores)

    def find_failure(self, key: SliceKey, policy: Policy) -> Slices | None:
        """Find probes that work in their own slices but fail significantly in all others, or else in the worst one.

        The hypothesis is selected on validation rows and reported only if the test rows confirm it.
        """
        val, test = self._predict_held_out(key, "val"), self._predict_held_out(key, "test")
        comparable = _find_comparable_pairs(val) & _find_comparable_pairs(test)
        pairs_by_slice = [
            comparable & (torch.arange(len(comparable), device=comparable.device) == other)
            for other in range(len(comparable))
        ]
        hypotheses = sorted(
            (pairs for pairs in pairs_by_slice if pairs.any()),
            key=lambda pairs: float(val.transfer_matrix[pairs].mean()),
        )
        for pairs in [comparable] * (len(hypotheses) > 1) + hypotheses[:1]:
            if _is_transfer_failure(val, pairs, 0.0) and _is_transfer_failure(test, pairs, policy.discovery_z):
                sources, destinations = pairs.nonzero().T
                cross_slice_score = float(test.transfer_matrix[pairs].mean())
                return replace(
                    self.build_table(key),
                    fitted_in=int(sources[0]) if len(sources) == 1 else None,
                    tested_in=int(destinations[0]) if len(destinations.unique()) == 1 else None,
                    across=cross_slice_score,
                    within=float(test.transfer_matrix.diagonal()[sources].mean()),
                    inverts=test.target.binary and cross_slice_score < test.target.baseline - _MIN_FAILURE_DROP,
                )
        return None


def _find_comparable_pairs(predictions: _SlicePredictions) -> Tensor:
    """Return a ``[fitted in, tested in]`` mask of distinct slices where the first has all classes of the second."""
    if predictions.target.classes:
        present = torch.stack([part.class_counts > 0 for part in predictions.slice_targets])
        comparable = (present[:, None] >= present[None]).all(-1) & (present.sum(1) > 1)
    else:
        comparable = torch.stack([part.known.sum() > 1 for part in predictions.slice_targets]).repeat(
            len(predictions.slice_targets), 1
        )
    return comparable.fill_diagonal_(False)


def _is_transfer_failure(predictions: _SlicePredictions, pairs: Tensor, z: float) -> bool:
    """Test whether the probes in ``pairs`` lose most of the within-slice score, by a paired test at level ``z``."""
    sources, destinations = pairs.nonzero().T
    within_scores, chance = (
        predictions.transfer_matrix.diagonal(),
        fmean(predictions.slice_targets[other].chance for other in destinations.tolist()),
    )
    within, across = (
        float(torch.minimum(within_scores[sources], within_scores[destinations]).mean()),
        float(predictions.transfer_matrix[pairs].mean()),
    )
    if within < chance + _MIN_FAILURE_DROP or within - across < max(_MIN_FAILURE_DROP, (within - chance) / 2):
        return False
    hits = torch.stack([predictions.target.score_rows(logits) for logits in predictions.logits])
    slice_index = predictions.context.values
    transferred_hits = (hits * pairs[:, slice_index]).sum(0) / pairs[:, slice_index].sum(0).clamp_min(1)
    tested = predictions.target.mask_labels(predictions.context.known & pairs.any(0)[slice_index])
    losses = hits.gather(0, slice_index[None])[0] - transferred_hits
    # The median row must also lose score; otherwise a few outliers explain the failure.
    if tested.numeric and losses[tested.known].median() < _MEDIAN_TO_MEAN * _MIN_FAILURE_DROP:
        return False
    return estimate_mean(losses, tested, predictions.groups).z > z
