"""Atomic writes of files and output directories, with ownership checks."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from shapeprobe.core.errors import InputError
from shapeprobe.core.files.commit import (
    commit_staged_files,
    find_conflict,
    list_relative_files,
    open_staging_directory,
    recover_commit,
)
from shapeprobe.core.files.kinds import MODEL_FILES, FileRole, OutputKind
from shapeprobe.core.files.manifest import (
    METADATA_DIRECTORY,
    ManifestEntry,
    get_metadata_directory,
    hash_file,
    is_regular_file,
    read_manifest,
    write_manifest,
)
from shapeprobe.core.files.paths import (
    PathLike,
    check_writable_directory,
    collect_paths,
    replace_error_filename,
    resolve_path,
)
from shapeprobe.core.files.stores import list_store_files

_STAGING_DIRECTORY = re.compile(rf"{re.escape(METADATA_DIRECTORY)}(-\d+)?[/\\]new[/\\]")


def check_file(path: PathLike, *, inputs: Sequence[object] = ()) -> Path:
    """Raise ``InputError`` if ``atomic`` would reject ``path``, so that a job can fail before it starts.

    Parameters
    ----------
    path
        The file to write. It may be new, empty, or one that shapeprobe saved individually.
    inputs
        The job's arguments. Files that they refer to, by any path or link, are never overwritten.

    Returns
    -------
    The path, with symlinks resolved.

    Examples
    --------
    >>> check_file("scores.csv", inputs=["texts.csv"]).name
    'scores.csv'
    """
    resolved = resolve_path(path)
    check_writable_directory(resolved.parent)
    recover_commit(resolved)
    if resolved.is_dir():
        raise InputError(f"{path} is a directory, not a file")
    if resolved.exists():
        _reject_inputs([resolved], inputs)
        role = _get_role(resolved.parent, resolved.name, read_manifest(resolved.parent))
        if role is None and (resolved.stat().st_size or not resolved.is_file()):
            raise _build_ownership_error(resolved.parent, resolved.name)
        if role not in (None, "single"):
            raise InputError(f"{path} is part of the {role} in its directory, so it will not be replaced individually")
    return resolved


@contextmanager
def atomic(path: PathLike, *, inputs: Sequence[object] = ()) -> Iterator[Path]:
    """Write one file atomically, so that a reader never sees partial content.

    Parameters
    ----------
    path
        The file to write.
    inputs
        The job's arguments. Files that they refer to are never overwritten.

    Returns
    -------
    A context manager that yields a temporary path. On success, that file replaces ``path``.

    Examples
    --------
    >>> with atomic("numbers.npy") as temporary_path:
    ...     np.save(temporary_path, np.arange(3))
    """
    resolved = check_file(path, inputs=inputs)
    directory, name = resolved.parent, resolved.name
    with _report_destination(resolved), open_staging_directory(directory) as staging:
        yield staging / name
        check_file(resolved, inputs=inputs)
        digests = [hash_file(file) for file in (staging / name, resolved) if file.exists()]
        write_manifest(directory, read_manifest(directory) | {name: ManifestEntry(role="single", sha256=digests)})
        (staging / name).replace(resolved)


def write_text(path: PathLike, text: str, *, inputs: Sequence[object] = ()) -> None:
    """Atomically write ``text`` to ``path`` as UTF-8."""
    with atomic(path, inputs=inputs) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def check_directory(path: PathLike, kind: OutputKind, *, inputs: Sequence[object] = ()) -> Path:
    """Raise ``InputError`` if ``replace_outputs`` would reject ``path``, so that a job can fail before it starts.

    Parameters
    ----------
    path
        The output directory. It may contain any files except unowned ones whose names are in ``kind.names``.
    kind
        The role and names of the run's files.
    inputs
        The job's arguments. Files that they refer to are neither replaced nor removed.

    Returns
    -------
    The path, with symlinks resolved.

    Examples
    --------
    >>> from shapeprobe.core.files import FINDINGS
    >>> check_directory("out", FINDINGS, inputs=["acts.npz", "labels.csv"]).name
    'out'
    """
    directory = resolve_path(check_writable_directory(path))
    recover_commit(directory)
    _find_replaced_files(directory, kind, kind.names, inputs)
    return directory


@contextmanager
def replace_outputs(path: PathLike, kind: OutputKind, *, inputs: Sequence[object] = ()) -> Iterator[Path]:
    """Atomically replace an earlier run's files in a directory with those of a new run.

    Parameters
    ----------
    path, kind
        The output directory, and the role and names of the run's files.
    inputs
        The job's arguments. Files that they refer to are neither replaced nor removed.

    Returns
    -------
    A context manager that yields an empty staging directory. On success, its files replace the earlier run's.

    Examples
    --------
    >>> from shapeprobe.core.files import STUDY
    >>> with replace_outputs("out", STUDY) as new:
    ...     write_text(new / "study.json", "{}")
    """
    directory = check_directory(path, kind, inputs=inputs)
    with _report_destination(directory), open_staging_directory(directory) as staging:
        yield staging
        names = list_relative_files(staging)
        replaced = _find_replaced_files(directory, kind, names, inputs)
        manifest = {name: entry for name, entry in read_manifest(directory).items() if name not in replaced}
        if kind.role != "store":
            manifest |= {
                name: ManifestEntry(role=kind.get_role(name), sha256=[hash_file(staging / name)]) for name in names
            }
        commit_staged_files(directory, replaced, manifest)


def unfinished_path(folder: PathLike, name: str) -> Path:
    """Return the path at which ``unfinished`` stores the checkpoint ``name`` of the output directory ``folder``."""
    return get_metadata_directory(resolve_path(folder)) / name


@contextmanager
def unfinished(folder: PathLike, name: str) -> Iterator[Path]:
    """Atomically write the checkpoint ``name`` in the metadata subdirectory of the output directory ``folder``."""
    with _report_destination(unfinished_path(folder, name)), open_staging_directory(resolve_path(folder)) as staging:
        yield staging / name
        (staging / name).replace(unfinished_path(folder, name))


@contextmanager
def _report_destination(destination: Path) -> Iterator[None]:
    """Re-raise an ``OSError`` that has no file name, or a staging path, with the destination path."""
    try:
        yield
    except OSError as error:
        path = _STAGING_DIRECTORY.sub("", str(error.filename or destination))
        if path == str(error.filename):
            raise
        raise replace_error_filename(error, path) from error


def _get_role(directory: Path, name: str, manifest: Mapping[str, ManifestEntry]) -> FileRole | None:
    """Return the role of the file ``name``, or ``None`` if it is not in ``manifest`` or has been modified."""
    is_unchanged = (
        name in manifest
        and is_regular_file(directory, name)
        and hash_file(directory / name) in manifest[name]["sha256"]
    )
    return manifest[name]["role"] if is_unchanged else None


def _find_replaced_files(directory: Path, kind: OutputKind, names: Sequence[str], inputs: Sequence[object]) -> set[str]:
    """Return the files to remove when ``names`` are written. Raise ``InputError`` if one is unowned or an input."""
    manifest = read_manifest(directory)
    if kind.role == "store":
        replaced = set(list_store_files(directory))
    else:
        recorded = [name for name, entry in manifest.items() if entry["role"] in kind.roles]
        roles = {name: _get_role(directory, name, manifest) for name in {*recorded, *names}}
        replaced = {name for name, role in roles.items() if role in kind.roles or (role == "single" and name in names)}
    conflicts = [
        conflict for name in names if (conflict := find_conflict(directory, name)) and conflict not in replaced
    ]
    # Writing model files into an input encoder's directory would make it load as a different model.
    model_directories = [(directory / name).parent for name in names if Path(name).name in MODEL_FILES]
    _reject_inputs([*model_directories, *(directory / name for name in (*conflicts, *replaced))], inputs)
    if conflicts:
        raise _build_ownership_error(directory, conflicts[0])
    return replaced


def _reject_inputs(files: Iterable[Path], inputs: Sequence[object]) -> None:
    sources = collect_paths(*inputs)
    for file in files if sources else ():
        if any(file.exists() and file.samefile(source) for source in sources):
            raise InputError(f"{file} is an input of this run, so it will not be replaced; use another output path")


def _build_ownership_error(directory: Path, name: str) -> InputError:
    reason = (
        "has changed since shapeprobe wrote it"
        if name in read_manifest(directory)
        else "is not in shapeprobe's manifest"
    )
    return InputError(
        f"{directory / name} {reason}, so it will not be replaced; move or delete it, or use another path"
    )
