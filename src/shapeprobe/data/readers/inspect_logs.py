"""Reading the evaluation logs of Inspect, through its own reader."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from shapeprobe.core.errors import import_extra
from shapeprobe.core.text import format_count
from shapeprobe.data.readers.parsed_table import ParsedTable

_SAMPLE_ID = "sample_id"


def is_inspect_log(document: Any) -> bool:
    """Return whether a JSON document has the header of an Inspect log."""
    specification = document.get("eval") if isinstance(document, dict) else None
    return isinstance(specification, dict) and {"task", "model", "created"} <= specification.keys()


def read_inspect_log(path: Path, log_format: Literal["eval", "json"]) -> ParsedTable:
    """Read one row for each sample and epoch: messages, tools, and a column for each score and metadata key."""
    reader = import_extra("inspect_ai.log", extra="inspect", purpose="reading an Inspect log")
    try:
        log = reader.read_eval_log(path.absolute(), resolve_attachments=True, format=log_format)
    except KeyError as error:
        raise ValueError(f"it is not a complete Inspect log: it lacks {error}") from error
    samples = [sample for sample in log.samples or () if sample.messages]
    records = []
    for sample in samples:
        record: dict[str, Any] = {"messages": [_convert_message(message) for message in sample.messages]}
        record |= {"tools": _get_tools(sample, log.eval.model), _SAMPLE_ID: sample.id, "epoch": sample.epoch}
        record |= {"target": sample.target if isinstance(sample.target, str) else ", ".join(sample.target)}
        records.append(record)
    table = pd.DataFrame(records, dtype=object)
    scores = [{name: score.value for name, score in (sample.scores or {}).items()} for sample in samples]
    for prefix, values in (("score", scores), ("metadata", [sample.metadata for sample in samples])):
        columns = pd.json_normalize(values)
        table = table.join(columns.rename(columns={name: f"{prefix}.{name}" for name in columns if name in table}))
    if "tools" in table and table["tools"].isna().all():
        table = table.drop(columns="tools")
    notes = [] if log.status == "success" else [f"the log's status is {log.status}"]
    if empty_count := len(log.samples or ()) - len(samples):
        notes.append(f"left out {format_count(empty_count, 'sample')} with no messages")
    return ParsedTable(table, tuple(notes), contexts=(_SAMPLE_ID, "epoch", "target"), group_column=_SAMPLE_ID)


def _get_tools(sample: Any, model_name: str) -> list[Mapping[str, Any]] | None:
    """Return the tool schemas of the last call to ``model_name`` in ``sample`` that had any."""
    calls = [event for event in sample.events if event.event == "model" and event.model == model_name and event.tools]
    fields = {"name", "description", "parameters"}
    return [tool.model_dump(include=fields, exclude_none=True) for tool in calls[-1].tools] if calls else None


def _convert_message(message: Any) -> dict[str, Any]:
    """Convert an Inspect ``message`` to a format that ``parse_transcript`` reads."""
    content = message.content
    if not isinstance(content, str):
        content = [block for part in content for block in _convert_content(part)]
    converted = {"role": message.role, "content": content}
    if message.role == "assistant" and message.tool_calls:
        converted["tool_calls"] = [
            {"id": call.id, "name": call.function, "arguments": call.arguments} for call in message.tool_calls
        ]
    elif message.role == "tool":
        converted |= {"tool_call_id": message.tool_call_id} | ({"name": message.function} if message.function else {})
        if message.error is not None:
            converted["content"] = f"Error: {message.error.message}"
    return converted


def _convert_content(part: Any) -> list[dict[str, Any]]:
    if part.type == "text":
        return [{"type": "text", "text": part.text}]
    if part.type == "reasoning":
        # Redacted reasoning is encrypted, so only its summary is text.
        text = part.summary if part.redacted else part.reasoning
        return [{"type": "reasoning", "reasoning": text}] if text else []
    if part.type == "tool_use":
        return [
            {"type": "tool_use", "id": part.id, "name": part.name, "input": part.arguments},
            {"type": "tool_result", "tool_use_id": part.id, "content": part.error or part.result},
        ]
    return [{"type": part.type}]
