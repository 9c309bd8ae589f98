"""The result of ``discover``, and its export as tables, label columns, JSON and HTML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from shapeprobe.analysis.provenance import check_provenance
from shapeprobe.analysis.reader import FILE_NAME, save_readers
from shapeprobe.core.errors import InputError, format_names, unknown
from shapeprobe.core.export import to_json, write_csv
from shapeprobe.core.files import DISCOVERY, PathLike, replace_outputs, write_text
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.core.text import format_count
from shapeprobe.data.store.activations import Activations, Source
from shapeprobe.discovery import sentences
from shapeprobe.discovery.figures import plot_structure, plot_variable
from shapeprobe.discovery.redaction import remove_discovery_texts
from shapeprobe.discovery.results import ColumnMatch, SiteSearch, Structure, Variable, apply_readers
from shapeprobe.reporting import page, terminal
from shapeprobe.reporting.figure import Figure

_MAX_PRINTED_VARIABLES, _MAX_PRINTED_STRUCTURES = 10, 3
_MAX_FIGURES = 200


@dataclass(frozen=True, eq=False, repr=False)
class Discovery(Sequence[Variable]):
    """The result of ``discover``: a possibly empty sequence of ``Variable``, in descending order of clarity.

    Attributes
    ----------
    variables : list of Variable
    structures : list of Structure
        Planes and loops first, then sign patterns, then curves; each kind in descending order of evidence.
    column_matches : list of ColumnMatch
        The binary columns that are one variable, or the XOR of two.
    searches : list of SiteSearch
        The search statistics of each site.
    notes : list of str
        Notes on skipped label columns and untested variables.
    seed : int
    activations : Activations
        The activations that were searched.
    sources : tuple of Path
        The input files, which ``save`` refuses to overwrite.
    command : str or None
    saves_texts : bool
        Whether the JSON quotes texts, as it does where ``text`` named their column.

    Examples
    --------
    >>> x = acts["layer"] + 6 * np.eye(8)[0] * (np.arange(2000) % 4 == 0)[:, None]
    >>> found = sp.discover(x)
    >>> len(found), found[0].kind
    (1, 'direction')
    """

    variables: list[Variable]
    structures: list[Structure]
    column_matches: list[ColumnMatch]
    searches: list[SiteSearch]
    notes: list[str]
    seed: int
    activations: Activations
    sources: tuple[Path, ...] = field(default=())
    command: str | None = None
    saves_texts: bool = False

    @overload
    def __getitem__(self, index: int) -> Variable: ...
    @overload
    def __getitem__(self, index: slice) -> list[Variable]: ...
    def __getitem__(self, index: int | slice) -> Variable | list[Variable]:
        return self.variables[index]

    def __len__(self) -> int:
        return len(self.variables)

    def __repr__(self) -> str:
        return f"Discovery({self.headline})"

    def find(self, name: str) -> Variable:
        """Return the variable called ``name``.

        Parameters
        ----------
        name
            The variable's name, such as ``v3``.

        Returns
        -------
        Variable

        Examples
        --------
        >>> found.find("v1").site
        'activations'
        """
        by_name = {variable.name: variable for variable in self}
        if name not in by_name:
            raise unknown("variable", name, by_name)
        return by_name[name]

    def coordinates(self, x: Source, site: str | None = None) -> NDArray[np.float32]:
        """Return each row's coordinate on each variable. For a two-level variable it is the log odds of level 1.

        Parameters
        ----------
        x : array, mapping or path
            Rows of one site, or activations that contain every site with a variable.
        site
            Return only this site's variables. Required for an array ``x`` if several sites have variables.

        Returns
        -------
        ndarray
            ``rows × variables``, in the variables' order.

        Examples
        --------
        >>> found.coordinates(x[:5]).shape
        (5, 1)
        """
        return self._apply_readers(x, site, levels=False).to_numpy()

    def columns(self, x: Source | None = None, site: str | None = None) -> pd.DataFrame:
        """Return each row's level of each variable, to use as labels or contexts.

        Parameters
        ----------
        x : array, mapping or path, optional
            The rows to classify; by default the activations that were searched.
        site
            Return only this site's variables. Required for an array ``x`` if several sites have variables.

        Returns
        -------
        DataFrame
            A column for each variable.

        Examples
        --------
        >>> found.columns()["v1"][:5].tolist()
        [1, 0, 0, 0, 1]
        """
        return self._apply_readers(self.activations if x is None else x, site, levels=True)

    @use_torch_defaults()
    def _apply_readers(self, x: Source, site: str | None, *, levels: bool) -> pd.DataFrame:
        searched_sites = [search.site for search in self.searches]
        if site is not None and site not in searched_sites:
            raise unknown("site", site, searched_sites)
        variables, acts = [variable for variable in self if site in (None, variable.site)], Activations.open(x)
        sites, is_array = list(dict.fromkeys(v.site for v in variables)), not isinstance(x, str | Path | Mapping)
        if is_array and len(sites) > 1:
            raise InputError(f"there are variables at {format_names(sites)}; pass site= to name the site of x")
        table = np.empty((acts.rows, len(variables)), np.int8 if levels else np.float32)
        for site_name in sites:
            indices = [k for k, variable in enumerate(variables) if variable.site == site_name]
            readers = [variables[k].reader for k in indices]
            check_provenance(readers[0].source, acts, "discovery")
            for start, block in acts.blocks(acts.shown[0] if is_array else acts.select([site_name])[0]):
                table[start : start + len(block), indices] = apply_readers(readers, block)[levels].cpu().numpy()
        return pd.DataFrame(table, columns=[variable.name for variable in variables])

    @property
    def headline(self) -> str:
        """A sentence with the numbers of variables and structures, and the sites searched."""
        location = self.searches[0].site if len(self.searches) == 1 else f"{len(self.searches)} sites"
        if not self.variables and not self.structures:
            return f"No variable or structure at {location} shows on both halves of the rows."
        counts = format_count(len(self), "variable"), format_count(len(self.structures), "structure")
        return f"Found with no labels at {location}: {counts[0]} and {counts[1]}."

    def _collect_caveats(self) -> list[str]:
        caveats = [
            *(note for search in self.searches for note in sentences.describe_search_limits(search)),
            *self.notes,
        ]
        if not self.variables:
            rows, components = (min(search[key] for search in self.searches) for key in ("rows", "components"))
            caveats.append(
                f"{rows:,} distinct rows allowed a search of {format_count(components, 'leading component')}."
                " A concept whose values blend into each other is not found without labels."
            )
        return caveats

    def _describe_xors(self) -> list[str]:
        return [sentences.describe_column_match(match) for match in self.column_matches if len(match.variables) > 1]

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with one row per variable."""
        rows = [
            {
                **{key: variable[key] for key in ("name", "site", "kind")},
                "levels": len(variable.levels),
                "rarest_share": min(level.share for level in variable.levels),
                "clarity": variable.clarity,
                "match": variable.match and sentences.format_match(variable.match),
                "correlation": variable.match and variable.match.correlation,
                "typical": sentences.summarise_level(variable.marked) or None,
                "also_at": ", ".join(equivalent.site for equivalent in variable.twins) or None,
                "effect": variable.effect and variable.effect.share,
            }
            for variable in self
        ]
        return pd.DataFrame(rows, columns=None if rows else ["name", "site", "kind"]).dropna(
            axis=1, how="all" if rows else "any"
        )

    def _build_table(self) -> tuple[list[str], list[list[Any]]]:
        table = self.to_frame().astype(object)
        return [name.replace("_", " ") for name in table], table.where(table.notna(), None).to_numpy().tolist()

    def figures(self) -> dict[str, Figure]:
        """Return the figure of each structure and variable, keyed by name."""
        return {s.name: plot_structure(s) for s in self.structures} | {v.name: plot_variable(v) for v in self}

    def to_json(self) -> str:
        """Return the JSON document that ``save`` writes as ``variables.json``."""
        summary = {
            "searches": self.searches,
            "notes": self._collect_caveats(),
            "seed": self.seed,
            "command": self.command,
        }
        exported = self if self.saves_texts else self.without_examples()
        results = {
            "variables": exported.variables,
            "structures": exported.structures,
            "column_matches": self.column_matches,
        }
        return to_json({"schema": 1, **results, "summary": summary})

    def with_command(self, command: str) -> "Discovery":
        """Return a copy that records the ``command`` that reproduces it.

        Parameters
        ----------
        command
            The command line, which the report shows.

        Returns
        -------
        Discovery

        Examples
        --------
        >>> found.with_command("python search.py").command
        'python search.py'
        """
        return replace(self, command=command)

    def without_examples(self) -> "Discovery":
        """Return a copy without example texts, so that its report can be shared.

        Returns
        -------
        Discovery

        Examples
        --------
        >>> found.without_examples()[0].levels[0].examples is None
        True
        """
        variables, structures = remove_discovery_texts(self.variables, self.structures)
        return replace(self, variables=variables, structures=structures)

    def save(self, folder: PathLike, *, examples: bool = True) -> Path:
        """Write ``variables.json`` and ``report.html``; and for any variables, their readers and ``columns.csv``.

        Parameters
        ----------
        folder
            The output directory, created if missing. Earlier results in it are replaced; other files are unchanged.
        examples
            With ``False``, save what ``without_examples`` returns.

        Returns
        -------
        Path
            The path of ``report.html``.

        Examples
        --------
        >>> found.save("out").name
        'report.html'
        >>> sp.load_reader("out", concept="v1").predict(x[:2]).tolist()
        [1, 0]
        """
        if not examples:
            return self.without_examples().save(folder)
        plotted = self.variables[:_MAX_FIGURES]
        html = page.render_template(
            "discovery.html",
            found=self,
            leading=[
                *self._describe_xors(),
                *(s.sentence for s in self.structures[:2]),
                *(v.sentence for v in self[:3]),
            ],
            caveats=self._collect_caveats(),
            listed=self._build_table(),
            structures=[(structure, plot_structure(structure)) for structure in self.structures[:_MAX_FIGURES]],
            variables=[(variable, plot_variable(variable)) for variable in plotted],
        )
        with replace_outputs(folder, DISCOVERY, inputs=self.sources) as staging_directory:
            write_text(staging_directory / "variables.json", self.to_json())
            write_text(staging_directory / "report.html", html)
            if self.variables:
                save_readers([variable.reader for variable in self], staging_directory / FILE_NAME)
                write_csv(self.columns(), staging_directory / "columns.csv")
        return Path(folder).expanduser() / "report.html"

    def show(self) -> None:
        """Print the clearest variables and structures."""
        terminal.print_lines(self.headline)
        rows = [
            [
                f"{variable.name} at {variable.site}" if len(self.searches) > 1 else variable.name,
                "/".join(f"{100 * level.share:.0f}" for level in variable.levels),
                f"{variable.clarity:.2f}",
                f"{sentences.format_match(match)} ({match.correlation:.2f})"
                if (match := variable.match)
                else sentences.summarise_level(variable.marked),
                *([variable.effect and f"{variable.effect.share:z.0%}"] if self[0].effect else []),
            ]
            for variable in self
        ]
        if rows:
            header = ["variable", "% of rows", "clarity", "goes with", "effect"]
            terminal.print_table(header[: len(rows[0])], rows[:_MAX_PRINTED_VARIABLES])
        descriptions = [structure.sentence for structure in self.structures[:_MAX_PRINTED_STRUCTURES]]
        is_truncated = len(rows) > _MAX_PRINTED_VARIABLES or len(self.structures) > len(descriptions)
        terminal.print_lines(
            *descriptions,
            *self._describe_xors()[:4],
            *self._collect_caveats()[:4],
            *["For the rest, see --out or --json."] * is_truncated,
        )

    def _repr_html_(self) -> str:
        descriptions = [self.headline, *(structure.sentence for structure in self.structures[:_MAX_PRINTED_STRUCTURES])]
        lines = pd.DataFrame({"": [*descriptions, *self._describe_xors(), *self._collect_caveats()]})
        with pd.option_context("display.max_colwidth", None):
            return lines.to_html(index=False, header=False) + self.to_frame().to_html(
                index=False, max_rows=30, na_rep=""
            )
