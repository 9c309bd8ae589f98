"""Scoring generated texts with a function or a classifier."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn

from shapeprobe.core.errors import InputError
from shapeprobe.runtime.capture import capture
from shapeprobe.runtime.inputs import Truncate
from shapeprobe.runtime.model import Model, load
from shapeprobe.runtime.outputs import get_label_names


def is_function(judge: object) -> bool:
    return callable(judge) and not isinstance(judge, nn.Module)


def call_on_texts(function: Callable[[list[str]], Any], texts: list[str], parameter: str) -> list[Any]:
    """Return the result of ``function`` for each text. ``parameter`` names the function in the error message."""
    result = function(texts)
    result = result.tolist() if hasattr(result, "tolist") else result
    values = list(result) if np.iterable(result) and not isinstance(result, str) else None
    if values is None or len(values) != len(texts):
        raise InputError(
            f"{parameter} is called once, with a list of {len(texts):,} texts, and must return a value for each;"
            f" it returned {result!r:.60}"
        )
    return values


def compute_classifier_logits(classifier: Model, texts: list[str], truncate: Truncate | None) -> Tensor:
    """Return the logits for ``texts``, ``[texts, classes]``. An empty text is replaced by ``"."``."""
    if not classifier.has_own_outputs:
        raise InputError(f"{classifier.name} is not a classifier")
    texts = [text if text.strip() else "." for text in texts]
    return capture(classifier, texts, sites="logits", truncate=truncate, cache=False).tensor("logits")


def score_texts(judge: Any, texts: list[str]) -> list[float]:
    """Return the scores of ``judge``: a function's results, or a classifier's probability of its last label."""
    if is_function(judge):
        return [float(score) for score in call_on_texts(judge, texts, "judge")]
    classifier = load(judge)
    logits = compute_classifier_logits(classifier, texts, "end")
    return (logits.softmax(1)[:, -1] if len(get_label_names(classifier)) > 1 else logits[:, 0].sigmoid()).tolist()
