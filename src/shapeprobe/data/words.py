"""Joining a list of words into the text that the model reads."""

from collections.abc import Iterable


class AttachedWord(str):
    """A word with no space before it, such as ``n't`` in ``don't`` or a final period."""

    __slots__ = ()


def join_words(words: Iterable[str]) -> tuple[str, list[tuple[int, int]]]:
    """Join ``words`` with a space before each but an ``AttachedWord``; return the text and each word's span."""
    text, spans = "", list[tuple[int, int]]()
    for word in words:
        if spans and not isinstance(word, AttachedWord):
            text += " "
        spans.append((len(text), len(text) + len(word)))
        text += word
    return text, spans
