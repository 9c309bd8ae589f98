"""Print findings in the terminal, fitted to the window height."""

from collections import Counter
from collections.abc import Iterator

from rich.console import Console, Group
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from shapeprobe.core.errors import format_names
from shapeprobe.probing.report.numbers import MetricEntry, list_causal_metrics, list_probe_metrics
from shapeprobe.probing.report.summary import (
    Cells,
    build_overview,
    filter_findings,
    index_cells,
    rank_findings,
    select_best_cells,
    select_notable,
)
from shapeprobe.probing.report.use import build_use_headline, list_use_warnings
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.probing.results.summary import Summary
from shapeprobe.reporting.terminal import build_table, create_console, sanitize_text

#: Lines that are printed together.
OutputBlock = list[Text | Table]


_MAX_FINDING_COUNT, _SHORT_TABLE_ROWS, _MAX_GRID_CELLS = 3, 8, 1000


_MIN_HEIGHT = 24
_FULL_OUTPUT_HINT = "see --out or --json"


def _format_cell(cell: Finding | ScanCell) -> Text:
    if isinstance(cell, ScanCell):
        return sanitize_text(
            f"{cell.linear_accuracy:.2f}/{cell.mlp_accuracy:.2f}" + " confounded" * bool(cell.confounded_by)
        )
    if cell.confounded_by:
        return sanitize_text(f"confounded {cell.accuracy:.2f}", "bold")
    geometry_suffix = f" ({cell.notable_geometry})" if cell.notable_geometry else ""
    if cell.is_linear:
        return sanitize_text(f"{cell.accuracy:.2f}{geometry_suffix}")
    if cell.is_found:
        return sanitize_text(f"{cell.shape} {cell.accuracy:.2f}{geometry_suffix}", "bold")
    return sanitize_text(cell.shape + geometry_suffix, "dim")


def _format_marked_cell(cell: Finding | ScanCell, has_multiple_sites: bool) -> Text:
    return _format_cell(cell).append(" *" * (cell.best and has_multiple_sites))


def _build_grid(cells: Cells) -> OutputBlock:
    sites, concepts, by_pair = index_cells(cells)
    title = "Test scores; linear unless a shape is named" if filter_findings(cells) else "Test scores, linear/MLP"
    title += "; geometry in brackets" * any(finding.notable_geometry for finding in filter_findings(cells))
    title += "; * is the best site on validation rows" * (len(sites) > 1)
    rows = (
        [site, *(_format_marked_cell(by_pair[site, concept], len(sites) > 1) for concept in concepts)] for site in sites
    )
    return [sanitize_text(title), build_table(["site", *concepts], rows)]


def _build_concept_table(cells: Cells, best: Cells, max_rows: int) -> OutputBlock:
    """Build a table of up to ``max_rows`` concepts at their best sites, for when the full grid does not fit."""
    curved_counts = Counter(finding.concept for finding in filter_findings(cells) if finding.is_curved)
    header = ["concept", "best site", "test score" if filter_findings(cells) else "linear/MLP", "baseline"]
    header += ["non-linear sites"] * bool(curved_counts)
    rows = [
        [
            c.concept,
            c.site,
            _format_cell(c),
            f"{c.baseline:.2f}",
            *[curved_counts[c.concept] or ""] * bool(curved_counts),
        ]
        for c in best
    ]
    prefix = f"{max_rows} of {len(best)} concepts, each" if max_rows < len(best) else "Each concept"
    return [
        sanitize_text(f"{prefix} at its best site on validation rows; {_FULL_OUTPUT_HINT}"),
        build_table(header, rows[:max_rows]),
    ]


def _build_control_tables(cells: Cells, title: str) -> list[OutputBlock]:
    cell_controls = [(cell, cell.controls if isinstance(cell, ScanCell) else cell.evidence.controls) for cell in cells]
    if not (names := list(dict.fromkeys(name for _, controls in cell_controls for name in controls or ()))):
        return []
    rows = (
        [c.site, c.concept, c.linear_accuracy, *map(controls.get, names)] for c, controls in cell_controls if controls
    )
    return [
        [
            sanitize_text(title),
            build_table(["site", "concept", "linear probe", *(n.replace("_", " ") for n in names)], rows),
        ]
    ]


def _format_finding(finding: Finding) -> OutputBlock:
    def format_metrics(entries: list[MetricEntry]) -> list[Text]:
        return (
            [sanitize_text("  " + ", ".join(f"{e.name.lower()} {e.value}" for e in entries), "dim")] if entries else []
        )

    causal, geometry = finding.causal, finding.geometry
    lines = [sanitize_text(finding.headline, "bold"), *format_metrics(list_probe_metrics(finding))]
    lines += [sanitize_text(geometry.sentence)] if geometry and geometry.is_notable else []
    if causal:
        lines += [
            sanitize_text(build_use_headline(finding, causal)),
            *format_metrics(list_causal_metrics(causal)),
            *map(sanitize_text, list_use_warnings(causal)),
        ]
    return [*lines, *map(sanitize_text, finding.warnings[:1])]


def _generate_layouts(cells: Cells, summary: Summary, console: Console) -> Iterator[list[OutputBlock]]:
    """Yield candidate layouts from most to least detailed. Each includes the notes on excluded data."""
    ranked, notable_count = rank_findings(cells, summary), len(select_notable(cells, summary))
    ranks = {concept: rank for rank, concept in enumerate(dict.fromkeys(finding.concept for finding in ranked))}
    best = sorted(select_best_cells(cells), key=lambda cell: ranks.get(cell.concept, 0))
    footer = build_overview(cells, summary)
    if model_accuracy := summary.model_accuracy:
        scores = format_names(f"{name} {value:.3f}" for name, value in model_accuracy.items())
        footer.append(f"The model's own accuracy: {scores}.")

    def build_text_blocks(count: int) -> list[OutputBlock]:
        overflow_note = [f"{notable_count - count} more of note; {_FULL_OUTPUT_HINT}."] if notable_count > count else []
        footer_blocks: list[OutputBlock] = (
            [[sanitize_text(" ".join([*footer, *overflow_note]))]] if footer or overflow_note else []
        )
        return [*map(_format_finding, ranked[: min(count, notable_count or count)]), *footer_blocks]

    counts, full_grid = range(_MAX_FINDING_COUNT, 0, -1), _build_grid(cells) if len(cells) <= _MAX_GRID_CELLS else None
    if (
        full_grid
        and Measurement.get(console, console.options.update_width(10**4), full_grid[1]).maximum <= console.width
    ):
        yield from (
            [full_grid, *_build_control_tables(cells, "Controls"), *build_text_blocks(count)] for count in counts
        )
    for max_rows in range(min(len(best), console.height), 0, -1):
        tables = [
            _build_concept_table(cells, best, max_rows),
            *_build_control_tables(best[:max_rows], "Controls at those sites"),
        ]
        yield from (
            [*tables, *build_text_blocks(count)] for count in counts if count > 1 or max_rows <= _SHORT_TABLE_ROWS
        )


def show_findings(cells: Cells, summary: Summary) -> None:
    """Print the most detailed layout that fits the terminal, reserving lines for the report path and the prompt."""
    console, parts = create_console(), list[Text | Table]()
    for blocks in _generate_layouts(cells, summary, console):
        parts = [part for block in blocks for part in (Text(), *block)][1:]
        if len(console.render_lines(Group(*parts), pad=False)) <= max(console.height, _MIN_HEIGHT) - 2:
            break
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text) and not console.is_terminal)
