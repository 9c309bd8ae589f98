"""Discovering a model's sites by tracing forward passes, without per-architecture configuration."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from shapeprobe.core.errors import InputError
from shapeprobe.runtime.batching import Batch
from shapeprobe.runtime.hooks import HookPoint, count_tensors, find_float_tensor
from shapeprobe.runtime.residual import TensorSample, TracedValue, find_residual_writers

_PASS_THROUGH_TYPES = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.Identity, nn.Flatten, nn.Unflatten)
_MAX_SAMPLED_UNITS = 256
_MAX_SAMPLED_ELEMENTS = 4096
#: Relative difference between two passes that rounding can explain, since GPU kernels may sum in any order.
_REPEAT_TOLERANCE = 1e-3


class Traceable(Protocol):
    """The interface of ``Network`` that ``trace_model`` requires."""

    module: nn.Module

    @property
    def backbone_path(self) -> str: ...

    @property
    def named_outputs(self) -> dict[str, list[HookPoint]]: ...

    def forward(self, batch: Batch) -> Any: ...


@dataclass(frozen=True)
class SiteInfo:
    hook_point: HookPoint
    width: int
    positions: int  # in the traced input; 1 if the model has already pooled
    order: int  # index in the order of computation
    #: Whether its module returns further tensors, which the model may use in place of this one.
    has_sibling_tensors: bool = False
    is_repeatable: bool = True


@dataclass(frozen=True)
class ModelTrace:
    """The ``sites`` that tracing found, and the names of those captured by default."""

    sites: dict[str, SiteInfo]
    defaults: list[str]
    #: The path of the first module whose values differ between two passes of one input, if there is one.
    first_random_module: str | None = None

    def check_repeatable(self, sites: Iterable[str]) -> None:
        if random_sites := [name for name in sites if not self.sites[name].is_repeatable]:
            raise self.create_randomness_error(f"site {random_sites[0]}")

    def create_randomness_error(self, subject: str) -> InputError:
        origin = f"the module {self.first_random_module}" if self.first_random_module else "the model"
        return InputError(
            f"{subject} differs between two forward passes of the same input, because {origin} is random or stateful"
            " in evaluation mode; disable that in the model, or pass its noise as an input"
        )


class _TensorRecord(NamedTuple):
    shape: torch.Size
    sample: TensorSample  # the first units of the last row's last position
    epsilon: float
    has_sibling_tensors: bool
    tensor_id: int


def trace_model(network: Traceable, batches: list[Batch], shorter: Batch | None = None) -> ModelTrace:
    """Discover the sites of ``network``. ``batches`` repeat one input in different counts, to reveal batch axes.

    Each named output is the first of its hook points that the forward pass reaches. ``shorter`` is the first batch with
    one token fewer, and runs only if a tensor's token axis is ambiguous.
    """
    root, named_outputs = network.module, network.named_outputs
    keyed_points = [
        hook_point for hook_points in named_outputs.values() for hook_point in hook_points if hook_point.key
    ]
    trace_batch, random_state = partial(_trace_batch, network, keyed_points), torch.get_rng_state()
    traces = [trace_batch(batch) for batch in batches]
    random_points = []
    # The size of the batch can also change values, so a difference between the traces is confirmed on one batch.
    if not torch.equal(random_state, torch.get_rng_state()) or _find_different_taps(traces[0], traces[-1]):
        random_points = _find_different_taps(*(trace_batch(batches[0], _sample_whole_tensor) for _ in range(2)))
    site_infos: dict[HookPoint, SiteInfo] = {}
    channels = None
    shorter_trace = cache(lambda: trace_batch(shorter) if shorter else {})
    for order, (hook_point, record) in enumerate(traces[0].items()):
        module, shape = root.get_submodule(hook_point.path), record.shape
        if not hook_point.before and _is_projection(module, any_rank=True):
            channels = getattr(module, "out_channels", None)
        if oriented_point := _infer_layout(
            hook_point, shape, traces[-1].get(hook_point, (shape,))[0], batches, channels
        ):
            if batches[0].lengths and len(shape) > 3:
                oriented_point = _infer_token_axis(oriented_point, shape, batches[0].lengths[0], shorter_trace)
            _, positions, width = oriented_point.view_as_grid(
                oriented_point.to_site_layout(torch.empty(shape, device="meta")), batches[0].size
            ).shape
            site_infos[hook_point] = SiteInfo(
                oriented_point, width, positions, order, record.has_sibling_tensors, hook_point not in random_points
            )

    repeats = Counter(hook_point.path for hook_point in site_infos if not hook_point.before and not hook_point.key)
    modules = {
        hook_point.path + (f"#{hook_point.call + 1}" if repeats[hook_point.path] > 1 else ""): info
        for hook_point, info in site_infos.items()
        if hook_point.path and not hook_point.before and not hook_point.key
    }
    reached = {
        name: [hook_point for hook_point in hook_points if hook_point in site_infos]
        for name, hook_points in named_outputs.items()
    }
    outputs = {
        name: site_infos[_find_producer(hook_points[0], site_infos, traces[0])]
        for name, hook_points in reached.items()
        if hook_points
    }
    layers = _find_transformer_sites(root, _find_blocks(root, network.backbone_path, site_infos), site_infos, traces[0])
    if layers:
        stream = [name for name in layers if name == "embed" or name.startswith("block")]
        # Without a final norm, "final" is the last block again.
        last = traces[0][_reset_layout(layers[stream[-1]].hook_point)].sample
        distinct = [name for name in outputs if not np.array_equal(traces[0][reached[name][0]].sample, last)]
        pooled_output = "output" in outputs and outputs["output"].positions == 1
        defaults = stream + [name for name in distinct if name == "final" or (name == "output" and pooled_output)]
    else:
        leaves = {name: root.get_submodule(info.hook_point.path) for name, info in modules.items()}
        defaults = [
            name for name, m in leaves.items() if not any(m.children()) and not isinstance(m, _PASS_THROUGH_TYPES)
        ]
        defaults = [name for name in outputs if name == "input"] + defaults
        defaults = defaults if leaves else list(outputs)
    # The first random tensor is the output of a random module, or else an input that the module's parent computed.
    first_random_module = next(
        (
            _list_ancestor_paths(hook_point.path)[hook_point.before and bool(hook_point.path)]
            for hook_point in random_points
        ),
        None,
    )
    return ModelTrace(layers | outputs | modules, list(getattr(root, "probe_sites", defaults)), first_random_module)


def _reset_layout(hook_point: HookPoint) -> HookPoint:
    return replace(hook_point, batch_axis=0, channels_first=False, folded=None)


def _find_producer(
    hook_point: HookPoint, site_infos: dict[HookPoint, SiteInfo], trace: dict[HookPoint, _TensorRecord]
) -> HookPoint:
    """For a final hidden state, return the first module that outputs it, so that an edit also reaches the pooler."""
    if hook_point.key != "last_hidden_state":
        return hook_point
    expected = trace[hook_point]
    return next(
        other
        for other in site_infos
        if other == hook_point
        or (
            not other.before
            and (trace[other].tensor_id, trace[other].shape) == (expected.tensor_id, expected.shape)
            # An id can be reused, and a tensor can be changed in place.
            and np.array_equal(trace[other].sample, expected.sample)
        )
    )


def is_repeated(first: TensorSample, second: TensorSample, epsilon: float) -> bool:
    """Whether two computations of a value, with machine epsilon ``epsilon``, agree to within rounding."""
    if np.array_equal(first, second):
        return True
    tolerance = max(_REPEAT_TOLERANCE, 4 * epsilon) * np.abs(first).max(initial=0, where=np.isfinite(first))
    return first.shape == second.shape and np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)


def _find_different_taps(
    first: dict[HookPoint, _TensorRecord], second: dict[HookPoint, _TensorRecord]
) -> list[HookPoint]:
    return [
        hook_point
        for hook_point, record in first.items()
        if hook_point not in second or not is_repeated(record.sample, second[hook_point].sample, record.epsilon)
    ]


def _sample_last_position(tensor: Tensor) -> Tensor:
    return tensor[(-1,) * (tensor.ndim - 1)][:_MAX_SAMPLED_UNITS] if tensor.ndim > 1 else tensor[-1:]


def _sample_whole_tensor(tensor: Tensor) -> Tensor:
    indices = np.random.default_rng(0).choice(tensor.numel(), min(tensor.numel(), _MAX_SAMPLED_ELEMENTS), replace=False)
    return tensor.flatten()[torch.tensor(indices, device=tensor.device)]


def _trace_batch(
    network: Traceable,
    keyed_points: list[HookPoint],
    batch: Batch,
    take_sample: Callable[[Tensor], Tensor] = _sample_last_position,
) -> dict[HookPoint, _TensorRecord]:
    """Run ``batch``, and record every module's input and output tensors in the order of computation."""
    records: dict[HookPoint, _TensorRecord] = {}
    calls: Counter[tuple[str, bool]] = Counter()

    def record_tensors(path: str, before: bool, module: nn.Module, *values: Any) -> None:
        value = values if before else values[-1]
        for key in [
            None,
            *(hook_point.key for hook_point in keyed_points if (hook_point.path, hook_point.before) == (path, before)),
        ]:
            tensor: Tensor | None = find_float_tensor(value, key)
            if tensor is not None and tensor.ndim and tensor.numel() and not tensor.is_nested:
                sample = take_sample(tensor).detach().float().cpu().numpy().copy()
                epsilon, has_siblings = torch.finfo(tensor.dtype).eps, not before and count_tensors(value) > 1
                records[HookPoint(path, before, calls[path, before], key)] = _TensorRecord(
                    tensor.shape, sample, epsilon, has_siblings, id(tensor)
                )
        calls[path, before] += 1

    with ExitStack() as stack:
        for path, module in network.module.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(record_tensors, path, True), with_kwargs=True))
            stack.enter_context(module.register_forward_hook(partial(record_tensors, path, False)))
        network.forward(batch)
    return records


