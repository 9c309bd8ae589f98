"""Add the variables found by ``discover`` to ``explain`` as candidate contexts."""

from dataclasses import replace

import numpy as np

from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.core.text import as_list
from shapeprobe.data.concepts import Concept
from shapeprobe.discovery.api import search_sites
from shapeprobe.discovery.report import Discovery

# Every context is screened for every concept at every site, so only the top-ranked variables are added.
_MAX_CONTEXT_COUNT = 12


def add_variable_columns(dataset: Dataset) -> tuple[Dataset, Discovery]:
    """Add the top-ranked variables, and any whose XOR equals a label, to ``dataset`` as columns."""
    labels, options = dataset.labels, dataset.options
    # Variable selection depends on the labels, so the test labels are masked.
    fitting = np.isin(np.arange(len(labels)), dataset.split.folds[0].fitting)
    masked_columns = {name: replace(column, known=column.known & fitting) for name, column in labels.columns.items()}
    discovery = search_sites(dataset.activations, replace(labels, columns=masked_columns), options)
    in_xors = {name for match in discovery.column_matches for name in match.variables if len(match.variables) > 1}
    # A variable that duplicates a column is redundant, and could only gate that column by itself.
    duplicates = {match.variables[0] for match in discovery.column_matches if len(match.variables) == 1}
    selected = [
        v for k, v in enumerate(discovery) if v.name in in_xors or (k < _MAX_CONTEXT_COUNT and v.name not in duplicates)
    ]
    table, added = replace(discovery, variables=selected).columns(), {}
    for variable in (variable for variable in selected if variable.name not in labels.columns):
        levels = table[variable.name].to_numpy(np.int64)
        added[variable.name] = Concept(variable.name, levels, levels >= 0, variable.reader.form.classes)
    contexts = None if options.contexts is None else as_list(options.contexts)
    extended = Dataset.from_labels(
        dataset.activations, replace(labels, columns=labels.columns | added), replace(options, folds=dataset.split)
    )
    usable = [name for name in added if name in extended.columns]
    return replace(
        extended, options=replace(options, contexts=None if contexts is None else contexts + usable)
    ), discovery
