"""Pooling token values into sequence scores. Every pooling is a weighted mean of the values.

Sequences are concatenated without padding: ``values`` is ``[tokens]`` and ``lengths`` is ``[sequences]``.
"""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PoolingName = Literal["mean", "window", "attention"]


@dataclass(frozen=True)
class Pooling:
    """Mean pooling, and the base class of the other poolings."""

    name: ClassVar[PoolingName] = "mean"

    def __str__(self) -> str:
        return "the mean over tokens"

    @property
    def warm_up(self) -> int:
        """The minimum token count before a running score is compared with a threshold."""
        return 32

    def compute_weights(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Return each token's weight, ``[tokens]``. The weights of a sequence sum to one."""
        return (1 / lengths.to(values.dtype)).repeat_interleave(lengths)

    def compute_scores(self, values: Tensor, lengths: Tensor) -> Tensor:
        values = values.double()
        return _reduce_segments(self.compute_weights(values, lengths) * values, lengths, "sum")

    def compute_running_scores(self, values: Tensor) -> Tensor:
        """Return the score of every prefix of ``values``, ``[..., tokens]``."""
        return values.double().cumsum(-1) / torch.arange(1, values.shape[-1] + 1)

    def create_stream(self, row_count: int) -> "ScoreStream":
        return ScoreStream(row_count, sharpness=0.0)

    def compute_peak(self, values: Tensor) -> float:
        """Return the maximum running score of one sequence, from token ``warm_up`` onwards."""
        return float(self.compute_running_scores(values)[min(self.warm_up, len(values)) - 1 :].max())


@dataclass(frozen=True)
class Window(Pooling):
    """The maximum mean of ``size`` consecutive tokens, or the mean of a shorter sequence."""

    size: int
    name: ClassVar[PoolingName] = "window"

    def __str__(self) -> str:
        return "the highest token" if self.size == 1 else f"the highest average of {self.size} tokens in a row"

    @property
    def warm_up(self) -> int:
        return self.size

    def compute_weights(self, values: Tensor, lengths: Tensor) -> Tensor:
        positions, sizes = torch.arange(len(values)), lengths.clamp_max(self.size).repeat_interleave(lengths)
        sums = torch.nn.functional.pad(values.double().cumsum(0), (1, 0))
        is_in_bounds = positions + sizes <= lengths.cumsum(0).repeat_interleave(lengths)
        totals = torch.where(is_in_bounds, sums[(positions + sizes).clamp_max(len(values))] - sums[:-1], -torch.inf)
        is_best = totals == _reduce_segments(totals, lengths, "max").repeat_interleave(lengths)
        starts = _reduce_segments(
            torch.where(is_best, positions, len(values)).double(), lengths, "min"
        ).repeat_interleave(lengths)
        return ((positions >= starts) & (positions < starts + sizes)).to(values.dtype) / sizes

    def compute_running_scores(self, values: Tensor) -> Tensor:
        sums = torch.nn.functional.pad(values.double().cumsum(-1), (1, 0))
        window_means = (sums[..., self.size :] - sums[..., : -self.size]) / self.size
        return torch.cat(
            [super().compute_running_scores(values[..., : self.size - 1]), window_means.cummax(-1).values], -1
        )

    def create_stream(self, row_count: int) -> "ScoreStream":
        return _WindowStream(row_count, self.size)


@dataclass(frozen=True)
class Attention(Pooling):
    """Tokens weighted by ``softmax(sharpness × value)``."""

    sharpness: float
    name: ClassVar[PoolingName] = "attention"

    def __str__(self) -> str:
        return "attention to the highest tokens"

    def compute_weights(self, values: Tensor, lengths: Tensor) -> Tensor:
        exponentials = (
            self.sharpness * (values - _reduce_segments(values, lengths, "max").repeat_interleave(lengths))
        ).exp()
        return exponentials / _reduce_segments(exponentials, lengths, "sum").repeat_interleave(lengths)

    def compute_running_scores(self, values: Tensor) -> Tensor:
        # Sums are accumulated in log space, so that early tokens do not underflow next to a high later value.
        lower_bound = values.double().amin(-1, keepdim=True) - 1
        logits = self.sharpness * values.double()
        return ((logits + (values - lower_bound).log()).logcumsumexp(-1) - logits.logcumsumexp(-1)).exp() + lower_bound

    def create_stream(self, row_count: int) -> "ScoreStream":
        return ScoreStream(row_count, self.sharpness)


POOLING_CLASSES: dict[str, type[Pooling]] = {kind.name: kind for kind in (Pooling, Window, Attention)}


class ScoreStream:
    """The running scores of a batch, updated in constant time per token.

    It runs between decoding steps on small arrays, where NumPy has a fraction of PyTorch's call overhead.
    """

    def __init__(self, row_count: int, sharpness: float) -> None:
        #: NaN until a row has read a token.
        self.scores = np.full(row_count, np.nan)
        self.counts = np.zeros(row_count, np.int64)
        self._sharpness, self._log_total = sharpness, np.full(row_count, -np.inf)

    def add_tokens(self, values: NDArray[np.floating], is_read: NDArray[np.bool_]) -> None:
        """Update the scores with ``values`` where ``is_read`` is true. Both are ``[rows, tokens]``."""
        for column in np.flatnonzero(is_read.any(0)):
            rows = np.flatnonzero(is_read[:, column])
            self.counts[rows] += 1
            self.scores[rows] = self._update_scores(rows, values[rows, column].astype(np.float64))

    def _update_scores(self, rows: NDArray[np.int64], values: NDArray[np.float64]) -> NDArray[np.float64]:
        self._log_total[rows] = np.logaddexp(self._log_total[rows], self._sharpness * values)
        previous_scores = np.where(self.counts[rows] > 1, self.scores[rows], 0)
        return previous_scores + np.exp(self._sharpness * values - self._log_total[rows]) * (values - previous_scores)


class _WindowStream(ScoreStream):
    def __init__(self, row_count: int, size: int) -> None:
        super().__init__(row_count, 0.0)
        self._recent = np.zeros((row_count, size))

    def _update_scores(self, rows: NDArray[np.int64], values: NDArray[np.float64]) -> NDArray[np.float64]:
        counts, size = self.counts[rows], self._recent.shape[1]
        self._recent[rows, counts % size] = values
        mean = self._recent[rows].sum(1) / np.minimum(counts, size)
        return np.where(counts > size, np.maximum(self.scores[rows], mean), mean)


def _reduce_segments(values: Tensor, lengths: Tensor, reduction: str) -> Tensor:
    return torch.segment_reduce(values, reduction, lengths=lengths)
