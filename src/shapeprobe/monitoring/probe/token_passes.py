"""Streaming passes over tokens for fitting a sequence probe. Each stores only a few pooled rows per sequence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shapeprobe.core.numerics import apply_linear
from shapeprobe.monitoring.probe.pooling import Pooling
from shapeprobe.monitoring.probe.scorer import Clip, check_finite
from shapeprobe.monitoring.probe.sequences import Sequences
from shapeprobe.solvers.whitening import WhiteningBasis

_SAMPLED_TOKENS = 3000


@dataclass(frozen=True, eq=False)
class ClippedTokens:
    """Sequences with their clipping ``factors`` and their clipped ``means``, in the coordinates of ``basis``."""

    sequences: Sequences
    clip: Clip
    factors: Sequence[Tensor]
    basis: WhiteningBasis
    means: Tensor

    @classmethod
    def from_sequences(cls, sequences: Sequences, seed: int) -> "ClippedTokens":
        sample = _sample_tokens(sequences, seed).nan_to_num(0, 0, 0)
        clip = Clip.fit(sample[:1000])
        basis = WhiteningBasis.fit(clip(sample), precise=False)
        factors, means = [], torch.empty(len(sequences), basis.rank)
        for rows, block in sequences.iterate_blocks():
            block_factors = [clip.compute_factors(x) for x in block]
            sums = torch.stack([factor @ x for factor, x in zip(block_factors, block, strict=True)])
            concatenated, lengths = torch.cat(block_factors), torch.tensor([len(x) for x in block])
            totals = torch.segment_reduce(concatenated, "sum", lengths=lengths)
            means[rows] = basis((sums - totals[:, None] * clip.centre) / lengths[:, None])
            factors += concatenated.split(lengths.tolist())
        check_finite(torch.cat(factors), sequences)
        return cls(sequences, clip, factors, basis, means)

    def select_rows(self, mask: Tensor) -> "ClippedTokens":
        if mask.all():
            return self
        factors = [self.factors[row] for row in mask.nonzero()[:, 0].tolist()]
        return replace(self, sequences=self.sequences.select_rows(mask), factors=factors, means=self.means[mask])

    def _project_blocks(self, directions: list[Tensor]) -> Iterator[tuple[slice, list[Tensor], Tensor, Tensor]]:
        """Yield each block's row slice, tensors, clipping factors and ``[directions, tokens]`` values."""
        raw_directions = torch.stack(directions) @ self.basis.whiten.T
        for rows, block in self.sequences.iterate_blocks():
            factors = torch.cat(list(self.factors[rows]))
            values = torch.cat([apply_linear(x, raw_directions) for x in block]) - raw_directions @ self.clip.centre
            yield rows, block, factors, values.T * factors

    def project_tokens(self, directions: list[Tensor]) -> Tensor:
        return torch.cat([values for *_, values in self._project_blocks(directions)], 1)

    def pool_tokens(self, candidates: list[tuple[Pooling, Tensor]]) -> list[Tensor]:
        """Return each sequence's weighted mean token, for each (pooling, direction) in ``candidates``."""
        pooled = torch.empty(len(candidates), *self.means.shape)
        for rows, block, factors, values in self._project_blocks([direction for _, direction in candidates]):
            lengths = torch.tensor([len(x) for x in block])
            weights = (
                torch.stack([p.compute_weights(v, lengths) for (p, _), v in zip(candidates, values, strict=True)])
                * factors
            )
            sums = torch.stack(
                [row_weights @ x for row_weights, x in zip(weights.split(lengths.tolist(), 1), block, strict=True)]
            )
            sums -= torch.segment_reduce(weights.T, "sum", lengths=lengths)[..., None] * self.clip.centre
            pooled[:, rows] = self.basis(sums).transpose(0, 1)
        return list(pooled)


def _sample_tokens(sequences: Sequences, seed: int) -> Tensor:
    """Return a uniform sample of the tokens of ``sequences``, in random order."""
    lengths, generator = sequences.lengths.numpy(), np.random.default_rng(seed)
    count = min(max(_SAMPLED_TOKENS, 2 * sequences.width), int(lengths.sum()))
    token_indices = np.sort(generator.choice(lengths.sum(), count, replace=False))
    row_indices = lengths.cumsum().searchsorted(token_indices, "right")
    rows, row_starts = np.unique(row_indices, return_index=True)
    row_positions = np.split(token_indices - (lengths.cumsum() - lengths)[row_indices], row_starts[1:])
    blocks = sequences.select_rows(rows).iterate_blocks()
    sample = torch.cat(
        [
            x[positions]
            for block_slice, block in blocks
            for x, positions in zip(block, row_positions[block_slice], strict=True)
        ]
    )
    return sample[generator.permutation(count).tolist()]
