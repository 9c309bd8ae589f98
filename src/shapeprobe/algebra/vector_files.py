"""Reading word2vec, GloVe and fastText files, a block at a time, so that memory stays near the size of the table."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import batched, chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.algebra.fasttext import MAGIC, read_fasttext_model
from shapeprobe.core.errors import InputError, first_line

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BLOCK_BYTES, _BLOCK_LINES = 1 << 20, 2048
#: A "word" that ends like this is a line with too many numbers.
_DECIMAL_SUFFIX = re.compile(rb"\s-?\d+\.\d+(e[-+]?\d+)?$")

#: A block of words, and their float32 vectors as bytes.
Block = tuple[list[bytes], bytes]


def read_vector_file(path: Path, limit: int | None) -> tuple[list[str], NDArray[np.float32]]:
    """Return the first ``limit`` words in ``path``, or all, and their ``words × width`` vectors."""
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, not {limit}")
    try:
        with _DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            is_fasttext = file.read(len(MAGIC)) == MAGIC
            file.seek(0)
            is_binary = ".bin" in map(str.lower, path.suffixes)
            words, table = read_fasttext_model(file, limit) if is_fasttext else _read_word2vec(file, limit, is_binary)
    except (ValueError, EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read the vectors in {path}: {first_line(error)}") from error
    # word2vec cuts long words at a byte count, sometimes inside a character.
    return [word.decode(errors="replace") for word in words], table


def _read_word2vec(file: IO[bytes], limit: int | None, is_binary: bool) -> tuple[list[bytes], NDArray[np.float32]]:
    """Read a word2vec or ``.vec`` file, whose header is the word count and width, or a headerless GloVe file."""
    first_line_bytes = file.readline(_BLOCK_BYTES).removeprefix(b"\xef\xbb\xbf")
    if first_line_bytes.startswith(b"\x80"):
        raise ValueError("it is a pickle, which could run code; save it in word2vec format")
    fields = first_line_bytes.split()
    has_header = len(fields) == 2 and all(field.isdigit() for field in fields)
    if is_binary and not has_header:
        raise ValueError("a .bin file must start with its word count and width")
    width = int(fields[1]) if has_header else len(fields) - 1
    if width < 1:
        raise ValueError("line 1 is neither a word count and width, nor a word and its vector")
    word_count = int(fields[0]) if has_header else None
    row_count = limit if word_count is None else min(word_count, limit or word_count)
    if is_binary:
        blocks = _iterate_binary_blocks(file, width, row_count or 0)
    else:
        numbered = enumerate(file, 2) if has_header else enumerate(chain([first_line_bytes], file), 1)
        lines = islice(((number, line) for number, line in numbered if not line.isspace()), row_count)
        blocks = (_parse_lines(block, width) for block in batched(lines, _BLOCK_LINES))
    # A bytearray grows in place, and a header's word count is not trusted with an allocation.
    words, values = list[bytes](), bytearray()
    for block_words, block_values in blocks:
        words += block_words
        values += block_values
    if not words or (has_header and len(words) != row_count):
        raise ValueError(f"its header declares {word_count:,} words, but it ends after {len(words):,}")
    return words, np.frombuffer(values, "<f4").reshape(-1, width)


def _iterate_binary_blocks(file: IO[bytes], width: int, row_count: int) -> Iterator[Block]:
    """Yield blocks of rows. Each row is a word, a space, ``width`` floats and an optional newline."""
    buffer, vector_bytes = b"", 4 * width
    while row_count and (chunk := file.read(_BLOCK_BYTES)):
        buffer, start, words, vectors = buffer + chunk, 0, [], []
        while row_count and 0 <= (space := buffer.find(b" ", start)) < len(buffer) - vector_bytes:
            words.append(buffer[start:space].lstrip(b"\n"))
            start, row_count = space + 1 + vector_bytes, row_count - 1
            vectors.append(buffer[space + 1 : start])
        buffer = buffer[start:]
        yield words, b"".join(vectors)


def _parse_lines(numbered_lines: Iterable[tuple[int, bytes]], width: int) -> Block:
    line_numbers, words, vectors = [], [], []
    for number, line in numbered_lines:
        word, *rest = line.split(None, 1)
        vector = b"".join(rest).rstrip()
        if vector.count(b" ") != width - 1:
            word, vector = _split_irregular_line(number, line, width)
        line_numbers.append(number)
        words.append(word)
        vectors.append(vector)
    try:
        return words, np.loadtxt(vectors, "<f4", comments=None, ndmin=2).reshape(len(words), width).tobytes()
    except ValueError as error:
        raise ValueError(
            f"lines {line_numbers[0]:,} to {line_numbers[-1]:,} must each contain a word and {width} numbers (a binary"
            f" file must be named .bin): {first_line(error)}"
        ) from error


def _split_irregular_line(number: int, line: bytes, width: int) -> tuple[bytes, bytes]:
    """Split a line with irregular separators, or whose word contains spaces, as in GloVe's Common Crawl files."""
    word, *numbers = line.rstrip().rsplit(None, width)
    if len(numbers) != width or _DECIMAL_SUFFIX.search(word):
        raise ValueError(
            f"line {number:,} does not contain a word and {width} numbers (a binary file must be named .bin)"
        )
    return word, b" ".join(numbers)
