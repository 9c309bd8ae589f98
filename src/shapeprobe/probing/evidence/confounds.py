"""Confound tests for the probes of one site, run on their scored predictions."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from shapeprobe.analysis.confounds.conditional import ConditionalTest, assess_confounds
from shapeprobe.analysis.confounds.results import Confounds
from shapeprobe.analysis.sites.candidates import select_dataset_confounds
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.probing.results.readings import RowPredictions


def build_conditional_test(dataset: Dataset, concept: str, readings: RowPredictions) -> ConditionalTest:
    """Build the conditional test for a probe of ``concept`` from its test predictions, ``readings``."""
    target, split = dataset.columns[concept], dataset.split
    values = torch.from_numpy(readings.predicted).to(dataset.device) if target.classes else readings.predicted
    predictions = torch.zeros_like(target.values)
    predictions[dataset.groups.new_tensor(readings.rows)] = target.encode_values(values, dataset.device)
    return ConditionalTest(target, predictions[dataset.get_rows("test")], dataset.groups, split.folds[: split.scored])


def assess_probe(dataset: Dataset, readings: Mapping[str, RowPredictions]) -> Confounds | None:
    """Test one concept's predictions, ``readings``, for confounds. Return ``None`` for a family of concepts."""
    if len(readings) > 1:
        return None
    ((concept, concept_readings),) = readings.items()
    selection = select_dataset_confounds(dataset, concept)
    if not selection.associated and not selection.determining:
        return None
    return assess_confounds(build_conditional_test(dataset, concept, concept_readings), selection, dataset.policy)


def omit_entities(confounds: Confounds | None, entity_names: list[str]) -> Confounds | None:
    """Remove ``entity_names`` from the determining variables, for a probe that was scored on unseen entities."""
    if confounds is None:
        return None
    omitted = set(entity_names) & set(confounds.determined_by)
    return replace(
        confounds,
        confounded_by=[name for name in confounds.confounded_by if name not in omitted],
        determined_by=[name for name in confounds.determined_by if name not in omitted],
    )
