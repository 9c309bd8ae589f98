"""Base and source inputs with corresponding positions, for patching one site and position at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.interventions.minimal_pairs import MinimalPairs
from shapeprobe.interventions.tokenised_pairs import TokenisedPairs, swap_members
from shapeprobe.runtime.batching import Batch
from shapeprobe.runtime.capture_job import choose_sites
from shapeprobe.runtime.downstream import NetworkRunner, SiteRunner
from shapeprobe.runtime.hooks import HookAction, HookPoint
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.outputs import ConceptOutput, NextTokenOutput, OutputSpec, resolve_standalone_output
from shapeprobe.runtime.positions import read_positions
from shapeprobe.runtime.token_batching import TokenLoader

_MAX_CHUNK_POSITIONS = 2048


class ContrastChunk(NamedTuple):
    rows: Tensor
    baseline_logits: Tensor  # [rows, outputs]
    gap: Tensor  # source logits minus baseline_logits
    values: dict[str, Tensor]  # for each site, [rows, columns, width]
    change: dict[str, Tensor]  # source activations minus values


def create_paired_runners(
    model: Model, base: ModelInputs, source: ModelInputs, site: str, output: OutputSpec | None
) -> list[NetworkRunner]:
    if len(base) != len(source):
        raise InputError(f"base has {len(base):,} inputs but source has {len(source):,}; the counts must be equal")
    first = NetworkRunner.from_model(model, base, site, padded=not callable(output))
    return [first, NetworkRunner.from_model(model, source, site, padded=not callable(output), trace=first.trace)]


@dataclass(frozen=True, eq=False)
class InputContrast:
    """Use inside ``base.freeze_weights()``. With ``source=None``, each row's source is its paired row in ``base``."""

    base: NetworkRunner
    source: NetworkRunner | None
    output: ConceptOutput
    sites: list[str]
    columns: list[Any]
    positions: Tensor  # [rows, columns]
    source_positions: Tensor

    @classmethod
    def from_inputs(
        cls,
        model: Model,
        base: Any,
        source: Any,
        output: OutputSpec | None,
        patterns: list[str],
        columns: Sequence[Any] | None,
    ) -> "InputContrast":
        if isinstance(base, MinimalPairs) != (source is None) or (source is None) != (output is None):
            raise InputError("pass either MinimalPairs as base, or all of base, source and output")
        if output is None:
            if invalid := [slot for slot in columns or () if slot not in base.slots]:
                raise unknown("slot", invalid[0], base.slots)
            pairs, slots = TokenisedPairs.from_pairs(model, base), list(columns or base.slots)
            tokens = (pairs.answers[:, None].cpu(), swap_members(pairs.answers)[:, None].cpu())
            answers = NextTokenOutput("each pair's own answers", tokens, model.body.tokenizer)
            positions = pairs.positions[:, [pairs.slots.index(slot) for slot in slots]]
            return cls(
                pairs.runner,
                None,
                answers,
                choose_sites(patterns, pairs.runner.trace),
                slots,
                positions,
                swap_members(positions),
            )
        first, second = create_paired_runners(
            model, ModelInputs.from_values(base), ModelInputs.from_values(source), next(iter(patterns), "input"), output
        )
        sites = choose_sites(patterns, first.trace)
        columns = list(_find_shared_positions([first, second], sites) if columns is None else columns)
        if not columns or not all(isinstance(column, Integral) for column in columns):
            raise InputError(f"positions must be one or more integers, not {columns!r:.60}")
        positions = torch.tensor(columns).expand(len(first.loader), -1)
        return cls(
            first,
            second,
            resolve_standalone_output(output, model, first.loader.inputs),
            sites,
            columns,
            positions,
            positions,
        )

    @property
    def rows(self) -> range:
        return range(len(self.base.loader))

    @cached_property
    def site_runners(self) -> dict[str, SiteRunner]:
        site_runners = {site: SiteRunner(self.base, site, shortcut=False) for site in self.sites}
        for site_runner in site_runners.values():
            site_runner.check_not_bypassed(self.output)
        return site_runners

    def iter_chunks(self, sites: Sequence[str]) -> Iterator[ContrastChunk]:
        """Yield the activations at ``sites`` in chunks of rows, to bound memory use."""
        row_count = len(self.rows) // (2 if self.source is None else 1)
        for rows in torch.arange(row_count).tensor_split(
            min(row_count, -(-self.positions.numel() // _MAX_CHUNK_POSITIONS))
        ):
            rows = torch.cat([rows, rows + row_count]) if self.source is None else rows
            base_logits, values = self._read_activations(self.base, rows, sites, self.positions)
            if self.source is None:
                # The paired row's logit compares the same two answers in the opposite order.
                source_logits, source_values = (
                    -swap_members(base_logits),
                    {site: swap_members(x) for site, x in values.items()},
                )
            else:
                source_logits, source_values = self._read_activations(self.source, rows, sites, self.source_positions)
            yield ContrastChunk(
                rows,
                base_logits,
                source_logits - base_logits,
                values,
                {site: source_values[site] - x for site, x in values.items()},
            )

    def _read_activations(
        self, runner: NetworkRunner, rows: Tensor, sites: Sequence[str], positions: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        site_runner, logits, order = self.site_runners[self.sites[0]].with_runner(runner), [], []

        def collect_logits(batch: Batch, actions: list[tuple[HookPoint, HookAction]]) -> None:
            output = site_runner.compute_output(batch, actions, self.output)
            logits.append(self.output.compute_logits(output, torch.tensor(batch.rows)))
            order.extend(batch.rows)

        parts = {site: self.site_runners[site].parts for site in sites}
        values = read_positions(runner, rows.tolist(), parts, positions[rows], collect_logits)
        return torch.cat(logits)[torch.tensor(order).argsort()], values

    @staticmethod
    def check_gap(gap: float) -> float:
        if not gap:
            raise InputError("base and source give the same output, so the normalised patching effect is undefined")
        return gap

    def patch_cells(self, cells: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
        """Patch each site at its columns in ``cells``, and return the fraction of the output gap that each closes."""
        site_runners = {site: SiteRunner(self.base, site) for site in cells}
        shifts, gap = {site: torch.zeros(len(columns)) for site, columns in cells.items()}, 0.0
        for chunk in self.iter_chunks(list(cells)) if cells else ():
            for site, site_runner in site_runners.items():
                batched = site_runner.batch_rows(chunk.rows.tolist())
                for index, column in enumerate(cells[site]):
                    at_column = batched.with_positions(self.positions[:, column])
                    logits = at_column.compute_logits(self.output, chunk.change[site][:, column])
                    shifts[site][index] += float(((logits - chunk.baseline_logits) * chunk.gap.sign()).sum())
            gap += float(chunk.gap.abs().sum())
        return {site: total / self.check_gap(gap) for site, total in shifts.items()}


def _find_shared_positions(runners: Sequence[NetworkRunner], sites: Sequence[str]) -> range:
    """Return the positions that every input has: from the start if lengths are equal, and otherwise from the end."""
    loaders, site_infos = (
        [runner.loader for runner in runners if isinstance(runner.loader, TokenLoader)],
        runners[0].trace.sites,
    )
    lengths = {loader.count_tokens(row) for loader in loaders for row in range(len(loader))}
    lengths = lengths or {site_infos[name].positions for name in sites if name in site_infos} or {1}
    return range(min(lengths)) if len(lengths) == 1 else range(-min(lengths), 0)
