"""Benchmark the alignment search against pyvene on CausalGym, with the paper's protocol and identical cells.

    python bench/causalgym.py [--unsampled | --all]

Both run on one thread, and are timed in CPU seconds without loading the model. The cells are every other layer, at the
first and the last slot. pyvene fits each cell separately, at a cost linear in depth, so it is timed on the
middle one of those layers and scaled up, and the scores are compared there. ``--unsampled`` runs it on all six cells,
and ``--all`` runs both on every cell of the model, which takes pyvene about half an hour.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import torch
from common import DATA, PEERS, check_available, run_peer_script, time_cpu

import shapeprobe as sp
from shapeprobe.interventions.tokenised_pairs import TokenisedPairs
from shapeprobe.studies.causalgym.tasks import TEST_PAIRS, TRAIN_PAIRS, read_tasks

PYTHIA, TEMPLATES = "EleutherAI/pythia-70m", DATA / "causalgym" / "syntaxgym.json"
# One from each family. The search's settings were chosen on agr_sv_num_pp and filler_gap_obj.
TASKS = ("agr_gender", "npi_ever_subj-relc", "garden_npz_v-trans", "gss_subord", "cleft")


def compare_task(model, name, task, all_cells, sampled):
    pairs = task.sample_pairs(model.body.tokenizer.bos_token, seed=0)
    layers, slots = list(range(0, 6, 1 if all_cells else 2)), list(pairs.slots)
    selected_slots = slots if all_cells else [slots[0], slots[-1]]
    test, sites = range(TRAIN_PAIRS, TRAIN_PAIRS + TEST_PAIRS), [f"block{layer}" for layer in layers]
    search = partial(
        sp.align_pairs, model, pairs, test=test, sites=sites, slots=selected_slots, methods="das", control=False
    )
    (seconds, result), tokenised = time_cpu(search), TokenisedPairs.from_pairs(model, pairs)
    compared = [layers[len(layers) // 2]] if sampled else layers
    job = {
        "model": PYTHIA,
        "ids": [tokens.ids for tokens in tokenised.runner.loader.tokens],
        "positions": tokenised.positions[:, [slots.index(slot) for slot in selected_slots]].tolist(),
        "answers": tokenised.answers.tolist(),
        "train": TRAIN_PAIRS,
        "layers": compared,
    }
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "job.json").write_text(json.dumps(job))
        peer = run_peer_script(path, script="causalgym_peer.py")
    score = result.table.groupby("site")["effect"].max()[[f"block{layer}" for layer in compared]].mean()
    peer_score = float(torch.tensor(peer["effects"]).amax(1).mean())
    peer_seconds = peer["once"] + peer["cells"] * len(layers) / len(compared)
    note = (
        f"; scores at layer {compared[0]}, and pyvene's time scaled from it; ours on all {result.scores()['das']:.2f}"
    )
    print(
        f"{name}: score {score:.2f} in {seconds:.1f} s; pyvene {peer_score:.2f} in {peer_seconds:.1f} s;"
        f" {peer_seconds / seconds:.0f}×"
        f"{note * sampled}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--unsampled", action="store_true", help="run pyvene on all six cells")
    parser.add_argument("--all", action="store_true", help="run both on every layer and slot")
    options = parser.parse_args()
    torch.set_num_threads(1)
    pythia, tasks = sp.load(PYTHIA), read_tasks(TEMPLATES)
    pythia.body.module.eval()  # loads the weights, which is not timed
    for name in TASKS:
        compare_task(pythia, name, tasks[name], options.all, sampled=not (options.all or options.unsampled))


if __name__ == "__main__" and check_available(TEMPLATES) and check_available(PEERS):
    main()
