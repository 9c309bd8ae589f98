"""Checkpoints of an unfinished training run, stored in a hidden file so that the same command resumes it."""

import hashlib
import io
import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor

from shapeprobe.core.files import unfinished, unfinished_path
from shapeprobe.runtime.cache_keys import compute_request_key

_FILE_NAME = "sculpting.pt"


class TrainingState(TypedDict):
    """The complete state needed to run the next training step."""

    steps: int
    head: dict[str, Tensor]
    optimiser: dict[str, object]
    shaping: dict[str, Tensor]
    random: Tensor


@dataclass(frozen=True)
class CheckpointStore:
    """Saves and loads the checkpoint in ``directory``. Only an equal ``key`` resumes; ``None`` disables saving."""

    directory: Path
    key: str | None

    def load(self) -> TrainingState | None:
        try:
            saved = torch.load(unfinished_path(self.directory, _FILE_NAME), map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
            return None
        return saved["state"] if saved["key"] == self.key else None

    def save(self, state: TrainingState) -> None:
        if self.key is not None:
            # Given a path, torch.save reports a full disk as a RuntimeError that names no file.
            torch.save({"key": self.key, "state": state}, buffer := io.BytesIO())
            with unfinished(self.directory, _FILE_NAME) as temporary_path:
                temporary_path.write_bytes(buffer.getbuffer())


def compute_training_key(settings: Mapping[str, object], tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(str(tuple(tensor.shape)).encode() + tensor.cpu().contiguous().numpy().tobytes())
    return compute_request_key({"data": digest.hexdigest(), **settings})


def delete_checkpoint(directory: Path) -> None:
    """Delete the checkpoint in ``directory``. Call this after the final model is saved."""
    unfinished_path(directory, _FILE_NAME).unlink(missing_ok=True)
