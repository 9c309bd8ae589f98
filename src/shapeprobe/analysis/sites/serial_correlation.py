"""Measure the correlation length of a site: the distance in rows at which two rows count as independent.

Neighbouring rows leak a label across a random split only if both the label and the activations are autocorrelated.
By Bartlett's formula, a lag adds the product of the two autocorrelations to the variance of their association. The
label is tested first, so independent rows cost no pass over the activations.

Rows that are merely sorted are not dependent. Their correlation is gone once the label's effect and a few shifts in
the mean are subtracted, and that of a drifting series is not.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import max_pool1d, normalize, pad

from shapeprobe.core.numerics import Random
from shapeprobe.data.blocks import MAX_GAP_FRACTION
from shapeprobe.data.concepts import Concept
from shapeprobe.data.labels import Labels
from shapeprobe.data.splits import MIN_ENTITY_COUNT, Index
from shapeprobe.data.store.activations import Activations

_PROJECTION_WIDTH, _CLASS_CODE_WIDTH = 32, 4
# The z scores at which an autocorrelation is significant. A label that passes by chance only costs time.
_LABEL_Z, _SITE_Z = 3.0, 5.0
_LAG_RATIO = 1.2
_MAX_STANDARD_DEVIATIONS = 5.0
_MIN_RUN_LENGTH, _MIN_ROWS_PER_VALUE, _QUANTILE_COUNT = 8, 3, 8
_BACKFITTING_STEPS = 3
# Correlation that reaches over this fraction of a segment may go on across segments; a random walk's reaches 0.25.
_DRIFT_FRACTION = 0.05
# In a nested loop, at least this fraction of the increments' variance repeats.
_REPEATED_FRACTION = 0.2
# A mean shift is abrupt if it is this many times the median squared difference between adjacent windows.
_JUMP_RATIO, _JUMP_WINDOWS = 3.0, (8, 32)


class _EncodedLabel(NamedTuple):
    """A concept's encoded values on its labelled ``rows``."""

    rows: Tensor
    #: Class indices, or the dense ranks of numbers.
    levels: Tensor
    #: Centred ``[rows, k]``: the levels, or for more than two classes a random vector for each.
    codes: Tensor
    is_categorical: bool

    @property
    def series(self) -> Tensor:
        return self.levels if self.is_categorical else self.codes


def measure_concept_gaps(
    activations: Activations,
    sites: Sequence[str],
    labels: Labels,
    groups: Index,
    threshold: float,
    device: torch.device,
) -> dict[str, int]:
    """Return the longest correlation length over ``sites``, in rows, of each concept that has one.

    ``threshold`` is the smallest product of autocorrelations that counts. Pairs of rows in one of ``groups`` are
    ignored, because no split separates them.
    """
    group_ids = torch.from_numpy(groups).to(device)
    encoded = ((name, _encode_label(labels.columns[name], device)) for name in labels.concepts)
    serial_labels = {
        name: label
        for name, label in encoded
        if _compute_autocorrelation(label.series, 1, group_ids[label.rows], _LABEL_Z) > threshold
    }
    if not serial_labels:
        return {}
    gaps, runs = dict.fromkeys(serial_labels, 0), torch.from_numpy(_find_sorted_runs(labels)).to(device)
    for site in sites:
        random_projection, *label_projections = _project_site(activations, site, list(serial_labels.values()), device)
        for (name, label), projection in zip(serial_labels.items(), label_projections, strict=True):
            # The random projection detects correlation anywhere in the site; the others, in probe directions.
            rows = label.rows
            series = [random_projection[rows], *projection[rows].chunk(2, 1)]
            if length := _measure_unexplained_length(series, label, runs[rows], group_ids[rows], threshold):
                gaps[name] = max(gaps[name], int((rows[length:] - rows[:-length]).median()))
    return {name: gap for name, gap in gaps.items() if gap}


def measure_site_gap(activations: Activations, site: str, groups: Index, threshold: float, device: torch.device) -> int:
    """Return the correlation length of a site with no labels, in rows, or 0. Any variable of it may be the label."""
    (series,), group_ids = _project_site(activations, site, [], device), torch.from_numpy(groups).to(device)
    series = series - series.mean(0)
    if not (length := _measure_length(series, series, group_ids, threshold)):
        return 0
    segments = _number_segments(_find_jumps(series, len(series)))
    residual = series - _compute_level_means(series, segments)
    return _choose_length(length, _measure_length(residual, residual, group_ids, threshold), segments)


