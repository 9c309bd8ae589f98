"""Identifiers of a model's weights that are stable across machines and releases."""

import hashlib
import json
import math
from pathlib import PurePosixPath
from typing import Any

import torch
from torch import Tensor, nn

from shapeprobe.core.files.manifest import read_manifest
from shapeprobe.runtime.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.wrappers import is_library_instance

_IGNORED_SUFFIXES = (".md", ".html", ".csv", ".log", ".pt", ".pth")


def get_pretrained_identity(name: str) -> dict[str, str] | None:
    """Return the hash of the directory ``name``, or its cached Hub revision, without loading the model.

    An adapter's identity includes that of its base model.
    """
    checkpoint = Checkpoint.parse(name)
    identity, base = _get_checkpoint_identity(checkpoint), checkpoint.get_base_checkpoint()
    if identity is None or base is None:
        return identity
    base_identity = _get_checkpoint_identity(base)
    return None if base_identity is None else identity | {f"base_{key}": value for key, value in base_identity.items()}


def _get_checkpoint_identity(checkpoint: Checkpoint) -> dict[str, str] | None:
    if directory := checkpoint.directory:
        digest = hashlib.sha256()
        files = [*directory.glob("*"), *directory.glob("[0-9]*_*/*"), *directory.glob("additional_chat_templates/*")]
        if (directory / "modules.json").is_file():
            # A sentence-transformers Router saves each route in directories such as query_0_Transformer.
            files += [*directory.glob("[0-9]*_*/**/*"), *directory.glob("*_[0-9]*_[A-Z]*/**/*")]
        # Results that shapeprobe saved in the model's directory are excluded from the hash.
        result_files = {*(directory / name for name in read_manifest(directory)), *directory.glob(".*.lock")}
        for path in sorted(
            path for path in set(files) - result_files if path.is_file() and path.suffix not in _IGNORED_SUFFIXES
        ):
            with path.open("rb") as file:
                digest.update(
                    path.relative_to(directory).as_posix().encode() + hashlib.file_digest(file, "sha256").digest()
                )
        return {"files": digest.hexdigest()}
    for marker in ("config.json", "modules.json", ADAPTER_CONFIG):
        if marker_path := checkpoint.find_local_file(marker):
            # The Hub cache stores each revision in a directory named after its commit hash.
            commit = marker_path.parents[len(PurePosixPath(checkpoint.subfolder).parts)].name
            return {"name": f"{checkpoint.name}/{checkpoint.subfolder}".rstrip("/"), "revision": commit}
    return None


def read_architectures(name: str) -> list[str] | None:
    """Return ``architectures`` from the local ``config.json`` of ``name``; ``None`` if absent or for an adapter."""
    checkpoint = Checkpoint.parse(name)
    if checkpoint.find_local_file(ADAPTER_CONFIG) or (path := checkpoint.find_local_file("config.json")) is None:
        return None
    return json.loads(path.read_bytes()).get("architectures") or []


def compute_module_identity(network: Network) -> dict[str, str]:
    """Return hashes of the weights, layer types, tokenizer and adapter state of the loaded ``network``."""
    weights = hashlib.sha256(" ".join(type(module).__name__ for module in network.module.modules()).encode())
    for name, value in network.module.state_dict().items():
        if isinstance(value, Tensor) and not (value := _load_offloaded(network.module, name, value)).is_meta:
            weights.update(f"{name}{value.dtype}{tuple(value.shape)}".encode())
            weights.update(value.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    identity = {"class": type(network.module).__name__, "weights": weights.hexdigest()}
    if hasattr(network.tokenizer, "get_vocab"):
        identity["tokenizer"] = hashlib.sha256(repr(sorted(network.tokenizer.get_vocab().items())).encode()).hexdigest()
    return identity | describe_adapters(network.module)


def _load_offloaded(root: nn.Module, name: str, value: Tensor) -> Tensor:
    """Return the state dict entry ``name``, loading it if accelerate offloaded it and ``value`` is a meta tensor."""
    parts = name.split(".")
    for depth in range(len(parts) - 1, -1, -1) if value.is_meta else ():
        hook = getattr(root.get_submodule(".".join(parts[:depth])), "_hf_hook", None)
        for inner_hook in getattr(hook, "hooks", [hook]):
            if getattr(inner_hook, "weights_map", None) is not None:
                return inner_hook.weights_map[".".join(parts[depth:])].to(value.dtype)
    return value


def describe_adapters(module: nn.Module) -> dict[str, str]:
    """Return a hash of the active PEFT adapters and their scales; empty for one adapter at its configured scale."""
    layers: list[Any] = [layer for layer in module.modules() if is_library_instance(layer, "peft", "BaseTunerLayer")]
    if all(map(_has_default_state, layers)):
        return {}
    states = [
        (layer.disable_adapters, layer.active_adapters, layer.merged_adapters, getattr(layer, "scaling", None))
        for layer in layers
    ]
    return {"adapters": hashlib.sha256(repr(states).encode()).hexdigest()}


def _has_default_state(layer: Any) -> bool:
    names = {name for attribute in layer.adapter_layer_names for name in getattr(layer, attribute, ())}
    if layer.disable_adapters or len(names) != 1 or set(layer.active_adapters) != names:
        return False
    (name,) = names
    if not hasattr(layer, "lora_alpha"):
        return True
    # Rank-stabilised LoRA divides by the square root of the rank.
    return any(math.isclose(layer.scaling[name], layer.lora_alpha[name] / layer.r[name] ** power) for power in (1, 0.5))
