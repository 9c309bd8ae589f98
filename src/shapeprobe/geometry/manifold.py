"""A layout embedded in a site, ``x ≈ centre + features(value) @ loadings``, with prediction and editing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from shapeprobe.core.errors import InputError, unknown

Value = Tensor | np.ndarray | float | str | Sequence[float] | Sequence[str]

_BATCH_SIZE = 1024


class ManifoldLayout(Protocol):
    """A map from label values to features: a JSON-serializable frozen dataclass that uses CPU float64."""

    #: The length of a vector value; 0 for a scalar or a class.
    @property
    def size(self) -> int: ...

    def compute_features(self, values: Tensor) -> Tensor:
        """Map ``[rows]`` or ``[rows, size]`` ``values`` to ``[rows, k]`` features."""

    def decode_values(self, evidence: Tensor, metric: Tensor) -> Tensor:
        """Return, for each row, the value whose features ``f`` maximise ``f · evidence − f · metric · f / 2``."""


def find_nearest_values(candidates: Tensor, features: Tensor, evidence: Tensor, metric: Tensor) -> Tensor:
    """Implement ``decode_values`` by exhaustive search over ``candidates``, which have ``features``."""
    cost = ((features @ metric) * features).sum(1) / 2
    return candidates[torch.cat([(part @ features.T - cost).argmax(1) for part in evidence.split(_BATCH_SIZE)])]


@dataclass(frozen=True, eq=False)
class Manifold:
    """A fitted layout. ``readout`` is ``loadings`` times the noise precision, for maximum-likelihood decoding."""

    layout: ManifoldLayout
    centre: Tensor  # [width]
    loadings: Tensor  # [k, width]
    readout: Tensor  # [k, width]
    classes: tuple[str, ...] = ()
    site: str = ""
    #: ``[k, width]``: the loadings with the label's confounds held fixed, which ``write`` then uses.
    adjusted_loadings: Tensor | None = None

    def embed_values(self, value: Value) -> Tensor:
        """Return the activations that the layout predicts at ``value``."""
        return self.centre + self._compute_features(self._parse_values(value)) @ self.loadings

    def predict(self, x: Any) -> Tensor:
        x = self._parse_activations(x).detach().to(self.centre)
        evidence = (x - self.centre).reshape(-1, x.shape[-1]) @ self.readout.T
        values = self.layout.decode_values(evidence.cpu().double(), (self.readout @ self.loadings.T).cpu().double())
        return values.reshape(x.shape[:-1] + values.shape[1:]).to(x.device)

    def write(self, x: Any, to: Value, start: Value | None = None) -> Tensor:
        x = self._parse_activations(x)
        current = self.predict(x).cpu() if start is None else self._parse_values(start)
        target_features = self._compute_features(self._parse_values(to))
        current_features = self._compute_features(current)
        loadings = self.loadings if self.adjusted_loadings is None else self.adjusted_loadings
        try:
            step = (target_features - current_features).expand(*x.shape[:-1], -1) @ loadings
        except RuntimeError:
            raise InputError(f"to and start must be one value, or one per row of x {tuple(x.shape[:-1])}") from None
        return (x + step.to(x.device)).to(x.dtype if x.is_floating_point() else step.dtype)

    def _parse_activations(self, x: Any) -> Tensor:
        if isinstance(x, Mapping):
            if self.site not in x:
                raise unknown("site", self.site, x)
            x = x[self.site]
        x = x if isinstance(x, Tensor) else torch.tensor(np.asarray(x))
        if x.shape[-1:] != self.centre.shape:
            raise InputError(f"x must have {len(self.centre)} units in its last dimension, got shape {tuple(x.shape)}")
        return x

    def _parse_values(self, value: Value) -> Tensor:
        array = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
        if self.classes and isinstance(value, Tensor):
            if not np.isin(array, range(len(self.classes))).all():
                raise InputError(f"a tensor value must contain class indices from 0 to {len(self.classes) - 1}")
        elif self.classes:
            # A number outside a tensor is interpreted as a class name.
            names = [name if isinstance(name, str) else f"{name:.12g}" for name in array.flatten().tolist()]
            if missing := set(names).difference(self.classes):
                raise unknown("class", min(missing), self.classes)
            return torch.tensor([self.classes.index(name) for name in names]).view(array.shape)
        if array.dtype.kind not in "biuf" or not np.isfinite(array).all():
            raise InputError(f"values of this geometry must be finite numbers, got {value!r}")
        if self.layout.size and array.shape[-1:] != (self.layout.size,):
            raise InputError(f"each value must have {self.layout.size} components, got shape {array.shape}")
        return torch.tensor(array)

    def _compute_features(self, values: Tensor) -> Tensor:
        batch_shape = values.shape[:-1] if self.layout.size else values.shape
        flat = values.double().reshape(-1, self.layout.size) if self.layout.size else values.double().flatten()
        return self.layout.compute_features(flat).view(*batch_shape, len(self.loadings)).to(self.loadings)
