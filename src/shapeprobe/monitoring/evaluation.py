"""Evaluating a fitted monitor: overall, for confounds, against baselines, by length, by slice, and across slices."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shapeprobe.core.errors import InputError
from shapeprobe.core.policy import Policy
from shapeprobe.core.progress import progress
from shapeprobe.data.examples import FILE_COLUMN
from shapeprobe.data.splits import Fold
from shapeprobe.monitoring.baselines import (
    LabelledSequences,
    measure_slice_transfer,
    score_by_length,
    score_by_words,
    score_lengthened_rows,
)
from shapeprobe.monitoring.confounds import assess_candidates, assess_context
from shapeprobe.monitoring.context_exchange import exchange_contexts
from shapeprobe.monitoring.detection import ScoredRows, measure_operating_point, score_slices, slice_by_length
from shapeprobe.monitoring.early_recall import compute_early_recall
from shapeprobe.monitoring.fitting import MonitorFit
from shapeprobe.monitoring.monitor import Monitor
from shapeprobe.monitoring.probe.pooling import Pooling
from shapeprobe.monitoring.probe.token_passes import ClippedTokens
from shapeprobe.monitoring.question import score_question
from shapeprobe.monitoring.results import (
    QUESTION_BASELINE,
    WORDS_BASELINE,
    ContextExchange,
    GateEvidence,
    MonitorEvaluation,
    RowCounts,
    ShadedTranscript,
    SliceTransfer,
)
from shapeprobe.monitoring.rows import DATA_SET, LabelledRows
from shapeprobe.monitoring.transcripts import build_transcript, compute_shade_range, select_example_rows
from shapeprobe.probing.explain import explain
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.token_table import build_token_table

LENGTH = "tokens"
#: Per class. Each row costs two forward passes.
_MAX_EXCHANGED_ROW_COUNT = 250
_MAX_TRANSFER_COUNT = 3


def evaluate_monitor(
    monitor: Monitor,
    model: Model,
    rows: LabelledRows,
    data: LabelledSequences,
    index: NDArray[np.int32],
    fit: MonitorFit,
    question: str | None,
    policy: Policy,
    show_progress: bool,
) -> MonitorEvaluation:
    """Evaluate ``monitor`` on the test split of ``rows``. ``index`` is the capture's token index."""
    split, test_rows = rows.split, np.flatnonzero(rows.split.test).tolist()
    test_sequences, scorer, threshold = data.sequences.select_rows(split.test), monitor.scorer, monitor.threshold()
    values, lengths = scorer.compute_token_values(test_sequences), data.sequences.lengths.numpy()
    test = ScoredRows(
        scorer.pooling.compute_scores(values, test_sequences.lengths).numpy(),
        rows.positive[split.test],
        split.groups[split.test],
    )

    mean_values = (
        values
        if scorer.pooling == Pooling()
        else data.fit_probe(split.train, [Pooling()])[0].compute_token_values(test_sequences)
    )
    baseline_scores = {
        "mean pooling": Pooling().compute_scores(mean_values, test_sequences.lengths).numpy(),
        WORDS_BASELINE: score_by_words(_decode_read_tokens(model, rows), rows.positive, split.train, split.test),
    }
    if question is not None:
        baseline_scores[QUESTION_BASELINE] = score_question(
            model.body, rows.inputs.select_rows(test_rows), question, show_progress
        )
    baseline_scores["text length"] = score_by_length(lengths, data, split.train, split.test)
    if scorer.pooling == Pooling():
        del baseline_scores["mean pooling"]
    scorers = [(scorer.pooling, values), (Pooling(), mean_values)]

    test_slices = {
        name: {value: mask[split.test] for value, mask in masks.items()} for name, masks in rows.slices.items()
    }
    # Skip columns that are constant on the test rows or that determine the label.
    test_slices = {
        name: masks
        for name, masks in test_slices.items()
        if sum(mask.any() for mask in masks.values()) > 1 and any(min(test[mask].counts) for mask in masks.values())
    }
    slices = score_slices(monitor, test, test_slices)
    transfers = _measure_transfers(
        data, rows, scorer.pooling, {part.column for part in slices if part.fault}, show_progress
    )
    faults = [part.fault for part in slices] + [fault.fault for table in transfers for fault in table.faults]
    has_ranking_fault = "inverts" in faults or "fails" in faults or test.measure_auroc().compute_interval()[0] <= 0.5
    fold = Fold(*map(np.flatnonzero, (split.train, split.validation, split.test)))
    confounds, balanced_accuracy = assess_candidates(data, fold, test, rows.candidates, policy)
    low, high = test.measure_auroc().compute_interval()
    # An AUROC that does not differ from chance leaves nothing for a confound to account for.
    confounds = None if low <= 0.5 <= high else confounds
    if confounds and confounds.discordant_rows:
        confounds = replace(confounds, discordant_rows=rows.table_indices[confounds.discordant_rows].tolist())
    exchange = _test_context(monitor, model, rows, test, policy, data.seed, show_progress) if low > 0.5 else None
    confounded_by = [exchange.name] if exchange and exchange.confounded else []
    confounded_by += confounds.confounded_by if confounds else []
    prompt_lengths = np.array([rows.selections[row].read_count_before_reply for row in test_rows])
    early_recall = compute_early_recall(
        test,
        values.split(test_sequences.lengths.tolist()),
        prompt_lengths,
        scorer.pooling,
        monitor.threshold(running=True),
    )
    return MonitorEvaluation(
        rows=RowCounts(
            train=int(split.train.sum()),
            thresholds=len(monitor.negatives),
            test_positives=test.counts[0],
            test_negatives=test.counts[1],
            unscored=rows.unscored_count,
        ),
        auroc=test.measure_auroc().measure,
        confounded_by=list(dict.fromkeys(confounded_by)),
        confounds=confounds,
        balanced_accuracy=balanced_accuracy,
        context_exchange=exchange,
        context_refit=fit.context_refit,
        operating_points=[
            measure_operating_point(monitor, test, r) for r in sorted({monitor.false_positive_rate, 0.01, 0.05})
        ],
        baselines=[test.compare_with_baseline(name, scores) for name, scores in baseline_scores.items()],
        question=question,
        early_recall=early_recall if model.body.is_causal else [],
        by_length=score_slices(monitor, test, {LENGTH: slice_by_length(lengths[split.test])}),
        lengthened=score_lengthened_rows(test, test_sequences.lengths, scorers, threshold, data.seed),
        slices=slices,
        transfer=transfers,
        gate=_search_for_gate(monitor, rows, data) if has_ranking_fault else None,
        tried=fit.tried,
        notes=rows.notes,
        curves={"the monitor": test.compute_roc_curve()}
        | {name: replace(test, scores=s).compute_roc_curve() for name, s in baseline_scores.items()},
        transcripts=_build_transcripts(monitor, model, rows, test, values, index),
    )


