import pytest
import torch
from conftest import build_tiny_model

import shapeprobe as sp


@pytest.mark.parametrize("pool", ["last", "mean", "first"])
def test_pooling_external_arrays_requires_mask(pool):
    hidden = torch.randn(3, 4, 5)
    with pytest.raises(sp.InputError, match="may hold padding"):
        sp.Activations.open({"resid": hidden}, pool=pool)
    expected = {"last": hidden[:, -1], "mean": hidden.mean(1), "first": hidden[:, 0]}[pool]
    torch.testing.assert_close(sp.Activations.open({"resid": hidden}, pool=pool, mask=True).tensor("resid"), expected)


def test_suspected_padding_without_mask_raises():
    hidden = torch.randn(3, 4, 5)
    assert sp.Activations.open({"resid": hidden}).rows == 12
    hidden[1, 2:] = 0
    with pytest.raises(sp.InputError, match="may hold padding"):
        sp.Activations.open({"resid": hidden})


def test_hidden_states_give_one_site_for_each_layer():
    output = build_tiny_model("llama")(torch.tensor([[3, 4, 5], [6, 7, 8]]), output_hidden_states=True)
    for source in (output.hidden_states, list(output.hidden_states), output):
        activations = sp.Activations.open(source, pool="last", mask=True)
        assert [site for site in activations if site != "last_hidden_state"] == ["layer0", "layer1", "layer2"]
        for index, layer in enumerate(output.hidden_states):
            torch.testing.assert_close(activations.tensor(f"layer{index}"), layer[:, -1].detach())


def test_layers_of_unequal_length_require_pooling():
    layers = (torch.randn(2, 16, 3), torch.randn(2, 4, 6), torch.randn(2, 4, 6))
    torch.testing.assert_close(sp.Activations.open(layers, pool="mean", mask=True).tensor("layer0"), layers[0].mean(1))
    with pytest.raises(sp.InputError, match=r"differ in sequences × positions \(2 × 4, 2 × 16\)"):
        sp.Activations.open(layers)
    with pytest.raises(sp.InputError, match=r"activations\[0\] is not an array"):
        sp.Activations.open((layers, layers))
