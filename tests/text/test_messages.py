import pytest

from tenuto.core.errors import SettingsError
from tenuto.core.messages import Message, parse_messages


def test_a_string_is_the_users_message():
    assert parse_messages("Hi") == (Message("user", "Hi"),)


def test_aliases_are_translated_and_other_roles_kept():
    roles = ["human", "ai", "user_context", "meta-task_name"]
    parsed = parse_messages({"role": role, "content": ""} for role in roles)
    assert [message.role for message in parsed] == ["user", "assistant", *roles[2:]]


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    assert parse_messages([{"role": "user", "content": parts}])[0].content == "a\nb"


def test_further_fields_are_copied():
    calls = [{"name": "f"}]
    (message,) = parse_messages([{"role": "assistant", "content": None, "tool_calls": calls}])
    calls.clear()
    assert message.as_dict() == {"role": "assistant", "content": "", "tool_calls": [{"name": "f"}]}


def test_lone_surrogates_are_replaced_and_pairs_joined():
    message = Message("user", "\udc80 \ud83c\udf89", {"name": ["\ud800"]})
    assert (message.content, message.extra["name"]) == ("\ufffd 🎉", ["\ufffd"])


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "no messages"),
        (None, "string or a list"),
        ({"role": "user", "content": "Hi"}, "string or a list"),
        (["Hi"], "role and content"),
        ([{"role": "user", "text": "Hi"}], "role and content"),
        ([{"content": "Hi"}], "needs a role"),
        ([{"role": "user", "content": 5}], "must be text"),
        ([{"role": "user", "content": [{"type": "text"}]}], "content part"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "reads only text and images"),
        ([{"role": "user", "content": "Hi", "images": ["AAAA"]}], "in base64"),
        ([{"role": "user", "content": "Hi", "name": object()}], "lists and dicts"),
    ],
)
def test_bad_messages_are_named(messages, problem):
    with pytest.raises(SettingsError, match=problem):
        parse_messages(messages)
