"""Preprocessing for unsupervised search: a site's rows are sampled, whitened and split into independent halves.

Duplicate rows, outliers, serial correlation and repeated entities, such as tokens, all produce spurious variables. This
module corrects for each.
"""

from dataclasses import dataclass
from functools import cached_property
from math import log2

import numpy as np
import torch
from torch import Tensor

from shapeprobe.analysis.sites.clusters import find_tight_clusters
from shapeprobe.analysis.sites.serial_correlation import measure_site_gap
from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random
from shapeprobe.core.policy import Policy
from shapeprobe.data.blocks import assign_halves
from shapeprobe.data.splits import MIN_ENTITY_COUNT, Index
from shapeprobe.data.store.activations import Activations
from shapeprobe.discovery.search.halves import SearchHalf, SplitHalves
from shapeprobe.discovery.search.pursuit import MIN_ROWS_PER_COMPONENT
from shapeprobe.solvers.row_identity import compute_duplicate_ids
from shapeprobe.solvers.whitening import WhiteningBasis

MIN_ROW_COUNT = 50
_MAX_ROW_COUNT, _MAX_ENTITIES, _MAX_COMPONENTS = 100_000, 20_000, 1024
# The search allocates about this many copies of its rows; the whitening basis needs at most this many rows per unit.
_MEMORY_MULTIPLIER, _BASIS_ROWS_PER_UNIT = 10, 200
_OUTLIER_DISTANCE_RATIO, _SMALL_ROW_FRACTION = 4.0, 0.02
_MAX_CLUSTER_COMPONENTS, _SAMPLE_ROW_COUNT = 160, 3000


