"""Mapping a concept to the model outputs that predict it, and separating the remaining outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.text import as_list
from shapeprobe.runtime.answers import encode_single_token, get_prompt_endings, select_control_tokens
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model

#: A column or label; one column for each class; next tokens for each class or number; or a function of the output.
OutputSpec = int | str | Sequence[int] | Mapping[Any, str | Sequence[str]] | Callable[[Any], Tensor]

_MIN_PROBABILITY = 1e-7


class OtherOutputs(NamedTuple):
    """The model's predictions for everything except the concept."""

    #: One ``[rows, outputs, classes]`` tensor for each group of outputs with the same class count.
    log_probabilities: tuple[Tensor, ...] = ()
    numbers: Tensor | None = None  # [rows, outputs]


class ConceptOutput(ABC):
    """The outputs that predict a concept. Methods take ``[rows, columns]`` ``values`` and input indices ``rows``."""

    description: str
    #: Converts the model's return value to ``[rows, columns]`` values.
    function: Callable[[Any], Tensor] | None = None
    #: Whether the other outputs are the rest of a vocabulary, and so are compared by distribution instead of argmax.
    is_next_token = False

    @abstractmethod
    def compute_logits(self, values: Tensor, rows: Tensor) -> Tensor:
        """Return ``[rows, outputs]`` logits in the concept's class order, or the predictions of a numeric concept."""

    def compute_other_outputs(self, values: Tensor, rows: Tensor) -> OtherOutputs:
        return OtherOutputs()

    def create_control(self) -> "ConceptOutput | None":
        """Return a copy with answer tokens unrelated to the concept, or ``None`` if there is no such control."""
        return None


def reduce_binary_logits(values: Tensor) -> Tensor:
    """Return the logit difference if ``values`` has two columns, and otherwise ``values``."""
    return values.diff(dim=1) if values.shape[1] == 2 else values


@dataclass(frozen=True, eq=False)
class FunctionOutput(ConceptOutput):
    """Logits that a user's ``function`` computes from the model's return value. The other outputs are unknown."""

    function: Callable[[Any], Tensor]
    description = "the given function"

    def compute_logits(self, values: Tensor, rows: Tensor) -> Tensor:
        return reduce_binary_logits(values)


@dataclass(frozen=True, eq=False)
class ColumnOutput(ConceptOutput):
    """Output ``columns``. A single one is a number or a binary logit, one-versus-rest if ``exclusive``."""

    columns: tuple[int, ...]
    exclusive: bool = False
    probabilities: bool = False
    numeric: bool = False
    #: The outputs of other concepts. An unassigned column is assumed to have the same type as this output.
    other_concepts: tuple["ColumnOutput", ...] = ()

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"output{'s' * (len(self.columns) > 1)} {format_names(self.columns)}"

    def _compute_scores(self, values: Tensor, columns: Sequence[int], softmax: bool) -> Tensor:
        values = values[:, list(columns)]
        if not self.probabilities or self.numeric:
            return values
        return values.clamp_min(_MIN_PROBABILITY).log() if softmax else values.logit(_MIN_PROBABILITY)

    def _list_remaining_columns(self, values: Tensor, *excluded: "ColumnOutput") -> list[int]:
        return sorted(set(range(values.shape[1])).difference(self.columns, *(other.columns for other in excluded)))

    def compute_logits(self, values: Tensor, rows: Tensor) -> Tensor:
        if max(self.columns) >= values.shape[1] or min(self.columns) < 0:
            missing = max(self.columns, key=lambda column: column if column >= 0 else torch.inf)
            raise InputError(f"the model has {values.shape[1]} outputs, so there is no output {missing}")
        logits = reduce_binary_logits(
            self._compute_scores(values, self.columns, self.exclusive or len(self.columns) > 1)
        )
        if self.exclusive and len(self.columns) == 1 and not self.numeric:
            return logits - self._compute_scores(values, self._list_remaining_columns(values), True).logsumexp(
                1, keepdim=True
            )
        return logits

    def compute_other_outputs(self, values: Tensor, rows: Tensor) -> OtherOutputs:
        if self.exclusive:
            # A one-versus-rest logit leaves no other output. Several columns are merged into one class.
            concept_scores, other_scores = (
                self._compute_scores(values, columns, True)
                for columns in (self.columns, self._list_remaining_columns(values))
            )
            classes = torch.cat([concept_scores.logsumexp(1, keepdim=True), other_scores], 1).log_softmax(1)
            return OtherOutputs((classes[:, None],) if len(self.columns) > 1 and other_scores.shape[1] else ())
        other_concepts = [other for other in self.other_concepts if not set(other.columns) & set(self.columns)]
        unassigned = self._compute_scores(values, self._list_remaining_columns(values, *other_concepts), False)
        numbers, binary, log_probabilities = [unassigned] * self.numeric, [unassigned] * (not self.numeric), []
        for other in other_concepts:
            logits = other.compute_logits(values, rows)
            if logits.shape[1] > 1:
                log_probabilities.append(logits.log_softmax(1)[:, None])
            else:
                (numbers if other.numeric else binary).append(logits)
        if binary and (log_odds := torch.cat(binary, 1)).shape[1]:
            log_probabilities.append(torch.stack([torch.zeros_like(log_odds), log_odds], 2).log_softmax(2))
        return OtherOutputs(
            tuple(log_probabilities), torch.cat(numbers, 1) if sum(part.shape[1] for part in numbers) else None
        )


