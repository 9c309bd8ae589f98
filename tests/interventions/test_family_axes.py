import pytest
import torch

import shapeprobe as sp

X, LABELS = torch.tensor([[1.0, 0], [5, 2]]), [[0, 0], [1, 1]]


def test_edit_moves_the_selected_member_of_each_input():
    axes, x, rows = sp.FamilyAxes.fit(X, LABELS, 3 * torch.eye(2)), torch.tensor([[2.0, 0], [7, 3]]), torch.arange(2)
    assert axes.edit([0, 1], [True, False])(x, rows).tolist() == [[6, 0], [7, 1]]
    assert axes.edit([0, 1], [True, True], method="negate")(x, rows).tolist() == [[4, 0], [7, 3]]
    control = axes.edit([0, 1], [True, False], method="random")(x, rows)
    assert (control - x).norm(dim=1).tolist() == pytest.approx([4, 2])


def test_member_with_a_missing_class_is_rejected():
    with pytest.raises(sp.InputError, match="member 1 was not seen in both classes"):
        sp.FamilyAxes.fit(X, [[0, 0], [1, 0]], torch.eye(2)).edit([1], [True])
