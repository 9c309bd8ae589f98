"""Which modules have their ``generate`` method wrapped by a monitor."""

from collections import Counter

from torch import nn

#: The number of open watches, by the ``id`` of their module.
watch_counts: Counter[int] = Counter()


def is_watched(module: nn.Module) -> bool:
    return watch_counts[id(module)] > 0
