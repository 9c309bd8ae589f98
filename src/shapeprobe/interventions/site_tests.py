"""The causal tests of one site, with their controls. Searches use only training and validation rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.analysis.adjusted_edits import Covariates
from shapeprobe.analysis.confounds.candidates import ConfoundCandidate
from shapeprobe.core.numerics import Random, compute_gram
from shapeprobe.interventions import verdict
from shapeprobe.interventions.alignment import RANKS, SubspaceSearch, draw_random_subspace
from shapeprobe.interventions.effects import IntervalEstimate, PairSampling
from shapeprobe.interventions.output_matching import check_output_width
from shapeprobe.interventions.pairs import InterchangePairs, RowSplit, has_label_variation
from shapeprobe.interventions.results import Edit, Interchange
from shapeprobe.interventions.source_matching import SourceMatching, compute_log_weights
from shapeprobe.runtime.downstream import SiteRunner
from shapeprobe.runtime.outputs import ConceptOutput
from shapeprobe.solvers.target import Target

# If the full patch raises the interchange accuracy by less than this, the search uses the graded objective.
_MIN_FLIP_RATE = 0.6
_MAX_DISTANCE_ROWS, _MAX_REFERENCE_ROWS = 200, 1000
# A row whose label the confounds predict to within this residual has no matching source.
_MIN_LABEL_RESIDUAL = 1e-4


@dataclass(frozen=True, eq=False)
class Alignment:
    """The subspace that ``align`` found, with its scores on held-out pairs whose labels differ.

    Attributes
    ----------
    subspace : Tensor
        Orthonormal columns, ``width × rank``. ``rank`` is 0 if no search was run.
    scores : Interchange
        Flip rates, graded effects and controls; the manual's page on interventions lists them.

    Examples
    --------
    >>> alignment.rank, alignment.accuracy, alignment.scores.interchange_share  # doctest: +SKIP
    """

    subspace: Tensor  # [width, rank], orthonormal
    #: An orthonormal basis of the component of ``subspace`` to which the output responds.
    responsive: Tensor
    scores: Interchange

    @property
    def rank(self) -> int:
        """The dimension of ``subspace``."""
        return self.subspace.shape[1]

    @property
    def accuracy(self) -> float:
        """The fraction of held-out pairs on which the model predicts the source's label after the interchange."""
        return self.scores.interchange_accuracy

    def __repr__(self) -> str:
        return f"Alignment({self.scores})"


