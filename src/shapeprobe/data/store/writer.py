"""Writing a store: a Zarr group with one array per site. ``docs/formats.md`` describes it.

It is written to a staging directory, part by part, and renamed when complete. So a store that exists is complete,
and an interrupted capture resumes after its last completed part.
"""

import errno
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.core.files import STORE, PathLike, check_directory, replace_outputs
from shapeprobe.core.files.local_paths import redact_provenance
from shapeprobe.core.files.manifest import is_metadata_directory
from shapeprobe.core.files.paths import replace_error_filename
from shapeprobe.core.files.stores import INPUT_ARRAYS, list_store_files, read_store_header
from shapeprobe.data.store.reading import VERSION, ZARR_FORMAT, find_partial_path, read_store, remove_store

PART_BYTES = 96 << 20
_MAX_PART_ROWS = 16_384
#: Every chunk is written, so that a missing chunk always indicates corruption and never the fill value.
_WRITE_EVERY_CHUNK = {"write_empty_chunks": True}


def check_store(path: PathLike, inputs: Sequence[object] = ()) -> Path:
    """Validate that ``path`` is new, an empty directory or an existing store, and return it with symlinks resolved."""
    directory = check_directory(path, STORE, inputs=inputs)
    # Zarr treats every entry of the directory as a group member, so it must not contain unrelated files.
    if (
        directory.exists()
        and read_store_header(directory) is None
        and not all(is_metadata_directory(p.name) for p in directory.iterdir())
    ):
        raise InputError(f"{path} exists and is not an activation store, so it will not be replaced")
    return directory


def create_store_lock(path: Path, timeout: float = -1) -> FileLock:
    """Return the file lock to hold while writing or removing the store at ``path``."""
    return FileLock(path.with_name(f".{path.name}.lock"), timeout=timeout)


