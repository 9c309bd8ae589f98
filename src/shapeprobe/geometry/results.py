"""Result types for the geometry of a concept's values in a site."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from torch import Tensor

from shapeprobe.core.record import Record, record
from shapeprobe.geometry.curve import MAX_CHANCE_ORDER_CLASSES
from shapeprobe.geometry.manifold import Manifold, Value

Kind = Literal["line", "curve", "loop", "helix", "torus", "sphere", "plane", "simplex", "tree", "cloud"]

#: A layout that explains a smaller fraction of the variance is stored but not reported.
MIN_REPORTED_VARIANCE = 0.02
# Below this fraction of explained variance, values are described as lying "in part" on the layout.
_MIN_MAJORITY_VARIANCE = 0.5
# With fewer classes, a two-dimensional curve beats a line by construction.
_MIN_CURVE_CLASSES = 7
_FLAT_KINDS = ("line", "simplex", "cloud")


@record
class PeriodicComponent(Record):
    """One period of a layout, in label units, with its 95% interval and its fraction of the layout's variance."""

    period: float
    interval: list[float]
    share: float


@record
class TreeBranch(Record):
    """A tree node: a group of classes, or a single class if it has no children."""

    name: str = ""
    children: "list[TreeBranch]" = field(default_factory=list)

    @property
    def leaves(self) -> list[str]:
        """The classes under this branch, in order."""
        return [leaf for child in self.children for leaf in child.leaves] if self.children else [self.name]


@dataclass(frozen=True, eq=False)
class PlotPanel:
    """One two-dimensional panel: the values' means, the fitted curve and the label positions."""

    title: str
    points: Tensor
    #: One number for each point, to colour it by.
    colour_values: Tensor
    labels: list[str]
    label_points: Tensor
    line: Tensor | None = None
    caption: str = ""
    #: If ``colour_values`` are phases, their period.
    period: float | None = None
    #: Whether the first coordinate is the value itself.
    against_value: bool = False
    #: The number of means before subsampling to ``points``.
    total_count: int = 0


@dataclass(frozen=True, eq=False)
class GeometryPlot:
    """The data of a geometry figure. ``spectrum`` rows are (cycles per label unit, fraction of variance)."""

    panels: list[PlotPanel]
    spectrum: Tensor | None = None
    #: Distances between the class means, in the order of the first panel's labels.
    distances: Tensor | None = None
    #: The number of rows that the means were computed from.
    rows: int = 0


