"""Transfer of a linear probe between slices of the data, independent of the concept's verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.options import DataKeywords, Options
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.data.readers.tables import Table
from shapeprobe.data.store.activations import Source
from shapeprobe.probing.evidence.scoring import HeldOutScorer
from shapeprobe.probing.evidence.slices import SliceProbes
from shapeprobe.probing.results.evidence import Slices
from shapeprobe.shapes.contexts import varies_in_every_slice


@use_torch_defaults()
def slice_transfer(
    acts: Source, labels: Table | Sequence[Table], context: str, **keywords: Unpack[DataKeywords]
) -> list[Slices]:
    """Fit a linear probe in each slice of a column, and score it in the others.

    Parameters
    ----------
    acts : mapping, array or path
        A ``rows × width`` array for each site, or a file or store that holds them.
    labels : DataFrame, mapping or path
        One row for each row of ``acts``, and one column for each concept or context.
    context : str
        The column whose values partition the rows into slices.
    **keywords
        The data options of ``Options``, such as ``concepts``, ``sites``, ``group``, ``split`` and ``seed``.

    Returns
    -------
    list of Slices
        For each site and concept; ``transfer[i][j]`` is the test score in slice j of the probe fitted in slice i.

    Examples
    --------
    >>> sided = labels | {"side": acts["layer"][:, 0] > 0}
    >>> table = sp.slice_transfer(acts, sided, "side")[0]
    >>> table.transfer[0][0] > 0.9 > table.transfer[0][1]
    True
    """
    dataset = Dataset.load(acts, labels, replace(Options.of(keywords, DataKeywords), contexts=context))
    slice_column = dataset.columns[context].to_categorical()
    slice_keys = [
        (name, (context,))
        for name in dataset.concepts
        if name != context and varies_in_every_slice(dataset.columns[name], slice_column)
    ]
    if not slice_keys:
        raise InputError(f"no concept takes two values in every slice of context={context!r}")
    tables = []
    for name in dataset.sites:
        site = Site(dataset, name)
        probes = SliceProbes(HeldOutScorer(site), build_folds(site), slice_keys)
        tables += [replace(probes.build_table(key), site=name, concept=key[0]) for key in slice_keys]
    return tables
