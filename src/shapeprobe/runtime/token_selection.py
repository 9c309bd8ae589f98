"""The tokens of each input, divided into those that ``over`` selects and their context."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, cycle, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.chats import Transcript
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.text.tokenised import TokenSequence
from shapeprobe.runtime.text.turns import select_tokens
from shapeprobe.runtime.token_batching import TokenLoader

TokenIds = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class TokenSelection:
    """The token ids of one input, and a mask of those that are read."""

    ids: TokenIds
    is_read: NDArray[np.bool_]
    #: How many of the read tokens precede a chat's last reply; 0 if none of that reply is read.
    read_count_before_reply: int = 0

    @cached_property
    def read_ids(self) -> TokenIds:
        return tuple(compress(self.ids, self.is_read))

    @cached_property
    def _runs(self) -> tuple[TokenIds, ...]:
        """Alternating runs of context and of read tokens. The first and last are context, and may be empty."""
        boundaries = np.flatnonzero(np.diff(self.is_read, prepend=False, append=False)).tolist()
        return tuple(self.ids[start:end] for start, end in pairwise([0, *boundaries, len(self.ids)]))

    @property
    def context_runs(self) -> tuple[TokenIds, ...]:
        return self._runs[::2]

    @property
    def read_runs(self) -> tuple[TokenIds, ...]:
        return self._runs[1::2]

    def replace_context(self, donor: "TokenSelection", max_length: int | None) -> "TokenSelection":
        """Return these read tokens in the context of ``donor``, with none of their own context left.

        The donor's conversation starts again if it has fewer turns. To fit ``max_length``, the earliest context tokens
        after the first are removed: that one may be the beginning-of-sequence token.
        """
        prefix, *gaps, suffix = donor.context_runs
        preceding_runs = chain([prefix], cycle([*gaps, suffix + prefix]))
        runs = [*chain.from_iterable(zip(preceding_runs, self.read_runs, strict=False)), suffix]
        ids = np.array([*chain.from_iterable(runs)])
        is_read = np.repeat(np.arange(len(runs)) % 2 == 1, [len(run) for run in runs])
        excess_count = 0 if max_length is None else max(len(ids) - max_length, 0)
        removed = np.roll(np.flatnonzero(~is_read), -1)[:excess_count]
        return TokenSelection(tuple(np.delete(ids, removed).tolist()), np.delete(is_read, removed))

    def get_copy_key(self, whole_input: bool) -> TokenIds:
        """Return what is equal between copies: the tokens that are read or, with ``whole_input``, all tokens."""
        return self.ids if whole_input else self.read_ids


def collect_token_selections(network: Network, inputs: ModelInputs) -> list[TokenSelection]:
    """Tokenise texts or chats. A row may have no token to read, as a blank text has none."""
    is_blank = [isinstance(item, str) and not item.strip() for item in inputs.items]
    # A blank text may have no tokens, which the tokeniser refuses. A placeholder keeps the row numbers in its errors.
    items = ["-" if blank else item for item, blank in zip(inputs.items, is_blank, strict=True)]
    loader = network.create_loader(replace(inputs, items=items, pool="tokens", over=None))
    if not isinstance(loader, TokenLoader):
        raise InputError("reading every token of a text needs a tokenizer; pass tokenizer=")
    selections = []
    for row, (item, tokens) in enumerate(zip(items, loader.tokens, strict=True)):
        if is_blank[row] or inputs.over is None:
            is_read = np.full(len(tokens.ids), not is_blank[row])
        else:
            is_read = select_tokens(inputs.over, item, tokens, row)
        selections.append(TokenSelection(tokens.ids, is_read, _count_before_reply(item, tokens, is_read)))
    return selections


def _count_before_reply(item: Any, tokens: TokenSequence, is_read: NDArray[np.bool_]) -> int:
    """The last reply is every message after the last one from the user, so it includes an agent's tool calls."""
    if not isinstance(item, Transcript) or not is_read.any():
        return 0
    roles = [message["role"] for message in item]
    last_prompt = max((index for index, role in enumerate(roles) if role in ("user", "system")), default=-1)
    return int((np.asarray(tokens.spans)[is_read, 2] > last_prompt).argmax())


def encode_copies(selections: Sequence[TokenSelection], whole_input: bool) -> NDArray[np.int64]:
    """Return a code for each row, counted from 0, that is equal between copies."""
    codes: dict[TokenIds, int] = {}
    return np.array([codes.setdefault(selection.get_copy_key(whole_input), len(codes)) for selection in selections])


def find_distinct_rows(
    selections: Sequence[TokenSelection], whole_input: bool, excluded: Sequence[TokenSelection] = ()
) -> list[int]:
    """Return one row from each set of copies that has tokens to read and is no copy of a row in ``excluded``."""
    codes = encode_copies([*excluded, *selections], whole_input)
    excluded_codes, codes = codes[: len(excluded)], codes[len(excluded) :]
    is_eligible = ~np.isin(codes, excluded_codes) & [selection.is_read.any() for selection in selections]
    return [row for row in np.sort(sample_representatives(codes, seed=0)).tolist() if is_eligible[row]]


def sample_representatives(codes: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    """Return the index of one random row for each distinct code, in the order of the codes.

    The first row would be biased: in a sorted table, every reply's first row may have the same prompt.
    """
    order = np.random.default_rng(seed).permutation(len(codes))
    return order[np.unique(codes[order], return_index=True)[1]]
