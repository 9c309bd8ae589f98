"""Curve geometry: values ordered along an open, nonlinear path. For classes, the order is inferred."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.geometry.distances import ClassGram, DistanceResidual, compute_squared_distances, remove_offsets

#: With fewer classes, an order appears by chance too often.
MIN_ORDERED_CLASSES = 5
_ALPHA = 0.01
#: With more classes, the probability of a chance order is negligible.
MAX_CHANCE_ORDER_CLASSES = 14
_MAX_KNOT_COUNT = 8


class ClassOrder(NamedTuple):
    """The class indices along the shortest tour, cut at its longest edge, and the fit's residual."""

    classes: Tensor
    residual: DistanceResidual


def find_shortest_tour(gram: ClassGram) -> ClassOrder:
    """Return the shortest tour of the class means, without testing its significance."""
    axes, distances = gram.axes[1], gram.distances
    tour = cut_tours(_apply_two_opt(torch.atan2(axes[:, 1], axes[:, 0]).argsort(), distances), distances)
    residuals = (compute_order_residual(distances[tour][:, tour], closed=closed) for closed in (True, False))
    return ClassOrder(tour, min(residuals, key=lambda residual: residual.adjusted_fraction))


def find_order(gram: ClassGram, seed: int) -> ClassOrder | None:
    """Return a class order that significantly explains the distances between class means, or ``None``.

    The null distribution rotates the means randomly among the classes, which preserves only their spectrum.
    """
    count = len(gram.inner)
    if count < MIN_ORDERED_CLASSES:
        return None
    variances, (tour, residual) = gram.axes[0], find_shortest_tour(gram)
    if not residual.is_small:
        return None
    # With many classes the null residual is far from small, so a few draws suffice.
    draw_count = 399 if count <= MAX_CHANCE_ORDER_CLASSES else 9
    rank = max(2, min(int((variances > 0).sum()), 40))
    rotations = Random(seed).normal(draw_count, count, rank).double()
    rotations = torch.linalg.qr(rotations - rotations.mean(1, keepdim=True)).Q
    tours = torch.atan2(rotations[..., 1], rotations[..., 0]).argsort(1)
    null_distances = compute_squared_distances(rotations * variances[:rank] @ rotations.mT)
    tours = cut_tours(tours, null_distances)
    null_distances = null_distances[torch.arange(draw_count)[:, None, None], tours[:, :, None], tours[:, None]]
    null_fractions = torch.minimum(
        *(compute_order_residual(null_distances, closed=closed).fraction for closed in (True, False))
    )
    return ClassOrder(tour, residual) if (null_fractions <= residual.fraction).sum() <= _ALPHA * draw_count else None


def _apply_two_opt(tour: Tensor, distances: Tensor) -> Tensor:
    """Apply 2-opt: repeatedly reverse the segment that most shortens ``tour``, until none does."""
    lengths = distances.clamp_min(0).sqrt()
    for _ in range(2 * len(tour)):
        current, successors = tour, tour.roll(-1)
        steps = lengths[current, successors]
        gains = (steps[:, None] + steps - lengths[current][:, current] - lengths[successors][:, successors]).triu(2)
        first, last = divmod(int(gains.argmax()), len(tour))
        if gains[first, last] <= 1e-9 * steps.mean():
            break
        tour = torch.cat([tour[: first + 1], tour[first + 1 : last + 1].flip(0), tour[last + 1 :]])
    return tour


def cut_tours(tours: Tensor, distances: Tensor) -> Tensor:
    """Convert closed ``tours`` to open paths by removing the longest edge of each."""
    count = tours.shape[-1]
    steps = distances.flatten(-2).gather(-1, tours * count + tours.roll(-1, -1))
    return tours.gather(-1, (torch.arange(count) + steps.argmax(-1, keepdim=True) + 1) % count)


def compute_order_residual(distances: Tensor, *, closed: bool) -> DistanceResidual:
    """Return the residual of ``distances`` modelled by the class index order, as a loop if ``closed``."""
    return DistanceResidual.from_basis(distances, _build_lag_basis(distances.shape[-1], closed))


@cache
def _build_lag_basis(count: int, closed: bool) -> Tensor:
    """Build piecewise-linear basis functions of the lag between two of ``count`` classes."""
    lags = (torch.arange(count)[:, None] - torch.arange(count)).abs().double()
    lags = (torch.minimum(lags, count - lags) if closed else lags).sqrt()
    knots = min(_MAX_KNOT_COUNT, count // 2)
    positions = (lags - 1) / (lags.max() - 1) * (knots - 1)
    return remove_offsets((1 - (positions - torch.arange(1, knots)[:, None, None]).abs()).clamp_min(0))


def describe_curve(dims: int, closed: bool | None) -> str:
    if dims == 1:
        return "along a path that folds back on itself"
    return "along an open curve" if closed is False else "along a curve whose ends may or may not meet"
