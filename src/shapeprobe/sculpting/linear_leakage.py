"""Linear decodability of a concept from a sculpted state, measured by AUROC because accuracy can mask leakage."""

from collections.abc import Mapping
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random
from shapeprobe.probing.results.summary import LinearReadability
from shapeprobe.shapes.contexts import split_by_context, varies_in_every_slice
from shapeprobe.solvers.linear import fit_linear
from shapeprobe.solvers.logistic import DesignMatrix
from shapeprobe.solvers.scores import compute_auroc, find_best_threshold
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis

MAX_POOLED_DEVIATION, MAX_SLICE_DEVIATION = 0.05, 0.1
_INVERSE_PENALTIES = (1.0, 10_000.0)


def measure_linear_leakage(
    state: Tensor,
    size: int,
    concept: str,
    columns: Mapping[str, Target],
    excluded: tuple[str, ...],
    test: Tensor,
) -> LinearReadability:
    """Fit standardised probes at C = 1 and 10,000 outside ``test``, and report the test AUROC further from 0.5."""
    target = columns[concept]
    contexts = {
        n: c.to_categorical()
        for n, c in columns.items()
        if n != concept and n not in excluded and varies_in_every_slice(target, c.to_categorical())
    }
    parts = {"": [target]} | {name: split_by_context(target, context) for name, context in contexts.items()}
    aurocs = {
        name: [
            fmean(pair) for pair in zip(*(_compute_aurocs(state, part, test) for part in slice_targets), strict=True)
        ]
        for name, slice_targets in parts.items()
    }
    worst = {name: max(values, key=lambda value: abs(value - 0.5)) for name, values in aurocs.items()}
    pooled = worst.pop("")
    worst_slice = max(worst, key=lambda name: abs(worst[name] - 0.5), default=None)
    return LinearReadability(
        auroc=pooled,
        slice_auroc=worst,
        worst_slice=worst_slice,
        best_threshold=_score_best_threshold(state, size, target, test),
        blind=abs(pooled - 0.5) <= MAX_POOLED_DEVIATION
        and all(abs(value - 0.5) <= MAX_SLICE_DEVIATION for value in worst.values()),
    )


def _compute_aurocs(state: Tensor, target: Target, test: Tensor) -> list[float]:
    train = target.known & ~test
    basis = WhiteningBasis.fit(state[train])
    penalties = [1 / (inverse_penalty * train.sum() * basis.variance) for inverse_penalty in _INVERSE_PENALTIES]
    fits = fit_linear(DesignMatrix(basis(state[train])), [target[train]] * len(penalties), penalties, tolerance=1e-6)
    return [
        value if (value := compute_auroc(fit(basis(state[test])), target[test])) is not None else 0.5 for fit in fits
    ]


def _score_best_threshold(state: Tensor, size: int, target: Target, test: Tensor) -> float:
    """Return the balanced test accuracy of the best threshold on a unit, the class-mean axis or a shape direction."""
    shape_directions = torch.nn.functional.pad(
        normalize(Random(0, state.device).normal(64, size)), (0, state.shape[1] - size)
    )
    mean_difference = target[~test].compute_class_means(state[~test]).diff(dim=0)
    projections = (
        state @ torch.cat([shape_directions, mean_difference, torch.eye(state.shape[1], device=state.device)]).T
    )
    train_target, test_target = target[~test], target[test]
    cuts = [(column, *find_best_threshold(column[~test], train_target)) for column in projections.T]
    column, cut, sign = max(cuts, key=lambda c: train_target.score((c[2] * (c[0][~test] - c[1]))[:, None]))
    return test_target.score((sign * (column[test] - cut))[:, None])
