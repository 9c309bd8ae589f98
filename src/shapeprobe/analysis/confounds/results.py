"""The results of testing one probe for confounds. Scores are on test rows, in the metric of the finding."""

from shapeprobe.core.record import Record, record


@record
class ConfoundTest(Record):
    """The probe's score with one variable, or several together, held fixed."""

    variables: list[str]
    #: The score of predicting the label from these variables alone, and its 95% interval.
    own_accuracy: float
    own_interval: list[float]
    #: The probe's score with these variables held fixed, and its 95% interval.
    adjusted_accuracy: float
    adjusted_interval: list[float]
    #: Whether the adjusted score is significantly below the unadjusted one.
    score_drops: bool
    #: Whether the probe is not shown to beat its baseline with the correlation reversed.
    confounded: bool


@record
class BalancedRefit(Record):
    """The adjusted score of a probe refitted on rows weighted to make the label independent of the confounds."""

    adjusted_accuracy: float
    adjusted_interval: list[float]
    #: Whether this probe is significantly above its baseline with the confounds held fixed.
    beats_baseline: bool


@record
class Confounds(Record):
    """The variables associated with the label, and the probe's scores with them held fixed."""

    tests: list[ConfoundTest]
    #: The variables that account for the probe's score.
    confounded_by: list[str]
    #: The variables of which the label is a function. They cannot be held fixed.
    determined_by: list[str]
    #: Row indices where the label differs most from what ``confounded_by`` predicts.
    discordant_rows: list[int] | None = None
    refit: BalancedRefit | None = None
