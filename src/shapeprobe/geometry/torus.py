"""Torus geometry: several circles of unrelated periods, with no trend."""

from dataclasses import replace

import torch
from torch import Tensor

from shapeprobe.core.text import join_names
from shapeprobe.geometry.helix import describe_periods
from shapeprobe.geometry.path import Path
from shapeprobe.geometry.regression import TermThresholds, ValueMeans
from shapeprobe.geometry.results import PeriodicComponent, format_significant

_MIN_CIRCLE_COUNT, _ALPHA = 3, 0.01


def fit_modular_path(path: Path, means: ValueMeans, thresholds: TermThresholds) -> Path | None:
    """Return ``path`` with no trend and integer frequencies, or ``None`` if the data reject that model.

    Several circles that all close at the ends of a grid imply a cyclic grid, as in modular arithmetic, even if there
    are too few values to test the lowest frequency alone.
    """
    axis, values = path.axis, means.values
    integer_turns = {min(float(round(turns)), axis.nyquist // 1) for turns in path.turns} if axis.step else set()
    if len(integer_turns) < _MIN_CIRCLE_COUNT or path.degree > 2:
        return None
    # A frequency of one turn may have been fitted as a trend.
    closed = replace(path, degree=0, turns=tuple(sorted(integer_turns | {1.0} if path.degree else integer_turns)))
    fit, unconstrained_fit = (means.fit(variant.compute_features(values)) for variant in (closed, path))
    if unconstrained_fit.explained_variance - fit.explained_variance > max(
        thresholds.margin * fit.explained_variance, 2 * len(integer_turns) * unconstrained_fit.chance_variance
    ):
        return None
    # A small frequency error leaves a residual equal to the sinusoid times a ramp.
    ramp = 2 * axis.compute_positions(values, "even")[:, None] - 1
    drifts = (
        axis.compute_sinusoids(values, values.new_tensor([turns for turns in integer_turns if turns != axis.nyquist]))
        * ramp
    )
    gains = fit.compute_gain(drifts), fit.compute_gain(ramp[None])
    is_significant = torch.cat(
        [
            (gain.p * len(gain.p) < _ALPHA) & (gain.variance > thresholds.margin * fit.explained_variance)
            for gain in gains
        ]
    )
    return None if is_significant.any() else closed


def round_turns(path: Path, errors: Tensor) -> Path | None:
    """Return ``path`` with its frequencies rounded to integers, or ``None`` if ``errors`` do not allow that."""
    turns = errors.new_tensor(path.turns)
    if (
        not path.axis.step
        or ((turns - turns.round()).abs() > ((4 if len(turns) > 2 else 2) * errors + 0.01).clamp_max(0.4)).any()
    ):
        return None
    return replace(path, turns=tuple(turns.round().tolist()))


def describe_torus(circles: list[PeriodicComponent], integer_path: Path | None) -> str:
    start = f"on a torus: {len(circles)} circles with no trend"
    if integer_path is None:
        return f"{start}, of {describe_periods(circles)}"
    turns = join_names([f"{turns:.0f}" for turns in sorted(integer_path.turns)])
    return f"{start}, which turn {turns} times in every {format_significant(integer_path.axis.span)}"
