"""Batches of tokens: single rows, rows of equal length, padded on the right, or a tree of shared prefixes."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.runtime.batching import Batch, BatchLoader, move_to_device
from shapeprobe.runtime.inputs import ModelInputs, Pool
from shapeprobe.runtime.prefix_tree import PrefixTree
from shapeprobe.runtime.text.tokenised import TokenSequence
from shapeprobe.runtime.text.tokens import select_pooled_positions
from shapeprobe.runtime.text.turns import find_selected_positions

BatchLayout = Literal["single", "equal", "padded", "tree"]
ArgumentBuilder = Callable[[dict[str, Tensor]], tuple[tuple[Any, ...], dict[str, Any]]]

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 16_384
_MAX_PADDING_FRACTION = 0.05
# Attention is quadratic in the tree size, so several small trees are batched instead of one large tree.
_MAX_TREE_TOKENS = 256


class TokenLoader(BatchLoader):
    """Batches tokenized inputs. Padding and prefix trees are used only after ``choose_layout`` has verified them."""

    has_tokenizer = True

    def __init__(
        self,
        inputs: ModelInputs,
        pool: Pool,
        device: torch.device,
        tokens: list[TokenSequence],
        build_arguments: ArgumentBuilder,
        pad_token_id: int,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(inputs, pool, device)
        self.tokens, self.build_arguments, self.pad_token_id, self.dtype = tokens, build_arguments, pad_token_id, dtype
        self.layout: BatchLayout = "equal"
        #: The maximum node count of a tree. ``choose_layout`` sets it to the size that it verified.
        self.max_tree_size: float = math.inf
        self.row_tensors = {name: values for name, values in inputs.keywords.items() if isinstance(values, Tensor)}
        self.batch_capacity = _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS
        self._positions = inputs.at and [
            self._locate_positions(row, position) for row, position in enumerate(inputs.at)
        ]
        if inputs.over is not None:
            self._positions = [self._select_over(row, inputs.over) for row in range(len(tokens))]

    def _select_over(self, row: int, over: str | list[Any]) -> list[int]:
        selected = find_selected_positions(over, self.inputs.items[row], self.tokens[row], row)
        return [selected[position] for position in select_pooled_positions(len(selected), self.pool, None, row)]

    def _locate_positions(self, row: int, position: Any) -> list[int]:
        tokens = self.tokens[row]
        return select_pooled_positions(len(tokens.ids), self.pool, position, row, tokens.spans, self.inputs.items[row])

    def get_positions(self, row: int) -> list[int]:
        return self._positions[row] if self._positions else self._locate_positions(row, None)

    def compute_token_statistics(self) -> NDArray[np.int32]:
        """``inputs × 3``: the token count, the last position read and the token id there; −1 if several are pooled."""
        statistics = np.full((len(self.tokens), 3), -1, np.int32)
        for row, tokens in enumerate(self.tokens):
            statistics[row, 0] = len(tokens.ids)
            if len(read_positions := self.get_positions(row)) == 1:
                statistics[row, 1:] = read_positions[0], tokens.ids[read_positions[0]]
        return statistics

    def collect_token_ids(self) -> NDArray[np.int32] | None:
        """Return the id of each token that is read, or ``None`` unless ``pool`` is ``"tokens"``."""
        if self.pool != "tokens":
            return None
        token_ids = (
            tokens.ids[position] for row, tokens in enumerate(self.tokens) for position in self.get_positions(row)
        )
        return np.fromiter(token_ids, np.int32)

    def count_tokens(self, row: int) -> int:
        return len(self.tokens[row].ids)

    def truncate_row(self, row: int, length: int) -> "TokenLoader":
        """Return a copy with ``row`` truncated to ``length`` tokens. Its last token stays, for classifiers."""
        loader = copy(self)
        loader.layout, loader.tokens = "equal", list(self.tokens)
        token_positions = np.arange(self.count_tokens(row))
        mask = (token_positions < length - 1) | (token_positions == token_positions[-1])
        loader.tokens[row] = self.tokens[row].apply_mask(mask)
        return loader

    def get_row_key(self, row: int) -> Hashable:
        tokens = self.tokens[row]
        selected_positions = tuple(self._positions[row] if self._positions else ())
        return row if self.row_tensors else (tokens.ids, selected_positions, *tokens.keywords.values())

    def plan_batches(self, rows: Sequence[int]) -> list[list[int]]:
        if self.layout == "tree":
            return self._plan_trees(rows)
        if self.layout == "single":
            return [[row] for row in rows]
        batches: list[list[int]] = []
        token_count = 0
        for row in sorted(rows, key=self.count_tokens, reverse=True):
            token_count += self.count_tokens(row)
            padded_count = self.count_tokens(batches[-1][0]) * (len(batches[-1]) + 1) if batches else 0
            max_padding = _MAX_PADDING_FRACTION * self.batch_capacity if self.layout == "padded" else 0
            if not batches or padded_count > self.batch_capacity or padded_count - token_count > max_padding:
                batches.append([])
                token_count = self.count_tokens(row)
            batches[-1].append(row)
        return batches

    def create_batch(self, rows: Sequence[int]) -> Batch:
        if self.layout == "tree":
            return self.create_tree_batch(list(self._build_trees(rows)))
        lengths = [self.count_tokens(row) for row in rows]
        width = max(lengths)
        sequences = [self.tokens[row] for row in rows]
        tensors = {
            "input_ids": self._pad_rows([tokens.ids for tokens in sequences], self.pad_token_id),
            "attention_mask": self._pad_rows([[1] * length for length in lengths], 0),
            **{
                name: self._pad_rows([tokens.keywords[name] for tokens in sequences], 0)
                for name in sequences[0].keywords
            },
            **{
                name: move_to_device(values[list(rows)], self.device, self.dtype)
                for name, values in self.row_tensors.items()
            },
        }
        args, kwargs = self.build_arguments(tensors)

        def select_indices(position_count: int) -> list[list[int]]:
            if position_count == width:
                return [
                    [batch_index * width + position for position in self.get_positions(row)]
                    for batch_index, row in enumerate(rows)
                ]
            # The model has pooled already, or has added or merged positions.
            if self._positions and position_count > 1:
                raise InputError(
                    f"a site has {position_count} positions for {width} tokens, so at and over cannot be used"
                )
            site_positions = select_pooled_positions(position_count, self.pool, None, rows[0])
            return [
                [batch_index * position_count + position for position in site_positions]
                for batch_index in range(len(rows))
            ]

        return Batch(list(rows), len(rows), args, kwargs, select_indices, self.pool == "tokens", lengths)

    def _pad_rows(self, rows: Sequence[Sequence[int]], fill: int) -> Tensor:
        width = max(map(len, rows))
        return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], device=self.device)

    def _build_trees(self, rows: Sequence[int]) -> Iterator[PrefixTree]:
        tree, capacity = PrefixTree(), 0
        for row in rows:
            ids = self.tokens[row].ids
            shared_count = tree.count_shared_tokens(ids)
            if tree.rows and len(tree) + len(ids) - shared_count > min(capacity, self.max_tree_size):
                yield tree
                tree = PrefixTree()
            if not tree.rows:
                capacity = max(_MAX_TREE_TOKENS, len(ids) + len(ids) // 8)
            elif len(tree.rows) == 1:
                # A long common prefix justifies a larger tree.
                capacity = max(capacity, 2 * shared_count)
            tree.add_row(row, ids)
        yield tree

    def _build_sorted_trees(self, rows: Sequence[int]) -> Iterator[PrefixTree]:
        return self._build_trees(sorted(rows, key=lambda row: self.tokens[row].ids))

    def _plan_trees(self, rows: Sequence[int]) -> list[list[int]]:
        batches: list[list[int]] = [[]]
        count = max_size = 0
        for tree in self._build_sorted_trees(rows):
            count, max_size = count + 1, max(max_size, len(tree))
            if count > 1 and (count * max_size > self.batch_capacity or max_size > 1.25 * len(tree) + 32):
                batches.append([])
                count, max_size = 1, len(tree)
            batches[-1] += tree.rows
        return batches

    def compute_tree_sizes(self, rows: Sequence[int]) -> list[int]:
        """Return the node count of each prefix tree that ``rows`` would form."""
        return [len(tree) for tree in self._build_sorted_trees(rows)]

    def create_tree_batch(self, trees: Sequence[PrefixTree]) -> Batch:
        width = max(map(len, trees))
        # Nodes are in depth-first order, so a node's descendants are the contiguous range up to its last one.
        node = torch.arange(width, device=self.device)
        last = self._pad_rows([tree.last_descendants for tree in trees], 0).maximum(node)
        can_attend = (node <= node[:, None]) & (node[:, None] <= last[:, None, :])
        mask = torch.zeros(can_attend.shape, dtype=self.dtype, device=self.device)
        mask.masked_fill_(~can_attend, torch.finfo(self.dtype).min)
        ids = self._pad_rows([tree.ids for tree in trees], self.pad_token_id)
        depths = self._pad_rows([tree.depths for tree in trees], 0)
        args, kwargs = self.build_arguments({"input_ids": ids, "attention_mask": mask[:, None], "position_ids": depths})
        indices = [
            [batch_index * width + path[position] for position in self.get_positions(row)]
            for batch_index, tree in enumerate(trees)
            for row, path in zip(tree.rows, tree.paths, strict=True)
        ]
        rows = [row for tree in trees for row in tree.rows]
        return Batch(rows, len(trees), args, kwargs, lambda position_count: indices, self.pool == "tokens")
