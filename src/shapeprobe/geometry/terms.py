"""Forward selection and backward elimination of the terms of a numeric label's path."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from shapeprobe.geometry.path import Path, Spacing, ValueAxis
from shapeprobe.geometry.regression import MeansFit, TermGain, TermThresholds, ValueMeans
from shapeprobe.geometry.spectrum import (
    FREQUENCY_RESOLUTION,
    SpectralContinuum,
    count_frequency_tests,
    find_peaks,
    refine_frequencies,
)

_MAX_DEGREE, _MAX_CIRCLE_COUNT, _MAX_ROUND_COUNT = 40, 24, 12
_MAX_PEAK_COUNT, _MIN_FAST_TURNS = 12, 8
_TREND_BLOCK_SIZES = (1, 2, 4)
# A spacing is rejected if one position exceeds this many standard deviations, since it would dominate the test.
_MAX_POSITION_Z = 5.0


class TermCandidate(NamedTuple):
    """A significant candidate term. ``score`` is per column, which favours terms with fewer parameters."""

    score: float
    p: float
    degree: int = 0
    turns: float = 0.0
    #: A circle's variance minus the variance expected by chance.
    excess: float = 0.0


def choose_spacing(axis: ValueAxis, means: ValueMeans) -> Spacing:
    """Return even spacing, unless the log or the rank of the value gives a clearly better linear fit."""
    spacings = get_args(Spacing)
    lines = torch.stack([axis.compute_positions(means.values, spacing) for spacing in spacings])
    is_valid = ((lines - lines.mean(1, keepdim=True)) / lines.std(1, keepdim=True)).abs().amax(1) <= _MAX_POSITION_Z
    gain = means.null_fit.compute_gain(lines[..., None])
    scores = (gain.strength * gain.variance + 1e-30) * is_valid * lines.new_tensor([1.02, 1.01, 1])
    # If no linear fit is significant, the score differences are noise, so keep even spacing.
    scores[0] *= 1 if gain.p.min() < 1e-3 else 1e9
    return spacings[int(scores.argmax())]


def add_terms(
    path: Path, means: ValueMeans, thresholds: TermThresholds, continuum: SpectralContinuum | None
) -> tuple[Path, float]:
    """Extend ``path`` by forward selection. Return it with the first added term's p-value, or 1 if there is none.

    If ``continuum`` is ``None``, only trend terms are added.
    """
    fit, p = means.fit(path.compute_features(means.values)) if path.degree or path.turns else means.null_fit, 1.0
    for _ in range(_MAX_ROUND_COUNT):
        if not fit.whitened.shape[1]:
            break
        circles = _propose_circles(path, fit, thresholds) if continuum and len(path.turns) < _MAX_CIRCLE_COUNT else []
        if continuum and path.degree:
            circles = [proposal for proposal in circles if continuum.is_prominent(proposal.turns, proposal.excess)]
        trend = _propose_trend(path, fit, thresholds, circles[0].score if circles else 0)
        if trend is None and not circles:
            break
        p = (trend or circles[0]).p if p == 1 else p
        if trend:
            path = replace(path, degree=trend.degree)
        else:
            path = replace(path, turns=path.turns + _select_independent_turns(path, fit, circles))
        if continuum and (not trend or min(path.turns, default=math.inf) < path.degree + 4):
            path = refine_frequencies(path, means, 2)[0]
        fit = means.fit(path.compute_features(means.values))
    return path, p


def _is_significant(gain: TermGain, test_count: float, fit: MeansFit, thresholds: TermThresholds) -> Tensor:
    return (gain.p * test_count < thresholds.alpha) & (gain.variance >= thresholds.margin * fit.explained_variance)


def _propose_trend(path: Path, fit: MeansFit, thresholds: TermThresholds, rival_score: float) -> TermCandidate | None:
    """Propose the next block of trend columns, plus each following column that exceeds ``rival_score``."""
    # Limit the degree so that the trend cannot absorb a periodic term.
    degree_limit = int(2 * min((turns for turns in path.turns if turns > _MIN_FAST_TURNS), default=_MAX_DEGREE)) - 3
    max_degree = min(_MAX_DEGREE, len(fit.span) // 3, path.degree + fit.degrees_of_freedom // 3, degree_limit)
    if max_degree <= path.degree:
        return None
    basis = torch.linalg.qr(
        fit.residualise_columns(path.compute_trend_basis(fit.means.values, max_degree)[:, path.degree :])
    ).Q
    proposals = []
    for size in sorted({min(size, basis.shape[1]) for size in _TREND_BLOCK_SIZES}):
        gain = fit.compute_orthonormal_gain(basis[None, :, :size])
        if _is_significant(gain, 2 * len(_TREND_BLOCK_SIZES), fit, thresholds):
            proposals.append(
                TermCandidate(
                    float(gain.strength * gain.variance) / size, float(gain.p) * 2 * len(_TREND_BLOCK_SIZES), size
                )
            )
    if not proposals or max(proposals).score < rival_score:
        return None
    best, column_gains = max(proposals), fit.compute_orthonormal_gain(basis.T[..., None])
    further = (
        _is_significant(column_gains, 1, fit, thresholds)
        & (column_gains.strength * column_gains.variance > rival_score)
    )[best.degree :]
    return best._replace(degree=path.degree + best.degree + int(further.long().cumprod(0).sum()))


def _propose_circles(path: Path, fit: MeansFit, thresholds: TermThresholds) -> list[TermCandidate]:
    """Return the significant periodic terms, in descending order of score."""
    axis, values = path.axis, fit.means.values
    turns, test_count = find_peaks(axis, fit, _MAX_PEAK_COUNT), 2 * count_frequency_tests(axis, values)
    turns = turns[((turns[:, None] - turns.new_tensor(path.turns)).abs() > FREQUENCY_RESOLUTION).all(1)]
    candidates = [(turns, axis.compute_sinusoids(values, turns))] if len(turns) else []
    if axis.step and axis.nyquist - max(path.turns, default=0) > FREQUENCY_RESOLUTION:
        alternating = values.new_tensor([axis.nyquist])
        candidates.append((alternating, axis.compute_sinusoids(values, alternating)[..., :1]))
    proposals = []
    for candidate_turns, columns in candidates:
        gain = fit.compute_gain(columns)
        scores = gain.strength * gain.variance / columns.shape[2]
        excess = gain.variance - fit.chance_variance * columns.shape[2]
        table = torch.stack([scores, gain.p * test_count, candidate_turns, excess], 1)[
            _is_significant(gain, test_count, fit, thresholds)
        ]
        proposals += [TermCandidate(row[0], row[1], 0, *row[2:]) for row in table.tolist()]
    return sorted(proposals, reverse=True)


def _select_independent_turns(path: Path, fit: MeansFit, proposals: list[TermCandidate]) -> tuple[float, ...]:
    """Return the best candidate's frequency and, to save rounds, others that are nearly orthogonal to each other."""
    turns = [proposal.turns for proposal in proposals if proposal.score > 0.05 * proposals[0].score][
        : max(1, fit.degrees_of_freedom // 16)
    ]
    columns = fit.residualise_columns(
        path.axis.compute_sinusoids(fit.means.values, fit.means.values.new_tensor(turns))
    ).transpose(0, 1)
    columns = (columns / columns.norm(dim=(0, 2), keepdim=True)).flatten(1)
    overlaps = (columns.T @ columns).square().view(len(turns), 2, len(turns), 2).sum((1, 3))
    selected = [0]
    for i in range(1, len(turns)):
        if turns[i] > path.degree / 2 + 3 and all(
            overlaps[i, j] < 0.03 and abs(turns[i] - turns[j]) > 3 for j in selected
        ):
            selected.append(i)
    return tuple(turns[i] for i in selected)


def merge_close_frequencies(path: Path, means: ValueMeans, thresholds: TermThresholds) -> Path:
    """Replace two adjacent frequencies by their midpoint if the fit is not significantly worse."""
    for lower, higher in pairwise(sorted(path.turns)):
        if higher - lower < 0.9 and {lower, higher} <= set(path.turns) and lower > 2:
            others = tuple(turns for turns in path.turns if turns not in (lower, higher))
            merged = replace(path, turns=(*others, min((lower + higher) / 2, path.axis.nyquist - 0.5)))
            fit = means.fit(merged.compute_features(means.values))
            gain = fit.compute_gain(path.axis.compute_sinusoids(means.values, means.values.new_tensor([lower, higher])))
            if not _is_significant(gain, 1, fit, thresholds).any():
                path = merged
    return path


def prune_terms(path: Path, means: ValueMeans, thresholds: TermThresholds) -> Path:
    """Remove, weakest first, each circle or last trend column that is redundant given the other terms."""
    while path.degree + len(path.turns) > 1:
        features = path.compute_features(means.values)
        fit, blocks = means.fit(features), path.blocks + [[path.degree - 1]] * bool(path.degree)
        variances, p = fit.compute_partial_variances(blocks), fit.compute_partial_p(blocks)
        for i in variances.argsort().tolist():
            if variances[i] < thresholds.margin * fit.explained_variance / 2:
                break
            others = [column for column in range(features.shape[1]) if column not in blocks[i]]
            # The partial test misses some terms that the forward test detects, so require both to fail.
            if (
                p[i] > thresholds.alpha
                and means.fit(features[:, others]).compute_gain(features[None, :, blocks[i]]).p > thresholds.alpha
            ):
                break
        else:
            return path
        if i == len(path.turns):
            path = replace(path, degree=path.degree - 1)
        else:
            path = replace(path, turns=path.turns[:i] + path.turns[i + 1 :])
    return path
