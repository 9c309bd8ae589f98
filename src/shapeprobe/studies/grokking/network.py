"""A network for addition modulo a prime, and a training schedule under which it memorises before it generalises."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn


class ModularAdder(nn.Module):
    """An MLP with one embedding for both operands. Its sites are ``operands`` (concatenated) and ``hidden``."""

    def __init__(self, modulus: int, generator: torch.Generator, width: int = 32, units: int = 128) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(modulus, width, generator=generator))
        self.input_weight = nn.Parameter(torch.randn(2 * width, units, generator=generator) / (2 * width) ** 0.5)
        self.output_weight = nn.Parameter(torch.randn(units, modulus, generator=generator) / units**0.5)
        self.operands, self.hidden = nn.Flatten(), nn.ReLU()

    def forward(self, pairs: Tensor) -> Tensor:
        return self.compute_logits(self.operands(nn.functional.embedding(pairs.long(), self.embedding)))

    def compute_logits(self, operands: Tensor) -> Tensor:
        """Return the logits of the sum, given the activations of the site ``operands``."""
        return self.hidden(operands @ self.input_weight) @ self.output_weight


def split_operand_pairs(modulus: int, generator: torch.Generator, train_fraction: float = 0.5) -> tuple[Tensor, Tensor]:
    """Return all operand pairs and a test mask. ``a + b`` and ``b + a`` are in the same split."""
    pairs = torch.cartesian_prod(torch.arange(modulus), torch.arange(modulus))
    uniform = torch.rand(modulus, modulus, generator=generator)
    return pairs, uniform[pairs.amin(1), pairs.amax(1)] > train_fraction


def train_adder(network: ModularAdder, pairs: Tensor, checkpoint_steps: Sequence[int]) -> Iterator[int]:
    """Train with full-batch AdamW and strong weight decay, yielding at each of ``checkpoint_steps``."""
    optimiser = torch.optim.AdamW(network.parameters(), 0.01, betas=(0.9, 0.98), weight_decay=1.0, fused=True)
    sums = pairs.sum(1) % len(network.embedding)
    for step in range(max(checkpoint_steps) + 1):
        if step in checkpoint_steps:
            yield step
        with torch.enable_grad():
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(pairs), sums).backward()
        optimiser.step()
