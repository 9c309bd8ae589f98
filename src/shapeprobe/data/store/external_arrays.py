"""Converting arrays from other tools: caches of TransformerLens and nnsight, hidden states, or 3-D arrays."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError, format_names, unknown

_POOLING_METHODS = ("last", "mean", "first", "tokens")


def _unwrap_output(value: Any) -> Any:
    """Return the array in ``value``, which may be an nnsight ``output`` wrapper or a block's output tuple."""
    value = getattr(value, "output", value)
    if isinstance(value, tuple) and value and hasattr(value[0], "shape"):
        value = value[0]
    return np.asarray(value) if isinstance(value, list) else value


def _expand_layers(arrays: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Expand each transformers ``hidden_states`` in ``arrays`` to one site for each layer; also return those sites."""
    expanded, layer_sites = {}, []
    for name, value in arrays.items():
        if name.endswith("attentions") and isinstance(value, tuple):
            continue
        if not _is_layer_sequence(name, value):
            expanded[name] = _unwrap_output(value)
            continue
        prefix = (
            "" if len(arrays) == 1 else name.removesuffix("hidden_states") if "hidden_states" in name else f"{name}."
        )
        for index, layer in enumerate(value):
            if len(getattr(layer, "shape", ())) not in (2, 3):
                actual = f"has shape {tuple(layer.shape)}" if hasattr(layer, "shape") else "is not an array"
                raise InputError(
                    f"{name}[{index}] {actual}; each layer must be sequences × positions × width, or rows × width"
                )
            layer_sites.append(f"{prefix}layer{index}")
            expanded[layer_sites[-1]] = layer
    return expanded, layer_sites


def _is_layer_sequence(name: str, value: Any) -> bool:
    """Return whether ``value`` has one array for each layer, unlike a module's output tuple or a list of rows."""
    if not isinstance(value, tuple | list) or not value:
        return False
    axis_counts = {len(getattr(entry, "shape", ())) for entry in value}
    if isinstance(value, list):
        return min(axis_counts) > 2
    if name.endswith("hidden_states") or all(isinstance(entry, tuple) for entry in value):
        return "key_values" not in name
    # A block may return its output with its residual, which has the same shape.
    return len(axis_counts) == 1 and min(axis_counts) > 1 and (name == "activations" or len(value) > 2)


def _is_likely_padded(x: torch.Tensor) -> bool:
    """Return whether any sequence in ``x`` starts or ends with two identical vectors."""
    return bool(((x[:, -1] == x[:, -2]).all(1) | (x[:, 0] == x[:, 1]).all(1)).any())


def convert_to_rows(
    arrays: Mapping[str, Any], pool: str | None, mask: Any
) -> tuple[Mapping[str, torch.Tensor | NDArray[Any]], NDArray[np.int32] | None]:
    """Convert ``arrays`` to ``rows × width`` by ``pool`` and ``mask``; also return the token index, if any."""
    if pool not in (None, *_POOLING_METHODS):
        raise unknown("pooling", pool, _POOLING_METHODS)
    arrays, layer_sites = _expand_layers({str(site): value for site, value in arrays.items()})
    saved_mask = arrays.pop("attention_mask", None)
    mask = saved_mask if mask is None else mask
    grids = Counter(tuple(a.shape[:2]) for a in arrays.values() if len(getattr(a, "shape", ())) == 3)
    if not grids:
        if invalid_sites := [site for site, array in arrays.items() if not hasattr(array, "shape")]:
            raise InputError(f"site {invalid_sites[0]} is a {type(arrays[invalid_sites[0]]).__name__}, not an array")
        return arrays, None
    layer_grids = {tuple(arrays[site].shape[:2]) for site in layer_sites if len(arrays[site].shape) == 3}
    if len(layer_grids) > 1:
        # The stages of a model may differ in their number of positions.
        if pool in (None, "tokens") or mask is not True:
            shapes = format_names(f"{count} × {length}" for count, length in sorted(layer_grids))
            raise InputError(
                f"the layers differ in sequences × positions ({shapes}); open them separately, or pool them with"
                " pool= and mask=True"
            )
        return {site: convert_to_rows({site: arrays[site]}, pool, mask)[0][site] for site in layer_sites}, None
    grid = next(iter(layer_grids), grids.most_common(1)[0][0])
    # A cache also holds attention patterns and layer-norm scales, which are not one vector for each token.
    sequences = {
        site: torch.as_tensor(array).detach().cpu().flatten(2)
        for site, array in arrays.items()
        if tuple(getattr(array, "shape", ())[:2]) == grid
        and len(array.shape) > 2
        and not site.endswith(("hook_pattern", "hook_attn_scores", "hook_scale"))
    }
    pooled = {
        site: a
        for site, a in arrays.items()
        if len(getattr(a, "shape", ())) == 2 and a.shape[0] == grid[0] and a.shape != grid
    }
    if (
        mask is None
        and grid[1] > 1
        and (pool not in (None, "tokens") or any(map(_is_likely_padded, sequences.values())))
    ):
        raise InputError(
            f"these {grid[0]:,} sequences of {grid[1]:,} positions may hold padding; give their mask, as mask= or as an"
            " array named attention_mask, or say that there is no padding with mask=True or --unpadded"
        )
    is_token = (
        torch.ones(grid, dtype=torch.bool) if mask is None or mask is True else torch.as_tensor(mask).cpu().bool()
    )
    if is_token.shape != grid or not is_token.any(1).all():
        raise InputError(
            f"the mask must be {grid[0]} × {grid[1]} with a non-padding position in every row;"
            f" its shape is {tuple(is_token.shape)}"
        )
    if pool in (None, "tokens"):
        tokens = np.full((int(is_token.sum()), 5), -1, np.int32)
        tokens[:, 0], tokens[:, 1] = is_token.nonzero()[:, 0], (is_token.cumsum(1) - 1)[is_token]
        return {site: x[is_token] for site, x in sequences.items()}, tokens
    token_counts = is_token.cumsum(1)
    is_pooled = (
        is_token if pool == "mean" else is_token & (token_counts == (1 if pool == "first" else token_counts[:, -1:]))
    )
    weights = is_pooled[..., None]
    return {
        site: torch.where(weights, x.float(), 0).sum(1) / weights.sum(1) for site, x in sequences.items()
    } | pooled, None
