"""Anthropic's Messages API, through its own client."""

import anthropic
import pytest

from support.serving import HELLO, lines
from tenuto.api.model import LoadedModel
from tenuto.core.options import LoadOptions
from tenuto.store import Store

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
TOOLS = [{"name": "weather", "input_schema": CITY}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
THINKER = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"
ASK = {"model": "tiny", "messages": HELLO, "max_tokens": 200}


@pytest.fixture
def client(serve):
    server = serve(options=LoadOptions(context=2048))
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        yield client


@pytest.fixture(params=["whole", "stream"])
def ask(request, client):
    def message(**changes):
        if request.param == "whole":
            reply = client.messages.create(**ASK | changes)
        else:
            with client.messages.stream(**ASK | changes) as stream:
                reply = stream.get_final_message()
        return anthropic.types.Message.model_validate(reply.to_dict())

    return message


@pytest.fixture
def heard(monkeypatch):
    seen, start = [], LoadedModel._start
    monkeypatch.setattr(
        LoadedModel,
        "_start",
        lambda self, p, *rest: seen.append(p.messages) or start(self, p, *rest),
    )
    return seen


def test_text_its_counts_and_why_it_ended(ask, client, puppet):
    puppet.says("One, two, END three")
    first, cut, stopped = ask(), ask(max_tokens=3), ask(stop_sequences=["END"])
    assert [(m.content[0].text, m.stop_reason, m.stop_sequence) for m in (first, cut, stopped)] == [
        ("One, two, END three", "end_turn", None),
        ("One", "max_tokens", None),
        ("One, two, ", "stop_sequence", "END"),
    ]
    count = client.messages.count_tokens(model="tiny", messages=HELLO).input_tokens
    assert (first.usage.input_tokens, first.usage.output_tokens) == (count, 19)
    assert (cut.usage.input_tokens, cut.usage.cache_read_input_tokens) == (1, count - 1)


def test_a_tool_loop(ask, puppet, heard):
    puppet.says(f"Wait. {CALL}")
    hosted = {"type": "web_search_20250305", "name": "web_search"}
    first = ask(tools=[*TOOLS, hosted])
    text, call = first.content
    assert (first.stop_reason, text.text, call.input) == ("tool_use", "Wait.", {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rain", "is_error": True}
    turns = [
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
        {"role": "system", "content": "Be brief."},
    ]
    puppet.says("Wet.")
    assert ask(messages=HELLO + turns).content[0].text == "Wet."
    assert [(m.role, m.content) for m in heard[-1][1:]] == [
        ("assistant", "Wait."),
        ("tool", "The call failed:\nrain"),
        ("user", "And?"),
        ("user", "Be brief."),
    ]
    assert heard[-1][1].extra["tool_calls"][0]["id"] == heard[-1][2].extra["tool_call_id"]


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_demanded(ask, choice):
    (call,) = ask(tools=TOOLS, tool_choice=choice | {"disable_parallel_tool_use": True}).content
    assert (call.type, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})


def test_a_format_is_followed(ask):
    wanted = {"format": {"type": "json_schema", "schema": CITY}}
    assert "".join(ask(output_config=wanted).content[0].text.split()) == '{"city":"Oslo"}'


def test_thinking_is_off_unless_it_is_asked_for(ask, puppet, tiny):
    Store().pull(tiny(), name="thinker", template=THINKER)
    puppet.says("Hm.</think>Yes.")
    thought, text = ask(model="thinker", thinking={"type": "adaptive"}).content
    assert (thought.thinking, bool(thought.signature), text.text) == ("Hm.", True, "Yes.")
    assert [block.type for block in ask(model="thinker").content] == ["text"]
    assert [block.type for block in ask(thinking={"type": "adaptive"}).content] == ["text"]


def test_a_billing_line_does_not_spoil_the_cache(ask, heard):
    blocks = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: cch=1", "Be kind")]
    ask(system=blocks, max_tokens=1)
    assert heard[0][0].content == "Be kind"


def test_errors_have_its_shape_and_a_long_prompt_can_still_be_counted(client):
    long = [{"role": "user", "content": "x" * 3000}]
    image = [{"role": "user", "content": [{"type": "image", "source": {}}]}]
    for changes, kind, words in [
        ({"model": "other"}, "not_found_error", "'other' not found"),
        ({"messages": long}, "invalid_request_error", "prompt is too long: 30"),
        ({"messages": image}, "invalid_request_error", "in base64"),
        ({"messages": [{"role": "user"}]}, "invalid_request_error", "needs content"),
        ({"tool_choice": {"type": "some"}}, "invalid_request_error", "tool_choice.type"),
    ]:
        with pytest.raises(anthropic.APIStatusError) as raised:
            client.messages.create(**ASK | changes)
        error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
        assert (error.type, words in error.message) == (kind, True), error
    assert client.messages.count_tokens(model="tiny", messages=long).input_tokens > 3000


def test_a_silent_stream_is_pinged(serve, puppet):
    puppet.allow(0)
    body = ASK | {"stream": True}
    with serve(heartbeat_seconds=0.01).http.stream("POST", "/v1/messages", json=body) as reply:
        events = lines(reply)
        assert [next(events)["type"] for _ in range(2)] == ["message_start", "ping"]
