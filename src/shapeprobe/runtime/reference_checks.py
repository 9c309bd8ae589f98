"""Choosing the fastest batch layout that is verified to match unbatched forward passes.

Each layout is tested on the worst-case batch that it could form from the inputs:

- The longest and the shortest rows share a batch. This detects unmasked padding, and position encodings that depend
  on the longest row in the batch.
- In a tree, each checked row follows other branches, and the tree has the maximum size. This detects a recurrent
  state or convolution that crosses between branches, and an attention bias or window that depends on a token's
  index instead of its depth.
- Evenly spaced tokens of each row are compared, regardless of which tokens the capture reads.
- For an intervention the model's output is compared too. This detects a head that pools over padding.
"""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial

import torch
from torch import Tensor

from shapeprobe.runtime.batching import Batch, BatchLoader, RawInputLoader
from shapeprobe.runtime.network import Network, read_sites
from shapeprobe.runtime.padding import NO_PAD_TOKEN
from shapeprobe.runtime.prefix_tree import PrefixTree
from shapeprobe.runtime.text.tokens import TokenSequence
from shapeprobe.runtime.token_batching import BatchLayout, TokenLoader
from shapeprobe.runtime.tracing import SiteInfo

_MIN_ROW_COUNT = 24
_MIN_SAVED_FRACTION = 0.08
_MAX_SAMPLED_ROWS = 4000
_RAW_BATCH_SIZE = 32
_COMPARED_TOKEN_COUNT = 8
_RELATIVE_TOLERANCE = 6e-5
#: The key of the model's output among site values. No site has this name.
MODEL_OUTPUT = ""

BatchReader = Callable[[Batch], dict[str, Tensor]]


