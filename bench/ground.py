"""Background activations for planting shapes, from several models on SST-2 and CoLA sentences."""

from functools import cache

import numpy as np
import pandas as pd
import torch
from common import DATA, ROOT

import shapeprobe as sp

TASKS = DATA / "tasks"
CACHE_DIRECTORY = ROOT / "out" / "ground"

# Model, sites, pooling, rows and width. No model this small has 4,096 units, so its layers are concatenated.
BACKGROUNDS = {
    "roberta": ("FacebookAI/roberta-base", ["block5"], "mean", 3000, 768),
    "bert": ("google-bert/bert-base-uncased", ["block5"], "first", 3000, 768),
    "roberta-wide": ("FacebookAI/roberta-base", [f"block{n}" for n in range(6)], "mean", 3000, 4096),
    "smollm-wide": ("HuggingFaceTB/SmolLM2-135M-Instruct", [f"block{n}" for n in range(2, 10)], "last", 3000, 4096),
    "pythia": ("EleutherAI/pythia-70m", ["block3"], "mean", 12_500, 512),
}
#: The rules were tuned on these, so no published figure of a verdict comes from them.
TUNING_BACKGROUNDS = {
    "distilgpt2": ("distilbert/distilgpt2", ["block2"], "mean", 3000, 768),
    "distilgpt2-last": ("distilbert/distilgpt2", ["block4"], "last", 3000, 768),
    "distilgpt2-wide": ("distilbert/distilgpt2", ["block*"], "mean", 3000, 4096),
    "gpt2": ("openai-community/gpt2", ["block5"], "last", 3000, 768),
    "distilbert": ("distilbert/distilbert-base-uncased", ["block3"], "mean", 3000, 768),
    "distilbert-wide": ("distilbert/distilbert-base-uncased", ["block*"], "mean", 3000, 4096),
    "pythia-wide": ("EleutherAI/pythia-70m", ["block*", "mlp2", "attn3"], "last", 3000, 4096),
}


def load_or_compute(name, capture):
    """Return the cached array ``name``, calling ``capture`` to create it if it is missing."""
    if not (path := CACHE_DIRECTORY / f"{name}.npy").exists():
        CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(path, capture())
    return np.load(path, mmap_mode="r")


@cache
def load_background(name):
    model, sites, pool, rows, width = (BACKGROUNDS | TUNING_BACKGROUNDS)[name]

    def capture():
        files = ("92_glue_sst2.csv", "87_glue_cola.csv", "22_headline_isobama.csv", "126_art_type_book.csv")
        texts = pd.concat(pd.read_csv(TASKS / file)["prompt"] for file in files).dropna().drop_duplicates()
        # Sentences first; headlines and titles only where more rows are needed than there are sentences.
        texts = texts[: max(rows, 9000)].sample(rows, random_state=0)
        return np.hstack(list(sp.capture(model, texts, sites=sites, pool=pool, cache=False).values()))[:, :width]

    return load_or_compute(name, capture)


def load_task(file, site):
    """Return Pythia-70m's last-token activations at ``site`` for the published task in ``file``, and its table."""
    table = pd.read_csv(TASKS / file).dropna()
    sites = ["block1", "block3"]

    def capture():
        return np.stack(list(sp.capture(BACKGROUNDS["pythia"][0], table["prompt"], sites=sites, cache=False).values()))

    return load_or_compute(file, capture)[sites.index(site)], table


@cache
def compute_component_stds(name):
    """Return the standard deviation of each principal component of the background ``name``."""
    x = torch.tensor(load_background(name)[:3000])
    return load_or_compute(f"{name}-spreads", lambda: torch.linalg.svdvals(x - x.mean(0)).numpy() / len(x) ** 0.5)
