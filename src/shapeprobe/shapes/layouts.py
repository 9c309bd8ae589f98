"""Helpers that compute target positions on a shape. Quantiles space rows uniformly and preserve their order."""

import math

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.errors import InputError
from shapeprobe.solvers.target import Target


def require_binary(shape: object, target: Target) -> None:
    if not target.binary:
        raise InputError(f"{type(shape).__name__} requires a concept with two classes, but {target.name} is not binary")


def to_unit_circle(turns: Tensor) -> Tensor:
    return torch.stack([(2 * math.pi * turns).cos(), (2 * math.pi * turns).sin()], -1)


def compute_class_quantiles(values: Tensor, target: Target) -> Tensor:
    """Return the quantile of each of ``values`` within its class of ``target``."""
    order = values.argsort()
    order = order[target.values[order].argsort(stable=True)]
    counts = torch.bincount(target.values, minlength=len(target.classes))
    return (order.argsort() - (counts.cumsum(0) - counts)[target.values] + 0.5) / counts[target.values]


def whiten_points(points: Tensor) -> Tensor:
    """Return ``points`` with zero mean and identity covariance, with minimal rotation (ZCA whitening)."""
    left, _, right = torch.linalg.svd(points - points.mean(0), full_matrices=False)
    return left @ right * len(points) ** 0.5


def equalise_directions(points: Tensor, target: Target) -> Tensor:
    """Return unit vectors near the directions of ``points`` that are centred and isotropic within each class."""
    directions = torch.empty_like(points)
    for rows in (target.values == k for k in range(len(target.classes))):
        directions[rows] = (
            normalize(whiten_points(normalize(whiten_points(points[rows]))))
            if rows.sum() > points.shape[1]
            else normalize(points[rows])
        )
    if points.shape[1] != 2:
        return directions
    turns = torch.atan2(directions[:, 1], directions[:, 0]) / (2 * math.pi)
    quantiles = compute_class_quantiles(turns, target)
    shifts = target.compute_class_means((turns - quantiles)[:, None])[:, 0]
    return to_unit_circle(quantiles + shifts[target.values])
