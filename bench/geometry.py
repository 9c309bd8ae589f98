"""Measure geometry accuracy on layouts planted in real activations, on shuffled labels, and on open arcs.

Usage: geometry.py [FIRST_SEED] [SEEDS] [CASE ...]
"""

import sys
from collections import Counter
from functools import cache

import numpy as np
import pandas as pd
import torch
from geometry_cases import load_background
from geometry_planted import CASES, make_arc, make_class_arc

from shapeprobe.geometry import LabelColumn, ScaledRows, TermThresholds, fit_geometries

ROWS = 1000
#: Each planted coordinate has the standard deviation of the site's principal component of this rank.
STRENGTHS = (5, 20, 50)
SITES = ("plain", "plain", "heavy-tailed", "wide")


@cache
def load_activations(wide):
    x = load_background()[0]["block2"]
    if wide:
        generator = np.random.default_rng(0)
        x = np.maximum((x - x.mean(0)) @ generator.normal(size=(x.shape[1], 4096)).astype(np.float32), 0)
    return x, np.linalg.svd(x - x.mean(0), compute_uv=False) / len(x) ** 0.5


def build_site(generator, seed, points):
    kind, strength = SITES[seed % len(SITES)], STRENGTHS[seed % len(STRENGTHS)]
    x, component_stds = load_activations(kind == "wide")
    directions = np.linalg.qr(generator.normal(size=(x.shape[1], points.shape[1])))[0].T
    x = x[generator.permutation(len(x))[:ROWS]] + (component_stds[strength - 1] * points).astype(
        "f"
    ) @ directions.astype("f")
    if kind == "heavy-tailed":
        x[generator.random(ROWS) < 0.03] *= 100
    return torch.from_numpy(x), f"{kind}, k={strength}"


def convert_column(values):
    if values.dtype.kind == "f":
        return LabelColumn(torch.tensor(values.to_numpy()))
    codes, names = pd.factorize(values, sort=True)
    return LabelColumn(torch.tensor(codes).double(), tuple(names))


def scale_rows(x, generator):
    return ScaledRows.from_activations(x, torch.from_numpy(generator.permutation(ROWS) < ROWS // 5))


def fit_geometry(rows, labels):
    return fit_geometries(
        rows, {name: convert_column(labels[name]) for name in labels}, ["value"], TermThresholds()
    ).get("value")


def is_correct(geometry, planted):
    if geometry is None or geometry.kind != planted.kind or len(geometry.periods) != len(planted.periods):
        return False
    return np.allclose(sorted(geometry.periods), sorted(planted.periods), rtol=0.02, atol=0)


def main(first_seed=5000, seeds=36, *names):
    correct_counts, case_counts, shuffled, loops = Counter(), Counter(), [], []
    for index, case in enumerate(CASES):
        name = case.__name__.removeprefix("make_")
        if names and name not in names:
            continue
        # Arcs get more runs, to distinguish their error rate from 1%.
        for seed in range(
            int(first_seed), int(first_seed) + int(seeds) * (4 if case in (make_arc, make_class_arc) else 1)
        ):
            generator = np.random.default_rng([seed, index])
            planted = case(generator, ROWS)
            x, description = build_site(generator, seed, planted.points)
            rows = scale_rows(x, generator)
            geometry = fit_geometry(rows, planted.labels)
            if case in (make_arc, make_class_arc):
                loops.append(geometry is not None and geometry.kind == "loop")
            if seed >= int(first_seed) + int(seeds):
                continue
            for key in (name, description.split(", ")[0], description.split(", ")[1], "all"):
                case_counts[key] += 1
                correct_counts[key] += is_correct(geometry, planted)
            if not is_correct(geometry, planted):
                details = f"{planted.labels['value'].nunique()} values, periods {np.round(planted.periods, 2)}"
                print(f"  missed {name}, seed {seed} ({description}; {details}): {geometry and geometry.description}")
            for _ in range(3):
                shuffled.append(fit_geometry(rows, planted.labels.iloc[generator.permutation(ROWS)]) is not None)
    for key in sorted(case_counts):
        print(
            f"{key}: right in {correct_counts[key]} of {case_counts[key]}"
            f" ({correct_counts[key] / case_counts[key]:.1%})"
        )
    print(f"a geometry for {sum(shuffled)} of {len(shuffled)} shuffled labels")
    print(f"a loop for {sum(loops)} of {len(loops)} open arcs")


if __name__ == "__main__":
    main(*sys.argv[1:])
