"""The word vectors of a fastText ``.bin`` model: the mean of each word's own row and those of its character n-grams."""

import struct
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray

MAGIC = (793712314).to_bytes(4, "little")

_BLOCK_BYTES, _BLOCK_WORDS = 16 << 20, 50_000
_FNV_OFFSET, _FNV_PRIME = np.uint32(2166136261), np.uint32(16777619)
_SUPERVISED_MODEL, _LATEST_VERSION = 3, 12


def read_fasttext_model(file: IO[bytes], limit: int | None) -> tuple[list[bytes], NDArray[np.float32]]:
    """Return the first ``limit`` words, or all, and their vectors. The large n-gram matrix is streamed."""
    version, width, model, bucket_count, min_length, max_length = _read_fields(file, "4x i i 24x 4i 12x")
    entry_count, word_count, pruned_count = _read_fields(file, "2i 12x q")
    if version > _LATEST_VERSION:
        raise ValueError(f"it has fastText format {version}; use the model's .vec file")
    words = [_read_entry(file) for _ in range(entry_count)][:word_count][:limit]
    is_quantized, *shape = _read_fields(file, "? 2q")
    if is_quantized or pruned_count > 0:
        raise ValueError("it is a quantized fastText model; use the full model or its .vec file")
    if shape != [word_count + bucket_count, width] or not words or width < 1:
        raise ValueError(
            f"its matrix is {shape[0]:,} × {shape[1]:,}, which is inconsistent with its {word_count:,} words"
        )
    if not bucket_count or (version == 11 and model == _SUPERVISED_MODEL):
        max_length = 0

    # Each pair adds one row of the matrix to one word.
    word_indices = [np.arange(len(words), dtype=np.int32)]
    row_indices = word_indices.copy()
    for start in range(0, len(words), _BLOCK_WORDS):
        for offsets, hashes in _hash_ngrams(words[start : start + _BLOCK_WORDS], min_length, max_length):
            word_indices.append((start + offsets).astype(np.int32))
            row_indices.append((word_count + hashes % bucket_count).astype(np.int32))
    rows, order = torch.from_numpy(np.concatenate(row_indices)).sort()
    word_ids = torch.from_numpy(np.concatenate(word_indices))[order]
    table = torch.from_numpy(np.zeros((len(words), width), np.float32))
    step = max(1, _BLOCK_BYTES // (4 * width))
    for start in range(0, int(rows[-1]) + 1, step):
        values = _read_exactly(file, 4 * width * min(step, shape[0] - start))
        block = torch.frombuffer(bytearray(values), dtype=torch.float32).view(-1, width)
        pairs = slice(*torch.searchsorted(rows, rows.new_tensor([start, start + step])).tolist())
        for batch_word_ids, batch_rows in zip(word_ids[pairs].split(step), rows[pairs].split(step), strict=True):
            table.index_add_(0, batch_word_ids, block[batch_rows - start])
    return words, table.div_(word_ids.bincount()[:, None]).numpy()


def _hash_ngrams(
    words: Sequence[bytes], min_length: int, max_length: int
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.uint32]]]:
    """Yield, for each length, the word index and FNV-1a hash of every UTF-8 character n-gram of ``<word>``."""
    wrapped = [b"" if word == b"</s>" else b"<" + word + b">" for word in words]
    # fastText sign-extends each byte.
    text, lengths = np.frombuffer(b"".join(wrapped), np.int8), np.array(list(map(len, wrapped)))
    is_continuation = np.append(text < -64, False)
    cursors = np.flatnonzero(~is_continuation[:-1])
    word_ids, ends = np.repeat(np.arange(len(words)), lengths)[cursors], lengths.cumsum()
    hashes = np.full(len(cursors), _FNV_OFFSET)
    for length in range(1, max_length + 1):
        has_character = cursors < ends[word_ids]
        cursors, word_ids, hashes = cursors[has_character], word_ids[has_character], hashes[has_character]
        active = np.arange(len(cursors))
        while len(active):
            hashes[active] = (hashes[active] ^ text[cursors[active]].astype(np.uint32)) * _FNV_PRIME
            cursors[active] += 1
            active = active[is_continuation[cursors[active]]]
        if length >= min_length:
            # The brackets alone are not n-grams.
            is_bracket = (length == 1) & ((cursors == ends[word_ids]) | (cursors == (ends - lengths + 1)[word_ids]))
            yield word_ids[~is_bracket], hashes[~is_bracket]


def _read_entry(file: IO[bytes]) -> bytes:
    """Read a null-terminated word, and skip its count and type."""
    word = b"".join(iter(lambda: _read_exactly(file, 1), b"\0"))
    _read_exactly(file, 9)
    return word


def _read_fields(file: IO[bytes], layout: str) -> tuple[int, ...]:
    return struct.unpack(f"<{layout}", _read_exactly(file, struct.calcsize(f"<{layout}")))


def _read_exactly(file: IO[bytes], byte_count: int) -> bytes:
    if len(data := file.read(byte_count)) < byte_count:
        raise ValueError("the fastText model is truncated")
    return data
