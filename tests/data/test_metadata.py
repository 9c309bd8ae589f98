"""Provenance and the per-input arrays round-trip through a store and an ``.npz`` file."""

import zipfile

import numpy as np
import pytest

import shapeprobe as sp


@pytest.mark.parametrize("name", ["store", "acts.npz"])
def test_metadata_round_trips(tmp_path, name):
    rng, row_count = np.random.default_rng(0), 5000
    arrays = {
        "tokens": np.repeat(np.arange(row_count, dtype=np.int32)[:, None], 5, 1),
        "input_hashes": rng.integers(1, 2**64, row_count, dtype=np.uint64),
        "token_statistics": rng.integers(-1, 99, (row_count, 3), dtype=np.int32),
        "token_ids": rng.integers(99, size=row_count, dtype=np.int32),
    }
    provenance = {"name": "org/model", "pool": "tokens"}
    sp.Activations({"site": np.ones((row_count, 2))}, provenance, **arrays).save(tmp_path / name)
    opened = sp.Activations.open(tmp_path / name)
    assert (list(opened), opened.provenance) == (["site"], provenance)
    for attribute, expected in arrays.items():
        np.testing.assert_array_equal(getattr(opened, attribute), expected, strict=True)


def test_npz_is_a_valid_zip_of_sites_only(tmp_path):
    sp.Activations({"site": np.ones((4, 2))}, {"pool": "last"}).save(tmp_path / "acts.npz")
    with zipfile.ZipFile(tmp_path / "acts.npz") as archive:
        assert (archive.testzip(), archive.namelist()) == (None, ["site.npy"])
