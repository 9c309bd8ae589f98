"""Sites that float32 cannot represent: values far from 1 in magnitude, or far from 0 compared with their variation.

Such a site is analysed as ``(x − offset) · scale``, and its fitted readers are converted back to its own units.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shapeprobe.analysis.reader import Reader
from shapeprobe.data.store.activations import Activations
from shapeprobe.geometry import Geometry
from shapeprobe.probing.results.finding import Finding
from shapeprobe.solvers.norms import NormLimit

_SAMPLE_ROW_COUNT = 256
# Fourth powers of values in this range, and their sums, are normal float32 numbers.
_MIN_STD, _MAX_STD = 1e-7, 1e7
# Beyond this ratio of mean to standard deviation, float32 keeps fewer than four digits of the variation.
_MAX_OFFSET_RATIO = 1e3


class Rescaling(NamedTuple):
    """The affine map from a site's original units to those in which it is analysed."""

    offset: Tensor
    scale: float

    def restore_location(self, location: Tensor) -> Tensor:
        """Convert ``location`` to the site's original units, in float64."""
        return location.double() / self.scale + self.offset.to(location.device)


def rescale_activations(activations: Activations, patterns: Sequence[str]) -> tuple[Activations, dict[str, Rescaling]]:
    """Return ``activations`` with the sites in ``patterns`` representable in float32, and each applied map."""
    arrays, rescalings = {}, {}
    step = -(-activations.rows // _SAMPLE_ROW_COUNT)
    for site in activations.select(patterns):
        parts = activations.stored([site])
        # Sites in a store are already float32 model outputs.
        if all(isinstance(activations.array(part), np.ndarray | Tensor) for part in parts):
            sample = _read_float64(activations, site, parts, step)
            if sample is not None and (rescaling := _fit_rescaling(sample)):
                values = _read_float64(activations, site, parts, 1)
                arrays[site], rescalings[site] = ((values - rescaling.offset) * rescaling.scale).float(), rescaling
    if not rescalings:
        return activations, {}
    selected = {
        site: arrays[site] if site in arrays else activations.tensor(site) for site in activations.select(patterns)
    }
    rescaled = Activations(
        selected,
        activations.provenance,
        tokens=activations.tokens,
        input_hashes=activations.input_hashes,
        token_statistics=activations.token_statistics,
        token_ids=activations.token_ids,
    )
    return rescaled, rescalings


def _read_float64(activations: Activations, site: str, parts: list[str], step: int) -> Any:
    """Read every ``step``-th row of a site or site difference. Return ``None`` for a non-floating dtype."""
    values = []
    for part in sorted(parts, key=lambda part: not site.startswith(f"{part}-")):
        array = activations.array(part)[::step]
        if not (array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"):
            return None
        values.append(
            array.detach().cpu().double() if isinstance(array, Tensor) else torch.from_numpy(array.astype(float))
        )
    return values[0] - values[1] if len(values) > 1 else values[0]


def _fit_rescaling(sample: Tensor) -> Rescaling | None:
    mean, std = sample.mean(0), sample.std(0, correction=0)
    if not std.isfinite().all() or not (varying := std > 1e-14 * mean.abs()).any():
        return None
    # An offset causes no precision loss for values that float32 represents exactly.
    loses_digits = not sample.float().double().equal(sample) and (mean.abs() > _MAX_OFFSET_RATIO * std)[varying].any()
    if not loses_digits and _MIN_STD < std.max() < _MAX_STD:
        return None
    return Rescaling(mean * loses_digits, 2.0 ** -round(float(std[varying].max().log2())))


def restore_units(finding: Finding, rescalings: Mapping[str, Rescaling]) -> Finding:
    """Return ``finding`` with readers and a geometry that accept the site's original units."""
    if (rescaling := rescalings.get(finding.site)) is None:
        return finding
    return replace(
        finding,
        readers={name: _restore_reader(reader, rescaling) for name, reader in finding.readers.items()},
        balanced_reader=finding.balanced_reader and _restore_reader(finding.balanced_reader, rescaling),
        geometry=finding.geometry and _restore_geometry(finding.geometry, rescaling),
    )


def _restore_reader(reader: Reader, rescaling: Rescaling) -> Reader:
    frame, limit, scale = reader.frame, reader.norm_limit, rescaling.scale
    return replace(
        reader,
        frame=replace(
            frame, mean=rescaling.restore_location(frame.mean), read=frame.read * scale, write=frame.write / scale
        ),
        geometry=reader.geometry and _restore_geometry(reader.geometry, rescaling),
        # Norms about another origin have no equivalent.
        norm_limit=NormLimit(limit.limit / scale, limit.usual / scale)
        if limit and not rescaling.offset.any()
        else None,
    )


def _restore_geometry(geometry: Geometry, rescaling: Rescaling) -> Geometry:
    manifold, scale = geometry.manifold, rescaling.scale
    adjusted = manifold.adjusted_loadings
    restored = replace(
        manifold,
        centre=rescaling.restore_location(manifold.centre),
        loadings=manifold.loadings.double() / scale,
        readout=manifold.readout.double() * scale,
        adjusted_loadings=None if adjusted is None else adjusted.double() / scale,
    )
    return replace(geometry, manifold=restored)