def _infer_layout(
    hook_point: HookPoint, shape: torch.Size, other_shape: torch.Size, batches: list[Batch], channels: int | None
) -> HookPoint | None:
    """Infer the batch and channel axes from a tensor's shapes in two ``batches``; ``None`` if it has no batch axis."""
    first, last = batches[0].size, batches[-1].size
    if len(shape) != len(other_shape):
        return None
    if first == last:
        axes = [axis for axis, size in enumerate(shape) if size == first][:1] or [0]
    else:
        axes = [axis for axis, (a, b) in enumerate(zip(shape, other_shape, strict=True)) if a != b]
    if len(axes) != 1 or shape[axes[0]] * last != other_shape[axes[0]] * first:
        return None
    convolved = len(shape) > 2 and shape[1] == channels
    square_image = len(shape) > 3 and shape[-1] == shape[-2]
    return replace(hook_point, batch_axis=axes[0], channels_first=axes[0] == 0 and (convolved or square_image))


def _infer_token_axis(
    hook_point: HookPoint, shape: torch.Size, tokens: int, shorter: Callable[[], dict[HookPoint, _TensorRecord]]
) -> HookPoint:
    """Find the token axis of a tensor that has further axes, such as heads."""
    axes = [axis for axis, size in enumerate(shape) if size == tokens and axis != hook_point.batch_axis]
    if len(axes) > 1 and (other := shorter().get(_reset_layout(hook_point))) and len(other.shape) == len(shape):
        axes = [axis for axis in axes if other.shape[axis] != tokens]
    if len(axes) != 1 or axes[0] == len(shape) - 1:
        return hook_point
    return replace(_reset_layout(hook_point), folded=(hook_point.batch_axis, axes[0]))


