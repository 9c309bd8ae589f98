"""Access to one site's rows within the memory limit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.core.numerics import Random
from shapeprobe.data.splits import Split
from shapeprobe.solvers.norms import NormLimit
from shapeprobe.solvers.target import Target

# A search holds about this many copies of its rows at once, including library overhead.
_WORKING_COPY_COUNT = 18
_BUDGET_FRACTIONS = {"train": 1.0, "val": 0.25, "test": 0.25}


@dataclass(frozen=True, eq=False)
class Site:
    dataset: Dataset
    name: str
    norm_limit: NormLimit | None = None

    def with_columns(self, columns: Mapping[str, Target]) -> "Site":
        return (
            replace(self, dataset=replace(self.dataset, columns={**self.dataset.columns, **columns}))
            if columns
            else self
        )

    def with_split(self, split: Split, concepts: Sequence[str]) -> "Site":
        return replace(self, dataset=self.dataset.with_split(split, concepts))

    @property
    def scored_folds(self) -> range:
        """The folds that have test rows."""
        return range(self.dataset.split.scored)

    @cached_property
    def _row_budget(self) -> int:
        row_bytes = 4 * (self.dataset.activations.width(self.name) + 4 * len(self.dataset.columns) + 16)
        return max(2000, int(self.dataset.options.memory * 1e9 / _WORKING_COPY_COUNT / row_bytes))

    @property
    def max_concurrent_searches(self) -> int:
        """The number of searches of this site that fit in the memory limit."""
        return self._row_budget // len(self.dataset.split.folds[0].train)

    @property
    def is_streamed(self) -> bool:
        return not self.max_concurrent_searches

    def get_rows(self, part: str, folds: Sequence[int] | None = None) -> Tensor:
        """Return the row indices of ``part`` in ``folds``, subsampled to the row budget if the site is streamed."""
        parts = [self.dataset.get_rows(part, [fold]) for fold in (self.scored_folds if folds is None else folds)]
        if self.is_streamed:
            max_row_count = int(_BUDGET_FRACTIONS[part] * self._row_budget)
            random = Random(self.dataset.options.seed, self.dataset.device)
            parts = [rows[random.permutation(len(rows))[:max_row_count].sort().values] for rows in parts]
        return torch.cat(parts)

    def take_rows(self, rows: Tensor) -> Tensor:
        if self.is_streamed:
            return self._prepare_rows(self.dataset.activations.take(self.name, rows))
        return self._all_rows[rows]

    @cached_property
    def _all_rows(self) -> Tensor:
        return self._prepare_rows(self.dataset.activations.tensor(self.name))

    def iter_blocks(self) -> Iterator[tuple[int, Tensor]]:
        """Iterate over all rows as ``(start_index, block)`` pairs. A streamed block is a few megabytes."""
        if not self.is_streamed:
            return iter([(0, self._all_rows)])
        return ((start, self._prepare_rows(block)) for start, block in self.dataset.activations.blocks(self.name))

    @cached_property
    def shortened_row_count(self) -> int:
        if (limit := self.norm_limit) is None:
            return 0
        return sum(
            int((block.norm(dim=1) > limit.limit).sum()) for _, block in self.dataset.activations.blocks(self.name)
        )

    def _prepare_rows(self, x: Tensor) -> Tensor:
        x = x.to(self.dataset.device)
        return self.norm_limit(x) if self.norm_limit else x
