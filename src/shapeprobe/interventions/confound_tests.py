"""Tests of whether a site's effect is due to the concept or to a correlated variable.

Each test measures the fraction of the effect that remains with something held fixed: the associated columns; the
model's own answer, a proxy for a discrete cause that has no column; and the direction in which the output varies among
rows of one label, a proxy for a continuous one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from shapeprobe.analysis.adjusted_edits import Covariates
from shapeprobe.analysis.confounds.candidates import ConfoundCandidate
from shapeprobe.analysis.confounds.weighting import compute_balancing_weights
from shapeprobe.core.policy import Policy
from shapeprobe.interventions.effects import IntervalEstimate, PairSampling
from shapeprobe.interventions.pairs import InterchangePairs
from shapeprobe.interventions.results import EffectAdjustment
from shapeprobe.interventions.site_tests import CausalTests, measure_site_effect
from shapeprobe.runtime.outputs import ConceptOutput
from shapeprobe.shapes import FittedShape
from shapeprobe.solvers.erasure import compute_orthonormal_basis
from shapeprobe.solvers.ridge import compute_ridge_path
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis

MODEL_ANSWER = "the model's own answer"
OUTPUT_VARIATION = "the output's variation within each label"

_CLUSTERING_ITERATIONS = 10
_MIN_DISCORDANT_ROWS = 5
# A probe that retains this fraction of its response follows the label rather than what is held fixed.
_MIN_PROBE_RETAINED = 0.5
# The largest fraction of a direction's squared length that is corrected for as sampling error.
_MAX_SAMPLING_ERROR = 0.5
_MAX_PROBE_ROWS, _MAX_PROBED_CATEGORIES = 1000, 16


class AdjustedPairs(NamedTuple):
    """The pairs on which to report effects, and the tests that chose them. A test that was not run is ``None``."""

    pairs: list[InterchangePairs]
    columns: EffectAdjustment | None = None
    answer: EffectAdjustment | None = None
    #: The model's answer on each row, where the effect vanishes with it held fixed.
    answer_confound: ConfoundCandidate | None = None

    @property
    def survives(self) -> bool | None:
        """The outcome of the last test that was run; true if none was."""
        last = self.answer or self.columns
        return last.survives if last else True


def adjust_pairs(
    tests: CausalTests,
    unmatched: list[InterchangePairs],
    target: Target,
    confounds: Sequence[ConfoundCandidate],
    probe: FittedShape,
    policy: Policy,
) -> AdjustedPairs:
    """Match the sources on ``confounds``, then test what remains against the model's own answer.

    Where no effect remains, the pairs are those that show the apparent one.
    """
    pairs, columns, output = unmatched, None, unmatched[0].output
    is_used = measure_site_effect(unmatched).site_used
    if confounds:
        if (matched := tests.draw_pairs(target, output, confounds)) is None:
            names = [confound.name for confound in confounds]
            return AdjustedPairs(unmatched, EffectAdjustment(variables=names, survives=None) if is_used else None)
        if is_used:
            columns = _test_columns(tests, unmatched, matched, target, confounds, probe, policy)
            if not columns.survives:
                return AdjustedPairs(unmatched, columns)
        # A confound that opposes the concept can hide its effect from unmatched pairs.
        if (scores := measure_site_effect(matched)).expressed or is_used:
            pairs, is_used = matched, scores.site_used
    if not is_used:
        return AdjustedPairs(pairs, columns)
    answers = _cluster_answers(tests, target, output, pairs[0].sign)
    answer = _test_answer(tests, pairs, target, confounds, answers, probe, policy)
    return AdjustedPairs(pairs, columns, answer, answers if answer and answer.survives is False else None)


def _test_columns(
    tests: CausalTests,
    unmatched: list[InterchangePairs],
    matched: list[InterchangePairs],
    target: Target,
    confounds: Sequence[ConfoundCandidate],
    probe: FittedShape,
    policy: Policy,
) -> EffectAdjustment:
    """Test the effect with ``confounds`` matched. No residual confounding remains, so the threshold is halved."""
    weights, minimum = _compute_overlap_weights(tests, target, confounds), policy.min_retained_effect / 2
    retained, probe_retained = _measure_retained(tests, matched, unmatched, weights, probe)
    survives: bool | None = True
    if abs(retained.value) < minimum or retained.low < 0 < retained.high:
        disagreement = _measure_disagreement(tests, target, confounds)[1]
        is_synonym = disagreement < policy.min_answer_disagreement and probe_retained < _MIN_PROBE_RETAINED
        survives = None if is_synonym or max(retained.high, -retained.low) >= 2 * minimum else False
    return _build_adjustment([confound.name for confound in confounds], retained, probe_retained, survives)


def _test_answer(
    tests: CausalTests,
    reference: list[InterchangePairs],
    target: Target,
    confounds: Sequence[ConfoundCandidate],
    answers: ConfoundCandidate,
    probe: FittedShape,
    policy: Policy,
) -> EffectAdjustment | None:
    """Test the effect with ``answers`` matched; ``None`` if they equal the labels, so that it is not identified.

    Noise in the output makes the result a lower bound: rows whose answer is wrong lie near the decision boundary.
    """
    discordant_count, disagreement = _measure_disagreement(tests, target, [answers])
    if discordant_count < _MIN_DISCORDANT_ROWS:
        return None
    variables = [*confounds, answers]
    matched = [replace(p, sign=reference[0].sign) for p in tests.match_pairs(target, reference[0].output, variables)]
    weights = _compute_overlap_weights(tests, target, variables)
    retained, probe_retained = _measure_retained(tests, matched, reference, weights, probe)
    # Where the probe follows the answer too, the edit is smaller by the same factor, as it is under label noise.
    minimum = policy.min_retained_effect * min(max(probe_retained, _MIN_PROBE_RETAINED), 1)
    is_shown = probe_retained >= _MIN_PROBE_RETAINED and retained.high < 2 * policy.min_retained_effect
    survives: bool | None = True
    if retained.value < minimum:
        if disagreement < policy.min_answer_disagreement and not is_shown:
            return None
        survives = False if is_shown else None
    return _build_adjustment([MODEL_ANSWER], retained, probe_retained, survives)


def assess_output_variation(
    tests: CausalTests, test: InterchangePairs, target: Target, change: Tensor, probe: FittedShape, policy: Policy
) -> EffectAdjustment | None:
    """Repeat the edit ``change`` without its component along the directions in which the output varies within a label.

    A continuous cause cannot be told from the concept by the data alone. This test assumes that the two have
    orthogonal directions, so it can withhold ``used`` but never shows ``not used``. It gives ``None`` where those
    directions are the concept's own, or vary no more than the concept's does.
    """
    rows, x, logits = tests.fitting_rows, tests.fitting_activations, tests.read_unedited(test.output)
    labels = target[rows]
    covariates, responses = Covariates([], rows, labels.weights), torch.cat([x, logits[: len(rows)]], 1)
    responses = responses - labels.encoded @ covariates.estimate_coefficients(labels.encoded, responses)
    x, logits = (covariates.compute_residuals(responses) * labels.weights.sqrt()[:, None]).split(
        [x.shape[1], logits.shape[1]], 1
    )
    if not (covariance := x.T @ logits).any():
        return None
    directions = compute_orthonormal_basis(covariance)
    # Sampling error lengthens the covariance, so a plain projection would leave part of the confound in the edit.
    sampling_error = x.square().sum(1) @ (logits @ torch.linalg.pinv(directions.T @ covariance)).square()
    orthogonal = change - change @ directions / (1 - sampling_error.clamp_max(_MAX_SAMPLING_ERROR)) @ directions.T
    full_response, orthogonal_response = (
        test.sampling.estimate_mean(_compute_probe_effects(test, probe, delta)).value for delta in (change, orthogonal)
    )
    # Isotropic noise tilts the directions toward the output's weights, which removes this fraction of a real effect.
    noise_fraction = float(
        (x @ normalize(orthogonal[test.target.known]).T).square().sum(0).mean()
        / (x @ directions).square().sum(0).mean()
    )
    probe_retained = orthogonal_response / max(abs(full_response), 1e-30) * (1 if full_response > 0 else -1)
    if not (expected := probe_retained * max(1 - noise_fraction, 0)) >= policy.min_retained_effect:
        return None
    retained = test.sampling.estimate_ratio(
        test.compute_effects(test.compute_logits(orthogonal)), test.compute_effects(test.compute_logits(change))
    )
    survives = retained.value >= policy.min_retained_effect * min(expected, 1) or None
    return _build_adjustment([OUTPUT_VARIATION], retained, probe_retained, survives)


def measure_confound_shifts(
    tests: CausalTests, test: InterchangePairs, target: Target, confounds: Sequence[ConfoundCandidate], change: Tensor
) -> dict[str, float]:
    """Return how far ``change`` moves each confound's probe along with the label, in standard deviations."""
    is_known = target.known[tests.fitting_rows]
    rows, x = (values[is_known][:_MAX_PROBE_ROWS] for values in (tests.fitting_rows, tests.fitting_activations))
    labels, weights = target[rows].encoded, x.new_ones(len(rows))
    unadjusted, adjusted = (Covariates(candidates, rows, weights) for candidates in ([], confounds))
    # Remove the label-dependent part of the confounds, or their probes would decode the concept instead.
    x = x - labels @ (unadjusted.estimate_coefficients(labels, x) - adjusted.estimate_coefficients(labels, x))
    basis, is_included = WhiteningBasis.fit(x), test.target.known
    penalties = torch.logspace(-4, 2, 7, device=x.device)[:, None] / basis.variance
    label_changes = compute_orthonormal_basis((test.target.encoded[test.sources] - test.target.encoded)[is_included])
    systematic = label_changes.T @ change[is_included] @ basis.whiten / int(is_included.sum()) ** 0.5
    whitened, shifts = basis(x), {}
    for confound in confounds:
        values = _encode_confound(confound, rows).to(x)
        residuals = unadjusted.compute_residuals(values - labels @ unadjusted.estimate_coefficients(labels, values))
        coefficients, errors = compute_ridge_path(whitened, residuals, penalties)
        shift = systematic @ coefficients[errors.sum(1).argmin()].T
        shifts[confound.name] = float(shift.norm() / values.var(0).sum().sqrt().clamp_min(1e-12))
    return shifts


