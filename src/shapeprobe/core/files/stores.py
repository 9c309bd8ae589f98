"""Identifying an activation store's files from its Zarr header, since a store is too large to hash."""

import json
import re
from pathlib import Path
from typing import Any

from shapeprobe.core.files.commit import list_relative_files

#: The optional arrays that describe the inputs, beside ``tokens``, in the order of the arguments of ``Activations``.
INPUT_ARRAYS = ("input_hashes", "token_statistics", "token_ids", "input_sketches")
#: The temporary names that Zarr writes to before renaming.
_ZARR_TEMPORARY_PATTERN = r"(zarr|\d+)\.[0-9a-f]{32}\.partial"


def read_store_header(directory: Path) -> dict[str, Any] | None:
    """Return the header of the activation store in ``directory``, or ``None`` if there is no store."""
    try:
        header = json.loads((directory / "zarr.json").read_bytes())["attributes"]["shapeprobe"]
        return header if {"version", "complete", "key", "sites"} <= header.keys() else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def list_store_files(directory: Path) -> list[str]:
    """List the files of the complete or partial store in ``directory``, excluding any that the user added."""
    if (header := read_store_header(directory)) is None:
        # Before the header exists, a writer can have created only its temporary file.
        return [
            path.name for path in directory.glob("zarr.*.partial") if re.fullmatch(_ZARR_TEMPORARY_PATTERN, path.name)
        ]
    arrays = "|".join([*map(str, range(len(header["sites"]))), "tokens", *INPUT_ARRAYS])
    array_pattern = rf"zarr\.json|c(/\d+)+|(c(/\d+)*/)?{_ZARR_TEMPORARY_PATTERN}"
    store_pattern = re.compile(rf"zarr\.json|{_ZARR_TEMPORARY_PATTERN}|done/\d+|({arrays})/({array_pattern})")
    return [
        name
        for name in list_relative_files(directory)
        if store_pattern.fullmatch(name) and not (directory / name).is_symlink()
    ]
