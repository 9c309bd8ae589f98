"""Saving and loading the Othello GPT: this project's safetensors file, or TransformerLens's layout."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shapeprobe import InputError
from shapeprobe.studies.othello.gpt import GPTConfig, OthelloGPT, build_gpt
from shapeprobe.toolkit import existing, first_line, read_header, read_tensors, write_tensors

FORMAT_VERSION = 1
BUNDLED_CHECKPOINT = Path(__file__).with_name("othello-gpt.safetensors")
PUBLIC_REPOSITORY = "NeelNanda/Othello-GPT-Transformer-Lens"
_PUBLIC_FILE = "synthetic_model.pth"


def save_gpt(model: OthelloGPT, path: Path, training: Mapping[str, Any]) -> None:
    header = {"version": FORMAT_VERSION, "size": asdict(model.size), "training": training}
    weights = {name: value.detach().half().cpu() for name, value in model.state_dict().items()}
    write_tensors(path, weights, {"shapeprobe-othello": json.dumps(header)})


def load_gpt(source: str | Path = BUNDLED_CHECKPOINT) -> tuple[OthelloGPT, dict[str, Any]]:
    """Return the model in ``source`` and its training metadata."""
    path = _download_checkpoint() if source == PUBLIC_REPOSITORY else existing(source)
    weights, training = read_tensors(path), {}
    if "embed.W_E" in weights:
        size, weights = _convert_transformer_lens(weights)
    else:
        header = _read_checkpoint_header(path)
        size, training = GPTConfig(**header["size"]), header["training"]
    model = build_gpt(size, 0)
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{path} is not an Othello GPT of 61 tokens and 59 positions") from error
    return model.eval(), training


def _download_checkpoint() -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(PUBLIC_REPOSITORY, _PUBLIC_FILE))
    except OSError as error:
        raise InputError(f"cannot download {PUBLIC_REPOSITORY}: {first_line(error)}") from error


def _read_checkpoint_header(path: Path) -> dict[str, Any]:
    if not (header := read_header(path, "shapeprobe-othello")):
        raise InputError(f"{path} is neither a shapeprobe Othello checkpoint nor a TransformerLens state dict")
    if header["version"] > FORMAT_VERSION:
        raise InputError(f"{path} has checkpoint format {header['version']}; upgrade shapeprobe to read it")
    return header


def _convert_transformer_lens(source: Mapping[str, Tensor]) -> tuple[GPTConfig, dict[str, Tensor]]:
    """Convert a TransformerLens state dict. Layer norms that were folded into the weights become identity affines."""
    heads, width, _ = source["blocks.0.attn.W_Q"].shape
    layers = sum(name.endswith(".attn.W_Q") for name in source)
    weights = {"embedding.weight": source["embed.W_E"], "position.weight": source["pos_embed.W_pos"]}

    def add_norm(target_name: str, source_name: str) -> None:
        weights[f"{target_name}.weight"] = source.get(f"{source_name}.w", torch.ones(width))
        weights[f"{target_name}.bias"] = source.get(f"{source_name}.b", torch.zeros(width))

    def add_linear(target_name: str, matrix: Tensor, bias: Tensor) -> None:
        weights[f"{target_name}.weight"], weights[f"{target_name}.bias"] = matrix.T, bias

    for block in (f"blocks.{layer}" for layer in range(layers)):
        add_norm(f"{block}.attention_norm", f"{block}.ln1")
        add_norm(f"{block}.mlp_norm", f"{block}.ln2")
        matrices = [source[f"{block}.attn.W_{part}"].transpose(0, 1).flatten(1) for part in "QKV"]
        biases = [source[f"{block}.attn.b_{part}"].flatten() for part in "QKV"]
        add_linear(f"{block}.qkv", torch.cat(matrices, 1), torch.cat(biases))
        add_linear(f"{block}.attention_out", source[f"{block}.attn.W_O"].flatten(0, 1), source[f"{block}.attn.b_O"])
        for side in ("in", "out"):
            add_linear(f"{block}.mlp_{side}", source[f"{block}.mlp.W_{side}"], source[f"{block}.mlp.b_{side}"])
    add_norm("norm", "ln_final")
    add_linear("unembedding", source["unembed.W_U"], source["unembed.b_U"])
    return GPTConfig(layers, width, heads, source["blocks.0.mlp.W_in"].shape[1]), weights
