"""Validate activations, labels and a split, and convert them to tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.analysis.search.concept import ShapeSearch
from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.analysis.sites.options import Options
from shapeprobe.analysis.sites.row_order import match_capture_order
from shapeprobe.analysis.sites.serial_correlation import measure_concept_gaps
from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.numerics import select_analysis_device
from shapeprobe.core.policy import Policy
from shapeprobe.core.text import as_list, format_count
from shapeprobe.data.blocks import make_block_split
from shapeprobe.data.concepts import Concept
from shapeprobe.data.examples import Examples
from shapeprobe.data.labels import Labels, choose_labels
from shapeprobe.data.readers.tables import Table
from shapeprobe.data.redaction import redact_labels
from shapeprobe.data.splits import Split, drop_seen_duplicates, has_one_vector_for_each_class, make_split, merge_groups
from shapeprobe.data.store.activations import Activations, Source
from shapeprobe.data.token_labels import add_token_contexts, expand_to_tokens
from shapeprobe.shapes import BUILT_IN, Shape
from shapeprobe.solvers.row_identity import compute_row_ids
from shapeprobe.solvers.target import Target

# Subjects share a split if their correlation lengths differ by at most this factor.
_GAP_RATIO = 4
# This many members of a family are tested for serial correlation.
_MAX_TESTED_MEMBERS = 8


@dataclass(frozen=True, eq=False)
class Dataset:
    activations: Activations
    sites: list[str]
    labels: Labels
    columns: dict[str, Target]
    #: Maps each subject (the unit of a finding) to its concepts: a single concept, or the members of a family.
    subjects: dict[str, list[str]]
    skipped: dict[str, str]
    split: Split
    groups: Tensor
    options: Options
    #: Sites × subjects in the whole run.
    cells: int
    #: The split that ignores the order of the rows. It is ``split`` itself unless they are serially correlated.
    random_split: Split
    #: For each subject whose rows are serially correlated, the correlation length in rows.
    gaps: Mapping[str, int]

    @classmethod
    def load(cls, acts: Source, labels: Table | Sequence[Table], options: Options) -> "Dataset":
        activations = Activations.open(acts)
        counts = {activations.rows, activations.inputs}
        examples = Examples.read(
            labels, names=options.names, rows=counts, by_token=activations.tokens is not None, options=options.table
        )
        text = examples.find_text_column(options.text)
        examples, options = match_capture_order(examples, options, text, activations)
        return cls.from_labels(activations, read_labels(examples, options, text, activations), options)

    @classmethod
    def from_labels(cls, activations: Activations, labels: Labels, options: Options) -> "Dataset":
        device = select_analysis_device(options.device)
        sites = activations.select(as_list(options.sites))
        activations.check(sites)
        copies = compute_row_ids((block for _, block in activations.blocks(site)) for site in activations.stored(sites))
        if options.folds and len(options.folds.groups) != len(labels):
            raise InputError(f"folds covers {len(options.folds.groups):,} rows, but the labels have {len(labels):,}")
        is_random = options.folds is not None and not options.folds.gap
        split = options.folds if options.folds and is_random else split_rows(labels, options.seed, copies)
        fitting = split.folds[0].fitting
        columns = {name: _build_target(column, fitting, device) for name, column in labels.columns.items()}
        degenerate = {
            name: "too few groups of rows hold its classes"
            for name in columns
            if _is_degenerate(labels.columns[name], split)
        }
        columns = {name: target for name, target in columns.items() if name not in degenerate}
        concepts = [name for name in labels.concepts if name in columns]
        skipped = labels.skipped | {name: degenerate[name] for name in labels.concepts if name in degenerate}
        labels.require_concepts(concepts, skipped)
        for context in as_list(options.contexts):
            if context not in columns:
                raise unknown("usable context", context, columns)
        family_of = {member: family for family, members in labels.families.items() for member in members}
        subjects: dict[str, list[str]] = {}
        for concept in concepts:
            subjects.setdefault(family_of.get(concept, concept), []).append(concept)
        groups, cells = torch.from_numpy(split.groups).to(device), len(sites) * len(subjects)
        dataset = cls(activations, sites, labels, columns, subjects, skipped, split, groups, options, cells, split, {})
        # The tokens of a sequence are one group, and separate sequences are taken to be independent.
        return dataset if is_random or labels.by_token else dataset._block_dependent_rows(copies)

    def _block_dependent_rows(self, copies: NDArray[np.int64]) -> "Dataset":
        """Hold out contiguous blocks if the rows are serially correlated, and add a note that says so."""
        sampled = [m for members in self.subjects.values() for m in members[:: 1 + len(members) // _MAX_TESTED_MEMBERS]]
        labels, options = replace(self.labels, concepts=sampled), self.options
        concept_gaps = measure_concept_gaps(
            self.activations, self.sites, labels, self.split.groups, options.policy.min_serial_correlation, self.device
        )
        gaps = {name: max(concept_gaps.get(member, 0) for member in members) for name, members in self.subjects.items()}
        gaps = {name: gap for name, gap in gaps.items() if gap}
        if not gaps and not options.folds:
            return self
        split = options.folds or self._make_split(gaps)
        split = drop_seen_duplicates(split, copies) if self.split.unscored else split
        note = (
            f"Neighbouring rows are correlated beyond what the label explains, so for {format_names(gaps)}"
            f" contiguous blocks were held out with a gap of up to {format_count(split.gap, 'row')},"
            " and intervals resample blocks."
        )
        notes = tuple(dict.fromkeys((*labels.notes, note))) if gaps else labels.notes
        return replace(self._replace_split(split), labels=replace(self.labels, notes=notes), gaps=gaps)

    def _make_split(self, gaps: Mapping[str, int]) -> Split:
        """Return the split for subjects with the correlation lengths ``gaps``."""
        if not (gap := max(gaps.values())):
            return self.random_split
        concepts = [self.labels.columns[member] for subject in gaps for member in self.subjects[subject]]
        return make_block_split(self.random_split, gap, concepts, self.labels.test, self.options.seed)

    def _replace_split(self, split: Split) -> "Dataset":
        return replace(self, split=split, groups=torch.from_numpy(split.groups).to(self.device))

    def partition_by_split(self) -> list["Dataset"]:
        """Return one dataset per required split, so that one label's long gap does not discard other labels' rows.

        Subjects with similar correlation lengths share a split. Those with none use the random split.
        """
        parts, remaining = list[Dataset](), dict(self.subjects)
        while remaining:
            gap = max(self.gaps.get(name, 0) for name in remaining)
            subjects = {name: remaining[name] for name in remaining if _GAP_RATIO * self.gaps.get(name, 0) >= gap}
            if len(subjects) == len(self.subjects):
                return [self]
            split = self._make_split(dict.fromkeys(subjects, gap)) if parts else self.split
            parts.append(replace(self._replace_split(split), subjects=subjects))
            remaining = {name: members for name, members in remaining.items() if name not in subjects}
        return parts

    @property
    def device(self) -> torch.device:
        return self.groups.device

    @property
    def concepts(self) -> list[str]:
        return [member for members in self.subjects.values() for member in members]

    @property
    def standalone_columns(self) -> list[str]:
        """The columns outside any family. Family members are too numerous and too correlated to be contexts."""
        members = {member for family in self.labels.families.values() for member in family}
        return [name for name in self.columns if name not in members]

    @property
    def contexts(self) -> list[str]:
        return self.standalone_columns if self.options.contexts is None else as_list(self.options.contexts)

    def get_rows(self, part: str, folds: Sequence[int] | None = None) -> Tensor:
        """Return the indices of ``part`` (``train``, ``val`` or ``test``) in ``folds`` (default: scored folds)."""
        folds = range(self.split.scored) if folds is None else folds
        return torch.from_numpy(np.concatenate([getattr(self.split.folds[f], part) for f in folds])).to(self.device)

    @property
    def policy(self) -> Policy:
        """The user's policy, corrected for the number of cells tested."""
        return self.options.policy.for_cells(self.cells)

    def with_split(self, split: Split, concepts: Sequence[str]) -> "Dataset":
        """Return a copy with only ``concepts``, on ``split``. The policy still counts every cell of the run."""
        usable = [name for name in concepts if not _is_degenerate(self.labels.columns[name], split)]
        self.labels.require_concepts(usable, {})
        return replace(self._replace_split(split), subjects={name: [name] for name in usable})

    def create_search(self, folds: FoldSamples, expected: Shape | None = None) -> ShapeSearch:
        return ShapeSearch(folds, (*BUILT_IN, *self.options.shapes), self.policy, expected)

    def get_next_site(self, site: str) -> str | None:
        """Return the stored site after ``site``, or ``None``."""
        stored = self.activations.stored(self.activations.shown)
        return stored[stored.index(site) + 1] if site in stored[:-1] else None

    def restrict_to_site(self, site: str) -> "Dataset":
        """Return a copy with only the activations that ``site`` needs, which is cheap to send to a worker."""
        acts = self.activations
        arrays = {name: acts.array(name) for name in acts.stored([site, self.get_next_site(site) or site])}
        site_activations = Activations(
            arrays,
            acts.provenance,
            tokens=acts.tokens,
            token_statistics=acts.token_statistics,
            token_ids=acts.token_ids,
        )
        return replace(self, activations=site_activations)


