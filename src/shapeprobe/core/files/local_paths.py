"""Removing directory names, which may identify a user or a machine, from what results record."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import PureWindowsPath
from typing import Any

_ANCHORED_PATH = re.compile(r"([A-Za-z]:|~[\w.-]*|\.\.?)?[/\\]")


def is_anchored_path(text: str) -> bool:
    """Whether ``text`` starts at a root, a drive, a home directory, ``.`` or ``..``, on any operating system."""
    return _ANCHORED_PATH.match(text) is not None


def strip_directories(name: str, component_count: int = 1) -> str:
    """Return the last ``component_count`` components of a local path. A Hub name or other text is unchanged."""
    parts = PureWindowsPath(name).parts
    is_local = len(parts) > 1 and os.path.isdir(parts[0])  # noqa: PTH112 - False for a name that is too long
    return "/".join(parts[-component_count:]) if parts and (is_local or is_anchored_path(name)) else name


def redact_provenance(provenance: Mapping[str, Any]) -> dict[str, Any]:
    """Copy ``provenance`` without directories in ``name``. Earlier releases and user-supplied values may have them."""
    return {key: strip_directories(str(value)) if key == "name" else value for key, value in provenance.items()}


def format_command(arguments: Sequence[str]) -> str:
    """A shell command line in which each path, also that of an ``--option=path``, is reduced to its last component."""
    redacted = []
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        option, separator, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
        # The output directory may not exist yet.
        is_output = (option or previous) == "--out"
        redacted.append(option + separator + ((is_output and PureWindowsPath(value).name) or strip_directories(value)))
    return shlex.join(redacted)
