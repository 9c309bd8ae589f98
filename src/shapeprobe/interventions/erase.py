"""Removing a concept from activations: by projection, by LEACE, or through its shape."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from shapeprobe.analysis.adjusted_edits import Covariates, adjust_site_edit
from shapeprobe.analysis.search.subjects import search_subjects
from shapeprobe.analysis.search.verdict import beats_chance
from shapeprobe.analysis.sites.candidates import select_dataset_confounds
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.options import Options
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.numerics import select_analysis_device, use_torch_defaults
from shapeprobe.data.store.activations import Activations
from shapeprobe.interventions.setup import read_confounds
from shapeprobe.solvers.erasure import AffineEraser, fit_leace, fit_orthogonal_eraser

Method = Literal["auto", "leace", "project", "shape"]


@dataclass(frozen=True, eq=False)
class Eraser:
    """A callable that erases a concept from ``[..., width]`` activations. ``note`` describes its limitations."""

    erase: Callable[[Tensor], Tensor]
    method: str
    note: str
    device: torch.device

    def __call__(self, x: Any) -> Tensor:
        x = torch.as_tensor(x)
        return self.erase(x.to(self.device, torch.float32)).to(x)


@use_torch_defaults()
def eraser(
    x: Any,
    labels: Any,
    *,
    method: Method = "auto",
    confounds: Mapping[str, Any] | pd.DataFrame | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Eraser:
    """Fit a function that removes a concept from activations.

    Parameters
    ----------
    x
        ``rows × width`` activations of one site.
    labels
        The concept's value in each row. Or a numeric ``rows × columns`` matrix, such as one-hot classes or several
        concepts, whose columns are erased together by ``leace`` or ``project``.
    method : {"auto", "leace", "project", "shape"}
        ``auto`` is LEACE (Belrose et al. 2023) for a linear concept, and the fitted shape for any other. ``project``
        removes the differences of the class means orthogonally.
    confounds
        Other columns, by name. Those that are associated with ``labels`` are held fixed, and so not erased.
    seed
        The random seed of the split that is used to select the concept's shape.
    device
        The device to fit on. By default a CUDA GPU if one is available, else the CPU.

    Returns
    -------
    Eraser
        Call it on activations, or give it to ``intervene`` or ``steer``. Its ``note`` says what it cannot remove.

    Examples
    --------
    >>> remove = sp.eraser(acts["layer"], labels["inside"])
    >>> remove.method, remove(acts["layer"]).shape
    ('shape', torch.Size([2000, 8]))
    """
    if method not in get_args(Method):
        raise unknown("method", method, get_args(Method))
    if not isinstance(labels, Tensor):
        labels = np.asarray(labels, object) if isinstance(labels, list | tuple | pd.DataFrame) else labels
    if np.ndim(labels) == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if np.ndim(labels) > 1:
        return _fit_matrix_eraser(x, labels, method, confounds is not None, select_analysis_device(device))
    options = Options(concepts="concept", contexts=[], seed=seed, device=device)
    dataset = Dataset.load({"site": x}, {"concept": labels} | read_confounds(confounds, len(labels)), options)
    site, held_fixed = Site(dataset, "site"), select_dataset_confounds(dataset, "concept").joint
    names = format_names(candidate.name for candidate in held_fixed)
    cell = search_subjects(dataset.create_search(build_folds(site)), dataset.subjects)[0]
    scores, verdict = cell.representative.scores, cell.verdict
    notes = []
    if not beats_chance(scores, scores.linear, cell.policy):
        notes.append("The class means already coincide, so linear erasure can do nothing.")
    if method == "shape" or (method == "auto" and cell.shape.can_hide):
        if verdict is None:
            raise InputError(f"method={method!r} needs a fitted shape, but no probe finds the concept in x")
        fitted = adjust_site_edit(
            cell.representative.active[verdict.shape].first, site, 0, cell.representative.problems[0].sample.basis
        )
        notes.append(f"Erased through its shape, which is {fitted.describe()}.")
        notes += [f"Held fixed: {names}."] if held_fixed else []
        return Eraser(fitted.erase, "shape", " ".join(notes), dataset.device)
    if verdict and cell.shape.can_hide:
        notes.append(f"The concept is {verdict.shape.name} here and will survive; use method='shape'.")
    rows = dataset.columns["concept"].known.nonzero()[:, 0]
    activations, encoded = site.take_rows(rows), dataset.columns["concept"].encoded[rows]
    if not held_fixed:
        notes = notes or ["The class means now coincide, so no linear probe can read the concept on these rows."]
        return Eraser(*_fit_linear(activations, encoded, method), " ".join(notes), dataset.device)
    covariates = Covariates(held_fixed, rows, encoded.new_ones(len(rows)))
    residuals, label_residuals = (covariates.compute_residuals(values.double()) for values in (activations, encoded))
    erase, name = _fit_linear(residuals, label_residuals, method)
    notes.append(f"With {names} held fixed, the class means now coincide. A probe can still read {names}.")
    return Eraser(replace(erase, mean=activations.double().mean(0)), name, " ".join(notes), dataset.device)


def _fit_linear(x: Tensor, labels: Tensor, method: Method) -> tuple[AffineEraser, str]:
    return (fit_orthogonal_eraser(x, labels), "project") if method == "project" else (fit_leace(x, labels), "leace")


def _fit_matrix_eraser(x: Any, labels: Any, method: Method, has_confounds: bool, device: torch.device) -> Eraser:
    activations, shape = Activations.open({"site": x}), tuple(labels.shape)
    activations.check(["site"])
    if method == "shape" or has_confounds:
        option = "confounds" if has_confounds else "method='shape'"
        raise InputError(f"{option} needs one value for each row in labels, which has shape {shape}")
    if shape[:-1] != (activations.rows,) or not shape[-1]:
        raise InputError(f"labels has shape {shape}; expected ({activations.rows},) or ({activations.rows}, columns)")
    try:
        matrix = labels.detach().double() if isinstance(labels, Tensor) else torch.tensor(labels.astype(float))
    except (TypeError, ValueError) as error:
        raise InputError(f"labels is a matrix, so it must hold numbers: {error}") from error
    if not matrix.isfinite().all() or (matrix == matrix[0]).all():
        raise InputError("labels is a matrix, so it must be finite and have a column that varies")
    note = f"No linear probe can now read any of the {shape[1]} label columns on these rows."
    return Eraser(*_fit_linear(activations.tensor("site").to(device), matrix.to(device), method), note, device)
