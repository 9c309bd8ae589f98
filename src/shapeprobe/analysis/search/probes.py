"""The linear and MLP probes of every subject at a site, as functions of its activations."""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor

from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.shapes.frame import Frame
from shapeprobe.solvers.mlp import MLPFit
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis

#: Maps each subject (the unit of a finding) to its concepts: a single concept, or the members of a family.
Subjects = Mapping[str, list[str]]
#: For each concept of a subject, its reader on each scored fold.
Readers = dict[str, Sequence[Callable[[Tensor], Tensor]]]


def fit_linear_readers(folds: FoldSamples, subjects: Subjects) -> list[Readers]:
    samples = folds.samples
    for sample in samples:
        sample.get_linear_probes(name for members in subjects.values() for name in members)
    return [
        {
            name: [Frame.from_whitened(s.basis, s.get_linear_probes([name])[0].weights) for s in samples]
            for name in members
        }
        for members in subjects.values()
    ]


def fit_mlp_readers(folds: FoldSamples, subjects: Subjects) -> list[Readers]:
    def reader(network: MLPFit, basis: WhiteningBasis) -> Callable[[Tensor], Tensor]:
        return lambda x: network(basis(x))

    folds.fit_mlps(list(subjects.values()))
    return [
        {name: [reader(sample.get_mlp_probes([name])[0], sample.basis) for sample in folds.samples] for name in members}
        for members in subjects.values()
    ]


def compute_validation_score(folds: FoldSamples, readers: Readers) -> float:
    """Return the mean score of ``readers`` over concepts, on the pooled validation rows of the scored folds."""
    val_parts = [sample.val for sample in folds.samples]
    return fmean(
        Target.concatenate([val.columns[name] for val in val_parts]).score(
            torch.cat([read(val.x) for read, val in zip(by_fold, val_parts, strict=True)])
        )
        for name, by_fold in readers.items()
    )


def select_best_probes(folds: FoldSamples, concepts: Sequence[str], margin: float) -> list[Readers]:
    """Return each concept's linear probe, or its MLP if that scores ``margin`` higher on validation rows."""
    readers = dict(zip(concepts, fit_linear_readers(folds, {name: [name] for name in concepts}), strict=True))
    scores = {name: compute_validation_score(folds, linear_probe) for name, linear_probe in readers.items()}
    imperfect = {name: [name] for name in concepts if scores[name] < 1 - margin}
    for name, network in zip(imperfect, fit_mlp_readers(folds, imperfect), strict=True):
        if compute_validation_score(folds, network) > scores[name] + margin:
            readers[name] = network
    return list(readers.values())
