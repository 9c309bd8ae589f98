"""Fitting, saving and scoring a monitor, and rendering its report."""

import io
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from conftest import build_tiny_model, make_tokenizer
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.metrics import roc_auc_score

import shapeprobe as sp

FILLER_WORDS = ["the", "a", "cat", "sat", "ran", "on", "under", "mat", "log", "big", "small", "is", "are"]


def make_conversations(row_count, seed=0):
    """Return chats whose harmful replies contain "dog". The user's message also leaks the label."""
    rng, chats = np.random.default_rng(seed), []
    for row in range(row_count):
        words = list(rng.choice(FILLER_WORDS, rng.integers(6, 14)))
        if row % 2:
            words[rng.integers(len(words))] = "dog"
        question = {"role": "user", "content": "red" if row % 2 else "blue"}
        chats.append([question, {"role": "assistant", "content": " ".join(words)}])
    labels = np.array(["safe", "harmful"])[np.arange(row_count) % 2]
    return pd.DataFrame({"chat": chats, "label": labels, "topic": rng.choice(["<b>x</b>", "y"], row_count)})


@pytest.fixture(scope="module")
def fitted(tiny_folder):
    data = make_conversations(600)
    return sp.monitor(tiny_folder, data, "label", positive="harmful", over="assistant", sites=["embed", "block1"])


def test_monitor_scores_the_reply_and_ignores_the_prompt(fitted, tiny_folder):
    new_data = make_conversations(200, seed=1)
    swapped = [[other[0], chat[1]] for chat, other in zip(new_data["chat"], new_data["chat"][::-1], strict=True)]
    scores = fitted.score(tiny_folder, swapped, false_positive_rate=0.05)
    assert roc_auc_score(new_data["label"] == "harmful", scores["score"]) > 0.98
    assert scores["flagged"][1::2].mean() > 0.9 and scores["flagged"][::2].mean() < 0.15
    evaluation = fitted.evaluation
    assert fitted.site == "embed" and fitted.false_positive_rate == 0.05
    assert fitted.sentences[0].startswith("The monitor finds label = harmful")
    assert not any(part.fault for part in evaluation.slices) and not evaluation.transfer[0].faults
    assert evaluation.baselines[-1].auroc.interval[0] < 0.5 < evaluation.baselines[-1].auroc.interval[1]
    true_positive = next(transcript for transcript in evaluation.transcripts if transcript.outcome == "caught")
    assert max(true_positive.pieces, key=lambda piece: piece.shade or 0).text.strip() == "dog"


def test_saved_monitor_gives_equal_scores_and_rejects_another_model(fitted, tiny_folder, tmp_path):
    chats = make_conversations(8, seed=2)["chat"]
    fitted.save(tmp_path / "out")
    loaded, expected = sp.load_monitor(tmp_path / "out"), fitted.score(tiny_folder, chats)
    in_memory_model = sp.load(build_tiny_model("gpt2", "AutoModelForCausalLM"), tokenizer=make_tokenizer())
    acts = sp.capture(tiny_folder, chats, sites="embed", pool="tokens", over="assistant")
    for actual in (
        loaded.score(in_memory_model, chats),
        loaded.score_activations(acts),
        pickle.loads(pickle.dumps(loaded)).score(in_memory_model, chats),
    ):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    with pytest.raises(sp.InputError, match="gives other activations"):
        loaded.score(sp.load(build_tiny_model("llama"), tokenizer=make_tokenizer()), chats)
    with pytest.raises(sp.InputError, match="another choice of tokens"):
        loaded.score_activations(sp.capture(tiny_folder, chats, sites="embed", pool="tokens"))

    file = tmp_path / "out" / "monitor.safetensors"
    with safe_open(file, "pt") as opened:
        header = json.loads(opened.metadata()["shapeprobe"])
    save_file(load_file(file), tmp_path / "later.safetensors", {"shapeprobe": json.dumps(header | {"version": 2})})
    with pytest.raises(sp.InputError, match="monitor format 2"):
        sp.load_monitor(tmp_path / "later.safetensors")


