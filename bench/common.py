"""Shared benchmark helpers: data paths, timing, and result formatting."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

from shapeprobe.data.generated import feature_sentences

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("SHAPEPROBE_DATA", ROOT.parent / "shared" / "data"))
PYTHON = "Scripts/python.exe" if os.name == "nt" else "bin/python"
PEERS = Path(os.environ.get("SHAPEPROBE_PEERS", ROOT / ".venv-peers")) / PYTHON
PUZZLE = DATA / "puzzle"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def load_sentences():
    """Return the puzzle's 8,500 sentences and 8 labels if they are available, or else generated ones."""
    if not PUZZLE.exists():
        return feature_sentences(8500)
    rows = pd.concat(pd.read_json(PUZZLE / f"{part}.jsonl", lines=True) for part in ("train", "test"))
    names = json.loads((PUZZLE / "feature_names.json").read_text())
    return pd.DataFrame(rows["labels"].tolist(), columns=names).assign(text=rows["text"].tolist())


def time_call(job, repeats=1, clock=time.perf_counter):
    """Return the minimum time of ``repeats`` calls of ``job``, and its result."""
    times = []
    for _ in range(repeats):
        started = clock()
        result = job()
        times.append(clock() - started)
    return min(times), result


def time_cpu(job):
    """Return the CPU seconds of one call of ``job``, and its result."""
    return time_call(job, clock=time.process_time)


def run_python(*arguments, python=sys.executable, **environment):
    """Run Python with ``arguments``, and return the completed process. Print its standard error only on failure."""
    command = [python, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    # sculpt exits with 1 when it has run to the end without reaching the shape.
    if process.returncode and "Not achieved:" not in process.stdout:
        print(process.stderr, file=sys.stderr)
        process.check_returncode()
    return process


def time_process(*arguments, **environment):
    return time_call(lambda: run_python(*arguments, **environment))[0]


def run_peer_script(*arguments, script="peers.py"):
    """Run ``script`` in the peers' virtual environment, and parse the last line of its output as JSON."""
    return json.loads(run_python(Path(__file__).with_name(script), *arguments, python=PEERS).stdout.splitlines()[-1])


def print_comparison(job, seconds, peer, peer_seconds, note=""):
    print(
        f"{job}: {seconds:.2f} s; {peer} {peer_seconds:.2f} s; {peer_seconds / seconds:.1f}×{note and '; ' + note}",
        flush=True,
    )


def check_available(path):
    if not path.exists():
        print(f"skipped: {path.name} is not here; see docs/benchmarks.md")
    return path.exists()
