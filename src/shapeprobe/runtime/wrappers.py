"""Extracting a model from its training and serving wrappers."""

import inspect
from typing import Any

from torch import nn

from shapeprobe.core.errors import InputError


def is_library_instance(module: object, library: str, name: str) -> bool:
    """Whether ``module`` is an instance of the class ``name`` from ``library``, without importing ``library``."""
    return any(cls.__name__ == name and cls.__module__.partition(".")[0] == library for cls in type(module).__mro__)


def unwrap_module(module: nn.Module) -> nn.Module:
    """Return the model inside ``DataParallel``, ``torch.compile`` or PEFT wrappers. LoRA layers stay active."""
    wrapper: Any = module
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(wrapper.module)
    if is_library_instance(module, "torch", "OptimizedModule"):
        return unwrap_module(wrapper._orig_mod)
    if is_library_instance(module, "peft", "PeftModel"):
        _check_adapter(wrapper.active_peft_config)
        return unwrap_module(wrapper.get_base_model())
    if is_library_instance(module, "peft", "PeftMixedModel"):
        return unwrap_module(wrapper.base_model)
    if is_library_instance(module, "peft", "BaseTuner"):
        return unwrap_module(wrapper.model)
    return module


def _check_adapter(config: Any) -> None:
    """Raise ``InputError`` if the adapter of ``config`` depends on the PEFT wrapper's ``forward``."""
    per_call = config.peft_type in ("XLORA", "POLY") or getattr(config, "alora_invocation_tokens", None)
    if config.is_prompt_learning or per_call:
        raise InputError(
            f"this {config.peft_type.value} adapter adds tokens or is switched for each input;"
            " only adapters that change a model's layers, such as LoRA, can be read"
        )


def get_parameter_names(module: nn.Module) -> list[str]:
    """Return the parameter names of ``module.forward``."""
    return list(inspect.signature(module.forward).parameters)
