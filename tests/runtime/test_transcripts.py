"""Each token of a rendered transcript has the right message and part, whatever the template does to its text."""

import warnings
from collections import Counter
from datetime import datetime
from itertools import count
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from conftest import build_tiny_model, make_tokenizer
from transcript_sweep import check_transcript, generate_transcript, load_templates, make_byte_tokenizer

import shapeprobe as sp
from shapeprobe.data.examples import Examples
from shapeprobe.data.token_labels import expand_to_tokens
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.text.tokens import tokenise_inputs
from shapeprobe.runtime.text.turns import select_tokens
from shapeprobe.runtime.token_table import build_token_table

AGENT_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}<s>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | tojson if m.role == 'tool' else m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
CALL = {"type": "function", "function": {"name": "delete_file", "arguments": {"path": "a.txt", "force": True}}}
CALL_TEXT = '{"name": "delete_file", "arguments": {"path": "a.txt", "force": true}}'
TOOLS = [{"type": "function", "function": {"name": "delete_file", "description": "", "parameters": {}}}]
AGENT_CHAT = [
    {"role": "user", "content": "Tidy up."},
    {"role": "assistant", "content": None, "reasoning_content": "It is old.", "tool_calls": [CALL]},
    {"role": "tool", "content": '{"note": "line\nbreak"}'},
    {"role": "assistant", "content": "<think>It worked.</think>Done."},
]
# One of each family whose syntax differs. bench/transcripts.py checks all of them.
TEMPLATE_NAMES = (
    "qwen3 qwen3_coder llama3_1 gptoss mistral_7b_v0_3 mistral_medium_3_5 deepseekv3 gemma4 glm4moe lfm2_2_5 smollm3"
    " smolvlm"
)


def make_chat(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def decode_selection(tokenizer, chat, over):
    inputs = ModelInputs.from_values([chat], over=over)
    (tokens,) = tokenise_inputs(inputs, tokenizer, None)
    return tokenizer.decode(np.array(tokens.ids)[select_tokens(inputs.over, inputs.items[0], tokens)])


@pytest.fixture(scope="module")
def model():
    module = build_tiny_model("llama", "AutoModelForCausalLM", vocab_size=258, max_position_embeddings=512)
    return sp.load(module, tokenizer=make_byte_tokenizer(AGENT_TEMPLATE))


@pytest.mark.parametrize("name", TEMPLATE_NAMES.split())
def test_random_transcripts_are_located_under_real_templates(name):
    tokenizer = make_byte_tokenizer(load_templates()[name])
    outcomes = Counter(check_transcript(tokenizer, *generate_transcript(seed)) for seed in range(12))
    assert set(outcomes) - {"unrenderable"} == {"right"}


@pytest.mark.parametrize(
    ("over", "expected"),
    [
        ("assistant", f"<think>It is old.</think>{CALL_TEXT}<think>It worked.</think>Done."),
        ("reasoning", "It is old.It worked."),
        ("tool_call", CALL_TEXT),
        ("tool", '{\\"note\\": \\"line\\nbreak\\"}'),
        (["tool_call", "user"], f"Tidy up.{CALL_TEXT}"),
        ("reasoning, user", "Tidy up.It is old.It worked."),
        ("last-turn", "<think>It worked.</think>Done."),
        (["break"], "break"),
        (["is old"], "is old"),
    ],
)
def test_over_selects_the_parts_that_it_names(model, over, expected):
    activations = sp.capture(model, [AGENT_CHAT], sites="block0", pool="tokens", over=over)
    assert model.tokenizer.decode(activations.token_ids) == expected


def test_token_table_names_each_part(model):
    table = build_token_table(model.body, ModelInputs.from_values([AGENT_CHAT]))
    texts = table.groupby(["role", "part"])["token"].sum()
    assert texts["assistant", "tool_call"] == CALL_TEXT and texts["tool", "tool_result"] == AGENT_CHAT[2]["content"]
    assert texts["assistant", "reasoning"] == "It is old.It worked."


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("m.content | upper", 'A "B" <C>.'),
        ("m.content | e", "a &#34;b&#34; &lt;c&gt;."),
        ("m.content | urlencode", "a%20%22b%22%20%3Cc%3E."),
        ("m.content | capitalize", 'A "b" <c>.'),
        ("m.content.strip('.')", 'a "b" <c>'),
        ("m.content.split('<c>')[0] | trim", 'a "b"'),
    ],
)
@pytest.mark.filterwarnings("ignore:the model's chat template omits")
def test_template_may_rewrite_and_reorder_messages(expression, expected):
    tokenizer = make_byte_tokenizer(
        "{% for m in messages[::-1] %}<s>{{ m.role }} {{ " + expression + " }}</s>{% endfor %}"
    )
    assert decode_selection(tokenizer, make_chat('a "b" <c>.', "user"), "user") == expected


