"""Journalled replacement of one run's files in a directory, preserving all other files.

The directory itself cannot be swapped: it may contain the user's files or be their working directory. The new run is
therefore staged in ``.shapeprobe/new`` and committed by writing a journal. All old files are moved out before any new
file is moved in, so two runs are never mixed. If the process is killed during the renames, the next reader or writer
replays the journal.
"""

import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from shapeprobe.core.errors import InputError
from shapeprobe.core.files.manifest import (
    ManifestEntry,
    get_metadata_directory,
    is_metadata_directory,
    is_regular_file,
    write_manifest,
    write_metadata,
)

_JOURNAL_FILENAME = "journal.json"


@contextmanager
def open_staging_directory(directory: Path) -> Iterator[Path]:
    """Lock ``directory`` and yield an empty staging directory inside it. Uncommitted files are deleted on exit."""
    with _lock_directory(directory):
        _apply_journal(directory)
        _clear_staging(directory)
        (staging_directory := get_metadata_directory(directory) / "new").mkdir()
        try:
            yield staging_directory
        finally:
            # Complete the renames of an interrupted commit.
            _apply_journal(directory)
            _clear_staging(directory)


def commit_staged_files(directory: Path, remove: Iterable[str], manifest: Mapping[str, ManifestEntry]) -> None:
    """Replace the files listed in ``remove`` with the staged files. Call inside ``open_staging_directory``."""
    write_metadata(
        directory,
        _JOURNAL_FILENAME,
        {"remove": {name: _get_file_signature(directory / name) for name in remove}, "manifest": manifest},
    )
    _apply_journal(directory)


def recover_commit(path: Path) -> None:
    """Complete a killed writer's commit, or wait for a running one, in ``path`` and its two nearest ancestors."""
    resolved = Path(os.path.realpath(path))
    for directory in (resolved, *resolved.parents[:2]):
        if os.path.lexists(get_metadata_directory(directory) / _JOURNAL_FILENAME):
            with _lock_directory(directory):
                _apply_journal(directory)
                _clear_staging(directory)


def list_relative_files(directory: Path) -> list[str]:
    """List files and symlinks under ``directory`` as relative paths, excluding metadata. Symlinks are not followed."""
    names = []
    for parent, subdirectories, files in os.walk(directory):
        links = [name for name in subdirectories if Path(parent, name).is_symlink()]
        subdirectories[:] = [name for name in subdirectories if not is_metadata_directory(name)]
        names += [Path(parent, name).relative_to(directory).as_posix() for name in (*files, *links)]
    return names


def find_conflict(directory: Path, name: str) -> str | None:
    """Return the path that blocks creating ``name``: an entry of that name, or a parent that is a file or symlink."""
    for parent in reversed(Path(name).parents[:-1]):
        if (directory / parent).is_symlink() or (directory / parent).is_file():
            return parent.as_posix()
    return name if os.path.lexists(directory / name) else None


def sort_index_first(names: Iterable[str]) -> list[str]:
    """Sort ``names`` with the top-level JSON file first. It identifies a run, so is removed first and added last."""
    return sorted(names, key=lambda name: (not name.endswith(".json"), name.count("/"), name))


def remove_empty_directories(directory: Path, names: Iterable[str]) -> None:
    """Remove the parent directories of ``names`` inside ``directory`` that are empty."""
    for parent in sorted({parent for name in names for parent in Path(name).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (directory / parent).rmdir()


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    from filelock import FileLock

    metadata = get_metadata_directory(directory)
    metadata.mkdir(parents=True, exist_ok=True)
    if metadata.is_symlink() or any(path.is_symlink() for path in metadata.iterdir()):
        raise InputError(f"cannot write to {directory}: {metadata.name} is or contains a symlink; remove it")
    with FileLock(metadata / "lock"):
        yield


def _get_file_signature(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns]


def _apply_journal(directory: Path) -> None:
    """Apply the pending journal of ``directory``, if any. Idempotent, also after an interruption."""
    metadata = get_metadata_directory(directory)
    if not (metadata / _JOURNAL_FILENAME).exists():
        return
    journal = json.loads((metadata / _JOURNAL_FILENAME).read_bytes())
    staged_names = sort_index_first(list_relative_files(metadata / "new"))[::-1]
    if journal["remove"]:
        (metadata / "old").mkdir(exist_ok=True)
        removed_names = [name for name in sort_index_first(journal["remove"]) if is_regular_file(directory, name)]
        for index, name in enumerate(removed_names):
            if _get_file_signature(directory / name) == journal["remove"][name]:
                # Renaming a large file is faster than deleting it.
                (directory / name).replace(metadata / "old" / str(index))
        write_metadata(directory, _JOURNAL_FILENAME, journal | {"remove": {}})
        remove_empty_directories(directory, removed_names)
    for name in staged_names:
        if conflict := find_conflict(directory, name):
            raise InputError(f"{directory / conflict} conflicts with an interrupted run's output; move it")
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (metadata / "new" / name).replace(directory / name)
    write_manifest(directory, journal["manifest"])
    (metadata / _JOURNAL_FILENAME).unlink()


def _clear_staging(directory: Path) -> None:
    for name in ("new", "old"):
        with suppress(FileNotFoundError):
            shutil.rmtree(get_metadata_directory(directory) / name)
