"""A linear encoding that depends on a context: ``P(y | x) = Σₛ P(slice s | x) · Pₛ(y | x)``.

The slice is always predicted from the activations, never taken from its label column.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.shapes.base import Shape
from shapeprobe.shapes.contexts import (
    binarise_by_sign,
    cross_contexts,
    match_classes,
    relabel_target,
    split_by_context,
    varies_in_every_slice,
)
from shapeprobe.shapes.details import Details
from shapeprobe.shapes.fitted import FittedShape, Params
from shapeprobe.shapes.layouts import require_binary
from shapeprobe.shapes.problem import Problem
from shapeprobe.shapes.sample import WhitenedRows
from shapeprobe.solvers.linear import LinearFit
from shapeprobe.solvers.target import Target

_MAX_CANDIDATE_GATES = 4
# Above this within-slice correlation, a gate and a direction are treated as noisy estimates of the same axis.
_SAME_AXIS_CORRELATION = 0.3


class _ExpertTargets(NamedTuple):
    """The targets of one concept's expert probes. The lists are empty if the gate does not apply to the concept."""

    train: list[Target]
    val: list[Target]
    params: Params


@dataclass(frozen=True)
class Gated(Shape):
    """Gated by the columns ``by``, or else by a gate learned from the concepts ``shared_with``.

    With ``relabelled``, one probe serves every slice and the context only permutes its classes.
    """

    by: tuple[str, ...] = ()
    shared_with: tuple[str, ...] = ()
    relabelled: bool = True

    name = "gated"
    discovers_labels = True
    edit = "move along the direction and leave the gate alone"

    @classmethod
    def variants(cls, problem: Problem) -> list["Gated"]:
        ranked = problem.slicings[:_MAX_CANDIDATE_GATES]
        gates = [cls(by=s.names) for s in ranked if s.strength > max(2.5, 0.5 * ranked[0].strength)]
        gates.append(cls(shared_with=(problem.concept,)))
        if len(problem.related) > 2:
            gates.append(cls(shared_with=problem.related))
        relabel_options = [False] if problem.target.numeric else [True, False]
        return [replace(gate, relabelled=relabelled) for gate in gates for relabelled in relabel_options]

    @classmethod
    def runners_up(cls, problem: Problem) -> list["Gated"]:
        """Return single-column gates: a weak sign flip can fail screening and be misidentified as a band or shell."""
        singles = [] if problem.target.numeric else [s.names for s in problem.slicings if len(s.names) == 1]
        return [cls(by=names) for names in singles[:_MAX_CANDIDATE_GATES]]

    @property
    def context(self) -> tuple[str, ...]:
        return self.by

    def is_confirmed(self, problem: Problem, fitted: FittedShape) -> bool:
        """Whether a named gate relabels the concept along a separate axis. For a band's sides, the axes coincide."""
        if not (self.by and self.relabelled):
            return False
        rows = problem.sample.val
        coordinates, context = fitted.frame(rows.x), cross_contexts([rows.columns[name] for name in self.by])
        if coordinates.shape[1] > 2:
            return True
        within = (coordinates - context.compute_class_means(coordinates)[context.values])[context.known]
        return not abs(float(torch.corrcoef(within.T)[0, 1])) > _SAME_AXIS_CORRELATION

    @property
    def parts(self) -> int:
        """The complexity rank: named gates first, then gates shared by several concepts, then the others."""
        return len(self.by) - 3 if self.by else 0 if len(self.shared_with) > 1 else 2

    def build_context(self, rows: WhitenedRows, gate: LinearFit) -> Target:
        if self.by:
            return cross_contexts([rows.columns[name] for name in self.by])
        return binarise_by_sign("gate", gate(rows.z)[:, 0])

    def fit(self, problem: Problem) -> FittedShape | None:
        return self.fit_together([problem])[0]

    def fit_together(self, problems: Sequence[Problem]) -> list[FittedShape | None]:
        sample = problems[0].sample
        gates = [sample.get_context_probe(name) for name in self.by] or [
            sample.get_gate(self.shared_with, problems[0].depth if len(self.shared_with) == 1 else None)
        ]
        contexts = [self.build_context(rows, gates[0]) for rows in (sample.train, sample.val)]
        all_targets = [self._build_expert_targets(problem, *contexts) for problem in problems]
        train, val = (
            [t for expert_targets in all_targets for t in expert_targets.train],
            [t for expert_targets in all_targets for t in expert_targets.val],
        )
        experts = iter(sample.tune_probes(train, val, coarse=True) if train else ())
        sizes = {"gate_sizes": torch.tensor([len(gate.weights) for gate in gates], device=sample.train.z.device)}

        def build_fitted_shape(problem: Problem, expert_targets: _ExpertTargets) -> FittedShape:
            weights = torch.cat([fit.weights for fit in (*gates, *islice(experts, len(expert_targets.train)))])
            return FittedShape.of(self, problem, weights, sizes | expert_targets.params)

        return [
            build_fitted_shape(problem, expert_targets) if expert_targets.train else None
            for problem, expert_targets in zip(problems, all_targets, strict=True)
        ]

    def _build_expert_targets(self, problem: Problem, context: Target, val_context: Target) -> _ExpertTargets:
        if not varies_in_every_slice(problem.target, context):
            return _ExpertTargets([], [], {})
        parts = split_by_context(problem.target, context)
        if not self.relabelled:
            return _ExpertTargets(parts, split_by_context(problem.val_target, val_context), {})
        permutations = match_classes(problem.sample.train.z[:, : problem.sample.depth], parts)
        if (permutations == permutations[0]).all():
            return _ExpertTargets([], [], {})
        train, val = (
            relabel_target(problem.target, context, permutations),
            relabel_target(problem.val_target, val_context, permutations),
        )
        return _ExpertTargets([train], [val], {"permutations": permutations})

    def logits(self, coordinates: Tensor, params: Params, form: Target) -> Tensor:
        sizes = params["gate_sizes"].tolist()
        *gates, experts = coordinates.split([*sizes, coordinates.shape[-1] - sum(sizes)], -1)
        in_slice = _to_log_probabilities(gates[0])
        for gate in gates[1:]:
            in_slice = (in_slice[..., None] + _to_log_probabilities(gate)[..., None, :]).flatten(-2)
        if form.numeric:
            return (in_slice.exp() * experts).sum(-1, keepdim=True)
        if self.relabelled:
            per_slice = _to_log_probabilities(experts)[..., params["permutations"]]
        else:
            per_slice = _to_log_probabilities(experts.unflatten(-1, (-1, form.output_count)))
        mixed = (in_slice[..., None] + per_slice).logsumexp(-2)
        return mixed.diff(dim=-1) if form.binary else mixed

    def count_dims(self, fitted: FittedShape) -> int:
        sizes = fitted.params["gate_sizes"].tolist()
        experts = 1 if self.relabelled else math.prod(max(size, 2) for size in sizes)
        return sum(max(size - 1, 1) for size in sizes) + experts * max(fitted.form.output_count - 1, 1)

    def movable(self, fitted: FittedShape) -> Tensor:
        index = torch.arange(len(fitted.frame.offset), device=fitted.frame.offset.device)
        return (index >= fitted.params["gate_sizes"].sum()).float()

    def move(self, coordinates: Tensor, to: Tensor, fitted: FittedShape) -> Tensor:
        """Edit with the gate's logits saturated, since a row with an uncertain gate could not reach the margin."""
        movable = self.movable(fitted).bool()
        return torch.where(movable, super().move(torch.where(movable, 1, 1e3) * coordinates, to, fitted), coordinates)

    def new_columns(self, fitted: FittedShape, coordinates: Tensor, columns: Mapping[str, Target]) -> dict[str, Target]:
        context = (
            cross_contexts([columns[name] for name in self.by])
            if self.by
            else binarise_by_sign("gate", coordinates[:, 0])
        )
        new_columns = {} if self.by else {"gate": context}
        if self.relabelled:
            new_columns["relabelled"] = relabel_target(
                columns[fitted.form.name], context, fitted.params["permutations"]
            )
        return new_columns

    def details(self, fitted: FittedShape) -> Details:
        others = [name for name in self.shared_with if name != fitted.form.name]
        details = Details(
            gate="named" if self.by else "learned", true_relabelling=self.relabelled, shared_with=others or None
        )
        if not self.relabelled:
            return details
        classes, rows = fitted.form.classes, fitted.params["permutations"].tolist()
        return replace(
            details,
            permutations=[{a: classes[b] for a, b in zip(classes, row, strict=True)} for row in rows],
            equivalent=["angular: 4 alternating arcs"] if fitted.form.binary and fitted.dims == 2 else None,
        )

    def layout(self, coordinates: Tensor, target: Target, others: Mapping[str, Target]) -> Tensor:
        """Return each row's target position: the context's sign, and the sign of its XOR with ``target``."""
        require_binary(self, target)
        if len(self.by) != 1 or self.by[0] not in others or not others[self.by[0]].binary:
            raise InputError(f"an XOR needs one other binary column to gate {target.name}")
        gate = 2.0 * others[self.by[0]].values - 1
        return 1.5 * torch.stack([gate, gate * (1 - 2 * target.values)], 1)

    def phrase(self, fitted: FittedShape) -> str:
        by = " and ".join(self.by) or "a gate learned from the activations"
        if not self.relabelled:
            return f"gated: linear, but along a direction that changes with {by}"
        if fitted.form.binary:
            return f"gated: a direction whose sign flips with {by} (a true {'parity' if len(self.by) > 1 else 'XOR'})"
        return f"gated: linear once relabelled by {by}, which {_describe_permutation(fitted)}"


def _to_log_probabilities(logits: Tensor) -> Tensor:
    return torch.nn.functional.pad(logits, (int(logits.shape[-1] == 1), 0)).log_softmax(-1)


def _describe_permutation(fitted: FittedShape) -> str:
    classes, permutations = fitted.form.classes, fitted.params["permutations"]
    permuted = [name for k, name in enumerate(classes) if (permutations[:, k] != k).any()]
    unchanged = [name for name in classes if name not in permuted]
    action = f"swaps {permuted[0]} with {permuted[1]}" if len(permuted) == 2 else f"permutes {', '.join(permuted)}"
    return action + (f" and leaves {', '.join(unchanged)} alone" if unchanged else "")
