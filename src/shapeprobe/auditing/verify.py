"""The causal step of an audit: testing whether the network uses each decodable concept, and in the same shape."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from torch import Tensor

from shapeprobe.analysis.adjusted_edits import adjust_edit, project_onto_site
from shapeprobe.analysis.confounds.candidates import TOKEN_IDENTITY, ConfoundCandidate
from shapeprobe.analysis.reader import Reader
from shapeprobe.analysis.search.subjects import search_subjects
from shapeprobe.analysis.sites.candidates import select_dataset_confounds
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.dispatch import map_sites
from shapeprobe.analysis.sites.samples import build_folds, resolve_subspace
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.policy import Policy
from shapeprobe.interventions.confound_tests import (
    AdjustedPairs,
    adjust_pairs,
    assess_output_variation,
    measure_confound_shifts,
)
from shapeprobe.interventions.results import Edit, EffectAdjustment, Interchange, Verdict
from shapeprobe.interventions.setup import InterventionSetup, build_row_split
from shapeprobe.interventions.site_tests import Alignment, CausalTests, measure_site_effect
from shapeprobe.probing.build_findings import build_findings
from shapeprobe.probing.report.use import SINGLE_VALUE_MESSAGE, describe_untestable_reason, describe_use
from shapeprobe.probing.results.finding import ABSENT, Causal, Finding
from shapeprobe.runtime.downstream import SiteRunner
from shapeprobe.runtime.outputs import ConceptOutput
from shapeprobe.runtime.reachability import UnreachableSiteError
from shapeprobe.solvers.ridge import solve_least_squares
from shapeprobe.solvers.scores import find_best_threshold
from shapeprobe.solvers.target import Target

_MAX_CHECKED_ROWS = 2000


def verify_findings(
    dataset: Dataset, findings: list[Finding], setup: InterventionSetup, test_all: bool
) -> list[Finding]:
    """Add causal evidence. Unless ``test_all``, a large model tests non-linear findings and one linear per concept."""
    editable = [f for f in findings if f.concept in setup.outputs and f.is_found and "edit" in f.reader.shape.abilities]
    best_linear = {concept: _select_best_linear(editable, concept) for concept in setup.outputs}
    middle_findings = [sites[len(sites) // 2] for sites in best_linear.values() if sites]
    verified = _test_findings(
        dataset,
        setup,
        [f for f in editable if test_all or setup.networks[f.site].is_small or f.is_curved or f in middle_findings],
    )
    # A concept may reach the position that is read only in late layers, so also test its last accurate site.
    unused = [f.concept for f in middle_findings if (causal := verified[f].causal) and causal.verdict == "not used"]
    verified |= _test_findings(
        dataset, setup, [best_linear[concept][-1] for concept in unused if best_linear[concept][-1] not in verified]
    )
    return [verified.get(finding, finding) for finding in findings]


def _test_findings(dataset: Dataset, setup: InterventionSetup, selected: list[Finding]) -> dict[Finding, Finding]:
    if not selected:
        return {}

    def test_site(site: Site) -> list[Finding]:
        with setup.networks[site.name].freeze_weights():
            tested = _verify_site(site, setup, [finding for finding in selected if finding.site == site.name])
            undecided = [f for f, result in tested.items() if not result.causal or result.causal.used is None]
            if not (undecided and site.dataset.split.gap):
                return list(tested.values())
            # In a table sorted by a confound, contiguous blocks hold it fixed and hide the apparent effect. A random
            # split shows it. Such a split could only exaggerate use, so "not used" is the one verdict taken from it.
            shuffled = replace(site, dataset=replace(site.dataset, split=site.dataset.random_split))
            retested = _verify_site(shuffled, setup, undecided).items()
            return list((tested | {f: g for f, g in retested if g.causal and g.causal.verdict == "not used"}).values())

    names = list(dict.fromkeys(finding.site for finding in selected))
    # A large model already uses every core in one process.
    are_small = all(setup.networks[name].is_small for name in names)
    tested = map_sites(
        dataset, "Intervening at sites", test_site, names, where="this machine" if are_small else "this process"
    )
    verified = {(finding.site, finding.concept): finding for site_findings in tested for finding in site_findings}
    return {finding: verified[finding.site, finding.concept] for finding in selected}


def _verify_site(site: Site, setup: InterventionSetup, findings: list[Finding]) -> dict[Finding, Finding]:
    """Map each of ``findings`` to a copy with its causal evidence."""
    runner, dataset = SiteRunner(setup.networks[site.name], site.name), site.dataset
    tests = CausalTests(runner, build_row_split(dataset), dataset.options.seed, resolve_subspace(site))
    return {finding: _verify_if_reachable(finding, site, tests, setup.outputs[finding.concept]) for finding in findings}


def _select_best_linear(findings: list[Finding], concept: str) -> list[Finding]:
    """Return the linear findings of ``concept`` within 0.01 of the best validation accuracy."""
    linear = [finding for finding in findings if finding.concept == concept and not finding.is_curved]
    best = max((finding.validation_accuracy for finding in linear), default=0.0)
    return [finding for finding in linear if finding.validation_accuracy >= best - 0.01]


def _is_linear_in_subspace(finding: Finding, site: Site, subspace: Tensor) -> bool:
    """Return whether least squares in ``subspace`` matches the validation accuracy of ``finding`` on the full site."""
    parts = [
        rows[:: -(-len(rows) // _MAX_CHECKED_ROWS)] for rows in (site.get_rows("train", [0]), site.get_rows("val", [0]))
    ]
    x, x_val = (site.take_rows(rows) @ subspace for rows in parts)
    target, validation_target = (site.dataset.columns[finding.concept][rows] for rows in parts)
    fit = solve_least_squares(x - x.mean(0), target.centred, target.weights)
    predictions = (x_val - x.mean(0)) @ fit[:-1] + fit[-1]
    if target.binary:
        predictions = predictions - fit[-1] - find_best_threshold(((x - x.mean(0)) @ fit[:-1])[:, 0], target)[0]
    return validation_target.score(predictions) >= finding.validation_accuracy - site.dataset.policy.margin


def _verify_if_reachable(finding: Finding, site: Site, tests: CausalTests, output: ConceptOutput) -> Finding:
    try:
        return _verify_finding(finding, site, tests, output)
    except UnreachableSiteError as error:
        return replace(finding, notes=[*finding.notes, f"Its use cannot be tested, as {error}."])


def _verify_finding(finding: Finding, site: Site, tests: CausalTests, output: ConceptOutput) -> Finding:
    dataset = site.dataset
    target, confounds = dataset.columns[finding.concept], select_dataset_confounds(dataset, finding.concept).joint
    if (unmatched := tests.draw_pairs(target, output)) is None:
        return replace(finding, notes=[*finding.notes, SINGLE_VALUE_MESSAGE])
    adjusted = adjust_pairs(tests, unmatched, target, confounds, finding.reader, dataset.policy)
    if (inseparable := _list_inseparable_confounds(finding, site.dataset)) and measure_site_effect(
        adjusted.pairs
    ).site_used:
        adjusted = AdjustedPairs(unmatched, EffectAdjustment(variables=inseparable, survives=None))
    if adjusted.answer_confound:
        finding = _adjust_reader(finding, site, tests, [*confounds, adjusted.answer_confound])
    # Where the effect belongs to a confound, the search would only find the confound's subspace.
    alignment = tests.search_alignment(adjusted.pairs, thorough=finding.is_curved) if adjusted.survives else None
    scores = (
        alignment.scores if alignment else replace(measure_site_effect(adjusted.pairs), site_used=adjusted.survives)
    )
    test_reader = partial(_test_reader, tests, target, confounds, adjusted, scores, dataset.policy)
    causal = test_reader(finding.reader)
    if alignment and alignment.rank:
        shape, used_finding = _explain_responsive_subspace(finding, site, alignment)
        writable = used_finding and "edit" in used_finding.reader.shape.abilities
        used_as = (
            replace(used_finding, causal=test_reader(used_finding.reader))
            if used_finding and writable
            else used_finding
        )
        causal = replace(causal, used_shape=shape, dormant=shape == ABSENT, used_as=used_as)
    return replace(finding, causal=replace(causal, sentence=describe_use(finding, causal)))


def _list_inseparable_confounds(finding: Finding, dataset: Dataset) -> list[str]:
    """Return the confounds that determine the label, except token identity, since a word may be the concept.

    Minimal pairs have none: the concept is by definition whatever differs within a pair.
    """
    if dataset.labels.pairs is not None:
        return []
    determining = finding.evidence.confounds.determined_by if finding.evidence.confounds else []
    return [name for name in finding.confounded_by if name in determining and name != TOKEN_IDENTITY]


def _adjust_reader(finding: Finding, site: Site, tests: CausalTests, confounds: list[ConfoundCandidate]) -> Finding:
    """Return ``finding`` with a reader whose edit holds ``confounds`` fixed, estimated on ``tests.fitting_rows``."""
    reader, rows, x = finding.reader, tests.fitting_rows, tests.fitting_activations
    x, target = reader.norm_limit(x) if reader.norm_limit else x, site.dataset.columns[finding.concept][rows]
    reader = adjust_edit(reader, x, target, rows, confounds, partial(project_onto_site, site))
    return replace(finding, readers={finding.concept: reader})


def _test_reader(
    tests: CausalTests,
    target: Target,
    confounds: list[ConfoundCandidate],
    adjusted: AdjustedPairs,
    scores: Interchange,
    policy: Policy,
    reader: Reader,
) -> Causal:
    """Apply the edits of ``reader`` to the test pairs, and return the causal evidence with its verdict."""
    test, geometry = adjusted.pairs[-1], reader.geometry
    writes: dict[str, Callable[[Tensor, Tensor], Tensor]] = {str(reader.shape.edit): reader.write}
    if reader.form.numeric and geometry and geometry.is_notable and not geometry.columns:
        writes[f"move along the {geometry.kind}"] = geometry.write
    changes = {name: tests.compute_change(test, write) for name, write in writes.items()}
    edits = [tests.evaluate_edit(test, name, change) for name, change in changes.items()]
    change = changes[next((edit for edit in edits if edit.edit_works), edits[0]).edit]
    shifts = measure_confound_shifts(tests, test, target, confounds, change) if confounds else {}
    verdict, variation = _decide_verdict(scores, edits), None
    shifted = {name: shift for name, shift in shifts.items() if verdict == "used" and shift > policy.max_confound_shift}
    if verdict == "used" and not shifted and adjusted.answer:
        variation = assess_output_variation(tests, test, target, change, reader, policy)
    if shifted or (variation and not variation.survives):
        verdict = "cannot be tested"
    causal = Causal(
        **vars(scores),
        **vars(edits[0]),
        output=test.output.description,
        next_token=test.output.is_next_token,
        verdict=verdict,
        used=None if verdict == "cannot be tested" else verdict == "used",
        held_fixed=list(reader.held_fixed) or None,
        confound_shifts=shifts or None,
        column_adjustment=adjusted.columns,
        answer_adjustment=adjusted.answer,
        variation_adjustment=variation,
        along_geometry=edits[1] if len(edits) > 1 else None,
    )
    return replace(causal, reason=describe_untestable_reason(causal, shifted)) if causal.used is None else causal


def _decide_verdict(scores: Interchange, edits: list[Edit]) -> Verdict:
    if not scores.site_used:
        return "cannot be tested" if scores.site_used is None else "not used"
    if any(edit.edit_works for edit in edits):
        return "used"
    return "cannot be tested" if any(edit.edit_works is None for edit in edits) else "used in another way"


def _explain_responsive_subspace(finding: Finding, site: Site, alignment: Alignment) -> tuple[str, Finding | None]:
    """Repeat the shape search on unedited inputs, within the subspace that the output responds to.

    Returns the name of the shape, and its finding if that shape differs from the shape of ``finding``.
    """
    if not alignment.responsive.shape[1]:
        return ABSENT, None
    if finding.is_linear and _is_linear_in_subspace(finding, site, alignment.responsive):
        return finding.shape, None
    folds, readable = build_folds(site, within=alignment.responsive), finding.reader.shape
    (cell,) = search_subjects(
        site.dataset.create_search(folds, expected=readable), {finding.concept: [finding.concept]}
    )
    if cell.verdict is None:
        return ABSENT, None
    return cell.shape.name, None if cell.shape.is_called_as(readable) else build_findings(
        site, folds, [cell], slices=False
    )[0]
