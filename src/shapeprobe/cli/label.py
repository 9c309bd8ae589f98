from pathlib import Path
from typing import Annotated, Any, cast

from typer import Argument, Option

import shapeprobe as sp
from shapeprobe.cli import options as o
from shapeprobe.core.errors import InputError


def command(
    responses: Annotated[Path, Argument(help="The table that generate wrote.")],
    out: Annotated[Path, Option(help="The .jsonl or .csv file to write.")],
    classifier: Annotated[str | None, Option(help="A text classifier, whose predicted class is the label.")] = None,
    labels: Annotated[Path | None, Option(help="A table with the columns response_id and --name.")] = None,
    name: Annotated[str, Option(help="The label column to add.")] = "label",
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    truncate: o.Truncate = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
) -> None:
    """Label generated responses with a classifier or a table of labels."""
    from shapeprobe.data.responses import check_response_file

    if (classifier is None) == (labels is None):
        raise InputError("give one of --classifier and --labels")
    check_response_file(out, inputs=[responses, labels])
    labeller: Any = classifier and sp.load(classifier, device=device, dtype=dtype)
    if labels is not None:
        labeller = sp.read_table(labels, encoding=encoding, columns=columns)
    table = sp.label_responses(responses, labeller, name=name, truncate=cast(Any, truncate), out=out)
    print(f"Wrote {len(table):,} responses to {out}.")
    if name in table and (missing_count := int(table[name].isna().sum())):
        print(f"{missing_count:,} of them have no {name}.")
