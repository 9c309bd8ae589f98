from typing import Annotated

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import options as o
from shapeprobe.cli.audit import Causal, Outputs, parse_outputs

Models = Annotated[
    list[str],
    Option("--model", help="A checkpoint: a Hub name@revision, a directory or module:callable. Repeat, in order."),
]


def command(
    model: Models,
    data: o.Data,
    out: o.Out,
    head: o.Head = None,
    activation: o.Activation = "relu",
    test: o.Test = None,
    names: o.Names = None,
    concept: o.Concepts = None,
    site: o.Sites = None,
    group: o.Group = None,
    split: o.Split = None,
    text: o.Text = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    inputs: o.InputColumns = None,
    pool: o.Pool = None,
    at: o.At = None,
    truncate: o.Truncate = None,
    kind: o.Kinds = None,
    family: o.Families = None,
    output: Outputs = None,
    causal: Causal = "auto",
    seed: o.Seed = 0,
    memory: o.Memory = 2.0,
    n_jobs: o.Jobs = None,
    device: o.Device = None,
    examples: Annotated[bool, Option(help="Ignored, as a timeline never quotes the data.")] = True,
    as_json: o.Json = False,
) -> None:
    """Audit several checkpoints on one split, and report when each concept appears, changes and is used. Resumable."""
    arguments = locals()
    audit_options = {
        name: arguments[name] for name in ("test", "head", "activation", "inputs", "pool", "at", "truncate", "causal")
    }
    timeline = sp.track(
        model, data, out=out, outputs=parse_outputs(output), **audit_options, **o.build_analysis_keywords(arguments)
    )
    o.emit_result(timeline, out, as_json)
