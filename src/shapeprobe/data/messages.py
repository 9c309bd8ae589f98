"""Conversion of OpenAI, Anthropic and ShareGPT messages and tool schemas to the format that chat templates read."""

import ast
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from shapeprobe.core.errors import InputError, format_names

Message = dict[str, Any]

#: The message key that stores the token ids of a generated reply.
GENERATED_KEY = "generated_token_ids"
#: Message keys that describe the message itself. Any other key is metadata, such as a label.
STANDARD_KEYS = frozenset(
    {"role", "content", "reasoning_content", "tool_calls", "tool_call_id", "function_call", "refusal", GENERATED_KEY}
)

_ROLE_ALIASES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bard", "bing", "function_call", "tool_call"),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response", "tool_result"),
}
_ROLES = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}
_CALL_ROLES = ("function_call", "tool_call")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")


class NullContent(str):
    """The empty content of a message whose content was null. Some templates render the two differently."""

    __slots__ = ()


def is_missing(value: Any) -> bool:
    """Return whether ``value`` is one of the null values of JSON or pandas."""
    return value is None or value is pd.NA or (isinstance(value, float) and math.isnan(value))


def convert_to_builtin(value: Any) -> Any:
    """Replace the arrays, NumPy scalars and SDK objects in ``value`` with lists, numbers and dicts."""
    if isinstance(value, str):
        return value
    if isinstance(value, Mapping):
        return {key: convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [convert_to_builtin(item) for item in value]
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return value.item() if isinstance(value, np.generic) else value


def parse_json_value(value: Any) -> Any:
    """Decode ``value`` if it is a string of JSON or a Python literal. Any other string is returned unchanged."""
    if not isinstance(value, str):
        return convert_to_builtin(value)
    # pandas writes a list to CSV as Python would print it. ``literal_eval`` reads that, and runs nothing.
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def normalise_message(source: Any) -> list[Message]:
    """Convert one message. An Anthropic message yields one ``tool`` message for each of its tool results."""
    is_minimal = type(source) is dict and len(source) == 2 and type(source.get("content")) is str
    if is_minimal and source.get("role") in ("user", "assistant", "system"):
        return [dict(source)]
    source = source.model_dump() if hasattr(source, "model_dump") else source
    if not isinstance(source, Mapping):
        raise InputError(f"a message must be a mapping with a role and a content, not {source!r:.60}")
    message = {key: value for key, value in source.items() if key not in STANDARD_KEYS or not is_missing(value)}
    if "role" not in message and "from" in message:
        message = {"role": message.pop("from"), "content": message.pop("value", None)} | message
    alias = _get_role_alias(message)
    role = message["role"] = _ROLES[alias]

    calls = _as_list(parse_json_value(message.pop("tool_calls", [])))
    calls += _as_list(parse_json_value(message.pop("function_call", [])))
    reasoning = ""
    if role == "assistant":
        texts = [message.pop(key) for key in _REASONING_KEYS if isinstance(message.get(key), str)]
        reasoning = next(filter(None, texts), "")
    content = convert_to_builtin(message.get("content"))
    if isinstance(message.get("refusal"), str) and not content:
        content = message.pop("refusal")
    if alias in _CALL_ROLES and isinstance(parsed := parse_json_value(content), dict | list):
        calls, content = calls + _as_list(parsed), ""

    results: list[Message] = []
    if is_missing(content):
        content = NullContent()
    elif role == "tool" and not isinstance(content, str) and not _is_block_list(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif not isinstance(content, str):
        content, block_reasoning, block_calls, results = _parse_blocks(_as_list(content))
        reasoning, calls = reasoning or block_reasoning, calls + block_calls
    if calls and role != "assistant":
        raise InputError(f"a message with role {alias!r} has tool calls; only the assistant can call a tool")

    results = [message | result for result in results]
    message["content"] = content
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [_normalise_tool_call(call) for call in calls]
    if not results:
        return [message]
    if role == "assistant":
        return [message, *results]
    return [*results, message] if content else results


def normalise_tools(tools: Any) -> list[Any] | None:
    """Convert tool schemas, or their JSON, to a list of ``{"type": "function", "function": ...}``."""
    if is_missing(tools) or (isinstance(tools, str) and not tools.strip()):
        return None
    schemas = []
    for tool in map(parse_json_value, _as_list(parse_json_value(tools))):
        if isinstance(tool, dict) and "function" not in tool and "name" in tool:
            function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            tool = {"type": "function", "function": function}
        elif not isinstance(tool, dict) and not callable(tool):
            raise InputError(f"tools must be a list of JSON schemas, but contains {tool!r:.60}")
        schemas.append(tool)
    return schemas or None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None or value == "" else [value]


def _get_role_alias(message: Message) -> str:
    if "role" not in message:
        raise InputError(f"a message has no role; its keys are: {format_names(map(str, message))}")
    alias = str(message["role"]).strip().casefold()
    if alias not in _ROLES:
        raise InputError(f"unknown role {message['role']!r}; rename it to one of: {format_names(_ROLE_ALIASES)}")
    return alias


def _is_block_list(content: Any) -> bool:
    """Return whether a tool result is a list of content blocks, as opposed to JSON data."""
    block_types = (*_TEXT_TYPES, "tool_result", "image", "image_url")
    return (
        isinstance(content, list)
        and bool(content)
        and all(isinstance(block, dict) and block.get("type") in block_types for block in content)
    )


def _parse_blocks(blocks: list[Any]) -> tuple[str, str, list[Any], list[Message]]:
    """Return the text, the reasoning, the tool calls and the tool results of a list of content blocks."""
    texts, reasoning, calls, results = [], [], [], []
    for block in blocks:
        if isinstance(block, str):
            texts.append(block)
            continue
        if not isinstance(block, dict):
            raise InputError(f"content must be a text or a list of content parts, not {block!r:.60}")
        block_type = block.get("type") or ("text" if "text" in block else None)
        if block_type in _TEXT_TYPES:
            texts.append(_get_block_text(block, "text", "refusal"))
        elif block_type in ("thinking", "reasoning"):
            reasoning.append(_get_block_text(block, "thinking", "reasoning", "text"))
        elif block_type in ("tool_use", "server_tool_use"):
            calls.append({key: block.get(key) for key in ("id", "name", "input")})
        elif block_type == "tool_result":
            result = {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": block.get("content")}
            results += normalise_message(result)
        elif block_type != "redacted_thinking":  # Encrypted by the provider, so it has no text to render.
            raise InputError(f"a content part has type {block_type!r}; only text, reasoning and tool parts can be read")
    return "".join(texts), "\n\n".join(reasoning), calls, results


def _get_block_text(block: dict[str, Any], *keys: str) -> str:
    text = next((block[key] for key in keys if block.get(key) is not None), None)
    if not isinstance(text, str):
        raise InputError(f"a content part needs a string in {keys[0]!r}, but is {block!r:.60}")
    return text


def _normalise_tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call needs a function name, but is {call!r:.60}")
    raw_arguments: Any = next((function[key] for key in ("arguments", "input", "parameters") if function.get(key)), {})
    # A model can write arguments that are not a JSON object. They remain the string that it wrote.
    arguments = parsed if isinstance(parsed := parse_json_value(raw_arguments), dict) else raw_arguments
    if function is call:
        identifier = {} if call.get("id") is None else {"id": call["id"]}
        return identifier | {"type": "function", "function": {"name": call["name"], "arguments": arguments}}
    fields = {key: value for key, value in call.items() if value is not None}
    return fields | {"type": call.get("type") or "function", "function": function | {"arguments": arguments}}
