import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import build_tiny_model, generate_texts, make_tokenizer

import shapeprobe as sp

STEERING_VECTOR = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    return sp.load(build_tiny_model("llama", "AutoModelForCausalLM", eos_token_id=None), tokenizer=make_tokenizer())


def generate_steered(model, site, direction):
    return sp.steer(model, ["a cat"], site, direction, doses=[1], control=False, max_new_tokens=6).table["text"][0]


def generate_reference(model, layers, edit):
    module, ids = model.body.module, model.tokenizer("a cat", return_tensors="pt").input_ids
    hooks = [module.model.layers[layer].register_forward_hook(lambda *call: edit(call[-1])) for layer in layers]
    generated = module.generate(ids, max_new_tokens=6, do_sample=False, use_cache=False, eos_token_id=0)
    for hook in hooks:
        hook.remove()
    return model.tokenizer.decode(generated[0, ids.shape[1] :], skip_special_tokens=True)


def test_a_glob_or_a_list_steers_every_site(model):
    expected = generate_reference(model, [0, 1], lambda hidden: hidden + STEERING_VECTOR / 2)
    assert (
        generate_steered(model, "block*", STEERING_VECTOR / 2)
        == generate_steered(model, ["block0", "block1"], (STEERING_VECTOR / 2).tolist())
        == expected
    )
    assert expected != generate_steered(model, "block0", STEERING_VECTOR / 2)


def test_eraser_steers_and_reader_rejects_another_site(model):
    texts = list(dict.fromkeys(generate_texts(300)))
    acts, cat = sp.capture(model, texts, sites="block0", pool="mean"), [text.startswith("the") for text in texts]
    remove = sp.eraser(acts["block0"], cat, method="project")
    assert generate_steered(model, "block0", remove) == generate_reference(model, [0], remove)
    with pytest.raises(sp.InputError, match="fitted at block0, not at block1"):
        generate_steered(model, "block1", sp.explain(acts, {"cat": cat})[0].reader)


@pytest.mark.parametrize("size", [70_000, -70_000])
def test_an_edit_past_the_range_of_float16_is_an_error(model, size):
    model.body.module.half()
    vector = size * torch.eye(32)[0]
    with pytest.raises(sp.InputError, match="float16 values NaN or inf"):
        generate_steered(model, "block0", vector)
    with pytest.raises(sp.InputError, match="float16 values NaN or inf"):
        sp.intervene(model, ["a cat"], {"block0": vector})


def test_edits_that_overflow_only_together_are_an_error(model):
    model.body.module.half()
    vector = 40_000 * torch.eye(32)[0]
    assert sp.intervene(model, ["a cat"], {"block0": vector}).isfinite().all()
    with pytest.raises(sp.InputError, match="NaN or inf"):
        sp.intervene(model, ["a cat"], {"block0": vector, "mlp1": vector})


def test_sampling_is_seeded_and_preserves_the_global_rng_state(model):
    before = torch.get_rng_state()
    texts = [
        sp.steer(model, ["a"], "block0", STEERING_VECTOR, doses=[0], temperature=2, seed=s).table["text"][0]
        for s in (0, 0, 1)
    ]
    assert texts[0] == texts[1] != texts[2] and torch.equal(before, torch.get_rng_state())


def test_a_direction_is_removed_at_every_layer(model):
    unit = STEERING_VECTOR / STEERING_VECTOR.norm()
    result = sp.steer(model, ["a cat"], "block*", STEERING_VECTOR, remove=True, max_new_tokens=6).table
    texts = result.set_index(["direction", "dose"])["text"]
    assert texts["concept", 1] == generate_reference(
        model, [0, 1], lambda hidden: hidden - (hidden @ unit)[..., None] * unit
    )
    assert texts["concept", 0] == texts["random", 0] == generate_reference(model, [], None) != texts["concept", 1]


def test_site_mapping_applies_a_separate_edit_to_each_site(model):
    with model.body.module.model.layers[1].register_forward_hook(lambda *call: call[-1].roll(1, -1)):
        expected = generate_reference(model, [0], lambda hidden: hidden + STEERING_VECTOR)
    assert generate_steered(model, {"block0": STEERING_VECTOR, "block1": lambda x: x.roll(1, -1)}, None) == expected
    with pytest.raises(sp.InputError, match="block0 is given two edits"):
        generate_steered(model, {"block0": STEERING_VECTOR, "block*": STEERING_VECTOR}, None)


def test_a_number_is_written_along_its_geometry_while_generating(model):
    texts = list(dict.fromkeys(generate_texts(300)))
    acts = sp.capture(model, texts, sites="block0", pool="mean")
    geometry = sp.explain(acts, {"size": acts.tensor("block0")[:, 0].numpy()})[0].geometry
    to = 5 * float(acts.tensor("block0")[:, 0].std())
    actual = sp.steer(model, ["a cat"], "block0", geometry, to=to, doses=[1], control=False, max_new_tokens=6)
    assert actual.table["text"][0] == generate_reference(model, [0], lambda hidden: geometry.write(hidden, to))


