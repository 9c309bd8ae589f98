import pytest
import torch

import shapeprobe as sp
from shapeprobe.shapes import Circle, ClassRing, Linear
from shapeprobe.shapes.layouts import to_unit_circle

CLASS_IDS = torch.arange(5)
RING = 2 * to_unit_circle(CLASS_IDS / 5)


@pytest.mark.parametrize("rows", [[0, 1, 2], [1, 3], [2, 2]])
@pytest.mark.parametrize(("shape", "labels"), [(ClassRing(), CLASS_IDS), (Circle(), 10.0 * CLASS_IDS)])
def test_target_position_is_independent_of_batch_labels(shape, labels, rows):
    explicit_loss, inferred_loss = sp.ShapeLoss(shape, hiding="none", values=labels), sp.ShapeLoss(shape, hiding="none")
    assert inferred_loss(RING, labels) < 1e-9
    assert explicit_loss(RING[rows], labels[rows]) < 1e-9 and inferred_loss(RING[rows], labels[rows]) < 1e-9


def test_constant_batch_has_finite_loss_and_unchanged_layout():
    assert sp.ShapeLoss(Linear())(torch.full((4, 1), 2.0), [1, 1, 1, 1]) == 0
    for shape in (Circle(), Linear()):
        assert sp.ShapeLoss(shape)(torch.randn(4, 3), [2.5] * 4).isfinite()
