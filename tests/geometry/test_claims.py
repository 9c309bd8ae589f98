"""A geometry's sentence claims only what its statistics support."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from laid_out import embed_points, fit_class_points, fit_geometry, make_circle, split_rows, standardise_column

import shapeprobe as sp
from shapeprobe.auditing.results import TrackedCell
from shapeprobe.geometry.placement import GeometrySample
from shapeprobe.geometry.plane import Flat


@pytest.fixture(scope="module")
def curve():
    values = np.arange(200)
    geometry = fit_geometry(
        embed_points(np.c_[standardise_column(values), standardise_column(values) ** 2], noise=0.05), values
    )
    assert geometry.kind == "curve"
    return geometry


@pytest.mark.parametrize(
    ("explained", "line", "kind", "expected_start"),
    [
        (0.9, 0.5, "curve", "Its values lie along an open curve; in 2 dimensions, that explains 90% (87% to 93%) of"),
        (0.18, 0.04, "curve", "Its values lie in part along an open curve"),
        (0.15, 0.14, "line", "A line explains 14% of the rows' variance, and a fitted curve little more: 15%"),
        (0.14, 0.15, "line", "A line explains 15% of the rows' variance, and a fitted curve no more: 14%"),
        (0.12, 0.04, None, "No layout of its values is claimed: the best fit explains only 12% (9% to 15%)"),
    ],
)
def test_curve_is_reported_only_if_it_outperforms_line(curve, explained, line, kind, expected_start):
    geometry = replace(
        curve,
        variance_explained=explained,
        variance_interval=[explained - 0.03, explained + 0.03],
        row_variance_explained=explained,
        line_variance=line,
        min_variance=0.1,
    )
    assert geometry.sentence.startswith(expected_start) and geometry.is_notable == (kind == "curve")
    assert geometry.shown_kind == TrackedCell.from_finding("step", {"geometry": geometry.to_dict()}).kind == kind


def simulate_weak_curve(values, seed=0):
    """Simulate a curved layout that explains 4% of the rows' variance."""
    points = np.c_[standardise_column(values), standardise_column(standardise_column(values)[:, 0] ** 2)]
    return embed_points(points, seed, width=48, noise=1.0)


def test_layout_explaining_four_percent_is_not_reported():
    values = np.random.default_rng(1).uniform(-60, 60, 2000)
    x, probes_only = simulate_weak_curve(values), sp.Policy(trace_z=np.inf)
    finding = sp.explain({"site": x}, {"latitude": values}, policy=probes_only)[0]
    assert finding.is_found and finding.geometry.kind == "curve" and finding.geometry.shown_kind is None
    assert "values lie" not in finding.sentence and "curve" not in finding.geometry.sentence
    assert finding.geometry.variance_explained == pytest.approx(0.04, abs=0.01)


def test_sentence_gives_the_fractions_of_the_means_and_of_the_rows():
    values = np.random.default_rng(1).integers(40, size=6000)
    geometry = fit_geometry(simulate_weak_curve(values), values)
    (low, high), (row_low, row_high) = geometry.variance_interval, geometry.row_variance_interval
    assert low > 0.9 and row_low < 0.04 < row_high < 0.05
    assert f"({low:.0%} to {high:.0%}) of the variance between the values' means" in geometry.sentence
    assert f"4% ({row_low:.0%} to {row_high:.0%}) of the rows' variance" in geometry.sentence


def test_variance_interval_has_nominal_coverage_with_grouped_rows():
    """The label explains 20% of the variance, and the five rows of each group are duplicates."""
    values, groups = np.tile([-1.0, 1.0], 250), np.arange(2500) // 5
    layout, covered = Flat((0.0,), ((1.0,),), (1.0,)), []
    for seed in range(60):
        x = embed_points(values[:, None], seed, width=4, noise=1.0)[groups]
        sample = GeometrySample(split_rows(x, groups), torch.tensor(values[groups, None]))
        low, high = sample.summarise_variance(layout)["row_variance_interval"]
        covered.append(low < 1 / 5 < high)
    assert 0.85 <= np.mean(covered) < 1


def test_slight_curvature_is_not_reported_as_curve():
    values = np.random.default_rng(0).uniform(size=1500)
    along = standardise_column(values)
    finding = sp.explain({"s": embed_points(np.c_[along, 0.25 * along**2], noise=0.5)}, {"year": values})[0]
    assert finding.geometry.kind == "curve" and "open curve" not in finding.sentence
    assert f"A line explains {finding.geometry.line_variance:.0%}" in finding.sentence


def test_simplex_sentence_omits_explained_variance_of_means():
    simplex = fit_class_points(np.eye(5), noise=0.05)
    assert simplex.kind == "simplex" and simplex.variance_explained > 0.99 and "explains" not in simplex.sentence
    assert f"span 4 dimensions, of which the widest holds {simplex.line_variance:.0%}" in simplex.sentence


@pytest.mark.parametrize(
    ("names", "is_uncertain", "is_notable"),
    [
        ("cebad", True, False),
        ("cgebadf", True, True),
        ("edcba", False, True),
        (["9s", "10s", "20s", "30s", "99s"], False, True),
    ],
)
def test_order_of_few_classes_is_uncertain_unless_it_matches_name_order(names, is_uncertain, is_notable):
    arc = fit_class_points(make_circle(np.arange(7), 10), noise=0.05)
    assert arc.kind == "curve"
    geometry = replace(arc, order=list(names))
    assert ("may lie" in geometry.sentence) == ("by chance" in geometry.sentence) == is_uncertain
    assert geometry.is_notable == is_notable
