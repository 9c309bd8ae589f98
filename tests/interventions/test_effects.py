import pytest
import torch
from scipy import stats

from shapeprobe.interventions.effects import PairSampling
from shapeprobe.runtime.outputs import OtherOutputs
from shapeprobe.runtime.side_effects import SideEffects


def test_independent_pairs_give_the_student_t_interval():
    values = torch.randn(30, generator=torch.Generator().manual_seed(0))
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert PairSampling.from_groups(torch.arange(30)).estimate_mean(values).interval == pytest.approx(
        list(expected), abs=1e-5
    )


def test_intervals_have_nominal_coverage_with_shared_rows():
    """Each group is the base of some pairs and the source of others, so the pairs are far from independent."""
    generator, groups, covered_count = torch.Generator().manual_seed(0), torch.arange(200) % 20, 0
    for _ in range(300):
        sources, group_effects = (
            groups[torch.randperm(200, generator=generator)],
            torch.randn(2, 20, generator=generator),
        )
        denominators, numerators = 4 + group_effects[:, groups] + group_effects[:, sources]
        ratio = PairSampling(torch.full((200,), 1 / 200), groups, sources).estimate_ratio(numerators / 2, denominators)
        covered_count += ratio.low < 0.5 < ratio.high
    assert 0.91 < covered_count / 300 < 0.99


def test_side_effects_report_the_worst_output_and_match_scipy_divergence():
    before = torch.tensor([[[0.7, 0.3, 0.0], [0.5, 0.3, 0.2]]])
    after = torch.tensor([[[0.2, 0.8, 0.0], [0.5, 0.3, 0.2]]])
    side_effects = SideEffects.from_batches([(OtherOutputs((before.log(),)), OtherOutputs((after.log(),)))])
    assert side_effects.unchanged_fraction == 0 and side_effects.divergence == pytest.approx(
        stats.entropy(before[0, 0], after[0, 0]), rel=1e-5
    )
    assert SideEffects.from_batches([(OtherOutputs(), OtherOutputs())]) == (None, None)
