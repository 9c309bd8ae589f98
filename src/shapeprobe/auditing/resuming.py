"""The cache from which ``track`` resumes. A value that cannot be hashed gets no key, and its result is recomputed."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from shapeprobe.core.files import PathLike, collect_paths, unfinished, unfinished_path
from shapeprobe.core.files.kinds import MODEL_FILES
from shapeprobe.core.files.manifest import hash_file
from shapeprobe.data.splits import Fold, Split
from shapeprobe.runtime.cache_keys import hash_state
from shapeprobe.runtime.loading.sculpted import is_sculpted
from shapeprobe.runtime.model import Model

_FILE_NAME_PATTERN = "track-{}.json"


class _UndescribableError(Exception):
    pass


def compute_resume_key(*parts: object) -> str | None:
    try:
        return hashlib.sha256(json.dumps([version("shapeprobe"), _describe_value(parts)]).encode()).hexdigest()
    except _UndescribableError:
        return None


def compute_model_key(model: Model) -> str | None:
    """Return a cache key for ``model``, without loading it if its files suffice. A user-supplied head is excluded."""
    directory = Path(model.location or "").expanduser()
    file_hashes = (
        [hash_file(directory / name) for name in MODEL_FILES] if model.location and is_sculpted(directory) else []
    )
    if file_hashes and model.head is None:
        return compute_resume_key(file_hashes)
    model_identity = (
        model.identity(load=False) if model.is_pretrained and not model.is_loaded else hash_state(model.body)
    )
    return compute_resume_key(file_hashes, model_identity) if model_identity else None


def _describe_value(value: object) -> object:
    if isinstance(value, str | Path) and (paths := collect_paths(value)):
        files = sorted(path for path in [paths[0], *paths[0].rglob("*")] if path.is_file())
        return [str(value), *([str(path), hash_file(path)] for path in files)]
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, pd.DataFrame | pd.Series):
        return _describe_value([repr(value.dtypes), value.to_dict("list") if value.ndim == 2 else value.tolist()])
    if isinstance(value, Tensor | np.ndarray | np.generic):
        array = np.asarray(value.detach().cpu().double() if isinstance(value, Tensor) else value)
        content = (
            _describe_value(array.tolist()) if array.dtype == object else hashlib.sha256(array.tobytes()).hexdigest()
        )
        return [str(array.dtype), array.shape, content]
    if isinstance(value, Mapping):
        return [[_describe_value(part) for part in item] for item in value.items()]
    if isinstance(value, list | tuple | range):
        return [_describe_value(item) for item in value]
    raise _UndescribableError


@dataclass(frozen=True)
class ResumeCache:
    """Stores one JSON file per completed checkpoint, separately from the final results in ``directory``."""

    directory: PathLike | None

    def load_result(self, index: int, key: str | None) -> Any:
        if self.directory is not None and key is not None:
            with suppress(OSError, ValueError, LookupError, TypeError):
                entry = json.loads(unfinished_path(self.directory, _FILE_NAME_PATTERN.format(index)).read_bytes())
                return entry["result"] if entry["key"] == key else None
        return None

    def save_result(self, index: int, key: str | None, result: object) -> None:
        if self.directory is not None and key is not None:
            with unfinished(self.directory, _FILE_NAME_PATTERN.format(index)) as temporary_path:
                temporary_path.write_text(json.dumps({"key": key, "result": result}), encoding="utf-8")

    def clear_results(self) -> None:
        for path in (
            unfinished_path(self.directory, "").glob(_FILE_NAME_PATTERN.format("*"))
            if self.directory is not None
            else ()
        ):
            path.unlink()


def serialise_split(split: Split) -> object:
    folds = [[rows.tolist() for rows in vars(fold).values()] for fold in split.folds]
    return {name: np.asarray(value).tolist() for name, value in vars(split).items() if name != "folds"} | {
        "folds": folds
    }


def deserialise_split(serialised: Any) -> Split:
    folds = [Fold(*(np.array(rows, np.int64) for rows in fold)) for fold in serialised["folds"]]
    return Split(**{**serialised, "folds": folds, "groups": np.array(serialised["groups"], np.int64)})
