"""Edits that change one variable: the direction to write along, estimated with the label's confounds held fixed.

A probe's ordinary edit follows the regression of the activations on its coordinates, so it also moves everything that
is correlated with the label. The adjusted edit follows the same regression with the confounds as covariates.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shapeprobe.analysis.confounds.candidates import ConfoundCandidate, build_design_matrix
from shapeprobe.analysis.confounds.regression import SparseRegression
from shapeprobe.analysis.sites.candidates import select_dataset_confounds
from shapeprobe.analysis.sites.samples import resolve_subspace
from shapeprobe.analysis.sites.site import Site
from shapeprobe.geometry import Geometry
from shapeprobe.shapes import FittedShape
from shapeprobe.solvers.erasure import compute_orthonormal_basis
from shapeprobe.solvers.target import Target
from shapeprobe.solvers.whitening import WhiteningBasis

_MAX_SIMULATED_ROWS = 256
# The label-dependent part of a curved edit is corrected if it exceeds about this fraction of its squared norm.
_MIN_SYSTEMATIC_FRACTION = 0.02
_RANK_TOLERANCE = 1e-4


@dataclass(frozen=True, eq=False)
class Covariates:
    """Variables to hold fixed, on the dataset rows ``rows``. Rows of weight 0 are predicted but not fitted."""

    candidates: Sequence[ConfoundCandidate]
    rows: Tensor
    weights: Tensor

    def predict(self, values: Tensor) -> Tensor:
        """Return the least-squares prediction of ``[rows, columns]`` ``values`` from the covariates."""
        design = build_design_matrix(self.candidates, self.rows.cpu().numpy())
        regression = SparseRegression(design, self.weights.cpu().numpy().astype(float))
        return torch.from_numpy(regression.predict(values.cpu().numpy().astype(float))).to(values)

    def compute_residuals(self, values: Tensor) -> Tensor:
        return values - self.predict(values)

    def estimate_coefficients(self, predictors: Tensor, responses: Tensor) -> Tensor:
        """Return ``[predictors, responses]`` coefficients with the covariates held fixed (Frisch–Waugh).

        A contrast that the variables determine, as a season does between its months and others, is left unadjusted.
        """
        sqrt_w, predictors = self.weights.double().sqrt()[:, None], predictors.double()
        centred = (predictors - (sqrt_w.square() * predictors).sum(0) / sqrt_w.square().sum()) * sqrt_w
        residuals = self.compute_residuals(predictors) * sqrt_w if self.candidates else centred
        tolerance = _RANK_TOLERANCE * float(centred.norm())
        inverse = torch.linalg.pinv(residuals, atol=tolerance)
        determined = torch.linalg.pinv(centred - centred @ (inverse @ residuals), atol=tolerance)
        inverse = inverse + determined - determined @ centred @ inverse
        return (inverse * sqrt_w.T).to(responses) @ (responses - responses.mean(0))

    def estimate_contribution(self, labels: Tensor, responses: Tensor) -> Tensor:
        """Return the covariates' contribution to each row of ``responses``, with ``labels`` held fixed."""
        return self.predict(responses - labels @ self.estimate_coefficients(labels, responses))


def adjust_edit[Fitted: FittedShape](
    fitted: Fitted,
    x: Tensor,
    target: Target,
    rows: Tensor,
    confounds: Sequence[ConfoundCandidate],
    project: Callable[[Tensor], Tensor],
) -> Fitted:
    """Return ``fitted`` with an edit that leaves ``confounds`` unchanged. Its predictions do not change.

    Parameters
    ----------
    x, target, rows
        The activations, labels and dataset indices of rows that are not test rows.
    project
        Projects ``[k, width]`` directions onto the subspace that the edit must stay in.
    """
    if not confounds or "edit" not in fitted.shape.abilities:
        return fitted
    covariates, coordinates = Covariates(confounds, rows, target.weights), fitted.frame(x)
    if fitted.shape.is_linear:
        # The label is the instrument: a regression on the coordinates would also follow the probe's input noise. The
        # divisor is unadjusted, so moving between two classes' coordinates adds the label's regression effect.
        coordinate_steps = Covariates([], rows, target.weights).estimate_coefficients(target.encoded, coordinates)
        label_steps = covariates.estimate_coefficients(target.encoded, x)
        write = torch.linalg.pinv(coordinate_steps, rtol=_RANK_TOLERANCE) @ label_steps
    else:
        write = _estimate_curved_write(fitted, x, coordinates, target, covariates)
    frame = replace(fitted.frame, write=project(write))
    return replace(fitted, frame=frame, held_fixed=tuple(confound.name for confound in confounds))


