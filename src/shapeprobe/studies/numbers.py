"""The geometry of numbers, years and positions in each layer of a language model, given only their values."""

from collections import Counter

import numpy as np
import pandas as pd
import torch

import shapeprobe as sp
from shapeprobe.toolkit import Random, feature_sentences, lines

_PROMPTS = {"number": ("The number is", range(361)), "year": ("In the year", range(1900, 2021))}
_SITES = ["embed", "block*"]
_SEQUENCE_COUNT, _SEQUENCE_LENGTH = 4, 256


def run_study(model: str, seed: int = 0, device: str | None = None) -> sp.Study:
    loaded_model = sp.load(model, device=device)
    summary, introduction, sections, records = {}, [], [], []
    for concept in (*_PROMPTS, "position"):
        acts, table, description = (
            _capture_positions(loaded_model, seed) if concept == "position" else _capture_values(loaded_model, concept)
        )
        findings = sp.explain(acts, table, concepts=concept, seed=seed, device=device, show_progress=True)
        summary[concept] = {finding.site: finding.geometry and finding.geometry.to_dict() for finding in findings}
        kinds = Counter(_get_geometry_kind(finding) for finding in findings)
        kind_counts = ", ".join(f"{kind} at {count}" for kind, count in kinds.most_common())
        introduction.append(f"The {concept}s, over {len(findings)} sites: {kind_counts}. {findings[0].sentence}")
        sections.append(_build_section(concept, description, findings))
        records += findings.records()
    return sp.Study(f"Numbers in {model}", summary, [sp.Section(text=introduction), *sections], {"findings": records})


def _get_geometry_kind(finding: sp.Finding) -> str:
    return (finding.geometry and finding.geometry.shown_kind) or "no geometry"


def _capture_values(model: sp.Model, concept: str) -> tuple[sp.Activations, pd.DataFrame, str]:
    prompt, values = _PROMPTS[concept]
    lengths = [len(model.body.tokenizer(f"{prompt} {value}").input_ids) for value in values]
    # Use texts of equal token length, so that position is not a confound.
    modal_length = Counter(lengths).most_common(1)[0][0]
    selected = [value for value, length in zip(values, lengths, strict=True) if length == modal_length]
    acts = sp.capture(model, [f"{prompt} {value}" for value in selected], sites=_SITES, pool="last", show_progress=True)
    description = f'The last token of "{prompt} N", for {len(selected)} values from {selected[0]} to {selected[-1]}.'
    return acts, pd.DataFrame({concept: selected}), description


def _capture_positions(model: sp.Model, seed: int) -> tuple[dict[str, np.ndarray], pd.DataFrame, str]:
    text = " ".join(feature_sentences(_SEQUENCE_COUNT * _SEQUENCE_LENGTH // 4, seed)["text"])
    ids = model.body.tokenizer(text, verbose=False).input_ids[: _SEQUENCE_COUNT * _SEQUENCE_LENGTH]
    # Shuffle the tokens, since sentences of similar length would make the position periodic.
    shuffled = torch.tensor(ids)[Random(seed).permutation(len(ids))].view(_SEQUENCE_COUNT, -1)
    acts = sp.capture(model, shuffled, sites=_SITES, pool="tokens", show_progress=True)
    position = np.arange(_SEQUENCE_COUNT * _SEQUENCE_LENGTH) % _SEQUENCE_LENGTH
    # Exclude the first token, which is an attention sink and an outlier.
    sites = {site: np.asarray(acts[site])[position > 0] for site in acts}
    description = f"Every token but the first of {_SEQUENCE_COUNT} runs of {_SEQUENCE_LENGTH} tokens in random order."
    return sites, pd.DataFrame({"position": position[position > 0]}), description


def _build_section(concept: str, description: str, findings: sp.Findings) -> sp.Section:
    with_geometry = [(finding, finding.geometry) for finding in findings if finding.geometry]
    rows = []
    for finding, geometry in with_geometry:
        periods = ", ".join(f"{period:.3g}" for period in geometry.periods[:6])
        cells = geometry.kind, geometry.dims, periods, geometry.variance_explained, geometry.line_variance
        rows.append([finding.site, finding.linear_accuracy, *cells])
    header = ["site", "linear R²", "geometry", "dims", "widest periods", "variance explained", "by a line"]
    fractions = {
        "the geometry": [geometry.variance_explained for _, geometry in with_geometry],
        "a line": [geometry.line_variance for _, geometry in with_geometry],
    }
    caption = "No reader: each site's fitted geometry and its best line, scored on all test rows."
    sites, axes = [finding.site for finding, _ in with_geometry], ("site", "share of variance")
    curve_figure = lines(f"{concept.capitalize()}s through the layers", sites, fractions, axes, caption)
    name_prefix = f"{with_geometry[0][0].site}/{concept}/geometry-" if with_geometry else None
    figures = [figure for name, figure in findings.figures().items() if name_prefix and name.startswith(name_prefix)]
    text = [description + (f" The pictures are of {with_geometry[0][0].site}." if with_geometry else "")]
    return sp.Section(f"{concept.capitalize()}s", text, [header, *rows], [curve_figure, *figures])
