"""The metric tables shown under a verdict, with the reader and rows that each metric refers to."""

from typing import NamedTuple

from shapeprobe.analysis.confounds.wording import find_deciding_test
from shapeprobe.core.text import format_score, join_names
from shapeprobe.probing.report.sentences import describe_unseen_entities
from shapeprobe.probing.report.use import format_percent, get_deciding_edit, get_failed_adjustment, was_edited
from shapeprobe.probing.results.finding import Causal, Finding
from shapeprobe.probing.results.scan import ScanCell


class MetricEntry(NamedTuple):
    name: str
    value: str
    #: The annotation under the value, such as its interval.
    note: str = ""
    #: The glossary key, if it differs from ``name``.
    term: str = ""
    warns: bool = False


def get_reader_name(cell: Finding | ScanCell) -> str:
    """Return the display name of the reader of ``cell``. An absent finding is represented by its linear probe."""
    return f"{cell.shape} reader" if isinstance(cell, Finding) and cell.is_curved else "linear probe"


def describe_scored_rows(cell: Finding | ScanCell) -> str:
    """Return the qualifier that follows the test row count of ``cell``, such as " on unseen words"."""
    members = f", averaged over {len(cell.readings)} members" * (len(cell.readings) > 1)
    return (describe_unseen_entities(cell) if isinstance(cell, Finding) else "") + members


def count_test_rows(cell: Finding | ScanCell) -> int:
    return max((len(predictions.rows) for predictions in cell.readings.values()), default=0)


def format_value(value: float, metric: str) -> str:
    return format_score(value, metric).removeprefix("R² ").replace("-", "−")


def list_probe_metrics(cell: Finding | ScanCell) -> list[MetricEntry]:
    def build_entry(name: str, value: float, interval: list[float] | None = None, term: str = "") -> MetricEntry:
        interval_text = " to ".join(format_value(end, cell.metric) for end in interval or ())
        return MetricEntry(name, format_value(value, cell.metric), interval_text, term)

    evidence = cell if isinstance(cell, ScanCell) else cell.evidence
    baselines = [build_entry("Baseline", cell.baseline)]
    if evidence.bag_of_words is not None:
        baselines.insert(0, build_entry("Bag of words", evidence.bag_of_words))
    adjusted = []
    if evidence.confounds and (test := find_deciding_test(evidence.confounds)):
        name = f"With {join_names(test.variables)} fixed"
        adjusted = [
            build_entry(name, test.adjusted_accuracy, test.adjusted_interval, "adjusted score")._replace(warns=True)
        ]
    if isinstance(cell, ScanCell):
        linear = build_entry("Linear probe", cell.accuracy, cell.interval)
        return [linear, *adjusted, build_entry("MLP probe", cell.mlp_accuracy, cell.mlp_interval), *baselines]
    entries = [
        build_entry(get_reader_name(cell).capitalize(), cell.accuracy, cell.interval, cell.shape * cell.is_curved)
    ]
    entries += adjusted
    entries += [build_entry("Linear probe", cell.linear_accuracy)] * cell.is_curved
    entries += [build_entry("Best reader", cell.ceiling_accuracy), *baselines]
    if shift := cell.evidence.shift:
        entries.append(build_entry("On validation rows", shift.validation_accuracy, term="validation rows"))
        entries.append(MetricEntry("AUROC", f"{cell.auroc:.2f}"))
    if (leakage := cell.evidence.leakage) and leakage.leaks:
        entries.append(build_entry("On those seen in training", leakage.seen_accuracy))
    return entries


def list_causal_metrics(causal: Causal) -> list[MetricEntry]:
    def build_entry(name: str, value: float | None, interval: list[float] | None = None) -> MetricEntry:
        low, high = map(format_percent, interval or [0, 0])
        return MetricEntry(name, format_percent(value or 0), f"{low} to {high}" * (low != high))

    if causal.verdict == "cannot be tested":
        return []
    entries, edit = (
        [build_entry("Whole site", causal.site_share, causal.site_share_interval)],
        get_deciding_edit(causal),
    )
    if failed := get_failed_adjustment(causal):
        return [*entries, build_entry("Effect left with confounds fixed", failed.retained, failed.interval)]
    if not was_edited(causal):
        return entries
    entries += [
        build_entry("Edit", edit.edit_share, edit.edit_share_interval),
        build_entry("Random edit", edit.random_edit_share),
    ]
    if edit.others_kept is None:
        return entries
    warns = bool(edit.large_side_effect)
    if causal.next_token:
        return [
            *entries,
            MetricEntry("Other tokens move", f"{edit.others_divergence:.2f}", "nats", "divergence", warns),
        ]
    return [*entries, MetricEntry("Others kept", format_percent(edit.others_kept), warns=warns)]


def get_edited_reader_name(finding: Finding, causal: Causal) -> str:
    """Return the name of the reader whose edit ``list_causal_metrics`` reports."""
    edit = get_deciding_edit(causal)
    if finding.geometry and edit is causal.along_geometry:
        return finding.geometry.kind
    return get_reader_name(causal.used_as if causal.used_as and edit is causal.used_as.causal else finding)
