"""Conversion of directions and planes in whitened coordinates into ``Reader`` objects for the site."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shapeprobe.analysis.reader import Reader
from shapeprobe.core.numerics import apply_linear
from shapeprobe.discovery.search.candidates import DirectionCandidate, fit_levels, stack_directions
from shapeprobe.discovery.search.density_minima import quantise_coordinate
from shapeprobe.discovery.search.planes import RadialPlane
from shapeprobe.discovery.unlabelled import UnlabelledSite
from shapeprobe.shapes import Levels, Linear, Shape, Shell
from shapeprobe.shapes.fitted import Params
from shapeprobe.shapes.frame import Frame
from shapeprobe.solvers.target import Target

_MAX_SLOPE = 30.0
_BATCH_SIZE, _MAX_ROW_COUNT = 64, 8000


def build_direction_readers(
    names: Mapping[DirectionCandidate, str], site: UnlabelledSite, source: Mapping[str, Any]
) -> Iterator[Reader]:
    """Yield a reader for each candidate in ``names``, refitting its direction to the levels of both halves."""
    z, candidates = site.z, list(names)
    for batch in (candidates[start : start + _BATCH_SIZE] for start in range(0, len(candidates), _BATCH_SIZE)):
        targets = [
            _compute_level_targets(*pair)
            for pair in zip(batch, apply_linear(stack_directions(batch, z), z), strict=True)
        ]
        for candidate, direction, coordinate, cuts in zip(batch, *fit_levels(z, torch.stack(targets)), strict=True):
            levels = quantise_coordinate(coordinate, cuts)
            slope, centre = _estimate_slope(coordinate, levels), cuts[0] if len(cuts) == 1 else 0.0
            weights = slope * torch.cat([direction, direction.new_tensor([-centre])])[None]
            params = {"cuts": slope * z.new_tensor(cuts), "centres": slope * _compute_level_means(coordinate, levels)}
            shape, shape_params = (Linear(), {}) if len(cuts) == 1 else (Levels(), params)
            yield _build_reader(
                names[candidate], shape, weights, shape_params, slope * (coordinate[:, None] - centre), site, source
            )


def _compute_level_targets(candidate: DirectionCandidate, coordinate: Tensor) -> Tensor:
    """Return each row's level mean as a regression target, signed so that the rarer of two levels is higher."""
    levels = quantise_coordinate(coordinate, candidate.cuts)
    is_flipped = len(candidate.cuts) == 1 and not candidate.within and bool(levels.float().mean() > 0.5)
    return _compute_level_means(coordinate, levels)[levels] * (-1 if is_flipped else 1)


def build_radius_reader(
    name: str, plane: RadialPlane, cut: float, site: UnlabelledSite, source: Mapping[str, Any]
) -> Reader:
    radii = plane.compute_radii(site.z)
    slope = _estimate_slope(radii, (radii > cut).long())
    params = {"radius": radii.new_tensor([slope * cut]), "polarity": -radii.new_ones(1, 1)}
    return _build_reader(
        name, Shell(2), slope * pad(plane.axes, (0, 1)), params, slope * site.z @ plane.axes.T, site, source
    )


def _compute_level_means(values: Tensor, levels: Tensor) -> Tensor:
    counts = levels.bincount()
    return values.new_zeros(len(counts)).index_add_(0, levels, values) / counts


def _estimate_slope(values: Tensor, levels: Tensor) -> float:
    """Return the slope of the log odds of adjacent ``levels`` along ``values``, assuming Gaussian levels."""
    means = _compute_level_means(values, levels)
    return min(float(means.diff().mean() / (values - means[levels]).var().clamp_min(1e-12)), _MAX_SLOPE)


def _build_reader(
    name: str,
    shape: Shape,
    weights: Tensor,
    params: Params,
    coordinates: Tensor,
    site: UnlabelledSite,
    source: Mapping[str, Any],
) -> Reader:
    slopes, offset, level_count = weights[:, :-1], weights[:, -1], len(params.get("centres", range(2)))
    empty = weights.new_zeros(0, dtype=torch.long)
    target = Target(name, empty, empty.bool(), tuple(map(str, range(level_count))))
    coordinates = coordinates[:: -(-len(coordinates) // _MAX_ROW_COUNT)]
    logits = shape.logits(coordinates, params, target)
    levels = target.predict_values(logits)
    margins = target.compute_margins(logits, levels)
    median_margins = (
        torch.stack([margins[levels == level].nanmedian() for level in range(level_count)]).nan_to_num(1).clamp_min(0.1)
    )
    negative_logits, positive_logits = (logits[(levels == level) & target.binary, 0] for level in (0, 1))
    padded_weights = torch.cat([pad(slopes, (0, site.basis.rank - slopes.shape[1])), offset[:, None]], 1)
    return Reader(
        shape=shape,
        frame=Frame.from_whitened(site.basis, padded_weights),
        params=params,
        form=target,
        typical=median_margins,
        spread=coordinates.std(0),
        site=site.name,
        source=source,
        # The only available labels are the reader's own predictions, so its logits are left uncalibrated.
        calibration=weights.new_tensor([0.0, -7.0, *[0.0] * level_count]),
        negatives=negative_logits.sort().values,
        positives=(-positive_logits).sort().values,
    )
