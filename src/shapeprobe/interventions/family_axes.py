"""Editing a family of concepts, such as a board's squares, with a different member for each input."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.core.numerics import Random

_METHODS = ("add", "negate", "random")


@dataclass(frozen=True, eq=False)
class FamilyAxes:
    """The axis between two classes for each member of a family, at one site. Create it with ``FamilyAxes.fit``.

    Attributes
    ----------
    directions : Tensor
        Unit vectors, ``members × width``.
    gaps, centres : Tensor
        The distance between the two class means along each direction, and their midpoint.

    Examples
    --------
    >>> axes = sp.FamilyAxes.fit([[0.0, 5], [4, 5]], [[0], [1]], [[2.0, 0]])
    >>> axes.gaps, axes.centres
    (tensor([4.]), tensor([2.]))
    """

    directions: Tensor
    gaps: Tensor
    centres: Tensor

    @classmethod
    def fit(cls, x: Any, labels: Any, directions: Any, *, classes: tuple[int, int] = (0, 1)) -> "FamilyAxes":
        """Measure the two classes along each member's direction.

        Parameters
        ----------
        x
            A site's values, ``rows × width``. Rows may be tokens.
        labels
            Integer labels, ``rows × members``.
        directions
            ``members × width``, such as a probe's weights.
        classes
            The two label values that define the axis. Rows with other values are ignored.

        Returns
        -------
        FamilyAxes

        Examples
        --------
        >>> sp.FamilyAxes.fit([[0.0], [4], [9]], [[1], [2], [0]], [[1.0]], classes=(1, 2)).gaps
        tensor([4.])
        """
        x = torch.as_tensor(x).float()
        labels, directions = torch.as_tensor(labels).to(x.device), torch.as_tensor(directions).to(x)
        if x.ndim != 2 or directions.shape[1:] != x.shape[1:] or labels.shape != (len(x), len(directions)):
            sizes = ", ".join(str(tuple(values.shape)) for values in (x, labels, directions))
            raise InputError(
                f"x, labels and directions must be rows × width, rows × members and members × width, not {sizes}"
            )
        coordinates = x @ (directions := normalize(directions)).T
        first, second = ((coordinates * (labels == label)).sum(0) / (labels == label).sum(0) for label in classes)
        return cls(directions, second - first, (first + second) / 2)

    def edit(
        self, members: Any, to_second: Any, *, method: str = "add", strength: float = 1.0, seed: int = 0
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Create an edit for ``intervene`` that moves each input's member toward one of the two classes.

        Parameters
        ----------
        members
            For each input, the index of the member to change.
        to_second
            For each input, whether to move toward the second class.
        method
            ``add`` shifts by the gap. ``negate`` reflects the coordinate about the centre, unless it is already on the
            target side. ``random`` is the control: the shift of ``add``, in a random direction.
        strength
            A multiplier of the shift, or of the reflected distance from the centre.
        seed
            The random seed of the directions for ``method="random"``.

        Returns
        -------
        A function of a batch's activations and its row indices.

        Examples
        --------
        >>> import torch
        >>> axes, x = sp.FamilyAxes.fit([[0.0, 0], [4, 2]], [[0, 0], [1, 1]], torch.eye(2)), torch.zeros(2, 2)
        >>> sp.intervene(torch.nn.Sequential(torch.nn.Identity()), x, {"0": axes.edit([0, 1], [True, False])}).tolist()
        [[4.0, 0.0], [0.0, -2.0]]
        """
        if method not in _METHODS:
            raise unknown("method", method, _METHODS)
        members, to_second = torch.as_tensor(members).cpu(), torch.as_tensor(to_second)
        if (
            members.ndim != 1
            or members.shape != to_second.shape
            or not 0 <= members.min() <= members.max() < len(self.gaps)
        ):
            raise InputError(
                f"members must be a 1-D array of indices below {len(self.gaps)}, of the same shape as to_second;"
                f" got shapes {tuple(members.shape)} and {tuple(to_second.shape)}"
            )
        if (undefined := members[self.gaps[members].isnan().cpu()]).numel():
            raise InputError(f"member {int(undefined[0])} was not seen in both classes, so it has no axis")
        axes, signs = self.directions[members], strength * (2 * to_second.float() - 1)
        if method == "random":
            axes = normalize(Random(seed).normal(*axes.shape))
        per_input = axes, self.gaps[members], self.centres[members], signs

        def apply_edit(x: Tensor, rows: Tensor) -> Tensor:
            axis, gap, centre, sign = (values[rows].to(x.device) for values in per_input)
            offset = (x * axis).sum(1) - centre
            return x + (sign * offset.abs() - offset if method == "negate" else sign * gap)[:, None] * axis

        return apply_edit
