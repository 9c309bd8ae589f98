"""Cache keys for captures. A model whose computation cannot be hashed has no key, and is never cached.

An unloaded model is identified by its files. A loaded model may have been modified, so it is identified by its state:
every tensor and attribute of its modules and preprocessors. The state is sufficient only if all the model's code
belongs to libraries whose versions are in the key. A user-defined class or hook may depend on anything.
"""

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shapeprobe.runtime.loading.preprocessors import PreprocessorName
from shapeprobe.runtime.network import Network

#: Increment whenever an unchanged request would produce different values, to invalidate earlier captures.
KEY_VERSION = 3

_LIBRARIES = ("torch", "transformers", "tokenizers", "sentence_transformers", "peft", "accelerate")
_SCALAR_TYPES = (type(None), int, float, complex, str, bytes, Enum, Path, torch.dtype, torch.device)

_initial_states: WeakKeyDictionary[Network, str] = WeakKeyDictionary()


class _UnserializableError(Exception):
    pass


def compute_request_key(request: Mapping[str, Any]) -> str:
    """Return the cache key of ``request``, including library versions and the autocast and precision settings."""
    autocast = [
        str(torch.get_autocast_dtype(device_type))
        for device_type in ("cpu", "cuda")
        if torch.is_autocast_enabled(device_type)
    ]
    serialized = json.dumps(
        [KEY_VERSION, _get_library_versions(), autocast, _get_precision_settings(), request], sort_keys=True
    )
    return hashlib.sha256(serialized.encode()).hexdigest()[:32]


def hash_state(network: Network) -> str | None:
    """Return a hash of the modules and preprocessors of ``network``, or ``None`` if they cannot be serialized."""
    if is_patched(network):
        return None
    digest = hashlib.sha256()
    try:
        for chunk in _serialize_value(
            [network.module, *(getattr(network.preprocessors, name) for name in get_args(PreprocessorName))], {}
        ):
            digest.update(chunk)
    except (_UnserializableError, RecursionError):
        return None
    return digest.hexdigest()


def record_initial_state(network: Network) -> None:
    """Record the state hash of ``network`` immediately after loading, before the user can modify it."""
    if state := hash_state(network):
        _initial_states[network] = state


def is_initial_state(network: Network, state: str) -> bool:
    """Whether the hash ``state`` equals the one that ``record_initial_state`` stored for ``network``."""
    return _initial_states.get(network) == state


def is_patched(network: Network) -> bool:
    """Whether ``network`` runs user code: a class, a method, a monkeypatched function or a global hook."""
    if any(getattr(nn.modules.module, f"_global_forward_{cls}") for cls in ("hooks", "pre_hooks")):
        return True
    classes = {base for module in network.module.modules() for base in type(module).__mro__}
    module_names = {cls.__module__ for cls in classes}
    if not all(map(_is_installed, module_names)):
        return True
    namespaces = [
        *map(vars, classes),
        *(vars(sys.modules[module_name]) for module_name in module_names if module_name != "builtins"),
    ]
    functions = (value for namespace in namespaces for value in list(namespace.values()) if type(value) is FunctionType)
    return not all(_is_installed(_get_defining_module(function)) for function in functions)


def _get_precision_settings() -> list[str | bool]:
    """Return the global flags, such as TF32, that let kernels compute in lower precision than the tensors' dtype."""
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    flags = ("fp16_reduced_precision_reduction", "bf16_reduced_precision_reduction", "fp16_accumulation")
    return [
        *(operation.fp32_precision for operation in operations),
        *(getattr(backends.cuda.matmul, f"allow_{name}") for name in flags),
    ]


@cache
def _get_library_versions() -> dict[str, str]:
    versions = {}
    for name in ("shapeprobe", *_LIBRARIES):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _get_defining_module(function: FunctionType) -> str:
    """Return the name of the module that defines ``function``. ``functools.wraps`` overwrites ``__module__``."""
    return function.__globals__.get("__name__", "")


def _is_installed(module: str) -> bool:
    if module.partition(".")[0] in (*_LIBRARIES, *sys.stdlib_module_names):
        return True
    path_parts = Path(getattr(sys.modules.get(module), "__file__", None) or "").parts
    return "site-packages" in path_parts or "dist-packages" in path_parts


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _serialize_value(value: Any, seen: dict[int, tuple[int, Any]]) -> Iterator[bytes | memoryview]:
    """Yield bytes that uniquely identify ``value``. ``seen`` indexes visited objects, and keeps their ids valid."""
    yield f"<{type(value).__qualname__}>".encode()
    if isinstance(value, _SCALAR_TYPES):
        yield repr(value).encode()
    elif isinstance(value, list | tuple | set | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        yield str(len(value)).encode()
        for item in sorted(items, key=repr) if isinstance(value, set | frozenset) else items:
            yield from _serialize_value(item, seen)
    elif id(value) in seen:
        yield str(seen[id(value)][0]).encode()
    else:
        seen[id(value)] = len(seen), value
        yield from (
            _serialize_tensor(value) if isinstance(value, Tensor) else _serialize_value(_get_object_state(value), seen)
        )


def _serialize_tensor(tensor: Tensor) -> Iterator[bytes | memoryview]:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_quantized or tensor.is_sparse:
        raise _UnserializableError
    yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    yield tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data


def _get_object_state(value: Any) -> Any:
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType) and _is_library(_get_defining_module(value)):
        return [
            _get_defining_module(value),
            value.__qualname__,
            [cell.cell_contents for cell in value.__closure__ or ()],
        ]
    if isinstance(value, type | BuiltinFunctionType) and (_is_library(value.__module__) or value.__module__ is None):
        return [value.__module__, value.__qualname__]
    if not _is_library(type(value).__module__):
        raise _UnserializableError
    if not isinstance(value, nn.Module):
        # Objects implemented in C or Rust expose their state only through __getstate__.
        if (state := value.__getstate__()) is None and not hasattr(value, "__dict__"):
            raise _UnserializableError
        return [type(value), state]
    # A capture sets evaluation mode, model cards do not affect outputs, and hook ids differ between processes.
    attributes = {
        name: attribute for name, attribute in vars(value).items() if name not in ("training", "model_card_data")
    }
    hooks = {
        name: list(attribute.values())
        for name, attribute in attributes.items()
        if "_hooks" in name and isinstance(attribute, dict)
    }
    return [type(value), attributes | hooks]
