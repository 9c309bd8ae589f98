"""Attribution patching: an estimate of every cell's effect, from one backward pass over the inputs.

To first order a patch changes the output by ``gradient · (source − base)``. Replacing a word is a large step, and the
output often saturates at both endpoints. So each row's gradient is evaluated at a different point between base and
source, and the sum over rows is an integrated gradient (Sundararajan, Taly and Yan 2017). In a transformer, patching
the residual stream at every position closes the entire gap, so each layer's estimates are normalised by that total.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import takewhile
from operator import eq

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.interventions.contrast import ContrastChunk, InputContrast
from shapeprobe.interventions.tokenised_pairs import swap_members
from shapeprobe.runtime.batching import Batch
from shapeprobe.runtime.hooks import HookAction, HookPoint
from shapeprobe.runtime.positions import gather_positions, get_grid_indices
from shapeprobe.runtime.token_batching import TokenLoader

#: With fewer rows than this, each row is repeated at several interpolation points.
_MIN_INTEGRATION_POINTS = 32
# A layer whose estimates sum to a smaller fraction of the gap is too noisy to normalise.
_MIN_LAYER_TOTAL = 0.1


def compute_attributions(contrast: InputContrast) -> Tensor:
    """Estimate the fraction of the output gap that patching each cell closes, ``[sites, columns]``."""
    trace, sites, column_count = contrast.base.trace, contrast.sites, len(contrast.columns)
    residual_sites = [name for name in trace.defaults if name == "embed" or re.fullmatch(r"block\d+", name)]
    order = {site: site_runner.edited_site.order for site, site_runner in contrast.site_runners.items()}
    interpolated = residual_sites or sorted((site for site in sites if site in trace.sites), key=order.__getitem__)[:1]
    base_positions, source_positions, is_valid = _align_positions(
        contrast, trace.sites[interpolated[0]].positions if interpolated else 1
    )
    extended = replace(
        contrast,
        sites=list(dict.fromkeys([*sites, *interpolated])),
        positions=torch.cat([contrast.positions, base_positions], 1),
        source_positions=torch.cat([contrast.source_positions, source_positions], 1),
    )
    cells, gap = _integrate_gradients(
        extended, {site: trace.sites[site].hook_point for site in interpolated}, column_count, is_valid
    )
    effect = cells[: len(sites), :column_count] / contrast.check_gap(gap)
    for row, site in enumerate(sites):
        if layer := next((name for name in residual_sites if trace.sites[name].order >= order[site]), None):
            layer_total = float(cells[extended.sites.index(layer), column_count:].sum()) / gap
            effect[row] /= layer_total if layer_total > _MIN_LAYER_TOTAL else 1
    return effect


def _align_positions(contrast: InputContrast, width: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return corresponding base and source positions, and a validity mask, each ``[rows, positions]``.

    The common prefix is aligned from the start and the rest from the end. Shorter rows repeat their last position.
    """
    loaders, rows = (
        [runner.loader for runner in (contrast.base, contrast.source or contrast.base)],
        torch.tensor(contrast.rows),
    )
    if not (isinstance(loaders[0], TokenLoader) and isinstance(loaders[1], TokenLoader)):
        positions = torch.arange(width).expand(len(rows), -1)
        return positions, positions, positions >= 0
    sources = rows if contrast.source else swap_members(rows)
    ids = [(loaders[0].tokens[row].ids, loaders[1].tokens[other].ids) for row, other in zip(rows, sources, strict=True)]
    lengths = torch.tensor([list(map(len, pair)) for pair in ids])
    min_lengths = lengths.amin(1, keepdim=True)
    prefix_lengths = torch.tensor([sum(takewhile(bool, map(eq, *pair))) for pair in ids])[:, None].minimum(
        min_lengths - 1
    )
    steps = torch.arange(int(min_lengths.max()))
    positions = steps.minimum(min_lengths - 1)
    base_positions, source_positions = (
        positions + (positions >= prefix_lengths) * (length[:, None] - min_lengths) for length in lengths.T
    )
    return base_positions, source_positions, steps < min_lengths


