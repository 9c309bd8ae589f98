"""Opening a store. Its arrays raise ``InputError`` if the store is damaged, or is replaced after opening."""

import os
import weakref
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.core.files.commit import list_relative_files
from shapeprobe.core.files.stores import INPUT_ARRAYS, list_store_files, read_store_header

VERSION = 1
#: Given explicitly, as a user's Zarr configuration may default to another format.
ZARR_FORMAT = 3
_CHECKSUM_BYTES = 4


@dataclass(frozen=True, eq=False)
class OpenStore:
    """A handle to the store at ``path``, whose capture is identified by ``key``."""

    path: Path
    key: str

    def check_unchanged(self) -> None:
        """Raise if the header's key changed. Writers remove the header first, so this validates earlier reads."""
        if (read_store_header(self.path) or {}).get("key") != self.key:
            raise InputError(f"{self.path} has been replaced or removed since it was opened; open it again")

    def remove_when_unused(self) -> None:
        """Remove the store when this handle is garbage-collected in this process, but not in a forked child."""
        path, owner_pid = self.path, os.getpid()
        weakref.finalize(self, lambda: remove_store(path) if os.getpid() == owner_pid else None)


class StoredArray:
    """The on-disk array of one site, indexed by a slice of rows."""

    def __init__(self, array: Any, store: OpenStore) -> None:
        self._array, self._store = array, store
        self.shape, self.chunks = array.shape, array.chunks

    def is_stored_at(self, path: Path) -> bool:
        return self._store.path == path

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        try:
            return self._array[rows]
        except ValueError as error:
            _verify_chunks(self._array, self._store.path)
            raise _build_damage_error(self._store.path, first_line(error)) from error
        finally:
            self._store.check_unchanged()


class StoreContents(NamedTuple):
    """The arguments of ``Activations``."""

    arrays: dict[str, StoredArray]
    provenance: dict[str, Any]
    shown: list[str]
    tokens: NDArray[np.int32] | None
    input_hashes: NDArray[np.uint64] | None
    token_statistics: NDArray[np.int32] | None
    token_ids: NDArray[np.int32] | None
    input_sketches: NDArray[np.uint8] | None


def read_store(
    path: Path, *, key: str | None = None, temporary: bool = False, verify_checksums: bool = False
) -> StoreContents:
    """Open the store at ``path``, which must match ``key`` if given. A ``temporary`` one is removed once unreferenced.

    A chunk's checksum is verified whenever it is read. ``verify_checksums`` also reads every chunk now.
    """
    import zarr

    if (header := read_store_header(path)) is None:
        raise InputError(f"{path} is a directory but not an activation store")
    if header["version"] > VERSION:
        raise InputError(f"{path} has store format {header['version']}; upgrade shapeprobe to read it")
    if not header["complete"]:
        raise InputError(f"{path} is an unfinished capture; run the same capture again to finish it")
    store = OpenStore(path.resolve(), key or header["key"])
    store.check_unchanged()
    try:
        group = zarr.open_group(store.path, mode="r", zarr_format=ZARR_FORMAT)
        arrays = {
            site: StoredArray(_open_complete_array(group, store.path, str(index), f"site {site}"), store)
            for index, site in enumerate(header["sites"])
        }
        optional = [
            StoredArray(_open_complete_array(group, store.path, name, f"its {name}"), store)[:]
            if header.get(name, name in group)
            else None
            for name in ("tokens", *INPUT_ARRAYS)
        ]
        for index in range(len(arrays)) if verify_checksums else ():
            _verify_chunks(group[str(index)], store.path)
    except InputError:
        raise
    except (ValueError, RuntimeError, TypeError) as error:
        raise _build_damage_error(path, first_line(error)) from error
    finally:
        store.check_unchanged()
    if temporary:
        store.remove_when_unused()
    return StoreContents(arrays, header["provenance"], header["shown"], *optional)


def _open_complete_array(group: Any, path: Path, name: str, description: str) -> Any:
    """Open the array ``name``, checking that no chunk is missing, which Zarr would read as the fill value."""
    if (array := group.get(name)) is None:
        raise _build_damage_error(path, f"{description} is missing")
    # Compressed arrays have chunks of any size, and omit those that contain only the fill value.
    codecs = [codec.to_dict()["name"] for codec in array.compressors]
    if set(codecs) <= {"crc32c"}:
        size = int(np.prod(array.chunks)) * array.dtype.itemsize + _CHECKSUM_BYTES * len(codecs)
        for index in np.ndindex(array.cdata_shape):
            chunk = path.joinpath(name, "c", *map(str, index))
            if not chunk.is_file() or chunk.stat().st_size != size:
                raise _build_damage_error(path, f"{description} is truncated from row {index[0] * array.chunks[0]:,}")
    return array


def _verify_chunks(array: Any, path: Path) -> None:
    """Read every chunk of ``array``, and name the file of a corrupt one, which Zarr's error does not."""
    for index in np.ndindex(array.cdata_shape):
        try:
            array.blocks[index]
        except ValueError as error:
            chunk = path.joinpath(array.path, "c", *map(str, index))
            raise _build_damage_error(path, f"the checksum of {chunk} does not match its contents") from error


def _build_damage_error(path: Path, reason: str) -> InputError:
    return InputError(f"the store {path} is damaged: {reason}; capture it again")


def find_partial_path(path: Path) -> Path:
    """Return the staging path of the store: the first of ``NAME.partial``, ``NAME.partial2``, … with no user files."""
    names = (path.with_name(f"{path.name}.partial{index if index > 1 else ''}") for index in count(1))
    return next(name for name in names if not os.path.lexists(name) or _is_partial_store(name))


def _is_partial_store(path: Path) -> bool:
    if path.is_symlink() or not path.is_dir():
        return False
    if (header := read_store_header(path)) is None:
        return len(list(path.iterdir())) == len(list_store_files(path))
    # A complete store that the user named NAME.partial has no ``done`` directory of completion markers.
    unfinished = not header["complete"] or (path / "done").is_dir()
    return unfinished and len(list_relative_files(path)) == len(list_store_files(path))


def remove_store(path: Path) -> None:
    """Remove the store's files at ``path``. The header is removed last, so an interrupted removal is recognised."""
    if not path.is_dir():
        return
    # The completion markers are removed first, so that a partly removed capture is never resumed.
    for name in sorted(set(list_store_files(path)) - {"zarr.json"}, key=lambda name: not name.startswith("done/")):
        (path / name).unlink()
    for directory, _, _ in os.walk(path, topdown=False):
        if directory == str(path) and read_store_header(path):
            (path / "zarr.json").unlink()
        with suppress(OSError):
            Path(directory).rmdir()
