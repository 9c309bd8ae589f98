"""Creating a ``Network`` from a Hub name, a directory, ``module:callable`` or a module."""

import importlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from shapeprobe.core.errors import InputError, first_line, import_extra, unknown
from shapeprobe.core.files import existing
from shapeprobe.core.numerics import seeded, use_torch_defaults
from shapeprobe.runtime.library_output import suppress_loading_output
from shapeprobe.runtime.loading.checkpoint import ADAPTER_CONFIG, Checkpoint
from shapeprobe.runtime.loading.preprocessors import Preprocessors, load_preprocessors, parse_preprocessors
from shapeprobe.runtime.loading.revisions import find_source_checkpoints
from shapeprobe.runtime.loading.sentence_network import create_sentence_network, load_sentence_model
from shapeprobe.runtime.loading.transformers_network import (
    TransformersNetwork,
    TwoTowerNetwork,
    get_media_tower,
    list_preprocessor_names,
)
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.wrappers import get_parameter_names, is_library_instance, unwrap_module

# A classifier's adapter often has a language model as its base, and includes the classification head.
_ADAPTER_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
# No default site depends on a pooler, and the embedding of a masked frame is used only in training.
_OPTIONAL_WEIGHTS = re.compile("pooler|masked_spec_embed")


def is_callable_name(source: str) -> bool:
    return bool(re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", source)) and not Path(source).exists()


def check_source(source: str) -> None:
    """Raise ``InputError`` if ``source`` is a file or a nonexistent local path, before any Hub request."""
    path = Path(source).expanduser()
    if path.is_file():
        raise InputError(
            f"{source} is a file; model must be a Hub name, a directory or module:callable; pass MLP weights as --head"
        )
    # In a Hub name org/name/subfolder, org is not a local directory.
    nested = source.partition("@")[0].count("/") > 1 and Path(source.partition("/")[0]).is_dir()
    if not is_callable_name(source) and (source.startswith((".", "/", "~")) or path.is_absolute() or nested):
        existing(path)


def load_network(
    source: str | nn.Module, tokenizer: Any, device: torch.device, dtype: torch.dtype | None = None
) -> Network:
    """Load ``source`` on ``device`` with ``dtype``. An ``nn.Module`` retains its current device and dtype."""
    if isinstance(source, nn.Module):
        return _create_network(source, tokenizer)
    if is_callable_name(source):
        result = _load_from_callable(source)
        module, tokenizer = result if isinstance(result, tuple) and len(result) == 2 else (result, tokenizer)
        if not isinstance(module, nn.Module):
            raise InputError(f"{source} must give an nn.Module or (module, tokenizer), not {type(result).__name__}")
        return _create_network((module if dtype is None else module.to(dtype)).to(device), tokenizer)
    checkpoint = Checkpoint.parse(source)
    try:
        # A pooler missing from the checkpoint is initialised randomly, so the seed is fixed.
        with suppress_loading_output(), use_torch_defaults(), seeded(0):
            module = _load_pretrained(checkpoint, device, dtype)
    except (OSError, ValueError, RuntimeError, ImportError, EOFError, UnpicklingError, SafetensorError) as error:
        raise InputError(f"cannot load the model {source}: {first_line(error)}") from error
    return _create_network(module, tokenizer, _list_with_base(checkpoint))


def load_pretrained_tokenizer(source: str) -> Any:
    """The tokenizer that ``load_network`` would load for a Hub name or a directory, or ``None``."""
    return load_preprocessors(Preprocessors(), ["tokenizer"], [_list_with_base(Checkpoint.parse(source))]).tokenizer


def _list_with_base(checkpoint: Checkpoint) -> list[Checkpoint]:
    return [checkpoint, *filter(None, [checkpoint.get_base_checkpoint()])]


def _load_from_callable(source: str) -> Any:
    name, _, attribute = source.rpartition(":")
    directory = existing(name).parent if name.endswith(".py") else Path.cwd()
    sys.path.insert(0, str(directory))
    try:
        target: Any = importlib.import_module(Path(name).stem if name.endswith(".py") else name)
        for part in attribute.split("."):
            if not hasattr(target, part):
                raise unknown(f"name in {name}:", part, [n for n in dir(target) if not n.startswith("_")])
            target = getattr(target, part)
        return target if isinstance(target, nn.Module) else target()
    except InputError:
        raise
    except Exception as error:  # This is the user's code, and may raise anything.
        raise InputError(f"{source} failed: {type(error).__name__}: {first_line(error)}") from error
    finally:
        sys.path.remove(str(directory))


def _load_pretrained(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None) -> nn.Module:
    # Half precision is slow on a CPU, and makes a row's values depend on its batch.
    precision = dtype or (torch.float32 if device.type == "cpu" else "auto")
    if checkpoint.fetch_file("modules.json"):
        return load_sentence_model(checkpoint, str(device), precision)
    if checkpoint.fetch_file(ADAPTER_CONFIG):
        return _load_adapter(checkpoint, device, precision).eval()
    return _load_transformer(checkpoint, device, precision).eval()


def _load_transformer(
    checkpoint: Checkpoint, device: torch.device, precision: Any, task: str | None = None, **settings: Any
) -> Any:
    """Load a transformers model. With ``task``, an auto class name, the caller supplies the head's weights."""
    import transformers

    hub_arguments = {**checkpoint.hub_arguments, "trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(checkpoint.name, **hub_arguments, **settings)
    model_class = getattr(transformers, task or (config.architectures or ["AutoModel"])[0], transformers.AutoModel)
    # A CUDA device without an index selects all GPUs.
    use_all_gpus = device.index is None and torch.cuda.device_count() > 1
    device_arguments = {"device_map": "auto" if use_all_gpus else device} if device.type == "cuda" else {}
    module, report = model_class.from_pretrained(
        checkpoint.name, config=config, dtype=precision, output_loading_info=True, **hub_arguments, **device_arguments
    )
    body = f"{module.base_model_prefix}." if task and module.base_model is not module else ""
    if missing := [key for key in report["missing_keys"] if key.startswith(body) and not _OPTIONAL_WEIGHTS.search(key)]:
        raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {min(missing)}")
    for parent in list(module.modules()):
        for child_name, child in parent.named_children():
            # nn.GELU computes the same function in one kernel instead of eight.
            if type(child).__name__ == "NewGELUActivation":
                setattr(parent, child_name, nn.GELU("tanh"))
    return module if device_arguments else module.to(device)


def _load_adapter(checkpoint: Checkpoint, device: torch.device, precision: Any) -> nn.Module:
    """Load the PEFT adapter ``checkpoint`` on the base model that its configuration specifies."""
    peft = import_extra("peft", extra="lora", purpose="loading an adapter")
    hub_arguments: dict[str, Any] = {name: value for name, value in checkpoint.hub_arguments.items() if value}
    config, base = peft.PeftConfig.from_pretrained(checkpoint.name, **hub_arguments), checkpoint.get_base_checkpoint()
    if base is None or getattr(config, "megatron_config", None):
        raise ValueError("its adapter_config.json names code to import")
    weights = peft.load_peft_weights(checkpoint.name, device="cpu", **hub_arguments)
    head_sizes = [
        len(value) for key, value in weights.items() if re.search(r"\.(score|classifier|out_proj)\.weight$", key)
    ]
    task = _ADAPTER_TASKS.get(config.task_type or "")
    module = _load_transformer(
        base, device, precision, task, **({"num_labels": min(head_sizes)} if task and head_sizes else {})
    )
    return peft.PeftModel.from_pretrained(module, checkpoint.name, strict_adapter_check="error", **hub_arguments)


def _create_network(module: nn.Module, tokenizer: Any, checkpoints: Sequence[Checkpoint] = ()) -> Network:
    model: Any = unwrap_module(module)
    _check_not_sharded(model)
    if is_library_instance(model, "sentence_transformers", "BaseModel"):
        return create_sentence_network(model)
    if not is_library_instance(model, "transformers", "PreTrainedModel"):
        return Network(
            model, parse_preprocessors(getattr(model, "tokenizer", None) if tokenizer is None else tokenizer)
        )
    names = list_preprocessor_names(model)
    preprocessors = parse_preprocessors(tokenizer, names[0])
    if any(getattr(preprocessors, name) is None for name in names):
        candidates = [checkpoints] if checkpoints else [[checkpoint] for checkpoint in find_source_checkpoints(model)]
        preprocessors = load_preprocessors(preprocessors, names, candidates)
    if get_media_tower(model):
        return TwoTowerNetwork(model, preprocessors)
    return TransformersNetwork(model.get_encoder() if _needs_decoder_inputs(model) else model, preprocessors)


def _needs_decoder_inputs(model: Any) -> bool:
    """Whether ``model`` requires ``decoder_input_ids``. One with a task head derives them from its inputs."""
    has_task_head = model.base_model is not model and not model.can_generate()
    return model.config.is_encoder_decoder and "decoder_input_ids" in get_parameter_names(model) and not has_task_head


def _check_not_sharded(model: nn.Module) -> None:
    sharded_names = (
        name for name, weight in model.named_parameters() if is_library_instance(weight, "torch", "DTensor")
    )
    if (name := next(sharded_names, None)) or (getattr(model, "tp_size", None) or 1) > 1:
        raise InputError(
            f"model is tensor-parallel or sharded across processes{f' ({name} is a DTensor)' if name else ''}, so no"
            ' process has whole activations; load it in one process, with device_map="auto" for several GPUs'
        )