def _integrate_gradients(
    contrast: InputContrast, interpolated: Mapping[str, HookPoint], column_count: int, is_valid: Tensor
) -> tuple[Tensor, float]:
    """Sum the estimates and the gap over rows. The positions from ``column_count`` on are interpolated."""
    repeat_count, device = -(-_MIN_INTEGRATION_POINTS // len(contrast.rows)), contrast.base.device
    weights = torch.cat([torch.ones(len(is_valid), column_count), is_valid], 1).to(device) / repeat_count
    effect, gap = torch.zeros(len(contrast.sites), weights.shape[1], device=device), 0.0
    for chunk in contrast.iter_chunks(contrast.sites):
        indices = torch.arange(len(chunk.rows)).repeat(repeat_count)
        fractions = (Random(0, device).permutation(len(indices)) + 0.5) / len(indices)
        loader = contrast.base.select_tokens(chunk.rows[indices], torch.zeros_like(indices)).loader
        for batch in map(loader.create_batch, loader.plan_batches(range(len(indices)))):
            cells = _attribute_batch(
                contrast, chunk, interpolated, column_count, batch, indices[batch.rows], fractions[batch.rows]
            )
            effect += (cells * weights[chunk.rows[indices[batch.rows]]]).sum(1)
        gap += float(chunk.gap.abs().sum())
    return effect, gap


def _attribute_batch(
    contrast: InputContrast,
    chunk: ContrastChunk,
    interpolated: Mapping[str, HookPoint],
    column_count: int,
    batch: Batch,
    indices: Tensor,
    fractions: Tensor,
) -> Tensor:
    positions = contrast.positions[chunk.rows[indices]]
    site_runners = [contrast.site_runners[site] for site in contrast.sites]
    zeros: dict[HookPoint, Tensor] = {}

    def interpolate_values(site: str, tensor: Tensor) -> Tensor:
        """Replace the values by a point between base and source, with a straight-through gradient."""
        result = tensor.detach().clone(memory_format=torch.contiguous_format)
        grid = interpolated[site].view_as_grid(result, batch.size)
        values = chunk.values[site][indices] + chunk.change[site][indices] * fractions[:, None, None]
        grid[get_grid_indices(grid, batch, positions[:, column_count:])] = values[:, column_count:].to(grid)
        return tensor + (result - tensor.detach())

    def track_gradient(hook_point: HookPoint, tensor: Tensor) -> Tensor:
        zeros[hook_point] = torch.zeros_like(tensor, requires_grad=True)
        return tensor + zeros[hook_point]

    # The heads of one layer are slices of one tensor, so they share a hook.
    hook_points = [replace(site_runner.edited_site.hook_point, units=None) for site_runner in site_runners]
    actions: list[tuple[HookPoint, HookAction]] = [
        (hook_point, partial(interpolate_values, site)) for site, hook_point in interpolated.items()
    ]
    actions += [(hook_point, partial(track_gradient, hook_point)) for hook_point in dict.fromkeys(hook_points)]
    with torch.enable_grad():
        output = site_runners[0].compute_output(batch, actions, contrast.output)
        logits = contrast.output.compute_logits(output, chunk.rows[indices])
        total = (logits * chunk.gap[indices].sign()).sum()
    if not total.requires_grad:
        return total.new_zeros(len(site_runners), *positions.shape)
    gradients = dict(zip(zeros, torch.autograd.grad(total, list(zeros.values()), materialize_grads=True), strict=True))
    cells = (
        site_runner.sign
        * gather_positions(gradients[hook_point], site_runner.edited_site.hook_point, batch, positions).to(logits)
        * chunk.change[site][indices]
        for site, site_runner, hook_point in zip(contrast.sites, site_runners, hook_points, strict=True)
    )
    return torch.stack([products.sum(2) for products in cells])
