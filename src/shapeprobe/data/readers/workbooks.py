"""Reading a worksheet of an Excel workbook."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shapeprobe.core.errors import format_names, import_extra
from shapeprobe.data.readers.header import TableLine, build_table
from shapeprobe.data.readers.parsed_table import ParsedTable

#: A worksheet with fewer rows is too short to probe, and is skipped if a longer one follows.
_MIN_ROW_COUNT = 20


def read_workbook(path: Path, column_names: Sequence[str]) -> ParsedTable:
    """Read the first visible worksheet at ``path`` that has enough rows. Error cells, such as ``#N/A``, are empty."""
    calamine = import_extra("python_calamine", extra="excel", purpose="reading an .xlsx file")
    try:
        with calamine.CalamineWorkbook.from_path(path) as workbook:
            worksheets = [
                workbook.get_sheet_by_name(metadata.name, load_merged_cells=True)
                for metadata in workbook.sheets_metadata
                if metadata.typ == calamine.SheetTypeEnum.WorkSheet
                and metadata.visible == calamine.SheetVisibleEnum.Visible
            ]
            sheet_names = workbook.sheet_names
    except calamine.CalamineError as error:
        raise ValueError(str(error)) from error
    if not worksheets:
        raise ValueError("it has no visible worksheet")
    worksheet = max(worksheets, key=lambda candidate: min(candidate.height, _MIN_ROW_COUNT))
    parsed = build_table([TableLine(number, row) for number, row in enumerate(_read_rows(worksheet), 1)], column_names)
    unread = [name for name in sheet_names if name != worksheet.name]
    return parsed.with_notes(f"read the sheet {worksheet.name}, and not {format_names(unread)}") if unread else parsed


def _read_rows(worksheet: Any) -> list[list[Any]]:
    """Return all rows of ``worksheet`` without its empty columns. A merged cell's value fills each of its rows."""
    rows = worksheet.to_python(skip_empty_area=False)
    columns = [list(column) for column in zip(*rows, strict=True)]
    for (first_row, column), (last_row, _) in worksheet.merged_cell_ranges:
        for row in range(first_row + 1, min(last_row + 1, len(rows)) if column < len(columns) else 0):
            columns[column][row] = columns[column][first_row]
    columns = [column for column in columns if any(cell != "" for cell in column)]
    # A workbook stores every number as a float.
    return [
        [int(cell) if isinstance(cell, float) and cell.is_integer() else cell for cell in row]
        for row in zip(*columns, strict=True)
    ]
