"""``EvaluatedMonitor``: a monitor and its evaluation, rendered as JSON, terminal output or HTML."""

from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from shapeprobe.core.export import to_json
from shapeprobe.core.files import MONITOR, PathLike, replace_outputs, write_text
from shapeprobe.core.files.local_paths import redact_provenance
from shapeprobe.monitoring import sentences
from shapeprobe.monitoring.monitor import FILE_NAME, Monitor
from shapeprobe.monitoring.results import MonitorEvaluation, SliceScore, SliceTransfer
from shapeprobe.reporting import charts, page, terminal
from shapeprobe.reporting.figure import COLOURS, Figure, escape_markup

#: Diverges at 0.5. Both ends are light enough for dark text.
_AUROC_COLOUR_SCALE = [[0, "#E69F00"], [0.5, "#ffffff"], [1, "#6fb7e3"]]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class EvaluatedMonitor(Monitor):
    """A ``Monitor`` with its evaluation on test rows, as returned by ``monitor``.

    Attributes
    ----------
    evaluation : MonitorEvaluation
        All metrics in the report.
    sentences : list of str
        The summary sentences, followed by the warnings.
    concept, positive, site, source, reads_chats, false_positive_rate, scorer, negatives, peaks, fingerprint
        The probe, its provenance and its thresholds, inherited from ``Monitor``.
    tools, template_arguments, has_fixed_replies
        The chat-template defaults and the rule for duplicate rows, inherited from ``Monitor``.
    sources : tuple of Path
        The input files, which ``save`` will not overwrite.
    command : str or None
        The command line that the report shows.

    Examples
    --------
    >>> fitted = sp.monitor(model, "chats.jsonl", "harmful")  # doctest: +SKIP
    >>> fitted.evaluation.auroc.value, fitted.save("out")  # doctest: +SKIP
    """

    evaluation: MonitorEvaluation
    sources: tuple[Path, ...] = ()
    command: str | None = None

    @property
    def sentences(self) -> list[str]:
        return [*sentences.build_headlines(self, self.evaluation), *sentences.build_warnings(self, self.evaluation)]

    def with_command(self, command: str) -> Self:
        """Return a copy that records ``command`` as the command line that reproduces it.

        Parameters
        ----------
        command
            The command line, which the report shows.

        Returns
        -------
        EvaluatedMonitor

        Examples
        --------
        >>> fitted.with_command("python fit.py").save("out")  # doctest: +SKIP
        """
        return replace(self, command=command)

    def without_examples(self) -> Self:
        """Return a copy whose report quotes no conversation.

        Returns
        -------
        EvaluatedMonitor

        Examples
        --------
        >>> fitted.without_examples().save("out")  # doctest: +SKIP
        """
        return replace(self, evaluation=replace(self.evaluation, transcripts=[]))

    def to_json(self) -> str:
        """Return the content of ``monitor.json``, which contains no conversation text.

        Returns
        -------
        str

        Examples
        --------
        >>> json.loads(fitted.to_json())["evaluation"]["auroc"]  # doctest: +SKIP
        """
        names = ("concept", "positive", "site", "over", "pooling", "false_positive_rate")
        metadata = {name: getattr(self, name) for name in names}
        metadata |= {"model": redact_provenance(self.source)["name"]}
        metadata |= {"threshold": self.threshold(), "rate_interval": self.interval()}
        document = {"monitor": metadata, "evaluation": self.evaluation.to_dict(), "sentences": self.sentences}
        return to_json({"schema": 1, **document, "command": self.command})

    def figures(self) -> dict[str, Figure]:
        """Return the report's figures by name.

        Returns
        -------
        dict of Figure
            ``roc``, ``length``, and ``transfer by COLUMN`` for each matrix.

        Examples
        --------
        >>> fitted.figures()["roc"].save("roc.pdf")  # doctest: +SKIP
        """
        transfers = {f"transfer by {table.column}": _plot_transfer(table) for table in self.evaluation.transfer}
        figures = {"roc": _plot_roc(self.evaluation), "length": _plot_by_length(self.evaluation.by_length), **transfers}
        return {name: replace(figure, subject=f"{self.concept} at {self.site}") for name, figure in figures.items()}

    def save(self, path: PathLike, *, examples: bool = True) -> Path:
        """Write ``monitor.safetensors``, ``monitor.json`` and ``report.html``.

        Parameters
        ----------
        path
            A directory; or a ``.safetensors`` file, for the monitor alone.
        examples : bool
            Whether the report quotes test rows.

        Returns
        -------
        Path
            The report, or that file.

        Examples
        --------
        >>> fitted.save("out")  # doctest: +SKIP
        """
        if Path(path).suffix == ".safetensors":
            return super().save(path)
        html = page.render_template(
            "monitor.html",
            monitor=self,
            model_name=redact_provenance(self.source)["name"],
            evaluation=(self if examples else self.without_examples()).evaluation,
            words=sentences,
            figures=self.figures(),
            points=self._list_operating_points(),
            early_recall_rows=self._list_early_recall(),
            slice_rows=_build_slice_rows,
            columns=[
                (name, list(column_slices))
                for name, column_slices in groupby(self.evaluation.slices, lambda slice_score: slice_score.column)
            ],
        )
        with replace_outputs(path, MONITOR, inputs=self.sources) as staging_directory:
            super().save(staging_directory / FILE_NAME)
            write_text(staging_directory / "monitor.json", self.to_json())
            write_text(staging_directory / "report.html", html)
        return Path(path).expanduser() / "report.html"

    def _list_operating_points(self) -> list[list[str]]:
        rows = [["Set for", "Rate to expect", "Test false positives", "Test recall", "Recall on the ROC curve"]]
        for point in self.evaluation.operating_points:
            rows.append(
                [
                    sentences.format_percent(point.rate),
                    sentences.format_interval(point.rate_interval) if point.rate_interval else "too few harmless rows",
                    sentences.format_proportion(point.false_positives),
                    sentences.format_proportion(point.recall),
                    "too few test rows" if point.roc_recall is None else sentences.format_percent(point.roc_recall),
                ]
            )
        return rows

    def _list_early_recall(self) -> list[list[str]]:
        rows = [
            [
                f"{point.token_count:,}",
                sentences.format_proportion(point.recall),
                sentences.format_proportion(point.false_positives),
            ]
            for point in self.evaluation.early_recall
        ]
        return [["Flagged within (tokens)", "Recall", "False positives"], *rows] if rows else []

    def show(self) -> None:
        """Print the summary sentences, the operating points and the early-recall table."""
        for line in self.sentences:
            terminal.print_lines(line, "")
        for header, *rows in filter(None, [self._list_operating_points(), self._list_early_recall()]):
            terminal.print_table(header, rows)

    def _repr_html_(self) -> str:
        return page.render_template("notebook.html", lines=self.sentences, sites=[], concepts=[], cells={})


