"""The result classes of ``scan``, ``explain`` and ``audit``."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self, overload

import pandas as pd

from shapeprobe.analysis.reader import FILE_NAME, save_readers
from shapeprobe.core.errors import unknown
from shapeprobe.core.export import to_json, write_csv
from shapeprobe.core.files import FINDINGS, SCAN, OutputKind, PathLike, collect_paths, replace_outputs, write_text
from shapeprobe.geometry.results import get_shown_kind
from shapeprobe.probing.report import figures, page, terminal
from shapeprobe.probing.report.examples import build_example_frame
from shapeprobe.probing.report.methods import describe_methods
from shapeprobe.probing.report.redaction import remove_finding_texts
from shapeprobe.probing.report.summary import build_headlines
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.probing.results.summary import Summary
from shapeprobe.reporting.figure import Figure

SCHEMA_VERSION = 1


@dataclass(frozen=True, eq=False, repr=False)
class _ResultTable[Cell: (Finding, ScanCell)]:
    cells: list[Cell]
    summary: Summary
    #: The input files, which ``save`` must not overwrite.
    sources: tuple[Path, ...] = ()

    _kind: ClassVar[OutputKind] = SCAN

    def records(self) -> list[dict[str, Any]]:
        """Return each cell as dicts and lists. Input texts are included only if ``text`` named their column."""
        saves_texts = self.summary.examples and self.summary.examples.saves_texts
        return [(cell if saves_texts else remove_finding_texts(cell)).to_dict() for cell in self.cells]

    def to_dict(self) -> dict[str, Any]:
        """Return the content of ``findings.json``."""
        return {"schema": SCHEMA_VERSION, "findings": self.records(), **self.summary.to_dict()}

    def with_summary(self, **changes: Any) -> Self:
        """Return a copy with the given ``summary`` fields replaced.

        Parameters
        ----------
        **changes
            Fields of ``summary``, and their new values.

        Returns
        -------
        Findings or Scan

        Examples
        --------
        >>> sp.explain(acts, labels).with_summary(model="my network").summary.model
        'my network'
        """
        return replace(self, summary=replace(self.summary, **changes))

    def with_sources(self, *arguments: object) -> Self:
        """Return a copy that records its input files, so that ``save`` does not overwrite them.

        Parameters
        ----------
        *arguments
            The inputs. Any that is not a path is ignored.

        Returns
        -------
        Findings or Scan

        Examples
        --------
        >>> sp.Activations(acts).save("acts.npz")
        >>> [path.name for path in sp.explain(acts, labels).with_sources("acts.npz", labels).sources]
        ['acts.npz']
        """
        return replace(self, sources=collect_paths(*arguments))

    def with_command(self, command: str) -> Self:
        """Return a copy that records the command line that reproduces it.

        Parameters
        ----------
        command
            The command line, which the report shows.

        Returns
        -------
        Findings or Scan

        Examples
        --------
        >>> sp.explain(acts, labels).with_command("python probe.py").summary.command
        'python probe.py'
        """
        return self.with_summary(command=command)

    def without_examples(self) -> Self:
        """Return a copy without texts, images or example rows, so that its report and figures can be shared.

        Returns
        -------
        Findings or Scan

        Examples
        --------
        >>> sp.explain(acts, labels).without_examples().summary.examples is None
        True
        """
        return replace(self, cells=list(map(remove_finding_texts, self.cells))).with_summary(examples=None)

    def to_json(self) -> str:
        return to_json(self.to_dict())

    def to_frame(self) -> pd.DataFrame:
        """Return a table with one row per site and concept, and one column per scalar field."""
        rows = []
        for record in self.records():
            row = {key: value for key, value in record.items() if not isinstance(value, list | dict)}
            for key in ("interval", "mlp_interval"):
                row |= dict(zip((f"{key}_low", f"{key}_high"), record.get(key, ()), strict=False))
            row |= {key: ", ".join(record[key]) for key in ("context", "confounded_by") if key in record}
            if "geometry" in record:
                geometry = record["geometry"] or {}
                row |= {
                    "geometry": get_shown_kind(geometry) if geometry else None,
                    "geometry_dims": geometry.get("dims"),
                }
                row["periods"] = ", ".join(f"{period:.4g}" for period in geometry.get("periods", []))
                row |= {
                    key: geometry.get(key) for key in ("variance_explained", "row_variance_explained", "line_variance")
                }
            causal = record.get("causal", {})
            rows.append(row | {f"causal_{k}": v for k, v in causal.items() if not isinstance(v, list | dict)})
        return pd.DataFrame(rows)

    def best(self, concept: str) -> Cell:
        """Return the cell of the site with the highest validation score for ``concept``.

        Parameters
        ----------
        concept
            A concept that was found at some site.

        Returns
        -------
        Finding or ScanCell

        Examples
        --------
        >>> sp.explain(acts, labels).best("inside").site
        'layer'
        """
        best = {cell.concept: cell for cell in self.cells if cell.best}
        if concept not in best:
            raise unknown("found concept", concept, best)
        return best[concept]

    def examples(self, site: str, concept: str, *, used: bool = False) -> pd.DataFrame:
        """Return the test rows of one score, largest error first. The report's explorer lists the same rows.

        Parameters
        ----------
        site, concept
            Their names. For a family, ``concept`` is one member, such as ``board[3]``.
        used
            List the predictions of the shape that the network uses, if it differs from the decodable shape.

        Returns
        -------
        DataFrame
            ``row`` (the index in the activations), ``text`` if there are texts, ``label``, ``read_as`` and
            ``misread``; then the other label columns. A number is misread if it is off by more than half the
            label's standard deviation. A scan lists its linear probe's predictions.

        Examples
        --------
        >>> rows = sp.explain(acts, labels).examples("layer", "inside")
        >>> bool(rows["misread"].mean() < 0.05)
        True
        """
        site_cells = [cell for cell in self.cells if cell.site == site]
        if not site_cells:
            raise unknown("site", site, dict.fromkeys(cell.site for cell in self.cells))
        cells = {member: cell for cell in site_cells for member in cell.readings}
        if concept not in cells:
            raise unknown("concept", concept, cells)
        return build_example_frame(cells[concept], concept, self.summary, used=used)

    def methods(self) -> str:
        """Return a methods paragraph for a paper, generated from this run's split, policy and versions.

        Returns
        -------
        str

        Examples
        --------
        >>> "2,000 rows" in sp.explain(acts, labels).methods()
        True
        """
        return describe_methods(self.cells, self.summary)

    def to_csv(self, path: PathLike) -> None:
        """Write the table returned by ``to_frame`` as CSV.

        Parameters
        ----------
        path
            The CSV file.

        Examples
        --------
        >>> sp.explain(acts, labels).to_csv("findings.csv")
        """
        write_csv(self.to_frame(), Path(path), inputs=self.sources)

    def figures(self) -> dict[str, Figure]:
        """Return every figure of the report by name. Each displays in a notebook and has a ``save`` method."""
        return figures.build_all_figures(self.cells, self.summary)

    def figure(self, name: str) -> Figure:
        """Return one figure of the report.

        Parameters
        ----------
        name
            A key of ``figures()``.

        Returns
        -------
        Figure

        Examples
        --------
        >>> findings = sp.explain(acts, labels)
        >>> first = findings.figure(list(findings.figures())[0])
        """
        if name not in (available := self.figures()):
            raise unknown("figure", name, available)
        return available[name]

    def save(self, folder: PathLike, *, examples: bool = True) -> Path:
        """Write ``findings.json``, ``findings.csv`` and ``report.html``.

        Parameters
        ----------
        folder
            The output directory, created if missing. Earlier results in it are replaced; other files are kept.
        examples
            With ``False``, save what ``without_examples`` returns.

        Returns
        -------
        Path
            The report.

        Examples
        --------
        >>> sp.explain(acts, labels).save("out").name
        'report.html'
        """
        with replace_outputs(folder, self._kind, inputs=self.sources) as staging_directory:
            (self if examples else self.without_examples())._write_files(staging_directory)
        return Path(folder).expanduser() / "report.html"

    def _write_files(self, directory: Path) -> None:
        write_text(directory / "findings.json", self.to_json())
        self.to_csv(directory / "findings.csv")
        write_text(directory / "report.html", page.render_report(self.cells, self.summary))

    def show(self) -> None:
        """Print the score table and the highest-ranked findings, fitted to the terminal height."""
        terminal.show_findings(self.cells, self.summary)

    def _repr_html_(self) -> str:
        return page.render_notebook(self.cells, self.summary)


class Scan(_ResultTable[ScanCell]):
    """The result of ``scan``: the linear and MLP probes' scores.

    Attributes
    ----------
    cells : list of ScanCell
        One for each site and concept.
    summary : Summary
        The split, the columns that were skipped, and the versions.
    sources : tuple of Path
        The input files, which ``save`` does not overwrite.

    Examples
    --------
    >>> sp.scan(acts, labels).cells[0].concept
    'inside'
    """

    def __repr__(self) -> str:
        return (
            self.to_frame()[["site", "concept", "linear_accuracy", "mlp_accuracy", "baseline"]]
            .round(3)
            .to_string(index=False)
        )


class Findings(_ResultTable[Finding], Sequence[Finding]):
    """The result of ``explain`` and ``audit``: a sequence with a ``Finding`` for each site and concept.

    ``save`` also writes the fitted shapes as ``readers.safetensors``, and any discovered labels as ``columns.csv``.

    Attributes
    ----------
    summary : Summary
        The split, the policy, the columns that were skipped, and comparisons across sites.
    cells : list of Finding
        The findings, as a list.
    sources : tuple of Path
        The input files, which ``save`` does not overwrite.

    Examples
    --------
    >>> findings = sp.explain(acts, labels)
    >>> findings.to_frame()["shape"].tolist()
    ['band']
    """

    _kind = FINDINGS

    @overload
    def __getitem__(self, index: int) -> Finding: ...
    @overload
    def __getitem__(self, index: slice) -> list[Finding]: ...
    def __getitem__(self, index: int | slice) -> Finding | list[Finding]:
        return self.cells[index]

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.cells)

    def find(self, site: str, concept: str) -> Finding:
        """Return the finding for one site and one concept.

        Parameters
        ----------
        site, concept
            Their names.

        Returns
        -------
        Finding

        Examples
        --------
        >>> findings.find("layer", "inside").shape
        'band'
        """
        for kind, name in (("site", site), ("concept", concept)):
            if name not in (known := dict.fromkeys(getattr(finding, kind) for finding in self)):
                raise unknown(kind, name, known)
        return next(finding for finding in self if (finding.site, finding.concept) == (site, concept))

    def details(self) -> list[page.FindingDetail]:
        """Return the notable findings, each with its report figures."""
        return page.build_details(self.cells, self.summary)

    def new_columns(self) -> pd.DataFrame:
        """Return the learned gates and relabelled concepts, with a value for every row."""
        return pd.DataFrame(
            {name: values for finding in self for name, values in finding.columns.items()}
        ).infer_objects()

    def _write_files(self, directory: Path) -> None:
        """Write the base files, the fitted readers, and ``columns.csv`` if the search discovered labels."""
        detected = [finding for finding in self if finding.is_found or finding.geometry]
        readers = [reader for finding in detected for reader in finding.readers.values()]
        save_readers(readers, directory / FILE_NAME)
        if not (columns := self.new_columns()).empty:
            write_csv(columns, directory / "columns.csv")
        super()._write_files(directory)

    def __repr__(self) -> str:
        return "\n".join(build_headlines(self.cells, self.summary))