class CausalTests:
    """Use inside ``site_runner.runner.freeze_weights()``. ``within`` restricts all patches to a subspace."""

    def __init__(self, site_runner: SiteRunner, split: RowSplit, seed: int, within: Tensor | None = None) -> None:
        self.seed, self.within = seed, within
        random = Random(seed, split.train.device)
        # A forward pass of a large model is expensive, so it gets fewer rows.
        batch_size, max_batch_count, max_val_count, max_test_count = (
            (768, 4, 700, 2000) if site_runner.runner.is_small else (64, 3, 96, 400)
        )
        train, val, test = (split.shuffle_rows(rows, random) for rows in (split.train, split.val, split.test))
        batch_count = max(1, min(max_batch_count, len(train) // batch_size))
        train = train[: batch_size * max_batch_count]
        self._batch_indices = [
            *train.split(2 * -(-len(train) // (2 * batch_count))),
            val[:max_val_count],
            test[:max_test_count],
        ]
        self._rows = [split.batch_rows(site_runner, rows) for rows in self._batch_indices]
        self.test = self._rows[-1].batched
        #: The dataset indices of all the rows that are run, and of those among them that are not test rows.
        self.row_indices, self.fitting_rows = torch.cat(self._batch_indices), torch.cat(self._batch_indices[:-1])

    @property
    def fitting_activations(self) -> Tensor:
        return torch.cat([rows.batched.x for rows in self._rows[:-1]])

    def read_unedited(self, output: ConceptOutput) -> Tensor:
        """Return the unedited logits of ``output`` on ``row_indices``."""
        return torch.cat([rows.batched.get_baseline_logits(output) for rows in self._rows])

    def is_held_out(self, pairs: InterchangePairs) -> bool:
        """Whether ``pairs`` are validation or test rows."""
        return pairs.rows in self._rows[-2:]

    def draw_pairs(
        self, target: Target, output: ConceptOutput, confounds: Sequence[ConfoundCandidate] = ()
    ) -> list[InterchangePairs] | None:
        """Return the training batches, validation pairs and test pairs; ``None`` if a partition has only one label.

        Sources are matched on ``confounds``.
        """
        check_output_width(self.test.get_baseline_logits(output), target)
        if confounds:
            drawn = [part for part in self.match_pairs(target, output, confounds) if has_label_variation(part.target)]
        else:
            random, within = Random(self.seed, self.test.x.device), self._patched_subspace
            parts = [(rows, target[indices]) for rows, indices in zip(self._rows, self._batch_indices, strict=True)]
            drawn = [
                replace(InterchangePairs.from_random_sources(*part, output, random), patched_subspace=within)
                for part in parts
                if has_label_variation(part[1])
            ]
        if len(drawn) < 3 or not all(map(self.is_held_out, drawn[-2:])):
            return None
        is_decreasing = (
            target.numeric and sum(pairs.source_effects.sign() @ pairs.sampling.weights for pairs in drawn) < 0
        )
        return [replace(pairs, sign=-1.0) for pairs in drawn] if is_decreasing else drawn

    def match_pairs(
        self, target: Target, output: ConceptOutput, confounds: Sequence[ConfoundCandidate]
    ) -> list[InterchangePairs]:
        """Return pairs matched on ``confounds``, for each batch with two labels. Unmatched rows are masked."""
        labels, random = target[self.row_indices], Random(self.seed, self.test.x.device)
        sizes = [len(indices) for indices in self._batch_indices]
        covariates = Covariates(confounds, self.row_indices, labels.weights)
        residuals = covariates.compute_residuals(labels.encoded).norm(dim=1)
        has_match = (residuals > _MIN_LABEL_RESIDUAL).split(sizes)
        is_fitting = torch.arange(len(labels), device=residuals.device) < len(self.fitting_rows)
        covariates = replace(covariates, weights=labels.weights * is_fitting)
        activation_offsets, output_offsets = (
            covariates.estimate_contribution(labels.encoded, values).split(sizes)
            for values in (torch.cat([self.fitting_activations, self.test.x]), self.read_unedited(output))
        )
        matched = []
        for index, (rows, indices) in enumerate(zip(self._rows, self._batch_indices, strict=True)):
            if has_label_variation(target[indices]):
                log_weights = compute_log_weights(target[indices], confounds, indices, rows.paired_rows)
                matching = SourceMatching(log_weights, activation_offsets[index], output_offsets[index])
                part, sources = target[indices].mask_labels(has_match[index]), matching.draw_sources(random)
                matched.append(InterchangePairs(rows, part, sources, output, self._patched_subspace, matching=matching))
        return matched

    @property
    def _patched_subspace(self) -> Tensor | None:
        return None if self.within is None else self._allowed_basis

    @cached_property
    def _train_activations(self) -> Tensor:
        return torch.cat([rows.batched.x for rows in self._rows[:-2]])

    @cached_property
    def _allowed_basis(self) -> Tensor | None:
        """A basis that excludes zero-variance directions, where a patch would use a dormant path; ``None`` for all."""
        if self.within is not None:
            return torch.linalg.qr(self.within).Q
        if len(self._train_activations) < 2 * self._train_activations.shape[1]:
            has_variance = self._train_activations.std(0) > 0
            return (
                None
                if has_variance.all() or not has_variance.any()
                else torch.eye(len(has_variance), device=has_variance.device)[:, has_variance]
            )
        variance, axes = torch.linalg.eigh(
            compute_gram(self._train_activations - self._train_activations.mean(0)).double()
        )
        has_variance = variance > 1e-6 * variance[-1]
        return None if has_variance.all() or not has_variance.any() else axes[:, has_variance].float()

    def search_alignment(
        self, pairs: list[InterchangePairs], rank: int | None = None, *, thorough: bool = True, arbitrary: bool = True
    ) -> Alignment:
        """Run the search and its controls. It is skipped if the site has no effect, unless ``rank`` is given."""
        scores, test, width = measure_site_effect(pairs), pairs[-1], self.test.x.shape[1]
        if not scores.site_used and rank is None:
            empty_basis = self.test.x.new_zeros(width, 0)
            return Alignment(empty_basis, empty_basis, scores)
        flip_rate = pairs[-2].compute_accuracy(pairs[-2].full_patch_logits) - pairs[-2].compute_accuracy(
            pairs[-2].baseline_logits
        )
        graded = test.target.numeric or (bool(scores.site_used) and flip_rate < _MIN_FLIP_RATE)
        random = Random(self.seed, test.sources.device)

        def create_search(control_output: ConceptOutput | None) -> SubspaceSearch:
            *train, val = (part.with_objective(graded=graded, control_output=control_output) for part in pairs[:-1])
            return SubspaceSearch(train, val, random, self._allowed_basis, thorough)

        search = create_search(None)
        full_accuracy = search.val.compute_success_rate(None)
        rank, subspaces = search.find_smallest_rank(full_accuracy, RANKS if rank is None else [rank])
        change = test.compute_change(subspaces[rank])
        logits, side_effects = self.test.evaluate_edit(test.output, change)
        # Random subspaces vary most in a low-dimensional site, where more draws are also cheapest.
        draw_count = 16 if thorough and self.test.downstream.runner.is_small else 2
        random_changes = [test.compute_change(draw_random_subspace(width, rank, random)) for _ in range(draw_count)]
        controls, effects = [test.compute_logits(other) for other in random_changes], test.compute_effects(logits)
        effect, fraction = test.sampling.estimate_mean(effects).value, _estimate_effect_fraction(test, effects)
        random_fraction = _estimate_effect_fraction(test, test.compute_effects(torch.stack(controls).mean(0)))
        scores = replace(
            scores,
            rank=rank,
            interchange_accuracy=test.compute_accuracy(logits),
            random_subspace=fmean(map(test.compute_accuracy, controls)),
            random_subspace_same_size=test.compute_accuracy(
                test.compute_logits(_match_norms(random_changes[0], change))
            ),
            interchange_effect=effect,
            interchange_share=fraction and fraction.value,
            interchange_share_interval=fraction and fraction.interval,
            random_subspace_share=random_fraction and random_fraction.value,
            by_rank={
                str(size): test.compute_accuracy(
                    logits if size == rank else test.compute_logits(test.compute_change(subspace))
                )
                for size, subspace in subspaces.items()
            },
            interchange_others_kept=side_effects.unchanged_fraction,
            interchange_others_divergence=side_effects.divergence,
            interchange_side_effect=side_effects.are_large(test.output.is_next_token),
            interchange_distance=self._measure_distance(change),
        )
        if arbitrary and (control_output := test.output.create_control()):
            control_logits = self.test.compute_logits(
                control_output,
                test.compute_change(create_search(control_output).find_smallest_rank(full_accuracy, [rank])[1][rank]),
            )
            control_effect = test.sampling.estimate_mean(
                test.compute_effects(control_logits, self.test.get_baseline_logits(control_output))
            ).value
            scores = replace(
                scores,
                arbitrary_words_effect=control_effect,
                arbitrary_words_share=fraction and control_effect / scores.full_effect,
                selectivity=effect - control_effect,
            )
        basis = search.responsive_basis
        left, singular, _ = torch.linalg.svd(basis @ (basis.T @ subspaces[rank]), full_matrices=False)
        return Alignment(subspaces[rank], left[:, singular > 0.05], scores)

    def compute_change(self, test: InterchangePairs, write: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Return the change that ``write`` makes to each test row to give it its source's label."""
        x, target = self.test.x, test.target
        return (write(x, target.to_original_units(target.values[test.sources])).to(x) - x) * target.known[:, None]

    def evaluate_edit(self, test: InterchangePairs, name: str, change: Tensor) -> Edit:
        """Score ``change``, from ``compute_change``, against a random edit of equal norm."""
        x, target = self.test.x, test.target
        original, written = (
            target.to_original_units(values) for values in (target.values, target.values[test.sources])
        )
        logits, side_effects = self.test.evaluate_edit(test.output, change)
        control = test.compute_logits(_match_norms(Random(self.seed, x.device).normal(*x.shape), change))
        effects, is_eligible = test.compute_effects(logits), target.known & ~test.matches_source(test.baseline_logits)
        effect, fraction = test.sampling.estimate_mean(effects), _estimate_effect_fraction(test, effects)
        excess = _estimate_effect_fraction(test, test.compute_effects(logits, control))
        edit = Edit(
            edit=name,
            edit_success=float(test.matches_source(logits)[is_eligible].float().mean().nan_to_num()),
            others_kept=side_effects.unchanged_fraction,
            others_divergence=side_effects.divergence,
            large_side_effect=side_effects.are_large(test.output.is_next_token),
            random_edit=float(test.matches_source(control)[is_eligible].float().mean().nan_to_num()),
            edit_effect=effect.value,
            edit_effect_interval=effect.interval,
            edit_share=fraction and fraction.value,
            edit_share_interval=fraction and fraction.interval,
            random_edit_share=fraction and excess and fraction.value - excess.value,
            # Taking the minimum keeps a random edit with a negative effect from making this edit pass.
            edit_works=fraction
            and excess
            and verdict.reaches_threshold(min(fraction, excess), verdict.MIN_EDIT_FRACTION),
            edit_size=float(change.norm(dim=1).mean() / (x - x.mean(0)).norm(dim=1).mean().clamp_min(1e-12)),
            edit_distance=self._measure_distance(change),
        )
        return _add_slopes(edit, test, written - original, logits) if target.numeric else edit

    @cached_property
    def _distance_reference(self) -> tuple[Tensor, Tensor, float]:
        """The scale of each unit, the scaled training rows, and the test rows' mean nearest-neighbour distance.

        Standard deviations have a floor, so that activating a constant unit gives a large but finite distance.
        """
        std = self._train_activations.std(0)
        scale = 1 / std.clamp_min(0.1 * std.mean().clamp_min(1e-12))
        reference = self._train_activations[:_MAX_REFERENCE_ROWS] * scale
        return scale, reference, float(torch.cdist(self.test.x[:_MAX_DISTANCE_ROWS] * scale, reference).amin(1).mean())

    def _measure_distance(self, change: Tensor) -> float:
        """Return the edited rows' mean distance to the nearest training row, relative to that of unedited rows."""
        scale, reference, baseline_distance = self._distance_reference
        edited = (self.test.x[:_MAX_DISTANCE_ROWS] + change[:_MAX_DISTANCE_ROWS]) * scale
        return float(torch.cdist(edited, reference).amin(1).mean()) / max(baseline_distance, 1e-12)


def _match_norms(change: Tensor, reference: Tensor) -> Tensor:
    return normalize(change) * reference.norm(dim=1, keepdim=True)


def _add_slopes(edit: Edit, test: InterchangePairs, written: Tensor, edited_logits: Tensor) -> Edit:
    """Add the slopes of output change on label change: under the edit, and from each row to its source."""
    edit_shift, source_shift = ((logits - test.baseline_logits)[:, 0] for logits in (edited_logits, test.source_logits))
    moments = torch.stack([written, edit_shift, source_shift])[:, test.target.known].double().cov()
    slope, natural_slope = (moments[0, 1:] / moments[0, 0]).tolist()
    correlation = float((moments[0, 1] / (moments[0, 0] * moments[1, 1]).sqrt()).nan_to_num())
    return replace(edit, correlation=correlation, slope=slope, natural_slope=natural_slope)


def _estimate_effect_fraction(test: InterchangePairs, effects: Tensor) -> IntervalEstimate | None:
    """Estimate ``effects`` as a fraction of the full patch's effect; ``None`` unless its interval is above 0."""
    full = test.compute_effects(test.full_patch_logits)
    return test.sampling.estimate_ratio(effects, full) if test.sampling.estimate_mean(full).low > 0 else None


def measure_site_effect(pairs: list[InterchangePairs]) -> Interchange:
    """Test whether the output expresses the concept and the site affects it, on all pairs: nothing is fitted."""
    sampling, test = PairSampling.concatenate([part.sampling for part in pairs]), pairs[-1]
    gaps, full = (
        torch.cat([part.source_effects for part in pairs]),
        torch.cat([part.compute_effects(part.full_patch_logits) for part in pairs]),
    )
    auroc, gap = sampling.estimate_mean((1 + gaps.sign()) / 2, verdict.CONFIDENCE), sampling.estimate_mean(gaps).value
    expressed, baseline_accuracy = verdict.is_expressed(auroc, gap), test.compute_accuracy(test.baseline_logits)
    fraction = sampling.estimate_ratio(full, gaps) if expressed else None
    return Interchange(
        rank=0,
        interchange_accuracy=baseline_accuracy,
        random_subspace=baseline_accuracy,
        no_patch=baseline_accuracy,
        full_patch=test.compute_accuracy(test.full_patch_logits),
        pairs=int(test.target.known.sum()),
        expressed=expressed,
        output_auroc=min(auroc.value, 1.0),
        gap=gap,
        site_share=fraction and fraction.value,
        site_share_interval=fraction and fraction.interval,
        site_used=fraction and verdict.reaches_threshold(fraction, verdict.MIN_SITE_FRACTION),
        full_effect=test.sampling.estimate_mean(test.compute_effects(test.full_patch_logits)).value,
    )
