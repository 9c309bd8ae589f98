"""The kinds of output directory and the roles of their files."""

from dataclasses import dataclass
from typing import Literal

#: A file is replaced only by a run that writes files of the same role. ``single`` marks an individually saved file.
FileRole = Literal["results", "model", "puzzle", "store", "single"]

MODEL_FILES = ("sculpted.json", "head.safetensors")


@dataclass(frozen=True)
class OutputKind:
    """The files that one kind of run writes to its output directory.

    Parameters
    ----------
    role
        The run removes every earlier file with this role, including those that it does not rewrite.
    names
        The expected file names, which are checked before the run starts. Other files are checked at commit time.

    Examples
    --------
    >>> TRACK = OutputKind("results", ("track.json", "report.html"))
    """

    role: FileRole
    names: tuple[str, ...] = ()

    def get_role(self, name: str) -> FileRole:
        """Return the role of the file ``name``. Model files have their own role, so that only a model replaces them."""
        return "model" if name in MODEL_FILES else self.role

    @property
    def roles(self) -> set[FileRole]:
        """The roles of the files that the run replaces."""
        return {self.role, *map(self.get_role, self.names)}


SCAN = OutputKind("results", ("findings.json", "findings.csv", "report.html"))
FINDINGS = OutputKind("results", (*SCAN.names, "readers.safetensors", "columns.csv"))
SCULPTURE = OutputKind("results", (*FINDINGS.names, *MODEL_FILES))
MONITOR = OutputKind("results", ("monitor.json", "monitor.safetensors", "report.html"))
DISCOVERY = OutputKind("results", ("variables.json", "report.html", "readers.safetensors", "columns.csv"))
STUDY = OutputKind("results", ("study.json", "report.html"))
TRACK = OutputKind("results", ("track.json", "track.csv", "report.html"))
PUZZLE = OutputKind("puzzle", ("train.jsonl", "test.jsonl", *(f"model/{name}" for name in MODEL_FILES)))
STORE = OutputKind("store", ("zarr.json",))
