"""Conversion of one site's search result into ``Variable`` and ``Structure`` records."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from shapeprobe.analysis.discriminative_words import count_words, find_discriminative_words
from shapeprobe.analysis.reader import Reader
from shapeprobe.discovery.results import Level, Structure, Variable, apply_readers
from shapeprobe.discovery.search.candidates import DirectionCandidate
from shapeprobe.discovery.search.density_minima import MinimumScore
from shapeprobe.discovery.search.driver import SiteSearchResult
from shapeprobe.discovery.search.groups import OrderedGroup
from shapeprobe.discovery.search.planes import RadialPlane
from shapeprobe.discovery.unlabelled import UnlabelledSite
from shapeprobe.discovery.variable_readers import build_direction_readers, build_radius_reader
from shapeprobe.geometry.classes import fit_class_geometry
from shapeprobe.geometry.placement import GeometrySample
from shapeprobe.geometry.regression import TermThresholds
from shapeprobe.geometry.rows import ScaledRows

_EXAMPLES_PER_LEVEL, _MAX_SAMPLE_ROWS = 5, 3000
_MAX_GROUPS = 40
_MIN_PLANE_OVERLAP = 0.8


@dataclass(frozen=True, eq=False)
class SiteResultBuilder:
    """Builds one site's records, under provisional names that ``rank_results`` replaces."""

    site: UnlabelledSite
    source: Mapping[str, Any]
    texts: Sequence[str] | None

    def build_results(self, result: SiteSearchResult) -> tuple[list[Variable], list[tuple[float, Structure]]]:
        """Return the variables of ``result``, and its structures as ``(sort key, structure)`` pairs."""
        names = {candidate: f"{self.site.name} {k}" for k, candidate in enumerate(result.candidates)}
        readers = zip(names, build_direction_readers(names, self.site, self.source), strict=True)
        variables = [self._convert_candidate(candidate, reader, names) for candidate, reader in readers]
        structures = []
        for index, (plane, assign_clusters) in enumerate(result.planes):
            plane_variables = [
                name for c, name in names.items() if (plane.axes @ c.direction).square().sum() > _MIN_PLANE_OVERLAP
            ]
            if plane.cut:
                name = f"{self.site.name} radius {index}"
                reader = build_radius_reader(name, plane, plane.cut, self.site, self.source)
                variables.append(self._build_variable(reader, "radius", plane.score))
                plane_variables.insert(0, name)
            structures.append(
                (1e6 * plane.score.lower_bound, self._convert_plane(plane, assign_clusters, plane_variables))
            )
        groups = [g for g in result.groups if g.closed or not self.site.is_trajectory(g.members)][:_MAX_GROUPS]
        return variables, structures + [(g.evidence + 1e3 * g.closed, self._convert_group(g)) for g in groups]

    def _convert_candidate(
        self, candidate: DirectionCandidate, reader: Reader, names: Mapping[DirectionCandidate, str]
    ) -> Variable:
        if candidate.within is None:
            return self._build_variable(reader, "direction", candidate.best_score)
        # The parent variable may have been replaced by a duplicate of higher clarity.
        parent = candidate.within.direction
        within = next((name for c, name in names.items() if not c.within and abs(c.direction @ parent) > 0.9), None)
        return self._build_variable(reader, "part", candidate.best_score, within)

    def _build_variable(
        self,
        reader: Reader,
        kind: Literal["direction", "part", "radius"],
        score: MinimumScore,
        within: str | None = None,
    ) -> Variable:
        coordinate, levels = (part[:, 0].cpu() for part in apply_readers([reader], self.site.sample))
        return Variable(
            name=reader.form.name,
            site=self.site.name,
            kind=kind,
            levels=self._build_levels(coordinate[:, None], levels, len(reader.form.classes), self.site.sample_rows),
            clarity=score.clarity,
            least_clarity=score.lower_bound,
            p_value=score.p_value,
            within=within,
            reader=reader,
            sample=(coordinate, levels),
        )

    def _build_levels(self, coordinates: Tensor, levels: Tensor, level_count: int, rows: Tensor) -> list[Level]:
        """Build ``level_count`` records, each with the ``rows`` nearest to the level's centroid as examples."""
        texts = None if self.texts is None else [self.texts[row] for row in rows.tolist()]
        word_counts = [
            count_words(texts[k] for k in (levels == level).nonzero()[:, 0].tolist())
            for level in range(level_count)
            if texts
        ]
        records = []
        for level in range(level_count):
            indices = (levels == level).nonzero()[:, 0]
            nearest = indices[
                (coordinates[indices] - coordinates[indices].mean(0)).norm(dim=1).argsort()[:_EXAMPLES_PER_LEVEL]
            ].tolist()
            odds = max(len(indices), 1) / max(len(levels) - len(indices), 1)
            other_counts = sum((counts for k, counts in enumerate(word_counts) if k != level), count_words([]))
            records.append(
                Level(
                    share=len(indices) / len(levels),
                    rows=rows[nearest].tolist(),
                    examples=texts and [texts[k] for k in nearest],
                    words=find_discriminative_words(word_counts[level], other_counts, odds) if texts else None,
                )
            )
        return records

    def _convert_plane(
        self, plane: RadialPlane, assign_clusters: Callable[[Tensor], Tensor] | None, variables: list[str]
    ) -> Structure:
        z, rows = self.site.z[:_MAX_SAMPLE_ROWS], self.site.rows[:_MAX_SAMPLE_ROWS]
        points, members = (z @ plane.axes.T).cpu(), list[Level]()
        kind: Literal["shell", "ring", "loop", "clusters"] = "shell" if plane.cut else "ring"
        levels = (points.norm(dim=1) > (plane.cut or torch.inf)).long()
        if assign_clusters:
            levels = assign_clusters(z).cpu()
            members = self._build_levels(points, levels, int(levels.max()) + 1, rows)
            kind = "loop" if self._is_loop(assign_clusters) else "clusters"
        return Structure(
            name="",
            site=self.site.name,
            kind=kind,
            variables=variables,
            members=members,
            clustered=bool(members),
            clarity=plane.score.clarity,
            sample=(points, levels),
        )

    def _is_loop(self, assign_clusters: Callable[[Tensor], Tensor]) -> bool:
        """Return whether the clusters form the same loop in the full site: separated clusters can project to a ring."""
        z, blocks = (part[:_MAX_SAMPLE_ROWS] for part in self.site.halves.held_out)
        present, levels = assign_clusters(z).unique(return_inverse=True)
        rows = ScaledRows.from_activations(z * self.site.basis.variance[: z.shape[1]].sqrt(), groups=blocks)
        names = tuple(map(str, range(len(present))))
        geometry = fit_class_geometry(GeometrySample(rows, levels.cpu().double()), names, TermThresholds())
        return geometry is not None and geometry.kind == "loop" and geometry.order == list(names)

    def _convert_group(self, group: OrderedGroup) -> Structure:
        rows = self.site.entity_rows[group.members].tolist()
        fractions = self.site.entity_fractions[group.members].tolist()
        members = [
            Level(share=fraction, rows=[row], examples=None if self.texts is None else [self.texts[row]])
            for row, fraction in zip(rows, fractions, strict=True)
        ]
        return Structure(
            name="",
            site=self.site.name,
            kind="loop" if group.closed else "curve",
            members=members,
            clarity=group.clarity,
            clustered=self.site.clusters is not None,
            settled=group.settled,
            sample=(group.plane, torch.arange(len(rows))),
        )


