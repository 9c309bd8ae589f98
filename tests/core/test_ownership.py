"""Writes replace only files in the manifest, never overwrite an input, and replace a run atomically."""

import itertools
import json
import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shapeprobe as sp
from shapeprobe.core import files
from shapeprobe.core.files import FINDINGS, PUZZLE, SCAN, SCULPTURE, STUDY, replace_outputs, write_text
from shapeprobe.core.files.manifest import get_metadata_directory

V1 = Path(__file__).parents[1] / "fixtures" / "v1"


def read_files(directory):
    """Return the content of every file outside the metadata directory, by relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file() and ".shapeprobe" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_run(directory, kind, names, text="new", **options):
    with replace_outputs(directory, kind, **options) as new:
        for name in names:
            write_text(new / name, text)


def test_run_replaces_only_unmodified_files_of_previous_run(tmp_path):
    write_run(tmp_path, SCULPTURE, SCULPTURE.names, "old")
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "columns.csv").write_text("mine, once edited")
    write_text(tmp_path / "scores.csv", "saved on its own")
    write_run(tmp_path, SCAN, SCAN.names)
    assert read_files(tmp_path) == {
        **dict.fromkeys(SCAN.names, b"new"),
        **dict.fromkeys(["sculpted.json", "head.safetensors"], b"old"),
        "notes.txt": b"mine",
        "columns.csv": b"mine, once edited",
        "scores.csv": b"saved on its own",
    }
    with pytest.raises(sp.InputError, match=r"columns\.csv has changed"):
        files.check_directory(tmp_path, FINDINGS)


@pytest.mark.parametrize("name", [*SCULPTURE.names, *PUZZLE.names, "study.json", "model"])
def test_user_file_with_output_name_is_not_overwritten(tmp_path, name):
    text = '{"schema": 1, "findings": []}'
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    kind = next(kind for kind in (SCULPTURE, STUDY, PUZZLE) if name in kind.names or kind is PUZZLE)
    for write in (lambda: write_run(tmp_path, kind, kind.names), lambda: write_text(tmp_path / name, "new")):
        with pytest.raises(sp.InputError, match="will not be replaced"):
            write()
    assert read_files(tmp_path) == {name: text.encode()} and not (tmp_path / ".shapeprobe").exists()


@pytest.mark.parametrize(
    ("directory", "kind"),
    [("findings", SCAN), ("scan", STUDY), ("study", FINDINGS), ("sculpted-state", SCULPTURE), ("puzzle", PUZZLE)],
)
def test_output_without_manifest_is_rejected_and_unchanged(tmp_path, directory, kind):
    shutil.copytree(V1 / directory, tmp_path, dirs_exist_ok=True)
    with pytest.raises(sp.InputError, match="will not be replaced; move or delete it"):
        write_run(tmp_path, kind, kind.names)
    assert read_files(tmp_path) == read_files(V1 / directory)


def test_single_file_write_replaces_only_empty_or_single_role_files(tmp_path):
    write_run(tmp_path, SCAN, SCAN.names, "old")
    with pytest.raises(sp.InputError, match="part of the results"):
        write_text(tmp_path / "findings.csv", "new")
    (tmp_path / "empty.csv").touch()
    for text in ("first", "second"):
        write_text(tmp_path / "empty.csv", text)
    assert read_files(tmp_path) == {"empty.csv": b"second", **dict.fromkeys(SCAN.names, b"old")}


def test_file_created_during_run_is_not_overwritten(tmp_path):
    with pytest.raises(sp.InputError, match="will not be replaced"), replace_outputs(tmp_path, SCAN) as new:
        write_text(new / "report.html", "new")
        (tmp_path / "report.html").write_text("mine")
    assert read_files(tmp_path) == {"report.html": b"mine"}


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_owned_file_is_not_removed_when_linked_as_input(tmp_path, link):
    write_run(tmp_path / "out", FINDINGS, FINDINGS.names)
    link(tmp_path / "out" / "columns.csv", tmp_path / "labels.csv")
    # A scan would remove it as stale.
    with pytest.raises(sp.InputError, match="is an input"):
        write_run(tmp_path / "out", SCAN, SCAN.names, inputs=[None, [tmp_path / "labels.csv"]])


def test_write_follows_and_preserves_symlink(tmp_path):
    acts = sp.Activations({"s": np.ones((2, 2))})
    writers = {"results": lambda path: write_run(path, SCAN, SCAN.names), "store": acts.save, "a.npz": acts.save}
    for name, write in writers.items():
        if "." not in name:
            (tmp_path / f"real-{name}").mkdir()
        (tmp_path / name).symlink_to(f"real-{name}")
        for _ in range(2):
            write(tmp_path / name)
        assert (tmp_path / name).is_symlink()
    assert set(read_files(tmp_path / "real-results")) == set(SCAN.names)
    assert sp.Activations.open(tmp_path / "real-store").rows == sp.Activations.open(tmp_path / "real-a.npz").rows == 2


def test_manifest_entries_outside_directory_are_ignored(tmp_path):
    write_run(tmp_path / "out", SCAN, ["findings.json"], "same")
    (tmp_path / "mine.txt").write_text("same")
    (tmp_path / "out" / "up").symlink_to(tmp_path)
    path = tmp_path / "out" / ".shapeprobe" / "manifest.json"
    entry = json.loads(path.read_text())["files"]["findings.json"]
    names = ["findings.json", "../mine.txt", "up/mine.txt", str(tmp_path / "mine.txt")]
    path.write_text(json.dumps({"version": 1, "files": dict.fromkeys(names, entry)}))
    write_run(tmp_path / "out", SCAN, ["findings.json"])
    assert (tmp_path / "mine.txt").read_text() == "same"


def test_keyboard_interrupt_at_any_rename_leaves_complete_run(tmp_path, monkeypatch):
    old, new, replace = dict.fromkeys(FINDINGS.names, b"old"), dict.fromkeys(SCAN.names, b"new"), os.replace
    outcomes = []
    for interrupt_index in itertools.count():
        write_run(tmp_path, FINDINGS, FINDINGS.names, "old")
        calls = itertools.count()

        def replace_or_interrupt(*args, calls=calls, interrupt_index=interrupt_index):
            if next(calls) == interrupt_index:
                raise KeyboardInterrupt
            replace(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_or_interrupt)
            try:
                write_run(tmp_path, SCAN, SCAN.names)
                break
            except KeyboardInterrupt:
                outcomes.append(read_files(tmp_path))
    assert all(outcome in (old, new) for outcome in outcomes) and old in outcomes and new in outcomes


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_safetensors_respect_umask_and_allow_shared_tensors(tmp_path, umask):
    vector, previous_umask = torch.arange(4.0), os.umask(umask)
    try:
        sp.export_directions({"block1": vector, "block2": vector}, tmp_path / "both.safetensors")
        sp.load_reader(V1 / "dog.safetensors").save(tmp_path / "reader.safetensors")
    finally:
        os.umask(previous_umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.safetensors")} == {0o666 & ~umask}
    exported = load_file(tmp_path / "both.safetensors")
    assert {site: value.tolist() for site, value in exported.items()} == {f"block{i}": [0, 1, 2, 3] for i in (1, 2)}


@pytest.mark.parametrize("workflow", [sp.scan, sp.explain])
def test_result_save_does_not_overwrite_inputs(tmp_path, workflow):
    y = np.arange(200) % 2
    write_run(tmp_path, FINDINGS, ["columns.csv"], "y\n" + "\n".join(map(str, y)))
    x = y[:, None] + 0.1 * np.random.default_rng(0).standard_normal((200, 3))
    with pytest.raises(sp.InputError, match="is an input"):
        workflow({"s": x}, tmp_path / "columns.csv").save(tmp_path)
    assert list(read_files(tmp_path)) == ["columns.csv"]


def test_other_users_manifest_in_shared_directory_is_ignored(tmp_path, monkeypatch):
    write_text(tmp_path / "theirs.csv", "theirs")
    manifest = (tmp_path / ".shapeprobe" / "manifest.json").read_bytes()
    tmp_path.chmod(0o1777)
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert get_metadata_directory(tmp_path).name == f".shapeprobe-{os.getuid()}"
    with pytest.raises(sp.InputError, match="will not be replaced"):
        write_text(tmp_path / "theirs.csv", "mine")
    assert (tmp_path / ".shapeprobe" / "manifest.json").read_bytes() == manifest
