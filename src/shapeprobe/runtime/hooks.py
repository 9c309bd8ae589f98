"""Temporary hooks that read and edit a module's activations, and restore the module's state on exit."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shapeprobe.core.errors import InputError


@dataclass(frozen=True)
class HookPoint:
    """The location of a site's tensor in the model, and the layout of its axes."""

    path: str
    before: bool = False  # the module's input, not its output
    call: int = 0
    key: str | None = None  # the entry of a dict output; by default its first float tensor
    units: tuple[int, int] | None = None
    batch_axis: int = 0
    channels_first: bool = False
    scale: float = 1.0  # the factor that the model applies to the tensor before using it
    #: The batch and token axes of a tensor with several vectors per token, such as one for each attention head.
    folded: tuple[int, int] | None = None

    def to_site_layout(self, tensor: Tensor) -> Tensor:
        """Return ``tensor`` as hook actions receive it: scaled, with each token's vectors concatenated."""
        if self.folded:
            tensor = tensor.movedim(self.folded, (0, 1)).flatten(2)
        return tensor if self.scale == 1 else tensor * self.scale

    def to_module_layout(self, changed: Tensor, original: Tensor) -> Tensor:
        """Invert ``to_site_layout``: return ``changed`` in the shape and scale of ``original``."""
        if self.folded:
            changed = changed.reshape(original.movedim(self.folded, (0, 1)).shape).movedim((0, 1), self.folded)
        return changed if self.scale == 1 else changed / self.scale

    def view_as_grid(self, tensor: Tensor, rows: int) -> Tensor:
        """Return ``tensor`` as ``[rows, positions, units]``; a view if ``tensor`` is contiguous."""
        tensor = tensor.movedim(self.batch_axis, 0)
        if self.channels_first:
            tensor = tensor.flatten(2).mT
        elif tensor.ndim != 3 or len(tensor) != rows:
            tensor = tensor.reshape(rows, -1, tensor.shape[-1] if tensor.ndim > 1 else 1)
        return tensor if self.units is None else tensor[..., self.units[0] : self.units[1]]


class StopForward(BaseException):
    """Raised by a hook to end the forward pass. A ``BaseException``, so that a model's handlers do not catch it."""


def _list_entries(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, tuple | list) else []


def find_float_tensor(value: Any, key: str | None = None) -> Tensor | None:
    """Return the first floating-point tensor in the nested ``value``, or in its entry ``key``, or ``None``."""
    if isinstance(value, Tensor):
        return value if value.is_floating_point() else None
    tensors = (find_float_tensor(entry) for name, entry in _list_entries(value) if key in (None, name))
    return next((tensor for tensor in tensors if tensor is not None), None)


def count_tensors(value: Any) -> int:
    """Return the number of tensors in ``value``, a module's nested inputs or outputs."""
    return 1 if isinstance(value, Tensor) else sum(count_tensors(entry) for _, entry in _list_entries(value))


def replace_tensor(value: Any, old: Tensor, new: Tensor) -> Any:
    """Return the nested ``value`` with the tensor ``old`` replaced by ``new``, copying containers as needed."""
    if value is old:
        return new
    for name, entry in _list_entries(value):
        if (replacement := replace_tensor(entry, old, new)) is entry:
            continue
        if isinstance(value, tuple):
            items = (*value[:name], replacement, *value[name + 1 :])
            return value._make(items) if hasattr(value, "_make") else items
        value = copy(value)
        value[name] = replacement
    return value


HookAction = Callable[[Tensor], Tensor | None]


@contextmanager
def install_hooks(root: nn.Module, actions: Sequence[tuple[HookPoint, HookAction]]) -> Iterator[None]:
    """Call each of ``actions``, in order, on its hook point's tensor. A returned tensor replaces the original.

    Raises ``InputError`` if an edit produces NaN or inf, at its site or downstream.
    """
    calls: Counter[tuple[str, bool]] = Counter()
    grouped: dict[tuple[str, bool], list[tuple[HookPoint, HookAction]]] = {}
    for hook_point, action in actions:
        grouped.setdefault((hook_point.path, hook_point.before), []).append((hook_point, action))
    edited: list[Tensor] = []

    def apply_actions(hook_key: tuple[str, bool], value: Any) -> Any:
        for hook_point, action in grouped[hook_key]:
            if hook_point.call == calls[hook_key]:
                if (tensor := find_float_tensor(value, hook_point.key)) is None:
                    raise InputError(f"{hook_point.path or 'the model'} gave no floating-point tensor for this input")
                check_finite(tensor)
                if (changed := action(hook_point.to_site_layout(tensor))) is not None:
                    edited[:] = [hook_point.to_module_layout(changed, tensor)]
                    check_finite(edited[0])
                    value = replace_tensor(value, tensor, edited[0])
        calls[hook_key] += 1
        return value

    def check_finite(tensor: Tensor | None) -> None:
        # NaN also fails the comparison. −inf is allowed, since models use it to exclude a class.
        if edited and tensor is not None and tensor.numel() and not tensor.max().item() < torch.inf:
            precision = str(edited[0].dtype).removeprefix("torch.")
            dtype_hint = ", or load the model with dtype float32" if edited[0].dtype == torch.float16 else ""
            raise InputError(
                f"the edit makes the model's {precision} values NaN or inf; reduce its magnitude{dtype_hint}"
            )

    def on_input(hook_key: tuple[str, bool], module: nn.Module, args: Any, kwargs: Any) -> Any:
        return apply_actions(hook_key, (args, kwargs))

    def on_output(hook_key: tuple[str, bool], module: nn.Module, args: Any, output: Any) -> Any:
        return apply_actions(hook_key, output)

    with ExitStack() as stack:
        stack.enter_context(root.register_forward_pre_hook(lambda *_: calls.clear()))
        for hook_key in grouped:
            module = root.get_submodule(hook_key[0])
            if hook_key[1]:
                stack.enter_context(module.register_forward_pre_hook(partial(on_input, hook_key), with_kwargs=True))
            else:
                stack.enter_context(module.register_forward_hook(partial(on_output, hook_key)))
        stack.enter_context(
            root.register_forward_hook(lambda module, args, output: check_finite(find_float_tensor(output)))
        )
        yield


@contextmanager
def patch_forward(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Temporarily replace each module's ``forward`` with its function in ``forwards``. Hooks still run."""
    originals = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, original in originals.items():
            vars(module).pop("forward", None)
            if original is not None:
                vars(module)["forward"] = original


def _disable_compilation() -> AbstractContextManager[Any]:
    """Return a context that forces eager execution, since compiled modules ignore hooks added after tracing."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def freeze_module(root: nn.Module) -> Iterator[None]:
    """Put ``root`` in evaluation mode with gradients disabled, and restore every flag on exit."""
    training = [module for module in root.modules() if module.training]
    trainable = [parameter for parameter in root.parameters() if parameter.requires_grad]
    try:
        for module in training:
            module.training = False
        for parameter in trainable:
            parameter.requires_grad_(False)
        with torch.no_grad(), _disable_compilation():
            yield
    finally:
        for module in training:
            module.training = True
        for parameter in trainable:
            parameter.requires_grad_(True)
