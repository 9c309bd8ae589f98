"""Generate the sentences that describe intervention results."""

from collections import Counter
from collections.abc import Mapping, Sequence

from shapeprobe.core.errors import format_names
from shapeprobe.interventions.results import Edit, EffectAdjustment
from shapeprobe.probing.results.finding import Causal, Finding

# Below this fraction of the full patch's effect, the fitted shape is not the site's main causal path.
_MIN_DOMINANT_FRACTION = 0.5
_REVERSED_AUROC = 0.35

SINGLE_VALUE_MESSAGE = "Its use cannot be tested, as the rows drawn for that hold only one of its values."


def format_percent(fraction: float) -> str:
    return f"{round(100 * fraction)}%".replace("-", "−")


def _format_fraction(fraction: float | None, interval: list[float] | None) -> str:
    low, high = map(format_percent, interval or [0, 0])
    return format_percent(fraction or 0) + (f" ({low} to {high})" if low != high else "")


def get_failed_adjustment(causal: Causal) -> EffectAdjustment | None:
    """Return the first adjustment under which the effect is not shown to remain, or ``None``."""
    return next((adjustment for adjustment in causal.adjustments if not adjustment.survives), None)


def _describe_adjustment(adjustment: EffectAdjustment) -> str:
    remaining = _format_fraction(adjustment.retained, adjustment.interval)
    return f"with {format_names(adjustment.variables)} held fixed, {remaining} of the effect remains"


def describe_untestable_reason(causal: Causal, excessive_shifts: Mapping[str, float]) -> str:
    """Explain why use cannot be tested. ``excessive_shifts`` maps each confound moved too far to its shift."""
    if excessive_shifts:
        shifts = format_names(f"{name} by {shift:.1f}" for name, shift in excessive_shifts.items())
        return f"the edit does not change it alone: it also moves the probe for {shifts} standard deviations"
    if failed := get_failed_adjustment(causal):
        if failed.retained is None:
            return f"too few rows differ in it and agree on {format_names(failed.variables)}"
        cause = (
            format_names(failed.variables) if failed is causal.column_adjustment else "a variable that has no column"
        )
        return f"the effect may be that of {cause}: {_describe_adjustment(failed)}"
    if causal.expressed:
        return f"{causal.pairs:,} held-out pairs are too few, or too alike, to measure the effect"
    order = (
        f"{causal.output} puts {format_percent(causal.output_auroc)} of pairs in the right order, where chance is 50%"
    )
    if causal.output_auroc < _REVERSED_AUROC:
        return f"the output runs against it, so its classes may be swapped: {order}"
    return f"the model is not shown to express it: {order}"


def get_deciding_edit(causal: Causal) -> Edit:
    """Return the edit that determines the causal verdict, which may not be that of the decodable shape."""
    if not causal.used and (other := causal.used_as) and other.causal and other.causal.used:
        return other.causal
    return causal.along_geometry if causal.along_geometry and not causal.edit_works else causal


def _describe_verdict(finding: Finding, causal: Causal) -> str:
    if causal.verdict == "cannot be tested":
        return f"Its use cannot be tested, as {causal.reason}"
    if failed := get_failed_adjustment(causal):
        cause = format_names(failed.variables) if failed is causal.column_adjustment else "something correlated with it"
        adverb = "hardly" if (failed.interval or [0])[0] >= 0.05 else "not"
        return f"It is readable but {adverb} used here; the output follows {cause}"
    if causal.verdict == "not used":
        has_small_effect = (causal.site_share_interval or [0])[0] >= 0.005
        return f"It is readable but {'hardly' if has_small_effect else 'not'} used here"
    if (other := causal.used_as) and other.causal and other.causal.used:
        if causal.used:
            return f"The network uses it, and what it reads is {other.description}"
        readable = "linearly readable" if finding.is_linear else f"readable as {finding.shape}"
        return f"It is {readable}, but what the network reads is {other.description}"
    if causal.used:
        is_partial = min(get_deciding_edit(causal).edit_share or 0, causal.site_share or 0) < _MIN_DOMINANT_FRACTION
        return "The network uses it" + ", beside other routes" * is_partial
    return "The network uses this site, but not through the fitted shape"


def was_edited(causal: Causal) -> bool:
    """Return whether patching the site changes the output; otherwise the edit metrics are meaningless."""
    return causal.verdict not in ("cannot be tested", "not used")


def build_use_headline(finding: Finding, causal: Causal) -> str:
    """Return the causal verdict as one sentence without numbers."""
    return f"{_describe_verdict(finding, causal)}."


