"""Writing results: strict JSON, and CSV that is safe to open in a spreadsheet."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from shapeprobe.core.errors import InputError
from shapeprobe.core.files import write_text

_FORMULA_PATTERN = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER_PATTERN = re.compile(r"[-+]?\d+(\.\d+)?")


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to a ``cell`` that a spreadsheet would evaluate as a formula."""
    return (
        f"'{cell}"
        if isinstance(cell, str) and _FORMULA_PATTERN.match(cell) and not _NUMBER_PATTERN.fullmatch(cell)
        else cell
    )


def to_json(document: Any) -> str:
    """Serialise ``document`` as strict JSON, with floats at six significant digits and NaN or infinity as null."""

    def sanitise_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: sanitise_value(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [sanitise_value(entry) for entry in value]
        return (float(f"{value:.6g}") if math.isfinite(value) else None) if isinstance(value, float) else value

    return json.dumps(sanitise_value(document), indent=1)


def to_csv(table: pd.DataFrame) -> str:
    text_columns = [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]
    table = table.assign(**{name: table[name].map(_escape_formula) for name in text_columns})
    return table.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")


def write_csv(table: pd.DataFrame, path: Path, *, inputs: Sequence[object] = ()) -> None:
    write_text(path, to_csv(table), inputs=inputs)


def join_input_columns(inputs: pd.DataFrame, scores: pd.DataFrame, *, flat: bool) -> pd.DataFrame:
    """Concatenate the columns of ``inputs`` and ``scores``. With ``flat``, list and dict cells are JSON-encoded."""
    if len(inputs) != len(scores):
        raise InputError(f"the table has {len(inputs):,} rows, but there are activations for {len(scores):,} inputs")
    table, used_names = {}, {*inputs, *scores}
    for column in inputs:
        name = column
        while name in scores or (name != column and name in used_names):
            name = f"input_{name}"
        used_names.add(name)
        cells = json.loads(inputs[column].to_json(orient="values", date_format="iso", double_precision=15))
        table[name] = pd.Series([_serialise_cell(cell) if flat else cell for cell in cells], dtype=object)
    return pd.concat([pd.DataFrame(table), scores], axis=1)


def _serialise_cell(cell: object) -> object:
    return json.dumps(cell, ensure_ascii=False) if isinstance(cell, list | dict) else cell