def read_labels(
    examples: Examples,
    options: Options,
    text: str | None,
    activations: Activations | None = None,
    inputs: Sequence[str] = (),
    *,
    required: bool = True,
) -> Labels:
    """Parse and redact the labels of ``examples``. ``inputs`` names model-input columns, which are excluded."""
    group, split = options.group, options.split
    if activations is not None and activations.tokens is not None:
        if len(examples.table) == activations.inputs:
            sequence = activations.tokens[:, 0]
            group, split = (v if v is None or isinstance(v, str) else np.asarray(v)[sequence] for v in (group, split))
            examples, text, inputs = expand_to_tokens(examples, activations.tokens, text, inputs), None, ()
        else:
            examples = add_token_contexts(examples, activations.tokens)
    labels = choose_labels(
        examples,
        concepts=as_list(options.concepts),
        group=group,
        test=split,
        text=text,
        kinds=options.kinds,
        families=options.families,
        inputs=inputs,
        required=required,
    )
    named_columns = [*(labels.concepts if options.concepts else ()), *as_list(options.contexts)]
    named_columns += [*(options.kinds or ()), *(options.families or ())]
    return redact_labels(labels, named_columns, keep_concepts=required)


def split_rows(labels: Labels, seed: int, copies: NDArray[np.int64] | None = None) -> Split:
    """Split the rows, keeping duplicates (equal ids in ``copies``) in one group.

    If that would merge many groups transitively, as the shared first tokens of sequences do, the groups stay separate
    and the duplicates are not scored.
    """
    keys = [np.arange(len(labels))] if labels.groups is None else [labels.groups]
    # If all rows are identical, there is no leakage to prevent.
    copies = copies if copies is not None and copies.any() else None
    explained = [labels.columns[name] for name in labels.concepts]
    if copies is not None and all(
        c.classes and has_one_vector_for_each_class(c.values[c.known], copies[c.known]) for c in explained
    ):
        return make_split(keys[0], explained, labels.test, seed)
    if labels.texts is not None and not labels.by_token:
        keys.append(pd.factorize(np.array([text or row for row, text in enumerate(labels.texts)], object))[0])
    concepts, separate = list(labels.columns.values()), merge_groups(keys)
    merged = separate if copies is None else merge_groups([*keys, copies])
    is_overmerged = int(np.bincount(merged).max()) > max(0.05 * len(merged), 2 * int(np.bincount(separate).max()))
    if copies is not None and labels.groups is not None and (is_overmerged or labels.by_token):
        return drop_seen_duplicates(make_split(separate, concepts, labels.test, seed), copies)
    return make_split(merged, concepts, labels.test, seed)


def _build_target(concept: Concept, fitting: NDArray[np.int64], device: torch.device) -> Target:
    known = torch.from_numpy(concept.known.copy()).to(device)
    if concept.classes:
        return Target(concept.name, torch.from_numpy(concept.values).to(device), known, concept.classes)
    known_values = concept.values[fitting[concept.known[fitting]]]
    centre, scale = (float(known_values.mean()), float(known_values.std()) or 1.0) if len(known_values) else (0.0, 1.0)
    values = torch.from_numpy((concept.values - centre) / scale).float().to(device)
    return Target(concept.name, values * known, known, centre=centre, scale=scale)


def _is_degenerate(concept: Concept, split: Split) -> bool:
    """Return whether ``concept`` is empty or constant on the training, validation or test rows of ``split``."""
    scored = split.folds[: split.scored]
    parts = [fold.train for fold in scored]
    parts += [np.concatenate([fold.val for fold in scored]), np.concatenate([fold.test for fold in scored])]
    known_values = (concept.values[rows[concept.known[rows]]] for rows in parts)
    return any(not len(values) or values.min() == values.max() for values in known_values)
