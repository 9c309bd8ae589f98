import numpy as np
import pytest
import torch
from conftest import RingNetwork, build_tiny_model, generate_ring_data, generate_texts, make_tokenizer
from torch import nn

import shapeprobe as sp
from shapeprobe.runtime.downstream import NetworkRunner, SiteRunner
from shapeprobe.runtime.inputs import ModelInputs


def load_language_model(family="gpt2"):
    return sp.load(build_tiny_model(family, "AutoModelForCausalLM"), tokenizer=make_tokenizer())


def compute_next_logits(model, text):
    with torch.no_grad():
        return model.body.module(torch.tensor([model.tokenizer(text)["input_ids"]])).logits[0, -1]


def test_radius_edit_flips_the_concept_with_fewer_side_effects_than_interchange():
    x, labels = generate_ring_data(copy=False)
    findings = sp.audit(RingNetwork(), labels, inputs=x, sites="state", concepts="outer", controls=True)
    finding, causal = findings[0], findings[0].causal
    assert (finding.shape, sorted(finding.context)) == ("shell", ["east", "north"])
    assert findings.summary["model_accuracy"]["outer"] > 0.99
    assert causal["rank"] == 2 and causal["interchange_accuracy"] > 0.97 > 0.8 > causal["by_rank"]["1"]
    assert causal["edit_success"] > 0.98 and causal["others_kept"] > 0.9 > 0.6 > causal["interchange_others_kept"]
    assert causal["used"] and "untrained_network" in causal


def test_decodable_copy_without_a_path_to_the_output_is_not_used():
    x, labels = generate_ring_data()
    findings = sp.audit(RingNetwork(), labels, inputs=x, concepts="outer")
    spare, state = (findings.find(site, "outer") for site in ("spare", "state"))
    assert spare.shape == state.shape == "linear"
    assert not spare.causal["used"] and "not used" in spare.causal["sentence"]
    assert not state.causal["used"] and state.causal["used_shape"] == "shell"
    assert "linearly readable" in state.causal["sentence"] and state.causal["used_as"]["causal"]["edit_success"] > 0.98


def test_dormant_path_patch_is_detected():
    """Unit 0 encodes the concept but is not read; unit 1 is read but is only noise (Makelov et al. 2023)."""

    class DormantPathNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.site = nn.Identity()

        def forward(self, x):
            return 8 * self.site(x[:, :2])[:, 1:] + x[:, 2:]

    y = np.arange(1600) % 2
    x = (np.random.default_rng(0).standard_normal((1600, 3)) * 0.02 + np.outer(2 * y - 1, [1, 0, 1])).astype(np.float32)
    alignment = sp.align(DormantPathNetwork(), x, y, "site", output=0, rank=1)
    assert alignment.accuracy > 0.95 and alignment.scores["full_patch"] < 0.05
    assert sp.explain({"read": x[:, :2]}, {"y": y}, subspace=alignment.responsive)[0].shape == "absent"
    assert not sp.audit(DormantPathNetwork(), {"y": y}, inputs=x, sites="site")[0].causal["used"]


def test_audit_without_an_output_reports_the_skip_reason(tiny_folder):
    texts = list(dict.fromkeys(generate_texts(400)))
    data = {"text": texts, "cat": [text.startswith("the cat") for text in texts]}
    findings = sp.audit(tiny_folder, data, sites="block0", pool="mean")
    assert "no output was named" in findings.summary["causal_skipped"] and findings[0].causal is None
    named = sp.audit(tiny_folder, data, sites="block0", pool="mean", outputs={"cat": {0: "is", 1: "are"}})
    assert named[0].causal["output"] == "next token 'is' or 'are'"


def test_classifier_labels_are_matched_to_the_concept():
    model = build_tiny_model("bert", "AutoModelForSequenceClassification", id2label={0: "NO", 1: "YES"})
    loaded, texts = sp.load(model, tokenizer=make_tokenizer()), list(dict.fromkeys(generate_texts(300)))
    logits = sp.intervene(loaded, texts, {}, output="yes")[:, 0]
    model.classifier.bias.data[1] -= logits.median() + 1e-3
    findings = sp.audit(
        loaded,
        {"text": texts, "mood": np.where(logits > logits.median() + 1e-3, "a", "b")},
        sites="block1",
        pool="first",
        # With length held fixed, the full patch would not be the source's own activations.
        policy=sp.Policy(association_z=100),
    )
    assert findings.summary["model_accuracy"] == {"mood": pytest.approx(1)} and findings[0].causal[
        "full_patch"
    ] == pytest.approx(1)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom", "gpt_neo"])
@pytest.mark.parametrize("site", ["block0", "attn1.head2", "block1-block0"])
def test_skipping_earlier_layers_preserves_the_output(family, site):
    runner = NetworkRunner.from_model(load_language_model(family), ModelInputs.from_values(generate_texts(30)), site)
    with runner.freeze_weights():
        site_runners = [SiteRunner(runner, site, shortcut=shortcut) for shortcut in (True, False)]
        fast, reference = (site_runner.batch_rows(range(30)) for site_runner in site_runners)
        delta = torch.randn(fast.x.shape)
        torch.testing.assert_close(fast.compute_outputs(delta), reference.compute_outputs(delta), atol=1e-4, rtol=1e-4)
        assert site_runners[0].skipped_layers and not torch.allclose(
            reference.compute_outputs(delta), reference.compute_outputs()
        )


