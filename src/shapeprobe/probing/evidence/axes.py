"""Rotate a shape's free axes to interpretable directions: label directions first, then independent components."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.analysis.discriminative_words import count_words, find_discriminative_words
from shapeprobe.core.numerics import Random, orthonormalise_matrices
from shapeprobe.probing.results.evidence import AxisEnd, ShapeAxis
from shapeprobe.shapes import FittedShape
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.solvers.ridge import solve_least_squares
from shapeprobe.solvers.scores import compute_auroc

_MAX_AXIS_COUNT = 6
_MIN_ALIGNMENT_AUROC, _MIN_ALIGNMENT_R2 = 0.85, 0.5
# The mean distance from the centre, in standard deviations; a normal variable has 0.80.
_BIMODALITY_THRESHOLD = 0.82
_EXAMPLE_COUNT = 5


@dataclass(frozen=True, eq=False)
class LabelledAxes:
    directions: Tensor  # [k, rank]: whitened unit vectors that span the shape's subspace
    labels: list[str | None]  # the column aligned with each direction

    @property
    def column_names(self) -> list[str]:
        return [label for label in self.labels if label]


def find_interpretable_axes(fitted: FittedShape, sample: SiteSample, columns: Sequence[str]) -> LabelledAxes:
    slopes = fitted.frame.to_whitened(sample.basis)[:, :-1]
    span = torch.linalg.svd(slopes, full_matrices=False).Vh[: min(fitted.dims, _MAX_AXIS_COUNT)]
    train, val = sample.train.z @ span.T, sample.val.z @ span.T
    aligned = []
    for name in columns:
        column, validation_column = sample.train.columns[name], sample.val.columns[name]
        if name != fitted.form.name and column.output_count == 1:
            fit = solve_least_squares(train, column.centred, column.weights)
            predicted = val @ fit[:-1] + fit[-1]
            score, threshold = (
                (validation_column.score(predicted), _MIN_ALIGNMENT_R2)
                if column.numeric
                else (compute_auroc(predicted, validation_column) or 0, _MIN_ALIGNMENT_AUROC)
            )
            if score >= threshold:
                aligned.append((name in fitted.shape.context, score, name, normalize(fit[:-1, 0], dim=0)))
    selected, labels = span.new_zeros(0, len(span)), list[str | None]()
    for _, _, name, direction in sorted(aligned, key=lambda entry: entry[:2], reverse=True):
        if len(selected) < len(span) and (_compute_complement(selected) @ direction).norm() > 0.5:
            selected, labels = torch.cat([selected, direction[None]]), [*labels, name]
    free = _compute_complement(selected)
    if len(free) > 1:
        free = (
            _find_independent_axes(train[:: -(-len(train) // 4000)] @ free.T, Random(sample.seed, span.device)) @ free
        )
    return LabelledAxes(torch.cat([selected, free]) @ span, [*labels, *[None] * len(free)])


def _compute_complement(rows: Tensor) -> Tensor:
    return torch.linalg.qr(rows.T, mode="complete").Q.T[len(rows) :]


def _find_independent_axes(whitened: Tensor, random: Random) -> Tensor:
    """Return bimodal axes of the ``whitened`` rows if any exist; otherwise the least Gaussian axes, by FastICA.

    Two binary factors form four clusters, where FastICA is as likely to point at the clusters as between them.
    """
    size = whitened.shape[1]
    rotations = bimodal_rotations = torch.linalg.qr(random.normal(6, size, size)).Q
    for _ in range(25):
        bimodal_rotations = orthonormalise_matrices((bimodal_rotations @ whitened.T).sign() @ whitened)
    distances = (bimodal_rotations @ whitened.T).abs().mean((1, 2))
    if distances.max() > _BIMODALITY_THRESHOLD:
        return bimodal_rotations[distances.argmax()]
    for _ in range(25):
        nonlinearity = (rotations @ whitened.T).tanh()
        rotations = orthonormalise_matrices(
            nonlinearity @ whitened / len(whitened) - (1 - nonlinearity.square()).mean(-1, keepdim=True) * rotations
        )
    # E log cosh of a standard normal variable.
    contrast = ((rotations @ whitened.T).clamp(-20, 20).cosh().log().mean(-1) - 0.3746).square().sum(-1)
    return rotations[contrast.argmax()]


def describe_axis_ends(label: str | None, values: Tensor, texts: Sequence[str]) -> ShapeAxis:
    """Return the ``texts`` with the lowest and highest ``values``, and each half's most discriminative words."""
    order = values.argsort().tolist()
    half = len(order) // 2
    low, high = (count_words(texts[row] for row in side) for side in (order[:half], order[half:]))
    return ShapeAxis(
        label=label,
        low=AxisEnd(
            examples=[texts[row] for row in order[:_EXAMPLE_COUNT]], words=find_discriminative_words(low, high)
        ),
        high=AxisEnd(
            examples=[texts[row] for row in order[::-1][:_EXAMPLE_COUNT]], words=find_discriminative_words(high, low)
        ),
    )
