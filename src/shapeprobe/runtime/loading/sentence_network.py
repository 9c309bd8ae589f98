"""Networks of the sentence-transformers library: dense and sparse encoders, and cross-encoders."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from shapeprobe.core.errors import InputError, first_line, format_names
from shapeprobe.runtime.batching import Batch, BatchLoader, RawInputLoader
from shapeprobe.runtime.hooks import HookPoint, patch_forward
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.loading.checkpoint import Checkpoint
from shapeprobe.runtime.loading.preprocessors import Preprocessors
from shapeprobe.runtime.media import read_image
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.tracing import ModelTrace
from shapeprobe.runtime.wrappers import is_library_instance


@dataclass(eq=False)
class SentenceNetwork(Network):
    """A sentence-transformers model, whose ``output`` site equals the result of ``encode``."""

    module: Any

    takes_masks = True

    @property
    def max_length(self) -> int | None:
        return self.module.max_seq_length

    @cached_property
    def is_causal(self) -> bool:
        return False

    @property
    def named_outputs(self) -> dict[str, list[HookPoint]]:
        return {"output": [HookPoint("", key="sentence_embedding")]}

    def trace_sites(self, loader: BatchLoader) -> ModelTrace:
        result = super().trace_sites(loader)
        output = result.sites["output"]
        width = min(getattr(self.module, "truncate_dim", None) or output.width, output.width)
        output = replace(output, hook_point=replace(output.hook_point, units=(0, width)), width=width)
        stream = [name for name in result.defaults if name == "embed" or name.startswith("block")]
        return replace(result, sites=result.sites | {"output": output}, defaults=[*stream, "output"])

    def _compute_features(self, items: list[Any]) -> dict[str, Any]:
        try:
            features = self.module.preprocess(items, prompt=self._prompt or None)
        except ValueError as error:
            raise InputError(f"the model cannot preprocess these inputs: {first_line(error)}") from error
        return {name: value.to(self.device) if isinstance(value, Tensor) else value for name, value in features.items()}

    @property
    def _prompt(self) -> str:
        return self.module.prompts.get(self.module.default_prompt_name) or ""

    def create_loader(self, inputs: ModelInputs) -> BatchLoader:
        pool = self.resolve_pooling(inputs)
        if inputs.kind == "image" and self.module.supports("image"):
            return RawInputLoader(
                inputs, pool, self.device, lambda paths: self._compute_features([*map(read_image, paths)])
            )
        if inputs.kind not in ("text", "pair", "words", "ids"):
            raise InputError(f"this sentence-transformers model takes texts, not {inputs.kind} inputs")
        # For token ids, any text shows which further features the model takes.
        item = "text" if inputs.kind == "ids" else inputs.items[0]
        text = " ".join(item) if inputs.kind == "words" else item
        features = self._compute_features([text])
        if "attention_mask" in features and hasattr(self.tokenizer, "is_fast"):
            extras = {name: value for name, value in features.items() if not isinstance(value, Tensor)}
            loader = self._create_token_loader(inputs, lambda tokens: ((tokens | extras,), {}), self._prompt)
            if (
                inputs.kind == "ids"
                or inputs.truncate
                or list(loader.tokens[0].ids) == features["input_ids"][0].tolist()
            ):
                return loader
        if inputs.kind == "ids":
            raise InputError("this sentence-transformers model takes texts, not token ids")
        # The model has its own preprocessing, which differs from its tokenizer's.
        return RawInputLoader(inputs, pool, self.device, self._compute_features)


@dataclass(eq=False)
class SparseEncoderNetwork(SentenceNetwork):
    """A ``SparseEncoder``, whose ``output`` site is the result of ``encode`` as a dense vector."""

    def forward(self, batch: Batch) -> Any:
        from sentence_transformers.util import select_max_active_dims

        if (max_active_dims := self.module.max_active_dims) is None:
            return super().forward(batch)
        compute_features = self.module.forward

        def encode_features(features: dict[str, Any]) -> dict[str, Any]:
            features = compute_features(features, max_active_dims=max_active_dims)
            embeddings = select_max_active_dims(features["sentence_embedding"], max_active_dims=max_active_dims)
            return features | {"sentence_embedding": embeddings}

        with patch_forward({self.module: encode_features}):
            return super().forward(batch)


@dataclass(eq=False)
class CrossEncoderNetwork(SentenceNetwork):
    """A ``CrossEncoder``: ``output`` is the result of ``predict``, and ``logits`` is its pre-activation value."""

    output_keys = ("scores",)

    @property
    def named_outputs(self) -> dict[str, list[HookPoint]]:
        return {"logits": [HookPoint("", key="scores")], "output": [HookPoint("", key="predictions")]}

    def forward(self, batch: Batch) -> Any:
        compute_features = self.module.forward

        def predict_scores(features: dict[str, Any]) -> dict[str, Any]:
            features = compute_features(features)
            return features | {"predictions": self.module.activation_fn(features["scores"]).clone()}

        with patch_forward({self.module: predict_scores}):
            return super().forward(batch)


_NETWORK_TYPES: dict[str, type[SentenceNetwork]] = {
    "SentenceTransformer": SentenceNetwork,
    "SparseEncoder": SparseEncoderNetwork,
    "CrossEncoder": CrossEncoderNetwork,
}


def _check_model_type(model_type: str) -> str:
    if model_type not in _NETWORK_TYPES:
        raise InputError(
            f"the sentence-transformers model type {model_type} is not supported, only {format_names(_NETWORK_TYPES)}"
        )
    return model_type


def load_sentence_model(checkpoint: Checkpoint, device: str, dtype: Any) -> Any:
    """Load the class that saved the checkpoint. Any other class would replace its pooling or its head."""
    import sentence_transformers

    if checkpoint.subfolder:
        raise ValueError("sentence-transformers cannot load a subfolder; download it and pass its directory")
    path = checkpoint.fetch_file("config_sentence_transformers.json")
    model_type = (json.loads(path.read_bytes()) if path else {}).get("model_type", "SentenceTransformer")
    return getattr(sentence_transformers, _check_model_type(model_type))(
        checkpoint.name,
        device=device,
        revision=checkpoint.revision,
        trust_remote_code=False,
        model_kwargs={"dtype": dtype},
    )


def create_sentence_network(model: Any) -> SentenceNetwork:
    model_types = (name for name in _NETWORK_TYPES if is_library_instance(model, "sentence_transformers", name))
    network_type = _NETWORK_TYPES[_check_model_type(next(model_types, type(model).__name__))]
    return network_type(model, Preprocessors(getattr(model, "tokenizer", None)))
