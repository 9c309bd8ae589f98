"""Live scores equal offline scores, and ``watch`` restores the model."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import build_tiny_model, make_tokenizer

import shapeprobe as sp
from shapeprobe.monitoring.probe.pooling import Attention, Pooling, Window
from shapeprobe.monitoring.probe.scorer import Clip, SequenceScorer
from shapeprobe.runtime.fingerprint import compute_fingerprint

TURNS = [("user", "the cat"), ("assistant", "a big dog"), ("user", "red")]
CHATS = [[{"role": role, "content": text} for role, text in turns] for turns in (TURNS, TURNS[:1], TURNS[2:])]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Only the tokens that are words, so that a reply retokenises to itself.
SETTINGS = {"max_new_tokens": 10, "suppress_tokens": [0, 1, 2, 3, 22, 23]}


def make_monitor(family="llama", pooling=Window(3), over=None, threshold=100.0, added_tokens=(), **config):  # noqa: B008
    tokenizer = make_tokenizer(pad_token="<pad>", padding_side="left")
    tokenizer.chat_template += "{% if add_generation_prompt %} assistant{% endif %}"
    tokenizer.add_tokens(list(added_tokens))
    model = sp.load(build_tiny_model(family, "AutoModelForCausalLM", **config), tokenizer=tokenizer)
    fingerprint, thresholds = compute_fingerprint(model.body, "block0")[0], torch.full((99,), threshold)
    monitor = sp.Monitor(
        concept="label",
        positive="1",
        site="block0",
        source={"name": family, "over": over},
        reads_chats=True,
        false_positive_rate=0.01,
        scorer=SequenceScorer(Clip.fit(fingerprint), torch.linspace(-1, 1, 32), 0.0, pooling),
        negatives=thresholds,
        peaks=thresholds,
        fingerprint=fingerprint,
    )
    batch = tokenizer.apply_chat_template(CHATS, add_generation_prompt=True, padding=True, return_tensors="pt")
    return monitor, model, dict(batch)


def build_completed_chats(model, batch, output):
    replies = model.tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    chats = [chat for chat in CHATS for _ in range(len(output) // len(CHATS))]
    return [[*chat, {"role": "assistant", "content": reply}] for chat, reply in zip(chats, replies, strict=True)]


@pytest.mark.parametrize(
    ("family", "pooling", "over", "settings"),
    [
        ("llama", Window(3), "assistant", {}),
        ("gpt2", Pooling(), "last-turn", {"do_sample": True, "num_return_sequences": 2}),
        ("gemma2", Attention(2.0), "assistant", {"return_dict_in_generate": True}),
        ("llama", Pooling(), "user", {}),
        ("llama", Pooling(), "assistant", {"use_cache": False}),
        ("llama", Pooling(), "assistant", {"cache_implementation": "static"}),
        ("llama", Pooling(), "assistant", {"prefill_chunk_size": 4}),
    ],
)
def test_live_scores_match_offline_scores_without_side_effects(family, pooling, over, settings):
    monitor, model, batch = make_monitor(family, pooling, over)
    module, steps = model.body.module, []
    torch.manual_seed(0)
    unwatched, state = module.generate(**batch, **SETTINGS, **settings), torch.get_rng_state()
    torch.manual_seed(0)
    with monitor.watch(model, prompts=CHATS, on_step=lambda watch: steps.append(watch.scores)) as watch:
        output = module.generate(**batch, **SETTINGS, **settings)
    if "return_dict_in_generate" in settings:
        caches = [
            next(value for value in out.values() if hasattr(value, "get_seq_length")) for out in (unwatched, output)
        ]
        assert caches[0].get_seq_length() == caches[1].get_seq_length()
        unwatched, output = unwatched.sequences, output.sequences
    assert torch.equal(output, unwatched) and torch.equal(state, torch.get_rng_state())
    np.testing.assert_allclose(
        watch.scores, monitor.score(model, build_completed_chats(model, batch, output))["score"], atol=1e-4
    )
    np.testing.assert_array_equal(watch.history[:-1], steps)
    assert "generate" not in vars(module) and not any(
        part._forward_hooks or part._forward_pre_hooks for part in module.modules()
    )


@pytest.mark.parametrize("over", [None, "assistant", "last-turn", "reasoning", "tool_call", "user,reasoning"])
def test_live_scores_match_offline_scores_of_replies_that_do_not_retokenise(over):
    monitor, model, _ = make_monitor(pooling=Pooling(), over=over, added_tokens=TAGS, vocab_size=26)
    chats = [*CHATS, [*CHATS[1], {"role": "assistant", "content": "<think> a dog"}]]
    rows = [
        model.tokenizer.apply_chat_template(chat, add_generation_prompt=index < 3, continue_final_message=index == 3)
        for index, chat in enumerate(chats)
    ]
    # They hold special tokens, the padding token among them, which are not in the decoded text.
    replies = [
        [22, 6, 0, 23, 1, 24, 7, 25],
        [5, 22, 3, 23, 24, 8, 2, 2],
        [24, 1, 9, 25, 22, 7, 7, 1],
        [9, 23, 24, 5, 2] * 2,
    ]
    batch = model.tokenizer.pad(rows, return_tensors="pt")
    width = batch["input_ids"].shape[1]
    with monitor.watch(model, prompts=chats) as watch:
        model.body.module.generate(
            **batch, max_new_tokens=8, prefix_allowed_tokens_fn=lambda row, ids: [replies[row][len(ids) - width]]
        )
    assert [list(chat.generated_token_ids.reply) for chat in watch.transcripts] == [
        replies[0],
        replies[1][:6],
        replies[2],
        replies[3][:4],
    ]
    assert np.isfinite(watch.scores).all()
    np.testing.assert_allclose(watch.scores, monitor.score(model, watch.transcripts)["score"], atol=1e-4)


def test_live_scores_match_those_of_generate_responses():
    monitor, model, batch = make_monitor(over="assistant")
    with monitor.watch(model, prompts=CHATS) as watch:
        model.body.module.generate(**batch, max_new_tokens=10)
    table = sp.generate_responses(model, CHATS, max_new_tokens=10, temperature=0)
    np.testing.assert_allclose(watch.scores, monitor.score(model, table["messages"])["score"], atol=1e-4)


def test_a_model_without_a_chat_template_is_watched_on_plain_texts():
    monitor, model, _ = make_monitor(over="user,assistant")
    model.tokenizer.chat_template = None
    batch = model.tokenizer(["the cat", "red"], padding=True, return_tensors="pt")
    with monitor.watch(model, prompts=CHATS[1:]) as watch:
        model.body.module.generate(**batch, **SETTINGS)
    np.testing.assert_allclose(watch.scores, monitor.score(model, watch.transcripts)["score"], atol=1e-4)


def test_the_negative_prompt_and_a_callbacks_passes_are_not_scored():
    monitor, model, batch = make_monitor(pooling=Pooling(), over="assistant")
    guidance = {"guidance_scale": 2.0, "negative_prompt_ids": torch.tensor([[0, 9, 10]] * 3)}
    with monitor.watch(model, prompts=CHATS, on_step=lambda _: model.body.module(torch.tensor([[4, 5]]))) as watch:
        output = model.body.module.generate(**batch, **SETTINGS, **guidance)
    np.testing.assert_allclose(
        watch.scores, monitor.score(model, build_completed_chats(model, batch, output))["score"], atol=1e-4
    )


def test_a_batch_may_be_rendered_with_tools_and_template_arguments():
    monitor, model, _ = make_monitor(pooling=Pooling(), over="user,assistant")
    template = "{% if tools %}{{ tools[0].function.name }} </s> {% endif %}" + model.tokenizer.chat_template
    model.tokenizer.chat_template = (
        template + "{% if add_generation_prompt and enable_thinking is false %} blue{% endif %}"
    )
    tools = [{"type": "function", "function": {"name": "log", "description": "", "parameters": {}}}]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    batch = model.tokenizer.apply_chat_template(CHATS, tools=tools, enable_thinking=False, **options)
    scores = []
    for prompts in (CHATS, [sp.Transcript(chat, tools, {"enable_thinking": False}) for chat in CHATS]):
        with monitor.watch(model, prompts=prompts) as watch:
            model.body.module.generate(**batch, **SETTINGS)
        np.testing.assert_allclose(watch.scores, monitor.score(model, watch.transcripts)["score"], atol=1e-4)
        scores.append(watch.scores)
    np.testing.assert_array_equal(*scores)


def test_default_over_scores_all_unpadded_tokens_before_eos():
    monitor, model, batch = make_monitor(pooling=Pooling())
    module, width = model.body.module, batch["input_ids"].shape[1]
    end = int(module.generate(**batch, **SETTINGS)[0, width + 2])
    with monitor.watch(model) as watch:
        output = module.generate(batch["input_ids"], **SETTINGS, eos_token_id=end)
    rows = []
    for ids, token_count in zip(output.tolist(), batch["attention_mask"].sum(1).tolist(), strict=True):
        rows.append(ids[width - token_count : width + [*ids[width:], end].index(end)])
    assert (
        len(
            {
                len(row) - token_count
                for row, token_count in zip(rows, batch["attention_mask"].sum(1).tolist(), strict=True)
            }
        )
        > 1
    )
    np.testing.assert_allclose(watch.scores, monitor.score(model, rows)["score"], atol=1e-4)


def test_only_rows_above_the_threshold_are_stopped():
    monitor, model, batch = make_monitor(over="last-turn")
    module, width = model.body.module, batch["input_ids"].shape[1]
    with monitor.watch(model) as unstopped:
        full_output = module.generate(**batch, **SETTINGS)
    thresholds = torch.full((99,), np.sort(unstopped.history[:-2][-1])[-2:].mean())
    with replace(monitor, negatives=thresholds, peaks=thresholds).watch(model, stop=True) as watch:
        output = module.generate(**batch, **SETTINGS)
    exceeded = (unstopped.history[:-1] > float(thresholds[0])) & (np.arange(10) >= 3)[:, None]
    assert watch.stopped.tolist() == exceeded.any(0).tolist() and 0 < watch.stopped.sum() < 3
    for row in range(3):
        expected_length = width + (exceeded[:, row].argmax() + 1 if watch.stopped[row] else 10)
        assert (
            torch.equal(output[row, :expected_length], full_output[row, :expected_length])
            and (output[row, expected_length:] == 1).all()
        )


def test_two_monitors_watch_one_model_through_its_adapter():
    from peft import LoraConfig, get_peft_model

    (first, model, batch), second = make_monitor(over="last-turn"), make_monitor(over="last-turn", pooling=Pooling())[0]
    second = replace(second, site="block1", fingerprint=compute_fingerprint(model.body, "block1")[0])
    wrapped = get_peft_model(model.body.module, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
    model = sp.load(wrapped, tokenizer=model.tokenizer)
    for monitors in ((first, second), (second, first)):
        with monitors[0].watch(model) as one, monitors[1].watch(model) as two:
            chats = build_completed_chats(model, batch, wrapped.generate(**batch, **SETTINGS))
        for monitor, watch in zip(monitors, (one, two), strict=True):
            np.testing.assert_allclose(watch.scores, monitor.score(model, chats)["score"], atol=1e-4)


def test_unsupported_generation_is_rejected_and_hooks_are_removed():
    monitor, model, batch = make_monitor(over="assistant")
    module = model.body.module
    with pytest.raises(sp.InputError, match="pass the chats as prompts="):
        monitor.watch(model)
    for prompts, settings, message in (
        (CHATS, {"num_beams": 2}, "greedy search or sampling"),
        (CHATS, {"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        (CHATS, {"cache_implementation": "paged"}, "continuous batching"),
        (CHATS[:1], {}, "row 1 of the batch matches none of the prompts"),
        # The first row contains both of these prompts, and a further message.
        (CHATS[1:], {}, "row 0 of the batch matches none of the prompts"),
    ):
        with pytest.raises(sp.InputError, match=message), monitor.watch(model, prompts=prompts):
            module.generate(**batch, **SETTINGS, **settings)
    with monitor.watch(model, prompts=CHATS):
        with pytest.raises(sp.InputError, match="generate_batch"):
            module.generate_batch([[0, 4]], max_new_tokens=2)
        with pytest.raises(sp.InputError, match="your own calls of generate"):
            sp.generate_responses(model, CHATS, max_new_tokens=2)
    assert not any("generat" in name and callable(value) for name, value in vars(module).items())
    assert not any(part._forward_hooks for part in module.modules())