@dataclass(frozen=True, eq=False)
class StoreLayout:
    """The shapes and metadata of a store. ``ends`` is each input's end row; a part is one chunk of rows."""

    widths: dict[str, int]
    shown: list[str]
    ends: NDArray[np.int64]
    provenance: dict[str, Any]
    key: str
    input_hashes: NDArray[np.uint64] | None = None
    token_statistics: NDArray[np.int32] | None = None
    token_ids: NDArray[np.int32] | None = None
    input_sketches: NDArray[np.uint8] | None = None

    @property
    def rows(self) -> int:
        return int(self.ends[-1])

    @property
    def row_bytes(self) -> int:
        return 4 * sum(self.widths.values())

    @cached_property
    def part_rows(self) -> int:
        return min(self.rows, _MAX_PART_ROWS, max(64, PART_BYTES // self.row_bytes))

    @property
    def parts(self) -> range:
        return range(-(-self.rows // self.part_rows))

    def get_row_range(self, part: int) -> range:
        return range(part * self.part_rows, min((part + 1) * self.part_rows, self.rows))

    def get_input_range(self, part: int) -> range:
        """Return the inputs with rows in ``part``. One that spans two parts is in both, so parts are independent."""
        rows = self.get_row_range(part)
        first, last = self.ends.searchsorted([rows[0], rows[-1]], side="right")
        return range(first, last + 1)


class StoreWriter:
    """A context manager that locks a store, writes its pending parts and commits it on success."""

    def __init__(self, path: Path, layout: StoreLayout, tokens: Callable[[], NDArray[np.int32] | None]) -> None:
        self.path, self.layout, self._tokens = path, layout, tokens
        self._lock = create_store_lock(path)
        self._is_complete = False

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # A concurrent writer blocks here, and then finds the store complete.
        self._lock.acquire()
        try:
            check_store(self.path)
            with suppress(InputError):
                self._is_complete = bool(read_store(self.path, key=self.layout.key, verify_checksums=True))
            if not self._is_complete:
                self._open_partial_store()
        except BaseException:
            self._lock.release()
            raise
        return self

    def _open_partial_store(self) -> None:
        import zarr

        layout, self._partial = self.layout, find_partial_path(self.path)
        resuming = (read_store_header(self._partial) or {}).get("key") == layout.key and (
            self._partial / "done"
        ).is_dir()
        if not resuming:
            remove_store(self._partial)
        required_bytes = sum(len(layout.get_row_range(part)) for part in self.list_pending_parts()) * layout.row_bytes
        if required_bytes > (free_bytes := shutil.disk_usage(self.path.parent).free):
            raise InputError(
                f"the activations need {required_bytes / 1e9:,.2f} GB, but {self.path.parent} has"
                f" {free_bytes / 1e9:,.2f} GB free; choose fewer sites or another output path"
            )
        if not resuming:
            self._create_partial_store()
        self._group = zarr.open_group(self._partial, mode="r+", zarr_format=ZARR_FORMAT)
        self._arrays = {
            site: self._group[str(index)].with_config(_WRITE_EVERY_CHUNK) for index, site in enumerate(layout.widths)
        }

    def _create_partial_store(self) -> None:
        """Create the staging store: first the header, which identifies it, and last ``done``, which allows resuming."""
        import zarr
        from zarr.codecs import Crc32cCodec

        layout = self.layout
        indices = {"tokens": self._tokens()} | {name: getattr(layout, name) for name in INPUT_ARRAYS}
        header = {"version": VERSION, "complete": False, "key": layout.key}
        header |= {
            "sites": list(layout.widths),
            "shown": layout.shown,
            "provenance": redact_provenance(layout.provenance),
        }
        header |= {name: values is not None for name, values in indices.items()}
        group = zarr.create_group(self._partial, zarr_format=ZARR_FORMAT, attributes={"shapeprobe": header})
        encoding = {"compressors": Crc32cCodec(), "config": _WRITE_EVERY_CHUNK}
        # Arrays are numbered because a site's name need not be a legal file name.
        for index, width in enumerate(layout.widths.values()):
            group.create_array(
                str(index),
                shape=(layout.rows, width),
                chunks=(layout.part_rows, width),
                dtype="float32",
                fill_value=np.nan,
                **encoding,
            )
        for name, values in indices.items():
            if values is not None:
                group.create_array(name, shape=values.shape, dtype=values.dtype, **encoding)[:] = values
        (self._partial / "done").mkdir(exist_ok=True)

    def list_pending_parts(self) -> list[int]:
        if self._is_complete:
            return []
        return [part for part in self.layout.parts if not (self._partial / "done" / str(part)).exists()]

    def write(self, part: int, values: Mapping[str, NDArray[np.float32]]) -> None:
        """Write ``part`` and mark it complete. ``values`` maps each site to the rows of all the part's inputs."""
        rows, first = self.layout.get_row_range(part), self.layout.get_input_range(part).start
        offset = rows.start - (int(self.layout.ends[first - 1]) if first else 0)
        for site, array in self._arrays.items():
            array[rows.start : rows.stop] = values[site][offset : offset + len(rows)]
        (self._partial / "done" / str(part)).touch()

    def read(self, site: str, rows: NDArray[np.int64]) -> NDArray[np.float32]:
        return self._arrays[site].oindex[rows]

    def __exit__(self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None and not self._is_complete:
                self._commit_store()
        finally:
            self._lock.release()
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(f"the disk is full; free some space and run again, and {self.path} resumes") from error
        if isinstance(error, OSError) and error.filename is None:
            raise replace_error_filename(error, self.path) from error

    def _commit_store(self) -> None:
        import zarr

        # Either directory may contain user files, which must not be moved.
        if not self.path.exists() and find_partial_path(self.path) == self._partial:
            self._group.attrs["shapeprobe"] |= {"complete": True}
            self._partial.rename(self.path)
            shutil.rmtree(self.path / "done")
            return
        with replace_outputs(self.path, STORE) as staged:
            header = self._group.attrs["shapeprobe"] | {"complete": True}
            zarr.create_group(staged, zarr_format=ZARR_FORMAT, attributes={"shapeprobe": header})
            shutil.rmtree(self._partial / "done")
            for name in set(list_store_files(self._partial)) - {"zarr.json"}:
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(self._partial / name, staged / name)
        remove_store(self._partial)
