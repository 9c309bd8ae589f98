import pytest
import torch
from conftest import build_tiny_model

import shapeprobe as sp

QUESTION = [{"role": "user", "content": "A or B?"}]
TURNS = "{% for m in messages %}{{ m.role }}:SEPARATOR{{ m.content }}\n{% endfor %}"


@pytest.fixture(scope="module")
def model():
    from transformers import AutoTokenizer

    module = build_tiny_model("gpt2", "AutoModelForCausalLM", vocab_size=50257)
    return sp.load(module, tokenizer=AutoTokenizer.from_pretrained("distilbert/distilgpt2"))


def assert_answer_logits(model, prompt, answer_prefix):
    logits = sp.intervene(model, [prompt], {})[0]
    first, second = (logits[model.tokenizer.encode(answer_prefix + letter)] for letter in "AB")
    torch.testing.assert_close(sp.intervene(model, [prompt], {}, output={0: "A", 1: "B"})[0], second - first)


@pytest.mark.parametrize(
    ("prompt", "separator"),
    [("My choice is (", ""), ("Answer:\n", ""), ('He said "', ""), ("x=", ""), ("Answer:", " "), ('Is it "so"', " ")],
)
def test_answer_tokenization_depends_on_prompt_ending(model, prompt, separator):
    assert_answer_logits(model, prompt, separator)


@pytest.mark.parametrize(
    ("separator", "generation_prompt", "answer_prefix"),
    [("\n", "assistant:\n", ""), (" ", "assistant:", " "), ("", "assistant:", "")],
)
def test_chat_answer_tokenization_follows_template(model, separator, generation_prompt, answer_prefix):
    model.tokenizer.chat_template = (
        TURNS.replace("SEPARATOR", separator) + "{% if add_generation_prompt %}" + generation_prompt + "{% endif %}"
    )
    assert_answer_logits(model, QUESTION, answer_prefix)


def test_punctuation_answer_has_no_leading_space(model):
    logits, encode = sp.intervene(model, ["He left"], {})[0], model.tokenizer.encode
    actual = sp.intervene(model, ["He left"], {}, output={0: ".", 1: "by"})[0]
    torch.testing.assert_close(actual, logits[encode(" by")] - logits[encode(".")])
