"""Utilities for studies: example data, charts, progress reporting, devices and atomic file writes.

>>> from shapeprobe.toolkit import agreement_sentences, lines
>>> len(agreement_sentences(10))
10
>>> lines("Scores", ["block0", "block1"], {"linear": [0.6, 0.9]}, ("site", "accuracy")).title
'Scores'
"""

from shapeprobe.core.errors import first_line, unknown
from shapeprobe.core.files import atomic, check_file, existing, unfinished, unfinished_path
from shapeprobe.core.numerics import Random, pick_device, seeded
from shapeprobe.core.progress import progress
from shapeprobe.data.examples import FILE_COLUMN, Examples
from shapeprobe.data.generated import agreement_sentences, country_sentences, feature_sentences, places
from shapeprobe.data.readers.parsed_table import TableOptions
from shapeprobe.data.store.tensors import read_header, read_tensors, write_tensors
from shapeprobe.reporting.charts import bars, heat_map, lines
from shapeprobe.reporting.figure import COLOURS
from shapeprobe.sculpting.puzzles import ENCODER

__all__ = [
    "COLOURS",
    "ENCODER",
    "FILE_COLUMN",
    "Examples",
    "Random",
    "TableOptions",
    "agreement_sentences",
    "atomic",
    "bars",
    "check_file",
    "country_sentences",
    "existing",
    "feature_sentences",
    "first_line",
    "heat_map",
    "lines",
    "pick_device",
    "places",
    "progress",
    "read_header",
    "read_tensors",
    "seeded",
    "unfinished",
    "unfinished_path",
    "unknown",
    "write_tensors",
]
