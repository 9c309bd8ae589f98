"""Optional controls: shuffled labels, and other activations on the same split."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from shapeprobe.analysis.search.probes import fit_linear_readers
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.numerics import Random
from shapeprobe.data.store.activations import Activations
from shapeprobe.probing.evidence.scoring import HeldOutScorer
from shapeprobe.probing.results.evidence import ControlScores
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell


def score_linear_probes(dataset: Dataset, activations: Activations, name: str) -> dict[str, float]:
    """Return each subject's linear probe score at site ``name`` of ``activations``, on the split of ``dataset``."""
    site = Site(replace(dataset, activations=activations), name)
    scores = HeldOutScorer(site).score_readers(fit_linear_readers(build_folds(site), dataset.subjects))
    return {subject: score.accuracy for subject, score in zip(dataset.subjects, scores, strict=True)}


def score_shuffled_labels(dataset: Dataset, name: str) -> dict[str, float]:
    """Return each subject's linear probe score at site ``name`` with the labels shuffled across rows."""
    order = Random(dataset.options.seed, dataset.device).permutation(len(dataset.groups))
    shuffled = replace(dataset, columns={concept: target[order] for concept, target in dataset.columns.items()})
    return score_linear_probes(shuffled, dataset.activations, name)


def compute_controls(
    dataset: Dataset, cells: Sequence[Finding | ScanCell], word_scores: Mapping[str, float]
) -> list[ControlScores]:
    by_site = {site: score_shuffled_labels(dataset, site) for site in dataset.sites}
    shuffled = [by_site[cell.site][cell.concept] for cell in cells]
    return [
        ControlScores(
            shuffled_labels=score, selectivity=cell.linear_accuracy - score, bag_of_words=word_scores.get(cell.concept)
        )
        for cell, score in zip(cells, shuffled, strict=True)
    ]
