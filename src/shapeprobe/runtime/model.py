"""The public ``Model`` class: a lazily loaded network with an optional head."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.core.files.local_paths import strip_directories
from shapeprobe.core.numerics import pick_device, use_torch_defaults
from shapeprobe.runtime.identity import (
    compute_module_identity,
    describe_adapters,
    get_pretrained_identity,
    read_architectures,
)
from shapeprobe.runtime.loading.head import HeadSource, load_head
from shapeprobe.runtime.loading.load_network import (
    check_source,
    is_callable_name,
    load_network,
    load_pretrained_tokenizer,
)
from shapeprobe.runtime.loading.sculpted import InputSpec, is_sculpted, load_sculpted
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.wrappers import is_library_instance, unwrap_module

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}


@dataclass(eq=False)
class Model:
    """A lazily loaded model, returned by ``load`` and accepted by every function that runs one.

    ``body.module`` is the ``nn.Module``.

    Attributes
    ----------
    source
        The Hub name, directory or module that the network is loaded from.
    head, tokenizer
        The network that runs on the model's output, and the tokenizer, if they were given.
    device, device_is_named
        The device, and whether the user specified it. If not, a remote worker may select a different one.
    name
        The name in reports: a Hub name, a class name, or the last component of a local path.
    output_names
        The names of the output columns, where the model records them.
    expects
        How a sculpted model's encoder was pooled, or which columns it reads.
    dtype
        The requested floating-point type, if any.
    location
        The name or path that was given, if any. Unlike ``name``, it is never saved with results.

    Examples
    --------
    >>> import torch
    >>> model = sp.load(torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.ReLU()))
    >>> model.name, model.has_own_outputs
    ('Sequential', True)
    """

    source: str | nn.Module
    head: Network | None
    tokenizer: Any
    device: torch.device
    name: str
    output_names: list[str] | None = None
    expects: InputSpec | None = None
    dtype: torch.dtype | None = None
    device_is_named: bool = False
    location: str | None = field(default=None, repr=False)
    #: The identity of the checkpoint when ``body`` was loaded. Its files may have changed since.
    _loaded_from: dict[str, str] | None = field(default=None, init=False, repr=False)

    @cached_property
    def body(self) -> Network:
        network = load_network(self.source, self.tokenizer, self.device, self.dtype)
        # Computed after loading, which may download a newer revision.
        self._loaded_from = get_pretrained_identity(str(self.source)) if self.is_pretrained else None
        return network

    def load_tokenizer(self) -> Any:
        """The tokenizer that the network runs with. The weights of a pretrained model are not loaded.

        Returns
        -------
        tokenizer or None

        Examples
        --------
        >>> model.load_tokenizer() is None
        True
        """
        if self.is_pretrained and not self.is_loaded:
            return load_pretrained_tokenizer(str(self.source))
        return self.body.tokenizer

    @property
    def is_loaded(self) -> bool:
        return "body" in vars(self)

    @property
    def is_pretrained(self) -> bool:
        return isinstance(self.source, str) and not is_callable_name(self.source) and self.tokenizer is None

    @property
    def has_own_outputs(self) -> bool:
        """Whether the model may predict labels: true for a head, classifier or user's module, false for an encoder."""
        if self.head is not None:
            return True
        if self.is_pretrained and (architectures := read_architectures(str(self.source))) is not None:
            return any(name.endswith("Classification") for name in architectures)
        module = self.body.module
        is_classifier = type(module).__name__.endswith("Classification")
        return (
            type(self.body) is Network
            or is_classifier
            or is_library_instance(module, "sentence_transformers", "CrossEncoder")
        )

    def identity(self, *, load: bool) -> dict[str, str] | None:
        """Return the hashes or Hub revision that identify the weights, for caches and saved readers.

        Parameters
        ----------
        load
            Whether the network may be loaded and its weights hashed.

        Returns
        -------
        dict or None
            ``None`` if ``load`` is false and the identity can be computed only from the weights.

        Examples
        --------
        >>> model.identity(load=False) is None, model.identity(load=True) is None
        (True, False)
        """
        if not load and not self.is_loaded:
            return get_pretrained_identity(str(self.source)) if self.is_pretrained else None
        network = self.body
        if self._loaded_from:
            return self._loaded_from | describe_adapters(network.module)
        return compute_module_identity(network) if load else None