def _is_projection(module: nn.Module, any_rank: bool = False) -> bool:
    weight = getattr(module, "weight", None)
    matrix = isinstance(weight, Tensor) and (weight.ndim >= 2 if any_rank else weight.ndim == 2)
    # A quantised layer stores packed weights under other attribute names.
    return (matrix or hasattr(module, "in_features")) and not isinstance(module, nn.Embedding)


def _class_name_contains(module: nn.Module, *words: str) -> bool:
    return any(word in type(module).__name__.lower() for word in words)


def _is_attention(module: nn.Module) -> bool:
    return _class_name_contains(module, "attention", "attn")


def _find_blocks(root: nn.Module, backbone_path: str, site_infos: dict[HookPoint, SiteInfo]) -> dict[int, str]:
    """The path of each block, by its index. The blocks of a model with several stages are numbered consecutively."""
    blocks = _find_largest_stack(root, backbone_path, site_infos)
    if not blocks:
        return {}
    # The paths of other stages' stacks differ only in their numbers, as in ``encoder.layers.2.blocks``.
    stack_path = _list_ancestor_paths(next(iter(blocks.values())))[1]
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", stack_path))))
    paths = [
        f"{path}.{name}".lstrip(".")
        for path, stack in root.named_modules()
        if pattern.fullmatch(path) and type(stack) is type(root.get_submodule(stack_path))
        for name, _ in stack.named_children()
    ]
    return {
        index: path
        for index, path in enumerate(paths)
        if HookPoint(path) in site_infos and HookPoint(path, before=True) in site_infos
    }


