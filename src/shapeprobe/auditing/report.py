"""``Timeline``, the result of ``track``, and its report."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from shapeprobe.auditing.results import TimelineEvent, TrackedCell, TrackedCheckpoint, detect_events
from shapeprobe.core.errors import format_names
from shapeprobe.core.export import to_json, write_csv
from shapeprobe.core.files import TRACK, PathLike, replace_outputs, write_text
from shapeprobe.core.record import Record
from shapeprobe.core.text import format_count
from shapeprobe.probing.report import page
from shapeprobe.probing.report.study import Section
from shapeprobe.reporting import terminal
from shapeprobe.reporting.charts import heat_map, lines
from shapeprobe.reporting.figure import Figure

_MAX_SENTENCE_COUNT, _MAX_PLOTTED_COUNT = 16, 24


@dataclass(frozen=True, eq=False, repr=False)
class Timeline:
    """The audit results of each checkpoint, and when each concept becomes readable, changes shape, or is used.

    Attributes
    ----------
    checkpoints : list of TrackedCheckpoint
        Their names, each model's own accuracy, and the ``error`` of any that could not be audited.
    cells : list of TrackedCell
        One for each checkpoint, site and concept.
    events : list of TimelineEvent
        The changes, in order.
    corrected_for : int
        The number of checkpoints that the false discovery rate was divided by.
    sources : tuple of Path
        The input files, which ``save`` will not overwrite.
    command : str or None
        The command line that the report shows.

    Examples
    --------
    >>> import torch
    >>> def checkpoints():  # The first input is blocked, and then let through.
    ...     network = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Tanh())
    ...     for step in (0, 1):
    ...         network[0].weight.data = torch.diag(torch.tensor([step] + [1.0] * 7))
    ...         yield f"step{step}", network
    >>> x = acts["layer"][:400]
    >>> timeline = sp.track(checkpoints(), {"east": x[:, 0] > 0}, inputs=x, sites="0", causal="none", count=2)
    >>> [cell.shape for cell in timeline.cells]
    ['absent', 'linear']
    """

    checkpoints: list[TrackedCheckpoint]
    cells: list[TrackedCell]
    corrected_for: int
    sources: tuple[Path, ...] = ()
    command: str | None = None

    @cached_property
    def events(self) -> list[TimelineEvent]:
        return detect_events(self.cells)

    def first(self, concept: str, change: str = "readable", site: str | None = None) -> str | None:
        """Return the name of the first checkpoint at which ``concept`` has the property ``change``.

        Parameters
        ----------
        concept
            The concept's name.
        change : {"readable", "used", "geometry"}
            The property to look for.
        site
            The site to check; by default any site.

        Returns
        -------
        str or None
            The checkpoint's name, or ``None`` if there is none.

        Examples
        --------
        >>> timeline.first("east")
        'step1'
        """
        matching = (e for e in self.events if (e.concept, e.change) == (concept, change) and site in (None, e.site))
        return next((event.checkpoint for event in matching if event.after), None)

    @property
    def sentences(self) -> list[str]:
        """A summary of the failed checkpoints and, for each concept, of the site with the most changes."""
        failed = [checkpoint for checkpoint in self.checkpoints if checkpoint.error]
        sentences = [
            f"{format_count(len(names), 'checkpoint')} could not be audited ({format_names(names)}): {error}."
            for error in dict.fromkeys(checkpoint.error for checkpoint in failed)
            if (names := [checkpoint.name for checkpoint in failed if checkpoint.error == error])
        ]
        for concept in dict.fromkeys(cell.concept for cell in self.cells):
            by_site: dict[str, list[TimelineEvent]] = {}
            for event in self.events:
                if event.concept == concept:
                    by_site.setdefault(event.site, []).append(event)
            if not by_site:
                sentences.append(f"No probe finds {concept} at any {'audited ' * bool(failed)}checkpoint.")
                continue
            first_name = self.checkpoints[0].name
            change_counts = {
                site: sum(event.checkpoint != first_name for event in events) for site, events in by_site.items()
            }
            site = max(change_counts, key=change_counts.__getitem__)
            history = "; ".join(
                f"{event.words} {'from the start' if event.checkpoint == first_name else f'at {event.checkpoint}'}"
                for event in by_site[site]
            )
            other_count = sum(map(bool, change_counts.values())) - 1
            suffix = f" It changes at {format_count(other_count, 'other site')} too." if other_count > 0 else ""
            sentences.append(f"At {site}, {concept} {history}.{suffix}")
        return sentences

    def to_frame(self) -> pd.DataFrame:
        """Return a DataFrame with one row for each checkpoint, site and concept."""
        names = ("checkpoint", "site", "concept", "shape", "dims", "accuracy", "linear_accuracy", "baseline", "used")
        return pd.DataFrame(
            {name: getattr(cell, name) for name in names}
            | {"geometry": cell.kind, "variance_explained": cell.geometry and cell.geometry["variance_explained"]}
            for cell in self.cells
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the content of ``track.json``."""
        sections: dict[str, Sequence[Record]] = {
            "checkpoints": self.checkpoints,
            "events": self.events,
            "findings": self.cells,
        }
        records = {name: [item.to_dict() for item in section] for name, section in sections.items()}
        return {"schema": 1, "sentences": self.sentences, **records, "corrected_for": self.corrected_for}

    def to_json(self) -> str:
        return to_json(self.to_dict())

    def with_command(self, command: str) -> Self:
        """Return a copy that records ``command`` as the command line that reproduces it.

        Parameters
        ----------
        command
            The command line, which the report shows.

        Returns
        -------
        Timeline

        Examples
        --------
        >>> timeline.with_command("python train.py").command
        'python train.py'
        """
        return replace(self, command=command)

    def figures(self) -> dict[str, Figure]:
        """Return a site × checkpoint heat map for each concept, and a plot of model accuracy if it has outputs."""
        names, figures = [checkpoint.name for checkpoint in self.checkpoints], {}
        if outputs := dict.fromkeys(name for entry in self.checkpoints for name in entry.model_accuracy or {}):
            series = {name: [(entry.model_accuracy or {}).get(name) for entry in self.checkpoints] for name in outputs}
            caption, axes = "No reader: the model's own outputs, on test rows.", ("checkpoint", "test accuracy")
            figures["model"] = lines("The model's own accuracy", names, series, axes, caption)
        for concept in dict.fromkeys(cell.concept for cell in self.cells):
            cells = {(cell.site, cell.checkpoint): cell for cell in self.cells if cell.concept == concept}
            sites = list(dict.fromkeys(site for site, _ in cells))
            grid = [[cells.get((site, name)) for name in names] for site in sites]
            figures[f"timeline/{concept}"] = figure = heat_map(
                f"{concept} through training",
                [[cell.accuracy if cell else None for cell in row] for row in grid],
                sites,
                names,
                (min(cell.baseline for cell in cells.values()), 1),
                ("checkpoint", ""),
                [[_format_cell_note(cell) if cell else "" for cell in row] for row in grid],
                "The score of each cell's own reader on all test rows, with its shape, the geometry, and whether the"
                " network uses it.",
            )
            figure.layout["height"] = min(1400, 120 + 60 * len(sites))
        return figures

    def save(self, folder: PathLike) -> Path:
        """Write ``track.json``, ``track.csv`` and ``report.html``.

        Parameters
        ----------
        folder
            The output directory, created if missing. An earlier timeline in it is replaced; other files are unchanged.

        Returns
        -------
        Path
            The report.

        Examples
        --------
        >>> timeline.save("out").name
        'report.html'
        """
        sections = [
            Section(text=self.sentences[:_MAX_SENTENCE_COUNT]),
            Section("Timeline", [self._method_text], figures=list(self.figures().values())[:_MAX_PLOTTED_COUNT]),
            Section("Every change", table=self._change_rows),
        ]
        title = f"Concepts over {len(self.checkpoints)} checkpoints"
        html = page.render_findings_template(
            "study.html", title=title, sections=sections, data={}, command=self.command
        )
        with replace_outputs(folder, TRACK, inputs=self.sources) as staging_directory:
            write_text(staging_directory / "track.json", self.to_json())
            write_csv(self.to_frame(), staging_directory / "track.csv")
            write_text(staging_directory / "report.html", html)
        return Path(folder).expanduser() / "report.html"

    @property
    def _change_rows(self) -> list[list[str]]:
        rows = [[event.checkpoint, event.site, event.concept, event.words] for event in self.events]
        return [["checkpoint", "site", "concept", "change"], *rows]

    @property
    def _method_text(self) -> str:
        skipped = next(
            (checkpoint.causal_skipped for checkpoint in reversed(self.checkpoints) if not checkpoint.error), None
        )
        return (
            "Every checkpoint has the same split, and the chance of a false finding is shared out over"
            f" {self.corrected_for} checkpoints." + (f" Use was not tested: {skipped}." if skipped else "")
        )

    def show(self) -> None:
        """Print the changes and the sentences."""
        if self.events:
            header, *rows = self._change_rows
            terminal.print_table(header, rows)
        terminal.print_lines(*self.sentences, self._method_text)

    def __repr__(self) -> str:
        return "\n".join(self.sentences)


def _format_cell_note(cell: TrackedCell) -> str:
    return " ".join(filter(None, [cell.shape, cell.kind, "used" if cell.used else None]))
