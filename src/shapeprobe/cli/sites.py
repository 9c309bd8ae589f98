import json
from pathlib import Path
from typing import Annotated

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import options as o


def command(
    model: o.Model,
    head: o.Head = None,
    data: Annotated[Path | None, Option(help="Examples to run, for a model that does not take text.")] = None,
    text: o.Text = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    inputs: o.InputColumns = None,
    every: Annotated[bool, Option("--all", help="Also list attention heads and every module.")] = False,
    device: o.Device = None,
    dtype: o.Dtype = None,
    as_json: o.Json = False,
) -> None:
    """List the sites at which a model's activations can be captured."""
    from shapeprobe.reporting import terminal
    from shapeprobe.runtime.columns import select_model_inputs

    loaded_model = sp.load(model, head=head, device=device, dtype=dtype)
    examples = (
        None if data is None else select_model_inputs(loaded_model, o.read_examples(locals()), text, inputs).inputs
    )
    table = sp.list_sites(loaded_model, examples)
    if as_json:
        print(json.dumps({"schema": 1, "sites": table.to_dict("records")}))
        return
    displayed = table if every else table[table["default"] | ~table["site"].str.contains(".", regex=False)]
    terminal.print_table(
        list(displayed.columns), displayed.replace({"default": {True: "yes", False: ""}}).to_numpy().tolist()
    )
    if len(displayed) < len(table):
        terminal.print_lines(
            f"--all lists {len(table) - len(displayed):,} more: attention heads, and every module by its path."
        )