def _measure_unexplained_length(
    series: list[Tensor], label: _EncodedLabel, runs: Tensor, groups: Tensor, threshold: float
) -> int:
    """Return the longest correlation length of ``series`` after removing the effects of ``label`` and sorting."""
    # Classes are sorted if each is one run of rows, and numbers if they are monotonic.
    levels, steps = label.levels, label.levels.diff()
    is_sorted = int(steps.count_nonzero() if label.is_categorical else steps.abs().sum()) == int(levels.max())
    is_discrete = label.is_categorical or len(levels) >= _MIN_ROWS_PER_VALUE * (int(levels.max()) + 1)
    widths, concatenated = [part.shape[1] for part in series], torch.cat(series, 1)
    concatenated = concatenated - concatenated.mean(0)
    if label.is_categorical:
        residual = concatenated - _compute_level_means(concatenated, levels)
    else:
        residual = concatenated - label.codes @ (label.codes.T @ concatenated) / label.codes.square().sum()
    lengths = [_measure_length(part, label.series, groups, threshold) for part in residual.split(widths, 1)]
    if not any(lengths) or _is_nested_loop(residual[:, :_PROJECTION_WIDTH], steps):
        return 0
    is_boundary = (runs.diff() != 0) | ((steps != 0) & is_sorted)
    levels = levels if is_discrete else levels * _QUANTILE_COUNT // (levels.max() + 1)
    residual = residual - _compute_level_means(residual, levels)
    # A few segments are categories, such as concatenated files. Many are entities, which a probe could memorise.
    segments = _number_segments(is_boundary | _find_jumps(residual[:, :_PROJECTION_WIDTH], MIN_ENTITY_COUNT - 1))
    for _ in range(_BACKFITTING_STEPS):
        residual = residual - _compute_level_means(residual, levels)
        residual = residual - _compute_level_means(residual, segments)
    # The residual of an exact function of the label is rounding error, so set it to 0.
    residual = residual * (residual.std(0) > 1e-3 * concatenated.std(0))
    within_lengths = [_measure_length(part, label.series, groups, threshold) for part in residual.split(widths, 1)]
    return _choose_length(max(lengths), max(within_lengths), segments)


def _choose_length(overall_length: int, within_length: int, segments: Tensor) -> int:
    """Choose between the correlation lengths of a series, and of the same series less the mean of each segment.

    Subtracting the means removes sorting, but also cuts a random walk's length to a fraction of a segment's.
    """
    segment_length = len(segments) / (int(segments.max()) + 1)
    return overall_length if within_length > _DRIFT_FRACTION * segment_length else min(overall_length, within_length)


def _is_nested_loop(series: Tensor, label_steps: Tensor) -> bool:
    """Return whether the rows repeat one sequence, such as a list of templates, for each label value.

    The label then changes only at multiples of a period, and the series' increments repeat with exactly that period.
    """
    period = math.gcd(len(series), *(label_steps.nonzero()[:, 0] + 1).tolist())
    if not 1 < period <= len(series) / 2:
        return False
    increments = series.diff(dim=0)
    below, at_period, above = (
        float((increments[:-lag] * increments[lag:]).mean()) for lag in (period - 1, period, period + 1)
    )
    return at_period - max(below, above, 0) > _REPEATED_FRACTION * float(increments.square().mean())


def _measure_length(series: Tensor, label: Tensor, groups: Tensor, threshold: float) -> int:
    """Return the first lag at which the product of autocorrelations is below ``threshold``; 0 if that is lag 1."""
    lag, max_lag = 1, int(MAX_GAP_FRACTION * len(series))
    while lag < max_lag:
        correlation = _compute_autocorrelation(series, lag, groups, _SITE_Z)
        if correlation * _compute_autocorrelation(label, lag, groups, _LABEL_Z) < threshold:
            break
        lag = min(max(lag + 2, int(lag * _LAG_RATIO)), max_lag)
    return lag if lag > 1 else 0


def _compute_autocorrelation(series: Tensor, lag: int, groups: Tensor, min_z: float) -> float:
    """Return the mean autocorrelation at ``lag`` and ``lag + 1``, or 0 if its z score is below ``min_z``.

    ``series`` is centred ``[rows, k]``, or class indices ``[rows]``. Averaging two lags, as in Geyer's initial sequence
    estimator, cancels alternation and keeps two interleaved series.
    """
    count, terms = max(len(series) - lag - 1, 0), []
    for offset in (lag, lag + 1):
        is_pair = groups[:count] != groups[offset : offset + count]
        terms.append(_compute_lagged_products(series, offset, count) * is_pair / is_pair.sum().clamp_min(1))
    products = (terms[0] + terms[1]) / 2
    if (covariance := float(products.sum())) <= min_z * float(products.norm()):
        return 0.0
    return covariance / float(_compute_lagged_products(series, 0, len(series)).mean())


def _compute_lagged_products(series: Tensor, lag: int, count: int) -> Tensor:
    """Return inner products of the first ``count`` rows with those ``lag`` later. Classes are centred one-hots."""
    first, second = series[:count], series[lag : lag + count]
    if series.is_floating_point():
        return torch.linalg.vecdot(first, second)
    frequencies = series.bincount() / len(series)
    return (first == second).float() - frequencies[first] - frequencies[second] + frequencies.square().sum()


