"""Train a head that performs its task and represents one concept in a chosen shape, then audit it blind."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch
from torch import Tensor

from shapeprobe.analysis.sites.dataset import Dataset, read_labels, split_rows
from shapeprobe.analysis.sites.options import Options
from shapeprobe.auditing.audit import audit
from shapeprobe.core.errors import InputError, unknown
from shapeprobe.core.files import SCULPTURE, PathLike, check_directory, replace_outputs
from shapeprobe.core.files.local_paths import strip_directories
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.core.text import as_list
from shapeprobe.data.examples import Examples
from shapeprobe.data.readers.tables import Table
from shapeprobe.data.store.activations import Activations
from shapeprobe.runtime.capture import HEAD_INPUT, capture
from shapeprobe.runtime.columns import select_model_inputs
from shapeprobe.runtime.inputs import Pool, Truncate
from shapeprobe.runtime.loading.sculpted import InputSpec, SculptedHead, save_sculpted
from shapeprobe.runtime.model import Model, ModelSource, load
from shapeprobe.sculpting.choices import choose_shape
from shapeprobe.sculpting.losses import Hiding, ShapeLoss
from shapeprobe.sculpting.outcome import Sculpture, evaluate_sculpture
from shapeprobe.sculpting.periodic_shapes import Coil
from shapeprobe.sculpting.resuming import CheckpointStore, compute_training_key, delete_checkpoint
from shapeprobe.sculpting.training import Plan, build_head, list_output_names, run_training
from shapeprobe.shapes import ALL, Shape
from shapeprobe.solvers.target import Target

_DEFAULT_SITES = {"state": "h2", "update": "h3-h2"}


@use_torch_defaults()
def sculpt(
    model: ModelSource | None,
    data: Table | Sequence[Table],
    *,
    concept: str,
    shape: str | Shape,
    out: PathLike,
    place: Literal["state", "update"] = "state",
    site: str | None = None,
    partners: str | Sequence[str] = (),
    dims: int = 2,
    arcs: int = 6,
    faces: int | None = None,
    periods: Sequence[float] = (),
    hiding: Hiding | None = None,
    test: Table | None = None,
    names: PathLike | list[str] | None = None,
    group: str | None = None,
    text: str | None = None,
    pair: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    inputs: Any = None,
    pool: Pool | None = None,
    truncate: Truncate | None = None,
    width: int = 64,
    steps: int = 1400,
    noise: float | None = None,
    examples: bool = True,
    seed: int = 0,
    device: str | None = None,
    show_progress: bool = False,
) -> Sculpture:
    """Train a head that represents a concept in a chosen shape, and audit it blind.

    Every label column with classes is an output of the head.

    Parameters
    ----------
    model
        The encoder, or ``None`` for a table of numbers.
    data, test, names, group, text, pair, columns, encoding, inputs, pool, truncate
        The examples, and the options for reading and encoding them that ``audit`` takes.
    concept
        The label column whose representation is shaped.
    shape
        ``band``, ``shell``, ``gated``, ``angular``, ``polytope``, ``globe``, ``linear``, or a ``Shape``; for a number,
        also the geometries ``helix`` and ``torus``.
    out
        The output directory for the model and its findings. An existing model is replaced only when the new one is
        complete, and repeating an interrupted call resumes it.
    place, site
        A ``state`` (``h2``) or the reserved units of an ``update`` (``h3-h2``); ``site`` names another.
    partners
        The columns that the shape involves: an XOR's gate, a globe's latitude, further coordinates.
    dims, arcs, faces
        The size of a shell or polytope, the arcs of an angular concept, and a polytope's faces.
    periods
        The periods of a helix or a torus, in the concept's units. By default a helix turns 3 times, a torus 2 and 5.
    hiding
        The penalty on the concept's linear leakage; see ``ShapeLoss``.
    width, steps, noise
        The units in each state, the training steps, and the input noise as a fraction of each input's std.
    examples
        Whether the report quotes texts and rows of the data.
    seed, device, show_progress
        The random seed, the torch device, and whether to show progress bars.

    Returns
    -------
    Sculpture
        The audit's findings, and whether they show the requested shape.

    Examples
    --------
    >>> table = {"a": acts["layer"][:600, 0], "b": acts["layer"][:600, 1], "east": acts["layer"][:600, 0] > 0}
    >>> made = sp.sculpt(None, table, inputs=["a", "b"], concept="east", shape="linear", out="net", width=8, steps=100)
    >>> made.achieved
    True
    """
    if place not in _DEFAULT_SITES:
        raise unknown("place", place, _DEFAULT_SITES)
    directory, sources = Path(out).expanduser(), [model, data, test, names]
    check_directory(directory, SCULPTURE, inputs=sources)
    options = Options(
        names=names,
        group=group,
        text=text,
        pair=pair,
        columns=columns,
        encoding=encoding,
        seed=seed,
        device=device,
        show_progress=show_progress,
    )
    training_set = TrainingSet.from_tables(
        model, data, test, options, inputs, pool, truncate, [concept, *as_list(partners)]
    )
    concept, *partner_names = training_set.shaped_columns
    plan = Plan(concept, site or _DEFAULT_SITES[place], width, None, steps, noise, seed)
    if isinstance(shape, str):
        shape = choose_shape(shape, concept, training_set.columns, partner_names, dims, arcs, faces, periods)
    shape_loss = ShapeLoss(shape, hiding=hiding)
    head = training_set.train_head(shape_loss, plan, directory)
    metadata = {"concept": concept, "shape": repr(shape), "site": plan.site, "hiding": shape_loss.hiding}
    # The audit loads the model from files, as a user would. The output directory is written only with the findings.
    with TemporaryDirectory() as temporary_directory:
        training_set.save_head(head, plan, Path(temporary_directory), metadata)
        if training_set.encoder is None:
            sculpted = replace(load(temporary_directory, device=device), name=directory.name)
        else:
            encoder = training_set.encoder
            sculpted = load(
                encoder.source,
                head=temporary_directory,
                tokenizer=encoder.tokenizer,
                device=device,
                dtype=encoder.dtype,
            )
    findings = audit(
        sculpted,
        training_set.examples.to_frame(),
        inputs=inputs,
        truncate=truncate,
        split=training_set.test.cpu().numpy(),
        names=list(dict.fromkeys([*training_set.tasks, concept])),
        group=group,
        text=text,
        seed=seed,
        device=device,
        show_progress=show_progress,
    )
    findings = findings.with_summary(model=strip_directories(str(directory.absolute())))
    result = evaluate_sculpture(
        findings, head, training_set.x, training_set.columns, training_set.test, shape_loss, plan, directory
    )
    with replace_outputs(directory, SCULPTURE, inputs=sources) as staging_directory:
        training_set.save_head(head, plan, staging_directory, metadata)
        result.save(staging_directory, examples=examples)
    delete_checkpoint(directory)
    return result


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Encoded examples with their labels, the indices ``train_rows``, and the mask ``test`` of held-out rows."""

    examples: Examples
    encoder: Model | None
    expects: InputSpec
    x: Tensor
    columns: dict[str, Target]
    tasks: list[str]
    shaped_columns: list[str]
    train_rows: Tensor
    test: Tensor
    show_progress: bool

    @classmethod
    def from_tables(
        cls,
        model: ModelSource | None,
        data: Table | Sequence[Table],
        test: Table | None,
        options: Options,
        inputs: Any = None,
        pool: Pool | None = None,
        truncate: Truncate | None = None,
        shaped_columns: Sequence[str] = (),
    ) -> "TrainingSet":
        encoder = None if model is None else load(model, device=options.device)
        if encoder is not None and encoder.head is not None:
            raise InputError(f"{encoder.name} already has a head; sculpt on its encoder")
        examples = Examples.read(data, test=test, names=options.names, options=options.table)
        shaped_columns = [examples.resolve_column(name) for name in shaped_columns]
        table_inputs = select_model_inputs(
            encoder, examples, options.text, inputs, shaped_columns, pool, None, truncate
        )
        if encoder is None and table_inputs.inputs.kind != "tensor":
            raise InputError(
                f"the inputs in {table_inputs.text} are not numbers, so they need an encoder; give one as --model"
            )
        labels = read_labels(examples, options, table_inputs.text, inputs=table_inputs.columns)
        if unusable := [name for name in shaped_columns if name not in labels.columns]:
            raise InputError(
                f"{unusable[0]} cannot be sculpted: {labels.skipped.get(unusable[0], 'it is not a label column')}"
            )
        split_rows(labels, options.seed)
        if encoder is None:
            x = table_inputs.inputs.items.flatten(1).float()
        else:
            x = capture(encoder, table_inputs.inputs, sites=HEAD_INPUT, show_progress=options.show_progress).tensor(
                HEAD_INPUT
            )
        dataset = Dataset.from_labels(Activations({"input": x}), labels, options)
        if not (tasks := [name for name in dataset.concepts if not dataset.columns[name].numeric]):
            raise InputError("the network needs a classification task, but data has no categorical label column")
        is_test = torch.zeros_like(dataset.groups, dtype=torch.bool).index_fill_(0, dataset.get_rows("test", [0]), True)
        columns = {name: dataset.columns[name] for name in dict.fromkeys([*dataset.concepts, *shaped_columns])}
        train_rows = torch.cat([dataset.get_rows("train", [0]), dataset.get_rows("val", [0])])
        expects: InputSpec = {"pool": pool, "columns": table_inputs.columns or None}
        return cls(
            examples,
            encoder,
            expects,
            x.to(dataset.device),
            columns,
            tasks,
            shaped_columns,
            train_rows,
            is_test,
            options.show_progress,
        )

    def train_head(self, shape_loss: ShapeLoss, plan: Plan, directory: Path) -> SculptedHead:
        """Train and return a head. Checkpoints are stored in ``directory``, separately from any model in it."""
        x = self.x[self.train_rows]
        columns = {name: column[self.train_rows] for name, column in self.columns.items()}
        tasks = {name: columns[name] for name in self.tasks}
        head = build_head(x, tasks, [columns[name] for name in columns if name not in tasks], shape_loss, plan)
        settings: dict[str, object] = {
            "plan": repr(plan),
            "shape": repr(shape_loss.shape),
            "hiding": shape_loss.hiding,
            "tasks": self.tasks,
        }
        settings |= {"classes": [(name, column.classes) for name, column in columns.items()]}
        data = [x, *(part for column in columns.values() for part in (column.values, column.known))]
        # A custom shape is not checkpointed, because its code may have changed since the last run.
        key = compute_training_key(settings, data) if type(shape_loss.shape) in (*ALL, Coil) else None
        run_training(
            head, x, columns, self.tasks, shape_loss, plan, CheckpointStore(directory, key), self.show_progress
        )
        return head.eval()

    def save_head(self, head: SculptedHead, plan: Plan, directory: Path, metadata: Mapping[str, str]) -> None:
        """Save ``head`` in ``directory``, with ``metadata`` in the ``training`` entry of its configuration."""
        source = self.encoder and (self.encoder.location or self.encoder.name)
        config = {
            "encoder": str(Path(source).absolute()) if source and Path(source).is_dir() else source,
            "encoder_is_code": self.encoder is not None and not self.encoder.is_pretrained,
            "expects": self.expects,
            "outputs": list_output_names({name: self.columns[name] for name in self.tasks}),
            "training": {**metadata, "steps": plan.steps, "planned_steps": plan.steps},
        }
        save_sculpted(directory, head, config)
