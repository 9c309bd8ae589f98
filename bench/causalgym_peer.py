"""CausalGym's protocol in pyvene, run in the peers' environment by causalgym.py.

100 Adam steps, each on two pairs both ways; a learning rate of 5e-3 with 10% warm-up and linear decay; cross-entropy
over the whole vocabulary. The unpatched test rows are run once, and each cell is scored once.
"""

import json
import sys
import time
from pathlib import Path

import pyvene
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, get_linear_schedule_with_warmup

torch.set_num_threads(1)
torch.manual_seed(0)
job = json.loads(Path(sys.argv[1]).read_text())
module = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32).eval()
ids, count = [torch.tensor(row) for row in job["ids"]], len(job["ids"]) // 2
answers, positions = torch.tensor(job["answers"]), torch.tensor(job["positions"])


def add_reversed_pairs(pairs):
    return torch.cat([pairs, pairs + count]), torch.cat([pairs + count, pairs])


def build_batch(rows):
    return {
        "input_ids": pad_sequence([ids[row] for row in rows], batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(ids[row]) for row in rows], batch_first=True),
    }


def select_last_logits(logits, rows):
    return logits[torch.arange(len(rows)), [len(ids[row]) - 1 for row in rows]]


def compute_patched_logits(model, base, source, slot):
    locations = tuple([positions[rows, slot, None].tolist()] for rows in (source, base))
    return select_last_logits(
        model(build_batch(base), [build_batch(source)], {"sources->base": locations})[1].logits, base
    )


def compute_log_odds(logits, base, source):
    return logits.gather(1, answers[source, None]) - logits.gather(1, answers[base, None])


def measure_effect(layer, slot, test, baseline_odds):
    rotation = pyvene.LowRankRotatedSpaceIntervention(embed_dim=module.config.hidden_size, low_rank_dimension=1)
    config = pyvene.IntervenableConfig({"layer": layer, "component": "block_output", "intervention": rotation})
    model = pyvene.IntervenableModel(config, module)
    model.disable_model_gradients()
    optimiser = torch.optim.Adam(rotation.parameters(), 5e-3)
    schedule = get_linear_schedule_with_warmup(optimiser, job["train"] // 20, job["train"] // 2)
    for base, source in map(add_reversed_pairs, torch.arange(job["train"]).split(2)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(compute_patched_logits(model, base, source, slot), answers[source]).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        return float((compute_log_odds(compute_patched_logits(model, *test, slot), *test) - baseline_odds).mean())


torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # The first optimiser triggers slow imports, which is not timed.
started = time.process_time()
held_out = add_reversed_pairs(torch.arange(job["train"], count))
with torch.no_grad():
    unpatched = compute_log_odds(select_last_logits(module(**build_batch(held_out[0])).logits, held_out[0]), *held_out)
setup_seconds = time.process_time() - started
effects = [
    [measure_effect(layer, slot, held_out, unpatched) for slot in range(positions.shape[1])] for layer in job["layers"]
]
print(json.dumps({"effects": effects, "once": setup_seconds, "cells": time.process_time() - started - setup_seconds}))
