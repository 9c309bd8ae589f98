"""Line geometry: one dimension along which the values are monotonic, with any spacing."""

import torch

from shapeprobe.geometry.distances import ClassGram
from shapeprobe.geometry.path import Path
from shapeprobe.geometry.regression import MeansFit


def is_monotonic(fit: MeansFit) -> bool:
    """Return whether the one-dimensional layout of ``fit`` is monotonic in the label."""
    projected = fit.span[:, 1:] @ (fit.span[:, 1:].T @ fit.means.whitened[:, : fit.best_component_count])
    positions = torch.linalg.svd(projected, full_matrices=False).U[:, 0] / fit.means.sqrt_weights
    ordered = positions.sort().values
    return float(torch.corrcoef(torch.stack([positions, ordered, ordered.flip(0)]))[0, 1:].max()) > 0.9


def is_collinear(gram: ClassGram) -> bool:
    """Return whether the variance of the class means off their first axis is significantly small."""
    first_axis = gram.axes[1][:, 0]
    off_axis_variance, bootstrap_errors = (
        inner.diagonal(dim1=-2, dim2=-1).sum(-1) - first_axis @ inner @ first_axis
        for inner in (gram.inner, gram.errors)
    )
    return bool(off_axis_variance + 2.6 * bootstrap_errors.std() < 0.15 * gram.axes[0][0])


def describe_line(path: Path) -> str:
    if path.degree > 1 or path.spacing == "rank":
        return "on a line, unevenly spaced"
    return "on a line" + ", on a log scale" * (path.spacing == "log")
