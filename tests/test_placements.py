"""Runs a subset of the grid in ``placements.py``; ``make quality`` runs all of it."""

import pytest
import torch
from fake_devices import simulate_devices
from placements import CALLS, COVERED, LABELS, SETTINGS, DeviceSetting, X, results_match, run_call

import shapeprobe as sp

QUICK = {
    "two GPUs": ["align", "intervene", "patch", "steer", "capture"],
    "model left on the CPU": ["audit: head", "LinearProbe"],
    "second GPU": ["discover", "eraser", "capture: tokens", "sculpt: update"],
    "Apple GPU": ["explain", "patch_sweep", "direction"],
    "inference mode": ["explain", "steer", "align"],
    "float64 by default": ["explain", "MLPProbe"],
}


def test_every_public_name_is_in_the_grid():
    assert set(sp.__all__) - {name.partition(":")[0] for name in CALLS} - COVERED == set()


@pytest.mark.parametrize(("setting", "name"), [(setting, name) for setting in QUICK for name in QUICK[setting]])
def test_result_matches_cpu_reference(setting, name, tmp_path):
    assert results_match(
        run_call(name, SETTINGS[setting], tmp_path / "actual"), run_call(name, DeviceSetting(), tmp_path / "expected")
    )


@pytest.mark.parametrize(
    "invalid_operation",
    [
        lambda x: x + torch.ones(2),
        lambda x: x[:1] * x.to("cuda:1")[:1],
        lambda x: torch.ones(2)[x.long()],
        lambda x: x.numpy(),
        lambda x: torch.rand(2, device=x.device, generator=torch.Generator()),
        lambda x: x.to("cuda:2"),
    ],
)
def test_fake_devices_reject_invalid_operations(invalid_operation):
    with simulate_devices("cuda", 2):
        x = torch.ones(2, device="cuda")
        assert (x * torch.tensor(2.0))[torch.tensor([1])].cpu().numpy().tolist() == [2]
        with pytest.raises((RuntimeError, TypeError)):
            invalid_operation(x)


def test_reseeding_fake_device_is_detected():
    with pytest.raises(AssertionError, match="reseeded"), simulate_devices(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)


@pytest.mark.parametrize(("device", "expected"), [(None, "auto"), ("cuda", "auto"), ("cuda:1", torch.device("cuda:1"))])
def test_device_map_is_auto_unless_gpu_index_is_given(device, expected, tiny_folder, monkeypatch):
    from transformers import GPT2LMHeadModel

    def raise_device_map(*args, device_map, **kwargs):
        raise LookupError(device_map)

    monkeypatch.setattr(GPT2LMHeadModel, "from_pretrained", raise_device_map)
    with simulate_devices("cuda", 2), pytest.raises(LookupError) as error_info:
        _ = sp.load(tiny_folder, device=device).body
    assert error_info.value.args == (expected,)


def test_fitting_ignores_autocast_and_the_default_device():
    expected = sp.scan({"s": X}, LABELS, concepts="east").to_frame()
    with torch.autocast("cpu"), torch.device("meta"):
        actual = sp.scan({"s": X}, LABELS, concepts="east")
        assert torch.is_autocast_enabled("cpu") and torch.ones(1).is_meta
    assert actual.to_frame().equals(expected)
