"""Two independent halves of a site's rows, one to search and one to test on, and the search's time budget."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor


class SearchHalf(NamedTuple):
    #: Whitened rows in random order, with components in descending order of variance.
    z: Tensor
    #: The block ID of each row. Rows in different blocks are independent.
    blocks: Tensor


@dataclass(frozen=True, eq=False)
class SplitHalves:
    searched: SearchHalf
    held_out: SearchHalf
    #: The variance of each component before whitening.
    variance: Tensor

    def __iter__(self) -> Iterator[SearchHalf]:
        return iter((self.searched, self.held_out))

    @property
    def swapped(self) -> "SplitHalves":
        return SplitHalves(self.held_out, self.searched, self.variance)

    @property
    def rank(self) -> int:
        return self.searched.z.shape[1]


@dataclass
class TimeBudget:
    """The timeout of a search in ``seconds``. ``advance`` receives the whole seconds elapsed since its last call."""

    seconds: float
    advance: Callable[[int], None] = lambda seconds: None
    #: Whether any work was skipped because of the timeout.
    timed_out: bool = False
    _start_time: float = field(default_factory=time.monotonic)
    _reported_seconds: int = 0

    def has_time_left(self) -> bool:
        """Report progress, update ``timed_out``, and return whether the timeout has not yet expired."""
        elapsed = time.monotonic() - self._start_time
        whole_seconds = max(int(min(elapsed, self.seconds)), 0)
        self.advance(whole_seconds - self._reported_seconds)
        self._reported_seconds = whole_seconds
        self.timed_out |= elapsed >= self.seconds
        return elapsed < self.seconds
