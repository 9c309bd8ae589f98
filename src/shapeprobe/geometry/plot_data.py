"""Compute the plot coordinates of a geometry."""

import math

import torch
from torch import Tensor

from shapeprobe.geometry.distances import ClassGram
from shapeprobe.geometry.manifold import ManifoldLayout
from shapeprobe.geometry.path import Path
from shapeprobe.geometry.regression import MeansFit
from shapeprobe.geometry.results import GeometryPlot, PeriodicComponent, PlotPanel, TreeBranch, format_significant
from shapeprobe.geometry.spectrum import compute_periodogram

_MAX_POINT_COUNT, _MAX_CIRCLE_COUNT, _MAX_TICK_COUNT = 500, 7, 10
_MAX_FREQUENCY_COUNT = 1500


def build_path_plot(path: Path, fit: MeansFit, circles: list[PeriodicComponent]) -> GeometryPlot:
    """Build a panel for the trend, a panel for each of ``circles``, and the spectrum."""
    axis, values = path.axis, fit.means.values
    panels = []
    if path.degree:
        grid = values.quantile(torch.linspace(0, 1, 200, dtype=values.dtype))
        ticks = _choose_ticks(axis.low, axis.high, axis.step)
        panels.append(_build_panel("trend", path, fit, list(range(path.degree)), grid, ticks, None))
    for circle in circles[:_MAX_CIRCLE_COUNT]:
        circle_index = min(range(len(path.turns)), key=lambda i: abs(axis.span / path.turns[i] - circle.period))
        grid = axis.low + torch.linspace(0, circle.period, 100, dtype=values.dtype)
        ticks = _choose_ticks(axis.low, axis.low + 0.96 * circle.period, axis.step)
        title = f"period {format_significant(circle.period)}"
        panels.append(_build_panel(title, path, fit, path.blocks[circle_index], grid, ticks, circle.period))
    if not path.turns:
        return GeometryPlot(panels)
    y = fit.means.fit(path.compute_trend_basis(values, min(path.degree, 1))).residual[:, :64]
    turns, power = compute_periodogram(axis, values, y * fit.means.sqrt_weights[:, None])
    fractions = 2 * power.sum(0) / fit.means.sqrt_weights.square().sum() / fit.means.total
    fractions[turns > axis.nyquist - 0.5] /= 2
    keep = (turns > 0.5) & (turns < max(2.5 * max(path.turns), 10))
    spectrum = torch.stack([turns / axis.span, fractions], 1)[keep]
    blocks = spectrum.split(-(-len(spectrum) // _MAX_FREQUENCY_COUNT)) if len(spectrum) > _MAX_FREQUENCY_COUNT else None
    return GeometryPlot(panels, torch.stack([b[b[:, 1].argmax()] for b in blocks]) if blocks else spectrum)


def build_class_plot(
    gram: ClassGram, classes: tuple[str, ...], order: list[int] | None, closed: bool, root: TreeBranch | None
) -> GeometryPlot:
    """Build a plot of the class means in their principal plane, connected in ``order``, and their distances."""
    class_order = [classes.index(name) for name in root.leaves] if root else order or list(range(len(classes)))
    variances, axes = gram.axes
    points = (axes[:, :2] * variances[:2].sqrt())[class_order]
    line = torch.cat([points, points[: int(closed)]]) if order else None
    caption = "In their widest plane" + ", joined in the order found" * bool(order) + "."
    panel = PlotPanel(
        "class means",
        points,
        torch.arange(len(class_order)).double(),
        [classes[k] for k in class_order],
        points,
        line,
        caption,
    )
    return GeometryPlot([panel], distances=gram.distances[class_order][:, class_order].clamp_min(0).sqrt())


def build_vector_plot(layout: ManifoldLayout, fit: MeansFit, columns: tuple[str, ...], corners: bool) -> GeometryPlot:
    """Build one scatter panel for each of the first three ``columns``, coloured by that column."""
    values = fit.means.values
    features = layout.compute_features(values)
    mean = features.mean(0)
    count = features.shape[1]
    points, projection = project_means(fit, list(range(count)), features - mean, 3 if count > layout.size else 2)
    indices = _subsample_indices(len(values))
    points, colour_values = points[indices], values[indices]
    if flat := points.shape[1] == 1:
        points = torch.stack([colour_values[:, 0], points[:, 0]], 1)
    ends = (
        (layout.compute_features(torch.eye(layout.size, dtype=values.dtype)) - mean) @ projection
        if corners
        else points[:0]
    )
    labels, line = (list(columns), torch.cat([ends, ends[:1]])) if corners else ([], None)
    return GeometryPlot(
        [
            PlotPanel(
                f"coloured by {name}",
                points,
                colour_values[:, k],
                labels,
                ends,
                line,
                against_value=flat,
                total_count=len(values),
            )
            for k, name in enumerate(columns[:3])
        ]
    )


def _subsample_indices(count: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, _MAX_POINT_COUNT)).round().long()


def _build_panel(
    title: str, path: Path, fit: MeansFit, columns: list[int], grid: Tensor, ticks: Tensor, period: float | None
) -> PlotPanel:
    values = fit.means.values
    features = path.compute_features(values)[:, columns]
    mean = features.mean(0)
    points, projection = project_means(fit, columns, features - mean)
    line, label_points = ((path.compute_features(at)[:, columns] - mean) @ projection for at in (grid, ticks))
    caption = "The values' means in the widest plane of this term, with the other terms taken out."
    indices = _subsample_indices(len(values))
    # The half-step offset keeps the lowest value from wrapping when the period is slightly overestimated.
    colour_values = (
        values[indices] if period is None else (values[indices] - path.axis.low + path.axis.step / 2) % period
    )
    if points.shape[1] == 1:
        # A one-dimensional term is plotted against the label value.
        points, line = torch.stack([values, points[:, 0]], 1), torch.stack([grid, line[:, 0]], 1)
        fitted = None if period else line
        return PlotPanel(
            title,
            points[indices],
            colour_values,
            [],
            points[:0],
            fitted,
            caption,
            period,
            True,
            total_count=len(values),
        )
    caption += " Labels go once round." * bool(period)
    labels = [f"{mark:.12g}" for mark in ticks.tolist()]
    return PlotPanel(
        title, points[indices], colour_values, labels, label_points, line, caption, period, total_count=len(values)
    )


def project_means(fit: MeansFit, columns: list[int], features: Tensor, dims: int = 2) -> tuple[Tensor, Tensor]:
    """Project each value's mean onto the principal axes of ``columns``; also return the map from ``features``.

    The other columns' contributions are subtracted. In a wide site, axes fitted to a point bias that point toward the
    fitted curve, so a leave-one-out correction is applied.
    """
    inverse, sqrt_weights = fit.inverse[columns], fit.means.sqrt_weights[:, None]
    loadings, residual = inverse @ fit.effects, fit.residual / sqrt_weights
    r_factor = torch.linalg.qr(features).R
    left, singular_values, right = torch.linalg.svd(r_factor @ loadings, full_matrices=False)
    count = min(dims, len(columns), len(singular_values))
    axes = right[:count].T
    # axes = loadingsᵀ @ mix, and omitting a value changes the loadings by its leverage times its residual.
    weights = r_factor.T @ left[:, :count] / singular_values[:count].clamp_min(1e-30)
    leverage_complement = (1 - fit.span.square().sum(1, keepdim=True)).clamp_min(0.1)
    bias = (
        fit.span @ (inverse.T @ weights) * sqrt_weights * residual.square().sum(1, keepdim=True) / leverage_complement
    )
    return features @ (loadings @ axes) + residual @ axes - bias, loadings @ axes


def _choose_ticks(low: float, high: float, min_step: float) -> Tensor:
    """Return up to ``_MAX_TICK_COUNT`` ticks, spaced by 1, 2 or 5 times a power of ten and at least ``min_step``."""
    target_step = max((high - low) / _MAX_TICK_COUNT, min_step)
    power = 10.0 ** math.floor(math.log10(target_step))
    step = next(size * power for size in (1, 2, 5, 10) if size * power >= 0.999 * target_step)
    return torch.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1, dtype=torch.float64) * step
