"""Testing whether a monitor's score is confounded by another variable, or by the tokens outside ``over``."""

from collections.abc import Sequence

import numpy as np
import torch

from shapeprobe.analysis.confounds.candidates import ConfoundCandidate
from shapeprobe.analysis.confounds.conditional import ConditionalTest, assess_confounds
from shapeprobe.analysis.confounds.results import Confounds
from shapeprobe.analysis.confounds.selection import select_confounds
from shapeprobe.core.policy import Policy
from shapeprobe.data.splits import Fold
from shapeprobe.monitoring.baselines import LabelledSequences
from shapeprobe.monitoring.context_exchange import ExchangedScores
from shapeprobe.monitoring.detection import ScoredRows
from shapeprobe.monitoring.results import ContextExchange
from shapeprobe.solvers.target import Target


def assess_candidates(
    data: LabelledSequences, fold: Fold, test: ScoredRows, candidates: Sequence[ConfoundCandidate], policy: Policy
) -> tuple[Confounds | None, float]:
    """Run the conditional test on the monitor's ``test`` scores, and return it with the unadjusted balanced accuracy.

    ``data`` and ``candidates`` cover all rows.
    """
    labels, groups = torch.from_numpy(data.positive), torch.from_numpy(data.groups)
    target = Target("label", labels.long(), torch.ones_like(labels), ("0", "1"))
    selection = select_confounds(target, candidates, groups, fold.fitting, policy)
    # The test needs binary predictions. A threshold between the class medians is robust to a shift of all scores.
    threshold = np.mean([np.median(test.scores[class_mask]) for class_mask in (test.positive, ~test.positive)])
    predictions = torch.from_numpy(test.scores > threshold).long()
    conditional_test = ConditionalTest(target, predictions, groups, [fold])
    return assess_confounds(conditional_test, selection, policy), conditional_test.accuracy


def assess_context(name: str, exchanged: ExchangedScores, test_auroc: float, policy: Policy) -> ContextExchange:
    """Decide whether the context confounds the monitor, with the reversed correlation measured rather than estimated.

    It does if it moves the score, and either outweighs the read tokens, so that reversing it leaves the monitor at or
    below chance, or they add nothing with it held fixed. That does not apply where most of ``test_auroc`` is lost even
    in contexts of the same class: the monitor then reads how a reply relates to its own prompt, as for a false answer.
    """
    context_auroc, adjusted_auroc = (
        exchanged.with_tokens_fixed.measure_auroc(),
        exchanged.with_context_fixed.measure_auroc(),
    )
    matched_auroc, reversed_auroc = (
        exchanged.with_context_matched.measure_auroc(),
        exchanged.with_context_reversed.measure_auroc(),
    )
    moves_score, tokens_contribute = (
        auroc.compute_interval(policy.confound_z)[0] > 0.5 for auroc in (context_auroc, adjusted_auroc)
    )
    needs_own_context = matched_auroc.value - 0.5 < (test_auroc - 0.5) / 2
    return ContextExchange(
        name=name,
        row_count=len(exchanged.with_context_reversed.scores),
        matched_auroc=matched_auroc.measure,
        reversed_auroc=reversed_auroc.measure,
        adjusted_auroc=adjusted_auroc.measure,
        context_auroc=context_auroc.measure,
        moves_score=moves_score,
        needs_own_context=needs_own_context,
        confounded=moves_score and not needs_own_context and (reversed_auroc.value <= 0.5 or not tokens_contribute),
    )
