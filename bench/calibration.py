"""Measure the accuracy of the verdicts of ``explain`` on shapes that are planted with new seeds.

python bench/calibration.py                      # the confusion matrix and interval coverage
python bench/calibration.py --rows-needed        # success by width and rows per unit
python bench/calibration.py --arcs               # how wide a site six and eight arcs are found in
"""

import argparse
from collections import Counter
from functools import partial
from multiprocessing import get_context

import numpy as np
import pandas as pd
import torch

import shapeprobe as sp
from shapeprobe.studies.planted import CODES, plant

LINEAR_OR_NULL_CODES = [code for code in CODES if code == "null" or code.startswith("linear")]
NONLINEAR_CODES = [code for code in CODES if code not in LINEAR_OR_NULL_CODES]
HELD_OUT_ROW_COUNT = 40_000


def run_trial(setting, coverage):
    """Explain one planted case, and measure the reader's true accuracy on held-out rows of the same site."""
    torch.set_num_threads(1)
    rows = setting["rows"]
    case = plant(**setting | {"rows": rows + (max(HELD_OUT_ROW_COUNT, 2 * rows) if coverage else 500)})
    labels = {name: values[:rows] for name, values in case.labels.items()}
    finding = sp.explain({"site": case.activations[:rows]}, labels, concepts="concept", seed=setting["seed"])[0]
    actual = finding.to_dict() | finding.details
    predicted, expected = finding.reader.predict(case.activations[rows:]).numpy(), case.labels["concept"][rows:]
    if finding.metric == "r2":
        true_accuracy = 1 - np.mean((predicted - expected) ** 2) / expected.var()
    else:
        true_accuracy = np.mean([np.mean(predicted[expected == k] == k) for k in np.unique(expected)])
    return setting | {
        "planted": case.truth["shape"],
        "found": finding.shape,
        "found_dims": finding.dims,
        "right": all(actual.get(key) == case.truth[key] for key in ("shape", "dims") if key in case.truth),
        "parts_right": all(actual.get(key) == value for key, value in case.truth.items()),
        "settled": finding.settled,
        "covered": finding.interval[0] <= true_accuracy <= finding.interval[1],
    }


def sample_setting(code, rng):
    """Sample a case with at least 30 rows per unit of width. Wide sites are slow, and are sampled less often."""
    widths, weights = [8, 16, 32, 64, 128, 256, 768], np.array([5, 5, 5, 4, 3, 1.5, 0.6])
    if code.startswith("arcs"):
        widths, weights = widths[:3], weights[:3]
    width = int(rng.choice(widths, p=weights / weights.sum()))
    rows = int(np.clip(width * rng.choice([30, 30, 60, 120, 400]), 500, 50_000 if width in (128, 768) else 16_000))
    return {
        "code": code,
        "width": width,
        "rows": rows,
        "seed": int(rng.integers(2**31)),
        "noise": float(rng.choice([0.01, 0.05, 0.1])),
        "flips": float(rng.choice([0, 0, 0.03])),
        "share": float(rng.choice([0.5, 0.5, 0.35, 0.25])),
    }


def run_trials(settings, processes, coverage=True):
    with get_context("spawn").Pool(processes) as pool:
        return pd.DataFrame(pool.map(partial(run_trial, coverage=coverage), settings, chunksize=1))


def format_rate(values):
    return f"{values.sum()} of {len(values)} ({values.mean():.1%})"


def print_confusion_matrix(table):
    nonlinear, linear_or_null = (
        table[table["code"].isin(NONLINEAR_CODES)],
        table[table["code"].isin(LINEAR_OR_NULL_CODES)],
    )
    print(pd.crosstab(table["planted"], table["found"]).to_string(), end="\n\n")
    print("Right shape and dimension:", format_rate(nonlinear["right"]))
    print("  also with the right count of arcs or faces:", format_rate(nonlinear["parts_right"]))
    print("  wrong, and not marked as too few rows:", format_rate(~nonlinear["right"] & nonlinear["settled"]))
    print("Null and linear cases called non-linear:", format_rate(~linear_or_null["found"].isin(["absent", "linear"])))
    print("Intervals that cover the true accuracy:", format_rate(table["covered"]))
    print(
        table.groupby([table["rows"] < 1500, "planted"])["covered"]
        .agg(["mean", "size"])
        .rename_axis(["cross-validated", "planted"])
        .round(2)
        .to_string()
    )
    print("Cases by width:", dict(sorted(Counter(table["width"]).items())))
    print(table[~table["right"]].drop(columns=["planted", "right", "parts_right", "covered"]).to_string(index=False))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--repeats", type=int, default=10, help="cases of each curved code; plain codes get four times as many"
    )
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rows-needed", action="store_true")
    parser.add_argument("--arcs", action="store_true")
    options = parser.parse_args()
    rng = np.random.default_rng(options.seed)
    if not (options.rows_needed or options.arcs):
        codes = NONLINEAR_CODES * options.repeats + LINEAR_OR_NULL_CODES * 4 * options.repeats
        print_confusion_matrix(run_trials([sample_setting(code, rng) for code in codes], options.processes))
        return
    if options.arcs:
        grid = [(code, width, 30) for code in ("arcs-6", "arcs-8") for width in (64, 128, 256) for _ in range(2)]
    else:
        grid = [(c, w, r) for c in ("band", "shell-2", "xor", "triangle") for w in (16, 64, 256) for r in (4, 8, 16)]
    settings = [{"code": c, "width": w, "rows": w * r, "seed": int(rng.integers(2**31))} for c, w, r in grid]
    table = run_trials(settings, options.processes, coverage=False).assign(per_unit=[r for _, _, r in grid])
    print(table.pivot_table("right", "width", "code" if options.arcs else "per_unit").to_string())
    print("Wrong, and not marked as too few rows:", format_rate(~table["right"] & table["settled"]))


if __name__ == "__main__":
    main()
