"""The ``discover`` function: unsupervised search for a site's discrete variables and structures."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shapeprobe.analysis.sites.dataset import read_labels
from shapeprobe.analysis.sites.options import Options
from shapeprobe.analysis.sites.row_order import match_capture_order
from shapeprobe.core.errors import InputError
from shapeprobe.core.files import PathLike, collect_paths
from shapeprobe.core.numerics import Random, select_analysis_device, use_torch_defaults
from shapeprobe.core.progress import progress
from shapeprobe.core.text import as_list
from shapeprobe.data.examples import Examples
from shapeprobe.data.labels import Labels
from shapeprobe.data.readers.tables import Table
from shapeprobe.data.redaction import may_save_texts
from shapeprobe.data.store.activations import Activations, Source
from shapeprobe.discovery.report import Discovery
from shapeprobe.discovery.results import Effect, SiteSearch, Structure, Variable, apply_readers
from shapeprobe.discovery.search.driver import search_site
from shapeprobe.discovery.search.halves import TimeBudget
from shapeprobe.discovery.sentences import describe_structure, describe_variable
from shapeprobe.discovery.unlabelled import UnlabelledSite, check_row_count
from shapeprobe.discovery.variable_effects import EDITED_ROW_COUNT, measure_effects
from shapeprobe.discovery.variable_matches import (
    CutIndicators,
    find_sign_patterns,
    match_across_sites,
    match_column,
    match_variables,
)
from shapeprobe.discovery.variables import SiteResultBuilder, build_signs_structure, rank_results
from shapeprobe.interventions.setup import create_site_networks
from shapeprobe.runtime.inputs import ModelInputs, Pool
from shapeprobe.runtime.model import ModelSource, load

SECONDS_PER_SITE = 90.0
# The family-wise error rate: the probability of reporting a variable or plane when no site has one.
_ALPHA = 0.01
_MAX_VARIABLES, _MAX_EFFECT_VARIABLES = 512, 64
_MAX_MATCH_ROWS = 10_000


@use_torch_defaults()
def discover(
    acts: Source,
    labels: Table | Sequence[Table] | None = None,
    *,
    concepts: str | Sequence[str] = (),
    sites: str | Sequence[str] = (),
    group: Any = None,
    text: str | None = None,
    names: PathLike | list[str] | None = None,
    pair: str | Sequence[str] | None = None,
    columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
    model: ModelSource | None = None,
    inputs: Any = None,
    pool: Pool | None = None,
    most: int = _MAX_VARIABLES,
    seconds: float | None = None,
    seed: int = 0,
    memory: float = 2.0,
    device: str | None = None,
    show_progress: bool = False,
) -> Discovery:
    """Find each site's discrete variables and low-dimensional structures, with no labels.

    Parameters
    ----------
    acts : mapping, array or path
        A ``rows × width`` array for each site, or a file or store that holds them.
    labels : DataFrame, mapping or path, optional
        Texts to describe what is found, and columns to match it with afterwards. The search uses neither.
    concepts
        Columns whose values a match may quote. Every column is matched, but a value of any other column is identified
        by the index of a row that has it.
    sites
        The sites to search, by name, glob or difference (``"h3-h2"``); by default all.
    text
        The column of ``labels`` that contains the texts.
    names
        Names for the entries of a list of labels, or the columns to use.
    pair, columns, encoding
        Two columns of contrast pairs, the column names of a file without a header, and the text encoding of a file.
    group
        A column, or one value for each row. Rows of one group stay in one half, as tokens of one sequence do.
    model, inputs, pool
        The model, inputs and pooling that produced ``acts``, to measure each variable's effect on the output.
        ``inputs`` defaults to the texts in ``labels``, and ``pool`` to the pooling recorded in ``acts``.
    most
        The maximum number of variables per site.
    seconds
        The timeout for the search of all sites; by default 90 seconds per site. The search usually finishes earlier.
    memory
        The memory budget in GB. If a site exceeds it, a random sample of its rows is searched.
    seed, device, show_progress
        The random seed, the torch device, and whether to show a progress bar.

    Returns
    -------
    Discovery
        A sequence of ``Variable`` in descending order of clarity, with the structures in its ``structures``.

    Examples
    --------
    >>> flag = np.arange(2000) % 4 == 0
    >>> found = sp.discover(acts["layer"] + 6 * np.eye(8)[0] * flag[:, None], {"flag": flag})
    >>> found[0].match.column
    'flag'
    >>> len(sp.discover(acts))
    0
    """
    keywords = {"sites": sites, "group": group, "text": text, "names": names, "pair": pair, "columns": columns}
    keywords |= {"encoding": encoding, "seed": seed, "memory": memory, "device": device, "show_progress": show_progress}
    options = Options.of(keywords | {"concepts": concepts})
    if most < 1 or not (seconds is None or 0 < seconds < 1e7):
        raise InputError(f"most and seconds must be positive numbers, got {most=} and {seconds=}")
    activations = Activations.open(acts)
    table, examples, text = _load_labels(activations, labels, options)
    model_inputs = None if model is None else _build_model_inputs(activations, examples, text, inputs, pool)
    discovery = search_sites(activations, table, options, most, seconds)
    if model is not None and model_inputs is not None:
        discovery = _add_effects(discovery, model, model_inputs, options)
    variables = [replace(variable, sentence=describe_variable(variable)) for variable in discovery]
    by_name = {variable.name: variable for variable in variables}
    structures = [
        replace(structure, sentence=describe_structure(structure, by_name)) for structure in discovery.structures
    ]
    return replace(
        discovery,
        variables=variables,
        structures=structures,
        sources=collect_paths(acts, labels, names),
        saves_texts=may_save_texts(table.texts, options.text),
    )


def _load_labels(activations: Activations, labels: Any, options: Options) -> tuple[Labels, Examples, str | None]:
    """Return the parsed ``labels``, their source table, and the name of its text column."""
    by_token = activations.tokens is not None
    if labels is None:
        if isinstance(options.group, str) or options.text:
            raise InputError("a column name in group= or text= needs labels to be read from, but labels=None")
        row_count = activations.inputs if options.group is None else len(options.group)
        labels = {"row": np.arange(row_count)}
    valid_row_counts = {activations.rows, activations.inputs}
    examples = Examples.read(
        labels, names=options.names, rows=valid_row_counts, by_token=by_token, options=options.table
    )
    text = examples.find_text_column(options.text)
    examples, options = match_capture_order(examples, options, text, activations)
    return read_labels(examples, options, text, activations, required=False), examples, text


def _build_model_inputs(
    acts: Activations, examples: Examples, text: str | None, raw_inputs: Any, pool: Pool | None
) -> ModelInputs:
    if raw_inputs is None:
        if text is None:
            raise InputError("model= requires the model's inputs; pass inputs=, or labels with a text column")
        raw_inputs = examples.get_inputs(text)
    if acts.provenance.get("at") or acts.provenance.get("over") == "spans":
        raise InputError("effects cannot be measured on activations captured with at= or over='spans'")
    pool = pool or acts.provenance.get("pool") or ("tokens" if acts.tokens is not None else None)
    inputs = ModelInputs.from_values(raw_inputs, pool, over=acts.provenance.get("over"))
    if len(inputs) != acts.inputs:
        raise InputError(f"inputs has {len(inputs):,} items, but acts was captured from {acts.inputs:,}")
    return inputs


def search_sites(
    activations: Activations,
    labels: Labels,
    options: Options,
    max_variables: int = _MAX_VARIABLES,
    seconds: float | None = None,
) -> Discovery:
    """Search each site, rank the results and match them with ``labels``. The ``sentence`` fields are left empty."""
    sites = activations.select(as_list(options.sites))
    check_row_count(activations)
    activations.check(sites)
    timeout = seconds or SECONDS_PER_SITE * len(sites)
    deadline, searches = time.monotonic() + timeout, []
    variables, structures = list[Variable](), list[tuple[float, Structure]]()
    with progress("Seconds of search, at most", round(timeout), show=options.show_progress) as advance:
        for site_index, name in enumerate(sites):
            budget = TimeBudget((deadline - time.monotonic()) / (len(sites) - site_index), advance)
            site = UnlabelledSite.from_activations(
                activations, name, labels.groups, options.memory, options.seed, select_analysis_device(options.device)
            )
            result = search_site(site.halves, site.entity_scores, _ALPHA / len(sites), budget, options.seed)
            site_variables, site_structures = SiteResultBuilder(
                site, activations.provenance, labels.texts
            ).build_results(result)
            site_variables.sort(key=lambda variable: (variable.kind != "radius", -variable.least_clarity))
            variables, structures = variables + site_variables[:max_variables], structures + site_structures
            searches.append(
                SiteSearch(
                    site=name,
                    rows=len(site.rows),
                    components=site.halves.rank,
                    copies=site.copies,
                    outliers=site.outliers,
                    clusters=site.clusters,
                    gap=site.gap or None,
                    tests=result.tests,
                    finished=not budget.timed_out,
                    left_out=len(site_variables[max_variables:]),
                )
            )
    discovery = Discovery(
        *rank_results(variables, structures), [], searches, list(labels.notes), options.seed, activations
    )
    return _add_matches(discovery, labels) if variables else discovery


def _add_matches(discovery: Discovery, labels: Labels) -> Discovery:
    acts, sites = discovery.activations, list(dict.fromkeys(variable.site for variable in discovery))
    rows = Random(discovery.seed).permutation(acts.rows)[:_MAX_MATCH_ROWS]
    groups = rows if labels.groups is None else torch.from_numpy(labels.groups)[rows]
    selection_mask = Random(discovery.seed).uniform(int(groups.max()) + 1)[groups] < 0.5
    levels = torch.empty(len(rows), len(discovery), dtype=torch.int8)
    for site in sites:
        indices = [k for k, variable in enumerate(discovery) if variable.site == site]
        levels[:, indices] = apply_readers([discovery[k].reader for k in indices], acts.take(site, rows))[1].cpu()
    indicators = CutIndicators.from_levels(discovery.variables, levels)
    matches = match_variables(indicators, labels.columns, rows, selection_mask)
    equivalents = match_across_sites(indicators)
    binary_columns = [column for column in labels.columns.values() if len(column.classes) == 2]
    column_matches = (
        match_column(indicators.select_site(site), column, rows, selection_mask)
        for site in sites
        for column in binary_columns
    )
    signs = [
        build_signs_structure(*pattern)
        for site in sites
        for pattern in find_sign_patterns(indicators, site, selection_mask)
    ]
    structures = sorted([*discovery.structures, *signs], key=lambda s: (s.kind == "curve", s.kind == "signs"))
    return replace(
        discovery,
        variables=[replace(v, match=matches.get(v.name), twins=equivalents.get(v.name, [])) for v in discovery],
        structures=[replace(structure, name=f"s{k}") for k, structure in enumerate(structures, 1)],
        column_matches=list(filter(None, column_matches)),
    )


def _add_effects(discovery: Discovery, model: ModelSource, inputs: ModelInputs, options: Options) -> Discovery:
    acts, sites = discovery.activations, list(dict.fromkeys(variable.site for variable in discovery))
    loaded_model, effects = load(model, device=options.device), dict[str, Effect | None]()
    networks = create_site_networks(
        loaded_model, inputs, acts.tokens, select_analysis_device(options.device), sites, "token", padded=True
    )
    rows = Random(discovery.seed).permutation(acts.rows)[: 32 * EDITED_ROW_COUNT]
    with progress("Measuring effects", len(sites), show=options.show_progress) as advance:
        for site in sites:
            site_variables = [variable for variable in discovery if variable.site == site][:_MAX_EFFECT_VARIABLES]
            measured = measure_effects(
                site_variables,
                loaded_model,
                networks[site],
                rows[:EDITED_ROW_COUNT],
                acts.take(site, rows),
                discovery.seed,
            )
            effects |= {variable.name: effect for variable, effect in zip(site_variables, measured, strict=True)}
            advance(1)
    notes = [f"Effects were measured for each site's {_MAX_EFFECT_VARIABLES} clearest variables."] * (
        len(effects) < len(discovery)
    )
    variables = [replace(variable, effect=effects.get(variable.name)) for variable in discovery]
    return replace(discovery, variables=variables, notes=discovery.notes + notes)
