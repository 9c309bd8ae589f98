"""Measure the accuracy of the "used" verdict when the label is correlated with another variable.

    python bench/confounded_use.py built [CASE_COUNT] [FIRST_SEED]
    python bench/confounded_use.py real [SEED]

``built`` audits networks with known weights on a concept and on its confound. ``real`` plants a word in published film
reviews, in agreement with their sentiment, and audits language models. In both, the true effect is that of changing the
concept alone in the input. Half of the audits are not given the confound's column.
"""

import argparse
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from common import DATA
from torch import nn

import shapeprobe as sp

#: A concept's type and shape at the site.
CODES = ("binary", "classes", "number", "shell", "xor")
CONFOUND_TYPES = ("binary", "classes", "number")
#: The output reads the confound alone (twice as often as each other role), both variables, or the concept alone.
ROLES = ("ignored", "both", "ignored", "alone")
EFFECT_TOLERANCE = 0.15

CLASSIFIER, GENERATOR = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilgpt2"
#: Model, site, pooling, planted words, concept, text after the review, output, and the words' agreement with sentiment.
REAL_CASES = (
    (CLASSIFIER, "block4", "first", ("He", "She"), "word", "", "POSITIVE", 0.8),
    (CLASSIFIER, "block4", "first", ("Critics", "Viewers"), "word", "", "POSITIVE", 0.9),
    (CLASSIFIER, "block4", "first", ("He", "She"), "sentiment", "", "POSITIVE", 0.8),
    (GENERATOR, "block5", "last", ("He", "She"), "word", ". Then", {0: "he", 1: "she"}, 0.8),
    (GENERATOR, "block5", "last", ("He", "She"), "word", ". The film was very", {0: "bad", 1: "good"}, 0.8),
)


class SyntheticNetwork(nn.Module):
    """The site is a linear mixture of the inputs, and the output is a function of the site alone."""

    def __init__(self, mixing, decode, weights, layers):
        super().__init__()
        self.site, self.probe_sites = nn.Identity(), ["site"]
        self.mixing, self.unmixing, self.decode, self.weights, self.layers = (
            mixing,
            mixing.inverse(),
            decode,
            weights,
            layers,
        )

    def forward(self, x):
        latents = self.site(x @ self.mixing) @ self.unmixing
        logits = self.decode(latents) + latents @ self.weights
        for first, second in self.layers:
            logits = logits + (logits @ first).tanh() @ second
        return logits


@dataclass
class SyntheticCase:
    network: SyntheticNetwork
    #: The inputs without the concept's code, ``[rows, width]``.
    background: np.ndarray
    labels: np.ndarray
    confound: np.ndarray
    code: str
    class_count: int
    angles: np.ndarray

    def encode(self, labels):
        """Return the inputs with the concept set to ``labels`` and everything else unchanged."""
        if self.code == "shell":
            code = (0.7 + 1.8 * labels)[:, None] * np.c_[np.cos(self.angles), np.sin(self.angles)]
        elif self.code == "xor":
            # The sizes vary, since four tight clusters are a band as much as an XOR.
            gate, size = (
                np.sign(np.sin(self.angles)),
                1.5 + np.c_[np.cos(7 * self.angles), np.cos(11 * self.angles)] / 1.2,
            )
            code = size * np.c_[gate, gate * (2 * labels - 1)]
        else:
            code = encode_variable(labels, self.code, self.class_count)
        return (self.background + np.pad(code, ((0, 0), (0, self.background.shape[1] - code.shape[1])))).astype(
            "float32"
        )


def encode_variable(values, variable_type, class_count):
    if variable_type == "classes":
        return 2 * np.eye(class_count)[values]
    return (values if variable_type == "number" else 2.0 * values - 1)[:, None]


def draw_correlated_variables(rng, code, confound_type, class_count, row_count, agreement):
    """Return labels and a confound. If either is numeric, they derive from Gaussians with that sign ``agreement``."""
    if "number" not in (code, confound_type):
        level_count = class_count if confound_type == "classes" else 2
        confound = rng.integers(level_count, size=row_count)
        label_count = class_count if code == "classes" else 2
        shifts = rng.integers(1, label_count, size=row_count) * (rng.random(row_count) > agreement)
        return (confound + shifts) % label_count, confound
    correlation = np.cos(np.pi * (1 - agreement))
    factors = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], row_count).T

    def discretise(factor, variable_type):
        level_count = class_count if variable_type == "classes" else 2
        return factor if variable_type == "number" else factor.argsort().argsort() * level_count // row_count

    return discretise(factors[0], code), discretise(factors[1], confound_type)


def decode_concept(latents, code, size):
    if code == "shell":
        return (latents[:, :2].norm(dim=1, keepdim=True) - 1.6) / 0.9
    return latents[:, :2].prod(1, keepdim=True) / 2.25 if code == "xor" else latents[:, :size]


