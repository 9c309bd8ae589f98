"""Resumable training of the GPT on newly generated random games."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import nn

from shapeprobe import InputError
from shapeprobe.studies.othello.checkpoint import save_gpt
from shapeprobe.studies.othello.engine import generate_random_games
from shapeprobe.studies.othello.gpt import GPTConfig, build_gpt
from shapeprobe.studies.othello.objective import TrainingObjective
from shapeprobe.studies.othello.soap import SoapOptimizer
from shapeprobe.studies.othello.symmetry import tie_gpt, untie_weights
from shapeprobe.toolkit import atomic, check_file, pick_device, progress

_STEPS_PER_SAVE = 100
_SOAP_RATE, _ADAM_RATE = 7e-3, 4e-3
_EMBEDDING_SCALE = 0.3


@dataclass(frozen=True)
class TrainingConfig:
    size: GPTConfig
    steps: int
    batch: int
    extra_heads: bool = True


_BUNDLED_CONFIG = TrainingConfig(GPTConfig(layers=7, width=256, heads=8, hidden=512), steps=26_000, batch=32)
PRESETS = {
    "cpu": _BUNDLED_CONFIG,
    "plain": replace(_BUNDLED_CONFIG, extra_heads=False),
    "gpu": TrainingConfig(GPTConfig(layers=8, width=512, heads=8, hidden=2048), steps=40_000, batch=512),
}


def train_gpt(
    config: TrainingConfig, out: Path, *, seed: int = 0, device: str | None = None, show: bool = False
) -> Path:
    """Train and write ``out/othello-gpt.safetensors``. Repeating an interrupted call resumes it."""
    torch_device, model = pick_device(device), build_gpt(config.size, seed)
    for embedding in (model.embedding, model.position):
        embedding.weight.data *= _EMBEDDING_SCALE
    tie_gpt(model)
    objective = TrainingObjective(model, config.extra_heads).to(torch_device)
    weights = list(objective.parameters())
    optimisers = {
        "soap": SoapOptimizer([w for w in weights if w.ndim == 2], weight_decay=0.03),
        "adam": torch.optim.AdamW([w for w in weights if w.ndim < 2], betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    }
    stateful: dict[str, nn.Module | torch.optim.Optimizer] = {"objective": objective, **optimisers}
    settings, state_file, completed_steps = asdict(config) | {"seed": seed}, out / "training-state.pt", 0
    check_file(out / "othello-gpt.safetensors")
    if check_file(state_file).exists():
        state = torch.load(state_file, map_location=torch_device, weights_only=True)
        if {"extra_heads": True} | state["settings"] != settings:
            raise InputError(
                f"the settings {settings} differ from {state['settings']} in the checkpoint at {state_file};"
                " choose another output directory"
            )
        completed_steps = state["step"]
        for name, part in stateful.items():
            part.load_state_dict(state[name])

    with progress("Training", config.steps - completed_steps, show=show) as advance:
        for start in range(completed_steps, config.steps, _STEPS_PER_SAVE):
            stop = min(start + _STEPS_PER_SAVE, config.steps)
            # A two-part seed keeps the training games disjoint from those that a study generates.
            games = generate_random_games(config.batch * (stop - start), [seed, start + 1])
            for step in range(start, stop):
                remaining_fraction = 1 - step / config.steps
                objective(
                    games[step - start :: stop - start], early_weight=max(0.0, 2 * remaining_fraction - 1)
                ).backward()
                for optimiser, rate in zip(optimisers.values(), (_SOAP_RATE, _ADAM_RATE), strict=True):
                    optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 100, 1.0, remaining_fraction / 0.7)
                    optimiser.step()
                    optimiser.zero_grad()
                advance(1)
            with atomic(state_file) as temporary_path:
                torch.save(
                    {n: part.state_dict() for n, part in stateful.items()} | {"settings": settings, "step": stop},
                    temporary_path,
                )
    untie_weights(model)
    save_gpt(model, out / "othello-gpt.safetensors", settings | {"games": config.steps * config.batch})
    return out / "othello-gpt.safetensors"
