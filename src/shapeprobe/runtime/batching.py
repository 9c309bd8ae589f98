"""Splitting inputs into batches, and pooling each batch's activations into rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.runtime.inputs import ModelInputs, Pool
from shapeprobe.runtime.text.tokens import select_pooled_positions


@dataclass(eq=False)
class Batch:
    """The arguments of one forward pass.

    ``select_indices(T)`` returns each row's indices into the flattened ``[size, T]`` grid of positions.
    """

    rows: list[int]
    size: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    select_indices: Callable[[int], list[list[int]]]
    is_per_token: bool = False  # each selected position is a separate result row
    lengths: list[int] | None = None
    _pooling_indices: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def get_pooling_indices(self, width: int) -> tuple[Tensor, Tensor]:
        """Return the flat indices of the selected positions in a ``[size, width]`` grid, and the result row of each."""
        if width not in self._pooling_indices:
            indices = self.select_indices(width)
            flat_indices = torch.tensor(list(chain.from_iterable(indices)))
            row_indices = torch.repeat_interleave(torch.tensor([len(row) for row in indices]))
            self._pooling_indices[width] = (
                flat_indices,
                torch.arange(len(flat_indices)) if self.is_per_token else row_indices,
            )
        return self._pooling_indices[width]

    def pool_positions(self, grid: Tensor) -> Tensor:
        """Mean-pool ``[size, T, units]`` into float32 rows. The result is a copy, safe from later in-place edits."""
        if grid.shape[1] == 1 and len(grid) == len(self.rows):
            return grid[:, 0].to(torch.float32, copy=True)
        flat_indices, row_indices = (index.to(grid.device) for index in self.get_pooling_indices(grid.shape[1]))
        selected = grid.flatten(0, 1)[flat_indices].float()
        counts = torch.bincount(row_indices)
        if len(counts) == len(flat_indices):
            return selected
        return selected.new_zeros(len(counts), selected.shape[1]).index_add_(0, row_indices, selected) / counts[:, None]


class BatchLoader(ABC):
    """Base class of the loaders that group ``inputs`` into batches for one network."""

    #: The maximum batch size, in rows or tokens depending on the loader; halved after an out-of-memory error.
    batch_capacity: int
    has_tokenizer = False

    def __init__(self, inputs: ModelInputs, pool: Pool, device: torch.device) -> None:
        if inputs.over is not None and not self.has_tokenizer:
            raise InputError("over needs the model's tokenizer; pass tokenizer=")
        self.inputs, self.pool, self.device = inputs, pool, device

    def __len__(self) -> int:
        return len(self.inputs)

    @abstractmethod
    def create_batch(self, rows: Sequence[int]) -> Batch: ...

    def plan_batches(self, rows: Sequence[int]) -> list[list[int]]:
        """Partition ``rows`` into batches of at most ``batch_capacity``."""
        return [list(rows[first : first + self.batch_capacity]) for first in range(0, len(rows), self.batch_capacity)]

    def get_row_key(self, row: int) -> Hashable:
        """Return a key that is equal only between rows that must have equal activations."""
        return row

    def _assemble_batch(
        self, rows: Sequence[int], args: tuple[Any, ...], kwargs: dict[str, Any], mask: Tensor | None = None
    ) -> Batch:
        """Create a batch from the model's arguments. Positions are padding only where ``mask`` is zero."""
        at = self.inputs.at

        def select_indices(width: int) -> list[list[int]]:
            if mask is not None and width != mask.shape[1]:
                raise InputError(
                    f"the attention_mask has {mask.shape[1]} positions and the site {width},"
                    " so its padding is unknown; capture these inputs without padding"
                )
            selected = []
            for batch_index, row in enumerate(rows):
                valid_positions = range(width) if mask is None else mask[batch_index].nonzero()[:, 0].tolist()
                selected_positions = select_pooled_positions(
                    len(valid_positions), self.pool, at[row] if at and width > 1 else None, row
                )
                selected.append([batch_index * width + valid_positions[position] for position in selected_positions])
            return selected

        return Batch(list(rows), len(rows), args, kwargs, select_indices, self.pool == "tokens")


