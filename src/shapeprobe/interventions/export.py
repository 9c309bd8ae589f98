"""Exporting directions as a safetensors file or a llama.cpp control vector."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError, import_extra
from shapeprobe.core.files import PathLike, atomic
from shapeprobe.data.store.tensors import write_tensors
from shapeprobe.shapes import FittedShape


def export_directions(
    directions: Mapping[str, FittedShape | Tensor], path: PathLike, *, architecture: str = "llama"
) -> None:
    """Write directions as ``.safetensors``, or as a llama.cpp control vector in ``.gguf``.

    Parameters
    ----------
    directions
        A vector, or a linear reader, for each site.
    path
        The output file. An existing file is overwritten only if shapeprobe wrote it.
    architecture
        llama.cpp's name for the model family.

    Examples
    --------
    >>> sp.export_directions({"block6": np.ones(768)}, "direction.gguf", architecture="gpt2")
    """
    path = Path(path)
    vectors = {
        site: (value.direction if isinstance(value, FittedShape) else torch.as_tensor(value))
        .detach()
        .float()
        .cpu()
        .contiguous()
        for site, value in directions.items()
    }
    if path.suffix not in (".safetensors", ".gguf"):
        raise InputError(f"path must end in .safetensors or .gguf, not {path.name!r}")
    if path.suffix == ".safetensors":
        write_tensors(path, vectors)
        return
    gguf = import_extra("gguf", extra="gguf", purpose=f"writing {path.name}")
    layers = {_parse_layer_index(site): vector for site, vector in vectors.items()}
    with atomic(path) as temporary_path:
        writer = gguf.GGUFWriter(temporary_path, "controlvector")
        writer.add_string("controlvector.model_hint", architecture)
        writer.add_uint32("controlvector.layer_count", len(layers))
        for layer in sorted(layers):
            writer.add_tensor(f"direction.{layer}", layers[layer].numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _parse_layer_index(site: str) -> int:
    """Return N for ``blockN``. llama.cpp adds ``direction.N`` to that block's output, and has no ``direction.0``."""
    match = re.fullmatch(r"block(\d+)", site)
    if not match or int(match[1]) == 0:
        raise InputError(
            f"a control vector needs the output of block1 or a later block, but directions has the site {site!r}"
        )
    return int(match[1])
