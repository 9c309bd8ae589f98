"""Decoding one batch of prompts through the model's own ``generate``, while some sites are edited."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shapeprobe.core.numerics import MAX_MEMORY_BOUND_VECTORS
from shapeprobe.runtime.generation.doses import DoseSchedule
from shapeprobe.runtime.generation.prompts import PreparedPrompt
from shapeprobe.runtime.generation.sampling import DecodingSettings
from shapeprobe.runtime.hooks import HookPoint, StopForward, install_hooks
from shapeprobe.runtime.network import Network

#: Maps a site's ``[rows, tokens, width]`` values and each row's prompt index to what a dose of 1 adds.
Change = Callable[[Tensor, Tensor], Tensor]

#: The maximum number of tokens in one prefill pass, and of padding tokens among them. A further pass costs about as
#: much as that padding.
_CPU_PREFILL_LIMITS, _ACCELERATOR_PREFILL_LIMITS = (768, 24), (8192, 1024)
#: Finished rows leave the batch when they are this fraction of it. Each removal restarts ``generate``.
_FINISHED_FRACTION = 1 / 8


class GenerationRequest(NamedTuple):
    """One sequence to generate."""

    prompt: PreparedPrompt
    prompt_index: int
    #: Seeds the sequence's random stream.
    stream_key: int


class CacheLayout(NamedTuple):
    """The keyword by which the model takes its key-value cache, and a cache that it returned."""

    keyword: str
    example: Any


def get_stop_token_ids(network: Network) -> list[int]:
    """Return the end-of-sequence token ids in the model's ``generation_config``."""
    token_ids: Any = network.module.generation_config.eos_token_id  # type: ignore[union-attr]
    return [] if token_ids is None else torch.as_tensor(token_ids).flatten().tolist()


