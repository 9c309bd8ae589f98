"""Position text labels on a scatter plot without overlap."""

from collections.abc import Iterable, Sequence

from shapeprobe.reporting.figure import TEXT_COLOUR, PlotlyJson, escape_markup

#: Character width and line height, as fractions of the plot size on a phone screen.
CHARACTER_WIDTH, LINE_HEIGHT = 0.029, 0.06


def build_label_trace(positions: Sequence[Sequence[float]], names: Sequence[str], size: int = 12) -> PlotlyJson:
    """Build a 2-D or 3-D text trace with each of ``names`` above its entry in ``positions``."""
    coordinates = {letter: list(axis) for letter, axis in zip("xyz", zip(*positions, strict=True), strict=False)}
    kind: PlotlyJson = {"type": "scatter3d"} if "z" in coordinates else {"type": "scatter", "cliponaxis": False}
    font = {"color": TEXT_COLOUR, "size": size} | ({} if "z" in coordinates else {"shadow": "auto"})
    text = {"text": [escape_markup(name) for name in names], "textposition": "top center", "textfont": font}
    return kind | {"mode": "text", "hoverinfo": "skip", "showlegend": False} | text | coordinates


def compute_label_margins(names: Sequence[str]) -> PlotlyJson:
    """Return margins wide enough for any of ``names`` at the edge of the plot."""
    margin = min(60, 10 + 3 * max(map(len, names), default=0))
    return {"l": margin, "r": margin, "t": 30, "b": 20}


def avoids_overlap(
    position: Sequence[float], name: str, existing: Iterable[tuple[str, Sequence[float]]], plot_size: float
) -> bool:
    """Return whether ``name`` at ``position`` overlaps none of ``existing``, in a square plot of ``plot_size``."""
    return all(
        abs(position[1] - other_position[1]) > LINE_HEIGHT * plot_size
        or abs(position[0] - other_position[0]) > CHARACTER_WIDTH * plot_size * len(name + other) / 2
        for other, other_position in existing
    )


def select_non_overlapping(positions: Sequence[Sequence[float]], names: Sequence[str], plot_size: float) -> list[int]:
    """Return the indices of ``names`` that can be drawn without overlap, preferring earlier ones."""
    selected: list[int] = []
    for k, (position, name) in enumerate(zip(positions, names, strict=True)):
        if avoids_overlap(position, name, ((names[j], positions[j]) for j in selected), plot_size):
            selected.append(k)
    return selected
