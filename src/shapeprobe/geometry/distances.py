"""Distances between class means, corrected for sampling noise and bootstrapped over groups of rows."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from scipy.special import chdtrc
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.geometry.placement import GeometrySample
from shapeprobe.geometry.regression import TermThresholds

_DRAW_COUNT = 48
# A class mean's squared error along one direction is limited to this fraction of the between-class variance.
_MAX_NOISE_FRACTION = 0.002
_MIN_ROWS_PER_COMPONENT = 6
# An order or a tree leaves at most this fraction of the distances' variance unexplained.
_MAX_RESIDUAL_FRACTION = 0.3


@dataclass(frozen=True, eq=False)
class ClassGram:
    """Gram matrices of the centred class means: the unbiased estimate, bootstrap draws, and their errors."""

    inner: Tensor
    draws: Tensor
    errors: Tensor

    @classmethod
    def from_sample(cls, sample: GeometrySample, *, whitened: bool = False) -> "ClassGram":
        """Estimate the Gram matrices in a Euclidean metric that downweights directions dominated by noise.

        With ``whitened``, every direction is scaled by its noise alone, which gives Mahalanobis distances.
        """
        fit, (means, totals), components = sample.fit, sample.averages, sample.rows.components
        residuals = fit.x - means[fit.level]
        # With these weights, the rows' second moment is the covariance of a class mean's error.
        row_weights = fit.weights / totals[fit.level] / len(means) ** 0.5
        projected = (sample.rows.scores[fit.known] - (means @ components)[fit.level]) * row_weights[:, None]
        noise, rotation = (part.to(projected) for part in torch.linalg.eigh(projected.double().T @ projected.double()))
        noise, total = noise.clamp_min(0), torch.linalg.vector_norm(residuals, dim=1).square() @ row_weights.square()
        means, directions = means - means.mean(0), components @ rotation
        between = means.square().sum(1).mean() - total - 3 * (2 * noise.square().sum() / len(means)).sqrt()
        tail_noise = (total - noise.sum()) / tail_dims if (tail_dims := len(components) - len(noise)) else 0
        # With few rows, the smallest noise eigenvalues are underestimated.
        floor = (
            noise.median() if len(projected) < _MIN_ROWS_PER_COMPONENT * len(noise) else max(noise[0] / 4, tail_noise)
        )
        noise_limit = max(
            _MAX_NOISE_FRACTION * float(between) * (not whitened), float(floor), 1e-9 * float(total), 1e-30
        )
        shrink = (1 + noise / noise_limit).rsqrt() - 1
        # A metric fitted to these residuals underestimates them, so apply a leave-one-out correction.
        leverage = (projected @ rotation).square() @ (noise + noise_limit).reciprocal()
        errors = _draw_wild_bootstrap(sample, residuals, (1 - leverage).clamp_min(0.05).rsqrt())
        means, errors = (x + x @ directions * shrink @ directions.T for x in (means, errors))
        error_grams, cross = (errors @ errors.mT).cpu().double(), (errors @ means.T).cpu().double()
        inner = (means @ means.T).cpu().double() - error_grams.mean(0)
        return cls(
            inner, inner + cross + cross.mT + error_grams - error_grams.mean(0), error_grams - error_grams.mean(0)
        )

    @cached_property
    def distances(self) -> Tensor:
        """Squared Euclidean distances between class means, ``[class_count, class_count]``."""
        return compute_squared_distances(self.inner)

    @cached_property
    def axes(self) -> tuple[Tensor, Tensor]:
        """The variance along each principal axis of the means, descending, and the unit-norm class coordinates."""
        # Subtracting a constant gives the constant vector the lowest eigenvalue, so that it can be dropped.
        variances, axes = torch.linalg.eigh(self.inner - self.inner.abs().sum() / len(self.inner))
        return variances.flip(0)[:-1].clamp_min(0), axes.flip(1)[:, :-1]

    def whiten_top_plane(self) -> "ClassGram":
        """Keep the top two principal axes and equalise their variances, which maps an ellipse to a circle."""
        plane = self.axes[1][:, :2]
        return replace(self, inner=plane @ plane.T)

    @property
    def p_value(self) -> float:
        """The p-value of equal class means, by Satterthwaite's χ², conservatively assuming rank-2 noise."""
        traces, degrees_of_freedom = self.errors.diagonal(dim1=1, dim2=2).sum(1), 2 * (len(self.inner) - 1)
        z = float(self.inner.trace() / traces.std().clamp_min(1e-30))
        return float(chdtrc(degrees_of_freedom, max(0.0, degrees_of_freedom + z * (2 * degrees_of_freedom) ** 0.5)))

    def estimate_rank(self, thresholds: TermThresholds) -> int:
        """Count the dimensions whose variance exceeds the noise and is not negligible relative to the largest."""
        variances = self.axes[0]
        # Weight each class by its mean's precision, so that the noise of rare classes does not mask the others.
        errors = self.errors.square().mean(0).diagonal().clamp_min(1e-300) ** -0.25
        weights = (errors[:, None] * errors) / errors.square().mean()
        noise = torch.linalg.eigvalsh(self.errors[: max(8, 400 // len(variances))] * weights)[:, -1]
        is_significant = torch.linalg.eigvalsh(self.inner * weights) > (noise.mean() + 3 * noise.std()).clamp_min(0)
        return max(1, min(int(is_significant.sum()), int((variances > 2 * thresholds.margin * variances[0]).sum())))


def _draw_wild_bootstrap(sample: GeometrySample, residuals: Tensor, inflation: Tensor) -> Tensor:
    """Return ``[draws, classes, width]`` errors of the class means, by flipping signs of each group's residuals."""
    fit, (means, totals) = sample.fit, sample.averages
    group_ids, group = fit.groups.unique(return_inverse=True)
    count = len(means)
    # Correct for residuals about the mean of few groups being smaller than the true errors.
    group_counts = torch.bincount((group * count + fit.level).unique() % count, minlength=count)
    row_weights = (
        inflation * fit.weights * ((group_counts / (group_counts - 1).clamp_min(1)).sqrt() / totals)[fit.level]
    )
    signs = Random(sample.rows.seed, means.device).normal(_DRAW_COUNT, len(group_ids)).sign()[:, group] * row_weights
    rows_by_class = fit.level.argsort().split(torch.bincount(fit.level).tolist())
    errors = torch.stack([signs[:, class_rows] @ residuals[class_rows] for class_rows in rows_by_class], 1)
    return errors - errors.mean(1, keepdim=True)


def compute_squared_distances(inner: Tensor) -> Tensor:
    squares = inner.diagonal(dim1=-2, dim2=-1)
    return squares[..., None] + squares[..., None, :] - 2 * inner


def get_upper_triangle(matrix: Tensor) -> Tensor:
    """Return the entries of ``matrix`` above the diagonal."""
    first, second = torch.triu_indices(matrix.shape[-1], matrix.shape[-1], 1)
    return matrix[..., first, second]


def remove_offsets(distances: Tensor) -> Tensor:
    """Return pairwise squared ``distances`` minus each class's additive offset from a class-specific direction.

    This is the U-centring of Székely and Rizzo. It is zero for a simplex, regular or not.
    """
    count = distances.shape[-1]
    sums = distances.sum(-1) - distances.diagonal(dim1=-2, dim2=-1)
    offsets = (sums - sums.sum(-1, keepdim=True) / (2 * count - 2)) / (count - 2)
    return get_upper_triangle(distances - offsets[..., None] - offsets[..., None, :])


class DistanceResidual(NamedTuple):
    """The fraction of U-centred distance variance that a model leaves unexplained, with its parameter count."""

    fraction: Tensor
    parameters: int
    degrees_of_freedom: int

    @classmethod
    def from_basis(cls, distances: Tensor, basis: Tensor) -> "DistanceResidual":
        """Regress U-centred ``distances`` on ``basis``, which is ``[k, pairs]`` from ``remove_offsets``."""
        target, count = remove_offsets(distances), distances.shape[-1]
        overlap = target @ basis.T
        fitted = (overlap @ torch.linalg.pinv(basis @ basis.T, rtol=1e-9, hermitian=True) * overlap).sum(-1)
        fraction = (1 - fitted / target.square().sum(-1).clamp_min(1e-300)).clamp_min(1e-12)
        return cls(fraction, len(basis), count * (count - 3) // 2 - len(basis))

    @property
    def adjusted_fraction(self) -> float:
        """The residual fraction adjusted for degrees of freedom, for comparing models of different sizes."""
        return (
            float(self.fraction) * (self.degrees_of_freedom + self.parameters) / self.degrees_of_freedom
            if self.degrees_of_freedom > 0
            else 1.0
        )

    @property
    def is_small(self) -> bool:
        return self.adjusted_fraction <= _MAX_RESIDUAL_FRACTION
