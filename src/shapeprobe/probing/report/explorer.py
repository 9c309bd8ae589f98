"""The data of a page's example explorer: a size-limited sample of test rows that prioritises errors."""

import base64
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict

import numpy as np
from numpy.typing import NDArray

from shapeprobe.data.concepts import Concept
from shapeprobe.data.redaction import RedactedConcept
from shapeprobe.probing.report.examples import format_column_header
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.readings import ExampleRows, RowPredictions
from shapeprobe.probing.results.scan import ScanCell
from shapeprobe.reporting.packing import pack_json

MAX_ROW_COUNT, MAX_IMAGE_COUNT = 10_000, 1500
#: The character budget is divided among the rows, with the per-text limit clamped to this range.
_CHARACTER_BUDGET, _MIN_TEXT_LIMIT, _MAX_TEXT_LIMIT = 2_500_000, 250, 4000
#: The budget applies to the labels and to the predictions separately.
_BIT_BUDGET, _BITS_PER_NUMBER = 7_000_000, 16
_MIN_ROW_COUNT, _WORST_ERROR_COUNT = 100, 50
_LABEL_DIGITS, _PREDICTION_DIGITS = 5, 3
_THUMBNAIL_SIZE = (64, 64)


class ExplorerColumn(TypedDict):
    name: str
    heading: str
    classes: list[str]
    #: Class indices or numbers, and ``None`` for an empty label.
    values: list[float | None]
    #: Whether the column belongs to no family.
    lone: bool


class ExplorerTable(TypedDict):
    """The rows embedded in a page. Each list has one entry per row."""

    rows: list[int]
    texts: list[str] | None
    thumbnails: list[str | None] | None
    #: The truncation length in characters; ``None`` if no text is truncated.
    cut: int | None
    columns: list[ExplorerColumn]


class PredictionListing(TypedDict):
    """One reader's predictions for one concept."""

    concept: str
    #: The delta-encoded table indices of the listed rows; ``None`` if all rows are listed.
    steps: list[int] | None
    #: A ``1`` for each listed row that is misread, and otherwise a ``0``.
    misread: str
    #: The predicted class of each misread row, or the numeric prediction of every row.
    read: list[float]
    #: The indices in this listing of the largest errors, in descending order of error.
    worst: list[int]
    #: The counts before any sampling.
    tested: int
    mistakes: int


