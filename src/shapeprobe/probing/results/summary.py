"""Run-level results: the split, the decision policy, and comparisons across sites and concepts."""

from collections.abc import Mapping
from dataclasses import field
from importlib.metadata import version
from typing import Self

import numpy as np

from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.core.files.local_paths import redact_provenance
from shapeprobe.core.policy import Policy
from shapeprobe.core.record import Record, record
from shapeprobe.data.redaction import may_save_texts
from shapeprobe.data.splits import Split
from shapeprobe.geometry import Superposition
from shapeprobe.probing.results.readings import ExampleRows


@record
class SplitSummary(Record):
    """Row counts of the split. Under cross-validation, ``train`` and ``validation`` are for the first fold."""

    kind: str
    train: int
    validation: int
    test: int
    groups: int
    dropped_from_training: int
    dropped_from_test: int

    @classmethod
    def from_split(cls, split: Split) -> Self:
        first = split.folds[0]
        return cls(
            kind="cross-validation" if split.scored > 1 else "hold-out",
            train=len(first.train),
            validation=len(first.val),
            test=sum(len(fold.test) for fold in split.folds[: split.scored]),
            groups=len(np.unique(split.groups)),
            dropped_from_training=split.dropped,
            dropped_from_test=split.unscored,
        )


@record
class LayerTransfer(Record):
    """Each concept's transfer scores, ``[fitted at][tested at]``; ``None`` between sites of different widths."""

    sites: list[str]
    accuracy: dict[str, list[list[float | None]]]


@record
class ConceptCosines(Record):
    """Cosines between binary concepts' differences of class means."""

    concepts: list[str]
    cosine: list[list[float]]


@record
class LinearReadability(Record):
    """Linear probe performance on a sculpted concept, measured by AUROC because accuracy is misleading here."""

    auroc: float
    slice_auroc: dict[str, float]
    worst_slice: str | None
    best_threshold: float
    blind: bool


@record
class SculptOutcome(Record):
    """Whether an audit without knowledge of the target finds the requested shape."""

    concept: str
    site: str
    asked: str
    found: str
    blindness: LinearReadability | None = None
    median_error_degrees: float | None = None
    achieved: bool
    sentence: str
    #: For each state, update and output, each feature's score.
    channels: dict[str, dict[str, float]]


@record
class Summary(Record):
    model: str | None = None
    #: The model's own accuracy on each concept that one of its outputs expresses.
    model_accuracy: dict[str, float] | None = None
    model_warning: str | None = None
    causal_skipped: str | None = None
    seed: int
    rows: int
    split: SplitSummary
    #: Columns that could not be probed, each with its reason.
    skipped: dict[str, str]
    empty_labels: dict[str, int]
    #: For each concept, the classes left out for having too few rows, with their counts.
    rare_labels: dict[str, dict[str, int]] | None = None
    #: Notes on the rows that the table parser skipped and the assumptions that it made.
    table_notes: list[str] | None = None
    #: The provenance of the activations.
    source: Mapping[str, object]
    versions: dict[str, str]
    policy: Policy | None = None
    #: Set if each concept's linear component was erased first, and if only a subspace of each site was searched.
    linear_erased: bool | None = None
    part_of_site: bool | None = None
    layer_transfer: LayerTransfer | None = None
    concept_cosines: dict[str, ConceptCosines] | None = None
    #: By site, the concepts that span fewer dimensions than their count.
    superposition: dict[str, Superposition] | None = None
    sculpt: SculptOutcome | None = None
    command: str | None = None
    #: The training, validation and test rows of each fold.
    folds: Split | None = field(default=None, repr=False)
    #: The inputs and labels, for listing examples.
    examples: ExampleRows | None = field(default=None, repr=False)

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        labels = dataset.labels
        saves_texts = may_save_texts(labels.texts, dataset.options.text)
        concepts = [labels.columns[name] for name in dataset.concepts]
        empty = {concept.name: int((~concept.known).sum()) - sum(concept.rare.values()) for concept in concepts}
        return cls(
            seed=dataset.options.seed,
            rows=len(dataset.groups),
            split=SplitSummary.from_split(dataset.split),
            folds=dataset.split,
            examples=ExampleRows(labels.columns, dataset.standalone_columns, labels.texts, labels.images, saves_texts),
            skipped=dataset.skipped,
            empty_labels={name: count for name, count in empty.items() if count},
            rare_labels={concept.name: concept.rare for concept in concepts if concept.rare} or None,
            table_notes=list(dataset.labels.notes) or None,
            linear_erased=dataset.options.erase_linear or None,
            part_of_site=dataset.options.units is not None or dataset.options.subspace is not None or None,
            source=redact_provenance(dataset.activations.provenance),
            versions={name: version(name) for name in ("shapeprobe", "torch", "numpy", "transformers")},
        )
