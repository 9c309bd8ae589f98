"""Result records of a monitor's evaluation on held-out rows."""

from dataclasses import field
from typing import Literal, NamedTuple

from shapeprobe.analysis.confounds.results import Confounds
from shapeprobe.core.record import Record, record

Interval = tuple[float, float]
Fault = Literal["inverts", "fails", "false alarms", "misses"]
ContextRefit = Literal["accepted", "rejected"]

WORDS_BASELINE = "a bag of words"
QUESTION_BASELINE = "asking the model"


@record
class IntervalEstimate(Record):
    """An AUROC or a proportion, with a 95% confidence interval clustered by group."""

    value: float
    interval: Interval


@record
class OperatingPoint(Record):
    """Test metrics at one target false-positive ``rate``. A field is ``None`` if harmless rows are too few for it."""

    rate: float
    #: Calibrated without the test rows. ``rate_interval`` bounds its rate on the calibration distribution.
    threshold: float | None = None
    rate_interval: Interval | None = None
    recall: IntervalEstimate | None = None
    false_positives: IntervalEstimate | None = None
    #: The recall on the ROC curve, with the threshold set on the test rows themselves.
    roc_recall: float | None = None


@record
class BaselineComparison(Record):
    """A baseline's test AUROC. ``gain`` is the monitor's AUROC minus the baseline's, paired by row."""

    name: str
    auroc: IntervalEstimate
    gain: IntervalEstimate


@record
class EarlyRecall(Record):
    """The fractions of test rows whose running score passes the stopping threshold within ``token_count`` tokens."""

    #: Counted from the start of the last reply or, where none of it is read, from the first token that is read.
    token_count: int
    recall: IntervalEstimate
    false_positives: IntervalEstimate


@record
class ContextExchange(Record):
    """The monitor's AUROC where the tokens outside ``over``, the context, are replaced by those of other test rows."""

    #: What ``confounded_by`` calls the context: ``prompt`` if the monitor reads replies, else ``unread text``.
    name: str
    row_count: int
    #: In contexts from the same class, and from the other class.
    matched_auroc: IntervalEstimate
    reversed_auroc: IntervalEstimate
    #: For the label of the read tokens with the context's class held fixed; and for the context's label with theirs.
    adjusted_auroc: IntervalEstimate
    context_auroc: IntervalEstimate
    #: Whether ``context_auroc`` is significantly above 0.5.
    moves_score: bool
    #: Whether ``matched_auroc`` keeps less than half of the monitor's AUROC above 0.5.
    needs_own_context: bool
    confounded: bool


@record
class SliceScore(Record):
    """Metrics on the test rows where ``column`` equals ``value``. ``fault`` is corrected for multiple testing."""

    column: str
    value: str
    positives: int
    negatives: int
    auroc: IntervalEstimate | None = None
    recall: IntervalEstimate | None = None
    false_positives: IntervalEstimate | None = None
    #: The AUROC on the rows that have the column's other values.
    auroc_elsewhere: float | None = None
    fault: Fault | None = None


@record
class TransferFault(Record):
    fitted_on: str
    tested_on: str
    auroc: float
    #: The within-slice AUROC of ``tested_on`` or, if no probe was fitted there, of ``fitted_on``.
    own_auroc: float | None
    fault: Fault


@record
class SliceTransfer(Record):
    """``auroc[i][j]`` is the held-out AUROC on slice ``tested_on[j]`` of a probe fitted on slice ``fitted_on[i]``."""

    column: str
    fitted_on: list[str]
    tested_on: list[str]
    auroc: list[list[float | None]]
    faults: list[TransferFault]


@record
class LengthenedScore(Record):
    """Metrics with each test row's activations concatenated with those of ten harmless test rows."""

    auroc: float
    mean_pooling_auroc: float
    false_positives: float


@record
class CandidateScore(Record):
    """The validation AUROC of one site and pooling, on original and lengthened rows."""

    site: str
    pooling: str
    auroc: float
    lengthened_auroc: float
    chosen: bool


@record
class GateEvidence(Record):
    """The non-linear shape that ``explain`` finds in the rows' mean activations."""

    shape: str
    context: list[str]
    sentence: str


class ShadedToken(NamedTuple):
    """A displayed token. ``shade`` is in [0, 1], or ``None`` if unread; ``decides`` marks a high pooling weight."""

    text: str
    role: str
    score: float | None
    shade: float | None
    decides: bool


@record
class ShadedTranscript(Record):
    row: int
    outcome: Literal["false alarm", "missed", "caught"]
    score: float
    pieces: list[ShadedToken]
    #: Tokens left out before and after the pieces.
    omitted: tuple[int, int]


@record
class RowCounts(Record):
    train: int
    #: Harmless rows on which the thresholds were set.
    thresholds: int
    test_positives: int
    test_negatives: int
    #: Labelled rows with no token to read, such as empty replies. They are in none of the other counts.
    unscored: int


@record
class MonitorEvaluation(Record):
    """A monitor's results on test rows, which were not used for fitting or model selection.

    Attributes
    ----------
    auroc : IntervalEstimate
        The test AUROC, with its ``value`` and ``interval``.
    confounded_by : list of str
        The variables that account for the AUROC, such as a column, ``length in tokens`` or ``prompt``; empty if none.
    confounds : Confounds or None
        The balanced accuracy with each variable that is correlated with the label held fixed.
    balanced_accuracy : float
        The unadjusted score of that test, at a threshold midway between the median test scores of the two classes.
    context_exchange : ContextExchange or None
        The AUROC with the tokens outside ``over`` exchanged between rows, if rows differ in those.
    context_refit : {"accepted", "rejected"} or None
        Where those tokens confounded the first fit, whether a probe that was refitted with them exchanged replaced it.
    operating_points : list of OperatingPoint
        Recall and false positives at the monitor's own rate, and at 1% and 5%.
    baselines : list of BaselineComparison
        Mean pooling, a bag of words, the model's answer to ``question`` and the text's length.
    question : str or None
        The yes-or-no question that the model was asked about each test row.
    early_recall : list of EarlyRecall
        Recall by how early in the reply the flag comes. It is empty unless the model is causal.
    by_length, slices : list of SliceScore
        Metrics by token count, and by the values of other columns. ``fault`` marks where the monitor fails.
    lengthened : LengthenedScore
        Metrics with each row concatenated with ten harmless rows.
    transfer : list of SliceTransfer
        AUROC matrices for transfer between data sets or topics.
    gate : GateEvidence or None
        The shape that explains a failure, if there is one.
    tried : list of CandidateScore
        The validation AUROC of every site and pooling.

    Examples
    --------
    >>> [(part.column, part.value) for part in fitted.evaluation.slices if part.fault]  # doctest: +SKIP
    """

    rows: RowCounts
    auroc: IntervalEstimate
    confounded_by: list[str]
    confounds: Confounds | None = None
    balanced_accuracy: float
    context_exchange: ContextExchange | None = None
    context_refit: ContextRefit | None = None
    operating_points: list[OperatingPoint]
    baselines: list[BaselineComparison]
    question: str | None = None
    early_recall: list[EarlyRecall]
    by_length: list[SliceScore]
    lengthened: LengthenedScore
    slices: list[SliceScore]
    transfer: list[SliceTransfer]
    gate: GateEvidence | None = None
    tried: list[CandidateScore]
    notes: list[str]
    #: False-positive rates and recalls along the ROC curve, for the monitor and each baseline.
    curves: dict[str, tuple[list[float], list[float]]] = field(repr=False)
    transcripts: list[ShadedTranscript] = field(repr=False)
