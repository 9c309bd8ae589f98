"""Search all concepts of a site, which share their probes and may share a gate."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from shapeprobe.analysis.search.cell import SearchCell
from shapeprobe.analysis.search.concept import ShapeSearch
from shapeprobe.analysis.search.fits import ConceptFits
from shapeprobe.analysis.search.probes import Readers, Subjects
from shapeprobe.analysis.search.verdict import decide_verdict
from shapeprobe.shapes import Nonlinear, Shape

_MAX_SEARCHED_MEMBERS = 3


def search_subjects(
    search: ShapeSearch, subjects: Subjects, selected: Collection[str] | None = None
) -> list[SearchCell]:
    """Return a cell for each subject, or only for those in ``selected``; the others may still share a gate."""
    selected = subjects if selected is None else selected
    for sample in search.folds.samples:
        sample.get_linear_probes(name for members in subjects.values() for name in members)
    fits = {name: search.fit_linear(name) for members in subjects.values() for name in members}
    improvable = [members for members in subjects.values() if any(search.can_improve(fits[name]) for name in members)]
    search.folds.fit_mlps(improvable)
    fits |= {name: fits[name].fit_coarse([Nonlinear()]) for members in improvable for name in members}

    subject_names = {members[0]: subject for subject, members in subjects.items()}
    standalone = _link_unexplained(search, [fits[members[0]] for members in subjects.values() if len(members) == 1])
    fits |= {member.concept: search.run(member) for member in standalone if subject_names[member.concept] in selected}
    for family in (subjects[subject] for subject in selected if len(subjects[subject]) > 1):
        fits |= _search_family(search, _link_unexplained(search, [fits[name] for name in family]))
    return [SearchCell(subject, [fits[name] for name in subjects[subject]], search.policy) for subject in selected]


def select_fold_readers(search: ShapeSearch, subjects: Subjects, cells: list[SearchCell]) -> list[Readers]:
    """Return, for each of ``cells``, the readers that produce the finding's test score.

    Under cross-validation the verdict pools every fold's validation rows, which include every test row. The linear
    probe involves no selection; for other shapes each fold is searched independently and scored with its best reader.
    """
    readers = {cell.subject: cell.get_readers([cell.shape] * search.folds.scored) for cell in cells}
    if search.folds.scored > 1 and (curved := [cell.subject for cell in cells if cell.is_curved]):
        by_fold = [search_fold(search, fold, subjects, curved) for fold in range(search.folds.scored)]
        for fold_cells in zip(*by_fold, strict=True):
            readers[fold_cells[0].subject] = {
                name: [cell.get_readers([cell.shape])[name][0] for cell in fold_cells]
                for name in subjects[fold_cells[0].subject]
            }
    return list(readers.values())


def search_fold(search: ShapeSearch, fold: int, subjects: Subjects, selected: Collection[str]) -> list[SearchCell]:
    """Search one ``fold`` with lenient thresholds, since its few validation rows give little statistical power."""
    policy = replace(search.policy.at(1.0, 0.3), trace_z=-math.inf)
    return search_subjects(replace(search, folds=search.folds.select_fold(fold), policy=policy), subjects, selected)


def _link_unexplained(search: ShapeSearch, members: list[ConceptFits]) -> list[ConceptFits]:
    """Set ``related`` on the problems of each unexplained concept to the names of all unexplained ``members``."""
    names = tuple(member.concept for member in members if search.is_unexplained(member))
    return [
        replace(member, problems=tuple(replace(problem, related=names) for problem in member.problems))
        if member.concept in names
        else member
        for member in members
    ]


def _search_family(search: ShapeSearch, members: list[ConceptFits]) -> dict[str, ConceptFits]:
    """Search the few ``members`` where the MLP gains most, then fit their most common shape to all members."""
    fits = {member.concept: member for member in members}
    unexplained = [member for member in members if member.problems[0].related]
    by_gap = sorted(
        unexplained,
        key=lambda m: m.scores.compute_loss(m.scores.select_best()) - m.scores.compute_loss(m.scores.linear),
    )
    searched = by_gap[: len(by_gap) // 2 + 1][:: max(1, len(by_gap) // (2 * _MAX_SEARCHED_MEMBERS))][
        :_MAX_SEARCHED_MEMBERS
    ]
    votes: Counter[Shape] = Counter()
    for member in searched:
        fits[member.concept] = search.run(member, extra_folds=False)
        if (verdict := decide_verdict(fits[member.concept].scores, search.policy)) and not verdict.shape.is_linear:
            votes[verdict.shape] += 1
            if 2 * votes[verdict.shape] > len(searched):
                break
    for shape, _ in votes.most_common(1):
        remaining = [member for member in fits.values() if shape not in member.tried]
        by_fold = [
            shape.fit_together(problems) for problems in zip(*(member.problems for member in remaining), strict=True)
        ]
        for member, coarse_fits in zip(remaining, zip(*by_fold, strict=True), strict=True):
            fits[member.concept] = member.refine_fit(shape, coarse_fits)
    return fits
