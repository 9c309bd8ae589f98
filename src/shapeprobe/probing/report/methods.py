"""Generate a methods paragraph that describes only the steps performed in this run."""

from shapeprobe.core.errors import format_names
from shapeprobe.core.files.local_paths import strip_directories
from shapeprobe.core.policy import Policy
from shapeprobe.core.text import format_count, join_names
from shapeprobe.probing.report.summary import Cells, filter_findings, index_cells
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.summary import Summary

_POOLING_PHRASES = {
    "last": "at the last token",
    "first": "at the first token",
    "mean": "averaged over positions",
    "tokens": "at every token",
}


def describe_methods(cells: Cells, summary: Summary) -> str:
    findings = filter_findings(cells)
    parts = [_describe_inputs(cells, summary), _describe_split(summary), _describe_metrics(cells)]
    if findings and summary.policy:
        parts += [
            _describe_decision_rule(findings, summary.policy),
            *_describe_preprocessing(findings),
            _describe_geometry(findings),
            _describe_interventions(findings),
        ]
    dependencies = join_names(
        [f"{name} {version}" for name, version in summary.versions.items() if name != "shapeprobe"]
    )
    parts.append(f"We used shapeprobe {summary.versions['shapeprobe']}, with {dependencies}, and seed {summary.seed}.")
    return " ".join(filter(None, parts))


def get_model_name(summary: Summary) -> str:
    """Return the model's name. A local path is reduced to its last component."""
    return strip_directories(str(summary.model or summary.source.get("name") or ""))


def _describe_inputs(cells: Cells, summary: Summary) -> str:
    (sites, concepts, _), source = index_cells(cells), summary.source
    model = (
        f" of {name}" + " and a head on top of it" * bool(source.get("head"))
        if (name := get_model_name(summary))
        else ""
    )
    pooling = "at a given place in each input" if source.get("at") else _POOLING_PHRASES.get(str(source.get("pool")))
    extraction = join_names(
        [part for part in (pooling, source.get("over") and f"within {source['over']}") if isinstance(part, str)]
    )
    return (
        f"We probed {format_count(len(sites), 'site')}{model} ({format_names(sites)}) for"
        f" {format_count(len(concepts), 'concept')} ({format_names(concepts)}), on {summary.rows:,} rows."
        + f" Activations were read {extraction}." * bool(extraction)
        + " Only a given subspace of each site was searched." * bool(summary.part_of_site)
        + " Each concept's linear trace was erased first." * bool(summary.linear_erased)
    )


def _describe_split(summary: Summary) -> str:
    split = summary.split
    if summary.folds and summary.folds.scored > 1:
        text = (
            f"Scores come from {summary.folds.scored}-fold cross-validation, which tested {split.test:,} rows once"
            f" each; the first fold had {split.train:,} rows for training and {split.validation:,} for validation."
        )
    else:
        text = (
            f"The rows were split into {split.train:,} for training, {split.validation:,} for validation and"
            f" {split.test:,} for testing."
        )
    if summary.folds and summary.folds.gap:
        text += (
            f" Rows were serially correlated, so contiguous blocks were held out with a gap of"
            f" {format_count(summary.folds.gap, 'row')}, and intervals resample {split.groups:,} blocks."
        )
    elif split.groups < summary.rows:
        text += f" Related rows and copies formed {split.groups:,} groups, none of which lay on both sides of a split."
    return f"{text} Every choice was made without the test rows."


def _describe_metrics(cells: Cells) -> str:
    metrics = {cell.metric for cell in cells}
    kinds = [
        phrase
        for metric, phrase in (("balanced_accuracy", "balanced accuracy for classes"), ("r2", "R² for numbers"))
        if metric in metrics
    ]
    probes = "" if filter_findings(cells) else "We fitted a regularised linear probe and an MLP probe in each cell. "
    return f"{probes}We report {join_names(kinds)}, with 95% intervals that count a group of rows as one observation."


def _describe_decision_rule(findings: list[Finding], policy: Policy) -> str:
    tried = sorted({competitor.shape for finding in findings for competitor in finding.competitors})
    return (
        f"A concept counted as found if a reader beat chance, and as linear unless another reader beat a regularised"
        f" linear probe by {policy.margin:g} in score and by a paired test on validation loss (z >"
        f" {policy.discovery_z:.2f}: a family-wise error rate of {policy.false_discovery_rate:g}, Bonferroni-corrected"
        f" over {format_count(policy.cells, 'cell')} and the shapes tried). Otherwise we named the simplest shape whose"
        f" loss was not worse than the best by both {policy.preference_z:g} standard errors and"
        f" {100 * policy.trivial_share:g}%. After screening, the readers fitted were: {', '.join(tried)}."
        " Test rows could veto a verdict that their scores contradicted."
    )


def _describe_preprocessing(findings: list[Finding]) -> list[str]:
    cases = {
        "whole entities were held out, as the label was constant within them": [
            f for f in findings if f.evidence.leakage and f.evidence.leakage.leaks
        ],
        "each class was a single vector, so that scores describe those vectors and are not held out": [
            f for f in findings if f.evidence.one_vector_for_each_class
        ],
        "the number was read on a log scale": [f for f in findings if f.evidence.log_scale],
        "outlying labels were left out": [f for f in findings if f.evidence.outliers],
        "rows of enormous norm were scaled to the median norm": [f for f in findings if f.evidence.shortened_rows],
    }
    return [
        f"In {format_count(len(affected), 'cell')}, {description}."
        for description, affected in cases.items()
        if affected
    ]


def _describe_geometry(findings: list[Finding]) -> str:
    text = "Geometry was found by predicting activations from the label, and kept where it beat shuffled labels."
    return text * any(finding.geometry for finding in findings)


def _describe_interventions(findings: list[Finding]) -> str:
    if not (tested := sum(finding.causal is not None for finding in findings)):
        return "No intervention was run, so these results show what can be read, not what the network uses."
    return (
        f"We tested use in {format_count(tested, 'cell')}, on pairs of rows with different labels: by patching the"
        " whole site and, where that moved the output, by interchanging a fitted subspace and by editing through the"
        " fitted shape on held-out pairs, against a random subspace of the same rank and a random edit of the same"
        " size."
    )
