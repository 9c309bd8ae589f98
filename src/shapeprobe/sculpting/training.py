"""Training of a head on the sum of its task loss and a shape loss."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random, seeded
from shapeprobe.core.progress import progress
from shapeprobe.runtime.loading.sculpted import SculptedHead
from shapeprobe.sculpting.intake import MAX_NARROW_WIDTH, fit_input_projection
from shapeprobe.sculpting.losses import ShapeLoss
from shapeprobe.sculpting.resuming import CheckpointStore, TrainingState
from shapeprobe.shapes import Shell
from shapeprobe.solvers.target import Target

_BATCH_SIZE, _FINAL_BATCH_SIZE = 768, 3072
_STEPS_PER_CHECKPOINT = 50
_LEARNING_RATE = 8e-3
_HASH_TURNS = 40


@dataclass(frozen=True)
class Plan:
    concept: str
    site: str
    width: int = 64
    layers: int | None = None
    steps: int = 1400
    #: Input noise as a fraction of each feature's std; by default 0.3 for an embedding and 0.03 for a table.
    noise: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        match = re.fullmatch(r"h([1-9])(?:-h(\d))?", self.site)
        if not match or (match[2] and int(match[2]) != int(match[1]) - 1):
            raise InputError(f"site must be a state from h1 to h9, or an update such as h3-h2, got {self.site!r}")
        if self.steps < 1 or self.width < 8:
            raise InputError(
                f"steps must be at least 1 and width at least 8, got steps={self.steps}, width={self.width}"
            )

    @property
    def is_update(self) -> bool:
        return "-" in self.site

    @property
    def layer(self) -> int:
        return int(self.site[1])


def list_output_names(tasks: Mapping[str, Target]) -> list[str]:
    return [
        n for name, t in tasks.items() for n in ([name] if t.output_count == 1 else [f"{name}={c}" for c in t.classes])
    ]


def build_head(
    x: Tensor, tasks: Mapping[str, Target], shaped_targets: list[Target], shape_loss: ShapeLoss, plan: Plan
) -> SculptedHead:
    names = list_output_names(tasks)
    mean, matrix = fit_input_projection(x, [*tasks.values(), *shaped_targets], plan.seed)
    input_size, feature_count = matrix.shape
    free_count = 1 + max(3, shape_loss.shape.size)
    with seeded(plan.seed):
        if not plan.is_update:
            head = SculptedHead(
                input_size, feature_count, free_count, len(names), plan.width, plan.layers or max(4, plan.layer + 2)
            )
            # Initialise many decision boundaries in the shape's plane; otherwise six arcs give no useful gradient.
            next_weights = head.get_parameter(f"linear{plan.layer + 1}.weight").detach().view(plan.width, 2, -1)
            next_weights[:, 0, : shape_loss.shape.size].normal_()
            next_weights[:, 1, : shape_loss.shape.size] = -next_weights[:, 0, : shape_loss.shape.size]
        elif plan.concept not in tasks:
            raise InputError(
                f"place='update' needs a concept with an output, but {plan.concept} is numeric and has none"
            )
        else:
            concept_outputs = [names.index(name) for name in list_output_names({plan.concept: tasks[plan.concept]})]
            radial = isinstance(shape_loss.shape, Shell)
            head = SculptedHead(
                input_size,
                feature_count,
                free_count,
                len(names),
                plan.width,
                plan.layer + 1,
                shape_loss.shape.size,
                concept_outputs,
                radial,
            )
            if radial:
                # Class 1 is the outer ring; the boundary starts between the two radii.
                torch.nn.init.constant_(head.get_parameter("reader.weight"), 2.0)
                torch.nn.init.constant_(head.get_parameter("reader.bias"), -3.4)
    head = head.to(x.device)
    head.intake.mean.copy_(mean)
    head.intake.matrix.copy_(matrix)
    hashing = matrix @ Random(plan.seed, x.device).normal(matrix.shape[1], free_count)
    head.intake.hashing.copy_(hashing * _HASH_TURNS / ((x - mean) @ hashing).std(0).clamp_min(1e-12))
    return head


def run_training(
    head: SculptedHead,
    inputs: Tensor,
    columns: Mapping[str, Target],
    tasks: list[str],
    shape_loss: ShapeLoss,
    plan: Plan,
    checkpoints: CheckpointStore,
    show_progress: bool,
) -> None:
    """Train ``head``, resuming from ``checkpoints`` to the same weights as an uninterrupted run."""
    random, x = Random(plan.seed, inputs.device), head.intake.project_inputs(inputs)
    optimiser = torch.optim.AdamW(head.parameters(), _LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    noise = (0.3 if len(head.intake.mean) > MAX_NARROW_WIDTH else 0.03) if plan.noise is None else plan.noise
    # Noise is precomputed, because sampling it would double the time of a step.
    noise_buffer = noise * random.normal(2 * _FINAL_BATCH_SIZE, x.shape[1])
    task_loss = _TaskLoss([columns[name] for name in tasks], plan.concept)
    size, completed_steps = shape_loss.shape.size, 0
    if saved := checkpoints.load():
        completed_steps = saved["steps"]
        head.load_state_dict(saved["head"])
        optimiser.load_state_dict(saved["optimiser"])
        vars(shape_loss).update({name: value.to(x.device) for name, value in saved["shaping"].items()})
        random.generator.set_state(saved["random"])

    def swap_coordinates(layer: int, state: Tensor) -> Tensor:
        """Replace the shape's coordinates by those of another row, whose concept later layers must predict.

        This trains them to read the shape, and gives no reward for a redundant encoding in the other units.
        """
        swapped = layer == plan.layer and not plan.is_update
        return torch.cat([state[:, :size].roll(1, 0), state[:, size:]], 1) if swapped else state

    with torch.enable_grad(), progress("Sculpting", plan.steps - completed_steps, show=show_progress) as advance:
        for step in range(completed_steps, plan.steps):
            # The residual leakage at the end of training is below the sampling noise of a small batch.
            batch_size = (
                _FINAL_BATCH_SIZE
                if shape_loss.hiding == "ridge" and not plan.is_update and step > 0.85 * plan.steps
                else _BATCH_SIZE
            )
            rows = (
                random.permutation(len(x))[:batch_size]
                if batch_size <= len(x) < 20 * batch_size
                else (random.uniform(batch_size) * len(x)).long().clamp_max_(len(x) - 1)
            )
            start = int(random.uniform(1) * (len(noise_buffer) - batch_size))
            # The free inputs are resampled at each step, so they cannot be memorised or correlate with a label.
            uniform = random.uniform(batch_size, head.intake.hashing.shape[1])
            guide = head.intake.compute_noise_features(uniform)
            # Every third batch has no noise: leakage that noise masks would still be decodable from real inputs.
            states, logits = head.compute_states(
                head.intake.concatenate_features(
                    x[rows] + noise_buffer[start : start + batch_size] * (step % 3 > 0), uniform
                ),
                swap_coordinates,
            )
            state = states[plan.layer]
            if plan.is_update:
                state = (state - states[-2])[:, :size]
            others = {name: column[rows] for name, column in columns.items()}
            source_rows = rows if plan.is_update else rows.roll(1)
            loss = task_loss(logits, rows, source_rows) + shape_loss(
                state, others.pop(plan.concept), others, guide[:, :size] if size < 3 else guide[:, -size:]
            )
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(
                (step + 1) / 50, (1 + math.cos(math.pi * step / plan.steps)) / 2
            )
            optimiser.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(head.parameters(), 2.0)
            optimiser.step()
            completed_steps = step + 1
            advance(1)
            if completed_steps % _STEPS_PER_CHECKPOINT == 0 or completed_steps == plan.steps:
                checkpoints.save(
                    TrainingState(
                        steps=completed_steps,
                        head=head.state_dict(),
                        optimiser=optimiser.state_dict(),
                        shaping={name: value for name, value in vars(shape_loss).items() if isinstance(value, Tensor)},
                        random=random.generator.get_state(),
                    )
                )


class _TaskLoss:
    """The sum over the outputs of the mean log loss; binary outputs are vectorised."""

    def __init__(self, targets: list[Target], concept: str) -> None:
        self.concept = concept
        targets = [replace(target, balanced=False) for target in targets]
        ends = torch.tensor([target.output_count for target in targets]).cumsum(0).tolist()
        binary = [(end - 1, target) for end, target in zip(ends, targets, strict=True) if target.binary]
        self.columns = [column for column, _ in binary]
        if binary:
            self.is_concept = torch.tensor(
                [target.name == concept for _, target in binary], device=targets[0].values.device
            )
            self.labels = torch.cat([target.encoded for _, target in binary], 1)
            self.known = torch.stack([target.known for _, target in binary], 1).float()
        self.multiclass = [
            (slice(end - t.output_count, end), t) for end, t in zip(ends, targets, strict=True) if not t.binary
        ]

    def __call__(self, logits: Tensor, rows: Tensor, source_rows: Tensor) -> Tensor:
        """Return the loss of ``logits`` for ``rows``, taking the concept's labels from ``source_rows``."""
        loss = logits.new_zeros(())
        if self.columns:
            bce = torch.nn.functional.binary_cross_entropy_with_logits
            labels, known = (
                torch.where(self.is_concept, table[source_rows], table[rows]) for table in (self.labels, self.known)
            )
            loss = bce(logits[:, self.columns], labels, known, reduction="sum") / len(rows)
        for columns, target in self.multiclass:
            batch = target[source_rows if target.name == self.concept else rows]
            loss = loss + batch.compute_losses(logits[:, columns]) @ batch.weights
        return loss
