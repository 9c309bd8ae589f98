"""Tree geometry: nested groups of classes. Each group adds a direction, so squared distances add along edges."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.special import betainc
from torch import Tensor

from shapeprobe.core.text import join_names
from shapeprobe.geometry.distances import (
    ClassGram,
    DistanceResidual,
    compute_squared_distances,
    get_upper_triangle,
    remove_offsets,
)
from shapeprobe.geometry.results import TreeBranch

_ALPHA = 0.01
# An edge shorter than this fraction of the mean squared distance does not define a group.
_MIN_EDGE_FRACTION = 0.05
# The maximum RMS distance error of groups from label columns, as a fraction of the mean squared distance.
_MAX_ERROR_FRACTION = 0.25
_MAX_LISTED_CLASSES = 12


class ClassHierarchy(NamedTuple):
    """Nested groups of classes. ``groups`` is a ``[groups, classes]`` membership mask."""

    groups: Tensor
    residual: DistanceResidual
    names: Sequence[str] = ()


def find_tree(gram: ClassGram, rank: int) -> ClassHierarchy | None:
    """Return the average-linkage groups if they explain the distances significantly, otherwise ``None``."""
    from scipy.cluster.hierarchy import linkage

    count, centred_distances = len(gram.inner), remove_offsets(gram.distances)
    members = list(torch.eye(count, dtype=torch.bool))
    for first, second, *_ in linkage((centred_distances - centred_distances.min()).numpy(), "average")[:-1]:
        members.append(members[int(first)] | members[int(second)])
    groups = torch.stack(members[count:])
    groups = groups[groups.sum(1) < count - 1]
    min_edge_length = _MIN_EDGE_FRACTION * get_upper_triangle(gram.distances).mean()
    while len(groups):
        basis = remove_offsets(_compute_split_matrices(groups))
        inverse = torch.linalg.pinv(basis @ basis.T, rtol=1e-9, hermitian=True)
        edges, bootstrap_edges = (
            remove_offsets(d) @ basis.T @ inverse for d in (gram.distances, compute_squared_distances(gram.draws))
        )
        is_significant = edges > (3 * bootstrap_edges.std(0)).clamp_min(min_edge_length)
        if is_significant.all():
            break
        groups = groups[is_significant]
    # Random points in few dimensions also form groups, but more groups than ``rank`` cannot each have a direction.
    if not 0 < len(groups) <= rank or not (residual := DistanceResidual.from_basis(gram.distances, basis)).is_small:
        return None
    # Apply a Bonferroni correction for the number of ways to choose groups of these sizes.
    log_test_count = sum(
        math.log(math.comb(int(_find_parent_group(groups, group).sum()), int(group.sum()))) for group in groups
    )
    p = betainc(residual.degrees_of_freedom / 2, residual.parameters / 2, float(residual.fraction))
    return ClassHierarchy(groups, residual) if p == 0 or math.log(p) + log_test_count < math.log(_ALPHA) else None


def fit_given_tree(gram: ClassGram, parents: Sequence[Tensor], names: Sequence[Sequence[str]]) -> ClassHierarchy | None:
    """Return the hierarchy defined by coarser label columns, if each adds edges of significantly positive length.

    ``parents`` has, for each such column, the group index of every class. A class that is the only member of its group
    has no separate leaf edge.
    """
    count = len(gram.inner)
    levels = [parent == parent.unique()[:, None] for parent in sorted(parents, key=lambda p: len(p.unique()))]
    finest = levels[-1]
    leaves = torch.eye(count, dtype=torch.bool)[(finest.sum(1)[:, None] * finest).sum(0) > 1]
    basis = torch.cat(
        [
            torch.stack([get_upper_triangle(_compute_split_matrices(level).sum(0)) for level in levels]),
            get_upper_triangle(_compute_split_matrices(leaves)),
        ]
    )
    solve = torch.linalg.pinv(basis @ basis.T, rtol=1e-9, hermitian=True)[: len(levels)] @ basis
    edges = get_upper_triangle(gram.distances) @ solve.T
    bootstrap_edges = get_upper_triangle(compute_squared_distances(gram.draws)) @ solve.T
    mean = get_upper_triangle(gram.distances).mean()
    if not (edges > (2.6 * bootstrap_edges.std(0)).clamp_min(_MIN_EDGE_FRACTION * mean / 2)).all():
        return None
    groups = torch.cat(levels)
    residual = DistanceResidual.from_basis(gram.distances, remove_offsets(_compute_split_matrices(groups)))
    rms_error = (residual.fraction * remove_offsets(gram.distances).square().mean()).sqrt() if count > 3 else 0
    order = sorted(range(len(parents)), key=lambda i: len(parents[i].unique()))
    labels = [names[i][group] for i in order for group in parents[i].unique().tolist()]
    return ClassHierarchy(groups, residual, labels) if rms_error <= _MAX_ERROR_FRACTION * mean else None


def _compute_split_matrices(groups: Tensor) -> Tensor:
    """Return ``[groups, classes, classes]`` indicators of the class pairs that each group's edge separates."""
    return (groups[:, :, None] != groups[:, None]).double()


def _find_parent_group(groups: Tensor, group: Tensor) -> Tensor:
    ancestors = groups[(groups >= group).all(1) & (groups.sum(1) > group.sum())]
    return ancestors[ancestors.sum(1).argmin()] if len(ancestors) else torch.ones_like(group)


def build_branches(hierarchy: ClassHierarchy, classes: Sequence[str]) -> TreeBranch:
    subtrees = {frozenset([k]): TreeBranch(name=name) for k, name in enumerate(classes)}
    # Among groups of equal size, process the finer column's groups (higher indices) first.
    for i in sorted(range(len(hierarchy.groups)), key=lambda i: (int(hierarchy.groups[i].sum()), -i)):
        members = frozenset(hierarchy.groups[i].nonzero()[:, 0].tolist())
        name = hierarchy.names[i] if hierarchy.names else ""
        children = [subtrees.pop(key) for key in sorted(subtrees, key=min) if key <= members]
        subtrees[members] = (
            children[0] if len(children) == 1 and children[0].name == name else TreeBranch(name=name, children=children)
        )
    return TreeBranch(children=[subtrees[key] for key in sorted(subtrees, key=min)])


def describe_tree(root: TreeBranch, hierarchy: ClassHierarchy, gram: ClassGram) -> str:
    def format_branch(branch: TreeBranch) -> str:
        inside = ", ".join(map(format_branch, branch.children))
        return f"{branch.name} ({inside})".strip() if inside else branch.name

    hops = get_upper_triangle(_compute_split_matrices(hierarchy.groups)).sum(0)
    lengths = (
        get_upper_triangle(torch.cat([gram.distances[None], compute_squared_distances(gram.draws)])).clamp_min(0).sqrt()
    )
    ratios = lengths[:, hops == hops.min()].mean(1) / lengths[:, hops > hops.min()].mean(1)
    summary = join_names([format_branch(child) for child in root.children])
    if len(root.leaves) > _MAX_LISTED_CLASSES:
        summary = f"{len(root.leaves)} classes on {len(root.children)} main branches"
    if ratios[0] + 2 * ratios[1:].std() < 1:
        return f"in a tree: {summary}, with siblings {1 - ratios[0]:.0%} nearer to each other than other classes are"
    return (
        f"in a tree: {summary}, where each level has directions of its own, though siblings are not measurably nearer"
    )
