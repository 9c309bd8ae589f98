"""Synthetic layouts with a known geometry, to add to real activations."""

from typing import NamedTuple

import numpy as np
import pandas as pd


class PlantedGeometry(NamedTuple):
    kind: str
    labels: pd.DataFrame
    points: np.ndarray
    periods: tuple = ()


def embed_on_circle(values, period):
    return np.stack([np.cos(2 * np.pi * values / period), np.sin(2 * np.pi * values / period)], 1) * 2**0.5


def standardise_column(values):
    return ((values - values.mean()) / values.std())[:, None]


def sample_values(generator, row_count):
    """Return unique integers, repeated integers or continuous values, and the length of their range."""
    count = [row_count, generator.integers(40, 200), None][generator.integers(3)]
    if count is None:
        return generator.uniform(0, 100, row_count), 100
    return generator.permutation(row_count) % count * 1.0, count


def sample_periods(generator, length, count):
    """Return periods of 2.5 to 15 cycles per ``length``, at least two cycles apart and with no near multiples."""
    while True:
        cycle_counts = np.sort(generator.uniform(2.5, 15, count))
        if all(
            b - a > 2 and abs(b - a * round(b / a)) > 0.6
            for i, a in enumerate(cycle_counts)
            for b in cycle_counts[i + 1 :]
        ):
            return tuple(length / cycle_counts)


def _build_numeric_case(kind, values, parts, periods=()):
    return PlantedGeometry(kind, pd.DataFrame({"value": values}), np.concatenate(parts, 1), periods)


def make_line(generator, row_count):
    values, length = sample_values(generator, row_count)
    return _build_numeric_case(
        "line", values, [standardise_column(np.log(values + length / 20) if generator.random() < 0.5 else values)]
    )


def make_curve(generator, row_count):
    values, _ = sample_values(generator, row_count)
    standardised = standardise_column(values)
    return _build_numeric_case(
        "curve",
        values,
        [standardised, standardise_column(standardised[:, 0] ** 2), standardise_column(np.sin(2 * standardised[:, 0]))][
            : generator.integers(2, 4)
        ],
    )


def make_arc(generator, row_count):
    values, length = sample_values(generator, row_count)
    return _build_numeric_case("curve", values, [embed_on_circle(values, length * 360 / generator.uniform(180, 315))])


def make_loop(generator, row_count):
    values, length = sample_values(generator, row_count)
    period = length / generator.choice([1, 1, 2, generator.uniform(1.2, 6)])
    parts = [embed_on_circle(values, period), 0.5 * embed_on_circle(values, period / 2)][: generator.integers(1, 3)]
    return _build_numeric_case("loop", values, parts, (period,))


def make_helix(generator, row_count):
    values, length = sample_values(generator, row_count)
    periods = sample_periods(generator, length, generator.integers(1, 4))
    return _build_numeric_case(
        "helix", values, [standardise_column(values), *(embed_on_circle(values, period) for period in periods)], periods
    )


def make_torus(generator, row_count):
    values, length = sample_values(generator, row_count)
    periods = sample_periods(generator, length, generator.integers(2, 4))
    return _build_numeric_case("torus", values, [embed_on_circle(values, period) for period in periods], periods)


def _build_class_case(kind, generator, row_count, points):
    """Assign rows to the classes at ``points``. Class names are shuffled, so they do not reveal the order."""
    names, class_indices = generator.permutation(len(points)), generator.permutation(row_count) % len(points)
    return PlantedGeometry(
        kind, pd.DataFrame({"value": [f"c{name}" for name in names[class_indices]]}), points[class_indices]
    )


def make_class_line(generator, row_count):
    return _build_class_case("line", generator, row_count, standardise_column(np.arange(generator.integers(3, 10))))


def make_class_arc(generator, row_count):
    """Return classes on an arc whose ends are at least two class spacings apart."""
    count = generator.integers(6, 13)
    degrees = generator.uniform(150, min(300, 360 * (count - 1) / (count + 1)))
    return _build_class_case("curve", generator, row_count, embed_on_circle(np.linspace(0, degrees, count), 360))


def make_class_loop(generator, row_count):
    count = generator.integers(6, 13)
    return _build_class_case("loop", generator, row_count, embed_on_circle(np.arange(count), count))


def make_simplex(generator, row_count):
    count = generator.integers(3, 11)
    return _build_class_case("simplex", generator, row_count, np.eye(count) * count**0.5)


def make_tree(generator, row_count):
    groups, size = generator.integers(2, 5), generator.integers(3, 5)
    points = np.concatenate([np.eye(groups).repeat(size, 0), np.eye(groups * size)], 1)
    return _build_class_case("tree", generator, row_count, points * (groups * size) ** 0.5 / 2)


def make_sphere(generator, row_count):
    latitude, longitude = np.arcsin(generator.uniform(-1, 1, row_count)), generator.uniform(-np.pi, np.pi, row_count)
    points = (
        np.stack([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], 1)
        * 3**0.5
    )
    return PlantedGeometry(
        "sphere", pd.DataFrame({"value": np.degrees(latitude), "east": np.degrees(longitude)}), points
    )


def make_belief(generator, row_count):
    probabilities = generator.dirichlet(np.ones(3), row_count)
    return PlantedGeometry(
        "simplex",
        pd.DataFrame(probabilities, columns=["value", "second", "third"]),
        probabilities / probabilities.std(),
    )


CASES = [
    make_line,
    make_curve,
    make_arc,
    make_loop,
    make_helix,
    make_torus,
    make_class_line,
    make_class_arc,
    make_class_loop,
    make_simplex,
    make_tree,
    make_sphere,
    make_belief,
]
