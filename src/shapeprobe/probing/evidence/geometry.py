"""Each concept's layout at a site, selected on the first fold's fitting rows and scored on its test rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from shapeprobe.analysis.adjusted_edits import adjust_geometry
from shapeprobe.analysis.sites.samples import resolve_subspace
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.numerics import Random
from shapeprobe.data.concepts import Concept
from shapeprobe.geometry import (
    Geometry,
    LabelColumn,
    ScaledRows,
    Superposition,
    TermThresholds,
    find_superposition,
    fit_geometries,
)
from shapeprobe.probing.results.finding import Finding

_MAX_FITTING_ROWS, _MAX_TEST_ROWS = 8000, 2000
# With at most this many distinct values, holding one out leaves a gap in the layout.
_MAX_DISCRETE_VALUES = 64


def attach_geometries(site: Site, findings: Sequence[Finding]) -> tuple[list[Finding], Superposition | None]:
    """Return ``findings`` with their geometries, and the concepts that are in superposition at ``site``."""
    data = site.dataset
    columns = {name: _convert_concept(data.labels.columns[name]) for name in data.columns}
    families = [members for members in data.subjects.values() if len(members) > 1]
    vectors = [members for members in families if not any(columns[name].classes for name in members)]
    usable = {
        name: columns[name] for name in (*data.standalone_columns, *(name for names in vectors for name in names))
    }
    concepts = [name for name in data.concepts if name in usable]
    directed = {name: columns[name].values for name in data.concepts if len(columns[name].classes) <= 2}
    if len(directed) < 3 and all(len(column.classes) == 2 for column in usable.values()):
        return list(findings), None
    rows = _sample_rows(site, use_all_rows=False)
    thresholds = TermThresholds(margin=data.policy.layout_margin)
    incomplete = [name for name in concepts if _split_omits_values(site, rows, columns[name])]
    fitted = _fit_with_row_counts(
        rows, usable, [name for name in concepts if name not in incomplete], thresholds, vectors
    )
    if incomplete:
        fitted |= _fit_with_row_counts(_sample_rows(site, use_all_rows=True), usable, incomplete, thresholds, vectors)
    if data.split.gap:
        # The tests of a layout take its values to be independent, so the probes' test over blocks must pass too.
        readable = {member for finding in findings if finding.is_found for member in data.subjects[finding.concept]}
        fitted = {name: geometry for name, geometry in fitted.items() if name in readable}
    alpha = data.policy.false_discovery_rate / data.policy.cells
    fitted = {
        name: adjust_geometry(site, name, replace(geometry, min_variance=data.policy.min_layout_variance))
        for name, geometry in fitted.items()
        if geometry.p_value < alpha
    }
    updated = [
        _attach_geometry(finding, fitted.get(data.subjects[finding.concept][0]), len(data.subjects[finding.concept]))
        for finding in findings
    ]
    return updated, find_superposition(rows, directed)


def _fit_with_row_counts(
    rows: ScaledRows,
    columns: Mapping[str, LabelColumn],
    concepts: Sequence[str],
    thresholds: TermThresholds,
    vectors: Sequence[Sequence[str]],
) -> dict[str, Geometry]:
    """Fit the geometries of ``concepts``, and record the number of rows used for each plot."""
    fitted = fit_geometries(rows, columns, concepts, thresholds, vectors)
    for name, geometry in fitted.items():
        values = torch.stack([columns[column].values for column in geometry.columns or [name]], 1)[
            rows.fit.label_indices.cpu()
        ]
        count = int((~values.isnan().any(1)).sum())
        fitted[name] = replace(geometry, picture=geometry.picture and replace(geometry.picture, rows=count))
    return fitted


def _convert_concept(concept: Concept) -> LabelColumn:
    return LabelColumn(torch.from_numpy(np.where(concept.known, concept.values, np.nan)), concept.classes)


def _sample_rows(site: Site, *, use_all_rows: bool) -> ScaledRows:
    data = site.dataset
    random = Random(data.options.seed, data.device)
    parts = torch.cat([site.get_rows("train", [0]), site.get_rows("val", [0])]), site.get_rows("test", [0])
    fitting, test_rows = (
        part[random.permutation(len(part))[:max_count].sort().values]
        for part, max_count in zip(parts, (_MAX_FITTING_ROWS, _MAX_TEST_ROWS), strict=True)
    )
    index = torch.cat([fitting, test_rows])
    x = site.take_rows(index)
    if (subspace := resolve_subspace(site)) is not None:
        x = x @ subspace @ torch.linalg.pinv(subspace)
    test = None if use_all_rows else torch.arange(len(index), device=index.device) >= len(fitting)
    return ScaledRows.from_activations(x, test, None if use_all_rows else data.groups[index], data.options.seed, index)


def _split_omits_values(site: Site, rows: ScaledRows, column: LabelColumn) -> bool:
    """Return whether the automatic split leaves some values of a discrete ``column`` out of the fitting rows.

    This occurs when the site has one vector per value, and the layout is then fitted on all rows. It is always false
    for a user-supplied test set, and for serially correlated rows, which show a layout for any label.
    """
    if site.dataset.labels.test is not None or site.dataset.split.gap or len(column.classes) == 2:
        return False
    fitted_values, all_values = (
        values[~values.isnan()].unique() for values in (column.values[rows.fit.label_indices.cpu()], column.values)
    )
    return len(fitted_values) < len(all_values) and (bool(column.classes) or len(all_values) <= _MAX_DISCRETE_VALUES)


def _attach_geometry(finding: Finding, geometry: Geometry | None, member_count: int) -> Finding:
    if geometry is None or (member_count > 1 and not geometry.columns):
        return finding
    geometry = replace(geometry, manifold=replace(geometry.manifold, site=finding.site))
    order = f"in the order {', '.join(geometry.order or ())};"
    layout_sentence = (
        geometry.sentence.replace(order, "in that order;") if order in finding.sentence else geometry.sentence
    )
    layout_sentence = layout_sentence if finding.is_found else f"Yet {layout_sentence[0].lower()}{layout_sentence[1:]}"
    sentence = f"{finding.sentence} {layout_sentence}" if geometry.shown_kind else finding.sentence
    # Limited to 8 readers, because each reader saves its own copy of the geometry.
    readers = finding.readers | {
        name: replace(finding.readers[name], geometry=geometry) for name in list(finding.readers)[:8]
    }
    return replace(finding, geometry=geometry, readers=readers, sentence=sentence)
