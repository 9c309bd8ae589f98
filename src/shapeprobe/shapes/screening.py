"""Cheap tests for directions that encode a concept whose class means coincide."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import normalize

from shapeprobe.core.numerics import Random, apply_linear, compute_gram
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.solvers.spectrum import compute_window_prior
from shapeprobe.solvers.target import Target

HARMONICS = (3, 4, 5, 6)
_EIGENVECTORS_PER_END = 7
_MAX_CONTRASTS = 6
_MAX_JOINT_DIRECTIONS = 3
_PURSUIT_WIDTH = 128
_PURSUIT_ROWS = 3000


class ScreeningSignal(NamedTuple):
    """Directions that carry information about the concept that a linear probe does not capture."""

    directions: Tensor  # [k, rank], whitened
    strength: float  # a z score on validation rows
    depth: int  # the number of leading components searched


def compute_covariance_z(features: Tensor, residuals: Tensor, target: Target) -> Tensor:
    """Return the z score of the covariance of each column of ``features`` with the one-column ``residuals``."""
    terms = (features - target.weights @ features) * (residuals * target.weights[:, None])
    return terms.sum(0) / terms.norm(dim=0).clamp_min(1e-12)


def score_feature(feature: Tensor, sample: SiteSample, concept: str) -> float:
    """Return the validation z score of ``feature`` against the linear probe's residuals for a binary ``concept``."""
    return float(
        compute_covariance_z(feature[:, None], compute_val_residuals(sample, concept), sample.val.columns[concept])
    )


def compute_val_residuals(sample: SiteSample, concept: str) -> Tensor:
    target = sample.val.columns[concept]
    return target.encoded - target.compute_expectation(sample.get_linear_probes([concept])[0](sample.val.z))


class CovarianceScreen(NamedTuple):
    """The result of comparing class covariances at one ``depth`` of the spectrum."""

    depth: int
    signals: list[ScreeningSignal]
    #: For each class contrast, the joint z scores of its top one, two and three directions.
    joint_z_scores: list[float]


def screen_covariances(sample: SiteSample, concept: str, depth: int) -> CovarianceScreen:
    """Find directions whose variance depends on ``concept`` (principal Hessian directions, Li 1992)."""
    is_full_rank = depth == sample.basis.rank
    scale = (
        torch.ones_like(sample.basis.variance) if is_full_rank else compute_window_prior(sample.basis.variance, depth)
    ).sqrt()
    target, z = sample.train.columns[concept], sample.train.z[:, : len(scale)]
    centre = target.weights @ z
    z = (z - centre) * scale
    # Clip row norms, since a few heavy-tailed rows would dominate the spectrum.
    norms = z.norm(dim=1)
    z = (
        z
        * (
            (norms.quantile(0.9 if is_full_rank else 0.25) / norms.clamp_min(1e-6)).clamp_max(1) * target.weights.sqrt()
        )[:, None]
    )
    total = compute_gram(z)
    # Rewhitening corrects for class imbalance, but with few rows it would undo the clipping.
    lower = torch.linalg.cholesky(total + 1e-3 * torch.eye(len(total), device=z.device)) if is_full_rank else None
    labels = target.centred.clamp(-2.5, 2.5)
    contrasts = torch.linalg.eigh(compute_gram(labels))[1][:, -_MAX_CONTRASTS:]
    z_val, residuals = sample.val.z[:, : len(scale)] - centre, compute_val_residuals(sample, concept) @ contrasts
    signals, joint_z_scores = [], []
    for label, residual in zip((labels @ contrasts).T, residuals.T, strict=True):
        above = label > label.min()
        weighted = compute_gram(z[above] * (label[above] - label.min()).sqrt()[:, None]) + label.min() * total
        if lower is not None:
            weighted = solve_triangular(lower, solve_triangular(lower, weighted, upper=False).T, upper=False)
        values, vectors = torch.linalg.eigh(weighted)
        if len(values) > 2 * _EIGENVECTORS_PER_END:
            ends = [*range(_EIGENVECTORS_PER_END), *range(-_EIGENVECTORS_PER_END, 0)]
            values, vectors = values[ends], vectors[:, ends]
        directions = normalize(vectors.T * scale if lower is None else solve_triangular(lower.T, vectors, upper=True).T)
        features = apply_linear(z_val, directions).abs().clamp_max(3) * values.sign()
        largest = features[:, values.abs().argsort(descending=True)[:_MAX_JOINT_DIRECTIONS]].cumsum(1)
        scores = compute_covariance_z(
            torch.cat([features, largest], 1), residual[:, None], sample.val.columns[concept]
        ).tolist()
        signals += [
            ScreeningSignal(pad_directions(row[None], sample), score, depth)
            for row, score in zip(directions, scores, strict=False)
        ]
        joint_z_scores += scores[len(directions) :]
    return CovarianceScreen(depth, sorted(signals, key=lambda signal: -signal.strength), joint_z_scores)


