"""Track the circles that form as a network groks modular addition, and test them by rotating an operand."""

from collections.abc import Iterator
from copy import deepcopy

import pandas as pd
import torch
from torch import Tensor

import shapeprobe as sp
from shapeprobe.studies.grokking.network import ModularAdder, split_operand_pairs, train_adder
from shapeprobe.toolkit import heat_map, lines

MODULUS = 59
CHECKPOINT_STEPS = (0, 100, 200, 400, 600, 800, 1200, 2000, 3000)
# A Fourier frequency is reported if it has at least this fraction of the embedding's variance.
_MIN_POWER_FRACTION = 0.02


def run_study(
    seed: int = 0, device: str | None = None, modulus: int = MODULUS, steps: tuple[int, ...] = CHECKPOINT_STEPS
) -> sp.Study:
    generator = torch.Generator().manual_seed(seed)
    network, (pairs, is_test) = ModularAdder(modulus, generator), split_operand_pairs(modulus, generator)
    table, accuracies, spectra = pd.DataFrame({"a": pairs[:, 0].numpy()}), [], []

    def iterate_checkpoints() -> Iterator[tuple[int, ModularAdder]]:
        for step in train_adder(network, pairs[~is_test], steps):
            frozen = deepcopy(network).requires_grad_(False)
            correct = (frozen(pairs).argmax(1) == pairs.sum(1) % modulus).float()
            accuracies.append((float(correct[~is_test].mean()), float(correct[is_test].mean())))
            spectra.append(compute_power_spectrum(frozen.embedding))
            yield step, frozen

    keywords: sp.DataKeywords = {"kinds": {"a": "numeric"}, "split": is_test.numpy(), "seed": seed, "device": device}
    timeline = sp.track(
        iterate_checkpoints(), table, count=len(steps), inputs=pairs, sites="operands", causal="none", **keywords
    )
    network.requires_grad_(False)
    x = network.operands(network.embedding[pairs])
    findings = sp.explain({"operands": x}, table, **keywords)
    geometry = findings[0].geometry
    fourier_frequencies = [turns for turns, fraction in enumerate(spectra[-1], 1) if fraction >= _MIN_POWER_FRACTION]
    frequencies = sorted(round(modulus / circle.period) for circle in geometry.circles) if geometry else []
    edits = measure_edit_accuracies(network, x, pairs, is_test, geometry, generator)
    summary = {
        "modulus": modulus,
        "train_accuracy": accuracies[-1][0],
        "test_accuracy": accuracies[-1][1],
        "kind": geometry and geometry.kind,
        "frequencies": frequencies,
        "fourier_frequencies": fourier_frequencies,
        "held_out_pairs": int(is_test.sum()),
        "edit_accuracy": edits,
    }
    explained = [cell.geometry["variance_explained"] if cell.geometry else 0.0 for cell in timeline.cells]
    introduction = [
        _describe_training(modulus, steps, accuracies),
        f"Take the operand a. {geometry.sentence if geometry else 'No layout beats shuffled labels.'}"
        f" A Fourier transform of the embedding shows {', '.join(map(str, fourier_frequencies)) or 'none'}"
        f" (each with {_MIN_POWER_FRACTION:.0%} of the variance or more).",
        f"Moving a along its geometry to another value gives the predicted sum on {edits['geometry']:.1%} of"
        f" {int(is_test.sum()):,} held-out pairs. The same move kept to the best single direction gives"
        f" {edits['best_direction']:.1%}, and a random move of the same size {edits['random']:.1%}.",
    ]
    curves = {"training accuracy": [r[0] for r in accuracies], "test accuracy": [r[1] for r in accuracies]}
    caption = "No reader: the network's own accuracy on all pairs, and the share that the operand's geometry explains."
    curve_figure = lines("Grokking", steps, curves | {"variance on circles": explained}, ("step", "share"), caption)
    turns, names = [str(k) for k in range(1, modulus // 2 + 1)], [cell.checkpoint for cell in timeline.cells]
    caption = f"No reader: each frequency's share of the variance in the embeddings of all {modulus} operands."
    fourier_map = heat_map(
        "The embedding's Fourier spectrum",
        spectra,
        names,
        turns,
        (0, max(spectra[-1])),
        ("turns", "step"),
        caption=caption,
    )
    rows = [
        [cell.checkpoint, *scores, cell.kind or "none", len(cell.geometry["circles"]) if cell.geometry else 0, fraction]
        for cell, scores, fraction in zip(timeline.cells, accuracies, explained, strict=True)
    ]
    header = ["step", "training accuracy", "test accuracy", "geometry", "circles", "variance explained"]
    figures = [figure for name, figure in findings.figures().items() if "/geometry-" in name]
    sections = [
        sp.Section(text=introduction),
        sp.Section("Through training", table=[header, *rows], figures=[curve_figure, fourier_map]),
        sp.Section("The circles", figures=figures),
    ]
    data = {"findings": findings.records(), "timeline": timeline.to_dict()}
    return sp.Study(f"Grokking addition modulo {modulus}", summary, sections, data)


def compute_power_spectrum(embedding: Tensor) -> list[float]:
    """Return the fraction of the variance of ``embedding`` at frequencies 1, 2, …."""
    power = torch.fft.rfft(embedding, dim=0)[1:].abs().square().sum(1)
    return (power / power.sum()).tolist()


def measure_edit_accuracies(
    network: ModularAdder,
    x: Tensor,
    pairs: Tensor,
    is_test: Tensor,
    geometry: sp.Geometry | None,
    generator: torch.Generator,
) -> dict[str, float]:
    """Return the test accuracy on the counterfactual sum, for each method of editing the first operand."""
    modulus, rows = len(network.embedding), x[is_test]
    new_operands = (pairs[is_test, 0] + torch.randint(1, modulus, (len(rows),), generator=generator)) % modulus
    expected = (new_operands + pairs[is_test, 1]) % modulus

    def measure_accuracy(delta: Tensor) -> float:
        return float((network.compute_logits(rows + delta).argmax(1) == expected).float().mean())

    delta = geometry.write(rows, new_operands) - rows if geometry else torch.zeros_like(rows)
    exact_delta = network.operands(network.embedding[torch.stack([new_operands, pairs[is_test, 1]], 1)]) - rows
    # An upper bound for one direction: the best principal axis of the exact edits, selected on the test pairs.
    axes = torch.linalg.svd(exact_delta, full_matrices=False).Vh
    noise = torch.nn.functional.normalize(torch.randn(rows.shape, generator=generator))
    return {
        "geometry": measure_accuracy(delta),
        "best_direction": max(measure_accuracy((exact_delta @ axis)[:, None] * axis) for axis in axes),
        "random": measure_accuracy(noise * delta.norm(dim=1, keepdim=True)),
        "full_patch": measure_accuracy(exact_delta),
    }


def _describe_training(modulus: int, steps: tuple[int, ...], accuracies: list[tuple[float, float]]) -> str:
    memorised, grokked = (next((i for i, scores in enumerate(accuracies) if scores[k] >= 0.99), None) for k in (0, 1))
    text = f"A network learns a + b modulo {modulus} from about half of all pairs."
    if memorised is not None:
        test_accuracy = accuracies[memorised][1]
        text += f" By step {steps[memorised]:,} it knows them, and gets {test_accuracy:.0%} of the others right."
    if grokked is None:
        return f"{text} At step {steps[-1]:,} it gets {accuracies[-1][1]:.0%} of the others, so it has not yet grokked."
    return f"{text} By step {steps[grokked]:,} it gets {accuracies[grokked][1]:.0%}."