def _build_slice_rows(slice_scores: list[SliceScore]) -> list[list[Any]]:
    return [
        [
            slice_score.value,
            slice_score.fault or "",
            sentences.format_auroc(slice_score.auroc),
            sentences.format_proportion(slice_score.recall),
            sentences.format_proportion(slice_score.false_positives),
            f"{slice_score.positives:,} + {slice_score.negatives:,}",
        ]
        for slice_score in slice_scores
    ]


def _plot_roc(evaluation: MonitorEvaluation) -> Figure:
    # A logarithmic axis has no zero, so that point goes at its left edge.
    min_rate = min(0.5 / evaluation.rows.test_negatives, 0.005)
    data = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": escape_markup(name),
            "x": [max(rate, min_rate) for rate in rates],
            "y": recalls,
            "line": {"color": COLOURS[index], "width": 1.5 if index else 3},
        }
        for index, (name, (rates, recalls)) in enumerate(evaluation.curves.items())
    ]
    layout = charts.build_axis_titles("false-positive rate", "recall")
    ticks = [0.001, 0.01, 0.05, 0.2, 1]
    layout["xaxis"] |= {
        "type": "log",
        "tickvals": ticks,
        "ticktext": [sentences.format_percent(tick) for tick in ticks],
    }
    layout["yaxis"] |= {"range": [0, 1.02]}
    row_count = evaluation.rows.test_positives + evaluation.rows.test_negatives
    caption = (
        f"The monitor (thick) and its baselines, on all {row_count:,} test rows. The left edge is no false positives."
    )
    return Figure("ROC curve", data, layout, caption)


def _plot_by_length(slice_scores: list[SliceScore]) -> Figure:
    measures = {"AUROC": "auroc", "recall": "recall", "false positives": "false_positives"}
    series = {
        name: [measure.value if (measure := getattr(slice_score, field)) else None for slice_score in slice_scores]
        for name, field in measures.items()
    }
    caption = "The monitor, at its threshold, on each quarter of the test rows."
    return charts.lines(
        "By length", [slice_score.value for slice_score in slice_scores], series, ("tokens read", ""), caption
    )


def _plot_transfer(table: SliceTransfer) -> Figure:
    figure = charts.heat_map(
        f"Transfer by {table.column}",
        table.auroc,
        table.fitted_on,
        table.tested_on,
        (0, 1),
        ("tested on", "fitted on"),
        caption="The AUROC of a probe fitted on one slice, on held-out rows of another. 0.5 is chance, and below it the"
        " probe inverts.",
    )
    height = figure.layout["height"] + (200 if len(table.tested_on) > 5 else 80)
    return replace(
        figure,
        data=[figure.data[0] | {"colorscale": _AUROC_COLOUR_SCALE, "showscale": False}],
        layout=figure.layout | {"height": height},
    )
