"""Planes with radial structure: the rows lie on two concentric rings, or on one ring with an empty centre."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from shapeprobe.core.numerics import Random, apply_linear, orthonormalise_matrices
from shapeprobe.discovery.search.candidates import (
    DirectionCandidate,
    compute_complement_basis,
    compute_explained_fractions,
    select_bimodal_directions,
    stack_directions,
)
from shapeprobe.discovery.search.density import (
    BIN_WIDTH,
    assign_bins,
    build_smoothing_kernel,
    count_bins,
    get_bin_centres,
)
from shapeprobe.discovery.search.density_minima import (
    BonferroniTester,
    MinimumScore,
    compare_windows,
    find_density_minima,
    quantise_coordinate,
)
from shapeprobe.discovery.search.halves import SplitHalves, TimeBudget
from shapeprobe.geometry.curve import MIN_ORDERED_CLASSES

_SEARCH_RANKS, _MAX_ROW_COUNT = (4, 8, 96), 3000
_WINDOW_SIZE, _MAX_WINDOWED_RANK = 6, 40
_START_COUNT, _PLANES_PER_WINDOW, _STEP_COUNT = 32, 4, 20
# Radii are multiplied by this factor to fill the histogram bins of a standardised coordinate.
_RADIUS_SCALE = 2.0
# In whitened units, where one thin ring has radius √2.
_HOLE_RADIUS = 0.7
_MAX_CLUSTERS = 32
# Mutual information uses a grid of this size, and must exceed that of shuffled data by this many nats.
_GRID_SIZE, _MIN_EXCESS_INFORMATION = 11, 0.05


@dataclass(frozen=True, eq=False)
class RadialPlane:
    """Two orthonormal ``axes`` in whitened coordinates. ``cut`` is the radius between two rings; ``None`` for one."""

    axes: Tensor
    cut: float | None
    score: MinimumScore

    def compute_radii(self, z: Tensor) -> Tensor:
        return (z @ self.axes.T).norm(dim=1)

    def compute_angles(self, z: Tensor) -> Tensor:
        x, y = (z @ self.axes.T).T
        return torch.atan2(y, x)


def find_planes(
    halves: SplitHalves, known: list[DirectionCandidate], tester: BonferroniTester, budget: TimeBudget, random: Random
) -> list[RadialPlane]:
    """Return the significant radial planes in descending order of clarity, given the ``known`` variables."""
    z, planes = halves.searched.z[:_MAX_ROW_COUNT], list[RadialPlane]()
    bimodal = select_bimodal_directions(known, z)
    for axes in _propose_planes(z, known, budget, random):
        plane = None if _is_oblique_projection(axes, bimodal) else _test_plane(axes, halves, tester)
        if plane and _has_radial_structure(plane, halves.held_out.z[:_MAX_ROW_COUNT], random):
            planes.append(plane)
    selected: list[RadialPlane] = []
    for plane in sorted(planes, key=lambda plane: -plane.score.lower_bound):
        # A plane that shares one of its two directions with another is an oblique projection of the same rings.
        if all((plane.axes @ other.axes.T).square().sum() < 0.75 for other in selected):
            selected.append(plane)
    return selected


def _propose_planes(z: Tensor, known: list[DirectionCandidate], budget: TimeBudget, random: Random) -> Iterator[Tensor]:
    """Yield planes orthogonal to the bimodal ``known`` variables, any two of which span a low-entropy plane."""
    complement = compute_complement_basis(known, z)[: _SEARCH_RANKS[-1]]
    z = apply_linear(z, complement)
    projected = stack_directions(known, complement) @ complement.T
    rank = len(complement)
    initial_planes = [_pair_directions(z, normalize(projected[projected.norm(dim=1) > 0.7]))]
    # A ring has equal variance on both axes, so they lie among adjacent principal components.
    for start in range(0, min(rank - 1, _MAX_WINDOWED_RANK), 2):
        if budget.has_time_left():
            window = z[:, start : start + _WINDOW_SIZE].contiguous()
            initial_planes.append(pad(_search_window(window, random), (start, rank - start - window.shape[1])))
    for leading_rank in sorted({min(leading_rank, rank) for leading_rank in _SEARCH_RANKS} - {0, 1}):
        starts = torch.cat(initial_planes)[..., :leading_rank]
        starts = orthonormalise_matrices(starts[starts.square().sum((1, 2)) > 1.5])
        for optimise in (_minimise_radial_entropy, _fit_two_rings):
            if budget.has_time_left():
                yield from (
                    _deduplicate_planes(optimise(z[:, :leading_rank].contiguous(), starts)) @ complement[:leading_rank]
                )


def _search_window(z: Tensor, random: Random) -> Tensor:
    """Return the planes in ``z`` whose radii have a density minimum, or else the lowest standard deviation."""
    pairs = torch.eye(z.shape[1], device=z.device)[torch.triu_indices(z.shape[1], z.shape[1], 1).T]
    planes = _deduplicate_planes(
        _minimise_radial_entropy(
            z, torch.cat([pairs, orthonormalise_matrices(random.normal(_START_COUNT, 2, z.shape[1]))])
        )
    )
    radii = (planes @ z.T).norm(dim=1)
    has_minimum = radii.new_tensor([bool(minima) for minima in find_density_minima(_RADIUS_SCALE * radii, 2)])
    return planes[(radii.std(1) - has_minimum).argsort()[:_PLANES_PER_WINDOW]]


def _pair_directions(z: Tensor, directions: Tensor) -> Tensor:
    """Pair ``directions`` with each other and with the axes whose variance depends on them: ``[starts, 2, rank]``."""
    if z.shape[1] < 2:
        return z.new_zeros(0, 2, z.shape[1])
    pair_count = min(len(directions), _WINDOW_SIZE)
    starts, leading = [directions[torch.triu_indices(pair_count, pair_count, 1).T]], z[:, :_MAX_WINDOWED_RANK]
    for direction in directions[:_START_COUNT]:
        magnitudes, leading_direction = (z @ direction).abs(), direction[:_MAX_WINDOWED_RANK]
        residuals = (leading - (z @ direction)[:, None] * leading_direction).clamp(-3, 3)
        for weights in (magnitudes.clamp_max(2), magnitudes.clamp_max(0.5)):
            partners = torch.linalg.eigh((residuals * (weights - weights.mean())[:, None]).T @ residuals)[1].T[[0, -1]]
            starts.append(
                torch.stack([direction.expand(2, -1), pad(partners, (0, z.shape[1] - len(leading_direction)))], 1)
            )
    return orthonormalise_matrices(torch.cat(starts))


def _fit_two_rings(z: Tensor, planes: Tensor) -> Tensor:
    """Alternately assign each row to the nearer of two rings and refit ``planes`` by least squares.

    Its basin of attraction is smaller than that of entropy minimisation, but it is robust to sparse units.
    """
    for _ in range(_STEP_COUNT if len(planes) else 0):
        points = apply_linear(planes.flatten(0, 1), z).unflatten(0, (-1, 2))
        radii = points.square().sum(1, keepdim=True).sqrt().clamp_min(1e-6)
        outer = (radii > radii.mean(2, keepdim=True)).float()
        rings = sum(side * (side * radii).sum(2, True) / side.sum(2, True).clamp_min(1) for side in (outer, 1 - outer))
        planes = orthonormalise_matrices(apply_linear((points * rings / radii).flatten(0, 1), z.T).view_as(planes))
    return planes


def _minimise_radial_entropy(z: Tensor, planes: Tensor) -> Tensor:
    """Take Newton steps on the entropy of each of ``planes``, with a radially symmetric density estimate."""
    bin_centres, smoothing = get_bin_centres(z.device), build_smoothing_kernel(0.3, z.device)
    area = (bin_centres.clamp_min(0) @ smoothing).clamp_min(1e-6)
    for _ in range(_STEP_COUNT if len(planes) else 0):
        points = apply_linear(planes.flatten(0, 1), z).unflatten(0, (-1, 2))
        bins = assign_bins(_RADIUS_SCALE * points.square().sum(1).sqrt())
        counts = count_bins(bins)
        negative_log_density = -((counts @ smoothing) / area + 0.02).log()
        score = torch.gradient(negative_log_density, spacing=BIN_WIDTH / _RADIUS_SCALE, dim=1)[0]
        radial_weight = score / (bin_centres / _RADIUS_SCALE).clamp_min(0.1)
        score_derivative = torch.gradient(score, spacing=BIN_WIDTH / _RADIUS_SCALE, dim=1)[0]
        curvature = ((radial_weight + score_derivative) * counts).sum(1)[:, None, None] / (2 * len(z))
        gradient = apply_linear((radial_weight.gather(1, bins)[:, None] * points).flatten(0, 1), z.T).view_as(
            planes
        ) / len(z)
        in_plane = gradient @ planes.mT
        hessian = (curvature - in_plane.diagonal(dim1=1, dim2=2)[..., None]).clamp_min(0.05)
        planes = orthonormalise_matrices(planes - ((gradient - in_plane @ planes) / hessian).renorm(2, 0, 0.7))
    return planes


def _deduplicate_planes(planes: Tensor) -> Tensor:
    overlap = torch.einsum("aik,bjk->abij", planes, planes).square().sum((2, 3))
    return planes[~(overlap.tril(-1) > 1.9).any(1)]


def _is_oblique_projection(axes: Tensor, known: Tensor) -> bool:
    """Return whether ``axes`` combine three or more ``known`` variables, whose clusters can project onto rings."""
    directions = torch.cat([axes, known]).cpu().double()
    fractions = compute_explained_fractions(directions @ directions.T, [0, 1], list(range(2, len(directions))), 6)
    return len(fractions) > 2 and fractions[1] < 0.8 < 0.9 < fractions[-1]


def _test_plane(axes: Tensor, halves: SplitHalves, tester: BonferroniTester) -> RadialPlane | None:
    searched, held_out = ((half.z @ axes.T).norm(dim=1) for half in halves)
    minima = find_density_minima(_RADIUS_SCALE * searched[None])[0]
    if minima and (significant := tester.test_minima(minima, _RADIUS_SCALE * held_out, halves.held_out.blocks)):
        cut, score = max(significant.items(), key=lambda entry: entry[1].lower_bound)
        return RadialPlane(axes, cut / _RADIUS_SCALE, score)

    def select_windows(radii: Tensor) -> tuple[Tensor, Tensor]:
        """Return the masks of the ring and of the centre, two regions of equal area."""
        return (radii.square() - 2).abs() < _HOLE_RADIUS**2 / 2, radii < _HOLE_RADIUS

    ring_count, centre_count = (int(window.sum()) for window in select_windows(searched))
    if ring_count < 3 * centre_count + 20:
        return None
    score = compare_windows(*select_windows(held_out), halves.held_out.blocks)
    return RadialPlane(axes, None, score) if tester.record_test(score) else None


def _has_radial_structure(plane: RadialPlane, z: Tensor, random: Random) -> bool:
    """Return whether the rings of ``plane`` cover all angles and are not explained by independent variables."""
    points, radii = z @ plane.axes.T, plane.compute_radii(z)
    outer = radii > (_HOLE_RADIUS if plane.cut is None else plane.cut)
    # Fewer than five clusters, or a one-sided arc, give a large low harmonic. Four clusters may still form two rings.
    phases = torch.arange(1, 5 if plane.cut is None else 3, device=z.device)[:, None] * plane.compute_angles(z)[outer]
    if torch.hypot(phases.cos().mean(1), phases.sin().mean(1)).max() > 0.4:
        return False
    if plane.cut is not None:
        centred = outer.float() - outer.float().mean()
        is_linear = (centred @ z / len(z)).square().sum() > 0.5 * centred.var()
        is_norm = torch.stack([centred, z.square().sum(1) - radii.square()]).corrcoef()[0, 1] > 0.6
        if is_linear or is_norm:
            return False
    shuffled = torch.stack([points[:, 0], points[random.permutation(len(z)), 1]], 1)
    return _compute_min_information(points) > _compute_min_information(shuffled) + _MIN_EXCESS_INFORMATION


def _compute_min_information(points: Tensor) -> float:
    """Return the mutual information of 2-D ``points``, minimised over rotations; 0 for independent variables."""
    angles = torch.linspace(0, math.pi / 2, 46, device=points.device)[:, None]
    x, y = points.T
    rotated = angles.cos() * x + angles.sin() * y, angles.cos() * y - angles.sin() * x
    first, second = ((2 * axis + _GRID_SIZE / 2).clamp(0, _GRID_SIZE - 1).long() for axis in rotated)
    joint = count_bins(first * _GRID_SIZE + second)[:, : _GRID_SIZE**2].unflatten(1, (_GRID_SIZE, _GRID_SIZE)) / len(
        points
    )
    marginal_product = joint.sum(1, keepdim=True) * joint.sum(2, keepdim=True)
    return float((joint.xlogy(joint) - joint.xlogy(marginal_product)).sum((1, 2)).min())


def fit_angular_clusters(
    plane: RadialPlane, halves: SplitHalves, tester: BonferroniTester
) -> Callable[[Tensor], Tensor] | None:
    """Return a function from whitened rows to cluster indices in angular order; ``None`` for a continuous ring."""
    angles = plane.compute_angles(halves.searched.z)
    grid = torch.linspace(-math.pi, math.pi, 90, device=angles.device)
    branch_cut = grid[(400 * ((angles[:_MAX_ROW_COUNT, None] - grid).cos() - 1)).clamp_min(-30).exp().sum(0).argmin()]

    def compute_unwrapped_angles(z: Tensor) -> Tensor:
        return 3 * ((plane.compute_angles(z) - branch_cut) % (2 * math.pi) - math.pi)

    minima = find_density_minima(compute_unwrapped_angles(halves.searched.z)[None], _MAX_CLUSTERS)[0]
    cuts = list(tester.test_minima(minima, compute_unwrapped_angles(halves.held_out.z), halves.held_out.blocks))
    return (
        (lambda z: quantise_coordinate(compute_unwrapped_angles(z), cuts))
        if len(cuts) + 1 >= MIN_ORDERED_CLASSES
        else None
    )
