"""Dimensionality reduction of a high-dimensional input before training.

A network trained to hide a concept memorises a few thousand rows if it has hundreds of input dimensions. Restricted to
the linear probes' directions and a few leading components, it generalises as well as those probes.
"""

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.solvers.linear import tune_linear
from shapeprobe.solvers.logistic import DesignMatrix
from shapeprobe.solvers.ridge import solve_least_squares
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis

MAX_NARROW_WIDTH = 64
_EXTRA_COMPONENTS = 4
#: If a linear probe scores below the second value, this many leading components are retained instead.
_NONLINEAR_EXTRA_COMPONENTS, _MIN_LINEAR_SCORE = 192, 0.9


def fit_input_projection(x: Tensor, labels: list[Target], seed: int) -> tuple[Tensor, Tensor]:
    """Return the mean of ``x`` and a projection to unit-variance features. A narrow ``x`` is only standardised."""
    if x.shape[1] <= MAX_NARROW_WIDTH:
        std = x.std(0)
        return x.mean(0), torch.diag(torch.where(std > 1e-6 * x.mean(0).abs(), 1 / std, 0))
    basis = WhiteningBasis.fit(x)
    z, is_val = basis(x), Random(seed, x.device).uniform(len(x)) < 0.15
    val_labels = [label[is_val] for label in labels]
    fits = tune_linear(
        DesignMatrix(z), [label.mask_labels(~is_val) for label in labels], z[is_val], val_labels, [1 / basis.variance]
    )
    probes = torch.cat([fit.weights[:, :-1] for fit in fits]).T
    is_linear = all(
        label.score(fit(z[is_val])) >= _MIN_LINEAR_SCORE for label, fit in zip(val_labels, fits, strict=True)
    )
    extra = torch.eye(
        basis.rank, min(basis.rank, _EXTRA_COMPONENTS if is_linear else _NONLINEAR_EXTRA_COMPONENTS), device=x.device
    )
    # Regress the probe directions out of the extra components, and whiten them again.
    extra = extra - probes @ solve_least_squares(z @ probes, z @ extra, torch.full_like(z[:, 0], 1 / len(z)))[:-1]
    left, singular_values, _ = torch.linalg.svd(extra, full_matrices=False)
    features = torch.cat([torch.nn.functional.normalize(probes, dim=0), left[:, singular_values > 0.3]], 1)
    return basis.mean, basis.whiten @ features
