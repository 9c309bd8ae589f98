"""Finding the revision that a module was loaded from, which transformers does not record."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from shapeprobe.runtime.loading.checkpoint import Checkpoint


def find_source_checkpoints(model: Any) -> list[Checkpoint]:
    """The checkpoints that the transformers ``model`` may have been loaded from.

    For a Hub name, these are the cached snapshots whose weights equal the model's. If none does, as after
    fine-tuning, they are all the cached snapshots with weights.
    """
    from huggingface_hub import constants

    if not (name := model.config.name_or_path):
        return []
    if Checkpoint(name).directory:
        return [Checkpoint(name)]
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    weight_files: dict[Checkpoint, list[Path]] = {}
    for path in sorted([*snapshots.rglob("model*.safetensors"), *snapshots.rglob("pytorch_model*.bin")]):
        commit, *subfolder = path.parent.relative_to(snapshots).parts
        weight_files.setdefault(Checkpoint(name, commit, "/".join(subfolder)), []).append(path)
    if len(weight_files) < 2:
        return list(weight_files) or [Checkpoint(name)]
    prefix = f"{model.base_model_prefix}."
    weights = {key.removeprefix(prefix): value for key, value in model.named_parameters() if not value.is_meta}
    matching = [
        checkpoint
        for checkpoint, paths in weight_files.items()
        if not any(_has_different_weights(path, weights, prefix) for path in paths if path.suffix == ".safetensors")
    ]
    return matching or list(weight_files)


def _has_different_weights(path: Path, weights: dict[str, Tensor], prefix: str) -> bool:
    """Compares the last row of each tensor that has the same name and shape in the file and in ``weights``."""
    with safe_open(path, "pt") as file:
        for key in file.keys():  # noqa: SIM118 - the file is not iterable
            stored, loaded = file.get_slice(key), weights.get(key.removeprefix(prefix))
            if loaded is None or not loaded.ndim or list(loaded.shape) != stored.get_shape():
                continue
            if not torch.equal(stored[len(loaded) - 1 :].to(loaded), loaded[-1:]):
                return True
    return False