@dataclass(frozen=True, eq=False)
class BatchDecoder:
    """Decodes one batch, inside ``freeze_module``. ``products`` is the result of ``create_matmul_context``.

    With a ``cache_layout``, each prompt is prefilled once among prompts of similar length, a prefix that all
    share is computed once, and finished rows leave the batch. Without one, a batch is one call of ``generate``.
    """

    network: Network
    settings: DecodingSettings
    products: AbstractContextManager[Any]
    cache_layout: CacheLayout | None = None
    changes: Mapping[HookPoint, Change] = field(default_factory=dict)
    dose: float = 0.0

    def decode(self, requests: Sequence[GenerationRequest]) -> list[list[int]]:
        """Return each request's new tokens, including its stop token. ``requests`` are sorted by prompt length."""
        token_ids, mask, cache = self._prepare_batch(requests)
        width, stop_token_ids = token_ids.shape[1], get_stop_token_ids(self.network)
        stop_tokens = torch.tensor(stop_token_ids, dtype=torch.long, device=token_ids.device)
        active, responses, schedule = list(range(len(requests))), {}, self._create_schedule(requests, mask)

        def find_finished(sequences: Tensor) -> Tensor:
            return torch.isin(sequences[:, width:], stop_tokens).any(1)

        def should_pause(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
            return (find_finished(sequences).sum() >= _FINISHED_FRACTION * len(sequences)).expand(len(sequences))

        while True:
            remaining_count = width + self.settings.max_new_tokens - token_ids.shape[1]
            criteria = [] if cache is None else [should_pause]
            batch = [requests[index] for index in active]
            token_ids = self._call_generate(
                batch, token_ids, mask, cache, remaining_count, criteria, schedule
            ).sequences
            for index, tokens in zip(active, token_ids[:, width:].tolist(), strict=True):
                end = next((count for count, token in enumerate(tokens, 1) if token in stop_token_ids), len(tokens))
                responses[index] = tokens[:end]
            is_finished = find_finished(token_ids).tolist()
            if all(is_finished) or token_ids.shape[1] == width + self.settings.max_new_tokens:
                return [responses[index] for index in range(len(requests))]
            from shapeprobe.runtime.generation.cache_buffers import remove_rows

            rows = remove_rows(cache, is_finished)
            active, token_ids, mask = [active[row] for row in rows], token_ids[rows], mask[rows]
            if schedule is not None:
                schedule.keep_rows(rows)

    def compute_output(self, requests: Sequence[GenerationRequest]) -> Any:
        """Call ``generate`` once and return its output, with each step's ``logits`` and the cache."""
        return self._call_generate(
            requests, *self._prepare_batch(requests), self.settings.max_new_tokens, output_logits=True
        )

    def _create_schedule(self, requests: Sequence[GenerationRequest], mask: Tensor) -> DoseSchedule | None:
        prompts, length = [request.prompt for request in requests], mask.shape[1] + self.settings.max_new_tokens
        return DoseSchedule(prompts, mask, length, self.dose) if self.changes else None

    def _prepare_batch(self, requests: Sequence[GenerationRequest]) -> tuple[Tensor, Tensor, Any]:
        """Return left-padded token ids, their attention mask, and the prefilled cache or ``None``."""
        prompts = [request.prompt.ids for request in requests]
        width = max(map(len, prompts))
        # Padding with a token of the row keeps the repetition penalty independent of the batch.
        token_ids = torch.tensor([ids[:1] * (width - len(ids)) + ids for ids in prompts])
        mask = torch.arange(width) >= width - torch.tensor([len(ids) for ids in prompts])[:, None]
        cache = None if self.cache_layout is None else self._prefill(requests, self.cache_layout.example)
        return token_ids.to(self.network.device), mask.long().to(self.network.device), cache

    def _prefill(self, requests: Sequence[GenerationRequest], example_cache: Any) -> Any:
        """Return the cache of every prompt without its last token, at which decoding starts."""
        from shapeprobe.runtime.generation.cache_buffers import allocate_cache, copy_rows

        def run_prefill(
            batch: list[GenerationRequest], prompts: list[tuple[int, ...]], prefix_cache: Any = None
        ) -> Any:
            # In a causal model, padding on the right needs no mask.
            width = max(map(len, prompts))
            token_ids = torch.tensor([ids + ids[:1] * (width - len(ids)) for ids in prompts]).to(self.network.device)
            cached_length = 0 if prefix_cache is None else prefix_cache.get_seq_length()
            cache = allocate_cache(example_cache, len(batch), cached_length, width)
            if prefix_cache is not None:
                copy_rows(prefix_cache, [0] * len(batch), [cached_length] * len(batch), cache, 0)
            cache.layers[-1].ends_forward_pass = True
            with suppress(StopForward):
                self._call_generate(batch, token_ids, torch.ones_like(token_ids), cache, 1)
            return cache

        groups = [list(group) for _, group in groupby(requests, key=lambda request: request.prompt_index)]
        # An edit may differ between prompts, even at tokens that they share.
        is_shareable = len(groups) > 1 and not self.changes
        prefix = _find_common_prefix([group[0].prompt.ids[:-1] for group in groups]) if is_shareable else ()
        prefix_cache = run_prefill([requests[0]], [prefix]) if prefix else None
        length = max(len(request.prompt.ids) for request in requests) - 1
        batch_cache = allocate_cache(example_cache, len(requests), length, length + self.settings.max_new_tokens + 1)
        first_row = 0
        for chunk in self._split_prefill(groups, len(prefix)):
            cache = run_prefill([group[0] for group in chunk], [group[0].prompt.ids for group in chunk], prefix_cache)
            rows = [row for row, group in enumerate(chunk) for _ in group]
            copy_rows(cache, rows, [len(chunk[row][0].prompt.ids) - 1 for row in rows], batch_cache, first_row)
            first_row += len(rows)
        return batch_cache

    def _split_prefill(
        self, groups: list[list[GenerationRequest]], prefix_length: int
    ) -> Iterator[list[list[GenerationRequest]]]:
        is_cpu = self.network.device.type == "cpu"
        max_token_count, max_padding_count = _CPU_PREFILL_LIMITS if is_cpu else _ACCELERATOR_PREFILL_LIMITS
        chunk: list[list[GenerationRequest]] = []
        for group in groups:
            length = len(group[0].prompt.ids)
            padding_count = sum(length - len(earlier[0].prompt.ids) for earlier in chunk)
            token_count = (len(chunk) + 1) * (length - prefix_length)
            if chunk and (token_count > max_token_count or padding_count > max_padding_count):
                yield chunk
                chunk = []
            chunk.append(group)
        yield chunk

    def _call_generate(
        self,
        requests: Sequence[GenerationRequest],
        token_ids: Tensor,
        mask: Tensor,
        cache: Any,
        new_token_count: int,
        criteria: Sequence[Callable[..., Tensor]] = (),
        schedule: DoseSchedule | None = None,
        **options: Any,
    ) -> Any:
        """Call ``generate`` once. ``mask`` covers the prompts; ``token_ids`` may also hold generated tokens."""
        from transformers import LogitsProcessorList, StoppingCriteriaList

        width, length = mask.shape[1], token_ids.shape[1]
        stream_keys = [request.stream_key for request in requests]
        prompt_indices = torch.tensor([request.prompt_index for request in requests])
        schedule = schedule or self._create_schedule(requests, mask)

        def choose_tokens(sequences: Tensor, logits: Tensor) -> Tensor:
            """Mask every logit except the chosen token's, so that greedy decoding selects it."""
            nonlocal length
            length = sequences.shape[1] + 1
            tokens = self.settings.choose_tokens(sequences, logits, stream_keys, sequences.shape[1] - width)
            if schedule is not None:
                schedule.record_tokens(length - 1, tokens)
            return torch.full_like(logits, -math.inf).scatter_(1, tokens[:, None], 0.0)

        def apply_change(hook_point: HookPoint, doses: Tensor, tensor: Tensor) -> Tensor:
            values = hook_point.view_as_grid(tensor, len(requests))
            # A forward pass ends at the newest token, and starts after those in the cache.
            token_doses = doses[:, length - values.shape[1] : length].to(values.device)
            # This runs at every site for every token, so the common case avoids a copy.
            if values.shape == tensor.shape and tensor.dtype == torch.float32 and not hook_point.batch_axis:
                return values.addcmul(self.changes[hook_point](values, prompt_indices), token_doses)
            result = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
            values = hook_point.view_as_grid(result, len(requests))
            values.addcmul_(self.changes[hook_point](values, prompt_indices), token_doses)
            return result.to(tensor.dtype)

        module: Any = self.network.module
        if self.cache_layout is not None:
            options[self.cache_layout.keyword] = cache
        # The faster kernel gains nothing on a few rows, and intercepting the products has an overhead.
        products = self.products if len(requests) > MAX_MEMORY_BOUND_VECTORS or new_token_count == 1 else nullcontext()
        actions = (
            [(hook_point, partial(apply_change, hook_point, schedule.doses)) for hook_point in self.changes]
            if schedule
            else []
        )
        with _reset_generation_config(self.network), install_hooks(module, actions), products:
            return module.generate(
                token_ids,
                attention_mask=torch.nn.functional.pad(mask, (0, length - width), value=1),
                max_new_tokens=new_token_count,
                logits_processor=LogitsProcessorList([choose_tokens]),
                stopping_criteria=StoppingCriteriaList(criteria),
                return_dict_in_generate=True,
                **options,
            )


def _find_common_prefix(prompts: list[tuple[int, ...]]) -> tuple[int, ...]:
    columns = takewhile(lambda tokens: len(set(tokens)) == 1, zip(*prompts, strict=False))
    return tuple(tokens[0] for tokens in columns)


@contextmanager
def _reset_generation_config(network: Network) -> Iterator[None]:
    """Keep only the stop tokens. ``generate`` fills every unset argument from the checkpoint's configuration."""
    from transformers import GenerationConfig

    module: Any = network.module
    original, stop_token_ids = module.generation_config, get_stop_token_ids(network)
    module.generation_config = GenerationConfig(
        eos_token_id=stop_token_ids or None, pad_token_id=next(iter(stop_token_ids), 0), use_cache=True
    )
    try:
        yield
    finally:
        module.generation_config = original
