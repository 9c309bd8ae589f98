"""Benchmark the puzzle's audit as a complete process, against a script that only encodes the same texts."""

import tempfile

from common import MINILM, PUZZLE, check_available, time_process

ENCODE = f"""
import json
from sentence_transformers import SentenceTransformer
texts = [json.loads(line)["text"] for part in ("train", "test") for line in open({str(PUZZLE)!r} + f"/{{part}}.jsonl")]
SentenceTransformer({MINILM!r}).encode(texts)
"""


def main():
    print(f"--help: {min(time_process('-m', 'shapeprobe', '--help') for _ in range(3)):.2f} s")
    if not check_available(PUZZLE):
        return
    encoding_seconds = time_process("-c", ENCODE)
    print(f"Only encoding: {encoding_seconds:.1f} s")
    files = {"head": "model.pt", "data": "train.jsonl", "test": "test.jsonl", "names": "feature_names.json"}
    with tempfile.TemporaryDirectory() as directory:
        command = ["-m", "shapeprobe", "audit", "--model", MINILM, "--out", directory]
        command += [f"--{option}={PUZZLE / name}" for option, name in files.items()]
        for name, extra in (
            ("First audit", []),
            ("Second audit", []),
            ("Second, without the causal step", ["--causal=none"]),
        ):
            seconds = time_process(*command, *extra, SHAPEPROBE_CACHE=directory)
            print(f"{name}: {seconds:.1f} s, {seconds / encoding_seconds:.2f} of that", flush=True)


if __name__ == "__main__":
    main()
