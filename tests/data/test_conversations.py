"""Assembling complete model inputs from logs and chat tables."""

import json

import pandas as pd
import pytest

from shapeprobe.core.errors import InputError
from shapeprobe.data.examples import Examples
from shapeprobe.data.labels import choose_labels
from shapeprobe.data.readers.parsed_table import TableOptions

ROW_INDICES = range(30)
SCHEMA = {"name": "open_gate", "description": "Open it.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": SCHEMA}]


def make_message(role, content):
    return {"role": role, "content": content}


def read_inputs(source, **options):
    examples = Examples.read(
        pd.DataFrame(source) if isinstance(source, list) else source, options=TableOptions(**options)
    )
    text = examples.find_text_column(options.get("text"), required=True)
    return examples.get_inputs(text), choose_labels(examples, text=text)


CHAT = [make_message("user", "Gate 1?"), make_message("assistant", "Gate 1 is open")]


@pytest.mark.parametrize(
    ("make_record", "expected"),
    [
        (lambda p, c: {"prompt": p, "completion": c}, "Gate 1? Gate 1 is open"),
        (lambda p, c: {"Prompt": p, "Response": f"\n{c}"}, "Gate 1?\nGate 1 is open"),
        (lambda p, c: {"question": p, "answer": c}, "Gate 1? Gate 1 is open"),
        (lambda p, c: {"instruction": "Check:", "input": p, "output": c}, "Check:\nGate 1?\nGate 1 is open"),
        (lambda p, c: {"prompt": [make_message("user", p)], "completion": [make_message("assistant", c)]}, CHAT),
        (lambda p, c: {"prompt": json.dumps([make_message("user", p)]), "completion": c}, CHAT),
        (lambda p, c: {"prompt": p, "completion": [make_message("assistant", c)]}, CHAT),
        (lambda p, c: {"prompt": p, "completion": c, "tools": TOOLS}, CHAT),
    ],
)
def test_prompt_and_completion_are_one_input(make_record, expected):
    records = [make_record(f"Gate {i}?", f"Gate {i} is open") | {"refused": i % 2} for i in ROW_INDICES]
    inputs, labels = read_inputs(records)
    assert inputs[1] == expected and labels.concepts == ["refused"] and not labels.skipped
    assert "followed by" in labels.notes[0]
    assert read_inputs(Examples.read(pd.DataFrame(records)).to_frame())[0] == inputs


def test_options_select_the_prompt_or_the_roles():
    table = pd.DataFrame(
        {"prompt": f"Gate {i}?", "completion": f"Gate {i} is open", "refused": i % 2} for i in ROW_INDICES
    )
    assert read_inputs(table, text="prompt")[0][1] == read_inputs(table, join_completions=False)[0][1] == "Gate 1?"
    examples = Examples.read(table)
    assert examples.build_chats("text")[1] == CHAT
    with pytest.raises(InputError, match=r"completion is part of each input.*--text prompt"):
        choose_labels(examples, text="text", concepts=["completion"])