def list_use_warnings(causal: Causal) -> list[str]:
    if not was_edited(causal):
        return []
    edit = get_deciding_edit(causal)
    warnings = [_describe_side_effects(edit, causal)] if edit.large_side_effect else []
    return [*warnings, _describe_interchange(causal)] if causal.dormant or _is_unselective(causal) else warnings


def describe_use(finding: Finding, causal: Causal) -> str:
    opening = _describe_verdict(finding, causal)
    if causal.verdict == "cannot be tested":
        return f"{opening}."
    site = (
        "patching the whole site from another row closes"
        f" {_format_fraction(causal.site_share, causal.site_share_interval)} of the gap between their outputs"
    )
    if failed := get_failed_adjustment(causal):
        return f"{opening}: {site}, but {_describe_adjustment(failed)}."
    if causal.verdict == "not used":
        return f"{opening}: {site}."
    edit = get_deciding_edit(causal)
    parts = [f"{opening}: {site}, and {_describe_edit(edit, finding, causal)}.", *_describe_controls(causal)]
    return " ".join(filter(None, [*parts, _describe_side_effects(edit, causal), _describe_interchange(causal)]))


def _describe_controls(causal: Causal) -> list[str]:
    sentences = []
    if columns := causal.column_adjustment:
        fraction = _format_fraction(columns.retained, columns.interval)
        sentences.append(
            f"These figures hold {format_names(columns.variables)} fixed, which leaves"
            f" {fraction} of the unadjusted effect."
        )
    if answer := causal.answer_adjustment:
        sentences.append(f"W{_describe_adjustment(answer)[1:]}, which is a lower bound.")
    return sentences


def _describe_edit(edit: Edit, finding: Finding, causal: Causal) -> str:
    effect = (
        f"the edit ({edit.edit}) has {_format_fraction(edit.edit_share, edit.edit_share_interval)} of that effect,"
        f" against {format_percent(edit.random_edit_share or 0)} for a random edit"
    )
    if edit.slope is None:
        return f"{effect}; it changes the answer on {format_percent(edit.edit_success)} of rows"
    return (
        f"{effect}; the output moves by {edit.slope:.3g} for each unit of {finding.concept} written (correlation"
        f" {edit.correlation:.2f}), against {edit.natural_slope:.3g} between real rows"
    )


def _describe_side_effects(edit: Edit, causal: Causal) -> str:
    if edit.others_kept is None:
        return ""
    if causal.next_token:
        text = f"the rest of the next-token distribution moves by {edit.others_divergence:.2f} nats."
    else:
        unchanged = format_percent(edit.others_kept)
        text = (
            f"another output keeps only {unchanged}"
            if edit.large_side_effect
            else f"every other output keeps {unchanged}"
        )
        text += " of its answers." if edit.large_side_effect or edit.others_kept == 1 else " or more of its answers."
    return f"Beware: {text}" if edit.large_side_effect else text.capitalize()


def _describe_interchange(causal: Causal) -> str:
    text = (
        f"a rank-{causal.rank} interchange has {format_percent(causal.interchange_share or 0)} of the full"
        f" patch's effect (a random subspace {format_percent(causal.random_subspace_share or 0)}"
    )
    if causal.arbitrary_words_share is not None:
        text += f", the same search on arbitrary words {format_percent(causal.arbitrary_words_share)}"
    if causal.dormant:
        return f"Beware: {text}), but that subspace does not hold it on unedited inputs, so it is a dormant path."
    return f"A{text[1:]})" + ", so the search by itself is no evidence" * _is_unselective(causal) + "."


def _is_unselective(causal: Causal) -> bool:
    return causal.selectivity is not None and causal.selectivity <= 0


def summarize_use(findings: Sequence[Finding]) -> str:
    """Summarise the causal verdict counts of ``findings``, and list the concepts that were not tested."""
    tested_concepts = {finding.concept for finding in findings if finding.causal}
    untested = dict.fromkeys(
        finding.concept for finding in findings if finding.is_found and finding.concept not in tested_concepts
    )
    counts_sentence = _describe_verdict_counts([finding.causal for finding in findings if finding.causal])
    return f"{counts_sentence} Not tested: {format_names(untested)}." if untested else counts_sentence


def _describe_verdict_counts(tested: list[Causal]) -> str:
    counts = Counter(causal.verdict for causal in tested)
    untestable = counts["cannot be tested"]
    if untestable == len(tested):
        return f"Use cannot be tested in {'the one finding' if untestable == 1 else f'any of the {untestable}'} tried."
    used = f"By intervention, the network uses the fitted shape in {counts['used']} of the {len(tested) - untestable}"
    return f"{used} tested" + f"; {untestable} more cannot be tested" * bool(untestable) + "."
