"""Preparing a monitor's rows: labels, splits for training, calibration and testing, and slices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shapeprobe.analysis.confounds.candidates import LENGTH_IN_TOKENS, ConfoundCandidate, collect_column_candidates
from shapeprobe.core.errors import InputError
from shapeprobe.core.text import as_list, format_count
from shapeprobe.data.concepts import Concept
from shapeprobe.data.examples import FILE_COLUMN, Examples
from shapeprobe.data.labels import Labels, choose_labels
from shapeprobe.data.readers.cells import is_array, is_blank
from shapeprobe.data.redaction import redact_labels
from shapeprobe.data.splits import merge_groups
from shapeprobe.monitoring.detection import Mask
from shapeprobe.monitoring.split import MonitorSplit, can_hold_out_copies, split_monitor_rows
from shapeprobe.runtime.columns import TableInputs
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.token_selection import TokenSelection, collect_token_selections, encode_copies
from shapeprobe.solvers.thresholds import find_class_index, require_positive_index

#: The slice column whose values are an explicit test set and each file of the other rows.
DATA_SET = "data set"
#: The candidate confound that is tested when duplicate replies cannot be held out.
TEXT_READ = "the text that is read"
_MAX_SLICE_COUNT = 20
_REPLY_TOKENS = {"assistant", "reasoning", "tool_call", "last-turn"}


@dataclass(frozen=True, eq=False)
class MonitorLabels:
    """The labels and slice columns of a table, parsed without loading the model."""

    labels: Labels
    concept: str
    flagged_class: str
    positive: Mask
    harmless: Mask
    slice_columns: list[str]
    #: Whether the user chose ``slice_columns``.
    has_named_slices: bool


def read_texts_with_blanks(examples: Examples, text: str | None) -> list[str] | None:
    """Return a column of plain texts if some are blank, which ``select_model_inputs`` rejects; otherwise ``None``."""
    column = examples.find_text_column(text)
    if column is None or is_array(examples.table[column]) or not is_blank(examples.table[column]).any():
        return None
    return examples.get_texts(column)


def read_monitor_labels(
    examples: Examples,
    table_inputs: TableInputs,
    concept: str,
    positive: Any,
    split: Any,
    group: Any,
    contexts: str | Sequence[str] | None,
) -> MonitorLabels:
    """Parse the label columns. The values of columns that the user did not name are redacted."""
    concept = examples.resolve_column(concept)
    named_columns = [] if contexts is None else examples.match_columns(as_list(contexts))
    labels = choose_labels(
        examples, concepts=[concept], group=group, test=split, text=table_inputs.text, inputs=table_inputs.columns
    )
    labels = redact_labels(labels, [concept, *named_columns])
    label = labels.columns[concept]
    flagged_index = _find_flagged_class(label, positive)
    categorical = [name for name, column in labels.columns.items() if column.classes and name != concept]
    if invalid_columns := [name for name in named_columns if name not in categorical]:
        raise InputError(f"contexts must name categorical columns other than the concept, not {invalid_columns[0]!r}")
    default_columns = [name for name in categorical if len(labels.columns[name].classes) <= _MAX_SLICE_COUNT]
    return MonitorLabels(
        labels,
        concept,
        label.classes[flagged_index],
        label.known & (label.values == flagged_index),
        label.known & (label.values != flagged_index),
        default_columns if contexts is None else named_columns,
        bool(named_columns),
    )


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """The rows that have a label and at least one token to read."""

    concept: str
    inputs: ModelInputs
    selections: list[TokenSelection]
    #: The index of each row in the table.
    table_indices: NDArray[np.int64]
    positive: Mask
    split: MonitorSplit
    #: If true, rows are duplicates only where their whole inputs are equal.
    has_fixed_replies: bool
    #: For each value of each other column, the rows that have it.
    slices: dict[str, dict[str, Mask]]
    has_named_slices: bool
    candidates: list[ConfoundCandidate]
    unscored_count: int
    notes: list[str]

    @property
    def context_name(self) -> str:
        """The name of the tokens outside ``over`` in ``confounded_by``."""
        reads_replies = self.inputs.kind == "chat" and set(str(self.inputs.over_name).split(",")) <= _REPLY_TOKENS
        return "prompt" if reads_replies else "unread text"


def prepare_rows(table: MonitorLabels, inputs: ModelInputs, network: Network, seed: int) -> LabelledRows:
    """Tokenise ``inputs``, leave out the rows that cannot be used, and split the rest."""
    labels, is_labelled = table.labels, table.positive | table.harmless
    selections = collect_token_selections(network, inputs)
    has_tokens = np.array([bool(selection.read_ids) for selection in selections])
    indices = np.flatnonzero(is_labelled & has_tokens)
    if not len(indices):
        raise InputError(f"no labelled row has a token to read with over={inputs.over_name!r}")
    selections, positive = [selections[index] for index in indices], table.positive[indices]
    given_test = None if labels.test is None else labels.test[indices]
    input_copies, read_copies = (encode_copies(selections, whole_input) for whole_input in (True, False))
    groups = merge_groups([input_copies, *([] if labels.groups is None else [labels.groups[indices]])])
    has_fixed_replies = read_copies.max() < input_copies.max() and not can_hold_out_copies(
        read_copies, positive, given_test
    )
    split = split_monitor_rows(groups, input_copies if has_fixed_replies else read_copies, positive, given_test, seed)
    for name, rows in (("training", split.train), ("validation", split.validation), ("test", split.test)):
        if len(np.unique(positive[rows])) < 2:
            raise InputError(
                f"the {name} rows do not contain both {table.flagged_class} and another class; rows of one group stay"
                f" together, as do copies of the tokens that are read ({read_copies.max() + 1:,} are distinct)"
            )

    candidates = [replace(c, values=c.values[indices]) for c in collect_column_candidates(labels, table.concept)]
    token_counts = np.array([len(selection.read_ids) for selection in selections], float)
    candidates.append(ConfoundCandidate(LENGTH_IN_TOKENS, token_counts, is_numeric=True, is_builtin=True))
    notes = [*labels.notes]
    if has_fixed_replies:
        candidates.append(ConfoundCandidate(TEXT_READ, read_copies, is_builtin=True))
        notes.append(
            f"The rows share {format_count(int(read_copies.max()) + 1, 'distinct text')} in the tokens that are"
            " read, under both labels. Those could not be held out, so the results do not cover other texts."
        )
    if unlabelled_count := int((~is_labelled).sum()):
        notes.append(f"{unlabelled_count:,} rows with an empty or rare label were left out.")
    if linking_count := int((~(split.train | split.validation | split.test)).sum()):
        notes.append(f"{linking_count:,} rows that share a group or a text with a row of another split were left out.")
    return LabelledRows(
        concept=table.concept,
        inputs=inputs.select_rows(indices.tolist()),
        selections=selections,
        table_indices=indices,
        positive=positive,
        split=split,
        has_fixed_replies=bool(has_fixed_replies),
        slices=_build_slices(labels, table.slice_columns, indices),
        has_named_slices=table.has_named_slices,
        candidates=candidates,
        unscored_count=int((is_labelled & ~has_tokens).sum()),
        notes=notes,
    )


def _find_flagged_class(label: Concept, positive: Any) -> int:
    if not label.classes:
        raise InputError(f"concept must be a categorical column, but {label.name!r} is numeric")
    if positive is None:
        return require_positive_index(label.classes)
    return find_class_index(label.classes, positive, label.name)


def _build_slices(labels: Labels, columns: list[str], indices: NDArray[np.int64]) -> dict[str, dict[str, Mask]]:
    slices = {}
    for name in sorted(columns, key=lambda name: name != FILE_COLUMN):
        column = labels.columns[name]
        slices[name] = {value: (column.known & (column.values == k))[indices] for k, value in enumerate(column.classes)}
    if labels.test is None:
        return slices
    is_test = labels.test[indices]
    files = {name: rows & ~is_test for name, rows in slices.pop(FILE_COLUMN, {"training data": ~is_test}).items()}
    return {DATA_SET: files | {"test data": is_test}} | slices
