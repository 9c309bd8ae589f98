"""Projection pursuit for directions of whitened rows along which the values form discrete levels.

Cheap fixed-point iterations produce diverse starting directions. Newton steps then minimise each one's entropy.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import apply_linear
from shapeprobe.discovery.search.density import (
    BIN_WIDTH,
    assign_bins,
    build_smoothing_kernel,
    count_bins,
    get_bin_centres,
)

_BLOCK_SIZE = 2048
_MAX_STEP_NORM = 0.7
#: Bandwidths, in standard deviations. The coarse one converges from further away; the fine one resolves close levels.
COARSE_BANDWIDTH, FINE_BANDWIDTH = 0.3, 0.12
_DUPLICATE_COSINE = 0.95
#: With fewer rows than this per component, projection pursuit only overfits.
MIN_ROWS_PER_COMPONENT = 8

#: Maps ``[k, rows]`` coordinates to each row's weight in the update of each direction.
ContrastFunction = Callable[[Tensor], Tensor]


def compute_skew_contrast(coordinates: Tensor) -> Tensor:
    """Return the contrast for skewness, which two levels of unequal size have, clamped for robustness to outliers."""
    return coordinates.clamp(-2.5, 2.5).square_()


def compute_bimodal_contrast(coordinates: Tensor) -> Tensor:
    """Return the contrast for sub-Gaussian ``coordinates``, such as two balanced levels, ignoring heavy tails."""
    saturated = coordinates.mul(2).tanh_()
    # FastICA subtracts the mean derivative. Capped below the Gaussian value 0.73, it converges only to bimodal axes.
    slope = (2 - 2 * saturated.square().mean(1, keepdim=True)).clamp_max(0.65)
    return saturated.addcmul_(coordinates, slope, value=-1)


def iterate_fixed_point(z: Tensor, directions: Tensor, contrast: ContrastFunction, steps: int) -> Tensor:
    """Run ``steps`` fixed-point iterations of ``contrast``, keeping ``directions`` mutually orthogonal."""
    blocks = z.split(_BLOCK_SIZE)
    for _ in range(steps):
        directions = orthonormalise_rows(
            _multiply_blocks((contrast(apply_linear(directions, block)) for block in blocks), blocks)
        )
    return directions


def orthonormalise_rows(directions: Tensor) -> Tensor:
    """Return the matrix with orthonormal rows that is nearest to ``directions``."""
    eigenvalues, eigenvectors = torch.linalg.eigh((directions @ directions.T).double())
    inverse_root = (
        eigenvectors * eigenvalues.clamp_min(1e-10 * float(eigenvalues[-1]) + 1e-300).rsqrt()
    ) @ eigenvectors.T
    return normalize(inverse_root.float() @ directions)


def minimise_entropy(z: Tensor, directions: Tensor, steps: int, bandwidth: float = COARSE_BANDWIDTH) -> Tensor:
    """Take Newton steps on each direction's entropy, with no orthogonality between directions.

    The step is FastICA's, with the score function of the direction's own smoothed histogram as its non-linearity.
    """
    blocks, smoothing = z.split(_BLOCK_SIZE), build_smoothing_kernel(bandwidth, z.device)
    for _ in range(steps):
        bins = [assign_bins(apply_linear(directions, block)) for block in blocks]
        counts = _sum_bin_counts(bins)
        negative_log_density = -(counts @ smoothing + 0.05).log()
        score = torch.gradient(negative_log_density, spacing=BIN_WIDTH, dim=1)[0]
        curvature = (torch.gradient(score, spacing=BIN_WIDTH, dim=1)[0] * counts).sum(1, keepdim=True) / len(z)
        gradient = _multiply_blocks((score.gather(1, block_bins) for block_bins in bins), blocks) / len(z)
        parallel = (gradient * directions).sum(1, keepdim=True)
        step = (gradient - parallel * directions) / (curvature - parallel).clamp_min(0.02)
        directions = normalize(directions - step.renorm(2, 0, _MAX_STEP_NORM))
    return directions


def solve_two_means(coordinates: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the between-cluster variance fraction and threshold of 2-means on standardised ``[k, rows]`` blocks."""
    counts, bin_centres = _sum_bin_counts(map(assign_bins, coordinates)), get_bin_centres(coordinates[0].device)
    fractions = counts / counts.sum(1, keepdim=True)
    cdf, sums = fractions.cumsum(1), (fractions * bin_centres).cumsum(1)
    between_variance, cut = ((sums - cdf * sums[:, -1:]).square() / (cdf * (1 - cdf)).clamp_min(0.01)).max(1)
    return between_variance, bin_centres[cut, None] + BIN_WIDTH / 2


def fit_two_levels(z: Tensor, directions: Tensor, steps: int) -> Tensor:
    """Alternate 2-means along each of ``directions`` with a least-squares fit to the two clusters.

    Entropy minimisation can stop at one sharp peak with a tail. This continues from there to two levels, if any.
    """
    blocks, mean = z.split(_BLOCK_SIZE), z.mean(0)
    for _ in range(steps):
        coordinates = [apply_linear(directions, block) for block in blocks]
        cuts = solve_two_means(coordinates)[1]
        assignments = [block_coordinates.sub_(cuts).mul_(10).sigmoid_() for block_coordinates in coordinates]
        upper_counts = torch.stack([assignment.sum(1, keepdim=True) for assignment in assignments]).sum(0)
        directions = normalize(_multiply_blocks(assignments, blocks) - upper_counts * mean)
    return directions


def _sum_bin_counts(bins: Iterable[Tensor]) -> Tensor:
    return torch.stack([count_bins(block) for block in bins]).sum(0)


def _multiply_blocks(weights: Iterable[Tensor], blocks: Sequence[Tensor]) -> Tensor:
    """Return ``weights @ z``, computed over the row ``blocks`` of ``z`` for CPU cache locality."""
    return torch.stack(
        [apply_linear(block_weights, block.T) for block_weights, block in zip(weights, blocks, strict=True)]
    ).sum(0)


def find_distinct(directions: Tensor, known: Tensor) -> Tensor:
    """Return a mask of the unit ``directions`` that duplicate neither a ``known`` nor an earlier direction."""
    is_duplicate = (directions @ torch.cat([known, directions]).T).abs().tril(len(known) - 1) > _DUPLICATE_COSINE
    return ~is_duplicate.any(1)
