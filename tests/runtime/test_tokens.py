"""The model gets the tokens that its own tokenizer and template would give it."""

import pytest
import torch
from conftest import build_tiny_model, generate_texts, make_tokenizer
from torch import nn

import shapeprobe as sp
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.text.tokens import tokenise_inputs

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS = list(zip(generate_texts(30), generate_texts(30, seed=1), strict=True))


def make_chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def format_tokens(inputs, tokenizer, **settings):
    return " ".join(
        tokenizer.convert_ids_to_tokens(
            tokenise_inputs(ModelInputs.from_values(inputs, **settings), tokenizer, None)[0].ids
        )
    )


@pytest.fixture(scope="module")
def bert():
    from transformers import AutoTokenizer

    return sp.load(build_tiny_model("bert", vocab_size=30522), tokenizer=AutoTokenizer.from_pretrained(MINILM))


def test_a_pair_keeps_its_separator_and_segments(bert):
    with torch.no_grad():
        unbatched = [bert.body.module(**bert.tokenizer(*pair, return_tensors="pt")).last_hidden_state for pair in PAIRS]
    encoded = bert.tokenizer(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")
    ragged = dict(bert.tokenizer(*map(list, zip(*PAIRS, strict=True)))) | {"text": PAIRS, "label": [0] * 30}
    for inputs in (PAIRS, encoded, ragged):
        actual = sp.capture(bert, inputs, sites="block1").tensor("block1")
        torch.testing.assert_close(actual, torch.cat([states.mean(1) for states in unbatched]), atol=1e-5, rtol=1e-4)


def test_longer_text_of_a_pair_is_truncated_first(bert):
    (tokens,) = tokenise_inputs(ModelInputs.from_values([("a b c d e f", "x y")], truncate="end"), bert.tokenizer, 8)
    expected = bert.tokenizer("a b c d e f", "x y", truncation="longest_first", max_length=8)
    assert [list(tokens.ids), list(tokens.keywords["token_type_ids"])] == [expected.input_ids, expected.token_type_ids]
    assert tokens.spans[:, 2].tolist() == [-1, 0, 0, 0, -1, 1, 1, -1]


def test_a_sentence_transformer_reads_a_pair_as_encode_does():
    model = sp.load(MINILM)
    actual = sp.capture(model, PAIRS[:3], sites="output", cache=False).tensor("output")
    torch.testing.assert_close(
        actual, model.body.module.encode(PAIRS[:3], convert_to_tensor=True), atol=1e-5, rtol=1e-4
    )


def test_a_rendered_chat_gets_one_bos():
    tokenizer = make_tokenizer()
    rendered = tokenizer.apply_chat_template(make_chat("a cat"), tokenize=False)
    assert (
        format_tokens([rendered], tokenizer)
        == format_tokens([rendered], tokenizer, pool="tokens")
        == "<s> user a cat </s>"
    )


def test_a_chat_that_awaits_the_assistant_gets_the_generation_prompt():
    tokenizer = make_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %} assistant{% endif %}"
    assert format_tokens([make_chat("a cat")], tokenizer) == "<s> user a cat </s> assistant"
    assert format_tokens([make_chat("a cat", "sat")], tokenizer) == "<s> user a cat </s> assistant sat </s>"
    model = build_tiny_model("llama", "AutoModelForCausalLM")
    with torch.no_grad():
        expected = model(**tokenizer("user a cat </s> assistant", return_tensors="pt")).logits[:, -1]
    torch.testing.assert_close(sp.intervene(sp.load(model, tokenizer=tokenizer), [make_chat("a cat")], {}), expected)


def test_a_template_may_drop_the_reasoning_of_earlier_turns():
    tokenizer, turns = make_tokenizer(), make_chat("a cat", "<think>a dog</think>the log", "a dog")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} {{ m.content.split('</think>')[-1] }} {% endfor %}"
    assert format_tokens([turns], tokenizer) == "user a cat assistant the log user a dog"
    spans = tokenise_inputs(ModelInputs.from_values([turns], pool="tokens"), tokenizer, None)[0].spans
    assert spans[:, 2].tolist() == [-1, 0, 0, -1, 1, 1, -1, 2, 2]
    assert [turns[1]["content"][start:end] for start, end, _ in spans[4:6]] == ["the", "log"]


def test_a_mapping_of_tensors_is_passed_by_keyword():
    model, first, second = nn.Bilinear(4, 3, 2), torch.randn(9, 4), torch.randn(9, 3)
    inputs = {"input2": second.numpy(), "input1": first}
    torch.testing.assert_close(sp.capture(model, inputs).tensor("output"), model(first, second).detach())
    assert (
        ModelInputs.from_values(inputs).compute_digest()
        != ModelInputs.from_values(inputs | {"input1": -first}).compute_digest()
    )
    with pytest.raises(sp.InputError, match="input2 has 9, input1 has 5"):
        sp.capture(model, inputs | {"input1": first[:5]})


def test_embeddings_are_pooled_by_their_mask():
    model, x, mask = build_tiny_model("bert"), torch.randn(2, 5, 32), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    acts = sp.capture(model, {"inputs_embeds": x, "attention_mask": mask}, sites="block1")
    with torch.no_grad():
        expected = model(inputs_embeds=x[1:, :2]).last_hidden_state.mean(1)
    torch.testing.assert_close(acts.tensor("block1")[1:], expected, atol=1e-5, rtol=1e-4)


def test_extra_tensors_are_passed_with_token_ids():
    class ScaledEmbedding(nn.Embedding):
        def forward(self, scale, input_ids):
            return super().forward(input_ids) * scale[:, None]

    model, scale = ScaledEmbedding(5, 2), torch.randn(3, 1)
    acts = sp.capture(model, {"input_ids": [[1, 2]] * 3, "scale": scale}, sites="output")
    torch.testing.assert_close(acts.tensor("output"), model.weight[1:3].mean(0).detach() * scale)
