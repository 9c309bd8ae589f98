"""Compare readers on the same validation rows: losses, scores and paired tests."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from shapeprobe.shapes import Shape
from shapeprobe.solvers.scores import FOLD_OVERLAP_FACTOR, compute_above_chance_z, estimate_mean
from shapeprobe.solvers.target import Target


@dataclass(frozen=True, eq=False)
class ShapeCandidate:
    """One shape's loss and score on each validation row."""

    shape: Shape
    dims: int
    logits: Tensor
    losses: Tensor
    hits: Tensor
    #: Whether independent evidence confirms the shape's structure. A confirmed shape ranks as simplest at any size.
    confirmed: bool = False
    #: Returns the accuracy minus the accuracy on Gaussian classes. Evaluated lazily.
    gaussian_gap: Callable[[], float] = lambda: 1.0

    @property
    def complexity(self) -> tuple[bool, int, float, int]:
        return not self.confirmed, self.dims, *self.shape.simplicity


@dataclass(frozen=True, eq=False)
class ShapeComparison:
    """Candidates scored on the pooled validation rows of ``folds`` folds."""

    target: Target
    groups: Tensor
    candidates: list[ShapeCandidate]
    folds: int = 1

    def compute_loss(self, candidate: ShapeCandidate) -> float:
        return float(candidate.losses @ self.target.weights)

    def compute_accuracy(self, candidate: ShapeCandidate) -> float:
        return float(candidate.hits @ self.target.weights)

    def select_best(self, candidates: list[ShapeCandidate] | None = None) -> ShapeCandidate:
        return min(self.candidates if candidates is None else candidates, key=self.compute_loss)

    @property
    def linear(self) -> ShapeCandidate:
        return self.select_best([candidate for candidate in self.candidates if candidate.shape.is_linear])

    def compute_paired_z(self, better: ShapeCandidate, worse: ShapeCandidate) -> float:
        """Return the z score of the loss of ``worse`` minus the loss of ``better``."""
        return estimate_mean(worse.losses - better.losses, self.target, self.groups).z

    def compute_chance_z(self, candidate: ShapeCandidate) -> float:
        return compute_above_chance_z(candidate.logits, self.target, self.groups) / (
            FOLD_OVERLAP_FACTOR if self.folds > 1 else 1
        )

    def compute_relative_gain(self, candidate: ShapeCandidate) -> float:
        """Return the loss reduction of ``candidate`` over the linear probe, as a fraction of the best candidate's."""
        linear_loss, best_loss = self.compute_loss(self.linear), self.compute_loss(self.select_best())
        return (linear_loss - self.compute_loss(candidate)) / max(linear_loss - best_loss, 1e-9)
