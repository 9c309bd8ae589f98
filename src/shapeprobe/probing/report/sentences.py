"""Generate the sentences, notes and warnings of a finding."""

from dataclasses import replace

from shapeprobe.analysis.confounds.results import Confounds
from shapeprobe.analysis.confounds.wording import (
    describe_confounds,
    describe_determining_variables,
    describe_refit,
    format_confound_predicate,
    list_confound_notes,
)
from shapeprobe.core.errors import format_names
from shapeprobe.core.text import format_count, format_score, join_names
from shapeprobe.discovery.results import ColumnMatch
from shapeprobe.probing.results.evidence import AlternativeVerdict, DistributionShift, EntityLeakage, Evidence, Slices
from shapeprobe.probing.results.finding import Finding
from shapeprobe.shapes.details import GateMatch

_SINGLE_VECTOR_CAVEAT = "Each class is a single vector here, so this describes them and says nothing of new inputs."


def attach_text(finding: Finding, *, erased: bool = False) -> Finding:
    """Return ``finding`` with its sentence, headline, notes and warnings filled in."""
    return replace(
        finding,
        sentence=_build_sentence(finding, erased),
        headline=_build_headline(finding, erased),
        notes=[*_list_method_notes(finding), *_list_slice_notes(finding.evidence)],
        warnings=_list_warnings(finding.evidence),
    )


def attach_variable_match(finding: Finding, match: ColumnMatch) -> Finding:
    """Return ``finding`` with ``match``, its equivalent discovered variables, added to its evidence and text."""
    updated = finding.with_evidence(as_variables=match)
    return replace(
        updated,
        sentence=updated.sentence + _describe_variable_match(updated),
        headline=updated.headline + _describe_variable_match(updated),
    )


def _describe_verdict(finding: Finding, erased: bool) -> str:
    member_count = len(finding.readers)
    subject = finding.concept + (f" (a family of {member_count})" if member_count > 1 else "")
    prefix = f"At {finding.site}" + (", with its linear trace erased" if erased else "")
    if not finding.is_found:
        return f"{prefix}, no probe finds {subject}{describe_unseen_entities(finding)}"
    return f"{prefix}, {subject} is {finding.description}" + _describe_scale(finding.evidence)


def _describe_scale(evidence: Evidence) -> str:
    return ", on a log scale" if evidence.log_scale else ", on a logit scale" if evidence.logit_scale else ""


def _describe_variable_match(finding: Finding) -> str:
    if (match := finding.evidence.as_variables) is None:
        return ""
    expression = " XOR ".join(match.variables) + (", two variables" if len(match.variables) > 1 else ", a variable")
    return f" On {match.agreement:.1%} of the rows it is {expression} that the site shows with no labels."


def describe_unseen_entities(finding: Finding) -> str:
    leakage = finding.evidence.leakage
    return f" on unseen {_describe_entities(leakage)}" if leakage and leakage.leaks else ""


def _describe_shift(shift: DistributionShift) -> str:
    return "it is inverted" if shift.kind == "inverted" else "its threshold has shifted"


def _build_headline(finding: Finding, erased: bool) -> str:
    """Return the verdict of ``finding`` without scores, followed by any essential caveat."""
    evidence = finding.evidence
    if evidence.confounds and finding.confounded_by:
        return _describe_confounded(finding, evidence.confounds, erased)
    verdict = f"{_describe_verdict(finding, erased)}{_describe_determining(evidence)}."
    if finding.is_found and evidence.one_vector_for_each_class:
        return f"{verdict} {_SINGLE_VECTOR_CAVEAT}"
    if finding.is_found and evidence.shift:
        return f"{verdict} But on the given test rows {_describe_shift(evidence.shift)}."
    return verdict if finding.settled else f"{verdict} The rows are too few to be sure."


def _describe_determining(evidence: Evidence) -> str:
    clause = describe_determining_variables(evidence.confounds) if evidence.confounds else ""
    return clause and f", {clause}"


def _describe_confounded(finding: Finding, confounds: Confounds, erased: bool) -> str:
    """Describe a confounded ``finding``. The shape is omitted because it may belong to the confound."""
    score = format_score(finding.accuracy, finding.metric) + describe_unseen_entities(finding)
    prefix = f"At {finding.site}" + ", with its linear trace erased" * erased
    return (
        f"{prefix}, the probe for {finding.concept} {format_confound_predicate(confounds)}: it scores {score},"
        f" {describe_confounds(confounds, finding.metric)}. {describe_refit(confounds, finding.metric)}"
    ).rstrip()


def _build_sentence(finding: Finding, erased: bool) -> str:
    if finding.evidence.confounds and finding.confounded_by:
        confounded = _describe_confounded(finding, finding.evidence.confounds, erased)
        return f"{confounded} What the unadjusted probe reads is {finding.description}."
    opening, evidence, unseen = _describe_verdict(finding, erased), finding.evidence, describe_unseen_entities(finding)
    score, linear = (format_score(value, finding.metric) for value in (finding.accuracy, finding.linear_accuracy))
    caveat = "" if finding.settled else ", though the rows are too few to be sure"
    leak = evidence.leakage if unseen else None
    seen = f" On those seen in training it reads at {format_score(leak.seen_accuracy, finding.metric)}." if leak else ""
    if not finding.is_found:
        baseline, scale = format_score(finding.baseline, finding.metric), _describe_scale(evidence)
        low, high = (format_score(end, finding.metric) for end in finding.interval)
        numbers = f"{score}{scale}, baseline {baseline}" + ("" if finding.settled else f"; interval {low} to {high}")
        return f"{opening} ({numbers}){caveat}.{seen}"
    if evidence.one_vector_for_each_class:
        return f"{opening}. {_SINGLE_VECTOR_CAVEAT}"
    if shift := evidence.shift:
        return (
            f"{opening}, reading at {shift.validation_accuracy:.1%} on validation rows; but on the given test rows"
            f" {_describe_shift(shift)}: it scores {score}, with an AUROC of {finding.auroc:.2f}."
        )
    comparison = f", where a linear probe gets {linear}" if finding.is_curved else ""
    return f"{opening}; it reads at {score}{unseen}{comparison}{caveat}{_describe_determining(evidence)}.{seen}"


