"""The study's probes. Scores are unweighted accuracy over all 64 squares, as in the published work."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import shapeprobe as sp
from shapeprobe.studies.othello.boards import BoardPositions
from shapeprobe.studies.othello.gpt import OthelloGPT


@dataclass(frozen=True, eq=False)
class CapturedPositions:
    """Positions with their activations."""

    positions: BoardPositions
    acts: "sp.Activations"

    @classmethod
    def from_positions(cls, model: OthelloGPT, positions: BoardPositions) -> "CapturedPositions":
        return cls(positions, positions.capture_activations(model))


def fit_linear_probe(x: Any, labels: NDArray[Any], device: str | None) -> "sp.LinearProbe":
    return sp.LinearProbe(C=1.0, tol=1e-3, device=device).fit(x, labels)


def get_class_weights(probe: "sp.LinearProbe") -> Tensor:
    """Return the ``[64, 2, width]`` weights of ``probe`` for classes 1 and 2 of each square."""
    weights, row = [], 0
    for classes in probe.classes_:
        # A centre square is never empty, so it has a single logit for class 2 against class 1.
        weights.append(
            np.stack([-probe.coef_[row], probe.coef_[row]]) / 2 if len(classes) == 2 else probe.coef_[row + 1 : row + 3]
        )
        row += 1 if len(classes) == 2 else 3
    return torch.tensor(np.stack(weights)).float()


def compute_colour_axes(probe: "sp.LinearProbe") -> Tensor:
    """Return each square's unit direction from class 1 toward class 2, ``[64, width]``."""
    return torch.nn.functional.normalize(get_class_weights(probe).diff(dim=1)[:, 0])


def probe_by_parity(
    train: CapturedPositions, test: CapturedPositions, site: str, device: str | None
) -> dict[str, float]:
    """Fit black/white probes at ``site`` on odd and on even moves, and score their transfer across parity."""
    odd, test_odd = (split.positions.move_number % 2 == 1 for split in (train, test))
    probes = [fit_linear_probe(train.acts[site][rows], train.positions.colour[rows], device) for rows in (odd, ~odd)]
    colour, predicted = test.positions.colour, probes[0].predict(test.acts[site])
    return {
        "odd_moves": float((predicted == colour)[test_odd].mean()),
        "even_moves": probes[1].score(test.acts[site][~test_odd], colour[~test_odd]),
        "cosine": float((compute_colour_axes(probes[0]) * compute_colour_axes(probes[1])).sum(1).mean()),
        "odd_probe_on_even_moves": float((predicted == colour)[~test_odd].mean()),
        "with_colours_swapped": float((-predicted % 3 == colour)[~test_odd].mean()),
    }
