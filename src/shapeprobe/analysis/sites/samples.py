"""Partition a site into the training and validation rows of each fold."""

from functools import lru_cache, partial

import torch
from torch import Tensor

from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.errors import InputError
from shapeprobe.shapes.sample import SampleRows, SiteSample, StreamedRows
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis


def build_folds(site: Site, *, within: Tensor | None = None, erased: str | None = None) -> FoldSamples:
    """Build the folds of ``site``. ``within`` overrides the user's subspace; concept ``erased`` is linearly erased."""
    split, subspace = site.dataset.split, resolve_subspace(site) if within is None else within
    sample = lru_cache(1 if site.is_streamed else None)(partial(_build_sample, site, subspace, erased))
    return FoldSamples(sample, split.scored, split.scored if site.is_streamed else len(split.folds))


def resolve_subspace(site: Site) -> Tensor | None:
    """Return the ``units`` or ``subspace`` option as a ``[width, k]`` matrix, or ``None``."""
    data = site.dataset
    units, subspace, width = data.options.units, data.options.subspace, data.activations.width(site.name)
    if units is not None:
        if not len(units) or not all(0 <= unit < width for unit in units):
            raise InputError(f"units must be one or more indices from 0 to {width - 1} at {site.name}, got {units}")
        subspace = torch.nn.functional.one_hot(torch.as_tensor(units).unique(), width).T
    if subspace is None:
        return None
    subspace = torch.as_tensor(subspace).to(data.device, torch.float32)
    if subspace.ndim > 2 or len(subspace) != width:
        raise InputError(f"subspace must have shape ({width}, k) at {site.name}, got {tuple(subspace.shape)}")
    return subspace.reshape(width, -1)


def _build_sample(site: Site, subspace: Tensor | None, erased: str | None, fold: int) -> SiteSample:
    data, parts = site.dataset, [site.get_rows("train", [fold]), site.get_rows("val", [fold])]
    values = site.take_rows(torch.cat(parts)).split([len(rows) for rows in parts])
    train, val = (
        SampleRows(x, {name: target[rows] for name, target in data.columns.items()}, data.groups[rows])
        for x, rows in zip(values, parts, strict=True)
    )
    return SiteSample(
        train,
        val,
        seed=data.options.seed,
        contexts=data.contexts,
        subspace=subspace if erased is None else _compute_erased_subspace(train.x, train.columns[erased], subspace),
        overflow=_build_overflow(site, fold) if site.is_streamed else None,
    )


def _build_overflow(site: Site, fold: int) -> StreamedRows:
    data = site.dataset
    training = torch.zeros_like(data.groups, dtype=torch.bool).index_fill_(0, data.get_rows("train", [fold]), True)
    return StreamedRows(site.iter_blocks, lambda concept: data.columns[concept].mask_labels(training))


def _compute_erased_subspace(x: Tensor, target: Target, subspace: Tensor | None) -> Tensor:
    """Return the subspace that LEACE retains: the whitened directions with zero covariance with ``target``."""
    basis = WhiteningBasis.fit(x) if subspace is None else WhiteningBasis.fit_in_subspace(x, subspace)
    covariance = (target.centred * target.weights[:, None]).T @ basis(x)
    removed = max(target.output_count - 1, 1)
    if removed >= basis.rank:
        return torch.zeros_like(basis.whiten[:, :1])
    return basis.whiten @ torch.linalg.svd(covariance).Vh[removed:].T
