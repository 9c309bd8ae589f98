"""Recover the Othello board without labels: ``discover`` against PCA, FastICA and a sparse autoencoder.

For each of the 128 facts "this square is mine" and "is theirs", one feature and one threshold are selected on one
set of held-out games and scored by F1 on another.
"""

import argparse
import json
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
from common import PEERS, time_call
from sklearn.decomposition import PCA, FastICA

import shapeprobe as sp
from shapeprobe.studies.othello.boards import BoardPositions
from shapeprobe.studies.othello.checkpoint import load_gpt
from shapeprobe.studies.othello.engine import generate_random_games
from shapeprobe.studies.othello.unlabelled import GAME_COUNT, build_square_labels, score_best_features

SITE = "block5"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--times", type=float, default=10, help="The autoencoder's time, as a multiple of discover's.")
    arguments, model = parser.parse_args(), load_gpt()[0]
    train, *held_out = (
        BoardPositions(generate_random_games(count, [arguments.seed, part]))
        for part, count in enumerate((GAME_COUNT, 200, 200))
    )
    activations, *rows = (
        sp.capture(model, subset.sequences, sites=SITE, pool="tokens", cache=False) for subset in (train, *held_out)
    )
    x, rows, labels = (
        activations[SITE],
        [subset[SITE] for subset in rows],
        [build_square_labels(subset) for subset in held_out],
    )

    def print_scores(name, seconds, features):
        scores = score_best_features(features[0], labels[0], features[1], labels[1])[0]
        count, accurate_count = features[0].shape[1], int((scores > 0.9).sum())
        print(
            f"{name}: {count} features, {seconds:.1f} s, mean F1 {scores.mean():.3f}, {accurate_count} above 0.9",
            flush=True,
        )

    print(f"{len(x):,} positions")
    seconds, discovery = time_call(lambda: sp.discover(activations, seed=arguments.seed))
    print_scores("discover", seconds, [discovery.coordinates(subset) for subset in rows])
    print(f"  {discovery.searches[0]}")
    warnings.simplefilter("ignore")
    for name, peer in (
        ("Principal components", PCA()),
        ("FastICA", FastICA(max_iter=100, random_state=arguments.seed)),
    ):
        print_scores(name, time_call(lambda peer=peer: peer.fit(x))[0], [peer.transform(subset) for subset in rows])
    ridge = time_call(lambda: sp.RidgeProbe(alpha=1.0).fit(x, build_square_labels(train).astype(np.float32)))
    print_scores("Ridge probes, given the labels", ridge[0], [ridge[1].predict(subset) for subset in rows])
    with tempfile.TemporaryDirectory() as directory:
        task = Path(directory) / "task.pt"
        torch.save({"x": torch.tensor(x), "rows": torch.tensor(rows[0]), "facts": torch.tensor(labels[0])}, task)
        command = [PEERS, Path(__file__).with_name("discover_peer.py"), task, str(arguments.times * seconds)]
        peer_result = json.loads(
            subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1]
        )
        print(
            f"  SAELens tried {peer_result['tried']}, and trained {peer_result['chosen']} for {peer_result['steps']:,}"
            " steps"
        )
        fitted = torch.load(task, weights_only=True)
    preactivations = [torch.tensor(subset) @ fitted["weight"] + fitted["bias"] for subset in rows]
    top_k_features = [
        subset.where(subset >= subset.topk(peer_result["chosen"]["k"]).values[:, -1:], 0).relu()
        for subset in preactivations
    ]
    print_scores("Top-k sparse autoencoder", peer_result["seconds"], [subset.numpy() for subset in top_k_features])
    print_scores("The same, before the top k", peer_result["seconds"], [subset.numpy() for subset in preactivations])


if __name__ == "__main__":
    main()
