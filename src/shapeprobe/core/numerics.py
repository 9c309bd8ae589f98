"""Device selection, seeded random number generation and fast matrix products."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError, first_line

# PyTorch sends float32 products to MKL, which runs at half speed on AMD processors. The oneDNN kernel
# that torch.compile uses is equally accurate and runs at full speed on them.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
# Below this number of multiplications, the kernel's setup time exceeds the time saved.
_MIN_ONEDNN_MULTIPLICATIONS = 12_000_000
#: A product with at most this many vectors is memory-bound rather than compute-bound.
MAX_MEMORY_BOUND_VECTORS = 5


def can_use_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        HAS_ONEDNN
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.ndim == 2
        and x.shape[-1] == weight.shape[1]
        and x.numel() * len(weight) > _MIN_ONEDNN_MULTIPLICATIONS
        and x.numel() > MAX_MEMORY_BOUND_VECTORS * x.shape[-1]
        and not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad))
    )


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``x @ weight.T + bias``, using oneDNN where it is faster."""
    if can_use_onednn(x, weight):
        # For a non-contiguous weight, oneDNN selects a kernel that is a thousand times slower.
        contiguous_weight = weight if weight.T.is_contiguous() else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(
            x, contiguous_weight, None if bias is None else bias.contiguous(), "none", [], ""
        )
    return torch.nn.functional.linear(x, weight, bias)


def compute_gram(x: Tensor) -> Tensor:
    """Return the Gram matrix ``x.T @ x``."""
    if not can_use_onednn(x.T, x.T):
        return x.T @ x
    columns = x.T.contiguous()
    return apply_linear(columns, columns)


def orthonormalise_matrices(matrices: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    return left @ right


def solve_assignment(affinity: Tensor) -> Tensor:
    """Return the column index assigned to each row of the square matrix ``affinity``, maximising the total."""
    if len(affinity) == 2:
        # Solve 2 × 2 directly: importing scipy.optimize takes longer than most searches.
        first = (affinity.trace() < affinity.flip(1).trace()).long()
        return torch.stack([first, 1 - first])
    from scipy.optimize import linear_sum_assignment

    return torch.from_numpy(linear_sum_assignment(affinity.cpu().numpy(), maximize=True)[1]).to(affinity.device)


def pick_device(name: str | torch.device | None) -> torch.device:
    """Return the device ``name``; for ``None``, CUDA if available, else the CPU. No device index is added."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name!r} cannot be used: {first_line(error)}") from error
    return torch.device(name)


def select_analysis_device(name: str | torch.device | None) -> torch.device:
    """Return the device for fitting probes. MPS falls back to the CPU, since it lacks float64 and ``eigh``."""
    device = pick_device(name)
    return torch.device("cpu") if device.type == "mps" else device


@contextmanager
def use_torch_defaults() -> Iterator[None]:
    """Temporarily restore PyTorch's defaults: float32, the CPU, autograd enabled and autocast disabled.

    Fitting requires these settings. The caller's are restored on exit. Usable as a decorator.
    """
    with ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        # Setting a default device adds overhead to every operation, so set one only if necessary.
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def seeded(seed: int, *devices: torch.device) -> Iterator[None]:
    """Seed the global generators of the CPU and of ``devices``, and restore their states on exit.

    For code that accepts no generator argument. ``torch.manual_seed`` would also reseed every other GPU.
    """
    accelerators = [device for device in set(devices) if device.type not in ("cpu", "meta")]
    with torch.random.fork_rng(devices=accelerators, device_type=accelerators[0].type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        for accelerator in accelerators:
            state = torch.Generator(accelerator).manual_seed(seed).get_state()
            torch.get_device_module(accelerator).set_rng_state(state, accelerator)
        yield


class Random:
    """A seeded generator whose samples are identical on every device. It does not use the global random state."""

    def __init__(self, seed: int, device: torch.device | str = "cpu") -> None:
        self.generator = torch.Generator().manual_seed(seed)
        self._device = device

    def normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self.generator, dtype=torch.float32, device="cpu").to(self._device)

    def uniform(self, *size: int) -> Tensor:
        return torch.rand(size, generator=self.generator, dtype=torch.float32, device="cpu").to(self._device)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device="cpu").to(self._device)
