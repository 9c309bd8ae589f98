"""The search for discrete variables: rounds of projection pursuit on one half of the rows, tested on the other."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from shapeprobe.core.numerics import Random, apply_linear
from shapeprobe.discovery.search import pursuit
from shapeprobe.discovery.search.candidates import (
    DirectionCandidate,
    compute_complement_basis,
    remove_redundant,
    stack_directions,
)
from shapeprobe.discovery.search.density_minima import BonferroniTester, find_density_minima
from shapeprobe.discovery.search.halves import SplitHalves, TimeBudget
from shapeprobe.discovery.search.splits import LevelSplitter
from shapeprobe.discovery.search.windows import WINDOW_SIZE, find_light_tailed_directions

_MIN_RANK = 8
_MAX_WINDOWED_RANK = 128
_MIN_STARTS, _MAX_STARTS = 48, 256
# Starting directions are optimised on at most this many rows per component.
_MAX_ROWS_PER_COMPONENT = 100
# The search stops when a round increases the number of candidates by at most this fraction.
_MIN_RELATIVE_GAIN = 0.05


@dataclass(eq=False)
class LevelSearch:
    """Searches increasing numbers of leading components, since a strong variable needs few rows at a low rank."""

    halves: SplitHalves
    tester: BonferroniTester
    budget: TimeBudget
    random: Random
    candidates: list[DirectionCandidate] = field(default_factory=list)
    parts: list[DirectionCandidate] = field(default_factory=list)
    #: All candidates at the current rank, including redundant ones, so that none is optimised twice.
    _visited: list[DirectionCandidate] = field(default_factory=list)
    _already_split: list[DirectionCandidate] = field(default_factory=list)

    def sweep_ranks(self) -> None:
        full_rank = self.halves.rank
        for rank in sorted({min(_MIN_RANK << step, full_rank) for step in range(full_rank.bit_length())}):
            self._visited = []
            self._refine_starts(normalize(self._stack_directions(self.candidates)[:, :rank]))
            self._run_round(rank, from_axes=True)
            if rank < full_rank and len(self.halves.searched.z) < _MAX_ROWS_PER_COMPONENT * rank:
                self._run_round(rank, from_axes=True)

    def repeat_until_converged(self) -> None:
        """Split the candidates' levels and restart the search at full rank, until the candidate count converges."""
        rank = self.halves.rank
        while self.candidates and self.budget.has_time_left():
            previous_count = len(self.candidates) + len(self.parts)
            self._search_complement()
            self._split_levels()
            self._run_round(rank, from_axes=False)
            if len(self.candidates) + len(self.parts) <= (1 + _MIN_RELATIVE_GAIN) * previous_count:
                break

    def _stack_directions(self, candidates: list[DirectionCandidate]) -> Tensor:
        return stack_directions(candidates, self.halves.searched.z)

    def _get_rows(self, rank: int) -> Tensor:
        return self.halves.searched.z[: _MAX_ROWS_PER_COMPONENT * max(rank, 64), :rank].contiguous()

    def _run_round(self, rank: int, *, from_axes: bool) -> None:
        z, start_count = self._get_rows(rank), min(rank, _MAX_STARTS)
        for contrast in (pursuit.compute_skew_contrast, pursuit.compute_bimodal_contrast):
            if self.budget.has_time_left():
                # At a low rank there are few orthogonal directions, so draw several sets of them.
                start_sets = [self.random.normal(start_count, rank) for _ in range(max(1, _MIN_STARTS // rank))]
                start_sets[0] = torch.eye(rank, device=z.device)[-start_count:] if from_axes else start_sets[0]
                self._refine_starts(
                    torch.cat(
                        [
                            pursuit.iterate_fixed_point(z, pursuit.orthonormalise_rows(start_set), contrast, 15)
                            for start_set in start_sets
                        ]
                    )
                )
        if from_axes and 2 * WINDOW_SIZE <= rank <= _MAX_WINDOWED_RANK and self.budget.has_time_left():
            light_tailed = find_light_tailed_directions(z, self.halves.variance[:rank])
            self._test_directions(self._select_unvisited(light_tailed))
            self._refine_starts(light_tailed)
        self.halves = self.halves.swapped

    def _search_complement(self) -> None:
        """Search the orthogonal complement of the bimodal candidates, to which most starts otherwise converge."""
        z = self._get_rows(self.halves.rank)
        complement = compute_complement_basis(self.candidates, z)
        for rank in sorted({min(rank, len(complement)) for rank in (2, 4, 8, 32)} - {0}):
            projected, axes = apply_linear(z, complement[:rank]), torch.eye(rank, device=z.device)
            starts = [
                pursuit.iterate_fixed_point(projected, axes, contrast, 15)
                for contrast in (pursuit.compute_skew_contrast, pursuit.compute_bimodal_contrast)
            ]
            self._refine_starts(torch.cat(starts) @ complement[:rank])

    def search_plane(self, plane: Tensor) -> None:
        """Start from 24 directions in ``plane``: close levels of unequal variance have a small basin of attraction."""
        angles = torch.linspace(0, torch.pi, 24, device=plane.device)
        starts = torch.stack([angles.cos(), angles.sin()], 1) @ plane
        self._test_directions(
            self._select_unvisited(
                pursuit.minimise_entropy(self._get_rows(self.halves.rank), starts, 8, pursuit.FINE_BANDWIDTH)
            )
        )

    def _refine_starts(self, starts: Tensor) -> None:
        z = self._get_rows(starts.shape[1])
        for optimise, stages in ((pursuit.minimise_entropy, (4, 4, 8)), (pursuit.fit_two_levels, (8, 8, 16))):
            for steps in stages:
                if not len(starts := self._select_unvisited(starts)) or not self.budget.has_time_left():
                    return
                starts = optimise(z, starts, steps)
            self._test_directions(self._select_unvisited(starts))

    def _select_unvisited(self, directions: Tensor) -> Tensor:
        return directions[
            pursuit.find_distinct(directions, self._stack_directions(self._visited)[:, : directions.shape[1]])
        ]

    def _test_directions(self, directions: Tensor) -> None:
        searched, held_out = self.halves
        directions, accepted = pad(directions, (0, self.halves.rank - directions.shape[1])), []
        for direction, minima in zip(
            directions, find_density_minima(apply_linear(directions, searched.z)), strict=True
        ):
            if minima and (significant := self.tester.test_minima(minima, held_out.z @ direction, held_out.blocks)):
                accepted.append(DirectionCandidate(direction, list(significant), list(significant.values())))
        if accepted:
            self._visited += accepted
            self.candidates = remove_redundant(self.candidates + accepted, searched.z)

    def _split_levels(self) -> None:
        """Split each two-level candidate, and use the splits as starts over all rows, where they may be variables."""
        parents = [parent for parent in self.candidates if len(parent.cuts) == 1]
        is_unsplit = pursuit.find_distinct(
            self._stack_directions(parents), self._stack_directions(self._already_split)
        ).tolist()
        if not any(is_unsplit):
            return
        z, splitter, starts = self._get_rows(self.halves.rank), LevelSplitter(parents, self.halves, self.tester), []
        for index in (
            index for index, is_pending in enumerate(is_unsplit) if is_pending and self.budget.has_time_left()
        ):
            self._already_split.append(parents[index])
            for parts, other_starts in (splitter.split_level(index, level) for level in (0, 1)):
                self.parts += parts
                starts += [other_starts, self._stack_directions(parts)]
        self.parts = [part for part in remove_redundant(self.candidates + self.parts, z) if part.within]
        self._refine_starts(torch.cat([z[:0], *starts]))
