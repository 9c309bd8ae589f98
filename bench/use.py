"""Measure the accuracy of the "used" verdict on synthetic networks with known mechanisms, with default settings.

    python bench/use.py [CASES] [FIRST_SEED]

The concept enters through two noisy copies. One passes through the site and one bypasses it, and the output mixes
them with a known weight. Sites are rotated, and padded with irrelevant features.
"""

import sys
from collections import Counter
from itertools import cycle, product

import numpy as np
import torch
from torch import nn

import shapeprobe as sp

KINDS = ("binary", "classes", "number")
#: The range of the site's weight in the output. With "chance" the output ignores both copies.
ROLES = {"used": (1, 1), "partly": (0.25, 0.7), "unused": (0, 0), "chance": (0, 0)}
EXPECTED = {"used": "used", "partly": "used", "unused": "not used", "chance": "cannot be tested"}


class SyntheticNetwork(nn.Module):
    """The inputs are the site's units, the other copy, and a nuisance that only the output sees."""

    def __init__(self, rotation, size, weights, scale, bias, saturation):
        super().__init__()
        self.site, self.probe_sites = nn.Identity(), ["site"]
        self.rotation, self.size, self.weights, self.scale, self.bias, self.saturation = (
            rotation,
            size,
            weights,
            scale,
            bias,
            saturation,
        )

    def forward(self, x):
        units, bypass_copy, nuisance = x.split([len(self.rotation), self.size, self.size], 1)
        site_copy = (self.site(units @ self.rotation) @ self.rotation.T)[:, : self.size]
        mixed = self.weights[0] * site_copy + self.weights[1] * bypass_copy + nuisance
        return (
            self.scale * (mixed if self.saturation is None else self.saturation * (mixed / self.saturation).tanh())
            + self.bias
        )


def build_case(kind, role, is_biased, seed):
    rng = np.random.default_rng(seed)
    rows, width = int(rng.choice([300, 800, 2000])), int(rng.choice([8, 24, 64]))
    size = int(rng.integers(3, 7)) if kind == "classes" else 1
    if kind == "number":
        code = rng.uniform(-1.7, 1.7, (rows, 1))
        labels = 1900 + 30 * code[:, 0]
    elif kind == "binary":
        labels = (rng.random(rows) < rng.choice([0.5, 0.5, 0.2])).astype(int)
        code = 2.0 * labels[:, None] - 1
    else:
        labels = rng.integers(size, size=rows)
        code, labels = 2 * np.eye(size)[labels], np.array(list("abcdef"))[labels]
    site_copy, bypass_copy = (code + rng.uniform(0.05, 0.4) * rng.standard_normal(code.shape) for _ in range(2))
    padding = rng.standard_normal((rows, width - size)) * np.exp(rng.uniform(-1, 1.5, width - size))
    nuisance = rng.uniform(0.05, 0.4) * rng.standard_normal(code.shape)
    site_weight, scale = rng.uniform(*ROLES[role]), float(np.exp(rng.uniform(-1.5, 2)))
    # A biased output predicts one class on nearly every row. A numeric output is offset, and may be negated.
    bias = torch.zeros(size)
    bias[0] = is_biased * scale * rng.uniform(3, 8)
    scale *= -1 if kind == "number" and rng.random() < 0.3 else 1
    rotation = torch.from_numpy(np.linalg.qr(rng.standard_normal((width, width)))[0]).float()
    weights = (0, 0) if role == "chance" else (site_weight, 1 - site_weight)
    network = SyntheticNetwork(rotation, size, weights, scale, bias, 2.0 if rng.random() < 0.5 else None)
    return network, np.hstack([site_copy, padding, bypass_copy, nuisance]).astype("float32"), labels, list(range(size))


def audit_case(kind, role, is_biased, seed):
    network, x, labels, columns = build_case(kind, role, is_biased, seed)
    finding = sp.audit(network, {"concept": labels}, inputs=x, outputs={"concept": columns}, seed=seed, cache=False)[0]
    return finding.causal.verdict if finding.causal else "not run", finding


if __name__ == "__main__":
    cases, first = (int(value) for value in [*sys.argv[1:], *("240", "5000")[len(sys.argv) - 1 :]])
    correct_counts, case_counts = Counter(), Counter()
    for seed, (kind, role, is_biased) in zip(range(first, first + cases), cycle(product(KINDS, ROLES, (False, True)))):
        actual_verdict, finding = audit_case(kind, role, is_biased, seed)
        for key in ("all", kind, role, "lopsided" if is_biased else "even"):
            case_counts[key] += 1
            correct_counts[key] += actual_verdict == EXPECTED[role]
        if actual_verdict != EXPECTED[role]:
            print(
                f"seed {seed}: {kind}, {role}: {finding.causal.sentence if finding.causal else finding.sentence}",
                flush=True,
            )
    print(
        "Right verdicts on use: "
        + "; ".join(f"{key} {correct_counts[key]} of {count}" for key, count in case_counts.items())
    )
