"""A fitted sequence probe: outlier clipping, a projection of each token, and a pooling."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.monitoring.probe.pooling import Pooling
from shapeprobe.monitoring.probe.sequences import Sequences


@dataclass(frozen=True, eq=False)
class Clip:
    """Clips a token's distance from ``centre`` to ``radius``, measured in units of each feature's ``scale``.

    A language model's first token can have a hundred times the norm of the rest. Unclipped, it would make a mean encode
    the sequence length, and would dominate every window that contains it.
    """

    centre: Tensor
    scale: Tensor
    radius: float

    @classmethod
    def fit(cls, tokens: Tensor) -> "Clip":
        centre = tokens.median(0).values
        distances = (tokens - centre).abs()
        # A sparse feature has a third quartile of zero, so its scale is bounded below.
        scale = distances.kthvalue(-(-3 * len(tokens) // 4), 0).values.maximum(1e-3 * distances.amax(0))
        scale = torch.where(scale > 1e-20, scale, scale.max().clamp_min(1))
        return cls(centre, scale, 2 * float((distances / scale).norm(dim=1).median()) + 5)

    def compute_factors(self, tokens: Tensor) -> Tensor:
        """Return the multiplier of each token's offset from ``centre``: below 1 for outliers, NaN if not finite."""
        distances = (tokens - self.centre).div_(self.scale).norm(dim=-1)
        return torch.where(distances.isfinite(), (self.radius / distances).clamp_max(1), torch.nan)

    def __call__(self, tokens: Tensor) -> Tensor:
        return (tokens - self.centre) * self.compute_factors(tokens)[..., None]


@dataclass(frozen=True, eq=False)
class SequenceScorer:
    """Scores each token as ``clip(x) · direction + offset``, and each sequence by ``pooling``."""

    clip: Clip
    direction: Tensor
    offset: float
    pooling: Pooling

    def project_tokens(self, tokens: Tensor) -> Tensor:
        # The model may run under autocast, which would round the product to half precision.
        with torch.autocast(tokens.device.type, enabled=False):
            return self.clip(tokens.float()) @ self.direction + self.offset

    def to(self, device: torch.device) -> "SequenceScorer":
        clip = replace(self.clip, centre=self.clip.centre.to(device), scale=self.clip.scale.to(device))
        return replace(self, clip=clip, direction=self.direction.to(device))

    def compute_token_values(self, sequences: Sequences) -> Tensor:
        """Return the concatenated token values of ``sequences``, ``[token_count]``."""
        if sequences.width != len(self.direction):
            raise InputError(f"the probe expects tokens of width {len(self.direction)}, not {sequences.width}")
        values = torch.cat(
            [torch.cat([self.project_tokens(x) for x in block]) for _, block in sequences.iterate_blocks()]
        )
        check_finite(values, sequences)
        return values

    def compute_scores(self, sequences: Sequences) -> Tensor:
        return self.pooling.compute_scores(self.compute_token_values(sequences), sequences.lengths)


def check_finite(values: Tensor, sequences: Sequences) -> None:
    """Raise ``InputError`` naming the first sequence with a non-finite entry in ``values``, ``[token_count]``."""
    if not (finite := values.isfinite()).all():
        row = int(torch.searchsorted(sequences.lengths.cumsum(0), finite.int().argmin(), right=True))
        raise InputError(f"sequence {sequences.rows[row]} contains NaN or inf")
