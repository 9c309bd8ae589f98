"""Rank and summarise findings for the top of the report and for the terminal."""

from collections import Counter
from collections.abc import Sequence

from shapeprobe.core.errors import format_names
from shapeprobe.probing.report.use import list_use_warnings, summarize_use
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.probing.results.summary import Summary

Cells = Sequence[Finding | ScanCell]

_MAX_HEADLINE_COUNT = 8
_TIE_TOLERANCE = 0.02


def filter_findings(cells: Cells) -> list[Finding]:
    return [cell for cell in cells if isinstance(cell, Finding)]


def index_cells(cells: Cells) -> tuple[list[str], list[str], dict[tuple[str, str], Finding | ScanCell]]:
    """Return the ordered sites, the ordered concepts, and ``cells`` keyed by ``(site, concept)``."""
    by_pair = {(cell.site, cell.concept): cell for cell in cells}
    return list(dict.fromkeys(site for site, _ in by_pair)), list(dict.fromkeys(c for _, c in by_pair)), by_pair


def _has_unexpected_use(finding: Finding) -> bool:
    causal = finding.causal
    return causal is not None and bool(causal.used_as or causal.verdict == "not used" or list_use_warnings(causal))


def _sort_by_gap(curved: list[Finding]) -> list[Finding]:
    """Sort by gain over the linear probe. Among tied sites the earliest is first, as later layers inherit its code."""
    gaps = {finding: finding.accuracy - finding.linear_accuracy for finding in curved}
    max_gaps: dict[str, float] = {}
    for finding, gap in gaps.items():
        max_gaps[finding.concept] = max(gap, max_gaps.get(finding.concept, gap))
    return sorted(
        curved, key=lambda f: -(max_gaps[f.concept] if gaps[f] > max_gaps[f.concept] - _TIE_TOLERANCE else gaps[f])
    )


def _is_outscored(finding: Finding, best: dict[str, Finding]) -> bool:
    """Return whether ``finding`` is unsettled and its interval is entirely below that of its concept's best site."""
    other = best.get(finding.concept, finding)
    return not finding.settled and finding.interval[1] < other.interval[0]


def select_notable(cells: Cells, summary: Summary) -> list[Finding]:
    """Return the notable findings in priority order.

    The order is: the sculpted cell, confounded best sites, non-linear shapes by gain over the linear probe, unexpected
    causal results, warnings, geometry. An unsettled finding that another site outscores is excluded.
    """
    sculpted_cell = summary.sculpt and (summary.sculpt.site, summary.sculpt.concept)
    best = {finding.concept: finding for finding in filter_findings(cells) if finding.best}
    reliable = [f for f in filter_findings(cells) if not f.confounded_by and not _is_outscored(f, best)]
    linear = [finding for finding in reliable if finding.is_linear]
    selected = [
        *(finding for finding in best.values() if finding.confounded_by),
        *_sort_by_gap([finding for finding in reliable if finding.is_curved]),
        *sorted(filter(_has_unexpected_use, linear), key=lambda finding: finding.used_as is None),
        *(finding for finding in linear if finding.warnings and not _has_unexpected_use(finding)),
        *(finding for finding in reliable if finding.notable_geometry),
        *(
            finding
            for finding in filter_findings(cells)
            if (finding.site, finding.concept) == sculpted_cell and finding.is_curved
        ),
    ]
    selected = list(dict.fromkeys(selected))
    return sorted(selected, key=lambda finding: (finding.site, finding.concept) != sculpted_cell)


def rank_findings(cells: Cells, summary: Summary) -> list[Finding]:
    """Return the notable findings, then the best finding of each other concept in descending order of score."""
    notable = select_notable(cells, summary)
    covered_concepts = {finding.concept for finding in notable}
    remaining = [
        finding for finding in filter_findings(select_best_cells(cells)) if finding.concept not in covered_concepts
    ]
    return [*notable, *sorted(remaining, key=lambda f: (not f.is_found, (1 - f.accuracy) / (1 - f.baseline or 1)))]


def select_best_cells(cells: Cells) -> Cells:
    """Return, for each concept, the cell with the best validation score."""
    ranked = sorted(cells, key=lambda cell: (cell.best, cell.validation_accuracy), reverse=True)
    best = {cell.concept: cell for cell in reversed(ranked)}
    return [best[concept] for concept in dict.fromkeys(cell.concept for cell in cells)]


def build_overview(cells: Cells, summary: Summary) -> list[str]:
    findings = filter_findings(cells)
    lines = list(filter(None, [summary.sculpt.sentence if summary.sculpt else None, summary.model_warning]))
    if findings:
        verdicts = Counter("confounded" if finding.confounded_by else finding.shape for finding in findings)
        shapes = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
        lines.append(f"{len(findings)} cell{'s' * (len(findings) > 1)} of site × concept: {shapes}.")
    if pairs := dict.fromkeys(f"{cell.concept} by {name}" for cell in cells for name in cell.confounded_by):
        lines.append(f"Confounded at one site or more: {format_names(pairs)}.")
    if unsettled_count := sum(not finding.settled for finding in findings):
        lines.append(f"In {unsettled_count} of them the rows are too few to be sure.")
    if any(finding.causal for finding in findings):
        lines.append(summarize_use(findings))
    lines += [f"At {site}, {superposition.sentence}" for site, superposition in (summary.superposition or {}).items()][
        :_MAX_HEADLINE_COUNT
    ]
    if summary.causal_skipped:
        lines.append(f"The causal step was not run: {summary.causal_skipped}.")
    skipped = list(summary.skipped.items())
    lines += [f"Skipped {name}: {reason}." for name, reason in skipped[:_MAX_HEADLINE_COUNT]]
    if len(skipped) > _MAX_HEADLINE_COUNT:
        lines.append(f"Skipped {len(skipped) - _MAX_HEADLINE_COUNT} more columns.")
    if empty := list(summary.empty_labels.items())[:_MAX_HEADLINE_COUNT]:
        lines.append(
            "Rows left out for an empty label: " + ", ".join(f"{count:,} of {name}" for name, count in empty) + "."
        )
    for name, rare in list((summary.rare_labels or {}).items())[:_MAX_HEADLINE_COUNT]:
        values = format_names(f"{value!r} ({count:,})" for value, count in rare.items())
        lines.append(f"Rows left out of {name} for a rare value: {values}.")
    lines += summary.table_notes or []
    if dropped := summary.split.dropped_from_training:
        lines.append(
            f"{dropped:,} rows were left out of training because they share an input or a group with a test row."
        )
    return lines


def list_sentences(finding: Finding) -> list[str]:
    runners_up = ", ".join(f"{entry.shape} ({entry.accuracy:.3f})" for entry in finding.also_fits)
    causal_sentence = finding.causal.sentence if finding.causal else None
    return list(
        filter(
            None,
            [
                finding.sentence,
                runners_up and f"Runners-up: {runners_up}.",
                *finding.notes,
                causal_sentence,
                *finding.warnings,
            ],
        )
    )


def build_headlines(cells: Cells, summary: Summary) -> list[str]:
    selected = select_notable(cells, summary) or (
        filter_findings(cells) if len(cells) <= 3 else rank_findings(cells, summary)[:3]
    )
    lines = [" ".join(list_sentences(finding)) for finding in selected[:_MAX_HEADLINE_COUNT]]
    if len(selected) > _MAX_HEADLINE_COUNT:
        lines.append(f"{len(selected) - _MAX_HEADLINE_COUNT} more findings of note are in the full results.")
    return [*lines, " ".join(build_overview(cells, summary))]
