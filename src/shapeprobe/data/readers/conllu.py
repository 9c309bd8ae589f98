"""Reading a CoNLL-U treebank: a row for each sentence, and a label for each of its words."""

from collections.abc import Iterator

import pandas as pd

from shapeprobe.core.text import format_count
from shapeprobe.data.readers.parsed_table import ParsedTable
from shapeprobe.data.words import AttachedWord

_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_NO_VALUE = "_"

#: The fields of one line, or a word with its labels.
ConlluEntry = dict[str, str]


def read_conllu(text: str) -> ParsedTable:
    """Parse ``text`` into the columns ``words``, ``upos``, ``xpos``, ``deprel`` and one for each feature.

    Joining the ``words`` gives the sentence as it was written. So a contraction that is not the concatenation of its
    syntactic words, such as French "du" for "de le", is one word with no labels.
    """
    sentences, empty_node_count = [], 0
    for entries in _parse_sentences(text):
        empty_node_count += sum("." in entry["id"] for entry in entries)
        sentences.append(list(_build_words(entries)))
    names = dict.fromkeys(name for sentence in sentences for word in sentence for name in word)
    table = pd.DataFrame({name: [[word.get(name) for word in sentence] for sentence in sentences] for name in names})
    notes = [f"left out {format_count(empty_node_count, 'empty node')}"] if empty_node_count else []
    if unlabelled_count := sum(len(word) == 1 for sentence in sentences for word in sentence):
        notes.append(
            f"read {format_count(unlabelled_count, 'word')} with no labels, such as contractions of several words"
        )
    return ParsedTable(table, tuple(notes), concepts=tuple(n for n in ("upos", "deprel") if n in names), by_token=True)


def _parse_sentences(text: str) -> Iterator[list[ConlluEntry]]:
    entries: list[ConlluEntry] = []
    word_count = 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        fields = line.rstrip("\r").split("\t")
        if not line.strip():
            if word_count:
                yield entries
            entries, word_count = [], 0
        elif not line.startswith("#"):
            if len(fields) != len(_FIELDS):
                raise ValueError(
                    f"line {number:,} has {len(fields)} fields, but the tab-separated CoNLL-U format has {len(_FIELDS)}"
                )
            if "." not in fields[0] and fields[0].partition("-")[0] != str(word_count + 1):
                raise ValueError(f"line {number:,} has the id {fields[0]!r}, but the expected id is {word_count + 1}")
            word_count += fields[0].isdecimal()
            entries.append(dict(zip(_FIELDS, fields, strict=True)))


def _build_words(entries: list[ConlluEntry]) -> Iterator[ConlluEntry]:
    words = [entry for entry in entries if entry["id"].isdecimal()]
    multiword_tokens = {int(entry["id"].partition("-")[0]) - 1: entry for entry in entries if "-" in entry["id"]}
    start, is_attached = 0, False
    while start < len(words):
        token = multiword_tokens.get(start, words[start])
        end = max(int(token["id"].rpartition("-")[2]), start + 1)
        parts = [(word["form"], _get_labels(word)) for word in words[start:end]]
        if "".join(form for form, _ in parts) != token["form"]:
            parts = [(token["form"], {})]
        for index, (form, labels) in enumerate(parts):
            yield {"words": AttachedWord(form) if is_attached or index else form} | labels
        start, is_attached = end, "SpaceAfter=No" in token["misc"].split("|")


def _get_labels(word: ConlluEntry) -> ConlluEntry:
    features = dict(feature.split("=", 1) for feature in word["feats"].split("|") if "=" in feature)
    return {name: word[name] for name in ("upos", "xpos", "deprel") if word[name] != _NO_VALUE} | features
