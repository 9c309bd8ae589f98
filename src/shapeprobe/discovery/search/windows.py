"""Starting directions for variables that are weak relative to a site's heavy tails.

A variable lies mostly in the principal components of similar variance, so each window of adjacent components is
searched separately, where there is less noise to mask it.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from shapeprobe.core.numerics import apply_linear, compute_gram
from shapeprobe.discovery.search import pursuit

WINDOW_SIZE = 16
# The repeated search uses only the rows whose norm is below this quantile.
_NORM_QUANTILE = 0.65


def find_light_tailed_directions(z: Tensor, variance: Tensor) -> Tensor:
    """Return light-tailed directions of ``z``, whose components had ``variance`` before whitening.

    Rows of large norm determine the tails and the order of the components, so the search is repeated without them.
    """
    norms = z.norm(dim=1)
    inliers = z[norms <= norms.quantile(_NORM_QUANTILE)]
    inliers = (inliers - inliers.mean(0)) * variance.sqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(compute_gram(inliers) / len(inliers))
    whiten = (eigenvectors / eigenvalues.clamp_min(1e-6 * float(eigenvalues[-1])).sqrt()).flip(1).T
    return torch.cat(
        [_search_windows(z), normalize(_search_windows(apply_linear(inliers, whiten)) @ whiten * variance.sqrt())]
    )


def _search_windows(z: Tensor) -> Tensor:
    rank, axes, starts = z.shape[1], torch.eye(WINDOW_SIZE, device=z.device), []
    for start in range(rank - WINDOW_SIZE, rank // 8 - 1, -WINDOW_SIZE // 4):
        window = z[:, start : start + WINDOW_SIZE].contiguous()
        rotated = pursuit.iterate_fixed_point(window, axes, pursuit.compute_bimodal_contrast, 20)
        lightest = apply_linear(rotated, window).abs().mean(1).topk(WINDOW_SIZE // 4).indices
        starts.append(pad(rotated[lightest], (start, rank - start - WINDOW_SIZE)))
    light_tailed = _minimise_tails(z, torch.cat([z[:0], *starts]))
    return pursuit.minimise_entropy(z, torch.cat([light_tailed, _fit_three_levels(z, light_tailed)]), 6, 0.2)


def _minimise_tails(z: Tensor, directions: Tensor) -> Tensor:
    """Take gradient steps that penalise values beyond the range of balanced levels; entropy would favour the tails."""
    for _ in range(20):
        coordinates = apply_linear(directions, z)
        gradient = apply_linear((coordinates.abs() - 1.3).clamp(0, 1.5) * coordinates.sign(), z.T) / len(z)
        gradient -= (gradient * directions).sum(1, keepdim=True) * directions
        directions = normalize(directions - (4 * gradient).renorm(2, 0, 0.5))
    return directions


def _fit_three_levels(z: Tensor, directions: Tensor) -> Tensor:
    """Alternately assign each row to the nearest of three balanced levels and refit by least squares."""
    for _ in range(20):
        coordinates = apply_linear(directions, z)
        levels = (8 * (coordinates - 0.62)).sigmoid() + (8 * (coordinates + 0.62)).sigmoid() - 1
        # Subtracting part of the previous direction accelerates convergence, as in FastICA.
        directions = normalize(apply_linear(levels, z.T) / len(z) - 0.25 * directions)
    return directions
