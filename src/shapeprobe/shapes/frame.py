"""The linear map from a site to a shape's coordinates, and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shapeprobe.solvers.whitening import WhiteningBasis


@dataclass(frozen=True, eq=False)
class Frame:
    """The affine map to a shape's coordinates, ``(x − mean) @ read + offset``, and its inverse ``write``.

    ``write`` is the pseudo-inverse in whitened space: of all edits that give a change in coordinates, it has the
    smallest Mahalanobis norm. If the label has confounds, it is replaced by the edit that holds them fixed
    (``analysis/adjusted_edits.py``).
    """

    mean: Tensor
    read: Tensor  # [width, k]
    offset: Tensor  # [k]
    write: Tensor  # [k, width]

    @classmethod
    def from_whitened(cls, basis: WhiteningBasis, weights: Tensor) -> "Frame":
        """Build a frame from ``[k, rank + 1]`` weights on the whitened rows of ``basis``, intercept last."""
        slopes = weights[:, :-1]
        back = torch.linalg.pinv(slopes, rtol=1e-4).T
        return cls(basis.mean, basis.whiten @ slopes.T, weights[:, -1], back @ basis.unwhiten)

    def to_whitened(self, basis: WhiteningBasis) -> Tensor:
        slopes = (basis.unwhiten.double() @ self.read.double()).T.float()
        return torch.cat([slopes, self.offset[:, None]], 1)

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.mean).to(self.read.dtype) @ self.read + self.offset
