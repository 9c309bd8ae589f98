"""Keeping the values of columns that the user did not name out of every result.

The class names are replaced before any analysis, so no sentence, figure, JSON document or probe file can quote them.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shapeprobe.core.files.local_paths import is_anchored_path
from shapeprobe.core.text import BOOLEAN_ALIASES
from shapeprobe.data.concepts import Concept
from shapeprobe.data.labels import Labels

_EMAIL_OR_URL = re.compile(r"[^\s@]@[^\s@]+\.\w|\w://")
#: Truth values and chat roles, which are the same in everyone's data.
_GENERIC_VALUES = frozenset({*BOOLEAN_ALIASES, "system", "developer", "user", "assistant", "tool"})
#: A value with more words or characters than this is free text, such as a system prompt, and not a class name.
MAX_CLASS_NAME_WORDS, MAX_CLASS_NAME_LENGTH = 4, 60


@dataclass(frozen=True, eq=False, kw_only=True)
class RedactedConcept(Concept):
    """A column whose classes are named by the index of a row that has them. Reports omit its per-row values."""

    #: The column as it was read, for tables that stay in memory.
    original: Concept


def redact_labels(labels: Labels, named_columns: Collection[str], *, keep_concepts: bool = True) -> Labels:
    """Replace the class names of every column outside ``named_columns`` by "the value in row N".

    With ``keep_concepts``, a concept that was selected by default keeps its class names, unless one of them is an
    email address, a URL, a path or free text.
    """
    named = {name.strip().casefold() for name in (*named_columns, labels.file_column or "")}
    named |= {
        member.casefold() for name, members in labels.families.items() if name.casefold() in named for member in members
    }
    concepts = set(labels.concepts) if keep_concepts else set()

    def redact_column(column: Concept) -> Concept:
        values = (*column.classes, *column.rare)
        is_safe_concept = column.name in concepts and not any(map(_is_identifying, values))
        return column if column.name.casefold() in named or is_safe_concept else _replace_class_names(column)

    columns = {name: redact_column(column) for name, column in labels.columns.items()}
    notes = [
        f"The values of {name} are not quoted, as they may be private; name it with --concept to quote them."
        for name in labels.concepts
        if keep_concepts and isinstance(columns[name], RedactedConcept)
    ]
    covariates = {name: redact_column(column) for name, column in labels.covariates.items()}
    return replace(labels, columns=columns, covariates=covariates, notes=(*labels.notes, *notes))


def may_save_texts(texts: Sequence[str] | None, text_column: str | None) -> bool:
    """Return whether JSON may quote ``texts``: the user named their column, and they are not paths of input files."""
    return text_column is not None and not any(map(is_anchored_path, texts or ()))


def _is_identifying(value: str) -> bool:
    is_free_text = len(value.split()) > MAX_CLASS_NAME_WORDS or len(value) > MAX_CLASS_NAME_LENGTH
    return is_free_text or _EMAIL_OR_URL.search(value) is not None or (is_anchored_path(value) and len(value) > 3)


def _replace_class_names(column: Concept) -> RedactedConcept:
    """Rename each class of ``column`` by its first row, unless all are generic values or codes from 0 or 1."""
    codes = {str(code) for code in range(len(column.classes) + 1)}
    classes = column.classes
    if not all(name in codes or name.casefold() in _GENERIC_VALUES for name in classes):
        rows = np.flatnonzero(column.known)
        indices, first = np.unique(column.values[rows], return_index=True)
        names = {index: f"the value in row {row}" for index, row in zip(indices, rows[first], strict=True)}
        classes = tuple(names.get(index, f"unused value {index}") for index in range(len(classes)))
    rare = {"other values": sum(column.rare.values())} if column.rare else {}
    return RedactedConcept(**vars(replace(column, classes=classes, rare=rare)), original=column)
