"""Compare ``capture`` with unbatched forward passes, for every causal family that has a tiny configuration.

Name some families to run only those. It fails if any family is wrong, or if fewer than 40 of them all match.
"""

import sys
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shapeprobe.core.errors import InputError, first_line

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "runtime"))
from architectures import (
    build_causal_model,
    compute_unbatched_logits,
    create_edge_case_rows,
    has_window,
    measure_parity,
)

TOLERANCE, MIN_MATCH_COUNT, SHORT_WINDOW = 1e-4, 40, 6


def check_family(family, window=None):
    """Return a description of the result for ``family``, and its outcome categories."""
    rows = create_edge_case_rows()
    try:
        model = build_causal_model(family, window=window)
        expected = compute_unbatched_logits(model, rows)
    except Exception as error:  # A configuration that is inconsistent can fail in any way.
        return first_line(error), ["not built tiny"]
    try:
        result = measure_parity(model, rows, expected)
    except InputError as error:
        return str(error), ["refused"]
    categories = ["match", f"layout {result.layout}"] if result.error <= TOLERANCE else ["WRONG"]
    categories += [f"no {site} site" for site in ("block1", "final") if site not in result.sites]
    if "block1" in result.sites and (result.branch_error is None or result.branch_error > TOLERANCE):
        categories.append("attn + mlp is not the block's change")
    branches = " ".join(site for site in ("attn1", "mlp1") if site in result.sites)
    return f"{result.layout}, error {result.error:.0e}; {branches}", categories


def main():
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    families_by_category = defaultdict(list)
    for family in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        note, names = check_family(family)
        print(f"{family}: {names[0]}; {note[:110]}", flush=True)
        if "match" in names and has_window(family):
            note, windowed = check_family(family, SHORT_WINDOW)
            print(f"  with a window of {SHORT_WINDOW}: {windowed[0]}; {note[:110]}", flush=True)
            names.append("WRONG" if "WRONG" in windowed else f"with a short window, {windowed[0]}")
        for name in names:
            families_by_category[name].append(family)
    print(f"\ntransformers {transformers.__version__}")
    for name, families in sorted(families_by_category.items()):
        print(f"{name} ({len(families)}){'' if name == 'match' else ': ' + ', '.join(families)}")
    return bool(families_by_category["WRONG"]) or (
        not sys.argv[1:] and len(families_by_category["match"]) < MIN_MATCH_COUNT
    )


if __name__ == "__main__":
    sys.exit(main())
