"""Capturing a model's activations on inputs, with caching."""

import hashlib
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from shapeprobe.core.errors import InputError, UnknownNameError, unknown
from shapeprobe.core.files import PathLike
from shapeprobe.core.progress import progress
from shapeprobe.core.text import as_list
from shapeprobe.data.store.activations import Activations, select_sites
from shapeprobe.data.store.cache import get_cache_path
from shapeprobe.data.store.input_hashes import hash_inputs
from shapeprobe.data.store.input_sketches import sketch_inputs
from shapeprobe.data.store.reading import read_store
from shapeprobe.data.store.writer import StoreLayout, StoreWriter
from shapeprobe.runtime.batching import BatchLoader
from shapeprobe.runtime.cache_keys import (
    compute_request_key,
    hash_state,
    is_initial_state,
    is_patched,
    record_initial_state,
)
from shapeprobe.runtime.capture_job import CaptureJob
from shapeprobe.runtime.identity import compute_module_identity
from shapeprobe.runtime.input_types import NON_TEXT_INPUT_TYPES
from shapeprobe.runtime.inputs import ModelInputs, Pool, Truncate
from shapeprobe.runtime.loading.head import HeadSource, get_input_width
from shapeprobe.runtime.model import Model, ModelSource, load
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.remote import capture_parts
from shapeprobe.runtime.text.chat_tokens import ChatTokenizer
from shapeprobe.runtime.token_batching import TokenLoader

#: The encoder site that is the input of a head.
HEAD_INPUT = "output"
# An uncacheable capture above this size is written to a temporary store, which is deleted when no longer referenced.
_MAX_IN_MEMORY_BYTES = 1 << 30
_METADATA_NAMES = ("input_hashes", "input_sketches", "token_statistics", "token_ids")


def capture(
    model: ModelSource,
    inputs: Any,
    *,
    sites: str | Sequence[str] = (),
    pool: Pool | None = None,
    at: Any = None,
    over: Any = None,
    truncate: Truncate | None = None,
    tools: Any = None,
    template_arguments: Mapping[str, Any] | None = None,
    head: HeadSource | None = None,
    activation: str = "relu",
    tokenizer: Any = None,
    out: PathLike | None = None,
    cache: bool = True,
    ray: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    show_progress: bool = False,
) -> Activations:
    """Run the model, and read ``sites`` for every input.

    Parameters
    ----------
    model, head, activation, tokenizer
        A Hub name, directory or module; an optional head and its activation function; a preprocessor. See ``load``.
    device, dtype
        The device and floating-point type that a model given by name is loaded with.
    inputs
        Texts, tuples of two texts, chats, lists of words or token ids, paths of images or audio files, waveforms or
        other arrays of unequal length, a tensor, or a mapping of tensors that the model takes by keyword.
    sites
        Names, globs or differences such as ``h3-h2``. By default the residual stream, or a head's layers.
    pool
        ``last``, ``mean``, ``first`` or ``tokens``. By default ``last`` for causal models and ``mean`` for others.
    at
        A word, a span of characters or a token's position, for all rows or for each. The pooling applies within it.
    over
        Read only some tokens: ``assistant``, ``user``, ``system``, ``tool``, ``reasoning``, ``tool_call``,
        ``last-turn``, a list of several of these, or for each row a phrase or spans of characters. The pooling
        applies within them, and is ``mean`` by default.
    truncate
        The side, ``start`` or ``end``, to truncate from an input that exceeds the model's maximum length.
    tools, template_arguments
        Tool schemas, and variables such as ``{"enable_thinking": False}``, for the chat template. Values set on an
        individual chat take precedence.
    out
        An ``.npz`` file, or a store, which a repeated call resumes. Only what shapeprobe saved there is replaced.
    cache
        Cache and reuse the activations of a model that is given by name, and reuse those at ``out``. A model with
        user-defined code or hooks is never cached.
    ray
        The address of a Ray cluster to distribute the rows over.
    show_progress
        Show a progress bar on standard error.

    Returns
    -------
    Activations
        A mapping from each site to a ``rows × width`` array.

    Examples
    --------
    >>> import torch
    >>> network = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU())
    >>> sp.capture(network, torch.ones(5, 8), sites="1")
    Activations(5 rows; 1: 4)
    >>> sp.capture("openai-community/gpt2", ["Two owls", "Two lamps"], sites="block6")  # doctest: +SKIP
    Activations(2 rows; block6: 768)
    """
    destination, as_store = (None, False) if out is None else Activations.check_destination(out, inputs=[head])
    is_model_shared = isinstance(model, Model)
    model = load(model, head=head, activation=activation, tokenizer=tokenizer, device=device, dtype=dtype)
    input_spec = model.expects or {}
    inputs = ModelInputs.from_values(inputs, pool or input_spec.get("pool"), at, truncate, over).with_template(
        tools, template_arguments
    )
    capturer = _Capturer(model, inputs, cache, ray, show_progress, is_model_shared)
    if model.head is None and as_store:
        return capturer.capture_body(as_list(sites), destination)
    activations = (
        capturer.capture_body(as_list(sites))
        if model.head is None
        else capturer.capture_with_head(model.head, as_list(sites))
    )
    if out is not None:
        activations.save(out)
    return activations


