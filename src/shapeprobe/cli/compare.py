from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import shapeprobe as sp
from shapeprobe.cli import options as o

Results = Annotated[Path, Argument(help="The output directory of an audit, or its findings.json.")]


def command(
    first: Results,
    second: Results,
    out: Annotated[Path | None, Option(help="A CSV file to write.")] = None,
    as_json: o.Json = False,
) -> None:
    """Compare two audits, such as those of a model and its fine-tune."""
    from shapeprobe.reporting import terminal

    o.check_output_path(out, None, first, second)
    table = sp.compare(first, second)
    if not o.emit_table(table, "comparison", out, as_json):
        displayed = table.drop(columns=["dims_a", "dims_b", "linear_accuracy_a", "linear_accuracy_b"])
        terminal.print_table(list(displayed.columns), displayed.to_numpy().tolist())
