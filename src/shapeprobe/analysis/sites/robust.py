"""Limit the influence of high-norm rows and extreme labels. Rescalings are selected on validation rows."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray

from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site
from shapeprobe.solvers.norms import NormLimit
from shapeprobe.solvers.target import Target

# Excess kurtosis and skewness above which the log scale is tried; an exponential variable has 6 and 2.
_MIN_EXCESS_KURTOSIS, _MIN_SKEWNESS = 5.0, 1.5
# A value is an outlier if it lies outside the central 98% range by this many times that range's width.
_OUTLIER_RANGE_FACTOR = 5.0
_MAX_SHORTENED_FRACTION = 0.05
_BOUNDED_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 100.0))


def preprocess_site(site: Site) -> tuple[Site, FoldSamples]:
    """Return ``site`` and its folds, with row norms limited and skewed labels rescaled where that helps."""
    site = _mask_outliers(site)
    folds = build_folds(site)
    if limit := NormLimit.fit(site.take_rows(site.get_rows("train", [0]))):
        shortened, policy = replace(site, norm_limit=limit), site.dataset.policy
        gain = _compute_linear_loss(site, folds) - _compute_linear_loss(site, shortened_folds := build_folds(shortened))
        # Many high-norm rows form a subpopulation whose shapes norm limiting would distort.
        is_small_fraction = shortened.shortened_row_count <= _MAX_SHORTENED_FRACTION * site.dataset.activations.rows
        if gain > (-policy.trivial_loss if is_small_fraction else policy.margin):
            site, folds = shortened, shortened_folds
    if rescaled := _choose_scales(site, folds):
        site = site.with_columns(rescaled)
        folds = build_folds(site)
    return site, folds


def _compute_linear_loss(site: Site, folds: FoldSamples) -> float:
    sample, names = folds.sample(0), site.dataset.concepts
    pairs = zip((sample.val.columns[name] for name in names), sample.get_linear_probes(names), strict=True)
    return fmean(float(target.compute_calibrated_losses(fit(sample.val.z)) @ target.weights) for target, fit in pairs)


def _get_numeric_values(site: Site) -> dict[str, NDArray[np.float64]]:
    """Return each numeric concept's values in original units, with NaN where missing."""
    data = site.dataset
    columns = (data.labels.columns[name] for name in data.concepts if data.columns[name].numeric)
    return {column.name: np.where(column.known, column.values, np.nan) for column in columns}


def _standardise_target(
    site: Site,
    name: str,
    numbers: NDArray[np.float64],
    log_unit: float | None = None,
    logit_bounds: tuple[float, float] | None = None,
) -> Target:
    """Standardise ``numbers`` on the linear, log or logit scale, and mark that scale's outliers as missing."""
    values = numbers if log_unit is None else np.arcsinh(numbers / log_unit)
    if logit_bounds is not None:
        values = np.log(np.maximum(numbers - logit_bounds[0], 1e-300) / np.maximum(logit_bounds[1] - numbers, 1e-15))
    fitting = site.dataset.split.folds[0].fitting
    low, high = np.nanquantile(values[fitting], [0.01, 0.99], method="nearest")
    if high > low:
        values = np.where(
            np.abs(values - (low + high) / 2) > (_OUTLIER_RANGE_FACTOR + 0.5) * (high - low), np.nan, values
        )
    centre, scale = float(np.nanmean(values[fitting])), float(np.nanstd(values[fitting])) or 1.0
    scaled = torch.from_numpy((values - centre) / scale).float().to(site.dataset.device)
    return Target(
        name,
        scaled.nan_to_num(),
        ~scaled.isnan(),
        centre=centre,
        scale=scale,
        log_unit=log_unit,
        logit_bounds=logit_bounds,
    )


def _mask_outliers(site: Site) -> Site:
    targets = {name: _standardise_target(site, name, numbers) for name, numbers in _get_numeric_values(site).items()}
    return site.with_columns({n: t for n, t in targets.items() if not t.known.equal(site.dataset.columns[n].known)})


def _choose_scales(site: Site, folds: FoldSamples) -> dict[str, Target]:
    """Return a log- or logit-scaled target for each numeric concept whose linear probe improves on that scale."""
    chosen = {}
    for name, numbers in _get_numeric_values(site).items():
        current = site.dataset.columns[name][site.get_rows("train", [0])]
        values, fitting = current.values[current.known], numbers[site.dataset.split.folds[0].fitting]
        # Each alternative, with the gain in R² that it needs.
        alternatives = []
        if values.pow(4).mean() - 3 >= _MIN_EXCESS_KURTOSIS or values.pow(3).mean().abs() >= _MIN_SKEWNESS:
            # On a tie, prefer the scale with lighter tails.
            alternatives.append((_standardise_target(site, name, numbers, _choose_log_unit(fitting)), 0.0))
        if bounds := _find_logit_bounds(numbers):
            alternatives.append(
                (_standardise_target(site, name, numbers, logit_bounds=bounds), site.dataset.policy.margin / 2)
            )
        excess_gains = [_measure_gain(site, folds, target) - required for target, required in alternatives]
        if excess_gains and max(excess_gains) >= 0:
            chosen[name] = alternatives[excess_gains.index(max(excess_gains))][0]
    return chosen


def _measure_gain(site: Site, folds: FoldSamples, rescaled: Target) -> float:
    """Return the linear probe's validation R² on ``rescaled`` minus its R² on the current scale."""
    gains = []
    for fold, sample in enumerate(folds.samples):
        train, val = (rescaled[site.get_rows(part, [fold])] for part in ("train", "val"))
        after = val.score(sample.tune_probes([train], [val])[0](sample.val.z))
        before = sample.val.columns[rescaled.name].score(sample.get_linear_probes([rescaled.name])[0](sample.val.z))
        gains.append(max(after, 0) - max(before, 0))
    return fmean(gains)


def _find_logit_bounds(numbers: NDArray[np.float64]) -> tuple[float, float] | None:
    """Return the bounds of a probability, a tanh or a percentage, if ``numbers`` span over half of them."""
    levels = np.unique(numbers[~np.isnan(numbers)])
    for low, high in _BOUNDED_RANGES:
        if low <= levels[0] and levels[-1] <= high and 2 * (levels[-1] - levels[0]) > high - low and len(levels) > 2:
            # A value that was rounded to a bound lies within half a step of it.
            return (
                float(low - (levels[1] - low) / 2 * (levels[0] == low)),
                float(high + (high - levels[-2]) / 2 * (levels[-1] == high)),
            )
    return None


def _choose_log_unit(numbers: NDArray[np.float64]) -> float:
    """Choose ``unit`` for ``asinh(v / unit)``, which is logarithmic above ``unit`` and smooth through zero."""
    magnitudes = np.abs(numbers[~np.isnan(numbers)])
    if np.nanmin(numbers) < 0:
        return float(np.quantile(magnitudes[magnitudes > 0], 0.25))
    return float(magnitudes[magnitudes > 0].min()) / (10 if magnitudes.all() else 1)


def get_outliers(site: Site, concept: str) -> dict[int, float]:
    """Return the row index and value of each label of ``concept`` that was excluded as an outlier."""
    column, used = site.dataset.labels.columns[concept], site.dataset.columns[concept].known.cpu().numpy()
    return {int(row): float(column.values[row]) for row in np.flatnonzero(column.known & ~used)}
