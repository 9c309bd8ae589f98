"""The geometry of classes: a line, a curve, a loop, a tree, a simplex or an unstructured cloud."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shapeprobe.geometry import curve, line, loop, simplex, tree
from shapeprobe.geometry.distances import ClassGram
from shapeprobe.geometry.placement import GeometrySample
from shapeprobe.geometry.plot_data import build_class_plot
from shapeprobe.geometry.points import Points
from shapeprobe.geometry.regression import TermThresholds
from shapeprobe.geometry.results import Geometry, Kind, TreeBranch
from shapeprobe.geometry.rows import ScaledRows

_MAX_LISTED_CLASSES = 16


class ParentColumn(NamedTuple):
    """A coarser label column: its class names, and the parent class index of each finer class."""

    classes: Sequence[str]
    parent_indices: Tensor


class ClassArrangement(NamedTuple):
    kind: Kind
    description: str
    #: The layout's coordinates for each class, if it has fewer dimensions than the class means.
    coordinates: Tensor | None = None
    order: list[int] | None = None
    closed: bool | None = None
    root: TreeBranch | None = None


def fit_class_geometry(
    sample: GeometrySample, classes: tuple[str, ...], thresholds: TermThresholds, parents: Sequence[ParentColumn] = ()
) -> Geometry | None:
    """Fit the geometry of ``classes``, or return ``None`` if none is significant. Each class needs fitting rows."""
    gram = ClassGram.from_sample(sample)
    if gram.p_value > thresholds.alpha:
        return None
    one_hot = Points(len(classes))
    coefficients = sample.fit_coefficients(one_hot.compute_features(sample.fit.values))
    manifold = sample.build_manifold(one_hot, coefficients, classes)
    if sample.fails_held_out_test(manifold):
        return None
    rank, axes = gram.estimate_rank(thresholds), gram.axes[1]
    arrangement = _find_arrangement(gram, rank, classes, parents, sample.rows.seed)
    if len(classes) >= curve.MIN_ORDERED_CLASSES and _is_ambiguous(arrangement, gram, thresholds):
        # Whitening the noise restores a loop that is anisotropically scaled or masked by high-variance noise.
        whitened_gram = ClassGram.from_sample(sample, whitened=True)
        alternative = _find_arrangement(
            whitened_gram, whitened_gram.estimate_rank(thresholds), classes, parents, sample.rows.seed
        )
        if alternative.closed or (alternative.closed is False and arrangement.closed is None):
            gram, rank = whitened_gram, whitened_gram.estimate_rank(thresholds)
            arrangement = alternative._replace(description=f"{alternative.description} (with the noise whitened)")
    coordinates = axes[:, :rank] if arrangement.coordinates is None else arrangement.coordinates
    return Geometry(
        kind=arrangement.kind,
        dims=coordinates.shape[1],
        **sample.summarise_variance(Points.from_features(coordinates)),
        line_variance=sample.measure_variance(Points.from_features(axes[:, :1])).value,
        p_value=gram.p_value,
        description=arrangement.description,
        manifold=manifold,
        closed=arrangement.closed,
        order=[classes[k] for k in arrangement.order] if arrangement.order else None,
        rank=rank,
        tree=arrangement.root,
        held_out=sample.rows.has_test_rows,
        picture=build_class_plot(gram, classes, arrangement.order, bool(arrangement.closed), arrangement.root),
    )


def is_ring_closed(x: Tensor, classes: Tensor, groups: Tensor, ring: list[int]) -> bool:
    """Return whether the means of ``classes``, in the cyclic order ``ring``, pass the closure test."""
    sample = GeometrySample(ScaledRows.from_activations(x, groups=groups), classes.cpu().double())
    grams = (ClassGram.from_sample(sample, whitened=whitened) for whitened in (False, True))
    closed = (loop.check_class_closure(gram, curve.cut_tours(torch.tensor(ring), gram.distances)) for gram in grams)
    return len(sample.fit.values) == len(ring) and any(closed)


def _is_ambiguous(arrangement: ClassArrangement, gram: ClassGram, thresholds: TermThresholds) -> bool:
    flat_arc = arrangement.kind == "curve" and (arrangement.closed is None or gram.estimate_rank(thresholds) == 2)
    return flat_arc or arrangement.kind in ("line", "cloud")


def _find_arrangement(
    gram: ClassGram, rank: int, classes: tuple[str, ...], parents: Sequence[ParentColumn], seed: int
) -> ClassArrangement:
    axes = gram.axes[1]
    if rank == 1 and line.is_collinear(gram):
        order = _canonicalise_order(axes[:, 0].argsort().tolist(), False)
        return ClassArrangement("line", "on a line" + _describe_order(order, classes), axes[:, :1], order, False)
    has_pattern = simplex.has_pattern(gram)
    tour = curve.find_order(gram, seed) if has_pattern else None
    if tour is None and rank == 2:
        tour = curve.find_order(gram.whiten_top_plane(), seed)
    hierarchy = (
        tree.fit_given_tree(gram, [p.parent_indices for p in parents], [p.classes for p in parents])
        if parents
        else None
    )
    if hierarchy is None and has_pattern:
        hierarchy = tree.find_tree(gram, rank)
    # A chain of nested groups can imitate a path with one parameter per edge, so a tree must fit much better.
    if tour and not (hierarchy and hierarchy.residual.adjusted_fraction <= tour.residual.adjusted_fraction / 4):
        return _arrange_along_tour(tour.classes, gram, classes)
    if hierarchy:
        root = tree.build_branches(hierarchy, classes)
        return ClassArrangement("tree", tree.describe_tree(root, hierarchy, gram), root=root)
    if simplex.is_simplex(gram, rank):
        return ClassArrangement("simplex", simplex.describe_simplex(gram))
    return ClassArrangement("cloud", "apart, at unequal distances, in no order or nesting that these rows show")


def _arrange_along_tour(tour: Tensor, gram: ClassGram, classes: tuple[str, ...]) -> ClassArrangement:
    closed, positions = loop.check_class_closure(gram, tour), tour.argsort().double() / len(tour)
    order = _canonicalise_order(tour.tolist(), bool(closed))
    if closed:
        circle = torch.view_as_real(torch.polar(torch.ones_like(positions), 2 * torch.pi * positions))
        return ClassArrangement("loop", "round a loop" + _describe_order(order, classes), circle, order, True)
    description = curve.describe_curve(2, closed) + _describe_order(order, classes)
    return ClassArrangement("curve", description, torch.stack([positions, positions.square()], 1), order, closed)


def _canonicalise_order(order: list[int], closed: bool) -> list[int]:
    """Choose the direction of ``order``, and its start if ``closed``, that is lexicographically smallest."""
    if not closed:
        return min(order, order[::-1])
    rest = order[order.index(0) + 1 :] + order[: order.index(0)]
    return [0, *min(rest, rest[::-1])]


def _describe_order(order: list[int], classes: tuple[str, ...]) -> str:
    names = [classes[k] for k in order]
    return ", in the order " + ", ".join(names if len(names) <= _MAX_LISTED_CLASSES else [*names[:4], "…", *names[-2:]])
