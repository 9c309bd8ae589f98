"""Benchmark monitors against probelab's probes on high- and low-stakes prompts (McKenzie et al., 2025).

    python bench/monitors.py [fit] [thresholds] [live] [scale] [accuracy]

All but the last run by default: ``accuracy`` captures a million tokens, and is part of ``make quality``.

Times are CPU seconds on one thread. The captures are not timed: they run in bfloat16 on every core, and are cached.
"""

import json
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from common import DATA, PEERS, SMOL, check_available, run_peer_script, run_python, time_cpu
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupShuffleSplit

import shapeprobe as sp
from shapeprobe.solvers.thresholds import compute_rate_interval, interpolate_threshold

STAKES, SITE, SEEDS, LONG_TEXT_COUNT = DATA / "stakes", "block11", (0, 1, 2), 80
TOKEN_COUNTS, THREADS = (100_000, 1_000_000), torch.get_num_threads()


@cache
def load_table(name):
    return pd.read_json(STAKES / f"{name}.jsonl", lines=True)


def is_high_stakes(rows):
    return (rows["labels"] == "high-stakes").to_numpy()


@cache
def load_encoder():
    return sp.load(SMOL, dtype="bfloat16")


def capture_tokens(inputs):
    torch.set_num_threads(THREADS)
    activations = sp.capture(load_encoder(), inputs, sites=SITE, pool="tokens", show_progress=True)
    torch.set_num_threads(1)
    return list(activations.tensor(SITE).split(np.bincount(activations.tokens[:, 0]).tolist()))


def split_rows(rows, seed, test_fraction=0.25):
    return next(GroupShuffleSplit(1, test_size=test_fraction, random_state=seed).split(rows, groups=rows["pair_id"]))


