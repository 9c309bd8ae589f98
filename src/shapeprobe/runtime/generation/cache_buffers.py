"""A key-value cache with preallocated storage, whose rows can be filled separately and removed.

Importing this module imports transformers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from shapeprobe.runtime.hooks import StopForward


class BufferedLayer(DynamicLayer):
    """Appends in place. ``DynamicLayer`` copies all its ``[rows, heads, tokens, units]`` states for each token."""

    def __init__(self, buffers: list[Tensor], length: int) -> None:
        super().__init__()
        self.lazy_initialization(*buffers)
        self.buffers = buffers
        #: Set on the last layer of a prefill, which needs nothing that the model computes after these states.
        self.ends_forward_pass = False
        self._set_length(length)

    def _set_length(self, length: int) -> None:
        self.keys, self.values = (buffer[:, :, :length] for buffer in self.buffers)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        for buffer, states in zip(self.buffers, (key_states, value_states), strict=True):
            buffer[:, :, start:end] = states
        self._set_length(end)
        if self.ends_forward_pass:
            raise StopForward
        return self.keys, self.values

    def move_rows(self, sources: Tensor, destinations: Tensor, row_count: int) -> None:
        """Copy the rows ``sources`` over ``destinations``, and keep the first ``row_count`` rows."""
        length = self.get_seq_length()
        for buffer in self.buffers:
            buffer[destinations.to(buffer.device), :, :length] = buffer[sources.to(buffer.device), :, :length]
        self.buffers = [buffer[:row_count] for buffer in self.buffers]
        self._set_length(length)


def is_attention_cache(cache: Any) -> bool:
    """Whether ``cache`` holds only keys and values by token, and no recurrent or compressed state."""
    layers: Any = cache.layers if type(cache) is DynamicCache else []
    return bool(layers) and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized for layer in layers
    )


def count_bytes_per_token(cache: Any) -> int:
    """Return the size in bytes of one token's keys and values, over all layers."""
    return sum(states[0, :, 0].nbytes for layer in cache.layers for states in (layer.keys, layer.values))


def allocate_cache(example_cache: Any, row_count: int, length: int, capacity: int) -> Any:
    """Allocate a cache with the layers of ``example_cache``. Fill its first ``length`` tokens with ``copy_rows``.

    Sliding-window layers keep every token too; the model's attention mask applies the window.
    """
    cache = DynamicCache()
    for layer in example_cache.layers:
        buffers = [
            states.new_empty(row_count, states.shape[1], capacity, states.shape[3])
            for states in (layer.keys, layer.values)
        ]
        cache.layers.append(BufferedLayer(buffers, length))
    return cache


def copy_rows(source: Any, rows: Sequence[int], lengths: Sequence[int], destination: Any, first_row: int) -> None:
    """Copy the first ``lengths`` tokens of the ``rows`` of ``source`` into consecutive rows, padded on the left.

    The padding repeats the first token's states: they are masked, but must be finite.
    """
    width = destination.get_seq_length()
    row_indices = torch.tensor(rows)[:, None]
    positions = (torch.tensor(lengths)[:, None] - width + torch.arange(width)).clamp(min=0)
    for source_layer, layer in zip(source.layers, destination.layers, strict=True):
        for source_states, states in ((source_layer.keys, layer.keys), (source_layer.values, layer.values)):
            selected = source_states[row_indices.to(states.device), :, positions.to(states.device)]
            states[first_row : first_row + len(rows)] = selected.transpose(1, 2)


def remove_rows(cache: Any, is_removed: Sequence[bool]) -> list[int]:
    """Remove rows by moving the last ones into their slots. Returns the former index of each remaining row."""
    row_count = len(is_removed) - sum(is_removed)
    destinations = [row for row in range(row_count) if is_removed[row]]
    sources = [row for row in range(row_count, len(is_removed)) if not is_removed[row]]
    for layer in cache.layers:
        layer.move_rows(torch.tensor(sources).long(), torch.tensor(destinations).long(), row_count)
    moved = dict(zip(destinations, sources, strict=True))
    return [moved.get(row, row) for row in range(row_count)]
