"""Copies of a discovery's results without the inputs' texts."""

from collections.abc import Sequence
from dataclasses import replace

from shapeprobe.discovery.results import Level, Structure, Variable
from shapeprobe.discovery.sentences import describe_structure, describe_variable


def remove_discovery_texts(
    variables: Sequence[Variable], structures: Sequence[Structure]
) -> tuple[list[Variable], list[Structure]]:
    """Return ``variables`` and ``structures`` with only fractions and row indices per level, and new sentences."""
    stripped = (replace(variable, levels=_remove_level_texts(variable.levels)) for variable in variables)
    by_name = {variable.name: replace(variable, sentence=describe_variable(variable)) for variable in stripped}
    structures = [replace(structure, members=_remove_level_texts(structure.members)) for structure in structures]
    described = [replace(structure, sentence=describe_structure(structure, by_name)) for structure in structures]
    return list(by_name.values()), described


def _remove_level_texts(levels: Sequence[Level]) -> list[Level]:
    return [Level(share=level.share, rows=level.rows) for level in levels]
