"""Captures and interventions reproduce the model's output, or raise ``InputError``."""

import json

import numpy as np
import pytest
import torch
import transformers
from architectures import build_causal_model
from conftest import build_tiny_model, generate_texts, make_tokenizer
from torch import nn

import shapeprobe as sp
from shapeprobe.runtime.downstream import NetworkRunner
from shapeprobe.runtime.inputs import ModelInputs

CLASSIFIER = "AutoModelForSequenceClassification"


def create_rows(last_ids, row_count=48):
    return [[5] * (1 + row % 5) + [4 + row % 7, last_ids[row % len(last_ids)]] for row in range(row_count)]


@torch.no_grad()
def compute_unbatched_logits(model, rows):
    return torch.cat([model(torch.tensor([row])).logits for row in rows])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("pad_token_id", "last_ids", "layout"),
    [(2, [0, 2, 9], "padded"), (None, [0, 1, 9], "padded"), (None, range(24), "equal"), (-1, [0, 9], "equal")],
)
def test_decoder_classifier_is_read_at_its_own_last_token(pad_token_id, last_ids, layout):
    model, rows = build_tiny_model("gpt2", CLASSIFIER, pad_token_id=pad_token_id), create_rows(last_ids)
    expected = compute_unbatched_logits(model, rows)
    assert_close(sp.intervene(model, rows, {"block0": torch.clone}), expected)
    assert_close(sp.capture(model, rows, sites="logits").tensor("logits"), expected)
    assert NetworkRunner.from_model(sp.load(model), ModelInputs.from_values(rows), "block0").loader.layout == layout
    assert model.config.pad_token_id == pad_token_id


def test_head_with_unmasked_pooling_is_not_padded():
    class UnmaskedMeanClassifier(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask=None):
            pooled = self.bert(input_ids, attention_mask).last_hidden_state.mean(1)
            return transformers.modeling_outputs.SequenceClassifierOutput(logits=self.classifier(pooled))

    model, rows = build_tiny_model("bert", CLASSIFIER), create_rows([9])
    model.__class__ = UnmaskedMeanClassifier
    assert_close(sp.intervene(model, rows, {"block0": torch.clone}), compute_unbatched_logits(model, rows))


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_encoder_decoder_classifier_matches_unbatched_logits(family):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    sizes["max_position_embeddings"] = 300
    model = build_tiny_model(
        family, CLASSIFIER, num_labels=3, decoder_start_token_id=0, **sizes if family == "bart" else {}
    )
    rows = create_rows([2], 30)
    expected = compute_unbatched_logits(model, rows)
    assert_close(sp.intervene(model, rows, {"block0": torch.clone}), expected)
    irregular_rows = [[5, 6, 7, 2], [5, 2, 7, 2], [5] * 260 + [2]]
    for subset in (irregular_rows[:2], irregular_rows[2:]):
        assert_close(
            sp.capture(model, subset, sites="logits").tensor("logits"), compute_unbatched_logits(model, subset)
        )
    activations = sp.capture(model, rows[:1], sites=["block0", "output", "logits"])
    states = model.get_encoder()(torch.tensor(rows[:1]), output_hidden_states=True).hidden_states
    for site, values in (("block0", states[1].mean(1)), ("output", states[-1].mean(1)), ("logits", expected[:1])):
        assert_close(activations.tensor(site), values.detach())


def test_edit_of_the_final_state_reaches_the_pooler():
    model, rows = build_tiny_model("bert", CLASSIFIER), [[3, 4, 5], [6, 7, 8]]
    assert_close(sp.patch(model, rows, rows[::-1], "final", pool="first"), compute_unbatched_logits(model, rows[::-1]))


