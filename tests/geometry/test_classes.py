import numpy as np
import pytest
from laid_out import embed_points, fit_class_points, fit_geometry, make_circle, standardise_column

ORDER = [0, 3, 5, 1, 6, 2, 4]
NAMES = [chr(97 + k) for k in ORDER]
POSITIONS = np.argsort(ORDER)


def test_class_loop_recovers_order():
    # Each class also has a class-specific direction, as weekdays do.
    geometry = fit_class_points(np.c_[make_circle(POSITIONS, 7), 0.7 * np.eye(7)])
    assert (geometry.kind, geometry.closed, geometry.dims, geometry.rank) == (
        "loop",
        True,
        2,
        6,
    ) and geometry.order == NAMES


def test_elliptical_loop_recovers_order():
    assert fit_class_points(make_circle(POSITIONS, 7) * [1, 0.4], noise=0.05).order == NAMES


def test_random_walk_classes_are_open_curve():
    walk = np.tril(np.ones((7, 7)))[POSITIONS]
    geometry = fit_class_points(np.c_[walk, np.eye(7)])
    assert (geometry.kind, geometry.closed) == ("curve", False) and geometry.order == NAMES


@pytest.mark.parametrize("noise", [0.1, 0.5, 1.0])
def test_ring_with_missing_class_is_not_loop(noise):
    assert all(fit_class_points(make_circle(POSITIONS, 8), seed, noise=noise).kind != "loop" for seed in range(8))


def test_collinear_classes_are_line():
    geometry = fit_class_points(standardise_column(POSITIONS**1.5))
    assert (geometry.kind, geometry.rank) == ("line", 1) and geometry.order == NAMES


@pytest.mark.parametrize("count", [3, 6, 12])
def test_simplex_dimension_is_class_count_minus_one(count):
    geometry = fit_class_points(np.eye(count))
    assert (geometry.kind, geometry.dims, geometry.order) == ("simplex", count - 1, None)
    assert geometry.line_variance == pytest.approx(1 / (count - 1), abs=0.06)


def test_random_class_means_are_cloud_with_correct_rank():
    geometries = [fit_class_points(np.random.default_rng(seed).normal(size=(9, 3)), seed) for seed in range(20)]
    assert sum(geometry.kind == "cloud" and geometry.rank == 3 for geometry in geometries) >= 18


def test_tree_is_detected_without_parent_column():
    geometry = fit_class_points(np.c_[1.5 * np.eye(2).repeat(4, 0), np.eye(4).repeat(2, 0), 0.7 * np.eye(8)])
    groups = [[child.leaves for child in half.children] for half in geometry.tree.children]
    assert geometry.kind == "tree" and groups == [[["a", "b"], ["c", "d"]], [["e", "f"], ["g", "h"]]]


@pytest.mark.parametrize(("shared", "kind"), [(1.0, "tree"), (0.0, "simplex")])
def test_nested_columns_are_tree_only_with_shared_group_directions(shared, kind):
    class_indices = np.arange(4).repeat(50)
    x = embed_points(np.c_[shared * np.eye(2).repeat(2, 0), np.eye(4)][class_indices])
    kinds, kingdoms = np.array(["bird", "fish", "herb", "oak"]), np.array(["animal", "plant"]).repeat(2)
    fine = fit_geometry(x, kinds[class_indices], kingdom=kingdoms[class_indices])
    coarse = fit_geometry(x, kingdoms[class_indices], kind=kinds[class_indices])
    assert fine.kind == kind and (coarse and coarse.kind) == ("tree" if shared else None)
    if shared:
        assert fine.columns == ["kingdom", "value"] and "animal (bird, fish) and plant (herb, oak)" in fine.description


def test_random_row_or_group_labels_have_no_geometry():
    rng, groups, geometries = np.random.default_rng(0), np.arange(50).repeat(8), []
    for seed in range(30):
        x, names = embed_points(rng.normal(size=(50, 24))[groups], seed), rng.permutation(50) % 4
        geometries.append(fit_geometry(x, np.array(list("abcd"))[names[groups]], groups))
        geometries.append(fit_geometry(embed_points(np.zeros((60, 1)), seed, 300), np.array(list("abcde") * 12)))
    assert sum(geometry is not None for geometry in geometries) <= 1