def move_to_device(values: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Move ``values`` to ``device`` and, if they are floating-point, cast them to ``dtype``."""
    return (values.to(dtype) if values.is_floating_point() else values).to(device)


class TensorLoader(BatchLoader):
    """Batches a tensor, or a mapping of tensors, with one row per input."""

    def __init__(self, inputs: ModelInputs, pool: Pool, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(inputs, pool, device)
        self.dtype = dtype
        self.keywords = {name: values for name, values in inputs.keywords.items() if isinstance(values, Tensor)}
        row_cost = sum(
            x[0].numel() * (1 if x.is_floating_point() and x.ndim == 2 else 256)
            for x in self.keywords.values() or [inputs.items]
        )
        self.batch_capacity = max(8, min(4096, (1 << 20) // row_cost))
        mask = self.keywords.get("attention_mask")
        self.mask = None if mask is None or mask.ndim != 2 or mask.all() else mask.cpu()
        if self.mask is not None and not self.mask.any(1).all():
            raise InputError("the attention_mask must have a nonzero entry in every row")
        if self.mask is not None and pool == "tokens":
            raise InputError("pool='tokens' does not support padded tensors; pass token ids, or another pool")

    def create_batch(self, rows: Sequence[int]) -> Batch:
        def select_rows(x: Tensor) -> Tensor:
            return move_to_device(x[list(rows)], self.device, self.dtype)

        if not self.keywords:
            return self._assemble_batch(rows, (select_rows(self.inputs.items),), {})
        mask = None if self.mask is None else self.mask[list(rows)]
        return self._assemble_batch(rows, (), {name: select_rows(x) for name, x in self.keywords.items()}, mask)


class RawInputLoader(BatchLoader):
    """Batches inputs that the model or ``convert`` preprocesses. Padding is unknown, so the default batch size is 1."""

    batch_capacity = 1

    def __init__(
        self, inputs: ModelInputs, pool: Pool, device: torch.device, convert: Callable[[list[Any]], Any] = list
    ) -> None:
        super().__init__(inputs, pool, device)
        self.convert = convert

    def create_batch(self, rows: Sequence[int]) -> Batch:
        return self._assemble_batch(rows, (self.convert([self.inputs.items[row] for row in rows]),), {})

    def get_row_key(self, row: int) -> Hashable:
        return repr(self.inputs.items[row]), repr(self.inputs.at and self.inputs.at[row])


class TokenRowLoader(BatchLoader):
    """A loader with one row per selected token. The token's whole input runs, but only the token is read or edited."""

    def __init__(self, loader: BatchLoader, inputs: list[int], positions: list[int]) -> None:
        super().__init__(loader.inputs, "last", loader.device)
        self.loader, self.sources, self.positions = loader, inputs, positions

    def __len__(self) -> int:
        return len(self.sources)

    def plan_batches(self, rows: Sequence[int]) -> list[list[int]]:
        pending_rows: dict[int, list[int]] = {}
        for row in rows:
            pending_rows.setdefault(self.sources[row], []).append(row)
        planned = self.loader.plan_batches([self.sources[row] for row in rows])
        return [[pending_rows[source].pop() for source in batch] for batch in planned]

    def create_batch(self, rows: Sequence[int]) -> Batch:
        source_batch = self.loader.create_batch([self.sources[row] for row in rows])
        return restrict_positions(replace(source_batch, rows=list(rows)), [self.positions[row] for row in rows])


def restrict_positions(batch: Batch, positions: list[int]) -> Batch:
    """Return a copy of ``batch`` that is read and edited only at ``positions``, one for each row."""

    def select_indices(width: int) -> list[list[int]]:
        lengths = [min(length, width) for length in batch.lengths or [width] * batch.size]
        return [
            [batch_index * width + position % length]
            for batch_index, (position, length) in enumerate(zip(positions, lengths, strict=True))
        ]

    return replace(batch, select_indices=select_indices, is_per_token=False, _pooling_indices={})
