"""Scores on test rows."""

import numpy as np
import pytest

import shapeprobe as sp


def test_perfect_score_does_not_exceed_one():
    rng = np.random.default_rng(0)
    labels = rng.random((300, 12)) < np.linspace(0.2, 0.5, 12)
    x = labels + 0.01 * rng.standard_normal(labels.shape)
    scores = [cell.linear_accuracy for cell in sp.scan({"site": x}, {f"y{i}": y for i, y in enumerate(labels.T)}).cells]
    assert max(scores) <= 1 and min(scores) == pytest.approx(1)
