"""Transcripts: chats with their tools and template arguments, parsed from the formats that logs and tables use."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shapeprobe.core.errors import InputError, format_names
from shapeprobe.data.messages import (
    GENERATED_KEY,
    Message,
    is_missing,
    normalise_message,
    normalise_tools,
    parse_json_value,
)
from shapeprobe.data.readers.cells import is_chat

#: The keys under which a record holds its messages.
MESSAGE_LIST_KEYS = ("messages", "conversations", "conversation")

_CHAT_PREFIX = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")


class GeneratedTokenIds(NamedTuple):
    """The tokens that a model read and wrote when it generated a transcript's last message."""

    prompt: tuple[int, ...]
    #: Without the final end-of-text token and without padding.
    reply: tuple[int, ...]
    #: How many characters of the message's content were given as a prefill, and so belong to ``prompt``.
    prefill_length: int = 0
    #: Identifies the messages that ``prompt`` was rendered from, so that a later edit of them is detected.
    prompt_digest: str | None = None


class Transcript(list[Message]):
    """A list of messages, with the tools and template arguments that the chat template renders them with.

    Create one with ``parse_transcript``. Each message has a ``role`` (``system``, ``user``, ``assistant`` or ``tool``)
    and a string ``content``. It may have ``reasoning_content``, ``tool_calls``, ``tool_call_id``, ``name`` and keys of
    your own, such as labels.

    A table stores the attributes in the columns ``tools`` and ``chat_template_kwargs``. A generated message stores
    its tokens itself, as ``"generated_token_ids": {"prompt": [...], "reply": [...]}``, so they survive JSONL.
    That mapping also holds the JSON of the ``tools`` and ``template_arguments`` that the prompt was rendered with.

    Parameters
    ----------
    messages
        Messages that are already in that format.
    tools
        JSON schemas of the tools that the assistant can call.
    template_arguments
        Variables for the chat template, such as ``{"enable_thinking": False}``.

    Examples
    --------
    >>> sp.Transcript([{"role": "user", "content": "Hello"}], template_arguments={"enable_thinking": False})
    [{'role': 'user', 'content': 'Hello'}]
    """

    def __init__(
        self,
        messages: Iterable[Message] = (),
        tools: list[Any] | None = None,
        template_arguments: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(messages)
        self.tools = tools
        self.template_arguments = dict(template_arguments or {})

    @property
    def generated_token_ids(self) -> GeneratedTokenIds | None:
        """The prompt ids and reply ids of the last message, or ``None`` if it was not generated."""
        if not self or (stored := self[-1].get(GENERATED_KEY)) is None:
            return None
        try:
            prompt, reply = (tuple(map(int, stored[key])) for key in ("prompt", "reply"))
            return GeneratedTokenIds(prompt, reply, int(stored.get("prefill_length") or 0), stored.get("prompt_digest"))
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{GENERATED_KEY} must hold the lists of integers 'prompt' and 'reply', not {stored!r:.60}"
            ) from None

    def with_messages(self, messages: Iterable[Message]) -> "Transcript":
        """Return a transcript of other messages, with the same tools and template arguments.

        Parameters
        ----------
        messages
            The messages of the new transcript.

        Returns
        -------
        Transcript
            A new transcript; this one is unchanged.

        Examples
        --------
        >>> sp.parse_transcript("Hello").with_messages([{"role": "user", "content": "Goodbye"}])
        [{'role': 'user', 'content': 'Goodbye'}]
        """
        return Transcript(messages, self.tools, self.template_arguments)


