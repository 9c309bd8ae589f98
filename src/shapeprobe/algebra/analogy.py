"""Analogies "a is to b as c is to ?", scored with the input words both excluded and allowed.

3CosAdd ranks a word x by ``cos(x, b) − cos(x, a) + cos(x, c)``. 3CosMul (Levy and Goldberg 2014) ranks it
by ``s(x, b) · s(x, c) / (s(x, a) + ε)`` with ``s = (1 + cos) / 2``.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.algebra.vectors import WordVectors
from shapeprobe.core.errors import InputError, first_line
from shapeprobe.core.files import PathLike, existing
from shapeprobe.core.numerics import apply_linear

Questions = Mapping[str, Sequence[Sequence[str]]]

_EPSILON = 1e-6
_WORD_BATCH_SIZE = 2048
_QUESTION_BATCH_SIZE = 96
_METHODS = ("3cosadd", "3cosmul")


class Neighbour(TypedDict):
    word: str
    row: int
    score: float
    is_input: bool


class Analogy(TypedDict):
    question: list[str]
    answer: str
    answer_including_inputs: str
    residual: float
    relative_residual: float
    neighbours: dict[str, list[Neighbour]]


class AnalogyAccuracies(TypedDict):
    """Accuracy with the input words excluded and included; ``None`` if no question is in the vocabulary."""

    accuracy_excluding_inputs: float | None
    accuracy_including_inputs: float | None


# This key is not an identifier.
_Multiplicative = TypedDict("_Multiplicative", {"3cosmul": AnalogyAccuracies})


class AnalogyCounts(AnalogyAccuracies, _Multiplicative):
    questions: int
    skipped: int


class SectionScores(AnalogyCounts):
    section: str


class AnalogyScores(AnalogyCounts):
    sections: list[SectionScores]


def _combine_similarities(method: str, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return b - a + c if method == "3cosadd" else (1 + b) * (1 + c) / (2 * (1 + a) + 4 * _EPSILON)


def analogy(vectors: Any, a: str, b: str, c: str, *, neighbours: int = 5) -> Analogy:
    """Solve "a is to b as c is to ?".

    Parameters
    ----------
    vectors
        ``WordVectors``, or a model or file to load them from.
    a, b, c
        Three words of the vocabulary.
    neighbours
        How many of the nearest words to list.

    Returns
    -------
    dict
        The 3CosAdd ``answer`` and ``answer_including_inputs``; the ``residual``, which is the distance from ``b − a +
        c`` to the answer, and ``relative_residual``, that as a fraction of ``‖b − a‖``; and the ``neighbours`` by each
        method.

    Examples
    --------
    >>> table = np.array([[1.0, 0, 0], [0, 1, 0], [1, 0, 1], [0, 1, 1]])
    >>> vectors = sp.WordVectors(["man", "woman", "king", "queen"], table)
    >>> sp.analogy(vectors, "man", "woman", "king")["answer"]
    'queen'
    """
    vectors = WordVectors.load(vectors)
    input_vectors = vectors[[a, b, c]]
    cosines = torch.cat([normalize(block) @ normalize(input_vectors).T for block in vectors.table.split(50_000)]).T
    inputs, rankings = {vectors.key(word) for word in (a, b, c)}, {}
    for method in _METHODS:
        scores, rows = _combine_similarities(method, *cosines).topk(min(neighbours + 12, cosines.shape[1]))
        ranked: list[Neighbour] = [
            {
                "word": vectors.shown(row),
                "row": row,
                "score": score,
                "is_input": vectors.key(vectors.words[row] or "") in inputs,
            }
            for score, row in zip(scores.tolist(), rows.tolist(), strict=True)
        ]
        rankings[method] = ranked
    if (answer := next((entry for entry in rankings["3cosadd"] if not entry["is_input"]), None)) is None:
        raise InputError(f"the vocabulary contains no word other than {a!r}, {b!r} and {c!r}")
    residual = float((input_vectors[1] - input_vectors[0] + input_vectors[2] - vectors.table[answer["row"]]).norm())
    return {
        "question": [a, b, c],
        "answer": answer["word"],
        "answer_including_inputs": rankings["3cosadd"][0]["word"],
        "residual": residual,
        "relative_residual": residual / max(float((input_vectors[1] - input_vectors[0]).norm()), 1e-30),
        "neighbours": {method: ranked[:neighbours] for method, ranked in rankings.items()},
    }


def read_questions(path: PathLike) -> dict[str, list[list[str]]]:
    """Parse four words per line, separated by whitespace, commas or semicolons. ``: name`` starts a section."""
    path, sections, name = existing(path), dict[str, list[list[str]]](), "all"
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (ValueError, OSError) as error:
        raise InputError(f"cannot read {path} as UTF-8 text: {first_line(error)}") from error
    for line_number, line in enumerate(lines, 1):
        words = (
            line.split()
            if len(line.split()) == 4 and "," not in line
            else line.replace(",", " ").replace(";", " ").split()
        )
        if line.lstrip().startswith(":"):
            name = line.strip(" \t:,;")
        elif len(words) == 4:
            sections.setdefault(name, []).append(words)
        elif words and not line.startswith("#"):
            raise InputError(f"line {line_number} of {path} has {len(words)} words, not 4: {line.strip()[:60]!r}")
    return sections


def score_analogies(vectors: Any, questions: PathLike | Questions) -> AnalogyScores:
    """Score a set of analogies, overall and by section.

    Parameters
    ----------
    vectors
        ``WordVectors``, or a model or file to load them from.
    questions
        A file with four words to a line, where ``: name`` opens a section; or a mapping of section to such lists.

    Returns
    -------
    dict
        The number of ``questions`` scored and ``skipped``; 3CosAdd's ``accuracy_excluding_inputs`` and
        ``accuracy_including_inputs``; the same two under ``3cosmul``; and all these for each of the ``sections``.

    Examples
    --------
    >>> table = np.array([[1.0, 0, 0], [0, 1, 0], [1, 0, 1], [0, 1, 1]])
    >>> vectors = sp.WordVectors(["man", "woman", "king", "queen"], table)
    >>> sp.score_analogies(vectors, {"royal": [["man", "woman", "king", "queen"]]})["accuracy_excluding_inputs"]
    1.0
    """
    sections = read_questions(questions) if isinstance(questions, str | os.PathLike) else questions
    vectors = WordVectors.load(vectors)
    answerable = {
        name: [q for q in section if all(word in vectors for word in q)] for name, section in sections.items()
    }
    rows = torch.tensor([[vectors.row(word) for word in q] for section in answerable.values() for q in section])
    if not len(rows):
        raise InputError(f"all {sum(map(len, sections.values())):,} questions contain an out-of-vocabulary word")
    is_correct = _answer_questions(vectors, rows)

    def summarise_results(outcomes: Tensor, total: int) -> AnalogyCounts:
        accuracies = outcomes.double().mean(-1).tolist() if outcomes.shape[-1] else [[None, None]] * 2
        by_method = [
            AnalogyAccuracies(accuracy_excluding_inputs=pair[0], accuracy_including_inputs=pair[1])
            for pair in accuracies
        ]
        return {
            "questions": outcomes.shape[-1],
            "skipped": total - outcomes.shape[-1],
            **by_method[0],
            "3cosmul": by_method[1],
        }

    section_outcomes = is_correct.split([len(section) for section in answerable.values()], -1)
    by_section: list[SectionScores] = [
        {"section": name, **summarise_results(outcomes, len(sections[name]))}
        for name, outcomes in zip(answerable, section_outcomes, strict=True)
    ]
    return {**summarise_results(is_correct, sum(map(len, sections.values()))), "sections": by_section}


def _answer_questions(vectors: WordVectors, rows: Tensor) -> Tensor:
    """Return whether the expected word ranks first, ``[method, excluding or including the inputs, question]``.

    Questions reuse a few hundred words, so cosines are computed once for each of those. Any other word
    matters only through the best score among them, which needs no masks and no sorting.
    """
    question_rows, index = rows.unique(return_inverse=True)
    index_by_key = {vectors.key(vectors.shown(row)): i for i, row in enumerate(question_rows.tolist())}
    word_indices = torch.tensor([index_by_key.get(vectors.key(word), -1) if word else -1 for word in vectors.words])
    query_vectors = normalize(vectors.table[question_rows].float())
    pairs, pair_indices = index[:, :2].unique(dim=0, return_inverse=True)

    best_other = torch.full((2, len(rows)), -torch.inf)
    for block in (word_indices < 0).nonzero()[:, 0].split(_WORD_BATCH_SIZE):
        if not len(block):
            continue
        cosines = apply_linear(query_vectors, normalize(vectors.table[block].float()))
        a, b, shifted = cosines[pairs[:, 0]], cosines[pairs[:, 1]], 1 + cosines
        sums, ratios = b - a, (1 + b) / (2 * (1 + a) + 4 * _EPSILON)
        for best, pair, third in zip(
            best_other.split(_QUESTION_BATCH_SIZE, 1),
            pair_indices.split(_QUESTION_BATCH_SIZE),
            index[:, 2].split(_QUESTION_BATCH_SIZE),
            strict=True,
        ):
            best[0].clamp_min_(sums.index_select(0, pair).add_(cosines.index_select(0, third)).amax(1))
            best[1].clamp_min_(ratios.index_select(0, pair).mul_(shifted.index_select(0, third)).amax(1))

    cosines, word_indices = (
        query_vectors @ normalize(vectors.table[word_indices >= 0].float()).T,
        word_indices[word_indices >= 0],
    )
    is_correct = []
    for batch, other_scores in zip(index.split(1024), best_other.split(1024, 1), strict=True):
        is_word = word_indices == batch[..., None]
        scores = torch.stack([_combine_similarities(method, *cosines[batch[:, :3].T]) for method in _METHODS])
        best, best_indices = torch.stack([scores.masked_fill(is_word[:, :3].any(1), -torch.inf), scores], 1).max(-1)
        is_correct.append((word_indices[best_indices] == batch[:, 3]) & (best >= other_scores[:, None]))
    return torch.cat(is_correct, -1)