@record
class Geometry(Record):
    """The simplest layout that predicts a site's activations from a concept's value. It can decode and edit rows.

    Attributes
    ----------
    kind : str
        ``line``, ``curve``, ``loop``, ``helix``, ``torus``, ``sphere``, ``plane``, ``simplex``, ``tree`` or ``cloud``.
    dims : int
        The measured dimension of the layout.
    variance_explained, line_variance : float
        The fraction of between-value variance explained on test rows by the layout, and by the best line.
    row_variance_explained : float
        The fraction of the test rows' variance that the layout explains. It is lower if rows of one value differ.
    variance_interval, row_variance_interval : list of float
        The 95% intervals of ``variance_explained`` and ``row_variance_explained``, over groups of test rows.
    min_variance : float
        The policy's ``min_layout_variance``. The layout is claimed only if ``variance_interval`` lies above it.
    p_value : float
        The probability of an equally strong layout under shuffled labels.
    description : str
        Completes "its values lie …".
    periods : list of float
        In the label's units, in descending order of variance. A loop has one.
    circles : list of Circle
        Every period and harmonic, with its interval.
    closed : bool or None
        Whether the path is closed; ``None`` if there is no path or the test is undecided.
    order : list of str
        The classes along a line, curve or loop.
    rank : int or None
        The measured rank of the class means.
    tree : Branch or None
        The nested groups.
    columns : list of str
        The label columns that were fitted jointly, if there are several.
    held_out : bool
        ``False`` where the site has too few distinct rows to hold any out, so that the layout only describes them.
    manifold, picture
        The fitted layout, which ``predict``, ``project`` and ``write`` use; and its plot data.

    Examples
    --------
    >>> hour = np.arange(600) % 12
    >>> x = 0.05 * acts["layer"][:600]
    >>> x[:, :2] += np.stack([np.cos(hour * np.pi / 6), np.sin(hour * np.pi / 6)], 1)
    >>> geometry = sp.explain({"embed": x}, {"hour": hour}, kinds={"hour": "numeric"})[0].geometry
    >>> geometry.kind, round(geometry.periods[0])
    ('loop', 12)
    """

    kind: Kind
    dims: int
    variance_explained: float
    variance_interval: list[float] | None = None
    row_variance_explained: float | None = None
    row_variance_interval: list[float] | None = None
    min_variance: float | None = None
    line_variance: float
    p_value: float
    description: str
    manifold: Manifold = field(repr=False)
    periods: list[float] = field(default_factory=list)
    circles: list[PeriodicComponent] = field(default_factory=list)
    closed: bool | None = None
    order: list[str] | None = None
    rank: int | None = None
    tree: TreeBranch | None = None
    columns: list[str] | None = None
    held_out: bool = True
    picture: GeometryPlot | None = field(default=None, repr=False)

    @property
    def shown_kind(self) -> Kind | None:
        """The kind that the statistics support: a curve that explains no more than a line is a ``line``."""
        return get_shown_kind(self)

    @property
    def is_notable(self) -> bool:
        """Whether the layout is supported and has structure that a linear probe does not imply."""
        return self.shown_kind is not None and (self.shown_kind not in _FLAT_KINDS or self.columns is not None)

    @property
    def sentence(self) -> str:
        """A description of the layout and the variance that it explains."""
        explained = _format_fraction(self.variance_explained, self.variance_interval)
        line = format_percent(self.line_variance)
        rows = ""
        if self.row_variance_explained is not None:
            rows = f"{_format_fraction(self.row_variance_explained, self.row_variance_interval)} of the rows' variance"
        # With one row per value, the two fractions are equal.
        is_of_rows = self.row_variance_explained == self.variance_explained
        variance = "the rows' variance" if is_of_rows else "the variance between the values' means"
        has_two_fractions = bool(rows) and not is_of_rows
        fractions = f"{explained} of {variance}" + f" and {rows}" * has_two_fractions
        caveat = "" if self.held_out else " (described on all rows, none held out)"
        size = f"{self.dims} dimension{'s' * (self.dims > 1)}"
        if self.shown_kind is None:
            return f"No layout of its values is claimed: the best fit explains only {fractions}{caveat}."
        if self.rank is not None and self.order is None:
            # Each class has a free point, so the layout explains their means by construction.
            axis_clause = f", of which the widest holds {line} of their variance" * (self.dims > 1)
            row_clause = f", and hold {rows}" * bool(rows)
            return f"Its values lie {self.description}; their means span {size}{axis_clause}{row_clause}{caveat}."
        if _is_nearly_linear(self):
            comparison = "little more" if self.variance_explained > self.line_variance else "no more"
            return f"A line explains {line} of {variance}, and a fitted {self.kind} {comparison}: {fractions}{caveat}."
        is_uncertain = _is_order_uncertain(self)
        verb = (
            "may lie" if is_uncertain else "lie" if self.variance_explained >= _MIN_MAJORITY_VARIANCE else "lie in part"
        )
        numbers = f"that explains {fractions}"
        if self.kind != "line":
            numbers = f"in {size}, {numbers}, where a line explains {line}" + " of the former" * has_two_fractions
        chance_note = " So few classes fall into as clear an order by chance about once in 100 tries." * is_uncertain
        return f"Its values {verb} {self.description}; {numbers}{caveat}.{chance_note}"

    def predict(self, x: Any) -> Tensor:
        """Return the label value of the layout point nearest to each row of ``x``.

        Parameters
        ----------
        x : array or mapping
            Activations of the site, ``[..., width]``, or a mapping of sites that contains it.

        Returns
        -------
        Tensor
            Numbers in the label's units, indices into ``manifold.classes``, or ``[..., columns]`` for a vector.

        Examples
        --------
        >>> geometry.predict(x[3:6]).round().tolist()
        [3.0, 4.0, 5.0]
        """
        return self.manifold.predict(x)

    def project(self, x: Any) -> Tensor:
        """Project each row of ``x`` onto the layout.

        Parameters
        ----------
        x : array or mapping
            Activations of the site, ``[..., width]``, or a mapping of sites that contains it.

        Returns
        -------
        Tensor
            Activations of the same shape, with the off-layout residual removed.

        Examples
        --------
        >>> float(np.std(x - geometry.project(x).numpy())) < 0.06
        True
        """
        return self.manifold.embed_values(self.manifold.predict(x))

    def write(self, x: Any, to: Value, *, start: Value | None = None) -> Tensor:
        """Move the rows of ``x`` along the layout to the value ``to``, preserving the off-layout residual.

        Parameters
        ----------
        x : array or mapping
            Activations of the site, ``[..., width]``, or a mapping of sites that contains it.
        to : number, class, vector, or one of those for each row
            The value to move to. A class is given by name, or in a tensor by the index that ``predict`` gives.
        start : number, class, vector, or one of those for each row, optional
            The current value of the rows. By default it is predicted from ``x``.

        Returns
        -------
        Tensor
            The edited rows, with the shape and dtype of ``x``.

        Examples
        --------
        >>> geometry.predict(geometry.write(x[:2], to=7)).round().tolist()
        [7.0, 7.0]
        """
        return self.manifold.write(x, to, start)

    def __repr__(self) -> str:
        return f"Geometry({self.sentence})"


