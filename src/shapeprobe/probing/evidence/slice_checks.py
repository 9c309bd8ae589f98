"""Select and run the slice checks for each verdict."""

from dataclasses import replace

import torch

from shapeprobe.analysis.search.cell import SearchCell
from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.probing.evidence.scoring import HeldOutScorer
from shapeprobe.probing.evidence.slices import SliceKey, SliceProbes
from shapeprobe.probing.results.evidence import Evidence, Slices
from shapeprobe.shapes import Gated, Shape
from shapeprobe.shapes.contexts import cross_contexts, split_by_context, varies_in_every_slice
from shapeprobe.shapes.sample import SiteSample
from shapeprobe.solvers.linear import fit_linear

_MAX_SLICING_COUNT = 12
_SCREENING_SCORE_DROP = 0.12


def check_slices(scorer: HeldOutScorer, folds: FoldSamples, cells: list[SearchCell]) -> dict[SearchCell, Evidence]:
    """Test whether slicing makes each curved concept linear, and whether each linear probe fails across slices."""
    standalone = [cell for cell in cells if len(cell.members) == 1]
    evidence = {
        cell: _check_slice_linearity(scorer, folds, cell)
        for cell in standalone
        if cell.is_curved and not cell.shape.refines_linear
    }
    linear = [cell for cell in standalone if cell.verdict and not cell.is_curved]
    failures = _find_transfer_failures(scorer, folds, linear)
    return evidence | {cell: Evidence(slice_failures=failures.get(cell)) for cell in linear}


def _check_slice_linearity(scorer: HeldOutScorer, folds: FoldSamples, cell: SearchCell) -> Evidence:
    scores, ranked = cell.representative.scores, cell.representative.problems[0].slicings
    singles = [slicing for slicing in ranked if len(slicing.names) == 1]
    columns = cell.representative.problems[0].sample.train.columns
    # Two columns can jointly determine the label, which is then constant inside each slice.
    pairs = [
        slicing
        for slicing in ranked
        if len(slicing.names) == 2
        and slicing.strength > 3
        and varies_in_every_slice(columns[cell.subject], cross_contexts([columns[name] for name in slicing.names]))
    ]
    if not (keys := [(cell.subject, slicing.names) for slicing in singles[:_MAX_SLICING_COUNT] + pairs[:1]]):
        return Evidence()
    probes = SliceProbes(scorer, folds, keys)
    thresholds = (
        scores.compute_accuracy(scores.linear),
        scores.compute_accuracy(scores.select_best()),
        cell.policy.margin,
    )
    tables = [_reconcile_with_verdict(probes.assess_linearity(key, *thresholds), cell.shape) for key in keys]
    return Evidence(slices=tables, slice_proof=not any(table.unfolds for table in tables if len(table.context) == 1))


def _reconcile_with_verdict(table: Slices, shape: Shape) -> Slices:
    """Override ``table`` with the verdict for its own gate, which was tested on all rows rather than one slice."""
    if not isinstance(shape, Gated) or list(shape.by) != table.context:
        return table
    table = replace(table, unfolds=True)
    return replace(table, true_relabelling=True, looks_like_xor=False) if shape.relabelled else table


def _find_transfer_failures(
    scorer: HeldOutScorer, folds: FoldSamples, linear: list[SearchCell]
) -> dict[SearchCell, list[Slices]]:
    candidates = [
        (cell, (cell.subject, slicing.names))
        for cell in linear
        for slicing in cell.representative.problems[0].single_slicings[:2]
        if slicing.strength > 4
    ]
    candidates = [(cell, key) for cell, key in candidates if _screen_transfer_failure(folds.sample(0), key)]
    # A coarse fit leaves residual weight on the context direction, so failures are confirmed with an exact fit.
    probes = SliceProbes(scorer, folds, [key for _, key in candidates], tolerance=1e-6)
    failures: dict[SearchCell, list[Slices]] = {}
    for cell, key in candidates:
        if failure := probes.find_failure(key, cell.policy):
            failures.setdefault(cell, []).append(failure)
    return failures


def _screen_transfer_failure(sample: SiteSample, key: SliceKey) -> bool:
    """Screen ``key`` for a transfer failure in the site's shared basis, since a basis per slice is expensive."""
    train, val = (
        split_by_context(rows.columns[key[0]], cross_contexts([rows.columns[n] for n in key[1]]))
        for rows in (sample.train, sample.val)
    )
    penalties = [1 / (sample.basis.variance * part.known.sum()) for part in train]
    logits = torch.stack([fit(sample.val.z) for fit in fit_linear(sample.design, train, penalties, tolerance=2e-2)])
    transfer = torch.stack([part.score_rows(logits) @ part.weights for part in val], 1)
    return bool((transfer.diagonal() - transfer).max() > _SCREENING_SCORE_DROP)
