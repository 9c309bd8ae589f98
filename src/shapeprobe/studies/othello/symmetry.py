"""Weight tying across the board's eight symmetries, which makes the model equivariant to rotation and reflection.

An axis of a weight is described by an ``[8, length]`` array: the permutation of its indices under each symmetry.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.utils import parametrize

from shapeprobe.studies.othello.gpt import CONTEXT_LENGTH, TOKEN_SQUARES, OthelloGPT

AxisPermutations = NDArray[np.intp]

_BOARD = np.arange(64).reshape(8, 8)
#: The first four symmetries preserve the two diagonals, and the last four exchange them.
SQUARE_AXIS: AxisPermutations = np.stack(
    [np.rot90(_BOARD, turns).flat[order.flatten()] for turns in (0, 2, 1, 3) for order in (_BOARD, _BOARD.T)]
)
MOVE_AXIS: AxisPermutations = TOKEN_SQUARES.searchsorted(SQUARE_AXIS[:, TOKEN_SQUARES])
TOKEN_AXIS: AxisPermutations = np.pad(MOVE_AXIS + 1, ((0, 0), (1, 0)))
_PRODUCTS = (SQUARE_AXIS[:, SQUARE_AXIS, None] == SQUARE_AXIS.T).all(2).argmax(-1)


def build_unit_axis(length: int) -> AxisPermutations:
    """Return the permutations of ``length`` hidden units, which form groups of eight, one unit per symmetry."""
    return (np.arange(0, length, 8)[:, None] + _PRODUCTS[:, None]).reshape(8, length)


def _build_head_axis(length: int, head_width: int) -> AxisPermutations:
    """Return the permutations of attention units. Heads form pairs, which are exchanged when the diagonals are."""
    order = np.arange(length).reshape(-1, head_width // 4, 2, 4).swapaxes(1, 2).flatten()
    return order.argsort()[build_unit_axis(length)[:, order]]


class _WeightTying(nn.Module):
    """A parametrisation that shares one free parameter across each orbit of entries under the symmetries."""

    orbit_indices: Tensor

    def __init__(self, orbits: NDArray[np.intp], free_shape: tuple[int, ...]) -> None:
        super().__init__()
        _, self.free_indices, orbit_indices = np.unique(orbits, return_index=True, return_inverse=True)
        self.shape, self.free_shape = orbits.shape, free_shape
        self.register_buffer("orbit_indices", torch.from_numpy(orbit_indices.flatten()), persistent=False)

    def forward(self, free: Tensor) -> Tensor:
        return free.flatten().index_select(0, self.orbit_indices).view(self.shape)

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight.flatten()[self.free_indices.tolist()].view(self.free_shape)


def tie_layer(layer: nn.Module, rows: AxisPermutations, columns: AxisPermutations | None = None) -> None:
    """Tie ``layer`` along ``rows`` and the unit axis ``columns``. The free weights remain a matrix, as SOAP needs."""
    vector = _WeightTying(rows.min(0), (-1,))
    weight = vector
    if columns is not None:
        weight = _WeightTying((columns[:, None] * rows.shape[1] + rows[:, :, None]).min(0), (-1, rows.shape[1]))
    parametrize.register_parametrization(layer, "weight", weight)
    if hasattr(layer, "bias"):
        parametrize.register_parametrization(layer, "bias", vector)


def tie_gpt(model: OthelloGPT) -> None:
    size = model.size
    stream, hidden = build_unit_axis(size.width), build_unit_axis(size.hidden)
    heads, qkv = (_build_head_axis(parts * size.width, size.width // size.heads) for parts in (1, 3))
    tie_layer(model.embedding, TOKEN_AXIS, stream)
    tie_layer(model.position, np.tile(np.arange(CONTEXT_LENGTH), (8, 1)), stream)
    tie_layer(model.norm, stream)
    tie_layer(model.unembedding, TOKEN_AXIS, stream)
    block_axes = {
        "attention_norm": (stream,),
        "qkv": (qkv, stream),
        "attention_out": (stream, heads),
        "mlp_norm": (stream,),
        "mlp_in": (hidden, stream),
        "mlp_out": (stream, hidden),
    }
    for block in model.blocks:
        for name, axes in block_axes.items():
            tie_layer(block.get_submodule(name), *axes)


def untie_weights(model: nn.Module) -> None:
    """Remove the parametrisations from ``model`` in place, without changing its outputs."""
    for layer in list(model.modules()):
        for name in list(getattr(layer, "parametrizations", ())):
            parametrize.remove_parametrizations(layer, name)
