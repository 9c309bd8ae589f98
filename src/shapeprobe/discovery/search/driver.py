"""The unsupervised search of one site for variables, radial planes and ordered groups."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.discovery.search.candidates import DirectionCandidate, remove_redundant
from shapeprobe.discovery.search.density_minima import BonferroniTester
from shapeprobe.discovery.search.groups import OrderedGroup, find_ordered_groups
from shapeprobe.discovery.search.halves import SplitHalves, TimeBudget
from shapeprobe.discovery.search.levels import LevelSearch
from shapeprobe.discovery.search.planes import RadialPlane, find_planes, fit_angular_clusters

# The density-minimum test needs at least this many independent blocks in each half.
_MIN_BLOCK_COUNT = 5


@dataclass(frozen=True, eq=False)
class SiteSearchResult:
    candidates: list[DirectionCandidate]
    #: Each plane, with the function that assigns rows to its angular clusters, if it has any.
    planes: list[tuple[RadialPlane, Callable[[Tensor], Tensor] | None]]
    groups: list[OrderedGroup]
    tests: int


def search_site(
    halves: SplitHalves, entity_scores: Tensor, alpha: float, budget: TimeBudget, seed: int
) -> SiteSearchResult:
    """Search one site. ``alpha`` bounds the probability of reporting a variable or plane if the site has none."""
    z, tester = halves.searched.z, BonferroniTester(alpha)
    groups = find_ordered_groups(entity_scores, Random(seed, z.device), budget)
    if min(len(half.blocks.unique()) for half in halves) < _MIN_BLOCK_COUNT:
        return SiteSearchResult([], [], groups, 0)
    level_search = LevelSearch(halves, tester, budget, Random(seed, z.device))
    level_search.sweep_ranks()
    planes = find_planes(halves, level_search.candidates, tester, budget, Random(seed, z.device))
    rings = [(plane, None if plane.cut else fit_angular_clusters(plane, halves, tester)) for plane in planes]
    for plane in planes:
        level_search.search_plane(plane.axes)
    level_search.repeat_until_converged()
    rings = [(plane, clusters) for plane, clusters in rings if tester.is_significant(plane.score)]
    # The 1-D projection of a continuous ring has a mode at each edge, but is not a discrete variable.
    continuous_axes = torch.cat(
        [z[:0], *(plane.axes for plane, clusters in rings if not plane.cut and clusters is None)]
    )
    confirmed = filter(
        None, (candidate.confirm_cuts(tester) for candidate in (*level_search.candidates, *level_search.parts))
    )
    candidates = remove_redundant([c for c in confirmed if (continuous_axes @ c.direction).square().sum() < 0.5], z)
    return SiteSearchResult(candidates, rings, groups, tester.test_count)
