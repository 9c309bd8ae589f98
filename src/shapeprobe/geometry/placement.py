"""Fit a selected layout to the full site, and score it on the test rows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict

import torch
from scipy.special import stdtr, stdtrit
from torch import Tensor

from shapeprobe.core.numerics import apply_linear
from shapeprobe.geometry.manifold import Manifold, ManifoldLayout
from shapeprobe.geometry.regression import ValueMeans
from shapeprobe.geometry.rows import RowPartition, ScaledRows, average_by_level

_HELD_OUT_ALPHA = 0.05
_MIN_GROUP_COUNT = 5
# With fewer fitting rows per value, a value's mean is too noisy to be the reference.
_MIN_ROWS_PER_VALUE = 4


class VarianceFraction(NamedTuple):
    """A fraction of variance, with its 95% interval."""

    value: float
    interval: list[float]


class VarianceFields(TypedDict):
    variance_explained: float
    variance_interval: list[float]
    row_variance_explained: float
    row_variance_interval: list[float]


class LabelledPartition(NamedTuple):
    """The labelled rows of a partition. ``level`` is each row's index into the distinct ``values``."""

    known: Tensor | slice
    level: Tensor
    values: Tensor
    x: Tensor
    weights: Tensor
    groups: Tensor

    @classmethod
    def from_partition(cls, part: RowPartition, values: Tensor) -> "LabelledPartition":
        row_values = values[part.label_indices.cpu()]
        present = ~row_values.isnan().reshape(len(row_values), -1).any(1)
        known = slice(None) if present.all() else present.to(part.x.device)
        distinct, level = row_values[present].unique(return_inverse=True, dim=0 if row_values.ndim > 1 else None)
        return cls(known, level.to(part.x.device), distinct, part.x[known], part.weights[known], part.groups[known])


class LayoutCoefficients(NamedTuple):
    """The intercept and loadings of a fitted layout, in the units of ``ScaledRows``."""

    centre: Tensor
    loadings: Tensor