def test_random_masking_is_rejected_unless_noise_is_an_input():
    model, pixels = build_tiny_model("vit_mae", image_size=16, patch_size=4), torch.randn(2, 3, 16, 16)
    with pytest.raises(sp.InputError, match=r"site block1 differs .* the module embeddings is random"):
        sp.capture(model, pixels, sites="block1")
    inputs = {"pixel_values": pixels, "noise": torch.rand(2, 16)}
    assert_close(sp.capture(model, inputs).tensor("final"), model(**inputs).last_hidden_state.mean(1).detach())


def test_only_sites_downstream_of_noise_are_rejected():
    class NumpyNoise(nn.Module):
        generator = np.random.default_rng(0)

        def forward(self, x):
            return x + torch.tensor(self.generator.normal(size=x.shape), dtype=x.dtype)

    model, x = nn.Sequential(nn.Tanh(), NumpyNoise()), torch.randn(4, 3)
    assert_close(sp.capture(model, x, sites="0").tensor("0"), x.tanh())
    with pytest.raises(sp.InputError, match="site 1 differs"):
        sp.capture(model, x)
    with pytest.raises(sp.InputError, match="the model's output differs"):
        sp.intervene(model, x, {"0": torch.neg})


def test_router_can_be_captured_but_not_edited():
    model, rows, site = build_causal_model("qwen3_moe"), [[4, 9, 17, 30]], "model.layers.1.mlp.gate"
    assert sp.capture(model, rows, sites=site).width(site) == 4
    for run_edit in (
        lambda: sp.intervene(model, rows, {site: torch.neg}),
        lambda: sp.patch(model, rows, [[4, 9, 17, 31]], site),
        lambda: sp.attribute(model, rows, [[4, 9, 17, 31]], sites=site, output=3),
    ):
        with pytest.raises(sp.InputError, match=f"{site} cannot reach the model's output"):
            run_edit()


def test_edit_is_rejected_only_if_site_cannot_affect_output():
    class Branches(nn.Module):
        def __init__(self):
            super().__init__()
            self.saturated, self.unused = nn.Identity(), nn.Identity()

        def forward(self, x):
            return (self.saturated(x) - 20).relu(), self.unused(x)

    x = torch.ones(1, 1)
    assert sp.intervene(Branches(), x, {"saturated": torch.tensor([21.0])}).item() == 2
    with pytest.raises(sp.InputError, match="unused cannot reach"):
        sp.intervene(Branches(), x, {"unused": torch.neg})
    assert sp.intervene(Branches(), x, {"unused": torch.neg}, output=lambda result: result[1]).item() == -1


def save_bert(directory, head):
    build_tiny_model("bert", head, num_labels=1).save_pretrained(directory)
    make_tokenizer(pad_token="<pad>").save_pretrained(directory)
    return str(directory)


def test_cross_encoder_output_matches_predict(tmp_path):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(save_bert(tmp_path / "base", CLASSIFIER), device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    pairs = list(zip(generate_texts(4), generate_texts(4, seed=1), strict=True))
    expected = model.predict(pairs, convert_to_tensor=True)[:, None]
    for source in (sp.load(tmp_path / "saved"), sp.load(model)):
        assert_close(sp.capture(source, pairs).tensor("output"), expected)
        assert_close(sp.intervene(source, pairs, {"block0": torch.clone}).sigmoid(), expected)
        assert source.has_own_outputs


def test_sparse_encoder_output_matches_encode(tmp_path):
    from sentence_transformers import SparseEncoder

    model = SparseEncoder(save_bert(tmp_path / "base", "AutoModelForMaskedLM"), device="cpu", max_active_dims=5)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    expected = model.encode(generate_texts(4), convert_to_sparse_tensor=False)
    assert_close(sp.capture(tmp_path / "saved", generate_texts(4)).tensor("output"), expected)
    (tmp_path / "saved" / "config_sentence_transformers.json").write_text(json.dumps({"model_type": "ColBERT"}))
    with pytest.raises(sp.InputError, match="model type ColBERT is not supported"):
        sp.capture(tmp_path / "saved", ["a cat"])
