"""Finding the numbers that stand for a missing label, such as PyTorch's ``ignore_index`` of −100."""

import numpy as np
from numpy.typing import NDArray

MISSING_CODES = (-99999, -9999, -999, -100, -99, -1, 999, 9999, 99999)
#: A code is isolated if its distance from the other values exceeds this multiple of their largest spacing.
_ISOLATION_RATIO = 10
#: A code is a spike if its row count exceeds this multiple of that of each of the nearest values.
_SPIKE_RATIO = 3
_NEIGHBOUR_COUNT = 10
#: A positive code must also exceed this multiple of the largest other value, so that a price of 999 is kept.
_MIN_POSITIVE_CODE_RATIO = 4


def find_missing_codes(values: NDArray[np.float64], *, keep_ambiguous: bool) -> list[int]:
    """Return the ``MISSING_CODES`` among the finite ``values`` that are outliers from the other values.

    An isolated code is always missing. Two ambiguous cases are missing unless ``keep_ambiguous`` is set: −1 as the only
    negative value, and a spike at another negative code.
    """
    levels, counts = np.unique(values, return_counts=True)
    is_code = np.isin(levels, MISSING_CODES)
    others, other_counts = levels[~is_code], counts[~is_code]
    if not len(others):
        return []
    codes = []
    for code, count in zip(levels[is_code], counts[is_code], strict=True):
        if len(others) == 1 and (code == -1 or others[0] not in (0, 1)):
            continue  # Two classes, such as −1 and 1.
        distance = others[0] - code if code < 0 else code - others[-1]
        is_isolated = distance > min(np.ptp(others), _ISOLATION_RATIO * np.diff(others).max(initial=0))
        if code > 0:
            is_isolated, is_ambiguous = is_isolated and code > _MIN_POSITIVE_CODE_RATIO * others[-1], False
        elif code == -1:
            is_ambiguous = bool(others[0] >= 0)
        else:
            neighbours = np.argsort(abs(others - code))[:_NEIGHBOUR_COUNT]
            is_ambiguous = bool(count > _SPIKE_RATIO * other_counts[neighbours].max())
        if is_isolated or (is_ambiguous and not keep_ambiguous):
            codes.append(int(code))
    return codes
