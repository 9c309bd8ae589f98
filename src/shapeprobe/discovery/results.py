"""Result records of ``discover``: variables, structures and search statistics."""

from collections.abc import Sequence
from dataclasses import field
from typing import Literal

import torch
from torch import Tensor

from shapeprobe.analysis.reader import Reader
from shapeprobe.core.numerics import apply_linear
from shapeprobe.core.record import Record, record

EffectMetric = Literal["total_variation", "shift", "distance"]


@record
class Level(Record):
    """A level of a variable or a member of a structure, with typical ``rows`` and their texts in ``examples``."""

    share: float
    rows: list[int]
    examples: list[str] | None = None
    words: list[str] | None = None


@record
class Match(Record):
    """The label column most correlated with a variable, selected on half of the rows and scored on the other half."""

    column: str
    #: The matched class of the column; ``None`` for a numeric column.
    value: str | None = None
    #: The variable's levels that correlate with that class, or with high values of a numeric column.
    levels: list[int]
    correlation: float
    #: The fraction of rows on which the variable and the column agree.
    agreement: float | None = None


@record
class ColumnMatch(Record):
    """A binary column that equals one variable or the XOR of two, selected and scored on disjoint rows."""

    column: str
    site: str
    variables: list[str]
    correlation: float
    agreement: float


@record
class Twin(Record):
    """A variable at another site that partitions the rows in the same way."""

    site: str
    name: str
    correlation: float


@record
class Effect(Record):
    """The change in the model's output when a variable is set to another level, averaged over ``rows`` inputs.

    ``metric`` is ``total_variation`` for a softmax output; ``shift``, toward the other level's value, for the
    ``output`` that changes most among several; and ``distance`` for an embedding. ``moved`` is the metric for the edit,
    ``random`` for a random edit of equal norm, and ``full_patch`` for patching the full site from a row at that level.
    ``interval`` is the confidence interval of ``moved - random``.
    """

    metric: EffectMetric
    moved: float
    random: float
    full_patch: float
    interval: list[float]
    rows: int
    output: str | None = None

    @property
    def share(self) -> float:
        return self.moved / self.full_patch if self.full_patch else 0.0


@record
class Variable(Record):
    """A discrete variable of a site, found with no labels.

    Attributes
    ----------
    name, site : str
        Names are ``v1``, ``v2``, … in descending order of clarity.
    kind : str
        ``direction``; ``part``, for one side of a split that exists only ``within`` a level of another variable; or
        ``radius``, for the inner and outer rings of a plane.
    levels : list of Level
        In order along the coordinate, each with its ``share`` of the rows, ``examples`` and discriminative ``words``.
        If a direction has two levels, level 1 is the rarer.
    clarity, least_clarity, p_value : float
        1 − (density minimum between two levels) / (lower adjacent peak), on held-out rows; its lower 95% bound,
        which ranks the variables; and its p-value under the null hypothesis of a unimodal distribution.
    within : str or None
        For a part, the variable whose level it splits, if that is reported.
    match : Match or None
        The most correlated label column.
    twins : list of Twin
        The same variable at other sites.
    effect : Effect or None
        The effect of editing the variable on the model's output.
    sentence : str
    reader : Reader
        Reads, edits and steers it. Its classes are the level indices.
    sample : tuple of Tensor
        The coordinates and levels of a sample of rows, for plotting.

    Examples
    --------
    >>> x = acts["layer"] + 9 * np.eye(8)[0] * (np.arange(2000) % 4 == 0)[:, None]
    >>> variable = sp.discover(x)[0]
    >>> [level.share for level in variable.levels]
    [0.75, 0.25]
    """

    name: str
    site: str
    kind: Literal["direction", "part", "radius"]
    levels: list[Level]
    clarity: float
    least_clarity: float
    p_value: float
    within: str | None = None
    match: Match | None = None
    twins: list[Twin] = field(default_factory=list)
    effect: Effect | None = None
    sentence: str = ""
    reader: Reader = field(repr=False)
    sample: tuple[Tensor, Tensor] = field(repr=False)

    @property
    def marked(self) -> Level:
        """The most informative matched level: the one with the most discriminative words, or else the rarest."""
        return max(
            [self.levels[k] for k in self.match.levels] if self.match else self.levels,
            key=lambda level: (len(level.words or ()), -level.share),
        )


@record
class Structure(Record):
    """A structure of two or more dimensions in a site, found with no labels.

    Attributes
    ----------
    name, site : str
        Names are ``s1``, ``s2``, … in descending order of evidence.
    kind : str
        ``shell``, a plane whose radius is a variable; ``signs``, a plane whose sign pattern is one; ``ring``, one
        continuous circle; ``clusters`` around a plane that have no order in the full site; or a ``loop`` or ``curve``
        of ordered members.
    variables : list of str
        For a shell, its radius and any variables along it. For signs, the two axes and their XOR.
    members : list of Level
        The members, in their order along the structure.
    clustered : bool
        Whether the members are clusters, and not single rows.
    clarity : float
        The relative depth of the density minimum. For an ordering of single rows, the fraction of the variance in
        pairwise distances that it explains, minimised over the two halves of the site's components.
    settled : bool
        ``False`` if the ordering is not significant after correction for the number of groups tested.
    sentence : str
    sample : tuple of Tensor
        Points in its plane and the level or member index of each, for plotting.

    Examples
    --------
    >>> angle = np.random.default_rng(0).uniform(0, 2 * np.pi, 2000)
    >>> x = acts["layer"] + 8 * np.stack([np.cos(angle), np.sin(angle)], 1) @ np.eye(8)[:2]
    >>> sp.discover(x).structures[0].kind
    'ring'
    """

    name: str
    site: str
    kind: Literal["shell", "signs", "ring", "clusters", "loop", "curve"]
    variables: list[str] = field(default_factory=list)
    members: list[Level] = field(default_factory=list)
    clustered: bool = False
    clarity: float
    settled: bool = True
    sentence: str = ""
    sample: tuple[Tensor, Tensor] = field(repr=False)


@record
class SiteSearch(Record):
    """Statistics of the search at one site."""

    site: str
    #: The number of rows in both halves, and of leading principal components searched.
    rows: int
    components: int
    copies: int
    outliers: int
    #: The number of tight clusters, each of which was assigned to a single half.
    clusters: int | None = None
    #: For serially correlated rows, the number of rows dropped between the contiguous blocks of the two halves.
    gap: int | None = None
    tests: int
    #: Whether the search completed before the timeout.
    finished: bool
    #: The number of variables dropped because of the ``most`` limit.
    left_out: int = 0


def apply_readers(readers: Sequence[Reader], x: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``[rows, readers]`` coordinates and levels of ``x``, in one matrix product, for one site's ``readers``."""
    frames = [reader.frame for reader in readers]
    x = readers[0].rows(x).to(frames[0].mean)
    weights, offsets = torch.cat([frame.read.T for frame in frames]), torch.cat([frame.offset for frame in frames])
    projections = apply_linear(x - frames[0].mean, weights, offsets).split([len(frame.offset) for frame in frames], -1)
    logits = [
        reader.shape.logits(projection, reader.params, reader.form)
        for reader, projection in zip(readers, projections, strict=True)
    ]
    coordinates = [
        (log_odds if log_odds.shape[-1] == 1 else projection)[..., 0]
        for log_odds, projection in zip(logits, projections, strict=True)
    ]
    levels = [
        reader.form.predict_values(log_odds).to(torch.int8) for reader, log_odds in zip(readers, logits, strict=True)
    ]
    return torch.stack(coordinates, -1), torch.stack(levels, -1)
