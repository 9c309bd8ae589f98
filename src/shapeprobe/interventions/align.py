"""Standalone alignment search, outside an audit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from shapeprobe.analysis.confounds.candidates import collect_column_candidates
from shapeprobe.analysis.confounds.selection import select_confounds
from shapeprobe.analysis.sites.dataset import split_rows
from shapeprobe.core.errors import InputError, format_names
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.core.policy import Policy
from shapeprobe.data.examples import Examples
from shapeprobe.data.labels import choose_labels
from shapeprobe.data.readers.pairs import PAIR_COLUMN
from shapeprobe.interventions.pairs import RowSplit
from shapeprobe.interventions.setup import read_confounds
from shapeprobe.interventions.site_tests import Alignment, CausalTests
from shapeprobe.runtime.downstream import NetworkRunner, SiteRunner
from shapeprobe.runtime.input_types import hash_media_item
from shapeprobe.runtime.inputs import ModelInputs, Pool
from shapeprobe.runtime.model import ModelSource, load
from shapeprobe.runtime.outputs import OutputSpec, resolve_output
from shapeprobe.solvers.row_identity import compute_row_ids
from shapeprobe.solvers.target import Target


@use_torch_defaults()
def align(
    model: ModelSource,
    inputs: Any,
    labels: Any,
    site: str,
    *,
    output: OutputSpec,
    rank: int | None = None,
    pool: Pool | None = None,
    at: Any = None,
    over: Any = None,
    group: Sequence[Any] | None = None,
    split: Sequence[bool] | None = None,
    pairs: Sequence[Any] | None = None,
    confounds: Mapping[str, Any] | pd.DataFrame | None = None,
    numeric: bool = False,
    control: bool = True,
    seed: int = 0,
) -> Alignment:
    """Find the smallest subspace of ``site`` whose interchange transfers the concept, or one of the given ``rank``.

    Parameters
    ----------
    model, inputs
        The model and its inputs, in any format that ``capture`` accepts.
    labels
        One class, or one number, for each input.
    site
        The site to search.
    output
        The output that expresses the concept: a column, a label, next tokens for each class, or a function of the
        model's output.
    rank
        Search at this rank, even if patching the full site does not change the output.
    pool, at, over
        The token positions to read and patch in each input; see ``capture``.
    group
        A group id for each row. A group is never divided between the training and test sets.
    split
        True for the test rows.
    pairs
        A value for each row, shared by the two members of a minimal pair. Patches then go between those.
    confounds
        Other columns, by name. Sources are matched on those that are associated with ``labels``.
    numeric
        Treat the labels as numbers, and the output as a scalar.
    control
        With next tokens as the output, repeat the search with arbitrary answer words. This doubles the run time.
    seed
        The random seed of the split, the pairs and the search.

    Returns
    -------
    Alignment

    Examples
    --------
    >>> import torch
    >>> x = np.random.default_rng(0).standard_normal((600, 4)).astype("float32")
    >>> network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Identity())
    >>> sp.align(network, x, x[:, 2] > 0, "0", output=2).rank
    1
    """
    model, prepared = load(model), ModelInputs.from_values(inputs, pool, at, over=over)
    if len(labels) != len(prepared) or pool == "tokens":
        raise InputError(
            f"labels needs one value for each of the {len(prepared):,} inputs, and pool cannot be 'tokens';"
            f" got {len(labels):,} labels and pool={pool!r}"
        )
    columns = {"concept": labels} | read_confounds(confounds, len(labels))
    table = choose_labels(
        Examples.read(columns | ({} if pairs is None else {PAIR_COLUMN: pairs}), rows={len(labels)}),
        concepts=["concept"],
        group=group,
        test=split,
        kinds={"concept": "numeric" if numeric else "categorical"},
    )
    concept = table.columns["concept"]
    concept_output = resolve_output(output, model, concept.classes, prepared)
    runner = NetworkRunner.from_model(model, prepared, site, padded=not concept_output.function)
    model_inputs, device = runner.loader.inputs, runner.device
    duplicate_ids = (
        compute_row_ids([[model_inputs.items.flatten(1)]])
        if model_inputs.kind == "tensor"
        else np.unique(
            [
                hash_media_item(item).hex() if model_inputs.kind == "array" else repr(item)
                for item in model_inputs.items
            ],
            return_inverse=True,
        )[1]
    )
    data_split = split_rows(table, seed, duplicate_ids)
    values, known = (torch.tensor(array, device=device) for array in (concept.values, concept.known))
    target = Target(
        "the concept", values if concept.classes else _standardise_labels(values, known), known, concept.classes
    )
    row_split, candidates = (
        RowSplit.from_fold(data_split.folds[0], data_split.groups, table.pairs, device),
        collect_column_candidates(table, "concept"),
    )
    held_fixed = select_confounds(target, candidates, row_split.groups, data_split.folds[0].fitting, Policy()).joint
    with runner.freeze_weights():
        site_runner = SiteRunner(runner, site)
        site_runner.check_reachable(concept_output)
        tests = CausalTests(site_runner, row_split, seed)
        if (drawn_pairs := tests.draw_pairs(target, concept_output, held_fixed)) is None:
            matched = f" and equal {format_names(candidate.name for candidate in held_fixed)}" if held_fixed else ""
            raise InputError(f"interchange needs rows with different labels{matched} on each side of the split")
        return tests.search_alignment(drawn_pairs, rank, arbitrary=control)


def _standardise_labels(values: Tensor, known: Tensor) -> Tensor:
    return ((values - values[known].mean()) / values[known].std()).float() * known
