"""Benchmark against smds on GPT-2's number tokens, with true and shuffled labels. Timings exclude imports.

With a file as its argument, this script is the peer's side, and runs in the peers' environment.
"""

import json
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np


def run_smds(path):
    from smds.pipeline.discovery_pipeline import discover_manifolds

    data, results = np.load(path), {}
    for name in ("true", "shuffled"):
        started = time.perf_counter(), time.process_time()
        with redirect_stdout(sys.stderr):
            # One process, like ours. Its figures and files are disabled, which favours the peer.
            table, _ = discover_manifolds(
                data["x"].astype(float), data[name], n_jobs=1, save_results=False, create_png_visualization=False
            )
        results[name] = [table["shape"].iloc[0], time.perf_counter() - started[0], time.process_time() - started[1]]
    print(json.dumps(results))


def main():
    from common import PEERS, check_available, print_comparison, run_peer_script, time_call, time_cpu
    from geometry_cases import load_numbers

    import shapeprobe as sp

    if not check_available(PEERS):
        return
    sites, table = load_numbers()
    true_labels = table["number"].to_numpy(float)
    labels = {"true": true_labels, "shuffled": np.random.default_rng(0).permutation(true_labels)}
    with tempfile.TemporaryDirectory() as directory:
        np.savez(path := Path(directory, "numbers.npz"), x=sites["embed"], **labels)
        peer_results = run_peer_script(path, script=Path(__file__).name)
    for name, values in labels.items():

        def explain(values=values):
            return sp.explain({"embed": sites["embed"]}, {"number": values}, n_jobs=1)[0].geometry

        seconds, geometry = time_call(explain, 3)
        cpu, (shape, wall, peer_cpu) = time_cpu(explain)[0], peer_results[name]
        note = f"CPU {cpu:.2f} s against {peer_cpu:.1f} s; {geometry and geometry.kind} against {shape}"
        print_comparison(f"all of explain, {name} labels", seconds, "smds", wall, note)


if __name__ == "__main__":
    run_smds(sys.argv[1]) if sys.argv[1:] else main()
