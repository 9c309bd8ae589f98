"""A warning that a probe fails in another slice must hold for that slice's typical row."""

import pytest
import torch

from shapeprobe.core.numerics import Random
from shapeprobe.probing.evidence.slices import _is_transfer_failure, _SlicePredictions
from shapeprobe.solvers.target import Target


@pytest.mark.parametrize(("misread_fraction", "is_failure"), [(0.08, False), (1.0, True)])
def test_sink_token_outliers_are_not_a_transfer_failure(misread_fraction, is_failure):
    """The probe of slice 0 has large errors on some rows of slice 1, like sink tokens absent from its training."""
    random, rows, known = Random(0), torch.arange(2000), torch.ones(2000, dtype=torch.bool)
    values, context = random.normal(2000), rows % 2
    logits = values + 0.3 * random.normal(2, 2000)
    logits[0] += 20 * context * (random.uniform(2000) < misread_fraction)
    target, slices = Target("count", values, known), Target("first_line", context, known, ("0", "1"))
    predictions = _SlicePredictions(target, slices, logits[..., None], rows // 100)
    assert predictions.transfer_matrix[0, 1] < -10
    assert _is_transfer_failure(predictions, torch.tensor([[False, True], [False, False]]), z=3.0) == is_failure
