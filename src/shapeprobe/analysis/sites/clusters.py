"""Unsupervised detection of tight clusters of rows, such as one entity in many templates or near-duplicates."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.numerics import Random, apply_linear, compute_gram
from shapeprobe.data.splits import Index
from shapeprobe.shapes.sample import SiteSample

# With about as many whitened components as entities plus templates, the more numerous factor dominates distances.
_COMPONENT_COUNTS = (20, 36, 64, 160)
# In low dimensions neighbours form small clusters by chance, so only the strictest graphs are used.
_MIN_COMPONENT_COUNT, _MIN_HIGH_DIMENSION = 4, 14
_NEIGHBOUR_COUNTS = (2, 3, 5, 9)
_DUPLICATE_COSINE, _LOW_RANK_DUPLICATE_COSINE = 0.9, 0.9995
_MAX_ANCHOR_COUNT = 2000
_ROUND_COUNT = 2


def compute_leading_components(site: Site, sample: SiteSample) -> Tensor:
    """Project every row of ``site`` onto the leading whitened components that clustering uses."""
    whiten = sample.basis.whiten[:, : min(len(sample.train.z) // 2, _COMPONENT_COUNTS[-1])].T
    return torch.cat([apply_linear(block - sample.basis.mean, whiten) for _, block in site.iter_blocks()])


def find_tight_clusters(z: Tensor, variance: Tensor, seed: int) -> Iterator[Index]:
    """Yield cluster ids: connected components of several nearest-neighbour graphs on the components ``z``.

    ``variance`` is each component's variance. Unclustered rows form one large component, and nothing is yielded. For
    large inputs the graph covers a subset of anchor rows, and other rows join their nearest anchor.
    """
    if (rank := z.shape[1]) < _MIN_COMPONENT_COUNT:
        return
    order = Random(seed, z.device).permutation(len(z))
    z, inverse_order = z[order], order.argsort().cpu().numpy()
    for features in (z * variance[:rank].sqrt(), *(z[:, :d] for d in {min(d, rank) for d in _COMPONENT_COUNTS})):
        for _ in range(_ROUND_COUNT):
            if not (clusterings := list(_generate_clusterings(normalize(features)))):
                break
            yield from (ids[inverse_order] for ids in clusterings)
            features = _whiten_within_clusters(
                features, max(clusterings, key=lambda ids: np.count_nonzero(np.bincount(ids) > 1))
            )


def _whiten_within_clusters(features: Tensor, ids: Index) -> Tensor:
    """Whiten ``features`` by the within-cluster covariance, which suppresses nuisance factors such as templates.

    Clusters of the same entity then merge (relevant component analysis, Bar-Hillel et al. 2003).
    """
    index = torch.from_numpy(np.unique(ids, return_inverse=True)[1]).to(features.device)
    sums = features.new_zeros(int(index.max()) + 1, features.shape[1]).index_add_(0, index, features)
    scatter = compute_gram(features - (sums / index.bincount()[:, None])[index]).double()
    # Exact copies leave only rounding error within clusters, so the shrinkage has a floor.
    shrinkage = 0.1 * scatter.diagonal().mean() + 1e-9 * features.square().sum(0).mean()
    scatter.diagonal().add_(shrinkage)
    return features @ torch.linalg.inv(torch.linalg.cholesky(scatter)).T.to(features)


def _generate_clusterings(unit_vectors: Tensor) -> Iterator[Index]:
    anchors, others = unit_vectors[:_MAX_ANCHOR_COUNT], unit_vectors[_MAX_ANCHOR_COUNT:]
    nearest = apply_linear(anchors, anchors).fill_diagonal_(-1).topk(_NEIGHBOUR_COUNTS[-1])
    cosines, neighbours = (part.cpu().numpy() for part in nearest)
    is_high_dimensional = 1 / float(compute_gram(anchors).div(len(anchors)).square().sum()) >= _MIN_HIGH_DIMENSION
    duplicate_cosine = _DUPLICATE_COSINE if is_high_dimensional else _LOW_RANK_DUPLICATE_COSINE
    is_duplicate = cosines > duplicate_cosine
    is_mutual = neighbours[neighbours] == np.arange(len(anchors))[:, None, None]
    graphs = [(is_duplicate, duplicate_cosine)]
    for count in _NEIGHBOUR_COUNTS if is_high_dimensional else _NEIGHBOUR_COUNTS[2:]:
        is_top_k = np.arange(_NEIGHBOUR_COUNTS[-1]) < count
        graphs.append((is_top_k | is_duplicate, -1))
        if is_high_dimensional and count > 3:
            graphs.append((is_top_k & is_mutual[..., :count].any(-1) | is_duplicate, -1))
    for edges, min_cosine in graphs:
        sizes = np.bincount(ids := _label_components(neighbours, edges))
        if sizes.max() < len(ids) / 3 and sizes[sizes > 1].sum() > len(ids) / 4:
            yield np.r_[ids, _assign_to_anchors(others, anchors, ids, min_cosine)]


def _label_components(neighbours: Index, edges: NDArray[np.bool_]) -> Index:
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows, slots = np.nonzero(edges)
    graph = coo_array((np.ones(len(rows), bool), (rows, neighbours[rows, slots])), (len(edges), len(edges)))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _assign_to_anchors(others: Tensor, anchors: Tensor, ids: Index, min_cosine: float) -> Index:
    """Assign each of ``others`` to its nearest anchor's cluster, or to a singleton unless above ``min_cosine``."""
    nearest = [apply_linear(block, anchors).max(1) for block in others.split(4096)]
    cosines, anchor_indices = (torch.cat(part).cpu().numpy() for part in zip(*nearest, strict=True))
    return np.where(cosines > min_cosine, ids[anchor_indices], len(ids) + np.arange(len(others)))
