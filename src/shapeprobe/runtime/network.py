"""A module with its preprocessors, and the methods that batch, trace and run its inputs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.runtime.batching import Batch, BatchLoader, RawInputLoader, TensorLoader
from shapeprobe.runtime.fast_linear import create_matmul_context
from shapeprobe.runtime.hooks import HookAction, HookPoint, StopForward, freeze_module, install_hooks
from shapeprobe.runtime.inputs import ModelInputs, Pool
from shapeprobe.runtime.library_output import suppress_messages
from shapeprobe.runtime.loading.preprocessors import Preprocessors
from shapeprobe.runtime.media_batching import (
    MediaLoader,
    RowSource,
    create_array_source,
    create_audio_source,
    create_image_source,
)
from shapeprobe.runtime.padding import declare_pad_token, find_classifier_configs, select_pad_token_id
from shapeprobe.runtime.text.tokens import TokenSequence, tokenise_inputs
from shapeprobe.runtime.token_batching import ArgumentBuilder, TokenLoader
from shapeprobe.runtime.tracing import ModelTrace, SiteInfo, trace_model
from shapeprobe.runtime.wrappers import get_parameter_names, is_library_instance

# Tokenizers without a length limit report a model_max_length above this value.
_UNSET_MAX_LENGTH = 10**7
# A prime, so that no hidden dimension is mistaken for the token axis.
_MAX_TRACED_TOKENS = 251


@dataclass(eq=False)
class Network:
    """Wraps any ``nn.Module``, which is called with tensors, with token ids if it has a tokenizer, or with texts."""

    module: nn.Module
    preprocessors: Preprocessors = field(default_factory=Preprocessors)

    #: Whether the module takes an attention mask by the conventions of transformers.
    takes_masks = False
    #: Where the module returns a mapping, its output is the first of these entries, or else its first tensor.
    output_keys: ClassVar[tuple[str, ...]] = ("logits", "sentence_embedding")

    @property
    def tokenizer(self) -> Any:
        return self.preprocessors.tokenizer

    @property
    def backbone_path(self) -> str:
        """The path of the module whose blocks are the sites ``block0``, ``block1`` and so on."""
        return ""

    @property
    def device(self) -> torch.device:
        tensors = chain(self.module.parameters(), self.module.buffers())
        return next((tensor.device for tensor in tensors if not tensor.is_meta), torch.device("cpu"))

    @property
    def dtype(self) -> torch.dtype:
        return next((p.dtype for p in self.module.parameters() if p.is_floating_point()), torch.float32)

    @cached_property
    def is_causal(self) -> bool:
        """Whether the module is a causal language model, or a user's module that contains one."""
        inner = [
            module for module in self.module.modules() if is_library_instance(module, "transformers", "PreTrainedModel")
        ]
        return bool(inner) and _is_causal(inner[0])

    @property
    def attention_window(self) -> int | None:
        """The smallest attention window of any layer, in tokens, or ``None`` if attention is unrestricted."""
        return None

    @property
    def max_length(self) -> int | None:
        limit = getattr(self.tokenizer, "model_max_length", _UNSET_MAX_LENGTH)
        return limit if limit < _UNSET_MAX_LENGTH else None

    @property
    def named_outputs(self) -> dict[str, list[HookPoint]]:
        return {"input": [HookPoint("", before=True)], "output": [HookPoint("")]}

    @cached_property
    def _parameter_names(self) -> list[str]:
        return get_parameter_names(self.module)

    @cached_property
    def _classifier_configs(self) -> list[Any]:
        return find_classifier_configs(self.module)

    def forward(self, batch: Batch) -> Any:
        """Run the module on ``batch``. Every forward pass of a batch uses this method."""
        with declare_pad_token(self._classifier_configs, batch.kwargs):
            return self.module(*batch.args, **batch.kwargs)

    def build_arguments(self, tokens: dict[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the module's ``args`` and ``kwargs``: the ids, and the entries of ``tokens`` that it accepts."""
        keywords = {name: value for name, value in tokens.items() if name in self._parameter_names}
        return () if "input_ids" in keywords else (tokens["input_ids"],), keywords

    def resolve_pooling(self, inputs: ModelInputs) -> Pool:
        """Return ``inputs.pool``, or by default ``last`` for a causal model, whose other tokens lack context."""
        return inputs.pool or ("last" if self.is_causal else "mean")

    def create_loader(self, inputs: ModelInputs) -> BatchLoader:
        pool = self.resolve_pooling(inputs)
        if source := self._create_row_source(inputs):
            return self._create_media_loader(inputs, source)
        if inputs.kind == "tensor":
            return TensorLoader(inputs, pool, self.device, self.dtype)
        if inputs.kind == "ids" or (self.tokenizer is not None and inputs.kind not in ("image", "audio")):
            return self._create_token_loader(inputs, self.build_arguments)
        return RawInputLoader(inputs, pool, self.device)

    def _create_row_source(self, inputs: ModelInputs) -> RowSource | None:
        image_processor, feature_extractor = self.preprocessors.image_processor, self.preprocessors.feature_extractor
        if inputs.kind == "image" and image_processor is not None:
            is_grayscale = getattr(getattr(self.module, "config", None), "num_channels", None) == 1
            return create_image_source(inputs.items, image_processor, is_grayscale)
        is_waveform = inputs.kind in ("array", "tensor") and not inputs.keywords and inputs.items[0].ndim == 1
        if feature_extractor is not None and (inputs.kind == "audio" or is_waveform):
            return create_audio_source(inputs, feature_extractor)
        return create_array_source(inputs.items) if inputs.kind == "array" else None

    def _create_media_loader(self, inputs: ModelInputs, source: RowSource) -> MediaLoader:
        return MediaLoader(inputs, self.resolve_pooling(inputs), self.device, self.dtype, source, self._parameter_names)

    def _tokenize_inputs(self, inputs: ModelInputs, prompt: str) -> list[TokenSequence]:
        return tokenise_inputs(inputs, self.tokenizer, self.max_length, prompt)

    def _create_token_loader(
        self, inputs: ModelInputs, build_arguments: ArgumentBuilder, prompt: str = ""
    ) -> TokenLoader:
        tokens = self._tokenize_inputs(inputs, prompt)
        pad_token_id = getattr(self.tokenizer, "pad_token_id", None) or 0
        if self._classifier_configs:
            pad_token_id = select_pad_token_id(self._classifier_configs[0], (row.ids for row in tokens))
        return TokenLoader(
            inputs, self.resolve_pooling(inputs), self.device, tokens, build_arguments, pad_token_id, self.dtype
        )

    def trace_sites(self, loader: BatchLoader) -> ModelTrace:
        row, shorter = 0, None
        if isinstance(loader, TokenLoader):
            # A short input suffices, but a single token would be indistinguishable from a pooled value.
            lengths = [loader.count_tokens(row) for row in range(len(loader))]
            row = min(range(len(loader)), key=lambda row: (lengths[row] < 4, lengths[row]))
            # A per-row tensor, such as an image, may depend on the row's full token count.
            length = lengths[row] if loader.row_tensors else min(lengths[row], _MAX_TRACED_TOKENS)
            shorter = loader.truncate_row(row, length - 1).create_batch([row] * 2) if length > 1 else None
            loader = loader.truncate_row(row, length)
        try:
            # A model logs most of its notices once, in its first forward pass.
            with freeze_module(self.module), suppress_messages():
                batches = [loader.create_batch([row] * repeat_count) for repeat_count in (2, 3)]
                return trace_model(self, batches, shorter)
        except InputError:
            raise
        except Exception as error:  # The module is the user's code, and may raise anything.
            raise InputError(
                f"the model cannot run on these {loader.inputs.kind} inputs: {first_line(error)}"
            ) from error

    def create_forward_function(self) -> Callable[[Batch, Sequence[tuple[HookPoint, HookAction]]], Any]:
        """Return a function that runs a batch with hooks. Use it inside ``freeze_module``, until the weights change."""
        matmul_context = create_matmul_context(self.module)

        def run(batch: Batch, actions: Sequence[tuple[HookPoint, HookAction]]) -> Any:
            with suppress(StopForward), install_hooks(self.module, actions), matmul_context:
                return self.forward(batch)

        return run


def read_sites(run: Callable[..., Any], batch: Batch, sites: dict[str, SiteInfo]) -> dict[str, Tensor]:
    """Return the pooled values of ``sites`` for ``batch``. The forward pass stops after the last of them."""
    values: dict[str, Tensor] = {}

    def create_reader(name: str, hook_point: HookPoint) -> HookAction:
        def read(tensor: Tensor) -> None:
            values[name] = batch.pool_positions(hook_point.view_as_grid(tensor, batch.size))
            if len(values) == len(sites):
                raise StopForward

        return read

    run(batch, [(info.hook_point, create_reader(name, info.hook_point)) for name, info in sites.items()])
    if missing_sites := [name for name in sites if name not in values]:
        raise InputError(f"site {missing_sites[0]} is not computed for row {batch.rows[0]}")
    return values


def _is_causal(model: Any) -> bool:
    if model.config.is_encoder_decoder:
        return False
    names = [type(model).__name__, *(model.config.get_text_config().architectures or [])]
    has_causal_flag = any(getattr(module, "is_causal", False) is True for module in model.modules())
    return has_causal_flag or model.can_generate() or any(name.endswith(("CausalLM", "LMHeadModel")) for name in names)
