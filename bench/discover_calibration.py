"""Measure the detection rate of ``discover`` for planted variables, and its false-positive rate on matched noise."""

import argparse
from collections import Counter

import numpy as np
import torch
from common import MINILM, PUZZLE, check_available, load_sentences
from ground import BACKGROUNDS, TASKS, compute_component_stds, load_background
from sklearn.metrics import roc_auc_score

import shapeprobe as sp
from shapeprobe.discovery.search.density_minima import find_density_minima, score_minimum

ROWS, COMPONENT = 3000, 30
CODES = {"two even levels": [0.5, 0.5], "two levels, 80:20": [0.8, 0.2], "three levels": [0.3, 0.4, 0.3]}


def plant_levels(name, probabilities, rng, rows=ROWS, component=COMPONENT):
    """Plant a discrete variable along a random direction, with the standard deviation of PC ``component``."""
    x, level = load_background(name)[:rows], rng.choice(len(probabilities), rows, p=probabilities)
    direction = rng.standard_normal(x.shape[1])
    strength = compute_component_stds(name)[component - 1] / np.linalg.norm(direction)
    return x + np.outer((level - level.mean()) / level.std(), strength * direction).astype(np.float32), level


def is_found(discovery, x, level):
    """Return whether a variable of ``discovery`` has a correlation above 0.85 with the planted ``level``."""
    return any(abs(np.corrcoef(column, level)[0, 1]) > 0.85 for column in discovery.columns(x).to_numpy().T)


def measure_clarities(name, rng):
    """Yield the clarity of each direction found in 1,000 rows, its lower bound, and its clarity on 2,000 others."""
    x = plant_levels(name, CODES["two even levels"], rng)[0][rng.permutation(ROWS)]
    for variable in sp.discover(x[:1000]).variables:
        if variable.kind == "direction":
            values = variable.reader.coordinates(x[1000:])[:, 0]
            selection_values, test_values = ((values - values.mean()) / values.std()).chunk(2)
            depths = [
                score_minimum(v, test_values, torch.arange(len(test_values)))
                for v in find_density_minima(selection_values[None])[0]
            ]
            yield variable.clarity, variable.least_clarity, max((depth.clarity for depth in depths), default=0)


def generate_nulls(name, rng):
    """Yield named null data sets with the covariance of the background ``name``."""
    x = np.array(load_background(name)[:ROWS])
    x -= x.mean(0)

    def sample_normal(rows):
        return rng.standard_normal((rows, len(x)), np.float32) @ x / len(x) ** 0.5

    _, singular_values, axes = np.linalg.svd(x[:1000], full_matrices=False)
    frequencies = 1 / np.arange(1, 301)
    tokens = rng.choice(len(frequencies), ROWS, p=frequencies / frequencies.sum())
    yield "normal", sample_normal(ROWS)
    yield "heavy-tailed rows", sample_normal(ROWS) / np.sqrt(rng.chisquare(3, (ROWS, 1)))
    yield "heavy-tailed components", (rng.standard_t(3, (ROWS, len(singular_values))) * singular_values) @ axes
    yield "ten outliers", sample_normal(ROWS) + 100 * sample_normal(1) * (np.arange(ROWS) < 10)[:, None]
    yield "copies of 300 rows", sample_normal(len(frequencies))[tokens]
    yield "300 tokens", sample_normal(len(frequencies))[tokens] + 0.3 * sample_normal(ROWS)


def evaluate_puzzle():
    """Print each feature's AUROC under its best variable: on all rows, and on the last 1,500 with five seeds."""
    table = load_sentences()
    x = sp.capture(MINILM, table.pop("text"), head=PUZZLE / "model.pt", sites="h2").tensor("h2")
    for rows, seed in [(len(x), 0), *((1500, seed) for seed in range(5))]:
        values = sp.discover(x[-rows:], seed=seed).coordinates(x[-rows:]).T
        aurocs = {name: max(abs(roc_auc_score(y[-rows:], v) - 0.5) for v in values) + 0.5 for name, y in table.items()}
        print(f"the puzzle, {rows:,} rows:", ", ".join(f"{name} {area:.3f}" for name, area in aurocs.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["planted", "few", "noise", "clarity", "puzzle"])
    parser.add_argument("--seed", type=int, default=201)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    rng, hits, runs = np.random.default_rng(arguments.seed), Counter(), Counter()
    for name in [*BACKGROUNDS] * arguments.repeats:
        cases = [(kind, ROWS, COMPONENT) for kind in CODES if "planted" in arguments.parts]
        cases += [("two even levels", *size) for size in ((1000, 30), (500, 10)) if "few" in arguments.parts]
        outcomes = {}
        for kind, rows, component in cases:
            x, level = plant_levels(name, CODES[kind], rng, rows, component)
            outcomes[f"{kind}, {rows:,} rows, component {component}"] = is_found(sp.discover(x), x, level)
        for kind, x in generate_nulls(name, rng) if "noise" in arguments.parts and BACKGROUNDS[name][4] < 1000 else ():
            discovery = sp.discover(x)
            outcomes[f"anything in noise: {kind}"] = bool(discovery.variables or discovery.structures)
        runs.update(outcomes.keys())
        hits.update(kind for kind in outcomes if outcomes[kind])
        print(name, "".join("+-"[not outcome] for outcome in outcomes.values()), flush=True)
    for kind in runs:
        print(f"{kind}: {hits[kind]} of {runs[kind]}")
    if "clarity" in arguments.parts:
        rng = np.random.default_rng(arguments.seed)
        reported, lower_bounds, held_out = np.array(
            [row for name in [*BACKGROUNDS] * arguments.repeats for row in measure_clarities(name, rng)]
        ).T
        print(
            f"clarity of {len(reported)} variables: mean {reported.mean():.3f}, and {held_out.mean():.3f} on fresh"
            " rows;"
            f" {(held_out < lower_bounds).sum()} fall below their lower bound"
        )
    if "puzzle" in arguments.parts and check_available(PUZZLE):
        evaluate_puzzle()


if __name__ == "__main__" and check_available(TASKS):
    main()
