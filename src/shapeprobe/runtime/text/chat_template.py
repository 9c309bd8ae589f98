"""Calling a tokenizer's chat template with messages in a form that it accepts."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import batched
from typing import Any, Literal

from shapeprobe.core.errors import InputError, first_line
from shapeprobe.data.chats import Transcript
from shapeprobe.data.messages import GENERATED_KEY, Message, NullContent

#: What follows the last message: its end-of-turn tokens; those and the assistant's header; or nothing.
Ending = Literal["closed", "generation_prompt", "continued"]
Adapter = Callable[[list[Message]], list[Message]]

_BATCH_SIZE = 32


class ChatTemplate:
    """Renders transcripts with ``tokenizer.apply_chat_template``."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def find_adapter(self, transcript: Transcript, ending: Ending) -> tuple[Adapter, str]:
        """Return the first conversion of the messages that the template accepts, and the text that it renders."""
        self._check_arguments(transcript)
        errors = []
        for adapter in (remove_null_content, list, _serialize_arguments, _renumber_call_ids):
            try:
                return adapter, self.apply(transcript, ending, adapter)
            except Exception as error:  # A template can raise any exception.
                errors.append(error)
        raise InputError(f"the model's chat template refuses it: {first_line(errors[1])}") from errors[1]

    def apply(self, transcript: Transcript, ending: Ending, adapter: Adapter, *, tokenize: bool = False) -> Any:
        """Return the rendered text, or with ``tokenize`` its token ids."""
        return self._apply_batch([transcript], ending, adapter, tokenize)[0]

    def apply_all(self, transcripts: Sequence[Transcript], endings: Sequence[Ending]) -> list[str | None]:
        """Render with ``remove_null_content``, in as few calls as the transcripts' settings allow.

        If the template rejects a transcript, all of that call's results are ``None``.
        """
        groups: dict[tuple[Ending, str], list[int]] = {}
        for index, (transcript, ending) in enumerate(zip(transcripts, endings, strict=True)):
            groups.setdefault((ending, repr((transcript.tools, transcript.template_arguments))), []).append(index)
        texts: dict[int, str] = {}
        for (ending, _), group in groups.items():
            for indices in batched(group, _BATCH_SIZE):
                with suppress(Exception):  # find_adapter reports the error, for the transcript that causes it.
                    batch = [transcripts[index] for index in indices]
                    texts |= zip(indices, self._apply_batch(batch, ending, remove_null_content, False), strict=True)
        return [texts.get(index) for index in range(len(transcripts))]

    def _apply_batch(self, transcripts: list[Transcript], ending: Ending, adapter: Adapter, tokenize: bool) -> Any:
        """All ``transcripts`` have the same tools and template arguments."""
        self._check_arguments(transcripts[0])
        chats = [list(map(_convert_message, adapter(transcript))) for transcript in transcripts]
        if self._needs_content_parts:
            chats = [list(map(_wrap_content, chat)) for chat in chats]
        return self.tokenizer.apply_chat_template(
            chats,
            tools=transcripts[0].tools,
            add_generation_prompt=ending == "generation_prompt",
            continue_final_message=ending == "continued",
            tokenize=tokenize,
            return_dict=False,
            **transcripts[0].template_arguments,
        )

    def _check_arguments(self, transcript: Transcript) -> None:
        if reserved := self._reserved_names.intersection(transcript.template_arguments):
            raise InputError(f"template_arguments sets {min(reserved)!r}, which is not a variable of the template")

    @cached_property
    def source(self) -> str:
        """The Jinja source of all of the tokenizer's templates."""
        templates = self.tokenizer.chat_template
        return "".join(templates.values()) if isinstance(templates, dict) else str(templates)

    @cached_property
    def _reserved_names(self) -> set[str]:
        # These come from data files too, and ``chat_template`` among them would run that file's Jinja code.
        method = getattr(self.tokenizer, "apply_chat_template", lambda: None)
        return {"chat_template", *inspect.signature(method).parameters} - {"documents"}

    @cached_property
    def _needs_content_parts(self) -> bool:
        """Whether the template reads only lists of content parts, as some for vision models do."""
        messages = [{"role": "user", "content": text} for text in ("1", "2")]
        return not self._distinguishes_messages(messages) and self._distinguishes_messages(
            list(map(_wrap_content, messages))
        )

    def _distinguishes_messages(self, messages: list[Message]) -> bool:
        """Whether each of ``messages`` renders to a different text."""
        try:
            texts = self.tokenizer.apply_chat_template([[message] for message in messages], tokenize=False)
        except Exception:  # A template can raise any exception.
            return False
        return len(set(texts)) == len(messages)


def _convert_message(message: Message) -> Message:
    if GENERATED_KEY in message:
        message = {key: value for key, value in message.items() if key != GENERATED_KEY}
    # The gpt-oss template reads the reasoning under this name.
    return message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message


def _wrap_content(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]} if "content" in message else message


def remove_null_content(messages: list[Message]) -> list[Message]:
    """Omit the key, as ``apply_chat_template`` does for ``None``. A template that requires it gets an empty string."""
    return [
        {key: value for key, value in message.items() if key != "content"}
        if isinstance(message["content"], NullContent)
        else message
        for message in messages
    ]


def _serialize_arguments(messages: list[Message]) -> list[Message]:
    """Write each call's arguments as a JSON string, which DeepSeek's templates concatenate."""

    def serialize_call(call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": text}}

    return [
        message | {"tool_calls": list(map(serialize_call, message["tool_calls"]))}
        if "tool_calls" in message
        else message
        for message in messages
    ]


def _renumber_call_ids(messages: list[Message]) -> list[Message]:
    """Give each call and its result an id of nine characters, which Mistral's templates require."""
    converted, call_count = [], 0
    unanswered: list[tuple[Any, str]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            new_ids = [f"call{call_count + index:05d}" for index in range(len(calls))]
            unanswered = [(call.get("id"), new_id) for call, new_id in zip(calls, new_ids, strict=True)]
            message = message | {
                "tool_calls": [call | {"id": new_id} for call, new_id in zip(calls, new_ids, strict=True)]
            }
            call_count += len(calls)
        elif message["role"] == "tool" and unanswered:
            index = next((i for i, (old_id, _) in enumerate(unanswered) if old_id == message.get("tool_call_id")), 0)
            message = message | {"tool_call_id": unanswered.pop(index)[1]}
        converted.append(message)
    return converted
