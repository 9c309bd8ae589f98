import numpy as np
import pytest
import torch
from laid_out import embed_points, fit_geometry, make_circle, split_rows, standardise_column

from shapeprobe.geometry import find_superposition

RNG = np.random.default_rng(0)
LATITUDE, LONGITUDE = np.degrees(np.arcsin(RNG.uniform(-1, 1, 500))), RNG.uniform(-180, 180, 500)


def test_three_state_probabilities_are_simplex():
    belief = RNG.dirichlet(np.ones(3), 500)
    x = embed_points(3 * belief, noise=0.05)
    result = fit_geometry(x, belief[:, 0], second=belief[:, 1], third=belief[:, 2])
    assert (result.kind, result.dims, result.columns) == ("simplex", 2, ["value", "second", "third"])
    assert np.abs(result.predict(x).numpy() - belief).mean() < 0.02
    assert result.predict(result.write(x[:5], [0.2, 0.3, 0.5])).numpy() == pytest.approx(
        np.tile([0.2, 0.3, 0.5], (5, 1)), abs=1e-3
    )


def test_sphere_is_distinguished_from_cylinder_and_plane():
    ring, height = make_circle(LATITUDE, 360).T
    x = embed_points(np.c_[ring[:, None] * make_circle(LONGITUDE, 360), height], noise=0.05)
    result = fit_geometry(x, LONGITUDE, north=LATITUDE)
    assert result.kind == "sphere" and "north from pole to pole" in result.description
    assert np.median(np.abs(result.predict(x).numpy() - np.c_[LONGITUDE, LATITUDE])) < 4
    assert (
        fit_geometry(
            embed_points(np.c_[make_circle(LONGITUDE, 360), height], noise=0.05), LONGITUDE, north=LATITUDE
        ).kind
        == "loop"
    )
    flat = embed_points(np.c_[standardise_column(LONGITUDE), standardise_column(LATITUDE)])
    assert fit_geometry(flat, LONGITUDE, north=LATITUDE).kind == "line"
    joint = fit_geometry(flat, LONGITUDE, north=LATITUDE, vectors=[["value", "north"]])
    assert (joint.kind, joint.dims) == ("plane", 2)


def detect_superposition(x, features):
    return find_superposition(split_rows(x), {f"f{k}": torch.tensor(feature) for k, feature in enumerate(features.T)})


def test_superposition_recovers_pentagon_angles():
    features = RNG.random((3000, 6)) * (RNG.random((3000, 6)) < 0.1)
    x = embed_points(np.c_[features[:, :5] @ make_circle(np.arange(5), 5), features[:, 5]], noise=0.01)
    result = detect_superposition(x, features)
    assert (result.concepts, result.dims) == (["f0", "f1", "f2", "f3", "f4"], 2)
    assert result.angles[0] == pytest.approx([0, 72, 144, 144, 72], abs=2) and "72°" in result.sentence


def test_no_superposition_for_independent_directions_copied_labels_or_absent_ones():
    features = (RNG.random((2000, 4)) < 0.5) * 1.0
    x = embed_points(features[:, :3] @ (np.eye(3) + 10), noise=0.02)
    assert detect_superposition(x, features) is None
    assert detect_superposition(embed_points(features[:, :3]), np.c_[features, features[:, 0]]) is None
