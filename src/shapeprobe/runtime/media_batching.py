"""Batches of images, waveforms and other inputs of unequal size.

Each row is preprocessed alone, and only rows of equal shape share a batch. So no padding is added beyond the
preprocessor's own, and a row's values do not depend on the other rows.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.runtime.batching import Batch, BatchLoader, move_to_device
from shapeprobe.runtime.inputs import ModelInputs, Pool
from shapeprobe.runtime.library_output import suppress_messages
from shapeprobe.runtime.media import read_image, read_image_size, read_sample_count, read_waveform

Features = Mapping[str, Tensor]

# A feature extractor drops the samples after its last complete frame, which is shorter than this.
_MAX_FRAME_SECONDS = 0.05


@dataclass(frozen=True)
class RowSource:
    """``load_row`` gives one row's model inputs, with a batch axis. Equal ``shape_keys`` imply equal shapes."""

    load_row: Callable[[int], Features]
    shape_keys: Sequence[Hashable]


class MediaLoader(BatchLoader):
    """Batches rows of equal shape. Features in ``parameter_names`` go by keyword; otherwise the first is positional."""

    batch_capacity = 8

    def __init__(
        self,
        inputs: ModelInputs,
        pool: Pool,
        device: torch.device,
        dtype: torch.dtype,
        source: RowSource,
        parameter_names: Sequence[str],
    ) -> None:
        super().__init__(inputs, pool, device)
        self.dtype, self.source, self.parameter_names = dtype, source, parameter_names

    def group_by_shape(self, rows: Sequence[int]) -> list[list[int]]:
        groups: dict[Hashable, list[int]] = {}
        for row in rows:
            groups.setdefault(self.source.shape_keys[row], []).append(row)
        return list(groups.values())

    def plan_batches(self, rows: Sequence[int]) -> list[list[int]]:
        return [batch for group in self.group_by_shape(rows) for batch in BatchLoader.plan_batches(self, group)]

    def create_batch(self, rows: Sequence[int]) -> Batch:
        loaded = [self.source.load_row(row) for row in rows]
        features = {
            name: move_to_device(torch.cat([row[name] for row in loaded]), self.device, self.dtype)
            for name, value in loaded[0].items()
            if isinstance(value, Tensor)
        }
        keywords = {name: value for name, value in features.items() if name in self.parameter_names}
        return self._assemble_batch(rows, () if keywords else (next(iter(features.values())),), keywords)

    def get_row_key(self, row: int) -> Hashable:
        item = self.inputs.items[row]
        return (item, repr(self.inputs.at and self.inputs.at[row])) if isinstance(item, str) else row


def create_array_source(arrays: Sequence[Tensor]) -> RowSource:
    return RowSource(lambda row: {"": arrays[row][None]}, [array.shape for array in arrays])


def create_unpadded_source(tensors: Mapping[str, Any]) -> RowSource:
    """Return a source of the rows of ``tensors``, without the positions where ``attention_mask`` is zero."""
    mask = tensors["attention_mask"].bool()
    if not mask.any(1).all():
        raise InputError("the attention_mask must have a nonzero entry in every row")

    def load_row(row: int) -> Features:
        return {
            name: (values[row, mask[row]] if values.shape[:2] == mask.shape else values[row])[None]
            for name, values in tensors.items()
        }

    return RowSource(load_row, mask.sum(1).tolist())


def create_image_source(paths: Sequence[str], image_processor: Any, is_grayscale: bool) -> RowSource:
    def load_row(row: int) -> Features:
        image = read_image(paths[row])
        image = image.convert("L") if is_grayscale else image
        return _preprocess_row(image_processor, row, images=[image], do_convert_rgb=not is_grayscale)

    return _merge_shape_keys(load_row, [read_image_size(path) for path in paths])


def create_audio_source(inputs: ModelInputs, feature_extractor: Any) -> RowSource:
    """``inputs`` are audio files, or mono waveforms at the sampling rate of ``feature_extractor``."""
    sampling_rate, items = feature_extractor.sampling_rate, inputs.items
    lengths = [read_sample_count(item, sampling_rate) if isinstance(item, str) else len(item) for item in items]

    def load_waveform(row: int) -> NDArray[np.float32]:
        item = items[row]
        return read_waveform(item, sampling_rate) if isinstance(item, str) else item.float().cpu().numpy()

    def extract_features(row: int, waveform: NDArray[np.float32]) -> Features:
        return _preprocess_row(feature_extractor, row, [waveform], sampling_rate=sampling_rate)

    longest_row = int(np.argmax(lengths))
    max_length = _measure_max_length(
        lambda waveform: next(iter(extract_features(longest_row, waveform).values())),
        lengths[longest_row],
        int(_MAX_FRAME_SECONDS * sampling_rate),
    )
    if max_length < lengths[longest_row] and inputs.truncate is None:
        raise InputError(
            f"the audio in row {longest_row} lasts {lengths[longest_row] / sampling_rate:.1f} s, but the model reads"
            f" {max_length / sampling_rate:.1f} s; choose which end to cut with --truncate start or end"
        )
    window = slice(-max_length, None) if inputs.truncate == "start" else slice(max_length)
    return _merge_shape_keys(
        lambda row: extract_features(row, load_waveform(row)[window]), [(min(size, max_length),) for size in lengths]
    )


def _measure_max_length(extract: Callable[[NDArray[np.float32]], Tensor], length: int, frame_length: int) -> int:
    """Return how many of ``length`` samples ``extract`` reads. Extractors truncate silently, by differing settings."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (2, length)).astype(np.float32)

    def ignores_samples_from(start: int) -> bool:
        return torch.equal(extract(noise[0]), extract(np.concatenate([noise[0, :start], noise[1, start:]])))

    def crops_at_random(size: int) -> bool:
        features = extract(noise[0, :size])
        # Two crops can start at the same offset by chance.
        return any(not torch.equal(features, extract(noise[0, :size])) for _ in range(3))

    if crops_at_random(length):
        length = bisect_left(range(frame_length, length), True, key=crops_at_random) + frame_length - 1
    if not ignores_samples_from(max(length - frame_length, 0)):
        return length
    return bisect_left(range(length), True, key=ignores_samples_from)


def _preprocess_row(preprocessor: Any, row: int, *args: Any, **kwargs: Any) -> Features:
    try:
        with suppress_messages():
            return preprocessor(*args, return_tensors="pt", **kwargs)
    except (ValueError, TypeError, ImportError) as error:
        raise InputError(f"{type(preprocessor).__name__} cannot process row {row}: {first_line(error)}") from error


def _merge_shape_keys(load_row: Callable[[int], Features], sizes: Sequence[tuple[int, ...]]) -> RowSource:
    """Return a source keyed by ``sizes``, or by one key if all extreme sizes and aspect ratios yield one shape."""
    array = np.array(sizes, np.float64)
    measures = np.column_stack([array, array[:, 0] / array[:, -1]])
    extreme_rows = {*measures.argmin(0).tolist(), *measures.argmax(0).tolist()}
    shapes = {tuple(np.shape(value) for value in load_row(row).values()) for row in extreme_rows}
    return RowSource(load_row, sizes if len(shapes) > 1 else [None] * len(sizes))