def choose_layout(
    network: Network, loader: BatchLoader, sites: dict[str, SiteInfo], *, read: BatchReader | None = None
) -> None:
    """Set the batch layout of ``loader`` to the fastest valid one. Call it inside ``freeze_module``.

    A caller that runs the whole model passes ``read``, which returns the values of ``sites`` and, under
    ``MODEL_OUTPUT``, the model's output. The tree layout is then not used.
    """
    if len(loader) < _MIN_ROW_COUNT or (isinstance(loader, TokenLoader) and loader.layout == "single"):
        return
    use_trees, read = read is None, read or partial(read_sites, network.create_forward_function(), sites=sites)
    tolerance = max(_RELATIVE_TOLERANCE, 4 * torch.finfo(network.dtype).eps)
    per_position = [info.positions > 1 for info in sites.values()]
    if type(loader) is RawInputLoader and not any(per_position):
        by_length = sorted(range(len(loader)), key=lambda row: len(loader.inputs.items[row]))
        rows = [by_length[0], by_length[-1], by_length[len(loader) // 2]]
        unbatched = [read(loader.create_batch([row])) for row in rows]
        if _matches_unbatched(lambda: read(loader.create_batch(rows)), unbatched, tolerance):
            loader.batch_capacity = _RAW_BATCH_SIZE
    if isinstance(loader, TokenLoader):
        use_trees = use_trees and not loader.row_tensors and all(per_position) and supports_trees(network, loader)
        loader.layout = _choose_token_layout(_LayoutChecker(loader, read, tolerance), network, use_trees)


def supports_trees(network: Network, loader: TokenLoader) -> bool:
    """Whether the tree layout is a candidate for ``loader``. Excludes errors that the numerical check could miss."""
    max_length = max(map(loader.count_tokens, range(len(loader))))
    # The tree mask overrides a sliding window, and one token beyond a long window would be within tolerance.
    fits_window = max_length <= (network.attention_window or max_length)
    return (
        _supports_padding(network, loader, max_length)
        and network.is_causal
        and not loader.tokens[0].keywords
        and fits_window
    )


def _supports_padding(network: Network, loader: TokenLoader, max_length: int) -> bool:
    return network.takes_masks and loader.pad_token_id != NO_PAD_TOKEN and not _attends_to_top_keys(network, max_length)


def _attends_to_top_keys(network: Network, length: int) -> bool:
    """Whether rows of ``length`` use top-k attention, whose rare ties depend on padding and escape the check."""
    return length > (getattr(getattr(network, "config", None), "index_topk", None) or length)


def _choose_token_layout(checker: "_LayoutChecker", network: Network, use_trees: bool) -> BatchLayout:
    loader, extremes = checker.loader, checker.select_extreme_rows()
    max_length = loader.count_tokens(extremes[0])
    if use_trees:
        sample = sorted({*range(min(len(loader), _MAX_SAMPLED_ROWS)), extremes[0]})
        sizes = loader.compute_tree_sizes(sample)
        if sum(sizes) < (1 - _MIN_SAVED_FRACTION) * sum(map(loader.count_tokens, sample)):
            loader.max_tree_size = max(sizes)
            if checker.passes_as_trees(extremes, max(sizes)):
                return "tree"
    # With one long row among few short ones, the check would cost more than padding saves.
    is_cost_effective = len(extremes) > 1 and 2 * len(extremes) * max_length < sum(
        map(loader.count_tokens, range(len(loader)))
    )
    if (
        _supports_padding(network, loader, max_length)
        and is_cost_effective
        and checker.passes_padded(extremes, checker.tolerance)
    ):
        return "padded"
    equal_length_rows = checker.find_equal_length_pair()
    # Rounding alone can exceed the default tolerance, as in Pythia. Interaction between rows exceeds its square root.
    return (
        "equal"
        if not equal_length_rows or checker.passes_padded(equal_length_rows, checker.tolerance**0.5)
        else "single"
    )


class _LayoutChecker:
    """Compares batched with unbatched forward passes of ``loader``'s rows, at evenly spaced token positions."""

    def __init__(self, loader: TokenLoader, read: BatchReader, tolerance: float) -> None:
        self.loader, self.read, self.tolerance = loader, read, tolerance
        self.check_loader = copy(loader)
        self.check_loader.layout, self.check_loader.pool, self.check_loader.tokens = (
            "padded",
            "tokens",
            list(loader.tokens),
        )
        self.check_loader.get_positions = self._sample_positions  # type: ignore[method-assign]
        self._unbatched_values: dict[int, dict[str, Tensor]] = {}

    def _sample_positions(self, row: int) -> list[int]:
        last = self.check_loader.count_tokens(row) - 1
        # Leakage from another branch is largest immediately after the fork.
        return sorted(
            {min(1, last), *(last * step // _COMPARED_TOKEN_COUNT for step in range(_COMPARED_TOKEN_COUNT + 1))}
        )

    def select_extreme_rows(self) -> list[int]:
        """Return the indices of the longest row, a row of intermediate length and the shortest row.

        A single token attends only to itself and can mask an error, so the shortest longer row is included too.
        """
        rows = {self.loader.count_tokens(row): row for row in range(len(self.loader))}
        shortest = min((length for length in rows if length > 1), default=1)
        middle = min(rows, key=lambda length: abs(length - (shortest * max(rows)) ** 0.5))
        return [rows[length] for length in sorted({max(rows), middle, shortest, min(rows)}, reverse=True)]

    def find_equal_length_pair(self) -> list[int]:
        first: dict[int, int] = {}
        for row in sorted(
            range(len(self.loader)), key=lambda row: (self.loader.count_tokens(row) < 4, self.loader.count_tokens(row))
        ):
            first_row = first.setdefault(self.loader.count_tokens(row), row)
            if self.loader.tokens[first_row].ids != self.loader.tokens[row].ids:
                return [first_row, row]
        return []

    def passes_padded(self, rows: list[int], tolerance: float) -> bool:
        return _matches_unbatched(
            lambda: self.read(self.check_loader.create_batch(rows)), self._read_unbatched(rows), tolerance
        )

    def passes_as_trees(self, rows: list[int], nodes: int) -> bool:
        """Check ``rows`` in two trees: the longest ends one of ``nodes`` tokens, and the others share the second."""
        longest, *others = rows
        ids = self.loader.tokens[longest].ids
        large_tree, small_tree = PrefixTree(), PrefixTree()
        self._add_random_branches(large_tree, max(nodes - len(ids), 2), ids, shared=min(1, len(ids) - 1))
        large_tree.add_row(longest, ids)
        for row in others or rows:
            self._add_random_branches(small_tree, 2, self.loader.tokens[row].ids, shared=0)
            small_tree.add_row(row, self.loader.tokens[row].ids)

        def read_batched() -> dict[str, Tensor]:
            batch = self.check_loader.create_tree_batch([large_tree, small_tree])
            is_real_row = torch.tensor(
                [row < len(self.loader) for row in batch.rows for _ in self._sample_positions(row)]
            )
            return {name: values[is_real_row] for name, values in self.read(batch).items()}

        return _matches_unbatched(read_batched, self._read_unbatched([longest, *(others or rows)]), self.tolerance)

    def _add_random_branches(self, tree: PrefixTree, nodes: int, ids: tuple[int, ...], shared: int) -> None:
        """Add about ``nodes`` tokens of random branches that fork from ``ids`` after ``shared`` and are no longer."""
        token_ids = sorted(
            {token for tokens in self.loader.tokens[:_MIN_ROW_COUNT] for token in tokens.ids} | {0, 1, 2}
        )
        target_size, rng, fork = len(tree) + nodes + shared, random.Random(0), ids[shared]
        while len(tree) < target_size:
            fork = rng.choice([token_id for token_id in token_ids if token_id not in (fork, ids[shared])])
            branch_ids = (
                *ids[:shared],
                fork,
                *rng.choices(token_ids, k=min(len(ids) - shared, target_size - len(tree)) - 1),
            )
            tree.add_row(len(self.check_loader.tokens), branch_ids)
            self.check_loader.tokens.append(TokenSequence(branch_ids))

    def _read_unbatched(self, rows: Sequence[int]) -> Iterator[dict[str, Tensor]]:
        for row in rows:
            if row not in self._unbatched_values:
                self._unbatched_values[row] = self.read(self.check_loader.create_batch([row]))
            yield self._unbatched_values[row]


def _matches_unbatched(
    read_batched: Callable[[], dict[str, Tensor]], unbatched: Iterable[dict[str, Tensor]], tolerance: float
) -> bool:
    try:
        actual, rows = read_batched(), list(unbatched)
        references = {name: torch.cat([row[name] for row in rows]) for name in actual}
    except Exception:  # A model that does not support the layout may raise any exception.
        return False
    for name, expected in references.items():
        if actual[name].shape != expected.shape:
            return False
        # A row's logits may be near zero or −inf, so the output's scale is the largest norm of finite values.
        scale = expected.nan_to_num(neginf=0).norm(dim=1)
        error = (actual[name] - expected).masked_fill(actual[name] == expected, 0).norm(dim=1)
        if not (error <= tolerance * (scale.max() if name == MODEL_OUTPUT else scale) + 1e-12).all():
            return False
    return True