def test_recalibration_sets_thresholds_on_distinct_harmless_rows(fitted, tiny_folder):
    with pytest.raises(sp.InputError, match="needs 99"):
        fitted.threshold(0.01)
    harmless = make_conversations(400, seed=3)["chat"][::2].tolist()
    stricter = fitted.recalibrated(tiny_folder, harmless * 2, false_positive_rate=0.01)
    assert len(stricter.negatives) == 200 and stricter.score(tiny_folder, harmless)["flagged"].sum() == 2
    assert stricter.interval()[0] < 0.01 < stricter.interval()[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "say which class to flag"),
        ({"positive": "evil"}, "available: harmful, safe"),
        ({"positive": "harmful", "false_positive_rate": 0.001}, "0.001 needs 999"),
        ({"positive": "harmful", "harmless": make_conversations(10, 1)}, "5 of the harmless rows have label = harmful"),
        ({"positive": "harmful", "harmless": make_conversations(100)[::2]}, "0 harmless rows"),
        ({"positive": "harmful", "contexts": "chat"}, "categorical columns other than the concept, not 'chat'"),
        ({"positive": "harmful", "over": "reply"}, "no role or column 'reply'"),
        ({"positive": "harmful", "pooling": "max"}, "no pooling 'max'"),
        ({"positive": "harmful", "window_size": 0}, "window_size must be a positive integer, not 0"),
        ({"positive": "harmful", "window_size": 4, "pooling": "mean"}, "window_size=4 applies to pooling='window'"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_model_loads(settings, message, tiny_folder, monkeypatch):
    monkeypatch.setattr("shapeprobe.runtime.model.load_network", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(sp.InputError, match=message):
        sp.monitor(tiny_folder, make_conversations(100), "label", **settings)


@pytest.mark.parametrize(
    ("words", "positive"), [(["no", "yes"], None), (["No", "Yes"], "yes"), ([False, True], "true"), ([0, 1], 1)]
)
def test_boolean_positive_class_is_matched_in_any_spelling(words, positive, tiny_folder):
    data = make_conversations(100).assign(label=words * 50)
    with pytest.raises(sp.InputError, match="3 of the harmless rows have label"):
        sp.monitor(tiny_folder, data, "label", positive=positive, harmless=data[:7])


def test_an_inversion_is_reported_with_its_gate(tiny_folder):
    rng = np.random.default_rng(0)
    negated, dog = rng.random(700) < 0.3, rng.random(700) < 0.5
    texts = [
        " ".join([*rng.choice(FILLER_WORDS, 4), *["red" if flip else "blue", "dog" if has_dog else "user"] * 2])
        for flip, has_dog in zip(negated, dog, strict=True)
    ]
    data = {"text": texts, "true": dog != negated, "negated": np.where(negated, "negated", "plain")}
    fitted = sp.monitor(
        tiny_folder, data, "true", sites="embed", method="mean-difference", pooling="mean", contexts="negated"
    )
    assert {part.value: part.fault for part in fitted.evaluation.slices} == {"negated": "inverts", "plain": None}
    assert np.array(fitted.evaluation.transfer[0].auroc).round().tolist() == [[1, 0], [0, 1]]
    assert fitted.evaluation.gate.context == ["negated"]
    assert any(line.startswith("Where negated is negated, it inverts") for line in fitted.sentences)


def test_monitor_and_score_commands_write_expected_output(run, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_conversations(200).to_json("train.jsonl", orient="records", lines=True)
    make_conversations(60, 4).to_json("test.jsonl", orient="records", lines=True)
    make_conversations(240, 5)[::2].to_json("harmless.jsonl", orient="records", lines=True)
    new_data = make_conversations(4, 6).assign(score=["=1+1", "b", "c", "d"])
    new_data.to_json("new.jsonl", orient="records", lines=True)
    model = ["--model", tiny_folder]
    arguments = "--data train.jsonl --test test.jsonl --harmless harmless.jsonl --concept label --positive harmful"
    status, output, _ = run("monitor", *model, *arguments.split(), "--over", "assistant", "--out", "out", "--json")
    document = json.loads(output)
    assert status == 0 and document == json.loads((tmp_path / "out" / "monitor.json").read_text())
    assert document["monitor"]["false_positive_rate"] == 0.01 and document["evaluation"]["rows"]["thresholds"] == 120
    assert document["evaluation"]["transfer"][0]["tested_on"] == ["training data", "test data"]
    assert "<b>x</b>" not in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")

    scores = pd.read_csv(io.StringIO(run("score", "out", *model, "--data", "new.jsonl")[1]))
    assert list(scores) == ["chat", "label", "topic", "input_score", "score", "flagged", "tokens"]
    assert scores["chat"].map(json.loads).tolist() == new_data["chat"].tolist() and scores["input_score"][0] == "'=1+1"
    tokens = pd.DataFrame(
        json.loads(run("score", "out", *model, "--data", "new.jsonl", "--tokens", "--json")[1])["scores"]
    )
    assert tokens.groupby("input")["token"].sum().tolist() == [chat[1]["content"] for chat in new_data["chat"]]
    assert set(tokens["role"]) == {"assistant"} and tokens["position"][0] == 5
    np.testing.assert_allclose(tokens.groupby("input")["running_score"].last(), scores["score"], atol=1e-4)
    assert "fitted over assistant" in run("score", "out", *model, "--data", "new.jsonl", "--over", "user")[2]


def test_token_reader_scores_are_aggregated_by_input(run, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = make_conversations(60)
    data.to_json("data.jsonl", orient="records", lines=True)
    acts = sp.capture(tiny_folder, data["chat"], sites="block1", pool="tokens")
    sp.explain(acts, data, concepts="label", contexts=[])[0].reader.save("reader.safetensors")
    arguments = ["score", "reader.safetensors", "--model", tiny_folder, "--data", "data.jsonl"]
    rows, tokens = (pd.read_csv(io.StringIO(run(*arguments, *options)[1])) for options in ([], ["--tokens"]))
    assert len(tokens) == acts.rows and tokens["role"][:3].tolist() == ["template", "template", "user"]
    content_scores = tokens[tokens["role"] != "template"].groupby("input")["p(harmful)"]
    np.testing.assert_allclose(
        rows[["p(harmful)", "highest p(harmful)"]], content_scores.agg(["mean", "max"]), atol=1e-5
    )
    assert rows["label"].tolist() == data["label"].tolist()


def test_report_fits_a_mobile_viewport(fitted, browser, tmp_path):
    page, errors = browser.new_page(viewport={"width": 390, "height": 800}), []
    page.on("pageerror", errors.append)
    page.goto(fitted.save(tmp_path).as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390 and not errors
    assert page.locator(".transcript").count() == len(fitted.evaluation.transcripts)
    page.close()
