import numpy as np
import pytest
import torch
from conftest import build_tiny_model, make_tokenizer
from torch import nn

import shapeprobe as sp


def test_attribution_is_exact_in_a_linear_network():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Flatten(), nn.Linear(12, 1))
    arguments = (network, torch.randn(5, 4, 3), torch.randn(5, 4, 3))
    estimate, exact = (
        function(*arguments, output=0, sites=["0", "1", "1-0"]) for function in (sp.attribute, sp.patch_sweep)
    )
    torch.testing.assert_close(estimate.effect, exact.effect, atol=1e-5, rtol=1e-4)
    assert estimate.confirmed["patched"].tolist() == pytest.approx(estimate.confirmed["estimate"].tolist(), abs=1e-5)


def test_attribution_handles_an_output_saturated_at_both_endpoints():
    network = nn.Sequential(nn.Identity(), nn.Tanh())
    sweep = sp.attribute(network, torch.full((1, 1), -8.0), torch.full((1, 1), 8.0), output=0, sites="0")
    assert float(sweep.effect) == pytest.approx(1, abs=0.01)


def test_attribution_correlates_with_patching_in_a_transformer():
    model = sp.load(
        build_tiny_model("llama", "AutoModelForCausalLM", initializer_range=0.1), tokenizer=make_tokenizer()
    )
    arguments = (model, ["a cat sat on", "the big log ran"], ["a dog sat on", "the red log ran"])
    options = {"output": {0: "is", 1: "are"}, "sites": ["embed", "block*", "mlp*", "attn1.head*"]}
    estimate, exact = sp.attribute(*arguments, **options), sp.patch_sweep(*arguments, **options).to_frame()
    assert np.corrcoef(estimate.effect.flatten(), exact.to_numpy().ravel())[0, 1] > 0.95
    for cell in estimate.confirmed.itertuples():
        assert cell.patched == pytest.approx(exact.loc[cell.site, cell.position], abs=1e-4)
    assert len(estimate.confirmed) == 5 and "<svg" in estimate._repr_html_()
