"""Small synthetic sites with a known geometry."""

import numpy as np
import torch

from shapeprobe.geometry import LabelColumn, ScaledRows, TermThresholds, fit_geometries


def make_circle(values, period):
    return np.stack([np.cos(2 * np.pi * values / period), np.sin(2 * np.pi * values / period)], 1)


def standardise_column(values):
    return ((values - values.mean()) / values.std())[:, None]


def embed_points(points, seed=0, width=24, noise=0.15):
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.normal(size=(width, points.shape[1])))[0].T
    return (points @ directions + noise * rng.normal(size=(len(points), width))).astype(np.float32)


def make_column(values):
    values = np.asarray(values)
    if values.dtype.kind != "U":
        return LabelColumn(torch.tensor(values, dtype=torch.float64))
    names, codes = np.unique(values, return_inverse=True)
    return LabelColumn(torch.tensor(codes).double(), tuple(names.tolist()))


def split_rows(x, groups=None):
    """Preprocess ``x`` with 20% of the rows, or of ``groups``, held out."""
    keys = np.arange(len(x)) if groups is None else groups
    test = np.random.default_rng(99).permutation(keys.max() + 1)[keys] % 5 == 0
    return ScaledRows.from_activations(
        torch.tensor(x), torch.tensor(test), None if groups is None else torch.tensor(groups)
    )


def fit_geometry(x, values, groups=None, vectors=(), **others):
    columns = {name: make_column(column_values) for name, column_values in {"value": values, **others}.items()}
    return fit_geometries(split_rows(x, groups), columns, ["value"], TermThresholds(), vectors).get("value")


def fit_class_points(points, seed=0, rows_per_class=40, **settings):
    """Fit the geometry of classes centred at ``points``. Class ``k`` is named with the k-th letter."""
    class_indices = np.arange(len(points)).repeat(rows_per_class)
    return fit_geometry(
        embed_points(points[class_indices], seed, **settings), np.array([chr(97 + k) for k in class_indices])
    )
