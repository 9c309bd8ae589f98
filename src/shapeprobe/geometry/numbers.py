"""The geometry of a numeric label: a line, a curve, a loop, a helix or a torus."""

from dataclasses import replace

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.geometry import curve, helix, line, loop, torus
from shapeprobe.geometry.path import Path, ValueAxis
from shapeprobe.geometry.placement import GeometrySample
from shapeprobe.geometry.plot_data import build_path_plot
from shapeprobe.geometry.regression import TermThresholds, ValueMeans
from shapeprobe.geometry.results import Geometry, Kind, PeriodicComponent
from shapeprobe.geometry.spectrum import SpectralContinuum
from shapeprobe.geometry.terms import add_terms, choose_spacing, merge_close_frequencies, prune_terms

#: With fewer distinct values than this, the values are treated as classes.
MIN_DISTINCT_VALUES = 8
_MAX_VALUE_COUNT, _MAX_GRID_STEPS = 2048, 2**14
# How far beyond the fitting range a value may extend the axis, in mean gaps between values.
_MAX_END_DISTANCE = 6
# A curve becomes a helix only if one periodic term explains this many times ``margin`` of the variance.
_MIN_PERIOD_MARGINS = 3


def fit_numeric_geometry(sample: GeometrySample, thresholds: TermThresholds) -> Geometry | None:
    axis = ValueAxis.from_levels(_add_range_endpoints(sample), _MAX_GRID_STEPS)
    means = _compute_value_means(sample, axis)
    if not means.whitened.shape[1]:
        return None
    path = Path(axis, choose_spacing(axis, means))
    continuum = SpectralContinuum(path, means)
    path, p = add_terms(path, means, thresholds, continuum)
    if p == 1:
        return None
    path, closed, fixed = _resolve_closure(
        prune_terms(merge_close_frequencies(path, means, thresholds), means, thresholds), means, thresholds, continuum
    )
    path, errors = loop.refine_free_frequencies(path, means, fixed)
    fit = means.fit(path.compute_features(means.values))
    variances = fit.compute_partial_variances(path.blocks) if path.turns else errors
    dims = fit.estimate_dims(thresholds)
    if closed and dims == 1:
        # An ellipse of any eccentricity is a loop.
        dims = min(2, fit.estimate_dims(replace(thresholds, margin=0)))
    fundamental = loop.find_fundamental(path, errors, variances) if closed else None
    integer_path = torus.round_turns(path, errors) if closed else None
    unconstrained, path = path, integer_path or (loop.constrain_harmonics(path, *fundamental) if fundamental else path)
    circles = _build_circles(path, unconstrained, errors, variances / fit.effects.square().sum())
    kind: Kind
    if fundamental and dims == 1 and fundamental[0] < 1.5:
        # A one-dimensional oscillation encloses no area, so it is not a loop.
        kind, description, circles, fundamental, closed = "curve", curve.describe_curve(dims, None), [], None, None
    elif fundamental:
        kind, description = "loop", loop.describe_loop(circles, dims)
    elif closed:
        kind, description = "torus", torus.describe_torus(circles, integer_path)
    elif circles:
        kind, description = "helix", helix.describe_helix(circles, path.degree == 1)
    elif dims == 1 and line.is_monotonic(fit):
        kind, description = "line", line.describe_line(path)
    else:
        kind, description = "curve", curve.describe_curve(dims, closed)
    coefficients = sample.fit_coefficients(path.compute_features(sample.fit.values))
    manifold = sample.build_manifold(path, coefficients)
    if sample.fails_held_out_test(manifold):
        return None
    periods = [circle.period for circle in circles]
    return Geometry(
        kind=kind,
        dims=dims,
        **sample.summarise_variance(path, coefficients, adjusted=True),
        line_variance=sample.measure_variance(Path(axis, degree=1), adjusted=True).value,
        p_value=p,
        description=description,
        manifold=manifold,
        periods=[max(periods)] if fundamental else periods,
        circles=circles,
        closed=closed,
        held_out=sample.rows.has_test_rows,
        picture=build_path_plot(path, fit, circles),
    )


