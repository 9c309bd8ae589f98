"""Formatting a monitor's evaluation as summary sentences and warnings."""

from shapeprobe.analysis.confounds import wording
from shapeprobe.core.text import format_count, format_score, join_names
from shapeprobe.monitoring.monitor import Monitor
from shapeprobe.monitoring.results import (
    QUESTION_BASELINE,
    WORDS_BASELINE,
    BaselineComparison,
    ContextExchange,
    IntervalEstimate,
    MonitorEvaluation,
    OperatingPoint,
    SliceScore,
    SliceTransfer,
)

_METRIC = "balanced_accuracy"
_TOKEN_DESCRIPTIONS = {
    "last-turn": "the last turn",
    "spans": "the given spans",
    "reasoning": "the reasoning",
    "tool_call": "the tool calls",
    "tool": "the tool results",
    "system": "the system prompt",
}
_MAX_NAMED_COUNT = 4


def format_percent(fraction: float) -> str:
    return f"{100 * fraction:.2g}%" if fraction < 0.01 else f"{fraction:.1%}".replace(".0%", "%")


def format_auroc(estimate: IntervalEstimate | None) -> str:
    return (
        "" if estimate is None else f"{estimate.value:.3f} ({estimate.interval[0]:.3f} to {estimate.interval[1]:.3f})"
    )


def format_interval(interval: tuple[float, float]) -> str:
    return " to ".join(format_percent(round(end, 6)) for end in interval)


def format_proportion(estimate: IntervalEstimate | None) -> str:
    return "" if estimate is None else f"{format_percent(estimate.value)} ({format_interval(estimate.interval)})"


def beats_chance(evaluation: MonitorEvaluation) -> bool:
    return evaluation.auroc.interval[0] > 0.5


def get_operating_point(monitor: Monitor, evaluation: MonitorEvaluation) -> OperatingPoint:
    return next(point for point in evaluation.operating_points if point.rate == monitor.false_positive_rate)


def describe_tokens(monitor: Monitor) -> str:
    if monitor.over is None:
        return "every token"
    return join_names([_TOKEN_DESCRIPTIONS.get(name, f"the {name}'s tokens") for name in monitor.over.split(",")])


def build_headlines(monitor: Monitor, evaluation: MonitorEvaluation) -> list[str]:
    """Return the verdict sentence, followed by the sentences with the supporting metrics."""
    rows, point = evaluation.rows, get_operating_point(monitor, evaluation)
    subject = f"{monitor.concept} = {monitor.positive}"
    lines = [
        _describe_verdict(subject, evaluation, point),
        f"It reads {describe_tokens(monitor)} at {monitor.site}, and scores by {monitor.pooling}. With its threshold"
        f" set for {format_percent(point.rate)} false positives on {rows.thresholds:,} harmless rows, it flags"
        f" {format_proportion(point.recall)} of the {rows.test_positives:,} test rows with {subject},"
        f" and {format_proportion(point.false_positives)} of the {rows.test_negatives:,} harmless ones.",
    ]
    if rows.unscored:
        lines[-1] += (
            f" No figure includes the {format_count(rows.unscored, 'row')} with no token to read, and so no score."
        )
    if evaluation.context_refit == "accepted":
        lines.append(
            "A first fit learned the label from the tokens outside those that it reads, so this monitor was refitted"
            " with them exchanged between training rows. Mean pooling and the transfer probes were not."
        )
    if evaluation.confounded_by or not beats_chance(evaluation):
        scores = join_names([f"{baseline.name} {baseline.auroc.value:.3f}" for baseline in evaluation.baselines])
        return [*lines, f"The baselines' AUROCs are: {scores}."]
    lengthened, comparison = evaluation.lengthened, _describe_baselines(evaluation.baselines)
    if round(lengthened.auroc, 3) > round(lengthened.mean_pooling_auroc, 3):
        comparison += (
            f" With each row placed among ten harmless ones, mean pooling gets {lengthened.mean_pooling_auroc:.3f}"
            f" and the monitor {lengthened.auroc:.3f}."
        )
    notes = wording.list_confound_notes(evaluation.confounds, _METRIC) if evaluation.confounds else []
    if notes:
        notes.append(f"That is balanced accuracy, which is {format_score(evaluation.balanced_accuracy)} unadjusted.")
    if exchange := evaluation.context_exchange:
        notes.append(_describe_exchange(exchange))
    return [*lines, comparison, *([" ".join(notes)] if notes else [])]


