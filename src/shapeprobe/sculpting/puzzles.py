"""Puzzle generation: a model with a hidden concept and shape, its data, and a separate answer file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

import numpy as np

from shapeprobe.analysis.sites.options import Options
from shapeprobe.core.errors import InputError
from shapeprobe.core.files import PUZZLE, PathLike, check_directory, check_file, replace_outputs, write_text
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.data.generated import feature_sentences
from shapeprobe.data.readers.tables import Table
from shapeprobe.runtime.model import ModelSource
from shapeprobe.sculpting.losses import ShapeLoss
from shapeprobe.sculpting.resuming import delete_checkpoint
from shapeprobe.sculpting.sculpt import TrainingSet
from shapeprobe.sculpting.training import Plan
from shapeprobe.shapes import Arcs, Band, Gated, Polytope, Shape, Shell

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_LAYER_COUNT = 5


class Answer(TypedDict):
    """A puzzle's hidden concept, site and shape. ``key`` is the path of the answer file."""

    concept: str
    site: str
    shape: str
    dims: int
    context: list[str]
    key: str


@use_torch_defaults()
def make_puzzle(
    out: PathLike,
    *,
    model: ModelSource | None = ENCODER,
    data: Table | Sequence[Table] | None = None,
    test: Table | None = None,
    names: PathLike | list[str] | None = None,
    pair: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    key: PathLike | None = None,
    steps: int = 1400,
    seed: int = 0,
    device: str | None = None,
    show_progress: bool = False,
) -> Answer:
    """Make a model with a secret concept and shape: ``model/``, ``train.jsonl`` and ``test.jsonl`` in ``out``.

    Parameters
    ----------
    out
        The output directory, which does not contain the answer.
    model
        The encoder, or ``None`` for a table of numbers.
    data, test, names, pair, columns, encoding
        Examples with at least two binary labels, and the options for reading them that ``audit`` takes. By default
        sentences are generated.
    key
        The path of the answer file; by default ``<out>.answer.json``, outside the output directory.
    steps
        The number of training steps.
    seed
        The random seed, which determines the concept, the shape and the site.
    device, show_progress
        The torch device, and whether to show a progress bar.

    Returns
    -------
    Answer

    Examples
    --------
    >>> a, b = acts["layer"][:600, :2].T
    >>> table = {"a": a, "b": b, "east": a > 0, "north": b > 0}
    >>> answer = sp.make_puzzle("puzzle", model=None, data=table, steps=50, seed=7)  # A real one needs more steps.
    >>> answer["concept"]
    'east'
    """
    sources, absolute_path = [model, data, test, names], Path(os.path.normpath(Path(out).expanduser().absolute()))
    directory = check_directory(absolute_path, PUZZLE, inputs=sources)
    key_file = absolute_path.with_name(f"{absolute_path.name}.answer.json") if key is None else Path(key)
    if check_file(key_file, inputs=sources) in (directory, *(directory / name for name in PUZZLE.names)):
        raise InputError(f"key={key_file} is part of the puzzle; choose another path for the answer file")
    options = Options(
        names=names,
        pair=pair,
        columns=columns,
        encoding=encoding,
        seed=seed,
        device=device,
        show_progress=show_progress,
    )
    training_set = TrainingSet.from_tables(model, feature_sentences(4000) if data is None else data, test, options)
    binary_columns = [name for name in training_set.tasks if training_set.columns[name].binary]
    if len(binary_columns) < 2:
        raise InputError(f"a puzzle needs at least two binary label columns, but data has {len(binary_columns)}")
    rng = np.random.default_rng(seed)
    concept, context = (binary_columns[i] for i in rng.choice(len(binary_columns), 2, replace=False))
    shapes: list[Shape] = [Band(), Shell(2), Shell(3), Gated(by=(context,)), Arcs(arcs=6), Polytope(2, 3)]
    shape, site = shapes[rng.integers(len(shapes))], f"h{rng.integers(2, _LAYER_COUNT - 1)}"
    plan = Plan(concept, site, layers=_LAYER_COUNT, steps=steps, seed=seed)
    head, is_test = training_set.train_head(ShapeLoss(shape), plan, directory), training_set.test.cpu().numpy()
    answer = Answer(
        concept=concept, site=site, shape=shape.name, dims=shape.size, context=list(shape.context), key=str(key_file)
    )
    with replace_outputs(directory, PUZZLE, inputs=sources) as staging_directory:
        training_set.save_head(head, plan, staging_directory / "model", {})
        for name, rows in (("train", ~is_test), ("test", is_test)):
            records = training_set.examples.table[rows].to_json(orient="records", lines=True, double_precision=15)
            write_text(staging_directory / f"{name}.jsonl", records)
    secret = {name: value for name, value in answer.items() if name != "key"}
    write_text(key_file, json.dumps({"schema": 1} | secret, indent=1), inputs=sources)
    delete_checkpoint(directory)
    return answer
