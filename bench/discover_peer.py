"""SAELens's top-k autoencoder, tuned and trained within a number of seconds. Runs in the peers' environment.

Two fifths of the time go to short runs of each setting. The labels choose among them, which favours the peer.
"""

import json
import sys
import time
from itertools import product

import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.saes.sae import TrainStepInput

BATCH_SIZE, DEAD_FEATURE_STEPS = 512, 200
SETTINGS = [
    {"features": features, "k": k, "whitened": whitened}
    for (features, k), whitened in product(((512, 32), (512, 64), (512, 96), (1024, 64)), (False, True))
]


def train_autoencoder(x, seconds, features, k, whitened):
    """Train for ``seconds``. Return the encoder as an affine map of the raw rows, and the step count."""
    mean = x.mean(0)
    variance, axes = torch.linalg.eigh((x - mean).T.cov())
    scale = axes / variance.sqrt() if whitened else torch.eye(x.shape[1]) / variance.mean().sqrt()
    x, sae = (x - mean) @ scale, TopKTrainingSAE(TopKTrainingSAEConfig(d_in=x.shape[1], d_sae=features, k=k))
    optimiser, inactive_steps = torch.optim.Adam(sae.parameters(), fused=True), torch.zeros(features)
    started, steps = time.perf_counter(), 0
    while (remaining_fraction := 1 - (time.perf_counter() - started) / seconds) > 0:
        optimiser.param_groups[0]["lr"] = 3e-3 * min(1, (steps + 1) / 50, remaining_fraction / 0.4)
        batch = x[torch.randint(len(x), (BATCH_SIZE,))]
        step = sae.training_forward_pass(TrainStepInput(batch, {}, inactive_steps > DEAD_FEATURE_STEPS, steps, False))
        step.loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        inactive_steps, steps = (inactive_steps + 1) * ~step.feature_acts.any(0), steps + 1
    with torch.no_grad():
        lengths = sae.W_dec.norm(dim=1)
        weight = scale @ sae.W_enc * lengths
        return weight, (sae.b_enc - sae.b_dec @ sae.W_enc) * lengths - mean @ weight, steps


def compute_mean_correlation(features, labels):
    """Return the mean over ``labels`` of the highest absolute correlation with a column of ``features``."""
    features, labels = (
        torch.nn.functional.normalize(part - part.mean(0), dim=0) for part in (features, labels.float())
    )
    return round(float((labels.T @ features).abs().amax(1).mean()), 3)


def main(path, seconds):
    torch.manual_seed(0)
    task, started, scores = torch.load(path, weights_only=True), time.perf_counter(), []
    for setting in SETTINGS:
        weight, bias, _ = train_autoencoder(task["x"], 0.4 * seconds / len(SETTINGS), **setting)
        scores.append(compute_mean_correlation(task["rows"] @ weight + bias, task["facts"]))
    best_setting = SETTINGS[scores.index(max(scores))]
    weight, bias, steps = train_autoencoder(task["x"], seconds - (time.perf_counter() - started), **best_setting)
    torch.save({"weight": weight, "bias": bias}, path)
    print(
        json.dumps({"tried": scores, "chosen": best_setting, "steps": steps, "seconds": time.perf_counter() - started})
    )


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
