"""Store operations preserve user files, and reading a damaged or replaced store raises."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import shapeprobe as sp
from shapeprobe.data.store.writer import StoreWriter

V1 = Path(__file__).parents[1] / "fixtures" / "v1"


def make_constant_activations(value, sites="s"):
    return sp.Activations({site: np.full((3, 2), value) for site in sites})


@pytest.mark.parametrize("fixture_name", ["store", "token-store"])
def test_replacing_store_preserves_user_files(tmp_path, fixture_name):
    shutil.copytree(V1 / fixture_name, tmp_path / "store")
    paths = [
        "store/labels.csv",
        "store/results/findings.json",
        "store/1/notes",
        "store/7/c/0/0",
        "store.partial/done/0",
    ]
    for name in paths:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("user data")
    make_constant_activations(5).save(tmp_path / "store")
    acts = sp.Activations.open(tmp_path / "store")
    assert (acts["s"] == 5).all() and acts.tokens is None
    assert all((tmp_path / name).read_text() == "user data" for name in paths)
    assert not any((tmp_path / name).exists() for name in ("store/1/c", "store/tokens", "store.partial2"))


def test_complete_store_named_partial_is_preserved(tmp_path):
    make_constant_activations(1).save(tmp_path / "store.partial")
    make_constant_activations(2).save(tmp_path / "store")
    assert (sp.Activations.open(tmp_path / "store.partial")["s"] == 1).all()


def test_user_file_in_partial_store_is_preserved(tmp_path, monkeypatch):
    write, note = StoreWriter.write, tmp_path / "store.partial" / "notes.txt"
    monkeypatch.setattr(StoreWriter, "write", lambda *args: note.write_text("user data") and write(*args))
    for value in (1, 2):
        make_constant_activations(value).save(tmp_path / "store")
    assert note.read_text() == "user data" and (sp.Activations.open(tmp_path / "store")["s"] == 2).all()


def test_reading_replaced_store_raises(tmp_path):
    make_constant_activations(1).save(tmp_path / "store")
    opened = sp.Activations.open(tmp_path / "store")
    with pytest.raises(sp.InputError, match="are read from"):
        opened.save(tmp_path / "store")
    assert (opened["s"] == 1).all()
    make_constant_activations(2).save(tmp_path / "store")
    with pytest.raises(sp.InputError, match="replaced or removed since it was opened"):
        opened["s"]


CORRUPTIONS = {
    "a short chunk": lambda store: (store / "1/c/0/0").write_bytes(b"1234"),
    "zeroed tokens": lambda store: (store / "tokens/c/0/0").write_bytes(bytes((store / "tokens/c/0/0").stat().st_size)),
    "no chunk": lambda store: (store / "1/c/0/0").unlink(),
    "no site": lambda store: shutil.rmtree(store / "1"),
    "invalid metadata": lambda store: (store / "1/zarr.json").write_text("{"),
    "short tokens": lambda store: (store / "tokens/c/0/0").write_bytes(b"1234"),
    "no tokens": lambda store: shutil.rmtree(store / "tokens"),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_damaged_store_gives_one_line_error_and_recapture_repairs_it(tmp_path, run, corruption):
    def run_capture():
        return sp.capture(V1 / "model", ["a cat", "a dog"], sites=["embed", "block0"], pool="tokens", out=store)

    store = tmp_path / "store"
    expected = run_capture()["block0"]
    CORRUPTIONS[corruption](store)
    status, _, errors = run("scan", store, "--labels", V1 / "texts.csv")
    assert status == 2 and errors.count("\n") == 1 and "is damaged" in errors
    np.testing.assert_array_equal(run_capture()["block0"], expected)


def test_cache_clear_preserves_user_files(tmp_path, run, monkeypatch):
    monkeypatch.setenv("SHAPEPROBE_CACHE", str(tmp_path))
    opened = sp.capture(V1 / "model", ["a cat"])
    (entry,) = (tmp_path / "activations").glob("[0-9a-f]*")
    (entry / "notes.txt").write_text("user data")
    make_constant_activations(1).save(tmp_path / "activations" / "user-store")
    assert "Removed 1 " in run("cache", "clear")[1]
    assert [path.name for path in entry.iterdir()] == ["notes.txt"]
    assert sp.Activations.open(tmp_path / "activations" / "user-store").rows == 3
    with pytest.raises(sp.InputError, match="removed"):
        opened["block0"]
