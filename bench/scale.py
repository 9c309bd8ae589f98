"""Scanning stores of 0.8 and 8 GB, and the Othello engine."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import run_python, time_call

from shapeprobe.data.store.writer import StoreLayout, StoreWriter
from shapeprobe.studies.othello.engine import generate_random_games

ROWS, WIDTH, SITES = (100_000, 1_000_000), 1024, 2
# The child's peak resident memory; getrusage would also count this process's from before the fork.
SCAN = (
    "import atexit, sys; from shapeprobe.cli.app import main; atexit.register(lambda:"
    " print(open('/proc/self/status').read(), file=sys.stderr)); main()"
)


def write_store(directory, rows):
    layout = StoreLayout(
        dict.fromkeys(map(str, range(SITES)), WIDTH), list(map(str, range(SITES))), np.arange(1, rows + 1), {}, "scale"
    )
    generator, labels = torch.Generator().manual_seed(0), []
    with StoreWriter(directory / "store", layout, lambda: None) as writer:
        for part in writer.list_pending_parts():
            x = torch.randn(len(layout.get_row_range(part)), WIDTH, generator=generator)
            labels.append(x[:, :64].unflatten(1, (2, 32)).sum(-1) + 2 * torch.randn(len(x), 2, generator=generator) > 0)
            writer.write(part, {site: x.roll(int(site), 1).numpy() for site in layout.widths})
    pd.DataFrame(torch.cat(labels).int().numpy(), columns=["a", "b"]).to_csv(directory / "labels.csv", index=False)


def measure_scan(directory, *options):
    command = ["scan", directory / "store", "--labels", directory / "labels.csv", "--json", *options]
    seconds, process = time_call(lambda: run_python("-c", SCAN, *command))
    peak = next(int(line.split()[1]) for line in process.stderr.splitlines() if line.startswith("VmHWM"))
    scores = [round(cell["linear_accuracy"], 4) for cell in json.loads(process.stdout)["findings"]]
    return f"{seconds:.0f} s, peak {peak / 1e6:.2f} GB resident, linear scores {scores}"


def benchmark_stores():
    for rows in ROWS:
        with tempfile.TemporaryDirectory() as name:
            write_store(Path(name), rows)
            print(f"Scan of {rows * WIDTH * SITES * 4 / 1e9:.1f} GB: {measure_scan(Path(name))}", flush=True)
            if rows == ROWS[0]:
                print(f"  the same in memory: {measure_scan(Path(name), '--memory', '16')}", flush=True)


if __name__ == "__main__":
    print(f"Othello: {100_000 / time_call(lambda: generate_random_games(100_000, 0))[0]:,.0f} games a second")
    benchmark_stores()
