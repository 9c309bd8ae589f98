"""Affine maps that remove the covariance between activations and labels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.solvers.whitening import WhiteningBasis

# Singular values below this fraction of the largest are rounding errors.
_RANK_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class AffineEraser:
    """The affine map ``x − (x − mean) @ read @ write``, computed in float64."""

    mean: Tensor  # [width]
    read: Tensor  # [width, rank]
    write: Tensor  # [rank, width]

    def __call__(self, x: Tensor) -> Tensor:
        return (x.double() - (x.double() - self.mean) @ self.read @ self.write).to(x.dtype)


def fit_leace(x: Tensor, labels: Tensor) -> AffineEraser:
    """Least-squares concept erasure (Belrose et al. 2023, Theorem 4.3), for ``[rows, columns]`` labels.

    Of all affine maps whose output has zero covariance with ``labels``, it changes ``x`` least. With ``W`` the
    whitening matrix and ``P`` the projection onto the columns of ``W Σ_xy``, it is ``x − W⁺ P W (x − mean)``.
    """
    whiten, covariance = WhiteningBasis.fit(x).whiten.double(), _compute_cross_covariance(x, labels)
    whitened = covariance @ whiten
    # W⁺ P W = Σ_xy (W Σ_xy)⁺ W. In this form the covariance is removed exactly even though W is rounded to float32.
    return AffineEraser(x.double().mean(0), whiten @ torch.linalg.pinv(whitened, rtol=_RANK_TOLERANCE), covariance)


def fit_orthogonal_eraser(x: Tensor, labels: Tensor) -> AffineEraser:
    """Fit the orthogonal projection that removes the covariance with ``labels``: for classes, mean differences."""
    covariance = _compute_cross_covariance(x, labels)
    return AffineEraser(x.double().mean(0), torch.linalg.pinv(covariance, rtol=_RANK_TOLERANCE), covariance)


def compute_orthonormal_basis(matrix: Tensor) -> Tensor:
    """Return orthonormal columns that span the columns of ``matrix``."""
    left, singular_values, _ = torch.linalg.svd(matrix, full_matrices=False)
    return left[:, singular_values > _RANK_TOLERANCE * singular_values[0]]


def _compute_cross_covariance(x: Tensor, labels: Tensor) -> Tensor:
    """Return the ``[rank, width]`` cross-covariance, with ``labels`` whitened to remove scale and redundancy."""
    centred = labels.double() - labels.double().mean(0)
    basis = compute_orthonormal_basis(centred / centred.norm(dim=0).clamp_min(1e-300))
    return basis.T @ (x.double() - x.double().mean(0))
