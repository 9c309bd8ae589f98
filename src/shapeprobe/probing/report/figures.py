"""Build the figures of a report from its findings and their plot data."""

import math
from collections.abc import Sequence
from dataclasses import replace

from shapeprobe.probing.report.geometry import plot_geometry, plot_geometry_grid
from shapeprobe.probing.report.scatter import plot_view
from shapeprobe.probing.report.summary import Cells, filter_findings, index_cells
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.probing.results.summary import Summary
from shapeprobe.probing.results.view import ShapeView
from shapeprobe.reporting.charts import bars, heat_map, lines
from shapeprobe.reporting.figure import Figure


def plot_score_heatmap(cells: Cells, key: str = "linear_accuracy", title: str = "Linear probe") -> Figure:
    sites, concepts, by_pair = index_cells(cells)
    values = [[by_pair[site, concept][key] for site in sites] for concept in concepts]
    notes = [
        [
            _format_cell_note(by_pair[site, concept]) + " ★" * (by_pair[site, concept].best and len(sites) > 1)
            for site in sites
        ]
        for concept in concepts
    ]
    caption = f"{title}: balanced accuracy on test rows (R² for numbers)."
    if filter_findings(cells):
        caption += " A cell that is not linear names its shape and that shape's score."
    if any(finding.is_linear and finding.notable_geometry for finding in filter_findings(cells)):
        caption += " A linear cell names its geometry, if that is more than a line."
    caption += " ★ marks each concept's best site on validation rows." * (len(sites) > 1)
    limits = min(cell.baseline for cell in cells), 1
    return heat_map(
        title, values, concepts, sites, limits, notes=notes if any(map(any, notes)) else None, caption=caption
    )


def _format_cell_note(cell: Finding | ScanCell) -> str:
    if isinstance(cell, ScanCell):
        return ""
    if cell.is_linear:
        return cell.notable_geometry or ""
    return f"{cell.shape} {cell.accuracy:.2f}" if cell.is_found else cell.shape


def get_view(finding: Finding) -> ShapeView | None:
    """Return the plot data of ``finding``, or else that of the shape the network uses. A linear finding has none."""
    return finding.view or (finding.used_as.view if finding.used_as else None)


def plot_finding(finding: Finding, findings: Sequence[Finding], view: ShapeView | None) -> dict[str, Figure]:
    """Return the figures of ``finding`` by name. ``view=None`` omits row plots; ``used-*`` show the used shape."""
    figures: dict[str, Figure] = {}
    if view and finding.view:
        figures |= plot_view(finding.view, finding.concept, f"the {finding.shape} reader at {finding.site}")
    if finding.geometry:
        panels = plot_geometry(finding.geometry, finding.concept)
        figures |= {f"geometry-{name}": panel for name, panel in panels.items()}
    figures |= _plot_evidence(finding, [other for other in findings if other.concept == finding.concept])
    figures |= _plot_used_shape(finding) if view else {}
    return {name: replace(figure, subject=f"{finding.concept} at {finding.site}") for name, figure in figures.items()}


def _plot_used_shape(finding: Finding) -> dict[str, Figure]:
    """Plot the shape that the network uses, without its linear probe, which is restricted to the used subspace."""
    if not (used := finding.used_as) or not used.view:
        return {}
    reader = f"the {used.shape} reader fitted inside the subspace that the network reads at {finding.site}"
    return {
        f"used-{name}": replace(figure, title=f"{figure.title}, as the network reads it")
        for name, figure in plot_view(used.view, finding.concept, reader).items()
        if name not in ("histogram-linear", "pca")
    }


