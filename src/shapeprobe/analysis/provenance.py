"""Check that activations have the same provenance as those that a probe was fitted on."""

from collections.abc import Mapping
from typing import Any

from shapeprobe.core.errors import InputError
from shapeprobe.data.store.activations import Activations

_PROVENANCE_LABELS = {
    "model": "model",
    "head": "head",
    "pool": "pooling",
    "at": "token position",
    "over": "choice of tokens",
}


def check_provenance(source: Mapping[str, Any], acts: Activations, owner: str) -> None:
    """Raise ``InputError`` if the provenance of ``acts`` differs from ``source``. Skip if either is empty."""
    for key, label in _PROVENANCE_LABELS.items():
        if acts.provenance and source and acts.provenance.get(key) != source.get(key):
            expected, actual = (p.get("name" if key == "model" else key) or "all" for p in (source, acts.provenance))
            detail = f" ({actual}, not {expected})" if expected != actual and key in ("model", "pool", "over") else ""
            raise InputError(f"these activations come from another {label} than the {owner}'s{detail}")
