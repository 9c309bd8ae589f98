"""The verdict rules, tested on synthetic scores with a known expected verdict."""

from dataclasses import replace

import pytest
import torch

import shapeprobe as sp
from shapeprobe.analysis.search.comparison import ShapeCandidate, ShapeComparison
from shapeprobe.analysis.search.verdict import decide_verdict
from shapeprobe.shapes import Band, ClassRing, Gated, Linear, Nonlinear, Polytope, Shell, SignFlip
from shapeprobe.solvers.target import Target

DIMS = {Linear: 1, Band: 1, Shell: 2, SignFlip: 2, Gated: 2, Polytope: 2, ClassRing: 2, Nonlinear: 48}


def simulate_verdict(accuracies, rows=2000, policy=None, groups=None, **overrides):
    """Return the verdict's shape class. Each candidate is correct on a prefix of the rows, so errors are nested."""
    labels = torch.arange(rows) % 2
    target = Target("y", labels, torch.ones(rows, dtype=torch.bool), ("0", "1"))

    def build_candidate(kind, accuracy):
        logits = (torch.where(torch.arange(rows) < accuracy * rows, 2.0, -2.0) * (2 * labels - 1))[:, None]
        result = ShapeCandidate(
            kind(), DIMS[kind], logits, target.compute_calibrated_losses(logits), target.score_rows(logits)
        )
        return replace(result, **overrides.get(kind.__name__, {}))

    candidates = [build_candidate(*entry) for entry in accuracies.items()]
    result = decide_verdict(
        ShapeComparison(target, torch.arange(rows) if groups is None else groups, candidates), policy or sp.Policy()
    )
    return result and type(result.shape)


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ({Linear: 0.51, Shell: 0.52, Nonlinear: 0.5}, None),
        ({Linear: 0.9, Nonlinear: 0.915}, Linear),  # significant, but below the margin
        ({Linear: 0.75, Band: 0.99, Nonlinear: 0.99}, Band),  # an above-chance linear probe can still lose
        ({Linear: 0.5, Band: 0.949, Shell: 0.95}, Band),  # fewer dimensions
        ({Linear: 0.5, Band: 0.9, Shell: 0.95}, Shell),
        ({Linear: 0.5, Polytope: 0.95, SignFlip: 0.95, Shell: 0.95}, Shell),  # ties are broken by shape simplicity
        ({Linear: 0.5, Shell: 0.94, Nonlinear: 0.955}, Shell),  # an MLP must win by the margin
        ({Linear: 0.5, Shell: 0.9, Nonlinear: 0.955}, Nonlinear),
        ({Linear: 0.95, ClassRing: 0.945}, ClassRing),  # a special case of linear need only match
        ({Linear: 0.95, ClassRing: 0.9}, Linear),
    ],
)
def test_verdict_is_simplest_shape_that_matches_best(accuracies, expected):
    assert simulate_verdict(accuracies) is expected
    assert simulate_verdict(dict(reversed(accuracies.items()))) is expected


def test_confirmed_gate_outranks_lower_dimensional_shape():
    assert simulate_verdict({Linear: 0.5, Band: 0.95, Gated: 0.95}, Gated={"confirmed": True}) is Gated


def test_accuracy_gain_must_be_significant():
    assert simulate_verdict({Linear: 0.85, Shell: 0.9}, rows=60) is Linear
    assert simulate_verdict({Linear: 0.85, Shell: 0.9}, rows=2000) is Shell


def test_rows_of_one_group_count_once():
    assert simulate_verdict({Linear: 0.56}) is Linear
    assert simulate_verdict({Linear: 0.56}, groups=torch.arange(2000) // 40) is None


def test_more_cells_raise_significance_threshold():
    assert simulate_verdict({Linear: 0.54}) is Linear
    assert simulate_verdict({Linear: 0.54}, policy=sp.Policy().for_cells(500)) is None


def test_verdict_uses_policy_margin():
    assert simulate_verdict({Linear: 0.85, Shell: 0.9}, policy=sp.Policy(margin=0.1)) is Linear


def test_gain_from_unequal_variance_gives_linear_verdict():
    gaussian_classes = {"gaussian_gap": lambda: 0.0}
    assert simulate_verdict({Linear: 0.85, Shell: 0.92}, Shell=gaussian_classes) is Linear
    assert simulate_verdict({Linear: 0.55, Shell: 0.92}, Shell=gaussian_classes) is Shell


def test_policy_is_saved_with_results():
    x = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
    saved = sp.explain({"a": x, "b": x}, {"y": x[:, 0] > 0}, policy=sp.Policy(close=0.1), margin=0.05).to_dict()[
        "policy"
    ]
    assert sp.Policy(**saved) == sp.Policy(close=0.1, margin=0.05).for_cells(2)
