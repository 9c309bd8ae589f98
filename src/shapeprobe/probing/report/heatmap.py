"""The page's heat map: a table of links, one to each cell's finding."""

from typing import NamedTuple
from urllib.parse import quote, urlencode

from shapeprobe.core.text import join_names
from shapeprobe.probing.report.summary import Cells, filter_findings, index_cells
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell


class HeatmapCell(NamedTuple):
    address: str
    #: The CSS class (``plain``, ``curved``, ``confounded`` or ``none``) and intensity, from 0 at the baseline to 1.
    hue: str
    shade: float
    score: str
    #: The shape name if it is not linear; otherwise any notable geometry.
    word: str
    #: The linear probe's score, or the shape that the network reads instead.
    aside: str
    marks: str
    description: str


class HeatmapTable(NamedTuple):
    title: str
    sites: list[str]
    rows: dict[str, list[HeatmapCell | None]]
    #: The meaning of each marker or abbreviation that occurs.
    key: dict[str, str]
    #: Each hue that occurs, with its meaning and the glossary's term for that.
    hues: list[tuple[str, str, str]]
    #: Whether there are too many sites for unabbreviated labels.
    dense: bool


_MARKS = {
    "★": "best site on validation rows",
    "?": "too few rows to be sure",
    "!": "confounded",
    "≠": "the network reads another shape",
}
_HUES = [
    ("plain", "linear", ""),
    ("curved", "another shape", "shape"),
    ("confounded", "confounded", "confound"),
    ("none", "absent", ""),
]
_MAX_FULL_WIDTH_SITES, _ABBREVIATION_LENGTH = 12, 5


def build_url_fragment(cell: Finding | ScanCell) -> str:
    return "#" + urlencode({"site": cell.site, "concept": cell.concept}, quote_via=quote)


def build_heatmap_tables(cells: Cells) -> list[HeatmapTable]:
    sites, concepts, by_pair = index_cells(cells)
    readers = {"Every site and concept": "accuracy"}
    if not filter_findings(cells):
        readers = {"Linear probe": "linear_accuracy", "MLP probe": "mlp_accuracy"}
    tables = []
    for title, reader in readers.items():
        heatmap_cells = {
            pair: _build_heatmap_cell(cell, getattr(cell, reader), title, len(sites)) for pair, cell in by_pair.items()
        }
        key = {
            mark: meaning for mark, meaning in _MARKS.items() if any(mark in t.marks for t in heatmap_cells.values())
        }
        key |= {"italics": "geometry"} if any(t.word and t.hue != "curved" for t in heatmap_cells.values()) else {}
        hues = [
            entry
            for entry in _HUES
            if filter_findings(cells) and any(t.hue == entry[0] for t in heatmap_cells.values())
        ]
        if dense := len(sites) > _MAX_FULL_WIDTH_SITES:
            key |= {
                t.word[:_ABBREVIATION_LENGTH]: t.word
                for t in heatmap_cells.values()
                if len(t.word) > _ABBREVIATION_LENGTH
            }
            heatmap_cells = {
                pair: heatmap_cell._replace(word=heatmap_cell.word[:_ABBREVIATION_LENGTH], aside="")
                for pair, heatmap_cell in heatmap_cells.items()
            }
        rows = {concept: [heatmap_cells.get((site, concept)) for site in sites] for concept in concepts}
        tables.append(HeatmapTable(title, sites, rows, key, hues, dense))
    return tables


def _build_heatmap_cell(cell: Finding | ScanCell, score: float, reader: str, site_count: int) -> HeatmapCell:
    intensity = min(max((score - cell.baseline) / (1 - cell.baseline or 1), 0), 1)
    text, marks = f"{score:.2f}".replace("-", "−"), "★" * (cell.best and site_count > 1)
    marks += "!" * bool(cell.confounded_by)
    if isinstance(cell, ScanCell):
        description = f"{reader} for {cell.concept} at {cell.site}: {text}"
        description += f"; confounded by {join_names(cell.confounded_by)}" * bool(cell.confounded_by)
        return HeatmapCell(
            build_url_fragment(cell),
            "confounded" if cell.confounded_by else "plain",
            intensity,
            text,
            "",
            "",
            marks,
            description,
        )
    if cell.confounded_by:
        return HeatmapCell(
            build_url_fragment(cell),
            "confounded",
            intensity,
            text,
            "",
            join_names(cell.confounded_by),
            marks,
            cell.sentence,
        )
    used_finding = cell.used_as
    marks += "?" * (not cell.settled) + "≠" * bool(used_finding)
    hue = "curved" if cell.is_curved else "plain" if cell.is_found else "none"
    label = cell.shape if cell.is_curved else cell.notable_geometry or ""
    annotation = (
        f"linear {cell.linear_accuracy:.2f}"
        if cell.is_curved
        else f"reads {used_finding.shape}"
        if used_finding
        else ""
    )
    return HeatmapCell(build_url_fragment(cell), hue, intensity, text, label, annotation, marks, cell.sentence)
