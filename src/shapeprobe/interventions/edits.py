"""Converting a vector, a reader, a geometry or a function to an activation change and its random control."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.errors import InputError, format_names
from shapeprobe.core.numerics import Random
from shapeprobe.core.text import as_list
from shapeprobe.geometry import Geometry
from shapeprobe.runtime.capture_job import choose_sites
from shapeprobe.runtime.downstream import NetworkRunner, SiteRunner
from shapeprobe.runtime.generation.decoding import Change
from shapeprobe.runtime.generation.prompts import PreparedPrompt
from shapeprobe.runtime.hooks import HookPoint
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.network import Network
from shapeprobe.runtime.tracing import ModelTrace
from shapeprobe.shapes import FittedShape

Direction = FittedShape | Geometry | Tensor | Callable[[Tensor], Tensor]
Sites = str | Sequence[str] | Mapping[str, Direction]

_MIN_RELATIVE_SINGULAR_VALUE = 1e-4


@dataclass(frozen=True, eq=False)
class SiteEdit:
    """The edit of one site. ``basis`` has the orthonormal columns that a removal projects out."""

    site: str
    hook_point: HookPoint
    width: int
    direction: Direction
    change: Change
    basis: Tensor | None

    def create_random_change(self, prompt_count: int, seed: int) -> Change:
        """Create the control, with one random direction per prompt to average out chance overlap with the concept."""
        if self.basis is not None:
            bases = torch.linalg.qr(Random(seed).normal(prompt_count, *self.basis.shape)).Q
            return lambda x, rows: _compute_removal(x, bases[rows])
        units = normalize(Random(seed).normal(prompt_count, 1, self.width), dim=-1)
        return lambda x, rows: self.change(x, rows).norm(dim=-1, keepdim=True) * units[rows].to(x)


def check_dose(dose: object, parameter: str) -> float:
    value: Any = dose.item() if isinstance(dose, Tensor) else dose
    if not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{parameter} takes finite numbers, not {dose!r}")
    return float(value)


def resolve_edits(
    network: Network, prompts: Sequence[PreparedPrompt], site: Sites, direction: Direction | None, to: Any, remove: bool
) -> list[SiteEdit]:
    """Return the edit of each site that ``site`` names. The model is traced on the shortest prompt."""
    if remove and to is not None:
        raise InputError(f"remove=True cannot be combined with to={to!r}")
    loader = network.create_loader(
        ModelInputs.from_values([list(min(prompts, key=lambda prompt: len(prompt.ids)).ids)])
    )
    trace, edits = network.trace_sites(loader), []
    for name, site_direction in _assign_directions(site, direction, trace).items():
        hook_point, width = trace.sites[name].hook_point, trace.sites[name].width
        basis = _compute_basis(site_direction, width) if remove else None
        change = _create_change(site_direction, to, width) if basis is None else _create_removal(basis)
        edits.append(SiteEdit(name, hook_point, width, site_direction, change, basis))
    runner = NetworkRunner(network, loader, trace, None, network.device)
    with runner.freeze_weights():
        for edit in edits:
            SiteRunner(runner, edit.site, shortcut=False).check_not_bypassed()
    return edits


def _assign_directions(site: Sites, direction: Direction | None, trace: ModelTrace) -> dict[str, Direction]:
    if isinstance(site, Mapping) == (direction is not None) or not site:
        raise InputError("pass site and direction, or pass site as a mapping from sites to directions")
    assignments = [(as_list(names), edit) for names, edit in site.items()] if isinstance(site, Mapping) else []
    if direction is not None and not isinstance(site, Mapping):
        assignments = [(as_list(site), direction)]
    directions: dict[str, Direction] = {}
    for patterns, edit in assignments:
        names = choose_sites(patterns, trace)
        if differences := [name for name in names if name not in trace.sites]:
            raise InputError(f"site {differences[0]!r} is a difference of two sites; steer the later one instead")
        # A reader of a difference, or of arrays under other names, was fitted at no site of this model.
        fitted_site = getattr(edit.manifold if isinstance(edit, Geometry) else edit, "site", None)
        if fitted_site in trace.sites and fitted_site not in names:
            raise InputError(
                f"the reader was fitted at {fitted_site}, not at {format_names(names)};"
                " to use it there, pass its .direction"
            )
        if duplicates := [name for name in names if name in directions]:
            raise InputError(f"{duplicates[0]} is given two edits")
        directions |= dict.fromkeys(names, edit)
    return directions


def _create_removal(basis: Tensor) -> Change:
    return lambda x, rows: _compute_removal(x, basis)


def _compute_removal(x: Tensor, basis: Tensor) -> Tensor:
    basis = basis.to(x)
    return (x @ basis).neg_() @ basis.mT


def _compute_basis(direction: Direction, width: int) -> Tensor:
    """Return orthonormal columns that span the vectors along which ``direction`` writes."""
    if isinstance(direction, Geometry):
        manifold = direction.manifold
        vectors = manifold.loadings if manifold.adjusted_loadings is None else manifold.adjusted_loadings
    elif isinstance(direction, FittedShape):
        vectors = direction.frame.write
    elif callable(direction):
        raise InputError("remove=True needs a vector, a reader or a geometry, but direction is a function")
    else:
        vectors = torch.atleast_2d(torch.as_tensor(direction))
    if vectors.ndim != 2 or vectors.shape[1] != width:
        raise InputError(f"the directions have shape {tuple(vectors.shape)}, but the site has {width} units")
    if not vectors.isfinite().all() or not vectors.any():
        raise InputError("with remove=True, direction must be finite and non-zero")
    _, singular_values, rows = torch.linalg.svd(vectors.detach().float().cpu(), full_matrices=False)
    return rows[singular_values > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]].T


def _create_change(direction: Direction, to: Any, width: int) -> Change:
    if isinstance(direction, FittedShape | Geometry) and to is not None:
        return lambda x, rows: direction.write(x, to) - x
    if to is not None:
        raise InputError(f"to={to!r} needs a reader or a geometry as direction, not {type(direction).__name__}")
    if isinstance(direction, Geometry):
        raise InputError("direction is a geometry, which needs a target value in to=, or remove=True")
    if callable(direction):
        return lambda x, rows: _check_shape(direction(x.clone()), x) - x
    vector = direction.direction if isinstance(direction, FittedShape) else torch.as_tensor(direction)
    if vector.shape != (width,):
        raise InputError(f"the direction has shape {tuple(vector.shape)}, but the site has {width} units")
    return lambda x, rows: vector.to(x).expand_as(x)


def _check_shape(result: Any, x: Tensor) -> Tensor:
    if (result := torch.as_tensor(result)).shape != x.shape:
        raise InputError(f"an edit function returned shape {tuple(result.shape)}; expected {tuple(x.shape)}")
    return result.to(x)
