"""The discreteness test: a window of values that contains fewer rows than a window on each side of it.

No unimodal distribution has such a density minimum, however heavy-tailed or skewed. The three windows have equal width.
They are selected on one half of the rows and counted on the other.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import exp, sqrt
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import stdtr
from torch import Tensor

from shapeprobe.discovery.search.density import BIN_COUNT, BIN_WIDTH, assign_bins, count_bins

MAX_LEVELS = 5
#: The clarity of two equal Gaussian levels about three standard deviations apart. Shallower minima are ignored.
MIN_CLARITY = 1 / 3
# In bins; one bin is 1/16 of a standard deviation.
_WINDOW_WIDTHS = (2, 4, 8, 16, 32)
# A minimum is tested only if it is this many standard errors deep on the searched half.
_MIN_Z_SCORE = 3.0


class DensityMinimum(NamedTuple):
    """The first bin of each of the three windows, their ``width`` in bins, and the threshold ``cut``."""

    left: int
    middle: int
    right: int
    width: int
    cut: float


@dataclass(frozen=True)
class MinimumScore:
    """Held-out statistics of a minimum: ``clarity`` is 1 − minimum / lower peak, with a 95% ``lower_bound``."""

    clarity: float
    lower_bound: float
    p_value: float


def find_density_minima(coordinates: Tensor, max_levels: int = MAX_LEVELS) -> list[list[DensityMinimum]]:
    """Return the density minima, in ascending order, of each of the standardised ``[k, rows]`` ``coordinates``."""
    results = []
    for counts in count_bins(assign_bins(coordinates)).cpu().numpy():
        minima, spans = list[DensityMinimum](), [(1, BIN_COUNT - 1)]
        while spans and len(minima) < max_levels - 1:
            start, stop = spans.pop(0)
            if minimum := _find_deepest_minimum(counts, start, stop):
                minima.append(minimum)
                spans += [(start, minimum.middle), (minimum.middle + minimum.width, stop)]
        results.append(sorted(minima, key=lambda minimum: minimum.cut))
    return results


def _find_deepest_minimum(counts: NDArray[np.float32], start: int, stop: int) -> DensityMinimum | None:
    """Return the minimum in ``counts[start:stop]`` whose ratio to its lower peak has the smallest upper bound."""
    cumulative_counts, best, minimum = np.r_[0, counts[start:stop].cumsum()], 0.0, None
    for width in (width for width in _WINDOW_WIDTHS if 3 * width < len(cumulative_counts)):
        sums = cumulative_counts[width:] - cumulative_counts[:-width]
        before, after = np.maximum.accumulate(sums), np.maximum.accumulate(sums[::-1])[::-1]
        peak, inside = np.minimum(before[: -2 * width], after[2 * width :]), sums[width:-width]
        margin = _MIN_Z_SCORE * np.sqrt(peak + inside)
        depth = (peak - inside - margin) / (peak + 1)
        if depth.max() > best:
            # All windows in an empty interval tie, so use the central one.
            ties = np.flatnonzero(depth == depth.max())
            ties = ties[ties - ties[0] == np.arange(len(ties))]
            best, middle = depth.max(), int(ties[len(ties) // 2]) + width
            left, right = int(sums[: middle - width + 1].argmax()), int(sums[middle + width :].argmax())
            cut = (start + middle + width / 2 - BIN_COUNT / 2) * BIN_WIDTH
            minimum = DensityMinimum(start + left, start + middle, start + middle + width + right, width, cut)
    return minimum


def score_minimum(minimum: DensityMinimum, coordinate: Tensor, blocks: Tensor) -> MinimumScore:
    bins = assign_bins(coordinate)
    left, middle, right = ((bins >= first) & (bins < first + minimum.width) for first in minimum[:3])
    scores = [compare_windows(window, middle, blocks) for window in (left, right)]
    return MinimumScore(
        min(s.clarity for s in scores), min(s.lower_bound for s in scores), max(s.p_value for s in scores)
    )


def compare_windows(peak_mask: Tensor, minimum_mask: Tensor, blocks: Tensor) -> MinimumScore:
    """Test that the mask ``peak_mask`` has more rows than ``minimum_mask``, with a t-test over ``blocks``."""
    block_ids, blocks = blocks.unique(return_inverse=True)
    peak_counts, minimum_counts = (
        blocks[rows].bincount(minlength=len(block_ids)).cpu().numpy() for rows in (peak_mask, minimum_mask)
    )
    peak_total = float(peak_counts.sum())
    minimum_total = float(minimum_counts.sum())
    differences = peak_counts - minimum_counts
    if peak_total <= minimum_total or len(differences) < 3:
        return MinimumScore(0.0, 0.0, 1.0)
    # The variance is bounded below by that of independent Poisson counts.
    standard_error = sqrt(max(float(differences.var(ddof=1)) * len(differences), peak_total + minimum_total))
    log_ratio_std = sqrt(
        float(np.square(peak_counts / peak_total - minimum_counts / (minimum_total + 1)).sum()) + (minimum_total < 1)
    )
    lower_bound = 1 - (minimum_total + 0.5) / peak_total * exp(1.645 * log_ratio_std)
    return MinimumScore(
        1 - minimum_total / peak_total,
        max(lower_bound, 0.0),
        float(stdtr(len(differences) - 1, (minimum_total - peak_total) / standard_error)),
    )


def quantise_coordinate(coordinate: Tensor, cuts: Sequence[float]) -> Tensor:
    return torch.bucketize(coordinate.contiguous(), coordinate.new_tensor(cuts))


@dataclass
class BonferroniTester:
    """Counts the held-out tests of a search, to bound the family-wise error rate by ``alpha``."""

    alpha: float
    test_count: int = 0

    def test_minima(
        self, minima: Sequence[DensityMinimum], coordinate: Tensor, blocks: Tensor
    ) -> dict[float, MinimumScore]:
        """Return the cut and score of each of ``minima`` that is significant on the held-out ``coordinate``."""
        scores = {minimum.cut: score_minimum(minimum, coordinate, blocks) for minimum in minima}
        return {cut: score for cut, score in scores.items() if self.record_test(score)}

    def record_test(self, score: MinimumScore) -> bool:
        self.test_count += 1
        return self.is_significant(score)

    def is_significant(self, score: MinimumScore) -> bool:
        """Test ``score`` at the current ``test_count``. The threshold tightens, so callers retest at the end."""
        return score.clarity >= MIN_CLARITY and score.p_value * self.test_count <= self.alpha
