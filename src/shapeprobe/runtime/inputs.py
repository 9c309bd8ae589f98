"""A model's inputs, and the token positions to read in each."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.data.chats import is_transcript, parse_transcripts
from shapeprobe.data.words import join_words
from shapeprobe.runtime.input_types import (
    MEDIA_INPUT_TYPES,
    InputType,
    KeywordInputs,
    hash_media_item,
    infer_input_type,
    parse_keyword_inputs,
    to_builtin,
)
from shapeprobe.runtime.text.turns import OVER_NAMES, normalise_over, parse_over

Pool = Literal["last", "mean", "first", "tokens"]
Truncate = Literal["start", "end"]


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """Validated inputs of one type, with the options that select their tokens. Each chat is a ``Transcript``.

    ``at`` has a word, a ``(start, end)`` character span or a token position for each row. ``over`` is comma-separated
    names from ``TURNS``, or a list of each row's spans.

    ``keywords`` are the model's keyword inputs: each is a tensor with one row per example or, with token ids, a list of
    per-token values for each row.
    """

    kind: InputType
    items: Any  # a list, or a tensor with one row per example
    pool: Pool | None = None
    at: list[Any] | None = None
    truncate: Truncate | None = None
    keywords: KeywordInputs = field(default_factory=dict)
    over: str | list[Any] | None = None

    @classmethod
    def from_values(
        cls, inputs: Any, pool: Pool | None = None, at: Any = None, truncate: Truncate | None = None, over: Any = None
    ) -> "ModelInputs":
        if isinstance(inputs, ModelInputs):
            return inputs
        for name, value, options in (("pooling", pool, Pool), ("end to truncate", truncate, Truncate)):
            if value is not None and value not in get_args(options):
                raise unknown(name, value, get_args(options))
        kind, items, keywords = _parse_items(inputs)
        if at is not None:
            at = [at] * len(items) if isinstance(at, int | str) else [to_builtin(position) for position in at]
            if len(at) != len(items):
                raise InputError(f"at has {len(at):,} entries for {len(items):,} inputs")
            if pool == "tokens":
                raise InputError("pool='tokens' reads every token, so it cannot be combined with at")
        if over is not None:
            over, pool = _validate_over(over, kind, len(items), at), pool or "mean"
        return cls(kind, items, pool, at, truncate, keywords, over)

    def with_template(self, tools: Any = None, template_arguments: Any = None) -> "ModelInputs":
        """Return a copy with ``tools`` and ``template_arguments`` set on every chat that does not define them."""
        if tools is None and template_arguments is None:
            return self
        if self.kind != "chat":
            raise InputError(f"tools and template_arguments apply to chats, but the inputs are {self.kind}")
        return replace(self, items=parse_transcripts(self.items, tools=tools, template_arguments=template_arguments))

    @property
    def over_name(self) -> str | None:
        """The value of ``over`` that provenance records: its names, or ``"spans"``."""
        return "spans" if isinstance(self.over, list) else self.over

    def __len__(self) -> int:
        return len(self.items)

    def select_rows(self, rows: Sequence[int]) -> "ModelInputs":
        def select_values(values: Any) -> Any:
            return values[list(rows)] if isinstance(values, Tensor) else [values[row] for row in rows]

        keywords = {name: select_values(values) for name, values in self.keywords.items()}
        over = select_values(self.over) if isinstance(self.over, list) else self.over
        return replace(
            self, items=select_values(self.items), at=self.at and select_values(self.at), keywords=keywords, over=over
        )

    def compute_digest(self) -> str:
        """Return the SHA-256 of the input values, ``at`` and ``over``, for cache keys."""
        digest = hashlib.sha256(json.dumps([self.kind, self.at]).encode())
        if self.over is not None:
            digest.update(json.dumps({"over": self.over}, default=to_builtin).encode())
        if self.kind in MEDIA_INPUT_TYPES:
            for item in self.items:
                digest.update(hash_media_item(item))
            return digest.hexdigest()
        # The JSON of the items has neither the attributes of a transcript nor the spacing of words.
        if self.kind == "chat":
            settings = [(item.tools, item.template_arguments) for item in self.items]
            digest.update(json.dumps(settings, default=str).encode())
        elif self.kind == "words":
            digest.update(json.dumps([join_words(item)[0] for item in self.items]).encode())
        for name, values in [("", self.items), *self.keywords.items()]:
            if isinstance(values, Tensor):
                digest.update(f"{name}{values.dtype}{values.shape}".encode())
                digest.update(values.contiguous().view(torch.uint8).cpu().numpy().data)
            else:
                digest.update((name + json.dumps(values, default=str)).encode())
        return digest.hexdigest()


def _parse_items(inputs: Any) -> tuple[InputType, Any, KeywordInputs]:
    if isinstance(inputs, Mapping):
        return parse_keyword_inputs(inputs)
    if not hasattr(inputs, "__len__"):
        inputs = list(inputs)
    if not isinstance(inputs, str | Tensor) and len(inputs):
        if isinstance(first := next(iter(inputs)), Mapping) and "role" in first:
            raise InputError("the inputs are the messages of one chat; pass a list of chats, such as [messages]")
        if is_transcript(first):
            return "chat", parse_transcripts(inputs), {}
    return *infer_input_type(inputs), {}


def _validate_over(over: Any, kind: InputType, row_count: int, at: Any) -> str | list[Any]:
    if at is not None:
        raise InputError("at and over both select tokens; give one of them")
    if kind not in ("text", "pair", "chat"):
        raise InputError(f"over chooses among the tokens of texts or chats, not of {kind} inputs")
    if isinstance(over, str) or parse_over(over):
        return normalise_over(over)
    if not np.iterable(over) or len(spans := [to_builtin(cell) for cell in over]) != row_count:
        raise InputError(
            f"over must be names among {format_names(OVER_NAMES)}, or a span for each of the {row_count:,} inputs"
        )
    return spans
