"""The ``Shape`` interface: a hypothesis about how a site encodes a concept, and the operations that it supports.

>>> sorted(sp.shapes.Shell().abilities)
['edit', 'impose', 'read']
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params, solve_newton
from shapeprobe.shapes.problem import Problem
from shapeprobe.solvers.target import Target

Ability = Literal["read", "edit", "impose"]

# Among shapes of equal dimension, earlier is simpler. Any other name ranks just before "nonlinear".
_SIMPLICITY_ORDER = ("linear", "band", "shell", "gated", "angular", "polytope", "nonlinear")


class ReadableShape(ABC):
    """The part of the interface that fits a shape, computes its logits and describes it."""

    name: ClassVar[str]
    #: Whether this is a linear probe, the baseline that every other shape must outperform.
    is_linear: ClassVar[bool] = False
    #: False for a reader with no named geometry, which must also outperform every named shape.
    is_named: ClassVar[bool] = True

    @abstractmethod
    def fit(self, problem: Problem) -> FittedShape | None:
        """Fit the shape to ``problem``. Return ``None`` if it does not apply or degenerates into a simpler shape."""

    @abstractmethod
    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        """Map ``[..., rows, k]`` coordinates to ``[..., rows, outputs]`` logits."""

    @abstractmethod
    def phrase(self, fitted: FittedShape) -> str:
        """Return a description of ``fitted`` that completes the sentence "the concept is …"."""

    def is_called_as(self, other: "ReadableShape") -> bool:
        """Whether this shape and ``other`` are reported under the same name."""
        return self.name == other.name

    def details(self, fitted: FittedShape) -> Details:
        return Details()

    def count_dims(self, fitted: FittedShape) -> int:
        return len(fitted.frame.offset)

    @property
    def context(self) -> tuple[str, ...]:
        """The columns that are part of the shape's definition."""
        return ()

    #: Whether ``new_columns`` returns any columns.
    discovers_labels: ClassVar[bool] = False

    def new_columns(self, fitted: FittedShape, coordinates: Tensor, columns: Mapping[str, Target]) -> dict[str, Target]:
        """Return label columns that the fit has inferred, such as a gate, for export."""
        return {}

    def faces_of(self, fitted: FittedShape) -> Tensor | None:
        """Return the hyperplanes to plot, as rows ``[normal, offset]`` with ``normal · u = offset``."""
        return None

    def on_globe(
        self, fitted: FittedShape, coordinates: Tensor, columns: Mapping[str, Target]
    ) -> tuple[Tensor, Tensor] | None:
        """Return each row's predicted and labelled positions as unit vectors, if the shape is plotted on a sphere."""
        return None


class SearchableShape(ReadableShape):
    """Optional hooks with which the search selects a shape's best variant and ranks it by simplicity."""

    #: The shape is a special case of linear, so it need only match the linear probe, not beat it.
    refines_linear: ClassVar[bool] = False
    #: Fit the shape even if screening finds no non-linear signal. For shapes that screening cannot detect.
    always_tried: ClassVar[bool] = False
    #: The shape can approximate simpler shapes, so if it scores best they are refitted in its subspace.
    is_flexible: ClassVar[bool] = False

    @classmethod
    def variants(cls, problem: Problem) -> Iterable[Self]:
        """Return the variants to fit first."""
        return [cls()]

    @classmethod
    def runners_up(cls, problem: Problem) -> Iterable[Self]:
        """Return variants that screening rejected, to fit if another non-linear shape scores well."""
        return []

    def larger(self) -> Iterable[Self]:
        """Return the variants to fit next if this one is the best of its class."""
        return []

    def fit_together(self, problems: Sequence[Problem]) -> list[FittedShape | None]:
        """Fit several ``problems`` on the same sample. Override this to share computation between them."""
        return [self.fit(problem) for problem in problems]

    def polish(self, problem: Problem, fitted: FittedShape) -> FittedShape | None:
        """Refine the coarse fit ``fitted``. This is slower than ``fit``, and called only for remaining candidates."""
        return fitted

    def is_confirmed(self, problem: Problem, fitted: FittedShape) -> bool:
        """Whether independent evidence confirms the structure, which then ranks as simplest regardless of dimension."""
        return False

    @property
    def parts(self) -> int:
        """The tie-breaker between variants of equal dimension: lower is simpler."""
        return 0

    @property
    def simplicity(self) -> tuple[float, int]:
        """The sort key for shapes of equal dimension, simplest first."""
        is_ranked = self.name in _SIMPLICITY_ORDER
        return _SIMPLICITY_ORDER.index(self.name) if is_ranked else len(_SIMPLICITY_ORDER) - 1.5, self.parts


class EditableShape(ReadableShape):
    """The part of the interface that writes a value into rows. The default follows the reader's gradient."""

    #: What ``write`` does, in a few words. ``None`` declares that the shape cannot be edited.
    edit: ClassVar[str | None] = "cross the boundary"

    def movable(self, fitted: FittedShape) -> Tensor:
        """Return a mask that is 1 for each coordinate that an edit may change."""
        return torch.ones_like(fitted.frame.offset)

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        """Take Newton steps until each row reaches the median margin of the class ``to``, or the number ``to``."""
        form = fitted.form
        goal = to if form.numeric else fitted.typical[to]
        return solve_newton(
            lambda u: form.compute_margins(self.logits(u, fitted.params, form), to),
            coordinates,
            goal,
            fitted,
            exact=form.numeric,
        )


class ImposableShape(SearchableShape):
    """The part of the interface that trains a shape into a network. Override ``layout`` or ``impose`` to enable it."""

    @property
    def size(self) -> int:
        """The number of coordinates that ``impose`` takes."""
        return 2

    @property
    def can_hide(self) -> bool:
        """Whether a concept encoded in this shape can be undetectable by a linear probe."""
        return not (self.is_linear or self.refines_linear)

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        """Return each row's target position on the shape, as close as possible to its current ``coordinates``."""
        raise InputError(f"{type(self).__name__} cannot be trained into a network")

    def impose(
        self, coordinates: Tensor, target: Target, others: Mapping[str, Target], guide: Tensor | None = None
    ) -> Tensor:
        """Return a training loss on ``[rows, size]`` coordinates. ``others`` are the batch's other label columns.

        Target positions preserve the order of ``coordinates`` around the shape, or that of ``guide`` if given.
        """
        positions = self.layout(coordinates.detach() if guide is None else guide, target, others)
        return (coordinates - positions).square().sum(1).mean()

    def is_found_as(self, name: str, dims: int, details: Details) -> bool:
        """Whether a finding with this ``name``, ``dims`` and ``details`` matches the imposed shape."""
        return name == self.name and (self.is_linear or dims == self.size)


class Shape(EditableShape, ImposableShape):
    """The base class of shapes. Subclass it as a frozen dataclass whose fields distinguish its variants.

    Only ``name``, ``fit``, ``logits`` and ``phrase`` are required.
    """

    @property
    def abilities(self) -> frozenset[Ability]:
        """The supported operations, out of ``read``, ``edit`` and ``impose``."""
        imposes = type(self).layout is not ImposableShape.layout or type(self).impose is not ImposableShape.impose
        supported: dict[Ability, bool] = {"read": True, "edit": self.edit is not None, "impose": imposes}
        return frozenset(ability for ability, is_supported in supported.items() if is_supported)
