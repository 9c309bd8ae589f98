"""Measure verdict accuracy in real activations, on planted shapes and on null labels.

python bench/real_calibration.py named        # bands, shells and XORs at 500 and 1,000 rows, widths 768 and 4,096
python bench/real_calibration.py strengths    # by rows and strength, with further shapes, and the intervals' coverage
python bench/real_calibration.py plain        # null and linear cases: shuffled labels, entities, duplicates
python bench/real_calibration.py sensitivity  # is a ring found at the strength that an absent verdict claims?
python bench/real_calibration.py tasks        # published tasks: how much is settled, and does it stay?
"""

import argparse
import sys
from itertools import product

import numpy as np
import pandas as pd
import torch
from common import check_available
from ground import BACKGROUNDS, TASKS, TUNING_BACKGROUNDS, compute_component_stds, load_background, load_task
from joblib import Parallel, delayed

import shapeprobe as sp
from shapeprobe.studies.planted import plant_in

HELD_OUT_ROW_COUNT = 2000
NAMED = ["band", "shell-2", "ring", "xor"]
UNNAMED = ["stripes", "checkerboard", "wave"]


def sample_rows(name, rows, rng):
    return load_background(name)[np.sort(rng.permutation(len(load_background(name)))[:rows])][rng.permutation(rows)]


def explain_concept(x, labels, seed):
    torch.set_num_threads(1)
    return sp.explain({"site": x}, labels, concepts="concept", seed=seed)[0]


def run_planted_case(name, code, rows, component, seed):
    """Explain one planted case, and measure the reader's true accuracy on held-out rows of the same site."""
    x = sample_rows(name, rows + HELD_OUT_ROW_COUNT, np.random.default_rng(seed))
    case = plant_in(x, code, spread=compute_component_stds(name)[component - 1], seed=seed)
    finding = explain_concept(
        case.activations[:rows], {key: values[:rows] for key, values in case.labels.items()}, seed
    )
    predicted, expected = finding.reader.predict(case.activations[rows:]).numpy(), case.labels["concept"][rows:]
    if finding.metric == "r2":
        true_accuracy = 1 - np.mean((predicted - expected) ** 2) / expected.var()
    else:
        true_accuracy = np.mean([np.mean(predicted[expected == k] == k) for k in np.unique(expected)])
    return {
        "ground": name,
        "width": x.shape[1],
        "code": code,
        "rows": rows,
        "component": component,
        "planted": case.truth["shape"],
        "found": finding.shape,
        "dims": finding.dims,
        "right": finding.shape == case.truth["shape"],
        "settled": finding.settled,
        "accuracy": finding.accuracy,
        "true": true_accuracy,
        "low": finding.interval[0],
        "high": finding.interval[1],
        "seed": seed,
        "covered": finding.interval[0] <= true_accuracy <= finding.interval[1],
    }


