import errno
import json
import multiprocessing
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import build_tiny_model, generate_texts, make_tokenizer
from torch import nn

import shapeprobe as sp
from shapeprobe.data.store import writer
from shapeprobe.data.store.writer import StoreWriter
from shapeprobe.runtime.capture_job import CaptureJob

TEXTS = generate_texts(300, longest=7)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(writer, "PART_BYTES", 1)


def assert_same_activations(first, second):
    assert list(first) == list(second)
    for site in first:
        np.testing.assert_allclose(first[site], second[site], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("pool", ["mean", "tokens"])
@pytest.mark.parametrize("name", ["store", "acts.npz"])
def test_saved_capture_equals_in_memory_capture(tiny_folder, tmp_path, small_parts, pool, name):
    in_memory = sp.capture(tiny_folder, TEXTS, pool=pool, cache=False)
    sp.capture(tiny_folder, TEXTS, pool=pool, out=tmp_path / name)
    assert_same_activations(sp.Activations.open(tmp_path / name), in_memory)
    np.testing.assert_array_equal(sp.Activations.open(tmp_path / name).tokens, in_memory.tokens)


def test_cache_hits_on_the_same_content_and_misses_on_any_change(tiny_folder, tmp_path, monkeypatch, run):
    model, loads = tmp_path / "model", []
    shutil.copytree(tiny_folder, model)
    prepare = CaptureJob.prepare
    monkeypatch.setattr(CaptureJob, "prepare", lambda *args: loads.append(1) or prepare(*args))
    monkeypatch.setenv("SHAPEPROBE_CACHE", str(tmp_path / "cache"))

    def is_cache_miss(texts=("a cat", "a dog"), **options):
        before = len(loads)
        sp.capture(model, list(texts), **options)
        return len(loads) > before

    assert is_cache_miss() and not is_cache_miss()
    assert (
        is_cache_miss(["a dog", "a cat"])
        and is_cache_miss(pool="first")
        and is_cache_miss(sites="mlp0")
        and is_cache_miss(at=0)
    )
    build_tiny_model("gpt2", "AutoModelForCausalLM", initializer_range=0.3).save_pretrained(model)
    assert is_cache_miss() and not is_cache_miss()
    make_tokenizer(model_max_length=30).save_pretrained(model)
    assert is_cache_miss()
    assert len(json.loads(run("cache", "--json")[1])["entries"]) == 7
    assert "Removed 7" in run("cache", "clear")[1] and is_cache_miss()


def test_modified_module_invalidates_store(tmp_path):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.LeakyReLU(0.1)), torch.randn(9, 3)
    for change in (
        lambda: None,
        lambda: model[0].bias.data.add_(1),
        lambda: model[0].register_forward_hook(lambda m, a, out: -out),
    ):
        change()
        np.testing.assert_allclose(sp.capture(model, x, out=tmp_path / "store")["1"], model(x).detach(), atol=1e-6)


def test_full_disk_preserves_previous_store_and_capture_resumes(tiny_folder, tmp_path, small_parts, monkeypatch):
    previous = sp.capture(tiny_folder, TEXTS[:5], out=tmp_path / "store")["block0"]
    write, written = StoreWriter.write, []

    def write_until_disk_full(self, part, values):
        if part == 3 and 3 not in written:
            written.append(part)
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(part)
        write(self, part, values)

    monkeypatch.setattr(StoreWriter, "write", write_until_disk_full)
    with pytest.raises(sp.InputError, match="disk is full"):
        sp.capture(tiny_folder, TEXTS, out=tmp_path / "store")
    np.testing.assert_array_equal(sp.Activations.open(tmp_path / "store")["block0"], previous)
    with pytest.raises(sp.InputError, match="unfinished"):
        sp.Activations.open(tmp_path / "store.partial")
    assert_same_activations(
        sp.capture(tiny_folder, TEXTS, out=tmp_path / "store"), sp.capture(tiny_folder, TEXTS, cache=False)
    )
    assert written == [0, 1, 2, 3, 3, 4]


