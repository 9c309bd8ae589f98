"""The table of generated responses: its bookkeeping columns, the rows that share a prompt, and its file."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.core.errors import InputError
from shapeprobe.core.export import write_csv
from shapeprobe.core.files import PathLike, check_file, write_text
from shapeprobe.data.chats import Transcript
from shapeprobe.data.readers.cells import is_blank, sample_cells

#: The columns that ``generate_responses`` writes after ``messages``. They describe the run, and are not concepts.
BOOKKEEPING_COLUMNS = ("response", "prompt_id", "response_id", "response_index", "finish_reason", "generation_settings")

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")


def find_bookkeeping_columns(table: pd.DataFrame) -> set[str]:
    """Return the ``BOOKKEEPING_COLUMNS`` in ``table``; empty unless it is a table of generated responses."""
    return {name for name in BOOKKEEPING_COLUMNS if name in table} if _is_response_table(table) else set()


def find_prompt_groups(table: pd.DataFrame) -> NDArray[np.int64] | None:
    """Return each row's prompt id in a table of generated responses; ``None`` if no two rows share a prompt."""
    if not _is_response_table(table):
        return None
    if "prompt_id" in table:
        prompts = table["prompt_id"].mask(is_blank(table["prompt_id"]))
    elif "messages" in table:
        prompts = pd.Series([_get_prompt_ids(cell) for cell in table["messages"]], dtype=object)
    else:
        return None
    codes, distinct_prompts = pd.factorize(prompts)
    if len(distinct_prompts) == (codes >= 0).sum():
        return None
    return np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)


def is_table(source: object) -> bool:
    """Return whether ``source`` is a table or the path of one, as opposed to a list of prompts, a prompt or a model."""
    if isinstance(source, str | Path):
        # A prompt may end with a file name.
        is_path = isinstance(source, Path) or len(source.split()) == 1 or os.path.isfile(source)  # noqa: PTH113
        return is_path and Path(source).suffix.lower() in _TABLE_SUFFIXES
    return isinstance(source, pd.DataFrame | Mapping) or hasattr(source, "to_pandas")


def check_response_file(path: PathLike, *, inputs: Sequence[object]) -> Path:
    """Validate that ``write_responses`` can write to ``path`` without overwriting one of ``inputs``."""
    if Path(path).suffix.lower() not in (".jsonl", ".csv"):
        raise InputError(f"out must be a .jsonl or a .csv file, not {path}")
    return check_file(path, inputs=[source for source in inputs if is_table(source)])


def write_responses(table: pd.DataFrame, path: Path) -> None:
    """Write ``table`` to ``path`` as JSON Lines, or as CSV with each list or mapping encoded as JSON."""
    records = json.loads(table.to_json(orient="records", date_format="iso", double_precision=15))
    encode = json.JSONEncoder(ensure_ascii=False).encode
    if path.suffix.lower() == ".csv":
        cells = [[encode(cell) if isinstance(cell, list | dict) else cell for cell in row.values()] for row in records]
        write_csv(pd.DataFrame(cells, columns=table.columns, dtype=object), path)
    else:
        write_text(path, "".join(encode(record) + "\n" for record in records))


def _get_prompt_ids(cell: object) -> tuple[int, ...] | None:
    token_ids = cell.generated_token_ids if isinstance(cell, Transcript) else None
    return None if token_ids is None else token_ids.prompt


def _is_response_table(table: pd.DataFrame) -> bool:
    if "generation_settings" in table and "response_id" in table:
        return True
    return "messages" in table and any(_get_prompt_ids(cell) is not None for cell in sample_cells(table["messages"]))
