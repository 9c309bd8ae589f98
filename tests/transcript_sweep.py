"""Seeded random transcripts, and a check of their tokens against ``apply_chat_template`` and their own text."""

import json
import random
import re
import warnings
from copy import deepcopy
from importlib.metadata import distribution
from pathlib import Path

import numpy as np

import shapeprobe as sp
from shapeprobe.data.message_parts import MessagePart
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.text.tokens import tokenise_inputs

FRAGMENTS = (
    *("the", "user", "assistant", "tool", "42", "8", "naïve", "日本語", "🦉", "\ue000", "a < b & c"),
    *('"quoted"', "it's", "back\\slash", "line\nbreak", "\n\n", "tab\t", '{"key": [1, null]}', "%s {{ x }}"),
)
TAGS = re.compile(
    r"\s*(?:</?think>|\[/?THINK\]|</?tool_call>|<\|tool_call(?:_start\||_end\|)?>|<tool_call\|>|<\|channel>thought"
    r"|<channel\|>|<\|channel\|>analysis<\|message\|>|<\|end\|>)\s*"
)
SCALARS = (7, -2.5, True, None, [1, 2], {}, "", {"depth": 3})


def load_templates():
    """Return the source of each chat template that the installed TRL package ships, by name."""
    directory = Path(distribution("trl").locate_file("trl/chat_templates"))
    return {path.stem: path.read_text(encoding="utf-8") for path in sorted(directory.glob("*.jinja"))}


