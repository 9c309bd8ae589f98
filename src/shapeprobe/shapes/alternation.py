"""Screening for encodings that do not affect class means or covariances: three-factor parity and stripes.

Each search uses many restarts. Some are initialised at bimodal directions, whose objective is unsupervised and has a
wide basin of attraction.
"""

from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random, apply_linear
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.shapes.screening import ScreeningSignal, pad_directions, sample_pursuit_rows, score_feature

_START_COUNT = 32
_MAX_FACTOR_COUNT = 8
#: In radians per standard deviation, covering four to about ten stripes.
_FREQUENCIES = (2.4, 3.4, 4.4, 5.4, 6.6, 8.0)


def screen_alternations(sample: SiteSample, concept: str, random: Random) -> dict[str, ScreeningSignal]:
    """Return the signals ``parity``, with three directions, and ``stripes``, with one whose norm is the frequency."""
    z, label = sample_pursuit_rows(sample, concept, random)
    bimodal, val = _find_bimodal_directions(z, random), sample.val.z[:, : z.shape[1]]
    axis, phase = _find_wave_vector(z, label, bimodal, random)
    candidates = {"stripes": (axis[None], (val @ axis - phase).cos())}
    if z.shape[1] >= 3:
        factors = _find_parity_factors(z, label, bimodal, random)
        candidates["parity"] = factors, _compute_soft_signs(val, factors).prod(0)
    return {
        name: ScreeningSignal(pad_directions(directions, sample), score_feature(feature, sample, concept), z.shape[1])
        for name, (directions, feature) in candidates.items()
    }


def _find_bimodal_directions(z: Tensor, random: Random) -> Tensor:
    """Find distinct directions that maximise the mean absolute projection of ``z``, by FastICA iteration."""
    directions = normalize(random.normal(_START_COUNT, z.shape[1]))
    for _ in range(20):
        soft_signs = (2 * apply_linear(directions, z)).tanh()
        directions = normalize(
            apply_linear(soft_signs, z.T) / len(z) - 1.8 * (1 - soft_signs.square()).mean(1, keepdim=True) * directions
        )
    projections = apply_linear(directions, z)
    directions = directions[(projections.abs().mean(1) / projections.std(1)).argsort(descending=True)]
    is_duplicate = ((directions @ directions.T).abs() > 0.7).tril(-1).any(1)
    return directions[~is_duplicate][:_MAX_FACTOR_COUNT]


def _compute_soft_signs(z: Tensor, factors: Tensor) -> Tensor:
    return (2 * apply_linear(factors.flatten(0, -2), z)).tanh().unflatten(0, factors.shape[:-1])


def _find_parity_factors(z: Tensor, label: Tensor, bimodal: Tensor, random: Random) -> Tensor:
    """Alternating power iteration on ``E[y · a · b · c]``: each factor is the mean difference given the other two."""
    triples = torch.tensor(list(combinations(range(len(bimodal)), 3)), dtype=torch.long).view(-1, 3).to(z.device)
    seeded_factors = bimodal[triples]
    seeded_factors = seeded_factors[
        (_compute_soft_signs(z, seeded_factors).prod(1) @ label).abs().argsort(descending=True)[:4]
    ]
    factors = normalize(random.normal(_START_COUNT, 3, z.shape[1]), dim=-1)
    # Given one correct factor, finding the other two reduces to an XOR problem.
    factors[: 2 * len(bimodal), 2] = bimodal.repeat(2, 1)
    factors = torch.cat([seeded_factors, factors])
    signs = _compute_soft_signs(z, factors)
    for step in range(24):
        k = step % 3 if step > 5 else step % 2
        factors[:, k] = normalize(apply_linear(signs[:, k - 1] * signs[:, k - 2] * label, z.T))
        signs[:, k] = _compute_soft_signs(z, factors[:, k])
    return factors[(signs.prod(1) @ label).argmax()]


def _find_wave_vector(z: Tensor, label: Tensor, bimodal: Tensor, random: Random) -> tuple[Tensor, Tensor]:
    """Return the wave vector ω that maximises ``|E[y · exp(iω·z)]|``, and its phase."""
    directions = torch.cat([bimodal, normalize(random.normal(_START_COUNT, z.shape[1]))])
    waves = torch.cat([frequency * (directions if frequency < 3 else bimodal) for frequency in _FREQUENCIES])
    for step in range(21):
        angle = apply_linear(waves, z)
        cos, sin = angle.cos(), angle.sin()
        real, imaginary = cos @ label, sin @ label
        magnitude = torch.hypot(real, imaginary)
        if step == 20:
            break
        gradient = apply_linear((cos * imaginary[:, None] - sin * real[:, None]) * label, z.T)
        waves = waves + (0.7 - 0.03 * step) * normalize(gradient)
        # Lower frequencies are covered by the linear and band shapes.
        waves = waves * (_FREQUENCIES[0] / waves.norm(dim=1, keepdim=True)).clamp_min(1)
    best = magnitude.argmax()
    return waves[best], torch.atan2(imaginary[best], real[best])
