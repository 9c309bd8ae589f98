"""Find the words that discriminate one set of texts from the rest."""

import re
from collections import Counter
from collections.abc import Iterable
from math import log, sqrt

_MAX_WORD_COUNT = 8


def count_words(texts: Iterable[str]) -> Counter[str]:
    """Return the document frequency of each word in ``texts``."""
    return Counter(word for text in texts for word in set(re.findall(r"\w+", text.lower())))


def find_discriminative_words(counts: Counter[str], other_counts: Counter[str], size_ratio: float = 1.0) -> list[str]:
    """Return the words significantly more frequent in ``counts`` than in ``other_counts``.

    ``size_ratio`` is the number of texts behind ``counts`` divided by the number behind ``other_counts``.
    """
    z = {
        word: log((n + size_ratio) / (other_counts[word] + 1) / size_ratio)
        / sqrt(1 / (n + 1) + 1 / (other_counts[word] + 1))
        for word, n in counts.items()
        # In a small set of texts, one occurrence of a rare word is a large fraction.
        if n > 3 * size_ratio * other_counts[word] and n > 3
    }
    return [word for word in sorted(z, key=lambda word: (-z[word], word))[:_MAX_WORD_COUNT] if z[word] > 2]
