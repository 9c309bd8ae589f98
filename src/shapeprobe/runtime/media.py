"""Decoding image and audio files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError, first_line, import_extra

_EXIF_ORIENTATION_TAG = 0x0112
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


@contextmanager
def _open_image(path: str) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(path) as image:
            yield image
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {first_line(error)}") from error


def read_image_size(path: str) -> tuple[int, int]:
    """Return the width and height of the image at ``path``, after its EXIF rotation."""
    with _open_image(path) as image:
        is_transposed = image.getexif().get(_EXIF_ORIENTATION_TAG) in _TRANSPOSING_ORIENTATIONS
        return image.size[::-1] if is_transposed else image.size


def read_image(path: str) -> Any:
    """Read ``path`` as an EXIF-rotated 8-bit Pillow image. Higher bit depths are rescaled; Pillow would clip them."""
    from PIL import Image, ImageOps

    with _open_image(path) as file:
        image = ImageOps.exif_transpose(file)
    if not image.mode.startswith(("I", "F")):
        return image
    pixels, full_scale = np.asarray(image, np.float64), 1 if image.mode == "F" else 65_535
    if not 0 <= pixels.min() <= pixels.max() <= full_scale:
        raise InputError(
            f"the image {path} has pixel values from {pixels.min():g} to {pixels.max():g}, outside the range 0 to"
            f" {full_scale} of Pillow mode {image.mode}; rescale it, or pass tensors"
        )
    return Image.fromarray(np.rint(pixels * (255 / full_scale)).astype(np.uint8))


@contextmanager
def _open_audio(path: str) -> Iterator[Any]:
    soundfile = import_extra("soundfile", extra="audio", purpose="reading audio files")
    try:
        with soundfile.SoundFile(path) as file:
            if not file.frames:
                raise InputError(f"the audio file {path} has no samples")
            yield file
    except soundfile.SoundFileError as error:
        raise InputError(f"cannot read the audio file {path}: {first_line(error)}") from error


def read_sample_count(path: str, sampling_rate: int) -> int:
    """Return the number of samples in the audio file ``path`` after resampling to ``sampling_rate``."""
    with _open_audio(path) as file:
        return -(-file.frames * sampling_rate // file.samplerate)


def read_waveform(path: str, sampling_rate: int) -> NDArray[np.float32]:
    """The mean of the file's channels, resampled to ``sampling_rate``."""
    from scipy.signal import resample_poly

    with _open_audio(path) as file:
        samples = file.read(dtype="float32", always_2d=True).mean(1)
        return resample_poly(samples, sampling_rate, file.samplerate).astype(np.float32)
