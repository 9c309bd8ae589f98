"""The verdict for one site and one concept, with its evidence."""

from dataclasses import field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.analysis.reader import Reader
from shapeprobe.core.record import Record, record
from shapeprobe.geometry import Geometry
from shapeprobe.interventions.results import Edit, EffectAdjustment, Interchange, Verdict
from shapeprobe.probing.results.evidence import Evidence
from shapeprobe.probing.results.readings import RowPredictions
from shapeprobe.probing.results.view import ShapeView
from shapeprobe.shapes import Linear
from shapeprobe.shapes.details import Details

ABSENT = "absent"


@record
class CloseShape(Record):
    """Another shape whose validation score is close to the verdict's, with its test score."""

    shape: str
    accuracy: float
    dims: int
    context: list[str]


@record
class CompetingShape(Record):
    """A fitted candidate shape. ``accuracy`` is on test rows, and is not used to select the verdict."""

    shape: str
    dims: int
    context: list[str]
    description: str
    accuracy: float
    validation_loss: float
    validation_accuracy: float
    chosen: bool


@record
class Causal(Edit, Interchange):
    """Intervention results: whether the network uses the decodable concept, and through the same shape."""

    output: str
    #: Whether the output is a language model's next token.
    next_token: bool
    verdict: Verdict
    #: Whether the verdict is ``used``; ``None`` where it cannot be tested, and ``reason`` then says why.
    used: bool | None
    reason: str | None = None
    #: The variables that the edit leaves unchanged, and how far it moves their own probes, in standard deviations.
    held_fixed: list[str] | None = None
    confound_shifts: dict[str, float] | None = None
    #: The full patch, with sources matched on the associated columns, and then on the model's own answer too.
    column_adjustment: EffectAdjustment | None = None
    answer_adjustment: EffectAdjustment | None = None
    #: The edit, without its component along the directions in which the output varies among rows of one label.
    variation_adjustment: EffectAdjustment | None = None
    #: The same edit along a number's geometry, where that is not a line.
    along_geometry: Edit | None = None
    #: The shape in the subspace that the output responds to; if absent, the patch took a ``dormant`` path.
    used_shape: str | None = None
    dormant: bool | None = None
    #: The finding for ``used_shape``, if it differs from the decodable shape.
    used_as: "Finding | None" = None
    sentence: str | None = None

    @property
    def adjustments(self) -> list[EffectAdjustment]:
        """The adjustments that were made, in order. All but the last survive."""
        return [a for a in (self.column_adjustment, self.answer_adjustment, self.variation_adjustment) if a]


@record
class Finding(Record):
    """The shape in which one site holds one concept. Scores are on test rows.

    Attributes
    ----------
    site, concept : str
    shape : str
        ``absent``, ``linear``, ``band``, ``shell``, ``gated``, ``angular``, ``polytope`` or ``nonlinear``.
    dims : int
        The dimensions that the shape needs.
    context : list of str
        The columns that gate the shape or lie along its axes.
    accuracy, interval, baseline, metric
        The shape's score with its 95% interval: ``balanced_accuracy``, or ``r2`` for a number.
    linear_accuracy, ceiling_accuracy : float
        The linear probe's score, and the best reader's.
    sentence, headline, description, notes, warnings
        The finding as text. The headline is the verdict without its numbers.
    settled : bool
        False if more rows could plausibly change the verdict.
    best : bool
        Whether this is the site with the concept's highest validation score. A confounded site is chosen only
        if every site is confounded.
    confounded_by : list of str
        The variables that account for the score; empty if none does. ``evidence.confounds`` has the tests.
    balanced_reader : Reader or None
        For a confounded finding, the probe refitted with the label made independent of the confounds.
    details, competitors, also_fits, evidence, causal
        Records, which also read as mappings: ``finding.details.order`` or ``finding.details["order"]``.
    geometry : Geometry or None
        The layout of the concept's values, if one beats shuffled labels.
    reader : Reader
        The fitted shape.
    plain_accuracy, auroc, linear_auroc
        The shape's score with classes unweighted; for two classes, its AUROC and the linear probe's.
    readers : dict of Reader
        The fitted shape of each concept: one, or one for each member of a family.
    columns : dict of ndarray
        Labels that the search discovered, with a value for every row.
    view, readings
        The report's plot data, and the shape's prediction for each test row, which ``Findings.examples`` lists.

    Examples
    --------
    >>> finding = sp.explain(acts, labels).find("layer", "inside")
    >>> finding.shape, finding.dims
    ('band', 1)
    """

    site: str
    concept: str
    shape: str
    dims: int
    context: list[str]
    accuracy: float
    interval: list[float]
    baseline: float
    linear_accuracy: float
    ceiling_accuracy: float
    also_fits: list[CloseShape]
    sentence: str
    headline: str = field(default="", repr=False)
    description: str
    metric: str
    plain_accuracy: float
    auroc: float | None
    linear_auroc: float | None
    settled: bool
    best: bool = False
    confounded_by: list[str] = field(default_factory=list)
    notes: list[str]
    warnings: list[str]
    details: Details
    competitors: list[CompetingShape]
    evidence: Evidence
    # With ``default=None`` the field would be omitted from the JSON.
    geometry: Geometry | None = field(default_factory=lambda: None)
    causal: Causal | None = None
    readers: dict[str, Reader] = field(default_factory=dict, repr=False)
    balanced_reader: Reader | None = field(default=None, repr=False)
    columns: dict[str, NDArray[np.object_]] = field(default_factory=dict, repr=False)
    view: ShapeView | None = field(default=None, repr=False)
    readings: dict[str, RowPredictions] = field(default_factory=dict, repr=False)

    # Findings compare and hash by identity, so they can be dictionary keys.
    __eq__, __hash__ = object.__eq__, object.__hash__

    @property
    def reader(self) -> Reader:
        """The fitted shape. For an ``absent`` concept it is the linear probe that failed."""
        return next(iter(self.readers.values()))

    @property
    def is_found(self) -> bool:
        return self.shape != ABSENT

    @property
    def is_linear(self) -> bool:
        return self.shape == Linear.name

    @property
    def is_curved(self) -> bool:
        return self.is_found and not self.is_linear

    @property
    def notable_geometry(self) -> str | None:
        """The kind of geometry, or ``None`` if it adds no information to the linear probe."""
        return self.geometry.kind if self.geometry and self.geometry.is_notable else None

    @property
    def used_as(self) -> "Finding | None":
        """The finding for the shape that the network uses, if it differs from the decodable shape."""
        return self.causal.used_as if self.causal else None

    @property
    def validation_accuracy(self) -> float:
        """The best reader's score on validation rows."""
        return max(competitor.validation_accuracy for competitor in self.competitors)

    def with_evidence(self, **evidence: Any) -> "Finding":
        """Return a copy with the given ``evidence`` fields replaced.

        Parameters
        ----------
        **evidence
            Fields of ``evidence``, and their new values.

        Returns
        -------
        Finding

        Examples
        --------
        >>> "slices" in finding.with_evidence(slices=None).evidence
        False
        """
        return replace(self, evidence=replace(self.evidence, **evidence))

    def __repr__(self) -> str:
        return f"Finding({self.sentence})"
