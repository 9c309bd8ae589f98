from typing import Annotated

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import options as o
from shapeprobe.core.files import FINDINGS


def command(
    acts: o.Acts,
    labels: o.Labels,
    out: o.OptionalOut = None,
    names: o.Names = None,
    concept: o.Concepts = None,
    site: o.Sites = None,
    group: o.Group = None,
    split: o.Split = None,
    text: o.Text = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    pool: o.Pool = None,
    unpadded: o.Unpadded = False,
    kind: o.Kinds = None,
    family: o.Families = None,
    context: o.Contexts = None,
    discover: Annotated[bool, Option("--discover", help="Also try the sites' own variables as contexts.")] = False,
    units: o.Units = None,
    erase_linear: o.EraseLinear = False,
    margin: o.Margin = 0.02,
    controls: o.Controls = False,
    seed: o.Seed = 0,
    memory: o.Memory = 2.0,
    n_jobs: o.Jobs = None,
    ray: o.Ray = None,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Identify the shape of each concept in saved activations."""
    o.check_output_path(out, FINDINGS, acts, labels, names)
    o.emit_result(
        sp.explain(
            sp.Activations.open(acts, pool=pool, mask=unpadded or None),
            labels,
            discover=discover,
            **o.build_analysis_keywords(locals()),
        ),
        out,
        as_json,
        examples,
    )
