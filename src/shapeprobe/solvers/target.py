"""Label columns as tensors. Each target type defines its loss, its score and the values that an edit can write."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, one_hot, softplus

from shapeprobe.core.errors import InputError
from shapeprobe.solvers.thresholds import find_class_index


@dataclass(frozen=True, eq=False)
class Target:
    """A label column: class indices, or standardised numbers if ``classes`` is empty.

    The constructor returns the matching subclass: ``BinaryTarget``, ``CategoricalTarget`` or ``NumericTarget``. Logits
    are ``[..., rows, outputs]``: one output for two classes or for a number, and otherwise one per class.
    """

    name: str
    values: Tensor
    known: Tensor
    classes: tuple[str, ...] = ()
    centre: float = 0.0
    scale: float = 1.0
    balanced: bool = True
    #: An additional weight for each class.
    emphasis: tuple[float, ...] = ()
    #: If set, ``values`` are the standardised ``asinh(number / log_unit)``.
    log_unit: float | None = None
    #: If set, ``values`` are the standardised logits of each number's relative position between these bounds.
    logit_bounds: tuple[float, float] | None = None
    #: If these rows are a minibatch: the sorted distinct values of the full column.
    levels: Tensor | None = None
    #: An additional weight for each row.
    row_weights: Tensor | None = None

    numeric: ClassVar[bool] = False
    binary: ClassVar[bool] = False
    metric: ClassVar[str] = "balanced_accuracy"

    def __new__(
        cls, name: str = "", values: Any = None, known: Any = None, classes: Any = (), *_: Any, **__: Any
    ) -> Any:
        subclass = NumericTarget if not classes else BinaryTarget if len(classes) == 2 else CategoricalTarget
        return object.__new__(subclass if cls is Target else cls)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Tensor | slice) -> Self:
        row_weights = None if self.row_weights is None else self.row_weights[rows]
        return replace(self, values=self.values[rows], known=self.known[rows], row_weights=row_weights)

    def mask_labels(self, mask: Tensor) -> Self:
        """Return a copy in which rows where ``mask`` is false are unlabelled."""
        return replace(self, known=self.known & mask)

    @classmethod
    def concatenate(cls, parts: "list[Target]") -> "Target":
        """Concatenate the rows of ``parts``, which must belong to the same column."""
        values, known = torch.cat([part.values for part in parts]), torch.cat([part.known for part in parts])
        row_weights = [part.row_weights for part in parts if part.row_weights is not None]
        return replace(
            parts[0], values=values, known=known, row_weights=torch.cat(row_weights) if row_weights else None
        )

    def to_categorical(self) -> "Target":
        """Return this target if it has classes, or else a binary target thresholded at the mean."""
        return self

    @property
    def output_count(self) -> int:
        return 1

    @property
    def baseline(self) -> float:
        """The score of a reader that ignores the activations."""
        return 1 / len(self.classes)

    @property
    def chance(self) -> float:
        """The baseline score on these rows, counting only the classes that occur in them."""
        return 1 / max(int((self.class_counts > 0).sum()), 1)

    @cached_property
    def class_counts(self) -> Tensor:
        return torch.bincount(self.values[self.known], minlength=len(self.classes))

    @cached_property
    def weights(self) -> Tensor:
        """Row weights that sum to 1: zero for unlabelled rows, and with equal class totals if ``balanced``."""
        weights = self.known.float()
        if self.balanced and self.classes:
            weights = weights / self.class_counts.clamp_min(1)[self.values]
        if self.row_weights is not None:
            weights = weights * self.row_weights
        if self.emphasis:
            weights = weights * weights.new_tensor(self.emphasis)[self.values]
        return weights / weights.sum().clamp_min(1e-30)

    @cached_property
    def encoded(self) -> Tensor:
        """The labels as ``[rows, outputs]`` floats, one-hot encoded if there are more than two classes."""
        return (
            self.values.float()[:, None] if self.output_count == 1 else one_hot(self.values, self.output_count).float()
        )

    @cached_property
    def centred(self) -> Tensor:
        return self.encoded - self.weights @ self.encoded

    def compute_class_means(self, x: Tensor) -> Tensor:
        """Return the ``[classes, width]`` means of ``x``; zero for a class with no rows."""
        members = one_hot(self.values, len(self.classes)).T * self.known
        return members.to(x.dtype) @ x / self.class_counts.clamp_min(1)[:, None]

    def compute_expectation(self, logits: Tensor) -> Tensor:
        """Return the expectation of ``encoded`` under ``logits``: class probabilities or the predicted number."""
        raise NotImplementedError

    def predict_values(self, logits: Tensor) -> Tensor:
        """Convert ``logits`` to predictions of ``values``: class indices or standardised numbers."""
        raise NotImplementedError

    def compute_losses(self, logits: Tensor, floor: Tensor | None = None) -> Tensor:
        """Return the squared error or log loss of each row. ``floor`` is the assumed fraction of random labels."""
        raise NotImplementedError

    def compute_losses_and_gradient(self, logits: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ``[..., 1, rows]`` losses and their gradient with respect to ``[..., outputs, rows]`` logits."""
        raise NotImplementedError

    def compute_margins(self, logits: Tensor, to: Tensor) -> Tensor:
        """Return each row's log-odds of the class ``to``; for a numeric target, its predicted value."""
        raise NotImplementedError

    def compute_calibrated_losses(self, logits: Tensor) -> Tensor:
        """Return per-row losses at the best temperature and label-noise floor.

        Readers are compared on these, so that differences in calibration do not affect their ranking.
        """
        temperatures = 2 ** torch.arange(-5, 2.6, 0.5, device=logits.device)
        min_floor = 1 / (2 + int(self.known.sum()))
        floors = torch.tensor([0, 0.004, 0.012, 0.03, 0.06, 0.1, 0.2, 0.3, 0.45], device=logits.device) + min_floor
        losses = self.compute_losses(logits * temperatures[:, None, None], floors[:, None, None]).flatten(0, 1)
        return losses[(losses @ self.weights).argmin()]

    def score_rows(self, logits: Tensor) -> Tensor:
        """Return per-row scores whose weighted mean is the balanced accuracy, or R² for a numeric target."""
        return (self.predict_values(logits) == self.values).float()

    def score(self, logits: Tensor) -> float:
        return float(self.score_rows(logits) @ self.weights)

    def compute_influence(self, values: Tensor) -> Tensor:
        """Return each row's contribution to the sampling error of the weighted mean of ``values``."""
        values = values.double()
        sums = values.new_zeros(len(self.classes)).index_add_(0, self.values, values * self.known)
        return self.weights.double() * (values - (sums / self.class_counts.clamp_min(1))[self.values])

    def to_original_units(self, values: Tensor) -> Tensor:
        """Undo the standardisation of ``values``. Class indices are unchanged."""
        return values

    def encode_values(self, to: Any, device: torch.device) -> Tensor:
        """Convert ``to`` to the encoding of ``values``: from class names, or from a tensor of class indices."""
        if isinstance(to, Tensor):
            if to.numel() and not 0 <= to.min() <= to.max() < len(self.classes):
                raise InputError(
                    f"class indices of {self.name} must be in [0, {len(self.classes)}), not {to.min()} to {to.max()}"
                )
            return to.to(device).long()
        names = np.asarray(to, object)
        indices = [self._find_class_index(name) for name in names.flat]
        return torch.tensor(indices, dtype=torch.long, device=device).view(names.shape)

    def _find_class_index(self, name: Any) -> int:
        is_integer = not isinstance(name, str) and name == int(name)
        for candidate in (str(name), *([str(int(name))] if is_integer else [])):
            if candidate in self.classes:
                return self.classes.index(candidate)
        # If no class name is numeric, an integer is unambiguously a class index.
        if is_integer and 0 <= name < len(self.classes) and not any(c.lstrip("-")[:1].isdigit() for c in self.classes):
            return int(name)
        return find_class_index(self.classes, name, self.name)

    def flip_values(self, values: Tensor) -> Tensor:
        raise InputError(f"{self.name} is not binary, so the value to write must be passed as to=")


