"""Simulated GPUs, for testing device placement on any machine.

Inside ``simulate_devices("cuda", 2)`` every tensor stays in CPU memory but reports its assigned device, and an
operation that PyTorch rejects on real devices raises the same type of error. Kernels, memory and speed are not
simulated.
"""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
#: These operations read only the shapes of their other arguments, or copy between devices.
_CROSS_DEVICE_OPERATIONS = {
    "copy_",
    "expand_as",
    "view_as",
    "reshape_as",
    "tensor_split",
    "new_tensor",
    "backward",
    "__set__",
}
_CROSS_DEVICE_OPERATIONS |= {"_has_compatible_shallow_copy_type", "_parse_to", "_fused_adam_", "_fused_adamw_"}
_UNSUPPORTED_ON_MPS = {"linalg_eigh", "linalg_eigvalsh"}


def _collect_tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for part in value if not isinstance(part, int | float) for tensor in _collect_tensors(part)]
    return []


def _get_storage(tensor):
    """Return the storage of ``tensor``, which views share, or the tensor itself inside ``torch.func``."""
    try:
        return tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return tensor


def _get_device(tensor):
    """Return the simulated device of ``tensor``, or ``None`` if ``torch.func`` wrapped it outside the mode."""
    storage = _get_storage(tensor)
    return getattr(storage, "fake_device", None) or (None if storage is tensor else tensor.device)


def _tag_device(result, device):
    if device is not None and device.index is not None:
        for tensor in _collect_tensors(result):
            if tensor.dtype is torch.float64 and device.type == "mps":
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
            _get_storage(tensor).fake_device = device
    return result


class _FakeDeviceMode(TorchFunctionMode):
    def __init__(self, kind, count):
        super().__init__()
        self.kind, self.count = kind, count
        #: Every simulated device that has run an operation.
        self.used = set()

    def _parse_device(self, name):
        device = torch.device(self.kind, name) if isinstance(name, int) else torch.device(name)
        if device.type in ("cpu", "meta"):
            return torch.device(device.type)
        if device.type != self.kind or (device.index or 0) >= self.count:
            raise RuntimeError(f"invalid device {device}")
        return torch.device(device.type, device.index or 0)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        if name == "__get__":
            return self._get_attribute(func, args[0])
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move_tensor(name, *args, **kwargs)
        if name in ("numpy", "__array__") and _get_device(args[0]) not in (None, CPU):
            raise TypeError(f"can't convert {_get_device(args[0])} device type tensor to numpy")
        if kwargs.get("device") is not None and name != "_parse_to":
            return self._create_tensor(func, args, kwargs)
        device = self._get_common_device(name, args, kwargs)
        if device is not None and device.index is not None:
            self.used.add(device)
            self._check_generator(kwargs)
            if device.type == "mps" and name in _UNSUPPORTED_ON_MPS:
                raise NotImplementedError(f"{name} is not implemented for the MPS device")
        result = func(*args, **kwargs)
        if name == "grad":
            inputs = _collect_tensors(args[1])
            return tuple(
                _tag_device(gradient, _get_device(tensor)) for gradient, tensor in zip(result, inputs, strict=True)
            )
        return result if args and result is args[0] else _tag_device(result, device)

    def _get_attribute(self, getter, tensor):
        name, device = getter.__self__.__name__, _get_device(tensor) or CPU
        if name == "device":
            return device
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{device.type}"
        return _tag_device(getter(tensor), device) if name == "grad" else getter(tensor)

    def _move_tensor(self, name, tensor, *args, **kwargs):
        arguments = [*args, *kwargs.values()]
        other = next((value for value in arguments if isinstance(value, Tensor)), None)
        dtype = other.dtype if other is not None else next((v for v in arguments if isinstance(v, torch.dtype)), None)
        device_name = next((v for v in arguments if isinstance(v, str | torch.device) or type(v) is int), None)
        source = _get_device(tensor)
        if other is not None:
            destination = _get_device(other)
        elif device_name is not None or name != "to":
            destination = self._parse_device(name if device_name is None else device_name)
        else:
            destination = source
        settings = {"copy": kwargs.get("copy", False) or destination != source}
        settings["memory_format"] = kwargs.get("memory_format", torch.preserve_format)
        real = destination if destination and destination.type == "meta" else CPU
        return _tag_device(tensor.to(real, dtype or tensor.dtype, **settings), destination)

    def _create_tensor(self, func, args, kwargs):
        device = self._parse_device(kwargs["device"])
        if device.type == self.kind:
            kwargs["device"] = CPU
            self._check_generator(kwargs)
        result = func(*args, **kwargs)
        if func.__name__ in ("as_tensor", "asarray") and not (
            isinstance(args[0], Tensor) and _get_device(args[0]) == device
        ):
            result = result.clone()
        return _tag_device(result, device)

    def _check_generator(self, kwargs):
        if kwargs.get("generator") is not None and not isinstance(kwargs["generator"], _FakeGenerator):
            raise RuntimeError(f"Expected a '{self.kind}' device type for generator but found 'cpu'")

    def _get_common_device(self, name, args, kwargs):
        tensors = _collect_tensors([*args, *kwargs.values()])
        if not tensors or (name == "tensor" and not isinstance(args[0], Tensor)):
            return None
        if name in _CROSS_DEVICE_OPERATIONS or name == "grad":
            return _get_device(tensors[0])
        checked = tensors
        if name in ("__getitem__", "__setitem__"):
            # Indices may stay on the CPU. A value is copied across only into a plain slice.
            indices = [index for index in _collect_tensors(args[1]) if index.ndim]
            values = [value for value in args[2:] if isinstance(value, Tensor) and indices]
            checked = [*(index for index in indices if _get_device(index) != CPU), *values]
        # A CPU scalar is compatible with any device.
        devices = {_get_device(tensor) for tensor in checked if tensor.ndim or _get_device(tensor) != CPU} - {None}
        if checked is not tensors:
            devices = (devices | {_get_device(args[0])}) - {None}
        if len(devices) > 1:
            raise RuntimeError(f"{name} expected all tensors to be on the same device, but found {devices}")
        return next(iter(devices), None)


class _FakeGenerator(torch.Generator):
    """The random generator of a simulated device."""


@contextmanager
def simulate_devices(kind="cuda", count=1):
    """Simulate ``count`` devices of type ``kind``. On exit, assert that their generator states are unchanged."""
    module, generator = getattr(torch, kind), torch.Generator
    states = dict.fromkeys(range(count), "the user's")

    def get_index(device):
        return device if isinstance(device, int) else torch.device(device).index or 0

    def create_stub(value, fallback):
        # Other libraries get the real value, since they would then query the driver.
        return lambda: value if sys._getframe(1).f_globals["__name__"].startswith("shapeprobe") else fallback

    class Generator(generator):
        def __new__(cls, device="cpu"):
            return generator() if torch.device(device) == CPU else _FakeGenerator()

    with (
        patch.multiple(
            module,
            is_available=create_stub(True, False),
            device_count=create_stub(count, 0),
            get_rng_state=lambda device=0: states[get_index(device)],
            set_rng_state=lambda state, device=0: states.update({get_index(device): state}),
        ),
        patch.object(
            module,
            "manual_seed_all" if kind == "cuda" else "manual_seed",
            lambda seed: states.update(dict.fromkeys(states, seed)),
        ),
        patch("torch.Generator", Generator),
        patch("torch.Event"),
        _FakeDeviceMode(kind, count) as placement,
    ):
        yield placement
    assert all(isinstance(state, str) for state in states.values()), "a device's generator was reseeded"
