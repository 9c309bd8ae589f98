"""Generating a table of a model's own responses to prompts."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from shapeprobe.core.errors import InputError
from shapeprobe.core.export import join_input_columns
from shapeprobe.core.files import PathLike
from shapeprobe.core.files.local_paths import strip_directories
from shapeprobe.core.numerics import Random
from shapeprobe.core.progress import progress
from shapeprobe.data.chats import parse_transcripts
from shapeprobe.data.examples import Examples
from shapeprobe.data.readers.parsed_table import TableOptions
from shapeprobe.data.responses import check_response_file, is_table, write_responses
from shapeprobe.interventions.edits import Direction, SiteEdit, check_dose, resolve_edits
from shapeprobe.interventions.response_journal import ResponseJournal
from shapeprobe.runtime.cache_keys import compute_request_key
from shapeprobe.runtime.columns import select_model_inputs
from shapeprobe.runtime.generation.generator import ResponseGenerator, get_generative_network
from shapeprobe.runtime.generation.prompts import PositionSpec, prepare_prompts
from shapeprobe.runtime.generation.sampling import DecodingSettings
from shapeprobe.runtime.hooks import freeze_module
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model, ModelSource, load
from shapeprobe.runtime.text.replies import append_reply


def generate_responses(
    model: ModelSource,
    prompts: Any,
    *,
    num_responses: int = 1,
    max_new_tokens: int = 256,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int = 0,
    text: str | None = None,
    tools: Any = None,
    template_arguments: Mapping[str, Any] | None = None,
    edits: Mapping[str, Direction] | None = None,
    dose: float = 1.0,
    at: PositionSpec = "all",
    over: str | Sequence[str] | None = None,
    to: Any = None,
    remove: bool = False,
    batch_size: int | None = None,
    out: PathLike | None = None,
    show_progress: bool = False,
) -> pd.DataFrame:
    """Sample a model's responses to prompts, as a table that ``audit`` and ``monitor`` take once it is labelled.

    Parameters
    ----------
    model
        A causal language model: a Hub name, a directory, a module or the result of ``load``.
    prompts
        A list of texts or chats, or a table or its path. A text is one message from the user; a model with no chat
        template continues it. A chat that ends with the assistant's message continues that message.
    num_responses
        The number of responses to each prompt.
    max_new_tokens
        The maximum length of a response, in tokens.
    temperature
        The sampling temperature; 0 is greedy decoding.
    top_k
        Sample only among this many of the most probable tokens. By default all.
    top_p
        Sample only among the most probable tokens that have this total probability.
    repetition_penalty
        Above 1, lowers the logits of tokens that already occur. No decoding setting is taken from the checkpoint.
    seed
        The random seed. A response does not depend on the batch size, on the other prompts or on resumption.
    text
        The table's column of prompts, where several could be.
    tools
        Tool schemas, for the chats that have none of their own.
    template_arguments
        Variables for the chat template, such as ``{"enable_thinking": False}``.
    edits
        For each site or glob: a vector to add, a reader, a geometry, or a function of the site's values.
    dose
        The multiple of each edit to apply.
    at
        The tokens to edit: ``all``, ``prompt``, ``last``, ``generated``, or each prompt's position or positions.
    over
        In place of ``at``, one or more roles or parts, such as ``user``, ``assistant`` or ``reasoning``.
    to
        A class or a number that the readers or geometries in ``edits`` write.
    remove
        Project the directions in ``edits`` out, instead of adding them.
    batch_size
        The maximum number of sequences in a batch. By default 128; long sequences get smaller batches.
    out
        A ``.jsonl`` or ``.csv`` file to write. If the run is interrupted, the same call resumes it.
    show_progress
        Show a progress bar on standard error.

    Returns
    -------
    pandas.DataFrame
        A row for each response, in the order of the prompts. It has the table's other columns; ``messages``, the
        chat with the response and its token ids appended; the text of the ``response``; and ``prompt_id``,
        ``response_id``, ``response_index``, ``finish_reason`` and ``generation_settings``.

    Examples
    --------
    >>> table = sp.generate_responses(model, ["Name a fruit."], num_responses=4, max_new_tokens=32)  # doctest: +SKIP
    >>> table["response"]  # doctest: +SKIP
    """
    settings = DecodingSettings(max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed)
    dose = check_dose(dose, "dose")
    if not edits and (dose != 1 or not isinstance(at, str) or at != "all" or over or to is not None or remove):
        raise InputError("dose, at, over, to and remove apply to edits, but edits is empty")
    if edits and not isinstance(edits, Mapping):
        raise InputError(f"edits must map each site to its edit, not be a {type(edits).__name__}")
    output_path = None if out is None else check_response_file(out, inputs=[prompts])
    model = load(model)
    inputs, other_columns = _read_prompts(model, prompts, text)
    network = get_generative_network(model)
    transcripts = parse_transcripts(inputs.items, tools=tools, template_arguments=template_arguments)
    if inputs.kind == "chat" or network.tokenizer.chat_template or tools or template_arguments:
        inputs = ModelInputs.from_values(transcripts)
    prepared = prepare_prompts(network, inputs, at, over, settings.max_new_tokens)
    generator = ResponseGenerator(network, prepared, settings, num_responses, batch_size)
    site_edits = resolve_edits(network, prepared, edits, None, to, remove) if edits else []
    changes = {edit.hook_point: edit.change for edit in site_edits}
    record = {"model": strip_directories(model.name), **generator.describe_settings()}
    if edits:
        record["edits"] = {"sites": [edit.site for edit in site_edits], "dose": dose, "over": over, "remove": remove}
        record["edits"] |= {"at": at if isinstance(at, str) else "positions", "to": None if to is None else str(to)}
    with freeze_module(network.module), progress("Generating", len(generator.requests), show=show_progress) as advance:
        journal = None
        if output_path is not None:
            key = _compute_request_key(model, generator, site_edits, record)
            test_logits = generator.compute_test_logits(changes, dose)
            journal = ResponseJournal(output_path, key, test_logits, generator.are_logits_close)
        responses = {} if journal is None else dict(journal.responses)
        pending = [request for request in generator.requests if request.stream_key not in responses]
        advance(len(generator.requests) - len(pending))
        for batch in generator.generate_batches(pending, changes, dose):
            if journal is not None:
                journal.append(batch)
            responses |= batch
            advance(len(batch))
    table = _build_table(generator, transcripts, responses, record)
    if other_columns is not None:
        repeated = other_columns.iloc[[request.prompt_index for request in generator.requests]]
        table = join_input_columns(repeated, table, flat=False).infer_objects()
    if journal is not None and output_path is not None:
        write_responses(table, output_path)
        journal.delete()
    return table


def _read_prompts(model: Model, prompts: Any, text: str | None) -> tuple[ModelInputs, pd.DataFrame | None]:
    """Return the prompts and, if ``prompts`` is a table, its other columns."""
    if not isinstance(prompts, Examples) and is_table(prompts):
        prompts = Examples.read(
            prompts, by_token=True, options=TableOptions(text=text, find_pairs=False, join_completions=False)
        )
    if isinstance(prompts, Examples):
        selected = select_model_inputs(model, prompts, text)
        inputs, other_columns = (
            selected.inputs,
            prompts.table.drop(columns=[*filter(None, [selected.text]), *selected.columns]),
        )
    elif text is not None:
        raise InputError(f"text={text!r} names a column, but prompts is not a table")
    else:
        inputs, other_columns = ModelInputs.from_values(prompts), None
    if inputs.kind not in ("text", "chat"):
        raise InputError(f"prompts must be texts or chats, not {inputs.kind} inputs")
    return inputs, other_columns


def _compute_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def _compute_request_key(
    model: Model, generator: ResponseGenerator, edits: Sequence[SiteEdit], record: Mapping[str, Any]
) -> str:
    """Hash everything that determines the responses except the prompts, which the stream keys identify.

    An edit may be any function, so it is described by its values on fixed inputs of several scales.
    """
    scales, edit_values = torch.logspace(-2, 2, 16)[:, None], []
    for edit in edits:
        values = (scales * Random(0).normal(1, len(scales), edit.width)).to(generator.network.device)
        edit_values.append(edit.change(values, torch.zeros(1, dtype=torch.long)).tolist())
    edited_tokens = [prompt.edited for prompt in generator.prompts] if edits else None
    request = [model.identity(load=True), generator.network.dtype, record, edit_values, edited_tokens]
    return compute_request_key({"responses": _compute_digest(request)})


def _build_table(
    generator: ResponseGenerator,
    transcripts: Sequence[Any],
    responses: Mapping[int, list[int]],
    record: Mapping[str, Any],
) -> pd.DataFrame:
    tokenizer, settings_json, rows = generator.network.tokenizer, json.dumps(record), []
    for index, request in enumerate(generator.requests):
        tokens, transcript = responses[request.stream_key], transcripts[request.prompt_index]
        has_stopped = tokens[-1] in record["stop_token_ids"]
        tokens = tokens[:-1] if has_stopped else tokens
        messages = append_reply(transcript, request.prompt.ids, tokens, tokenizer)
        rows.append(
            {
                "messages": messages,
                "response": messages[-1]["content"],
                # The prefix keeps a spreadsheet from reading an id as a number.
                "prompt_id": "p" + _compute_digest(transcript),
                "response_id": "r" + _compute_digest([request.stream_key, tokens]),
                "response_index": index % generator.num_responses,
                "finish_reason": "stop" if has_stopped else "length",
                "generation_settings": settings_json,
            }
        )
    return pd.DataFrame(rows)
