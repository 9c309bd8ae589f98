"""A reader's predictions on the test rows, and the inputs and labels of those rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.data.concepts import Concept
from shapeprobe.solvers.target import Target

#: A numeric prediction is an error if it is off by more than this many standard deviations of the label.
MISREAD_THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class RowPredictions:
    """The scored predictions for one concept on the labelled test rows."""

    #: Row indices in the label table.
    rows: NDArray[np.int32]
    #: Class indices, or numbers in the label's units.
    predicted: NDArray[Any]
    #: Signed distance to the error threshold, positive for an error: in logits, or in standard deviations.
    error_margin: NDArray[np.float16]
    misread: NDArray[np.bool_]

    @classmethod
    def from_logits(cls, rows: Tensor, logits: Tensor, target: Target) -> Self:
        rows, logits, target = rows[target.known], logits[target.known], target[target.known]
        predicted = target.predict_values(logits)
        if target.numeric:
            error_margin = (predicted - target.values).abs() - MISREAD_THRESHOLD
            predicted, misread = target.to_original_units(predicted.double()), error_margin > 0
        else:
            error_margin, misread = -target.compute_margins(logits, target.values), predicted != target.values
            predicted = predicted.to(torch.uint8 if len(target.classes) <= 256 else torch.int32)
        return cls(*(values.detach().cpu().numpy() for values in (rows.int(), predicted, error_margin.half(), misread)))


@dataclass(frozen=True, eq=False)
class ExampleRows:
    """The inputs and the labels of a run."""

    columns: Mapping[str, Concept]
    #: The columns outside any family, which can partition the rows into slices.
    standalone_columns: Sequence[str]
    texts: Sequence[str] | None = None
    #: Each row's file, where the inputs are images.
    images: Sequence[str] | None = None
    #: Whether JSON output may include the texts, which requires that the user named their column.
    saves_texts: bool = False
