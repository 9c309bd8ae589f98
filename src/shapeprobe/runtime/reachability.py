"""Checking that an edit of a site can change the model's output."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random
from shapeprobe.runtime.batching import Batch, BatchLoader
from shapeprobe.runtime.hooks import HookAction, HookPoint

OutputFunction = Callable[[Batch, list[tuple[HookPoint, HookAction]]], Tensor]

_MAX_CHECKED_ROWS = 32
#: Multiples of the site's root mean square. The larger ones move units out of saturation, in both directions.
_PERTURBATION_SCALES = (1.0, -100.0, 100.0)


class UnreachableSiteError(InputError):
    """The model's output is not computed from the tensor at the edited site."""


def reaches_output(compute_output: OutputFunction, loader: BatchLoader, hook_point: HookPoint) -> bool:
    """Whether noise at every position of ``hook_point`` changes the output of some row."""
    for batch in _iterate_batches(loader):
        baseline = compute_output(batch, [])
        for scale in _PERTURBATION_SCALES:
            try:
                perturbed = compute_output(batch, [(hook_point, partial(_add_noise, hook_point, scale))])
            except InputError:  # The noise overflowed, in half precision.
                return True
            if not torch.equal(perturbed, baseline):
                return True
    return False


def _iterate_batches(loader: BatchLoader) -> Iterator[Batch]:
    """Yield one small batch, which usually decides the check, and then rows evenly spaced over ``loader``."""
    yield loader.create_batch(loader.plan_batches(range(min(len(loader), 2)))[0])
    yield from map(
        loader.create_batch, loader.plan_batches(range(0, len(loader), -(-len(loader) // _MAX_CHECKED_ROWS)))
    )


def _add_noise(hook_point: HookPoint, scale: float, tensor: Tensor) -> Tensor:
    perturbed, units = tensor.to(torch.float32, copy=True), slice(*hook_point.units or (None,))
    selected = perturbed[..., units]
    root_mean_square = float(selected.nan_to_num(0, 0, 0).square().mean().sqrt()) or 1.0
    selected += scale * root_mean_square * Random(0, tensor.device).normal(*selected.shape)
    limits = torch.finfo(torch.float16 if tensor.dtype == torch.float16 else torch.bfloat16)
    return perturbed.clamp(limits.min, limits.max).to(tensor.dtype)
