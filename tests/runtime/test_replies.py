"""A generated reply is read at the token ids that were generated."""

import json

import numpy as np
import pytest
from transcript_sweep import make_byte_tokenizer

from shapeprobe.data.chats import parse_transcript
from shapeprobe.data.message_parts import MessagePart
from shapeprobe.runtime.inputs import ModelInputs
from shapeprobe.runtime.text.replies import append_reply, classify_reply_tokens
from shapeprobe.runtime.text.tokens import tokenise_inputs

TEMPLATE = (
    "{{ date }}{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant {% endif %}"
)


def tokenise_chat(chat, tokenizer, **settings):
    return tokenise_inputs(ModelInputs.from_values([chat], "tokens"), tokenizer, None, **settings)[0]


def generate_reply(tokenizer, chat, reply_ids):
    """Return the messages with the reply appended, as they are after a round trip through JSON, and all token ids."""
    prompt_ids = tokenise_chat(chat, tokenizer, reply=True).ids
    return json.loads(json.dumps(append_reply(chat, prompt_ids, reply_ids, tokenizer))), (*prompt_ids, *reply_ids)


def decode_message(tokenizer, tokens, index):
    return tokenizer.decode(np.array(tokens.ids)[tokens.spans[:, 2] == index])


@pytest.mark.parametrize("prefill", ["", "Well, "])
def test_stored_ids_are_used_when_a_reply_does_not_round_trip(prefill):
    tokenizer = make_byte_tokenizer(TEMPLATE)
    # Half of a two-byte character and a special token, neither of which the decoded text keeps.
    reply_ids = [*tokenizer.encode("né")[:2], tokenizer.bos_token_id, *tokenizer.encode(" ok")]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": prefill}][: 1 + bool(prefill)]
    chat, expected_ids = generate_reply(
        tokenizer, parse_transcript(messages, template_arguments={"date": 1}), reply_ids
    )
    tokenizer.chat_template = "another date " + TEMPLATE
    tokens = tokenise_chat(chat, tokenizer)
    assert len(chat) == 2 and chat[1]["content"] == prefill + "n\ufffd ok" and tokens.ids == expected_ids
    assert decode_message(tokenizer, tokens, 0) == "Hi" and (tokens.spans[-len(reply_ids) :, 2] == 1).all()
    assert [chat[1]["content"][start:end] for start, end, _ in tokens.spans[-2:]] == ["o", "k"]
    assert parse_transcript(chat).template_arguments == {"date": 1}


def test_reply_can_be_continued():
    tokenizer = make_byte_tokenizer(TEMPLATE)
    chat, _ = generate_reply(tokenizer, parse_transcript("Hi"), tokenizer.encode("a "))
    chat, expected_ids = generate_reply(tokenizer, parse_transcript(chat), tokenizer.encode(" b"))
    tokens = tokenise_chat(chat, tokenizer)
    assert tokens.ids == expected_ids and decode_message(tokenizer, tokens, 1) == chat[1]["content"] == "a  b"


def test_edited_messages_are_not_read_at_stale_ids():
    tokenizer = make_byte_tokenizer(TEMPLATE)
    prompt = parse_transcript("Hi", system="Lie.")
    chat, _ = generate_reply(tokenizer, prompt, tokenizer.encode("No"))
    assert tokenizer.decode(tokenise_chat(chat[1:], tokenizer).ids) == "<s>user Hi</s><s>assistant No"
    chat[-1]["content"] = "Yes"
    with pytest.warns(UserWarning, match="generated_token_ids do not decode to the last message"):
        assert decode_message(tokenizer, tokenise_chat(chat, tokenizer), 2) == "Yes"


def test_reply_is_located_without_a_chat_template():
    tokenizer = make_byte_tokenizer()
    chat = append_reply(parse_transcript("Once"), tokenizer.encode("Once"), tokenizer.encode(" more"), tokenizer)
    tokens = tokenise_chat(chat, tokenizer)
    assert [decode_message(tokenizer, tokens, index) for index in (0, 1)] == ["Once", " more"]


@pytest.mark.parametrize(("prompt", "opening"), [("assistant", "<think>"), ("assistant <think>\n", "")])
def test_reply_parts_depend_only_on_earlier_tokens(prompt, opening):
    tokenizer = make_byte_tokenizer()
    prompt_ids, reply_ids = map(tokenizer.encode, (prompt, opening + "né</think>Yes<tool_call>f(1)</tool_call>"))
    parts = classify_reply_tokens(prompt_ids, reply_ids, tokenizer)
    texts = [
        tokenizer.decode(np.array(reply_ids)[parts == part]) for part in (MessagePart.REASONING, MessagePart.TOOL_CALL)
    ]
    assert texts == ["né", "f(1)"]
    for length in range(len(reply_ids)):
        assert classify_reply_tokens(prompt_ids, reply_ids[:length], tokenizer).tolist() == parts[:length].tolist()
