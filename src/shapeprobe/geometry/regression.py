"""Regress mean activations on functions of a label, and test the contribution of additional terms.

The unit of every test is a label *value*, not a row, so unstructured per-value vectors pass no test at any row count.
The test is Wilks' Λ in the leading 1, 2, 4, … principal components, which detects both a high-variance layout with few
values and a low-variance layout under high-variance noise.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import chdtrc, fdtrc
from torch import Tensor

from shapeprobe.geometry.rows import (
    MAX_COMPONENT_COUNT,
    ScaledRows,
    average_by_level,
    centre_weighted,
    compute_principal_directions,
)


@dataclass(frozen=True)
class TermThresholds:
    """Thresholds for a layout term: a p-value below ``alpha``, and at least ``margin`` of the layout's variance."""

    alpha: float = 0.002
    margin: float = 0.01


@dataclass(frozen=True, eq=False)
class ValueMeans:
    """The mean activation at each value, in principal components. ``y`` is centred and scaled by ``sqrt_weights``."""

    values: Tensor
    y: Tensor
    #: The square root of each value's weight.
    sqrt_weights: Tensor

    @classmethod
    def from_rows(cls, rows: ScaledRows, values: Tensor, level: Tensor, known: Tensor | slice) -> "ValueMeans":
        """Average the fitting rows by value. ``level`` is each ``known`` row's index into ``values``."""
        count, weights, scores = len(values), rows.fit.weights[known], rows.scores[known]
        means, totals = average_by_level(scores, weights, level, count)
        sizes = torch.bincount(level, minlength=count)
        precision = totals
        if len(level) > 1.5 * count:
            # A mean's precision grows with its row count only until value-specific variance dominates.
            within = (scores - means[level]).square().sum(1) @ weights / (len(level) - count)
            steps = means.diff(dim=0).square().sum(1) - within * (1 / sizes[1:] + 1 / sizes[:-1])
            precision = totals / (steps.median().clamp_min(0) / 2 * sizes + within).clamp_min(1e-30)
            if count <= 2 * MAX_COMPONENT_COUNT:
                # The means can have principal directions that the rows' components omit.
                full_means = average_by_level(rows.fit.x[known], weights, level, count)[0]
                means = full_means @ compute_principal_directions(
                    centre_weighted(full_means, precision / precision.max()), rows.seed
                )
        precision = (precision / precision.max()).double().cpu()
        return cls(values.cpu(), centre_weighted(means.double().cpu(), precision), precision.sqrt())

    @cached_property
    def total(self) -> float:
        return float(self.y.square().sum())

    @cached_property
    def null_fit(self) -> "MeansFit":
        """The intercept-only fit."""
        return self.fit(self.y[:, :0])

    @property
    def whitened(self) -> Tensor:
        return self.null_fit.whitened

    def fit(self, columns: Tensor) -> "MeansFit":
        """Fit weighted least squares on ``[values, k]`` ``columns`` and an intercept."""
        design = torch.cat([self.sqrt_weights[:, None], columns * self.sqrt_weights[:, None]], 1)
        span, triangle = torch.linalg.qr(design)
        return MeansFit(self, span, triangle, span.T @ self.y)


class TermGain(NamedTuple):
    """For each candidate: its p-value, the variance that it adds, and its mean canonical R² less chance."""

    p: Tensor
    variance: Tensor
    strength: Tensor


