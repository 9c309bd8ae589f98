"""Levels that split into two sublevels, as an occupied Othello square does into mine and theirs.

Such a split can be bimodal within the level, but masked over all rows by the rows outside the level.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from shapeprobe.core.numerics import apply_linear, compute_gram
from shapeprobe.discovery.search.candidates import DirectionCandidate, fit_levels, stack_directions
from shapeprobe.discovery.search.density_minima import BonferroniTester, DensityMinimum, find_density_minima
from shapeprobe.discovery.search.halves import SplitHalves
from shapeprobe.discovery.search.pursuit import (
    MIN_ROWS_PER_COMPONENT,
    compute_bimodal_contrast,
    find_distinct,
    iterate_fixed_point,
    minimise_entropy,
    solve_two_means,
)

_MAX_ROW_COUNT, _MIN_ROW_COUNT = 8000, 200
_MAX_STARTS = 8
# The between-cluster variance fraction: 0.64 for a Gaussian, and 0.72 at the minimum clarity.
_MAX_UNIMODAL_FRACTION = 0.7


class LevelSplitter:
    """Searches for splits within the levels of the two-level variables ``known``."""

    def __init__(self, known: list[DirectionCandidate], halves: SplitHalves, tester: BonferroniTester) -> None:
        self.known = known
        self.z = halves.searched.z[: 3 * _MAX_ROW_COUNT]
        self.held_out = halves.held_out
        self.tester = tester
        cuts = self.z.new_tensor([variable.cuts for variable in known])
        self.above = apply_linear(stack_directions(known, self.z), self.z) > cuts

    def split_level(self, index: int, level: int) -> tuple[list[DirectionCandidate], Tensor]:
        """Return both sides of each split of ``level`` of ``known[index]``, and directions that may split all rows."""
        parent, inside, parts, starts = self.known[index], self.above[index] == level, [], self.z[:0]
        for direction, centre, minimum in _find_bimodal_directions(self.z[inside.nonzero()[:_MAX_ROW_COUNT, 0]]):
            coordinate = self.z @ direction - centre
            above = coordinate > minimum.cut
            if self._is_known_variable(above, inside):
                continue
            if not _is_level_specific(coordinate, inside):
                starts = torch.cat([starts, normalize(direction[None])])
                continue
            z, blocks = self.held_out
            test_mask = parent.assign_levels(z) == level
            if significant := self.tester.test_minima(
                [minimum], (z @ direction - centre)[test_mask], blocks[test_mask]
            ):
                directions, _, cuts = fit_levels(self.z, torch.stack([inside & above, inside & ~above]).float())
                sides = zip(directions, cuts, strict=True)
                parts += [
                    DirectionCandidate(side, cut, list(significant.values()), parent) for side, cut in sides if cut
                ]
        return parts, starts

    def _is_known_variable(self, above: Tensor, inside: Tensor) -> bool:
        """Return whether the split ``above`` is a known variable that also varies outside ``inside``."""
        rows, others = (mask.nonzero()[:2000, 0] for mask in (inside, ~inside))
        agreement = (self.above[:, rows] == above[rows]).float().mean(1)
        outside_fraction = self.above[:, others].float().mean(1)
        return bool((((agreement - 0.5).abs() > 0.42) & ((outside_fraction - 0.5).abs() < 0.48)).any())


def _find_bimodal_directions(rows: Tensor) -> Iterator[tuple[Tensor, float, DensityMinimum]]:
    """Yield ``(direction, mean, minimum)`` for each high-variance direction of ``rows`` with one density minimum."""
    if len(rows) < _MIN_ROW_COUNT:
        return
    rank, mean = rows.shape[1], rows.mean(0)
    reduced_rank = min(rank, len(rows) // MIN_ROWS_PER_COMPONENT)
    rows = (rows - mean)[:, :reduced_rank]
    variance, axes = (part.flip(-1) for part in torch.linalg.eigh(compute_gram(rows) / len(rows)))
    # Count the eigenvalues above the Marchenko–Pastur edge, the maximum expected for isotropic rows.
    if not (
        start_count := min(_MAX_STARTS, int((variance > 1.1 * (1 + (reduced_rank / len(rows)) ** 0.5) ** 2).sum()))
    ):
        return
    whiten = (axes / variance.clamp_min(1e-12).sqrt())[:, variance > 1e-3]
    z = apply_linear(rows, whiten.T)
    rotated = iterate_fixed_point(
        z[:, :start_count].contiguous(), torch.eye(start_count, device=z.device), compute_bimodal_contrast, 10
    )
    directions = minimise_entropy(z, pad(rotated, (0, z.shape[1] - start_count)), 4)
    directions = directions[find_distinct(directions, directions[:0])]
    for direction, minima in zip(
        pad(directions @ whiten.T, (0, rank - reduced_rank)),
        find_density_minima(apply_linear(directions, z)),
        strict=True,
    ):
        if len(minima) == 1:
            yield direction, float(mean @ direction), minima[0]


def _is_level_specific(coordinate: Tensor, inside: Tensor) -> bool:
    """Return whether ``coordinate`` is unimodal and has lower variance outside the level ``inside``."""
    outside = coordinate[~inside]
    if len(outside) < _MIN_ROW_COUNT or outside.var() > 0.7 * coordinate[inside].var():
        return False
    standardised = (outside - outside.mean()) / outside.std().clamp_min(1e-6)
    return bool(solve_two_means([standardised[None]])[0] < _MAX_UNIMODAL_FRACTION)