def _find_largest_stack(root: nn.Module, backbone_path: str, site_infos: dict[HookPoint, SiteInfo]) -> dict[int, str]:
    """Return the paths, by index, of the largest list of modules that each preserve the residual stream's shape."""
    best: tuple[int, dict[int, str]] = (0, {})
    for path, container in root.get_submodule(backbone_path).named_modules(prefix=backbone_path):
        # A ModuleList may mix block types, as in hybrid models, but a mixed Sequential is the interior of one block.
        uniform = isinstance(container, nn.Sequential) and len({type(child) for child in container}) == 1
        if not uniform and not isinstance(container, nn.ModuleList):
            continue
        child_paths = [f"{path}.{name}".lstrip(".") for name, _ in container.named_children()]
        # Some blocks run only for other inputs, such as images.
        paths = {index: child for index, child in enumerate(child_paths) if HookPoint(child) in site_infos}
        boundary_sites = [
            site_infos.get(HookPoint(child, before)) for child in paths.values() for before in (True, False)
        ]
        has_uniform_shape = (
            all(boundary_sites)
            and len({(boundary.width, boundary.positions) for boundary in boundary_sites if boundary}) == 1
        )
        runs_once = 2 * len(paths) >= len(child_paths) and not any(
            HookPoint(child, call=1) in site_infos for child in child_paths
        )
        size = sum(parameter.numel() for parameter in container.parameters())
        if has_uniform_shape and runs_once and size > best[0] and any(next(container.children()).children()):
            best = (size, paths)
    # A small repeated part of some other kind of network is not its backbone.
    modules = [module for path in best[1].values() for module in root.get_submodule(path).modules()]
    weights = sum(parameter.numel() for parameter in root.parameters())
    if hasattr(root, "get_output_embeddings"):
        # In a small language model, the embedding and unembedding have more parameters than all the blocks.
        weights -= 2 * sum(module.weight.numel() for module in root.modules() if isinstance(module, nn.Embedding))
    return best[1] if any(map(_is_attention, modules)) or 2 * best[0] > weights else {}


def _find_transformer_sites(
    root: nn.Module,
    blocks: dict[int, str],
    site_infos: dict[HookPoint, SiteInfo],
    trace: dict[HookPoint, _TensorRecord],
) -> dict[str, SiteInfo]:
    sites = {"embed": site_infos[HookPoint(next(iter(blocks.values())), before=True)]} if blocks else {}
    hook_points = list(trace)
    for index, block in blocks.items():
        sites[f"block{index}"] = stream = site_infos[HookPoint(block)]
        block_points = hook_points[site_infos[HookPoint(block, before=True)].order : stream.order + 1]
        units = trace[HookPoint(block)].shape[-1]
        block_sites = {
            hook_point: site_infos[hook_point]
            for hook_point in block_points
            if hook_point in site_infos and trace[hook_point].shape[-1] == units
        }
        attention, mlp = _find_branches(root, block, block_sites, trace)
        if attention:
            sites[f"attn{index}"] = attention
        sites |= {
            f"attn{index}.head{head}": info
            for head, info in enumerate(_find_attention_heads(root, block, block_sites, site_infos))
        }
        if mlp:
            sites[f"mlp{index}"] = mlp
    return sites


