"""Evaluating many patches of one prompt in one forward pass of a causal language model.

A patch affects no earlier position or layer. Each patch is therefore a branch that forks from the prompt at the patched
position. The branches share one prefix tree, and the layers before the site are replayed from recorded values. Only the
requested logits are computed. Results are validated against one forward pass per patch, which is the fallback if they
differ.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn

from shapeprobe.core.numerics import Random
from shapeprobe.runtime.batching import Batch
from shapeprobe.runtime.downstream import NetworkRunner, SiteRunner, add_delta
from shapeprobe.runtime.hooks import patch_forward
from shapeprobe.runtime.positions import read_positions
from shapeprobe.runtime.prefix_tree import PrefixTree
from shapeprobe.runtime.reference_checks import supports_trees
from shapeprobe.runtime.token_batching import TokenLoader

# Attention is quadratic in the tree size, but each additional tree repeats the prefix of its first prompt.
_MAX_TREE_TOKENS = 160
_CHECKED_TOKEN_COUNT = 16
# The same bound as for equal-length batches: rounding alone can lose half of the significant digits.
_RELATIVE_TOLERANCE = 0.008


class TreePatcher:
    """Patches ``sites``, using prefix trees where they match the reference. Use it inside ``freeze_weights()``.

    ``checked`` is the row of the prompt used for validation, with the positions at which it will be patched.
    """

    def __init__(self, runner: NetworkRunner, sites: Sequence[str], checked: tuple[int, Tensor]) -> None:
        self.runner, self.loader = runner, cast(TokenLoader, runner.loader)
        self.site_runners = {site: SiteRunner(runner, site) for site in sites}
        self.unembedding: Any = runner.unembedding and runner.network.module.get_submodule(runner.unembedding.path)
        has_linear_unembedding = type(self.unembedding) is nn.Linear and runner.head is None
        self.uses_trees = (
            has_linear_unembedding
            and supports_trees(runner.network, self.loader)
            and self._trees_match_reference(*checked)
        )

    def _trees_match_reference(self, row: int, positions: Tensor) -> bool:
        """Compare tree and reference logits at the earliest site, with the compared branches last in a full tree."""
        site = min(self.site_runners, key=lambda name: self.site_runners[name].edited_site.order)
        repeat_count = _MAX_TREE_TOKENS // int((self.loader.count_tokens(row) - positions).sum()) + 1
        random, prompts = Random(0, self.runner.device), self.select_prompts([row])
        x = prompts.read_values(positions[None])[site]
        delta = random.normal(1, repeat_count * len(positions), x.shape[-1]) * x.std(-1).mean() / 4
        tokens = random.permutation(self.unembedding.out_features)[None, :_CHECKED_TOKEN_COUNT]
        expected = prompts.compute_reference_logits(site, positions[None], delta[:, -len(positions) :], tokens).diff(
            dim=-1
        )
        try:
            actual = prompts.compute_tree_logits(
                site, prompts.build_trees(positions.repeat(repeat_count)[None]), delta, tokens
            )
        except Exception:  # A model that does not support tree masks may raise any exception.
            return False
        errors = (actual[:, -len(positions) :].diff(dim=-1) - expected).norm(dim=-1)
        return bool((errors <= _RELATIVE_TOLERANCE * expected.norm(dim=-1)).all())

    def select_prompts(self, rows: Sequence[int]) -> "PromptGroup":
        return PromptGroup(self, list(rows))


class _PatchTree(PrefixTree):
    """A prefix tree in which two branches share no token at or after the patched position of either."""

    start = 0

    def add_branch(self, branch_index: int, ids: tuple[int, ...], start: int) -> None:
        self.start = min(self.start, start)
        self.add_row(branch_index, ids)
        self.start = start

    def count_shared_tokens(self, ids: tuple[int, ...]) -> int:
        return min(super().count_shared_tokens(ids), self.start)


@dataclass(frozen=True, eq=False)
class _TreeBatch:
    """A batch of trees. Its rows are branches, ordered by prompt and patch, and it selects their patched positions."""

    batch: Batch
    ends: Tensor  # each branch's last token, in the flattened grid
    prompts: Tensor  # [trees, nodes]: the index of a prompt that contains each node
    depths: Tensor  # [trees, nodes]: the node's position in that prompt


@dataclass(frozen=True, eq=False)
class PromptGroup:
    """The prompts at ``rows``, prepared for patching at any site of ``patcher``."""

    patcher: TreePatcher
    rows: list[int]

    def read_values(self, positions: Tensor) -> dict[str, Tensor]:
        """Return each site's ``[prompts, patches, width]`` values at the ``[prompts, patches]`` ``positions``."""
        parts = {site: site_runner.parts for site, site_runner in self.patcher.site_runners.items()}
        return read_positions(self.patcher.runner, self.rows, parts, positions)

    @cached_property
    def _replay_values(self) -> dict[str, Tensor]:
        runner, lengths = (
            self.patcher.runner,
            torch.tensor([self.patcher.loader.count_tokens(row) for row in self.rows]),
        )
        replay_sites = {
            layer: [runner.trace.sites[layer]]
            for d in self.patcher.site_runners.values()
            for layer in d.skipped_layers[-1:]
        }
        positions = torch.arange(int(lengths.max())).minimum(lengths[:, None] - 1)
        return read_positions(runner, self.rows, replay_sites, positions) if replay_sites else {}

    def prepare_patches(self, positions: Tensor) -> "PatchSet":
        return PatchSet(self, positions, self.build_trees(positions) if self.patcher.uses_trees else None)

    def compute_reference_logits(self, site: str, positions: Tensor, delta: Tensor, tokens: Tensor) -> Tensor:
        count = positions.shape[1]
        runner = self.patcher.runner.select_tokens(
            torch.tensor(self.rows).repeat_interleave(count), positions.flatten()
        )
        logits = (
            self.patcher.site_runners[site]
            .with_runner(runner)
            .batch_rows(range(len(runner.loader)))
            .compute_outputs(delta.flatten(0, 1))
        )
        return logits.unflatten(0, (-1, count)).gather(2, tokens[:, None].expand(-1, count, -1))

    def build_trees(self, positions: Tensor) -> list[_TreeBatch]:
        loader, count = self.patcher.loader, positions.shape[1]
        starts = positions.flatten().tolist()
        # In descending order of fork position, each branch shares its prefix with the previous branch.
        order = sorted(range(len(starts)), key=lambda branch_index: (branch_index // count, -starts[branch_index]))
        max_length = max(map(loader.count_tokens, self.rows))

        def pack_trees(capacity: int) -> list[_PatchTree]:
            trees = [_PatchTree()]
            for branch_index in order:
                ids, start = loader.tokens[self.rows[branch_index // count]].ids, starts[branch_index]
                if (
                    trees[-1].rows
                    and len(trees[-1]) + len(ids) - min(trees[-1].count_shared_tokens(ids), start) > capacity
                ):
                    trees.append(_PatchTree())
                trees[-1].add_branch(branch_index, ids, start)
            return trees

        trees = pack_trees(max(_MAX_TREE_TOKENS, 2 * max_length))
        # Trees are padded to a common size, so a packing with balanced sizes may be smaller.
        trees = min(
            trees, pack_trees(sum(map(len, trees)) // len(trees) + max_length // 2 + 1), key=_count_padded_nodes
        )
        trees_per_batch = max(1, 2 * loader.batch_capacity // max(map(len, trees)))
        return [
            self._create_tree_batch(trees[i : i + trees_per_batch], starts, count)
            for i in range(0, len(trees), trees_per_batch)
        ]

    def _create_tree_batch(self, trees: list[_PatchTree], starts: list[int], count: int) -> _TreeBatch:
        width, branch_indices = max(map(len, trees)), [branch_index for tree in trees for branch_index in tree.rows]
        prompts, depths, paths = [], [], []
        for tree_index, tree in enumerate(trees):
            node_prompts = {
                node: branch_index // count
                for branch_index, path in zip(tree.rows, tree.paths, strict=True)
                for node in path
            }
            prompts.append([node_prompts.get(node, 0) for node in range(width)])
            depths.append(tree.depths + [0] * (width - len(tree)))
            paths += [(tree_index * width, path) for path in tree.paths]
            tree.rows = [self.rows[branch_index // count] for branch_index in tree.rows]
        forks = [
            [offset + path[starts[branch_index]]]
            for branch_index, (offset, path) in zip(branch_indices, paths, strict=True)
        ]
        batch = replace(
            self.patcher.loader.create_tree_batch(trees), rows=branch_indices, select_indices=lambda _: forks
        )
        ends = [offset + path[-1] for offset, path in paths]
        return _TreeBatch(batch, *map(torch.tensor, (ends, prompts, depths)))

    def compute_tree_logits(self, site: str, trees: list[_TreeBatch], delta: Tensor, tokens: Tensor) -> Tensor:
        unique_tokens, token_indices = tokens.unique(return_inverse=True)
        with self._restrict_vocabulary(unique_tokens):
            logits = torch.cat(
                [
                    self._run_tree_batch(site, tree_batch, delta.flatten(0, 1)[tree_batch.batch.rows])
                    for tree_batch in trees
                ]
            )
        order = torch.tensor([branch_index for tree_batch in trees for branch_index in tree_batch.batch.rows]).argsort()
        return (
            logits[order].unflatten(0, delta.shape[:2]).gather(2, token_indices[:, None].expand(-1, delta.shape[1], -1))
        )

    @contextmanager
    def _restrict_vocabulary(self, tokens: Tensor) -> Iterator[None]:
        unembedding = self.patcher.unembedding
        tokens = tokens.to(unembedding.weight.device)
        weight, bias = unembedding.weight[tokens], None if unembedding.bias is None else unembedding.bias[tokens]
        with patch_forward({unembedding: lambda hidden: nn.functional.linear(hidden, weight, bias)}):
            yield

    def _run_tree_batch(self, site: str, tree_batch: _TreeBatch, delta: Tensor) -> Tensor:
        site_runner, runner = self.patcher.site_runners[site], self.patcher.runner
        hook_point, replay = site_runner.edited_site.hook_point, None
        if site_runner.skipped_layers:
            replay = self._replay_values[site_runner.skipped_layers[-1]][tree_batch.prompts, tree_batch.depths]
        actions = [
            (hook_point, lambda tensor: add_delta(tensor, hook_point, tree_batch.batch, site_runner.sign * delta)),
            (runner.unembedding, lambda hidden: hidden.flatten(0, 1)[tree_batch.ends][:, None]),
        ]
        with site_runner.replay_layers(replay):
            return site_runner.run(tree_batch.batch, actions).logits[:, 0].float().to(runner.device)  # type: ignore[arg-type]


def _count_padded_nodes(trees: list[_PatchTree]) -> int:
    return len(trees) * max(map(len, trees))


@dataclass(frozen=True, eq=False)
class PatchSet:
    """A group of prompts with ``[prompts, patches]`` ``positions``, each of which is patched independently."""

    prompts: PromptGroup
    positions: Tensor
    trees: list[_TreeBatch] | None

    def compute_logits(self, site: str, delta: Tensor, tokens: Tensor) -> Tensor:
        """Return the next-token logits of ``tokens`` after each patch adds its ``delta`` at ``site``; differentiable.

        ``delta`` is ``[prompts, patches, width]``, ``tokens`` is ``[prompts, tokens]``, and the result is ``[prompts,
        patches, tokens]``.
        """
        if self.trees is None:
            return self.prompts.compute_reference_logits(site, self.positions, delta, tokens)
        return self.prompts.compute_tree_logits(site, self.trees, delta, tokens)