def pad_directions(directions: Tensor, sample: SiteSample) -> Tensor:
    return torch.nn.functional.pad(directions, (0, sample.basis.rank - directions.shape[-1]))


def screen_mlp(sample: SiteSample, concept: str) -> list[ScreeningSignal]:
    """Return the principal directions of the MLP probe's gradients, if it outperforms the linear probe."""
    target, z = sample.val.columns[concept], sample.val.z
    network = sample.get_mlp_probes([concept])[0]
    gain = target.score_rows(network(z)) - target.score_rows(sample.get_linear_probes([concept])[0](z))
    terms = gain * target.weights
    score = float(terms.sum() / terms.norm().clamp_min(1e-12))
    if score < 2:
        return []
    first, second = network.first[:, :-1], network.second[:, :-1]
    is_active = (apply_linear(sample.train.z[:2000], first) + network.first[:, -1] > 0).float()
    # The mean outer product of the gradients, as a factor with one row per hidden unit.
    values, vectors = torch.linalg.eigh(compute_gram(is_active) * compute_gram(second))
    _, singular, directions = torch.linalg.svd((vectors * values.clamp_min(0).sqrt()).T @ first, False)
    pairs = zip(directions[:4], singular, strict=False)
    return [ScreeningSignal(row[None], score * float(s / singular[0]), sample.depth) for row, s in pairs]


