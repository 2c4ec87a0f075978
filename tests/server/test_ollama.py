"""Ollama's routes for text, mostly through Ollama's own client."""

import json
import re
from dataclasses import replace
from datetime import datetime

import ollama
import pytest

import tenuto
from support.serving import HELLO, eventually, lines
from tenuto.core.sharing import BLOCK_TOKENS
from tenuto.engine.meter import Meter
from tenuto.store import Store

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'
SEEDED = {"seed": 3, "num_predict": 24, "ignore_eos": True}


@pytest.fixture
def client(server):
    with ollama.Client(server.url) as client:
        yield client


def test_streamed_and_whole_answers_are_the_librarys(client):
    with tenuto.load("tiny") as model:
        expected = model.chat(HELLO, seed=3, max_tokens=24, ignore_eos=True).result()
    *chunks, last = client.chat("tiny", HELLO, stream=True, options=SEEDED)
    whole = client.chat("tiny", HELLO, options=SEEDED)
    generated = client.generate("tiny", "Hello", options=SEEDED)

    assert "".join(chunk.message.content for chunk in chunks) == expected.text
    assert whole.message.content == generated.response == expected.text
    assert not any(chunk.done for chunk in chunks)
    for reply in (last, whole, generated):
        assert (reply.done, reply.done_reason, reply.eval_count) == (True, "length", 24)
        assert reply.prompt_eval_count == expected.timings.prompt_n
        assert reply.total_duration >= reply.eval_duration > 0
        assert datetime.fromisoformat(reply.created_at).tzinfo


def test_writing_never_takes_longer_than_the_whole_answer(client, monkeypatch):
    timings = Meter.timings
    monkeypatch.setattr(
        Meter, "timings", lambda *given: replace(timings(*given), predicted_per_second=1e-3)
    )
    reply = client.chat("tiny", HELLO, options=SEEDED)
    assert reply.eval_duration == reply.total_duration


def test_a_stream_is_the_default_and_needs_no_content_type(server, puppet):
    puppet.says("a\u2028🎉")
    form = {"content-type": "application/x-www-form-urlencoded"}
    body = json.dumps({"Model": "tiny", "Prompt": "Hi", "system": None})
    reply = server.http.post("/api/generate", content=body, headers=form)

    *chunks, last = lines(reply)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert [chunk["response"] for chunk in chunks] == ["a", "\u2028", "🎉"]
    assert chunks[0].keys() == {"model", "created_at", "response", "done"}
    assert last["exact"] is True
    assert last["timings"]["predicted_n"] == last["eval_count"] == 8


def test_stop_strings_and_logprobs(client, puppet):
    puppet.says("one two three")
    reply = client.generate("tiny", "Hi", options={"stop": ["o t"]}, logprobs=True, top_logprobs=2)
    assert (reply.response, reply.done_reason) == ("one tw", "stop")
    assert "".join(entry.token for entry in reply.logprobs) == "one two t"
    assert {len(entry.top_logprobs) for entry in reply.logprobs} == {2}


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called_and_its_result_is_taken(client, puppet, stream):
    puppet.says(CALL)
    big, city = {"num_ctx": 1024}, {"type": "object", "properties": {"city": {"type": "string"}}}
    reply = client.chat(
        "tiny",
        HELLO,
        tools=[{"type": "function", "function": {"name": "weather", "parameters": city}}],
        stream=stream,
        options=big,
    )
    messages = [part.message for part in (reply if stream else [reply])]

    (call,) = [call for message in messages for call in message.tool_calls or ()]
    assert (call.function.name, call.function.arguments) == ("weather", {"city": "Zürich"})
    assert not "".join(message.content for message in messages).strip()

    puppet.says("Sunny.")
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "sun"}]
    assert client.chat("tiny", HELLO + turns).message.content == "Sunny."


def test_thinking_is_kept_apart(client, puppet, tiny):
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
    Store().pull(tiny(), name="thinker", template=template)
    puppet.says("<think>Hm.</think>Yes.")
    message = client.chat("thinker", HELLO, think=True).message
    assert (message.thinking, message.content) == ("Hm.", "Yes.")


def test_a_schema_is_followed(client):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
    reply = client.chat("tiny", HELLO, format=schema | {"additionalProperties": False})
    assert json.loads(reply.message.content) in ({"a": 1}, {"a": 2})


