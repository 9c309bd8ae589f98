"""The HTML report of findings."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

from jinja2 import Environment
from markupsafe import Markup

from shapeprobe.core.record import Record, record
from shapeprobe.probing.report import figures, numbers, use
from shapeprobe.probing.report.explorer import ExampleExplorer
from shapeprobe.probing.report.heatmap import build_heatmap_tables, build_url_fragment
from shapeprobe.probing.report.methods import describe_methods, get_model_name
from shapeprobe.probing.report.summary import (
    Cells,
    build_headlines,
    build_overview,
    filter_findings,
    index_cells,
    rank_findings,
    select_best_cells,
    select_notable,
)
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.readings import ExampleRows
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.probing.results.summary import Summary
from shapeprobe.reporting.figure import Figure
from shapeprobe.reporting.glossary import GLOSSARY
from shapeprobe.reporting.packing import pack_json, pack_plotly_script
from shapeprobe.reporting.page import create_environment

#: Findings are plotted in priority order until the file reaches about this size. The API can plot the rest.
_TARGET_FILE_BYTES, _MIN_FIGURE_BYTES = 7_400_000, 1_000_000
#: The size of one cell's entries in the heat map and the tables.
_BYTES_PER_CELL = 900
_MAX_DETAIL_COUNT = 24


def _get_environment() -> Environment:
    return create_environment(
        numbers=numbers,
        use=use,
        build_url_fragment=build_url_fragment,
        build_browser=_build_browser,
        build_explorer=_build_explorer,
        build_heatmap_tables=build_heatmap_tables,
    )


def render_findings_template(template: str, **values: Any) -> str:
    """Render ``template`` with ``values`` and the globals that the finding macros call."""
    return _get_environment().get_template(template).render(**values)


@record
class FindingDetail(Record):
    """A finding with its figures, by name."""

    finding: Finding
    figures: dict[str, Figure]
    examples: ExampleRows | None = field(default=None, repr=False)


def build_details(cells: Cells, summary: Summary) -> list[FindingDetail]:
    findings = filter_findings(cells)
    selected = [
        f
        for f in select_notable(cells, summary)
        if f.is_curved or figures.get_view(f) or f.warnings or f.notable_geometry
    ]
    views = [figures.get_view(finding) if index < _MAX_DETAIL_COUNT else None for index, finding in enumerate(selected)]
    return [
        FindingDetail(finding=f, figures=figures.plot_finding(f, findings, view), examples=summary.examples)
        for f, view in zip(selected, views, strict=True)
    ]


def _build_explorer(detail: FindingDetail) -> ExampleExplorer | None:
    return ExampleExplorer.from_cells(detail.examples, [detail.finding], [detail.finding]) if detail.examples else None


class FindingBrowser(NamedTuple):
    """The data of the heat map and of the finding that each of its cells opens."""

    leading: list[Finding]
    #: The initially open cell, with its first figure and its HTML.
    first: Finding | ScanCell
    picture: Figure | None
    first_html: Markup
    #: Each compressed pack maps URL fragments to their HTML.
    packs: list[str]
    pack_of: dict[str, int]
    explorer: ExampleExplorer | None


def _has_plots(cell: Finding | ScanCell) -> bool:
    return isinstance(cell, Finding) and bool(figures.get_view(cell) or cell.geometry)


def _plot_cell(cell: Finding | ScanCell, peers: Sequence[Finding], *, pictures: bool) -> dict[str, Figure]:
    if isinstance(cell, ScanCell):
        return {}
    if pictures:
        return figures.plot_finding(cell, peers, figures.get_view(cell))
    return figures.plot_finding(replace(cell, geometry=None, view=None, causal=None), peers, None)


def _build_browser(cells: Cells, summary: Summary) -> FindingBrowser:
    ranked, findings_by_concept = rank_findings(cells, summary), dict[str, list[Finding]]()
    for finding in filter_findings(cells):
        findings_by_concept.setdefault(finding.concept, []).append(finding)
    ordered = list({id(cell): cell for cell in (*(ranked or select_best_cells(cells)), *cells)}.values())
    explorer = ExampleExplorer.from_cells(summary.examples, ordered, ranked) if summary.examples else None
    detail: Any = vars(_get_environment().get_template("finding.html").module)["render_detail"]

    def render_cell(cell: Finding | ScanCell, *, pictures: bool) -> Markup:
        cell_figures = _plot_cell(cell, findings_by_concept.get(cell.concept, []), pictures=pictures)
        return detail(cell, cell_figures, explorer, _has_plots(cell) and not pictures)

    # One concept's HTML is similar across sites, so it compresses much better in one pack.
    text_only_html: dict[str, dict[str, str]] = {}
    for cell in cells:
        text_only_html.setdefault(cell.concept, {})[build_url_fragment(cell)] = render_cell(cell, pictures=False)
    used_bytes = (
        len(pack_plotly_script())
        + sum(len(pack_json(pack)) for pack in text_only_html.values())
        + _BYTES_PER_CELL * len(cells)
    )
    packs, pack_of = list[str](), dict[str, int]()
    remaining_bytes = max(
        _TARGET_FILE_BYTES - used_bytes - (len(explorer.packed_table) if explorer else 0), _MIN_FIGURE_BYTES
    )
    for cell in filter(_has_plots, ordered):
        if remaining_bytes <= 0:
            break
        pack_of[build_url_fragment(cell)] = len(packs)
        packs.append(pack_json({build_url_fragment(cell): render_cell(cell, pictures=True)}))
        remaining_bytes -= len(packs[-1])
        del text_only_html[cell.concept][build_url_fragment(cell)]
    for pack in filter(None, text_only_html.values()):
        pack_of |= dict.fromkeys(pack, len(packs))
        packs.append(pack_json(pack))
    first = ordered[0]
    first_figures = _plot_cell(first, findings_by_concept.get(first.concept, []), pictures=True).items()
    lead_figure = next((figure for name, figure in first_figures if not name.startswith("used-")), None)
    return FindingBrowser(ranked, first, lead_figure, render_cell(first, pictures=True), packs, pack_of, explorer)


def render_report(cells: Cells, summary: Summary) -> str:
    return render_findings_template(
        "report.html",
        cells=cells,
        summary=summary,
        model=get_model_name(summary),
        tested=[finding for finding in filter_findings(cells) if finding.causal],
        overview=build_overview(cells, summary),
        across=figures.plot_site_comparisons(summary),
        methods=describe_methods(cells, summary),
        glossary=GLOSSARY,
    )


def render_notebook(cells: Cells, summary: Summary) -> str:
    """Render the headlines and the score table without scripts, so that any notebook viewer displays them."""
    sites, concepts, by_pair = index_cells(cells)
    return render_findings_template(
        "notebook.html", lines=build_headlines(cells, summary), sites=sites, concepts=concepts, cells=by_pair
    )
