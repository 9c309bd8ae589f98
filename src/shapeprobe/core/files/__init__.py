"""Ownership checks and atomic writes for all output files.

shapeprobe replaces or removes only unmodified files that it wrote, never overwrites an input, and replaces the results
in an output directory atomically. ``docs/formats.md`` documents these rules for users.
"""

from shapeprobe.core.files.kinds import (
    DISCOVERY,
    FINDINGS,
    MONITOR,
    PUZZLE,
    SCAN,
    SCULPTURE,
    STORE,
    STUDY,
    TRACK,
    OutputKind,
)
from shapeprobe.core.files.outputs import (
    atomic,
    check_directory,
    check_file,
    replace_outputs,
    unfinished,
    unfinished_path,
    write_text,
)
from shapeprobe.core.files.paths import PathLike, collect_paths, existing

__all__ = [
    "DISCOVERY",
    "FINDINGS",
    "MONITOR",
    "PUZZLE",
    "SCAN",
    "SCULPTURE",
    "STORE",
    "STUDY",
    "TRACK",
    "OutputKind",
    "PathLike",
    "atomic",
    "check_directory",
    "check_file",
    "collect_paths",
    "existing",
    "replace_outputs",
    "unfinished",
    "unfinished_path",
    "write_text",
]
