"""Pairs of prompts that differ in one respect, divided into named slots, with an answer for each prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from shapeprobe.core.errors import InputError, format_names

#: A text, or an ordered mapping from slot names to texts.
SlottedPrompt = str | Mapping[str, str]
CharacterRange = tuple[int, int]


@dataclass(frozen=True, eq=False)
class MinimalPairs:
    """Pairs of prompts for a language model. Create them with ``MinimalPairs.of``.

    A patch at a slot goes from its last token in one member to its last token in the other, so the two may differ in
    length. Every pair is patched in both directions.

    Attributes
    ----------
    texts, answers : list of str
        The first members of all the pairs, then the second members; and the word that should follow each.
    slots : dict
        For each slot, its span of characters in each text.

    Examples
    --------
    >>> pairs = sp.MinimalPairs.of(["The old pilot near it"], ["The pilots near it"], answers=("is", "are"))
    >>> [pairs.texts[0][slice(*spans[0])] for spans in pairs.slots.values()]
    [' old pilot', ' near', ' it']
    """

    texts: list[str]
    answers: list[str]
    slots: dict[str, list[CharacterRange]]

    @classmethod
    def of(
        cls,
        first: Sequence[SlottedPrompt],
        second: Sequence[SlottedPrompt],
        *,
        answers: tuple[str | Sequence[str], str | Sequence[str]],
    ) -> "MinimalPairs":
        """Pair each prompt of ``first`` with the prompt at the same index in ``second``.

        Parameters
        ----------
        first, second
            The prompts of each class. A prompt is a text, or a mapping from slot names to texts, which are concatenated
            unchanged. A slot that is empty in any prompt, or precedes every difference, is not patched. A plain text
            gets three slots: the ``difference``, the ``next`` word, and the ``last`` word.
        answers
            The continuations of the first and of the second prompts: one word for all pairs, or one for each. Only the
            first token is scored, tokenised in the context of its prompt.

        Returns
        -------
        MinimalPairs

        Examples
        --------
        >>> one, many = ({"subject": noun, "place": " in front of the car"} for noun in ("A pilot", "Two old pilots"))
        >>> list(sp.MinimalPairs.of([one], [many], answers=(["is"], ["were"])).slots)
        ['subject', 'place']
        """
        if isinstance(first, str) or isinstance(second, str) or isinstance(answers, str) or len(answers) != 2:
            raise InputError("first and second must be lists of prompts, and answers a tuple with an entry for each")
        prompts, pair_count = [*first, *second], len(first)
        sides = [[side] * pair_count if isinstance(side, str) else list(side) for side in answers]
        if not pair_count or {len(second), *map(len, sides)} != {pair_count}:
            sizes = format_names(f"{len(side):,}" for side in (first, second, *sides))
            raise InputError(f"first, second and answers need one entry per pair, but their counts are {sizes}")
        words = [*sides[0], *sides[1]]
        if invalid := [row for row, word in enumerate(words) if not isinstance(word, str) or not word]:
            raise InputError(f"an answer of pair {invalid[0] % pair_count} is not a word: {words[invalid[0]]!r}")
        parts = [{"": prompt} if isinstance(prompt, str) else prompt for prompt in prompts]
        for row, named in enumerate(parts):
            if not isinstance(named, Mapping) or not all(isinstance(part, str) for part in named.values()):
                raise InputError(
                    f"a prompt of pair {row % pair_count} is neither a text nor a mapping of slots to texts"
                )
            if set(named) != set(parts[0]):
                raise InputError(f"pair {row % pair_count} does not have the slots of the first prompt")
        texts = ["".join(named.values()) for named in parts]
        if identical := [row for row in range(pair_count) if texts[row] == texts[row + pair_count]]:
            raise InputError(f"first[{identical[0]}] and second[{identical[0]}] are the same text; they must differ")
        paired_texts = texts[pair_count:] + texts[:pair_count]
        find = _infer_slots if isinstance(prompts[0], str) else None
        spans = [
            find(text, paired_text) if find else _locate_named_slots(named)
            for named, text, paired_text in zip(parts, texts, paired_texts, strict=True)
        ]
        slots = {name: [text_spans[name] for text_spans in spans] for name in spans[0]}
        usable = {name: ranges for name, ranges in slots.items() if _can_differ(ranges, texts, paired_texts)}
        if not usable:
            raise InputError("no slot can be patched: each is empty in some prompt or precedes every difference")
        return cls(texts, words, usable)

    def __len__(self) -> int:
        return len(self.texts) // 2

    def take(self, pairs: Sequence[int]) -> "MinimalPairs":
        """Select pairs by index.

        Parameters
        ----------
        pairs
            The indices of the pairs, in the order to return them.

        Returns
        -------
        MinimalPairs

        Examples
        --------
        >>> len(pairs.take([0, 0]))
        2
        """
        rows = [*pairs, *(pair + len(self) for pair in pairs)]
        slots = {name: [spans[row] for row in rows] for name, spans in self.slots.items()}
        return MinimalPairs([self.texts[row] for row in rows], [self.answers[row] for row in rows], slots)

    def __repr__(self) -> str:
        return f"MinimalPairs({len(self):,} pairs, slots {format_names(self.slots)})"


def _locate_named_slots(parts: Mapping[str, str]) -> dict[str, CharacterRange]:
    ends = accumulate(map(len, parts.values()))
    return {name: (end - len(part), end) for (name, part), end in zip(parts.items(), ends, strict=True)}


def _infer_slots(text: str, paired_text: str) -> dict[str, CharacterRange]:
    """Locate the three default slots of ``text``. An insertion's ``difference`` includes the next shared word."""
    words, other_words = (re.findall(r"\s*(?:\w+|[^\w\s])|\s+", side) for side in (text, paired_text))
    if not words or not other_words:
        raise InputError(f"a prompt is empty in the pair {text!r:.60}, {paired_text!r:.60}")
    max_common = min(len(words), len(other_words)) - 1
    prefix_count = min(_count_common_words(words, other_words), max_common)
    suffix_count = min(_count_common_words(words[::-1], other_words[::-1]), max_common - prefix_count)
    starts, end = [0, *accumulate(map(len, words))], len(words) - suffix_count
    next_index = min(end, len(words) - 1)
    return {
        "difference": (starts[prefix_count], starts[end]),
        "next": (starts[next_index], starts[next_index + 1]),
        "last": (starts[-2], starts[-1]),
    }


def _count_common_words(words: list[str], other_words: list[str]) -> int:
    return sum(takewhile(bool, map(str.__eq__, words, other_words)))


def _can_differ(spans: list[CharacterRange], texts: list[str], paired_texts: list[str]) -> bool:
    """Whether the slot is never empty and reaches a difference; earlier activations are equal in both prompts."""
    ends = [end for start, end in spans if end > start]
    return len(ends) == len(spans) and any(
        t[:end] != w[:end] for end, t, w in zip(ends, texts, paired_texts, strict=True)
    )
