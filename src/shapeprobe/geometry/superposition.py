"""Superposition: more concepts, each with a direction, than the dimensions that those directions span."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.record import Record, record
from shapeprobe.geometry.rows import ScaledRows, centre_weighted

_MIN_CONCEPT_COUNT = 3
# Eigenvalues of the unit directions' Gram matrix below this do not count as dimensions.
_MIN_EIGENVALUE = 0.03
# The minimum ratio of a direction's squared norm to its squared error.
_MIN_SIGNAL_TO_NOISE = 20.0


@record
class Superposition(Record):
    """A set of concepts whose directions span fewer dimensions than there are concepts.

    Attributes
    ----------
    concepts : list of str
        The names of the concepts in superposition.
    dims : int
        The number of dimensions that their directions span.
    angles : list of list of float
        The pairwise angles between the directions, in degrees.

    Examples
    --------
    >>> on = acts["layer"][:, :3] > 1.3
    >>> x = on @ np.array([[1, 0], [-0.5, 0.87], [-0.5, -0.87]]) + 0.02 * acts["layer"][:, 3:5]
    >>> shared = sp.explain({"hidden": x}, dict(zip("abc", on.T))).summary.superposition["hidden"]
    >>> shared.dims, round(shared.angles[0][1], -1)
    (2, 120.0)
    """

    concepts: list[str]
    dims: int
    angles: list[list[float]]

    @property
    def sentence(self) -> str:
        """A description that includes the angle from each direction to its nearest neighbour."""
        nearest = [min(angle for j, angle in enumerate(row) if j != i) for i, row in enumerate(self.angles)]
        low, high = f"{min(nearest):.0f}°", f"{max(nearest):.0f}°"
        names = f" ({', '.join(self.concepts)})" if len(self.concepts) <= 8 else ""
        return (
            f"{len(self.concepts)} concepts{names} are in superposition in {self.dims}"
            f" dimension{'s' * (self.dims > 1)}; each direction is"
            f" {low if low == high else f'{low} to {high}'} from its nearest."
        )


def find_superposition(rows: ScaledRows, columns: Mapping[str, Tensor]) -> Superposition | None:
    """Detect superposition among numeric or binary ``columns``, which have NaN for a missing label.

    Each direction is a multiple-regression coefficient, so correlation between labels does not create overlap. The span
    is also measured after whitening, so that one high-variance unit does not make all directions parallel.
    """
    if not _MIN_CONCEPT_COUNT <= len(columns) <= len(rows.fit.x) // 10:
        return None
    labels = torch.stack(list(columns.values()), 1)[rows.fit.label_indices.cpu()].to(rows.fit.x)
    weights = rows.fit.weights
    labels = normalize(centre_weighted((labels - labels.nanmean(0)).nan_to_num(0), weights), dim=0)
    inverse = torch.linalg.inv((labels.T @ labels).double() + 1e-6 * torch.eye(len(columns)).to(labels).double())
    overlap = (labels.T * weights.sqrt()) @ rows.fit.x
    directions = inverse.to(labels) @ overlap
    mean = weights @ rows.fit.x / weights.sum()
    total = torch.linalg.vector_norm(rows.fit.x, dim=1).square() @ weights - weights.sum() * mean.square().sum()
    errors = (total - (directions * overlap).sum()).clamp_min(0) / (len(labels) - len(columns)) * inverse.diagonal()
    # A label that other labels determine has no identifiable direction.
    selected = (directions.square().sum(1) > _MIN_SIGNAL_TO_NOISE * errors + 1e-6 * total) & (inverse.diagonal() < 20)
    if (
        selected.sum() < _MIN_CONCEPT_COUNT
        or _measure_span(directions[selected] @ directions[selected].T)[0] == selected.sum()
    ):
        return None
    whitened, influence = normalize(centre_weighted(rows.scores, weights), dim=0), labels @ inverse.to(labels)
    slopes = influence.T @ whitened
    # Whitening amplifies the directions' errors, so subtract their contribution to the inner products.
    squared_errors = (whitened - labels @ slopes).square().sum(1, keepdim=True)
    dims, involved = _measure_span(
        (slopes @ slopes.T - influence.T @ (influence * squared_errors))[selected][:, selected]
    )
    if involved.sum() < _MIN_CONCEPT_COUNT:
        return None
    chosen = selected.nonzero()[:, 0][involved]
    unit_vectors = normalize(directions[chosen] * rows.scale).double()
    angles = (unit_vectors @ unit_vectors.T).clamp(-1, 1).acos().rad2deg().fill_diagonal_(0)
    names = list(columns)
    concepts = [names[i] for i in chosen.tolist()]
    return Superposition(concepts=concepts, dims=dims - int((~involved).sum()), angles=angles.tolist())


def _measure_span(inner: Tensor) -> tuple[int, Tensor]:
    """Return the rank of the Gram matrix ``inner``, and a mask of the directions in the span of the others."""
    scales = inner.diagonal().double().clamp_min(1e-30).rsqrt()
    eigenvalues, eigenvectors = torch.linalg.eigh(inner * scales * scales[:, None])
    is_null = eigenvalues < _MIN_EIGENVALUE
    return int((~is_null).sum()), eigenvectors[:, is_null].square().sum(1) > 0.02
