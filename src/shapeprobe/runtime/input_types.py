"""Inferring the type of a model's inputs from their values."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from shapeprobe.core.errors import InputError, format_names
from shapeprobe.core.text import is_audio_path, is_image_path

#: ``image`` and ``audio`` are file paths. ``array`` is one floating-point tensor per input, of unequal shapes.
InputType = Literal["text", "pair", "chat", "words", "ids", "image", "audio", "array", "tensor"]
KeywordInputs = dict[str, Tensor | list[list[int]]]

#: The types whose items ``hash_media_item`` hashes.
MEDIA_INPUT_TYPES = ("image", "audio", "array")
#: The types that have no tokens.
NON_TEXT_INPUT_TYPES = (*MEDIA_INPUT_TYPES, "tensor")
MAX_TEXT_CHARACTERS = 10_000_000


def infer_input_type(inputs: Any) -> tuple[InputType, Any]:
    """The type of ``inputs``, and its items as a list or as a tensor with one row per input."""
    if isinstance(inputs, str | Path):
        inputs = [inputs]
    if not hasattr(inputs, "__len__"):
        inputs = list(inputs)
    if not len(inputs):
        raise InputError("there are no inputs")
    if isinstance(inputs, Tensor):
        return "tensor", _check_finite(inputs.detach())
    if hasattr(inputs, "__array__") and np.asarray(inputs).dtype.kind in "fiub":
        return "tensor", _check_finite(torch.from_numpy(np.array(inputs)))
    inputs = list(inputs)
    if arrays := _parse_arrays(inputs):
        return ("array", arrays) if len({array.shape for array in arrays}) > 1 else ("tensor", torch.stack(arrays))
    items = [str(item) if isinstance(item, Path) else to_builtin(item) for item in inputs]
    if all(isinstance(item, str) for item in items):
        if (max_length := max(map(len, items))) > MAX_TEXT_CHARACTERS:
            raise InputError(f"a text has {max_length:,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}")
        if all(map(is_image_path, items)):
            return "image", _check_paths(items, "image")
        return ("audio", _check_paths(items, "audio file")) if all(map(is_audio_path, items)) else ("text", items)
    expected = str if any(isinstance(item, str) for item in items) else list | tuple
    for row, item in enumerate(items):
        if not isinstance(item, expected) or item in ([], ()):
            raise InputError(f"the input in row {row} is empty, or differs in type from the others: {item!r:.60}")
    if all(isinstance(item, tuple) and [isinstance(part, str) for part in item] == [True, True] for item in items):
        return "pair", items
    if all(isinstance(part, Mapping) for item in items for part in item):
        # A list subclass keeps its attributes.
        return "chat", [item if isinstance(item, list) else list(item) for item in items]
    for input_type, element_type in (("words", str), ("ids", int)):
        if all(isinstance(part, element_type) for item in items for part in item):
            return input_type, [list(item) for item in items]  # type: ignore[return-value]
    try:
        return "tensor", _check_finite(torch.tensor(items))
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            "inputs must be texts, pairs of texts, chats, lists of words or token ids, image or audio paths, or tensors"
        ) from error


def parse_keyword_inputs(inputs: Mapping[str, Any]) -> tuple[InputType, Any, KeywordInputs]:
    """The type and items of a mapping of model inputs, and the values that the model takes by keyword."""
    if "input_ids" not in inputs:
        tensors = {name: tensor for name, values in inputs.items() if (tensor := _to_tensor(values)) is not None}
        if invalid_names := [name for name in inputs if name not in tensors]:
            raise InputError(f"inputs given as a mapping must be arrays of numbers, but {invalid_names[0]} is not")
        sizes = {name: len(tensor) for name, tensor in tensors.items()}
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            counts = format_names(f"{name} has {size:,}" for name, size in sizes.items())
            raise InputError(f"inputs given as a mapping need one row for each example: {counts}")
        return "tensor", next(iter(tensors.values())), dict(tensors)
    ids = [to_builtin(row) for row in to_builtin(inputs["input_ids"])]
    if not ids or not all(isinstance(row, list | tuple) for row in ids):
        raise InputError("input_ids must hold a list of token ids for each example")
    attention_mask = inputs.get("attention_mask", [[1] * len(row) for row in ids])
    masks = [[bool(flag) for flag in row] for row in to_builtin(attention_mask)]

    def is_per_token(values: Any) -> bool:
        return len(values) == len(ids) and all(
            np.shape(row) == (len(tokens),) and np.asarray(row).dtype.kind in "iub"
            for row, tokens in zip(values, ids, strict=True)
        )

    def remove_padding(values: Any) -> list[list[int]]:
        rows = zip(values, masks, strict=True)
        return [[int(value) for value, flag in zip(row, mask, strict=True) if flag] for row, mask in rows]

    if not is_per_token(masks):
        raise InputError("the attention_mask must have one value for each token of input_ids")
    keywords: KeywordInputs = {}
    for name, values in inputs.items():
        if name in ("input_ids", "attention_mask", "labels"):
            continue
        # A non-numeric value is another column of the data set, such as the texts.
        if (tensor := _to_tensor(values)) is not None and (tensor.ndim != 2 or tensor.is_floating_point()):
            keywords[name] = tensor
        elif hasattr(values, "__len__") and is_per_token(rows := to_builtin(values)):
            keywords[name] = remove_padding(rows)
        elif tensor is not None:
            keywords[name] = tensor
    return "ids", remove_padding(ids), keywords


def hash_media_item(item: str | Tensor) -> bytes:
    """The SHA-256 of a file's content, or of a tensor's dtype, shape and values."""
    if isinstance(item, str):
        return hashlib.sha256(Path(item).read_bytes()).digest()
    digest = hashlib.sha256(f"{item.dtype}{item.shape}".encode())
    digest.update(item.contiguous().view(torch.uint8).cpu().numpy().data)
    return digest.digest()


def to_builtin(value: Any) -> Any:
    """An array, tensor or NumPy scalar as Python lists and numbers; any other value unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _check_paths(paths: list[str], noun: str) -> list[str]:
    if missing := [row for row, path in enumerate(paths) if not Path(path).is_file()]:
        raise InputError(f"the {noun} in row {missing[0]} does not exist: {paths[missing[0]]}")
    return paths


def _parse_arrays(items: list[Any]) -> list[Tensor] | None:
    """The items as float32 tensors, if all are floating-point arrays or lists of floats with one number of axes."""
    arrays: list[Tensor] = []
    for item in items:
        is_float_list = isinstance(item, list) and item and isinstance(item[0], float)
        if is_float_list or (isinstance(item, np.ndarray) and item.dtype.kind == "f"):
            try:
                item = torch.from_numpy(np.array(item, np.float32))
            except (ValueError, TypeError):
                return None
        if not isinstance(item, Tensor) or not item.is_floating_point() or not item.ndim or not item.numel():
            return None
        if not item.isfinite().all():
            raise InputError(f"the input in row {len(arrays)} holds NaN or inf")
        arrays.append(item.detach().float().cpu())
    return arrays if len({array.ndim for array in arrays}) == 1 else None


def _to_tensor(values: Any) -> Tensor | None:
    try:
        tensor = values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))
    except (ValueError, TypeError):
        return None
    return _check_finite(tensor) if tensor.ndim else None


def _check_finite(rows: Tensor) -> Tensor:
    if rows.numel() and not (is_finite := rows.isfinite().reshape(len(rows), -1).all(1)).all():
        raise InputError(f"the input in row {int(is_finite.int().argmin())} holds NaN or inf")
    return rows
