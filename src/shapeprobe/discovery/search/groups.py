"""Small, isolated groups of rows that have an order, such as the weekdays among thousands of words.

With one row per entity the rows cannot be split, so the principal components are: an order must fit both the even and
the odd components, which are uncorrelated. The null sample is the same rows with random component signs.
"""

from dataclasses import dataclass
from math import lgamma, log

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random, apply_linear
from shapeprobe.discovery.search.halves import TimeBudget
from shapeprobe.geometry import curve
from shapeprobe.geometry.distances import ClassGram, compute_squared_distances, remove_offsets

_MIN_GROUP_SIZE, _MAX_GROUP_SIZE = 6, 32
_NEIGHBOUR_COUNT = 48
_SIZES_PER_SEED = 2
# In a loop, the proximity of every adjacent pair is at least this fraction of the mean over adjacent pairs.
_MIN_PROXIMITY_RATIO = 0.4
# On each half of the components, the order must explain this fraction of the variance in pairwise distances.
_MIN_CLARITY = 0.65


@dataclass(frozen=True, eq=False)
class OrderedGroup:
    #: The member indices in order, and their coordinates on the group's first two principal axes.
    members: list[int]
    plane: Tensor
    closed: bool
    #: The fraction of distance variance that the order explains, minimised over the two halves of the components.
    clarity: float
    #: The log likelihood ratio of the order against no order, penalised for the number of possible orders.
    evidence: float
    #: Whether ``evidence`` is significant after correction for the number of groups tested.
    settled: bool


def find_ordered_groups(scores: Tensor, random: Random, budget: TimeBudget) -> list[OrderedGroup]:
    """Return disjoint ordered groups, loops first, from unwhitened ``[entities, components]`` ``scores``."""
    if len(scores) < _NEIGHBOUR_COUNT or scores.shape[1] < 2 * _MIN_GROUP_SIZE:
        return []
    unit_vectors = normalize(scores)
    members, margins, similarities = _grow_groups(unit_vectors)
    null_similarities = _grow_groups(unit_vectors * random.normal(*unit_vectors.shape).sign())[2]
    # A group's cosine distance must be at most 0.75 of the smallest for its size in the null sample.
    margins = margins.masked_fill(1 - similarities > 0.75 * (1 - null_similarities.amax(0)), 0)
    best = margins.topk(_SIZES_PER_SEED)
    seeds, ranks = (best.values > 0).nonzero().T
    seed_members, sizes = members[seeds].tolist(), (best.indices[seeds, ranks] + _MIN_GROUP_SIZE).tolist()
    groups = sorted({tuple(sorted(rows[:size])) for rows, size in zip(seed_members, sizes, strict=True)})
    ordered = (_order_group(list(group), unit_vectors, len(groups)) for group in groups if budget.has_time_left())
    selected, used_rows = [], set[int]()
    for group in sorted(filter(None, ordered), key=lambda group: (not group.closed, -group.evidence)):
        if used_rows.isdisjoint(group.members):
            selected.append(group)
            used_rows.update(group.members)
    return selected


def _grow_groups(unit_vectors: Tensor) -> tuple[Tensor, ...]:
    """Grow a group from each of ``unit_vectors`` by repeatedly adding the neighbour of highest mean cosine.

    Returns the members in insertion order and, for each group size, the least similar member's margin over the next
    candidate, and that member's mean cosine.
    """
    parts = []
    for seeds in unit_vectors.split(512):
        neighbours = apply_linear(seeds, unit_vectors).topk(_NEIGHBOUR_COUNT).indices
        cosines = (points := unit_vectors[neighbours]) @ points.mT
        seed_indices = torch.arange(len(neighbours), device=unit_vectors.device)
        is_member = torch.zeros_like(neighbours, dtype=torch.bool)
        sums = torch.zeros_like(cosines[:, 0])
        next_member = torch.zeros_like(seed_indices)
        order = []
        margins = []
        similarities = []
        for size in range(1, _MAX_GROUP_SIZE + 1):
            is_member[seed_indices, next_member] = True
            order.append(neighbours[seed_indices, next_member])
            sums = sums + cosines[seed_indices, next_member]
            next_similarity, next_member = sums.masked_fill(is_member, -torch.inf).max(1)
            if size >= _MIN_GROUP_SIZE:
                similarities.append((sums.masked_fill(~is_member, torch.inf).amin(1) - 1) / (size - 1))
                margins.append(similarities[-1] - next_similarity / size)
        parts.append([torch.stack(part, 1) for part in (order, margins, similarities)])
    return tuple(torch.cat(part) for part in zip(*parts, strict=True))


def _order_group(members: list[int], unit_vectors: Tensor, test_count: int) -> OrderedGroup | None:
    points = unit_vectors[members].cpu().double()
    points = points - points.mean(0)
    gram_matrix, member_count = points @ points.T, len(members)
    class_gram = ClassGram(gram_matrix, gram_matrix[None], torch.zeros_like(gram_matrix[None]))
    tour, residual = curve.find_shortest_tour(class_gram)
    if not residual.is_small:
        return None
    points, distances = points[tour], class_gram.distances[tour][:, tour]
    proximities = _compute_step_proximities(distances)
    loop_residual = curve.compute_order_residual(distances, closed=True)
    closed = loop_residual.is_small and bool(proximities.min() >= _MIN_PROXIMITY_RATIO * proximities.mean())
    halves = (compute_squared_distances(half @ half.T) for half in (points[:, ::2], points[:, 1::2]))
    clarity = 1 - max(curve.compute_order_residual(half, closed=closed).adjusted_fraction for half in halves)
    fit = loop_residual if closed else curve.compute_order_residual(distances, closed=False)
    evidence = -fit.degrees_of_freedom / 2 * log(fit.adjusted_fraction) - lgamma(member_count + (not closed)) + log(2)
    settled = evidence > log(test_count / 0.05)
    # Most groups have a dominant axis and so fit some open path; report one only if it is significant.
    is_reportable = evidence > log(10) if closed else settled and fit.is_small and bool(proximities[:-1].min() > 0)
    if clarity < _MIN_CLARITY or not is_reportable:
        return None
    return OrderedGroup([members[k] for k in tour], class_gram.axes[1][tour, :2], closed, clarity, evidence, settled)


def _compute_step_proximities(distances: Tensor) -> Tensor:
    """Return the negated offset-corrected distance from each member to the next; the last entry closes the loop."""
    member_count = len(distances)
    first, second = torch.triu_indices(member_count, member_count, 1)
    proximities = -remove_offsets(distances)
    return torch.cat([proximities[second - first == 1], proximities[second - first == member_count - 1]])
