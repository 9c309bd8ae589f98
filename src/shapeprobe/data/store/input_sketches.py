"""A SimHash of each captured text, to check the order of labels whose texts were put into a prompt before capture.

An exact hash changes with any prompt. A sketch is the signs of a random projection of a text's IDF-weighted words and
word pairs (Charikar 2002), so two texts that share their rare words share most bits, whatever template surrounds them.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

Sketches = NDArray[np.uint8]

# These, the word pattern and the projection are part of the store format.
_BIT_COUNT, _BUCKET_COUNT = 1024, 8191
#: A CJK character counts as a word, as those scripts have no spaces.
_WORD = re.compile(r"[\u2e80-\ud7af]|[^\W\u2e80-\ud7af]+")
_BLOCK_ROWS, _SAMPLE_ROWS = 4096, 512
#: In standard errors. It allows for the largest of a million correlations between unrelated sketches.
_CRITICAL_Z = 6
_SIGNIFICANT_CORRELATION = _CRITICAL_Z / _BIT_COUNT**0.5
#: Unrelated texts that share a rare word exceed that, but only near-copies exceed this.
_NEAR_COPY_CORRELATION = 0.45
_MAX_DISPLACED_COPY_FRACTION = 0.02


class SketchAlignment(NamedTuple):
    """The result of comparing the sketches of one label column with those of the captured inputs."""

    #: Whether inputs resemble the label rows of their own indices more than distant ones, by a paired test.
    is_related: bool
    #: If the rows are out of order: an input's index, and the index of the label row that it resembles.
    displaced: tuple[int, int] | None


def sketch_inputs(inputs: Iterable[Any]) -> Sketches:
    """Return the ``[inputs, 128]`` SimHash bytes of ``inputs``: texts, pairs, chats, or lists of words or ids."""
    features = [_hash_features(item) for item in inputs]
    document_counts = np.bincount(np.concatenate(features), minlength=_BUCKET_COUNT)
    used_buckets = np.flatnonzero(document_counts)
    random_bytes = hashlib.shake_128(b"shapeprobe").digest(_BUCKET_COUNT * _BIT_COUNT // 8)
    projection = _unpack_signs(np.frombuffer(random_bytes, np.uint8).reshape(_BUCKET_COUNT, -1)[used_buckets])
    projection *= torch.from_numpy(np.log(len(features) / document_counts[used_buckets], dtype=np.float32))[:, None]
    sketches = []
    for start in range(0, len(features), _BLOCK_ROWS):
        block = features[start : start + _BLOCK_ROWS]
        indices = torch.from_numpy(used_buckets.searchsorted(np.concatenate(block)))
        offsets = torch.from_numpy(np.cumsum([0, *map(len, block[:-1])]))
        sums = torch.nn.functional.embedding_bag(indices, projection, offsets, mode="sum")
        sketches.append(np.packbits((sums > 0).numpy(), axis=1))
    return np.concatenate(sketches)


def align_sketches(captured: Sketches, labelled: Sketches) -> SketchAlignment:
    """Test whether the ``captured`` and ``labelled`` sketches are related and in the same order.

    An input is displaced if it correlates more with some label row than either does with its same-index counterpart.
    """
    aligned, distant = (
        1 - 2 * np.bitwise_count(captured ^ np.roll(labelled, shift, 0)).sum(1) / _BIT_COUNT
        for shift in (0, len(labelled) // 3)
    )
    is_related = np.mean(aligned - distant) * len(aligned) ** 0.5 > _CRITICAL_Z * np.std(aligned - distant)
    rows = np.arange(0, len(captured), -(-len(captured) // _SAMPLE_ROWS))
    sample, gains, matches = _unpack_signs(captured[rows]), np.zeros(len(rows)), rows.copy()
    for start in range(0, len(labelled), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        correlations = (sample @ _unpack_signs(labelled[block]).T).numpy() / _BIT_COUNT
        block_gains = correlations - np.maximum(aligned[rows, None], aligned[block]).clip(0)
        matches = np.where(block_gains.max(1) > gains, start + block_gains.argmax(1), matches)
        gains = np.maximum(gains, block_gains.max(1))
    is_displaced = (
        np.median(gains) > _SIGNIFICANT_CORRELATION
        or np.mean(gains > _NEAR_COPY_CORRELATION) > _MAX_DISPLACED_COPY_FRACTION
    )
    best_index = gains.argmax()
    return SketchAlignment(
        bool(is_related), (int(rows[best_index]), int(matches[best_index])) if is_displaced else None
    )


def _hash_features(item: Any) -> NDArray[np.uint16]:
    """Return the distinct hash buckets of the words and adjacent word pairs in ``item``."""
    text = item if isinstance(item, str) else json.dumps(item, ensure_ascii=False, default=str).replace("\\n", " ")
    words = np.array([zlib.crc32(word.encode()) for word in _WORD.findall(text.casefold())], np.int64)
    pairs = 1_000_003 * words[:-1] + words[1:]
    return np.unique(np.concatenate([words, pairs]) % _BUCKET_COUNT).astype(np.uint16)


def _unpack_signs(packed: Sketches) -> torch.Tensor:
    return torch.from_numpy(np.unpackbits(packed, axis=1)).float().mul_(2).sub_(1)
