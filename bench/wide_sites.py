"""Explaining 32 sites of 2,000 × 4,096, against a tuned scikit-learn probe on eight of them."""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from common import check_available, time_call
from ground import TASKS, compute_component_stds, load_background
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import shapeprobe as sp

ROWS, SITES, PEER_SITES = 2000, 32, 8


def build_site(index, signal):
    """Return real activations plus ``signal``, whose strength grows linearly with the site ``index``."""
    name, rng = ("distilbert-wide", "pythia-wide")[index % 2], np.random.default_rng(index)
    x = load_background(name)[np.sort(rng.permutation(3000)[:ROWS])]
    direction = rng.standard_normal(x.shape[1]) / x.shape[1] ** 0.5
    return (x + np.outer(signal, direction) * compute_component_stds(name)[49] * index / SITES).astype(np.float32)


def measure_process(*arguments):
    """Return the seconds and the peak gigabytes of a process and its workers, counting shared pages once."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                peak = max(peak, sum(p.memory_full_info().pss for p in (process, *process.children(recursive=True))))
            except psutil.Error:  # a worker has just ended
                continue
            time.sleep(0.5)
    assert process.returncode == 0
    return time.perf_counter() - started, peak / 1e9


def main():
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=ROWS)
    signal = 2 * y - 1 + 0.7 * rng.standard_normal(ROWS)
    with tempfile.TemporaryDirectory() as directory:
        store, labels = Path(directory) / "store", Path(directory) / "labels.csv"
        sp.Activations({f"site{index}": build_site(index, signal) for index in range(SITES)}).save(store)
        pd.DataFrame({"y": y}).to_csv(labels, index=False)
        call = "import sys, shapeprobe as sp; sp.explain(*sys.argv[1:])"
        for name, arguments in (
            ("shapeprobe explain", ["-m", "shapeprobe", "explain", store, "--labels", labels]),
            ("sp.explain", ["-c", call, store, labels]),
        ):
            seconds, gigabytes = measure_process(*arguments)
            print(f"{name}, {SITES} sites, imports included: {seconds:.1f} s, {gigabytes:.2f} GB", flush=True)
    warnings.simplefilter("ignore")
    peer = make_pipeline(StandardScaler(), LogisticRegressionCV(max_iter=1000, scoring="accuracy"))
    sites = [build_site(index, signal) for index in np.linspace(0, SITES - 1, PEER_SITES).round().astype(int)]
    print(
        f"LogisticRegressionCV, {PEER_SITES} sites: {sum(time_call(lambda x=x: peer.fit(x, y))[0] for x in sites):.1f}"
        " s"
    )


if __name__ == "__main__" and check_available(TASKS):
    main()
