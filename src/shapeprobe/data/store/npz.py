"""The provenance and per-input arrays of an ``.npz`` file that shapeprobe saved.

They are a nested ``.npz`` between the last member and the zip's central directory, and the zip comment gives its
offset and size. So ``np.load`` still lists only the sites, and the nested archive's CRCs cover the metadata.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.core.files.local_paths import redact_provenance

VERSION = 2
_COMMENT_PREFIX = b'{"shapeprobe"'


def append_metadata(path: Path, provenance: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]) -> None:
    """Add ``provenance`` and the named ``arrays`` to the ``.npz`` file at ``path``."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, provenance=json.dumps(redact_provenance(provenance)), **arrays)
    with path.open("r+b") as file, zipfile.ZipFile(file, "a") as archive:
        location = {"version": VERSION, "offset": archive.start_dir, "size": buffer.tell()}
        file.seek(archive.start_dir)
        archive.start_dir += file.write(buffer.getbuffer())
        archive.comment = json.dumps({"shapeprobe": location}).encode()


def read_metadata(path: Path) -> dict[str, Any]:
    """Return the ``Activations`` keyword arguments saved at ``path``; empty for another program's ``.npz``."""
    with zipfile.ZipFile(path) as archive:
        comment = archive.comment
    # A zeroed or truncated comment still matches the start of ``_COMMENT_PREFIX``.
    if not comment or not _COMMENT_PREFIX.startswith(comment.rstrip(b"\0")[: len(_COMMENT_PREFIX)]):
        return {}
    try:
        header = json.loads(comment)["shapeprobe"]
        version = header.get("version", 1)
        if version <= VERSION:
            return _parse_sampled_hashes(header) if version == 1 else _read_nested_archive(path, header)
    except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError, EOFError) as error:
        raise InputError(f"{path} is damaged: its metadata is unreadable ({first_line(error)})") from error
    raise InputError(f"{path} has .npz format {version}; upgrade shapeprobe to read it")


def _read_nested_archive(path: Path, header: Mapping[str, int]) -> dict[str, Any]:
    with path.open("rb") as file:
        file.seek(header["offset"])
        arrays = dict(np.load(io.BytesIO(file.read(header["size"])), allow_pickle=False))
    return arrays | {"provenance": json.loads(arrays["provenance"].item())}


def _parse_sampled_hashes(header: Mapping[str, Any]) -> dict[str, Any]:
    """Parse a version 1 ``header``, which has the hash of every ``step``-th input. The others are 0 (unknown)."""
    hashes = np.zeros(header["inputs"], np.uint64)
    hashes[:: header["step"]] = np.frombuffer(bytes.fromhex(header["hashes"]), "<u8")
    return {"input_hashes": hashes}
