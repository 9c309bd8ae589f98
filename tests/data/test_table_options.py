"""Every command passes the table options to the reader, and reports omitted lines."""

import json

import numpy as np
import pytest
from typer.main import get_command

import shapeprobe as sp
from shapeprobe.cli.app import app

TEXTS = [f"the {'cat' if i % 2 else 'dog'} sat" + " on" * (i // 2 % 6) + " été" * (i // 12) for i in range(60)]
OPTIONS = ["--encoding", "cp1252", "--columns", "cat,text"]


@pytest.fixture
def headerless_csv(tmp_path):
    """A CSV file with no header, encoded as cp1252."""
    lines = [f"{i % 2},{text}\n" for i, text in enumerate(TEXTS)]
    (tmp_path / "headerless.csv").write_bytes("".join([*lines[:5], "\n", *lines[5:]]).encode("cp1252"))
    return tmp_path / "headerless.csv"


def test_capture_accepts_table_options_and_reports_omitted_lines(run, headerless_csv, tiny_folder, tmp_path):
    arguments = [
        "capture",
        "--model",
        tiny_folder,
        "--data",
        headerless_csv,
        "--site",
        "block1",
        "--out",
        tmp_path / "a.npz",
    ]
    status, _, errors = run(*arguments)
    assert status == 2 and "--encoding" in errors
    status, _, errors = run(*arguments, *OPTIONS)
    assert status == 0 and "left out line 6 (blank)" in errors and len(np.load(tmp_path / "a.npz")["block1"]) == 60


def test_every_command_that_reads_a_users_table_has_the_options():
    commands = get_command(app).commands
    readers = {name: {p.name for p in command.params} for name, command in commands.items()}
    readers = {name: parameters for name, parameters in readers.items() if parameters & {"data", "labels"}}
    missing = {name: {"encoding", "columns", "pair"} - parameters for name, parameters in readers.items()}
    # Prompts to continue, and the labels of responses, are not contrast pairs.
    expected = {"generate": {"pair"}, "label": {"pair"}}
    assert len(readers) >= 9 and {name: options for name, options in missing.items() if options} == expected


def test_summary_reports_omitted_lines_and_rare_labels(run, tmp_path):
    sides = ["west"] * 3 + [""] + ["north", "south"] * 30
    np.savez(tmp_path / "a.npz", site=np.random.default_rng(0).normal(size=(64, 3)))
    (tmp_path / "t.csv").write_bytes(
        ("Été\nside,n\n" + "".join(f"{s},2\n" for s in sides) + "Total,128").encode("cp1252")
    )
    arguments = ["scan", tmp_path / "a.npz", "--labels", tmp_path / "t.csv", "--encoding", "cp1252"]
    document = json.loads(run(*arguments, "--json")[1])
    assert document["rare_labels"] == {"side": {"west": 3}} and document["empty_labels"] == {"side": 1}
    assert document["table_notes"] == ["t.csv: left out line 1 (title); left out line 67 (totals)."]
    printed = " ".join(run(*arguments)[1].split())
    assert "'west' (3)" in printed and "line 67 (totals)" in printed


def test_treebank_is_audited_by_token_with_no_option(tiny_folder, tmp_path):
    tagged = [("cat", "NOUN"), ("sat", "VERB"), ("the", "DET")]
    sentences = [[tagged[i] for i in row] for row in np.random.default_rng(0).integers(3, size=(40, 10))]
    lines = [
        "".join(f"{n}\t{word}\t_\t{tag}" + "\t_" * 6 + "\n" for n, (word, tag) in enumerate(s, 1)) for s in sentences
    ]
    (tmp_path / "tree.conllu").write_text("\n".join(lines))
    acts = sp.capture(tiny_folder, sp.read_table(tmp_path / "tree.conllu")["words"], pool="tokens", sites="block0")
    findings = sp.audit(tiny_folder, tmp_path / "tree.conllu", sites="block0", contexts=[])
    assert findings.summary.rows == acts.rows and findings.find("block0", "upos").accuracy > 0.9


def test_sculpt_reads_with_the_options_and_its_audit_keeps_the_notes(headerless_csv, tiny_folder, tmp_path):
    settings = {"concept": "cat", "shape": "linear", "steps": 2, "width": 8}
    result = sp.sculpt(
        tiny_folder, headerless_csv, out=tmp_path / "m", encoding="cp1252", columns="cat,text", **settings
    )
    assert result.summary.table_notes == ["headerless.csv: left out line 6 (blank)."]
