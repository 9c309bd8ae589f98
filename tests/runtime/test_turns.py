"""``over`` restricts capture and edits to the tokens of the selected role or span."""

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import build_tiny_model, generate_texts, make_tokenizer

import shapeprobe as sp

# <s> user the cat </s> assistant a dog sat </s> user red </s> assistant big log </s>
CHAT = [
    {"role": "user", "content": "the cat"},
    {"role": "assistant", "content": "a dog sat"},
    {"role": "user", "content": "red"},
    {"role": "assistant", "content": "big log"},
]


@pytest.fixture(scope="module")
def model():
    return sp.load(build_tiny_model("llama", "AutoModelForCausalLM"), tokenizer=make_tokenizer())


@pytest.mark.parametrize(
    ("over", "positions"),
    [
        ("assistant", [6, 7, 8, 14, 15]),
        ("user", [2, 3, 11]),
        ("last-turn", [14, 15]),
        (["dog sat"], [7, 8]),
        (["4:7"], [15]),
        ([[(0, 3), {"message": 0, "start": 4, "end": 7}]], [3, 14]),
    ],
)
def test_pooling_uses_only_the_selected_tokens(model, over, positions):
    all_tokens = sp.capture(model, [CHAT], sites="block1", pool="tokens")
    expected = all_tokens["block1"][positions]
    for pool, rows in ((None, expected.mean(0, keepdims=True)), ("last", expected[-1:]), ("tokens", expected)):
        acts = sp.capture(model, [CHAT], sites="block1", pool=pool, over=over)
        np.testing.assert_allclose(acts["block1"], rows, atol=1e-5)
    np.testing.assert_array_equal(acts.tokens, all_tokens.tokens[positions])


def test_batched_pooling_matches_per_token_capture_for_each_role(tiny_folder):
    pairs = zip(generate_texts(40), generate_texts(40, seed=1), strict=True)
    chats = [
        [{"role": "user", "content": question}, {"role": "assistant", "content": reply}] for question, reply in pairs
    ]
    all_tokens = sp.capture(tiny_folder, chats, sites="block1", pool="tokens")
    for part, role in enumerate(("user", "assistant")):
        is_role = all_tokens.tokens[:, 4] == part
        expected = pd.DataFrame(all_tokens["block1"][is_role]).groupby(all_tokens.tokens[is_role, 0]).mean()
        np.testing.assert_allclose(
            sp.capture(tiny_folder, chats, sites="block1", over=role)["block1"], expected, atol=1e-4
        )


@pytest.mark.parametrize("pool", ["mean", "tokens"])
def test_edit_changes_only_the_selected_tokens(model, pool):
    vector, module = torch.linspace(-1, 1, 32), model.body.module
    ids = model.tokenizer.apply_chat_template(CHAT, return_tensors="pt")["input_ids"]
    mask = torch.zeros(ids.shape[1], 1).index_fill(0, torch.tensor([2, 3, 11]), 1)
    with module.model.layers[0].register_forward_hook(lambda _, args, out: out + mask * vector), torch.no_grad():
        expected = module(ids).logits[:, -1]
    edited = sp.intervene(model, [CHAT], {"block0": vector[None]}, pool=pool, over="user")
    torch.testing.assert_close(edited, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("inputs", "settings", "message"),
    [
        ([CHAT, CHAT[:1]], {"over": "assistant"}, "row 1 has no assistant text"),
        (["the cat"], {"over": "assistant"}, "row 0 has no assistant text; its roles are: user"),
        ([CHAT], {"over": "asistant"}, "assistant"),
        ([CHAT], {"over": ["mat"]}, "does not contain 'mat'"),
        ([CHAT], {"over": [None]}, "must give a phrase"),
        ([CHAT], {"over": "user", "at": 0}, "give one of them"),
        ([[4, 5]], {"over": "user"}, "not of ids"),
    ],
)
def test_empty_token_selection_is_rejected(model, inputs, settings, message):
    with pytest.raises(sp.InputError, match=message):
        sp.capture(model, inputs, sites="block1", **settings)


def test_the_command_takes_a_column_of_spans(run, tiny_folder, tmp_path):
    pd.DataFrame({"text": ["the cat sat", "a big dog"], "where": ["4:11", "big"]}).to_csv(
        tmp_path / "a.csv", index=False
    )
    arguments = ["--data", tmp_path / "a.csv", "--pool", "tokens", "--over", "where", "--out", tmp_path / "a.npz"]
    assert run("capture", "--model", tiny_folder, *arguments)[0] == 0
    assert sp.Activations.open(tmp_path / "a.npz").tokens[:, :2].tolist() == [[0, 2], [0, 3], [1, 2]]