@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_batched_prompts_match_single_prompts(family):
    model = sp.load(build_tiny_model(family, "AutoModelForCausalLM"), tokenizer=make_tokenizer())
    prompts, options = (
        ["a", "the dog sat on a mat", "a cat"],
        {"doses": [1], "at": "prompt", "control": False, "max_new_tokens": 5},
    )
    batched = sp.steer(model, prompts, "block0", STEERING_VECTOR, **options).table
    for prompt, row in zip(prompts, batched.itertuples(), strict=True):
        single = sp.steer(model, [prompt], "block0", STEERING_VECTOR, **options).table
        assert row.text == single["text"][0] and row.perplexity == pytest.approx(single["perplexity"][0], rel=1e-3)


def test_over_steers_only_the_tokens_of_its_role(model):
    chat = [[{"role": "user", "content": "cat"}]]
    by_role, by_position = (
        sp.steer(
            model, chat, "block0", 3 * STEERING_VECTOR, doses=[0, 1], control=False, max_new_tokens=6, **selection
        ).table["text"]
        for selection in ({"over": "user"}, {"at": [2]})
    )
    assert by_role[1] == by_position[1] != by_role[0]


@pytest.mark.parametrize("over", ["assistant", "last-turn"])
def test_the_first_token_of_a_reply_is_steered(model, over):
    chat, options = [[{"role": "user", "content": "cat"}]], {"doses": [0, 1], "control": False, "max_new_tokens": 1}
    # After the last block, only the edit at the prompt's last token can reach the answer.
    by_role, by_position = (
        sp.steer(model, chat, "block1", 9 * STEERING_VECTOR, **options, **selection).table["perplexity"]
        for selection in ({"over": over}, {"at": "last"})
    )
    assert by_role[1] == by_position[1] != by_role[0]


def record_edited_positions(model, prompt, **options):
    """The token ids that the model read, and the positions among them that were edited."""
    module, token_ids, outputs = model.body.module.model, [], []
    with (
        module.embed_tokens.register_forward_pre_hook(lambda _, args: token_ids.append(args[0][0].tolist())),
        module.layers[1].register_forward_pre_hook(lambda _, args: outputs.append(args[0][0, :, 0])),
    ):
        options = {"doses": [1], "control": False, "perplexity": False} | options
        sp.steer(model, [prompt], "block0", 1000 * torch.eye(32)[0], **options)
    count = options["max_new_tokens"]
    read_ids = [token for step in token_ids[-count:] for token in step]
    return read_ids, (torch.cat(outputs[-count:]) > 500).nonzero()[:, 0].tolist()


@pytest.mark.parametrize(("at", "expected"), [([[1, 3]], [1, 3]), ([(-1, 0)], [0, 4]), ([2], [2]), (-2, [3])])
def test_at_takes_one_or_several_positions_for_each_prompt(model, at, expected):
    assert record_edited_positions(model, "the big cat sat", at=at, max_new_tokens=2)[1] == expected


def test_an_assistant_prefill_is_continued_and_steered(model):
    chat = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "a big"}]
    token_ids, positions = record_edited_positions(model, chat, over="assistant", max_new_tokens=2)
    assert model.tokenizer.decode(token_ids[:-1]) == "<s> user cat </s> assistant a big" and positions == [5, 6, 7]


def test_only_the_generated_reasoning_is_steered(model):
    model.tokenizer.add_tokens(["<think>", "</think>"])
    forced_ids, head = iter([5, 22, 6, 7, 23, 8, 9]), model.body.module.lm_head

    def force_token(module, args, logits):
        is_generating = logits.shape[:2] == (1, 1)
        return logits.index_fill(-1, torch.tensor(next(forced_ids)), 1e4) if is_generating else None

    with head.register_forward_hook(force_token):
        chat = [{"role": "user", "content": "cat"}]
        token_ids, positions = record_edited_positions(model, chat, over="reasoning", max_new_tokens=7)
    # This tokenizer puts a space before the closing tag, so the tag's token holds the reasoning's last character.
    assert model.tokenizer.decode([token_ids[position] for position in positions]) == "cat dog </think>"


