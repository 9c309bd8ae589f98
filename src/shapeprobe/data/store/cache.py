"""The cache of captured activations, with one store for each distinct request."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from filelock import Timeout
from platformdirs import user_cache_path

from shapeprobe.core.files.stores import list_store_files, read_store_header
from shapeprobe.data.store.reading import remove_store
from shapeprobe.data.store.writer import create_store_lock

#: A store that the user saved in the cache directory under any other name is not an entry.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}(\.partial\d*)?")


class CacheEntry(NamedTuple):
    path: Path
    model: str
    sites: int
    bytes: int
    complete: bool


def get_cache_directory() -> Path:
    return Path(os.environ.get("SHAPEPROBE_CACHE") or user_cache_path("shapeprobe")) / "activations"


def get_cache_path(key: str) -> Path:
    return get_cache_directory().resolve() / key


def list_cache_entries() -> list[CacheEntry]:
    entries = []
    for path in sorted(get_cache_directory().glob("*")):
        if _ENTRY_NAME.fullmatch(path.name) and (header := read_store_header(path)):
            size = sum((path / name).stat().st_size for name in list_store_files(path))
            entries.append(
                CacheEntry(path, header["provenance"]["name"], len(header["sites"]), size, header["complete"])
            )
    return entries


def clear_cache() -> list[CacheEntry]:
    """Remove every cache entry that no writer has locked, and return the removed entries."""
    removed = []
    for entry in list_cache_entries():
        try:
            with create_store_lock(entry.path.with_suffix(""), timeout=0):
                remove_store(entry.path)
        except Timeout:
            continue
        removed.append(entry)
    return removed
