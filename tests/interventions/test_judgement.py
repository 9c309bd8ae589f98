"""Verdicts on networks whose use of a site is known by construction."""

import numpy as np
import pytest
import torch
from torch import nn

import shapeprobe as sp

RNG = np.random.default_rng(0)
ROW_COUNT = 500
SIGNS = RNG.integers(2, size=ROW_COUNT)


class BypassNetwork(nn.Module):
    """The first four input units pass through ``site``. ``head`` receives those and the remaining units."""

    def __init__(self, head):
        super().__init__()
        self.site, self.probe_sites, self.head = nn.Identity(), ["site"], head

    def forward(self, x):
        return self.head(self.site(x[:, :4]), x[:, 4:])


def make_redundant_inputs(code, noise=0.2):
    """Create inputs in which units 0 and 4 both encode ``code`` and the other units are noise."""
    x = np.random.default_rng(1).standard_normal((len(code), 6))
    x[:, [0, 4]] = np.asarray(code)[:, None] + noise * x[:, [0, 4]]
    return x.astype(np.float32)


def run_audit(head, x, labels, output=0):
    findings = sp.audit(BypassNetwork(head), {"c": labels}, inputs=x, outputs={"c": output}, cache=False)
    return findings, findings[0].causal


@pytest.mark.parametrize("fraction", [1.0, 0.4, 0.0])
def test_biased_output_is_scored_by_effect_size(fraction):
    _, causal = run_audit(
        lambda s, rest: 9 + fraction * s[:, :1] + (1 - fraction) * rest[:, :1],
        make_redundant_inputs(2 * SIGNS - 1),
        SIGNS,
    )
    assert causal.edit_success == 0 and causal.full_patch == causal.no_patch
    assert causal.verdict == ("used" if fraction else "not used") and causal.used is bool(fraction)
    assert causal.site_share == pytest.approx(fraction, abs=0.02) and causal.gap == pytest.approx(2, abs=0.1)
    if fraction:
        assert causal.rank == 1 and causal.interchange_share > 0.9 and abs(causal.random_edit_share) < 0.3
        assert causal.edit_share == pytest.approx(1, abs=0.15) and ("other routes" in causal.sentence) == (fraction < 1)


@pytest.mark.parametrize(
    ("head", "reason"), [(lambda s, rest: s[:, 1:2], "not shown"), (lambda s, _: -s[:, :1], "swapped")]
)
def test_a_concept_that_the_output_does_not_express_cannot_be_tested(head, reason):
    findings, causal = run_audit(head, make_redundant_inputs(2 * SIGNS - 1), SIGNS)
    assert (causal.verdict, causal.used) == ("cannot be tested", None) and reason in causal.reason
    assert "cannot be tested" in causal.sentence and "not used" not in findings._repr_html_()


def test_unmeasured_side_effects_are_not_reported():
    _, causal = run_audit(lambda s, rest: s, make_redundant_inputs(2 * SIGNS - 1), SIGNS, lambda result: result[:, 0])
    assert causal.used and causal["others_kept"] is None and "other output" not in causal.sentence


def test_multiclass_side_effect_is_scored_by_argmax():
    """An edit of the concept flips the sign of all three logits at once, and preserves their argmax."""
    x = make_redundant_inputs(2 * SIGNS - 1)
    labels = {"c": SIGNS, "kind": np.array(list("abc"))[x[:, 1:4].argmax(1)]}
    network = BypassNetwork(lambda s, rest: torch.cat([s[:, :1], s[:, 1:] + 20 * s[:, :1]], 1))
    causal = sp.audit(network, labels, inputs=x, concepts="c", cache=False)[0].causal
    assert causal.used and causal.others_kept > 0.85 and not causal.large_side_effect
    unlabelled = sp.audit(network, {"c": SIGNS}, inputs=x, outputs={"c": 0}, cache=False)[0].causal
    assert unlabelled.others_kept < 0.05 and unlabelled.large_side_effect
    assert "Beware: another output" in unlabelled.sentence


