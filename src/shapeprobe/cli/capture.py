import json
from pathlib import Path
from typing import Annotated

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import options as o


def command(
    model: o.Model,
    data: o.Data,
    out: Annotated[Path, Option(help="An .npz file, or any other name for a store that resumes.")],
    head: o.Head = None,
    activation: o.Activation = "relu",
    site: o.Sites = None,
    text: o.Text = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    inputs: o.InputColumns = None,
    pool: o.Pool = None,
    at: o.At = None,
    over: o.Over = None,
    truncate: o.Truncate = None,
    ray: o.Ray = None,
    device: o.Device = None,
    dtype: o.Dtype = None,
    cache: o.Cache = True,
    seed: Annotated[int, Option(help="Ignored, as capture is deterministic.")] = 0,
    as_json: o.Json = False,
) -> None:
    """Run the model and save its activations."""
    from shapeprobe.runtime.columns import select_model_inputs

    sp.Activations.check_destination(out, inputs=[data, head])
    examples = o.read_examples(locals(), by_token=pool == "tokens")
    loaded_model = sp.load(model, head=head, activation=activation, device=device, dtype=dtype)
    selection = select_model_inputs(loaded_model, examples, text, inputs, (), pool, at, truncate, over)  # type: ignore[arg-type]
    acts = sp.capture(
        loaded_model, selection.inputs, sites=site or (), out=out, cache=cache, ray=ray, show_progress=True
    )
    document = {
        "schema": 1,
        "out": str(out),
        "rows": acts.rows,
        "sites": {name: acts.width(name) for name in acts},
    }
    print(json.dumps(document) if as_json else f"Saved {acts!r} to {out}")
