"""Loop geometry: a closed path of one period and its harmonics.

Closure requires two tests: one must find no gap between the ends, and the other must reject a wide gap.
"""

import math
from dataclasses import replace

import torch
from scipy.special import chndtr, stdtrit
from torch import Tensor

from shapeprobe.core.text import format_count
from shapeprobe.geometry.distances import ClassGram, compute_squared_distances
from shapeprobe.geometry.path import Path
from shapeprobe.geometry.regression import MeansFit, TermThresholds, ValueMeans
from shapeprobe.geometry.results import PeriodicComponent, format_significant
from shapeprobe.geometry.spectrum import FREQUENCY_RESOLUTION, refine_frequencies

#: As fractions of a turn: the largest negligible gap, and the gap that must be rejected.
SMALL_GAP, WIDE_GAP = 1 / 36, 1 / 8
_ALPHA, _CRITICAL_Z = 0.005, 2.6
# Multiples up to this are always harmonics; a higher one must continue the series or have a low variance ratio.
_MAX_LOW_HARMONIC, _MAX_HARMONIC_RATIO = 4, 0.25


def close_path(
    path: Path, bends: tuple[float, ...], means: ValueMeans, thresholds: TermThresholds
) -> tuple[Path, bool | None]:
    """Refit the trend and its ``bends`` as one closed path, together with the periodic terms of ``path``.

    Return the path and ``True`` if it closes, ``False`` if its ends are significantly apart, or ``None`` if undecided.
    """
    if path.axis.stretch > 1.5 or (path.degree < 2 and not bends):
        return path, False
    max_trend_turns = max([(path.degree - 1) / 2, *bends])
    closed, verdict = _close_at_frequency(1.0, max_trend_turns, path, means, thresholds)
    if not verdict and bends and min(bends) > 1.01:
        # The values may span more than one period.
        longer_path, overlaps = _close_at_frequency(min(bends), max_trend_turns, path, means, thresholds)
        if overlaps and _is_periodic(longer_path, math.ceil(2 * max_trend_turns) + 2, means, thresholds):
            return longer_path, True
    return closed, verdict


def _is_periodic(closed: Path, degree: int, means: ValueMeans, thresholds: TermThresholds) -> bool:
    """Return whether a trend of ``degree`` adds nothing to ``closed``, so that successive periods coincide."""
    fit = means.fit(closed.compute_features(means.values))
    gain = fit.compute_gain(replace(closed, spacing="even").compute_trend_basis(means.values, degree)[None])
    return not (gain.p < _ALPHA and gain.variance > thresholds.margin * fit.explained_variance)