def make_byte_tokenizer(template=None):
    """Return a tokenizer with one token for each byte, so that token boundaries cannot hide an error."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)


def generate_transcript(seed, turn_count=None):
    """Return messages and tool schemas. Every text that is not empty contains an id such as ``zq12z``."""
    rng, ids = random.Random(seed), iter(range(10**6))

    def generate_text(empty_rate=0.08):
        if rng.random() < empty_rate:
            return ""
        words = [*rng.choices(FRAGMENTS, k=rng.randrange(6)), f"zq{next(ids)}z"]
        rng.shuffle(words)
        return rng.choice(("", "", " ", "\n")) + " ".join(words) + rng.choice(("", "", " ", "\n"))

    def generate_call():
        keys = rng.sample(["path", "path2", "Query", "count"], rng.randrange(4))
        arguments = {key: generate_text(0) if rng.random() < 0.6 else rng.choice(SCALARS) for key in keys}
        function = {"name": rng.choice(("read_file", "delete_file")), "arguments": arguments}
        return {"id": f"id{next(ids):07d}", "type": "function", "function": function}

    def generate_reply(has_calls):
        message = {"role": "assistant", "content": generate_text(0.6 if has_calls else 0.08)}
        if has_reasoning and rng.random() < 0.7:
            if rng.random() < 0.3:
                message["content"] = f"<think>{generate_text(0)}</think>{message['content']}"
            else:
                message["reasoning_content"] = generate_text(0)
        return (
            message | {"tool_calls": [generate_call() for _ in range(rng.choice((1, 1, 2)))]} if has_calls else message
        )

    has_tools, has_reasoning = rng.random() < 0.6, rng.random() < 0.5
    messages = [{"role": "system", "content": generate_text()}] if rng.random() < 0.4 else []
    exchange = []
    for _ in range(turn_count or rng.randint(1, 3)):
        if not exchange or rng.random() > 0.25:
            exchange = [{"role": "user", "content": generate_text()}]
            if has_tools and rng.random() < 0.7:
                exchange.append(generate_reply(True))
                for call in exchange[1]["tool_calls"]:
                    result = {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"]}
                    exchange.append(result | {"content": generate_text()})
            exchange.append(generate_reply(False))
        messages += deepcopy(exchange)
    schema = {"type": "object", "properties": {"path": {"type": "string", "description": "A path."}}, "required": []}
    tools = [
        {"type": "function", "function": {"name": name, "description": "Acts on a file.", "parameters": schema}}
        for name in ("read_file", "delete_file")
    ]
    return messages[: len(messages) - rng.choice((0, 0, 1))], tools if has_tools else None


def render_reference(tokenizer, messages, tools):
    """Return the ids of ``apply_chat_template`` for the first message format that it renders, or ``None``."""
    serialized = deepcopy(messages)
    for call in (call for message in serialized for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    try:
        reads_strings = "zq" in tokenizer.apply_chat_template([{"role": "user", "content": "zq"}], tokenize=False)
    except Exception:
        reads_strings = False
    for variant in (messages, serialized) if reads_strings else (as_parts,):
        try:
            awaits_reply = messages[-1]["role"] != "assistant"
            return tokenizer.apply_chat_template(variant, tools, add_generation_prompt=awaits_reply, return_dict=False)
        except Exception:
            continue
    return None


def check_transcript(tokenizer, messages, tools):
    """Return ``unrenderable``, ``refused``, ``right``, or a description of what is wrong, under a byte tokenizer."""
    if (expected_ids := render_reference(tokenizer, messages, tools)) is None:
        return "unrenderable"
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            (tokens,) = tokenise_inputs(
                ModelInputs.from_values([{"messages": messages, "tools": tools}], "tokens"), tokenizer, None
            )
    except sp.InputError:
        return "refused"
    if list(tokens.ids) != expected_ids:
        return "the token ids differ"
    ids = np.array(tokens.ids)
    if leaked := _find_ids(tokenizer.decode(ids[tokens.parts == MessagePart.TEMPLATE])):
        return f"{leaked} is among the template's tokens"
    for index, message in enumerate(messages):
        for part, expected in _list_parts(message).items():
            part_ids = ids[(tokens.spans[:, 2] == index) & (tokens.parts == part)]
            if len(part_ids) and not _matches_part(tokenizer.decode(part_ids), part, expected):
                return f"{part.name} of message {index} is {tokenizer.decode(part_ids)!r}, not {expected!r}"
    # Equal messages have equal ids, so only their order shows that each has its own tokens.
    order = tokens.spans[:, 2][np.isin(tokens.spans[:, 2], [i for i, m in enumerate(messages) if m["role"] == "user"])]
    return "right" if (np.diff(order) >= 0).all() else "the user's messages are out of order"


def _find_ids(text):
    return set(re.findall(r"zq\d+z", text))


def _list_parts(message):
    reasoning, _, content = message["content"].removeprefix("<think>").rpartition("</think>")
    parts = dict.fromkeys((MessagePart.CONTENT, MessagePart.TOOL_RESULT), "")
    parts[MessagePart.TOOL_RESULT if message["role"] == "tool" else MessagePart.CONTENT] = content
    parts[MessagePart.REASONING] = message.get("reasoning_content", reasoning)
    return parts | {MessagePart.TOOL_CALL: [call["function"] for call in message.get("tool_calls", ())]}


def _list_spellings(text):
    """Return ``text`` under each escaping that the templates apply."""
    python_escaped = text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n")
    escaped = [json.dumps(text, ensure_ascii=flag)[1:-1] for flag in (False, True)]
    return [text, python_escaped, repr(text)[1:-1], repr('"' + text)[2:-1], *escaped]


def _matches_part(decoded, part, expected):
    if part == MessagePart.TOOL_CALL:
        # A template may render only the first of several calls.
        return any(_matches_calls(decoded, calls) for calls in (expected, expected[:1])) and bool(expected)
    # The tags around reasoning and tool calls count as content.
    return (TAGS.sub("", decoded) if part == MessagePart.CONTENT else decoded) in _list_spellings(expected.strip())


def _matches_calls(decoded, calls):
    if _find_ids(decoded) != _find_ids(json.dumps(calls)):
        return False
    for call in calls:
        expected = [[call["name"]], *([key] for key in call["arguments"])]
        for value in call["arguments"].values():
            if isinstance(value, str):
                expected.append(_list_spellings(value.strip()))
            elif isinstance(value, list | dict):
                expected += [[digit] for digit in re.findall(r"\d", str(value))]
            elif value is not None:
                expected.append([json.dumps(value), str(value)])
        if not all(any(spelling in decoded for spelling in spellings) for spellings in expected):
            return False
    return True
