"""Compare directions: one concept's probe across sites, and different concepts' directions at one site."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.site import Site
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.probing.results.summary import ConceptCosines, LayerTransfer
from shapeprobe.shapes.frame import Frame

_MAX_CONCEPT_COUNT = 64
_MAX_TEST_ROWS = 1000


class SiteDirections(NamedTuple):
    probes: dict[str, Frame]
    mean_differences: dict[str, Tensor]
    centred_test: Tensor


def _sample_test_rows(dataset: Dataset) -> Tensor:
    rows = dataset.get_rows("test", [0])
    return rows[:: -(-len(rows) // _MAX_TEST_ROWS)]


def compute_site_directions(site: Site, folds: FoldSamples) -> SiteDirections:
    sample = folds.sample(0)
    names = [members[0] for members in site.dataset.subjects.values() if len(members) == 1][:_MAX_CONCEPT_COUNT]
    probes = {
        n: Frame.from_whitened(sample.basis, fit.weights)
        for n, fit in zip(names, sample.get_linear_probes(names), strict=True)
    }
    binary = [sample.train.columns[name] for name in names if sample.train.columns[name].binary]
    differences = {target.name: target.compute_class_means(sample.train.x).diff(dim=0)[0] for target in binary}
    return SiteDirections(probes, differences, site.take_rows(_sample_test_rows(site.dataset)) - sample.basis.mean)


def compute_layer_transfer(dataset: Dataset, sites: dict[str, SiteDirections]) -> LayerTransfer:
    """Score each site's probes on every site of equal width, recentred on that site's mean but not refitted."""
    if len(sites) < 2:
        return LayerTransfer(sites=list(sites), accuracy={})
    rows, tables = _sample_test_rows(dataset), {}
    for concept in next(iter(sites.values())).probes:
        target = dataset.columns[concept][rows]
        scores: list[list[float | None]] = [[None] * len(sites) for _ in sites]
        for column, test_site in enumerate(sites.values()):
            frames = {
                i: s.probes[concept]
                for i, s in enumerate(sites.values())
                if s.centred_test.shape == test_site.centred_test.shape
            }
            logits = test_site.centred_test @ torch.cat([f.read for f in frames.values()], 1) + torch.cat(
                [f.offset for f in frames.values()]
            )
            accuracies = target.score_rows(logits.unflatten(1, (len(frames), -1)).transpose(0, 1)) @ target.weights
            for row, score in zip(frames, accuracies.tolist(), strict=True):
                scores[row][column] = round(score, 4)
        tables[concept] = scores
    return LayerTransfer(sites=list(sites), accuracy=tables)


def compute_concept_cosines(sites: dict[str, SiteDirections]) -> dict[str, ConceptCosines]:
    """Return each site's cosine matrix between the binary concepts' differences of class means."""
    tables = {}
    for name, site in sites.items():
        if len(site.mean_differences) > 1:
            unit_vectors = normalize(torch.stack(list(site.mean_differences.values())))
            cosine = (unit_vectors @ unit_vectors.T).double().round(decimals=3).tolist()
            tables[name] = ConceptCosines(concepts=list(site.mean_differences), cosine=cosine)
    return tables


def mark_best_sites[Cell: (Finding, ScanCell)](cells: Sequence[Cell]) -> list[Cell]:
    """Set ``best`` on the first cell with the highest validation score of each detected concept.

    An unconfounded cell takes precedence over any confounded cell.
    """
    best: dict[str, Cell] = {}
    for cell in (cell for cell in cells if isinstance(cell, ScanCell) or cell.is_found):
        best[cell.concept] = max(
            best.get(cell.concept, cell), cell, key=lambda c: (not c.confounded_by, round(c.validation_accuracy, 5))
        )
    return [replace(cell, best=True) if best.get(cell.concept) is cell else cell for cell in cells]