def list_sites(
    model: ModelSource, inputs: Any = None, *, head: HeadSource | None = None, tokenizer: Any = None
) -> pd.DataFrame:
    """List every site of ``model``.

    Parameters
    ----------
    model, head, tokenizer
        A Hub name, directory or module; an optional head on its output; a preprocessor. See ``load``.
    inputs
        Example inputs for tracing the model. Required unless the model takes text.

    Returns
    -------
    DataFrame
        Each site with its width and module.

    Examples
    --------
    >>> import torch
    >>> network = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU())
    >>> sp.list_sites(network, torch.ones(1, 8)).set_index("site")["width"].to_dict()["1"]
    4
    """
    model = load(model, head=head, tokenizer=tokenizer)
    network = model.body
    if inputs is None and network.tokenizer is None:
        raise InputError(f"{model.name} does not take text, so inputs is required to trace its sites")
    example = ModelInputs.from_values("The sites of this model." if inputs is None else inputs).select_rows([0])
    traces = [network.trace_sites(network.create_loader(example))]
    if model.head is not None:
        traces.insert(
            0,
            model.head.trace_sites(
                model.head.create_loader(
                    ModelInputs.from_values(capture(model, example, sites="input", cache=False).tensor("input"))
                )
            ),
        )
    rows = [
        {
            "site": name,
            "width": info.width,
            "module": info.hook_point.path + " (input)" * info.hook_point.before,
            "default": trace is traces[0] and name in trace.defaults,
        }
        for trace in traces
        for name, info in trace.sites.items()
    ]
    return pd.DataFrame(rows).drop_duplicates("site", ignore_index=True)


