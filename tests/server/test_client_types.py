"""Every reply validates against its client's own types, as a strict client checks."""

from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest
from openai.types import Completion, CreateEmbeddingResponse, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.shared import ErrorObject
from pydantic import TypeAdapter

from support.checkpoints import write_bert
from support.serving import HELLO, eventually, lines
from tenuto.backend.llama import LlamaModel
from tenuto.core.errors import ContextOverflowError, EngineError
from tenuto.store import Store

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
CHAT, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/completions"
THINKER = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
THOUGHT = "<think>Hm, yes."
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
EVENT = TypeAdapter(ResponseStreamEvent)


def completion_chunk(chunk):
    """The client's type wants a reason in every chunk, though OpenAI too sends it only last."""
    choices = [one | {"finish_reason": one["finish_reason"] or "stop"} for one in chunk["choices"]]
    return Completion.model_validate(chunk | {"choices": choices})


# For each route: a request, the type of a whole reply, and the check of a chunk.
ROUTES = {
    CHAT: (
        {"messages": HELLO, "tools": TOOLS, "stream_options": {"include_usage": True}},
        ChatCompletion,
        ChatCompletionChunk.model_validate,
    ),
    COMPLETIONS: ({"prompt": "Hi", "logprobs": 2}, Completion, completion_chunk),
    RESPONSES: (
        {"input": "Hi", "tools": [{"type": "function", **FUNCTION}]},
        Response,
        EVENT.validate_python,
    ),
    "/api/chat": (
        {"messages": HELLO, "tools": TOOLS},
        ollama.ChatResponse,
        ollama.ChatResponse.model_validate,
    ),
    "/api/generate": (
        {"prompt": "Hi"},
        ollama.GenerateResponse,
        ollama.GenerateResponse.model_validate,
    ),
}
SHORT = {"max_tokens": 9, "max_output_tokens": 9, "num_predict": 9}


@pytest.fixture
def server(serve, tiny, puppet):
    Store().pull(tiny(), name="thinker", template=THINKER)
    puppet.says(f"{THOUGHT}</think>So it is. {CALL}")
    return serve(heartbeat_seconds=0.01)


def ask(path, **more):
    return {"model": "thinker", "num_ctx": 512, **ROUTES[path][0], **more}


def validated(path, reply, stream):
    assert reply.status_code == 200, reply.text
    _, whole, check = ROUTES[path]
    return list(map(check, lines(reply))) if stream else [whole.model_validate(reply.json())]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_answers(server, path, stream):
    extras = {"top_logprobs": 2, "return_progress": True, "preview": True}
    for more in ({}, SHORT, extras, {"chunking": "phrase"}):
        assert validated(path, server.post(path, **ask(path, stream=stream, **more)), stream)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
def test_cancelled_answers(server, puppet, path, stream):
    puppet.allow(30)
    with ThreadPoolExecutor() as pool:
        asked = pool.submit(server.post, path, **ask(path, stream=stream, generation_id=ID))
        puppet.wait_until_held()
        pool.submit(server.http.delete, OWN)
        engine = server.service.residents.all[0].model.engine
        eventually(lambda: not engine._commands.empty())
        puppet.free()
    assert validated(path, asked.result(), stream)
    assert "cancelled" in asked.result().text


@pytest.mark.parametrize(
    "more",
    [
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}}},
        {"text": {"format": {"type": "json_object"}}},
        {"tool_choice": {"type": "function", "name": "f"}},
        {"tools": [{"type": "function", "name": "f", "description": None}], "instructions": "Be."},
    ],
)
def test_what_a_response_repeats_of_its_request(server, more):
    reply = server.post(RESPONSES, **ask(RESPONSES, max_output_tokens=0, **more))
    assert validated(RESPONSES, reply, stream=False)[0].tools[0].name == "f"


@pytest.mark.parametrize(
    ("error", "code"),
    [(EngineError("It broke."), None), (ContextOverflowError(9, 8), "context_length_exceeded")],
)
def test_streams_that_fail(server, monkeypatch, error, code):
    def failing(*_):
        raise error

    monkeypatch.setattr(LlamaModel, "forward", failing)
    for path in (CHAT, COMPLETIONS):
        *_, last = lines(server.post(path, **ask(path, stream=True)))
        assert ErrorObject.model_validate(last["error"]).code == code
    reply = server.post(RESPONSES, **ask(RESPONSES, stream=True))
    *_, told, failed = validated(RESPONSES, reply, stream=True)
    assert (told.type, told.code, failed.response.status) == ("error", code, "failed")


@pytest.mark.parametrize("chunking", ["token", "sentence"])
def test_usage_counts_the_thinking_and_the_cache(server, chunking):
    first, again = (
        Response.model_validate(server.post(RESPONSES, **ask(RESPONSES, chunking=chunking)).json())
        for _ in range(2)
    )
    read = first.usage.input_tokens
    assert first.usage.output_tokens_details.reasoning_tokens == len(THOUGHT)
    for response, cached in ((first, 0), (again, read - 1)):
        details = response.usage.input_tokens_details
        assert (details.cached_tokens, details.cache_write_tokens) == (cached, read - cached)
    usage = server.post(CHAT, **ask(CHAT, n=2, chunking=chunking)).json()["usage"]
    assert usage["completion_tokens_details"]["reasoning_tokens"] == 2 * len(THOUGHT)


@pytest.mark.parametrize("command", ["resume", "cancel"])
def test_usage_outlives_a_restart(server, serve, command):
    asked = ask(CHAT, stream=True, generation_id=ID, pause_after_chunk=True)
    with server.http.stream("POST", CHAT, json=asked):
        eventually(lambda: server.http.get(OWN).json()["state"] == "paused")
    server.stop()
    later = serve()
    if command == "resume":
        later.post(f"{OWN}/resume", pause_after_chunk=False)
    else:
        later.http.delete(OWN)
    *_, last = lines(later.http.get(f"{OWN}/stream"))
    read = later.post(CHAT, **ask(CHAT)).json()["usage"]["prompt_tokens"]
    assert last["usage"]["prompt_tokens"] == read
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_models_and_embeddings(server, tmp_path):
    Store().pull(write_bert(tmp_path / "bert").folder, name="embedder")
    reply = server.post("/v1/embeddings", model="embedder", input="a")
    assert CreateEmbeddingResponse.model_validate(reply.json()).data
    assert ollama.EmbedResponse(**server.post("/api/embed", model="embedder", input="a").json())
    assert ollama.EmbeddingsResponse(
        **server.post("/api/embeddings", model="embedder", prompt="a").json()
    )
    listed = server.http.get("/v1/models").json()["data"]
    assert len(list(map(Model.model_validate, listed))) == 3
    assert Model.model_validate(server.http.get("/v1/models/tiny").json()).id == "tiny"
    assert len(ollama.ListResponse(**server.http.get("/api/tags").json()).models) == 3
    assert len(ollama.ProcessResponse(**server.http.get("/api/ps").json()).models) == 1
    assert ollama.ShowResponse(**server.post("/api/show", model="tiny").json()).modelinfo
