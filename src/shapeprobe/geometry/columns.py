"""Fit the geometry of each label column, and detect columns that form a vector or a hierarchy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shapeprobe.geometry.classes import ParentColumn, fit_class_geometry
from shapeprobe.geometry.numbers import MIN_DISTINCT_VALUES, fit_numeric_geometry
from shapeprobe.geometry.placement import GeometrySample
from shapeprobe.geometry.points import Points
from shapeprobe.geometry.regression import TermThresholds
from shapeprobe.geometry.results import Geometry
from shapeprobe.geometry.rows import ScaledRows
from shapeprobe.geometry.sphere import list_globe_layouts
from shapeprobe.geometry.vectors import are_probabilities, fit_vector_geometry

_MAX_PAIR_COUNT = 8


@dataclass(frozen=True, eq=False)
class LabelColumn:
    """A label column: numbers in label units or indices into ``classes``, as CPU float64 with NaN if missing."""

    values: Tensor
    classes: tuple[str, ...] = ()

    def parse_class_numbers(self) -> Tensor | None:
        """Parse the class names as numbers. Return ``None`` unless all are finite and distinct."""
        try:
            numbers = self.values.new_tensor([float(name) for name in self.classes])
        except ValueError:
            return None
        return numbers if numbers.isfinite().all() and len(numbers.unique()) == len(numbers) else None


def fit_geometries(
    rows: ScaledRows,
    columns: Mapping[str, LabelColumn],
    selected: Sequence[str],
    thresholds: TermThresholds,
    vectors: Sequence[Sequence[str]] = (),
) -> dict[str, Geometry]:
    """Return the geometry of each ``selected`` column that has one. Other columns may complete a vector or tree.

    ``vectors`` lists groups of columns to fit jointly. Probabilities and latitude–longitude pairs are detected.
    """
    geometries: dict[str, Geometry] = {}
    numeric = {name: column.values for name, column in columns.items() if not column.classes}
    numeric = {name: values for name, values in numeric.items() if all(name not in names for names in vectors)}
    known_vectors = [*vectors, *_find_probability_columns(rows, numeric)]
    for names in [*known_vectors, *_find_coordinate_pairs(rows, numeric)]:
        if any(name in selected and name not in geometries for name in names):
            sample = GeometrySample(rows, torch.stack([columns[name].values for name in names], 1))
            joint = (
                fit_vector_geometry(sample, tuple(names), thresholds)
                if len(sample.fit.values) >= MIN_DISTINCT_VALUES
                else None
            )
            if joint and (names in known_vectors or joint.kind == "sphere"):
                geometries = dict.fromkeys(names, joint) | geometries
    categorical = {name: column for name, column in columns.items() if column.classes}
    # Fit the finest column first, so that a tree is assigned to its coarser columns before they are visited.
    for name in sorted(columns, key=lambda name: -len(columns[name].classes)):
        if name in geometries or len(columns[name].classes) == 2 or not (name in selected or columns[name].classes):
            continue
        parents = _find_parent_columns(rows, name, categorical) if name in categorical else {}
        if name in selected or any(parent in selected for parent in parents):
            geometry = _fit_column_geometry(rows, columns[name], thresholds, list(parents.values()))
            if (
                geometry
                and geometry.tree
                and parents
                and any(child.name for child in geometry.tree.children if child.children)
            ):
                geometry = replace(geometry, columns=[*reversed(parents), name])
                geometries = dict.fromkeys(parents, geometry) | geometries
            geometries |= {name: geometry} if geometry else {}
    return {name: geometries[name] for name in selected if name in geometries}


def _fit_column_geometry(
    rows: ScaledRows, column: LabelColumn, thresholds: TermThresholds, parents: Sequence[ParentColumn]
) -> Geometry | None:
    sample = GeometrySample(rows, column.values)
    levels = sample.fit.values
    if not column.classes and len(levels) >= MIN_DISTINCT_VALUES:
        return fit_numeric_geometry(sample, thresholds)
    if len(levels) < 3:
        return None
    class_numbers = column.parse_class_numbers() if column.classes else None
    if class_numbers is not None and len(levels) >= MIN_DISTINCT_VALUES:
        thresholds = replace(thresholds, alpha=thresholds.alpha / 2)
        known = ~column.values.isnan()
        if geometry := fit_numeric_geometry(
            GeometrySample(rows, class_numbers[column.values.nan_to_num(0).long()].where(known, torch.nan)), thresholds
        ):
            points = Points.from_features(geometry.manifold.layout.compute_features(class_numbers))
            return replace(geometry, manifold=replace(geometry.manifold, layout=points, classes=column.classes))
    # Classes without fitting rows are excluded, and a numeric label with few values is treated as categorical.
    indices = torch.searchsorted(levels, column.values.nan_to_num(0)).clamp_max(len(levels) - 1)
    sample = GeometrySample(rows, indices.double().where(levels[indices] == column.values, torch.nan))
    if not column.classes:
        geometry = fit_class_geometry(sample, tuple(f"{level:.12g}" for level in levels.tolist()), thresholds)
        numbers = Points(len(levels), values=tuple(levels.tolist()))
        return geometry and replace(geometry, manifold=replace(geometry.manifold, layout=numbers, classes=()))
    class_indices = levels.long()
    return fit_class_geometry(
        sample,
        tuple(column.classes[k] for k in class_indices),
        thresholds,
        [p._replace(parent_indices=p.parent_indices[class_indices]) for p in parents],
    )


def _get_fitting_values(rows: ScaledRows, columns: Sequence[Tensor]) -> Tensor:
    values = torch.stack(list(columns), 1)[rows.fit.label_indices.cpu()]
    return values[~values.isnan().any(1)]


def _find_probability_columns(rows: ScaledRows, numeric: Mapping[str, Tensor]) -> list[list[str]]:
    """Return the runs of three or more adjacent columns that sum to 1."""
    names = [name for name, values in numeric.items() if not ((values < 0) | (values > 1)).any()]
    means = [float(numeric[name][rows.fit.label_indices.cpu()].nanmean()) for name in names]
    runs, start = [], 0
    while start < len(names):
        end, total = start, 0.0
        while end < len(names) and total < 0.995:
            end, total = end + 1, total + means[end]
        run = names[start:end]
        if (
            len(run) > 2
            and total < 1.02
            and are_probabilities(_get_fitting_values(rows, [numeric[name] for name in run]))
        ):
            runs.append(run)
            start = end
        else:
            start += 1
    return runs


def _find_coordinate_pairs(rows: ScaledRows, numeric: Mapping[str, Tensor]) -> list[list[str]]:
    """Return the pairs of columns whose ranges are consistent with a latitude and a longitude."""
    if len(numeric) < 2 or not len(values := _get_fitting_values(rows, list(numeric.values()))):
        return []
    names, ranges = list(numeric), torch.stack(values.aminmax(dim=0))
    longitude_columns = [
        k
        for k in range(len(names))
        if list_globe_layouts(torch.stack([torch.zeros_like(ranges[:, k]), ranges[:, k]], 1))
    ]
    pairs = sorted(
        {
            tuple(sorted((k, other)))
            for k in longitude_columns[:_MAX_PAIR_COUNT]
            for other in range(len(names))
            if other != k
        }
    )
    return [[names[k] for k in pair] for pair in pairs if list_globe_layouts(ranges[:, pair])][:_MAX_PAIR_COUNT]


def _find_parent_columns(
    rows: ScaledRows, name: str, categorical: Mapping[str, LabelColumn]
) -> dict[str, ParentColumn]:
    """Return a chain of columns coarser than ``name``, each determined by the previous one."""
    child_column, chain = categorical[name], dict[str, ParentColumn]()
    finer = torch.arange(len(child_column.classes))
    for other, column in sorted(categorical.items(), key=lambda item: -len(item[1].classes)):
        if len(column.classes) >= len(finer.unique()):
            continue
        child, parent = _get_fitting_values(rows, [child_column.values, column.values]).long().T
        parent_indices = torch.full_like(finer, -1).index_put_((child,), parent)
        nested = len((finer * len(column.classes) + parent_indices).unique()) == len(finer.unique())
        if (
            (parent_indices >= 0).all()
            and (parent_indices[child] == parent).all()
            and nested
            and len(parent_indices.unique()) > 1
        ):
            chain[other], finer = ParentColumn(column.classes, parent_indices), parent_indices
    return chain
