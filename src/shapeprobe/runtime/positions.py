"""Reading sites at selected token positions of each input."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.runtime.batching import Batch
from shapeprobe.runtime.downstream import NetworkRunner
from shapeprobe.runtime.hooks import HookAction, HookPoint, StopForward
from shapeprobe.runtime.tracing import SiteInfo


def get_grid_indices(grid: Tensor, batch: Batch, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return indices of ``positions`` in the ``[rows, T, …]`` ``grid``. Negative ones count from each row's end.

    For a pooled site, where ``T`` is 1, every position maps to 0.
    """
    batch_indices = torch.arange(len(grid))[:, None]
    if grid.shape[1] == 1:
        return batch_indices, torch.zeros_like(positions)
    lengths = torch.tensor(batch.lengths or [grid.shape[1]] * len(grid))[:, None]
    if int(lengths.max()) != grid.shape[1]:
        raise InputError(
            f"a site has {grid.shape[1]} positions for {int(lengths.max())} tokens, so they cannot be aligned"
        )
    if (out_of_range := ((positions >= lengths) | (positions < -lengths)).nonzero()).numel():
        batch_index, column = out_of_range[0].tolist()
        raise InputError(
            f"row {batch.rows[batch_index]} has {int(lengths[batch_index])} positions,"
            f" so there is no position {int(positions[batch_index, column])}"
        )
    return batch_indices, positions % lengths


def gather_positions(tensor: Tensor, hook_point: HookPoint, batch: Batch, positions: Tensor) -> Tensor:
    """Return the ``[rows, positions, width]`` values of ``tensor`` at each row's ``positions``."""
    grid = hook_point.view_as_grid(tensor, batch.size)
    return grid[get_grid_indices(grid, batch, positions)]


def read_positions(
    runner: NetworkRunner,
    rows: Sequence[int],
    sites: Mapping[str, Sequence[SiteInfo]],
    positions: Tensor,
    finish: Callable[[Batch, list[tuple[HookPoint, HookAction]]], object] | None = None,
) -> dict[str, Tensor]:
    """Return each site's ``[rows, positions, width]`` values. A site with two operands is their difference.

    The forward pass stops after the last site, unless ``finish`` is given to run it.
    """
    hook_points = list(dict.fromkeys(part.hook_point for parts in sites.values() for part in parts))
    row_to_index, run = (
        {row: index for index, row in enumerate(rows)},
        finish or runner.network.create_forward_function(),
    )
    collected: dict[HookPoint, list[Tensor]] = {hook_point: [] for hook_point in hook_points}
    order: list[int] = []

    def read(hook_point: HookPoint, batch: Batch, tensor: Tensor) -> None:
        batch_positions = positions[[row_to_index[row] for row in batch.rows]]
        collected[hook_point].append(
            gather_positions(tensor, hook_point, batch, batch_positions).to(runner.device, torch.float32, copy=True)
        )
        if not finish and all(len(values) == len(collected[hook_point]) for values in collected.values()):
            raise StopForward

    for batch in map(runner.loader.create_batch, runner.loader.plan_batches(rows)):
        run(batch, [(hook_point, partial(read, hook_point, batch)) for hook_point in hook_points])
        order += [row_to_index[row] for row in batch.rows]
    values = {hook_point: torch.cat(parts)[torch.tensor(order).argsort()] for hook_point, parts in collected.items()}
    return {
        name: values[parts[0].hook_point] - values[parts[1].hook_point]
        if len(parts) > 1
        else values[parts[0].hook_point]
        for name, parts in sites.items()
    }
