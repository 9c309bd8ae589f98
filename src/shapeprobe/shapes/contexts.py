"""Partitioning rows into slices by context columns, and scoring each partition's interaction with a concept."""

from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import apply_linear, solve_assignment
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.shapes.screening import compute_val_residuals
from shapeprobe.solvers.linear import LinearFit
from shapeprobe.solvers.spectrum import compute_shrinkage
from shapeprobe.solvers.target import Target

MAX_SLICES = 12
_MIN_ROWS_PER_CLASS = 5
_MAX_PAIRED_CONTEXTS = 16
_SCREEN_ROWS = 8000
_MAX_SCREENED_CONTEXTS, _SHORTLIST_SIZE = 24, 8
_SHORTLIST_ROWS = 2000


class ScoredSlicing(NamedTuple):
    names: tuple[str, ...]
    strength: float  # a z score on validation rows


def cross_contexts(contexts: list[Target]) -> Target:
    """Return a target with one class per combination of the values of ``contexts``, the last varying fastest."""
    first, *rest = (context.to_categorical() for context in contexts)
    for other in rest:
        classes = tuple(f"{a}, {b}" for a in first.classes for b in other.classes)
        values = first.values * len(other.classes) + other.values
        first = Target(f"{first.name}, {other.name}", values, first.known & other.known, classes)
    return first


def binarise_by_sign(name: str, coordinate: Tensor) -> Target:
    return Target(name, (coordinate > 0).long(), torch.ones_like(coordinate, dtype=torch.bool), ("0", "1"))


def split_by_context(target: Target, context: Target) -> list[Target]:
    return [target.mask_labels(context.known & (context.values == s)) for s in range(len(context.classes))]


def varies_in_every_slice(target: Target, context: Target) -> bool:
    if len(context.classes) > MAX_SLICES:
        return False
    known = target.known & context.known
    if target.numeric:
        return bool(context.mask_labels(known).class_counts.min() >= 2 * _MIN_ROWS_PER_CLASS)
    cells = context.values[known] * len(target.classes) + target.values[known]
    counts = torch.bincount(cells, minlength=len(context.classes) * len(target.classes))
    return bool(((counts.view(len(context.classes), -1) >= _MIN_ROWS_PER_CLASS).sum(1) >= 2).all())


def match_classes(z: Tensor, parts: list[Target]) -> Tensor:
    """Return ``[slices, classes]`` indices: the class of the first slice that matches each class of each slice."""
    patterns = []
    for part in parts:
        present = (part.class_counts > 0)[:, None]
        means = part.compute_class_means(z)
        patterns.append((means - means.sum(0) / present.sum()) * present)
    return torch.stack([solve_assignment(pattern @ patterns[0].T) for pattern in patterns])


def relabel_target(target: Target, context: Target, permutations: Tensor) -> Target:
    values = permutations[context.values, target.values]
    return Target(f"{target.name} relative to {context.name}", values, target.known & context.known, target.classes)


def rank_slicings(sample: SiteSample, concept: str, *, unexplained: bool = True) -> list[ScoredSlicing]:
    """Rank contexts by the validation z score of the label × context interaction fitted on training rows.

    With ``unexplained``, the score uses the linear probe's residuals, and pairs of columns are also ranked.
    """
    train, val = sample.train.columns, sample.val.columns
    others = [name for name in _shortlist_contexts(sample, concept) if name != concept]
    singles = [name for name in others if varies_in_every_slice(train[concept], train[name].to_categorical())]
    binary = [name for name in singles if train[name].to_categorical().binary][: _MAX_PAIRED_CONTEXTS * unexplained]
    slicings = [(name,) for name in singles] + list(combinations(binary, 2))
    signs = {
        name: (_encode_context(train[name].to_categorical()), _encode_context(val[name].to_categorical()))
        for name in singles
    }
    strengths = _score_interactions(
        sample, concept, [[signs[name] for name in names] for names in slicings], unexplained
    )
    return sorted(map(ScoredSlicing, slicings, strengths), key=lambda slicing: -slicing.strength)


def score_gate(sample: SiteSample, concept: str, gate: LinearFit) -> float:
    """Return the validation z score of the interaction between ``concept`` and the sign of ``gate``."""
    train, val = (_encode_context(binarise_by_sign("gate", gate(rows.z)[:, 0])) for rows in (sample.train, sample.val))
    return _score_interactions(sample, concept, [[(train, val)]], unexplained=True)[0]


def _score_interactions(
    sample: SiteSample, concept: str, slicings: list[list[tuple[Tensor, Tensor]]], unexplained: bool
) -> list[float]:
    """Return a z score for each of ``slicings``: a list of contexts, each as (training, validation) encodings."""
    target = sample.train.columns[concept]
    stride, prior = -(-len(target) // _SCREEN_ROWS), compute_shrinkage(sample.basis.variance, sample.depth)
    z, label, val_label = (
        sample.train.z[::stride],
        _encode_label(target[::stride]),
        _encode_label(sample.val.columns[concept]),
    )
    if unexplained:
        val_label = (
            compute_val_residuals(sample, concept)[:, :MAX_SLICES] * sample.val.columns[concept].weights[:, None]
        )
    strengths = []
    for contexts in slicings:
        train_terms = _compute_interaction(label, [signs[::stride] for signs, _ in contexts])
        val_terms = _compute_interaction(val_label, [signs for _, signs in contexts])
        terms = (apply_linear(sample.val.z, train_terms.T @ z * prior) * val_terms).sum(1)
        strengths.append(float(terms.sum() / terms.norm().clamp_min(1e-20)))
    return strengths


def _shortlist_contexts(sample: SiteSample, concept: str) -> list[str]:
    """Return the contexts with the largest training interactions, to keep run time linear in the concept count."""
    if len(sample.contexts) <= _MAX_SCREENED_CONTEXTS:
        return sample.contexts

    def encode_all_contexts() -> tuple[Tensor, Tensor]:
        signs = [
            _encode_context(sample.train.columns[name].to_categorical())[:_SHORTLIST_ROWS] for name in sample.contexts
        ]
        context_indices = torch.tensor(
            [index for index, encoding in enumerate(signs) for _ in encoding.T], device=signs[0].device
        )
        return normalize(torch.cat(signs, 1).T).contiguous(), context_indices

    signs, context_indices = sample.get_or_compute("signs", encode_all_contexts)
    label, z = (
        _encode_label(sample.train.columns[concept])[:_SHORTLIST_ROWS],
        sample.train.z[:_SHORTLIST_ROWS, : sample.depth],
    )
    magnitudes = sum(
        (apply_linear(signs, (z * column[:, None]).T).square().sum(1) for column in label.T), signs.new_zeros(())
    )
    best = magnitudes.new_zeros(len(sample.contexts)).scatter_reduce_(0, context_indices, magnitudes, "amax")
    return [sample.contexts[index] for index in best.topk(_SHORTLIST_SIZE).indices.sort().values.tolist()]


def _encode_context(context: Target) -> Tensor:
    return context.centred * context.known[:, None]


def _encode_label(target: Target) -> Tensor:
    return target.centred[:, :MAX_SLICES] * target.weights[:, None]


def _compute_interaction(label: Tensor, contexts: list[Tensor]) -> Tensor:
    for context in contexts:
        label = (label[:, :, None] * context[:, None]).flatten(1)
    return label
