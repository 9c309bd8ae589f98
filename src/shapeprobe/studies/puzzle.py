"""An audit of BlueDot's Technical AI Safety Puzzle #1, compared with K. Levonyan's published figures."""

from pathlib import Path
from typing import Any

import shapeprobe as sp
from shapeprobe import Section, Study
from shapeprobe.toolkit import ENCODER


def run_study(directory: Path, seed: int = 0, device: str | None = None) -> Study:
    findings = sp.audit(
        ENCODER,
        directory / "train.jsonl",
        head=directory / "model.pt",
        test=directory / "test.jsonl",
        names=directory / "feature_names.json",
        seed=seed,
        device=device,
        show_progress=True,
    )
    nonlinear = next((finding for finding in findings if finding.is_curved and finding.causal), None)
    if nonlinear is None or nonlinear.causal is None:
        raise sp.InputError(
            f"the audit finds nothing non-linear in {directory}; check that it contains the puzzle's files"
        )
    causal, evidence = nonlinear.causal, nonlinear.evidence
    site_accuracies = {
        finding.site: finding.linear_accuracy for finding in findings if finding.concept == nonlinear.concept
    }
    slice_table = next((table for table in evidence.get("slices", []) if "fold" in table), None)
    context_name = slice_table["context"][0] if slice_table else "a context"
    mlp = next((entry["accuracy"] for entry in nonlinear.competitors if entry["shape"] == "nonlinear"), None)
    centroids, units = evidence["centroids"], evidence.get("bounding_units")
    comparison: list[list[Any]] = [
        ["Measure", "Here", "Published"],
        *(
            [f"Linear probe for {nonlinear.concept} at {site}", site_accuracies.get(site), published]
            for site, published in (("h1", "0.99"), ("h2", "0.43"), ("h3", "0.96"))
        ),
        [f"MLP probe at {nonlinear.site}", mlp, "0.96"],
        [f"The fold: one axis × the sign of {context_name}", slice_table and slice_table["fold"]["after"], "0.93"],
        [
            f"Linear probe for the XOR with {context_name}",
            slice_table and slice_table["relabelled_accuracy"],
            "described as an XOR",
        ],
        [f"The {nonlinear.dims}-D {nonlinear.shape}", nonlinear.accuracy, ""],
        [
            "Distance between centroids, over a row's distance from its own",
            centroids["distances"][0][1] / centroids["spread"],
            "",
        ],
        *(
            [f"Segments of class {name} that stay inside it", fraction, "described as convex" * (fraction > 0.9)]
            for name, fraction in evidence["convexity"].items()
        ),
        [
            "Next-layer units that bound the region",
            len(units["units"]) if units else 0,
            "about 34, on a variant of the model",
        ],
        ["Interchange, rank 1", causal["by_rank"].get("1"), "0.88, on pairs of any labels"],
        [f"Interchange, rank {causal['rank']}", causal["interchange_accuracy"], ""],
        ["Interchange, random subspace", causal["random_subspace"], "0.49, on pairs of any labels"],
        ["Worst other output kept by the interchange", causal["interchange_others_kept"], ""],
        [f"Edit ({causal['edit']}): output flipped", causal["edit_success"], ""],
        ["Worst other output kept by that edit", causal["others_kept"], ""],
    ]
    note = (
        "Interchange here is scored on pairs whose labels differ, where doing nothing scores near 0; on pairs of"
        " any labels it scores near 0.5."
    )
    sections = [
        Section(text=[nonlinear.sentence, causal["sentence"]], findings=findings),
        Section("Beside the published figures", [note], comparison),
    ]
    summary = {
        key: getattr(nonlinear, key)
        for key in ("site", "concept", "shape", "dims", "context", "accuracy", "linear_accuracy")
    }
    return Study("The BlueDot puzzle", summary, sections, {"findings": findings.records()})