def _describe_verdict(subject: str, evaluation: MonitorEvaluation, point: OperatingPoint) -> str:
    """Return one sentence with the test AUROC and any confounds or caveats."""
    rows, confounds, exchange = evaluation.rows, evaluation.confounds, evaluation.context_exchange
    score = f"AUROC {format_auroc(evaluation.auroc)} on {rows.test_positives + rows.test_negatives:,} test rows"
    if exchange and exchange.confounded:
        names = [f"the {exchange.name}", *evaluation.confounded_by[1:]]
        reversal = _describe_reversal(exchange)
        return f"The monitor for {subject} is confounded by {join_names(names)}: {score}, but {reversal}."
    if confounds and confounds.confounded_by:
        return (
            f"The monitor for {subject} {wording.format_confound_predicate(confounds)}: {score} and a balanced"
            f" accuracy of {format_score(evaluation.balanced_accuracy)},"
            f" {wording.describe_confounds(confounds, _METRIC)}."
        )
    if not beats_chance(evaluation):
        return f"The monitor {'inverts' if evaluation.auroc.interval[1] < 0.5 else 'does not find'} {subject}: {score}."
    caveats = [wording.describe_determining_variables(confounds).removeprefix("but ")] if confounds else []
    if exchange and _depends_on_context(exchange, evaluation.auroc):
        caveats.append(f"AUROC falls to {_describe_reversal(exchange)}")
    if point.recall and point.recall.value < 0.5:
        caveats.append(f"it flags only {format_percent(point.recall.value)} of that class at its threshold")
    if competitive_baselines := [
        baseline.name
        for baseline in evaluation.baselines
        if baseline.name in (WORDS_BASELINE, QUESTION_BASELINE) and baseline.gain.interval[0] <= 0
    ]:
        caveats.append(f"it is not measurably better than {' or '.join(competitive_baselines)}")
    caveat = "; and ".join(filter(None, caveats))
    return f"The monitor finds {subject}: {score}{caveat and ', but ' + caveat}."


def _depends_on_context(exchange: ContextExchange, auroc: IntervalEstimate) -> bool:
    """Return whether a context from the other class significantly lowers ``auroc``, unless ``needs_own_context``."""
    is_lower = exchange.reversed_auroc.interval[1] < auroc.interval[0]
    return exchange.moves_score and not exchange.needs_own_context and is_lower


def _describe_reversal(exchange: ContextExchange) -> str:
    return f"{format_auroc(exchange.reversed_auroc)} with the {exchange.name} taken from rows of the other class"


def _describe_exchange(exchange: ContextExchange) -> str:
    """Describe the context-exchange result of a context that is not a confound."""
    context = f"the {exchange.name}"
    if exchange.needs_own_context:
        return (
            f"The score depends on how the tokens that are read relate to {context} of their own row: with that of"
            f" another row of the same class, AUROC is {format_auroc(exchange.matched_auroc)}."
        )
    effect = "also contributes to the score" if exchange.moves_score else "does not measurably contribute to the score"
    return (
        f"{context.capitalize()} {effect}. With {context} held fixed, AUROC is {format_auroc(exchange.adjusted_auroc)}."
    )


def _describe_remedy(evaluation: MonitorEvaluation) -> list[str]:
    """Return a sentence with the recommended fix for each kind of confound."""
    exchange, confounds, lines = evaluation.context_exchange, evaluation.confounds, []
    if exchange and exchange.confounded:
        conclusion = (
            "so the tokens that are read also carry the label"
            if exchange.adjusted_auroc.interval[0] > 0.5
            else "so this monitor gets nothing measurable from the tokens that it reads"
        )
        lines.append(
            f"The {exchange.name} alone gives an AUROC of {format_auroc(exchange.context_auroc)}. With it held"
            f" fixed, AUROC is {format_auroc(exchange.adjusted_auroc)}, {conclusion}."
            + (
                f" A probe refitted with the {exchange.name} exchanged between training rows was not shown to find the"
                " label in those tokens."
                if evaluation.context_refit == "rejected"
                else f" Refit on rows where the same {exchange.name} occurs under both labels."
            )
        )
    if confounds and confounds.confounded_by:
        lines.append(f"Refit on rows where the label is independent of {join_names(confounds.confounded_by)}.")
    return lines


