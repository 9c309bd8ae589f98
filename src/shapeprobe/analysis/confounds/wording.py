"""Sentences that report the tests for confounds."""

from shapeprobe.analysis.confounds.results import Confounds, ConfoundTest
from shapeprobe.core.text import format_score, join_names


def find_deciding_test(confounds: Confounds) -> ConfoundTest | None:
    """Return the test with the lowest adjusted score among those that identify a confound."""
    failed = [test for test in confounds.tests if test.confounded and set(test.variables) <= {*confounds.confounded_by}]
    return min(failed, key=lambda test: (not test.score_drops, test.adjusted_accuracy), default=None)


def is_inconclusive(confounds: Confounds) -> bool:
    """Return whether confounds are reported only because too few test rows separate them from the label."""
    test = find_deciding_test(confounds)
    return test is not None and not test.score_drops and not set(confounds.confounded_by) & {*confounds.determined_by}


def format_confound_predicate(confounds: Confounds) -> str:
    """Format a predicate such as ``is confounded by topic``."""
    verb = "may be" if is_inconclusive(confounds) else "is"
    return f"{verb} confounded by {join_names(confounds.confounded_by)}"


def describe_confounds(confounds: Confounds, metric: str) -> str:
    """Describe the evidence for ``confounded_by``, as a clause that follows the probe's unadjusted score."""
    if shortcuts := [name for name in confounds.confounded_by if name in confounds.determined_by]:
        return f"but {join_names(shortcuts)} alone {_conjugate('determine', shortcuts)} the label"
    if (test := find_deciding_test(confounds)) is None:
        return ""
    variables, confound_score = join_names(test.variables), format_score(test.own_accuracy, metric)
    adjusted = _format_estimate(test.adjusted_accuracy, test.adjusted_interval, metric)
    clause = f"{variables} alone {_conjugate('score', test.variables)} {confound_score}"
    if test.score_drops:
        return f"but {adjusted} with {variables} held fixed, and {clause}"
    return f"but {clause}, and with {variables} held fixed the score is too uncertain to rule that out: {adjusted}"


def describe_determining_variables(confounds: Confounds) -> str:
    """Describe the variables that determine the label and may only restate it; empty if there are none."""
    names = [name for name in confounds.determined_by if name not in confounds.confounded_by]
    if not names:
        return ""
    pronoun = "them" if len(names) > 1 else "it"
    verb = _conjugate("determine", names)
    return f"but {join_names(names)} {verb} the label, so a probe may be reading {pronoun} instead"


def describe_refit(confounds: Confounds, metric: str) -> str:
    """Describe the probe that was refitted with the confounds balanced; empty if there is none."""
    if (refit := confounds.refit) is None:
        return ""
    score = _format_estimate(refit.adjusted_accuracy, refit.adjusted_interval, metric)
    conclusion = "so the site also holds the concept itself" if refit.beats_baseline else "which is not a finding"
    return f"Refitted with the confound balanced, a probe scores {score} with it held fixed, {conclusion}."


def list_confound_notes(confounds: Confounds, metric: str) -> list[str]:
    """Return at most one note on the correlated variables that do not account for the score."""
    passed = [test for test in confounds.tests if not test.confounded]
    if confounds.confounded_by or not passed:
        return []
    test = min(passed, key=lambda test: test.adjusted_accuracy)
    names = list(dict.fromkeys(name for test in passed for name in test.variables))
    fixed = ("them" if len(names) > 1 else "it") if len(test.variables) == len(names) else join_names(test.variables)
    score = _format_estimate(test.adjusted_accuracy, test.adjusted_interval, metric)
    return [f"The label is correlated with {join_names(names)}. With {fixed} held fixed, the probe scores {score}."]


def _format_estimate(value: float, interval: list[float], metric: str) -> str:
    low, high = (format_score(bound, metric).removeprefix("R² ") for bound in interval)
    return f"{format_score(value, metric)} (95% interval {low} to {high})"


def _conjugate(verb: str, subjects: list[str]) -> str:
    return verb if len(subjects) > 1 else f"{verb}s"
