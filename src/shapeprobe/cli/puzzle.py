import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

import shapeprobe as sp
from shapeprobe.cli import options as o


def command(
    out: o.Out,
    model: Annotated[
        str, Option(help="The encoder, or 'none' for a table of numbers.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    data: Annotated[list[Path] | None, Option(help="Your own examples; by default sentences are generated.")] = None,
    test: o.Test = None,
    names: o.Names = None,
    pair: o.Pair = None,
    columns: o.Columns = None,
    encoding: o.Encoding = None,
    key: Annotated[Path | None, Option(help="The path of the answer key; by default beside --out.")] = None,
    seed: Annotated[int | None, Option(help="The seed of the secret; by default random.")] = None,
    device: o.Device = None,
) -> None:
    """Make a puzzle: a model with a secret concept and shape, its data, and a separate answer key."""
    import secrets

    encoder, puzzle_seed = None if model == "none" else model, secrets.randbelow(2**31) if seed is None else seed
    answer = sp.make_puzzle(
        out,
        model=encoder,
        data=data,
        test=test,
        names=names,
        pair=pair,
        columns=columns,
        encoding=encoding,
        key=key,
        seed=puzzle_seed,
        device=device,
        show_progress=True,
    )
    audit_arguments = [
        "--model",
        out / "model",
        "--data",
        out / "train.jsonl",
        "--test",
        out / "test.jsonl",
        "--out",
        f"{out}-solved",
    ]
    print(
        f"The puzzle is in {out} and its answer in {answer['key']}. To solve it:\n  shapeprobe audit"
        f" {shlex.join(map(str, audit_arguments))}"
    )
