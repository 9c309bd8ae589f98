import math

import pytest
import torch
from scipy import stats

from shapeprobe.core.numerics import Random
from shapeprobe.discovery.search.density_minima import find_density_minima, score_minimum
from shapeprobe.discovery.search.pursuit import solve_two_means


def split_standardised(values):
    values = torch.as_tensor(values).float()
    return ((values - values.mean()) / values.std()).chunk(2)


def test_clarity_matches_gaussian_mixture_density():
    random = Random(0)
    searched, held_out = split_standardised(random.normal(400_000) + 4 * (random.uniform(400_000) < 0.5))
    (minimum,) = find_density_minima(searched[None])[0]
    # Unit normals at ±2: the density is 2φ(2) midway and about φ(0) at a peak.
    expected = 1 - 2 * math.exp(-2)
    assert minimum.cut == pytest.approx(0, abs=0.1)
    assert score_minimum(minimum, held_out, torch.arange(len(held_out))).clarity == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("distribution", [stats.uniform(), stats.t(2), stats.expon(), stats.lognorm(1.5)])
def test_unimodal_distribution_has_no_significant_minimum(distribution):
    false_positive_count = 0
    for seed in range(100):
        searched, held_out = split_standardised(distribution.rvs(2000, random_state=seed))
        minima = find_density_minima(searched[None])[0]
        false_positive_count += any(
            score_minimum(minimum, held_out, torch.arange(1000)).p_value < 0.01 for minimum in minima
        )
    assert false_positive_count <= 1


def test_block_of_rows_counts_as_one_observation():
    random = Random(0)
    searched, held_out = split_standardised(random.normal(2000) + 8 * (torch.arange(2000) % 10 == 0))
    (minimum,) = find_density_minima(searched[None])[0]
    block_ids = torch.arange(1000)
    assert score_minimum(minimum, held_out, block_ids).p_value < 1e-6
    assert score_minimum(minimum, held_out, block_ids * (block_ids % 10 != 0)).p_value > 0.1


def test_two_means_explains_two_over_pi_of_gaussian_variance():
    assert float(solve_two_means([Random(0).normal(1, 100_000)])[0]) == pytest.approx(2 / math.pi, abs=0.01)
