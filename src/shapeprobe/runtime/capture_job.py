"""A prepared capture that can run on any range of its inputs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError, format_names
from shapeprobe.data.store.activations import list_required_sites, select_sites
from shapeprobe.runtime.batching import BatchLoader
from shapeprobe.runtime.hooks import freeze_module
from shapeprobe.runtime.input_types import NON_TEXT_INPUT_TYPES
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.media_batching import MediaLoader
from shapeprobe.runtime.network import Network, read_sites
from shapeprobe.runtime.reference_checks import choose_layout
from shapeprobe.runtime.token_batching import TokenLoader
from shapeprobe.runtime.tracing import ModelTrace, SiteInfo


def choose_sites(patterns: Sequence[str], trace: ModelTrace) -> list[str]:
    """Return the sites and site differences that match ``patterns``, or the default sites if there are no patterns."""
    for pattern in patterns:
        if calls := [name for name in trace.sites if name.startswith(f"{pattern}#")]:
            raise InputError(f"{pattern} runs {len(calls)} times in one pass; choose among {format_names(calls)}")
    return select_sites(patterns or trace.defaults, list(trace.sites))


def _count_positions(network: Network, loader: BatchLoader, sites: dict[str, SiteInfo]) -> NDArray[np.int64]:
    """Return the number of positions that are read in each input."""
    if isinstance(loader, TokenLoader):
        return np.array([len(loader.get_positions(row)) for row in range(len(loader))], np.int64)
    if loader.inputs.kind not in NON_TEXT_INPUT_TYPES:
        raise InputError("reading every token of a text needs a tokenizer; pass tokenizer=")
    name, site = next(iter(sites.items()))
    counts = np.full(len(loader), site.positions, np.int64)
    if isinstance(loader, MediaLoader):
        with freeze_module(network.module):
            # The first group contains the traced row, whose count is known.
            for rows in loader.group_by_shape(range(len(loader)))[1:]:
                counts[rows] = len(
                    read_sites(network.create_forward_function(), loader.create_batch(rows[:1]), {name: site})[name]
                )
    return counts


@dataclass(eq=False)
class CaptureJob:
    """A network, its batch loader and the sites to capture. Create one with ``prepare``."""

    network: Network
    loader: BatchLoader
    trace: ModelTrace
    selected_sites: list[str]
    sites: dict[str, SiteInfo]  # the stored sites: selected_sites, with each difference split into its operands
    ends: NDArray[np.int64]  # the exclusive end index of each input's activation rows

    @classmethod
    def prepare(cls, network: Network, inputs: ModelInputs, patterns: Sequence[str]) -> "CaptureJob":
        loader = network.create_loader(inputs)
        trace = network.trace_sites(loader)
        selected_sites = choose_sites(patterns, trace)
        if loader.pool == "tokens" or inputs.over is not None:
            max_positions = max(
                trace.sites[name].positions for name in list_required_sites(selected_sites, list(trace.sites))
            )
            per_token = [name for name, info in trace.sites.items() if info.positions == max_positions]
            if pooled := [
                name
                for name in selected_sites
                if not set(list_required_sites([name], list(trace.sites))) <= set(per_token)
            ]:
                if patterns:
                    raise InputError(f"site {pooled[0]} does not have one value for each token")
                selected_sites = [name for name in selected_sites if name not in pooled]
        names = sorted(list_required_sites(selected_sites, list(trace.sites)), key=lambda name: trace.sites[name].order)
        trace.check_repeatable(names)
        sites = {name: trace.sites[name] for name in names}
        counts = _count_positions(network, loader, sites) if loader.pool == "tokens" else np.ones(len(loader), np.int64)
        job = cls(network, loader, trace, selected_sites, sites, counts.cumsum())
        with freeze_module(network.module):
            choose_layout(network, loader, job.sites)
        return job

    def __post_init__(self) -> None:
        self._run = self.network.create_forward_function()

    @property
    def widths(self) -> dict[str, int]:
        return {name: info.width for name, info in self.sites.items()}

    def get_row_range(self, row: int) -> tuple[int, int]:
        return int(self.ends[row - 1]) if row else 0, int(self.ends[row])

    def build_token_index(self) -> NDArray[np.int32] | None:
        """Return ``[tokens, 5]``: input index, position, start and end character, and word or message index."""
        if self.loader.pool != "tokens":
            return None
        counts = np.diff(self.ends, prepend=0)
        index = np.full((self.ends[-1], 5), -1, np.int32)
        index[:, 0] = np.repeat(np.arange(len(counts)), counts)
        index[:, 1] = np.arange(len(index)) - np.repeat(self.ends - counts, counts)
        if isinstance(self.loader, TokenLoader) and self.loader.tokens[0].spans is not None:
            positions = [self.loader.get_positions(row) for row in range(len(counts))]
            index[:, 1] = np.concatenate(positions)
            spans = (np.asarray(tokens.spans) for tokens in self.loader.tokens)
            index[:, 2:] = np.concatenate(
                [row_spans[row_positions] for row_spans, row_positions in zip(spans, positions, strict=True)]
            )
        return index

    @cached_property
    def first_occurrences(self) -> NDArray[np.int64]:
        """For each input, the index of the first identical input."""
        first: dict[Hashable, int] = {}
        return np.array([first.setdefault(self.loader.get_row_key(row), row) for row in range(len(self.loader))])

    def capture_deduplicated(
        self,
        rows: range,
        read_back: Callable[[str, NDArray[np.int64]], NDArray[np.float32]] | None = None,
        advance: Callable[[int], None] = lambda rows: None,
    ) -> dict[str, NDArray[np.float32]]:
        """Capture ``rows``, running duplicate inputs once. ``read_back`` loads those captured before ``rows``."""
        sources = self.first_occurrences[rows.start : rows.stop]
        distinct = np.unique(sources)
        new_rows = distinct[distinct >= rows.start] if read_back else distinct
        values = self.capture_rows(new_rows.tolist(), advance)
        advance(len(rows) - len(new_rows))
        if np.array_equal(new_rows, sources):
            return values
        stored_indices = np.concatenate([np.arange(*self.get_row_range(row)) for row in distinct.tolist()])
        indices = stored_indices.searchsorted(np.concatenate([np.arange(*self.get_row_range(row)) for row in sources]))
        for site, array in values.items():
            if read_back and len(array) < len(stored_indices):
                array = np.concatenate([read_back(site, stored_indices[: len(stored_indices) - len(array)]), array])
            values[site] = array[indices]
        return values

    def capture_rows(
        self, rows: Sequence[int], advance: Callable[[int], None] = lambda rows: None
    ) -> dict[str, NDArray[np.float32]]:
        """Return each site's activations for the inputs ``rows``, in that order."""
        counts = [self.get_row_range(row)[1] - self.get_row_range(row)[0] for row in rows]
        starts = dict(zip(rows, np.cumsum(counts) - counts, strict=True))
        sizes = dict(zip(rows, counts, strict=True))
        values = {name: np.empty((sum(counts), width), np.float32) for name, width in self.widths.items()}
        pending_batches = self.loader.plan_batches(rows)[::-1] if len(rows) else []
        with freeze_module(self.network.module):
            while pending_batches:
                batch_rows = pending_batches.pop()
                try:
                    site_values = read_sites(self._run, self.loader.create_batch(batch_rows), self.sites)
                except torch.OutOfMemoryError:
                    if len(batch_rows) == 1:
                        raise InputError(
                            f"the input in row {batch_rows[0]} does not fit in the device's memory"
                        ) from None
                    self.loader.batch_capacity = max(1, self.loader.batch_capacity // 2)
                    pending_batches = self.loader.plan_batches(
                        [row for batch in (batch_rows, *pending_batches) for row in batch]
                    )[::-1]
                    continue
                indices = np.array([starts[row] + offset for row in batch_rows for offset in range(sizes[row])])
                for name, pooled in site_values.items():
                    self._check_values(name, pooled, batch_rows, [sizes[row] for row in batch_rows])
                    values[name][indices] = pooled.cpu().numpy()
                advance(len(batch_rows))
        return values

    def _check_values(self, name: str, pooled: torch.Tensor, batch_rows: list[int], sizes: list[int]) -> None:
        if pooled.shape != (sum(sizes), self.sites[name].width):
            raise InputError(f"site {name} changes its size from one input to another, as in row {batch_rows[0]}")
        if not (finite := pooled.isfinite().all(1)).all():
            row = np.repeat(batch_rows, sizes)[int(finite.int().argmin())]
            raise InputError(f"site {name} holds NaN or inf for row {row}; a half-precision model may need float32")
