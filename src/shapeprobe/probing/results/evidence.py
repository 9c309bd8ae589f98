"""The evidence records of a verdict. Scores are on test rows unless a field's name states otherwise."""

from shapeprobe.analysis.confounds.results import Confounds
from shapeprobe.core.record import Record, record
from shapeprobe.discovery.results import ColumnMatch


@record
class MemberResult(Record):
    """The verdict and test scores of one concept in a family."""

    concept: str
    shape: str
    accuracy: float
    linear_accuracy: float


@record
class FoldScores(Record):
    """One threshold on the slices' shared axis, before and after multiplying by the context's sign."""

    before: float
    after: float


@record
class Slices(Record):
    """A concept's linear probe inside each slice of a context. Matrices are ``[fitted in][tested in]``."""

    site: str | None = None
    concept: str | None = None
    context: list[str]
    slices: list[str]
    #: The within-slice score of each slice's probe.
    accuracy: list[float]
    transfer: list[list[float]]
    validation_transfer: list[list[float]]
    cosine: list[list[float]] | None = None
    transfer_flipped: list[list[float]] | None = None
    transfer_auroc: list[list[float | None]] | None = None
    #: For a non-linear finding: whether slicing makes it linear, and whether relabelling does.
    unfolds: bool | None = None
    relabelled_accuracy: float | None = None
    true_relabelling: bool | None = None
    fold: FoldScores | None = None
    looks_like_xor: bool | None = None
    #: For a linear finding: where probes fail. Without ``tested_in``, they fail across the slices in general.
    fitted_in: int | None = None
    tested_in: int | None = None
    inverts: bool | None = None
    #: The mean score of those probes where they fail, and in their own slices.
    across: float | None = None
    within: float | None = None


@record
class CentroidDistances(Record):
    """Pairwise distances between class means, and the RMS distance of a row from its class mean (``spread``)."""

    classes: list[str]
    distances: list[list[float]]
    spread: float


@record
class BoundingUnits(Record):
    """ReLU units of the next site that are inactive on one class and active on part of the other."""

    silent_on: str
    units: list[int]
    firing: dict[str, list[float]]
    #: The balanced accuracy of predicting the class from whether any of the units is active.
    accuracy: float
    site: str


@record
class AxisEnd(Record):
    examples: list[str]
    words: list[str]


@record
class ShapeAxis(Record):
    """One axis of a shape: the column aligned with it, and the texts with the lowest and highest coordinates."""

    label: str | None
    low: AxisEnd | None = None
    high: AxisEnd | None = None


@record
class ControlScores(Record):
    """Control scores for the linear probe, and its selectivity over shuffled labels."""

    shuffled_labels: float
    selectivity: float
    bag_of_words: float | None = None
    untrained_model: float | None = None


@record
class EntityLeakage(Record):
    """The concept's test scores on entities that occur in the training rows and on unseen entities."""

    #: What was held out: the values of a ``column``, a ``word`` of each text, or a tight ``cluster`` of rows.
    held_out: str
    column: str | None = None
    entities: int
    seen_accuracy: float
    #: ``None`` where a class has too few entities for any to be held out.
    unseen_accuracy: float | None
    #: Whether ``unseen_accuracy`` is significantly and materially lower. If so, the finding uses unseen entities.
    leaks: bool


@record
class SerialBlocks(Record):
    """Serially correlated rows were held out in contiguous blocks."""

    #: The number of rows left out between a held-out block and the training rows.
    gap: int
    #: The number of blocks that intervals and tests resample.
    block_count: int


@record
class DistributionShift(Record):
    """The distribution shift of a user-supplied test set: ``kind`` is ``threshold`` or ``inverted``."""

    kind: str
    validation_accuracy: float


@record
class DetectionLimit(Record):
    """The detection limit behind an ``absent`` verdict, measured by planting a synthetic ring in the site."""

    #: The principal component of the standardised site at whose variance a ring is detected; ``None`` if none.
    component: int | None


@record
class UnequalVariance(Record):
    """A curved boundary that outscores the linear probe only because class ``wider`` has a larger variance."""

    wider: str
    accuracy: float


@record
class WraparoundErrors(Record):
    """The number of angle predictions that wrap around the range, and R² computed with circular distance."""

    rows: int
    accuracy: float


@record
class AlternativeVerdict(Record):
    """The alternative verdict of an unsettled finding, such as ``shell (2-D)``."""

    verdict: str
    other: str
    #: Whether validation rows selected ``other`` and test rows rejected it.
    vetoed: bool


@record
class Evidence(Record):
    """The optional evidence of a finding. A field is ``None`` where it does not apply."""

    slices: list[Slices] | None = None
    #: No single column's slices make the concept linear.
    slice_proof: bool | None = None
    slice_failures: list[Slices] | None = None
    confounds: Confounds | None = None
    #: The test score of a linear bag-of-words model. It is a baseline, and never a confound.
    bag_of_words: float | None = None
    serial_blocks: SerialBlocks | None = None
    members: list[MemberResult] | None = None
    #: The MLP probe's step, training loss and validation loss.
    mlp_curve: list[tuple[int, float, float]] | None = None
    centroids: CentroidDistances | None = None
    #: For each class, the fraction of segments between two of its rows that stay inside its decision region.
    convexity: dict[str, float] | None = None
    bounding_units: BoundingUnits | None = None
    axes: list[ShapeAxis] | None = None
    controls: ControlScores | None = None
    doubt: AlternativeVerdict | None = None
    leakage: EntityLeakage | None = None
    #: Each class is a single vector, so the finding does not generalise to new inputs.
    one_vector_for_each_class: bool | None = None
    shift: DistributionShift | None = None
    sensitivity: DetectionLimit | None = None
    unequal_spread: UnequalVariance | None = None
    seam: WraparoundErrors | None = None
    #: The variable found by ``discover``, or the XOR of two, that equals the concept.
    as_variables: ColumnMatch | None = None
    #: The numeric label was log-transformed, and scores are on that scale.
    log_scale: bool | None = None
    #: The numeric label is bounded and was logit-transformed, and scores are on that scale.
    logit_scale: bool | None = None
    #: The label values of the rows excluded as outliers, by row index.
    outliers: dict[int, float] | None = None
    #: The number of rows with an outlying norm that were rescaled to the median norm.
    shortened_rows: int | None = None

    @property
    def has_own_split(self) -> bool:
        """Whether the finding was scored on different test rows from the run's default split."""
        return bool(self.one_vector_for_each_class or (self.leakage and self.leakage.leaks))