class BinaryTarget(Target):
    """Two classes, predicted by the sign of one logit."""

    binary = True

    def compute_expectation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def predict_values(self, logits: Tensor) -> Tensor:
        return (logits[..., 0] > 0).long()

    def compute_losses(self, logits: Tensor, floor: Tensor | None = None) -> Tensor:
        logits = logits[..., 0] * (2 * self.encoded[:, 0] - 1)
        return -logsigmoid(logits) if floor is None else -(logits.sigmoid() * (1 - floor) + floor / 2).log()

    def compute_losses_and_gradient(self, logits: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        signs = 1 - 2 * encoded
        # The clamp keeps denormal numbers, which are very slow, out of the products.
        negative_margins = (logits * signs).clamp_min_(-30)
        return softplus(negative_margins), negative_margins.sigmoid_().mul_(signs)

    def compute_margins(self, logits: Tensor, to: Tensor) -> Tensor:
        return logits[:, 0] * (2 * to - 1)

    def flip_values(self, values: Tensor) -> Tensor:
        return 1 - values


class CategoricalTarget(Target):
    """More than two classes, predicted by a softmax."""

    @property
    def output_count(self) -> int:
        return len(self.classes)

    def compute_expectation(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def predict_values(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1)

    def compute_losses(self, logits: Tensor, floor: Tensor | None = None) -> Tensor:
        true_log_probability = (logits.log_softmax(-1) * self.encoded).sum(-1)
        return (
            -true_log_probability
            if floor is None
            else -(true_log_probability.exp() * (1 - floor) + floor / len(self.classes)).log()
        )

    def compute_losses_and_gradient(self, logits: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        log_p = logits.log_softmax(-2)
        return -(log_p * encoded).sum(-2, keepdim=True), log_p.clamp_min_(-30).exp_().sub_(encoded)

    def compute_margins(self, logits: Tensor, to: Tensor) -> Tensor:
        other_logits = logits.scatter(1, to[:, None], -torch.inf).logsumexp(1)
        return logits.gather(1, to[:, None])[:, 0] - other_logits


class NumericTarget(Target):
    """A number, stored as ``(number − centre) / scale`` and fitted by squared error."""

    numeric = True
    metric = "r2"

    def to_categorical(self) -> Target:
        threshold = float(self.to_original_units(torch.zeros((), dtype=torch.float64, device="cpu")))
        classes = (f"≤ {threshold:.3g}", f"> {threshold:.3g}")
        return Target(self.name, (self.values > 0).long(), self.known, classes)

    @property
    def baseline(self) -> float:
        return 0.0

    @property
    def chance(self) -> float:
        return 0.0

    def compute_expectation(self, logits: Tensor) -> Tensor:
        return logits

    def predict_values(self, logits: Tensor) -> Tensor:
        return logits[..., 0]

    def compute_losses(self, logits: Tensor, floor: Tensor | None = None) -> Tensor:
        return (logits[..., 0] - self.values).square()

    def compute_losses_and_gradient(self, logits: Tensor, encoded: Tensor) -> tuple[Tensor, Tensor]:
        errors = logits - encoded
        return 0.5 * errors.square(), errors

    def compute_margins(self, logits: Tensor, to: Tensor) -> Tensor:
        return logits[:, 0]

    def compute_calibrated_losses(self, logits: Tensor) -> Tensor:
        return self.compute_losses(logits)

    def score_rows(self, logits: Tensor) -> Tensor:
        return 1 - self.compute_losses(logits) / (self.weights @ self.centred[:, 0].square()).clamp_min(1e-12)

    def compute_influence(self, values: Tensor) -> Tensor:
        values, weights = values.double(), self.weights.double()
        return weights * (values - values @ weights)

    def to_original_units(self, values: Tensor) -> Tensor:
        values = values * self.scale + self.centre
        if self.logit_bounds is not None:
            low, high = self.logit_bounds
            return low + (high - low) * values.sigmoid()
        return values if self.log_unit is None else values.sinh() * self.log_unit

    def encode_values(self, to: Any, device: torch.device) -> Tensor:
        if isinstance(to, str):
            raise InputError(f"{self.name} is numeric, so it cannot be set to the string {to!r}")
        if self.logit_bounds is not None:
            low, high = self.logit_bounds
            fractions = (torch.as_tensor(to, dtype=torch.float64, device="cpu") - low) / (high - low)
            return ((fractions.logit(eps=1e-15) - self.centre) / self.scale).to(device, torch.float32)
        numbers = torch.as_tensor(to, device=device).float()
        return ((numbers if self.log_unit is None else (numbers / self.log_unit).asinh()) - self.centre) / self.scale


def group_by_class_count(targets: list[Target]) -> list[list[int]]:
    """Group the indices of ``targets`` by class count. Each group can be solved as one batch."""
    batches: dict[int, list[int]] = {}
    for index, target in enumerate(targets):
        batches.setdefault(len(target.classes), []).append(index)
    return list(batches.values())
