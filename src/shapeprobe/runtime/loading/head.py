"""A plain MLP on top of an encoder, rebuilt from its state dict."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.files import PathLike, existing
from shapeprobe.core.text import sort_naturally
from shapeprobe.data.store.tensors import read_tensors

ACTIVATIONS: dict[str, type[nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "elu": nn.ELU,
    "leaky_relu": nn.LeakyReLU,
}

HeadSource = PathLike | Mapping[str, Any] | nn.Module


def load_head(source: PathLike | Mapping[str, Any], activation: str = "relu") -> nn.Module:
    """Build an MLP from the state dict ``source``, with sites ``input``, ``h0``, ``h1``, … and ``logits``.

    Each hidden site is the output of ``activation``.
    """
    if activation not in ACTIVATIONS:
        raise unknown("activation", activation, ACTIVATIONS)
    state = source if isinstance(source, Mapping) else read_tensors(existing(source))
    # Training checkpoints nest the weights under one of these keys.
    state = next((state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state)
    layers = _build_layers(state, "the head" if isinstance(source, Mapping) else Path(source).name)
    parts: OrderedDict[str, nn.Module] = OrderedDict()
    for index, layer in enumerate(layers[:-1]):
        parts[f"linear{index}"], parts[f"h{index}"] = layer, ACTIVATIONS[activation]()
    parts["logits"] = layers[-1]
    head = nn.Sequential(parts)
    head.probe_sites = ["input", *(name for name in parts if not name.startswith("linear"))]  # type: ignore[assignment]
    return head.eval()


def get_input_width(head: nn.Module) -> int | None:
    first = next((module for module in head.modules() if not any(module.children())), None)
    return getattr(first, "in_features", None)


def _build_layers(state: Mapping[str, Any], name: str) -> list[nn.Linear]:
    matrices = [key for key, value in state.items() if key.endswith("weight") and getattr(value, "ndim", 0) == 2]
    biases = {key.removesuffix("weight") + "bias" for key in matrices}
    if (unexpected_keys := [key for key in state if key not in matrices and key not in biases]) or not matrices:
        raise InputError(
            f"{name} is not the state dict of a plain MLP: it holds {format_names(unexpected_keys)};"
            " for any other network, pass --model module:callable"
        )
    # A file that lists its keys alphabetically, as safetensors does, has lost the order of the layers.
    by_name = sort_naturally(matrices)
    for order in (by_name, matrices) if matrices == sorted(matrices) else (matrices, by_name):
        if all(state[after].shape[1] == state[before].shape[0] for before, after in pairwise(order)):
            return [_create_linear(state[key], state.get(key.removesuffix("weight") + "bias")) for key in order]
    shapes = format_names(f"{key} {tuple(state[key].shape)}" for key in matrices)
    raise InputError(f"the layers of {name} have incompatible shapes: {shapes}")


def _create_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(torch.as_tensor(weight).float())
    if bias is not None:
        layer.bias = nn.Parameter(torch.as_tensor(bias).float())
    return layer
