"""Distinguish a shape from two Gaussian classes of unequal variance, which also favour a curved boundary."""

from shapeprobe.shapes import FittedShape
from shapeprobe.shapes.problem import Problem

_DRAW_COUNT = 1000
_MAX_ROW_COUNT = 500


def compute_gaussian_gap(fitted: FittedShape, problem: Problem) -> float:
    """Return the validation accuracy of ``fitted`` minus its accuracy on moment-matched Gaussian classes.

    In a true shape each class is absent from the other's region, so the gap is large.
    """
    target, random = problem.val_target, problem.create_random()
    coordinates, simulated = fitted.coordinates(problem.sample.val.x), 0.0
    for k in (0, 1):
        rows = coordinates[target.known & (target.values == k)][:_MAX_ROW_COUNT]
        if len(rows) < 2:
            return 1.0
        samples = rows.mean(0) + random.normal(_DRAW_COUNT, len(rows)) @ (rows - rows.mean(0)) / len(rows) ** 0.5
        simulated += (
            float((target.predict_values(fitted.shape.logits(samples, fitted.params, target)) == k).float().mean()) / 2
        )
    return target.score(fitted.shape.logits(coordinates, fitted.params, target)) - simulated
