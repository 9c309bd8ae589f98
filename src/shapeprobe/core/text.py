"""Sorting, formatting and classifying strings."""

import re
from collections.abc import Iterable, Sequence

_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
#: Lower-case aliases of the class names 1 and 0.
BOOLEAN_ALIASES = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort ``names``, comparing digit sequences numerically, so that ``block2`` precedes ``block10``."""
    return sorted(names, key=lambda name: [int(p) if p.isdecimal() else p for p in re.split(r"(\d+)", name)])


def as_list(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or [])


def join_names(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_score(value: float, metric: str = "balanced_accuracy") -> str:
    """Format ``value`` as a percentage, or as ``R² 0.00`` if ``metric`` is ``r2``."""
    return f"R² {value:.2f}" if metric == "r2" else f"{value:.1%}"


def is_image_path(text: str) -> bool:
    return text.lower().endswith(_IMAGE_SUFFIXES)


def is_audio_path(text: str) -> bool:
    return text.lower().endswith(_AUDIO_SUFFIXES)


def is_media_path(text: str) -> bool:
    return is_image_path(text) or is_audio_path(text)
