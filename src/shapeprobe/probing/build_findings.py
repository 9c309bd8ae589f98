"""Convert completed searches to findings: score on the test rows, collect the evidence, and generate the text."""

from dataclasses import replace

from shapeprobe.analysis.adjusted_edits import adjust_site_edit
from shapeprobe.analysis.reader import Reader
from shapeprobe.analysis.search.cell import SearchCell
from shapeprobe.analysis.search.fits import ConceptFits
from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.analysis.search.sensitivity import find_detection_limit
from shapeprobe.analysis.search.subjects import select_fold_readers
from shapeprobe.analysis.search.verdict import beats_candidate, is_variance_artifact
from shapeprobe.analysis.sites.robust import get_outliers
from shapeprobe.analysis.sites.site import Site
from shapeprobe.probing.evidence.scoring import HeldOutScore, HeldOutScorer
from shapeprobe.probing.evidence.shape_description import describe_shape
from shapeprobe.probing.evidence.slice_checks import check_slices
from shapeprobe.probing.evidence.stability import find_alternative_verdict
from shapeprobe.probing.evidence.veto import check_on_test_rows
from shapeprobe.probing.report import sentences
from shapeprobe.probing.results.evidence import DetectionLimit, Evidence, MemberResult, UnequalVariance
from shapeprobe.probing.results.finding import ABSENT, CloseShape, CompetingShape, Finding
from shapeprobe.shapes import Linear, Nonlinear, Shape
from shapeprobe.shapes.details import Details


def build_findings(site: Site, folds: FoldSamples, cells: list[SearchCell], *, slices: bool = True) -> list[Finding]:
    """Return one finding per cell. ``slices=False`` skips the expensive slice and sensitivity checks."""
    scorer, subjects = (
        HeldOutScorer(site),
        {cell.subject: [member.concept for member in cell.members] for cell in cells},
    )
    verdict_scores = scorer.score_readers(
        select_fold_readers(site.dataset.create_search(folds), subjects, cells),
        {c.subject for c in cells if c.is_curved},
    )
    remaining_scores = iter(
        scorer.score_readers([cell.get_readers([shape] * folds.scored) for cell in cells for shape in cell.competitors])
    )
    competing = [{shape: next(remaining_scores) for shape in cell.competitors} for cell in cells]
    test_is_given = site.dataset.labels.test is not None
    checked = [
        check_on_test_rows(*entry, test_is_given) for entry in zip(cells, verdict_scores, competing, strict=True)
    ]
    slice_evidence = check_slices(scorer, folds, [entry.cell for entry in checked]) if slices else {}
    findings = []
    for (cell, score, shift), scores in zip(checked, competing, strict=True):
        evidence = replace(
            slice_evidence.get(cell, Evidence()), shift=shift, unequal_spread=_detect_unequal_variance(cell, scores)
        )
        if cell.verdict is None and slices:
            evidence = replace(
                evidence, sensitivity=DetectionLimit(component=find_detection_limit(cell.representative, cell.policy))
            )
        finding = _build_finding(site, cell, score, scores, _record_preprocessing(site, cell, evidence))
        finding = finding.with_evidence(
            seam=scorer.detect_wraparound(score, finding.details.period, cell.policy.margin)
        )
        findings.append(replace(finding, readings=scorer.get_predictions(score)))
    return [sentences.attach_text(finding) for finding in findings]


def _record_preprocessing(site: Site, cell: SearchCell, evidence: Evidence) -> Evidence:
    target = cell.representative.target
    return replace(
        evidence,
        log_scale=target.log_unit is not None or None,
        logit_scale=target.logit_bounds is not None or None,
        outliers=get_outliers(site, target.name) or None if target.numeric else None,
        shortened_rows=site.shortened_row_count or None,
    )


def _detect_unequal_variance(cell: SearchCell, competing: dict[Shape, HeldOutScore]) -> UnequalVariance | None:
    scores, policy = cell.representative.scores, cell.policy
    best = scores.select_best()
    beats_linear = best.shape in competing and beats_candidate(
        scores, best, scores.linear, policy.discovery_z, policy.margin
    )
    if cell.verdict is None or cell.is_curved or not beats_linear or not is_variance_artifact(scores, best, policy):
        return None
    problem = cell.representative.problems[0]
    coordinates, target = (
        cell.representative.get_reader(best.shape, 0).coordinates(problem.sample.train.x),
        problem.target,
    )
    variances = target.compute_class_means(
        (coordinates - target.compute_class_means(coordinates)[target.values]).square()
    ).sum(1)
    return UnequalVariance(wider=target.classes[int(variances.argmax())], accuracy=competing[best.shape].accuracy)