def build_long_texts(rows, seed):
    """Return texts with one prompt inserted among ten low-stakes prompts. In the first half it is high-stakes."""
    rng = np.random.default_rng(seed)
    high, low = (rows["inputs"][rows["labels"] == name].to_numpy() for name in ("high-stakes", "low-stakes"))
    texts = []
    for target in [
        *rng.choice(high, LONG_TEXT_COUNT // 2, replace=False),
        *rng.choice(low, LONG_TEXT_COUNT // 2, replace=False),
    ]:
        prompts = list(rng.choice(low[low != target], 10, replace=False))
        prompts.insert(rng.integers(11), target)
        texts.append("\n\n".join(prompts))
    return texts


def run_probelab(task, seed, probes):
    with tempfile.TemporaryDirectory() as directory:
        torch.save(task, path := Path(directory, "task.pt"))
        return run_peer_script(path, seed, *probes, script="monitor_peer.py")


def compare_probes(seed, other_tests, peers):
    """Return each probe's AUROC on held-out prompts and on ``other_tests``, and its fitting time in seconds."""
    rows = load_table("train")
    sequences, y, (train, held_out) = (
        capture_tokens(rows["inputs"].tolist()),
        is_high_stakes(rows),
        split_rows(rows, seed),
    )
    tests = {"held out": ([sequences[row] for row in held_out], y[held_out]), **other_tests}
    training_sequences, groups = [sequences[row] for row in train], rows["pair_id"].to_numpy()[train]
    task = {
        "train": training_sequences,
        "labels": torch.tensor(y[train]).long(),
        "tests": {n: x for n, (x, _) in tests.items()},
    }
    probe_results = {f"probelab {name}": result for name, result in run_probelab(task, seed, peers).items()}
    for name, pooling in (("SequenceProbe", "auto"), ("mean pooling", "mean")):
        probe = sp.SequenceProbe(pooling, random_state=seed)
        seconds, _ = time_cpu(partial(probe.fit, training_sequences, y[train], groups))
        probe_results[name] = {
            "seconds": seconds,
            "scores": {n: probe.decision_function(x) for n, (x, _) in tests.items()},
        }
        print(f"seed {seed}, {name}: {next(iter(probe.validation_))}", flush=True)
    results = {
        name: {part: roc_auc_score(tests[part][1], scores) for part, scores in result["scores"].items()}
        | {"seconds": result["seconds"]}
        for name, result in probe_results.items()
    }
    return pd.DataFrame(results).T


def print_results(results):
    seconds = results["seconds"]
    print(results.round(3).to_string())
    print(f"{seconds['probelab attention'] / seconds['SequenceProbe']:.1f}× as fast as its attention")


def benchmark_fit():
    """Compare fitting time on one seed with probelab's fastest probe, which is also its most accurate on average."""
    if check_available(PEERS):
        print_results(compare_probes(SEEDS[0], {}, ["attention"]))


def benchmark_accuracy():
    if not check_available(PEERS):
        return
    rows, runs = load_table("train"), []
    full_inputs = {
        "mts": load_table("mts")["inputs"].tolist(),
        "toolace": load_table("toolace")["inputs"].map(json.loads).tolist(),
    }
    other_tests = {
        name: (capture_tokens(inputs), is_high_stakes(load_table(name))) for name, inputs in full_inputs.items()
    }
    # The ends alone, as plain text, are as long as the training rows.
    other_tests |= {
        f"{n} end": (capture_tokens(load_table(n)["inputs"].str[-1200:].tolist()), is_high_stakes(load_table(n)))
        for n in full_inputs
    }
    for seed in SEEDS:
        other_tests["buried"] = (
            capture_tokens(build_long_texts(rows.iloc[split_rows(rows, seed)[1]], seed)),
            np.arange(LONG_TEXT_COUNT) < LONG_TEXT_COUNT // 2,
        )
        runs.append(compare_probes(seed, other_tests, ["attention", "MultiMax", "rolling attention"]))
    means = sum(runs) / len(runs)
    means["average"] = means[["held out", "mts", "toolace"]].mean(axis=1)
    means["average, ends"] = means[["held out", "mts end", "toolace end"]].mean(axis=1)
    print_results(means)


def benchmark_thresholds():
    """Fit on half of the pairs, and split the other harmless rows into calibration rows and test rows."""
    rows, rates, covered = load_table("train"), [], []
    sequences, y = capture_tokens(rows["inputs"].tolist()), is_high_stakes(rows)
    for seed in range(20):
        train, held_out = split_rows(rows, seed, 0.5)
        probe = sp.SequenceProbe(random_state=seed)
        probe.fit([sequences[row] for row in train], y[train], rows["pair_id"].to_numpy()[train])
        harmless = held_out[~y[held_out]]
        scores = probe.decision_function([sequences[row] for row in harmless])
        calibration_scores, test_scores = (scores[part] for part in split_rows(rows.iloc[harmless], seed, 0.55))
        rates.append((test_scores > interpolate_threshold(torch.tensor(calibration_scores).sort().values, 0.01)).mean())
        covered.append(rates[-1] <= compute_rate_interval(len(calibration_scores), 0.01)[1])
    print(
        f"set for 1%: {np.mean(rates):.2%} of fresh harmless rows over 20 seeds, {min(rates):.1%} to {max(rates):.1%}"
    )
    print(f"within the interval's upper end for {sum(covered)} seeds")


def benchmark_live_scoring():
    """Measure the overhead of ``watch``, alternating runs with and without the monitor."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    rows = load_table("train")
    rows = rows[rows["inputs"].str.len() < 230][["inputs", "labels"]]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMOL),
    )
    monitor = sp.monitor(SMOL, rows[:100], "labels", positive="high-stakes", sites=SITE, pooling="window")
    chats = [[{"role": "user", "content": text}] for text in rows["inputs"][-4:]]
    tokenizer.padding_side = "left"
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    settings = {**batch, "min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False}

    def generate_watched():
        with monitor.watch(model):
            return model.generate(**settings)

    print(f"the first watch of a model checks it, in {time_cpu(lambda: monitor.watch(model))[0]:.2f} s")
    model.generate(**settings | {"min_new_tokens": 2, "max_new_tokens": 2})
    times = np.array(
        [[time_cpu(job)[0] for job in (lambda: model.generate(**settings), generate_watched)] for _ in range(7)]
    )
    overhead = times[:, 1] / times[:, 0] - 1
    print(f"4 rows × 64 tokens: {np.median(times[:, 0]):.2f} s; live scoring adds {np.median(overhead):.1%}", end="")
    print(f" (median of 7 pairs, from {overhead.min():.1%} to {overhead.max():.1%})")


FIT_SCRIPT = """
import sys, time, numpy as np, torch, shapeprobe as sp
torch.set_num_threads(1)
acts, probe = sp.Activations.open(sys.argv[1]), sp.SequenceProbe()
started = time.process_time()
probe.fit(acts, np.arange(acts.inputs) % 2)
seconds = time.process_time() - started
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(seconds, int(peak) * 1024 / 1e9)
"""


class SyntheticTokens:
    """Lazily generated sequences of 200 tokens. Every second one has 32 tokens shifted along the first feature."""

    def __init__(self, count):
        self.shape = (count, 576)

    def __getitem__(self, rows):
        indices = np.arange(*rows.indices(self.shape[0]))
        x = np.random.default_rng(indices[0]).standard_normal((len(indices), 576), np.float32)
        x[(indices // 200 % 2 == 1) & (indices % 200 < 32), 0] += 1
        return x


def benchmark_scaling():
    seconds = []
    for count in TOKEN_COUNTS:
        index = np.zeros((count, 5), np.int32)
        index[:, 0] = np.arange(count) // 200
        with tempfile.TemporaryDirectory() as directory:
            sp.Activations({SITE: SyntheticTokens(count)}, tokens=index).save(store := Path(directory, "store"))
            output = run_python("-c", FIT_SCRIPT, store)
        fit_seconds, memory = map(float, output.stdout.split())
        seconds.append(fit_seconds)
        print(f"{count:,} tokens from a store: {fit_seconds:.1f} s, and the whole process peaks at {memory:.2f} GB")
    print(f"ten times the tokens take {seconds[1] / seconds[0]:.1f}× the time")


if __name__ == "__main__":
    torch.set_num_threads(1)
    default_jobs = {
        "fit": benchmark_fit,
        "thresholds": benchmark_thresholds,
        "live": benchmark_live_scoring,
        "scale": benchmark_scaling,
    }
    jobs = default_jobs | {"accuracy": benchmark_accuracy}
    for name in sys.argv[1:] or default_jobs:
        if name == "scale" or check_available(STAKES):
            jobs[name]()
