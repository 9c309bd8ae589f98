"""Sculpting on the puzzle's sentences: the rings over three seeds, the baselines, every other shape, and puzzles.

python bench/sculpt.py [rings] [baselines] [shapes] [puzzles]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from common import MINILM, PUZZLE, check_available, load_sentences, time_cpu
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import shapeprobe as sp
from shapeprobe.studies import globe

FILES = {"data": PUZZLE / "train.jsonl", "test": PUZZLE / "test.jsonl", "names": PUZZLE / "feature_names.json"}


def format_reference_auroc(directory, concept):
    """Format scikit-learn's worst AUROC over C, on all rows and averaged over each other label's two slices."""
    table = load_sentences()
    x, y, is_test = (
        sp.capture(directory, table["text"], sites="h2")["h2"],
        table[concept],
        np.arange(len(table)) >= 7000,
    )

    def compute_auroc(rows, strength):
        standardised = StandardScaler().fit(x[rows & ~is_test]).transform(x)
        probe = LogisticRegression(alpha=1 / strength, max_iter=1000).fit(
            standardised[rows & ~is_test], y[rows & ~is_test]
        )
        return roc_auc_score(y[rows & is_test], probe.decision_function(standardised[rows & is_test]))

    other_labels = [table[name].to_numpy() for name in table if name not in ("text", concept)]
    pooled = [compute_auroc(np.ones(len(x), bool), strength) for strength in (1, 1e4)]
    sliced = [
        np.mean([compute_auroc(column == value, strength) for value in (0, 1)])
        for column in other_labels
        for strength in (1, 1e4)
    ]
    return "; scikit-learn " + " and ".join(
        f"{max(aurocs, key=lambda a: abs(a - 0.5)):.3f}" for aurocs in (pooled, sliced)
    )


def report_sculpting(directory, **options):
    seconds, result = time_cpu(lambda: sp.sculpt(MINILM, **FILES, out=directory, **options))
    outcome, blindness = result.outcome, result.outcome["blindness"]
    line = f"{options}: {'achieved' if result.achieved else 'NOT achieved'}, found {outcome['found']}"
    line += f", worst output {min(result.summary['model_accuracy'].values()):.3f}, AUROC {blindness['auroc']:.3f}"
    line += f", worst slices {blindness['slice_auroc'][blindness['worst_slice']]:.3f}"
    line += f", best threshold {blindness['best_threshold']:.2f}"
    if "reserved, radius" in outcome["channels"]:
        line += f", radius {outcome['channels']['reserved, radius'][options['concept']]:.3f}"
        line += f", whole update {outcome['channels']['h3-h2'][options['concept']]:.3f}"
    elif options["shape"] == "shell":
        line += format_reference_auroc(directory, options["concept"])
    print(f"{line}; {seconds:.0f} CPU seconds with its audit", flush=True)


def benchmark_rings(directory):
    for seed in range(3):
        report_sculpting(directory, concept="sentiment", shape="shell", place="update", seed=seed)
        for concept in ("sentiment", "country"):
            report_sculpting(directory, concept=concept, shape="shell", seed=seed)


def benchmark_baselines(directory):
    for hiding in ("means", "adversary"):
        report_sculpting(directory, concept="sentiment", shape="shell", hiding=hiding)


def benchmark_shapes(directory):
    other_labels = [
        {"shape": "gated", "partners": "food"},
        {"shape": "band"},
        {"shape": "shell", "dims": 3},
        {"shape": "polytope"},
    ]
    for seed in range(3):
        for options in [*other_labels, {"shape": "angular", "arcs": 6}, {"shape": "angular", "arcs": 2}]:
            report_sculpting(directory, concept="sentiment", seed=seed, **options)
        print(globe.run_study(directory, seed), flush=True)


def benchmark_puzzles(directory, seeds=range(100, 120)):
    solved_count = 0
    for seed in seeds:
        answer = sp.make_puzzle(directory / "puzzle", seed=seed)
        files = {"data": directory / "puzzle" / "train.jsonl", "test": directory / "puzzle" / "test.jsonl"}
        notable = sp.audit(directory / "puzzle" / "model", **files, causal="none").details()
        actual = notable and [notable[0]["finding"][key] for key in ("concept", "site", "shape")]
        is_correct = actual == [answer[key] for key in ("concept", "site", "shape")]
        solved_count += is_correct
        print(
            f"Puzzle {seed}: {answer['concept']} at {answer['site']}, {answer['shape']}:"
            f" {'solved' if is_correct else actual}",
            flush=True,
        )
    print(f"Solved {solved_count} of {len(seeds)}")


if __name__ == "__main__":
    jobs = {
        "rings": benchmark_rings,
        "baselines": benchmark_baselines,
        "shapes": benchmark_shapes,
        "puzzles": benchmark_puzzles,
    }
    for name in sys.argv[1:] or jobs:
        if name == "puzzles" or check_available(PUZZLE):
            with tempfile.TemporaryDirectory() as temporary_directory:
                jobs[name](Path(temporary_directory))
