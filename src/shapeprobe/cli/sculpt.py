from typing import Annotated

from typer import Exit, Option

import shapeprobe as sp
from shapeprobe.cli import options as o


def command(
    data: o.Data,
    concept: Annotated[str, Option(help="The column to give a shape.")],
    shape: Annotated[str, Option(help="band, shell, gated, angular, polytope, globe, helix, torus or linear.")],
    out: o.Out,
    model: Annotated[str | None, Option(help="The encoder. Leave it out for a table of numbers.")] = None,
    place: Annotated[str, Option(help="state (h2), or update (reserved units of h3-h2).")] = "state",
    site: Annotated[str | None, Option(help="A state or update to use instead of the default of --place.")] = None,
    partner: Annotated[
        list[str] | None, Option("--with", help="An XOR's gate, a globe's latitude, or more coordinates.")
    ] = None,
    dims: Annotated[int, Option(help="For a shell or a polytope.")] = 2,
    arcs: Annotated[int, Option(help="For an angular concept of two classes.")] = 6,
    faces: Annotated[int | None, Option(help="For a polytope; by default dims + 1.")] = None,
    period: Annotated[
        list[float] | None, Option(help="For a helix or a torus, in the concept's units. Repeatable.")
    ] = None,
    hiding: Annotated[
        str | None, Option(help="How to remove the linear signal: ridge, means, adversary or none.")
    ] = None,
    test: o.Test = None,
    names: o.Names = None,
    group: o.Group = None,
    text: o.Text = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    inputs: o.InputColumns = None,
    pool: o.Pool = None,
    truncate: o.Truncate = None,
    width: Annotated[int, Option(help="Units in each state.")] = 64,
    steps: int = 1400,
    noise: Annotated[
        float | None, Option(help="Input noise, as a fraction of each input's standard deviation.")
    ] = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Train a head that encodes a concept in a given shape, then run a blind audit. Exits 1 if the shape is absent."""
    settings = {name: value for name, value in locals().items() if name not in ("partner", "period", "as_json")}
    result = sp.sculpt(**settings, partners=partner or (), periods=period or (), show_progress=True)
    o.emit_result(result, out, as_json, examples)
    raise Exit(0 if result.achieved else 1)
