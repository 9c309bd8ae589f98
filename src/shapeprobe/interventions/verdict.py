"""Thresholds that turn measured effects into a verdict. Each tests an effect size and its confidence interval."""

from shapeprobe.interventions.effects import IntervalEstimate

#: An output expresses a concept if it orders this fraction of pairs correctly, significantly above chance.
MIN_AUROC, CONFIDENCE = 0.65, 0.998
#: A site is used if patching it closes this fraction of the gap between two rows' outputs.
MIN_SITE_FRACTION = 0.1
#: An edit works if it exceeds a random edit of equal norm by this fraction of the full patch's effect.
MIN_EDIT_FRACTION = 0.2


def is_expressed(auroc: IntervalEstimate, gap: float) -> bool:
    return auroc.value >= MIN_AUROC and auroc.low > 0.5 and gap > 0


def reaches_threshold(fraction: IntervalEstimate, threshold: float) -> bool | None:
    """Whether ``fraction`` is significantly positive and at least ``threshold``.

    The result is ``None``, inconclusive, if it is not but its interval reaches ``2 * threshold``.
    """
    if fraction.value >= threshold and fraction.low > 0:
        return True
    return False if fraction.high < 2 * threshold else None