def _test_context(
    monitor: Monitor, model: Model, rows: LabelledRows, test: ScoredRows, policy: Policy, seed: int, show_progress: bool
) -> ContextExchange | None:
    """Test the tokens outside ``over`` as a confound, if the test rows differ in them."""
    network, split = model.body, rows.split
    exchanged = exchange_contexts(
        rows.selections, rows.positive, split.test, _MAX_EXCHANGED_ROW_COUNT, network.max_length, seed
    )
    if exchanged is None:
        return None
    scores = exchanged.score(network, monitor.site, monitor.scorer, rows.positive, split.groups, show_progress)
    return assess_context(rows.context_name, scores, test.measure_auroc().value, policy)


def _decode_read_tokens(model: Model, rows: LabelledRows) -> NDArray[np.object_]:
    """Return the decoded tokens that the monitor reads in each row, as the input of the bag-of-words baseline."""
    decode = model.body.tokenizer.decode
    return np.array(["\n".join(decode(list(run)) for run in row.read_runs) for row in rows.selections], object)


def _measure_transfers(
    data: LabelledSequences, rows: LabelledRows, pooling: Pooling, faulty_columns: set[str], show_progress: bool
) -> list[SliceTransfer]:
    """Return transfer matrices for the named slice columns, or else for a few: files first, then ``faulty_columns``."""
    order = sorted(rows.slices, key=lambda name: (name not in (DATA_SET, FILE_COLUMN), name not in faulty_columns))
    transfers: list[SliceTransfer] = []
    with progress("Fitting slices", len(order), show=show_progress) as advance:
        for name in order:
            is_needed = rows.has_named_slices or len(transfers) < _MAX_TRANSFER_COUNT
            is_held_out = rows.split.test | rows.split.validation
            if is_needed and (
                table := measure_slice_transfer(data, name, rows.slices[name], pooling, rows.split.train, is_held_out)
            ):
                transfers.append(table)
            advance(1)
    return transfers


def _search_for_gate(monitor: Monitor, rows: LabelledRows, data: LabelledSequences) -> GateEvidence | None:
    used = rows.split.train | rows.split.validation | rows.split.test
    tokens = ClippedTokens.from_sequences(data.sequences.select_rows(used), data.seed)
    labels = {monitor.concept: rows.positive[used].astype(int)}
    for name, slices in rows.slices.items():
        labels[name] = np.select([mask[used] for mask in slices.values()], list(slices), "")
    # The shape search is optional, and raises if there are too few rows.
    with suppress(InputError):
        (finding,) = explain(
            {monitor.site: tokens.means @ tokens.basis.unwhiten},
            labels,
            concepts=[monitor.concept],
            group=rows.split.groups[used],
            split=rows.split.test[used],
            seed=data.seed,
            device=str(tokens.means.device),
        )
        if finding.is_curved:
            return GateEvidence(shape=finding.shape, context=list(finding.context), sentence=finding.sentence)
    return None


def _build_transcripts(
    monitor: Monitor, model: Model, rows: LabelledRows, test: ScoredRows, values: Tensor, index: NDArray[np.int32]
) -> list[ShadedTranscript]:
    test_rows, examples = np.flatnonzero(rows.split.test), select_example_rows(test, monitor.threshold())
    lengths = torch.from_numpy(np.bincount(index[:, 0])[test_rows])
    shade_range = compute_shade_range(values, torch.from_numpy(~test.positive).repeat_interleave(lengths))
    row_values, transcripts = values.split(lengths.tolist()), []
    for test_index, outcome in examples:
        row = int(test_rows[test_index])
        tokens, read_positions = (
            build_token_table(model.body, rows.inputs.select_rows([row])),
            index[index[:, 0] == row, 1],
        )
        transcripts.append(
            build_transcript(
                int(rows.table_indices[row]),
                outcome,
                tokens,
                read_positions,
                row_values[test_index],
                monitor.scorer.pooling,
                shade_range,
            )
        )
    return transcripts
