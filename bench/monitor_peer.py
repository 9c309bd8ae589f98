"""probelab's side of monitors.py. Runs in the peers' environment, and prints one line of JSON."""

import json
import sys
import time

import torch
from probelab import Activations, probes

PROBES = {"attention": probes.Attention, "MultiMax": probes.MultiMax, "rolling attention": probes.RollingAttention}


def pack_sequences(sequences):
    offsets = torch.tensor([0, *map(len, sequences)]).cumsum(0)
    return Activations.from_flat(torch.cat(sequences), offsets)


def main(path, seed, *names):
    torch.set_num_threads(1)
    task = torch.load(path, weights_only=True, mmap=True)
    train, results = pack_sequences(task["train"]), {}
    for name in names:
        started = time.process_time()
        probe = PROBES[name](seed=int(seed), device="cpu").fit(train, task["labels"])
        results[name] = {"seconds": time.process_time() - started}
        with torch.no_grad():
            results[name]["scores"] = {
                part: [probe.predict_logits(pack_sequences([row])).item() for row in rows]
                for part, rows in task["tests"].items()
            }
    return results


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