def test_layers_are_not_skipped_across_a_skip_connection():
    class SkipConnectionNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

        def forward(self, x):
            first = self.layers[0](x)
            return self.layers[2](self.layers[1](first)) + first

    runner = NetworkRunner.from_model(
        sp.load(SkipConnectionNetwork()), ModelInputs.from_values(torch.randn(5, 3)), "layers.1"
    )
    with runner.freeze_weights():
        assert SiteRunner(runner, "layers.1").skipped_layers == []


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_patching_the_last_token_reproduces_the_source_output(family):
    model, base, source = load_language_model(family), generate_texts(30), generate_texts(30, seed=1)
    expected = torch.stack([compute_next_logits(model, text) for text in source])
    torch.testing.assert_close(sp.patch(model, base, source, "block1"), expected, atol=1e-4, rtol=1e-4)
    all_positions = sp.patch(model, ["a cat sat"], ["a dog ran"], "embed", pool="tokens")
    torch.testing.assert_close(all_positions[0], compute_next_logits(model, "a dog ran"), atol=1e-4, rtol=1e-4)


def test_subspace_patches_and_difference_sites_have_their_closed_forms():
    model, base, source = nn.Sequential(nn.Identity(), nn.Tanh()), torch.randn(6, 3), torch.randn(6, 3)
    patched = sp.patch(model, base, source, "0", subspace=torch.tensor([2.0, 0, 0]))
    torch.testing.assert_close(patched, torch.cat([source[:, :1], base[:, 1:]], 1).tanh())
    torch.testing.assert_close(sp.intervene(model, base, {"1-0": torch.zeros_like}), base)
    torch.testing.assert_close(
        sp.intervene(model, base, {"0": source, "1": lambda x, rows: x * rows[:, None]}),
        (base + source).tanh() * torch.arange(6)[:, None],
    )


def test_patch_sweep_locates_the_difference_at_the_first_and_last_site():
    sweep = sp.patch_sweep(
        load_language_model(), ["a cat sat"], ["a dog sat"], output={0: "is", 1: "are"}, sites=["embed", "block1"]
    )
    np.testing.assert_allclose(sweep.to_frame(), [[0, 0, 1, 0], [0, 0, 0, 1]], atol=1e-3)
    assert "<svg" in sweep._repr_html_()


@pytest.mark.parametrize("at", ["all", "last", "generated", [1, -2]])
def test_steering_with_the_cache_equals_steering_without_it(at):
    model, prompts, vector = (
        load_language_model("llama"),
        ["a cat", "the dog sat on"],
        3 * torch.randn(32, generator=torch.Generator().manual_seed(0)),
    )
    model.body.module.generation_config.eos_token_id = 23
    table = sp.steer(model, prompts, "block0", vector, doses=[1], at=at, control=False, max_new_tokens=5).table
    for row, prompt in enumerate(prompts):
        ids = model.tokenizer(prompt)["input_ids"]
        length = len(ids)
        positions = (
            {"all": slice(None), "last": length - 1, "generated": slice(length - 1, None)}[at]
            if isinstance(at, str)
            else at[row] % length
        )

        def add_vector(module, args, hidden, positions=positions):
            hidden[:, positions] += vector

        with model.body.module.model.layers[0].register_forward_hook(add_vector), torch.no_grad():
            while len(ids) < length + 5 and ids[-1] != 23:
                ids.append(int(model.body.module(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        assert table["text"][row] == model.tokenizer.decode(ids[length:], skip_special_tokens=True)


def test_dose_response_includes_the_control_and_judge_scores():
    model = load_language_model()
    cat_direction = model.body.module.lm_head.weight[model.tokenizer.convert_tokens_to_ids("cat")].detach()
    result = sp.steer(
        model,
        ["a", "the"],
        "block1",
        cat_direction,
        doses=[0, 200],
        max_new_tokens=4,
        judge=lambda texts: [t.count("cat") for t in texts],
    )
    curve = result.curve().set_index(["direction", "dose"])
    assert curve["judge"]["concept", 200] == 4 > curve["judge"]["random", 200] and (curve["perplexity"] >= 1).all()


def test_control_vector_uses_llama_cpp_layer_indices(tmp_path):
    from gguf import GGUFReader

    vector = torch.randn(8)
    sp.export_directions({"block3": vector}, tmp_path / "v.gguf")
    reader = GGUFReader(tmp_path / "v.gguf")
    assert reader.fields["general.architecture"].contents() == "controlvector"
    assert [(t.name, t.data.tolist()) for t in reader.tensors] == [("direction.3", vector.tolist())]
    with pytest.raises(sp.InputError, match="block1 or a later"):
        sp.export_directions({"block0": vector}, tmp_path / "v.gguf")
