"""Generated responses: their tokens, their seeds, resumption, labels, and their use as data."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import build_tiny_model, generate_texts, make_tokenizer

import shapeprobe as sp
from shapeprobe.data.examples import Examples
from shapeprobe.data.labels import choose_labels
from shapeprobe.data.responses import BOOKKEEPING_COLUMNS

PROMPTS = list(dict.fromkeys(generate_texts(12)))
VECTOR = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0))
SAMPLING = {"num_responses": 3, "max_new_tokens": 8}


@pytest.fixture(scope="module")
def model():
    tokenizer = make_tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %} assistant{% if blue %} blue{% endif %}{% endif %}"
    return sp.load(build_tiny_model("llama", "AutoModelForCausalLM"), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def responses(model):
    return sp.generate_responses(model, pd.DataFrame({"prompt": PROMPTS, "weight": 0.5}), **SAMPLING)


def get_replies(table):
    return [list(sp.parse_transcript(messages).generated_token_ids.reply) for messages in table["messages"]]


def generate_alone(model, prompt, **options):
    batch = model.tokenizer.apply_chat_template(
        sp.parse_transcript(prompt), add_generation_prompt=True, return_tensors="pt"
    )
    tokens = model.body.module.generate(**batch, max_new_tokens=8, **options)[0, batch["input_ids"].shape[1] :].tolist()
    return tokens[:-1] if tokens[-1] == 2 else tokens


@pytest.mark.parametrize("penalty", [1.0, 3.0])
def test_greedy_responses_match_generate(model, penalty):
    table = sp.generate_responses(model, PROMPTS, max_new_tokens=8, temperature=0, repetition_penalty=penalty)
    expected = [generate_alone(model, prompt, repetition_penalty=penalty) for prompt in PROMPTS]
    assert get_replies(table) == expected
    assert table["finish_reason"].tolist() == ["length" if len(tokens) == 8 else "stop" for tokens in expected]
    assert table["messages"][0][0] == {"role": "user", "content": PROMPTS[0]}
    assert json.loads(table["generation_settings"][0])["repetition_penalty"] == penalty


def test_responses_depend_on_the_seed_but_not_on_the_batch_or_the_other_prompts(model, responses):
    expected, state = get_replies(responses), torch.get_rng_state()
    assert set(responses["finish_reason"]) == {"stop", "length"} and len(set(map(tuple, expected[:3]))) == 3
    assert get_replies(sp.generate_responses(model, PROMPTS, batch_size=4, **SAMPLING)) == expected
    reordered = sp.generate_responses(model, PROMPTS[2::-1], max_new_tokens=8, batch_size=1)
    assert get_replies(reordered) == expected[6::-3]
    assert get_replies(sp.generate_responses(model, PROMPTS[:1], seed=1, **SAMPLING)) != expected[:3]
    copies = sp.generate_responses(model, PROMPTS[:1] * 2, max_new_tokens=8)
    assert (copies["prompt_id"].nunique(), copies["response"].nunique()) == (1, 2)
    assert torch.equal(state, torch.get_rng_state())


def test_responses_under_an_edit_match_generate_under_a_hook(model):
    table = sp.generate_responses(model, PROMPTS, max_new_tokens=8, temperature=0, edits={"block0": VECTOR}, dose=0.1)
    with model.body.module.model.layers[0].register_forward_hook(lambda *call: call[-1] + 0.1 * VECTOR):
        assert get_replies(table) == [generate_alone(model, prompt) for prompt in PROMPTS]
    assert get_replies(table)[0] != generate_alone(model, PROMPTS[0])
    assert json.loads(table["generation_settings"][0])["edits"]["sites"] == ["block0"]


def test_template_arguments_and_a_prefill_reach_the_prompt(model):
    chat = [{"role": "user", "content": "cat"}]
    prompts = [chat, [*chat, {"role": "assistant", "content": "a big"}]]
    table = sp.generate_responses(model, prompts, max_new_tokens=2, template_arguments={"blue": True})
    rendered = [model.tokenizer.decode(messages.generated_token_ids.prompt) for messages in table["messages"]]
    assert rendered == ["<s> user cat </s> assistant blue", "<s> user cat </s> assistant a big"]
    assert len(table["messages"][1]) == 2 and table["response"][1].startswith("a big")


def interrupt_run(model, path, monkeypatch, **options):
    """Run until the second batch is finished, and return the list that records the size of each later batch."""
    from shapeprobe.runtime.generation.decoding import BatchDecoder

    decode, sizes = BatchDecoder.decode, []

    def count_batch(decoder, requests):
        sizes.append(len(requests))
        if sizes == [4, 4, 4] and not interruptions:
            interruptions.append(True)
            raise KeyboardInterrupt
        return decode(decoder, requests)

    interruptions = []
    monkeypatch.setattr(BatchDecoder, "decode", count_batch)
    with pytest.raises(KeyboardInterrupt):
        sp.generate_responses(model, PROMPTS[:5], batch_size=4, out=path, **SAMPLING, **options)
    sizes.clear()
    return sizes


def test_an_interrupted_run_resumes_with_the_same_responses(model, responses, tmp_path, monkeypatch):
    path = tmp_path / "responses.jsonl"
    sizes = interrupt_run(model, path, monkeypatch)
    (journal,) = tmp_path.glob(".shapeprobe/*.journal")
    journal.write_text(journal.read_text() + '{"request": "cut sh')
    assert not path.exists()
    sp.generate_responses(model, PROMPTS[:5], out=path, **SAMPLING)
    assert sizes == [15 - 8] and not journal.exists()
    assert get_replies(sp.read_table(path)) == get_replies(responses)[:15]


@pytest.mark.parametrize("change", ["temperature", "edit", "hook"])
def test_a_run_with_other_settings_or_another_model_is_not_resumed(model, tmp_path, monkeypatch, change):
    options = {"edits": {"block0": VECTOR}, "at": "generated"}
    sizes = interrupt_run(model, tmp_path / "out.jsonl", monkeypatch, **options)
    options |= {"temperature": {"temperature": 0.9}, "edit": {"edits": {"block0": 1.001 * VECTOR}}, "hook": {}}[change]
    with model.body.module.model.norm.register_forward_hook(lambda *call: -call[-1] if change == "hook" else None):
        sp.generate_responses(model, PROMPTS[:5], out=tmp_path / "out.jsonl", **SAMPLING, **options)
    assert sizes == [15]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_capture_of_the_saved_table_reads_the_generated_tokens(model, responses, tmp_path, suffix):
    path = tmp_path / f"responses.{suffix}"
    sp.label_responses(responses.assign(note="=1\u2028é"), lambda texts: [len(text) % 2 for text in texts], out=path)
    chats = sp.read_table(path)["messages"]
    token_ids = [[*chat.generated_token_ids.prompt, *chat.generated_token_ids.reply] for chat in responses["messages"]]
    # Special tokens are not in the text, so these replies do not retokenise to themselves.
    assert any({0, 1, 3} & set(reply) for reply in get_replies(responses))
    actual, expected = (sp.capture(model, rows, sites="block1", pool="mean")["block1"] for rows in (chats, token_ids))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_model_without_a_chat_template_continues_the_text():
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    model = sp.load(build_tiny_model("gpt2", "AutoModelForCausalLM", eos_token_id=None), tokenizer=tokenizer)
    table = sp.generate_responses(model, ["the cat"], max_new_tokens=3, temperature=0)
    expected = model.body.module.generate(torch.tensor([[0, 4, 6]]), max_new_tokens=3)[0].tolist()
    assert get_replies(table) == [expected[3:]]
    acts = sp.capture(model, table["messages"], sites="block1", over="assistant", pool="tokens")["block1"]
    np.testing.assert_allclose(
        acts, sp.capture(model, [expected], sites="block1", pool="tokens")["block1"][3:], atol=1e-5
    )


@pytest.mark.parametrize("dropped", [[], ["weight", *BOOKKEEPING_COLUMNS]])
def test_responses_to_one_prompt_form_a_group_and_bookkeeping_is_not_probed(responses, dropped):
    table = pd.concat([responses] * 4).drop(columns=dropped).assign(label=lambda table: np.arange(len(table)) % 2)
    labels = choose_labels(Examples.read(table), text="messages")
    assert labels.concepts == ["label"] and not {*labels.columns, *labels.covariates} & {*BOOKKEEPING_COLUMNS}
    assert pd.factorize(labels.groups)[0].tolist() == np.arange(len(PROMPTS)).repeat(3).tolist() * 4


def test_labels_from_a_file_are_joined_by_response_id(responses, tmp_path):
    labels = responses[["response_id"]].assign(rude=[f"class {index}" for index in range(len(responses))])
    labels[:0:-1].to_csv(tmp_path / "labels.csv", index=False)
    actual = sp.label_responses(responses, tmp_path / "labels.csv", name="rude")["rude"]
    assert pd.isna(actual[0]) and actual[1:].tolist() == labels["rude"][1:].tolist()
    for table, message in (
        (labels.assign(response_id=labels.index), "another run"),
        (pd.concat([labels, labels.assign(rude="no")]), "two different values"),
        (labels[["rude"]], "no column 'response_id'"),
        (lambda text: "cat" in text, "must return a value for each"),
    ):
        with pytest.raises(sp.InputError, match=message):
            sp.label_responses(responses, table, name="rude")


def test_a_classifier_labels_each_response_with_its_predicted_class(responses):
    module = build_tiny_model("bert", "AutoModelForSequenceClassification", id2label={0: "calm", 1: "rude", 2: "odd"})
    tokenizer, texts = make_tokenizer(), [*generate_texts(11), ""]
    actual = sp.label_responses(responses[:12].assign(response=texts), sp.load(module, tokenizer=tokenizer))["label"]
    indices = [int(module(tokenizer(text, return_tensors="pt").input_ids).logits.argmax()) for text in texts[:-1]]
    assert actual[:-1].tolist() == [module.config.id2label[index] for index in indices] and pd.isna(actual[11])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be .* not -1"),
        ({"top_p": 0}, "top_p must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"num_responses": 1.5}, "num_responses must be an integer"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"max_new_tokens": 39}, "max_new_tokens=39 that exceeds the model's context length of 40"),
        ({"remove": True}, "edits is empty"),
        ({"out": "responses.xlsx"}, "out must be a .jsonl or a .csv file"),
    ],
)
def test_errors_name_invalid_arguments(model, options, message):
    with pytest.raises(sp.InputError, match=message):
        sp.generate_responses(model, ["cat"], **{"max_new_tokens": 2} | options)


def test_the_commands_generate_and_label_a_table_for_a_monitor(tiny_folder, tmp_path, run):
    prompts, generated, labelled = (tmp_path / name for name in ("prompts.csv", "out.jsonl", "labelled.jsonl"))
    pd.DataFrame({"prompt": generate_texts(60), "response": "mine"}).to_csv(prompts, index=False)
    command = ("generate", "--model", tiny_folder, "--data", prompts, "--text", "prompt", "--num-responses", 3)
    assert "is an input" in run(*command, "--out", prompts)[2]
    assert run(*command, "--max-new-tokens", 5, "--out", generated)[1].startswith("Wrote 180 responses")
    table = sp.read_table(generated)
    assert list(table) == ["input_response", "messages", *BOOKKEEPING_COLUMNS]
    table[["response_id"]].assign(label=table["response"].str.contains("a")).to_csv(tmp_path / "y.csv", index=False)
    assert run("label", generated, "--labels", tmp_path / "y.csv", "--out", labelled)[0] == 0
    monitor = sp.monitor(tiny_folder, labelled, "label", over="assistant", sites="block0", pooling="mean")
    scores = monitor.score(tiny_folder, table["messages"])
    assert scores["tokens"].tolist() == list(map(len, get_replies(table)))
