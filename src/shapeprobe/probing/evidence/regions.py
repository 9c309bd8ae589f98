"""Evidence about a shape's decision regions: centroids, convexity and bounding units."""

from collections.abc import Callable

import torch
from torch import Tensor

from shapeprobe.core.numerics import Random
from shapeprobe.probing.results.evidence import BoundingUnits, CentroidDistances
from shapeprobe.solvers.target import Target

_PAIR_COUNT, _STEP_COUNT = 300, 7
_MAX_CLASS_COUNT = 24
_MAX_INACTIVE_RATE, _MIN_ACTIVE_RATE = 0.05, 0.2


def compute_centroid_distances(x: Tensor, target: Target) -> CentroidDistances | None:
    """Return the distances between class means of ``x``, and the RMS distance of a row from its class mean."""
    if target.numeric or len(target.classes) > _MAX_CLASS_COUNT:
        return None
    means = target.compute_class_means(x)
    variance = (x - means[target.values]).square().sum(1) @ target.weights
    return CentroidDistances(
        classes=list(target.classes), distances=torch.cdist(means, means).tolist(), spread=float(variance.sqrt())
    )


def measure_convexity(
    compute_logits: Callable[[Tensor], Tensor], x: Tensor, target: Target, seed: int = 0
) -> dict[str, float]:
    """Return, per class, the fraction of segments between two correctly classified rows that stay in the class."""
    if target.numeric or len(target.classes) > _MAX_CLASS_COUNT:
        return {}
    random, is_correct = (
        Random(seed, x.device),
        target.known & (target.predict_values(compute_logits(x)) == target.values),
    )
    steps = torch.linspace(0, 1, _STEP_COUNT + 2, device=x.device)[1:-1, None, None]
    fractions = {}
    for class_index, name in enumerate(target.classes):
        members = x[is_correct & (target.values == class_index)]
        if len(members) > 1:
            first, second = members[(random.uniform(2, _PAIR_COUNT) * len(members)).long()]
            predicted = target.predict_values(compute_logits(torch.lerp(first, second, steps).flatten(0, 1))).view(
                _STEP_COUNT, _PAIR_COUNT
            )
            fractions[name] = float((predicted == class_index).all(0).float().mean())
    return fractions


def find_bounding_units(site: str, next_activations: Tensor, target: Target) -> BoundingUnits | None:
    """Find ReLU units in ``next_activations`` that are inactive on one class and active on part of the other."""
    if not target.binary or next_activations.min() < 0:
        return None
    firing_rates = target.compute_class_means((next_activations > 0).float())
    bounding = [(firing_rates[k] < _MAX_INACTIVE_RATE) & (firing_rates[1 - k] > _MIN_ACTIVE_RATE) for k in (0, 1)]
    inner_class = max((0, 1), key=lambda k: int(bounding[k].sum()))
    units = bounding[inner_class].nonzero()[:, 0]
    if not len(units):
        return None
    any_fires = (next_activations[:, units] > 0).any(1).long()
    return BoundingUnits(
        silent_on=target.classes[inner_class],
        units=units.tolist(),
        firing={name: firing_rates[k, units].tolist() for k, name in enumerate(target.classes)},
        accuracy=float((any_fires != (target.values == inner_class)).float() @ target.weights),
        site=site,
    )
