"""The manifest of the files that shapeprobe wrote in a directory, stored in ``.shapeprobe/manifest.json``."""

import hashlib
import json
import os
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from shapeprobe.core.errors import InputError
from shapeprobe.core.files.kinds import FileRole

VERSION = 1
#: The subdirectory that contains the manifest, the lock file and staged files.
METADATA_DIRECTORY = ".shapeprobe"


class ManifestEntry(TypedDict):
    """A file's role and accepted SHA-256 digests: the current one and, during replacement, the previous one."""

    role: FileRole
    sha256: list[str]


def get_metadata_directory(directory: Path) -> Path:
    """Return the metadata subdirectory of ``directory``, with a UID suffix if another user owns the default one.

    In a shared directory such as ``/tmp``, another user's metadata is neither writable nor trusted.
    """
    if sys.platform == "win32":
        return directory / METADATA_DIRECTORY
    for path in (directory / METADATA_DIRECTORY, directory / f"{METADATA_DIRECTORY}-{os.getuid()}"):
        if not os.path.exists(path) or path.lstat().st_uid == os.getuid():  # noqa: PTH110 - also when not permitted
            return path
        # Without the sticky bit, any user with write access could remove any file anyway.
        if os.access(path, os.W_OK) and not directory.stat().st_mode & stat.S_ISVTX:
            return path
    raise InputError(f"cannot use {directory}: {path.name} is owned by another user")


def is_metadata_directory(name: str) -> bool:
    return name.partition("-")[0] == METADATA_DIRECTORY


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_regular_file(directory: Path, name: str) -> bool:
    """Whether ``name`` is a regular file inside the resolved ``directory``, with no symlink or ``..`` in its path."""
    path = directory / name
    return path.is_file() and path.resolve() == path and path.is_relative_to(directory)


def read_manifest(directory: Path) -> dict[str, ManifestEntry]:
    """Return the entries of ``directory`` by relative path. A missing or corrupt manifest has no entries."""
    path = get_metadata_directory(directory) / "manifest.json"
    try:
        document = json.loads(path.read_bytes())
        is_newer = document["version"] > VERSION
        entries = {
            name: ManifestEntry(role=e["role"], sha256=list(e["sha256"])) for name, e in document["files"].items()
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return {}
    if is_newer:
        raise InputError(f"{directory} was written by a later release; upgrade shapeprobe to write there")
    return entries


def write_manifest(directory: Path, entries: Mapping[str, ManifestEntry]) -> None:
    write_metadata(directory, "manifest.json", {"version": VERSION, "files": entries})


def write_metadata(directory: Path, name: str, document: Any) -> None:
    """Atomically write ``document`` as the JSON metadata file ``name``. The caller must hold the directory lock."""
    temporary_path = get_metadata_directory(directory) / "scratch.json"
    temporary_path.unlink(missing_ok=True)
    temporary_path.write_text(json.dumps(document, indent=1), encoding="utf-8")
    temporary_path.replace(get_metadata_directory(directory) / name)