@dataclass(frozen=True, eq=False)
class NextTokenOutput(ConceptOutput):
    """Next-token logits for each class or, with one of ``numbers`` per class, the expected value of the number."""

    description: str
    #: For each class, token ids of shape ``[tokenizations]``, or ``[inputs, 1]`` if answers differ between inputs.
    tokens: tuple[Tensor, ...]
    tokenizer: Any
    numbers: Tensor | None = None

    is_next_token = True

    def _get_token_ids(self, values: Tensor, rows: Tensor) -> list[Tensor]:
        if values.shape[1] <= max(ids.max() for ids in self.tokens):
            raise InputError("next tokens can express a concept only in a language model")
        return [(ids[rows] if ids.ndim > 1 else ids.expand(len(rows), -1)).to(values.device) for ids in self.tokens]

    def compute_logits(self, values: Tensor, rows: Tensor) -> Tensor:
        scores = torch.stack([values.gather(1, ids).logsumexp(1) for ids in self._get_token_ids(values, rows)], 1)
        return (
            reduce_binary_logits(scores)
            if self.numbers is None
            else scores.softmax(1) @ self.numbers.to(scores)[:, None]
        )

    def compute_other_outputs(self, values: Tensor, rows: Tensor) -> OtherOutputs:
        other_scores = values.scatter(1, torch.cat(self._get_token_ids(values, rows), 1), -torch.inf)
        return OtherOutputs((other_scores.log_softmax(1)[:, None],))

    def create_control(self) -> ConceptOutput | None:
        excluded = {token for ids in self.tokens for token in ids.flatten().tolist()}
        words = select_control_tokens(len(self.tokens), excluded, self.tokenizer)
        return replace(self, tokens=tuple(torch.tensor(words)[:, None])) if len(words) == len(self.tokens) else None


def format_class_name(name: Any) -> str:
    return str(int(name)) if isinstance(name, bool) else str(name)


def create_token_output(
    words: Mapping[Any, str | Sequence[str]], classes: Sequence[str], tokenizer: Any, inputs: ModelInputs | None
) -> NextTokenOutput:
    """Create the output for each class's ``words``, using every tokenization that can follow one of ``inputs``."""
    by_class, numbers = {format_class_name(name): as_list(tokens) for name, tokens in words.items()}, None
    if tokenizer is None:
        raise InputError("next tokens can express a concept only in a language model")
    if not classes:
        classes, numbers = list(by_class), _parse_numbers(list(by_class))
    if set(by_class) != set(classes):
        raise InputError(
            f"give next tokens for each of the classes {format_names(classes)}, not {format_names(by_class)}"
        )
    endings = {" "} if inputs is None else set(get_prompt_endings(inputs, tokenizer))
    ids = [
        sorted({encode_single_token(word, ending, tokenizer) for word in by_class[name] for ending in endings})
        for name in classes
    ]
    word_labels = ["/".join(map(repr, by_class[name])) for name in classes]
    description = "next token " + (
        " or ".join(word_labels) if len(word_labels) <= 4 else f"{word_labels[0]}, …, {word_labels[-1]}"
    )
    return NextTokenOutput(description, tuple(map(torch.tensor, ids)), tokenizer, numbers)


def _parse_numbers(names: list[str]) -> Tensor:
    try:
        numbers = torch.tensor([float(name) for name in names])
    except ValueError:
        numbers = torch.zeros(0)
    if len(numbers.unique()) < 2 or not numbers.isfinite().all():
        raise InputError(
            f"the concept is a number, so give next tokens for two or more numbers, not {format_names(names)}"
        )
    return numbers


def get_label_names(model: Model) -> list[str]:
    if model.output_names or model.head is not None:
        return model.output_names or []
    labels = getattr(getattr(model.body.module, "config", None), "id2label", None) or {}
    return [labels[column] for column in sorted(labels)]


def is_exclusive(model: Model) -> bool:
    """Whether the outputs are the classes of one softmax."""
    config = None if model.head is not None else getattr(model.body.module, "config", None)
    is_independent = getattr(config, "problem_type", None) in ("multi_label_classification", "regression")
    return getattr(config, "num_labels", 1) > 1 and not is_independent


def resolve_standalone_output(spec: OutputSpec, model: Model, inputs: ModelInputs) -> ConceptOutput:
    """Resolve ``spec`` without a concept, taking the classes from ``spec`` itself."""
    count = max(len(spec), 2) if isinstance(spec, list | tuple) else 2
    return resolve_output(
        spec, model, list(map(format_class_name, spec if isinstance(spec, Mapping) else range(count))), inputs
    )


def resolve_output(
    spec: OutputSpec, model: Model, classes: Sequence[str], inputs: ModelInputs | None = None
) -> ConceptOutput:
    """Convert ``spec`` to the output of ``model`` that predicts ``classes``. Empty ``classes`` means a number."""
    if callable(spec):
        return FunctionOutput(spec)
    if isinstance(spec, Mapping):
        return create_token_output(spec, classes, model.body.tokenizer, inputs)
    if isinstance(spec, str):
        names = [name.casefold() for name in get_label_names(model)]
        if spec.casefold() not in names:
            raise unknown("output label", spec, get_label_names(model))
        spec = names.index(spec.casefold())
    columns = tuple(np.ravel(spec).tolist())
    if not classes and len(columns) != 1:
        raise InputError(f"a numeric concept needs one output column, but {len(columns)} were given")
    if classes and max(len(columns), 2) != len(classes):
        raise InputError(f"{len(columns)} outputs cannot express {len(classes)} classes; give one for each class")
    return ColumnOutput(columns, exclusive=is_exclusive(model), numeric=not classes)