@dataclass(frozen=True, eq=False)
class MeansFit:
    means: ValueMeans
    span: Tensor
    triangle: Tensor
    effects: Tensor

    @property
    def degrees_of_freedom(self) -> int:
        return len(self.span) - self.span.shape[1]

    @cached_property
    def residual(self) -> Tensor:
        return self.means.y - self.span @ self.effects

    @cached_property
    def chance_variance(self) -> float:
        """The expected variance explained by one random column."""
        return max(0.0, self.means.total - float(self.effects.square().sum())) / max(self.degrees_of_freedom, 1)

    @cached_property
    def explained_variance(self) -> float:
        """The variance of the fitted layout, minus the variance expected by chance."""
        return max(0.0, float(self.effects.square().sum()) - self.chance_variance * (len(self.effects) - 1))

    @cached_property
    def _axes(self) -> tuple[Tensor, Tensor]:
        variances, axes = torch.linalg.eigh(self.residual.T @ self.residual)
        nonzero_count = int((variances > 1e-11 * self.means.total).sum())
        count = min(nonzero_count, self.degrees_of_freedom // 2)
        return variances.flip(0)[:count], axes.flip(1)[:, :count]

    @cached_property
    def whitened(self) -> Tensor:
        """The residual's leading components at unit norm, numbering at most half the degrees of freedom."""
        variances, axes = self._axes
        return self.residual @ (axes / variances.sqrt())

    def residualise_columns(self, columns: Tensor) -> Tensor:
        """Return weighted ``[..., values, k]`` ``columns`` minus their projection onto the fitted columns."""
        columns = columns * self.means.sqrt_weights[:, None]
        return columns - self.span @ (self.span.T @ columns)

    def compute_gain(self, columns: Tensor) -> TermGain:
        """Test the addition of each candidate in ``[candidates, values, k]`` ``columns``."""
        orthonormal, triangle = torch.linalg.qr(self.residualise_columns(columns))
        # Columns in the span of the fit leave only rounding error, so mask them.
        size = (columns * self.means.sqrt_weights[:, None]).norm(dim=-2)
        return self.compute_orthonormal_gain(
            orthonormal * (triangle.diagonal(dim1=-2, dim2=-1).abs() > 1e-7 * size)[:, None]
        )

    def compute_orthonormal_gain(self, orthonormal: Tensor) -> TermGain:
        """Test the addition of each candidate in ``orthonormal``, whose columns are orthogonal to the fit."""
        variance = (orthonormal.mT @ self.residual).square().sum((1, 2))
        if not self.whitened.shape[1] or self.degrees_of_freedom < 2 * orthonormal.shape[2]:
            return TermGain(torch.ones_like(variance), variance, torch.zeros_like(variance))
        p, strength = compute_wilks_test(orthonormal.mT @ self.whitened, self.degrees_of_freedom)
        return TermGain(p, variance, strength)

    @cached_property
    def inverse(self) -> Tensor:
        """The matrix that maps ``effects`` to the loadings of the fitted columns."""
        return torch.linalg.pinv(self.triangle)[1:]

    def compute_partial_variances(self, blocks: list[list[int]]) -> Tensor:
        """Return the variance uniquely explained by each of ``blocks``, which have one or two column indices."""
        return (self._compute_partial_bases(blocks) @ self.effects).square().sum((1, 2))

    def compute_partial_p(self, blocks: list[list[int]]) -> Tensor:
        """Return the p-value of each of ``blocks``, given all other columns."""
        y = self.means.whitened[:, : max(1, self.degrees_of_freedom - 2)]
        sizes = torch.tensor([len(block) for block in blocks])
        effects, rank = self.span.T @ y, y.shape[1]
        cholesky = torch.linalg.cholesky((1 + 1e-7) * torch.eye(rank, dtype=y.dtype) - effects.T @ effects)
        ratios = self._compute_partial_bases(blocks) @ torch.linalg.solve_triangular(
            cholesky.T, effects, upper=True, left=False
        )
        lambdas = 1 / torch.linalg.det(torch.eye(2, dtype=y.dtype) + _compute_cumulative_grams(ratios))
        return _compute_rao_p(lambdas, rank, 1, self.degrees_of_freedom + 1).where(
            sizes == 1, _compute_rao_p(lambdas, rank, 2, self.degrees_of_freedom + 2)
        )

    def _compute_partial_bases(self, blocks: list[list[int]]) -> Tensor:
        """Return a zero-padded orthonormal basis of each block's unique part of ``span``, ``[blocks, 2, columns]``."""
        ends = torch.tensor([[block[0], block[-1]] for block in blocks])
        basis = torch.linalg.qr(self.inverse[ends].mT).Q.mT
        basis[ends[:, 0] == ends[:, 1], 1] = 0
        return basis

    @cached_property
    def _overlap(self) -> Tensor:
        return self.span[:, 1:].T @ self.means.whitened

    def _compute_log_complements(self, rank: int) -> Tensor:
        """Return ``log(1 − ρ²)`` of the canonical correlations with the first ``rank`` components, ``ρ`` descending."""
        part = self._overlap[:, :rank]
        squares = torch.linalg.eigvalsh(part @ part.T if len(part) < rank else part.T @ part)
        return torch.log1p(-squares.flip(0).clamp(0, 1 - 1e-9))

    def compute_log_lambda(self, rank: int) -> float:
        """Return the log of Wilks' Λ in the first ``rank`` components. Lower is a better fit."""
        return float(self._compute_log_complements(rank).sum())

    @property
    def leading_combination(self) -> Tensor:
        """The linear combination of fitted columns that explains the most variance."""
        return self.inverse[:, 1:] @ torch.linalg.svd(self.effects[1:], False).U[:, 0]

    @cached_property
    def best_component_count(self) -> int:
        """The number of components at which the fitted columns are most significant."""
        ranks, size, count = self._component_counts, len(self.span) - 1, self.span.shape[1] - 1
        excess = [(-(size - (r + count + 1) / 2) * self.compute_log_lambda(r) - count * r) / r**0.5 for r in ranks]
        return ranks[int(np.argmax(excess))]

    @property
    def _component_counts(self) -> list[int]:
        return list_component_counts(max(1, min(self.means.whitened.shape[1], self.degrees_of_freedom // 2)), 4)

    def estimate_dims(self, thresholds: TermThresholds) -> int:
        """Count the layout's dimensions that are significant and explain at least ``thresholds.margin`` of it."""
        layout_variances = torch.linalg.svdvals(self.effects[1:]).square()
        size, count, dim_count = len(self.span) - 1, self.span.shape[1] - 1, 1
        for rank in self._component_counts:
            # Bartlett's test that all canonical correlations after the first j are zero.
            tail_statistics = -self._compute_log_complements(rank).flip(0).cumsum(0).flip(0).numpy()
            first = np.arange(len(tail_statistics))
            p = chdtrc((rank - first) * (count - first), (size - (rank + count + 1) / 2) * tail_statistics)
            dim_count = max(dim_count, int((p * len(self._component_counts) < thresholds.alpha).cumprod().sum()))
        if self.degrees_of_freedom >= count / 2:
            noise = float(self._axes[0][:1].sum())
            dim_count = max(dim_count, int((layout_variances > 3 * noise).sum()))
        return max(1, min(dim_count, int((layout_variances >= thresholds.margin * self.explained_variance).sum())))


def list_component_counts(max_count: int, ratio: int = 2) -> list[int]:
    """Return the powers of ``ratio`` below ``max_count``, followed by ``max_count``."""
    return sorted({max_count, *(ratio**power for power in range(12) if ratio**power < max_count)})


def compute_wilks_test(overlap: Tensor, degrees_of_freedom: int) -> tuple[Tensor, Tensor]:
    """Return the p-value and chance-corrected mean canonical R² of ``[candidates, k, components]`` cosines."""
    grams, (_, k, max_count) = _compute_cumulative_grams(overlap), overlap.shape
    chance = overlap.new_tensor(list_component_counts(max_count)) / degrees_of_freedom
    strength = ((grams.diagonal(dim1=2, dim2=3).mean(2) - chance) / (1 - chance)).amax(1)
    return _compute_rao_p(
        torch.linalg.det(torch.eye(k, dtype=grams.dtype) - grams), max_count, k, degrees_of_freedom
    ), strength.clamp_min(0)


def _compute_cumulative_grams(a: Tensor) -> Tensor:
    """Return ``a @ a.mT`` over the first 1, 2, 4, … columns of ``a``."""
    ends = torch.tensor(list_component_counts(a.shape[2])) - 1
    return (a[:, :, None] * a[:, None]).cumsum(-1)[..., ends].permute(0, 3, 1, 2)


def _compute_rao_p(lambdas: Tensor, max_count: int, k: int, degrees_of_freedom: int) -> Tensor:
    """Return the Bonferroni-corrected minimum p over component counts of Rao's F test (exact for ``k`` ≤ 2)."""
    ranks = np.array(list_component_counts(max_count))
    squares = ranks**2 + k**2
    exponent = np.sqrt(np.where(squares > 5, (ranks**2 * k**2 - 4) / np.maximum(squares - 5, 1), 1))
    numerator_dof = ranks * k
    denominator_dof = np.maximum((degrees_of_freedom - (ranks + k + 1) / 2) * exponent - ranks * k / 2 + 1, 1)
    ratio = (lambdas.clamp(1e-200, 1).numpy() ** (-1 / exponent) - 1) * denominator_dof / numerator_dof
    return torch.from_numpy(fdtrc(numerator_dof, denominator_dof, ratio).min(1) * len(ranks)).clamp_max(1)