def _encode_confound(confound: ConfoundCandidate, rows: Tensor) -> Tensor:
    """Encode ``confound`` as ``[rows, columns]``: a standardised number, or indicators of frequent categories."""
    values = confound.values[rows.cpu().numpy()]
    if confound.is_numeric:
        return torch.from_numpy(np.nan_to_num((values - np.nanmean(confound.values)) / np.nanstd(confound.values)))[
            :, None
        ]
    categories, counts = np.unique(values, return_counts=True)
    return torch.from_numpy(values[:, None] == categories[np.argsort(-counts)[:_MAX_PROBED_CATEGORIES]])


def _cluster_answers(tests: CausalTests, target: Target, output: ConceptOutput, sign: float) -> ConfoundCandidate:
    """Return the model's answer on each row: k-means on its logits, initialised at the class means.

    The argmax would be uninformative for a model with a nearly constant prediction, and undefined for a number.
    """
    logits, labels = tests.read_unedited(output), target[tests.row_indices].to_categorical()
    logits = logits - logits.mean(1, keepdim=True) if logits.shape[1] > 1 else logits * sign
    centres = labels.compute_class_means(logits)[labels.class_counts > 0]
    for _ in range(_CLUSTERING_ITERATIONS):
        answers = torch.cdist(logits, centres).argmin(1)
        members = one_hot(answers, len(centres)).T.to(logits)
        counts = members.sum(1, keepdim=True)
        centres = torch.where(counts > 0, members @ logits / counts, centres)
    values = np.full(len(target), -1)
    values[tests.row_indices.cpu().numpy()] = answers.cpu().numpy()
    return ConfoundCandidate(MODEL_ANSWER, values)


