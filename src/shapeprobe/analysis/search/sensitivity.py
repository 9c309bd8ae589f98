"""The detection limit of an ``absent`` verdict, estimated by planting synthetic rings of decreasing variance."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from shapeprobe.analysis.search.fits import ConceptFits
from shapeprobe.core.numerics import Random
from shapeprobe.core.policy import Policy
from shapeprobe.shapes import Shell
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.sample import SampleRows, SiteSample
from shapeprobe.solvers.scores import FOLD_OVERLAP_FACTOR
from shapeprobe.solvers.target import Target

_TESTED_COMPONENTS = (1, 3, 10, 20, 50, 100, 200)
_MAX_COMPONENT_COUNT = 256
_MAX_ROW_COUNT = 4000
_REPEAT_COUNT = 8
# A z score this far above the threshold gives about 90% power.
_POWER_Z = 1.3


def find_detection_limit(fits: ConceptFits, policy: Policy) -> int | None:
    """Return the last principal component of the standardised site at whose variance a planted ring is detected.

    The ring's labels match the concept's count and class balance. Return ``None`` if the first component fails.
    """
    problem, val = fits.problems[0], fits.target
    counts = problem.target.class_counts if problem.target.binary else None
    positive_fraction = 0.5 if counts is None else max(round(float(counts.min() / counts.sum()), 1), 0.05)
    row_count = len(problem.sample.train.groups[problem.target.known].unique())
    val_group_count = len(fits.scores.groups[val.known].unique())
    error = (
        (positive_fraction * (1 - positive_fraction) * val_group_count) ** -0.5
        / 4
        * (FOLD_OVERLAP_FACTOR if len(fits.problems) > 1 else 1)
    )
    min_accuracy = 0.5 + max((policy.discovery_z + _POWER_Z) * error, 2 * policy.margin)
    components = [k for k in _TESTED_COMPONENTS if k <= problem.sample.basis.rank]
    low, high = 0, len(components)
    while low < high:
        trial = components[middle := (low + high) // 2], min(row_count, _MAX_ROW_COUNT), positive_fraction
        simulate = partial(_simulate_ring_accuracy, problem.sample, *trial)
        accuracy = problem.sample.get_or_compute(("ring", trial), simulate)
        low, high = (middle + 1, high) if accuracy > min_accuracy else (low, middle)
    return components[low - 1] if low else None


def _simulate_ring_accuracy(sample: SiteSample, component: int, row_count: int, positive_fraction: float) -> float:
    """Return the accuracy on a ring planted with the variance of ``component``.

    Only the leading components are simulated. The rest of the ring gets two extra axes with the tail's noise variance.
    """
    random, variance = Random(sample.seed, sample.train.z.device), sample.basis.variance
    rank = min(len(variance), _MAX_COMPONENT_COUNT)
    width = max(round(float(variance.sum())), len(variance))
    extra_dims = 2 if width > rank + 1 else 0
    plane = torch.linalg.qr(random.normal(max(width, 2), 2)).Q.T
    plane = torch.cat([plane[:, :rank], plane[:, rank:].norm(dim=1).diag()[:, :extra_dims]], 1)
    tail_variance = (variance[rank:].sum() if len(variance) > rank else variance[-1] * width / 2) / max(width - rank, 1)
    # Standardising would flatten the spectrum of unmixed components, so apply a random rotation.
    mixing = torch.linalg.qr(random.normal(rank + extra_dims, rank + extra_dims)).Q

    def plant_ring(z: Tensor) -> SampleRows:
        ring = random.normal(len(z), 2)
        inside = (ring.norm(dim=1) < ring.norm(dim=1).quantile(positive_fraction)).long()
        background = torch.cat(
            [z[:, :rank] * variance[:rank].sqrt(), random.normal(len(z), extra_dims) * tail_variance.sqrt()], 1
        )
        x = (background + variance[component - 1].sqrt() * ring @ plane) @ mixing
        labels = Target("ring", inside, torch.ones_like(inside, dtype=torch.bool), ("0", "1"))
        return SampleRows(x, {"ring": labels}, torch.arange(len(z), device=z.device))

    val_rows = sample.val.z[:_MAX_ROW_COUNT]
    trial = Problem(
        SiteSample(
            plant_ring(sample.train.z[random.permutation(len(sample.train.z))[:row_count]]), plant_ring(val_rows)
        ),
        "ring",
    )
    if len(trial.quadratic_signals) < 2:
        return 0.5
    trial = replace(
        trial,
        hint=torch.linalg.qr(torch.cat([statistic.directions for statistic in trial.quadratic_signals[:2]]).T).Q.T,
    )
    if (fitted := trial.refine_fit(trial.fit_coarse(Shell(2)))) is None:
        return 0.5
    # Resampling the ring on the same held-out rows lowers the variance of the accuracy estimate.
    resampled = plant_ring(val_rows.repeat(_REPEAT_COUNT, 1)[:_MAX_ROW_COUNT])
    return resampled.columns["ring"].score(fitted.logits(resampled.x))