def parse_transcript(
    value: Any, *, tools: Any = None, template_arguments: Any = None, system: Any = None
) -> Transcript:
    """Convert a chat log to a ``Transcript``.

    Parameters
    ----------
    value
        A list of OpenAI, Anthropic or ShareGPT messages, or its JSON; a record with ``messages`` and optionally
        ``tools``, ``system`` and ``chat_template_kwargs``; or a plain text, which is one message from the user.
    tools
        Tool schemas in OpenAI or Anthropic format, or their JSON. Used if ``value`` has no tools of its own.
    template_arguments
        Variables for the chat template, such as ``{"enable_thinking": False}``. Those of ``value`` take precedence.
    system
        A system prompt to put first, if ``value`` does not start with one.

    Returns
    -------
    Transcript
        The messages in the format that chat templates read.

    Examples
    --------
    >>> sp.parse_transcript([{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Hi"}])
    [{'role': 'user', 'content': 'Hello'}, {'role': 'assistant', 'content': 'Hi'}]
    """
    arguments = _parse_template_arguments(template_arguments)
    if isinstance(value, Mapping):
        if (key := next((key for key in MESSAGE_LIST_KEYS if key in value), None)) is None:
            raise InputError(f"a transcript needs the key 'messages'; its keys are: {format_names(map(str, value))}")
        value = parse_transcript(
            value[key],
            tools=value.get("tools"),
            template_arguments=value.get("chat_template_kwargs"),
            system=value.get("system"),
        )
    elif isinstance(value, str):
        value = _parse_message_list(value) if _CHAT_PREFIX.match(value) else [{"role": "user", "content": value}]
    if not isinstance(value, list | tuple | np.ndarray) or not len(value):
        raise InputError(f"a transcript must be a list of at least one message, not {value!r:.60}")
    messages = [message for source in value for message in normalise_message(source)]
    if not is_missing(system) and messages[0]["role"] != "system":
        opening = normalise_message({"role": "system", "content": system})
        messages = opening + messages if opening[0]["content"] else messages
    if isinstance(value, Transcript):
        tools, arguments = value.tools or tools, arguments | value.template_arguments
    elif isinstance(generated := messages[-1].get(GENERATED_KEY), Mapping):
        tools = normalise_tools(tools) or generated.get("tools")
        arguments = _parse_template_arguments(generated.get("template_arguments")) | arguments
    return Transcript(messages, normalise_tools(tools), arguments)


def parse_transcripts(values: Iterable[Any], **defaults: Any) -> list[Transcript]:
    """Call ``parse_transcript`` on each value. An error names the row."""
    return [_parse_row(value, f"row {row}", **defaults) for row, value in enumerate(values)]


def is_transcript(value: Any) -> bool:
    """Return whether ``value`` is a list of messages or a record that holds one."""
    if isinstance(value, Mapping):
        return any(key in value for key in MESSAGE_LIST_KEYS)
    is_sequence = isinstance(value, list | tuple | np.ndarray) and np.iterable(value) and len(value) > 0
    return is_sequence and (isinstance(value[0], Mapping) or hasattr(value[0], "model_dump"))


def contains_chats(column: pd.Series) -> bool:
    """Return whether any cell of ``column`` is a list of messages or its serialised form."""
    if pd.api.types.is_numeric_dtype(column):
        return False
    return any(_CHAT_PREFIX.match(cell) if isinstance(cell, str) else is_chat(cell) for cell in column.tolist())


def parse_chat_cells(column: pd.Series) -> pd.Series:
    """Parse each non-blank cell of ``column`` as a ``Transcript``. A plain text becomes one user message."""
    chats = []
    for row, cell in enumerate(column.tolist()):
        has_messages = bool(cell.strip()) if isinstance(cell, str) else is_transcript(cell)
        chats.append(_parse_row(cell, f"{column.name} in row {row}") if has_messages else cell)
    return pd.Series(chats, index=column.index, dtype=object)


def _parse_row(value: Any, location: str, **defaults: Any) -> Transcript:
    try:
        return parse_transcript(value, **defaults)
    except InputError as error:
        raise InputError(f"{location}: {error}") from None


def _parse_message_list(text: str) -> Any:
    if not is_chat(messages := parse_json_value(text)):
        raise InputError("the text starts as a list of messages, but is truncated or malformed")
    return messages


def _parse_template_arguments(value: Any) -> dict[str, Any]:
    if is_missing(value) or (isinstance(value, str) and not value.strip()):
        return {}
    arguments = parse_json_value(value)
    if not isinstance(arguments, dict):
        raise InputError(f"template_arguments must map variable names to values, not {value!r:.60}")
    return arguments
