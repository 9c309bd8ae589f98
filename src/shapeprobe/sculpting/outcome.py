"""Evaluation of whether the blind audit of a sculpted network finds the requested shape."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from shapeprobe.core.files import PathLike
from shapeprobe.probing.report.findings import Findings
from shapeprobe.probing.results.summary import SculptOutcome, Summary
from shapeprobe.probing.scan import scan
from shapeprobe.reporting import terminal
from shapeprobe.runtime.loading.sculpted import SculptedHead
from shapeprobe.sculpting.linear_leakage import MAX_POOLED_DEVIATION, MAX_SLICE_DEVIATION, measure_linear_leakage
from shapeprobe.sculpting.losses import ShapeLoss
from shapeprobe.sculpting.periodic_shapes import Coil
from shapeprobe.sculpting.training import Plan
from shapeprobe.shapes import Arcs, Shape, Shell, Sphere
from shapeprobe.solvers.scores import find_best_threshold
from shapeprobe.solvers.target import Target

# The maximum accuracy loss of an output, relative to a linear probe on the network's input.
_MAX_ACCURACY_LOSS = 0.05


@dataclass(frozen=True, eq=False)
class Sculpture:
    folder: Path
    findings: Findings
    outcome: SculptOutcome

    @property
    def summary(self) -> Summary:
        return self.findings.summary

    @property
    def achieved(self) -> bool:
        return self.outcome.achieved

    def with_command(self, command: str) -> "Sculpture":
        return replace(self, findings=self.findings.with_command(command))

    def without_examples(self) -> "Sculpture":
        return replace(self, findings=self.findings.without_examples())

    def to_json(self) -> str:
        return self.findings.to_json()

    def save(self, folder: PathLike, *, examples: bool = True) -> Path:
        return self.findings.save(folder, examples=examples)

    def show(self) -> None:
        channels = self.outcome.channels
        features = list(next(iter(channels.values())))
        terminal.print_table(
            ["channel", *features],
            ([name, *map(row.get, features)] for name, row in channels.items()),
            "Feature × channel",
        )
        self.findings.show()

    def __repr__(self) -> str:
        return self.outcome.sentence

    def _repr_html_(self) -> str:
        return self.findings._repr_html_()


def evaluate_sculpture(
    findings: Findings,
    head: SculptedHead,
    x: Tensor,
    columns: Mapping[str, Target],
    test: Tensor,
    shape_loss: ShapeLoss,
    plan: Plan,
    directory: Path,
) -> Sculpture:
    shape, target = shape_loss.shape, columns[plan.concept]
    with torch.no_grad():
        states = head.compute_states(head.intake(x))[0]
    state = (states[-1] - states[-2])[:, : shape.size] if plan.is_update else states[plan.layer]
    finding = findings.find(plan.site, plan.concept)
    verdict = finding.used_as if plan.is_update and finding.used_as else finding
    failures, details, leakage, error = [], "", None, None
    expected_shape, actual_shape, description = shape.name, verdict.shape, verdict.description
    if isinstance(shape, Coil):
        expected_shape, actual_shape = shape.kind, verdict.geometry.kind if verdict.geometry else "absent"
        description = f"lying {verdict.geometry.description}" if verdict.geometry else "having no geometry"
        if not shape.matches_geometry(verdict.geometry):
            failures.append(f"the blind audit finds it {description}")
    elif not shape.is_found_as(verdict.shape, verdict.dims, verdict.details):
        failures.append(f"the blind audit finds {description}")
    if isinstance(shape, Arcs) and not shape.can_hide:
        failures.append("a chord separates any two disjoint arcs, so this code is linear; ask for 4 or more")
    if target.binary and not shape.is_linear:
        leakage = measure_linear_leakage(state, shape.size, plan.concept, columns, shape.context, test)
        worst_slice = leakage.worst_slice
        details = (
            f" A linear probe on {'the reserved units' if plan.is_update else 'the whole state'} has AUROC"
            f" {leakage.auroc:.3f}"
        )
        details += (
            f" ({leakage.slice_auroc[worst_slice]:.3f} in the slices of {worst_slice}, the worst)"
            if worst_slice
            else ""
        )
        details += f"; the best single threshold found scores {leakage.best_threshold:.3f}."
        if not leakage.blind:
            failures.append(
                f"a linear shadow is left (AUROC must be within {MAX_POOLED_DEVIATION} of 0.5,"
                f" and {MAX_SLICE_DEVIATION} in slices)"
            )
    if isinstance(shape, Sphere):
        expected_layout = shape.layout(state, target, columns)
        degrees = torch.cosine_similarity(state[:, :3], expected_layout)[test].clamp(-1, 1).acos().rad2deg()
        error = float(degrees.median())
        details = f" Its three units place the test rows with a median error of {error:.1f}°."
    accuracies = findings.summary.model_accuracy or {}
    if degraded := [
        name
        for name, value in accuracies.items()
        if value < findings.find("input", name).plain_accuracy - _MAX_ACCURACY_LOSS
    ]:
        failures.append(f"the output {degraded[0]} has fallen to {accuracies[degraded[0]]:.3f}")
    claim = (
        f"{'the network reads' if plan.is_update else 'the blind audit finds'} {plan.concept} at {plan.site} as"
        f" {description}"
    )
    outcome = SculptOutcome(
        concept=plan.concept,
        site=plan.site,
        asked=expected_shape,
        found=actual_shape,
        blindness=leakage,
        median_error_degrees=error,
        achieved=not failures,
        sentence=(f"Not achieved: {'; '.join(failures)}." if failures else f"Achieved: {claim}.") + details,
        channels=_score_channels(findings, state if plan.is_update else None, shape, columns, test),
    )
    return Sculpture(directory, findings.with_summary(sculpt=outcome), outcome)


def _score_channels(
    findings: Findings, reserved: Tensor | None, shape: Shape, columns: Mapping[str, Target], test: Tensor
) -> dict[str, dict[str, float]]:
    """Return each feature's linear score per site and in the ``reserved`` units, and the output's accuracy."""
    table: dict[str, dict[str, float]] = {}
    for finding in (finding for finding in findings if finding.site != "logits"):
        table.setdefault(finding.site, {})[finding.concept] = finding.linear_accuracy
    if reserved is not None:
        binary = {name: target for name, target in columns.items() if target.binary}
        labels = {name: torch.where(target.known, target.values.float(), torch.nan) for name, target in binary.items()}
        split, device = test.cpu().numpy(), str(reserved.device)
        cells = scan({"reserved": reserved}, labels, split=split, device=device).cells if binary else []
        table["reserved, linear"] = {cell.concept: cell.linear_accuracy for cell in cells}
        if isinstance(shape, Shell):
            radius, table["reserved, radius"] = reserved.norm(dim=1), {}
            for name, target in binary.items():
                cut, sign = find_best_threshold(radius[~test], target[~test])
                table["reserved, radius"][name] = target[test].score(sign * (radius[test, None] - cut))
    return table | {"output": findings.summary.model_accuracy or {}}
