"""Countries placed on a globe by latitude and longitude, inside a network that does another task."""

from pathlib import Path
from typing import Any

import shapeprobe as sp
from shapeprobe.toolkit import ENCODER, country_sentences


def run_study(out: Path, seed: int = 0, device: str | None = None) -> Any:
    sentences = country_sentences(6000, seed)
    return sp.sculpt(
        ENCODER,
        sentences,
        concept="longitude",
        partners="latitude",
        shape="globe",
        out=out,
        seed=seed,
        device=device,
        show_progress=True,
    )
