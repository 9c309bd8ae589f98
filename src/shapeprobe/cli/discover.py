from pathlib import Path
from typing import Annotated

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import options as o
from shapeprobe.core.files import DISCOVERY


def command(
    acts: o.Acts,
    labels: Annotated[
        list[Path] | None, Option("--labels", help="Texts and columns that describe the results. Repeatable.")
    ] = None,
    out: o.OptionalOut = None,
    concept: Annotated[
        list[str] | None, Option("--concept", help="A column whose values may be quoted, or a glob. Repeatable.")
    ] = None,
    site: o.Sites = None,
    group: o.Group = None,
    text: o.Text = None,
    names: o.Names = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    model: Annotated[str | None, Option(help="The model that produced the activations, to measure effects on.")] = None,
    head: o.Head = None,
    activation: o.Activation = "relu",
    pool: o.Pool = None,
    unpadded: o.Unpadded = False,
    most: Annotated[int, Option(help="The maximum number of variables at a site.")] = 512,
    seconds: Annotated[float | None, Option(help="The time limit of the search. Default: 90 for each site.")] = None,
    seed: o.Seed = 0,
    memory: o.Memory = 2.0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Find the variables and structures of saved activations, with no labels."""
    o.check_output_path(out, DISCOVERY, acts, labels, names, head)
    discovery = sp.discover(
        sp.Activations.open(acts, pool=pool, mask=unpadded or None),
        labels or None,
        concepts=concept or (),
        sites=site or (),
        group=group,
        text=text,
        names=names,
        pair=pair,
        columns=columns,
        encoding=encoding,
        model=None if model is None else sp.load(model, head=head, activation=activation, device=device),
        pool=pool,  # type: ignore[arg-type]
        most=most,
        seconds=seconds,
        seed=seed,
        memory=memory,
        device=device,
        show_progress=True,
    )
    o.emit_result(discovery, out, as_json, examples)
