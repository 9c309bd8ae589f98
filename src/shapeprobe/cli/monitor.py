from pathlib import Path
from typing import Annotated, Any

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import options as o
from shapeprobe.core.files import MONITOR

FalsePositiveRate = Annotated[
    float | None,
    Option("--fpr", help="The false-positive rate to flag at. Default: 0.01, or the lowest that the rows support."),
]


def command(
    model: o.Model,
    data: o.Data,
    concept: Annotated[str, Option(help="The label column.")],
    out: o.Out,
    positive: Annotated[str | None, Option(help="The class to flag, unless it is 1, true or yes.")] = None,
    over: o.Over = None,
    question: Annotated[
        str | None, Option(help="A yes-or-no question to ask the model about each test row, as a baseline.")
    ] = None,
    site: Annotated[list[str] | None, Option(help="A site or glob to try. Repeatable; default four blocks.")] = None,
    pooling: Annotated[str, Option(help="auto, mean, window or attention.")] = "auto",
    window_size: Annotated[
        int | None, Option(help="Pool by the maximum mean over this many consecutive tokens.")
    ] = None,
    method: Annotated[str, Option(help="logistic or mean-difference.")] = "logistic",
    false_positive_rate: FalsePositiveRate = None,
    harmless: Annotated[list[Path] | None, Option(help="Harmless rows to set thresholds on. Repeatable.")] = None,
    test: o.Test = None,
    split: o.Split = None,
    group: o.Group = None,
    context: Annotated[list[str] | None, Option(help="A column to slice by, or 'none'. Repeatable.")] = None,
    text: o.Text = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    truncate: o.Truncate = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    dtype: o.Dtype = None,
    cache: o.Cache = True,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Fit a monitor that flags a concept anywhere in a conversation, and report where it fails."""
    o.check_output_path(out, MONITOR, data, test, harmless)
    literal_options: dict[str, Any] = {"pooling": pooling, "method": method, "truncate": truncate}
    monitor = sp.monitor(
        sp.load(model, device=device, dtype=dtype),
        data,
        concept,
        positive=positive,
        over=over,
        question=question,
        window_size=window_size,
        sites=site or (),
        false_positive_rate=false_positive_rate,
        harmless=harmless or None,
        test=test,
        split=split,
        group=group,
        contexts=[] if context == ["none"] else context,
        text=text,
        pair=pair,
        columns=columns,
        encoding=encoding,
        seed=seed,
        cache=cache,
        show_progress=True,
        **literal_options,
    )
    o.emit_result(monitor, out, as_json, examples)