@pytest.mark.parametrize("temperature", [0, 1])
def test_the_checkpoints_decoding_settings_are_not_inherited(model, temperature):
    options = {"doses": [0], "control": False, "temperature": temperature, "max_new_tokens": 12}
    expected = sp.steer(model, ["a cat"], "block0", STEERING_VECTOR, **options)
    config = model.body.module.generation_config
    config.update(do_sample=True, repetition_penalty=5.0, top_k=2, top_p=0.1, no_repeat_ngram_size=1, num_beams=2)
    actual = sp.steer(model, ["a cat"], "block0", STEERING_VECTOR, **options)
    assert actual.table.equals(expected.table) and model.body.module.generation_config is config
    assert actual.settings == {
        "max_new_tokens": 12,
        "temperature": temperature,
        "top_k": None,
        "top_p": 1,
        "repetition_penalty": 1,
        "seed": 0,
        "stop_token_ids": [],
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -0.5}, "temperature must be .* not -0.5"),
        ({"at": [[1, 9]]}, "at names position 9, but prompt 0 has 3 tokens"),
        ({"at": [[]]}, "at must give prompt 0 a token position"),
        ({"at": [1.5]}, "at must give prompt 0 a token position"),
        ({"doses": [float("nan")]}, "doses takes finite numbers"),
    ],
)
def test_errors_name_invalid_arguments(model, options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.steer(model, ["a cat"], "block0", STEERING_VECTOR, **options)


def test_a_readers_edit_leaves_a_correlated_variable_unchanged(model):
    random = np.random.default_rng(0)
    concept = random.integers(2, size=600)
    confound = concept ^ (random.random(600) < 0.2)
    acts = 0.2 * random.standard_normal((600, 32)) + 2 * np.c_[concept, confound] @ np.eye(2, 32)
    reader = sp.explain({"block0": acts}, {"concept": concept, "confound": confound}, concepts="concept")[0].reader
    layers, outputs, inputs = model.body.module.model.layers, [], []
    for options in ({}, {"to": 1}):
        with (
            layers[0].register_forward_hook(lambda *call: outputs.append(call[-1])),
            layers[1].register_forward_pre_hook(lambda _, args: inputs.append(args[0])),
        ):
            options |= {"doses": [1], "control": False, "perplexity": False, "max_new_tokens": 1}
            sp.steer(model, ["a big cat"], "block0", reader, **options)
        change = (inputs[-1] - outputs[-1])[0].norm(dim=0)
        # The difference of the class means moves the confound 0.6 times as far as the concept.
        assert change[1] < 0.1 * change[0]


def test_bypassed_edit_is_rejected():
    module = build_tiny_model("mixtral", "AutoModelForCausalLM", num_key_value_heads=2, num_local_experts=4)
    model = sp.load(module, tokenizer=make_tokenizer())
    with pytest.raises(sp.InputError, match="cannot reach the model's output"):
        generate_steered(model, "model.layers.0.mlp.gate", torch.arange(4.0))


def test_the_command_steers_a_role_and_writes_its_chats_as_json(tmp_path, tiny_folder, run):
    texts = list(dict.fromkeys(generate_texts(300)))
    acts = sp.capture(tiny_folder, texts, sites="block0", pool="mean")
    reader = sp.explain(acts, {"the": [text.startswith("the") for text in texts]})[0].reader
    reader.save(tmp_path / "r.safetensors")
    chat = [{"role": "system", "content": "a dog"}, {"role": "user", "content": "cat"}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    files = ("--reader", tmp_path / "r.safetensors", "--data", tmp_path / "chats.jsonl", "--out", tmp_path / "o.csv")
    command = ("steer", "--model", tiny_folder, *files, "--dose", 0, "--dose", 50, "--max-new-tokens", 5)
    assert run(*command, "--over", "user")[0] == 0
    actual = pd.read_csv(tmp_path / "o.csv")
    expected = sp.steer(tiny_folder, [chat], "block0", reader, at=[6], doses=[0, 50], max_new_tokens=5).table
    assert actual["perplexity"].tolist() == pytest.approx(expected["perplexity"].tolist())
    assert actual["perplexity"][0] != actual["perplexity"][1] and json.loads(actual["prompt"][0]) == chat
    generate = ("generate", "--model", tiny_folder, *files, "--temperature", 0, "--max-new-tokens", 5, "--json")
    stdout = run(*generate, "--over", "user", "--dose", 50)[1]
    assert json.loads(stdout)["responses"][0]["response"] == expected["text"][1] != expected["text"][0]
    assert "has no tool text" in run(*command, "--over", "tool")[2]


def test_one_command_removes_a_readers_direction_at_every_layer(tmp_path, tiny_folder, run):
    texts = list(dict.fromkeys(generate_texts(300)))
    acts = sp.capture(tiny_folder, texts, sites="block0", pool="mean")
    findings = sp.explain(acts, {"the": [text.startswith("the") for text in texts]})
    findings[0].reader.save(tmp_path / "r.safetensors")
    command = ("steer", "--model", tiny_folder, "--reader", tmp_path / "r.safetensors", "--prompt", "the cat", "--json")
    status, stdout, _ = run(*command, "--remove", "--apply", "block*", "--max-new-tokens", 5)
    expected = sp.steer(tiny_folder, ["the cat"], "block*", findings[0].reader.direction, remove=True, max_new_tokens=5)
    actual = [row["perplexity"] for row in json.loads(stdout)["generations"]]
    assert status == 0 and actual == pytest.approx(expected.table["perplexity"].tolist(), rel=1e-3)
    assert run(*command, "--erase", "--max-new-tokens", 1)[0] == 0 != run(*command, "--erase", "--remove")[0]
