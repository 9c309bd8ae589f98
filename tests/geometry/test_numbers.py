import numpy as np
import pytest
from laid_out import embed_points, fit_geometry, make_circle, standardise_column

INTEGERS = np.arange(361.0)


def make_digit_helix(values):
    parity = (values % 2 - 0.5)[:, None]
    return np.c_[
        standardise_column(values),
        standardise_column(np.log(values + 5)),
        make_circle(values, 10),
        make_circle(values, 5),
        parity,
    ]


def test_helix_recovers_periods_and_explained_variance():
    points = make_digit_helix(INTEGERS)
    geometry = fit_geometry(embed_points(points, noise=0.1), INTEGERS)
    assert geometry.kind == "helix" and geometry.dims == 7 and geometry.closed is False
    assert sorted(geometry.periods) == pytest.approx([2, 5, 10], rel=1e-3)
    total = points.var(0).sum() + 24 * 0.1**2
    linear_variance = sum(np.corrcoef(INTEGERS, column)[0, 1] ** 2 * column.var() for column in points.T)
    assert geometry.variance_explained == pytest.approx(points.var(0).sum() / total, abs=0.03)
    assert geometry.line_variance == pytest.approx(linear_variance / total, abs=0.08)


@pytest.mark.parametrize("width", [24, 4096])
def test_helix_is_robust_to_width_outlier_rows_and_outlier_unit(width):
    x = embed_points(make_digit_helix(INTEGERS), width=width, noise=0.05)
    x[::33] *= 100
    x[:, 3] *= 10_000
    geometry = fit_geometry(x, INTEGERS)
    assert geometry.kind == "helix" and sorted(geometry.periods) == pytest.approx([2, 5, 10], rel=0.01)


def test_period_interval_has_nominal_coverage():
    values, covered, widths = np.arange(150.0), [], []
    for seed in range(40):
        low, high = fit_geometry(embed_points(make_circle(values, 13.7), seed, 8, 0.4), values).circles[0].interval
        covered.append(low <= 13.7 <= high)
        widths.append(high - low)
    assert np.mean(covered) >= 0.85 and np.mean(widths) < 0.3


@pytest.mark.parametrize(
    ("kind", "description", "layout"),
    [
        ("line", "on a line", standardise_column),
        ("line", "on a line, on a log scale", lambda v: standardise_column(np.log(v))),
        ("curve", "along an open curve", lambda v: np.c_[standardise_column(v), standardise_column((v - 50) ** 2)]),
        ("curve", "along a path that folds back on itself", lambda v: standardise_column(abs(v - 50))),
        # Like learned position embeddings, this curve has power at every low frequency.
        (
            "curve",
            "along an open curve",
            lambda v: np.cos(v[:, None] * np.arange(1, 9) * np.pi / 100) / np.arange(2, 10) * 3,
        ),
    ],
)
def test_open_path_has_expected_kind_and_description(kind, description, layout):
    values = np.random.default_rng(0).uniform(1, 100, 400)
    geometry = fit_geometry(embed_points(layout(values)), values)
    assert (geometry.kind, geometry.description, geometry.periods) == (kind, description, [])


@pytest.mark.parametrize("origin", [0, 137, 250])
def test_loop_detection_is_invariant_to_origin(origin):
    hue = np.random.default_rng(0).uniform(0, 360, 500)
    geometry = fit_geometry(
        embed_points(np.c_[make_circle(hue, 360), 0.4 * make_circle(hue, 120)]), (hue + origin) % 360
    )
    assert geometry.kind == "loop" and geometry.closed and geometry.periods == pytest.approx([360], rel=0.02)


def test_loop_period_is_fundamental_when_harmonic_is_stronger():
    angle = np.random.default_rng(0).uniform(0, 360, 400)
    geometry = fit_geometry(embed_points(np.c_[0.7 * make_circle(angle, 180), make_circle(angle, 90)]), angle)
    assert geometry.kind == "loop" and geometry.periods == pytest.approx([180], rel=0.01) and len(geometry.circles) == 2


def test_loop_is_detected_with_nonuniform_values():
    angle = np.degrees(np.random.default_rng(0).vonmises(0, 1, 600))
    assert fit_geometry(embed_points(make_circle(angle, 360)), angle).kind == "loop"


@pytest.mark.parametrize("degrees", [180, 270, 315])
@pytest.mark.parametrize("noise", [0.1, 0.7, 1.4])
def test_open_arc_is_not_loop(degrees, noise):
    for seed in range(3):
        values = np.random.default_rng(seed).uniform(0, degrees, 400)
        geometry = fit_geometry(embed_points(make_circle(values, 360), seed, noise=noise), values)
        assert geometry.kind in ("curve", "line") and not geometry.closed
        assert noise > 0.1 or geometry.description == "along an open curve"


def test_torus_recovers_modular_frequencies():
    values, turns = np.arange(31.0).repeat(10), [1, 3, 5, 7, 8, 11, 14]
    value_noise = np.random.default_rng(0).normal(size=(31, 32))[values.astype(int)]
    x = embed_points(np.concatenate([make_circle(values, 31 / k) for k in turns], 1), width=32) + 0.08 * value_noise
    geometry = fit_geometry(x, values)
    assert geometry.kind == "torus" and geometry.dims == 14
    assert sorted(31 / period for period in geometry.periods) == pytest.approx(turns)


def test_numeric_class_names_are_parsed_as_numbers():
    hours = np.arange(12).repeat(30)
    geometry = fit_geometry(embed_points(make_circle(hours, 12)), hours.astype(str))
    assert geometry.kind == "loop" and geometry.periods == pytest.approx([12])


@pytest.mark.parametrize(("values", "period"), [(np.arange(6000.0), 3), (np.random.default_rng(0).random(4000), 0.013)])
def test_short_period_is_recovered_from_many_values(values, period):
    geometry = fit_geometry(
        embed_points(np.c_[standardise_column(values), make_circle(values, period)], width=8), values
    )
    assert geometry.kind == "helix" and geometry.periods == pytest.approx([period], rel=1e-3)


def test_line_is_robust_to_one_label_outlier():
    z = np.random.default_rng(0).normal(size=400)
    for outlier_row in range(5):
        assert fit_geometry(embed_points(z[:, None]), np.where(np.arange(400) == outlier_row, 9999, z)).kind == "line"


def test_shuffled_labels_and_random_embeddings_have_no_geometry():
    x, rng, geometries = embed_points(make_digit_helix(INTEGERS)), np.random.default_rng(0), []
    for seed in range(30):
        value_indices = np.arange(400) % 40
        geometries.append(fit_geometry(x, rng.permutation(INTEGERS)))
        geometries.append(fit_geometry(embed_points(rng.normal(size=(40, 24))[value_indices], seed), value_indices))
        geometries.append(fit_geometry(rng.standard_t(2, (300, 16)).astype("f"), np.exp(2 * rng.normal(size=300))))
    assert sum(geometry is not None for geometry in geometries) <= 1
