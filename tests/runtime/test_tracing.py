"""Site names have the same meaning in every architecture."""

import pytest
import torch
from architectures import build_causal_model, compute_relative_error
from conftest import build_tiny_model

import shapeprobe as sp

IDS = [[13, 14, 15, 16], [17, 18, 19, 20, 21, 22]]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {}),
        ("olmo2", {}),
        ("jamba", {}),
        ("gpt_oss", {}),
        ("opt", {}),
        ("llama4_text", {}),
        ("granite", {"residual_multiplier": 0.22}),
    ],
)
def test_attn_and_mlp_sum_to_residual_update(family, settings):
    model = build_causal_model(family, **settings)
    activations = sp.capture(model, IDS, sites=["embed", "block[01]", "attn[01]", "mlp[01]", "final", "output"])
    assert (
        compute_relative_error(activations["embed"] + activations["attn0"] + activations["mlp0"], activations["block0"])
        < 1e-5
    )
    assert (
        compute_relative_error(
            activations["block0"] + activations["attn1"] + activations["mlp1"], activations["block1"]
        )
        < 1e-5
    )
    with torch.no_grad():
        states = model(torch.tensor(IDS[:1]), output_hidden_states=True).hidden_states
    assert compute_relative_error(activations["final"][:1], states[-1][:, -1].numpy()) < 1e-5
    delta = torch.randn(32, generator=torch.Generator().manual_seed(0))
    through_mlp, at_block = (sp.intervene(model, IDS, {site: delta}) for site in ("mlp1", "block1"))
    torch.testing.assert_close(through_mlp, at_block, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_branches_are_detected_in_half_precision(dtype):
    modules = sp.list_sites(build_causal_model("gemma2").to(dtype), IDS).set_index("site")["module"]
    assert modules["attn3"].endswith("post_attention_layernorm")
    assert modules["mlp3"].endswith("post_feedforward_layernorm")


def test_post_norm_branches_precede_the_norm():
    modules = sp.list_sites(build_tiny_model("bert"), IDS).set_index("site")["module"]
    assert modules[["attn1", "mlp1"]].tolist() == [
        "encoder.layer.1.attention.output.dense",
        "encoder.layer.1.output.dense",
    ]


def test_attention_free_blocks_are_detected_with_large_vocabulary():
    assert "block1" in set(sp.list_sites(build_causal_model("mamba", vocab_size=5000), IDS)["site"])


def test_multimodal_model_uses_text_head_count():
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    config = transformers.Gemma3Config(
        text_config=sizes | {"vocab_size": 100, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16},
        vision_config=sizes | {"num_attention_heads": 2, "image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    activations = sp.capture(transformers.Gemma3ForConditionalGeneration(config), IDS, sites=["attn1.head*", "final"])
    assert [activations.width(site) for site in activations] == [16, 16, 16, 16, 32] and activations.provenance[
        "pool"
    ] == "last"


def test_per_head_vectors_are_concatenated():
    """The first row has as many tokens as there are heads, so the shape alone does not distinguish the two axes."""
    model, outputs = build_causal_model("gemma3_text"), []
    site = "model.layers.0.self_attn.q_norm"  # rows × heads × tokens × 8
    with model.get_submodule(site).register_forward_hook(lambda *call: outputs.append(call[-1])), torch.no_grad():
        model(torch.tensor(IDS[1:]))
    torch.testing.assert_close(sp.capture(model, IDS, sites=site).tensor(site)[1], outputs[0][0, :, -1].flatten())

    def zero_last_query(module, args, queries):
        queries[:, :, -1] = 0

    with model.get_submodule(site).register_forward_hook(zero_last_query), torch.no_grad():
        expected = model(torch.tensor(IDS[1:])).logits[0, -1]
    torch.testing.assert_close(sp.intervene(model, IDS, {site: torch.zeros_like})[1], expected, atol=1e-4, rtol=1e-4)


def test_long_input_runs_at_full_length_once():
    model, lengths = build_tiny_model("llama", max_position_embeddings=700), []
    ids = torch.randint(3, 24, (1, 600), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(ids, output_hidden_states=True).hidden_states[1][:, 500]
    with model.embed_tokens.register_forward_hook(lambda _, args, out: lengths.extend([out.shape[1]] * len(out))):
        actual = sp.capture(model, ids.tolist(), sites="block0", at=500)
    torch.testing.assert_close(actual.tensor("block0"), expected, atol=1e-4, rtol=1e-4)
    assert sum(length > 300 for length in lengths) == 1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("swin", {"image_size": 32, "patch_size": 2, "embed_dim": 8, "num_heads": [2, 2, 2], "window_size": 2}),
        ("convnext", {"num_stages": 3, "hidden_sizes": [8, 12, 20]}),
    ],
)
def test_blocks_are_numbered_consecutively_across_stages(family, settings):
    import transformers

    config = transformers.AutoConfig.for_model(family, depths=[2, 1, 3], **settings)
    model, pixels, outputs = transformers.AutoModel.from_config(config).eval(), torch.randn(2, 3, 32, 32), []
    activations = sp.capture(model, pixels)
    for module in model.modules():
        if type(module).__name__ in ("SwinLayer", "ConvNextLayer"):
            module.register_forward_hook(lambda _, args, out: outputs.append(out[0] if isinstance(out, tuple) else out))
    with torch.no_grad():
        model(pixels)
    assert len(outputs) == 6 and activations.width("embed") == 8
    for index, output in enumerate(outputs):
        expected = output.mean(1 if output.ndim == 3 else (2, 3))
        torch.testing.assert_close(activations.tensor(f"block{index}"), expected, atol=1e-4, rtol=1e-4)
