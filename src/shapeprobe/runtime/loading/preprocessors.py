"""The tokenizer, image processor and audio feature extractor of a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.runtime.library_output import suppress_loading_output
from shapeprobe.runtime.loading.checkpoint import Checkpoint
from shapeprobe.runtime.wrappers import is_library_instance

PreprocessorName = Literal["tokenizer", "image_processor", "feature_extractor"]

_AUTO_CLASSES: dict[PreprocessorName, str] = {
    "tokenizer": "AutoTokenizer",
    "image_processor": "AutoImageProcessor",
    "feature_extractor": "AutoFeatureExtractor",
}


@dataclass(frozen=True, eq=False)
class Preprocessors:
    """A model's preprocessors, each ``None`` if absent. ``load_errors`` has the message of each failed load."""

    tokenizer: Any = None
    image_processor: Any = None
    feature_extractor: Any = None
    load_errors: dict[PreprocessorName, str] = field(default_factory=dict)

    def get_required(self, name: PreprocessorName) -> Any:
        if (preprocessor := getattr(self, name)) is None:
            reason = f" ({self.load_errors[name]})" if name in self.load_errors else ""
            alternative = "token ids" if name == "tokenizer" else "tensors"
            raise InputError(
                f"the model has no {name.replace('_', ' ')}{reason}; pass one as tokenizer=, or give it {alternative}"
            )
        return preprocessor


def parse_preprocessors(value: Any, default_name: PreprocessorName = "tokenizer") -> Preprocessors:
    """Interpret a ``tokenizer=`` argument. An object of no transformers class is taken as ``default_name``."""
    if isinstance(value, Preprocessors):
        return value
    if is_library_instance(value, "transformers", "ProcessorMixin"):
        return Preprocessors(*[cast(Any, getattr(value, name, None)) for name in _AUTO_CLASSES])
    if is_library_instance(value, "transformers", "BaseImageProcessor"):
        return Preprocessors(image_processor=value)
    if is_library_instance(value, "transformers", "SequenceFeatureExtractor"):
        return Preprocessors(feature_extractor=value)
    return Preprocessors(**{default_name: value})


def load_preprocessors(
    given: Preprocessors, names: Sequence[PreprocessorName], candidates: Sequence[Sequence[Checkpoint]]
) -> Preprocessors:
    """Complete ``given`` with those of ``names`` that it lacks.

    Each of ``candidates`` is a possible source of the model: a checkpoint and, for an adapter, its base. A
    preprocessor is used only if it is the same in all of them.
    """
    for name in names:
        if getattr(given, name) is not None or not candidates:
            continue
        try:
            first, *others = (_load_preprocessor(name, checkpoints) for checkpoints in candidates)
            if any(_serialize_preprocessor(other) != _serialize_preprocessor(first) for other in others):
                raise ValueError(f"it differs between the cached revisions of {candidates[0][0].name}")
            given = replace(given, **{name: first})
        except ValueError as error:
            given = replace(given, load_errors=given.load_errors | {name: first_line(error)})
    return given


def _load_preprocessor(name: PreprocessorName, checkpoints: Sequence[Checkpoint]) -> Any:
    """Load the preprocessor ``name`` from the model's directory, else its repository root, else its base model."""
    import transformers

    reason = "its checkpoint has no files for one"
    for checkpoint in dict.fromkeys(
        variant for original in checkpoints for variant in (original, replace(original, subfolder=""))
    ):
        try:
            with suppress_loading_output():
                auto_class = getattr(transformers, _AUTO_CLASSES[name])
                preprocessor = auto_class.from_pretrained(
                    checkpoint.name, trust_remote_code=False, **checkpoint.hub_arguments
                )
        except OSError:
            continue
        except (ValueError, ImportError) as error:
            # The message names any package that is missing, such as torchvision.
            reason = first_line(error)
            continue
        # With no tokenizer files, transformers builds an empty tokenizer that maps every text to nothing.
        if name != "tokenizer" or len(preprocessor) > len(preprocessor.all_special_tokens) + 1:
            return preprocessor
    raise ValueError(reason)


def _serialize_preprocessor(preprocessor: Any) -> Any:
    if not hasattr(preprocessor, "get_vocab"):
        return preprocessor.to_json_string()
    rules = preprocessor.backend_tokenizer.to_str() if preprocessor.is_fast else preprocessor.get_vocab()
    return rules, preprocessor.special_tokens_map, preprocessor.chat_template
