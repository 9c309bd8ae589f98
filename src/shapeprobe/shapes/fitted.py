"""A shape with its fitted frame and parameters: a reader of one concept that can also write it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.shapes.frame import Frame
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.target import Target

# Shape and FittedShape refer to each other in their annotations.
if TYPE_CHECKING:
    from shapeprobe.shapes.base import Shape

Params = dict[str, Tensor]


def solve_newton(
    compute_level: Callable[[Tensor], Tensor],
    coordinates: Tensor,
    goal: Tensor,
    fitted: "FittedShape",
    *,
    exact: bool,
) -> Tensor:
    """Move each row by Newton steps until ``compute_level`` is at least ``goal``, or with ``exact`` equal to it."""
    max_step = 2 * fitted.spread.norm()
    projection = fitted._reachable_projection * fitted.shape.movable(fitted)
    for _ in range(30):
        with torch.enable_grad():
            point = coordinates.detach().clone().requires_grad_()
            level = compute_level(point)
            gradient = torch.autograd.grad(level.sum(), point)[0] @ projection
        residual = goal - level.detach()
        residual = residual if exact else residual.clamp_min(0)
        if not len(residual) or residual.abs().max() < 8000 * torch.finfo(residual.dtype).eps:
            break
        gradient_norm = gradient.norm(dim=-1).clamp_min(1e-12)
        coordinates = (
            coordinates + gradient * ((residual / gradient_norm).clamp(-max_step, max_step) / gradient_norm)[:, None]
        )
    return coordinates


@dataclass(frozen=True, eq=False)
class FittedShape:
    """A reader and writer of one concept. Methods take activations of any leading shape.

    Examples
    --------
    >>> fitted = sp.direction([[2.0, 0.0]], [[0.0, 0.0]])
    >>> fitted.direction.tolist()
    [2.0, 0.0]
    """

    shape: "Shape"
    frame: Frame
    params: Params
    form: Target  # the concept, with no rows
    typical: Tensor  # each class's median margin
    spread: Tensor  # each coordinate's standard deviation
    #: The variables that were held fixed when ``frame.write`` was estimated.
    held_fixed: tuple[str, ...] = field(default=(), kw_only=True)

    @classmethod
    def of(cls, shape: "Shape", problem: Problem, weights: Tensor, params: Params) -> "FittedShape":
        """Build the return value of a shape's ``fit`` from its fitted weights and parameters.

        Parameters
        ----------
        shape, problem
            The shape, and the argument of its ``fit``.
        weights
            ``[k, rank + 1]``: each coordinate's weights on the whitened rows, and its offset.
        params
            The other parameters of the shape's ``logits``.

        Returns
        -------
        FittedShape

        Examples
        --------
        >>> def fit(self, problem):
        ...     weights = problem.sample.train.z.new_ones(1, problem.sample.train.z.shape[1] + 1)
        ...     return sp.shapes.FittedShape.of(self, problem, weights, {})
        """
        stride = -(-len(problem.target) // 4000)
        target = problem.target[::stride]
        coordinates = problem.sample.train.z[::stride] @ weights[:, :-1].T + weights[:, -1]
        levels = target.compute_margins(shape.logits(coordinates, params, target), target.values)
        members = [target.known & (target.values == k) for k in range(len(target.classes))]
        typical = levels.new_tensor([float(levels[rows].median()) for rows in members]).nan_to_num(1).clamp_min(0.1)
        frame = Frame.from_whitened(problem.sample.basis, weights)
        return cls(shape, frame, params, target[:0], typical, coordinates.std(0))

    @property
    def dims(self) -> int:
        return min(self.shape.count_dims(self), len(self.frame.mean))

    @cached_property
    def _reachable_projection(self) -> Tensor:
        """The projection onto achievable coordinate changes: not the identity if coordinates outnumber dimensions."""
        response = self.frame.write @ self.frame.read
        return torch.linalg.pinv(response, rtol=1e-3) @ response if self.held_fixed else response

    @property
    def direction(self) -> Tensor:
        """For a linear binary concept, the vector from the median margin of the first class to that of the second.

        For a number, the vector that adds one standard deviation. It leaves the variables in ``held_fixed`` unchanged.
        """
        self._require_direction()
        return self.frame.write[0] * (self.typical.sum() if self.form.binary else 1)

    def rows(self, x: Any) -> Tensor:
        """Convert ``x`` to a tensor and check that it has the fitted width.

        Parameters
        ----------
        x
            Activations of any leading shape.

        Returns
        -------
        Tensor
            With the device and dtype of ``x``.

        Examples
        --------
        >>> fitted.rows([[3.0, 1.0]])
        tensor([[3., 1.]])
        """
        x = torch.as_tensor(x)
        if not x.ndim or x.shape[-1] != len(self.frame.mean):
            raise InputError(
                f"the shape was fitted on {len(self.frame.mean)} units, not {x.shape[-1] if x.ndim else 0}"
            )
        return x

    def coordinates(self, x: Any) -> Tensor:
        """Project each row of ``x`` onto the shape's coordinates.

        Parameters
        ----------
        x
            Activations of any leading shape.

        Returns
        -------
        Tensor
            ``[..., k]``.

        Examples
        --------
        >>> fitted.coordinates([[3.0, 1.0]])
        tensor([[1.]])
        """
        return self.frame(self.rows(x).to(self.frame.mean))

    def logits(self, x: Any) -> Tensor:
        """Compute the shape's uncalibrated logits for each row of ``x``.

        Parameters
        ----------
        x
            Activations of any leading shape.

        Returns
        -------
        Tensor
            ``[..., outputs]``: one logit for two classes, one for each of several, or the standardised number.

        Examples
        --------
        >>> fitted.logits([[3.0, 1.0], [-1.0, 1.0]]).sign().tolist()
        [[1.0], [-1.0]]
        """
        coordinates = self.coordinates(x)
        flat = self.shape.logits(coordinates.reshape(-1, coordinates.shape[-1]), self.params, self.form)
        return flat.reshape(*coordinates.shape[:-1], flat.shape[-1])

    def predict(self, x: Any) -> Tensor:
        """Predict the concept's value for each row of ``x``.

        Parameters
        ----------
        x
            Activations of any leading shape.

        Returns
        -------
        Tensor
            Indices into ``form.classes``, or numbers in the concept's own units.

        Examples
        --------
        >>> fitted.predict([[3.0, 1.0], [-1.0, 1.0]]).tolist()
        [1, 0]
        """
        return self.form.to_original_units(self.form.predict_values(self.logits(x)))

    def write(self, x: Any, to: Any = None) -> Tensor:
        """Apply the smallest edit to each row of ``x`` that changes its prediction to ``to``.

        The variables in ``held_fixed`` stay unchanged, and so does any part of the prediction that is due to them.

        Parameters
        ----------
        x : array
            Activations of any leading shape.
        to : optional
            A class by its name (``1`` and ``"1"`` are the same), or a number in the concept's units; one
            for all rows, or a list or array of one for each. A tensor holds class indices, as ``predict``
            gives them. ``None`` flips two classes.

        Returns
        -------
        Tensor
            The edited rows, with the shape, dtype and device of ``x``.

        Examples
        --------
        >>> fitted.write([[-1.0, 1.0]], to=1).tolist()
        [[2.0, 1.0]]
        """
        if "edit" not in self.shape.abilities:
            raise InputError(f"{type(self.shape).__name__} can be read but not edited")
        x = self.rows(x)
        goal = (
            self.form.flip_values(self.predict(x))
            if to is None
            else self.form.encode_values(to, self.frame.mean.device)
        )
        return self._apply_move(x, lambda flat: self.shape.move(flat, goal.expand(x.shape[:-1]).flatten(), self))

    def reflect(self, x: Any) -> Tensor:
        """Reflect each row of ``x`` across the decision boundary of a linear shape.

        Parameters
        ----------
        x
            Activations of any leading shape.

        Returns
        -------
        Tensor
            The edited rows.

        Examples
        --------
        >>> fitted.reflect([[3.0, 1.0]]).tolist()
        [[-1.0, 1.0]]
        """
        self._require_direction()
        return self._apply_move(self.rows(x).to(self.frame.mean), torch.neg)

    def erase(self, x: Any) -> Tensor:
        """Move each row of ``x`` onto the boundary of a binary concept, or otherwise to the mean coordinates.

        Parameters
        ----------
        x
            Activations of any leading shape.

        Returns
        -------
        Tensor
            The edited rows.

        Examples
        --------
        >>> fitted.erase([[3.0, 1.0]]).tolist()
        [[1.0, 1.0]]
        """

        def erase_coordinates(flat: Tensor) -> Tensor:
            if not self.form.binary:
                return self.frame.offset.expand_as(flat)
            zero = flat.new_zeros(len(flat))
            return solve_newton(
                lambda u: self.shape.logits(u, self.params, self.form)[:, 0], flat, zero, self, exact=True
            )

        return self._apply_move(self.rows(x).to(self.frame.mean), erase_coordinates)

    @use_torch_defaults()
    def _apply_move(self, x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
        flat = self.coordinates(x).reshape(-1, len(self.frame.offset))
        change = (move(flat) - flat) @ self.frame.write
        return (x + change.view_as(x).to(x.device)).to(x.dtype)

    def _require_direction(self) -> None:
        if not self.shape.is_linear or self.form.output_count > 1:
            raise InputError(f"{self.form.name} is not encoded as a single direction; edit it with write()")

    def describe(self) -> str:
        """Return a description that completes the sentence "the concept is …"."""
        return self.shape.phrase(self)
