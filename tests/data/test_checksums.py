"""Errors for corrupt files and failed writes name the file."""

import errno
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from safetensors.torch import load_file

import shapeprobe as sp
from shapeprobe.core.files import SCAN, replace_outputs, write_text
from shapeprobe.data.store.tensors import read_tensors, write_tensors
from shapeprobe.runtime.loading.sculpted import load_sculpted, save_sculpted

FIXTURES = Path(__file__).parents[1] / "fixtures"
VALUES = np.random.default_rng(0).standard_normal((300, 4)).astype(np.float32)


def zero_last_bytes(path, byte_count):
    path.write_bytes(path.read_bytes()[:-byte_count] + bytes(byte_count))


def test_zeroed_reader_monitor_and_sculpted_model_fail_checksum(tmp_path):
    sp.load_reader(FIXTURES / "v1" / "dog.safetensors").save(tmp_path / "reader.safetensors")
    sp.load_monitor(FIXTURES / "v2" / "monitor").save(tmp_path / "monitor.safetensors")
    save_sculpted(tmp_path, *load_sculpted(FIXTURES / "v1" / "sculpted-state"))
    loaders = {"reader": sp.load_reader, "monitor": sp.load_monitor, "head": lambda path: sp.load(path.parent)}
    for name, load_path in loaders.items():
        load_path(path := tmp_path / f"{name}.safetensors")
        zero_last_bytes(path, 16)
        with pytest.raises(sp.InputError, match=f"{re.escape(str(path))}.*checksum"):
            load_path(path)


def test_bit_flips_never_yield_corrupt_tensors(tmp_path):
    tensors = {"a": torch.arange(3.0), "b": torch.tensor(True), "c": torch.ones(0, 2), "d": torch.ones(2).bfloat16()}
    write_tensors(tmp_path / "intact.safetensors", tensors, {"shapeprobe": json.dumps({"offset": 0.25})})
    intact, damaged = (tmp_path / "intact.safetensors").read_bytes(), tmp_path / "damaged.safetensors"
    torch.testing.assert_close(load_file(tmp_path / "intact.safetensors"), tensors)
    accepted = []
    for index in range(len(intact)):
        damaged.write_bytes(intact[:index] + bytes([intact[index] ^ 1]) + intact[index + 1 :])
        try:
            torch.testing.assert_close(read_tensors(damaged), tensors, rtol=0, atol=0)
        except sp.InputError:
            continue
        accepted.append(intact[index])
    # Only a change to the checksum's own key is undetected, and that leaves every value intact.
    assert bytes(accepted) == b"shapeprobe-sha256"


def test_equal_contents_give_equal_files(tmp_path):
    for index in range(8):
        write_tensors(tmp_path / f"{index}.safetensors", {"a": torch.ones(1)}, {"x": "é", "y": "2"})
    assert len({path.read_bytes() for path in tmp_path.glob("*.safetensors")}) == 1


@pytest.mark.parametrize("chunk", ["0/c/0/0", "input_hashes/c/0"])
def test_checksum_error_names_zeroed_chunk(tmp_path, chunk):
    sp.Activations({"site": VALUES}, input_hashes=np.arange(300, dtype=np.uint64)).save(tmp_path / "store")
    zero_last_bytes(tmp_path / "store" / chunk, 64)
    with pytest.raises(sp.InputError, match=f"checksum of {re.escape(str(tmp_path / 'store' / chunk))} "):
        sp.Activations.open(tmp_path / "store")["site"]


def test_zeroed_cache_entry_is_captured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAPEPROBE_CACHE", str(tmp_path))
    expected = sp.capture(FIXTURES / "v1" / "model", ["a cat", "a dog"], sites="embed")["embed"]
    zero_last_bytes(next(tmp_path.glob("activations/*/0/c/0/0")), 16)
    actual = sp.capture(FIXTURES / "v1" / "model", ["a cat", "a dog"], sites="embed")["embed"]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("byte_count", [1, 30, 55, 64, 200, 2000])
def test_zeroed_npz_raises(tmp_path, byte_count):
    sp.Activations({"site": VALUES}, {"pool": "last"}).save(path := tmp_path / "acts.npz")
    zero_last_bytes(path, byte_count)
    with pytest.raises(sp.InputError, match=re.escape(str(path))):
        sp.Activations.open(path)


def test_store_ignores_the_default_zarr_format(tmp_path):
    with zarr.config.set({"default_zarr_format": 2}):
        for _ in range(2):
            sp.Activations({"site": VALUES}).save(tmp_path / "store")
            np.testing.assert_array_equal(sp.Activations.open(tmp_path / "store")["site"], VALUES)


def test_reader_rejects_npz_from_another_model_or_pooling(tmp_path):
    model, texts = FIXTURES / "v1" / "model", ["a cat", "the dog"]
    reader = sp.load_reader(FIXTURES / "v1" / "dog.safetensors")
    (shutil.copytree(model, tmp_path / "other") / "added_tokens.json").write_text("{}")
    sp.capture(model, texts, sites="embed", pool="last", out=tmp_path / "same.npz")
    assert len(reader.score(tmp_path / "same.npz")) == 2
    for source, pool, difference in [(model, "mean", "pooling"), (tmp_path / "other", "last", "model")]:
        sp.capture(source, texts, sites="embed", pool=pool, out=tmp_path / "other.npz")
        with pytest.raises(sp.InputError, match=f"another {difference}"):
            reader.score(tmp_path / "other.npz")


def test_failed_write_names_its_destination(tmp_path):
    resource = pytest.importorskip("resource")

    def write_report(directory):
        with replace_outputs(directory, SCAN) as staged:
            write_text(staged / "report.html", "x" * 5000)

    save_activations = sp.Activations({"site": VALUES}).save
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for write, name, failed in [(write_report, "out", "out/report.html"), (save_activations, "a.npz", "a.npz")]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            with pytest.raises(OSError) as raised:
                write(tmp_path / name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(tmp_path / failed))
