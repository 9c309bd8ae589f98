"""Measure false-positive and detection rates of labels in serially correlated rows.

python bench/serial_correlation.py --seed 5001     # 306 nulls, 72 real concepts and 18 runs of discover
python bench/serial_correlation.py --nulls 36 --concepts 12 --discoveries 0
"""

import argparse
from functools import partial
from multiprocessing import get_context

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter

import shapeprobe as sp

COEFFICIENTS = (0.5, 0.8, 0.9, 0.97, 0.99, 0.999)
WIDTHS, ROW_COUNTS = (8, 32, 128), (500, 1000, 2000, 4000)
TARGET_RATE = 0.01


def simulate_series(coefficient, row_count, width, rng):
    """Return independent stationary AR(1) series of unit variance, ``[row_count, width]``."""
    innovations = rng.standard_normal((row_count, width))
    innovations[1:] *= (1 - coefficient**2) ** 0.5
    return lfilter([1], [1, -coefficient], innovations, axis=0)


def run_explain(case_index, seed, *, is_real):
    """Explain one case. The label is a linear function of the row if ``is_real``, or else an independent series."""
    rng = np.random.default_rng([seed, case_index, is_real])
    coefficient, is_binary = COEFFICIENTS[case_index % 6], case_index // 6 % 2 == 0
    width, row_count = int(rng.choice(WIDTHS)), int(rng.choice(ROW_COUNTS))
    series = simulate_series(coefficient, row_count, width + 1, rng)
    values = series[:, 1:] @ rng.standard_normal(width) if is_real else series[:, 0]
    labels = {"label": values > np.median(values) if is_binary else values}
    finding = sp.explain({"site": series[:, 1:]}, labels, seed=case_index)[0]
    blocks = finding.evidence.serial_blocks
    return {
        "coefficient": coefficient,
        "label": "binary" if is_binary else "numeric",
        "width": width,
        "rows": row_count,
        "gap": blocks.gap if blocks else 0,
        "accuracy": finding.accuracy,
        "shape": finding.shape,
        "found": finding.is_found,
        "geometry": finding.geometry is not None,
    }


def run_discover(case_index, seed):
    """Return the number of variables and structures that ``discover`` reports in pure noise."""
    rng = np.random.default_rng([seed, case_index, 2])
    series = simulate_series(COEFFICIENTS[case_index % 6], 2000, (16, 64, 256)[case_index // 6 % 3], rng)
    discovery = sp.discover(series, seed=case_index)
    return len(discovery) + len(discovery.structures)


def run_cases(run_case, case_count, arguments):
    """Each case has its own seed, so a long run can be continued with ``--first``."""
    with get_context("spawn").Pool(arguments.jobs, torch.set_num_threads, (1,)) as pool:
        return pool.map(partial(run_case, seed=arguments.seed), range(arguments.first, case_count), chunksize=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nulls", type=int, default=306)
    parser.add_argument("--concepts", type=int, default=72)
    parser.add_argument("--discoveries", type=int, default=18)
    parser.add_argument("--first", type=int, default=0, help="the index of the first case")
    parser.add_argument("--jobs", type=int, help="by default one process for each core")
    arguments = parser.parse_args()
    if arguments.nulls:
        nulls = pd.DataFrame(run_cases(partial(run_explain, is_real=False), arguments.nulls, arguments))
        is_false = nulls["found"] | nulls["geometry"]
        print(f"Nulls with a shape or a geometry: {is_false.sum()} of {len(nulls)}; the target is {TARGET_RATE:.0%}")
        print(nulls[is_false].to_string(index=False) * bool(is_false.any()), flush=True)
    if arguments.concepts:
        concepts = pd.DataFrame(run_cases(partial(run_explain, is_real=True), arguments.concepts, arguments))
        print(f"Real concepts found: {concepts['found'].sum()} of {len(concepts)}")
        print(concepts.groupby(["coefficient", "label"])["found"].agg(["sum", "count"]).unstack().to_string())
        is_wrong = concepts["shape"] != "linear"
        print(concepts[is_wrong].to_string(index=False) * bool(is_wrong.any()), flush=True)
    if arguments.discoveries:
        counts = run_cases(run_discover, arguments.discoveries, arguments)
        print(f"discover reports anything in {np.count_nonzero(counts)} of {len(counts)} noise sites")


if __name__ == "__main__":
    main()
