"""Preparing an audit's interventions: the network that contains each site, and the output for each concept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.core.errors import InputError, unknown
from shapeprobe.data.examples import Examples
from shapeprobe.interventions.output_matching import compute_accuracy, link_sibling_outputs, match_outputs
from shapeprobe.interventions.pairs import RowSplit
from shapeprobe.runtime.answers import encode_answers
from shapeprobe.runtime.capture import select_head_patterns
from shapeprobe.runtime.downstream import NetworkRunner, SiteRunner
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.outputs import ConceptOutput, NextTokenOutput, OutputSpec, resolve_output

#: With token-level labels, the position at which the output is read.
OutputAt = Literal["token", "end"]

_MAX_MATCHING_ROWS = 4000
_MAX_OUTPUT_COUNT = 2000


@dataclass(frozen=True, eq=False)
class InterventionSetup:
    output_at: OutputAt
    networks: dict[str, NetworkRunner] = field(default_factory=dict)
    outputs: dict[str, ConceptOutput] = field(default_factory=dict)
    #: The unedited model's accuracy on each concept's output.
    accuracy: dict[str, float] | None = None
    #: The reason that no intervention can run, if any.
    skipped: str | None = None


def find_answer_columns(model: Model, examples: Examples, output_specs: Mapping[str, OutputSpec]) -> dict[str, str]:
    """Return the table column of per-row answers for each concept. Only a model without a head has these."""
    named = {concept: spec for concept, spec in output_specs.items() if isinstance(spec, str)}
    return {} if not named or model.has_own_outputs else {c: examples.resolve_column(name) for c, name in named.items()}


def read_confounds(confounds: Mapping[str, Any] | pd.DataFrame | None, row_count: int) -> dict[str, Any]:
    """Validate ``confounds`` and return it as named columns of length ``row_count``."""
    if not isinstance(confounds, Mapping | pd.DataFrame | None):
        raise InputError(f"confounds must be a DataFrame or a mapping of columns, not {type(confounds).__name__}")
    columns = {} if confounds is None else {str(name): values for name, values in confounds.items()}
    for name, values in columns.items():
        if name == "concept":
            raise InputError("confounds has a column named 'concept', which is the name of labels; rename it")
        if np.shape(values) != (row_count,):
            raise InputError(f"confounds[{name!r}] has shape {tuple(np.shape(values))}; expected ({row_count},)")
    return columns


def build_row_split(dataset: Dataset) -> RowSplit:
    return RowSplit.from_fold(dataset.split.folds[0], dataset.split.groups, dataset.labels.pairs, dataset.device)


def create_site_networks(
    model: Model,
    inputs: ModelInputs,
    tokens: NDArray[np.int32] | None,
    device: torch.device,
    sites: Sequence[str],
    output_at: OutputAt,
    *,
    padded: bool,
) -> dict[str, NetworkRunner]:
    """Return the runner for each site, with a row for each input or for each of ``tokens``."""
    runners: dict[bool, NetworkRunner] = {}
    networks = {}
    for site in sites:
        in_head = model.head is not None and bool(select_head_patterns(model.head, [site]))
        if in_head not in runners:
            runner = NetworkRunner.from_model(model, inputs, site, padded=padded, device=device)
            # A head's input is the captured activations, which already have a row for each token.
            if tokens is not None and not in_head:
                runner = runner.select_tokens(*torch.tensor(tokens[:, :2]).T, in_place=output_at == "token")
            runners[in_head] = runner
        networks[site] = runners[in_head]
    return networks


def prepare_interventions(
    model: Model,
    inputs: ModelInputs,
    dataset: Dataset,
    output_specs: Mapping[str, OutputSpec],
    answers: Mapping[str, Sequence[str]],
    output_at: OutputAt,
) -> InterventionSetup:
    """Resolve each concept's output and each site's runner. ``answers`` holds per-row answer words, by concept."""
    if not output_specs and not model.has_own_outputs:
        return InterventionSetup(
            output_at, skipped="the model has no head or classifier, and no output was named with --output"
        )
    if invalid := [concept for concept in output_specs if concept not in dataset.columns]:
        raise unknown("usable concept", invalid[0], dataset.columns)
    # An answer that is read inside a text is tokenised as a word that follows another word.
    answer_context = None if dataset.labels.by_token and output_at == "token" else inputs
    outputs: dict[str, ConceptOutput] = {
        name: _build_answer_output(name, answers[name], model, inputs, dataset)
        if name in answers
        else resolve_output(spec, model, dataset.columns[name].classes, answer_context)
        for name, spec in output_specs.items()
    }
    padded = not any(output.function for output in outputs.values())
    tokens = dataset.activations.tokens
    networks = create_site_networks(model, inputs, tokens, dataset.device, dataset.sites, output_at, padded=padded)
    site, runner = dataset.sites[-1], networks[dataset.sites[-1]]
    max_row_count = _MAX_MATCHING_ROWS if runner.is_small else _MAX_MATCHING_ROWS // 8
    val, test = (
        rows[:: -(-len(rows) // max_row_count)] for rows in (dataset.get_rows("val").unique(), dataset.get_rows("test"))
    )
    with runner.freeze_weights():
        site_runner, labels = SiteRunner(runner, site), dataset.labels
        if (
            model.has_own_outputs
            and (values := site_runner.batch_rows(val.tolist()).compute_outputs()).shape[1] <= _MAX_OUTPUT_COUNT
        ):
            names = [name for name in dataset.columns if name in labels.outputs or name in dataset.concepts]
            targets = {name: dataset.columns[name][val] for name in names}
            outputs = {**match_outputs(values, targets, labels.outputs, model), **outputs}
        batched = site_runner.batch_rows(test.tolist())
        accuracies = {
            name: compute_accuracy(batched.get_baseline_logits(output), dataset.columns[name][test])
            for name, output in outputs.items()
        }
    has_match = any(concept in outputs for concept in dataset.subjects)
    skipped = None if has_match else "no output of the model matches a concept; name one with --output"
    return InterventionSetup(output_at, networks, link_sibling_outputs(outputs), accuracies, skipped)


def _build_answer_output(
    concept: str, words: Sequence[str], model: Model, inputs: ModelInputs, dataset: Dataset
) -> NextTokenOutput:
    """Build the output that scores each row's answer in ``words`` against its paired row's answer."""
    column, paired_rows = dataset.labels.columns[concept], build_row_split(dataset).paired_rows.cpu().numpy()
    if len(column.classes) != 2 or dataset.labels.pairs is None:
        raise InputError(f"a column of answers needs minimal pairs, and two classes of {concept}")
    if len(
        unpaired := np.flatnonzero(
            column.known & (~column.known[paired_rows] | (column.values[paired_rows] == column.values))
        )
    ):
        raise InputError(f"row {unpaired[0]} has no paired row with another class of {concept}")
    if len(missing := [row for row, word in enumerate(words) if column.known[row] and not word]):
        raise InputError(f"row {missing[0]} has an empty value in the answer column of {concept}")
    answer_ids = np.array(encode_answers([word or "." for word in words], inputs, model.body.tokenizer))
    if len(identical := np.flatnonzero(column.known & (answer_ids == answer_ids[paired_rows]))):
        raise InputError(
            f"the answers of rows {identical[0]} and {paired_rows[identical[0]]} begin with the same token"
        )
    tokens = (
        torch.from_numpy(np.where(column.values == k, answer_ids, answer_ids[paired_rows]))[:, None] for k in range(2)
    )
    return NextTokenOutput("each pair's own answers", tuple(tokens), model.body.tokenizer)