@dataclass(frozen=True, eq=False)
class GeometrySample:
    """One concept in one site. ``values`` is CPU float64, with NaN for a missing label."""

    rows: ScaledRows
    values: Tensor

    @cached_property
    def fit(self) -> LabelledPartition:
        return LabelledPartition.from_partition(self.rows.fit, self.values)

    @cached_property
    def test(self) -> LabelledPartition:
        if not self.rows.has_test_rows:
            return self.fit
        # Clamp the values, since one outlier far outside the fitted range would dominate the score.
        low, high = self.fit.values.amin(0), self.fit.values.amax(0)
        return LabelledPartition.from_partition(
            self.rows.test, self.values.clamp(low - (high - low) / 4, high + (high - low) / 4)
        )

    @cached_property
    def means(self) -> ValueMeans:
        return ValueMeans.from_rows(self.rows, self.fit.values, self.fit.level, self.fit.known)

    @cached_property
    def averages(self) -> tuple[Tensor, Tensor]:
        """The mean of the fitting rows at each value, and their total weight."""
        return average_by_level(self.fit.x, self.fit.weights, self.fit.level, len(self.fit.values))

    @cached_property
    def _scores(self) -> Tensor:
        return self.rows.scores[self.fit.known]

    @cached_property
    def _total_sum_of_squares(self) -> Tensor:
        """The weighted sum of squares of the fitting rows."""
        return torch.linalg.vector_norm(self.fit.x, dim=1).square() @ self.fit.weights

    def fit_coefficients(self, features: Tensor) -> LayoutCoefficients:
        """Regress the means on ``[values, k]`` ``features``, shrinking each component by its noise fraction."""
        (means, weights), components = self.averages, self.rows.components
        fractions = (weights / weights.sum()).cpu().double()
        feature_mean = fractions @ features
        left, singular_values, right = torch.linalg.svd(
            (features - feature_mean) * fractions.sqrt()[:, None], full_matrices=False
        )
        is_nonzero = singular_values > 1e-7 * singular_values[0]
        mean = fractions.to(means) @ means
        effects = (left[:, is_nonzero].T * fractions.sqrt()).to(means) @ means
        inside = effects @ components
        outside = effects - inside @ components.T
        total_weight, degrees_of_freedom = weights.sum(), max(len(self.fit.x) - len(effects) - 1, 1)
        variances = self.fit.weights @ (self._scores - mean @ components).square() / total_weight
        tail_variance = self._total_sum_of_squares / total_weight - mean.square().sum() - variances.sum()

        def compute_shrinkage(fitted: Tensor, total: Tensor) -> Tensor:
            return (1 - (total - fitted) * len(effects) / degrees_of_freedom / fitted.clamp_min(1e-30)).clamp(0.05, 1)

        effects = inside * compute_shrinkage(inside.square().sum(0), variances) @ components.T
        effects += outside * compute_shrinkage(outside.square().sum(), tail_variance)
        loadings = (right[is_nonzero].T / singular_values[is_nonzero]).to(means) @ effects
        return LayoutCoefficients(mean - feature_mean.to(means) @ loadings, loadings)

    def build_manifold(
        self, layout: ManifoldLayout, coefficients: LayoutCoefficients, classes: tuple[str, ...] = ()
    ) -> Manifold:
        """Build the manifold, with full noise covariance in the leading components and isotropic noise elsewhere."""
        rows, fit, components = self.rows, self.fit, self.rows.components
        inside = coefficients.loadings @ components
        expected = layout.compute_features(fit.values).to(inside) @ inside + coefficients.centre @ components
        residual = (self._scores - expected[fit.level]) * (fit.weights / fit.weights.sum()).sqrt()[:, None]
        noise, (width, rank) = (residual.T @ residual).double(), components.shape
        tail_variance = (
            (self._total_sum_of_squares - self._scores.square().sum(1) @ fit.weights)
            / fit.weights.sum()
            / max(width - rank, 1)
        )
        variances, floor = noise.diagonal(), 1e-9 * float(self._scores.var(0).max())
        # With few rows, the in-sample variance outside the components is underestimated.
        tail_noise = max(
            float(tail_variance),
            float(variances[rank // 2 :].median()) * (width > len(residual)),
            float(variances.min()),
        )
        tail_noise += floor
        # A covariance from few rows is shrunk toward its diagonal.
        noise = noise + torch.diag(variances * rank / len(residual) + floor)
        solved = torch.linalg.solve(noise, inside.double().T).T.to(inside)
        readout = solved @ components.T + (coefficients.loadings - inside @ components.T) * (
            (width > rank) / tail_noise
        )
        centre = rows.centre + coefficients.centre * rows.scale
        return Manifold(layout, centre, coefficients.loadings * rows.scale, readout / rows.scale, classes)

    def fails_held_out_test(self, manifold: Manifold) -> bool:
        """Return whether test rows lack a positive covariance with ``manifold``'s predictions (t test over groups)."""
        test = self.test
        if not self.rows.has_test_rows or len(test.values) < 2:
            return False
        observed = apply_linear(test.x, manifold.readout * self.rows.scale)
        expected = manifold.layout.compute_features(test.values).to(observed)[test.level]
        observed, expected = (part - test.weights @ part / test.weights.sum() for part in (observed, expected))
        # The signed square root limits the influence of outliers.
        products = (observed * expected).sum(1) * test.weights
        products = products.sign() * products.abs().sqrt()
        group_ids, group = test.groups.unique(return_inverse=True)
        if len(group_ids) >= _MIN_GROUP_COUNT:
            products = products.new_zeros(len(group_ids)).index_add_(0, group, products)
        if len(products) < _MIN_GROUP_COUNT:
            return bool(products.sum() <= 0)
        return (
            not stdtr(len(products) - 1, -float(products.mean() / products.std() * len(products) ** 0.5))
            < _HELD_OUT_ALPHA
        )

    @cached_property
    def _comparison(self) -> "_VarianceReference":
        """The reference means: those of the fitting rows if values have many rows, so that noise cancels."""
        fit, test = self.fit, self.test
        if not self.rows.has_test_rows or len(test.values) < 2:
            return _VarianceReference(fit, self.averages[0], fit.weights, is_denoised=False)
        means = average_by_level(test.x, test.weights, test.level, len(test.values))[0]
        if len(fit.x) >= _MIN_ROWS_PER_VALUE * len(fit.values):
            value_ids = torch.cat([fit.values, test.values]).unique(return_inverse=True, dim=0)[1]
            index = torch.full((len(value_ids),), -1).index_copy_(
                0, value_ids[: len(fit.values)], torch.arange(len(fit.values))
            )
            index = index[value_ids[len(fit.values) :]].to(means.device)
            if (index >= 0).float().mean() >= 0.8:
                return _VarianceReference(test, self.averages[0][index], test.weights * (index >= 0)[test.level], True)
        return _VarianceReference(test, means, test.weights, is_denoised=False)

    def measure_variance(
        self, layout: ManifoldLayout, coefficients: LayoutCoefficients | None = None, *, adjusted: bool = False
    ) -> VarianceFraction:
        """Return the fraction of the variance between the values' means that ``layout`` explains.

        ``adjusted`` applies a degrees-of-freedom correction for scoring on the fitted values.
        """
        rows, reference, weights, is_denoised = self._comparison
        coefficients = coefficients or self.fit_coefficients(layout.compute_features(self.fit.values))
        residual, total = (
            weights
            * torch.linalg.vecdot(
                rows.x - prediction[rows.level], ((reference - prediction) * self.rows.scale.square())[rows.level]
            )
            for prediction in self._predict_means(layout, coefficients)
        )
        if adjusted and (is_denoised or not self.rows.has_test_rows):
            residual *= (len(self.fit.values) - 1) / max(len(self.fit.values) - len(coefficients.loadings) - 1, 1)
        return _estimate_fraction(residual, total, rows.groups)

    def summarise_variance(
        self, layout: ManifoldLayout, coefficients: LayoutCoefficients | None = None, *, adjusted: bool = False
    ) -> VarianceFields:
        """Return the fractions of the means' and rows' variance that ``layout`` explains, as ``Geometry`` fields."""
        rows = self._comparison.rows
        coefficients = coefficients or self.fit_coefficients(layout.compute_features(self.fit.values))
        residual, total = (
            rows.weights * ((rows.x - prediction[rows.level]) * self.rows.scale).square().sum(1)
            for prediction in self._predict_means(layout, coefficients)
        )
        mean_fraction = self.measure_variance(layout, coefficients, adjusted=adjusted)
        row_fraction = (
            _estimate_fraction(residual, total, rows.groups) if len(rows.x) > len(rows.values) else mean_fraction
        )
        return VarianceFields(
            variance_explained=mean_fraction.value,
            variance_interval=mean_fraction.interval,
            row_variance_explained=row_fraction.value,
            row_variance_interval=row_fraction.interval,
        )

    def _predict_means(self, layout: ManifoldLayout, coefficients: LayoutCoefficients) -> tuple[Tensor, Tensor]:
        """Return the layout's prediction and the grand mean at each scored value, each ``[values, width]``."""
        predicted = (
            coefficients.centre
            + layout.compute_features(self._comparison.rows.values).to(coefficients.centre) @ coefficients.loadings
        )
        means, weights = self.averages
        return predicted, (weights @ means / weights.sum()).expand_as(predicted)


class _VarianceReference(NamedTuple):
    """The scored rows, and for each of their values a reference mean. Their products give the variance to explain."""

    rows: LabelledPartition
    reference: Tensor
    weights: Tensor
    is_denoised: bool


def _estimate_fraction(residual: Tensor, total: Tensor, groups: Tensor) -> VarianceFraction:
    """Estimate ``1 − Σ residual / Σ total``, with an infinitesimal jackknife interval over ``groups``."""
    group_ids, group_indices = groups.unique(return_inverse=True)
    if (denominator := float(total.sum())) <= 0:
        return VarianceFraction(0.0, [0.0, 1.0])
    ratio, count = float(residual.sum()) / denominator, len(group_ids)
    influence = residual.new_zeros(count).index_add_(0, group_indices, (residual - ratio * total) / denominator)
    margin = (
        float(stdtrit(count - 1, 0.975) * influence.norm()) * (count / (count - 1)) ** 0.5 if count > 1 else math.inf
    )
    value, low, high = (min(1.0, max(0.0, 1 - ratio + offset)) for offset in (0, -margin, margin))
    return VarianceFraction(value, [low, high])