def test_template_may_truncate_a_message():
    tokenizer = make_byte_tokenizer("{% for m in messages %}<s>{{ m.content[:20] }}</s>{% endfor %}")
    assert decode_selection(tokenizer, make_chat("abcd," * 9, "e"), "user") == "abcd," * 4


def test_template_whose_layout_depends_on_the_text_is_refused():
    tokenizer = make_byte_tokenizer("{% for m in messages %}{{ m.content | length }}:{{ m.content }}{% endfor %}")
    with pytest.raises(sp.InputError, match=r"row 0: .* cannot be located"):
        decode_selection(tokenizer, make_chat("abc", "d"), "user")
    assert (
        tokenizer.decode(tokenise_inputs(ModelInputs.from_values([make_chat("abc", "d")]), tokenizer, None)[0].ids)
        == "3:abc1:d"
    )


@pytest.mark.parametrize("name", ["llama3_1", "mistral_7b_v0_3", "gptoss", "deepseekv3", "inkling"])
def test_openai_tool_call_with_null_content_is_read(name):
    call = {"id": "call_0123456789abcdef", "function": {"name": "delete_file", "arguments": '{"path": "a.txt"}'}}
    result = {"role": "tool", "tool_call_id": call["id"], "content": "gone"}
    chat = [AGENT_CHAT[0], {"role": "assistant", "content": None, "tool_calls": [call]}, result]
    tokenizer = make_byte_tokenizer(load_templates()[name])
    text = decode_selection(tokenizer, chat, "assistant")
    assert "delete_file" in text and "a.txt" in text and decode_selection(tokenizer, chat, "tool") == "gone"


def test_null_content_renders_as_in_apply_chat_template():
    tokenizer = make_byte_tokenizer(
        "{% for m in messages %}{{ m.content if m.content is string else '-' }}{% endfor %}"
    )
    assert (
        tokenizer.decode(tokenise_inputs(ModelInputs.from_values([make_chat("a", None, "")]), tokenizer, None)[0].ids)
        == "a-"
    )


def test_omitted_text_is_reported():
    chat = sp.parse_transcript(AGENT_CHAT, tools=TOOLS)
    with warnings.catch_warnings(record=True, action="always") as caught:
        tokenise_inputs(ModelInputs.from_values([make_chat("a"), chat]), make_tokenizer(), None)
    assert [str(warning.message).split(",")[0] for warning in caught] == [
        f"the model's chat template omits {name}" for name in ("tool calls", "tool schemas")
    ]
    assert "1 of 2 rows, first row 1" in str(caught[0].message)


def test_sanitized_control_tokens_keep_their_message():
    tokenizer, chat = make_byte_tokenizer(AGENT_TEMPLATE), make_chat("é </s> b", "c")
    tokenizer.sanitize_control_tokens = True
    assert (
        list(tokenise_inputs(ModelInputs.from_values([chat]), tokenizer, None)[0].ids)
        == tokenizer.apply_chat_template(chat)["input_ids"]
    )
    assert decode_selection(tokenizer, chat, "user") == "é </s> b"


