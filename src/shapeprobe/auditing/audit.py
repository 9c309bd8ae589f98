"""``audit``: capturing activations, fitting probes, and testing the findings by intervention."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Literal, Unpack, get_args

from shapeprobe.analysis.sites.dataset import Dataset, read_labels, split_rows
from shapeprobe.analysis.sites.options import Options, SearchKeywords
from shapeprobe.auditing.untrained import add_untrained_controls
from shapeprobe.auditing.verify import verify_findings
from shapeprobe.core.errors import unknown
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.core.text import as_list
from shapeprobe.data.examples import Examples
from shapeprobe.data.readers.cells import format_cell
from shapeprobe.data.readers.tables import Table
from shapeprobe.interventions.setup import OutputAt, find_answer_columns, prepare_interventions
from shapeprobe.probing.explain import explain_dataset
from shapeprobe.probing.report.findings import Findings
from shapeprobe.probing.results.readings import ExampleRows
from shapeprobe.runtime.capture import capture
from shapeprobe.runtime.columns import select_model_inputs
from shapeprobe.runtime.inputs import ModelInputs, Pool, Truncate
from shapeprobe.runtime.loading.head import HeadSource
from shapeprobe.runtime.model import ModelSource, load
from shapeprobe.runtime.outputs import OutputSpec

CausalMode = Literal["auto", "all", "none"]

_MIN_MODEL_ACCURACY = 0.8


@use_torch_defaults()
def audit(
    model: ModelSource,
    data: Table | Sequence[Table],
    *,
    test: Table | None = None,
    head: HeadSource | None = None,
    activation: str = "relu",
    tokenizer: Any = None,
    inputs: Any = None,
    pool: Pool | None = None,
    at: str | None = None,
    over: str | None = None,
    truncate: Truncate | None = None,
    outputs: Mapping[str, OutputSpec] | None = None,
    output_at: OutputAt = "token",
    causal: CausalMode = "auto",
    cache: bool = True,
    dtype: str | None = None,
    **keywords: Unpack[SearchKeywords],
) -> Findings:
    """Capture a model's activations, name each concept's shape at each site, and test by intervention that it is used.

    Parameters
    ----------
    model, head, activation, tokenizer, dtype
        The model, an optional head and its activation function, the tokenizer and the dtype, passed to ``load``.
    data : path, DataFrame, mapping of columns, or a list of these
        The inputs and the labels.
    test : table, optional
        The test rows. By default some of ``data`` is held out.
    inputs
        The names of numeric input columns, or the inputs themselves, one for each row.
    pool, truncate
        How tokens are pooled, and the end at which long inputs are truncated, passed to ``capture``.
    at : str, optional
        A column of words or spans to read at.
    over : str, optional
        A role, ``last-turn`` or a column of spans to pool over.
    outputs : mapping, optional
        Which output expresses each concept, where that cannot be matched.
    output_at : {"token", "end"}
        With labels by token, whether the output is read at the edited token or at the end.
    causal : {"auto", "all", "none"}
        Which findings to test. In a large model, ``auto`` is each non-linear finding and one linear site for each
        concept.
    cache : bool
        Cache the activations, and reuse cached ones.
    **keywords
        Fields of ``Options``, such as ``concepts``, ``sites``, ``group``, ``seed`` and ``n_jobs``.

    Returns
    -------
    Findings
        A finding that was tested has its ``causal`` evidence.

    Examples
    --------
    >>> import torch
    >>> network, x = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh()), acts["layer"][:600]
    >>> finding = sp.audit(network, {"east": x[:, 0] > 0}, inputs=x, sites="0", outputs={"east": 0})[0]
    >>> finding.shape, finding.causal.verdict
    ('linear', 'used')
    """
    options = Options.of(keywords)
    if causal not in get_args(CausalMode):
        raise unknown("causal setting", causal, get_args(CausalMode))
    if output_at not in get_args(OutputAt):
        raise unknown("output_at setting", output_at, get_args(OutputAt))
    model = load(model, head=head, activation=activation, tokenizer=tokenizer, device=options.device, dtype=dtype)
    examples = Examples.read(data, test=test, names=options.names, by_token=pool == "tokens", options=options.table)
    table_inputs = select_model_inputs(
        model, examples, options.text, inputs, as_list(options.concepts), pool, at, truncate, over
    )
    columns = find_answer_columns(model, examples, outputs or {})
    table_inputs = table_inputs._replace(columns=[*table_inputs.columns, *columns.values()])
    labels = None
    if table_inputs.inputs.pool == "tokens":
        examples.match_columns(
            [name for name in as_list(options.concepts) if table_inputs.inputs.kind != "chat" and "[" not in name]
        )
    else:
        # Validate the labels before the model runs.
        labels = read_labels(examples, options, table_inputs.text, inputs=table_inputs.columns)
        split_rows(labels, options.seed)
        for concept in outputs or {}:
            if concept not in labels.concepts:
                raise unknown("concept", concept, labels.concepts)
    activations = capture(
        model,
        table_inputs.inputs,
        sites=options.sites,
        cache=cache,
        ray=options.ray,
        show_progress=options.show_progress,
    )
    labels = labels or read_labels(examples, options, table_inputs.text, activations, table_inputs.columns)
    dataset = Dataset.from_labels(activations, labels, replace(options, sites=()))

    answers = {concept: examples.get_texts(column) for concept, column in columns.items()}
    setup = prepare_interventions(model, table_inputs.inputs, dataset, outputs or {}, answers, output_at)

    probe_findings = explain_dataset(dataset)
    findings, model_accuracy, skip_reason = probe_findings.cells, setup.accuracy, setup.skipped
    if causal == "none":
        skip_reason = "it was turned off"
    elif setup.outputs:
        findings = verify_findings(dataset, findings, setup, causal == "all")
    if options.controls:
        findings = add_untrained_controls(model, table_inputs.inputs, dataset, findings, setup)
    has_low_accuracy = (
        model.head is not None and model_accuracy and fmean(model_accuracy.values()) < _MIN_MODEL_ACCURACY
    )
    warning = (
        "The model is poor at its own task. Check the encoder, --pool and --activation." if has_low_accuracy else None
    )
    result = Findings(findings, probe_findings.summary).with_sources(data, test, head, options.names)
    if (rows := probe_findings.summary.examples) and rows.texts is None and not labels.by_token:
        result = result.with_summary(examples=_attach_inputs(rows, table_inputs.inputs))
    return result.with_summary(
        model=model.name, model_accuracy=model_accuracy, model_warning=warning, causal_skipped=skip_reason
    )


def _attach_inputs(rows: ExampleRows, inputs: ModelInputs) -> ExampleRows:
    """Return ``rows`` with the texts or images of ``inputs``, which were passed separately from the table."""
    if inputs.kind in ("tensor", "array"):
        return rows
    texts = [format_cell(item) for item in inputs.items]
    return replace(rows, texts=texts, images=texts if inputs.kind == "image" else None)
