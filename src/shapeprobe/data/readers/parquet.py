"""Reading Arrow tables: Parquet files and Hugging Face datasets."""

import json
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from shapeprobe.core.errors import import_extra


def read_parquet(path: Path) -> pd.DataFrame:
    parquet = import_extra("pyarrow.parquet", extra="parquet", purpose="reading a Parquet file")
    with parquet.ParquetFile(path) as file:
        return convert_arrow_table(file.read())


def convert_arrow_table(table: Any) -> pd.DataFrame:
    """Convert an Arrow ``table`` to a DataFrame whose nested values are dicts and lists, as from JSON.

    A struct column has the keys of all its rows, so a null field is taken to be a key that its row lacks.
    """
    pyarrow = import_extra("pyarrow", extra="parquet", purpose="reading an Arrow table")
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if _has_objects(column.type, pyarrow):
            values = [_convert_value(value, column.type, pyarrow) for value in column.to_pylist()]
            columns.append(pd.Series(values, dtype=object, name=name))
        else:
            columns.append(column.to_pandas().rename(name))
    return pd.concat(columns, axis=1)


def _has_objects(data_type: Any, pyarrow: ModuleType) -> bool:
    if isinstance(data_type, pyarrow.StructType | pyarrow.JsonType):
        return True
    return any(_has_objects(data_type.field(index).type, pyarrow) for index in range(data_type.num_fields))


def _convert_value(value: Any, data_type: Any, pyarrow: ModuleType) -> Any:
    if value is None or not _has_objects(data_type, pyarrow):
        return value
    if isinstance(data_type, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(data_type, pyarrow.StructType):
        fields = (field for field in data_type if value[field.name] is not None)
        return {field.name: _convert_value(value[field.name], field.type, pyarrow) for field in fields}
    if isinstance(data_type, pyarrow.MapType):
        return {key: _convert_value(item, data_type.item_type, pyarrow) for key, item in value}
    return [_convert_value(item, data_type.value_type, pyarrow) for item in value]