def _find_branches(
    root: nn.Module, block: str, block_sites: dict[HookPoint, SiteInfo], trace: dict[HookPoint, _TensorRecord]
) -> tuple[SiteInfo | None, SiteInfo | None]:
    """Return the sites that the attention (or other token mixer) and the MLP of ``block`` add to the stream."""
    modules = {hook_point: root.get_submodule(hook_point.path) for hook_point in block_sites}
    values = [
        TracedValue(
            hook_point,
            trace[hook_point].sample,
            may_write=not hook_point.before and not isinstance(module, _PASS_THROUGH_TYPES),
            is_norm=not hook_point.before and _class_name_contains(module, "norm") and not any(module.children()),
        )
        for hook_point, module in modules.items()
        if block_sites[hook_point].width == block_sites[HookPoint(block)].width
    ]
    scales = [1.0, *(value for value in vars(root.get_submodule(block)).values() if isinstance(value, float) and value)]
    epsilon = max(torch.finfo(torch.float32).eps, *(trace[hook_point].epsilon for hook_point in block_sites))
    added = [
        replace(block_sites[hook_point], hook_point=replace(block_sites[hook_point].hook_point, scale=scale))
        for hook_point, scale in find_residual_writers(values, scales, epsilon)
    ]

    def has_ancestor_named(info: SiteInfo, *words: str) -> bool:
        names = [
            type(root.get_submodule(path)).__name__
            for path in _list_ancestor_paths(info.hook_point.path)
            if path.startswith(f"{block}.")
        ]
        # Every class of Qwen3Moe has "Moe" in its name.
        short_names = [name.removeprefix(family).lower() for name in names]
        return any(word in name for name in short_names for word in words)

    family = re.sub(r"(Decoder)?(Layer|Block)$", "", type(root.get_submodule(block)).__name__)
    # Class names identify the branches where possible, as in a one-branch block. Otherwise attention comes first.
    attention_sites = [info for info in added if has_ancestor_named(info, "attention", "attn")]
    mlps = [
        info
        for info in added
        if info not in attention_sites and has_ancestor_named(info, "mlp", "moe", "feedforward", "ffn")
    ]
    others = [info for info in added if info not in mlps]
    if len(mlps) > 1:
        # With several MLP branches, no single site is their total contribution.
        return next(iter(others), None), None
    mlps = mlps or [info for info in others[1:] if info not in attention_sites]
    return next(iter(others), None), next(iter(mlps), None)


def _list_ancestor_paths(path: str) -> list[str]:
    """Return ``path``, followed by the paths of its ancestors up to the root."""
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def _find_attention_heads(
    root: nn.Module, block: str, block_sites: dict[HookPoint, SiteInfo], site_infos: dict[HookPoint, SiteInfo]
) -> list[SiteInfo]:
    """Return a site for each attention head of ``block``: a slice of the input of the output projection."""
    executed_paths = [
        hook_point.path
        for hook_point in block_sites
        if not hook_point.before and hook_point.path.startswith(f"{block}.")
    ]
    attention = tuple(f"{path}." for path in executed_paths if _is_attention(root.get_submodule(path)))
    projections = [
        path for path in executed_paths if path.startswith(attention) and _is_projection(root.get_submodule(path))
    ]
    if not projections or (merged := site_infos.get(HookPoint(projections[-1], before=True))) is None:
        return []
    # Use the innermost head count, since a multimodal model has another for its vision tower.
    owners = [
        owner
        for module in map(root.get_submodule, _list_ancestor_paths(projections[-1]))
        for owner in (module, getattr(module, "config", None))
    ]
    counts = (getattr(owner, name, None) for owner in owners for name in ("num_heads", "num_attention_heads"))
    if not (heads := next((count for count in counts if isinstance(count, int)), 0)) or merged.width % heads:
        return []
    size = merged.width // heads
    hook_points = [replace(merged.hook_point, units=(head * size, (head + 1) * size)) for head in range(heads)]
    return [replace(merged, hook_point=hook_point, width=size) for hook_point in hook_points]
