"""A study's result: a summary of numbers, and sections of text, tables and figures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shapeprobe.core.export import to_json
from shapeprobe.core.files import STUDY, PathLike, replace_outputs, write_text
from shapeprobe.probing.report import page
from shapeprobe.probing.report.figures import get_view, plot_finding
from shapeprobe.probing.report.findings import Findings
from shapeprobe.probing.report.redaction import remove_finding_texts
from shapeprobe.reporting import terminal
from shapeprobe.reporting.figure import Figure


@dataclass(frozen=True, eq=False)
class Section:
    """One part of a study's report.

    Parameters
    ----------
    title
        Its heading.
    text
        Its paragraphs.
    table
        Rows of cells; the first is the header.
    figures
        ``Figure`` objects.
    details
        Findings to show in full, from ``Findings.details()``.
    findings
        Results to browse as in their own report, from a heat map that opens each finding. One section may have them.
        If it has no title, their top-ranked finding replaces its text in the page.

    Examples
    --------
    >>> section = sp.Section("Scores", ["The last block reads best."], [["site", "accuracy"], ["block1", 0.9]])
    """

    title: str = ""
    text: Sequence[str] = ()
    table: Sequence[Sequence[Any]] = ()
    figures: Sequence[Figure] = ()
    details: Sequence[page.FindingDetail] = ()
    findings: Findings | None = None


@dataclass(frozen=True, eq=False)
class Study:
    """The result of an experiment, which prints, and saves as JSON and a report.

    Parameters
    ----------
    title
        Its name.
    summary
        Its main numbers, as JSON-serialisable values.
    sections
        The parts of the report, in order.
    data
        Further top-level entries of the JSON document.
    template
        The name of the package's Jinja template that renders the report.

    Examples
    --------
    >>> study = sp.Study("Depth", {"best": "block1"}, [sp.Section("Scores", ["The last block reads best."])])
    >>> study.summary["best"]
    'block1'
    """

    title: str
    summary: Mapping[str, Any]
    sections: list[Section]
    data: Mapping[str, Any] = field(default_factory=dict)
    template: str = "study.html"

    def to_json(self) -> str:
        tables = {section.title: section.table for section in self.sections if section.table}
        return to_json({"schema": 1, "study": self.title, "summary": self.summary, "tables": tables, **self.data})

    def with_command(self, command: str) -> "Study":
        """Return a copy that records the command line that reproduces it.

        Parameters
        ----------
        command
            The command line, which the report shows.

        Returns
        -------
        Study

        Examples
        --------
        >>> study.with_command("python depth.py").summary["command"]
        'python depth.py'
        """
        return replace(self, summary={**self.summary, "command": command})

    def without_examples(self) -> "Study":
        """Return a copy whose sections' ``findings`` and ``details`` have no texts, images or example rows.

        Returns
        -------
        Study
            Its own paragraphs, tables, figures and ``data`` are unchanged.

        Examples
        --------
        >>> study.without_examples().title
        'Depth'
        """
        sections = [
            replace(
                section,
                details=list(map(_remove_detail_texts, section.details)),
                findings=None if section.findings is None else section.findings.without_examples(),
            )
            for section in self.sections
        ]
        return replace(self, sections=sections)

    def save(self, folder: PathLike, *, examples: bool = True) -> Path:
        """Write ``study.json`` and ``report.html``.

        Parameters
        ----------
        folder
            The output directory, created if missing. An earlier study in it is replaced; other files are kept.
        examples
            With ``False``, save what ``without_examples`` returns.

        Returns
        -------
        Path
            The report.

        Examples
        --------
        >>> study.save("out").name
        'report.html'
        """
        html = page.render_findings_template(
            self.template,
            title=self.title,
            sections=(self if examples else self.without_examples()).sections,
            data=self.data,
            command=self.summary.get("command"),
        )
        with replace_outputs(folder, STUDY) as staging_directory:
            write_text(staging_directory / "study.json", self.to_json())
            write_text(staging_directory / "report.html", html)
        return Path(folder).expanduser() / "report.html"

    def show(self) -> None:
        for section in (section for section in self.sections if section.text or section.table):
            terminal.print_lines(*filter(None, [section.title, *section.text]))
            if section.table:
                terminal.print_table(section.table[0], section.table[1:])
            terminal.print_lines("")


def _remove_detail_texts(detail: page.FindingDetail) -> page.FindingDetail:
    """Rebuild the row plots of ``detail`` without texts. Figures that compare sites have none, and are kept."""
    finding = remove_finding_texts(detail.finding)
    redrawn = plot_finding(finding, [finding], get_view(finding))
    figures = {name: redrawn.get(name, figure) for name, figure in detail.figures.items()}
    return page.FindingDetail(finding=finding, figures=figures)
