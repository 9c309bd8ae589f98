"""Post-hoc matching of discovered variables with label columns, XORs of each other, and other sites' variables.

A match is selected on the rows in ``selection_mask``, and its correlation is measured on the other rows.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import log, sqrt
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.numerics import apply_linear
from shapeprobe.data.concepts import Concept
from shapeprobe.discovery.results import ColumnMatch, Match, Twin, Variable

# The minimum correlations at which two indicators are reported as equivalent, and as related.
_MIN_EQUIVALENCE, _MIN_CORRELATION = 0.8, 0.3
_MAX_PAIRWISE_ROWS, _MAX_PAIRWISE_CUTS = 2000, 256


@dataclass(frozen=True, eq=False)
class CutIndicators:
    """For each cut of each variable, whether each row is above it: ``above`` is ``[cuts, rows]``."""

    above: Tensor
    variables: list[Variable]
    cuts: list[int]

    @classmethod
    def from_levels(cls, variables: Sequence[Variable], levels: Tensor) -> "CutIndicators":
        """Build the indicators of ``variables`` from their ``[rows, variables]`` ``levels``."""
        pairs = [(k, cut) for k, variable in enumerate(variables) for cut in range(len(variable.levels) - 1)]
        columns, cuts = [k for k, _ in pairs], [cut for _, cut in pairs]
        return cls(levels.T[columns] > levels.new_tensor(cuts)[:, None], [variables[k] for k in columns], cuts)

    def select_site(self, site: str) -> "CutIndicators":
        indices = [k for k, variable in enumerate(self.variables) if variable.site == site]
        return CutIndicators(self.above[indices], [self.variables[k] for k in indices], [self.cuts[k] for k in indices])


class XorMatch(NamedTuple):
    first: int
    second: int
    correlation: float
    agreement: float


def compute_correlations(first: Tensor, second: Tensor) -> Tensor:
    """Return the ``[a, b]`` Pearson correlations of ``[a, rows]`` with ``[b, rows]``; 0 for a constant input."""
    first, second = (normalize(part - part.mean(1, keepdim=True)) for part in (first.float(), second.float()))
    return apply_linear(first, second).clamp(-1, 1)


def _is_significant(correlation: float, row_count: int) -> bool:
    return correlation >= max(_MIN_CORRELATION, 4 / sqrt(max(row_count, 1)))


def _encode_column(column: Concept, rows: Tensor) -> Tensor:
    """Return class indicators for ``rows`` of ``column``, or ranks if it is numeric, which are robust to outliers."""
    values = torch.from_numpy(column.values[rows.numpy()])
    if not column.classes:
        return torch.searchsorted(values.sort().values, values)[None]
    return (values == torch.arange(len(column.classes))[:, None])[len(column.classes) == 2 :]


def match_variables(
    indicators: CutIndicators, columns: Mapping[str, Concept], rows: Tensor, selection_mask: Tensor
) -> dict[str, Match]:
    """Return the best significant match among ``columns`` for each variable that has one, keyed by variable name."""
    best: dict[str, tuple[float, Concept, int, int]] = {}
    for column in columns.values():
        known = selection_mask & torch.from_numpy(column.known[rows.numpy()])
        strongest = (
            compute_correlations(indicators.above[:, known], _encode_column(column, rows)[:, known]).abs().max(1)
        )
        for cut_index, (value, class_index) in enumerate(zip(*(part.tolist() for part in strongest), strict=True)):
            if value > best.get(indicators.variables[cut_index].name, (0.0,))[0]:
                best[indicators.variables[cut_index].name] = value, column, class_index, cut_index
    matches = {}
    for name, (_, column, class_index, cut_index) in best.items():
        known = ~selection_mask & torch.from_numpy(column.known[rows.numpy()])
        above, target = indicators.above[cut_index, known], _encode_column(column, rows)[class_index, known]
        correlation = float(compute_correlations(above[None], target[None]))
        if _is_significant(abs(correlation), len(above)):
            level_count, cut = len(indicators.variables[cut_index].levels), indicators.cuts[cut_index]
            matches[name] = Match(
                column=column.name,
                value=column.classes[class_index + (len(column.classes) == 2)] if column.classes else None,
                levels=list(range(cut + 1, level_count) if correlation > 0 else range(cut + 1)),
                correlation=abs(correlation),
                agreement=float(((above == target) == (correlation > 0)).float().mean()) if column.classes else None,
            )
    return matches


def find_best_xor(above: Tensor, target: Tensor, selection_mask: Tensor, scoring_mask: Tensor) -> XorMatch | None:
    """Return the two indicators in ``above`` whose XOR is ``target``, where neither alone is equivalent to it."""
    signs, target_signs = (
        part[..., selection_mask][..., :_MAX_PAIRWISE_ROWS].float() * 2 - 1 for part in (above, target)
    )
    eligible = (compute_correlations(signs, target_signs[None])[:, 0].abs() < _MIN_EQUIVALENCE).nonzero()[
        :_MAX_PAIRWISE_CUTS, 0
    ]
    if len(eligible) < 2:
        return None
    signs, target_signs = signs[eligible], target_signs - target_signs.mean()
    std = (1 - (apply_linear(signs, signs) / len(target_signs)).square()).clamp_min(1e-3).sqrt()
    best = int((apply_linear(signs * target_signs, signs).abs() / std).triu(1).argmax())
    first, second = (int(eligible[k]) for k in divmod(best, len(eligible)))
    first_above, second_above, target = above[first, scoring_mask], above[second, scoring_mask], target[scoring_mask]
    # Where one of the four sign patterns never occurs, the XOR is only an OR.
    if (2 * first_above + second_above).bincount(minlength=4).min() < max(0.05 * len(target), log(len(eligible) ** 2)):
        return None
    correlation, agreement = _measure_agreement(first_above ^ second_above, target)
    return XorMatch(first, second, correlation, agreement) if correlation >= _MIN_EQUIVALENCE else None


def _measure_agreement(first: Tensor, second: Tensor) -> tuple[float, float]:
    """Return the correlation of two indicators and the fraction of rows that agree, up to swapping the classes."""
    correlation = float(compute_correlations(first[None], second[None]))
    return abs(correlation), float(((first == second) == (correlation > 0)).float().mean())


def match_column(
    indicators: CutIndicators, column: Concept, rows: Tensor, selection_mask: Tensor
) -> ColumnMatch | None:
    """Match the binary ``column`` with one of a site's variables, or else with the XOR of two."""
    known = torch.from_numpy(column.known[rows.numpy()])
    target, selection_mask, scoring_mask = (
        _encode_column(column, rows)[0],
        selection_mask & known,
        ~selection_mask & known,
    )
    if not indicators.variables or not selection_mask.any() or not scoring_mask.any():
        return None
    cut_indices = [
        int(compute_correlations(indicators.above[:, selection_mask], target[None, selection_mask]).abs().argmax())
    ]
    correlation, agreement = _measure_agreement(indicators.above[cut_indices[0], scoring_mask], target[scoring_mask])
    if correlation < _MIN_EQUIVALENCE and (
        xor := find_best_xor(indicators.above, target, selection_mask, scoring_mask)
    ):
        cut_indices, correlation, agreement = [xor.first, xor.second], xor.correlation, xor.agreement
    variables = list(
        {indicators.variables[cut_index].name: indicators.variables[cut_index] for cut_index in cut_indices}.values()
    )
    if (
        correlation < _MIN_EQUIVALENCE
        or len(variables) < len(cut_indices)
        or not _is_significant(correlation, int(scoring_mask.sum()))
    ):
        return None
    names = [variable.name for variable in variables]
    return ColumnMatch(
        column=column.name, site=variables[0].site, variables=names, correlation=correlation, agreement=agreement
    )


