"""Helix geometry: a trend plus one or more periodic components."""

from dataclasses import replace

from shapeprobe.core.text import format_count, join_names
from shapeprobe.geometry.path import Path
from shapeprobe.geometry.regression import ValueMeans
from shapeprobe.geometry.results import PeriodicComponent, format_significant
from shapeprobe.geometry.spectrum import SpectralContinuum

# A periodic component's frequency must exceed the trend's highest frequency by this many turns.
_MIN_TURN_SEPARATION = 1.45
_MAX_LISTED_PERIODS = 8


def separate_bends(path: Path, means: ValueMeans, continuum: SpectralContinuum) -> tuple[Path, tuple[float, ...]]:
    """Return ``path`` with only its true periodic terms, and the frequencies that are only trend curvature."""
    stretch = path.axis.stretch
    if not path.turns or (not path.degree and min(path.turns) > _MIN_TURN_SEPARATION * stretch):
        return path, ()
    fit = means.fit(path.compute_features(means.values))
    excesses = [
        float(v) - fit.chance_variance * len(b)
        for v, b in zip(fit.compute_partial_variances(path.blocks), path.blocks, strict=True)
    ]
    max_trend_turns, bends = max(path.degree - 1, 0) / 2, []
    for turns, excess in sorted(zip(path.turns, excesses, strict=True)):
        is_low_frequency = turns / stretch < max_trend_turns + _MIN_TURN_SEPARATION and turns != path.axis.nyquist
        if is_low_frequency or not continuum.is_prominent(turns, excess):
            bends.append(turns)
            max_trend_turns = max(max_trend_turns, turns / stretch) if is_low_frequency else max_trend_turns
    return replace(path, turns=tuple(turns for turns in path.turns if turns not in bends)), tuple(bends)


def describe_periods(circles: list[PeriodicComponent]) -> str:
    """Describe the strongest periods of ``circles``, longest period first."""
    periods = [
        circle.period
        for circle in circles[:_MAX_LISTED_PERIODS]
        if circle.share > circles[0].share / 3 or len(circles) < 5
    ]
    formatted = [format_significant(period) for period in sorted(periods, reverse=True)]
    suffix = f" (and {format_count(len(circles) - len(periods), 'weaker one')})" * (len(circles) > len(periods))
    return f"period{'s' * (len(periods) > 1)} {join_names(formatted)}{suffix}"


def describe_helix(circles: list[PeriodicComponent], is_linear: bool) -> str:
    return f"on a helix: along {'a line' if is_linear else 'an open curve'}, with {describe_periods(circles)} about it"