def _measure_disagreement(
    tests: CausalTests, target: Target, variables: Sequence[ConfoundCandidate]
) -> tuple[int, float]:
    """Return the count and the balanced fraction of rows whose class differs from what ``variables`` predict.

    For a numeric label, every row counts as different.
    """
    labels = target[tests.row_indices]
    predicted = Covariates(variables, tests.row_indices, labels.weights).predict(labels.encoded)
    is_discordant = labels.known & (labels.predict_values(predicted - 0.5) != labels.values)
    return int(is_discordant.sum()), float(is_discordant.float() @ labels.weights)


def _compute_overlap_weights(tests: CausalTests, target: Target, variables: Sequence[ConfoundCandidate]) -> Tensor:
    """Return row weights under which the classes are equally frequent at each value of ``variables``.

    Any patch perturbs the output slightly. Without the weights, that would be counted toward the majority class.
    """
    labels, weights = target[tests.row_indices], torch.zeros_like(target.weights)
    overlap = 1.0 if target.numeric else compute_balancing_weights(labels, variables, tests.row_indices.cpu().numpy())
    return weights.index_put_((tests.row_indices,), labels.weights * weights.new_tensor(overlap))


def _compute_probe_effects(pairs: InterchangePairs, probe: FittedShape, change: Tensor) -> Tensor:
    x = pairs.batched.x
    return pairs.compute_effects(probe.logits(x + change).to(x), probe.logits(x).to(x)) * pairs.sign