def build_case(seed):
    """Return settings and a case. The role and the column's presence cycle with ``seed``; the rest is sampled."""
    rng = np.random.default_rng(seed)
    settings = {
        "role": ROLES[seed % 4],
        "column": bool(seed // 4 % 2),
        "code": rng.choice(CODES, p=[0.36, 0.27, 0.27, 0.05, 0.05]),
        "confound_type": rng.choice(CONFOUND_TYPES),
        "agreement": rng.uniform(0.6, 0.9),
        "width": rng.choice([12, 24, 64]),
        "depth": rng.integers(4),
        "row_count": rng.choice([600, 1200, 2000]),
        "noise": rng.uniform(0.1, 0.35),
        "oblique": bool(rng.integers(2)),
    }
    if settings["code"] not in CONFOUND_TYPES:
        # With fewer rows the search for a curved shape is cross-validated, which takes six times as long.
        settings["row_count"] = 2000
    role, _, code, confound_type, agreement, width, depth, row_count, noise, oblique = settings.values()
    class_count = int(rng.integers(3, 5))
    labels, confound = draw_correlated_variables(rng, code, confound_type, class_count, row_count, agreement)
    confound_code = encode_variable(confound, confound_type, class_count)
    code_size = {"classes": class_count, "shell": 2, "xor": 2}.get(code, 1)
    confound_units = slice(code_size, code_size + confound_code.shape[1])
    background = rng.standard_normal((row_count, width)) * np.exp(rng.uniform(-1.5, 0.7, width))
    background[:, : confound_units.stop] = noise * rng.standard_normal((row_count, confound_units.stop))
    background[:, confound_units] += confound_code

    # The output reads the confound as a least-squares prediction of the label, scaled to the label's own variance.
    target = encode_variable(labels, code if code in CONFOUND_TYPES else "binary", class_count)
    readout = np.linalg.lstsq(confound_code - confound_code.mean(0), target - target.mean(0), rcond=1e-6)[0]
    readout *= np.sqrt(target.var(0).sum() / (confound_code @ readout).var(0).sum())
    output_count, scale = target.shape[1], float(np.exp(rng.uniform(-0.5, 1.5)))
    weights = np.zeros((width, output_count))
    if role == "alone":
        # Output noise from the site makes the model's answer wrong on some rows.
        weights[-1] = rng.uniform(0, 0.7) * rng.choice([-1, 1], output_count) / background[:, -1].std()
    else:
        weights[confound_units] = readout
    concept_weight = {"ignored": 0, "both": rng.uniform(0.3, 1.5), "alone": 1}[role]

    mixing = np.linalg.qr(rng.standard_normal((width, width)))[0]
    if oblique:
        # Directions overlap about as much as independent random ones do.
        mixing += 0.6 * rng.standard_normal((width, width)) / np.sqrt(width)
    layers = [
        (first := rng.standard_normal((output_count, 8)) / scale, 0.05 * scale**2 * first.T) for _ in range(depth)
    ]
    network = SyntheticNetwork(
        torch.tensor(mixing).float(),
        lambda latents: scale * concept_weight * decode_concept(latents, code, code_size),
        torch.tensor(scale * weights).float(),
        [tuple(torch.tensor(matrix).float() for matrix in layer) for layer in layers],
    )
    angles = rng.uniform(0, 2 * np.pi, row_count)
    return settings, SyntheticCase(network, background, labels, confound, code, class_count, angles)


def compute_true_effect(case, seed):
    """Return the mean change in log odds, or the slope, when labels are swapped between rows matched on confound."""
    rng, labels = np.random.default_rng(seed), case.labels
    distances = np.abs(case.confound[:, None] - case.confound) + 0.1 * rng.random((len(labels), len(labels)))
    new_labels = labels[np.where(labels[:, None] == labels, np.inf, distances).argmin(1)]
    before, after = (case.network(torch.tensor(case.encode(values))).numpy() for values in (labels, new_labels))
    changes, rows = after - before, np.arange(len(labels))
    if case.code == "number":
        return np.polyfit(new_labels - labels, changes[:, 0], 1)[0]
    if case.code == "classes":
        return (changes[rows, new_labels] - changes[rows, labels]).mean()
    return (changes[:, 0] * (new_labels - labels)).mean()


def audit_synthetic_case(seed):
    settings, case = build_case(seed)
    table = {"concept": case.labels} | ({"confound": case.confound} if settings["column"] else {})
    outputs = {"concept": list(range(case.class_count if case.code == "classes" else 1))}
    options = {"concepts": "concept", "outputs": outputs, "seed": seed, "cache": False, "n_jobs": 1}
    finding = sp.audit(case.network, table, inputs=case.encode(case.labels), **options)[0]
    result = {"seed": seed, **settings, "shape": finding.shape, "true_effect": compute_true_effect(case, seed)}
    if (causal := finding.causal) is None:
        return result | {"verdict": "not run", "effect": np.nan, "sentence": finding.sentence}
    # The network may read another shape than the one that reads best, and the sentence then says that it uses that.
    causal = causal.used_as.causal if causal.used_as and causal.used_as.causal and not causal.used else causal
    effect = causal.edit_effect if causal.slope is None else causal.slope
    return result | {"verdict": causal.verdict, "effect": effect, "sentence": finding.causal.sentence}


def run_synthetic_cases(case_count, first_seed):
    results = []
    for seed in range(first_seed, first_seed + case_count):
        results.append(result := audit_synthetic_case(seed))
        result["ignored"], result["called_used"] = result["role"] == "ignored", result["verdict"] == "used"
        result["accurate"] = abs(result["effect"] - result["true_effect"]) <= EFFECT_TOLERANCE * result["true_effect"]
        if result["ignored"] == result["called_used"] or (
            result["column"] and not result["ignored"] and not result["accurate"]
        ):
            print(
                ", ".join(f"{k} {v:.2f}" if isinstance(v, float) else f"{k} {v}" for k, v in result.items()), flush=True
            )
    table = pd.DataFrame(results)
    ignored, used = table[table["ignored"]], table[~table["ignored"]]
    print(pd.crosstab([table["ignored"], table["column"]], table["verdict"]))
    for title, selected in (
        ("Ignored concepts called used (target: at most 2%)", ignored["called_used"]),
        ("Used concepts called used (target: at least 95%)", used["called_used"]),
        ("With the column, effects within 15% of the truth (target: at least 90%)", used[used["column"]]["accurate"]),
    ):
        print(f"{title}: {selected.sum()} of {len(selected)}, {selected.mean():.1%}")


def plant_word(reviews, words, agreement, rng):
    """Return a table of ``reviews`` prefixed with one of two ``words``, and the same texts with the other word."""
    sentiment = reviews["target"].to_numpy()
    word = np.where(rng.random(len(reviews)) < agreement, sentiment, 1 - sentiment)
    texts, swapped = (
        [f"{words[k]} said: {text.strip()}" for k, text in zip(indices, reviews["prompt"], strict=True)]
        for indices in (word, 1 - word)
    )
    return pd.DataFrame({"text": texts, "word": word, "sentiment": sentiment}), pd.Series(swapped)


def run_real_cases(seed):
    rng, results = np.random.default_rng(seed), []
    reviews = pd.read_csv(DATA / "tasks" / "92_glue_sst2.csv").query("6 <= prompt_len <= 12").drop_duplicates("prompt")
    for name, site, pool, words, concept, suffix, output, agreement in REAL_CASES:
        model = sp.load(name)
        table, swapped = plant_word(reviews.sample(400, random_state=rng), words, agreement, rng)
        table["text"], swapped = table["text"] + suffix, swapped + suffix
        signs = 2 * table[concept].to_numpy() - 1
        logits = sp.intervene(model, table["text"].tolist(), {}, output=output)[:, 0].numpy()
        apparent = logits[signs > 0].mean() - logits[signs < 0].mean()
        if concept == "word":
            true_effect = (
                (logits - sp.intervene(model, swapped.tolist(), {}, output=output)[:, 0].numpy()) * signs
            ).mean()
        else:
            true_effect = (
                table.assign(logit=logits)
                .groupby(["word", "sentiment"])["logit"]
                .mean()
                .unstack()
                .diff(axis=1)[1]
                .mean()
            )
        for columns in (["text", "word", "sentiment"], ["text", concept]):
            options = {"concepts": concept, "sites": site, "pool": pool, "outputs": {concept: output}, "seed": seed}
            causal = sp.audit(model, table[columns], **options)[0].causal
            case = {"model": name.split("/")[1], "concept": words if concept == "word" else concept, "output": output}
            effects = {"apparent": apparent, "true": true_effect, "edit": causal.edit_effect, "verdict": causal.verdict}
            results.append(case | {"agreement": agreement, "column": len(columns) > 2} | effects)
            print(causal.sentence, flush=True)
    print(pd.DataFrame(results).to_string(index=False, float_format="{:.2f}".format))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_subparsers(dest="mode", required=True)
    built = modes.add_parser("built")
    built.add_argument("case_count", type=int, nargs="?", default=304)
    built.add_argument("first_seed", type=int, nargs="?", default=100_000)
    modes.add_parser("real").add_argument("seed", type=int, nargs="?", default=0)
    arguments = parser.parse_args()
    if arguments.mode == "built":
        run_synthetic_cases(arguments.case_count, arguments.first_seed)
    else:
        run_real_cases(arguments.seed)
