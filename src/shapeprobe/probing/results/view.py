"""The plot data of a finding."""

from shapeprobe.core.record import Record, record


@record
class LogitHistogram(Record):
    centres: list[float]
    #: For each class, the row count of each bin.
    counts: list[list[int]]


@record
class DecisionBoundary(Record):
    """A reader's decision over a grid on the first two axes."""

    x: list[float]
    y: list[float]
    #: For each class, a surface that is zero on its decision boundary.
    levels: list[list[list[float]]]
    #: Linear faces, as ``[a, b, offset]`` with ``a·x + b·y = offset``.
    faces: list[list[float]]
    #: The fraction of predictions that are unchanged by projecting the rows onto this plane. Well below 1, the
    #: plotted boundary is only a cross-section of a higher-dimensional shape.
    agreement: float


@record
class SphereLocations(Record):
    """The predicted locations of test rows on a sphere, in degrees."""

    #: The predicted latitude and longitude of each row.
    read: list[list[float]]
    #: The angle between the predicted and labelled locations; ``None`` if a label is missing.
    errors: list[float | None]
    #: The words shared by all texts with the row's location; empty if there are none.
    names: list[str]


@record
class ShapeView(Record):
    """Test rows in a shape's own coordinates."""

    #: Each point's row index in the label table.
    rows: list[int]
    #: The number of labelled test rows, from which the points are a random sample.
    tested: int
    #: The number of folds under cross-validation, of which one is plotted; otherwise 1.
    folds: int
    axes: list[str]
    points: list[list[float]]
    #: Each row's class index or numeric label.
    labels: list[float]
    classes: list[str]
    texts: list[str]
    pca: list[list[float]]
    #: The logits of the ``shape`` and of the ``linear`` probe, for two classes.
    histograms: dict[str, LogitHistogram]
    boundary: DecisionBoundary | None
    places: SphereLocations | None
