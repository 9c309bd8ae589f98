"""Reading a table from a file, directory or object. Cells of a text file stay text until ``concepts`` parses them."""

import json
import os
import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.core.files import PathLike, existing
from shapeprobe.data.readers.cells import is_blank
from shapeprobe.data.readers.conllu import read_conllu
from shapeprobe.data.readers.delimited import split_lines
from shapeprobe.data.readers.directories import list_files, read_class_directory
from shapeprobe.data.readers.header import build_table
from shapeprobe.data.readers.inspect_logs import is_inspect_log, read_inspect_log
from shapeprobe.data.readers.parquet import convert_arrow_table, read_parquet
from shapeprobe.data.readers.parsed_table import ParsedTable, TableOptions, describe_omission, parse_column_names
from shapeprobe.data.readers.records import build_json_table, parse_json_documents
from shapeprobe.data.readers.workbooks import read_workbook

MAX_FILE_BYTES = 2 * 1024**3
MAX_EXCEL_BYTES = 100 * 1024**2

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
#: The name under which Arrow stores an unnamed index of a DataFrame.
_INDEX_COLUMN = re.compile(r"__index_level_\d+__")

Table: TypeAlias = pd.DataFrame | Mapping[str, Any] | PathLike  # noqa: UP040


def read_source(source: Table, options: TableOptions) -> ParsedTable:
    """Read a file, directory, DataFrame, mapping of columns or Hugging Face ``Dataset``, with a default index."""
    if isinstance(source, str | Path):
        parsed = _read_path(existing(source), options)
    elif isinstance(source, pd.Series):
        parsed = ParsedTable(source.to_frame(source.name or "label"))
    elif isinstance(source, pd.DataFrame):
        parsed = ParsedTable(source)
    elif isinstance(source, Mapping):
        parsed = ParsedTable(_build_from_columns(source))
    elif hasattr(source, "with_format") and hasattr(source, "num_rows"):
        parsed = ParsedTable(convert_arrow_table(source.with_format("arrow")[:]))
    elif hasattr(source, "to_pandas"):
        parsed = ParsedTable(source.to_pandas())
    else:
        raise InputError(f"a table must be a file, a DataFrame or a mapping of columns, not {type(source).__name__}")
    table = parsed.table.reset_index(drop=True).rename(columns=lambda name: str(name).strip())
    table = table.drop(columns=[name for name in table if _INDEX_COLUMN.fullmatch(name)])
    if table.columns.has_duplicates:
        raise InputError(f"two columns are named {table.columns[table.columns.duplicated()][0]!r}")
    return replace(parsed, table=table)


def _build_from_columns(columns: Mapping[str, Any]) -> pd.DataFrame:
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError("columns differ in length: " + ", ".join(f"{k} has {n:,}" for k, n in lengths.items()))
    converted = {}
    for name, values in columns.items():
        values = values.detach().cpu().numpy() if hasattr(values, "detach") else values
        values = values.array if isinstance(values, pd.Series) else values
        converted[name] = list(values) if getattr(values, "ndim", 1) > 1 else values
    return pd.DataFrame(converted)


def _read_path(path: Path, options: TableOptions) -> ParsedTable:
    try:
        if path.is_dir():
            files = list_files(path)
            _check_size(path, sum((path / file).stat().st_size for file in files if file.suffix.lower() == ".txt"))
            parsed = read_class_directory(files, lambda file: _read_text(path / file, options.encoding))
        else:
            parsed = _read_file(path, options)
    except InputError:
        raise
    except (ValueError, OSError, RecursionError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    if parsed.table.empty:
        raise InputError(f"{path} has no rows")
    return parsed


def _check_size(path: Path, size: int) -> None:
    limit = MAX_EXCEL_BYTES if path.suffix.lower() == ".xlsx" else MAX_FILE_BYTES
    if size > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 20:,} MiB")


def _read_file(path: Path, options: TableOptions) -> ParsedTable:
    size, suffix, names = path.stat().st_size, path.suffix.lower(), parse_column_names(options.columns)
    if not size:
        raise InputError(f"{path} is empty")
    _check_size(path, size)
    if suffix in (".xls", ".ods"):
        raise InputError(f"{path} has the unsupported spreadsheet format {suffix}; save it as .xlsx or CSV")
    if suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return ParsedTable(_build_from_columns(dict(arrays)))
    if suffix == ".parquet":
        return ParsedTable(read_parquet(path))
    if suffix == ".eval":
        return read_inspect_log(path, "eval")
    if suffix == ".xlsx":
        return read_workbook(path, names)
    text = _read_text(path, options.encoding)
    if suffix in _JSON_SUFFIXES:
        document = parse_json_documents(text)
        return read_inspect_log(path, "json") if is_inspect_log(document) else build_json_table(document, options)
    if suffix == ".conllu":
        return read_conllu(text)
    return replace(build_table(split_lines(text, suffix, names), names), untyped=True)


def _read_text(path: Path, encoding: str | None) -> str:
    try:
        return path.read_bytes().decode(encoding or "utf-8").removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"there is no encoding {encoding!r}; try utf-8, cp1252 or utf-16") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not {encoding or 'UTF-8'} (line {line:,}); name its encoding, as in --encoding cp1252 or utf-16"
        ) from error


def drop_empty_rows(parsed: ParsedTable) -> ParsedTable:
    table, empty = parsed.table, np.ones(len(parsed.table), bool)
    for name in table:
        if empty.any():
            empty &= is_blank(table[name]).to_numpy()
    if not empty.any():
        return parsed
    lines = np.arange(len(table)) if parsed.lines is None else np.array(parsed.lines)
    notes = describe_omission("blank", lines[empty].tolist(), "row" if parsed.lines is None else "line")
    return replace(parsed, table=table[~empty].reset_index(drop=True), lines=None).with_notes(*notes)


def read_names(source: PathLike | list[str]) -> list[str]:
    """Return the names in ``source``: a list, a JSON file of a list, or a text file with one name on each line."""
    if not isinstance(source, str | os.PathLike):
        return [str(name) for name in source]
    path = existing(source)
    try:
        text = path.read_text(encoding="utf-8-sig")
        names = json.loads(text) if path.suffix.lower() == ".json" else text.splitlines()
    except ValueError as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from error
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path} must hold a list of names")
    return [name.strip() for name in names if name.strip()]
