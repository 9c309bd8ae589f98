"""Activations with a known shape planted in them, for measuring the accuracy of verdicts.

>>> case = plant("shell-2", width=32, rows=2000, seed=0)
>>> case.activations.shape, "concept" in case.labels
((2000, 32), True)
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Required, TypedDict

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from shapeprobe.toolkit import unknown

Array = NDArray[Any]


class Truth(TypedDict, total=False):
    """The expected fields of a correct finding."""

    shape: Required[str]
    dims: int
    arcs: int
    faces: int


@dataclass(frozen=True, eq=False)
class Code:
    """Latent coordinates, the concept, the expected finding, and any other label columns."""

    latent: Array
    concept: Array
    truth: Truth
    columns: dict[str, Array] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Planted:
    activations: Array
    labels: dict[str, Array]
    truth: Truth
    latent: Array


def _label_below_quantile(score: Array, share: float) -> Array:
    return (score < np.quantile(score, share)).astype(int)


def _sample_null(rng: Generator, rows: int, share: float) -> Code:
    return Code(np.empty((rows, 0)), _label_below_quantile(rng.random(rows), share), {"shape": "absent"})


def _sample_linear(rng: Generator, rows: int, share: float, label_noise: float = 0.0) -> Code:
    latent = rng.standard_normal((rows, 1))
    return Code(
        latent,
        _label_below_quantile(latent[:, 0] + label_noise * rng.standard_normal(rows), share),
        {"shape": "linear"},
    )


def _sample_classes(rng: Generator, rows: int, share: float) -> Code:
    count = rng.integers(3, 8)
    concept = rng.integers(count, size=rows)
    latent = 2 * rng.standard_normal((count, 6))[concept] + rng.standard_normal((rows, 6))
    return Code(latent / 2, concept, {"shape": "linear"})


def _sample_line(rng: Generator, rows: int, share: float) -> Code:
    latent = rng.standard_normal((rows, 1))
    return Code(latent, latent[:, 0] + 0.3 * rng.standard_normal(rows), {"shape": "linear"})


def _sample_radial(rng: Generator, rows: int, share: float, dims: int) -> Code:
    latent = rng.standard_normal((rows, dims))
    truth: Truth = {"shape": "shell" if dims > 1 else "band", "dims": dims}
    return Code(latent, _label_below_quantile(np.linalg.norm(latent, axis=1), share), truth)


def _sample_ring(rng: Generator, rows: int, share: float) -> Code:
    inner = _label_below_quantile(rng.random(rows), share)
    circle = _embed_angles(rng.uniform(0, 2 * np.pi, rows))
    latent = 2 * (1 - inner)[:, None] * circle + 0.3 * rng.standard_normal((rows, 2))
    return Code(latent, inner, {"shape": "shell", "dims": 2})


def _sample_parity(rng: Generator, rows: int, share: float, factors: int, named: bool) -> Code:
    bits = rng.random((rows, factors)) < [share, *[0.5] * (factors - 1)]
    latent = 2.0 * bits - 1 + 0.3 * rng.standard_normal((rows, factors))
    columns = {f"context_{i}": bits[:, i].astype(int) for i in range(factors - 1)} if named else {}
    return Code(latent, bits.sum(1) % 2, {"shape": "gated", "dims": factors}, columns)


def _sample_stripes(rng: Generator, rows: int, share: float) -> Code:
    latent = rng.uniform(-1, 1, (rows, 1))
    return Code(3**0.5 * latent, (3 * (latent[:, 0] + 1)).astype(int) % 2, {"shape": "nonlinear", "dims": 1})


def _sample_checkerboard(rng: Generator, rows: int, share: float) -> Code:
    latent = rng.uniform(-1, 1, (rows, 2))
    return Code(3**0.5 * latent, (1.5 * (latent + 1)).astype(int).sum(1) % 2, {"shape": "nonlinear"})


def _sample_wave(rng: Generator, rows: int, share: float) -> Code:
    latent = rng.standard_normal((rows, 2))
    return Code(
        latent, _label_below_quantile(latent[:, 1] - 1.5 * np.sin(2.5 * latent[:, 0]), share), {"shape": "nonlinear"}
    )


def _embed_angles(angle: Array) -> Array:
    return np.stack([np.cos(angle), np.sin(angle)], 1)


def _sample_arcs(rng: Generator, rows: int, share: float, arcs: int) -> Code:
    turn = rng.random(rows)
    concept = (turn * arcs / 2 % 1 < max(min(share, 0.6), 0.4)).astype(int)
    latent = 1.4 * _embed_angles(2 * np.pi * turn) * (1 + 0.1 * rng.standard_normal((rows, 1)))
    return Code(latent, concept, {"shape": "angular", "dims": 2, "arcs": arcs})


def _sample_cycle(rng: Generator, rows: int, share: float) -> Code:
    count = rng.choice([6, 7, 12])
    position = rng.integers(count, size=rows)
    latent = 1.4 * _embed_angles(2 * np.pi * position / count) + 0.08 * rng.standard_normal((rows, 2))
    return Code(latent, rng.permutation(count)[position], {"shape": "angular", "dims": 2})


def _sample_dial(rng: Generator, rows: int, share: float) -> Code:
    hour = rng.uniform(0, 24, rows)
    return Code(1.4 * _embed_angles(2 * np.pi * hour / 24), hour, {"shape": "angular", "dims": 2})


def _sample_globe(rng: Generator, rows: int, share: float) -> Code:
    latitude, longitude = np.arcsin(rng.uniform(-1, 1, rows)), rng.uniform(-np.pi, np.pi, rows)
    latent = 1.7 * np.column_stack([np.cos(latitude)[:, None] * _embed_angles(longitude), np.sin(latitude)])
    return Code(latent, np.degrees(longitude), {"shape": "angular", "dims": 3}, {"latitude": np.degrees(latitude)})


def _sample_polytope(rng: Generator, rows: int, share: float, dims: int, faces: int) -> Code:
    if dims == 2:
        normals = _embed_angles(2 * np.pi * np.arange(faces) / faces)
    else:
        normals = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / 3**0.5
    latent = rng.standard_normal((rows, dims))
    return Code(
        latent,
        _label_below_quantile((latent @ normals.T).max(1), share),
        {"shape": "polytope", "dims": dims, "faces": faces},
    )


CODES: dict[str, Callable[[Generator, int, float], Code]] = {
    "null": _sample_null,
    "linear": _sample_linear,
    "linear-noisy": partial(_sample_linear, label_noise=0.8),
    "linear-classes": _sample_classes,
    "linear-number": _sample_line,
    "band": partial(_sample_radial, dims=1),
    "shell-2": partial(_sample_radial, dims=2),
    "shell-3": partial(_sample_radial, dims=3),
    "ring": _sample_ring,
    "xor": partial(_sample_parity, factors=2, named=False),
    "xor-named": partial(_sample_parity, factors=2, named=True),
    "parity-named": partial(_sample_parity, factors=3, named=True),
    "arcs-6": partial(_sample_arcs, arcs=6),
    "arcs-8": partial(_sample_arcs, arcs=8),
    "cycle": _sample_cycle,
    "dial": _sample_dial,
    "globe": _sample_globe,
    "triangle": partial(_sample_polytope, dims=2, faces=3),
    "square": partial(_sample_polytope, dims=2, faces=4),
    "tetrahedron": partial(_sample_polytope, dims=3, faces=4),
}
#: Codes that are harder to find, or that no named shape describes.
FURTHER_CODES: dict[str, Callable[[Generator, int, float], Code]] = {
    "parity": partial(_sample_parity, factors=3, named=False),
    "stripes": _sample_stripes,
    "checkerboard": _sample_checkerboard,
    "wave": _sample_wave,
}


def _sample_code(code: str, rng: Generator, rows: int, share: float) -> Code:
    if code not in (codes := CODES | FURTHER_CODES):
        raise unknown("code", code, codes)
    return codes[code](rng, rows, share)


def _sample_nuisance(rng: Generator, rows: int, width: int) -> Array:
    """Sample ``[rows, width]`` nuisance features: a third each clustered, Student's t (3 d.o.f.) and Gaussian."""
    values = rng.standard_normal((rows, width))
    third = width // 3
    values[:, :third] = 0.6 * values[:, :third] + rng.standard_normal((8, third))[rng.integers(8, size=rows)]
    values[:, third : 2 * third] = rng.standard_t(3, (rows, third))
    return values