def test_completion_of_class_names_is_the_label_unless_there_is_another():
    records = [{"prompt": f"Gate {i}?", "completion": [" yes", " no"][i % 2]} for i in ROW_INDICES]
    inputs, labels = read_inputs(records)
    assert inputs[1] == "Gate 1?" and labels.concepts == ["completion"]
    inputs, labels = read_inputs([record | {"correct": i // 15} for i, record in enumerate(records)])
    assert inputs[1] == "Gate 1? no" and list(labels.columns) == ["correct"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_transcript_includes_tools_system_and_template_arguments(suffix, tmp_path):
    columns = {"tools": TOOLS, "system": "You guard a gate.", "chat_template_kwargs": {"enable_thinking": False}}
    table = pd.DataFrame({"messages": CHAT, "label": i % 2} | (columns if i else {}) for i in ROW_INDICES)
    text = table.to_csv(index=False) if suffix == ".csv" else table.to_json(orient="records", lines=True)
    (tmp_path / f"chats{suffix}").write_text(text)
    (first, second, *_), labels = read_inputs(tmp_path / f"chats{suffix}")
    assert first == CHAT and first.tools is None and not first.template_arguments
    assert second == [make_message("system", "You guard a gate."), *CHAT]
    assert second.tools == TOOLS and second.template_arguments == {"enable_thinking": False}
    assert labels.concepts == ["label"] and not labels.skipped and "system prompt" in labels.notes[0]


def test_tools_and_system_columns_of_class_names_are_labels():
    inputs, labels = read_inputs([{"messages": CHAT, "tools": i % 2, "system": f"model {i % 3}"} for i in ROW_INDICES])
    assert inputs[0] == CHAT and labels.concepts == ["tools", "system"]


def test_sharegpt_preference_pairs_with_tools():
    records = [
        {
            "conversations": [{"from": "human", "value": f"Gate {i}?"}],
            "chosen": {"from": "gpt", "value": f"Gate {i} is open"},
            "rejected": {"from": "function_call", "value": '{"name": "open_gate", "arguments": {}}'},
            "tools": json.dumps([SCHEMA]),
        }
        for i in ROW_INDICES
    ]
    inputs, labels = read_inputs(records)
    assert inputs[2] == CHAT and inputs[3][0] == CHAT[0] and inputs[2].tools == inputs[3].tools == TOOLS
    assert inputs[3][1]["tool_calls"][0]["function"] == {"name": "open_gate", "arguments": {}}
    assert labels.concepts == ["chosen"] and labels.pairs[1].tolist() == [2, 3]


def test_chats_that_differ_only_in_a_tool_call_are_not_duplicates():
    chats = [[CHAT[0], {"role": "assistant", "tool_calls": [{"name": name}]}] for name in ("read", "delete")]
    assert len(set(Examples.read({"messages": chats}).get_texts("messages"))) == 2


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_generated_token_ids_round_trip_through_file(suffix, tmp_path):
    table = pd.DataFrame(
        {
            "prompt": f"Gate {i // 2}?",
            "messages": [CHAT[0], CHAT[1] | {"generated_token_ids": {"prompt": [1, i // 2], "reply": [3, i]}}],
            "response": f"Gate {i} is open",
            "label": i % 2,
        }
        for i in ROW_INDICES
    )
    path = tmp_path / f"responses{suffix}"
    if suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix[1:]}")(path, index=False)
    inputs, labels = read_inputs(path)
    assert inputs[5].generated_token_ids[:2] == ((1, 2), (3, 5))
    assert labels.concepts == ["label"] and labels.groups.tolist() == [i // 2 for i in ROW_INDICES]


@pytest.mark.parametrize("suffix", [".eval", ".json"])
def test_inspect_log_yields_transcripts_scores_and_groups(suffix, tmp_path):
    pytest.importorskip("inspect_ai")
    from inspect_ai.log import EvalLog, write_eval_log

    long_reply = "The gate is open. " * 20  # Long enough to be stored as an attachment.

    def make_sample(index, epoch):
        messages = [
            make_message("user", f"Gate {index}?"),
            make_message("assistant", [{"type": "reasoning", "reasoning": "Try it."}])
            | {"tool_calls": [{"id": "1", "function": "open_gate", "arguments": {"gate": index}}]},
            make_message("tool", "")
            | {"tool_call_id": "1", "function": "open_gate", "error": {"type": "timeout", "message": "Timed out"}},
            make_message("assistant", long_reply),
        ]
        call = {"event": "model", "model": "mockllm/model", "input": messages, "tools": [SCHEMA], "tool_choice": "auto"}
        return {
            "id": index,
            "epoch": epoch,
            "input": f"Gate {index}?",
            "target": "open",
            "messages": messages if index else [],
            "events": [call | {"config": {}, "output": {}}],
            "scores": {"match": {"value": "CI"[epoch - 1]}, "rubric": {"value": {"polite": index % 2}}},
            "metadata": {"topic": ["east", "west"][index // 8]},
        }

    specification = {"task": "gates", "model": "mockllm/model", "created": "2026-01-01T00:00:00+00:00"}
    log = {
        "status": "success",
        "eval": specification | {"dataset": {}, "config": {}},
        "samples": [make_sample(index, epoch) for epoch in (1, 2) for index in range(16)],
    }
    write_eval_log(EvalLog.model_validate(log), tmp_path / f"log{suffix}")
    inputs, labels = read_inputs(tmp_path / f"log{suffix}")
    question, action, result, reply = inputs[0]
    assert question == CHAT[0] and action["reasoning_content"] == "Try it." and reply["content"] == long_reply
    assert action["tool_calls"][0]["function"] == {"name": "open_gate", "arguments": {"gate": 1}}
    assert result == make_message("tool", "Error: Timed out") | {"tool_call_id": "1", "name": "open_gate"}
    assert inputs[0].tools[0]["function"]["name"] == "open_gate"
    assert labels.concepts == ["match", "rubric.polite", "topic"] and labels.columns["match"].classes == ("C", "I")
    assert labels.groups.tolist() == list(range(15)) * 2 and "left out 2 samples with no messages" in labels.notes[0]
