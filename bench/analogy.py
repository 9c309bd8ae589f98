"""Benchmark vector loading and analogy scoring against gensim, and peak memory with a million words."""

import json
import os
import resource
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from common import PYTHON, ROOT, print_comparison, run_python, time_call

# Imported eagerly, so that the timings exclude imports.
from shapeprobe import WordVectors, score_analogies

GENSIM = Path(os.environ.get("SHAPEPROBE_GENSIM", ROOT / ".venv-gensim")) / PYTHON


def make_vectors(word_count, width):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((word_count, width), np.float32)
    table[450:900] = table[:450] + rng.standard_normal(width, np.float32) + 2.2 * table[450:900]
    return [f"w{i}" for i in range(word_count)], table


def make_questions(count):
    """Return ``count`` questions structured like the word2vec set: pairs of pairs within sections of 30."""
    questions = [
        [f"w{i}", f"w{i + 450}", f"w{j}", f"w{j + 450}"]
        for i in range(450)
        for j in range(i - i % 30, i - i % 30 + 30)
        if i != j
    ]
    return questions[:count]


def write_vector_files(directory, names, table):
    """Write the first 20,000 words as word2vec text, and all words as word2vec binary."""
    text, binary = directory / "vectors.vec", directory / "vectors.bin"
    lines = [" ".join([name, *map("{:.5f}".format, table[row].tolist())]) for row, name in enumerate(names[:20_000])]
    text.write_text("\n".join([f"{len(lines)} {table.shape[1]}", *lines, ""]))
    rows = [f"{name} ".encode() + row.tobytes() for name, row in zip(names, table, strict=True)]
    binary.write_bytes(b"\n".join([b"%d %d" % table.shape, *rows, b""]))
    return text, binary


def main():
    names, table = make_vectors(100_000, 300)
    with tempfile.TemporaryDirectory() as directory:
        path, files = Path(directory) / "questions.txt", write_vector_files(Path(directory), names, table)
        path.write_text("\n".join([": all", *map(" ".join, make_questions(2000))]))
        peer = json.loads(run_python(Path(__file__).with_name("gensim_peer.py"), path, *files, python=GENSIM).stdout)
        for file in files:
            seconds, loaded = time_call(partial(WordVectors.load, file))
            print_comparison(
                f"Reading {len(loaded.words):,} × 300 from {file.name}",
                seconds,
                "gensim",
                peer["load_seconds"][str(file)],
            )
        seconds, scores = time_call(lambda: score_analogies(loaded, path))
    accuracies = f"accuracy {scores['accuracy_excluding_inputs']:.4f} against {peer['accuracy']:.4f}"
    print_comparison("2,000 questions, 100,000 × 300", seconds, "gensim", peer["score_seconds"], accuracies)
    large_vectors = WordVectors(*make_vectors(1_000_000, 300))
    initial_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds, scores = time_call(lambda: score_analogies(large_vectors, {"all": make_questions(20_000)}))
    memory_growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_peak) / 1024
    print(
        f"{scores['questions']:,} questions, 1,000,000 × 300: {seconds:.1f} s; peak memory grew by {memory_growth:.0f}"
        " MB"
        " beside the 1,200 MB table"
    )


if __name__ == "__main__":
    main()
