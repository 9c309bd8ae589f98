"""Frequency estimation: periodogram peaks, refined by Gauss–Newton steps."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from shapeprobe.geometry.path import Path, ValueAxis
from shapeprobe.geometry.regression import MeansFit, ValueMeans

#: Below this frequency, a sinusoid is treated as curvature of the trend.
MIN_TURNS = 0.75
#: Frequencies that differ by fewer turns than this cannot be resolved.
FREQUENCY_RESOLUTION = 0.7
_PADDING = 2
_CONTINUUM_TURNS, _PROMINENCE = 32, 3.0


@dataclass(frozen=True, eq=False)
class SpectralContinuum:
    """The decaying background spectrum of a smooth path. A true period has low power at some lower frequency."""

    path: Path
    means: ValueMeans

    @cached_property
    def _cumulative_min_power(self) -> list[float]:
        """The running minimum, over integer frequencies, of the power in excess of a line and of chance."""
        axis, values = self.path.axis, self.means.values
        turns = torch.arange(1, min(_CONTINUUM_TURNS, len(values) // 2 - 1) + 1, dtype=values.dtype)
        fit = self.means.fit(self.path.compute_trend_basis(values, 1))
        gain = fit.compute_gain(axis.compute_sinusoids(values, turns))
        return ((gain.variance - 2 * fit.chance_variance).clamp_min(0) * (gain.p < 0.01)).cummin(0).values.tolist()

    def is_prominent(self, turns: float, excess: float) -> bool:
        below = self._cumulative_min_power[: int(turns - 0.9)]
        return not below or not below[-1] or excess > _PROMINENCE * below[-1]


def compute_periodogram(axis: ValueAxis, values: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return frequencies in turns and the power of each column of ``y``. Off-grid ``values`` are finely binned."""
    bin_width = axis.step or axis.bulk / (2 * len(values))
    size = 2 ** math.ceil(math.log2(_PADDING * min(axis.span, 2 * axis.bulk) / bin_width))
    bin_indices = ((values - axis.low) / bin_width).round().long() % size
    transform = torch.fft.rfft(
        torch.zeros(y.shape[1], size, dtype=torch.float32).index_add_(1, bin_indices, y.T.float())
    )
    transform = transform if axis.step else transform[:, : size // 4]
    turns = torch.arange(transform.shape[1], dtype=torch.float64) * (axis.span / bin_width / size)
    return turns, transform.real.square() + transform.imag.square()


def count_frequency_tests(axis: ValueAxis, values: Tensor) -> float:
    """Return the effective number of independent tests behind the maximum of a continuous periodogram."""
    return 5 * (axis.nyquist if axis.step else len(values) / 2 * min(axis.span / axis.bulk, 2))


def find_peaks(axis: ValueAxis, fit: MeansFit, max_count: int) -> Tensor:
    """Return up to ``max_count`` peak frequencies of the residual, over its leading 4, 16 or all components."""
    turns, power = compute_periodogram(axis, fit.means.values, fit.whitened * fit.means.sqrt_weights[:, None])
    ranks = torch.tensor(sorted({min(rank, len(power)) for rank in (4, 16, len(power))}))
    sums = torch.stack([power[:rank].sum(0) for rank in ranks])
    excess = ((sums / sums.mean(1, keepdim=True) - 1) * ranks.sqrt()[:, None]).amax(0).double()
    before, current, after = excess[:-2], excess[1:-1], excess[2:]
    offsets = ((before - after) / (2 * (before - 2 * current + after))).nan_to_num(0).clamp(-0.5, 0.5)
    peak_turns = turns[1:-1] + offsets * turns[1]
    usable = (current >= before) & (current > after) & (peak_turns > MIN_TURNS) & (peak_turns < axis.nyquist - 0.35)
    return peak_turns[usable][current[usable].argsort(descending=True)[:max_count]]


def refine_frequencies(path: Path, means: ValueMeans, steps: int = 3) -> tuple[Path, Tensor]:
    """Return ``path`` with its frequencies fitted jointly, and the standard error of each."""
    axis, errors = path.axis, torch.zeros(len(path.turns), dtype=torch.float64)
    free = [i for i, turns in enumerate(path.turns) if turns != axis.nyquist]
    if not free:
        return path, errors
    angle = ((means.values - axis.low) * (2 * math.pi / axis.span))[:, None]
    columns = torch.tensor([path.blocks[i] for i in free])
    rank = 0
    for _ in range(steps):
        features = path.compute_features(means.values)
        fit = means.fit(features)
        rank = rank or fit.best_component_count
        y = means.whitened[:, :rank]
        effects = fit.span.T @ y
        residual = y - fit.span @ effects
        # The ridge term keeps a direction with near-zero residual from dominating.
        noise = residual.T @ residual + 1e-4 * torch.eye(rank, dtype=y.dtype)
        inverse = fit.inverse[columns.flatten()]
        loadings = inverse @ effects
        weighted = torch.linalg.solve(noise, loadings.T).T * fit.degrees_of_freedom
        slopes = fit.residualise_columns(
            torch.stack([-features[:, columns[:, 1]], features[:, columns[:, 0]]], 2).flatten(1) * angle
        )
        overlap, observed = slopes.T @ slopes, weighted @ loadings.T
        # Noise in the fitted loadings inflates the apparent information about the frequency, so subtract it.
        debiased = observed * (1 - (rank + 1) / fit.degrees_of_freedom) - rank * inverse @ inverse.T
        apparent, information = (
            (overlap * m).view(len(free), 2, len(free), 2).sum((1, 3)) for m in (observed, debiased)
        )
        gradient = ((slopes.T @ residual) * weighted).sum(1).view(-1, 2).sum(1)
        covariance = torch.linalg.pinv(apparent, hermitian=True)
        change = (covariance @ gradient).clamp(-0.2, 0.2)
        turns = torch.tensor(path.turns, dtype=y.dtype)
        moved = turns.index_put((torch.tensor(free),), (turns[free] + change).clamp(MIN_TURNS, axis.nyquist - 0.3))
        # Reject steps that merge two frequencies: they imitate amplitude modulation with large cancelling loadings.
        turns = moved.where(((moved[:, None] - moved).abs() < FREQUENCY_RESOLUTION).sum(1) == 1, turns)
        path = replace(path, turns=tuple(turns.tolist()))
        signal_fraction = (information.diagonal() / apparent.diagonal()).nan_to_num(1).clamp(0.1, 1)
        errors[free] = covariance.diagonal().clamp_min(0).sqrt() / signal_fraction
        if change.abs().max() < 0.01:
            break
    return path, errors
