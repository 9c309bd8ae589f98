import numpy as np
import pandas as pd
import pytest
import torch

import shapeprobe as sp
from shapeprobe.sculpting.periodic_shapes import Coil
from shapeprobe.solvers.target import Target

SIZE = Target("size", torch.linspace(0, 100, 400), torch.ones(400, dtype=torch.bool))


def test_audit_recovers_sculpted_helix_and_period(tmp_path):
    x = np.random.default_rng(0).uniform(-1, 1, (1600, 2))
    table = pd.DataFrame({"x0": x[:, 0], "x1": x[:, 1], "size": 50 + 50 * x[:, 0], "up": x[:, 1] > 0})
    result = sp.sculpt(
        None, table, inputs="x*", concept="size", shape="helix", periods=[40], steps=400, width=32, out=tmp_path
    )
    assert result.achieved and (result.outcome.asked, result.outcome.found) == ("helix", "helix")
    assert result.findings.find("h2", "size").geometry.periods[0] == pytest.approx(40, rel=0.02)


def test_torus_penalises_trend_but_not_its_circles():
    torus = Coil.from_target("torus", SIZE, ())
    circles = torus.layout(torch.zeros(400, 4), SIZE, {})
    assert torus.periods == (50, 20) and torus.compute_excess_variance(circles @ torch.ones(4, 6), SIZE) < 1e-6
    assert torus.compute_excess_variance(SIZE.values[:, None] / SIZE.values.std(), SIZE) > 0.7


@pytest.mark.parametrize(
    ("kind", "periods", "message"),
    [("helix", [90], "at most"), ("torus", [20], "two periods"), ("torus", [20, 10], "harmonics")],
)
def test_undetectable_periods_are_rejected(kind, periods, message):
    with pytest.raises(sp.InputError, match=message):
        Coil.from_target(kind, SIZE, periods)
