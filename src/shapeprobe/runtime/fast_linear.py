"""Routing a model's float32 matrix multiplications to the faster oneDNN CPU kernel."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shapeprobe.core.numerics import HAS_ONEDNN, apply_linear, can_use_onednn

_MIN_PARAMETER_COUNT = 1_000_000
_MAX_TRANSPOSED_BYTES = 2 << 30
# The number of multiplications that amortizes the cost of transposing a weight.
_MIN_USES_TO_TRANSPOSE = 6


class _FrozenLinear(torch.autograd.Function):
    """A linear layer with frozen weights, whose backward pass also uses the oneDNN kernel."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        # Autograd forbids in-place modification of a view that a custom Function returns.
        return apply_linear(x, weight, bias).detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return apply_linear(gradient, context.saved_tensors[0].T), None, None


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    if x.requires_grad and is_frozen and can_use_onednn(x.detach(), weight):
        return _FrozenLinear.apply(x, weight, bias)
    return apply_linear(x, weight, bias)


class _FastMatmulMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._transposed: dict[int, Tensor] = {}
        self._uses: Counter[int] = Counter()
        self._bytes = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and func is nn.functional.linear:
            return _apply_linear(*args)
        if not kwargs and func is torch.addmm and args[0].ndim == 1 and isinstance(args[2], nn.Parameter):
            # GPT-2 stores its weights transposed, as [in_features, out_features].
            bias, x, weight = args
            if can_use_onednn(x.detach(), weight.T) and not (weight.requires_grad and torch.is_grad_enabled()):
                self._uses[id(weight)] += 1
                if self._uses[id(weight)] == _MIN_USES_TO_TRANSPOSE and self._bytes < _MAX_TRANSPOSED_BYTES:
                    self._transposed[id(weight)] = weight.T.contiguous()
                    self._bytes += weight.nbytes
                return _apply_linear(x, self._transposed.get(id(weight), weight.T), bias)
        return func(*args, **(kwargs or {}))


def create_matmul_context(module: nn.Module) -> AbstractContextManager[Any]:
    """Return a context that enables oneDNN for a large CPU ``module``; reusable while its weights are unchanged."""
    weights = list(module.parameters())
    is_large = sum(weight.numel() for weight in weights) > _MIN_PARAMETER_COUNT
    return _FastMatmulMode() if HAS_ONEDNN and is_large and weights[0].is_cpu else nullcontext()
