"""Matching the columns of a model's output to the concepts that they express."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import solve_assignment
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.outputs import ColumnOutput, ConceptOutput, get_label_names, is_exclusive
from shapeprobe.solvers.scores import compute_auroc
from shapeprobe.solvers.target import Target

_MIN_MATCH_SCORE = 0.75
# A column with this AUROC expresses the concept, even if its thresholded prediction is constant.
_MIN_MATCH_AUROC = 0.9
_MAX_CANDIDATE_COLUMNS = 256


def match_outputs(
    values: Tensor, targets: Mapping[str, Target], order: Sequence[str], model: Model
) -> dict[str, ColumnOutput]:
    """Match each target to columns of ``values``: by name, by position in ``order``, or by label agreement.

    An incorrectly loaded head is still matched by position, so that its low accuracy is reported.
    """
    if names := model.output_names:
        expected_names = {
            n: [n] if t.output_count == 1 else [f"{n}={c}" for c in t.classes] for n, t in targets.items()
        }
        return {
            name: ColumnOutput(tuple(map(names.index, columns)), numeric=targets[name].numeric)
            for name, columns in expected_names.items()
            if set(columns) <= set(names)
        }
    width, exclusive = values.shape[1], is_exclusive(model)
    is_probability = bool(values.min() >= 0 and values.max() <= 1)
    template = ColumnOutput((), exclusive, is_probability)
    labels = [name.casefold() for name in get_label_names(model)]
    for name, target in targets.items():
        if exclusive and target.classes and {class_name.casefold() for class_name in target.classes} <= set(labels):
            return {
                name: replace(
                    template, columns=tuple(labels.index(class_name.casefold()) for class_name in target.classes)
                )
            }
    softmax_matches = {
        name: _match_softmax_columns(values, target, template, 0)
        for name, target in targets.items()
        if len(target.classes) == width
    }
    best = max(softmax_matches, key=lambda name: softmax_matches[name][1], default=None)
    is_multi_label = width == 2 and not exclusive and not _are_anticorrelated(values)
    if best and (len(targets) == 1 or (softmax_matches[best][1] >= _MIN_MATCH_SCORE and not is_multi_label)):
        return {best: softmax_matches[best][0]}
    matches: dict[str, ColumnOutput] = {}
    # Match multiclass, then binary, then numeric targets, each among the columns that are still unassigned.
    for has_type in (lambda t: t.output_count > 1, lambda t: t.binary, lambda t: t.numeric and not exclusive):
        unassigned = sorted(
            set(range(min(width, _MAX_CANDIDATE_COLUMNS))).difference(*(output.columns for output in matches.values()))
        )
        for name, target in targets.items():
            if has_type(target):
                position = order.index(name) if name in order and len(order) == width else None
                if output := _select_best_output(values, target, template, unassigned, position):
                    matches[name] = output
    is_only_concept = best and sum(not target.numeric for target in targets.values()) == 1 and not matches
    return {best: softmax_matches[best][0]} if best and is_only_concept else matches


def _select_best_output(
    values: Tensor, target: Target, template: ColumnOutput, unassigned: list[int], position: int | None
) -> ColumnOutput | None:
    if target.output_count > 1:
        starts = [first for first in unassigned if set(range(first, first + target.output_count)) <= set(unassigned)]
        scored = {first: _match_softmax_columns(values, target, template, first) for first in starts}
    else:
        outputs = {column: replace(template, columns=(column,), numeric=target.numeric) for column in unassigned}
        scored = {column: (output, _score_agreement(output, values, target)) for column, output in outputs.items()}
    output, score = max(scored.values(), key=lambda entry: entry[1], default=(None, 0.0))
    if (
        target.output_count == 1
        and position in scored
        and (score < _MIN_MATCH_SCORE or score < scored[position][1] + 0.1)
    ):
        return scored[position][0]
    return output if score >= _MIN_MATCH_SCORE else None


def _score_agreement(output: ConceptOutput, values: Tensor, target: Target) -> float:
    logits = output.compute_logits(values, torch.arange(len(values)))
    if target.numeric:
        return compute_accuracy(logits, target)
    auroc = compute_auroc(logits, target) or 0
    return max(
        target.score(logits), _MIN_MATCH_SCORE + (auroc - _MIN_MATCH_AUROC) / 10 if auroc >= _MIN_MATCH_AUROC else 0
    )


def compute_accuracy(logits: Tensor, target: Target) -> float:
    """Return the accuracy, or for a numeric target the squared correlation, which does not depend on units."""
    check_output_width(logits, target)
    if target.numeric:
        return float(
            torch.corrcoef(torch.stack([logits[:, 0], target.values])[:, target.known])[0, 1].nan_to_num() ** 2
        )
    return replace(target, balanced=False).score(logits)


def check_output_width(logits: Tensor, target: Target) -> None:
    if logits.shape[1] != target.output_count:
        expected = "one number" if target.numeric else f"a logit for each of its {len(target.classes)} classes"
        raise InputError(f"the output for {target.name} has width {logits.shape[1]}; expected {expected}")


def _are_anticorrelated(values: Tensor) -> bool:
    return bool(torch.corrcoef(values.T)[0, 1] < -0.7)


def _match_softmax_columns(
    values: Tensor, target: Target, template: ColumnOutput, first: int
) -> tuple[ColumnOutput, float]:
    """Assign each column from ``first`` on to the class in which it most exceeds its mean, and score the result."""
    scores = values[:, first : first + len(target.classes)]
    scores = scores.clamp_min(1e-7).log() if template.probabilities else scores
    predictions = torch.nn.functional.one_hot((scores - target.weights @ scores).argmax(1), scores.shape[1]).float()
    output = replace(
        template, columns=tuple((first + solve_assignment(target.compute_class_means(predictions))).tolist())
    )
    return output, _score_agreement(output, values, target)


def link_sibling_outputs(outputs: Mapping[str, ConceptOutput]) -> dict[str, ConceptOutput]:
    """Set ``other_concepts`` on each column output, so that side effects are measured per concept."""
    columns = tuple(output for output in outputs.values() if isinstance(output, ColumnOutput))
    return {
        name: replace(output, other_concepts=columns) if isinstance(output, ColumnOutput) else output
        for name, output in outputs.items()
    }