@pytest.mark.parametrize("slope", [0.3, -2.0])
def test_output_slope_matches_the_written_number(slope):
    years = RNG.uniform(1900, 2000, ROW_COUNT)
    _, causal = run_audit(
        lambda s, rest: 30 * slope * s[:, :1] + 7, make_redundant_inputs((years - 1950) / 30, 0.05), years
    )
    assert causal.used and causal.correlation * np.sign(slope) > 0.99 and causal.edit_success > 0.9
    assert causal.slope == pytest.approx(slope, rel=0.05) and causal.natural_slope == pytest.approx(slope, rel=0.05)


def test_numeric_concept_is_also_edited_along_its_geometry():
    """The output reads the angle of an open arc."""
    angles = RNG.uniform(-2.2, 2.2, ROW_COUNT)
    x = 0.03 * RNG.standard_normal((ROW_COUNT, 6)).astype(np.float32)
    x[:, :2] += np.stack([np.cos(angles), np.sin(angles)], 1)
    _, causal = run_audit(lambda s, rest: torch.atan2(s[:, 1:2], s[:, :1]), x, angles)
    assert causal.used and causal.along_geometry.slope == pytest.approx(1, abs=0.05)


def test_multiclass_edit_size_is_comparable_to_class_distance():
    classes = RNG.integers(4, size=300)
    x = np.hstack([2 * np.eye(4)[classes], np.zeros((300, 2))]) + 0.1 * RNG.standard_normal((300, 6))
    _, causal = run_audit(lambda s, rest: s + torch.tensor([9, 0, 0, 0]), x.astype(np.float32), classes, [0, 1, 2, 3])
    assert causal.used and causal.edit_size < 2


class TokenTagger(nn.Module):
    """Each token's output is its own first unit, or with ``summed`` the sum of those so far."""

    def __init__(self, summed):
        super().__init__()
        self.summed, self.site, self.probe_sites = summed, nn.Identity(), ["site"]

    def forward(self, x):
        values = self.site(x)[..., :1]
        return values.cumsum(1) if self.summed else values


@pytest.mark.parametrize(("summed", "at"), [(False, "token"), (True, "end"), (False, "end")])
def test_token_labels_are_edited_in_place_and_read_at_output_at(summed, at):
    tags = np.random.default_rng(2).integers(2, size=(150, 3))
    x = make_redundant_inputs(2 * tags.ravel() - 1).reshape(150, 3, 6)
    options = {"pool": "tokens", "outputs": {"tag": 0}, "output_at": at, "concepts": "tag", "contexts": []}
    causal = sp.audit(TokenTagger(summed), {"tag": tags.tolist()}, inputs=x, cache=False, **options)[0].causal
    # Read at the end without the sum, only the last of three tokens reaches the output.
    assert causal.full_effect == pytest.approx(2 if summed or at == "token" else 2 / 3, abs=0.3)
    assert causal.used or not (summed or at == "token")


def test_language_model_with_biased_predictions_uses_sentiment():
    positive, negative = "perfect wonderful great lovely superb amazing", "terrible awful boring poor lousy dreadful"
    texts = [
        f"The {noun} was {word}. Overall it was very"
        for word in f"{negative} {positive}".split()
        for noun in ("book", "film", "meal", "hotel", "show", "trip", "game", "song")
    ]
    table, answers = {"text": texts, "good": [0] * 48 + [1] * 48}, {0: "bad", 1: "good"}
    findings = sp.audit("distilbert/distilgpt2", table, sites="block5", outputs={"good": answers})
    assert findings.summary.model_accuracy["good"] < 0.65 and findings[0].causal.output_auroc > 0.95
    assert findings[0].causal.used and findings[0].causal.edit_success < 0.3


def test_overview_lists_untested_concepts():
    x = make_redundant_inputs(2 * SIGNS - 1)
    findings = sp.audit(
        BypassNetwork(lambda s, rest: s[:, :1]), {"c": SIGNS, "spare": x[:, 1] > 0}, inputs=x, cache=False
    )
    assert "in 1 of the 1 tested. Not tested: spare." in findings._repr_html_()
