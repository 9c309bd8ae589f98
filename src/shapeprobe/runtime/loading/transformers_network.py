"""Networks of the transformers library."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.runtime.batching import Batch, BatchLoader
from shapeprobe.runtime.hooks import HookPoint, patch_forward
from shapeprobe.runtime.input_types import NON_TEXT_INPUT_TYPES
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.loading.preprocessors import PreprocessorName
from shapeprobe.runtime.media_batching import create_unpadded_source
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.text.tokens import TokenSequence
from shapeprobe.runtime.token_batching import ArgumentBuilder, TokenLoader
from shapeprobe.runtime.wrappers import get_parameter_names, is_library_instance

_MEDIA_PREPROCESSORS: dict[str, PreprocessorName] = {
    "pixel_values": "image_processor",
    "input_values": "feature_extractor",
    "input_features": "feature_extractor",
}
_MODALITIES: dict[PreprocessorName, str] = {
    "tokenizer": "text",
    "image_processor": "images",
    "feature_extractor": "audio",
}


def get_media_tower(model: Any) -> Any:
    """The method that embeds images, audio or video, if ``model`` embeds texts separately, as CLIP does."""
    names = [f"get_{modality}_features" for modality in ("image", "audio", "video")]
    methods = [getattr(model, name) for name in names if hasattr(model, name)]
    return methods[0] if methods and hasattr(model, "get_text_features") else None


def list_preprocessor_names(model: Any) -> list[PreprocessorName]:
    """The preprocessors of the modalities that ``model`` can run on alone."""
    if get_media_tower(model):
        return [
            "tokenizer",
            *(_MEDIA_PREPROCESSORS[name] for name in get_parameter_names(model) if name in _MEDIA_PREPROCESSORS),
        ]
    return [_MEDIA_PREPROCESSORS.get(str(model.main_input_name), "tokenizer")]


@dataclass(eq=False)
class TransformersNetwork(Network):
    module: Any

    takes_masks = True

    @property
    def config(self) -> Any:
        return self.module.config.get_text_config()

    @property
    def attention_window(self) -> int | None:
        sizes = [getattr(self.config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
        return min((size for size in sizes if isinstance(size, int) and size > 0), default=None)

    @property
    def max_length(self) -> int | None:
        limit = getattr(self.config, "max_position_embeddings", None)
        for name, module in self.module.named_modules():
            # RoBERTa and MPNet start counting after their padding index.
            if name.endswith("position_embeddings") and getattr(module, "padding_idx", None) is not None:
                limit = module.num_embeddings - module.padding_idx - 1
        # XLNet reports −1 for an unlimited length.
        return limit if limit and limit > 0 else super().max_length

    @property
    def backbone_path(self) -> str:
        """The path of the encoder in an encoder-decoder with a task head, and otherwise of the root module."""
        backbone = self.module.get_encoder() if self.module.config.is_encoder_decoder else self.module
        return next(path for path, module in self.module.named_modules() if module is backbone)

    @property
    def named_outputs(self) -> dict[str, list[HookPoint]]:
        # Not every model runs its base_model: some call a decoder inside it, and some name one that they lack.
        modules = self.module.get_submodule(self.backbone_path).named_modules(prefix=self.backbone_path)
        paths = [path for path, module in modules if is_library_instance(module, "transformers", "PreTrainedModel")]
        final = [HookPoint(path, key="last_hidden_state") for path in paths]
        return {"final": final, "output": final, "logits": [HookPoint("", key="logits")]}

    def build_arguments(self, tokens: dict[str, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        standard_names = ("input_ids", "attention_mask", "position_ids")
        keywords = {
            name: value for name, value in tokens.items() if name in standard_names or name in self._parameter_names
        }
        return (), keywords | ({"use_cache": False} if self.is_causal else {})

    def create_loader(self, inputs: ModelInputs) -> BatchLoader:
        if inputs.kind in ("image", "audio"):
            self._check_preprocessor("image_processor" if inputs.kind == "image" else "feature_extractor")
        elif inputs.kind not in ("ids", *NON_TEXT_INPUT_TYPES):
            self._check_preprocessor("tokenizer")
        elif self._is_padded_audio(inputs):
            return self._create_media_loader(inputs, create_unpadded_source(inputs.keywords))
        elif inputs.kind == "tensor" and not inputs.keywords and not inputs.items.is_floating_point():
            inputs = replace(inputs, kind="ids", items=inputs.items.tolist())
        return super().create_loader(inputs)

    def _create_token_loader(
        self, inputs: ModelInputs, build_arguments: ArgumentBuilder, prompt: str = ""
    ) -> TokenLoader:
        loader = super()._create_token_loader(inputs, build_arguments, prompt)
        # The head of an encoder-decoder classifier needs the same number of EOS tokens in every row of a batch.
        if self._classifier_configs and self.module.config.is_encoder_decoder:
            eos_counts = {row.ids.count(self.config.eos_token_id) for row in loader.tokens}
            loader.layout = "single" if len(eos_counts) > 1 else loader.layout
        return loader

    def _check_preprocessor(self, name: PreprocessorName) -> None:
        if name not in (names := list_preprocessor_names(self.module)):
            supported = " or ".join(_MODALITIES[supported_name] for supported_name in names)
            raise InputError(
                f"the inputs are {_MODALITIES[name]}, but {type(self.module).__name__} runs on {supported}"
            )
        self.preprocessors.get_required(name)

    def _is_padded_audio(self, inputs: ModelInputs) -> bool:
        """Whether ``inputs`` are padded audio tensors, whose ``attention_mask`` does not match downsampled frames."""
        if inputs.kind != "tensor" or list_preprocessor_names(self.module) != ["feature_extractor"]:
            return False
        values, mask = (inputs.keywords.get(name) for name in (self.module.main_input_name, "attention_mask"))
        return isinstance(values, Tensor) and isinstance(mask, Tensor) and values.shape[:2] == mask.shape


@dataclass(eq=False)
class TwoTowerNetwork(TransformersNetwork):
    """Runs the tower of the inputs' modality. Its ``output`` site is the embedding in the shared space."""

    output_keys = ("pooler_output",)

    @cached_property
    def is_causal(self) -> bool:
        return False

    @property
    def named_outputs(self) -> dict[str, list[HookPoint]]:
        outputs = super().named_outputs
        return outputs | {"output": [HookPoint("", key="pooler_output"), *outputs["output"]]}

    def forward(self, batch: Batch) -> Any:
        has_text = "input_ids" in batch.kwargs
        if has_text and not batch.kwargs.keys().isdisjoint(_MEDIA_PREPROCESSORS):
            return super().forward(batch)
        tower = self.module.get_text_features if has_text else get_media_tower(self.module)
        with patch_forward({self.module: tower}):
            return super().forward(batch)

    def _tokenize_inputs(self, inputs: ModelInputs, prompt: str) -> list[TokenSequence]:
        rows = super()._tokenize_inputs(inputs, prompt)
        if inputs.kind == "ids" or not self.config.model_type.startswith("siglip"):
            return rows
        # SigLIP pools its last position, and is trained on texts padded to its full length with no mask.
        return [_pad_tokens(row, self.config.max_position_embeddings, self.tokenizer.pad_token_id) for row in rows]


def _pad_tokens(tokens: TokenSequence, length: int, pad_token_id: int) -> TokenSequence:
    pad_count = length - len(tokens.ids)
    spans = None if tokens.spans is None else np.pad(tokens.spans, ((0, pad_count), (0, 0)), constant_values=-1)
    return replace(tokens, ids=(*tokens.ids, *[pad_token_id] * pad_count), spans=spans)
