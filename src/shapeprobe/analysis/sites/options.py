"""The keyword arguments that ``scan``, ``explain`` and ``audit`` share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from shapeprobe.core.errors import InputError, unknown
from shapeprobe.core.files import PathLike
from shapeprobe.core.policy import Policy
from shapeprobe.data.concepts import ConceptKind
from shapeprobe.data.readers.parsed_table import TableOptions
from shapeprobe.data.splits import Split
from shapeprobe.shapes import Shape


class DataKeywords(TypedDict, total=False):
    """Typed keywords of ``scan``: data selection and execution settings. ``Options`` describes each.

    Examples
    --------
    >>> keywords: sp.DataKeywords = {"concepts": ["inside"], "seed": 1}
    >>> len(sp.scan(acts, labels, **keywords).cells)
    1
    """

    concepts: str | Sequence[str]
    sites: str | Sequence[str]
    names: PathLike | list[str] | None
    group: Any
    split: Any
    folds: Split | None
    text: str | None
    pair: str | Sequence[str] | None
    columns: str | Sequence[str] | None
    encoding: str | None
    kinds: Mapping[str, ConceptKind] | None
    families: Mapping[str, str | Sequence[str]] | None
    controls: bool
    seed: int
    memory: float
    n_jobs: int | None
    ray: str | None
    device: str | None
    show_progress: bool


class SearchKeywords(DataKeywords, total=False):
    """The keywords of ``explain`` and ``audit``: ``DataKeywords`` and those of the search. ``Options`` describes each.

    Examples
    --------
    >>> keywords: sp.SearchKeywords = {"policy": sp.Policy(margin=0.05), "n_jobs": 1}
    >>> sp.explain(acts, labels, **keywords).summary.policy.margin
    0.05
    """

    contexts: str | Sequence[str] | None
    shapes: Sequence[type[Shape]]
    margin: float | None
    policy: Policy
    units: Sequence[int] | None
    subspace: Any
    erase_linear: bool


@dataclass(frozen=True)
class Options:
    """The keywords of ``scan``, ``explain`` and ``audit``. ``scan`` does not accept ``contexts`` or later ones.

    Parameters
    ----------
    concepts
        Columns to explain, by name or glob; by default all that are usable. The others are still contexts.
    sites
        Sites by name, glob or difference (``"h3-h2"``).
    names
        Names for the entries of a list of labels, or the columns to explain.
    group
        A column, or one value per row. Rows of one group stay on one side of every split.
    split
        A column, or one value per row, that reads "test" or true on the test rows.
    folds
        The ``summary.folds`` of an earlier run on the same rows, to reuse its split.
    text
        The column that holds the inputs, or two with a comma between them for sentence pairs.
    pair
        Two columns that hold contrast pairs.
    columns
        The column names of a file that has no header.
    encoding
        The encoding of a text file; by default UTF-8.
    kinds
        Overrides whether a column is ``"categorical"`` or ``"numeric"``.
    families
        Columns to explain together as one finding, such as ``{"board": "square_*"}``.
    controls
        Also run the expensive controls: shuffled labels, a bag of words, an untrained model.
    seed
        The random seed for the split and every fit.
    memory
        The memory limit in gigabytes. A larger site is streamed.
    n_jobs
        The number of worker processes; −1 is one per core. By default, as many as justify their startup time.
    ray
        The address of a Ray cluster to distribute the sites over.
    device
        The device to fit on. By default a CUDA GPU if there is one, else the CPU.
    show_progress
        Show progress on standard error.
    contexts
        The columns that may gate a concept; by default all. Pass an empty list to make the search learn its gates.
    shapes
        Custom shape classes, tried in addition to the built-in ones.
    policy
        The thresholds that decide a verdict.
    margin
        The policy's ``margin``: the minimum accuracy gain of a reader over the linear probe.
    units, subspace
        Restrict probes to these units, or to the span of the columns of this ``width × k`` matrix.
    erase_linear
        Erase each concept's linear component first, so that only nonlinear structure remains.

    Examples
    --------
    >>> sp.Options().memory
    2.0
    >>> sp.explain(acts, labels, units=[1, 2, 3])[0].shape
    'absent'
    """

    concepts: str | Sequence[str] = ()
    sites: str | Sequence[str] = ()
    names: PathLike | list[str] | None = None
    group: Any = None
    split: Any = None
    folds: Split | None = None
    text: str | None = None
    pair: str | Sequence[str] | None = None
    columns: str | Sequence[str] | None = None
    encoding: str | None = None
    kinds: Mapping[str, ConceptKind] | None = None
    families: Mapping[str, str | Sequence[str]] | None = None
    controls: bool = False
    seed: int = 0
    memory: float = 2.0
    n_jobs: int | None = None
    ray: str | None = None
    device: str | None = None
    show_progress: bool = False
    contexts: str | Sequence[str] | None = None
    shapes: Sequence[type[Shape]] = ()
    policy: Policy = field(default_factory=Policy)
    margin: float | None = None
    units: Sequence[int] | None = None
    subspace: Any = None
    erase_linear: bool = False

    @property
    def table(self) -> TableOptions:
        """The options for parsing the label table."""
        return TableOptions(self.encoding, self.columns, self.pair, self.text)

    @classmethod
    def of(cls, keywords: Mapping[str, Any], allowed: type = SearchKeywords) -> "Options":
        """Build validated options from ``keywords``.

        Parameters
        ----------
        keywords
            Fields of ``Options``, and their values.
        allowed
            ``DataKeywords`` or ``SearchKeywords``. A keyword that it does not declare raises ``InputError``.

        Returns
        -------
        Options

        Examples
        --------
        >>> sp.Options.of({"margin": 0.05}).policy.margin
        0.05
        """
        known = list(allowed.__annotations__)
        if unknown_names := [name for name in keywords if name not in known]:
            raise unknown("option", unknown_names[0], known)
        options = cls(**keywords)
        if options.margin is not None:
            options = replace(options, policy=replace(options.policy, margin=options.margin))
        if options.n_jobs == 0:
            raise InputError("n_jobs must be a positive process count or −1 for one per core, got 0")
        if not options.memory > 0 or options.seed < 0:
            raise InputError(f"memory must be positive and seed non-negative, got {options.memory} and {options.seed}")
        if options.units is not None and options.subspace is not None:
            raise InputError("units and subspace are mutually exclusive, but both were passed")
        return options
