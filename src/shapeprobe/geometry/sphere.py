"""Sphere geometry: two columns encoded as latitude and longitude, ``(cos φ cos λ, cos φ sin λ, sin φ)``."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shapeprobe.geometry.regression import MeansFit, TermThresholds, ValueMeans


@dataclass(frozen=True)
class Globe:
    """A spherical layout. ``latitude`` is a column index, ``turn`` is 360 or 2π, and longitudes start at ``west``."""

    latitude: int
    turn: float
    west: float

    size = 2

    def compute_angles(self, values: Tensor) -> tuple[Tensor, Tensor]:
        radians = values * (2 * math.pi / self.turn)
        return radians[:, self.latitude], radians[:, 1 - self.latitude]

    def compute_features(self, values: Tensor) -> Tensor:
        latitudes, longitudes = self.compute_angles(values)
        return torch.stack([latitudes.cos() * longitudes.cos(), latitudes.cos() * longitudes.sin(), latitudes.sin()], 1)

    def decode_values(self, evidence: Tensor, metric: Tensor) -> Tensor:
        x, y, z = (evidence @ torch.linalg.pinv(metric)).T
        latitudes, longitudes = (angle * self.turn / (2 * math.pi) for angle in (z.atan2(x.hypot(y)), y.atan2(x)))
        pair = [latitudes, (longitudes - self.west) % self.turn + self.west]
        return torch.stack(pair[::-1] if self.latitude else pair, 1)


def list_globe_layouts(values: Tensor) -> list[Globe]:
    """Return each spherical layout that is consistent with the ranges of ``[rows, 2]`` ``values``."""
    layouts = []
    for latitude in (0, 1) if values.shape[1] == 2 else ():
        latitudes, longitudes = values[:, latitude], values[:, 1 - latitude]
        for turn in (2 * math.pi, 360.0):
            if (
                latitudes.abs().max() <= 0.2501 * turn
                and 0.5 * turn < longitudes.max() - longitudes.min() <= 1.001 * turn
            ):
                layouts.append(Globe(latitude, turn, -turn / 2 if longitudes.min() < 0 else 0.0))
    return layouts


def is_sphere(globe: Globe, fit: MeansFit, means: ValueMeans, thresholds: TermThresholds) -> bool:
    """Return whether ``fit`` has three significant dimensions and fits better than a cylinder or a plane."""
    if fit.estimate_dims(replace(thresholds, margin=0)) < 3:
        return False
    latitudes, longitudes = globe.compute_angles(means.values)
    cylinder = torch.stack([longitudes.cos(), longitudes.sin(), latitudes], 1)
    gain = means.fit(cylinder).compute_gain(globe.compute_features(means.values)[None, :, :2])
    alternatives = (means.fit(columns) for columns in (cylinder, means.values))
    return bool(gain.p < 0.01) and all(
        fit.compute_log_lambda(fit.best_component_count) < alternative.compute_log_lambda(fit.best_component_count)
        for alternative in alternatives
    )
