import numpy as np
import pytest
import torch
from laid_out import embed_points, fit_class_points, fit_geometry, make_circle, make_column, standardise_column

from shapeprobe.core.errors import InputError
from shapeprobe.geometry import ScaledRows, TermThresholds, fit_geometries

VALUES = np.arange(200.0)
POINTS = np.c_[standardise_column(VALUES), make_circle(VALUES, 10)]


@pytest.fixture(scope="module")
def helix():
    x = torch.tensor(embed_points(POINTS, noise=0.01))
    return x, fit_geometry(x.numpy(), VALUES)


def test_predict_recovers_values_and_project_reduces_noise(helix):
    x, geometry = helix
    clean = torch.tensor(embed_points(POINTS, noise=0))
    assert geometry.predict(x).tolist() == VALUES.tolist()
    assert (geometry.project(x) - clean).norm() < 0.3 * (x - clean).norm()


def test_predict_recovers_held_out_range_endpoints(helix):
    x, test = helix[0], torch.tensor((VALUES % 5 == 4) | (VALUES < 2))
    geometry = fit_geometries(
        ScaledRows.from_activations(x, test), {"v": make_column(VALUES)}, ["v"], TermThresholds()
    )["v"]
    assert geometry.predict(x[[0, 1, 199]]).tolist() == [0, 1, 199]


def test_write_changes_value_and_preserves_residual(helix):
    x, geometry = helix
    moved = geometry.write(x, to=VALUES[::-1].copy())
    assert geometry.predict(moved).tolist() == VALUES[::-1].tolist()
    assert torch.allclose(moved - geometry.project(moved), x - geometry.project(x), atol=1e-5)
    assert torch.allclose(geometry.write(x, 7), geometry.write(x, 7, start=VALUES))
    assert geometry.write(x.view(4, 50, -1).half(), 7).dtype == torch.float16


def test_write_accepts_class_names_and_index_tensors():
    geometry, x = fit_class_points(np.eye(3)), embed_points(np.eye(3), noise=0.02)
    assert geometry.predict(geometry.write(x, "c")).tolist() == [2, 2, 2]
    assert geometry.predict(geometry.write(x, torch.tensor([1, 2, 0]))).tolist() == [1, 2, 0]
    with pytest.raises(InputError, match="no class '1'"):
        geometry.write(x, 1)


@pytest.mark.parametrize(
    ("rows", "to", "message"),
    [
        (np.zeros((2, 5)), 1, "24 units"),
        (np.zeros((2, 24)), "a", "finite"),
        (np.zeros((2, 24)), [1, 2, 3], "one value"),
    ],
)
def test_write_rejects_invalid_input(helix, rows, to, message):
    with pytest.raises(InputError, match=message):
        helix[1].write(rows, to)
