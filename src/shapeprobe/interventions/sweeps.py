"""Patching sweeps: the effect of each site and position on the output difference between two sets of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.core.text import as_list
from shapeprobe.interventions.attribution import compute_attributions
from shapeprobe.interventions.contrast import InputContrast
from shapeprobe.reporting.charts import heat_map
from shapeprobe.reporting.figure import Figure
from shapeprobe.runtime.model import ModelSource, load
from shapeprobe.runtime.outputs import OutputSpec


@dataclass(frozen=True, eq=False)
class Sweep:
    """For each site and position, the fraction of the gap between base and source output that patching closes.

    Attributes
    ----------
    sites, positions : list
        The row and column labels of ``effect``. For minimal pairs the positions are slot names.
    effect : Tensor
        ``sites × positions``. From ``attribute`` these are estimates.
    confirmed : DataFrame or None
        From ``attribute``: the strongest cells, each with its ``estimate`` and its measured effect, ``patched``.

    Examples
    --------
    >>> sweep.to_frame().loc["block8"]  # doctest: +SKIP
    >>> sweep.figure().save("map.svg")  # doctest: +SKIP
    """

    sites: list[str]
    positions: list[Any]
    effect: Tensor
    confirmed: pd.DataFrame | None = None

    def to_frame(self) -> pd.DataFrame:
        """Return ``effect`` as a DataFrame with a row for each site and a column for each position."""
        return pd.DataFrame(self.effect.cpu().numpy(), self.sites, self.positions)

    def figure(self) -> Figure:
        """Plot ``effect`` as a heat map. A confirmed cell also shows its measured effect, in brackets."""
        columns, axes = [str(position) for position in self.positions], ("position", "site")
        if self.confirmed is None:
            return heat_map("Effect of patching", self.effect.tolist(), self.sites, columns, (-1, 1), axes)
        patched_effects = {(cell.site, cell.position): f"({cell.patched:.2f})" for cell in self.confirmed.itertuples()}
        notes = [[patched_effects.get((site, position), "") for position in self.positions] for site in self.sites]
        title, caption = (
            "Estimated effect of patching",
            "In brackets, the effect of a real patch." * bool(patched_effects),
        )
        return heat_map(title, self.effect.tolist(), self.sites, columns, (-1, 1), axes, notes, caption)

    def _repr_html_(self) -> str:
        return self.figure()._repr_html_()


@use_torch_defaults()
def patch_sweep(
    model: ModelSource,
    base: Any,
    source: Any = None,
    *,
    output: OutputSpec | None = None,
    sites: str | Sequence[str] = (),
    positions: Sequence[int] | Sequence[str] | None = None,
) -> Sweep:
    """Patch every site at every position, one cell at a time.

    Parameters
    ----------
    model
        A Hub name, a directory, a module or the result of ``load``.
    base, source
        The inputs to patch, and those that supply the activations. ``base`` may instead be ``MinimalPairs``, which
        include their sources and answers.
    output
        The output to measure: a column, a label, next tokens for each class, or a function of the model's output.
    sites
        Sites or globs. By default the model's default sites.
    positions
        Token indices, from the end if negative, or slot names. By default the positions that every input has.

    Returns
    -------
    Sweep

    Examples
    --------
    >>> import torch
    >>> network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh())
    >>> sp.patch_sweep(network, torch.zeros(1, 2), torch.ones(1, 2), output=0, sites="0").effect
    tensor([[1.]])
    """
    contrast = InputContrast.from_inputs(load(model), base, source, output, as_list(sites), positions)
    with contrast.base.freeze_weights():
        effect = contrast.patch_cells({site: range(len(contrast.columns)) for site in contrast.sites})
    return Sweep(contrast.sites, contrast.columns, torch.stack(list(effect.values())))


@use_torch_defaults()
def attribute(
    model: ModelSource,
    base: Any,
    source: Any = None,
    *,
    output: OutputSpec | None = None,
    sites: str | Sequence[str] = (),
    positions: Sequence[int] | Sequence[str] | None = None,
    confirm: int = 5,
) -> Sweep:
    """Estimate the result of ``patch_sweep`` from one backward pass, and verify the strongest cells by patching.

    Parameters
    ----------
    model, base, source, output, sites, positions
        The model, the two sets of inputs, the output to measure and the cells to estimate; see ``patch_sweep``.
    confirm
        The number of cells to verify by patching, in order of absolute estimate.

    Returns
    -------
    Sweep
        The estimates, with the measured effects in ``confirmed``.

    Examples
    --------
    >>> import torch
    >>> network = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Tanh())
    >>> sp.attribute(network, torch.zeros(1, 2), torch.ones(1, 2), output=0, sites="0").confirmed.round(2)
      site  position  estimate  patched
    0    0         0       1.0      1.0
    """
    if confirm < 0:
        raise InputError(f"confirm must be at least 0, not {confirm}")
    contrast = InputContrast.from_inputs(load(model), base, source, output, as_list(sites), positions)
    with contrast.base.freeze_weights():
        effect = compute_attributions(contrast).cpu()
        strongest = effect.abs().flatten().argsort(descending=True, stable=True)[:confirm].tolist()
        cells = [divmod(cell, effect.shape[1]) for cell in strongest]
        selected = {contrast.sites[row]: [column for other, column in cells if other == row] for row, _ in cells}
        patched_effects = {site: iter(effects.tolist()) for site, effects in contrast.patch_cells(selected).items()}
    rows = [
        (site := contrast.sites[row], contrast.columns[column], float(effect[row, column]), next(patched_effects[site]))
        for row, column in cells
    ]
    confirmed = pd.DataFrame(rows, columns=["site", "position", "estimate", "patched"])
    return Sweep(contrast.sites, contrast.columns, effect, confirmed)
