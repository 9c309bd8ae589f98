"""Benchmark the alignment search against pyvene and TransformerLens, and evaluate steering with a judge model."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from common import (
    GPT2,
    MINILM,
    PEERS,
    PUZZLE,
    check_available,
    load_sentences,
    print_comparison,
    run_peer_script,
    time_call,
)

import shapeprobe as sp
from shapeprobe.data.generated import agreement_sentences, feature_sentences
from shapeprobe.runtime.loading.head import load_head

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def sample_pairs(inputs, labels):
    rng = np.random.default_rng(0)
    sources = [rng.choice(np.flatnonzero(labels != label)) for label in labels]
    return inputs, inputs[sources], torch.tensor(labels[sources])


def compare_with_peers(job, seconds, alignment, inputs, labels, is_test, task):
    """Print the comparison. Peer times cover fitting only; ours adds scoring and all controls without a search."""
    print(
        f"{job}: rank {alignment.rank}, interchange {alignment.accuracy:.3f}, random subspace"
        f" {alignment.scores['random_subspace']:.3f}"
    )
    if not check_available(PEERS):
        return
    is_train = torch.tensor(~is_test)
    task |= {
        "train": sample_pairs(inputs[is_train], labels[~is_test]),
        "test": sample_pairs(inputs[~is_train], labels[is_test]),
    }
    with tempfile.TemporaryDirectory() as directory:
        torch.save(task | {"rank": alignment.rank, "goal": alignment.accuracy - 0.005}, Path(directory) / "task.pt")
        for peer, result in run_peer_script("das", Path(directory) / "task.pt").items():
            print_comparison(
                "  alignment search",
                seconds,
                peer,
                result["seconds"],
                f"it reaches {result['accuracy']:.3f} in {result['epochs']} epochs",
            )


def benchmark_puzzle():
    table = load_sentences()
    x, head = sp.capture(MINILM, table["text"], sites="output").tensor("output"), load_head(PUZZLE / "model.pt")
    labels, is_test = table["country"].to_numpy(), np.arange(len(table)) >= 7000
    seconds, alignment = time_call(lambda: sp.align(head, x, labels, "h2", output=5, rank=2, split=is_test), repeats=3)
    task = {
        "head": torch.load(PUZZLE / "model.pt"),
        "column": 5,
        "width": 64,
        "batch": 128,
        "budgets": [1, 2, 3, 5, 8, 12, 20],
    }
    compare_with_peers("Puzzle, country at h2", seconds, alignment, x, labels, is_test, task)


def benchmark_agreement(model, layer=8):
    table, tokenizer = agreement_sentences(700), model.body.tokenizer
    table = table[[len(ids) == 6 for ids in tokenizer(table["text"].tolist())["input_ids"]]]
    is_test, labels = table["noun"].isin(sorted(set(table["noun"]))[::5]).to_numpy(), table["plural"].to_numpy()
    options = {"output": {0: "is", 1: "are"}, "group": table["noun"], "split": is_test, "control": False}
    seconds, alignment = time_call(lambda: sp.align(model, table["text"], labels, f"block{layer}", **options))
    verbs = [tokenizer(verb)["input_ids"][0] for verb in (" is", " are")]
    task = {"name": GPT2, "layer": layer, "verbs": verbs, "width": 768, "batch": 32, "budgets": [1, 2, 4]}
    ids = torch.tensor(tokenizer(table["text"].tolist())["input_ids"])
    compare_with_peers(f"GPT-2, number at block{layer}, unseen nouns", seconds, alignment, ids, labels, is_test, task)


def benchmark_steering(model):
    table = feature_sentences(600)
    reader = sp.explain(sp.capture(model, table["text"], sites="block6", pool="mean"), table, concepts="positive")[
        0
    ].reader
    subjects = [
        "The film",
        "My day",
        "This restaurant",
        "The new phone",
        "Our hotel",
        "The book",
        "Her speech",
        "The weather",
    ]
    prompts = [
        f"{subject} {verb}"
        for subject in subjects
        for verb in ("was", "is", "seemed", "felt", "looked", "became", "seems", "looks")
    ]
    result = sp.steer(
        model, prompts, "block6", reader, doses=[-4, -2, 0, 2, 4], judge=JUDGE, max_new_tokens=10, temperature=0.7
    )
    print("Steering GPT-2 at block6; the judge's mean chance of 'positive', and median perplexity")
    print(result.curve().round(2).to_string(index=False))


if __name__ == "__main__":
    if check_available(PUZZLE):
        benchmark_puzzle()
    gpt2 = sp.load(GPT2)
    gpt2.body.module.eval()  # loads the weights, which is timed for neither side
    benchmark_agreement(gpt2)
    benchmark_steering(gpt2)