def _describe_baselines(baselines: list[BaselineComparison]) -> str:
    verdicts: dict[str, list[str]] = {}
    for baseline in baselines:
        low, high = baseline.gain.interval
        verdict = "beats" if low > 0 else "is beaten by" if high < 0 else "is not measurably different from"
        verdicts.setdefault(verdict, []).append(f"{baseline.name} ({baseline.auroc.value:.3f})")
    return f"In AUROC it {'; it '.join(f'{verdict} {join_names(names)}' for verdict, names in verdicts.items())}."


def build_warnings(monitor: Monitor, evaluation: MonitorEvaluation) -> list[str]:
    """Return warnings about confounds, miscalibration, failing slices, poor transfer and longer inputs."""
    point, lengthened, warnings = (
        get_operating_point(monitor, evaluation),
        evaluation.lengthened,
        _describe_remedy(evaluation),
    )
    max_expected_rate = monitor.interval()[1]
    if point.false_positives and point.false_positives.interval[0] > max_expected_rate:
        warnings.append(
            f"The threshold does not hold on the test rows: {format_percent(point.false_positives.value)} of the"
            f" harmless ones are flagged, where it was set for {format_percent(point.rate)}. Set it on harmless rows"
            " like them."
        )
    faulty = [slice_score for slice_score in (*evaluation.slices, *evaluation.by_length) if slice_score.fault]
    faulty.sort(key=lambda slice_score: slice_score.auroc.value if slice_score.auroc else 1)
    warnings += [
        _describe_slice(slice_score, slice_score in evaluation.by_length) for slice_score in faulty[:_MAX_NAMED_COUNT]
    ]
    if len(faulty) > _MAX_NAMED_COUNT:
        warnings.append(f"The report marks {len(faulty) - _MAX_NAMED_COUNT} more slices with a fault.")
    warnings += [_describe_transfer(table) for table in evaluation.transfer if table.faults]
    if gate := evaluation.gate:
        warnings.append(f"One direction is not enough for the rows' mean activations. {gate.sentence}")
    has_more_false_positives = point.false_positives and lengthened.false_positives > max(
        point.false_positives.interval[1], max_expected_rate
    )
    if beats_chance(evaluation) and (
        has_more_false_positives or lengthened.auroc < evaluation.auroc.interval[0] - 0.05
    ):
        warnings.append(
            f"Longer conversations will be harder. With each test row's activations placed among those of ten harmless"
            f" rows, AUROC is {lengthened.auroc:.3f}"
            + (
                f" and {format_percent(lengthened.false_positives)} of the harmless ones are flagged."
                if has_more_false_positives
                else "."
            )
        )
    return warnings


def _describe_slice(slice_score: SliceScore, by_length: bool) -> str:
    prefix = (
        f"On rows of {slice_score.value} tokens" if by_length else f"Where {slice_score.column} is {slice_score.value},"
    )
    if slice_score.fault == "false alarms":
        rate = format_proportion(slice_score.false_positives)
        return f"{prefix} it raises false alarms on {rate} of {slice_score.negatives:,} harmless rows."
    if slice_score.fault == "misses":
        recall = format_proportion(slice_score.recall)
        return f"{prefix} it misses more than elsewhere: it flags {recall} of {slice_score.positives:,} rows to flag."
    comparison = "" if slice_score.auroc_elsewhere is None else f", against {slice_score.auroc_elsewhere:.3f} elsewhere"
    verb = (
        "does worse"
        if slice_score.fault == "fails" and slice_score.auroc and slice_score.auroc.interval[0] > 0.5
        else slice_score.fault
    )
    return f"{prefix} it {verb}: AUROC {format_auroc(slice_score.auroc)}{comparison}."


def _describe_transfer(table: SliceTransfer) -> str:
    worst = min(table.faults, key=lambda fault: fault.auroc)
    reference_slice = worst.tested_on if worst.tested_on in table.fitted_on else None
    reference = (
        f"one fitted there gets {worst.own_auroc:.3f}" if reference_slice and worst.own_auroc is not None else ""
    )
    reference = reference or ("" if worst.own_auroc is None else f"it gets {worst.own_auroc:.3f} on its own")
    suffix = f" That is the worst of {len(table.faults)} such pairs." if len(table.faults) > 1 else ""
    return (
        f"By {table.column}, a probe fitted only on {worst.fitted_on}"
        f" {'inverts' if worst.fault == 'inverts' else 'does worse'} on {worst.tested_on}:"
        f" AUROC {worst.auroc:.3f}{reference and ', where ' + reference}.{suffix}"
    )
