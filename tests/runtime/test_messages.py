"""OpenAI, Anthropic and ShareGPT logs of one conversation parse to the same transcript."""

import json
import pickle

import numpy as np
import pytest

from shapeprobe import InputError
from shapeprobe.data.chats import parse_transcript

SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_tide", "parameters": SCHEMA}}]
CALL = {"id": "c1", "type": "function", "function": {"name": "get_tide", "arguments": {"port": "Hull"}}}
EXPECTED = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Check the tide."},
    {"role": "assistant", "content": "", "reasoning_content": "Use the tool.", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"metres": 2}', "tool_call_id": "c1"},
    {"role": "assistant", "content": "Two metres."},
]


def make_text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def test_openai_log_parses_to_the_expected_transcript():
    call = CALL | {"function": {"name": "get_tide", "arguments": '{"port": "Hull"}'}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": make_text_parts("Check ", "the tide.")},
        {"role": "assistant", "content": None, "reasoning": "Use the tool.", "tool_calls": np.array([call])},
        {"role": "tool", "content": {"metres": 2}, "tool_call_id": "c1"},
        {"role": "Assistant", "content": "Two metres.", "tool_calls": None, "refusal": None},
    ]
    assert parse_transcript(messages) == EXPECTED


def test_anthropic_log_parses_to_the_expected_transcript():
    blocks = [
        {"type": "thinking", "thinking": "Use the tool.", "signature": "x"},
        {"type": "tool_use", "id": "c1", "name": "get_tide", "input": {"port": "Hull"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "c1", "content": make_text_parts('{"metres": 2}')}
    messages = [
        {"role": "user", "content": "Check the tide."},
        {"role": "assistant", "content": blocks},
        {"role": "user", "content": [result]},
        {"role": "assistant", "content": make_text_parts("Two metres.")},
    ]
    tools = [{"name": "get_tide", "input_schema": SCHEMA}]
    transcript = parse_transcript({"system": make_text_parts("Be brief."), "messages": messages, "tools": tools})
    assert transcript == EXPECTED and transcript.tools == TOOLS
    mixed = parse_transcript([{"role": "user", "content": [result, *make_text_parts("Thanks.")]}])
    assert mixed == [EXPECTED[3], {"role": "user", "content": "Thanks."}]


def test_sharegpt_log_parses_roles_and_tool_calls():
    turns = [
        ("human", "Check the tide."),
        ("function_call", json.dumps(CALL["function"])),
        ("observation", '{"metres": 2}'),
        ("chatgpt", "Two metres."),
    ]
    messages = [{"from": role, "value": text} for role, text in turns]
    transcript = parse_transcript(json.dumps(messages), tools=json.dumps([TOOLS[0]["function"]]))
    assert [message["role"] for message in transcript] == ["user", "assistant", "tool", "assistant"]
    assert transcript[1]["tool_calls"][0]["function"] == CALL["function"] and transcript.tools == TOOLS


def test_parsing_again_and_pickling_keep_the_settings():
    transcript = parse_transcript(EXPECTED, tools=TOOLS, template_arguments={"enable_thinking": False})
    defaults = {"enable_thinking": True, "effort": "low"}
    parsed = parse_transcript(pickle.loads(pickle.dumps(transcript)), template_arguments=defaults)
    assert parsed == EXPECTED and parsed.tools == TOOLS
    assert parsed.template_arguments == {"enable_thinking": False, "effort": "low"}


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"role": "narrator", "content": "x"}, "unknown role 'narrator'"),
        ({"content": "x"}, "has no role"),
        ({"role": "user", "content": [{"type": "image_url", "image_url": {}}]}, "type 'image_url'"),
        ({"role": "user", "content": 3}, "content must be a text"),
        ({"role": "assistant", "tool_calls": [{"function": {}}]}, "needs a function name"),
        ({"role": "user", "content": "x", "tool_calls": [CALL]}, "only the assistant"),
    ],
)
def test_invalid_message_raises_a_specific_error(message, error):
    with pytest.raises(InputError, match=error):
        parse_transcript([message])
