"""Select each concept's split: random, unless rows are dependent or each class is a single vector."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.analysis.search.probes import select_best_probes
from shapeprobe.analysis.sites.entities import Entities, find_repeated_entities, is_class_embedding
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.errors import InputError
from shapeprobe.core.policy import Policy
from shapeprobe.data.blocks import make_block_split
from shapeprobe.data.splits import hold_out_entities, make_split
from shapeprobe.probing.evidence.scoring import HeldOutScore, HeldOutScorer
from shapeprobe.probing.results.evidence import EntityLeakage, Evidence, SerialBlocks
from shapeprobe.probing.results.finding import Finding


class SplitAssignment(NamedTuple):
    """The site and split on which a subject is analysed, and the evidence for that choice."""

    site: Site
    folds: FoldSamples
    evidence: Evidence = Evidence()
    held_out: Entities | None = None

    def annotate_finding(self, finding: Finding) -> Finding:
        leakage = self.evidence.leakage
        if leakage and leakage.leaks:
            leakage = replace(leakage, unseen_accuracy=finding.accuracy)
        # Clusters only estimate the entities, so a score across clusters may come from undetected entities.
        is_estimated = leakage and leakage.leaks and leakage.held_out == "cluster" and finding.is_found
        if is_estimated or (leakage and leakage.unseen_accuracy is None):
            finding = replace(finding, settled=False)
        split = self.site.dataset.split
        return finding.with_evidence(
            leakage=leakage,
            one_vector_for_each_class=self.evidence.one_vector_for_each_class,
            serial_blocks=SerialBlocks(gap=split.gap, block_count=int(split.groups.max()) + 1) if split.gap else None,
        )


def assign_splits(site: Site, folds: FoldSamples, known_entities: Sequence[Entities]) -> dict[str, SplitAssignment]:
    """Assign a split to each subject, holding out entities where its score depends on training entities.

    ``known_entities`` were detected at other sites.
    """
    assignments: dict[str, SplitAssignment] = {}
    for dataset in site.dataset.partition_by_split():
        partition = site if dataset is site.dataset else replace(site, dataset=dataset)
        assignments |= _assign_partition_splits(
            partition, folds if partition is site else build_folds(partition), known_entities
        )
    return {subject: assignments[subject] for subject in site.dataset.subjects}


def _assign_partition_splits(
    site: Site, folds: FoldSamples, known_entities: Sequence[Entities]
) -> dict[str, SplitAssignment]:
    data, sample = site.dataset, folds.sample(0)
    assignments = dict.fromkeys(data.subjects, SplitAssignment(site, folds))
    standalone = [subject for subject, members in data.subjects.items() if members == [subject]]
    if single_vector_names := [name for name in standalone if is_class_embedding(site, sample, name)]:
        concepts, rows = [data.labels.columns[name] for name in single_vector_names], np.arange(len(data.groups))
        ungrouped_site = site.with_split(make_split(rows, concepts, None, data.options.seed), single_vector_names)
        assignments |= dict.fromkeys(
            single_vector_names,
            SplitAssignment(ungrouped_site, build_folds(ungrouped_site), Evidence(one_vector_for_each_class=True)),
        )
    for entities, names in find_repeated_entities(
        site, sample, [name for name in standalone if name not in single_vector_names], known_entities
    ):
        entity_assignment = _hold_out_entities(site, entities, names)
        unseen_scores = (
            dict(
                zip(
                    entity_assignment.site.dataset.concepts,
                    _score_best_probes(entity_assignment.site, entity_assignment.folds),
                    strict=True,
                )
            )
            if entity_assignment
            else {}
        )
        for name, seen_score in zip(names, _score_best_probes(site, folds, names), strict=True):
            leakage = _assess_leakage(seen_score, unseen_scores.get(name), entities, data.policy)
            assignments[name] = (
                entity_assignment if entity_assignment and leakage.leaks else assignments[name]
            )._replace(evidence=Evidence(leakage=leakage))
    return assignments


def _hold_out_entities(site: Site, entities: Entities, names: list[str]) -> SplitAssignment | None:
    """Return a split without shared ``entities`` for those of ``names`` whose classes have enough of them."""
    data = site.dataset
    concepts = [data.labels.columns[name] for name in names]
    try:
        split = hold_out_entities(
            data.random_split, entities.ids, concepts, data.labels.test is not None, data.options.seed
        )
        if data.split.gap:
            split = make_block_split(split, data.split.gap, concepts, data.labels.test, data.options.seed)
        held_out_site = site.with_split(split, names)
    except InputError:
        return None
    return SplitAssignment(held_out_site, build_folds(held_out_site), held_out=entities)


def _score_best_probes(site: Site, folds: FoldSamples, concepts: list[str] | None = None) -> list[HeldOutScore]:
    return HeldOutScorer(site).score_readers(
        select_best_probes(folds, concepts or site.dataset.concepts, site.dataset.policy.margin)
    )


def _assess_leakage(
    seen: HeldOutScore, unseen: HeldOutScore | None, entities: Entities, policy: Policy
) -> EntityLeakage:
    leaks = False
    if unseen:
        relative_drop = (seen.accuracy - unseen.accuracy) / max(seen.accuracy - seen.baseline, policy.margin)
        leaks = unseen.z < policy.discovery_z or (
            unseen.interval[1] < seen.accuracy and relative_drop > policy.leak_share
        )
    return EntityLeakage(
        held_out=entities.kind,
        column=entities.column,
        entities=int((np.bincount(entities.ids) > 1).sum()),
        seen_accuracy=seen.accuracy,
        unseen_accuracy=unseen.accuracy if unseen else None,
        leaks=leaks,
    )
