"""PCA whitening, computed once per site and shared by every probe and shape."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.core.numerics import apply_linear, compute_gram

# Variances below this fraction of the largest are float32 rounding error.
_MIN_RELATIVE_VARIANCE = 1e-11
# Above this fraction of the largest variance, float32 products whiten a component to within 1%.
_MIN_FLOAT32_VARIANCE = 1e-6
# The kurtosis of a unit that is active on one row in fifteen.
_SPARSE_KURTOSIS = 15
# A unit's standard deviation counts as at most this multiple of the upper quartile, however the unit was scaled.
_MAX_GAIN = 10


def invert_std(mean: Tensor, std: Tensor) -> Tensor:
    """Return ``1 / std`` for each unit, or zero for a unit that is constant up to rounding error."""
    # Trained models have units of magnitude 1e-30. If standardised, they would let a tiny edit dominate a probe.
    is_active = std > 1e-6 * mean.abs().maximum(std[std > 0].nanmedian().nan_to_num())
    return torch.where(is_active, 1 / std, 0)


@dataclass(frozen=True, eq=False)
class WhiteningBasis:
    """Standardise, rotate onto the principal axes, and whiten: ``z = (x − mean) @ whiten``.

    ``variance`` is that of each axis before whitening, largest first. A penalty ``‖w‖²`` on standardised
    units is therefore ``Σ wⱼ² / varianceⱼ`` on ``z``.
    """

    mean: Tensor
    whiten: Tensor
    unwhiten: Tensor
    variance: Tensor

    @classmethod
    def fit(
        cls, x: Tensor, *, precise: bool = True, damp_sparse: bool = False, keep_dominant: bool = False
    ) -> "WhiteningBasis":
        """Fit the basis to ``[rows, width]`` activations ``x``.

        ``precise`` computes in float64, except for float32 data with ``width > rows`` whose axes float32 resolves.
        Without it, the lowest-variance axes are only approximately whitened. With ``damp_sparse``, a sparse unit is
        never scaled up more than a dense one; with ``keep_dominant`` too, a high-variance unit stays larger than the
        others.
        """
        rows, width = x.shape
        mean = x.mean(0)
        if precise and width > rows and x.dtype == torch.float32:
            z, std, inverse_std = _standardise_units(x - mean, mean, damp_sparse, keep_dominant)
            if (resolved := _compute_float32_axes(z)) is not None:
                return cls._from_axes(mean, std, inverse_std, *resolved)
        z, std, inverse_std = _standardise_units(
            (x - mean).double() if precise else x - mean, mean, damp_sparse, keep_dominant
        )
        return cls._from_axes(mean, std, inverse_std, *_compute_principal_axes(z, precise))

    @classmethod
    def _from_axes(
        cls, mean: Tensor, std: Tensor, inverse_std: Tensor, variance: Tensor, axes: Tensor
    ) -> "WhiteningBasis":
        is_active = inverse_std > 0
        if not is_active.any():
            variance, axes = std.new_ones(1), std.new_zeros(len(std), 1)
        whiten = (axes * inverse_std[:, None]).div_(variance.sqrt())
        unwhiten = axes.mul_((std * is_active)[:, None]).mul_(variance.sqrt()).T
        return cls(mean.float(), whiten.float(), unwhiten.float(), variance.float())

    @classmethod
    def fit_in_subspace(cls, x: Tensor, subspace: Tensor) -> "WhiteningBasis":
        """Fit a basis that depends only on ``x @ subspace`` and whose inverse maps into ``subspace``."""
        mean = x.mean(0)
        inner = cls.fit((x - mean) @ subspace)
        unwhiten = inner.unwhiten.double() @ torch.linalg.pinv(subspace.double())
        return cls(mean, subspace @ inner.whiten, unwhiten.float(), inner.variance)

    @property
    def rank(self) -> int:
        return len(self.variance)

    def __call__(self, x: Tensor) -> Tensor:
        return apply_linear(x - self.mean, self.whiten.T)


def _standardise_units(
    centred: Tensor, mean: Tensor, damp_sparse: bool, keep_dominant: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Standardise ``centred`` in place. Return it with each unit's standard deviation and scale factor."""
    centred -= centred.mean(0)
    std = (sum(block.square().sum(0) for block in centred.split(512)) / centred.new_tensor(len(centred))).sqrt()
    inverse_std = invert_std(mean, std)
    centred.mul_(inverse_std)
    if damp_sparse:
        # A sparse unit's standard deviation comes from a few rows, and a new row can be a thousand times larger.
        fourth_moments = torch.stack([block.square().square_().sum(0) for block in centred.split(512)]).sum(0)
        if len(active_std := std[inverse_std > 0]):
            upper_quartile = active_std.quantile(0.75)
            damping = (std / upper_quartile).clamp_max(1)
            gains = _compute_gains(std, active_std) if keep_dominant else 1
            factors = torch.where(fourth_moments > _SPARSE_KURTOSIS * len(centred), damping, gains)
            return centred.mul_(factors), std / factors, inverse_std * factors
    return centred, std, inverse_std


def _compute_gains(std: Tensor, active_std: Tensor) -> Tensor:
    """Return each unit's standard deviation after scaling: 1, or its ratio to the root mean square if larger.

    A rotation gives every unit about that root mean square, and a high-variance direction stays a leading component.
    Keeping the ratio makes it one too where it is a single unit.
    """
    limit = _MAX_GAIN * active_std.quantile(0.75)
    return (std.minimum(limit) / active_std.minimum(limit).square().mean().sqrt()).clamp_min(1)


def _compute_principal_axes(z: Tensor, precise: bool) -> tuple[Tensor, Tensor]:
    """Return descending variances and ``[width, rank]`` axes, from the smaller of the two Gram matrices."""
    rows, width = z.shape
    wide = width > rows
    variance, axes = torch.linalg.eigh(compute_gram(z.T if wide else z) / rows)
    variance, axes = variance.flip(0), axes.flip(1)
    if precise or wide:
        is_significant = variance > variance[0] * (_MIN_RELATIVE_VARIANCE if precise else 1e-6)
        variance, axes = variance[is_significant], axes[:, is_significant]
    variance = variance.clamp_min(1e-30 if precise else 1e-4)
    return variance, (apply_linear(z.T, axes.T).div_((rows * variance).sqrt()) if wide else axes)


def _compute_float32_axes(z: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the variances and axes of a wide ``z`` in float32, or ``None`` if a non-negligible axis is unresolved."""
    products = compute_gram(z.T).double().div_(len(z))
    # Double centring makes the eigenvalue that centred rows always lack exactly zero.
    products -= products.mean(0)
    products -= products.mean(1, keepdim=True)
    variance, scores = (part.float() for part in torch.linalg.eigh(products))
    unresolved_count = int((variance <= _MIN_FLOAT32_VARIANCE * variance[-1]).sum())
    # Eigenvalues this small are rounding error, so measure the variance along their eigenvectors directly.
    if (
        unresolved_count == len(z)
        or (
            apply_linear(scores[:, :unresolved_count].T, z.T).square().sum(1) / len(z)
            > _MIN_RELATIVE_VARIANCE * variance[-1]
        ).any()
    ):
        return None
    variance = variance[unresolved_count:].flip(0)
    return variance, apply_linear((scores[:, unresolved_count:].flip(1) / (len(z) * variance).sqrt()).T, z.T).T
