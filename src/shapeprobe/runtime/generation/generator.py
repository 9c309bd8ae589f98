"""Generating tokens for many prompts: random streams, batches, and the check of each batching shortcut."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from shapeprobe.core.errors import InputError
from shapeprobe.runtime.fast_linear import create_matmul_context
from shapeprobe.runtime.generation.decoding import (
    BatchDecoder,
    CacheLayout,
    Change,
    GenerationRequest,
    get_stop_token_ids,
)
from shapeprobe.runtime.generation.prompts import PreparedPrompt
from shapeprobe.runtime.generation.sampling import DecodingSettings, check_integer
from shapeprobe.runtime.generation.watch_registry import is_watched
from shapeprobe.runtime.hooks import HookPoint
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.network import Network

_MAX_BATCH_SIZE = 128
#: The token limit of a batch that is prefilled in one pass.
_MAX_BATCH_TOKEN_COUNT = 16_384
#: A batch's key-value cache may take this many bytes, or half the size of the weights if that is more.
_MAX_CACHE_BYTES = 2 << 30
#: The fixed overhead of a decoding step takes about as long as reading this many bytes.
_STEP_OVERHEAD_BYTES = 256 << 20
_SCORED_TOKEN_COUNT = 1024
#: Relative to the standard deviation of the logits. Rounding can affect half of the significant digits.
_LOGIT_TOLERANCE = 0.008
#: A reference prompt, a longer one with a common prefix, and one of the same length.
_TEST_PROMPTS = ((4, 5, 6, 7), (4, 5, 8, 9, 10, 11, 6, 4, 7), (9, 8, 4, 10))


class _RepeatLastToken(DecodingSettings):
    """For comparing logits: the tokens do not depend on them, so rounding cannot make two runs diverge."""

    def choose_tokens(self, token_ids: Tensor, *_: Any) -> Tensor:
        return token_ids[:, -1]


def get_generative_network(model: Model) -> Network:
    """Return the network of ``model``, which must be a causal language model with a tokenizer."""
    network = model.body
    if (
        not getattr(network.module, "can_generate", lambda: False)()
        or not network.is_causal
        or network.tokenizer is None
    ):
        raise InputError(f"{model.name} cannot generate text; that needs a causal language model with a tokenizer")
    if is_watched(network.module):
        raise InputError("monitor.watch follows only your own calls of generate; use monitor.score on these responses")
    return network


@dataclass(frozen=True, eq=False)
class ResponseGenerator:
    """Generates the responses of ``steer`` and ``generate_responses``. Use it inside ``freeze_module``."""

    network: Network
    prompts: list[PreparedPrompt]
    settings: DecodingSettings
    num_responses: int = 1
    batch_size: int | None = None

    def __post_init__(self) -> None:
        check_integer("num_responses", self.num_responses, 1)
        if self.batch_size is not None:
            check_integer("batch_size", self.batch_size, 1)

    def describe_settings(self) -> dict[str, Any]:
        """Return the decoding settings and the stop token ids, to record with a result."""
        return asdict(self.settings) | {"stop_token_ids": get_stop_token_ids(self.network)}

    @cached_property
    def requests(self) -> list[GenerationRequest]:
        """``num_responses`` consecutive requests for each prompt.

        A stream key depends on the seed, the prompt's tokens, the number of earlier copies of that prompt, and the
        response index. So other prompts can be added, removed or reordered without changing a response.
        """
        requests, copy_counts = [], Counter[tuple[int, ...]]()
        for prompt_index, prompt in enumerate(self.prompts):
            for response_index in range(self.num_responses):
                identity = repr((self.settings.seed, prompt.ids, copy_counts[prompt.ids], response_index))
                stream_key = int.from_bytes(hashlib.sha256(identity.encode()).digest()[:16])
                requests.append(GenerationRequest(prompt, prompt_index, stream_key))
            copy_counts[prompt.ids] += 1
        return requests

    def generate(self, changes: Mapping[HookPoint, Change], dose: float) -> list[list[int]]:
        """Return the new tokens of every request, including its stop token."""
        responses: dict[int, list[int]] = {}
        for batch in self.generate_batches(self.requests, changes, dose):
            responses |= batch
        return [responses[request.stream_key] for request in self.requests]

    def generate_batches(
        self, requests: Sequence[GenerationRequest], changes: Mapping[HookPoint, Change], dose: float
    ) -> Iterator[dict[int, list[int]]]:
        """Yield the new tokens of each batch, by stream key."""
        for batch in self._plan_batches(requests):
            layout = self._cache_layout if len(batch) > 1 else None
            decoder = replace(self._decoder, cache_layout=layout, changes=changes if dose else {}, dose=dose)
            yield dict(zip((request.stream_key for request in batch), decoder.decode(batch), strict=True))

    def compute_test_logits(self, changes: Mapping[HookPoint, Change], dose: float) -> Tensor:
        """Return logits of a short continuation of the shortest prompt, which identify the model and the edits."""
        request = min(self.requests, key=lambda request: len(request.prompt.ids))
        return replace(self._test_decoder, changes=changes, dose=dose).compute_output([request]).logits[-1][0]

    def are_logits_close(self, actual: Tensor, expected: Tensor) -> bool:
        """Whether the finite logits differ by no more than the rounding error of the model's precision."""
        is_finite = expected.isfinite()
        tolerance = max(_LOGIT_TOLERANCE, 8 * torch.finfo(self.network.dtype).eps)
        return bool((actual - expected)[is_finite].std() <= tolerance * expected[is_finite].std())

    @cached_property
    def _decoder(self) -> BatchDecoder:
        return BatchDecoder(self.network, self.settings, create_matmul_context(self.network.module))

    @cached_property
    def _test_decoder(self) -> BatchDecoder:
        """A decoder of two steps, so that the second step reads the cache that the first wrote."""
        return replace(self._decoder, settings=_RepeatLastToken(max_new_tokens=2))

    @cached_property
    def _test_requests(self) -> list[GenerationRequest]:
        stop_token_ids = get_stop_token_ids(self.network)
        tokens = [token for token in range(min(len(self.network.tokenizer), 64)) if token not in stop_token_ids]
        prompts = [
            PreparedPrompt(tuple(tokens[index % len(tokens)] for index in indices), []) for indices in _TEST_PROMPTS
        ]
        return [GenerationRequest(prompt, index, 0) for index, prompt in enumerate(prompts)]

    @cached_property
    def _reference_output(self) -> Any:
        return self._test_decoder.compute_output(self._test_requests[:1])

    def _matches_reference(self, requests: list[GenerationRequest], cache_layout: CacheLayout | None = None) -> bool:
        """Whether the first test prompt has the same logits in the batch ``requests`` as it has alone."""
        expected = self._reference_output.logits
        decoder = replace(self._test_decoder, cache_layout=cache_layout)
        with suppress(Exception):  # An architecture that rejects a shortcut may raise any exception.
            return self.are_logits_close(decoder.compute_output(requests).logits[len(expected) - 1][0], expected[-1][0])
        return False

    @cached_property
    def _cache_layout(self) -> CacheLayout | None:
        """``None`` unless the model gives the reference logits from a cache that was assembled row by row."""
        from shapeprobe.runtime.generation.cache_buffers import is_attention_cache

        layouts = (CacheLayout(*entry) for entry in self._reference_output.items() if is_attention_cache(entry[1]))
        layout = next(layouts, None)
        return layout if layout and self._matches_reference(self._test_requests[:2], layout) else None

    @cached_property
    def _token_limits(self) -> tuple[int, int]:
        """The maximum number of tokens in a batch, and of padding tokens among them."""
        if self._cache_layout is None:
            if self._matches_reference(self._test_requests[:2]):
                return _MAX_BATCH_TOKEN_COUNT, _MAX_BATCH_TOKEN_COUNT
            return _MAX_BATCH_TOKEN_COUNT if self._matches_reference(self._test_requests[::2]) else 0, 0
        from shapeprobe.runtime.generation.cache_buffers import count_bytes_per_token

        token_bytes = count_bytes_per_token(self._cache_layout.example)
        weight_bytes = sum(parameter.nbytes for parameter in self.network.module.parameters())
        # Each step reads the padding's cache. Once that costs more than reading the weights, a second batch is faster.
        padding_bytes = weight_bytes + _STEP_OVERHEAD_BYTES
        return max(_MAX_CACHE_BYTES, weight_bytes // 2) // token_bytes, padding_bytes // token_bytes

    @cached_property
    def _max_batched_length(self) -> float:
        """LongRoPE rescales every row of a batch once any of them is longer than this."""
        parameters = getattr(getattr(self.network, "config", None), "rope_parameters", None) or {}
        return parameters["original_max_position_embeddings"] if parameters.get("rope_type") == "longrope" else math.inf

    def _plan_batches(self, requests: Sequence[GenerationRequest]) -> Iterator[list[GenerationRequest]]:
        """Pack ``requests`` greedily in order of length, so that a resumed run forms the same batches."""
        batch: list[GenerationRequest] = []
        prompt_token_count = 0
        for request in sorted(requests, key=lambda request: len(request.prompt.ids)):
            length = len(request.prompt.ids)
            if batch and (
                len(batch) == (self.batch_size or _MAX_BATCH_SIZE)
                or length + self.settings.max_new_tokens > self._max_batched_length
                or (len(batch) + 1) * (length + self.settings.max_new_tokens) > self._token_limits[0]
                or len(batch) * length - prompt_token_count > self._token_limits[1]
            ):
                yield batch
                batch, prompt_token_count = [], 0
            batch.append(request)
            prompt_token_count += length
        if batch:
            yield batch

    def compute_perplexities(self, responses: list[list[int]]) -> list[float]:
        """Return the perplexity of each request's new tokens under the unedited model."""
        sequences = [[*request.prompt.ids, *tokens] for request, tokens in zip(self.requests, responses, strict=True)]
        order, perplexities = sorted(range(len(sequences)), key=lambda row: len(sequences[row])), {}
        row_count = max(1, _SCORED_TOKEN_COUNT // len(sequences[order[-1]]))
        for rows in (order[first : first + row_count] for first in range(0, len(order), row_count)):
            # In a causal model, padding on the right needs no mask.
            ids = pad_sequence([torch.tensor(sequences[row]) for row in rows], batch_first=True).to(self.network.device)
            with self._decoder.products:
                logits = self.network.module(ids, use_cache=False).logits
            for index, row in enumerate(rows):
                start, end = len(self.requests[row].prompt.ids), len(sequences[row])
                row_logits = logits[index, start - 1 : end - 1].float()
                perplexities[row] = float(cross_entropy(row_logits, ids[index, start:end].to(row_logits.device)).exp())
        return [perplexities[row] for row in range(len(sequences))]