def plant(
    code: str,
    *,
    width: int,
    rows: int,
    seed: int,
    noise: float = 0.03,
    flips: float = 0.0,
    share: float = 0.5,
    condition: float = 1e3,
) -> Planted:
    """Mix ``code`` with nuisance features through a random linear map with the condition number ``condition``.

    ``noise`` is the std of the noise added to the latent coordinates, ``flips`` is the fraction of binary labels
    flipped, and ``share`` is the fraction of rows in class 1, where the code does not fix it.
    """
    rng = np.random.default_rng(seed)
    sampled = _sample_code(code, rng, rows, share)
    latent = sampled.latent + noise * rng.standard_normal(sampled.latent.shape)
    concept = sampled.concept
    if concept.max() == 1:
        concept = concept ^ (rng.random(rows) < flips) ^ rng.integers(2)
    sources = np.column_stack([latent, _sample_nuisance(rng, rows, width - latent.shape[1])])
    left, right = (np.linalg.qr(rng.standard_normal((width, width)))[0] for _ in range(2))
    mixed = sources @ (left * np.geomspace(1, 1 / condition, width) @ right) + 0.1 * rng.standard_normal(width)
    labels = {"concept": concept, **sampled.columns, "bystander": rng.integers(2, size=rows)}
    return Planted(mixed.astype(np.float32), labels, sampled.truth, latent)


def plant_in(activations: Array, code: str, *, spread: float, seed: int, share: float = 0.5) -> Planted:
    """Add ``code`` to real ``activations``, along random directions with the standard deviation ``spread``."""
    rng = np.random.default_rng(seed)
    sampled = _sample_code(code, rng, len(activations), share)
    directions = np.linalg.qr(rng.standard_normal((activations.shape[1], sampled.latent.shape[1])))[0].T
    added = (spread * sampled.latent / sampled.latent.std(0)).astype(np.float32) @ directions.astype(np.float32)
    return Planted(activations + added, {"concept": sampled.concept, **sampled.columns}, sampled.truth, sampled.latent)
