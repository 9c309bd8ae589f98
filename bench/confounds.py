"""Measure how often probes that read a planted confound are flagged, and valid probes are not.

Published texts get a random prefix and a random final punctuation mark, and have a natural length. Each case samples
rows so that one of the three agrees with the published label on 60% to 100% of them. The ground truth is the probe's
balanced accuracy on other rows, where that agreement is reversed.
"""

import argparse
from functools import cache

import numpy as np
import pandas as pd
from common import MINILM, ROOT, check_available
from ground import TASKS

import shapeprobe as sp

MODELS = {"distilbert/distilgpt2": "last", "EleutherAI/pythia-70m": "last", MINILM: "mean"}
TASK_FILES = ["92_glue_sst2.csv", "5_hist_fig_ismale.csv", "126_art_type_book.csv"]
SITES = ["block0", "block3"]
AGREEMENTS = [0.6, 0.7, 0.8, 0.9, 0.95, 1.0]
POOL_SIZE, REVERSED_SIZE = 3200, 500


@cache
def load_texts(task_file):
    """Return the task's texts with both planted variables, and each row's label and three confound values."""
    table = pd.read_csv(TASKS / task_file).dropna().drop_duplicates("prompt").sample(frac=1, random_state=0)[:POOL_SIZE]
    prefix, ending = np.random.default_rng(0).integers(2, size=(2, len(table)))
    texts = (
        np.array(["Sports: ", "Business: "])[prefix] + table["prompt"].str.rstrip(" .!?") + np.array([".", "!"])[ending]
    )
    label = pd.factorize(table["target"], sort=True)[0]
    is_long = (table["prompt_len"].rank(method="first") > len(table) / 2).astype(int)
    return pd.DataFrame(
        {"text": texts, "label": label, "prefix": prefix, "ending": ending, "length": is_long}
    ).reset_index(drop=True)


@cache
def capture_texts(model, task_file):
    store = ROOT / "out" / "ground" / f"confounds-{model.split('/')[1]}-{task_file[:-4]}"
    if not store.exists():
        store.parent.mkdir(parents=True, exist_ok=True)
        sp.capture(model, load_texts(task_file)["text"], sites=SITES, pool=MODELS[model], out=store)
    activations = sp.Activations.open(store)
    return {site: activations[site] for site in SITES}, activations.token_statistics


def sample_rows(table, confound, agreement, row_count, generator):
    """Sample class-balanced rows, of which the fraction ``agreement`` have ``confound`` equal to the label."""
    cells = [
        (
            table.index[(table["label"] == label) & (table[confound] == value)],
            agreement if label == value else 1 - agreement,
        )
        for label in (0, 1)
        for value in (0, 1)
    ]
    class_size = min(row_count / 2, *(len(rows) / fraction for rows, fraction in cells if fraction))
    return generator.permutation(
        np.concatenate([generator.choice(rows, int(class_size * fraction), replace=False) for rows, fraction in cells])
    )


def run_case(generator):
    model, task_file, site, agreement = (
        generator.choice(options).item() for options in (list(MODELS), TASK_FILES, SITES, AGREEMENTS)
    )
    confound, has_column = generator.choice(["prefix", "ending", "length"]).item(), bool(generator.integers(2))
    table, (arrays, statistics) = load_texts(task_file), capture_texts(model, task_file)
    rows = sample_rows(table, confound, agreement, generator.choice([400, 800]), generator)
    reversed_rows = sample_rows(table.drop(rows), confound, 1 - agreement, REVERSED_SIZE, generator)
    activations = sp.Activations({site: arrays[site][rows]}, token_statistics=statistics[rows])
    labels = table.loc[rows, ["label", *[confound] * has_column]].reset_index(drop=True)
    finding = sp.explain(activations, labels, concepts="label", seed=int(generator.integers(1000)), n_jobs=1)[0]
    predicted = finding.reader.predict(arrays[site][reversed_rows]).numpy()
    confounds = finding.evidence.confounds
    is_builtin = confound == "length" or (confound == "ending" and MODELS[model] == "last")
    return {
        "model": model,
        "task": task_file,
        "site": site,
        "confound": confound,
        "agreement": agreement,
        "row_count": len(rows),
        "candidate": "column" if has_column else "built-in" if is_builtin else "withheld",
        "shape": finding.shape,
        "accuracy": finding.accuracy,
        "reversed_accuracy": (predicted == table.loc[reversed_rows, "label"]).mean(),
        "marked": bool(finding.confounded_by),
        "determined": bool(confounds and confounds.determined_by),
    }


def print_summary(cases):
    detected = cases[cases["shape"] != "absent"]
    # A probe is robust if it retains half of its accuracy above chance.
    is_robust = detected["reversed_accuracy"] - 0.5 >= (detected["accuracy"] - 0.5) / 2
    outcome = np.select(
        [detected["reversed_accuracy"] <= 0.5, is_robust], ["falls to chance", "holds up"], "in between"
    )
    agreement = np.where(detected["agreement"] == 1, "100%", "60% to 95%")
    print(f"{len(detected)} of {len(cases)} cases are found. Named: marked, or said to be determined by a column.")
    grouped = detected.assign(named=detected["marked"] | detected["determined"]).groupby(
        [outcome, "candidate", agreement]
    )
    print(grouped.agg(cases=("marked", "size"), marked=("marked", "sum"), named=("named", "sum")).to_string())


if __name__ == "__main__" and check_available(TASKS):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=240)
    parser.add_argument("--csv", help="A file for every case.")
    arguments = parser.parse_args()
    cases = pd.DataFrame([run_case(np.random.default_rng([arguments.seed, case])) for case in range(arguments.cases)])
    if arguments.csv:
        cases.to_csv(arguments.csv)
    print_summary(cases)
