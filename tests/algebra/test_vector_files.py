"""word2vec, GloVe and fastText files, written here byte by byte from the formats' descriptions."""

import bz2
import gzip
import lzma
import pickle
import struct
import tracemalloc

import numpy as np
import pytest

import shapeprobe as sp

WORDS = ["the", "naïve", "日本語", "#", "no\xa0break", "3.5", *(f"w{index}" for index in range(60))]
TABLE = np.random.default_rng(0).standard_normal((len(WORDS), 5)).astype(np.float32)
# Bytes of a space and a newline inside a binary vector are not separators.
TABLE[1, 0] = np.frombuffer(b" \n  ", "<f4")[0]
HEADER = b"%d %d\n" % TABLE.shape


def format_text(words=WORDS, separator=" ", ending="\n"):
    return "".join(separator.join([w, *map(str, row)]) + ending for w, row in zip(words, TABLE, strict=True)).encode()


def format_binary(ending):
    return HEADER + b"".join(f"{w} ".encode() + row.tobytes() + ending for w, row in zip(WORDS, TABLE, strict=True))


FILES = {
    "newlines.bin": format_binary(b"\n"),
    "packed.bin": format_binary(b""),
    "packed.bin.gz": gzip.compress(format_binary(b"")),
    "fasttext.vec": HEADER + format_text(ending=" \n"),
    "fasttext.vec.xz": lzma.compress(HEADER + format_text()),
    "glove.txt": format_text().rstrip(),
    "glove.txt.bz2": bz2.compress(format_text()),
    "windows.txt": b"\xef\xbb\xbf" + format_text(separator="\t", ending="\r\n") + b"\r\n",
}


@pytest.mark.parametrize("limit", [None, 7, 10**6])
@pytest.mark.parametrize("name", FILES)
def test_formats_read_exactly(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr("shapeprobe.algebra.vector_files._BLOCK_BYTES", 97)
    monkeypatch.setattr("shapeprobe.algebra.vector_files._BLOCK_LINES", 5)
    (tmp_path / name).write_bytes(FILES[name])
    vectors = sp.WordVectors.load(tmp_path / name, limit=limit)
    assert vectors.words == WORDS[:limit]
    np.testing.assert_array_equal(vectors.table, TABLE[:limit])


def test_glove_words_may_contain_spaces(tmp_path):
    (tmp_path / "glove.txt").write_bytes(format_text(words := [*WORDS[:-2], ". . .", "at name@domain.com"]))
    assert sp.WordVectors.load(tmp_path / "glove.txt").words == words


CORRUPT_FILES = {
    "empty.txt": (b"", "line 1"),
    "truncated.bin": (format_binary(b"")[:-3], "declares 66 words, but it ends after 65"),
    "huge.vec": (b"999999999999 5\n" + format_text(), "ends after 66"),
    "short.txt": (format_text() + b"x 1 2\n", "line 67 does not contain a word and 5 numbers"),
    "long.txt": (format_text() + b"x 0.1 2 3 4 5 6\n", "line 67"),
    "words.txt": (format_text() + b"x 1 2 three 4 5\n", "three"),
    "binary.vec": (format_binary(b"\n"), r"must be named \.bin"),
    "truncated.txt.gz": (gzip.compress(format_text())[:-20], "ended before"),
    "gensim.kv": (pickle.dumps({}), "pickle"),
}


@pytest.mark.parametrize("name", CORRUPT_FILES)
def test_corrupt_file_error_names_the_file(tmp_path, name):
    (tmp_path / name).write_bytes(CORRUPT_FILES[name][0])
    with pytest.raises(sp.InputError, match=f"{name}: .*{CORRUPT_FILES[name][1]}"):
        sp.WordVectors.load(tmp_path / name)


def test_peak_memory_is_near_the_size_of_the_table(tmp_path):
    row_count, width = 8000, 1000
    (tmp_path / "large.bin").write_bytes(b"%d %d\n" % (row_count, width) + (b"w " + bytes(4 * width)) * row_count)
    load_vectors = sp.WordVectors.load
    tracemalloc.start()
    try:
        load_vectors(tmp_path / "large.bin")
        assert tracemalloc.get_traced_memory()[1] < 1.4 * 4 * row_count * width
    finally:
        tracemalloc.stop()


def hash_ngram(ngram):
    value = 2166136261
    for byte in struct.unpack(f"{len(ngram.encode())}b", ngram.encode()):
        value = (value ^ byte % 2**32) * 16777619 % 2**32
    return value


@pytest.mark.parametrize(("min_length", "max_length"), [(3, 6), (1, 2), (0, 0)])
def test_a_fasttext_word_is_the_mean_of_its_ngrams(tmp_path, monkeypatch, min_length, max_length):
    monkeypatch.setattr("shapeprobe.algebra.fasttext._BLOCK_BYTES", 200)
    monkeypatch.setattr("shapeprobe.algebra.fasttext._BLOCK_WORDS", 4)
    words, bucket_count = ["</s>", "a", "😀x", *WORDS[:8]], 53
    matrix = np.random.default_rng(1).standard_normal((len(words) + bucket_count, 3)).astype("<f4")
    settings = (3, 5, 5, 1, 5, 1, 2, 2, bucket_count, min_length, max_length, 100, 1e-4)
    model = struct.pack("<2i12id3i2q", 793712314, 12, *settings, len(words), len(words), 0, 99, -1)
    model += b"".join(word.encode() + struct.pack("<xqb", 1, 0) for word in words)
    model += struct.pack("<?2q", False, *matrix.shape) + matrix.tobytes()
    expected = [matrix[0]]
    for index, word in enumerate(words[1:], 1):
        text = f"<{word}>"
        ngrams = [text[i : i + n] for n in range(max(min_length, 1), max_length + 1) for i in range(len(text) - n + 1)]
        rows = [len(words) + hash_ngram(ngram) % bucket_count for ngram in ngrams if ngram not in ("<", ">")]
        expected.append(matrix[[index, *rows]].mean(0))
    (tmp_path / "model.bin.gz").write_bytes(gzip.compress(model))
    for limit in (None, 3):
        vectors = sp.WordVectors.load(tmp_path / "model.bin.gz", limit=limit)
        assert vectors.words == words[:limit]
        np.testing.assert_allclose(vectors.table, expected[:limit], atol=1e-6)
    (tmp_path / "cut.bin").write_bytes(model[:150])
    with pytest.raises(sp.InputError, match="truncated"):
        sp.WordVectors.load(tmp_path / "cut.bin")