def get_shown_kind(geometry: Mapping[str, Any]) -> Kind | None:
    """Return the kind supported by ``geometry`` (a record or its JSON), or ``None`` if it explains too little.

    Files from before intervals were saved have only the point estimates.
    """
    if (interval := geometry.get("variance_interval")) and interval[0] <= geometry.get("min_variance", 0):
        return None
    if _is_nearly_linear(geometry):
        return "line" if geometry["line_variance"] >= MIN_REPORTED_VARIANCE else None
    if _is_order_uncertain(geometry) and len(geometry["order"]) < _MIN_CURVE_CLASSES:
        return "cloud"
    return geometry["kind"] if geometry["variance_explained"] >= MIN_REPORTED_VARIANCE else None


def _is_nearly_linear(geometry: Mapping[str, Any]) -> bool:
    """Return whether a nonlinear layout explains about as much variance as a line."""
    is_nonlinear = geometry["kind"] not in _FLAT_KINDS and not geometry.get("columns")
    return is_nonlinear and geometry["variance_explained"] - geometry["line_variance"] < MIN_REPORTED_VARIANCE


def _is_order_uncertain(geometry: Mapping[str, Any]) -> bool:
    """Return whether ``geometry`` is an open curve through few classes, whose order may be a false positive.

    The order passed one test at the 1% level, uncorrected for other cells. It is accepted if it matches the name order.
    """
    order = list(geometry.get("order") or ())
    if geometry["kind"] != "curve" or not 0 < len(order) <= MAX_CHANCE_ORDER_CLASSES:
        return False
    return sorted(order, key=_get_numeric_sort_key) not in (order, order[::-1])


def _get_numeric_sort_key(name: str) -> tuple[float, str]:
    number = re.search(r"(?<!\w)-?\d+(\.\d+)?|\d+", name)
    return float(number[0]) if number else math.inf, name


def _format_fraction(value: float, interval: list[float] | None) -> str:
    return format_percent(value) + (f" ({interval[0]:.0%} to {interval[1]:.0%})" if interval else "")


def format_percent(fraction: float) -> str:
    return "under 1%" if fraction < 0.01 else f"{fraction:.0%}"


def format_significant(value: float) -> str:
    """Format ``value`` to three significant figures, without an exponent."""
    return np.format_float_positional(value, 3, fractional=False, trim="-")
