"""The test rows and predictions behind a score, as a table."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.data.concepts import Concept
from shapeprobe.data.redaction import RedactedConcept
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.probing.results.summary import Summary

#: The fixed columns of an example table. A label column with one of these names is renamed.
RESERVED_COLUMNS = ("row", "text", "label", "read_as", "misread")


def format_column_header(column: str) -> str:
    return f"{column} (column)" if column in RESERVED_COLUMNS else column


def build_example_frame(cell: Finding | ScanCell, concept: str, summary: Summary, *, used: bool) -> pd.DataFrame:
    if used:
        if not isinstance(cell, Finding) or cell.used_as is None:
            raise InputError(
                f"used=True, but the network was not found to use another shape of {concept} at {cell.site}"
            )
        cell = cell.used_as
    if (source := summary.examples) is None:
        raise InputError("these results contain no examples: summary.examples is None")
    predictions, column = cell.readings[concept], _get_original(source.columns[concept])
    order = np.lexsort((-predictions.error_margin, ~predictions.misread))
    rows = predictions.rows[order].astype(np.int64)
    table: dict[str, Any] = {"row": rows}
    if source.texts is not None:
        table["text"] = [source.texts[row] for row in rows.tolist()]
    table["label"] = _decode_values(column, column.values[rows])
    table["read_as"] = _decode_values(column, predictions.predicted[order])
    table["misread"] = predictions.misread[order]
    for other in (_get_original(source.columns[name]) for name in source.standalone_columns if name != concept):
        table[format_column_header(other.name)] = pd.Series(_decode_values(other, other.values[rows])).where(
            other.known[rows]
        )
    return pd.DataFrame(table)


def _get_original(column: Concept) -> Concept:
    return column.original if isinstance(column, RedactedConcept) else column


def _decode_values(column: Concept, values: NDArray[Any]) -> NDArray[Any]:
    return np.array(column.classes, object)[values] if column.classes else values
