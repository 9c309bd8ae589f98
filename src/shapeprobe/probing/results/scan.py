"""The linear and MLP probes' scores for one site and one concept."""

from dataclasses import field

from shapeprobe.analysis.confounds.results import Confounds
from shapeprobe.core.record import Record, record
from shapeprobe.probing.results.evidence import ControlScores
from shapeprobe.probing.results.readings import RowPredictions


@record
class ScanMember(Record):
    concept: str
    linear_accuracy: float
    mlp_accuracy: float


@record
class ScanCell(Record):
    """The probe scores of one site and concept, on test rows. Unprefixed fields describe the linear probe."""

    site: str
    concept: str
    accuracy: float
    interval: list[float]
    metric: str
    baseline: float
    linear_accuracy: float
    plain_accuracy: float
    auroc: float | None
    mlp_accuracy: float
    mlp_interval: list[float]
    mlp_plain_accuracy: float
    mlp_auroc: float | None
    ceiling_accuracy: float
    #: The better probe's score on validation rows, and whether that is the concept's highest at any site.
    validation_accuracy: float
    best: bool = False
    #: The variables that account for the linear probe's score, and the tests behind them.
    confounded_by: list[str] = field(default_factory=list)
    confounds: Confounds | None = None
    #: The test score of a linear bag-of-words model.
    bag_of_words: float | None = None
    #: The numeric label was log-transformed, and scores are on that scale.
    log_scale: bool | None = None
    #: The numeric label was logit-transformed, and scores are on that scale.
    logit_scale: bool | None = None
    members: list[ScanMember] | None = None
    controls: ControlScores | None = None
    #: The linear probe's predictions on the test rows, by concept.
    readings: dict[str, RowPredictions] = field(default_factory=dict, repr=False)