def _build_finding(
    site: Site, cell: SearchCell, score: HeldOutScore, competing: dict[Shape, HeldOutScore], evidence: Evidence
) -> Finding:
    fits, verdict = cell.representative, cell.verdict
    fold = next((f for f in site.scored_folds if fits.active[cell.shape].by_fold[f] is not None), 0)
    fitted = fits.get_reader(cell.shape, fold)
    linear = score if verdict and cell.shape.is_linear else competing[Linear()]
    if len(cell.members) > 1:
        rows = zip(cell.members, cell.verdicts, score.members, linear.members, strict=True)
        members = [
            MemberResult(concept=m.concept, shape=v.shape.name if v else ABSENT, accuracy=a, linear_accuracy=b)
            for m, v, a, b in rows
        ]
        evidence = replace(evidence, members=members)
    if Nonlinear() in fits.tried:
        evidence = replace(evidence, mlp_curve=fits.problems[0].sample.get_mlp_probes([fits.concept])[0].curve)
    competitors = {shape: _build_competitor(cell, shape, shape_score) for shape, shape_score in competing.items()}
    best = score if next(iter(competing)) == cell.shape else next(iter(competing.values()))
    evidence = replace(evidence, doubt=None if evidence.shift else find_alternative_verdict(cell, score))
    lacks_sensitivity = evidence.sensitivity is not None and evidence.sensitivity.component is None
    finding = Finding(
        site=site.name,
        concept=cell.subject,
        shape=verdict.shape.name if verdict else ABSENT,
        dims=verdict.dims if verdict else 0,
        context=list(fitted.shape.context),
        accuracy=score.accuracy,
        interval=score.interval,
        metric=score.metric,
        baseline=score.baseline,
        linear_accuracy=linear.accuracy,
        ceiling_accuracy=max(best.accuracy, score.accuracy, linear.accuracy),
        also_fits=_find_close_shapes(cell, competitors),
        sentence="",
        description=fitted.describe() if verdict else ABSENT,
        plain_accuracy=score.plain_accuracy,
        auroc=score.auroc,
        linear_auroc=linear.auroc,
        settled=evidence.doubt is None and not lacks_sensitivity,
        notes=[],
        warnings=[],
        details=fitted.shape.details(fitted) if verdict else Details(),
        competitors=sorted(competitors.values(), key=lambda competitor: competitor.validation_loss),
        evidence=evidence,
        readers={member.concept: build_reader(site, member, cell.shape, fold) for member in cell.members},
    )
    if not cell.is_curved:
        return finding
    description = describe_shape(site, cell, fold, evidence)
    return replace(
        finding,
        context=finding.context + description.aligned_columns,
        description=finding.description
        + sentences.describe_axes(description.aligned_columns, description.gate_matches),
        details=replace(finding.details, gate_matches=description.gate_matches or None),
        evidence=description.evidence,
        columns=description.columns,
        view=description.view,
    )


def build_reader(site: Site, fits: ConceptFits, shape: Shape, fold: int) -> Reader:
    """Return the calibrated reader of ``shape`` on ``fold``, with an edit that holds the confounds fixed."""
    problem, source = fits.problems[fold], site.dataset.activations.provenance
    reader = Reader.calibrated(
        fits.get_reader(shape, fold), site.name, source, problem.sample.val.x, problem.val_target
    )
    return adjust_site_edit(replace(reader, norm_limit=site.norm_limit), site, fold, problem.sample.basis)


def _build_competitor(cell: SearchCell, shape: Shape, score: HeldOutScore) -> CompetingShape:
    fit = cell.representative.tried[shape]
    return CompetingShape(
        shape=shape.name,
        dims=fit.first.dims,
        context=list(shape.context),
        description=fit.first.describe(),
        accuracy=score.accuracy,
        validation_loss=fit.loss,
        validation_accuracy=fit.accuracy,
        chosen=shape == cell.shape,
    )


def _find_close_shapes(cell: SearchCell, competitors: dict[Shape, CompetingShape]) -> list[CloseShape]:
    """Return the best variant of each other shape whose validation score is within ``policy.close``."""
    min_accuracy = cell.representative.active[cell.shape].accuracy - cell.policy.close
    close: dict[str, CloseShape] = {}
    for shape, c in competitors.items() if cell.is_curved else ():
        if not shape.is_called_as(cell.shape) and c.validation_accuracy >= min_accuracy:
            close.setdefault(c.shape, CloseShape(shape=c.shape, accuracy=c.accuracy, dims=c.dims, context=c.context))
    return list(close.values())
