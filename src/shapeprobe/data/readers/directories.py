"""Reading a directory of texts, images or audio files that is organised by class."""

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from shapeprobe.core.errors import format_names
from shapeprobe.core.text import is_audio_path, is_image_path
from shapeprobe.data.readers.parsed_table import ParsedTable, build_class_columns

_TRAINING_WORDS = {"train", "training", "trainset", "val", "valid", "validation", "dev", "eval", "evaluation"}
_TEST_WORDS = {"test", "testing", "testset"}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_DOCUMENTATION = re.compile(r"read_?me([\W_][a-z]+)?|licen[sc]e|copying|changelog|citation|requirements", re.IGNORECASE)
_NUMBERING = re.compile(r"^[\d\W_]+|[\d\W_]+$")


def list_files(directory: Path) -> list[Path]:
    """Return the sorted relative paths of all non-hidden files, following symlinks that do not form a cycle."""
    paths = []
    for root, subdirectories, files in os.walk(directory, followlinks=True):
        ancestors = {parent.resolve() for parent in (Path(root), *Path(root).parents)}
        subdirectories[:] = [
            name for name in subdirectories if name[0] != "." and Path(root, name).resolve() not in ancestors
        ]
        paths += [Path(root, name).relative_to(directory) for name in files if name[0] != "."]
    return sorted(paths, key=lambda file: file.parts)


def read_class_directory(files: list[Path], read_text: Callable[[Path], str]) -> ParsedTable:
    """Read ``files``, labelled by subdirectory or else by file name, as in ``cat.12.jpg`` or ``calm.txt``."""
    column, selected = _select_examples(files)
    split_depth = _find_split_depth(selected)
    directories = {
        file: tuple(name for depth, name in enumerate(file.parts[:-1]) if depth != split_depth) for file in selected
    }
    # A file beside the class directories, such as train/urls.txt, is not an example.
    selected = [file for file in selected if directories[file]] or selected
    classes = {file: directories[file] or (_NUMBERING.sub("", file.stem),) for file in selected}
    if split_depth is None and _has_both_splits(
        {_get_split_word(file.stem) for file in selected if not directories[file]}
    ):
        raise ValueError("its files are named after splits, not classes; give them with --data and --test")
    rows = [(file, read_text(file).strip() if column == "text" else file.as_posix()) for file in selected]
    has_one_file_per_class = len({(file.parent, classes[file]) for file in selected}) == len(selected)
    if column == "text" and not directories[selected[0]] and has_one_file_per_class:
        rows = [(file, line.strip()) for file, text in rows for line in text.split("\n")]
    rows = [(file, text) for file, text in rows if text]
    table = pd.DataFrame(
        {column: [text for _, text in rows]} | build_class_columns([classes[file] for file, _ in rows])
    )
    splits = ("".join(file.parts[split_depth:][:1]) if split_depth is not None else "" for file, _ in rows)
    test = np.array([_get_split_word(split) in _TEST_WORDS for split in splits])
    unread = sorted(set(files) - {file for file, _ in rows})
    notes = [f"left out {format_names(file.name for file in unread)} (empty, or no example of a class)"]
    return ParsedTable(table, tuple(notes if unread else ()), test=test if 0 < test.sum() < len(test) else None)


def _select_examples(files: Sequence[Path]) -> tuple[str, list[Path]]:
    """Return the input column's name and its ``files``: images, audio or texts, whichever are most numerous."""
    groups = {
        "image": [file for file in files if is_image_path(file.name)],
        "audio": [file for file in files if is_audio_path(file.name)],
        "text": [file for file in files if file.suffix.lower() == ".txt" and not _DOCUMENTATION.fullmatch(file.stem)],
    }
    if not any(groups.values()):
        raise ValueError(
            "it contains no .txt, image or audio files; give a table, or a directory with a subdirectory for each class"
        )
    nested = {column: [file for file in group if len(file.parts) > 1] for column, group in groups.items()}
    return max((nested if any(nested.values()) else groups).items(), key=lambda item: len(item[1]))


def _get_split_word(name: str) -> str | None:
    """Return the lower-case word of ``name`` that denotes a split, as in ``Training`` or ``seg_test``."""
    words = map(str.casefold, _WORD.findall(name))
    return next((word for word in words if word in _TRAINING_WORDS | _TEST_WORDS), None)


def _has_both_splits(split_words: Collection[str | None]) -> bool:
    return not _TRAINING_WORDS.isdisjoint(split_words) and not _TEST_WORDS.isdisjoint(split_words)


def _find_split_depth(files: Sequence[Path]) -> int | None:
    """Return the path depth at which each directory is named after a different split, or None."""
    for depth in range(max(len(file.parts) for file in files) - 1):
        names = sorted({file.parts[depth] for file in files if len(file.parts) > depth + 1})
        split_words = set(map(_get_split_word, names))
        if None not in split_words and len(split_words) == len(names):
            return depth
        if _has_both_splits(split_words):
            raise ValueError(
                f"its directories ({format_names(names)}) mix training and test splits with other names;"
                " use train/CLASS and test/CLASS, or give one split with --data and the other with --test"
            )
    return None
