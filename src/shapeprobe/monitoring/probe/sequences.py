"""Variable-length activation sequences, streamed in blocks of complete sequences."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.errors import InputError, format_names

_BLOCK_ELEMENTS = 1 << 24
_MAX_CACHED_ELEMENTS = 1 << 27

Rows = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Sequences:
    """A subset of a source's sequences. ``fetch`` returns the ``tokens × width`` tensors of nearby row indices."""

    fetch: Callable[[Rows], list[Tensor]]
    source_lengths: Rows
    width: int
    #: The ascending indices of these sequences in the source.
    rows: Rows

    @classmethod
    def from_source(cls, source: Any, site: str | None = None) -> "Sequences":
        """Wrap a list of arrays, or activations that were captured with ``pool="tokens"``."""
        if isinstance(source, Sequences):
            return source
        return _wrap_activations(source, site) if hasattr(source, "provenance") else _wrap_arrays(source)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> Tensor:
        return torch.from_numpy(self.source_lengths[self.rows])

    def select_rows(self, selection: Any) -> "Sequences":
        """Return the subset given by ``selection``, a boolean mask or ascending indices."""
        return replace(self, rows=self.rows[np.asarray(selection)])

    def cache_in_memory(self) -> "Sequences":
        """Return an in-memory copy if it fits the cache limit, since scattered rows cost a full store scan per pass."""
        if int(self.lengths.sum()) * self.width > _MAX_CACHED_ELEMENTS:
            return self
        tensors = dict(zip(self.rows, (x.clone() for _, block in self.iterate_blocks() for x in block), strict=True))
        return replace(self, fetch=lambda rows: [tensors[row] for row in rows])

    def iterate_blocks(self) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yield each block's slice of these sequences, and its tensors."""
        starts = self.source_lengths.cumsum() - self.source_lengths
        boundaries = np.flatnonzero(np.diff(starts[self.rows] * self.width // _BLOCK_ELEMENTS)) + 1
        for start, stop in zip([0, *boundaries], [*boundaries, len(self)], strict=True):
            yield slice(int(start), int(stop)), self.fetch(self.rows[start:stop])


def _wrap_activations(activations: Any, site: str | None) -> Sequences:
    if activations.tokens is None:
        raise InputError('the activations have one row per input, not per token; capture them with pool="tokens"')
    sites = activations.select([site] if site else [])
    if len(sites) != 1:
        raise InputError(f"site= must select exactly one of the sites {format_names(sites)}")
    lengths = np.bincount(activations.tokens[:, 0])
    ends = lengths.cumsum()
    starts = ends - lengths

    def fetch(rows: Rows) -> list[Tensor]:
        start = int(starts[rows[0]])
        block = activations.tensor(sites[0], start, int(ends[rows[-1]])).cpu()
        return [block[starts[row] - start : ends[row] - start] for row in rows]

    return Sequences(fetch, lengths, activations.width(sites[0]), np.arange(len(lengths)))


def _wrap_arrays(source: Any) -> Sequences:
    if isinstance(source, str) or not np.iterable(source) or hasattr(source, "keys"):
        raise InputError(
            f"X must be a list of tokens × width arrays or an Activations object, not {type(source).__name__}"
        )
    arrays: Sequence[Any] = [array if hasattr(array, "shape") else np.asarray(array) for array in source]
    if not arrays:
        raise InputError("X contains no sequences")
    for row, array in enumerate(arrays):
        if len(array.shape) != 2 or 0 in array.shape or array.shape[1] != arrays[0].shape[1]:
            raise InputError(
                f"sequence {row} has shape {tuple(array.shape)}; each must be tokens × width, with at least one token"
                " and the same width"
            )

    def fetch(rows: Rows) -> list[Tensor]:
        return [_convert_to_tensor(arrays[row]) for row in rows]

    return Sequences(fetch, np.array([len(array) for array in arrays]), arrays[0].shape[1], np.arange(len(arrays)))


def _convert_to_tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array.detach().to("cpu", torch.float32)
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