def _close_at_frequency(
    base: float, max_trend_turns: float, path: Path, means: ValueMeans, thresholds: TermThresholds
) -> tuple[Path, bool | None]:
    max_harmonic = min(math.ceil(max_trend_turns / base) + 3, (len(means.values) - 2 * len(path.turns)) // 4)
    series = [
        base * k
        for k in range(1, max_harmonic + 1)
        if all(abs(base * k - turns) > FREQUENCY_RESOLUTION for turns in path.turns)
    ]
    if not series:
        return path, False
    # Given the harmonics, a linear term is equivalent to a step at the wrap-around point.
    with_step = replace(path, spacing="even", degree=1, turns=(*series, *path.turns))
    fit = means.fit(with_step.compute_features(means.values))
    variances, p = fit.compute_partial_variances(with_step.blocks), fit.compute_partial_p(with_step.blocks)
    is_large = (variances > 3 * 2 * fit.chance_variance) & (variances > thresholds.margin * fit.explained_variance)
    selected = [turns for i, turns in enumerate(series) if i == 0 or p[i] < thresholds.alpha or is_large[i]]
    closed = replace(with_step, degree=0, turns=(*selected, *path.turns))
    fit = means.fit(closed.compute_features(means.values))
    ramp = (means.values - path.axis.low)[:, None] * (base / path.axis.span)
    multiples = means.values.new_tensor(selected).div(base).repeat_interleave(2)
    return closed, _test_closure(fit, ramp, multiples)


def _test_closure(fit: MeansFit, ramp: Tensor, multiples: Tensor) -> bool | None:
    """Test for a gap between the ends. ``multiples`` is the harmonic number of each leading column of ``fit``."""
    step, gain = fit.residualise_columns(ramp)[:, 0], fit.compute_gain(ramp[None])
    size, inverse = float(step.square().sum()), fit.inverse[: len(multiples)]

    def compute_chord(gap: float, squares: Tensor) -> float:
        """Return the mean squared distance between loop points that are ``gap`` of a turn apart."""
        return float((1 - (2 * math.pi * gap * multiples).cos()) @ squares)

    jump = float(gain.variance) / size
    if gain.p < _ALPHA and jump > compute_chord(SMALL_GAP, (inverse @ fit.effects).square().sum(1)):
        return False
    # The remaining tests whiten the noise and use only the directions that span the loop.
    rank = fit.best_component_count
    y = fit.means.whitened[:, :rank]
    residual = y - fit.span @ (fit.span.T @ y)
    cholesky = torch.linalg.cholesky(
        residual.T @ residual / fit.degrees_of_freedom + 1e-12 * torch.eye(rank, dtype=y.dtype)
    )
    loadings = torch.linalg.solve_triangular(cholesky.T, inverse @ (fit.span.T @ y), upper=True, left=False)
    squares = loadings.square().sum(1) * (1 - (rank + 1) / fit.degrees_of_freedom) - rank * inverse.square().sum(1)
    _, singular_values, directions = torch.linalg.svd(loadings, full_matrices=False)
    directions = directions[: max(1, int((singular_values > 0.1 * singular_values[0]).sum()))]
    gap_vector = (
        torch.linalg.solve_triangular(cholesky.T, (step @ residual)[None], upper=True, left=False)[0] @ directions.T
    )
    # The fitted directions capture only a fraction of the true ones, and so of a gap.
    signal_fraction = float(squares.sum() / loadings.square().sum())
    expected = max(compute_chord(WIDE_GAP, squares) * size * signal_fraction, 0)
    observed = float(gap_vector.square().sum()) / size
    # The ends of an arc separate along the tangent, so a test in that direction detects a smaller gap.
    tangent = 2 * math.pi * multiples[1::2] @ loadings[1::2] @ directions.T
    z = float(gap_vector @ tangent / tangent.norm()) / size**0.5
    unit = float(tangent.norm()) * size**0.5 * max(signal_fraction, 1e-9)
    if abs(z) > max(_CRITICAL_Z, SMALL_GAP * unit):
        return False
    passes_tangent_test = squares[:2].sum() > 0.8 * squares.sum() and abs(z) + _CRITICAL_Z < WIDE_GAP * unit
    return (
        True
        if passes_tangent_test or observed < expected / 2 - 200 or chndtr(observed, len(gap_vector), expected) < _ALPHA
        else None
    )


def find_fundamental(path: Path, errors: Tensor, variances: Tensor) -> tuple[float, list[int]] | None:
    """Return the fundamental frequency and each circle's harmonic number, or ``None`` if they are unrelated."""
    axis, base_index = path.axis, min(range(len(path.turns)), key=path.turns.__getitem__)
    base, multiples = path.turns[base_index], []
    for i, turns in enumerate(path.turns):
        # On a grid, a high harmonic aliases to a lower frequency.
        options = range(1, max(_MAX_LOW_HARMONIC, round(turns / base)) + 1)
        tolerances = {k: min(0.5, 0.05 + 0.01 * k + 3 * math.hypot(errors[i], k * errors[base_index])) for k in options}
        k = next((k for k in options if abs(axis.fold_frequency(k * base) - turns) < tolerances[k]), None)
        if k is None:
            return None
        multiples.append(k)
    for k, ratio in zip(multiples, (variances / variances[base_index]).tolist(), strict=True):
        if k > _MAX_LOW_HARMONIC and ratio > (1.0 if {k - 1, k - 2} <= set(multiples) else _MAX_HARMONIC_RATIO):
            return None
    return base, multiples


def constrain_harmonics(path: Path, base: float, multiples: list[int]) -> Path:
    """Return ``path`` with its frequencies set to exact ``multiples`` of ``base``, so that it closes exactly."""
    axis = path.axis
    turns = [
        t if t == axis.nyquist else axis.fold_frequency(base * k) for t, k in zip(path.turns, multiples, strict=True)
    ]
    return replace(path, turns=tuple(turns))


def refine_free_frequencies(path: Path, means: ValueMeans, fixed: int) -> tuple[Path, Tensor]:
    """Return the refined path and its frequency errors. The first ``fixed`` frequencies are not changed."""
    free, errors = refine_frequencies(path, means, 1 if fixed == len(path.turns) else 3)
    return replace(path, turns=path.turns[:fixed] + free.turns[fixed:]), errors


def check_class_closure(gram: ClassGram, path: Tensor) -> bool | None:
    """Return whether the classes along ``path`` form a closed loop, or ``None`` if undecided.

    The closing edge must not be an outlier among the edges, and must be significantly too short for a missing class
    (with many classes, for a wide gap). With uneven edges the limit grows, up to the distance across three edges.
    """
    count, squares = len(path), (gram.distances, compute_squared_distances(gram.draws))
    lengths, bootstrap_lengths = (square[..., path[:, None], path].clamp_min(0).sqrt() for square in squares)
    steps, gap = lengths.diagonal(1), lengths[0, -1]
    # Grubbs' test, since the gap was chosen as the longest step of the tour.
    critical = float(stdtrit(count - 2, 1 - 0.01 / count)) * math.sqrt(count / (count - 1))
    if gap > steps.mean() + critical * max(steps.std(), 0.04 * steps.mean()):
        return False
    step_std = (steps.var() - 4 * bootstrap_lengths.diagonal(1, 1, 2).var(0).mean()).clamp_min(0).sqrt()
    wide_gap_steps = max(2, int(WIDE_GAP * count))
    wide_gap_length = lengths.diagonal(wide_gap_steps).mean()
    three_step_length = lengths.diagonal(min(3, count // 2)).mean()
    limit = max(0.95 * wide_gap_length, min(three_step_length, steps.mean() + critical * step_std))
    error = _CRITICAL_Z * (bootstrap_lengths[:, 0, -1] - bootstrap_lengths.diagonal(wide_gap_steps, 1, 2).mean(1)).std()
    return True if gap + error < limit else False if gap - error > limit else None


def describe_loop(circles: list[PeriodicComponent], dims: int) -> str:
    harmonics = len(circles) - 1
    suffix = f", with {format_count(harmonics, 'harmonic')}" if harmonics else ""
    period = format_significant(max(circle.period for circle in circles))
    return f"{'round a loop' if dims > 1 else 'to and fro, on a flat loop'} of period {period}{suffix}"
