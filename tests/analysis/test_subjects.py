"""Shuffling the labels of test rows does not change the readers that score those rows."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from shapeprobe.analysis.search.subjects import search_subjects, select_fold_readers
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.options import Options
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site


def build_dataset(rows, family):
    x = np.random.default_rng(0).standard_normal((rows, 5)).astype(np.float32)
    gated = (x[:, 1:4] > 0) ^ (x[:, :1] > 0)
    labels = {"board": gated.astype(int)} if family else {"y": np.abs(x[:, 0]) < 0.7, "side": x[:, 0] > 0}
    return Dataset.load({"site": x}, labels, Options(device="cpu")), torch.from_numpy(x)


def shuffle_labels(data, rows):
    order = torch.arange(len(data.groups))
    order[rows] = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return replace(data, columns={name: target[order] for name, target in data.columns.items()})


@pytest.mark.parametrize("family", [False, True], ids=["standalone", "family"])
@pytest.mark.parametrize(("rows", "folds"), [(1500, 1), (400, 5)], ids=["hold-out", "cross-validation"])
def test_fold_reader_is_independent_of_its_test_labels(rows, folds, family):
    original, x = build_dataset(rows, family)
    fold = folds - 1
    corrupted = shuffle_labels(original, original.get_rows("test", [fold]))
    assert original.split.scored == folds
    assert not all(
        torch.equal(original.columns[name].values, corrupted.columns[name].values) for name in original.concepts
    )
    runs = []
    for data in (original, corrupted):
        search = data.create_search(build_folds(Site(data, "site")))
        cells = search_subjects(search, data.subjects)
        assert cells[0].is_curved
        logits = [by_fold[fold](x) for by_fold in select_fold_readers(search, data.subjects, cells)[0].values()]
        runs.append((torch.cat(logits), [[fit.loss for fit in m.tried.values()] for c in cells for m in c.members]))
    assert torch.equal(runs[0][0], runs[1][0])
    # With a hold-out split all losses are equal; with cross-validation the shuffled rows train the other folds.
    assert (runs[0][1] == runs[1][1]) == (folds == 1)