def _encode_label(concept: Concept, device: torch.device) -> _EncodedLabel:
    rows = torch.from_numpy(np.flatnonzero(concept.known)).to(device)
    levels = torch.from_numpy(concept.values[concept.known]).to(device).unique(return_inverse=True)[1]
    if len(concept.classes) > 2:
        codes = Random(0, device).normal(len(concept.classes), _CLASS_CODE_WIDTH)[levels]
    else:
        codes = levels[:, None].float()
    return _EncodedLabel(rows, levels, (codes - codes.mean(0)) / codes.std().clamp_min(1e-12), bool(concept.classes))


def _project_site(
    activations: Activations, site: str, labels: Sequence[_EncodedLabel], device: torch.device
) -> Sequence[Tensor]:
    """Project the standardised site on random directions, and then on its covariance with each label."""
    first_block = next(activations.blocks(site))[1].to(device)
    mean, std = first_block.mean(0), first_block.std(0, correction=0)
    std = std.where(std > 0, 1.0)

    def read_blocks() -> Iterator[tuple[int, Tensor]]:
        for start, block in activations.blocks(site):
            yield start, (block.to(device) - mean).div_(std).clamp_(-_MAX_STANDARD_DEVIATIONS, _MAX_STANDARD_DEVIATIONS)

    directions = [Random(0, device).normal(len(mean), _PROJECTION_WIDTH)]
    if labels:
        label_widths = [label.codes.shape[1] for label in labels]
        columns = mean.new_zeros(activations.rows, sum(label_widths))
        for label, label_columns in zip(labels, columns.split(label_widths, 1), strict=True):
            label_columns[label.rows] = label.codes
        covariances = [block.T @ columns[start : start + len(block)] for start, block in read_blocks()]
        for covariance in (torch.stack(covariances).sum(0) / activations.rows).split(label_widths, 1):
            # The cube emphasises a few units, whose drift the noise of the other units would mask.
            directions.append(torch.cat([normalize(covariance.pow(power), dim=0, eps=1e-30) for power in (1, 3)], 1))
    weights = torch.cat(directions, 1)
    return torch.cat([block @ weights for _, block in read_blocks()]).split([d.shape[1] for d in directions], 1)


def _find_sorted_runs(labels: Labels) -> Index:
    """Return each row's run index, for runs of equal values in the nested columns that the rows are sorted by."""
    columns: list[NDArray[Any]] = [column.values for column in (labels.columns | labels.covariates).values()]
    columns += [*labels.repeated.values(), *([] if labels.source_files is None else [labels.source_files])]
    runs = np.zeros(len(labels), np.int64)
    for column in sorted(columns, key=lambda column: np.count_nonzero(np.diff(column))):
        starts = np.r_[True, (np.diff(runs) != 0) | (np.diff(column) != 0)]
        if (run_count := starts.sum()) <= len(labels) / _MIN_RUN_LENGTH:
            # The column is sorted within the current runs if no value recurs in one of them.
            is_sorted = np.unique(np.stack([runs[starts], column[starts]]), axis=1).shape[1] == run_count
            runs = starts.cumsum() - 1 if is_sorted else runs
    return runs


def _find_jumps(series: Tensor, max_count: int) -> Tensor:
    """Return a ``[rows - 1]`` mask of the rows followed by one of the ``max_count`` most abrupt mean shifts."""
    sums, ratios = series.double().cumsum(0), series.new_zeros(len(series) - 1)
    for window in (window for window in _JUMP_WINDOWS if 4 * window < len(series)):
        jumps = (sums[2 * window :] - 2 * sums[window:-window] + sums[: -2 * window]).square().sum(1).float()
        is_peak = jumps == max_pool1d(jumps[None], 2 * window - 1, 1, window - 1)[0]
        typical_jump = jumps.median().clamp_min(1e-6 * float(jumps.max()) + 1e-30)
        ratios = ratios.maximum(pad(is_peak * jumps / typical_jump, (window, window - 1)))
    return (ratios > _JUMP_RATIO) & (ratios >= ratios.topk(min(max_count, len(ratios))).values[-1])


def _number_segments(is_boundary: Tensor) -> Tensor:
    return pad(is_boundary.cumsum(0), (1, 0))


def _compute_level_means(series: Tensor, levels: Tensor) -> Tensor:
    """Return, for each row, the mean of the rows that share its level, ``[rows, k]``."""
    sums = series.new_zeros(int(levels.max()) + 1, series.shape[1]).index_add_(0, levels, series)
    return (sums / levels.bincount().clamp_min(1)[:, None])[levels]