@dataclass(frozen=True, eq=False)
class UnlabelledSite:
    name: str
    basis: WhiteningBasis
    halves: SplitHalves
    #: The row indices of both halves, concatenated.
    rows: Tensor
    #: Principal component scores of each entity (a row or a tight cluster's mean), and a representative row index.
    entity_scores: Tensor
    entity_rows: Tensor
    entity_fractions: Tensor
    #: A sample of unwhitened rows, used to describe the results, and their indices.
    sample: Tensor
    sample_rows: Tensor
    copies: int
    outliers: int
    #: The number of tight clusters; ``None`` if the rows are not clustered.
    clusters: int | None
    #: The correlation length in rows, which separates the halves; 0 if the rows are not serially correlated.
    gap: int

    @classmethod
    def from_activations(
        cls, acts: Activations, site: str, groups: Index | None, memory: float, seed: int, device: torch.device
    ) -> "UnlabelledSite":
        """Preprocess ``site``, using a random sample of rows if it exceeds ``memory`` GB."""
        groups = np.arange(acts.rows) if groups is None else groups
        # The tokens of a sequence are one group, and separate sequences are taken to be independent.
        threshold = Policy().min_serial_correlation
        gap = measure_site_gap(acts, site, groups, threshold, device) if acts.tokens is None else 0
        width, random = acts.width(site), Random(seed)
        rows = random.permutation(acts.rows)[
            : min(_MAX_ROW_COUNT, max(2000, int(memory * 1e9 / _MEMORY_MULTIPLIER / 4 / width)))
        ]
        x = acts.take(site, rows)
        unique_rows = torch.from_numpy(np.sort(np.unique(compute_duplicate_ids(x), return_index=True)[1]))
        inliers = unique_rows[~_find_outliers(x)[unique_rows]]
        duplicate_count = len(rows) - len(unique_rows)
        outlier_count = len(unique_rows) - len(inliers)
        rows = rows[inliers]
        x = x[inliers].to(device)
        basis = WhiteningBasis.fit(x[: _BASIS_ROWS_PER_UNIT * max(width, 100)], damp_sparse=True)
        z = basis(x)[:, :_MAX_COMPONENTS]
        clusters = _find_entity_clusters(z, basis.variance, seed)
        entity_ids = np.arange(len(z)) if clusters is None else clusters
        first_rows = np.unique(entity_ids, return_index=True)[1]
        if gap:
            row_blocks, row_halves = (part[rows.numpy()] for part in assign_halves(groups, gap))
            row_blocks = row_blocks[first_rows][entity_ids]
        else:
            row_blocks, row_halves = _assign_random_halves(entity_ids, first_rows, groups[rows.numpy()], seed)
        selections = _select_halves(entity_ids, first_rows, row_blocks, row_halves)
        rank = max(min(len(members) for members, _ in selections) // MIN_ROWS_PER_COMPONENT, 2)
        searched, held_out = (SearchHalf(z[members, :rank], blocks.to(device)) for members, blocks in selections)
        halves = SplitHalves(searched, held_out, basis.variance)
        index = torch.from_numpy(entity_ids).to(device)
        means = z.new_zeros(len(first_rows), z.shape[1]).index_add_(0, index, z) / index.bincount()[:, None]
        selected = torch.from_numpy(np.argsort(first_rows)[:_MAX_ENTITIES])
        scores = means[selected] * basis.variance[: z.shape[1]].sqrt()
        used_rows = rows[torch.cat([members for members, _ in selections])]
        cluster_count = None if clusters is None else len(first_rows)
        fractions = index.bincount().cpu()[selected] / len(z)
        sample = (x[:_SAMPLE_ROW_COUNT].clone(), rows[:_SAMPLE_ROW_COUNT])
        return cls(
            site,
            basis,
            halves,
            used_rows,
            scores,
            rows[first_rows.tolist()][selected],
            fractions,
            *sample,
            duplicate_count,
            outlier_count,
            cluster_count,
            gap,
        )

    @cached_property
    def z(self) -> Tensor:
        return torch.cat([half.z for half in self.halves])

    def is_trajectory(self, members: list[int]) -> bool:
        """Return whether the median step between the entities ``members`` is within the correlation length ``gap``."""
        return bool(self.entity_rows[members].diff().abs().median() <= self.gap)


def check_row_count(acts: Activations) -> None:
    if acts.rows < MIN_ROW_COUNT:
        raise InputError(f"acts has {acts.rows} rows, but unsupervised search needs at least {MIN_ROW_COUNT}")


def _find_outliers(x: Tensor) -> Tensor:
    """Return a mask of the rows of ``x`` far from the median, at most 2%: a larger set may be a variable's level."""
    centre = x[:2000].median(0).values
    distances = torch.cat([(block - centre).norm(dim=1) for block in x.split(4096)])
    return distances > max(_OUTLIER_DISTANCE_RATIO * distances.median(), distances.quantile(1 - _SMALL_ROW_FRACTION))


def _find_entity_clusters(z: Tensor, variance: Tensor, seed: int) -> Index | None:
    """Return the coarsest tight clustering in which each cluster has its own direction, as tokens do, or ``None``.

    Any bipartition of such clusters looks like a variable. In contrast, the 2ᵏ clusters produced by k true variables
    span only k dimensions.
    """
    if len(z) < 2 * MIN_ENTITY_COUNT:
        return None
    z, best = z[:, : min(_MAX_CLUSTER_COMPONENTS, len(z) // 2)], None
    for clustering in find_tight_clusters(z, variance, seed):
        ids = np.unique(clustering, return_inverse=True)[1]
        index, cluster_count = torch.from_numpy(ids).to(z.device), int(ids.max()) + 1
        sizes = index.bincount()[:, None]
        means = z.new_zeros(cluster_count, z.shape[1]).index_add_(0, index, z) / sizes
        between_variance = 1 - (z - means[index]).square().sum(0) / max(len(z) - cluster_count, 1)
        repeated_count = int((sizes > 1).sum())
        is_tight = float(between_variance[: min(repeated_count - 1, 20)].mean()) > 0.7
        has_own_directions = float(between_variance.sum()) > log2(repeated_count) + 2
        if (
            is_tight
            and has_own_directions
            and repeated_count >= MIN_ENTITY_COUNT
            and (best is None or cluster_count <= best.max())
        ):
            best = ids
    return best


def _assign_random_halves(entity_ids: Index, first_rows: Index, groups: Index, seed: int) -> tuple[Index, Index]:
    """Return each row's independent block (that of its entity) and its half (that of its group)."""
    groups = np.unique(groups, return_inverse=True)[1]
    group_halves = np.random.default_rng(seed).permutation(groups.max() + 1) % 2
    blocks = groups[first_rows][entity_ids]
    if len(np.unique(groups)) == len(groups):
        groups, group_halves = blocks, np.zeros_like(group_halves)
        group_halves[groups[np.random.default_rng(seed).permutation(first_rows)[::2]]] = 1
    return blocks, group_halves[groups]


def _select_halves(entity_ids: Index, first_rows: Index, blocks: Index, halves: Index) -> list[tuple[Tensor, Tensor]]:
    """Return each half's row indices and blocks. A row is dropped unless its entity's first row is in its half."""
    # Cap the rows per entity, so that no entity dominates the search.
    order = np.argsort(entity_ids, kind="stable")
    index_in_entity = np.empty_like(order)
    index_in_entity[order] = np.arange(len(order)) - np.searchsorted(entity_ids[order], entity_ids[order])
    selected = (index_in_entity < max(_SMALL_ROW_FRACTION * len(entity_ids), 2 * len(entity_ids) / len(first_rows))) & (
        halves == halves[first_rows][entity_ids]
    )
    members = (np.flatnonzero(selected & (halves == half)) for half in (0, 1))
    return [(torch.from_numpy(rows), torch.from_numpy(blocks[rows])) for rows in members]
