"""Every command that writes files, tested with unrelated files present, with its input as output, and when killed.

A kill leaves the file system in its current state. One run that takes a snapshot before each rename and deletion
therefore simulates a kill at each of those points.
"""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shapeprobe as sp
from shapeprobe.core.files import FINDINGS, existing, replace_outputs
from shapeprobe.core.files.commit import list_relative_files
from shapeprobe.probing.report.study import Study

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
TEXTS = f"--model {V1 / 'model'} --data {{table}}"
NUMBERS = "--data {table} --concept a --shape band --steps 2 --width 8"


@dataclass(frozen=True)
class CommandCase:
    """A command line template: ``{table}`` is the input path, and ``{n}`` a number that changes the output."""

    line: str
    out: str
    #: The files that the command writes. The first marks the output as complete.
    writes: tuple[str, ...]
    table: str = "texts.csv"


RESULTS = ("out/findings.json", "out/findings.csv", "out/report.html")
READERS = (*RESULTS, "out/readers.safetensors")
PUZZLE = ("out/model/sculpted.json", "out/train.jsonl", "out/test.jsonl", "out/model/head.safetensors")
DISCOVERY = ("out/variables.json", "out/report.html")
TIMELINE = ("out/track.json", "out/track.csv", "out/report.html")
MONITOR = ("out/monitor.json", "out/monitor.safetensors", "out/report.html")
STEER = f"steer {TEXTS} --reader {V1 / 'dog.safetensors'} --max-new-tokens 1 --dose {{n}}"
COMMANDS = {
    "scan": CommandCase(f"scan {V1 / 'store'} --site embed --labels {{table}} --seed {{n}}", "out", RESULTS),
    "explain": CommandCase(f"explain {V1 / 'store'} --site embed --labels {{table}} --seed {{n}}", "out", READERS),
    "discover": CommandCase(f"discover {V1 / 'store'} --site embed --labels {{table}} --seed {{n}}", "out", DISCOVERY),
    "audit": CommandCase(f"audit {TEXTS} --site embed --seed {{n}}", "out", READERS),
    "track": CommandCase(f"track {TEXTS} --site embed --seed {{n}}", "out", TIMELINE),
    "monitor": CommandCase(f"monitor {TEXTS} --concept dog --site embed --context none --seed {{n}}", "out", MONITOR),
    "sculpt": CommandCase(f"sculpt {NUMBERS} --seed {{n}}", "out", (*READERS, "out/head.safetensors"), "numbers.csv"),
    "puzzle": CommandCase("puzzle --model none --data {table} --seed {n}", "out", PUZZLE, "numbers.csv"),
    "study": CommandCase("study truth --data {table} --seed {n}", "out", ("out/study.json", "out/report.html")),
    "store": CommandCase(f"capture {TEXTS} --site embed --at {{n}}", "out", ("out/zarr.json", "out/0/c/0/0")),
    "npz": CommandCase(f"capture {TEXTS} --site embed --at {{n}}", "out/a.npz", ("out/a.npz",)),
    "score": CommandCase(f"score {V1 / 'dog.safetensors'} {TEXTS} --fpr 0.{{n}}", "out/a.csv", ("out/a.csv",)),
    "compare": CommandCase("compare {table} {table}", "out/a.csv", ("out/a.csv",), "findings.json"),
    "steer": CommandCase(STEER, "out/a.csv", ("out/a.csv",), "prompts.csv"),
    "export": CommandCase(STEER, "out/a.safetensors", ("out/a.safetensors",), "prompts.csv"),
}


@pytest.fixture
def command(request, tmp_path, monkeypatch, run):
    """Return the case and a function that runs it in ``tmp_path/here``. Slow steps that write nothing are mocked."""
    from shapeprobe.auditing.audit import audit

    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    pd.read_csv(V1 / "texts.csv").assign(**{"2": 0, "3": 1}).to_csv("texts.csv", index=False)
    pd.read_csv(V1 / "texts.csv")[:2].to_csv("prompts.csv", index=False)
    shutil.copy(V1 / "findings" / "findings.json", here)
    labels = np.random.default_rng(0).integers(2, size=(200, 2))
    noisy = labels + 0.05 * np.random.default_rng(1).standard_normal(labels.shape)
    pd.DataFrame(noisy).add_prefix("x").assign(a=labels[:, 0], b=labels[:, 1]).to_csv("numbers.csv", index=False)

    make_puzzle = sp.make_puzzle
    monkeypatch.setattr(sp, "make_puzzle", lambda *args, **kwargs: make_puzzle(*args, steps=1, **kwargs), raising=False)
    monkeypatch.setattr("shapeprobe.sculpting.sculpt.audit", lambda *args, **kw: audit(*args, causal="none", **kw))
    monkeypatch.setattr("shapeprobe.studies.truth.run_study", lambda *args, **kw: Study(f"A study of {args}", {}, []))
    # sculpt saves a complete run, and the CLI then saves it again with the command line added.
    monkeypatch.setattr("shapeprobe.cli.options.get_command_line", lambda: None)
    case = COMMANDS[request.param]

    def run_command(table=case.table, out=case.out, n=2):
        option = "--export" if request.param == "export" else "--out"
        return run(*case.line.format(table=table, n=n).split(), option, out)

    return case, run_command