def rank_results(
    variables: Sequence[Variable], structures: Sequence[tuple[float, Structure]]
) -> tuple[list[Variable], list[Structure]]:
    """Sort the ``variables`` and ``structures`` of all sites, and assign their final names."""
    variables = sorted(variables, key=lambda variable: -variable.least_clarity)
    names = {variable.name: f"v{number}" for number, variable in enumerate(variables, 1)}
    renamed = [
        replace(
            variable,
            name=names[variable.name],
            within=names.get(variable.within or ""),
            reader=replace(variable.reader, form=replace(variable.reader.form, name=names[variable.name])),
        )
        for variable in variables
    ]
    return renamed, [
        replace(structure, name=f"s{number}", variables=[names[name] for name in structure.variables if name in names])
        for number, (_, structure) in enumerate(sorted(structures, key=lambda entry: -entry[0]), 1)
    ]


def build_signs_structure(first: Variable, second: Variable, result: Variable) -> Structure:
    points = torch.stack([variable.sample[0] / variable.sample[0].std() for variable in (first, second)], 1)
    return Structure(
        name="",
        site=first.site,
        kind="signs",
        variables=[first.name, second.name, result.name],
        clarity=min(variable.clarity for variable in (first, second, result)),
        sample=(points, (first.sample[1] != second.sample[1]).long()),
    )
