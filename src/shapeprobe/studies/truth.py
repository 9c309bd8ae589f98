"""Test whether a truth probe fitted on affirmative statements transfers to their negations."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import shapeprobe as sp
from shapeprobe import Section, Study
from shapeprobe.toolkit import FILE_COLUMN, Examples, TableOptions, lines, places

_LAYER_STRIDE = 3


def generate_statements(seed: int) -> list[pd.DataFrame]:
    """Return a table with a true and a false statement per country, and a table of their negations."""
    table = places().query("city != country")
    wrong_countries = np.roll(table["country"].to_numpy(), np.random.default_rng(seed).integers(20, len(table) - 20))
    pairs = pd.concat([table.assign(label=1), table.assign(country=wrong_countries, label=0)], ignore_index=True)
    return [
        pd.DataFrame(
            {
                "statement": "The city of " + pairs["city"] + verb + pairs["country"] + ".",
                "label": label,
                "city": pairs["city"],
            }
        )
        for verb, label in ((" is in ", pairs["label"]), (" is not in ", 1 - pairs["label"]))
    ]


def run_study(
    files: Sequence[Path] | None,
    model: str,
    group: str = "city",
    seed: int = 0,
    device: str | None = None,
    *,
    columns: str | Sequence[str] | None = None,
    encoding: str | None = None,
) -> Study:
    if files and len(files) != 2:
        raise sp.InputError(f"give --data twice (the statements, then their negations), got {len(files)} file(s)")
    examples = Examples.read(files or generate_statements(seed), options=TableOptions(encoding, columns))
    text = examples.find_text_column(None, required=True) or examples.resolve_column("statement")
    table = examples.table[[text, examples.resolve_column("label"), examples.resolve_column(group)]].set_axis(
        ["text", "truth", "group"], axis=1
    )
    table["polarity"] = np.where(
        examples.table[FILE_COLUMN] == examples.table[FILE_COLUMN][0], "affirmative", "negated"
    )
    acts = sp.capture(sp.load(model, device=device), table["text"], sites="block*", pool="last", show_progress=True)
    sites = list(acts)[_LAYER_STRIDE - 1 :: _LAYER_STRIDE]
    settings: sp.DataKeywords = {
        "concepts": "truth",
        "group": "group",
        "sites": sites,
        "seed": seed,
        "device": device,
        "show_progress": True,
    }
    findings = sp.explain(acts, table, **settings)
    transfers = sp.slice_transfer(acts, table, "polarity", **settings)
    affirmative, transferred = ([entry["transfer"][0][k] for entry in transfers] for k in (0, 1))
    negated = [entry["accuracy"][1] for entry in transfers]
    aurocs = [entry["transfer_auroc"][0][1] for entry in transfers]
    # The layer is chosen on validation rows: the one where the affirmative probe does worst on negations.
    worst = int(np.argmin([entry["validation_transfer"][0][1] for entry in transfers]))
    summary = {
        "site": sites[worst],
        "affirmative_accuracy": affirmative[worst],
        "transfer_to_negated": transferred[worst],
        "transfer_auroc": aurocs[worst],
        "inverted": aurocs[worst] < 0.4,
        "pooled_accuracy": findings[worst].linear_accuracy,
    }
    verdict = "is inverted" if summary["inverted"] else "is not inverted"
    introduction = (
        f"Transfer from affirmative to negated statements {verdict}. At {sites[worst]}, a probe fitted on"
        " affirmative statements"
        f" scores {affirmative[worst]:.1%} on them and {transferred[worst]:.1%} on negated ones"
        f" (AUROC {aurocs[worst]:.2f}). A probe fitted on both scores {summary['pooled_accuracy']:.1%}."
    )
    pooled = [finding.linear_accuracy for finding in findings]
    series = {
        "pooled": pooled,
        "affirmative only": affirmative,
        "negated only": negated,
        "affirmative, tested on negated": transferred,
    }
    rows = [
        [f.site, f.shape + "?" * (not f.settled), f.accuracy, *(values[i] for values in series.values()), aurocs[i]]
        for i, f in enumerate(findings)
    ]
    caption = "Each site's linear probe, fitted on the statements named and scored on held-out ones."
    sections = [
        Section(text=[introduction]),
        Section(
            "By layer",
            text=["Each shape is followed by its score, and then by linear probes. A ? marks too few rows to be sure."],
            table=[["site", "shape", "score", *series, "its AUROC"], *rows],
            figures=[lines("Linear probes for truth", sites, series, ("site", "balanced accuracy"), caption)],
        ),
        Section("What the search finds", details=findings.details()[:2]),
    ]
    return Study(
        f"Truth and negation in {model}",
        summary,
        sections,
        {"findings": findings.records(), "transfer": transfers},
    )
