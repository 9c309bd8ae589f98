"""Batched generation matches ``generate`` on each prompt alone, for every batching strategy."""

import pytest
import torch
from conftest import build_tiny_model, generate_texts, make_tokenizer
from scipy.stats import chisquare

import shapeprobe as sp
from shapeprobe.runtime.generation.generator import ResponseGenerator
from shapeprobe.runtime.generation.prompts import PreparedPrompt
from shapeprobe.runtime.generation.sampling import DecodingSettings, sample_tokens
from shapeprobe.runtime.hooks import freeze_module

LONGROPE = {
    "original_max_position_embeddings": 14,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4},
}


@pytest.mark.parametrize(
    ("family", "config", "batching"),
    [
        ("gpt2", {}, "assembled cache"),
        ("gemma2", {}, "assembled cache"),
        ("phi3", LONGROPE, "assembled cache"),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}, "padded"),
        # Its positions count padding, and its batched decoding mixes rows, respectively.
        ("bart", {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 32}, "unpadded"),
        ("rwkv", {}, "none"),
    ],
)
def test_greedy_batches_match_generate_on_each_prompt(family, config, batching):
    module, tokenizer = build_tiny_model(family, "AutoModelForCausalLM", **config), make_tokenizer()
    module.generation_config.update(eos_token_id=[2, 7, 12], forced_eos_token_id=None)
    prompts = [tuple(tokenizer(f"the cat {text}").input_ids) for text in generate_texts(7, longest=12)]
    generator = ResponseGenerator(
        sp.load(module, tokenizer=tokenizer).body, [PreparedPrompt(ids, []) for ids in prompts], DecodingSettings(6)
    )
    with freeze_module(module):
        actual = generator.generate({}, 0)
    for ids, tokens in zip(prompts, actual, strict=True):
        batch = torch.tensor([ids])
        assert tokens == module.generate(batch, attention_mask=batch * 0 + 1, max_new_tokens=6)[0, len(ids) :].tolist()
    assert (generator._cache_layout is not None) == (batching == "assembled cache")
    assert [limit > 0 for limit in generator._token_limits] == [
        batching != "none",
        batching not in ("none", "unpadded"),
    ]


def test_prompts_of_one_token_need_no_prefilled_cache():
    module = build_tiny_model("gpt2", "AutoModelForCausalLM", eos_token_id=None)
    network = sp.load(module, tokenizer=make_tokenizer()).body
    with freeze_module(module):
        actual = ResponseGenerator(
            network, [PreparedPrompt((4,), []), PreparedPrompt((9,), [])], DecodingSettings(4)
        ).generate({}, 0)
    assert actual == module.generate(torch.tensor([[4], [9]]), max_new_tokens=4)[:, 1:].tolist()


def test_samples_follow_the_softmax_over_streams_and_over_steps():
    logits = torch.randn(11, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.arange(4, 8), -torch.inf)
    tokens = torch.cat([sample_tokens(logits.expand(100, -1), range(100), step) for step in range(40)])
    counts, is_possible = tokens.bincount(minlength=11), logits.isfinite()
    assert counts[is_possible].sum() == 4000
    assert chisquare(counts[is_possible], 4000 * logits[is_possible].double().softmax(0)).pvalue > 0.01


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, {0, 1, 2, 3}), ({"top_k": 3}, {0, 1, 2}), ({"top_p": 0.6}, {0, 1}), ({"temperature": 1e-60}, {0})],
)
def test_top_k_top_p_and_temperature_restrict_the_samples(options, expected):
    logits = torch.tensor([0.4, 0.3, 0.2, 0.1]).log().expand(200, -1)
    settings = DecodingSettings(1, **{"temperature": 1} | options)
    assert set(settings.choose_tokens(torch.zeros(200, 1).long(), logits, range(200), 0).tolist()) == expected
