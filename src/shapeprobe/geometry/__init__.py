"""The geometry of a concept's values in a site, found by regressing activations on the label."""

from shapeprobe.geometry.columns import LabelColumn, fit_geometries
from shapeprobe.geometry.regression import TermThresholds
from shapeprobe.geometry.results import Geometry, PeriodicComponent, TreeBranch
from shapeprobe.geometry.rows import ScaledRows
from shapeprobe.geometry.superposition import Superposition, find_superposition

__all__ = [
    "Geometry",
    "LabelColumn",
    "PeriodicComponent",
    "ScaledRows",
    "Superposition",
    "TermThresholds",
    "TreeBranch",
    "find_superposition",
    "fit_geometries",
]
