"""Editing and patching a site of any model, at chosen positions."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.interventions.contrast import create_paired_runners
from shapeprobe.runtime.batching import Batch
from shapeprobe.runtime.capture import select_head_patterns
from shapeprobe.runtime.downstream import BatchedRows, NetworkRunner, SiteRunner
from shapeprobe.runtime.inputs import ModelInputs, Pool
from shapeprobe.runtime.model import Model, ModelSource, load
from shapeprobe.runtime.outputs import ConceptOutput, OutputSpec, resolve_standalone_output

EditSpec = Callable[..., Tensor] | Tensor


def _resolve_optional_output(output: OutputSpec | None, model: Model, inputs: ModelInputs) -> ConceptOutput | None:
    return None if output is None else resolve_standalone_output(output, model, inputs)


def _compute_result(batched: BatchedRows, delta: Tensor, output: ConceptOutput | None) -> Tensor:
    return batched.compute_outputs(delta) if output is None else batched.compute_logits(output, delta)


def intervene(
    model: ModelSource,
    inputs: Any,
    edits: Mapping[str, EditSpec],
    *,
    pool: Pool | None = None,
    at: Any = None,
    over: Any = None,
    output: OutputSpec | None = None,
) -> Tensor:
    """Run a model with edits applied at the given sites.

    Parameters
    ----------
    model, inputs
        The model and its inputs, in any format that ``capture`` accepts.
    edits
        For each site, a tensor to add, ``[width]`` or ``[inputs, width]``; or a function from a batch of activations to
        new ones. A function with a parameter ``rows`` also receives the batch's input indices.
    pool, at, over
        The token positions to edit; see ``capture``. An edit receives the pooled activations, and its change is added
        at every pooled position.
    output
        The output to return: a column, a label, next tokens for each class, or a function of the model's output.

    Returns
    -------
    Tensor
        The output, one row for each input. A language model's is its next-token logits.

    Examples
    --------
    >>> import torch
    >>> network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU())
    >>> sp.intervene(network, torch.ones(1, 2), {"0": torch.tensor([2.0, -2.0])})
    tensor([[3., 0.]])
    """
    model = load(model)
    sites = sorted(edits, key=lambda site: model.head is not None and bool(select_head_patterns(model.head, [site])))
    runner = NetworkRunner.from_model(
        model,
        ModelInputs.from_values(inputs, pool, at, over=over),
        sites[0] if sites else "input",
        padded=not callable(output),
    )
    concept_output = _resolve_optional_output(output, model, runner.loader.inputs)
    results, order = [], []
    with runner.freeze_weights():
        site_runners = [SiteRunner(runner, site, shortcut=False) for site in sites or runner.trace.defaults[:1]]
        for site_runner in site_runners[: len(sites)]:
            site_runner.check_reachable(concept_output)
        for batch in map(runner.loader.create_batch, runner.loader.plan_batches(range(len(runner.loader)))):
            changes = [partial(_compute_change, site, edits[site], batch, len(runner.loader)) for site in sites]
            actions = [
                action
                for site_runner, change in zip(site_runners, changes, strict=False)
                for action in site_runner.create_edit_hooks(batch, change)
            ]
            result = site_runners[-1].compute_output(batch, actions, concept_output)
            results.append(
                result if concept_output is None else concept_output.compute_logits(result, torch.tensor(batch.rows))
            )
            order += batch.rows
    return torch.cat(results)[torch.tensor(order).argsort()]


def _compute_change(site: str, edit: EditSpec, batch: Batch, input_count: int, x: Tensor) -> Tensor:
    rows = torch.tensor(batch.rows).repeat_interleave(
        torch.tensor([len(indices) for indices in batch.select_indices(max(batch.lengths))])
        if batch.is_per_token and batch.lengths
        else len(x) // len(batch.rows)
    )
    if callable(edit):
        keywords = {"rows": rows} if "rows" in _get_parameter_names(edit) else {}
        value, valid_shapes = torch.as_tensor(edit(x.clone(), **keywords)).to(x), [x.shape]
    else:
        value, valid_shapes = torch.as_tensor(edit).to(x), [x.shape[1:], torch.Size([input_count, x.shape[1]])]
    if value.shape not in valid_shapes:
        expected = " or ".join(str(tuple(shape)) for shape in valid_shapes)
        raise InputError(f"the edit of {site} has shape {tuple(value.shape)}, not {expected}")
    return value - x if callable(edit) else value[rows] if value.ndim == 2 else value.expand_as(x)


def _get_parameter_names(function: Callable[..., Any]) -> Collection[str]:
    # Built-in functions such as torch.zeros_like have no signature to inspect.
    return () if inspect.isbuiltin(function) else inspect.signature(function).parameters


def _compute_source_difference(runners: Sequence[NetworkRunner], site: str) -> tuple[BatchedRows, Tensor]:
    rows = range(len(runners[0].loader))
    base, source = (
        SiteRunner(runners[0], site).batch_rows(rows),
        SiteRunner(runners[1], site, shortcut=False).batch_rows(rows),
    )
    if (unequal := (base.counts != source.counts).nonzero()).numel():
        row = int(unequal[0])
        raise InputError(
            f"row {row} has {base.counts[row]} tokens and its source {source.counts[row]}; patch at one position"
        )
    return base, source.x - base.x


def patch(
    model: ModelSource,
    base: Any,
    source: Any,
    site: str,
    *,
    subspace: Any = None,
    pool: Pool | None = None,
    at: Any = None,
    over: Any = None,
    output: OutputSpec | None = None,
) -> Tensor:
    """Run a model on ``base`` with the activations at ``site`` replaced by those on ``source``.

    Parameters
    ----------
    model
        A Hub name, a directory, a module or the result of ``load``.
    base, source
        The inputs to run, and for each the input that supplies the activations.
    site
        The site to patch.
    subspace
        A ``width × k`` matrix. Only the component in the span of its columns is patched.
    pool, at, over
        The token positions to patch; see ``capture``. ``pool="tokens"`` patches every position.
    output
        The output to return: a column, a label, next tokens for each class, or a function of the model's output.

    Returns
    -------
    Tensor
        The output, one row for each of ``base``.

    Examples
    --------
    >>> import torch
    >>> network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ReLU())
    >>> sp.patch(network, torch.zeros(1, 2), torch.ones(1, 2), "0", subspace=[[1.0], [0.0]])
    tensor([[1., 0.]])
    """
    model = load(model)
    runners = create_paired_runners(
        model,
        ModelInputs.from_values(base, pool, at, over=over),
        ModelInputs.from_values(source, pool, at, over=over),
        site,
        output,
    )
    with runners[0].freeze_weights():
        batched, delta = _compute_source_difference(runners, site)
        if subspace is not None:
            columns = torch.as_tensor(subspace).to(delta)
            if len(columns) != delta.shape[1]:
                raise InputError(f"the subspace must be {delta.shape[1]} × k at {site}, not {tuple(columns.shape)}")
            columns = columns.reshape(len(columns), -1)
            delta = delta @ columns @ torch.linalg.pinv(columns)
        concept_output = _resolve_optional_output(output, model, runners[0].loader.inputs)
        batched.downstream.check_reachable(concept_output)
        return _compute_result(batched, delta, concept_output)