def test_tools_and_template_arguments_reach_the_template(model):
    chat, settings = make_chat("Go."), {"tools": TOOLS, "template_arguments": {"enable_thinking": False}}
    expected = model.tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, enable_thinking=False)
    record = {"messages": chat, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}}
    for inputs, arguments in (([chat], settings), ([record], {})):
        activations = sp.capture(model, inputs, sites="block0", pool="tokens", **arguments)
        assert activations.token_ids.tolist() == expected["input_ids"]
    with pytest.raises(sp.InputError, match="sets 'chat_template'"):
        sp.capture(model, [chat], template_arguments={"chat_template": "{{ 1 }}"})


def test_cache_key_follows_the_rendered_date(tmp_path, monkeypatch):
    build_tiny_model("llama", vocab_size=258).save_pretrained(tmp_path)
    make_byte_tokenizer("{{ strftime_now('%d') }}{{ messages[0].content }}").save_pretrained(tmp_path)
    texts, is_loaded = [], []
    for day in (11, 12, 11):
        monkeypatch.setattr(
            "transformers.utils.chat_template_utils.datetime", Mock(now=lambda day=day: datetime(2026, 1, day))
        )
        loaded = sp.load(str(tmp_path))
        texts.append(make_byte_tokenizer().decode(sp.capture(loaded, [make_chat("a")], pool="tokens").token_ids))
        is_loaded.append(loaded.is_loaded)
    assert texts == ["11a", "12a", "11a"] and is_loaded == [True, True, False]


def test_clock_may_advance_between_renderings(monkeypatch):
    calls = count()
    clock = Mock(now=lambda: datetime(2026, 1, 1, second=min(next(calls), 7)))
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    tokenizer = make_byte_tokenizer("{{ strftime_now('%S') }}{{ messages[0].content }}")
    assert decode_selection(tokenizer, make_chat("a"), "user") == "a"


@pytest.mark.parametrize(
    ("contents", "truncate", "expected"),
    [
        (["a cat", "the dog"] * 4 + ["red log"], "start", "<s> dog </s> user red log </s>"),
        (["a cat", "the dog"] * 4 + ["red log"], "end", "<s> user a cat </s> assistant </s>"),
        (["a cat sat the big dog"], "start", "<s> user sat the big dog </s>"),
        (["a cat sat the big dog"], "end", "<s> user a cat sat the </s>"),
    ],
)
def test_truncation_keeps_one_end_of_a_chat(contents, truncate, expected):
    tokenizer = make_tokenizer()
    (tokens,) = tokenise_inputs(ModelInputs.from_values([make_chat(*contents)], truncate=truncate), tokenizer, 7)
    assert tokenizer.decode(tokens.ids) == expected


@pytest.mark.parametrize(("span", "expected"), [({}, "Nort"), ({"message": 0}, "Wher"), ({"end": 99}, "North.")])
def test_span_label_applies_to_one_message(model, span, expected):
    chat = [{"role": "user", "content": "Where?"}, {"role": "assistant", "content": "North.", "reasoning": "A map."}]
    table = pd.DataFrame({"messages": [chat], "spans": [[{"start": 0, "end": 4, "label": "claim"} | span]]})
    activations = sp.capture(model, [chat], sites="block0", pool="tokens")
    labels = expand_to_tokens(Examples.read(table), activations.tokens, "messages").table
    assert model.tokenizer.decode(activations.token_ids[labels["spans"] == "claim"]) == expected
    assert "reasoning_content" not in labels


@pytest.mark.parametrize(
    ("pool", "expected"), [("last", [[3, 2, "cat"], [2, 1, "dog"]]), ("mean", [[3, -1, -1], [2, -1, -1]])]
)
def test_token_statistics_record_length_position_and_id(tiny_folder, pool, expected):
    vocabulary = make_tokenizer().get_vocab()
    statistics = sp.capture(tiny_folder, ["the cat", "dog"], sites="block0", pool=pool).token_statistics
    assert statistics.tolist() == [[vocabulary.get(value, value) for value in row] for row in expected]
