"""A table of word vectors, from a transformers model or a word2vec, GloVe or fastText file."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shapeprobe.algebra.vector_files import read_vector_file
from shapeprobe.core.errors import InputError, format_names
from shapeprobe.runtime.model import ModelSource, load


@dataclass(frozen=True, eq=False)
class WordVectors:
    """A table of word vectors, kept on the CPU. Index it by a word or a list of words.

    Parameters
    ----------
    words
        Each row's word, or ``None`` for a token that is only part of a word; that can still be a neighbour.
    table
        ``words × width``.
    fold_case
        Whether "Paris" and "paris" count as one word. The earlier entry is then used.
    tokens
        The display text of each entry that has no word.
    unembedding
        The rows whose covariance gives the causal inner product, where they are not ``table``.

    Examples
    --------
    >>> vectors = sp.WordVectors(["Paris", "Rome"], np.eye(2), fold_case=True)
    >>> vectors["rome"].tolist()
    [0.0, 1.0]
    """

    words: Sequence[str | None]
    table: Tensor
    fold_case: bool = False
    tokens: Sequence[str] | None = None
    unembedding: Tensor | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "table", torch.as_tensor(self.table).cpu())
        if self.unembedding is not None:
            object.__setattr__(self, "unembedding", self.unembedding.cpu())
        if self.table.ndim != 2 or len(self.table) != len(self.words):
            raise InputError(
                f"table must have one row for each of {len(self.words):,} words, not shape {tuple(self.table.shape)}"
            )
        if not self.table.sum().isfinite() and not (finite := self.table.isfinite().all(1)).all():
            raise InputError(f"the vector of {self.shown(int(finite.int().argmin()))!r} contains NaN or inf")

    @classmethod
    def load(
        cls, source: "ModelSource | WordVectors", *, limit: int | None = None, output: bool = False
    ) -> "WordVectors":
        """Read the vectors of a model or a file.

        Parameters
        ----------
        source
            A transformers model or its name; or a word2vec, GloVe or fastText file, optionally compressed as ``.gz``,
            ``.bz2`` or ``.xz``. A file named ``.bin`` is read as binary.
        limit
            Keep only this many of a file's first words.
        output
            Use a model's unembedding instead of its input embeddings.

        Returns
        -------
        WordVectors

        Examples
        --------
        >>> sp.WordVectors.load("openai-community/gpt2")[["king", "queen"]].shape  # doctest: +SKIP
        torch.Size([2, 768])
        """
        if isinstance(source, WordVectors):
            return source
        if isinstance(source, str | Path) and Path(source).expanduser().is_file():
            file_words, values = read_vector_file(Path(source).expanduser(), limit)
            return cls(file_words, torch.from_numpy(values), fold_case=True)
        network = load(source, device="cpu").body
        module: Any = next((m for m in network.module.modules() if hasattr(m, "get_input_embeddings")), None)
        if module is None or network.tokenizer is None:
            raise InputError("source must be a transformers model with a tokenizer, or a vector file")
        head = module.get_output_embeddings()
        if output and head is None:
            raise InputError("output=True requires an unembedding, but the model has none")
        words, tokens = _select_word_tokens(network.tokenizer)
        table = (head if output else module.get_input_embeddings()).weight.detach().float()[: len(words)]
        unembedding = None if head is None else head.weight.detach().float()[: len(words)]
        uncased = network.tokenizer.tokenize(" The") == network.tokenizer.tokenize(" the")
        return cls(words[: len(table)], table, uncased, tokens, unembedding)

    def key(self, word: str) -> str:
        """Return the lookup key of ``word``, which is upper case if ``fold_case`` is set.

        Parameters
        ----------
        word
            Any word.

        Returns
        -------
        str
            The same for two spellings that count as one word.

        Examples
        --------
        >>> vectors.key("Paris") == vectors.key("paris")
        True
        """
        return word.upper() if self.fold_case else word

    def shown(self, row: int) -> str:
        """Return the display text of the entry at ``row``.

        Parameters
        ----------
        row
            The row index in ``table``.

        Returns
        -------
        str
            Its word, or else its token.

        Examples
        --------
        >>> vectors.shown(1)
        'Rome'
        """
        return self.words[row] or (self.tokens[row] if self.tokens else f"entry {row}")

    @cached_property
    def rows(self) -> dict[str, int]:
        return {self.key(word): row for row, word in reversed(list(enumerate(self.words))) if word}

    def row(self, word: str) -> int:
        """Return the row index of ``word`` in ``table``.

        Parameters
        ----------
        word
            The word to look up. A missing word raises an ``InputError`` that lists similar spellings.

        Returns
        -------
        int

        Examples
        --------
        >>> vectors.row("rome")
        1
        """
        if self.key(word) in self.rows:
            return self.rows[self.key(word)]
        candidates = [
            w
            for w in self.words[:300_000]
            if w and abs(len(w) - len(word)) <= 2 and (w[0].lower() == word[:1].lower() or w[-1] == word[-1:])
        ]
        close_matches = difflib.get_close_matches(word, candidates, 5, 0.6)
        kind = "a single token of this model" if self.tokens else "in the vocabulary"
        raise InputError(f"{word!r} is not {kind}; near spellings: {format_names(close_matches)}")

    def __getitem__(self, words: str | Sequence[str]) -> Tensor:
        return self.table[self.row(words) if isinstance(words, str) else [self.row(word) for word in words]]

    def __contains__(self, word: str) -> bool:
        return self.key(word) in self.rows

    @cached_property
    def causal_metric(self) -> Tensor:
        """``Cov(γ)⁻¹`` over the unembedding rows γ: the causal inner product of Park, Choe and Veitch (2024)."""
        rows = self.table if self.unembedding is None else self.unembedding
        mean = rows.mean(0).double()
        covariance = sum(
            (block.double() - mean).T @ (block.double() - mean) for block in rows.split(20_000)
        ) / mean.new_tensor(len(rows))
        return torch.linalg.inv(covariance + 1e-9 * covariance.diagonal().mean() * torch.eye(len(mean)))

    def whitened(self) -> "WordVectors":
        """Return a centred and whitened copy, in which the Euclidean inner product equals the causal one."""
        root = torch.linalg.cholesky(self.causal_metric).to(self.table)
        return replace(self, table=self.table @ root - self.table.mean(0) @ root, unembedding=None)


def _select_word_tokens(tokenizer: Any) -> tuple[list[str | None], list[str]]:
    """Return each token's word, or ``None`` if it does not round-trip mid-sentence, and each token's display text."""
    ids = range(len(tokenizer))
    texts = [text.strip() for text in tokenizer.batch_decode([[i] for i in ids], clean_up_tokenization_spaces=False)]
    prefix_length = len(tokenizer("a", add_special_tokens=False)["input_ids"])
    retokenised = tokenizer([f"a {text}" for text in texts], add_special_tokens=False, return_attention_mask=False)[
        "input_ids"
    ]
    words = [
        text if text and token_ids[prefix_length:] == [i] else None
        for i, text, token_ids in zip(ids, texts, retokenised, strict=True)
    ]
    return words, [f"…{text}" for text in texts]
