"""Reading JSON and JSON Lines. Values keep the types they were given."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from shapeprobe.core.errors import format_names
from shapeprobe.data.readers.cells import LABEL_NAMES, LIST_NAMES, TEXT_NAMES, find_column, is_chat
from shapeprobe.data.readers.pairs import has_paired_columns
from shapeprobe.data.readers.parsed_table import ParsedTable, TableOptions, build_class_columns, parse_column_names

_NOT_SPACE = re.compile(r"\S")
_SPAN_KEYS = {"start", "end", "label", "text"}


def parse_json_documents(text: str) -> Any:
    """Return the JSON value in ``text``, or the list of its values if there are several."""
    decoder, values, offset = json.JSONDecoder(), [], 0
    while start := _NOT_SPACE.search(text, offset):
        try:
            value, offset = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON: {error}") from error
        values.append(value)
    return values[0] if len(values) == 1 else values


def build_json_table(document: Any, options: TableOptions) -> ParsedTable:
    """Convert a list of records, texts or chats, or an object of columns, of texts by class or with a record list."""
    names = parse_column_names(options.columns)
    if not isinstance(document, dict) or not document:
        return ParsedTable(_build_from_records(document if isinstance(document, list) else [document], names))
    # A file of one chat is one row, and not a table of its messages.
    if any(key.casefold() in LIST_NAMES and is_chat(value) for key, value in document.items()):
        return ParsedTable(_build_from_records([document], names))
    has_only_containers = all(isinstance(value, list | dict) for value in document.values())
    if has_only_containers and _is_keyed_by_class(document, options):
        paths, texts = zip(*_iterate_class_texts(document), strict=True)
        return ParsedTable(pd.DataFrame({"text": texts} | build_class_columns(paths), dtype=object))
    if not _is_columnar(document) and (record_lists := _find_record_lists(document)):
        if len(record_lists) > 1:
            raise ValueError(
                f"it has several lists of records ({format_names(record_lists)}); save each in its own file"
            )
        ((key, records),) = record_lists.items()
        notes = [f"read the records in {key}, and not the other keys"] if len(document) > 1 else []
        return ParsedTable(_build_from_records(records, names), tuple(notes))
    if all(isinstance(value, dict) and find_column(value, TEXT_NAMES + LIST_NAMES) for value in document.values()):
        return ParsedTable(_build_from_records(list(document.values()), names))
    return ParsedTable(_build_from_columns(document) if has_only_containers else _build_from_records([document], names))


def _is_record_list(value: Any) -> bool:
    """Return whether ``value`` is a list of objects that are not character spans."""
    is_object_list = isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)
    return is_object_list and not (_SPAN_KEYS >= value[0].keys() >= {"start", "end"})


def _is_columnar(document: dict[str, Any]) -> bool:
    """Return whether ``document`` maps to equal-length columns, and not to separate record lists such as splits."""
    values = list(document.values())
    if not all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return False
    return has_paired_columns(list(document)) or not all(map(_is_record_list, values))


def _find_record_lists(document: dict[str, Any]) -> dict[str, list[Any]]:
    """Return the least nested record lists by dotted key, preferring those with a standard input column."""
    level = document
    while level:
        lists = {key: value for key, value in level.items() if key != "tools" and _is_record_list(value)}
        if lists:
            return {key: rows for key, rows in lists.items() if find_column(rows[0], TEXT_NAMES + LIST_NAMES)} or lists
        objects = {key: value for key, value in level.items() if isinstance(value, dict)}
        level = {
            f"{key}.{name}": item
            for key, value in objects.items()
            for name, item in value.items()
            if not name.isdecimal()
        }
    return {}


def _build_from_columns(columns: dict[str, Any]) -> pd.DataFrame:
    if len({len(values) for values in columns.values() if isinstance(values, list)}) > 1:
        raise ValueError("its lists differ in length: " + ", ".join(f"{k} has {len(v):,}" for k, v in columns.items()))
    return pd.DataFrame(columns, dtype=object)


def _build_from_records(records: list[Any], names: Sequence[str]) -> pd.DataFrame:
    for name, predicate in (("text", lambda record: isinstance(record, str)), ("messages", is_chat)):
        if records and all(map(predicate, records)):
            return pd.DataFrame({names[0] if len(names) == 1 else name: records}, dtype=object)
    for number, record in enumerate(records, 1):
        if isinstance(record, list) and len(record) != len(names):
            raise ValueError(f"record {number:,} is a list of {len(record)} values; name each with --columns")
        if not isinstance(record, dict | list):
            raise ValueError(f"record {number:,} is not an object of named fields")
    return pd.DataFrame([dict(zip(names, r, strict=True)) if isinstance(r, list) else r for r in records], dtype=object)


def _iterate_class_texts(node: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(node, dict):
        for name, child in node.items():
            yield from _iterate_class_texts(child, (*path, name))
    elif isinstance(node, list):
        yield from ((path, text) for text in node)
    else:
        yield path, None


def _is_keyed_by_class(lists: dict[str, Any], options: TableOptions) -> bool:
    """Return whether the keys of ``lists`` are class names, not columns. A label column would repeat its values."""
    entries = list(_iterate_class_texts(lists))
    if not entries or not all(isinstance(text, str) for _, text in entries):
        return False
    names = {name.casefold() for name in lists}
    requested = {name.casefold() for name in parse_column_names(options.text) + parse_column_names(options.pair)}
    if names & {*TEXT_NAMES, *LIST_NAMES, *LABEL_NAMES, *requested}:
        return False
    if any(isinstance(value, dict) for value in lists.values()) or len(set(map(len, lists.values()))) > 1:
        return True
    return not has_paired_columns(list(lists)) and all(2 * len(set(texts)) > len(texts) for texts in lists.values())
