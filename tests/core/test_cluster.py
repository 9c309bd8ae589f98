"""The options passed to Ray, checked with a mock that runs tasks synchronously."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import generate_texts

import shapeprobe as sp
from shapeprobe.core.cluster import run_on_cluster


@pytest.fixture
def cluster(monkeypatch):
    def remote(**options):
        ray.options = options
        return lambda job: SimpleNamespace(remote=lambda *args: lambda: job(*args))

    ray = SimpleNamespace(resources={"CPU": 2}, remote=remote, is_initialized=lambda: True, put=lambda value: value)
    ray.cluster_resources, ray.wait, ray.get = lambda: ray.resources, lambda tasks: ([tasks[0]],), lambda task: task()
    monkeypatch.setitem(sys.modules, "ray", ray)
    return ray


@pytest.mark.parametrize(("gpus", "device", "expected_gpus"), [(2, None, 1), (2, "cpu", 0), (0, None, 0)])
def test_workers_reserve_available_gpus_and_are_reused(cluster, tiny_folder, tmp_path, gpus, device, expected_gpus):
    cluster.resources["GPU"], texts = gpus, generate_texts(5)
    acts = sp.capture(tiny_folder, texts, out=tmp_path / "acts", ray="auto", device=device)
    assert (cluster.options["num_gpus"], cluster.options["max_calls"]) == (expected_gpus, 0)
    np.testing.assert_array_equal(acts["final"], sp.capture(tiny_folder, texts, cache=False)["final"])


def test_gpu_request_fails_on_cluster_without_gpu(cluster):
    with pytest.raises(sp.InputError, match="has no GPU"):
        list(run_on_cluster("auto", max, 0, [1], gpu=True))