def read_files(directory):
    return {
        name: (directory / name).read_bytes() for name in list_relative_files(directory) if not name.endswith(".lock")
    }


def create_unrelated_files(rng):
    """Create random files with names similar to output names, in output directories. Return their content by path."""
    directories = ["out", "out/model", "out/0", "out/done", "out.partial", "out.partial/done", "out/.hidden"]
    names = ["labels.csv", "notes", "findings.json.bak", "report.htm", ".old", "data.json", "weights.safetensors"]
    paths = [Path(rng.choice(directories), rng.choice(names)) for _ in range(12)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(rng.bytes(20))
    return {path.as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("command", COMMANDS, indirect=True)
def test_unowned_or_input_file_is_rejected_before_computation(command, monkeypatch):
    case, run_command = command
    for reader in ("runtime.model.load_network", "data.examples.Examples.read", "studies.truth.run_study"):
        monkeypatch.setattr(
            f"shapeprobe.{reader}", lambda *args, **kwargs: pytest.fail("computation started before the output check")
        )
    Path("linked").symlink_to("out")
    for name in case.writes:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(case.table, name)
        Path("soft").symlink_to(name), os.link(name, "hard")
        before = {name: Path(name).read_bytes() for name in (name, "soft", "hard")}
        for table in (case.table, name, f"out/../{name}", Path(name).absolute(), "soft", "hard"):
            for out in (case.out, case.out.replace("out", "linked", 1)):
                status, _, errors = run_command(table, out)
                assert status == 2 and errors.count("\n") == 1 and "will not be replaced" in errors
        assert {name: Path(name).read_bytes() for name in before} == before and len(
            list_relative_files(Path("out"))
        ) == 1
        shutil.rmtree("out"), Path("soft").unlink(), Path("hard").unlink()


@pytest.mark.parametrize("command", COMMANDS, indirect=True)
def test_kill_at_any_point_preserves_unrelated_files_and_complete_run(command, tmp_path, monkeypatch):
    (case, run_command), here, snapshots = command, Path.cwd(), []
    assert run_command()[0] in (0, 1)
    unrelated = create_unrelated_files(np.random.default_rng(list(case.line.encode()[:4])))
    unrelated |= {
        name: Path(name).read_bytes() for name in ("texts.csv", "numbers.csv", "prompts.csv", "findings.json")
    }

    def read_outputs(directory):
        return {f"out/{n}": data for n, data in read_files(directory / "out").items() if f"out/{n}" not in unrelated}

    def wrap_with_snapshot(change):
        def snapshot_and_call(path, *args, **kwargs):
            # Zarr's own renames, on other threads, are inside the unfinished store.
            if Path(path).absolute().is_relative_to(here) and not str(path).endswith(".partial"):
                snapshots.append(shutil.copytree(here, tmp_path / str(len(snapshots)), copy_function=os.link))
            return change(path, *args, **kwargs)

        return snapshot_and_call

    old = read_outputs(here)
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        assert run_command(n=3)[0] in (0, 1)
    new = read_outputs(here)
    assert set(case.writes) <= set(new) and snapshots
    for directory in (*snapshots, here):
        assert all((directory / name).read_bytes() == data for name, data in unrelated.items())
        actual = read_outputs(directory)
        assert actual.items() <= old.items() or actual.items() <= new.items()
        existing(directory / case.out)
        assert read_outputs(directory) in (old, new)

    # An owned output file is also rejected when it is passed as an input.
    status, _, errors = run_command(table=case.writes[-1])
    assert status == 2 and "is an input" in errors and read_outputs(here) == new


KILL_SCRIPT = """
import itertools, os, signal, sys
from shapeprobe.core.files import SCAN, replace_outputs
replace, calls = os.replace, itertools.count()
os.replace = lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == int(sys.argv[2]) else replace(*args)
with replace_outputs(sys.argv[1], SCAN) as new:
    for name in SCAN.names:
        (new / name).write_text(sys.argv[2])
"""


@pytest.mark.parametrize("kill_index", [0, 2, 8])
def test_next_run_succeeds_after_sigkill(tmp_path, kill_index):
    with replace_outputs(tmp_path, FINDINGS) as staged:
        shutil.copytree(V1 / "findings", staged, dirs_exist_ok=True)
    statuses = [
        subprocess.run([sys.executable, "-c", KILL_SCRIPT, tmp_path, str(n)]).returncode for n in (kill_index, -1)
    ]
    assert statuses == [-signal.SIGKILL, 0]
    assert read_files(tmp_path) == dict.fromkeys(["findings.json", "findings.csv", "report.html"], b"-1")