def _measure_retained(
    tests: CausalTests,
    matched: list[InterchangePairs],
    reference: list[InterchangePairs],
    weights: Tensor,
    probe: FittedShape,
) -> tuple[IntervalEstimate, float]:
    """Return the full patch's effect on ``matched`` as a fraction of that on ``reference``, and that of ``probe``.

    ``weights`` apply to the dataset rows of ``matched``. The probe is read on held-out rows, and gives 0 without any.
    """

    def measure_fraction(
        is_selected: Callable[[InterchangePairs], bool], compute_effects: Callable[[InterchangePairs], Tensor]
    ) -> IntervalEstimate:
        unit_effects = []
        for parts, row_weights in ((matched, weights), (reference, torch.ones_like(weights))):
            parts = list(filter(is_selected, parts))
            pair_weights = [row_weights[part.batched.rows] * part.target.known for part in parts]
            if not (total := sum(part.sum() for part in pair_weights)):
                return IntervalEstimate(0.0, -1.0, 1.0)
            sampling = replace(
                PairSampling.concatenate([part.sampling for part in parts]), weights=torch.cat(pair_weights) / total
            )
            effects = torch.cat([compute_effects(part) for part in parts])
            unit_effects.append(sampling.estimate_ratio(effects, torch.cat([part.label_distances for part in parts])))
        return IntervalEstimate(*(value / (abs(unit_effects[1].value) or 1e-30) for value in unit_effects[0]))

    return (
        measure_fraction(lambda part: True, lambda part: part.compute_effects(part.full_patch_logits)),
        measure_fraction(tests.is_held_out, lambda part: _compute_probe_effects(part, probe, part.differences)).value,
    )


def _build_adjustment(
    variables: list[str], retained: IntervalEstimate, probe: float, survives: bool | None
) -> EffectAdjustment:
    return EffectAdjustment(
        variables=variables,
        retained=retained.value,
        interval=retained.interval,
        probe_retained=probe,
        survives=survives,
    )
