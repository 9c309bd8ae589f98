"""Candidate directions that passed the density-minimum test, and the removal of redundant ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import apply_linear
from shapeprobe.discovery.search.density_minima import BonferroniTester, MinimumScore, quantise_coordinate
from shapeprobe.discovery.search.pursuit import solve_two_means

# Fractions of a coordinate's variance explained by one other variable, by several, and by its two-means split.
_DUPLICATE_THRESHOLD, _COMBINATION_THRESHOLD, _MIN_BIMODALITY = 0.8, 0.9, 0.75
# No 1-D projection of a ring is this bimodal.
_STRICT_MIN_BIMODALITY = 0.84
_MAX_COMBINATION_TERMS = 4
_MIN_SUBSET_OVERLAP, _BIMODALITY_MARGIN = 0.95, 0.08
_MAX_ROW_COUNT = 20_000


@dataclass(frozen=True, eq=False)
class DirectionCandidate:
    """A unit direction in whitened coordinates, with a density minimum at each of ``cuts``."""

    direction: Tensor
    cuts: list[float]
    scores: list[MinimumScore]
    #: The parent variable, if this is one side of a split that exists only within one of the parent's levels.
    within: "DirectionCandidate | None" = None

    @property
    def best_score(self) -> MinimumScore:
        return max(self.scores, key=lambda score: score.lower_bound)

    def confirm_cuts(self, tester: BonferroniTester) -> "DirectionCandidate | None":
        """Return a copy with only the cuts that are significant at the final test count, or ``None`` if none is."""
        significant = {
            cut: score for cut, score in zip(self.cuts, self.scores, strict=True) if tester.is_significant(score)
        }
        return replace(self, cuts=list(significant), scores=list(significant.values())) if significant else None

    def assign_levels(self, z: Tensor) -> Tensor:
        return quantise_coordinate(z @ self.direction, self.cuts)


def fit_levels(z: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, list[list[float]]]:
    """Fit directions in ``z`` by least squares to ``[k, rows]`` discrete ``targets``.

    Returns the unit directions, the rows' coordinates, and the cuts that preserve each level's fraction of the rows.
    """
    directions = normalize(apply_linear(targets - targets.mean(1, keepdim=True), z.T))
    coordinates, cuts = apply_linear(directions, z), []
    for values, coordinate in zip(targets.cpu().numpy(), coordinates.cpu().numpy(), strict=True):
        ordered, cumulative_counts = np.sort(coordinate), np.unique(values, return_counts=True)[1].cumsum()[:-1]
        cuts.append(((ordered[cumulative_counts - 1] + ordered[cumulative_counts]) / 2).tolist())
    return directions, coordinates, cuts


def stack_directions(candidates: Sequence[DirectionCandidate], z: Tensor) -> Tensor:
    return torch.cat([z[:0], *(candidate.direction[None] for candidate in candidates)])


def select_bimodal_directions(
    candidates: Sequence[DirectionCandidate], z: Tensor, min_bimodality: float = _MIN_BIMODALITY
) -> Tensor:
    """Return the two-level directions whose between-level variance fraction exceeds ``min_bimodality``."""
    directions = stack_directions([candidate for candidate in candidates if len(candidate.cuts) == 1], z)
    return (
        directions[solve_two_means([apply_linear(directions, z)])[0] > min_bimodality]
        if len(directions)
        else directions
    )


def compute_complement_basis(candidates: Sequence[DirectionCandidate], z: Tensor) -> Tensor:
    """Return an orthonormal basis of the complement of the strongly bimodal ``candidates``, in component order."""
    bimodal, rank = select_bimodal_directions(candidates, z, _STRICT_MIN_BIMODALITY), z.shape[1]
    projector = torch.eye(rank, device=z.device) - torch.linalg.pinv(bimodal, rtol=0.05) @ bimodal
    eigenvalues, eigenvectors = torch.linalg.eigh(projector * torch.linspace(2, 1, rank, device=z.device) @ projector)
    return eigenvectors.T[eigenvalues > 0.5].flip(0)


def remove_redundant(candidates: Sequence[DirectionCandidate], z: Tensor) -> list[DirectionCandidate]:
    """Drop duplicates and linear combinations of simpler candidates, which also have density minima.

    A class of a categorical variable is a linear combination of the other classes, but is retained: it is equally
    bimodal, and its minority side is not a union of theirs.
    """
    if not candidates:
        return []
    z, directions = z[:_MAX_ROW_COUNT], stack_directions(candidates, z)
    coordinates = apply_linear(directions, z)
    bimodality, cuts = solve_two_means([coordinates])
    thresholds = [c.cuts[0] if len(c.cuts) == 1 else float(cut) for c, cut in zip(candidates, cuts, strict=True)]
    above = coordinates > z.new_tensor(thresholds)[:, None]
    minority = (above ^ (above.float().mean(1, keepdim=True) > 0.5)).float()
    is_part, is_binary = z.new_tensor([(bool(c.within), len(c.cuts) == 1) for c in candidates]).T
    is_class = _find_atomic_sets(minority, (bimodality + is_part) * is_binary > _MIN_BIMODALITY).cpu()
    # Noise in a direction can mask redundancy, so also compare the least-squares directions of the minority sides.
    refitted = normalize(apply_linear(minority - minority.mean(1, keepdim=True), z.T))
    cosine_matrices = [(matrix @ matrix.T).cpu().double() for matrix in (directions, refitted)]
    adjusted_bimodality, selected = (bimodality - is_part / 2).tolist(), list[int]()
    simplicity = (
        torch.tensor([s + c.best_score.lower_bound / 2 for s, c in zip(adjusted_bimodality, candidates, strict=True)])
        + is_class
    )
    is_duplicate = torch.stack(cosine_matrices).square().gt(_DUPLICATE_THRESHOLD).any(0)
    is_oblique = _find_oblique_duplicates(candidates, is_duplicate)
    for index in simplicity.argsort(descending=True).tolist():
        simpler = selected
        if is_class[index]:
            simpler = (
                []
                if candidates[index].within
                else [k for k in selected if adjusted_bimodality[k] > adjusted_bimodality[index] + _BIMODALITY_MARGIN]
            )
        is_redundant = is_oblique[index] or is_duplicate[index, selected].any()
        if not is_redundant and all(
            max(compute_explained_fractions(matrix, [index], simpler, _MAX_COMBINATION_TERMS), default=0)
            < _COMBINATION_THRESHOLD
            for matrix in cosine_matrices
        ):
            selected.append(index)
    return [candidates[index] for index in selected]


def _find_oblique_duplicates(candidates: Sequence[DirectionCandidate], is_duplicate: Tensor) -> Tensor:
    """Mark each candidate that has a duplicate with more cuts, all of significantly higher clarity than its own.

    An oblique projection of three or more levels merges some of them. It then has fewer cuts, and would otherwise
    displace the true direction as the simpler variable. ``is_duplicate`` is ``[candidates, candidates]``.
    """
    cut_counts, clarities, lower_bounds = torch.tensor(
        [(len(c.cuts), c.best_score.clarity, min(score.lower_bound for score in c.scores)) for c in candidates]
    ).T
    return (is_duplicate & (cut_counts > cut_counts[:, None]) & (lower_bounds > clarities[:, None])).any(1)


def _find_atomic_sets(row_sets: Tensor, is_bimodal: Tensor) -> Tensor:
    """Return a mask of the bimodal ``[k, rows]`` ``row_sets`` that are not unions of smaller sets."""
    sizes = row_sets.sum(1)
    is_subset = (
        (apply_linear(row_sets, row_sets) > _MIN_SUBSET_OVERLAP * sizes) & (sizes < 0.8 * sizes[:, None]) & is_bimodal
    )
    return is_bimodal & (
        (apply_linear(is_subset.float(), row_sets.T).clamp_max(1) * row_sets).sum(1) <= _MIN_SUBSET_OVERLAP**2 * sizes
    )


def compute_explained_fractions(
    cosines: Tensor, targets: list[int], predictors: list[int], max_terms: int
) -> list[float]:
    """Return the fractions of the orthogonal ``targets`` explained by 1, 2, … ``predictors``, by forward selection."""
    residual = cosines[targets + predictors][:, targets + predictors]
    count = len(targets)
    fractions = list[float]()
    for _ in range(min(max_terms, len(predictors))):
        best = count + int(
            (residual[:count, count:].square().sum(0) / residual.diagonal()[count:].clamp_min(1e-3)).argmax()
        )
        residual = residual - residual[:, best, None] * residual[best] / residual[best, best].clamp_min(1e-3)
        fractions.append(1 - float(residual.diagonal()[:count].mean()))
    return fractions
