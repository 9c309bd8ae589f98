"""Selecting the positive class, and conformal thresholds for a given false-positive rate."""

import math
from collections.abc import Sequence

from scipy.special import betaincinv
from torch import Tensor

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.text import BOOLEAN_ALIASES


def normalise_class_name(name: object) -> str:
    """Return the canonical form of a class name: case-folded, with 1.0, true and yes mapped to 1, and likewise 0."""
    word = str(name).strip().casefold().removesuffix(".0")
    return BOOLEAN_ALIASES.get(word, word)


def find_class_index(classes: Sequence[str], name: object, concept: str) -> int:
    """Return the index of ``name`` in ``classes``: an exact match, or else the unique match after normalisation."""
    if str(name) in classes:
        return classes.index(str(name))
    matches = [
        index
        for index, candidate in enumerate(classes)
        if normalise_class_name(candidate) == normalise_class_name(name)
    ]
    if len(matches) != 1:
        raise unknown(f"{concept} class", name, classes)
    return matches[0]


def infer_positive_index(classes: Sequence[str]) -> int | None:
    """Return the index of the true class of Boolean ``classes``, else ``None``: a guess could invert a monitor."""
    names = [normalise_class_name(name) for name in classes]
    return names.index("1") if sorted(names) in (["0", "1"], ["-1", "1"]) else None


def require_positive_index(classes: Sequence[str]) -> int:
    if (index := infer_positive_index(classes)) is None:
        raise InputError(f"say which class to flag with --positive, or positive=: {format_names(classes)}")
    return index


def count_required_negatives(false_positive_rate: float) -> int:
    return math.ceil(1 / false_positive_rate - 1 - 1e-9)


def compute_conformal_rank(
    count: int, false_positive_rate: float, row_description: str = "validation negatives"
) -> int:
    """Return the 1-based rank among ``count`` sorted negatives whose expected exceedance rate is within the limit."""
    if not 0 < false_positive_rate < 1:
        raise InputError(f"the false-positive rate must be between 0 and 1, not {false_positive_rate}")
    rank = max(math.ceil((count + 1) * (1 - false_positive_rate) - 1e-9), 1)
    if rank > count:
        raise InputError(
            f"{count} {row_description} support a false-positive rate no lower than {1 / (count + 1):.2g};"
            f" {false_positive_rate:g} needs {count_required_negatives(false_positive_rate):,}"
        )
    return rank


def interpolate_threshold(negatives: Tensor, false_positive_rate: float) -> float:
    """Interpolate a threshold between two sorted ``negatives``, since rounding the rank up would reduce recall.

    With few negatives, rounding can halve the false-positive rate. Where the score density decreases in the upper tail,
    linear interpolation is conservative.
    """
    rank = compute_conformal_rank(len(negatives), false_positive_rate, "harmless rows")
    fraction = min(max(rank - (len(negatives) + 1) * (1 - false_positive_rate), 0), 1)
    upper, lower = float(negatives[rank - 1]), float(negatives[max(rank - 2, 0)])
    return upper - fraction * (upper - lower)


def compute_rate_interval(count: int, false_positive_rate: float) -> tuple[float, float]:
    """Return a 95% interval for the true false-positive rate of a threshold from ``count`` negatives.

    Over samples of negatives, that rate has a beta distribution.
    """
    compute_conformal_rank(count, false_positive_rate, "harmless rows")
    rank = (count + 1) * (1 - false_positive_rate)
    low, high = betaincinv(count + 1 - rank, rank, [0.025, 0.975])
    return float(low), float(high)
