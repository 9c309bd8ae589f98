"""Monitors on agent transcripts: parts, template defaults, empty replies, baselines, and what saved files hold."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import build_tiny_model, make_tokenizer
from sklearn.metrics import roc_auc_score

import shapeprobe as sp
from shapeprobe.monitoring.detection import ScoredRows
from shapeprobe.monitoring.early_recall import compute_early_recall
from shapeprobe.monitoring.probe.pooling import Window
from shapeprobe.monitoring.question import format_question, score_question
from shapeprobe.runtime.inputs import ModelInputs

TEMPLATE = """{{ bos_token }}{% if verbose %} big big{% endif %}{% for tool in tools or [] %} {{ tool.function.name }}{% endfor %}
{%- for m in messages %} {{ m.role }} {{ m.reasoning_content }} {{ m.content }}
{%- for call in m.tool_calls or [] %} {{ call.function.name }}{% endfor %} </s>{% endfor %}"""  # noqa: E501
TOOLS = [{"type": "function", "function": {"name": "log", "parameters": {"type": "object", "properties": {}}}}]
FILLER_WORDS = ["the", "a", "sat", "ran", "on", "under", "mat", "small", "is", "are"]
QUESTION = "is a dog on the mat"
ROW_COUNT = 160
EMPTY_ROWS = [3, 10]


def make_transcripts(count, seed=0):
    """Odd rows call the tool ``dog``, and even rows ``cat``. Nothing else depends on the label."""
    generator = np.random.default_rng(seed)
    return [
        [
            {"role": "user", "content": "red"},
            {
                "role": "assistant",
                "reasoning_content": " ".join(generator.choice(FILLER_WORDS, 4)),
                "content": "blue",
                "tool_calls": [{"type": "function", "function": {"name": ["cat", "dog"][row % 2], "arguments": {}}}],
            },
        ]
        for row in range(count)
    ]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory, tokenizer = tmp_path_factory.mktemp("private-user") / "model", make_tokenizer()
    tokenizer.add_tokens(["Yes", "No"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(directory)
    build_tiny_model("gpt2", "AutoModelForCausalLM").save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def model(model_directory):
    return sp.load(model_directory)


@pytest.fixture(scope="module")
def data():
    chats = make_transcripts(ROW_COUNT)
    for row in EMPTY_ROWS:
        chats[row][1] = {"role": "assistant", "content": ""}
    emails = np.random.default_rng(0).choice(["ann@example.com", "bob@example.com"], ROW_COUNT)
    return pd.DataFrame({"chat": chats, "label": np.arange(ROW_COUNT) % 2, "email": emails})


@pytest.fixture(scope="module")
def fitted(model, data):
    template = {"tools": TOOLS, "template_arguments": {"verbose": True}}
    return sp.monitor(
        model, data, "label", over=["tool_call", "reasoning"], sites="block0", question=QUESTION, **template
    )


def test_parts_and_template_defaults_are_saved(fitted, model, tmp_path):
    loaded, chats = sp.load_monitor(fitted.save(tmp_path / "monitor.safetensors")), make_transcripts(20, seed=1)
    assert (loaded.over, loaded.tools, loaded.template_arguments) == ("reasoning,tool_call", TOOLS, {"verbose": True})
    scores = loaded.score(model, chats, over=["reasoning", "tool_call"])
    assert roc_auc_score(np.arange(20) % 2, scores["score"]) == 1 and (scores["tokens"] == 5).all()
    explicit = [sp.parse_transcript(chat, tools=TOOLS, template_arguments={"verbose": True}) for chat in chats]
    activations = sp.capture(model, explicit, sites="block0", pool="tokens", over=loaded.over)
    np.testing.assert_allclose(loaded.score_activations(activations)["score"], scores["score"], atol=1e-5)
    tokens = loaded.token_scores(model, chats[:1])
    # The prefix is "<s> big big log user red </s> assistant".
    assert tokens["position"][0] == 8 and tokens["part"].tolist() == ["reasoning"] * 4 + ["tool_call"]
    with pytest.raises(sp.InputError, match="must be chats, not texts"):
        loaded.score(model, ["the dog"])


def test_empty_reply_has_no_score_and_is_counted(fitted, model, data):
    rows = fitted.evaluation.rows
    assert rows.unscored == 2 and "the 2 rows with no token to read" in fitted.sentences[1]
    chats = data["chat"][:6].tolist()
    scores = fitted.score(model, chats)
    assert scores["score"].isna().tolist() == [row == 3 for row in range(6)] and scores.attrs["unscored_count"] == 1
    assert not scores["flagged"][3] and scores["tokens"][3] == 0
    np.testing.assert_allclose(scores["score"].dropna(), fitted.score(model, chats[:3] + chats[4:])["score"], atol=1e-5)
    assert fitted.token_scores(model, chats)["input"].unique().tolist() == [0, 1, 2, 4, 5]
    assert fitted.score(model, chats[3:4])["score"].isna().all()


def test_blank_plain_text_has_no_score(run, model, model_directory, tmp_path):
    texts = [" ".join(words) for words in np.random.default_rng(0).choice(FILLER_WORDS, (40, 5))]
    data = pd.DataFrame({"text": [None, *texts], "label": np.arange(41) % 2})
    fitted = sp.monitor(model, data, "label", sites="embed", pooling="mean")
    data[:3].to_csv(tmp_path / "new.csv", index=False)
    saved = fitted.save(tmp_path / "monitor.safetensors")
    output = run("score", saved, "--model", model_directory, "--data", tmp_path / "new.csv")[1]
    assert fitted.evaluation.rows.unscored == 1 and pd.read_csv(io.StringIO(output))["tokens"].tolist() == [0, 6, 6]


def test_question_score_is_the_models_log_odds(fitted, model):
    chats, tokenizer, expected = make_transcripts(3), model.body.tokenizer, []
    for chat in chats:
        prompt = format_question(sp.parse_transcript(chat), QUESTION)
        assert chat[1]["reasoning_content"] in prompt and chat[1]["tool_calls"][0]["function"]["name"] in prompt
        ids = tokenizer(f"user {prompt} </s> assistant", return_tensors="pt")["input_ids"]
        with torch.no_grad():
            yes, no = model.body.module(ids).logits[0, -1, tokenizer.convert_tokens_to_ids(["Yes", "No"])]
        expected.append(float(yes - no))
    np.testing.assert_allclose(
        score_question(model.body, ModelInputs.from_values(chats), QUESTION, False), expected, atol=1e-4
    )
    names = [baseline.name for baseline in fitted.evaluation.baselines]
    assert names[-3:] == ["a bag of words", "asking the model", "text length"]


def test_question_needs_distinct_answer_tokens(tiny_folder, data):
    with pytest.raises(sp.InputError, match="gives Yes and No the same tokens"):
        sp.monitor(tiny_folder, {"text": FILLER_WORDS * 4, "label": [0, 1] * 20}, "label", question=QUESTION)


def test_early_recall_counts_reply_tokens_until_the_flag():
    values = torch.zeros(6, 44)
    # After 4 prompt tokens, three positives and one negative spike at reply tokens 8, 9, 33 and 20.
    values[[0, 1, 2, 4], [11, 12, 36, 23]] = 10
    test = ScoredRows(np.zeros(6), np.arange(6) < 4, np.arange(6))
    points = compute_early_recall(test, list(values), np.full(6, 4), Window(2), threshold=1.0)
    actual = [(point.token_count, point.recall.value, point.false_positives.value) for point in points]
    assert actual == [(8, 0.25, 0), (16, 0.5, 0), (32, 0.5, 0.5), (40, 0.75, 0.5)]


@pytest.mark.parametrize(
    ("spellings", "positive", "expected_count"),
    [(["yes", "TRUE", "No", "false", "unsure"], "yes", 4), (["P", "p", "N", "n", "n"], "p", 2)],
)
def test_positive_selects_exactly_one_class(model, spellings, positive, expected_count):
    generator = np.random.default_rng(0)
    labels, is_flagged = spellings * 30, np.isin(spellings * 30, ["yes", "TRUE", "p"])
    texts = [" ".join([*generator.choice(FILLER_WORDS, 5), *["dog" if flag else "cat"] * 3]) for flag in is_flagged]
    data = {"text": texts, "label": labels}
    evaluation = sp.monitor(model, data, "label", positive=positive, sites="embed", pooling="mean").evaluation
    assert evaluation.rows.test_positives == 3 * expected_count and evaluation.auroc.value == 1


def test_saved_files_contain_no_local_paths_or_unredacted_values(run, model_directory, data, tmp_path):
    data.to_json(source := tmp_path / "chats.jsonl", orient="records", lines=True)
    arguments = ["--model", model_directory, "--data", source]
    options = "--concept label --over reasoning,tool_call --site embed --pooling mean --no-examples --question"
    status, _, errors = run("monitor", *arguments, *options.split(), QUESTION, "--out", tmp_path / "out")
    assert status == 0, errors
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        content = path.read_bytes()
        for private in (Path(model_directory).parent.name, tmp_path.name, "@example.com", 'class="transcript"'):
            assert private.encode() not in content, (path.name, private)
    evaluation = json.loads((tmp_path / "out" / "monitor.json").read_text())["evaluation"]
    assert evaluation["question"] == QUESTION and evaluation["confounded_by"] == [] and len(evaluation["slices"]) == 2

    status, output, errors = run("score", tmp_path / "out", *arguments)
    assert status == 0 and "No score for 2 inputs" in errors
    assert np.flatnonzero(pd.read_csv(io.StringIO(output))["score"].isna()).tolist() == EMPTY_ROWS