def test_a_context_carries_a_conversation_on(client):
    first = client.generate("tiny", "One", options=SEEDED)
    second = client.generate("tiny", "Two", context=first.context, options=SEEDED)
    assert len(first.context) == first.prompt_eval_count + first.eval_count
    assert second.context[: len(first.context)] == first.context
    assert client.generate("tiny", "Two", raw=True, options=SEEDED).context is None

    cut = client.generate("tiny", "Two", context=first.context * 20, options=SEEDED).context
    assert (cut[0], len(cut) < 512) == (first.context[0], True)


def test_dropped_turns_are_reported_or_refused(server):
    messages = [{"role": role, "content": "x" * 40} for role in ["user", "assistant"] * 3] + HELLO
    ask = {"model": "tiny", "messages": messages, "stream": False, "num_ctx": 128}
    assert server.post("/api/chat", **ask).json()["truncated_messages"] == 6
    refused = server.post("/api/chat", truncate=False, **ask)
    assert refused.status_code == 400
    assert re.match(
        r"The prompt has \d+ tokens, and the context holds 128", refused.json()["error"]
    )


def test_options_of_old_clients_are_accepted(client):
    old = {"mirostat": 0, "tfs_z": 1.0, "numa": False, "top_k": 40.5, "stop": None, "num_gpu": 0}
    assert client.chat("tiny", HELLO, options=old | SEEDED).eval_count == 24


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("chat", {"model": "nothing", "messages": HELLO}, 404, "model 'nothing' not found"),
        ("chat", {"model": "", "messages": HELLO}, 400, "model"),
        ("chat", {"messages": [{"role": "user", "images": ["aGk="]}]}, 400, "in base64"),
        ("chat", {"messages": [{"content": "Hi"}]}, 400, "role"),
        ("chat", {"messages": HELLO, "think": True}, 400, "think"),
        ("chat", {"messages": HELLO, "format": "xml"}, 400, "format"),
        ("chat", {"messages": HELLO, "options": {"temperature": "hot"}}, 400, "temperature"),
        ("chat", {"messages": HELLO, "options": {"top_p": "x"}}, 400, "top_p"),
        ("chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"messages": HELLO, "generation_id": "short"}, 400, "generation_id"),
        ("chat", {"messages": HELLO, "pause_after_chunk": True, "stream": False}, 400, "stream"),
        ("generate", {"prompt": "Hi", "images": ["aGk="]}, 400, "in base64"),
        ("generate", {"prompt": "Hi", "suffix": "end"}, 400, "suffix"),
        ("generate", {"prompt": "Hi", "template": "{{ if .Prompt }}"}, 400, "The template"),
        ("generate", {"prompt": "Hi", "raw": True, "system": "x"}, 400, "raw mode"),
        ("generate", {"prompt": "Hi", "context": [10**6]}, 400, "token ids"),
    ],
)
def test_what_cannot_be_done_is_refused(server, path, body, status, words):
    reply = server.post(f"/api/{path}", **{"model": "tiny"} | body)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])
    assert words in reply.json()["error"]


@pytest.mark.real
@pytest.mark.parametrize(("keep_alive", "salt"), [(-1, None), (-1, "secret"), (0, None)])
def test_an_answer_goes_on_sentence_by_sentence_from_closed_streams(
    server, client, smollm2, keep_alive, salt
):
    """The model may run ahead of the client, and then only whole blocks are shared."""
    Store().pull(smollm2, name="real")
    question = [{"role": "user", "content": "Write a story about a cat."}]
    options = {"temperature": 0, "num_predict": 80, "cache_salt": salt}
    ask = {"options": options, "keep_alive": keep_alive}
    text = ""
    for _ in range(3):
        so_far = [{"role": "assistant", "content": text}] if text else []
        stream = client.chat("real", question + so_far, stream=True, **ask)
        for chunk in stream:
            text += chunk.message.content
            if chunk.message.content.endswith("."):
                break
        stream.close()
        eventually(lambda: not server.service.requests.working)
        eventually(lambda: server.loaded() == (["real"] if keep_alive else []))

    so_far, one = [{"role": "assistant", "content": text}], options | {"num_predict": 1}
    last = server.post("/api/chat", model="real", messages=question + so_far, options=one)
    timings = list(lines(last))[-1]["timings"]
    assert timings["prompt_n"] <= (1 if salt else BLOCK_TOKENS) < timings["cache_n"]
    assert text.count(".") >= 3
    assert client.chat("real", question, **ask).message.content.startswith(text)