def match_across_sites(indicators: CutIndicators) -> dict[str, list[Twin]]:
    """Return, for each variable, the most correlated variable at each other site, if the two are equivalent."""
    equivalents = dict[str, list[Twin]]()
    for site in dict.fromkeys(variable.site for variable in indicators.variables):
        site_indicators, best = indicators.select_site(site), dict[str, Twin]()
        best_correlations = (
            compute_correlations(
                indicators.above[:, :_MAX_PAIRWISE_ROWS], site_indicators.above[:, :_MAX_PAIRWISE_ROWS]
            )
            .abs()
            .max(1)
        )
        for variable, correlation, cut_index in sorted(
            zip(indicators.variables, *(part.tolist() for part in best_correlations), strict=True), key=itemgetter(1)
        ):
            if correlation >= _MIN_EQUIVALENCE and variable.site != site:
                best[variable.name] = Twin(
                    site=site, name=site_indicators.variables[cut_index].name, correlation=correlation
                )
        for name, equivalent in best.items():
            equivalents.setdefault(name, []).append(equivalent)
    return equivalents


def find_sign_patterns(
    indicators: CutIndicators, site: str, selection_mask: Tensor
) -> Iterator[tuple[Variable, Variable, Variable]]:
    """Yield ``(first, second, result)`` where two variables of ``site`` have an XOR that is a variable of any site."""
    site_indicators, seen = indicators.select_site(site), set[frozenset[str]]()
    for target, result in zip(indicators.above[:_MAX_PAIRWISE_CUTS], indicators.variables, strict=False):
        if site_indicators.variables and (
            xor := find_best_xor(site_indicators.above, target, selection_mask, ~selection_mask)
        ):
            first, second = site_indicators.variables[xor.first], site_indicators.variables[xor.second]
            names = frozenset((first.name, second.name, result.name))
            is_new = all(len(names & earlier) < 2 for earlier in seen)
            if (
                len(names) == 3
                and is_new
                and all(len(v.levels) == 2 and v.kind != "part" for v in (first, second, result))
            ):
                seen.add(names)
                yield first, second, result