@dataclass
class _Capturer:
    """Runs one capture of ``model`` on ``inputs``. With ``reuse``, it returns a stored capture with the same key."""

    model: Model
    inputs: ModelInputs
    reuse: bool
    ray: str | None
    show_progress: bool
    #: Whether the caller holds a reference to the model, and so may modify it before the next capture.
    is_model_shared: bool

    def capture_with_head(self, head: Network, patterns: list[str]) -> Activations:
        head_patterns = select_head_patterns(head, patterns)
        body_patterns = [pattern for pattern in patterns if pattern not in head_patterns]

        def check_width(width: int) -> None:
            if get_input_width(head.module) not in (None, width):
                raise InputError(
                    f"the head takes {get_input_width(head.module)} inputs, but {self.model.name} gives {width}"
                )

        def check_job(job: CaptureJob) -> None:
            check_width(job.widths[HEAD_INPUT])

        try:
            body = self.capture_body([*body_patterns, HEAD_INPUT], check=check_job)
        except UnknownNameError as error:
            default_sites = getattr(head.module, "probe_sites", ["input"])
            raise unknown(error.kind, error.name, [*default_sites, *error.available]) from None
        check_width(body.width(HEAD_INPUT))
        shown = [site for site in body.shown if site != HEAD_INPUT or HEAD_INPUT in body_patterns]
        arrays = {site: body.array(site) for site in body.stored(shown)}
        if head_patterns or not body_patterns:
            job = CaptureJob.prepare(head, ModelInputs.from_values(body.tensor(HEAD_INPUT)), head_patterns)
            arrays, shown = arrays | job.capture_rows(range(body.rows)), shown + job.selected_sites
        provenance = body.provenance | {"head": compute_module_identity(head)}
        metadata = {name: getattr(body, name) for name in _METADATA_NAMES}
        return Activations(arrays, provenance, shown, body.tokens, **metadata)

    def capture_body(
        self, patterns: list[str], store: Path | None = None, check: Callable[[CaptureJob], None] = lambda job: None
    ) -> Activations:
        model, inputs = self.model, self.inputs
        use_cache = self.reuse and isinstance(model.source, str) and inputs.kind not in ("tensor", "array")
        needs_key = use_cache or (self.reuse and store is not None)
        request = self._build_request(patterns) if needs_key or store is not None else {}
        unloaded = model.is_pretrained and not model.is_loaded
        file_identity = model.identity(load=False) if needs_key and unloaded else None
        if file_identity and inputs.kind == "chat" and (tokenizer := model.load_tokenizer()) is not None:
            request["rendered"] = _hash_rendering(inputs, tokenizer)
        if file_identity and (stored := _load_stored(compute_request_key(request | {"model": file_identity}), store)):
            return stored

        job = CaptureJob.prepare(model.body, inputs, patterns)
        check(job)
        if needs_key and inputs.kind == "chat" and isinstance(job.loader, TokenLoader):
            request["rendered"] = _hash_rendering(inputs, job.network.tokenizer)
        identity = model.identity(load=True)
        # Files that changed during loading do not identify the loaded weights.
        model_key = (
            self._describe_model(identity, unloaded and file_identity in (None, identity))
            if needs_key or self.ray
            else None
        )
        key = compute_request_key(request | {"model": model_key}) if needs_key and model_key else None
        if key and (stored := _load_stored(key, store)):
            return stored

        provenance = {"name": model.name, "pool": job.loader.pool, "at": inputs.at is not None}
        provenance |= {} if inputs.over is None else {"over": inputs.over_name}
        provenance |= {"dtype": str(job.network.dtype).removeprefix("torch."), "model": identity}
        metadata = _collect_metadata(job.loader)
        layout = StoreLayout(
            job.widths, job.selected_sites, job.ends, request | provenance, key or uuid.uuid4().hex, **metadata
        )
        is_large = use_cache and layout.rows * layout.row_bytes > _MAX_IN_MEMORY_BYTES
        if not (store or key or self.ray or is_large):
            with progress("Capturing", len(inputs), show=self.show_progress) as advance:
                arrays = job.capture_deduplicated(range(len(inputs)), advance=advance)
            return Activations(arrays, layout.provenance, job.selected_sites, job.build_token_index(), **metadata)
        path = store or get_cache_path(layout.key)
        with StoreWriter(path, layout, job.build_token_index) as writer:
            self._write_store(job, writer, patterns, edited=model.is_pretrained and model_key != identity)
        return Activations(*read_store(path, key=layout.key, temporary=not (store or key)))

    def _build_request(self, patterns: list[str]) -> dict[str, Any]:
        return {
            "inputs": self.inputs.compute_digest(),
            "sites": patterns,
            "pool": self.inputs.pool,
            "truncate": self.inputs.truncate,
            "device": self.model.device.type,
            "dtype": str(self.model.dtype),
        }

    def _describe_model(self, identity: dict[str, str] | None, just_loaded: bool) -> dict[str, str] | None:
        """Return the model's part of the cache key: ``identity`` if unmodified, else its state hash, else ``None``."""
        network = self.model.body
        if just_loaded:
            if self.is_model_shared:
                record_initial_state(network)
            return None if is_patched(network) else identity
        if (state := hash_state(network)) is None:
            return None
        return identity if is_initial_state(network, state) else {"state": state}

    def _write_store(self, job: CaptureJob, writer: StoreWriter, patterns: list[str], edited: bool) -> None:
        pending = writer.list_pending_parts()
        with progress(
            "Capturing", sum(len(writer.layout.get_input_range(part)) for part in pending), show=self.show_progress
        ) as advance:
            if self.ray is None:
                for part in pending:
                    writer.write(
                        part, job.capture_deduplicated(writer.layout.get_input_range(part), writer.read, advance)
                    )
                return
            # Workers load the model by name, unless the local module may differ from the checkpoint.
            network = job.network
            model = (
                replace(self.model, source=network.module, tokenizer=network.preprocessors) if edited else self.model
            )
            ranges = list(dict.fromkeys(map(writer.layout.get_input_range, pending)))
            for rows, values in capture_parts(self.ray, model, self.inputs, patterns, ranges):
                for part in (part for part in pending if writer.layout.get_input_range(part) == rows):
                    writer.write(part, values)
                advance(len(rows))


def _collect_metadata(loader: BatchLoader) -> dict[str, Any]:
    """Return the arrays among ``_METADATA_NAMES`` that apply to the inputs of ``loader``."""
    metadata: dict[str, Any] = {}
    if loader.inputs.kind not in NON_TEXT_INPUT_TYPES:
        metadata |= {
            "input_hashes": hash_inputs(loader.inputs.items),
            "input_sketches": sketch_inputs(loader.inputs.items),
        }
    if isinstance(loader, TokenLoader):
        metadata |= {"token_statistics": loader.compute_token_statistics(), "token_ids": loader.collect_token_ids()}
    return metadata


def _hash_rendering(chats: ModelInputs, tokenizer: Any) -> str:
    """Hash what the chat template renders. That can change while its source does not, as when it inserts the date."""
    digest, chat_tokenizer = hashlib.sha256(), ChatTokenizer(tokenizer)
    for row, transcript in enumerate(chats.items):
        digest.update(json.dumps(chat_tokenizer.render_text(transcript, row)).encode())
    return digest.hexdigest()


def _load_stored(key: str, store: Path | None) -> Activations | None:
    """Load the capture with ``key`` from ``store`` or the cache; ``None`` if it is missing or corrupt."""
    try:
        return Activations(*read_store(store or get_cache_path(key), key=key, verify_checksums=True))
    except InputError:
        return None


def select_head_patterns(head: Network, patterns: Sequence[str]) -> list[str]:
    """Return the ``patterns`` that match a site of ``head``. The others refer to the encoder."""
    head_site_names, matching = ["input", *(name for name, _ in head.module.named_modules() if name)], []
    for pattern in patterns:
        with suppress(UnknownNameError):
            select_sites([pattern], head_site_names)
            matching.append(pattern)
    return matching