def _choose_pursuit_depth(sample: SiteSample) -> int:
    return min(sample.basis.rank, _PURSUIT_WIDTH, max(len(sample.train.z) // 12, 16))


def sample_pursuit_rows(sample: SiteSample, concept: str, random: Random) -> tuple[Tensor, Tensor]:
    """Return a subsample of training rows in the leading components, and their signed label weights."""
    rows = random.permutation(len(sample.train.z))[:_PURSUIT_ROWS]
    target, z = sample.train.columns[concept][rows], sample.train.z[rows, : _choose_pursuit_depth(sample)]
    z = z * (z.norm(dim=1).quantile(0.98) / z.norm(dim=1).clamp_min(1e-6)).clamp_max(1)[:, None]
    return z, 2 * target.centred[:, 0] * target.weights


def screen_harmonics(sample: SiteSample, concept: str, random: Random) -> dict[int, ScreeningSignal]:
    """Search from many restarts for planes with six or more arcs, which do not affect means or covariances.

    Planes are first optimised toward a constant radius, an unsupervised objective with a wide basin of attraction. The
    best then maximise the magnitude of the m-th circular moment ``|E[y·exp(imθ)]|``.
    """
    z, label = sample_pursuit_rows(sample, concept, random)
    if (width := z.shape[1]) < 2:
        return {}
    start_count = min(max(24, 60_000 // len(z)), 48)
    random_planes = _orthonormalise_planes(random.normal(start_count, 2, width))
    planes = torch.cat([_maximise_radius(z, random_planes), random_planes])
    orders = torch.tensor(HARMONICS, device=z.device)
    planes = planes.repeat(len(orders), 1, 1).unflatten(0, (len(orders), -1))
    # Successive halving: many starts get a few steps, and few get many.
    for keep_count, steps in ((start_count // 2, 12), (4, 20)):
        best = _compute_circular_moment(z, label, planes, orders)[0].abs().topk(keep_count, dim=1).indices
        planes = _maximise_moment(z, label, planes.take_along_dim(best[..., None, None], 1), orders, steps)

    moments = _compute_circular_moment(z, label, planes, orders)[0]
    chosen = [
        pad_directions(candidates[moment.abs().argmax()], sample)
        for candidates, moment in zip(planes, moments, strict=True)
    ]
    return {
        order: _score_harmonic(sample, concept, plane, order) for order, plane in zip(HARMONICS, chosen, strict=True)
    }


def find_strongest_harmonic(sample: SiteSample, concept: str, plane: Tensor) -> dict[int, ScreeningSignal]:
    """Return the harmonic with the highest z score in ``plane``, as a one-entry dict keyed by its order."""
    signals = {order: _score_harmonic(sample, concept, plane, order) for order in range(2, 9)}
    return dict([max(signals.items(), key=lambda entry: entry[1].strength)])


def _score_harmonic(sample: SiteSample, concept: str, plane: Tensor, order: int) -> ScreeningSignal:
    target = sample.train.columns[concept]
    train, val = (order * torch.atan2(*(rows.z @ plane.T).T) for rows in (sample.train, sample.val))
    label = target.centred[:, 0] * target.weights
    wave = (val - torch.atan2(train.sin() @ label, train.cos() @ label)).cos()
    return ScreeningSignal(plane, score_feature(wave, sample, concept), _choose_pursuit_depth(sample))


def _orthonormalise_planes(planes: Tensor) -> Tensor:
    first = normalize(planes[..., 0, :], dim=-1)
    second = planes[..., 1, :] - first * (first * planes[..., 1, :]).sum(-1, keepdim=True)
    return torch.stack([first, normalize(second, dim=-1)], -2)


def _maximise_radius(z: Tensor, planes: Tensor) -> Tensor:
    """Run FastICA iterations on the mean radius, which a ring maximises among planes of unit variance."""
    for _ in range(30):
        coordinates = apply_linear(planes.flatten(0, 1), z).unflatten(0, (-1, 2))
        radius = (coordinates.square().sum(1, keepdim=True) + 0.3).sqrt()
        update = apply_linear((coordinates / radius).flatten(0, 1), z.T).view_as(planes) / len(z)
        slope = (0.5 / radius + 0.15 / radius**3).mean(-1, keepdim=True)
        planes = _orthonormalise_planes(update - 0.9 * slope * planes)
    return planes


def _compute_circular_moment(
    z: Tensor, label: Tensor, planes: Tensor, orders: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    coordinates = apply_linear(planes.flatten(0, 2), z).unflatten(0, planes.shape[:3])
    phase = orders[:, None, None] * torch.atan2(coordinates[:, :, 1], coordinates[:, :, 0])
    cos, sin = phase.cos(), phase.sin()
    return torch.complex(cos @ label, sin @ label), coordinates, cos, sin


def _maximise_moment(z: Tensor, label: Tensor, planes: Tensor, orders: Tensor, steps: int) -> Tensor:
    for step in range(steps):
        moment, coordinates, cos, sin = _compute_circular_moment(z, label, planes, orders)
        u, v = coordinates.unbind(2)
        angle_gradient = (cos * moment.imag[..., None] - sin * moment.real[..., None]) * label / (u * u + v * v + 0.5)
        gradient = apply_linear(torch.stack([-v * angle_gradient, u * angle_gradient], 2).flatten(0, 2), z.T).view_as(
            planes
        )
        gradient = gradient - gradient @ planes.mT @ planes
        step_size = (0.9 - 0.7 * step / steps) / orders[:, None, None, None]
        planes = _orthonormalise_planes(
            planes + step_size * gradient / gradient.norm(dim=(2, 3), keepdim=True).clamp_min(1e-20)
        )
    return planes