def _plot_evidence(finding: Finding, site_findings: Sequence[Finding]) -> dict[str, Figure]:
    """Plot the evidence of ``finding``. ``site_findings`` has the same concept's finding at every site."""
    concept, site, evidence, figures = finding.concept, finding.site, finding.evidence, {}
    if len(site_findings) > 1:
        series = {
            "linear probe": [r.linear_accuracy for r in site_findings],
            "best reader": [r.ceiling_accuracy for r in site_findings],
        }
        caption = "Each site's own linear probe and best reader, on all test rows."
        figures["path"] = lines(
            "Through the layers", [r.site for r in site_findings], series, ("site", "test score"), caption
        )
        figures["path"].layout["yaxis"]["range"] = [min(finding.baseline, *series["linear probe"]) - 0.03, 1.03]
    if members := evidence.members:
        for name, title, reader, scores in (
            ("members", "through the shape", f"{finding.shape} reader", [m.accuracy for m in members]),
            ("members-linear", "by its linear probe", "linear probe", [m.linear_accuracy for m in members]),
        ):
            caption = f"The score of each member's {reader} at {site}, on all test rows."
            figures[name] = replace(
                plot_family_heatmap(f"Each member, {title}", scores, finding.baseline), caption=caption
            )
    if curve := evidence.mlp_curve:
        steps, train, val = zip(*curve, strict=True)
        caption = f"The loss of the MLP probe at {site}, on training and validation rows."
        losses = {"training": train, "validation": val}
        figures["mlp"] = lines("The MLP probe's training", steps, losses, ("step", "loss"), caption)
    if units := evidence.bounding_units:
        caption = (
            f"No reader: the network's own units, on test rows. They are silent where {concept} is {units.silent_on}."
            f" Asking only whether any of them fires scores {units.accuracy:.1%}."
        )
        series = {f"{concept} = {name}": rates for name, rates in units.firing.items()}
        axes = ("unit", "share of rows firing")
        figures["units"] = bars(f"Units of {units.site} that bound it", units.units, series, axes, caption)
    return figures


def plot_family_heatmap(title: str, scores: list[float], min_score: float) -> Figure:
    """Plot the members' ``scores`` in row-major order, on a square grid if their count is a perfect square."""
    width = math.isqrt(len(scores)) if math.isqrt(len(scores)) ** 2 == len(scores) else min(len(scores), 10)
    padded: list[float | None] = [*scores, *[None] * (-len(scores) % width)]
    starts = range(0, len(padded), width)
    return heat_map(
        title,
        [padded[i : i + width] for i in starts],
        [str(i) for i in starts],
        [f"+{i}" for i in range(width)],
        (min_score, 1),
    )


def plot_overview(cells: Cells) -> dict[str, Figure]:
    figures = {"heatmap": plot_score_heatmap(cells)}
    return (
        figures
        if filter_findings(cells)
        else figures | {"heatmap-mlp": plot_score_heatmap(cells, "mlp_accuracy", "MLP probe")}
    )


def plot_site_comparisons(summary: Summary) -> dict[str, Figure]:
    figures = {}
    if transfer := summary.layer_transfer:
        for concept, values in transfer.accuracy.items():
            title, axes = f"{concept}: the probe of one site on another", ("tested on", "fitted on")
            caption, sites = "One site's linear probe, scored at another on up to 1,000 test rows.", transfer.sites
            figures[f"transfer/{concept}"] = heat_map(title, values, sites, sites, (0.5, 1), axes, caption=caption)
    for site, table in (summary.concept_cosines or {}).items():
        title = f"{site}: cosines between concepts' mean differences"
        caption, names = "No reader: the differences between class means on training rows.", table.concepts
        figures[f"cosines/{site}"] = heat_map(title, table.cosine, names, names, (-1, 1), caption=caption)
    return figures


def build_all_figures(cells: Cells, summary: Summary) -> dict[str, Figure]:
    figures, findings = plot_overview(cells), filter_findings(cells)
    for finding in findings:
        if (view := get_view(finding)) or finding.evidence.members or finding.geometry:
            finding_plots = plot_finding(finding, findings, view)
            figures |= {f"{finding.site}/{finding.concept}/{name}": figure for name, figure in finding_plots.items()}
        if finding.geometry:
            figures[f"{finding.site}/{finding.concept}/geometry"] = plot_geometry_grid(finding)
    return figures | plot_site_comparisons(summary)