ModelSource = Model | str | Path | nn.Module


def load(
    model: ModelSource,
    *,
    head: HeadSource | None = None,
    activation: str = "relu",
    tokenizer: Any = None,
    device: str | None = None,
    dtype: str | torch.dtype | None = None,
) -> Model:
    """Create a reusable ``Model``, whose weights are loaded once, on first use.

    Parameters
    ----------
    model
        A Hub name (``org/name``, with ``/subfolder`` and ``@revision`` if needed), a directory, a LoRA adapter, a
        sculpted model, ``"module:callable"`` or any ``nn.Module``. A module stays on its device.
    head
        A network on top of the model's output: a module, or the state dict of a plain MLP or its file.
    activation
        The activation function of a head given as a state dict.
    tokenizer
        A tokenizer, image processor, audio feature extractor, or a processor that has several of these. By default
        those saved with the model.
    device
        By default the CUDA GPUs, if there are any. ``"cuda:1"`` uses only that GPU.
    dtype
        ``float32``, ``bfloat16``, ``float16`` or ``float64``. By default float32 on a CPU, and elsewhere the
        checkpoint's dtype.

    Returns
    -------
    Model

    Examples
    --------
    >>> gpt2 = sp.load("openai-community/gpt2", dtype="bfloat16")
    >>> gpt2.is_loaded
    False
    """
    precision = None if dtype is None else _DTYPES.get(str(dtype).removeprefix("torch."))
    if dtype is not None and precision is None:
        raise unknown("dtype", dtype, _DTYPES)
    if not isinstance(model, Model):
        location = str(model) if isinstance(model, str | Path) else None
        model = _create_model(model, head, activation, tokenizer, pick_device(device))
        model = replace(model, dtype=precision, device_is_named=device is not None, location=location)
    if precision and (precision != model.dtype or not isinstance(model.source, str)) and precision != model.body.dtype:
        raise InputError(f"{model.name} is already loaded as {model.body.dtype}; convert it yourself, or give its name")
    return model


@use_torch_defaults()
def _create_model(
    model: object, head: HeadSource | None, activation: str, tokenizer: Any, device: torch.device
) -> Model:
    if not isinstance(model, str | Path | nn.Module):
        raise InputError(f"model must be a Hub name, a directory or an nn.Module, not {type(model).__name__}")
    source = (
        unwrap_module(model) if isinstance(model, nn.Module) else model if isinstance(model, str) else model.as_posix()
    )
    name = strip_directories(source) if isinstance(source, str) else type(source).__name__
    if isinstance(source, str):
        check_source(source)
        if is_sculpted(Path(source)):
            if head is not None:
                raise InputError(f"{source} is a sculpted model and has its own head")
            return _create_sculpted_model(source, tokenizer, device)
    if isinstance(head, str | Path) and is_sculpted(Path(head)):
        head_module, config = load_sculpted(Path(head))
        return Model(
            source, Network(head_module.to(device)), tokenizer, device, name, config["outputs"], config["expects"]
        )
    if head is None or isinstance(head, nn.Module):
        return Model(source, None if head is None else Network(unwrap_module(head)), tokenizer, device, name)
    return Model(source, Network(load_head(head, activation).to(device)), tokenizer, device, name)


def _create_sculpted_model(directory: str, tokenizer: Any, device: torch.device) -> Model:
    head, config = load_sculpted(Path(directory))
    encoder, metadata = config["encoder"], (strip_directories(directory), config["outputs"], config["expects"])
    if encoder is None:
        return Model(head.to(device), None, None, device, *metadata)
    # A configuration file must never cause code to be imported.
    if config["encoder_is_code"] or is_callable_name(encoder):
        raise InputError(
            f"{directory} needs your encoder module ({encoder}); pass that as --model and this directory as --head"
        )
    return Model(encoder, Network(head.to(device)), tokenizer, device, *metadata)
