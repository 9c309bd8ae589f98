"""An interactive page that demonstrates concept arithmetic and its failure modes."""

import math

import numpy as np
import torch
from torch import Tensor

import shapeprobe as sp
from shapeprobe import Section, Study
from shapeprobe.studies import calendar

WORDS = ["man", "woman", "king", "queen"]
_GENDER_PAIRS = (
    "man woman,king queen,boy girl,father mother,son daughter,brother sister,husband wife,uncle aunt,"
    "prince princess,he she,his her,male female,men women,boys girls,actor actress,dad mom,"
    "grandfather grandmother,nephew niece,gentleman lady,boyfriend girlfriend"
)
_ROYAL_PAIRS = "man king,woman queen,boy prince,girl princess,house palace,chair throne,hat crown"


def construct_word_vectors(tilt_degrees: float = 0.0) -> Tensor:
    """Return float64 vectors in R⁴ for man, woman, king and queen: an offset plus signed gender and royalty steps.

    ``tilt_degrees`` rotates the royal words' gender axis toward the royalty axis.
    """
    offset = torch.tensor([0.4, -0.3, 1.2, 0.7], dtype=torch.float64)
    gender, royalty = torch.eye(4, dtype=torch.float64)[:2]
    tilted = math.cos(math.radians(tilt_degrees)) * gender + math.sin(math.radians(tilt_degrees)) * royalty
    return offset + torch.stack(
        [-gender - 0.8 * royalty, gender - 0.8 * royalty, -tilted + 0.8 * royalty, tilted + 0.8 * royalty]
    )


def _parse_known_pairs(vectors: "sp.WordVectors", text: str) -> list[list[str]]:
    return [pair for pair in map(str.split, text.split(",")) if all(word in vectors for word in pair)]


def _score_best_unit(first: Tensor, second: Tensor) -> float:
    """Return the leave-one-pair-out accuracy of the unit that best separates ``first`` from ``second``."""
    correct = []
    for held_out in range(len(first)):
        a, b = (torch.cat([side[:held_out], side[held_out + 1 :]]) for side in (first, second))
        difference, midpoint = b.mean(0) - a.mean(0), (a.mean(0) + b.mean(0)) / 2
        unit = (difference.abs() / (a.var(0) + b.var(0)).sqrt()).argmax()
        correct += [
            sign * difference[unit] * (side[held_out, unit] - midpoint[unit]) > 0
            for sign, side in ((-1, first), (1, second))
        ]
    return float(torch.stack(correct).float().mean())


def _count_adjacent_weekdays(model: "sp.Model") -> dict[str, float]:
    """Count the consecutive weekdays that are adjacent around a circle, and along the best line in its plane."""
    table = calendar.build_sentences("weekday")
    blocks = [site for site in sp.list_sites(model)["site"] if site.startswith("block")]
    site = blocks[len(blocks) // 2]
    x = sp.capture(model, table["text"], sites=site, pool="last")[site]
    means = np.stack([x[table["weekday"] == day].mean(0) for day in calendar.CYCLES["weekday"]])
    plane = np.linalg.svd(means - means.mean(0), full_matrices=False)[0][:, :2]

    def count_adjacent(order: np.ndarray) -> int:
        return int(np.isin(np.diff(order) % 7, (1, 6)).sum())

    circle = np.arctan2(*plane.T).argsort()
    angles = np.linspace(0, np.pi, 360)
    line = max(count_adjacent((plane @ [np.cos(angle), np.sin(angle)]).argsort()) for angle in angles)
    return {"circle": count_adjacent(np.append(circle, circle[0])), "line": line}


def run_study(model: str, seed: int = 0, device: str | None = None) -> Study:
    loaded_model = sp.load(model, device=device)
    vectors = sp.WordVectors.load(loaded_model)
    pairs = _parse_known_pairs(vectors, _GENDER_PAIRS)
    masculine, feminine = (vectors[[pair[side] for pair in pairs]] for side in (0, 1))
    metrics = {"Euclidean": None, "causal": vectors.causal_metric}
    checks = {
        name: sp.check_direction(feminine, masculine, pool=vectors.table, metric=m, seed=seed)
        for name, m in metrics.items()
    }
    common, royal = (vectors[[pair[side] for pair in _parse_known_pairs(vectors, _ROYAL_PAIRS)]] for side in (0, 1))
    entanglements = {
        name: sp.entanglement(sp.direction(feminine, masculine), sp.direction(royal, common), metric=m)
        for name, m in metrics.items()
    }
    steps = feminine - masculine
    off_diagonal = ~torch.eye(len(steps), dtype=torch.bool)
    residual = float((torch.cdist(steps, steps) / steps.norm(dim=1))[off_diagonal].median())
    analogy_scores = sp.score_analogies(vectors, {"gender": [[*a, *b] for a in pairs for b in pairs if a != b]})
    unit, weekday_counts = _score_best_unit(masculine, feminine), _count_adjacent_weekdays(loaded_model)
    myths = [
        ["Myth", "Measured", "What it says"],
        [
            "A concept is a neuron",
            f"best unit {unit:.0%}, direction {checks['Euclidean'].separation:.0%}",
            f"Held-out words of {len(pairs)} gender pairs put on the right side.",
        ],
        [
            "Every concept is a direction",
            f"circle {weekday_counts['circle']} of 7, best direction in its plane {weekday_counts['line']} of 7",
            "Consecutive weekdays that end up side by side, at the middle layer. A line can never close the week.",
        ],
        [
            "Analogies close exactly",
            f"median residual {residual:.2f} of the step itself, not 0",
            f"Right {analogy_scores['accuracy_excluding_inputs']:.0%} of the time with the input words excluded,"
            f" {analogy_scores['accuracy_including_inputs']:.0%} with them allowed.",
        ],
    ]
    products: list[list[object]] = [
        [
            "Inner product",
            "Held-out separation",
            "Pairs parallel",
            "Random pairs parallel",
            "Left after projecting out",
            "Cosine with royalty",
        ]
    ]
    products += [
        [n, c.separation, c.parallel, c.parallel_random, c.left_after_projection, entanglements[n]]
        for n, c in checks.items()
    ]
    real = vectors[WORDS].double()
    summary = {
        "best_unit": unit,
        "direction": checks["Euclidean"].separation,
        "weekdays": weekday_counts,
        "median_relative_residual": residual,
    }
    # Four vectors span four dimensions, so these coordinates keep every length and angle.
    data = {
        "model": model,
        "constructed": construct_word_vectors().tolist(),
        "real": torch.linalg.qr(real.T).R.T.tolist(),
    }
    sections = [
        Section(f"Three myths, measured in {model}", table=myths),
        Section("The gender direction under two inner products", table=products),
    ]
    return Study("Concept arithmetic, and how to break it", summary, sections, data, "words.html")
