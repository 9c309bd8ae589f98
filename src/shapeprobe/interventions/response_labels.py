"""Adding a label column to a table of generated responses."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.files import PathLike
from shapeprobe.data.examples import read_table
from shapeprobe.data.readers.cells import is_blank
from shapeprobe.data.readers.parsed_table import TableOptions
from shapeprobe.data.readers.tables import Table, read_source
from shapeprobe.data.responses import BOOKKEEPING_COLUMNS, check_response_file, is_table, write_responses
from shapeprobe.interventions.judges import call_on_texts, compute_classifier_logits, is_function
from shapeprobe.runtime.inputs import Truncate
from shapeprobe.runtime.model import ModelSource, load
from shapeprobe.runtime.outputs import get_label_names, is_exclusive


def label_responses(
    responses: Table,
    labeller: Callable[[list[str]], Any] | ModelSource | Table,
    *,
    name: str = "label",
    truncate: Truncate | None = None,
    out: PathLike | None = None,
) -> pd.DataFrame:
    """Label the table of ``generate_responses`` with a function, a classifier or a table of labels.

    Parameters
    ----------
    responses
        The table of responses, or its path.
    labeller
        A function from the list of response texts to a label for each. Or a text classifier, whose predicted class
        is the label. Or a table, or its path, with the columns ``response_id`` and ``name``, in any row order.
    name
        The column to add. A multi-label classifier adds ``name_CLASS`` for each of its classes.
    truncate : {"start", "end"}, optional
        Which end to cut from a response that is too long for the classifier.
    out
        A ``.jsonl`` or ``.csv`` file to write the labelled table to.

    Returns
    -------
    pandas.DataFrame
        A copy with the new column. The label is missing for a response that the table of labels lacks, and for an
        empty response under a classifier.

    Examples
    --------
    >>> refuses = lambda texts: ["sorry" in text.lower() for text in texts]
    >>> sp.label_responses(table, refuses, name="refuses")  # doctest: +SKIP
    """
    if name in ("messages", *BOOKKEEPING_COLUMNS):
        raise InputError(f"name={name!r} would replace a column that generate_responses wrote; choose another")
    output_path = None if out is None else check_response_file(out, inputs=[responses, labeller])
    table = responses if isinstance(responses, pd.DataFrame) else read_table(responses)
    if (required := "response_id" if is_table(labeller) else "response") not in table:
        raise unknown("column", required, table.columns)
    if is_table(labeller):
        columns = {name: _join_labels(table["response_id"], labeller, name)}
    else:
        texts = table["response"].fillna("").astype(str).tolist()
        if is_function(labeller):
            columns = {name: call_on_texts(labeller, texts, "labeller")}  # type: ignore[arg-type]
        else:
            columns = _classify_texts(labeller, texts, name, truncate)  # type: ignore[arg-type]
    table = table.assign(**columns)
    if output_path is not None:
        write_responses(table, output_path)
    return table


def _join_labels(response_ids: pd.Series, source: Table, name: str) -> list[Any]:
    table = read_source(source, TableOptions()).table
    if missing := [column for column in ("response_id", name) if column not in table]:
        raise InputError(f"the table of labels has no column {missing[0]!r}; it has: {format_names(table.columns)}")
    pairs = table.loc[~is_blank(table[name]), ["response_id", name]].drop_duplicates()
    if (is_conflict := pairs["response_id"].duplicated()).any():
        raise InputError(f"response_id {pairs['response_id'][is_conflict].iloc[0]} has two different values of {name}")
    labels = dict(zip(pairs["response_id"], pairs[name], strict=True))
    if labels.keys().isdisjoint(response_ids):
        raise InputError(f"the table of labels gives {name} for none of these responses; it may be from another run")
    return [labels.get(response_id) for response_id in response_ids]


def _classify_texts(
    source: ModelSource, texts: list[str], name: str, truncate: Truncate | None
) -> dict[str, list[Any]]:
    """Return label columns: the predicted class, a single output's value, or a Boolean per independent output."""
    classifier = load(source)
    logits = compute_classifier_logits(classifier, texts, truncate)
    classes = get_label_names(classifier) or [str(index) for index in range(logits.shape[1])]
    columns: dict[str, list[Any]]
    if len(classes) == 1:
        columns = {name: logits[:, 0].tolist()}
    elif is_exclusive(classifier):
        columns = {name: [classes[index] for index in logits.argmax(1).tolist()]}
    else:
        columns = {f"{name}_{label}": (logits[:, index] > 0).tolist() for index, label in enumerate(classes)}
    return {
        column: [value if text.strip() else None for value, text in zip(values, texts, strict=True)]
        for column, values in columns.items()
    }
