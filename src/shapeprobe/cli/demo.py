import sys
from pathlib import Path

import shapeprobe as sp
from shapeprobe.cli import options as o


def command(
    out: o.Out = Path("shapeprobe-demo"),
    seed: o.Seed = 0,
    device: o.Device = None,
    examples: o.WithExamples = True,
    as_json: o.Json = False,
) -> None:
    """Train a small network to encode a concept non-linearly on generated sentences, then run a blind audit."""
    from shapeprobe.data.generated import feature_sentences
    from shapeprobe.sculpting.puzzles import ENCODER

    print(
        "Training a head that holds 'animal' in a ring at h2. The audit is told nothing of this.",
        file=sys.stderr,
    )
    sentences = feature_sentences(4000, seed)
    result = sp.sculpt(
        ENCODER,
        sentences,
        concept="animal",
        shape="shell",
        out=out,
        examples=examples,
        seed=seed,
        device=device,
        show_progress=True,
    )
    o.emit_result(result, out, as_json, examples)
