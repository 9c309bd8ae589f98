"""Concept directions from class means or contrast pairs, and tests of their consistency."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random, select_analysis_device
from shapeprobe.shapes import FittedShape, Linear
from shapeprobe.shapes.frame import Frame
from shapeprobe.solvers.target import Target


def _convert_class_rows(positive: Any, negative: Any) -> tuple[Tensor, Tensor]:
    """Validate ``positive`` and ``negative`` as matrices. Float64 is preserved, for checking exact constructions."""
    first, second = (torch.atleast_2d(torch.as_tensor(operand)).detach() for operand in (positive, negative))
    if first.ndim != 2 or first.shape[1:] != second.shape[1:] or not (first.numel() and second.numel()):
        raise InputError(
            f"positive and negative must be non-empty matrices of equal width,"
            f" not {tuple(first.shape)} and {tuple(second.shape)}"
        )
    if not (first.isfinite().all() and second.isfinite().all()):
        raise InputError("positive or negative contains NaN or inf")
    dtype = torch.promote_types(first.dtype, torch.float32)
    first = first.to(select_analysis_device(first.device), dtype)
    return first, second.to(first)


def direction(positive: Any, negative: Any, *, name: str = "concept", metric: Tensor | None = None) -> FittedShape:
    """Return the difference of the class means, as a linear shape that can predict, write, erase and steer.

    Parameters
    ----------
    positive, negative
        ``rows × width`` vectors of each class.
    name
        The name of the concept.
    metric
        The matrix ``M`` of an inner product ``aᵀ M b`` to read with; by default it is Euclidean.

    Returns
    -------
    FittedShape
        A linear shape whose class 1 is ``positive``.

    Examples
    --------
    >>> sp.direction([[2.0, 0.0], [2.0, 1.0]], [[0.0, 0.0], [0.0, 1.0]]).direction.tolist()
    [2.0, 0.0]
    """
    positive, negative = _convert_class_rows(positive, negative)
    difference = positive.mean(0) - negative.mean(0)
    if not difference.any():
        raise InputError("positive and negative have the same mean, so the direction is zero")
    dual = difference if metric is None else metric.to(difference) @ difference
    frame = Frame(
        (positive.mean(0) + negative.mean(0)) / 2,
        (dual / (dual @ difference))[:, None],
        difference.new_zeros(1),
        difference[None],
    )
    target_type = Target(
        name, difference.new_zeros(0, dtype=torch.long), difference.new_zeros(0, dtype=torch.bool), ("0", "1")
    )
    return FittedShape(
        Linear(), frame, {}, target_type, difference.new_full((2,), 0.5), frame(torch.cat([positive, negative])).std(0)
    )


@dataclass(frozen=True)
class DirectionCheck:
    """Leave-one-out metrics: each pair is evaluated with the direction of the other pairs."""

    #: The fraction of held-out words on the correct side of the midpoint.
    separation: float
    #: The mean cosine between a pair's difference and the others' mean: 1 if the direction is unique up to scale.
    parallel: float
    #: The same for random pairs.
    parallel_random: float
    #: The fraction of a held-out pair's difference that remains once the direction is projected out.
    left_after_projection: float
    #: The distance between the class means after projecting, as a fraction of that before.
    class_gap_after_projection: float


def check_direction(
    positive: Any, negative: Any, *, pool: Any = None, metric: Tensor | None = None, seed: int = 0
) -> DirectionCheck:
    """Test whether contrast pairs have a common direction, evaluating each pair with the direction of the others.

    Parameters
    ----------
    positive, negative
        ``pairs × width`` vectors. Row i of ``positive`` pairs with row i of ``negative``.
    pool
        The vectors that random pairs are drawn from; by default these same ones.
    metric
        The matrix ``M`` of an inner product ``aᵀ M b``; by default it is Euclidean.
    seed
        The seed for sampling random pairs.

    Returns
    -------
    DirectionCheck
        ``separation``, ``parallel`` and ``parallel_random``, and the residuals after projecting the direction out.

    Examples
    --------
    >>> words = acts["layer"][:20]
    >>> round(sp.check_direction(words + 3, words).parallel, 3)
    1.0
    """
    positive, negative = _convert_class_rows(positive, negative)
    if len(positive) != len(negative) or len(positive) < 2:
        raise InputError(
            f"positive and negative need equal row counts of at least 2, not {len(positive)} and {len(negative)}"
        )
    words = torch.cat([positive, negative]) if pool is None else torch.as_tensor(pool).to(positive)
    sample_count = min(
        50, -(-5000 // len(positive))
    )  # A mean over a few thousand random pairs has low enough variance.
    first, second = (Random(seed, words.device).uniform(2, sample_count, len(positive)) * len(words)).long()
    random_differences = words[first] - words[torch.where(first == second, (first + 1) % len(words), second)]
    if metric is not None:
        root = torch.linalg.cholesky(metric.cpu().double()).to(positive)
        positive, negative, random_differences = positive @ root, negative @ root, random_differences @ root
    differences, midpoints = positive - negative, (positive + negative) / 2
    axes, centres = (
        normalize(_compute_leave_one_out_means(differences), dim=-1),
        _compute_leave_one_out_means(midpoints),
    )
    is_correct = torch.cat([((positive - centres) * axes).sum(1) > 0, ((negative - centres) * axes).sum(1) < 0])
    residuals = differences - axes * (differences * axes).sum(1, keepdim=True)
    fitted = direction(positive, negative)
    return DirectionCheck(
        separation=float(is_correct.double().mean()),
        parallel=float(torch.cosine_similarity(differences, axes, dim=-1, eps=1e-30).mean()),
        parallel_random=float(
            torch.cosine_similarity(random_differences, _compute_leave_one_out_means(random_differences), dim=-1).mean()
        ),
        left_after_projection=float((residuals.norm(dim=1) / differences.norm(dim=1).clamp_min(1e-30)).mean()),
        class_gap_after_projection=float(
            (fitted.erase(positive).mean(0) - fitted.erase(negative).mean(0)).norm() / differences.mean(0).norm()
        ),
    )


def _compute_leave_one_out_means(rows: Tensor) -> Tensor:
    return (rows.sum(-2, keepdim=True) - rows) / (rows.shape[-2] - 1)


def entanglement(first: FittedShape | Tensor, second: FittedShape | Tensor, *, metric: Tensor | None = None) -> float:
    """Return the cosine similarity between the directions of two concepts.

    Parameters
    ----------
    first, second
        Results of ``direction``, linear readers, or vectors.
    metric
        The matrix ``M`` of an inner product ``aᵀ M b``; by default it is Euclidean.

    Returns
    -------
    float
        0 if either concept can change without the other.

    Examples
    --------
    >>> sp.entanglement(sp.direction([[1.0, 0.0]], [[0.0, 0.0]]), sp.direction([[3.0, 4.0]], [[0.0, 0.0]]))
    0.6
    """
    a, b = (
        operand.direction if isinstance(operand, FittedShape) else torch.as_tensor(operand)
        for operand in (first, second)
    )
    pair = torch.stack([a.cpu(), b.cpu()]).double()
    products = pair @ (pair if metric is None else pair @ metric.to(pair)).T
    return float(products[0, 1] / products.diagonal().prod().sqrt())
