"""The confound step of ``explain``: test each finding, and refit the confounded ones on balanced rows."""

from dataclasses import replace

import numpy as np
import torch

from shapeprobe.analysis.confounds.candidates import TOKEN_IDENTITY, ConfoundCandidate
from shapeprobe.analysis.confounds.results import BalancedRefit
from shapeprobe.analysis.confounds.weighting import compute_balancing_weights
from shapeprobe.analysis.confounds.wording import is_inconclusive
from shapeprobe.analysis.search.cell import SearchCell
from shapeprobe.analysis.search.subjects import search_subjects, select_fold_readers
from shapeprobe.analysis.sites.candidates import select_dataset_confounds
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site
from shapeprobe.probing.build_findings import build_reader
from shapeprobe.probing.evidence.confounds import assess_probe, build_conditional_test, omit_entities
from shapeprobe.probing.evidence.scoring import HeldOutScorer
from shapeprobe.probing.results.finding import Finding
from shapeprobe.solvers.target import Target


def check_confounds(site: Site, findings: list[Finding]) -> list[Finding]:
    """Return ``findings`` with their confound tests, and a balanced refit for each confounded finding."""
    findings = [attach_confounds(site.dataset, finding) for finding in findings]
    balanced = {f.concept: fixed for f in findings if (fixed := _select_balanced_variables(site.dataset, f))}
    if not balanced:
        return findings
    targets = {concept: _weight_target(site.dataset, concept, fixed) for concept, fixed in balanced.items()}
    weighted_site = site.with_columns(targets)
    search, scorer = site.dataset.create_search(build_folds(weighted_site)), HeldOutScorer(site)

    def refit_probe(finding: Finding) -> Finding:
        concept, subjects = finding.concept, {finding.concept: [finding.concept]}
        if concept not in balanced or (confounds := finding.evidence.confounds) is None:
            return finding
        cells = (
            search_subjects(search, subjects)
            if finding.is_curved
            else [SearchCell(concept, [search.fit_linear(concept)], search.policy)]
        )
        predictions = scorer.get_predictions(scorer.score_readers(select_fold_readers(search, subjects, cells))[0])[
            concept
        ]
        score = build_conditional_test(site.dataset, concept, predictions).adjust_score(balanced[concept])
        refit = BalancedRefit(
            adjusted_accuracy=score.accuracy,
            adjusted_interval=score.interval,
            beats_baseline=score.direct_z > search.policy.discovery_z and score.interval[0] > finding.baseline,
        )
        reader = build_reader(weighted_site, cells[0].representative, cells[0].shape, 0)
        return replace(finding.with_evidence(confounds=replace(confounds, refit=refit)), balanced_reader=reader)

    return [refit_probe(finding) for finding in findings]


def attach_confounds(dataset: Dataset, finding: Finding) -> Finding:
    """Return ``finding`` with the confound tests of its probe, if that probe generalises to new inputs."""
    evidence = finding.evidence
    if not finding.is_found or evidence.one_vector_for_each_class:
        return finding
    confounds = assess_probe(dataset, finding.readings)
    if evidence.leakage and evidence.leakage.unseen_accuracy is not None:
        confounds = omit_entities(confounds, [evidence.leakage.column or TOKEN_IDENTITY])
    if confounds is None:
        return finding
    settled = finding.settled and not is_inconclusive(confounds)
    return replace(finding.with_evidence(confounds=confounds), confounded_by=confounds.confounded_by, settled=settled)


def _select_balanced_variables(dataset: Dataset, finding: Finding) -> list[ConfoundCandidate]:
    """Return the confounds of ``finding`` that can be held fixed jointly."""
    if not finding.confounded_by:
        return []
    selection = select_dataset_confounds(dataset, finding.concept)
    confounds = [candidate for candidate in selection.associated if candidate.name in finding.confounded_by]
    return [candidate for candidate in confounds if candidate in selection.joint] or confounds[:1]


def _weight_target(dataset: Dataset, concept: str, confounds: list[ConfoundCandidate]) -> Target:
    target = dataset.columns[concept]
    fitting = dataset.split.folds[0].fitting
    # Under cross-validation every row trains some fold's probe.
    rows = fitting if dataset.split.scored == 1 else np.arange(len(target))
    indices = dataset.groups.new_tensor(rows)
    weights = torch.ones_like(target.weights)
    weights[indices] = weights.new_tensor(compute_balancing_weights(target[indices], confounds, rows))
    return replace(target, row_weights=weights)