def test_insufficient_disk_space_raises_before_writing(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(10, 5, 5))
    with pytest.raises(sp.InputError, match=r"need .* GB"):
        sp.capture(tiny_folder, TEXTS, out=tmp_path / "store")
    assert not (tmp_path / "store.partial").exists()


def test_non_store_directory_is_not_replaced(tmp_path):
    (tmp_path / "notes.txt").write_text("user data")
    with pytest.raises(sp.InputError, match="will not be replaced"):
        sp.Activations({"s": np.ones((2, 2))}).save(tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "user data"


def test_concurrent_writers_produce_correct_store(tiny_folder, tmp_path, small_parts):
    models, results = [sp.load(tiny_folder) for _ in range(2)], []
    assert all(model.body for model in models)
    threads = [
        threading.Thread(target=lambda m=m: results.append(sp.capture(m, TEXTS, out=tmp_path / "store")))
        for m in models
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 2
    assert_same_activations(results[0], sp.capture(tiny_folder, TEXTS, cache=False))


def _capture_numbers(path, ready):
    writer.PART_BYTES = 1
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    nn.init.eye_(model[0].weight), nn.init.zeros_(model[0].bias)
    ready.set()
    sp.capture(model, torch.arange(6000.0).view(-1, 4) / 6000, out=path)


def test_capture_resumes_after_sigkill_at_random_times(tmp_path, small_parts):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["test_store", "shapeprobe.runtime.capture", "zarr", "sympy"])
    _capture_numbers(tmp_path / "warm", context.Event())
    started = time.perf_counter()
    _capture_numbers(tmp_path / "reference", context.Event())
    duration, interrupted = time.perf_counter() - started, 0
    expected = sp.Activations.open(tmp_path / "reference")
    for number, delay in enumerate(np.random.default_rng(0).uniform(0, 1.2 * duration, 20)):
        path, ready = tmp_path / f"store{number}", context.Event()
        process = context.Process(target=_capture_numbers, args=(path, ready))
        process.start()
        assert ready.wait(60)
        time.sleep(delay)
        if process.is_alive():
            os.kill(process.pid, signal.SIGKILL)
        process.join()
        if not path.exists():
            interrupted += 1
            with pytest.raises(sp.InputError):
                sp.Activations.open(path)
        _capture_numbers(path, context.Event())
        assert all(np.array_equal(sp.Activations.open(path)[site], expected[site]) for site in expected)
    assert interrupted


def test_newer_store_version_raises(tmp_path):
    sp.Activations({"s": np.ones((2, 2))}).save(tmp_path / "store")
    header = tmp_path / "store" / "zarr.json"
    header.write_text(header.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(sp.InputError, match="upgrade"):
        sp.Activations.open(tmp_path / "store")


def test_ray_gives_the_same_results_when_a_worker_is_killed(tmp_path, small_parts):
    ray = pytest.importorskip("ray")
    driver, marker = os.getpid(), str(tmp_path / "killed")

    class CrashingModule(nn.Module):
        def forward(self, x):
            if os.getpid() != driver and (x[:, 0] == 200).any() and not Path(marker).exists():
                Path(marker).touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return x.sin()

    x = torch.cat([torch.arange(400.0)[:, None], torch.randn(400, 3, generator=torch.Generator().manual_seed(0))], 1)
    labels = {"y": x[:, 1] > 0}
    ray.init(address="local", num_cpus=2, include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    try:
        distributed = sp.capture(CrashingModule(), x, out=tmp_path / "store", ray="auto")
        findings = sp.explain(distributed, labels, ray="auto")
    finally:
        ray.shutdown()
    assert Path(marker).exists()
    assert_same_activations(distributed, sp.capture(CrashingModule(), x))
    for remote, local in zip(findings, sp.explain(distributed, labels), strict=True):
        assert (remote.shape, remote.accuracy) == (local.shape, pytest.approx(local.accuracy))
