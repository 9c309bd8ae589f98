"""The examples and the manual's Python blocks run as written. ``make docs`` checks the links."""

import re
import runpy
import shlex
from pathlib import Path

import jupytext
import pytest
import typer

from shapeprobe.cli.app import app

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
TEXTS = {path: path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *sorted(DOCS.glob("*.md")))}
#: Maps each page whose examples continue from another page to that page.
PREVIOUS_PAGES = {
    path: DOCS / match[1]
    for path, text in TEXTS.items()
    if (match := re.search(r"continue\s+from\s+\[[^]]+\]\((.+?)\)", text))
}
# The tutorial runs as its notebook.
FIRST_PAGES = [
    path
    for path, text in TEXTS.items()
    if "```python" in text and path not in PREVIOUS_PAGES and path.stem != "tutorial"
]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def extract_python_blocks(page):
    return re.findall(r"```python\n(.*?)```", TEXTS[page], re.DOTALL)


def run_blocks(blocks):
    Path("page.py").write_text("\n".join(blocks), encoding="utf-8")
    return runpy.run_path("page.py")


@pytest.mark.parametrize("first_page", FIRST_PAGES, ids=lambda path: path.name)
def test_page_python_blocks_run(first_page):
    pages = [first_page, *(page for page, previous in PREVIOUS_PAGES.items() if previous == first_page)]
    assert "sp" in run_blocks(block for page in pages for block in extract_python_blocks(page))


def test_every_continued_page_is_executed():
    assert set(PREVIOUS_PAGES.values()) <= set(FIRST_PAGES)


def test_notebook_matches_tutorial():
    page, notebook = (
        [(cell.cell_type, cell.source) for cell in jupytext.read(DOCS / name).cells]
        for name in ("tutorial.md", "tutorial.ipynb")
    )
    assert notebook == page, "run `make notebook`"


def test_notebook_runs():
    cells = jupytext.read(DOCS / "tutorial.ipynb").cells
    run_blocks(cell.source for cell in cells if cell.cell_type == "code")
    assert Path("out/tutorial/report.html").exists()


def test_documented_commands_parse():
    text = "\n".join(TEXTS.values()).replace("\\\n", " ")
    blocks = re.findall(r"^```\w*\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    lines = re.findall(r"^shapeprobe (.*)", "".join(blocks), re.MULTILINE)
    assert lines
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context(line, words)


def test_custom_shape_example_is_under_fifty_lines():
    blocks = extract_python_blocks(DOCS / "custom-shapes.md")
    assert blocks[0].count("\n") < 50 and "check_shape(" in blocks[1]


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["findings"]


def test_sentiment_example_finds_linear_causal_concept():
    finding = run_example("sentiment_csv").find("block4", "positive")
    assert finding.shape == "linear" and finding.accuracy > 0.95 and finding.causal["full_patch"] > 0.3


def test_token_example_finds_linear_concept():
    finding = run_example("token_labels").find("block3", "entity")
    assert finding.shape == "linear" and finding.accuracy > 0.97


def test_custom_network_example_finds_expected_shapes():
    findings = run_example("own_network")
    assert [finding.shape for finding in findings] == ["shell", "shell", "linear", "linear"]
    assert findings.find("0", "inside").causal["used"]


def test_calendar_study_recovers_weekday_and_month_order():
    from shapeprobe.studies.calendar import run_study

    summary = run_study("openai-community/gpt2", words=0).summary
    assert summary["weekday"]["is_calendar_order"] and summary["month"]["is_calendar_order"]
