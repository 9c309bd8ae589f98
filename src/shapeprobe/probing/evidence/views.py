"""Compute a finding's plot data: test rows in the shape's coordinates, and its decision boundary."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.numerics import Random
from shapeprobe.probing.evidence.axes import LabelledAxes
from shapeprobe.probing.evidence.sphere_locations import locate_on_sphere
from shapeprobe.probing.results.view import DecisionBoundary, LogitHistogram, ShapeView
from shapeprobe.shapes import FittedShape
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.solvers.target import Target

_MAX_POINT_COUNT = 1200
_GRID_SIZE = 70
_MAX_BOUNDARY_CLASSES = 12
_BIN_COUNT = 40
_MAX_TEXT_LENGTH = 200


def round_to_list(values: Tensor) -> Any:
    return values.double().round(decimals=3).tolist()


def build_view(
    site: Site, sample: SiteSample, fitted: FittedShape, linear: FittedShape, axes: LabelledAxes, fold: int
) -> ShapeView:
    """Build the plot data from the test rows of one ``fold``, since each fold has its own coordinates."""
    rows = site.get_rows("test", [fold])
    target = site.dataset.columns[fitted.form.name][rows]
    selected = Random(0, rows.device).permutation(len(rows))
    selected = selected[target.known[selected]]
    test_count, selected = len(selected), selected[:_MAX_POINT_COUNT]
    x, target, rows = site.take_rows(rows[selected]), target[selected], rows[selected]
    z = sample.basis(x)
    directions = _pad_directions(axes.directions)
    names = [f"{label} direction" if label else f"axis {i + 1}" for i, label in enumerate(axes.labels)]
    names += ["another direction", "a further direction"]
    points = z @ directions.T
    centred = x - x.mean(0)
    texts = site.dataset.labels.texts
    readers = {"shape": fitted, "linear": linear} if target.binary else {}
    has_boundary = len(directions) > 1 and 0 < len(target.classes) <= _MAX_BOUNDARY_CLASSES
    return ShapeView(
        rows=rows.tolist(),
        tested=test_count,
        folds=len(site.scored_folds),
        axes=names[: min(3, len(directions))],
        points=round_to_list(points[:, :3]),
        labels=target.values.tolist() if target.classes else round_to_list(target.to_original_units(target.values)),
        classes=list(target.classes),
        texts=[texts[row][:_MAX_TEXT_LENGTH] if texts else f"row {row}" for row in rows.tolist()],
        pca=round_to_list(centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:2].T),
        histograms={name: _compute_histogram(reader.logits(x), target) for name, reader in readers.items()},
        boundary=_compute_boundary(fitted, x, points, directions, sample.basis.unwhiten) if has_boundary else None,
        places=locate_on_sphere(site, fitted, x, rows),
    )


def _pad_directions(directions: Tensor) -> Tensor:
    """Pad ``directions`` to three with the site's leading directions, orthogonalised against them."""
    for leading in torch.eye(min(8, directions.shape[1]), directions.shape[1], device=directions.device):
        residual = leading - leading @ torch.linalg.pinv(directions) @ directions
        if len(directions) < 3 and residual.norm() > 0.5:
            directions = torch.cat([directions, normalize(residual, dim=0)[None]])
    return directions


def _compute_boundary(
    fitted: FittedShape, x: Tensor, points: Tensor, directions: Tensor, unwhiten: Tensor
) -> DecisionBoundary:
    """Evaluate ``fitted`` on a grid over the first two axes, with the other axes at their mean."""
    low, high = points[:, :2].quantile(points.new_tensor([0.002, 0.998]), dim=0)
    low, high = low - 0.08 * (high - low), high + 0.08 * (high - low)
    grid_x, grid_y = (
        torch.linspace(float(a), float(b), _GRID_SIZE, device=points.device) for a, b in zip(low, high, strict=True)
    )
    plane = torch.linalg.pinv(directions).T[:2] @ unwhiten @ fitted.frame.read
    grid = torch.cartesian_prod(grid_y, grid_x).flip(1) @ plane + fitted.frame.offset
    logits = fitted.shape.logits(grid, fitted.params, fitted.form)
    if not fitted.form.binary:
        # Each class's margin over the best other class, which is zero on its decision boundary.
        first, second = logits.topk(2).values.split(1, 1)
        logits = logits - torch.where(logits == first, second, first)
    edges = []
    if (faces := fitted.shape.faces_of(fitted)) is not None:
        normals = faces[:, :-1]
        edges = round_to_list(
            torch.cat([normals @ plane.T, (faces[:, -1] - normals @ fitted.frame.offset)[:, None]], 1)
        )
    planar_logits = fitted.shape.logits(points[:, :2] @ plane + fitted.frame.offset, fitted.params, fitted.form)
    planar_classes, full_classes = (
        values[:, 0] > 0 if fitted.form.binary else values.argmax(1) for values in (planar_logits, fitted.logits(x))
    )
    return DecisionBoundary(
        x=round_to_list(grid_x),
        y=round_to_list(grid_y),
        levels=round_to_list(logits.T.reshape(-1, _GRID_SIZE, _GRID_SIZE)),
        faces=edges,
        agreement=float((planar_classes == full_classes).float().mean()),
    )


def _compute_histogram(logits: Tensor, target: Target) -> LogitHistogram:
    values = logits[:, 0].cpu()
    low, high = values.quantile(torch.tensor([0.005, 0.995])).tolist()
    high = max(high, low + 1e-6)
    counts = [
        values[target.values.cpu() == k].clamp(low, high).histc(_BIN_COUNT, low, high).int().tolist() for k in (0, 1)
    ]
    return LogitHistogram(
        centres=[low + (high - low) * (i + 0.5) / _BIN_COUNT for i in range(_BIN_COUNT)], counts=counts
    )
