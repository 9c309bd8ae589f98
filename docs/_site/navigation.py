"""The README is the site's front page, and the tables under its "Manual" heading are the site's navigation."""

import re
from pathlib import Path

from sphinx.application import Sphinx

README = Path(__file__).parents[2] / "README.md"


def contents(readme: str) -> str:
    """A toctree for each table. Its first heading is the caption, and its first column links to the pages."""
    trees = []
    for table in re.findall(r"(?:^\|.*\n)+", readme.partition("\n## Manual\n")[2], re.MULTILINE):
        pages = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\.md\)", table, re.MULTILINE)
        entries = "\n".join(f"{title} <{page}>" for title, page in pages)
        trees.append(f"```{{toctree}}\n:hidden:\n:caption: {table.split('|')[1].strip()}\n\n{entries}\n```\n")
    return "\n".join(trees)


def front_page(app: Sphinx, name: str, source: list[str]) -> None:
    if name == "index":
        readme = README.read_text(encoding="utf-8")
        source[0] = readme.replace("](docs/", "](") + "\n" + contents(readme)


def setup(app: Sphinx) -> None:
    app.connect("source-read", front_page)
