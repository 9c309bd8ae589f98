"""Converting scikit-learn's ``random_state`` parameter to an integer seed."""

from numbers import Integral

import numpy as np

from shapeprobe.core.errors import InputError

RandomState = int | np.random.RandomState | None

_SEED_LIMIT = 2**32


def resolve_seed(random_state: RandomState) -> int:
    """Return the seed of one fit. ``None`` draws from system entropy, not from the global random state."""
    if random_state is None:
        random_state = np.random.RandomState()
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(_SEED_LIMIT, dtype=np.int64))
    if isinstance(random_state, Integral) and 0 <= int(random_state) < _SEED_LIMIT:
        return int(random_state)
    raise InputError(
        f"random_state must be an integer from 0 to 2**32 - 1, a numpy.random.RandomState or None, not {random_state!r}"
    )
