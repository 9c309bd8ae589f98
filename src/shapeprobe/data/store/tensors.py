"""Named arrays in a file: written as safetensors, and read without ever running code from it."""

import hashlib
import json
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.core.files import PathLike, atomic

SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth", ".bin")
#: The metadata key of the SHA-256 of all tensors and all other metadata.
CHECKSUM_KEY = "shapeprobe-sha256"


def write_tensors(path: PathLike, tensors: Mapping[str, torch.Tensor], metadata: dict[str, str] | None = None) -> None:
    """Write ``tensors`` as safetensors, with a checksum. They may share memory, and be on any device."""
    copies = {
        name: value.detach().cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    metadata = metadata or {}
    with atomic(path) as temporary_path:
        # The library's own writer ignores the umask.
        temporary_path.write_bytes(
            _sort_header(save(copies, metadata | {CHECKSUM_KEY: _compute_checksum(copies, metadata)}))
        )


def _sort_header(serialized: bytes) -> bytes:
    """Sort the keys of a safetensors header, whose order is random, so that equal contents give equal files."""
    end = 8 + int.from_bytes(serialized[:8], "little")
    header = json.dumps(json.loads(serialized[8:end]), sort_keys=True, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header + serialized[end:]


def _compute_checksum(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> str:
    layout = {name: [str(tensor.dtype), list(tensor.shape)] for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read_safetensors(path: Path) -> dict[str, torch.Tensor]:
    """Read the tensors at ``path``, and verify the checksum if any. Foreign and older files have none."""
    with safe_open(path, "pt") as file:
        tensors, metadata = {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata() or {}
    expected = metadata.pop(CHECKSUM_KEY, None)
    if expected is not None and expected != _compute_checksum(tensors, metadata):
        raise ValueError("it is damaged, as its checksum does not match its contents; copy or save it again")
    return tensors


def read_header(path: Path, key: str = "shapeprobe") -> Any:
    """Return the JSON under ``key`` in a safetensors file's metadata; empty if absent or for another format."""
    if path.suffix != ".safetensors":
        return {}
    with safe_open(path, "pt") as file:
        return json.loads((file.metadata() or {}).get(key, "{}"))


def read_tensors(path: Path) -> Mapping[str, Any]:
    """Return the arrays at ``path`` by name. A single unnamed array is named after the file's stem."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path} is not one of {', '.join(SUFFIXES)}")
    try:
        if suffix == ".safetensors":
            return _read_safetensors(path)
        if suffix in (".npz", ".npy"):
            loaded = np.load(path, allow_pickle=False)
            loaded = loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        else:
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        message = f"{path} holds pickled objects or is damaged; only tensors are loaded, so save a plain state dict"
        raise InputError(message) from error
    except (
        ValueError,
        RuntimeError,
        OSError,
        EOFError,
        KeyError,
        IndexError,
        zipfile.BadZipFile,
        zlib.error,
        SafetensorError,
    ) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    return loaded if isinstance(loaded, Mapping) else {path.stem: loaded}
