"""Result records of interventions.

A rate is a fraction of held-out pairs with different labels. An effect is the mean change in the log odds of the
source's class against the row's; for a numeric label, the mean change in the output toward the source's. Intervals have
95% confidence.
"""

from typing import Literal

from shapeprobe.core.record import Record, record

Verdict = Literal["used", "used in another way", "not used", "cannot be tested"]


@record
class Interchange(Record):
    """The scores of the alignment search and of its controls."""

    #: The smallest sufficient rank; 0 if no search was run because the site does not affect the output.
    rank: int
    #: The rate of predicting the source's class, or of a numeric output nearer the source's than the baseline.
    interchange_accuracy: float
    random_subspace: float
    random_subspace_same_size: float | None = None
    no_patch: float
    full_patch: float
    pairs: int
    #: Whether the unedited output separates the labels, and the fraction of pairs that it orders correctly.
    expressed: bool
    output_auroc: float
    #: The effect of replacing the input by its source, and the fraction of it that the full patch achieves.
    #: These involve no fitting, so they include the training pairs.
    gap: float
    site_share: float | None = None
    site_share_interval: list[float] | None = None
    #: Whether ``site_share`` reaches ``MIN_SITE_FRACTION``; ``None`` if inconclusive.
    site_used: bool | None
    full_effect: float
    #: The ``_share`` fields below are fractions of ``full_effect``.
    interchange_effect: float | None = None
    interchange_share: float | None = None
    interchange_share_interval: list[float] | None = None
    random_subspace_share: float | None = None
    #: The effect of the same search on arbitrary answer words. ``selectivity`` is ``interchange_effect`` minus it.
    arbitrary_words_effect: float | None = None
    arbitrary_words_share: float | None = None
    selectivity: float | None = None
    by_rank: dict[str, float] | None = None
    interchange_others_kept: float | None = None
    interchange_others_divergence: float | None = None
    interchange_side_effect: bool | None = None
    #: The mean distance from an edited row to the nearest training row, relative to that of an unedited row.
    interchange_distance: float | None = None
    untrained_network: float | None = None


@record
class Edit(Record):
    """The scores of writing each source's label through the fitted shape, and of a random edit of equal norm."""

    edit: str
    #: Among rows that did not already predict the written label, the fraction that do after the edit.
    edit_success: float
    #: The minimum fraction of unchanged predictions over the other outputs; ``None`` if there are none.
    others_kept: float | None
    #: The largest mean KL divergence of another output, or of the rest of the next-token distribution, in nats.
    others_divergence: float | None = None
    large_side_effect: bool | None = None
    random_edit: float
    edit_effect: float
    edit_effect_interval: list[float]
    edit_share: float | None = None
    edit_share_interval: list[float] | None = None
    random_edit_share: float | None = None
    #: Whether the effect exceeds the random edit's by ``MIN_EDIT_FRACTION``; ``None`` if inconclusive.
    edit_works: bool | None
    #: For a numeric label: the regression of output change on written change, and the slope between unedited rows.
    correlation: float | None = None
    slope: float | None = None
    natural_slope: float | None = None
    #: The mean norm of the edit, relative to the mean distance of a row from the centroid.
    edit_size: float
    edit_distance: float


@record
class EffectAdjustment(Record):
    """The fraction of an effect that remains with ``variables`` held fixed."""

    variables: list[str]
    #: As a fraction of the effect without this adjustment; ``None`` where no pairs could be matched.
    retained: float | None = None
    interval: list[float] | None = None
    #: The same fraction of the probe's response. It is small where the probe reads the variables too.
    probe_retained: float | None = None
    #: Whether enough remains to be evidence of use; ``None`` where that cannot be decided.
    survives: bool | None
