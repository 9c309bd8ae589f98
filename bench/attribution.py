"""Benchmark the attribution map against exhaustive patching, on subject-verb agreement in GPT-2.

    python bench/attribution.py [SEED]

Both run on one thread, in one process, and are timed in CPU seconds with the model already loaded.
"""

import random
import sys
from functools import partial

import numpy as np
import torch
from common import GPT2, time_cpu

import shapeprobe as sp

NOUNS = "pilot doctor farmer author teacher student lawyer manager singer dancer senator officer customer guard"
LOCATIONS = "car gate house river tables trees windows door cabinets bridge"


def make_sentence_pairs(count, seed):
    generator = random.Random(seed)
    parts = [
        [generator.choice(words.split()) for words in (NOUNS, "near behind by at with", LOCATIONS)]
        for _ in range(count)
    ]
    return ([f"The {noun}{ending} {word} the {location}" for noun, word, location in parts] for ending in ("", "s"))


def main(seed=1, pairs=32):
    torch.set_num_threads(1)
    gpt2, (singular, plural) = sp.load(GPT2), make_sentence_pairs(pairs, seed)
    sp.intervene(gpt2, singular, {})
    for name, sites in (("blocks", ["block*"]), ("blocks, attention and MLPs", ["block*", "attn?", "attn1?", "mlp*"])):
        task = {"output": {0: "is", 1: "are"}, "sites": sites}
        patching_seconds, exact = time_cpu(partial(sp.patch_sweep, gpt2, singular, plural, **task))
        attribution_seconds, estimate = time_cpu(partial(sp.attribute, gpt2, singular, plural, confirm=0, **task))
        confirmed_seconds, _ = time_cpu(partial(sp.attribute, gpt2, singular, plural, **task))
        correlation = np.corrcoef(exact.effect.flatten(), estimate.effect.flatten())[0, 1]
        print(
            f"{name}, {exact.effect.numel()} cells: correlation {correlation:.3f}; patching {patching_seconds:.1f} s;"
            " estimate"
            f" {attribution_seconds:.1f} s, {patching_seconds / attribution_seconds:.0f}×; with five confirmed"
            f" {confirmed_seconds:.1f} s, {patching_seconds / confirmed_seconds:.0f}×",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
