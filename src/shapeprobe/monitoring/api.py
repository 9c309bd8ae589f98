"""``monitor``: fitting and evaluating a monitor on labelled conversations."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from shapeprobe.core.errors import InputError
from shapeprobe.core.files import collect_paths
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.core.policy import Policy
from shapeprobe.core.text import as_list
from shapeprobe.data.chats import parse_transcript
from shapeprobe.data.examples import Examples
from shapeprobe.data.readers.parsed_table import TableOptions
from shapeprobe.data.readers.tables import Table
from shapeprobe.monitoring.baselines import LabelledSequences
from shapeprobe.monitoring.evaluation import evaluate_monitor
from shapeprobe.monitoring.fitting import MonitorFitter
from shapeprobe.monitoring.monitor import Monitor, compute_threshold_scores, get_monitor_fields
from shapeprobe.monitoring.probe.fitting import Method, select_poolings
from shapeprobe.monitoring.probe.pooling import PoolingName
from shapeprobe.monitoring.probe.sequences import Sequences
from shapeprobe.monitoring.question import find_answer_tokens
from shapeprobe.monitoring.report import EvaluatedMonitor
from shapeprobe.monitoring.rows import (
    LabelledRows,
    MonitorLabels,
    prepare_rows,
    read_monitor_labels,
    read_texts_with_blanks,
)
from shapeprobe.runtime.capture import capture
from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.columns import select_model_inputs
from shapeprobe.runtime.fingerprint import compute_fingerprint
from shapeprobe.runtime.inputs import ModelInputs, Truncate
from shapeprobe.runtime.model import Model, ModelSource, load
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.text.turns import list_role_texts
from shapeprobe.runtime.token_selection import collect_token_selections, find_distinct_rows
from shapeprobe.solvers.thresholds import compute_conformal_rank, count_required_negatives, normalise_class_name

#: The default ``false_positive_rate`` is the first of these that the harmless row count supports.
_DEFAULT_RATES = (0.01, 0.05, 0.1, 0.2, 0.5)
#: The default candidate sites, as fractions of the model's depth.
_CANDIDATE_DEPTHS = (0.25, 0.4, 0.55, 0.7)


@use_torch_defaults()
def monitor(
    model: ModelSource,
    data: Table | Sequence[Table],
    concept: str,
    *,
    positive: Any = None,
    over: str | Sequence[str] | None = None,
    question: str | None = None,
    tools: Sequence[Any] | None = None,
    template_arguments: Mapping[str, Any] | None = None,
    sites: str | Sequence[str] = (),
    pooling: Literal["auto"] | PoolingName = "auto",
    window_size: int | None = None,
    method: Method = "logistic",
    false_positive_rate: float | None = None,
    harmless: Table | Sequence[Table] | None = None,
    test: Table | None = None,
    split: Any = None,
    group: Any = None,
    contexts: str | Sequence[str] | None = None,
    text: str | None = None,
    pair: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    truncate: Truncate | None = None,
    seed: int = 0,
    cache: bool = True,
    show_progress: bool = False,
) -> EvaluatedMonitor:
    """Fit a monitor that flags one class anywhere in a conversation, and evaluate its failure modes.

    A fifth of the rows are held out for testing, a fifth set the thresholds, and the rest fit the probe and
    choose its site and pooling. A probe that learns the prompt instead of the tokens in ``over`` is refitted with
    prompts exchanged between rows. If that fails, ``evaluation.confounded_by`` names the prompt.

    Parameters
    ----------
    model
        A language model, in any form that ``load`` accepts.
    data : path, DataFrame, mapping of columns, or a list of these
        Texts or chats, with their labels.
    concept : str
        The label column.
    positive : optional
        The class to flag; every other is harmless. It may be left out only where it is 1, true or yes.
    over : str or list of str, optional
        Read only some tokens: a role's (``assistant``, ``user``, ``system``, ``tool``), the assistant's ``reasoning``
        or ``tool_call``, the ``last-turn``, several of these, or the spans in a column. By default every token is
        read. A row with no such token is left out and counted.
    question : str, optional
        A yes-or-no question whose answer is yes for the flagged class. The model is asked it about each test row, as
        a baseline.
    tools : list, optional
        Tool schemas for the chat template, for chats that have none of their own. They are saved with the monitor.
    template_arguments : mapping, optional
        Variables for the chat template, such as ``{"enable_thinking": False}``. They are saved too.
    sites : str or list of str
        The sites to choose among; by default four blocks around the middle of the model.
    pooling : {"auto", "mean", "window", "attention"}
        How token scores are pooled into one score. ``auto`` selects on validation rows.
    method : {"logistic", "mean-difference"}
        The estimator of the probe's direction.
    window_size : int, optional
        Pool by the highest mean of this many consecutive tokens. A reply can be stopped once that many are read.
    false_positive_rate : float, optional
        The rate to flag at. By default 1%, or the lowest of 5%, 10%, 20% and 50% that the harmless rows support.
    harmless : table, optional
        Other harmless rows to set the thresholds on. They need no labels.
    test : table, optional
        The test rows.
    split, group : column, or one value for each row
        Which rows are for testing; and which stay on one side of every split, as pairs and copies of the tokens
        read always do.
    contexts : str or list of str, optional
        The columns to slice the results by, each with a transfer matrix. By default all that have few values,
        which are then not quoted.
    text, pair, columns, encoding
        The text column, the paired columns, the names of a headerless file's columns, and the file encoding.
    truncate : {"start", "end"}, optional
        Which end to truncate in an input that is too long for the model.
    seed : int
        The random seed of the splits.
    cache : bool
        Cache the activations of a model that is given by name.
    show_progress : bool
        Show progress bars on standard error.

    Returns
    -------
    EvaluatedMonitor
        A ``Monitor`` with its ``evaluation``. ``save`` writes it and its report.

    Examples
    --------
    >>> fitted = sp.monitor(model, "chats.jsonl", "label", positive="harmful", over="assistant")  # doctest: +SKIP
    >>> fitted.save("out")  # doctest: +SKIP
    """
    poolings, model = select_poolings(pooling, method, window_size), load(model)
    if model.head is not None:
        raise InputError("model must be loaded without head=, since a monitor reads a language model's tokens")
    options = TableOptions(encoding, columns, pair, text)
    template = _parse_template_defaults(tools, template_arguments)
    examples = Examples.read(data, test=test, options=options)
    texts = read_texts_with_blanks(examples, text)
    table_inputs = select_model_inputs(
        model, examples, text, texts, [concept], "tokens", None, truncate, over, **template
    )
    if table_inputs.inputs.kind not in ("text", "chat") or table_inputs.text is None:
        raise InputError(f"data must contain texts or chats, not {table_inputs.inputs.kind} inputs")
    table = read_monitor_labels(examples, table_inputs, concept, positive, split, group, contexts)
    harmless_inputs = (
        None if harmless is None else _read_harmless_inputs(model, harmless, options, table, over, truncate)
    )
    # An upper bound on the rows for thresholds, so that a rate that is far too low fails before the model loads.
    _choose_rate(
        false_positive_rate,
        int(table.harmless.sum())
        if harmless_inputs is None
        else _count_new_inputs(harmless_inputs, table_inputs.inputs),
    )

    rows = prepare_rows(table, table_inputs.inputs, model.body, seed)
    groups, policy = rows.split.groups, Policy()
    if harmless_inputs is not None:
        harmless_inputs = _remove_copies(model.body, harmless_inputs.with_template(**template), rows)
    rate = _choose_rate(
        false_positive_rate, int(rows.split.thresholds.sum()) if harmless_inputs is None else len(harmless_inputs)
    )
    if question is not None:
        find_answer_tokens(model.body, question)

    candidates = _select_candidate_sites(model, rows.inputs, as_list(sites))
    activations = capture(model, rows.inputs, sites=candidates, cache=cache, show_progress=show_progress)
    data_by_site = {
        site: LabelledSequences(Sequences.from_source(activations, site), rows.positive, groups, method, seed)
        for site in activations
    }
    fit = MonitorFitter(model, rows, data_by_site, poolings, policy, seed, cache, show_progress).fit()
    site, scorer = fit.site, fit.scorer
    threshold_sequences = data_by_site[site].sequences.select_rows(rows.split.thresholds)

    fitted = Monitor(
        concept=rows.concept,
        positive=table.flagged_class,
        site=site,
        source={key: value for key, value in activations.provenance.items() if key not in ("inputs", "sites")},
        reads_chats=rows.inputs.kind == "chat",
        false_positive_rate=rate,
        scorer=scorer,
        fingerprint=compute_fingerprint(model.body, site)[0],
        has_fixed_replies=rows.has_fixed_replies,
        **template,
        **compute_threshold_scores(
            scorer, scorer.compute_token_values(threshold_sequences), threshold_sequences.lengths
        ),
    )
    if harmless_inputs is not None:
        spans = harmless_inputs.over if isinstance(harmless_inputs.over, list) else None
        fitted = fitted.recalibrated(
            model, harmless_inputs.items, over=spans, truncate=truncate, show_progress=show_progress
        )
    evaluation = evaluate_monitor(
        fitted, model, rows, data_by_site[site], np.asarray(activations.tokens), fit, question, policy, show_progress
    )
    return EvaluatedMonitor(
        **get_monitor_fields(fitted), evaluation=evaluation, sources=collect_paths(data, test, harmless)
    )


def _parse_template_defaults(tools: Any, template_arguments: Any) -> dict[str, Any]:
    """Round-trip ``tools`` and ``template_arguments`` through JSON, so that saving does not change the rendering."""
    parsed = parse_transcript("", tools=tools, template_arguments=template_arguments)
    try:
        return json.loads(json.dumps({"tools": parsed.tools, "template_arguments": parsed.template_arguments or None}))
    except TypeError as error:
        raise InputError(f"tools and template_arguments are saved with the monitor as JSON: {error}") from error


def _choose_rate(requested_rate: float | None, harmless_count: int) -> float:
    """Return the false-positive rate to flag at. Raises ``InputError`` if the harmless rows are too few for it."""
    supported = (rate for rate in _DEFAULT_RATES if harmless_count >= count_required_negatives(rate))
    rate = next(supported, _DEFAULT_RATES[-1]) if requested_rate is None else requested_rate
    compute_conformal_rank(harmless_count, rate, "harmless rows for setting thresholds, with copies counted once,")
    return rate


def _read_harmless_inputs(
    model: Model,
    harmless: Table | Sequence[Table],
    options: TableOptions,
    table: MonitorLabels,
    over: str | Sequence[str] | None,
    truncate: Truncate | None,
) -> ModelInputs:
    examples = Examples.read(harmless, options=TableOptions(options.encoding, text=options.text, find_pairs=False))
    if table.concept in examples.table:
        cells = examples.table[table.concept].astype(str)
        # An exact name comes first, since classes such as P and p differ only in letter case.
        is_other_class = cells.isin(set(table.labels.columns[table.concept].classes) - {table.flagged_class})
        if count := int(
            ((cells.map(normalise_class_name) == normalise_class_name(table.flagged_class)) & ~is_other_class).sum()
        ):
            raise InputError(f"{count:,} of the harmless rows have {table.concept} = {table.flagged_class}")
    texts = read_texts_with_blanks(examples, options.text)
    return select_model_inputs(model, examples, options.text, texts, (), "tokens", None, truncate, over).inputs


def _count_new_inputs(inputs: ModelInputs, known_inputs: ModelInputs) -> int:
    """Count the distinct texts or chats of ``inputs`` that are not among ``known_inputs``."""
    new, known = ({tuple(list_role_texts(item)) for item in source.items} for source in (inputs, known_inputs))
    return len(new - known)


def _remove_copies(network: Network, inputs: ModelInputs, rows: LabelledRows) -> ModelInputs:
    """Drop duplicates within ``inputs`` and of the labelled ``rows``, whose scores would bias the thresholds."""
    selections = collect_token_selections(network, inputs)
    return inputs.select_rows(find_distinct_rows(selections, rows.has_fixed_replies, excluded=rows.selections))


def _select_candidate_sites(model: Model, inputs: ModelInputs, patterns: list[str]) -> list[str]:
    job = CaptureJob.prepare(model.body, inputs.select_rows([0]), patterns)
    if differences := [site for site in job.selected_sites if site not in job.sites]:
        raise InputError(f"sites must name single sites, but {differences[0]} is a difference of two")
    if patterns:
        return job.selected_sites
    blocks = [site for site in job.selected_sites if site.startswith("block")] or job.selected_sites
    return list(dict.fromkeys(blocks[max(round(depth * len(blocks)) - 1, 0)] for depth in _CANDIDATE_DEPTHS))
