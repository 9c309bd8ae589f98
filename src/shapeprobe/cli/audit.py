from typing import TYPE_CHECKING, Annotated

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import options as o
from shapeprobe.core.files import FINDINGS

if TYPE_CHECKING:
    from shapeprobe.runtime.outputs import OutputSpec

Outputs = Annotated[
    list[str] | None,
    Option(
        "--output",
        help="The output that expresses a concept: CONCEPT=COLUMN, CONCEPT=LABEL, next tokens for each class or"
        " number, as in plural=0:is|was,1:are|were, or the table's column of each row's own answer. Repeatable.",
    ),
]
OutputAt = Annotated[str, Option(help="With labels by token, read the output at the edited token or at the end.")]
Causal = Annotated[str, Option(help="Which findings to test by intervention: auto, all or none.")]


def _parse_output(text: str) -> "OutputSpec":
    parts = text.split(",")
    if all(":" in part for part in parts):
        return {name: tokens.split("|") for name, tokens in (part.split(":", 1) for part in parts)}
    return [int(part) for part in parts] if all(part.isdecimal() for part in parts) else text


def parse_outputs(assignments: list[str] | None) -> dict[str, "OutputSpec"]:
    return {name: _parse_output(value) for name, value in o.parse_assignments(assignments, "--output").items()}


def command(
    model: o.Model,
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
    over: o.Over = None,
    truncate: o.Truncate = None,
    kind: o.Kinds = None,
    family: o.Families = None,
    context: o.Contexts = None,
    units: o.Units = None,
    erase_linear: o.EraseLinear = False,
    margin: o.Margin = 0.02,
    output: Outputs = None,
    output_at: OutputAt = "token",
    causal: Causal = "auto",
    controls: o.Controls = False,
    seed: o.Seed = 0,
    memory: o.Memory = 2.0,
    n_jobs: o.Jobs = None,
    ray: o.Ray = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    cache: o.Cache = True,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Capture activations, identify each concept's shape, test it by intervention and write a report."""
    o.check_output_path(out, FINDINGS, model, data, head, test, names)
    findings = sp.audit(
        model,
        data,
        test=test,
        head=head,
        activation=activation,
        inputs=inputs,
        pool=pool,  # type: ignore[arg-type]
        at=at,
        over=over,
        truncate=truncate,  # type: ignore[arg-type]
        outputs=parse_outputs(output),
        output_at=output_at,  # type: ignore[arg-type]
        causal=causal,  # type: ignore[arg-type]
        cache=cache,
        dtype=dtype,
        **o.build_analysis_keywords(locals()),
    )
    o.emit_result(findings, out, as_json, examples)
