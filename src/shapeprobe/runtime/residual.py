"""Finding which modules of a block write to the residual stream, by testing which traced values sum to others.

Many blocks put a norm, a scale or a mixture of experts between their last projection and the stream, so module
names are unreliable. A module writes to the stream if a later value equals the stream plus its output.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapeprobe.runtime.hooks import HookPoint

TensorSample = NDArray[np.float32]


class TracedValue(NamedTuple):
    """A sample of one token's units, from the input or output of a module in the block."""

    hook_point: HookPoint
    sample: TensorSample
    may_write: bool
    is_norm: bool


def find_residual_writers(
    values: Sequence[TracedValue], scales: Sequence[float], epsilon: float
) -> list[tuple[HookPoint, float]]:
    """Return the hook points added to the residual stream, in order, each with its factor from ``scales``.

    ``values`` are ordered from the block's input to its output, and ``epsilon`` is their machine epsilon.
    """
    streams, outputs, writers = [values[0].sample], dict[HookPoint, TensorSample](), list[tuple[HookPoint, float]]()
    module_inputs: dict[str, TensorSample] = {}

    def is_stream(sample: TensorSample) -> bool:
        return any(np.array_equal(sample, stream) for stream in streams)

    for value in values[1:]:
        if value.hook_point.before:
            module_inputs[value.hook_point.path] = value.sample
        if is_stream(value.sample):
            continue
        if value.is_norm and value.hook_point.path in module_inputs and is_stream(module_inputs[value.hook_point.path]):
            # In post-norm models such as BERT, the stream itself passes through the norms.
            streams.append(value.sample)
            continue
        added = _find_addends(value.sample, streams, outputs, 1, scales, epsilon)
        if not added and value is values[-1]:
            # Parallel attention and MLP are added in one step.
            added = _find_addends(value.sample, streams, outputs, 2, scales, epsilon)
        if added:
            writers, streams, outputs = writers + added, [value.sample], {}
        elif value.may_write:
            outputs[value.hook_point] = value.sample
    return writers


def _find_addends(
    total: TensorSample,
    streams: Sequence[TensorSample],
    outputs: Mapping[HookPoint, TensorSample],
    count: int,
    scales: Sequence[float],
    epsilon: float,
) -> list[tuple[HookPoint, float]]:
    # Among modules with equal outputs the last is preferred, since an expert inside it may not run for other tokens.
    choices = list(combinations(outputs, count))[::-1]
    if not choices:
        return []
    parts = np.array([[outputs[hook_point] for hook_point in choice] for choice in choices])
    for scale in scales:
        for stream in streams:
            rounding = 2 * epsilon * (abs(total) + abs(stream) + abs(scale * parts).sum(1))
            matches = (abs(total - stream - scale * parts.sum(1)) <= rounding).all(1)
            # Addends below the rounding error are rejected, since any small output would match.
            matches &= (abs(scale * parts) > rounding[:, None]).any(2).all(1)
            if matches.any():
                return [(hook_point, scale) for hook_point in choices[matches.argmax()]]
    return []