def adjust_site_edit[Fitted: FittedShape](fitted: Fitted, site: Site, fold: int, basis: WhiteningBasis) -> Fitted:
    """Apply ``adjust_edit`` to ``fitted``, fitted on ``fold`` in ``basis``, with its concept's confounds."""
    concept = fitted.form.name
    if not (confounds := select_dataset_confounds(site.dataset, concept).joint):
        return fitted
    rows = _get_fitting_rows(site, fold)
    target = site.dataset.columns[concept][rows]
    return adjust_edit(
        fitted, site.take_rows(rows), target, rows, confounds, lambda v: v @ basis.whiten @ basis.unwhiten
    )


def adjust_geometry(site: Site, concept: str, geometry: Geometry) -> Geometry:
    """Return ``geometry`` with ``write`` loadings estimated with the confounds of ``concept`` held fixed."""
    dataset, manifold = site.dataset, geometry.manifold
    names = geometry.columns or [concept]
    if not (confounds := [c for c in select_dataset_confounds(dataset, concept).joint if c.name not in names]):
        return geometry
    columns, rows = [dataset.labels.columns[name] for name in names], _get_fitting_rows(site, 0).cpu().numpy()
    rows = rows[np.all([column.known[rows] for column in columns], 0)]
    values = torch.from_numpy(np.stack([column.values[rows] for column in columns], 1)).double()
    features = manifold.layout.compute_features(values if manifold.layout.size else values[:, 0]).to(dataset.device)
    indices = torch.from_numpy(rows).to(dataset.device)
    x, weights = site.take_rows(indices), features.new_ones(len(rows))
    adjusted, unadjusted = (Covariates(c, indices, weights).estimate_coefficients(features, x) for c in (confounds, []))
    # The fitted loadings are denoised, so only the omitted-variable bias is subtracted from them.
    loadings = manifold.loadings - project_onto_site(site, unadjusted - adjusted).to(manifold.loadings)
    return replace(geometry, manifold=replace(manifold, adjusted_loadings=loadings))


def project_onto_site(site: Site, directions: Tensor) -> Tensor:
    """Project ``[k, width]`` ``directions`` onto the ``units`` or ``subspace`` option, if one was given."""
    subspace = resolve_subspace(site)
    return directions if subspace is None else directions @ subspace @ torch.linalg.pinv(subspace)


def _get_fitting_rows(site: Site, fold: int) -> Tensor:
    return torch.cat([site.get_rows("train", [fold]), site.get_rows("val", [fold])])


def _estimate_curved_write(
    fitted: FittedShape, x: Tensor, coordinates: Tensor, target: Target, covariates: Covariates
) -> Tensor:
    """Regress ``x`` on ``coordinates``, minus the confounds' contribution to label-dependent displacements.

    A confound that only shares the shape's subspace, as the sign of a coordinate shares a shell's, is not shifted on
    average. Removing all of its contribution would cancel the edit.
    """
    # A number's code is not linear in it, so its coordinates represent it.
    contribution = covariates.estimate_contribution(coordinates if target.numeric else target.encoded, x)
    unadjusted = replace(covariates, candidates=[])
    write, bias = (unadjusted.estimate_coefficients(coordinates, values) for values in (x, contribution))
    known = target.known.nonzero()[:, 0]
    rows = known[:: -(-len(known) // _MAX_SIMULATED_ROWS)]
    rows = rows[target.values[rows].argsort(stable=True)]
    sources = rows.roll(len(rows) // 2)
    displacements = fitted.shape.move(coordinates[rows], target.values[sources], fitted) - coordinates[rows]
    label_changes = compute_orthonormal_basis(target.encoded[sources] - target.encoded[rows])
    systematic = label_changes.T @ displacements
    moments = systematic.T @ systematic + _MIN_SYSTEMATIC_FRACTION * displacements.T @ displacements
    return write - torch.linalg.pinv(moments, rtol=_RANK_TOLERANCE**1.5) @ systematic.T @ systematic @ bias