def run_linear_or_null_case(name, code, rows, seed):
    """Explain a linear or null label, with no group column."""
    rng = np.random.default_rng(seed)
    x, positive_fraction = sample_rows(name, rows, rng), rng.choice([0.5, 0.5, 0.3, 0.1])
    entity_indices = np.arange(rows)
    if code.startswith("linear"):
        case = plant_in(
            x,
            code,
            spread=compute_component_stds(name)[rng.choice([4, 19, 49, 99])],
            seed=seed,
            share=positive_fraction,
        )
        x, concept = case.activations, case.labels["concept"]
    else:
        if code != "shuffled":
            entity_indices = rng.integers(rows // rng.choice([12, 20] if code == "entities" else [2, 5]), size=rows)
            # An entity keeps one real row in each of a dozen templates; a near-duplicate is that row plus noise.
            perturbations = {"entities": 0.7 * x[-12:][rng.integers(12, size=rows)], "near-duplicates": 0.15 * x[::-1]}
            x = (
                x[entity_indices]
                + perturbations.get(code, 0)
                + (0.1 * x[rng.permutation(rows)] if code == "entities" else 0)
            )
        kind = rng.choice(["two", "two", "several", "number"])
        values = {
            "two": rng.random(rows) < positive_fraction,
            "several": rng.integers(4, size=rows),
            "number": rng.random(rows),
        }
        concept = values[kind][entity_indices]
    try:
        finding = explain_concept(x, {"concept": concept}, seed)
    except sp.InputError:  # too few entities have a rare class
        return None
    return {
        "ground": name,
        "code": code,
        "rows": rows,
        "seed": seed,
        "found": finding.shape,
        "settled": finding.settled,
    }


def run_sensitivity_case(name, rows, seed):
    """Plant a ring across all features, at the strength that an absent verdict reports as detectable."""
    rng = np.random.default_rng(seed)
    x = sample_rows(name, rows, rng)
    x = (x - x.mean(0)) / x.std(0).clip(1e-6)
    limit = explain_concept(x, {"concept": rng.integers(2, size=rows)}, seed).evidence.sensitivity
    if limit is None or limit.component is None:
        return {"ground": name, "rows": rows, "component": None}
    std = torch.linalg.svdvals(torch.tensor(x))[limit.component - 1] / rows**0.5
    case = plant_in(x, "shell-2", spread=float(std), seed=seed)
    is_found = explain_concept(case.activations, case.labels, seed).is_found
    return {"ground": name, "rows": rows, "component": limit.component, "found": is_found}


def run_published_task(file, site, seed):
    x, table = load_task(file, site)
    subset = np.sort(np.random.default_rng(seed).permutation(len(x))[:1000])
    labels = table["target"].to_numpy()
    first, on_all_rows, reseeded = (
        explain_concept(x[rows], {"concept": labels[rows]}, other)
        for rows, other in ((subset, seed), (slice(None), seed), (subset, seed + 1))
    )
    return {
        "task": file,
        "site": site,
        "shape": first.shape,
        "accuracy": first.accuracy,
        "settled": first.settled,
        "all rows": on_all_rows.shape,
        "another seed": reseeded.shape,
    }


def format_rate(values):
    return f"{values.sum()} of {len(values)} ({values.mean():.1%})"


def expand_grid(names, *others):
    return [(name, *rest) for *rest, name in product(*others, names)]


def evaluate_named_shapes(run, backgrounds, repeats):
    backgrounds = [name for name in backgrounds if load_background(name).shape[1] >= 768]
    table = run(
        run_planted_case,
        [
            (g, code, *size)
            for g, code, size, _ in expand_grid(backgrounds, NAMED, [(500, 20), (1000, 50)], range(repeats))
        ],
    )
    print(table.pivot_table("right", ["width", "ground"], ["rows", "code"]).round(2).to_string())
    for (width, rows), part in table.groupby(["width", "rows"]):
        print(f"Width {width}, {rows} rows: named", format_rate(part["right"]))
    return table


def evaluate_strengths(run, backgrounds, repeats):
    grid = [
        (300, 5),
        (300, 20),
        (500, 50),
        (1000, 20),
        (1000, 100),
        (3000, 50),
        (3000, 100),
        (10_000, 100),
        (10_000, 200),
    ]
    codes = ["band", "shell-2", "xor"]
    cases = [(g, code, *size) for g, code, size, _ in expand_grid(backgrounds, codes, grid, range(repeats))]
    other_codes = ["linear", "triangle", "arcs-6", "dial", "xor-named", "parity", *UNNAMED]
    cases += [(g, code, 1000, 10) for g, code, _ in expand_grid(backgrounds, other_codes, range(repeats))]
    table = run(
        run_planted_case, [case for case in cases if case[2] + HELD_OUT_ROW_COUNT <= len(load_background(case[0]))]
    )
    print(table[table["code"].isin(codes)].groupby(["rows", "component"])["right"].agg(["sum", "size"]).to_string())
    print(pd.crosstab(table["code"], table["found"]).loc[other_codes].to_string())
    return table


def evaluate_linear_and_null(run, backgrounds, repeats):
    codes = [
        "shuffled",
        "shuffled",
        "entities",
        "duplicates",
        "near-duplicates",
        "linear",
        "linear-noisy",
        "linear-number",
    ]
    table = run(
        run_linear_or_null_case,
        [case[:3] for case in expand_grid(backgrounds, codes, [300, 300, 500, 1000, 2000], range(repeats))],
    )
    nulls = table[~table["code"].str.startswith("linear")]
    print(pd.crosstab(table["code"], table["found"]).to_string())
    print("Called non-linear:", format_rate(~table["found"].isin(["absent", "linear"])))
    print("Nulls found at all:", format_rate(nulls["found"] != "absent"))
    print("  and marked as settled:", format_rate((nulls["found"] != "absent") & nulls["settled"]))
    return table


def evaluate_sensitivity(run, backgrounds, repeats):
    table = run(
        run_sensitivity_case, [case[:2] for case in expand_grid(backgrounds, [300, 1000, 2000], range(repeats))]
    )
    print(table.groupby("rows")["component"].agg(["min", "median", "max"]).to_string())
    print("Found at the strength claimed:", format_rate(table.dropna()["found"].astype(bool)))
    return table


def evaluate_tasks(run, backgrounds, repeats):
    table = run(
        run_published_task,
        list(product(sorted(file.name for file in TASKS.glob("*.csv")), ["block1", "block3"])) * repeats,
    )
    detected, settled = table[table["shape"] != "absent"], table[table["settled"]]
    print(table.round(2).to_string(index=False))
    print("Found cells that are settled:", format_rate(detected["settled"]))
    for other in ("all rows", "another seed"):
        print(f"Settled verdicts that stay with {other}:", format_rate(settled["shape"] == settled[other]))
    return table


JOBS = {
    "named": evaluate_named_shapes,
    "strengths": evaluate_strengths,
    "plain": evaluate_linear_and_null,
    "sensitivity": evaluate_sensitivity,
    "tasks": evaluate_tasks,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--ground", action="append", choices=[*BACKGROUNDS, *TUNING_BACKGROUNDS])
    parser.add_argument("--out", help="a CSV file for every case of the last job")
    options = parser.parse_args()
    if not check_available(TASKS):
        return
    rng, backgrounds = np.random.default_rng(options.seed), options.ground or list(BACKGROUNDS)
    for name in backgrounds:
        compute_component_stds(name)

    def run(trial, cases):
        print(f"{len(cases)} cases", file=sys.stderr)
        rows = Parallel(options.processes)(delayed(trial)(*case, int(rng.integers(2**30))) for case in cases)
        return pd.DataFrame([row for row in rows if row])

    for job in options.jobs:
        table = JOBS[job](run, backgrounds, options.repeats)
        if "covered" in table:
            print("Wrong, and marked as settled:", format_rate(~table["right"] & table["settled"]))
            print("Intervals that cover the true accuracy:", format_rate(table["covered"]))
            print(table.groupby("planted")["covered"].agg(["mean", "size"]).round(3).to_string())
        if options.out:
            table.to_csv(options.out, index=False)


if __name__ == "__main__":
    main()
