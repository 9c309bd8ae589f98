"""MLP probes, the non-linear reference: small networks trained as a batch, each with its own early stopping."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from shapeprobe.core.numerics import Random, apply_linear
from shapeprobe.solvers.spectrum import choose_default_depth, compute_shrinkage
from shapeprobe.solvers.target import Target, group_by_class_count

HIDDEN_WIDTH = 48
SHARED_HIDDEN_WIDTH = 384
_BATCH_SIZE = 256
_MAX_EXTENDED_DEPTH = 256
_STEPS_PER_CHECK = 20
_MAX_STALLED_CHECKS = 4
_MAX_CHECKS = 60
_MAX_VALIDATION_ROWS = 3000
_NETWORKS_PER_BATCH = 32

LossCurve = list[tuple[int, float, float]]  # step, training loss, validation loss


@dataclass(frozen=True, eq=False)
class MLPFit:
    first: Tensor  # [hidden, rank + 1], bias last
    second: Tensor  # [outputs, hidden + 1], bias last
    curve: LossCurve

    def compute_hidden(self, z: Tensor) -> Tensor:
        return apply_linear(z, self.first[:, :-1], self.first[:, -1]).relu_()

    def compute_output(self, hidden: Tensor) -> Tensor:
        return hidden @ self.second[:, :-1].T + self.second[:, -1]

    def __call__(self, z: Tensor) -> Tensor:
        return self.compute_output(self.compute_hidden(z))


def fit_mlp(
    z: Tensor,
    targets: list[Target],
    z_val: Tensor,
    val_targets: list[Target],
    variance: Tensor,
    seed: int,
    *,
    shared: bool = False,
) -> list[MLPFit]:
    """Fit one network per target, or with ``shared`` one wider network for all targets of equal class count.

    Each is trained under two priors on the spectrum, and the fit with the lower validation loss is returned.
    """
    # Drop trailing components that the row count cannot support; they would only cause overfitting.
    depth = choose_default_depth(len(z), len(variance))
    component_count = min(2 * depth, len(variance), max(depth, _MAX_EXTENDED_DEPTH))
    scales, z, z_val = (
        [scale[:component_count] for scale in _compute_input_scales(variance, depth)],
        z[:, :component_count],
        z_val[:, :component_count],
    )
    stride = -(-len(z_val) // _MAX_VALIDATION_ROWS)
    z_val, val_targets = z_val[::stride], [target[::stride] for target in val_targets]
    best: dict[int, MLPFit] = {}
    for group in group_by_class_count(targets):
        jobs = [(members, scale) for members in ([group] if shared else [[i] for i in group]) for scale in scales]
        for offset in range(0, len(jobs), _NETWORKS_PER_BATCH):
            batch = jobs[offset : offset + _NETWORKS_PER_BATCH]
            train, val = (
                _NetworkTargets([[source[i] for i in members] for members, _ in batch])
                for source in (targets, val_targets)
            )
            networks = _NetworkStack(
                torch.stack([scale for _, scale in batch]), train, SHARED_HIDDEN_WIDTH if shared else HIDDEN_WIDTH, seed
            )
            for (members, _), fit in zip(batch, networks.train(z, train, z_val, val), strict=True):
                first = torch.cat([pad(fit.first[:, :-1], (0, len(variance) - component_count)), fit.first[:, -1:]], 1)
                for i, second in zip(members, fit.second.chunk(len(members)), strict=True):
                    if i not in best or _get_min_loss(fit.curve) < _get_min_loss(best[i].curve):
                        best[i] = MLPFit(first, second, fit.curve)
    return [best[i] for i in range(len(targets))]


def _compute_input_scales(variance: Tensor, depth: int) -> list[Tensor]:
    """Return per-component input scales for two priors: whitened, and proportional to ``variance``.

    Whitening exposes features in low-variance directions, but with few rows it adds noise to high-variance features.
    """
    flat_prior = (
        torch.ones_like(variance) if depth == len(variance) else compute_shrinkage(variance, depth // 3).square()
    )
    return [(prior / prior.mean()).sqrt() for prior in (flat_prior, variance)]


def _get_min_loss(curve: LossCurve) -> float:
    return min((loss for _, _, loss in curve), default=float("inf"))


class _NetworkTargets:
    """Each network's targets, with rows first so that a minibatch is one gather."""

    def __init__(self, targets: list[list[Target]]) -> None:
        self.first_target = targets[0][0]
        self.encoded = torch.stack([torch.stack([t.encoded for t in members], 1) for members in targets], 1)
        self.weights = torch.stack([torch.stack([t.weights for t in members], 1) for members in targets], 1)

    def compute_loss_and_gradient(
        self, logits: Tensor, rows: Tensor | slice, networks: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each network's mean loss and its gradient in the ``[networks, members × outputs, rows]`` logits."""
        encoded = self.encoded[rows][:, networks].permute(1, 2, 3, 0).contiguous()
        weights = self.weights[rows][:, networks].permute(1, 2, 0)[:, :, None].contiguous()
        weights = weights * (len(self.weights) / (logits.shape[-1] * encoded.shape[1]))
        losses, errors = self.first_target.compute_losses_and_gradient(logits.view_as(encoded), encoded)
        return (losses * weights).sum((1, 2, 3)), (errors * weights).flatten(1, 2)


class _NetworkStack:
    """A batch of one-hidden-layer networks. Gradients are computed without autograd, which halves the step time."""

    def __init__(self, scales: Tensor, labels: _NetworkTargets, hidden: int, seed: int) -> None:
        count, rank = scales.shape
        self.random = Random(seed, scales.device)
        self.active = torch.arange(count, device=scales.device)
        self.scales = pad(scales, (0, 1), value=1)[:, None]
        self.first = self.random.normal(hidden, rank + 1).repeat(count, 1, 1) * 0.3 / rank**0.5
        self.first[..., -1] = 0.3 * self.random.normal(hidden)
        outputs = labels.encoded.shape[2] * labels.encoded.shape[3]
        self.second = self.random.normal(outputs, hidden + 1).repeat(count, 1, 1) * 0.7 / hidden**0.5
        self.rates = (min(0.03, 0.12 / rank**0.5), 0.14 / hidden**0.5)
        self.moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in (self.first, self.second)]

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = apply_linear((self.first * self.scales).flatten(0, 1), x).unflatten(0, self.first.shape[:2]).relu_()
        return hidden, torch.baddbmm(self.second[..., -1:], self.second[..., :-1], hidden)

    def train_step(self, x: Tensor, labels: _NetworkTargets, rows: Tensor, step_number: int) -> None:
        x = x[rows]
        hidden, logits = self.forward(x)
        errors = labels.compute_loss_and_gradient(logits, rows, self.active)[1]
        hidden_errors = (self.second[..., :-1].mT @ errors).mul_(hidden.sign())
        gradients = (
            apply_linear(hidden_errors.flatten(0, 1), x.T).view_as(self.first).mul_(self.scales),
            torch.cat([errors @ hidden.mT, errors.sum(-1, keepdim=True)], -1),
        )
        for value, gradient, (mean, square), rate in zip(
            (self.first, self.second), gradients, self.moments, self.rates, strict=True
        ):
            mean.lerp_(gradient, 0.1)
            square.lerp_(gradient.square_().add_(1e-20), 0.01)
            size = rate * (1 - 0.99**step_number) ** 0.5 / (1 - 0.9**step_number)
            value.mul_(1 - 0.1 * rate).addcdiv_(mean, square.sqrt(), value=-size)

    def retain_networks(self, active_indices: list[int]) -> None:
        self.first, self.second = self.first[active_indices], self.second[active_indices]
        self.scales, self.active = self.scales[active_indices], self.active[active_indices]
        self.moments = [(mean[active_indices], square[active_indices]) for mean, square in self.moments]

    def train(self, z: Tensor, labels: _NetworkTargets, z_val: Tensor, val: _NetworkTargets) -> list[MLPFit]:
        x, x_val = (pad(rows, (0, 1), value=1) for rows in (z, z_val))
        monitored_rows = self.random.permutation(len(x))[: 2 * _BATCH_SIZE]
        curves: list[LossCurve] = [[] for _ in self.active]
        best: dict[int, MLPFit] = {}
        last_improvement = [0] * len(curves)
        step = 0
        for check in range(_MAX_CHECKS):
            # Validate more often at the start: with few rows and many units, the best step is an early one.
            for draw in self.random.uniform(min(4 * (check + 1), _STEPS_PER_CHECK), _BATCH_SIZE):
                step += 1
                self.train_step(x, labels, (draw * len(x)).long().clamp_max_(len(x) - 1), step)
            train_losses = labels.compute_loss_and_gradient(
                self.forward(x[monitored_rows])[1], monitored_rows, self.active
            )[0].tolist()
            val_losses = val.compute_loss_and_gradient(self.forward(x_val)[1], slice(None), self.active)[0].tolist()
            active_indices = []
            for batch_index, i in enumerate(self.active.tolist()):
                min_loss = _get_min_loss(curves[i])
                curves[i].append((step, train_losses[batch_index], val_losses[batch_index]))
                if i not in best or val_losses[batch_index] < min_loss:
                    best[i] = MLPFit(
                        self.first[batch_index] * self.scales[batch_index], self.second[batch_index].clone(), curves[i]
                    )
                if val_losses[batch_index] < min_loss - 2e-3:
                    last_improvement[i] = check
                if check < 7 or check - last_improvement[i] < _MAX_STALLED_CHECKS:
                    active_indices.append(batch_index)
            if not active_indices:
                break
            if len(active_indices) < len(self.active):
                self.retain_networks(active_indices)
        return [best[i] for i in range(len(curves))]
