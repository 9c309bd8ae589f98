"""Terminal output. User text is never interpreted as markup or as an escape sequence."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_LOG_HEIGHT = 40


def sanitize_text(value: object, style: str = "") -> Text:
    text = f"{value:.3f}" if isinstance(value, float) else "" if value is None else str(value)
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text), style)


def print_lines(*lines: str) -> None:
    for line in lines:
        Console().print(sanitize_text(line), soft_wrap=True)


def create_console() -> Console:
    """Return a console. If output is not a terminal, it is 200 columns wide so that tables are not wrapped."""
    console = Console()
    return console if console.is_terminal else Console(width=200, height=_LOG_HEIGHT)


def build_table(header: Sequence[object], rows: Iterable[Sequence[object]], *, edges: bool = False) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=edges)
    for name in header:
        table.add_column(sanitize_text(name), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else sanitize_text(cell) for cell in row))
    return table


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]], title: str = "") -> None:
    if title:
        print_lines(title)
    create_console().print(build_table(header, rows, edges=True))
