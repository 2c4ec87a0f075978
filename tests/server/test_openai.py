"""OpenAI's routes for text, through OpenAI's own client."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

import tenuto
from support.serving import HELLO

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
WEATHER = {"name": "weather", "parameters": {"properties": {"city": {}}}}
ENDLESS = {"ignore_eos": True}


pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /completions


class Verdict(BaseModel):
    answer: Literal["yes", "no"]


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_choices_are_the_librarys_under_openais_defaults(client):
    with tenuto.load("tiny") as model:
        settings = {"temperature": 1, "top_p": 1, "top_k": 0, "max_tokens": 12, **ENDLESS}
        expected = [model.chat(HELLO, seed=seed, **settings).result() for seed in (5, 6)]
    ask = {"model": "tiny", "messages": HELLO, "n": 2, "seed": 5, "extra_body": ENDLESS}
    whole = client.chat.completions.create(max_completion_tokens=12, **ask)
    usage = {"include_usage": True}
    *chunks, last = client.chat.completions.create(
        max_tokens=12, stream=True, stream_options=usage, **ask
    )

    for index, result in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(choice.delta.content for choice in own) == result.text
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + ["length"]
        assert own[0].delta.role == "assistant"
        assert whole.choices[index].message.content == result.text
    assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
    assert last.choices == []
    read = expected[0].timings.prompt_n
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (read, read + 24)
    assert last.usage.prompt_tokens_details.cached_tokens == read - 1


def test_a_models_own_recommendation_beats_openais_default(client, server):
    server.post("/api/create", model="own", parameters={"temperature": 0.8}, **{"from": "tiny"})

    def text(model, **more):
        ask = {"messages": HELLO, "seed": 1, "max_tokens": 64, "extra_body": ENDLESS, **more}
        return client.chat.completions.create(model=model, **ask).choices[0].message.content

    assert text("own") == text("tiny", temperature=0.8) != text("tiny")


def test_logprobs_in_both_forms(client, puppet):
    puppet.says("aéb")
    chat = client.chat.completions.create(model="tiny", messages=HELLO, top_logprobs=3)
    entries = chat.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "aéb"
    assert all(len(entry.top_logprobs) == 3 and entry.logprob < 0 for entry in entries)
    table = client.completions.create(model="tiny", prompt="Hi", logprobs=1).choices[0].logprobs
    assert (table.text_offset[0], table.text_offset[-1], len(table.token_logprobs)) == (0, 2, 4)


def test_several_prompts_and_token_ids(client):
    def texts(prompt):
        reply = client.completions.create(model="tiny", prompt=prompt, temperature=0, max_tokens=8)
        return [choice.text for choice in reply.choices]

    assert texts(["one", "two"]) == texts("one") + texts("two")
    assert texts([[1, 70], [1, 80]]) == texts([1, 70]) + texts([1, 80])


def test_a_streamed_tool_call_adds_up(client, puppet):
    puppet.says(f"Let me see.{CALL}")
    tools = [{"type": "function", "function": WEATHER}]
    with client.chat.completions.stream(model="tiny", messages=HELLO, tools=tools) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me see.")
    assert json.loads(call.function.arguments) == {"city": "Zürich"}


def test_a_required_tool_is_called_even_by_random_weights(client):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [{"type": "function", "function": WEATHER | {"parameters": schema}}]
    reply = client.chat.completions.create(
        model="tiny", messages=HELLO, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    assert [call.function.name for call in reply.choices[0].message.tool_calls] == ["weather"]


def test_structured_output_parses_on_both_routes(client):
    chat = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict)
    response = client.responses.parse(model="tiny", input="Hello", text_format=Verdict)
    assert isinstance(chat.choices[0].message.parsed, Verdict)
    assert isinstance(response.output_parsed, Verdict)


def test_a_response_streams_its_items_and_takes_them_back(client, puppet):
    puppet.says(f"Let me see.{CALL}")
    ask = {"model": "tiny", "tools": [{"type": "function", **WEATHER}]}
    with client.responses.stream(input="Hello", **ask) as stream:
        events, response = list(stream), stream.get_final_response()
    whole = client.responses.create(input="Hello", **ask)

    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == response.output_text == whole.output_text == "Let me see."
    assert [item.type for item in whole.output] == ["message", "function_call"]
    assert json.loads(response.output[1].arguments) == {"city": "Zürich"}

    puppet.says("Sunny, and warm.")
    output = {"type": "function_call_output", "call_id": whole.output[1].call_id, "output": "sun"}
    items = [*HELLO, *whole.output, output]
    cut = client.responses.create(model="tiny", input=items, max_output_tokens=5)
    assert (cut.output_text, cut.status) == ("Sunny", "incomplete")


PICTURE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("chat/completions", {}, "messages is required"),
        ("chat/completions", {"messages": []}, "no messages"),
        ("chat/completions", {"messages": PICTURE}, "in base64"),
        ("chat/completions", {"messages": HELLO, "n": 65}, "n: "),
        ("chat/completions", {"messages": HELLO, "modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"messages": HELLO, "functions": [WEATHER]}, "tools"),
        ("chat/completions", {"messages": HELLO, "logit_bias": {"999999": 1}}, "logit_bias"),
        ("completions", {"prompt": "Hi", "echo": True}, "echo"),
        ("completions", {"prompt": "Hi", "best_of": 3}, "best_of"),
        ("responses", {"input": "Hi", "previous_response_id": "resp_1"}, "whole conversation"),
        ("responses", {"input": [{"type": "item_reference"}]}, "item_reference"),
    ],
)
def test_what_cannot_be_done_is_refused(server, path, body, words):
    reply = server.post(f"/v1/{path}", model="tiny", stream=True, **body)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert words in error["message"]


def test_errors_become_the_clients_exceptions(client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="nothing", messages=HELLO, stream=True)
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="tiny", prompt="x" * 600)
    assert caught.value.code == "context_length_exceeded"
    assert (caught.value.body["n_prompt_tokens"], caught.value.body["n_ctx"]) == (601, 512)
