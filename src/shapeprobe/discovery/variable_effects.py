"""The effect on a model's output of setting a discovered variable to another level."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from shapeprobe.core.errors import InputError
from shapeprobe.core.numerics import Random
from shapeprobe.discovery.results import Effect, EffectMetric, Variable
from shapeprobe.interventions.effects import PairSampling
from shapeprobe.runtime.downstream import NetworkRunner, SiteRunner
from shapeprobe.runtime.model import Model
from shapeprobe.runtime.outputs import get_label_names, is_exclusive

EDITED_ROW_COUNT = 96
# The first rows select the output to measure, and are excluded from the measurement.
_SELECTION_ROW_COUNT = 32
# The maximum error between recomputed and saved activations, relative to the norm of the centred rows.
_MAX_RELATIVE_ERROR = 0.2


@torch.no_grad()
def measure_effects(
    variables: Sequence[Variable], model: Model, network: NetworkRunner, rows: Tensor, x: Tensor, seed: int
) -> list[Effect | None]:
    """Measure each variable's effect by editing the first rows of the site sample ``x``, whose indices are ``rows``.

    Each row is set to the level of a source row of ``x`` at another level. The full patch copies that source row.
    """
    site, random, x = variables[0].site, Random(seed, network.device), x.to(network.device)
    effects: list[Effect | None] = []
    with network.freeze_weights():
        batch, saved = SiteRunner(network, site).batch_rows(rows.tolist()), x[: len(rows)]
        if batch.x.shape != saved.shape or (batch.x - saved).norm() > _MAX_RELATIVE_ERROR * (saved - x.mean(0)).norm():
            raise InputError(f"the model does not give the saved activations at {site}; check its inputs and pooling")
        before = batch.compute_outputs()
        for reader in (variable.reader for variable in variables):
            levels = reader.predict(x).to(network.device)
            differs = levels[: len(rows), None] != levels
            sources = (differs * random.uniform(*differs.shape)).argmax(1)
            edit = reader.write(batch.x, levels[sources]) - batch.x
            random_edit = normalize(random.normal(*edit.shape)) * edit.norm(dim=1, keepdim=True)
            after = torch.stack([batch.compute_outputs(delta) for delta in (edit, random_edit, x[sources] - batch.x)])
            effects.append(
                _summarise_effect(before, after, _choose_metric(model, network), get_label_names(model))
                if differs.any()
                else None
            )
    return effects


def _choose_metric(model: Model, network: NetworkRunner) -> EffectMetric:
    if model.head is None and (network.unembedding is not None or (model.has_own_outputs and is_exclusive(model))):
        return "total_variation"
    return "shift" if model.has_own_outputs else "distance"


def _summarise_effect(before: Tensor, after: Tensor, metric: EffectMetric, names: Sequence[str]) -> Effect:
    """Compare the outputs ``before`` with ``after``, which stacks the edit, the random edit and the full patch."""
    output = None
    if metric == "shift":
        signed_shifts = (after - before) * (after[2] - before).sign()
        output_index = int((signed_shifts[0, :_SELECTION_ROW_COUNT].mean(0) / before.std(0).clamp_min(1e-12)).argmax())
        magnitudes = signed_shifts[:, _SELECTION_ROW_COUNT:, output_index]
        output = names[output_index] if output_index < len(names) else str(output_index)
    elif metric == "distance":
        magnitudes = (after - before).norm(dim=2)
    else:
        magnitudes = (after.softmax(2) - before.softmax(1)).abs().sum(2) / 2
    edit_effect, random_effect, full_effect = magnitudes.mean(1).tolist()
    gain = PairSampling.from_groups(torch.arange(magnitudes.shape[1], device=magnitudes.device)).estimate_mean(
        magnitudes[0] - magnitudes[1]
    )
    return Effect(
        metric=metric,
        moved=edit_effect,
        random=random_effect,
        full_patch=full_effect,
        interval=gain.interval,
        rows=magnitudes.shape[1],
        output=output,
    )