@dataclass(frozen=True, eq=False)
class ExampleExplorer:
    source: ExampleRows
    #: The sorted indices of the rows embedded in the page.
    rows: NDArray[np.int64]
    max_listed_rows: int
    concepts: frozenset[str]

    @classmethod
    def from_cells(
        cls, source: ExampleRows, cells: Sequence[Finding | ScanCell], plotted_findings: Sequence[Finding] = ()
    ) -> Self:
        """Sample rows for ``cells``, given in priority order. Every plotted row of ``plotted_findings`` is included."""
        predictions = [entry for cell in cells for reader in list_readers(cell) for entry in reader.readings.items()]
        concepts = frozenset(name for name, _ in predictions)
        label_bits = sum(_estimate_bits(source.columns[name]) for name in {*concepts, *_select_listed_columns(source)})
        max_count = min(MAX_IMAGE_COUNT if source.images else MAX_ROW_COUNT, _compute_row_limit(label_bits))
        plotted = [_get_plotted_rows(reader) for finding in plotted_findings for reader in list_readers(finding)]
        rows = np.unique(
            np.concatenate([_sample_rows([prediction for _, prediction in predictions], max_count), *plotted])
        )
        return cls(
            source,
            rows,
            _compute_row_limit(sum(_estimate_bits(source.columns[name]) for name, _ in predictions)),
            concepts,
        )

    @cached_property
    def packed_table(self) -> str:
        return pack_json(self._build_table())

    def _build_table(self) -> ExplorerTable:
        source, rows = self.source, self.rows.tolist()
        max_length = min(max(_CHARACTER_BUDGET // max(len(rows), 1), _MIN_TEXT_LIMIT), _MAX_TEXT_LIMIT)
        texts = None if source.texts is None else [self._get_text(row) for row in rows]
        listed_columns = _select_listed_columns(source)
        return {
            "rows": rows,
            "texts": texts and [text if len(text) <= max_length else f"{text[:max_length]}…" for text in texts],
            "thumbnails": [_encode_thumbnail(source.images[row]) for row in rows] if source.images else None,
            "cut": max_length if texts and max(map(len, texts)) > max_length else None,
            "columns": [
                {
                    "name": name,
                    "heading": format_column_header(name),
                    "classes": list(column.classes),
                    "values": self._encode_labels(column),
                    "lone": name in listed_columns,
                }
                for name, column in source.columns.items()
                if name in listed_columns or name in self.concepts
            ],
        }

    def _encode_labels(self, column: Concept) -> list[float | None]:
        values = column.values[self.rows]
        encoded = values.tolist() if column.classes else _round_values(values, column, _LABEL_DIGITS)
        return [value if known else None for value, known in zip(encoded, column.known[self.rows], strict=True)]

    def _get_text(self, row: int) -> str:
        """Return the text of ``row``. An absolute image path is shortened so that it reveals no local directories."""
        text = self.source.texts[row] if self.source.texts else ""
        return Path(*Path(text).parts[-2:]).as_posix() if self.source.images and Path(text).is_absolute() else text

    def build_listings(self, reader: Finding | ScanCell) -> list[PredictionListing]:
        return [
            self._build_listing(name, predictions, _get_plotted_rows(reader))
            for name, predictions in reader.readings.items()
        ]

    def _build_listing(
        self, concept: str, predictions: RowPredictions, plotted: NDArray[np.int64]
    ) -> PredictionListing:
        order = _sort_by_priority(predictions)
        order = order[np.isin(predictions.rows[order], self.rows)]
        selected = order[(np.arange(len(order)) < self.max_listed_rows) | np.isin(predictions.rows[order], plotted)]
        by_row = np.argsort(predictions.rows[selected])
        listed, column = selected[by_row], self.source.columns[concept]
        misread, predicted = predictions.misread[listed], predictions.predicted[listed]
        steps = np.diff(np.searchsorted(self.rows, predictions.rows[listed]), prepend=0)
        return {
            "concept": concept,
            "steps": None if len(listed) == len(self.rows) else steps.tolist(),
            "misread": (misread.astype(np.uint8) + ord("0")).tobytes().decode(),
            "read": predicted[misread].tolist()
            if column.classes
            else _round_values(predicted, column, _PREDICTION_DIGITS),
            "worst": np.argsort(by_row)[: min(_WORST_ERROR_COUNT, int(misread.sum()))].tolist(),
            "tested": len(predictions.rows),
            "mistakes": int(predictions.misread.sum()),
        }


def _select_listed_columns(source: ExampleRows) -> set[str]:
    """Return the columns available as slice filters, excluding redacted columns that the user did not name."""
    return {name for name in source.standalone_columns if not isinstance(source.columns[name], RedactedConcept)}


def list_readers(cell: Finding | ScanCell) -> list[Finding | ScanCell]:
    """Return ``cell``, followed by the finding for the shape that the network uses if that differs."""
    return [cell, cell.used_as] if isinstance(cell, Finding) and cell.used_as else [cell]


def _get_plotted_rows(reader: Finding | ScanCell) -> NDArray[np.int64]:
    return np.array(reader.view.rows if isinstance(reader, Finding) and reader.view else [], np.int64)


def _estimate_bits(column: Concept) -> float:
    return math.log2(len(column.classes)) if column.classes else _BITS_PER_NUMBER


def _compute_row_limit(bits_per_row: float) -> int:
    return max(_MIN_ROW_COUNT, int(_BIT_BUDGET / max(bits_per_row, 1)))


def _sort_by_priority(predictions: RowPredictions) -> NDArray[np.int64]:
    """Return indices into ``predictions``: errors from largest to smallest, then correct rows in random order."""
    errors, correct = np.flatnonzero(predictions.misread), np.flatnonzero(~predictions.misread)
    worst_first = errors[np.argsort(-predictions.error_margin[errors], kind="stable")]
    return np.concatenate([worst_first, np.random.default_rng(0).permutation(correct)])


def _sample_rows(predictions: Sequence[RowPredictions], max_count: int) -> NDArray[np.int64]:
    """Sample up to ``max_count`` rows: each reader's largest errors, the nth reader at rate 1/n, then random rows."""
    size = max((int(prediction.rows.max(initial=0)) for prediction in predictions), default=0) + 1
    priority, is_tested = np.full(size, np.inf), np.zeros(size, bool)
    for rank, prediction in enumerate(predictions, 1):
        error_rows = prediction.rows[_sort_by_priority(prediction)[: min(max_count, int(prediction.misread.sum()))]]
        priority[error_rows] = np.minimum(priority[error_rows], rank * np.arange(1, len(error_rows) + 1))
        is_tested[prediction.rows] = True
    rows = np.random.default_rng(0).permutation(np.flatnonzero(is_tested))
    return rows[np.argsort(priority[rows], kind="stable")[:max_count]]


def _round_values(values: NDArray[Any], column: Concept, digits: int) -> list[float]:
    """Round ``values`` to ``digits`` significant digits, more for a low-variance label, and at least to integers."""
    values, std = np.nan_to_num(values), float(column.values[column.known].std()) or 1.0
    decimals = (digits - 1 - np.floor(np.log10(np.clip(np.abs(values), 1e-9 * std, std)))).clip(0).astype(int)
    return [
        round(value, decimal_count) for value, decimal_count in zip(values.tolist(), decimals.tolist(), strict=True)
    ]


def _encode_thumbnail(path: str) -> str | None:
    """Encode the image at ``path`` as a WebP data URL. Return ``None`` if the file is missing or unreadable."""
    from PIL import Image, ImageOps

    buffer = io.BytesIO()
    try:
        with Image.open(path) as image:
            image.thumbnail(_THUMBNAIL_SIZE)
            # Only the pixels are copied, because EXIF metadata may contain a location.
            upright = ImageOps.exif_transpose(image).convert("RGB")
            Image.frombytes("RGB", upright.size, upright.tobytes()).save(buffer, "WEBP", quality=55)
    except (OSError, ValueError, Image.DecompressionBombError):
        return None
    return f"data:image/webp;base64,{base64.b64encode(buffer.getvalue()).decode()}"
