"""The untrained control of an audit: the same probes and alignment search on a reinitialised model."""

from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shapeprobe.analysis.sites.dataset import Dataset
from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import seeded
from shapeprobe.interventions.setup import InterventionSetup, build_row_split, create_site_networks
from shapeprobe.interventions.site_tests import CausalTests
from shapeprobe.probing.evidence.controls import score_linear_probes
from shapeprobe.probing.results.finding import Finding
from shapeprobe.runtime.capture import capture
from shapeprobe.runtime.downstream import SiteRunner
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.model import Model, load


def _reinitialise_model(module: nn.Module, seed: int) -> nn.Module:
    copy: Any = deepcopy(module)
    with seeded(seed, *(weight.device for weight in copy.parameters())), torch.no_grad():
        for submodule in copy.modules():
            if hasattr(submodule, "reset_parameters") and not isinstance(submodule, nn.Embedding):
                submodule.reset_parameters()
                continue
            for weight in submodule.parameters(recurse=False):
                weight.copy_(torch.randn(weight.shape) * 0.02 if weight.ndim > 1 else weight.mean().round())
    return copy


def add_untrained_controls(
    model: Model, inputs: ModelInputs, dataset: Dataset, findings: list[Finding], setup: InterventionSetup
) -> list[Finding]:
    """Add to ``findings`` the probe and alignment scores of a copy with a reinitialised head, or else body."""
    seed = dataset.options.seed
    if model.head is not None:
        untrained_model = replace(model, head=replace(model.head, module=_reinitialise_model(model.head.module, seed)))
    else:
        untrained_model = load(_reinitialise_model(model.body.module, seed), tokenizer=model.body.preprocessors)
    activations = capture(untrained_model, inputs, sites=dataset.sites, show_progress=dataset.options.show_progress)
    if activations.rows != dataset.activations.rows:
        raise InputError(
            f"the untrained model gives {activations.rows:,} activation rows, not {dataset.activations.rows:,}"
        )
    scores = {site: score_linear_probes(dataset, activations, site) for site in dataset.sites}
    networks = create_site_networks(
        untrained_model,
        inputs,
        dataset.activations.tokens,
        dataset.device,
        [f.site for f in findings if f.causal],
        setup.output_at,
        padded=False,
    )
    controlled = []
    for finding in findings:
        if controls := finding.evidence.controls:
            untrained = scores[finding.site][finding.concept]
            finding = finding.with_evidence(controls=replace(controls, untrained_model=untrained))
        if finding.causal and finding.causal.rank:
            with networks[finding.site].freeze_weights():
                tests = CausalTests(SiteRunner(networks[finding.site], finding.site), build_row_split(dataset), seed)
                pairs = tests.draw_pairs(dataset.columns[finding.concept], setup.outputs[finding.concept])
                accuracy = (
                    tests.search_alignment(pairs, finding.causal.rank, arbitrary=False).accuracy if pairs else None
                )
            finding = replace(finding, causal=replace(finding.causal, untrained_network=accuracy))
        controlled.append(finding)
    return controlled