def _describe_entities(leakage: EntityLeakage) -> str:
    return (
        f"values of {leakage.column}"
        if leakage.column
        else "words"
        if leakage.held_out == "word"
        else "clusters of rows"
    )


def _list_method_notes(finding: Finding) -> list[str]:
    evidence = finding.evidence
    notes = [_describe_alternative(evidence.doubt)] if evidence.doubt else []
    notes += list_confound_notes(evidence.confounds, finding.metric) if evidence.confounds else []
    if blocks := evidence.serial_blocks:
        notes.append(
            "Neighbouring rows are correlated beyond what the label explains, so contiguous blocks were held out with"
            f" a gap of {format_count(blocks.gap, 'row')}. Intervals and tests resample {blocks.block_count:,} blocks."
        )
    if leakage := evidence.leakage:
        if leakage.unseen_accuracy is None:
            consequence = "and a class has too few of them to hold any out, so the probe may only know those by heart"
        elif leakage.leaks:
            consequence = "so whole ones were held out"
        else:
            consequence = (
                f"and with whole ones held out it reads at {format_score(leakage.unseen_accuracy, finding.metric)}"
            )
        notes.append(
            f"The label is mostly constant for each of {leakage.entities:,} {_describe_entities(leakage)},"
            f" {consequence}."
        )
    if sensitivity := evidence.sensitivity:
        notes.append(
            f"A planted ring as strong as principal component {sensitivity.component} is found with these rows. Weaker"
            " shapes, parity of many factors, and many arcs or stripes may be beyond the search."
            if sensitivity.component
            else "Even a planted ring as strong as the first principal component is missed with these rows."
        )
    if unequal_variance := evidence.unequal_spread:
        notes.append(
            f"Class {unequal_variance.wider} has a wider spread, which lets a curved boundary reach"
            f" {unequal_variance.accuracy:.1%}."
        )
    if wraparound := evidence.seam:
        notes.append(
            f"R² counts the long way round the circle for {format_count(wraparound.rows, 'test row')} read near"
            f" the wrong end of the range. Measured the short way round, it is {wraparound.accuracy:.2f}."
        )
    if outliers := evidence.outliers:
        outlier_list = format_names(f"{value:g} (row {row})" for row, value in outliers.items())
        notes.append(f"Left out as outlier{'s' * (len(outliers) > 1)}: {outlier_list}.")
    if rows := evidence.shortened_rows:
        notes.append(f"Rows of enormous norm ({rows:,} of them) were read at the usual norm.")
    return notes


def describe_axes(aligned_columns: list[str], gate_matches: list[GateMatch]) -> str:
    aligned_columns = [name for name in aligned_columns if name not in [match.column for match in gate_matches]]
    gate_clauses = "".join(f", and its {m.role} matches {m.column} on {m.agreement:.0%} of rows" for m in gate_matches)
    return gate_clauses + (
        f", on the {join_names(aligned_columns)} direction{'s' * (len(aligned_columns) > 1)}" if aligned_columns else ""
    )


def _list_slice_notes(evidence: Evidence) -> list[str]:
    notes, slice_proof = [], evidence.slice_proof
    for table in evidence.slices or ():
        context, within_slice_score = join_names(table.context), sum(table.accuracy) / len(table.accuracy)
        if table.true_relabelling:
            notes.append(
                f"Relabelled by {context} it is linear ({table.relabelled_accuracy:.1%}),"
                " so this is a true relabelling."
            )
        elif table.looks_like_xor and table.cosine:
            notes.append(
                f"Within the slices of {context} it is linear ({within_slice_score:.1%}) in opposite directions (cosine"
                f" {table.cosine[0][1]:.2f}), but it only looks like an XOR: the XOR itself reads at"
                f" {table.relabelled_accuracy:.1%}."
            )
        elif table.unfolds and (len(table.context) == 1 or slice_proof):
            notes.append(f"Within the slices of {context} it is linear (scoring {within_slice_score:.2f}).")
    return [*notes, "It is slice-proof: no single column's slices make it linear."] if slice_proof else notes


def _list_warnings(evidence: Evidence) -> list[str]:
    return [_describe_transfer_failure(failure) for failure in evidence.slice_failures or ()]


def _describe_transfer_failure(failure: Slices) -> str:
    context, names, verb = join_names(failure.context), failure.slices, "inverts" if failure.inverts else "fails"
    source = "in one slice of" if failure.tested_in is None else "in another slice of"
    fitted = f"{source} {context}" if failure.fitted_in is None else f"where {context} is {names[failure.fitted_in]}"
    tested = "in the others" if failure.tested_in is None else f"where it is {names[failure.tested_in]}"
    return (
        f"A probe fitted {fitted} {verb} {tested}: {'on average ' * (failure.fitted_in is None)}it scores"
        f" {failure.across:.2f} there and {failure.within:.2f} in its own slice."
    )


def _describe_alternative(alternative: AlternativeVerdict) -> str:
    if alternative.vetoed:
        return f"Validation rows pointed to {alternative.other}, but the test rows do not bear that out."
    if alternative.verdict == alternative.other:
        return f"The rows are too few to count the parts of this {alternative.verdict}."
    return f"More rows could make it {alternative.other} rather than {alternative.verdict}."
