"""The site × concept table of linear and MLP scores."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

from shapeprobe.analysis.search.probes import compute_validation_score, fit_linear_readers, fit_mlp_readers
from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.analysis.sites.dispatch import map_sites
from shapeprobe.analysis.sites.options import DataKeywords, Options
from shapeprobe.analysis.sites.robust import preprocess_site
from shapeprobe.analysis.sites.site import Site
from shapeprobe.core.numerics import use_torch_defaults
from shapeprobe.core.text import as_list
from shapeprobe.data.readers.tables import Table
from shapeprobe.data.store.activations import Activations, Source
from shapeprobe.probing.evidence.bag_of_words import score_bag_of_words
from shapeprobe.probing.evidence.confounds import assess_probe
from shapeprobe.probing.evidence.controls import compute_controls
from shapeprobe.probing.evidence.layers import mark_best_sites
from shapeprobe.probing.evidence.scoring import HeldOutScorer
from shapeprobe.probing.report.findings import Scan
from shapeprobe.probing.rescaling import rescale_activations
from shapeprobe.probing.results.scan import ScanCell, ScanMember
from shapeprobe.probing.results.summary import Summary


@use_torch_defaults()
def scan(acts: Source, labels: Table | Sequence[Table], **keywords: Unpack[DataKeywords]) -> Scan:
    """Score a linear and an MLP probe for every concept at every site.

    Parameters
    ----------
    acts : mapping, array or path
        A ``rows × width`` array for each site, or a file or store that holds them.
    labels : DataFrame, mapping or path
        One row for each row of ``acts``, and one column for each concept.
    **keywords
        Those of ``Options`` that do not concern the search for shapes, such as ``concepts``, ``sites``,
        ``group``, ``split``, ``seed`` and ``n_jobs``.

    Returns
    -------
    Scan

    Examples
    --------
    >>> table = sp.scan(acts, labels).to_frame()
    >>> bool(table["mlp_accuracy"][0] > table["linear_accuracy"][0])
    True
    """
    options = Options.of(keywords, DataKeywords)
    dataset = Dataset.load(rescale_activations(Activations.open(acts), as_list(options.sites))[0], labels, options)
    cells = mark_best_sites([cell for cells in map_sites(dataset, "Scanning sites", _scan_site) for cell in cells])
    word_scores = score_bag_of_words(dataset)
    cells = [replace(cell, bag_of_words=word_scores.get(cell.concept)) for cell in cells]
    if dataset.options.controls:
        controls = compute_controls(dataset, cells, word_scores)
        cells = [replace(cell, controls=control_scores) for cell, control_scores in zip(cells, controls, strict=True)]
    return Scan(cells, Summary.from_dataset(dataset)).with_sources(acts, labels, dataset.options.names)


def _scan_site(site: Site) -> list[ScanCell]:
    parts = site.dataset.partition_by_split()
    cells = {cell.concept: cell for part in parts for cell in _scan_subjects(replace(site, dataset=part))}
    return [cells[subject] for subject in site.dataset.subjects]


def _scan_subjects(site: Site) -> list[ScanCell]:
    (site, folds), subjects = preprocess_site(site), site.dataset.subjects
    readers = [*fit_linear_readers(folds, subjects), *fit_mlp_readers(folds, subjects)]
    scorer = HeldOutScorer(site)
    scores = scorer.score_readers(readers)
    validation_scores = [compute_validation_score(folds, entry) for entry in readers]
    cells: list[ScanCell] = []
    for (subject, names), linear, mlp in zip(subjects.items(), scores, scores[len(subjects) :], strict=False):
        rows = zip(names, linear.members, mlp.members, strict=True)
        members = [ScanMember(concept=name, linear_accuracy=a, mlp_accuracy=b) for name, a, b in rows]
        predictions = scorer.get_predictions(linear)
        confounds = assess_probe(site.dataset, predictions) if linear.z > site.dataset.policy.discovery_z else None
        cells.append(
            ScanCell(
                site=site.name,
                concept=subject,
                accuracy=linear.accuracy,
                interval=linear.interval,
                metric=linear.metric,
                baseline=linear.baseline,
                linear_accuracy=linear.accuracy,
                plain_accuracy=linear.plain_accuracy,
                auroc=linear.auroc,
                mlp_accuracy=mlp.accuracy,
                mlp_interval=mlp.interval,
                mlp_plain_accuracy=mlp.plain_accuracy,
                mlp_auroc=mlp.auroc,
                ceiling_accuracy=max(linear.accuracy, mlp.accuracy),
                validation_accuracy=max(validation_scores[len(cells) :: len(subjects)]),
                log_scale=site.dataset.columns[names[0]].log_unit is not None or None,
                logit_scale=site.dataset.columns[names[0]].logit_bounds is not None or None,
                members=members if len(members) > 1 else None,
                confounded_by=confounds.confounded_by if confounds else [],
                confounds=confounds,
                readings=predictions,
            )
        )
    return cells
