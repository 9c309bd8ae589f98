"""Name the shape in which each site holds each concept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Unpack

from shapeprobe.analysis.search.folds import FoldSamples
from shapeprobe.analysis.search.probes import Subjects
from shapeprobe.analysis.search.subjects import search_subjects
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.dispatch import map_sites
from shapeprobe.analysis.sites.entities import Entities
from shapeprobe.analysis.sites.options import Options, SearchKeywords
from shapeprobe.analysis.sites.robust import preprocess_site
from shapeprobe.analysis.sites.samples import build_folds
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.core.text import as_list
from shapeprobe.data.readers.tables import Table
from shapeprobe.data.store.activations import Activations, Source
from shapeprobe.geometry import Superposition
from shapeprobe.probing.build_findings import build_findings
from shapeprobe.probing.confounds import attach_confounds, check_confounds
from shapeprobe.probing.entity_splits import assign_splits
from shapeprobe.probing.evidence.bag_of_words import score_bag_of_words
from shapeprobe.probing.evidence.controls import compute_controls
from shapeprobe.probing.evidence.geometry import attach_geometries
from shapeprobe.probing.evidence.layers import (
    SiteDirections,
    compute_concept_cosines,
    compute_layer_transfer,
    compute_site_directions,
    mark_best_sites,
)
from shapeprobe.probing.report import sentences
from shapeprobe.probing.report.findings import Findings
from shapeprobe.probing.rescaling import rescale_activations, restore_units
from shapeprobe.probing.results.finding import Finding
from shapeprobe.probing.results.summary import Summary
from shapeprobe.probing.variable_contexts import add_variable_columns


@use_torch_defaults()
def explain(
    acts: Source, labels: Table | Sequence[Table], *, discover: bool = False, **keywords: Unpack[SearchKeywords]
) -> Findings:
    """Name the shape in which each site holds each concept.

    Parameters
    ----------
    acts : mapping, array or path
        A ``rows × width`` array for each site, or a file or store that holds them.
    labels : DataFrame, mapping or path
        One row for each row of ``acts``, and one column for each concept or context.
    discover
        First find the sites' own variables, as ``discover`` does, and try them as contexts. A finding then says if
        its concept is one of them, or the XOR of two.
    **keywords
        Those of ``Options``, such as ``concepts``, ``sites``, ``group``, ``split``, ``seed`` and ``n_jobs``.

    Returns
    -------
    Findings
        One ``Finding`` for each site and concept.

    Examples
    --------
    >>> findings = sp.explain(acts, labels)
    >>> findings.find("layer", "inside").shape
    'band'
    """
    options = Options.of(keywords)
    activations, rescalings = rescale_activations(Activations.open(acts), as_list(options.sites))
    dataset = Dataset.load(activations, labels, options)
    findings = _explain_with_variables(dataset) if discover else explain_dataset(dataset)
    findings = Findings([restore_units(finding, rescalings) for finding in findings], findings.summary)
    return findings.with_sources(acts, labels, dataset.options.names)


def _explain_with_variables(dataset: Dataset) -> Findings:
    dataset, discovery = add_variable_columns(dataset)
    matches = {(match.site, match.column): match for match in discovery.column_matches}
    findings = explain_dataset(dataset)
    annotated = [
        sentences.attach_variable_match(finding, match)
        if (match := matches.get((finding.site, finding.concept)))
        else finding
        for finding in findings
    ]
    return Findings(annotated, findings.summary)


def explain_dataset(dataset: Dataset) -> Findings:
    results = _propagate_clusters(dataset, map_sites(dataset, "Explaining sites", _explain_site))
    findings = mark_best_sites([finding for result in results for finding in result.findings])
    word_scores = score_bag_of_words(dataset)
    findings = [
        f if f.evidence.has_own_split else f.with_evidence(bag_of_words=word_scores.get(f.concept)) for f in findings
    ]
    if dataset.options.controls:
        controls = compute_controls(dataset, findings, word_scores)
        findings = [
            finding.with_evidence(controls=control_scores)
            for finding, control_scores in zip(findings, controls, strict=True)
        ]
    by_site = dict(zip(dataset.sites, results, strict=True))
    directions = {site: result.directions for site, result in by_site.items() if result.directions}
    summary = replace(
        Summary.from_dataset(dataset),
        policy=dataset.policy,
        layer_transfer=compute_layer_transfer(dataset, directions),
        concept_cosines=compute_concept_cosines(directions),
        superposition={site: result.superposition for site, result in by_site.items() if result.superposition} or None,
    )
    return Findings(findings, summary)


class _SiteResult(NamedTuple):
    findings: list[Finding]
    superposition: Superposition | None = None
    directions: SiteDirections | None = None
    #: The clusters at this site that leak each concept's label, by concept.
    clusters: Mapping[str, Entities] = {}


def _propagate_clusters(dataset: Dataset, results: list[_SiteResult]) -> list[_SiteResult]:
    """Rerun the sites that did not detect the clusters found at other sites, since all share the same entities."""
    clusters = {name: entities for result in reversed(results) for name, entities in result.clusters.items()}
    by_site = dict(zip(dataset.sites, results, strict=True))
    rerun_sites = [
        site
        for site, result in by_site.items()
        if any(f.concept in clusters and f.is_found and not f.evidence.leakage for f in result.findings)
    ]
    if rerun_sites:
        job = partial(_explain_site, known_entities=list(clusters.values()))
        by_site |= zip(rerun_sites, map_sites(dataset, "Holding out clusters", job, rerun_sites), strict=True)
    return list(by_site.values())


def _explain_site(site: Site, known_entities: Sequence[Entities] = ()) -> _SiteResult:
    site, folds = preprocess_site(site)
    if site.dataset.options.erase_linear:
        erased = (
            _search_findings(site, build_folds(site, erased=name), {name: [name]})[0] for name in site.dataset.concepts
        )
        return _SiteResult([sentences.attach_text(attach_confounds(site.dataset, f), erased=True) for f in erased])
    subjects, assignments = site.dataset.subjects, assign_splits(site, folds, known_entities)
    findings, superposition = dict[str, Finding](), None
    for split_site, split_folds in dict.fromkeys(
        (assignment.site, assignment.folds) for assignment in assignments.values()
    ):
        split_subjects = {name: members for name, members in subjects.items() if assignments[name].site is split_site}
        annotated = [
            assignments[finding.concept].annotate_finding(finding)
            for finding in _search_findings(split_site, split_folds, split_subjects)
        ]
        described = [sentences.attach_text(finding) for finding in check_confounds(split_site, annotated)]
        with_geometries, split_superposition = attach_geometries(replace(split_site, norm_limit=None), described)
        findings |= {finding.concept: finding for finding in with_geometries}
        superposition = split_superposition if split_site is site else superposition
    clusters = {name: p.held_out for name, p in assignments.items() if p.held_out and p.held_out.kind == "cluster"}
    return _SiteResult(
        [findings[name] for name in subjects], superposition, compute_site_directions(site, folds), clusters
    )


def _search_findings(site: Site, folds: FoldSamples, subjects: Subjects) -> list[Finding]:
    return build_findings(site, folds, search_subjects(site.dataset.create_search(folds), subjects))