def _add_range_endpoints(sample: GeometrySample) -> Tensor:
    """Return the distinct fitting values, plus nearby range endpoints that the split held out."""
    levels = sample.fit.values
    max_distance = _MAX_END_DISTANCE * (levels[-1] - levels[0]) / len(levels)
    nearby_values = sample.values[
        (sample.values >= levels[0] - max_distance) & (sample.values <= levels[-1] + max_distance)
    ]
    return torch.cat([levels, *(end[None] for end in nearby_values.aminmax())]).unique()


def _compute_value_means(sample: GeometrySample, axis: ValueAxis) -> ValueMeans:
    """Return per-value means. Excess values are subsampled on a grid, preserving short periods, or else binned."""
    fit, count = sample.fit, len(sample.fit.values)
    if count <= _MAX_VALUE_COUNT:
        return sample.means
    known = torch.arange(len(sample.rows.fit.x), device=fit.x.device)[fit.known]
    if axis.step:
        chosen = Random(sample.rows.seed).permutation(count)[:_MAX_VALUE_COUNT].sort().values
        level = torch.full((count,), -1).index_copy_(0, chosen, torch.arange(_MAX_VALUE_COUNT)).to(known)[fit.level]
        return ValueMeans.from_rows(sample.rows, fit.values[chosen], level[level >= 0], known[level >= 0])
    bins = torch.arange(count) * (_MAX_VALUE_COUNT // 2) // count
    values = torch.bincount(bins, fit.values) / torch.bincount(bins)
    return ValueMeans.from_rows(sample.rows, values, bins.to(known)[fit.level], known)


def _resolve_closure(
    path: Path, means: ValueMeans, thresholds: TermThresholds, continuum: SpectralContinuum
) -> tuple[Path, bool | None, int]:
    """Model the low frequencies as a closed path or a trend. Return the path, its closure and its harmonic count."""
    if integer_path := torus.fit_modular_path(path, means, thresholds):
        integer_path = prune_terms(integer_path, means, thresholds)
        return integer_path, True, len(integer_path.turns)
    periodic, bends = helix.separate_bends(path, means, continuum)
    if not periodic.degree and not bends:
        return periodic, True, 0
    closed_path, closed = loop.close_path(periodic, bends, means, thresholds)
    if closed:
        closed_path = prune_terms(closed_path, means, thresholds)
        return closed_path, True, len(set(closed_path.turns).difference(periodic.turns))
    if bends:
        periodic = add_terms(replace(periodic, degree=max(periodic.degree, 2)), means, thresholds, None)[0]
        periodic = helix.separate_bends(prune_terms(periodic, means, thresholds), means, continuum)[0]
    if periodic.turns:
        fit = means.fit(periodic.compute_features(means.values))
        if (
            fit.compute_partial_variances(periodic.blocks).max()
            < _MIN_PERIOD_MARGINS * thresholds.margin * fit.explained_variance
        ):
            periodic = replace(periodic, turns=())
    return replace(periodic, degree=max(periodic.degree, 1)), closed, 0


def _build_circles(path: Path, unconstrained: Path, errors: Tensor, fractions: Tensor) -> list[PeriodicComponent]:
    """Build the periodic components of ``path``, in descending order of variance.

    Each interval is centred on the ``unconstrained`` fit and extended to include the rounded period.
    """
    span, circles = path.axis.span, []
    for turns, fitted, error, fraction in zip(
        path.turns, unconstrained.turns, (1.96 * errors).tolist(), fractions.tolist(), strict=True
    ):
        interval = [span / max(turns, fitted + error), span / max(min(turns, fitted - error), turns / 2)]
        circles.append(PeriodicComponent(period=span / turns, interval=interval, share=fraction))
    return sorted(circles, key=lambda circle: -circle.share)
