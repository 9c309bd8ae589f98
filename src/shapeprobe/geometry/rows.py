"""Label-independent preprocessing of a site's rows, shared by the geometry fits of all concepts."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random, apply_linear, compute_gram

#: The maximum number of principal components that the tests use.
MAX_COMPONENT_COUNT = 128
_ROWS_FOR_SCALE, _ROWS_FOR_COMPONENTS = 200, 2000
# A unit is downscaled above this ratio to the 90th-percentile unit scale, and a row is downweighted above this ratio to
# the median row norm.
_MAX_UNIT_SCALE_RATIO, _MAX_ROW_NORM_RATIO = 8.0, 2.0


class RowPartition(NamedTuple):
    """Centred and scaled rows, with a weight and a group for each."""

    x: Tensor
    weights: Tensor
    groups: Tensor
    #: The index of each row in the label columns.
    label_indices: Tensor


@dataclass(frozen=True, eq=False)
class ScaledRows:
    """Preprocessed rows. ``fit`` selects the model; ``test`` only scores it, and is ``fit`` if none is held out."""

    fit: RowPartition
    test: RowPartition
    centre: Tensor
    scale: Tensor
    seed: int

    @classmethod
    def from_activations(
        cls,
        x: Tensor,
        test: Tensor | None = None,
        groups: Tensor | None = None,
        seed: int = 0,
        label_indices: Tensor | None = None,
    ) -> "ScaledRows":
        """Centre and scale ``x``. ``test`` masks held-out rows; ``label_indices`` maps rows to the label columns."""
        indices = torch.arange(len(x), device=x.device)
        fitting = indices if test is None else indices[~test]
        sample = x[fitting[Random(seed, x.device).permutation(len(fitting))[:_ROWS_FOR_SCALE]]].float()
        centre = sample.median(0).values
        deviations = (sample - centre).abs().mean(0)
        nonzero = deviations[deviations > 0]
        reference_scale = nonzero.quantile(0.9, interpolation="lower") if len(nonzero) else deviations.new_ones(())
        scale = (deviations / (_MAX_UNIT_SCALE_RATIO * reference_scale)).clamp_min(1)
        distances = ((sample - centre) / scale).norm(dim=1)
        median_norm = distances[distances > 0].median().nan_to_num(1.0)

        def build_partition(index: Tensor) -> RowPartition:
            scaled = x[index].float().sub_(centre).div_(scale)
            weights = (_MAX_ROW_NORM_RATIO * median_norm / scaled.norm(dim=1)).clamp_max(1).square()
            return RowPartition(
                scaled,
                weights,
                index if groups is None else groups[index],
                index if label_indices is None else label_indices[index],
            )

        fit = build_partition(fitting)
        return cls(fit, fit if test is None else build_partition(indices[test]), centre, scale, seed)

    @property
    def has_test_rows(self) -> bool:
        return self.test is not self.fit

    @cached_property
    def components(self) -> Tensor:
        """The leading principal directions, ``[width, k]``."""
        indices = Random(self.seed, self.centre.device).permutation(len(self.fit.x))[:_ROWS_FOR_COMPONENTS]
        return compute_principal_directions(centre_weighted(self.fit.x[indices], self.fit.weights[indices]), self.seed)

    @cached_property
    def scores(self) -> Tensor:
        """The fitting rows projected onto ``components``."""
        return apply_linear(self.fit.x, self.components.T)


def centre_weighted(x: Tensor, weights: Tensor) -> Tensor:
    """Subtract the weighted mean from ``x`` and scale by ``√weights``, for weighted least squares."""
    return (x - weights @ x / weights.sum()) * weights.sqrt()[:, None]


def compute_principal_directions(x: Tensor, seed: int) -> Tensor:
    """Return up to ``MAX_COMPONENT_COUNT`` principal directions of centred ``x``, from its smaller Gram matrix."""
    is_wide = len(x) < x.shape[1]
    # A narrow site is cheap to decompose in float64, and may encode a concept in a very low-variance direction.
    use_float64 = not is_wide and x.shape[1] <= MAX_COMPONENT_COUNT
    gram_matrix = compute_gram(x.T if is_wide else x.double() if use_float64 else x)
    if len(gram_matrix) <= 2 * MAX_COMPONENT_COUNT:
        variances, directions = torch.linalg.eigh(gram_matrix.double())
    else:
        span = Random(seed, x.device).normal(len(gram_matrix), MAX_COMPONENT_COUNT)
        for _ in range(3):
            span = torch.linalg.qr(gram_matrix @ span).Q
        variances, rotation = torch.linalg.eigh((span.T @ gram_matrix @ span).double())
        directions = span.double() @ rotation
    # Eigenvalues below this tolerance are rounding error of the Gram matrix.
    count = max(1, min(MAX_COMPONENT_COUNT, int((variances > (1e-11 if use_float64 else 3e-7) * variances[-1]).sum())))
    directions = directions[:, -count:].flip(1).to(x.dtype)
    return torch.nn.functional.normalize(apply_linear(x.T, directions.T), dim=0) if is_wide else directions


def average_by_level(x: Tensor, weights: Tensor, level: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the weighted mean of ``x`` and the total weight at each of ``count`` levels."""
    totals = weights.new_zeros(count).index_add_(0, level, weights)
    fractions = weights / totals.clamp_min(1e-30)[level]
    return x.new_zeros(count, x.shape[1]).index_add_(0, level, x * fractions[:, None]), totals
