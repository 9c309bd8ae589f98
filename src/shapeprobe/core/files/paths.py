"""Validating and resolving user-supplied paths."""

import errno
import os
from pathlib import Path

from shapeprobe.core.errors import InputError, format_names
from shapeprobe.core.files.commit import recover_commit

PathLike = str | os.PathLike[str]


def existing(path: PathLike) -> Path:
    """Return ``path`` after completing any interrupted commit there. Raise ``InputError`` if it does not exist."""
    path = Path(path).expanduser()
    recover_commit(path)
    if path.exists():
        return path
    directory = next(parent for parent in path.absolute().parents if parent.is_dir())
    raise InputError(
        f"{path} does not exist; {directory} holds: {format_names(sorted(p.name for p in directory.iterdir()))}"
    )


def resolve_path(path: PathLike) -> Path:
    """Expand ``~`` and resolve symlinks, so that a write replaces a symlink's target and not the symlink."""
    return Path(os.path.realpath(Path(path).expanduser()))


def check_writable_directory(path: PathLike) -> Path:
    """Check that the directory ``path`` is writable or can be created, without creating it."""
    resolved = resolve_path(path)
    ancestor = next(directory for directory in (resolved, *resolved.parents) if os.path.lexists(directory))
    if not ancestor.is_dir():
        raise InputError(f"cannot write to {path}: {ancestor} is a file, not a folder")
    if not os.access(ancestor, os.W_OK):
        raise InputError(f"cannot write to {path}: no write permission for {ancestor}")
    return Path(path).expanduser()


def replace_error_filename(error: OSError, path: PathLike) -> OSError:
    """Copy ``error`` with ``path`` as its file name. Errors from ``write`` and ``close`` have none."""
    return OSError(error.errno or errno.EIO, error.strerror or str(error), os.fspath(path))


def collect_paths(*arguments: object) -> tuple[Path, ...]:
    """Return the existing paths among ``arguments``, including those in lists. Other values are ignored."""
    values = (
        value for argument in arguments for value in (argument if isinstance(argument, list | tuple) else [argument])
    )
    return tuple(path for v in values if isinstance(v, str | os.PathLike) and os.path.lexists(path := resolve_path(v)))
