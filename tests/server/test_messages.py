"""An error speaks of what the client sent, and the log says who met it, without what they sent."""

import logging
import re

import pytest

from support.serving import HELLO, eventually, leave_paused, lines
from tenuto.backend.llama import LlamaModel
from tenuto.core import errors
from tenuto.server.apis.ollama import models
from tenuto.store import Store

CHAT, RESPONSES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/completions"
LONG = "x" * 600
ID = "an-id-of-my-own-choice"
REFUSER = "{{ raise_exception('I do not like ' + messages[0].content) }}"


def ask(server, path, **fields):
    prompts = {RESPONSES: {"input": "Hi"}, COMPLETIONS: {"prompt": "Hi"}}
    body = {"model": "tiny", **prompts.get(path, {"messages": HELLO})} | fields
    return server.http.post(path, json=body)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("path", "fields", "field"),
    [
        (CHAT, {"max_completion_tokens": "many"}, "max_completion_tokens"),
        (CHAT, {"repetition_penalty": 1e6}, "repetition_penalty"),
        (CHAT, {"Presence_Penalty": 1e6}, "presence_penalty"),
        (CHAT, {"stop": 5}, "stop"),
        (CHAT, {"stop": ["x" * 9999]}, "stop"),
        (CHAT, {"tool_choice": "maybe"}, "tool_choice"),
        (CHAT, {"cascade": {"small": "tiny", "threshold": 80}}, "cascade.threshold"),
        (CHAT, {"messages": None}, "messages"),
        (COMPLETIONS, {"logprobs": 99}, "logprobs"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"reasoning": {"effort": 5}}, "reasoning.effort"),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_schema", "schema": nested(40)}}},
            "text.format",
        ),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": nested(40)}}},
            "response_format",
        ),
    ],
)
def test_openais_errors_name_the_field_that_was_sent(server, path, fields, field):
    error = ask(server, path, **fields).json()["error"]
    assert (error["param"], re.split("[ :]", error["message"])[0]) == (field, field)


@pytest.mark.parametrize("options", [{"presence_penalty": 1e6}, {"num_predict": "many"}])
def test_ollamas_errors_name_the_option_that_was_sent(server, options):
    error = ask(server, "/api/chat", options=options).json()["error"]
    assert error.startswith(f"options.{min(options)}")


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        (CHAT, "messages", [{"role": "user", "content": LONG}]),
        (RESPONSES, "input", LONG),
        (COMPLETIONS, "prompt", LONG),
    ],
)
def test_an_overflow_names_the_prompt_and_num_ctx(server, path, field, value):
    error = ask(server, path, **{field: value}).json()["error"]
    assert (error["param"], error["code"]) == (field, "context_length_exceeded")
    assert error["message"].endswith("raise the context (num_ctx).")


def test_a_template_that_refuses_names_no_flag(server, tiny):
    Store().pull(tiny(), name="picky", template=REFUSER)
    error = ask(server, RESPONSES, model="picky").json()["error"]
    assert error["param"] == "input"
    assert error["message"].endswith("give another template with /api/create.")


@pytest.mark.parametrize("path", [CHAT, RESPONSES, "/api/chat"])
def test_every_api_is_told_what_was_decided_for_it(server, path):
    turns = [{"role": role, "content": "x" * 200} for role in ("user", "assistant") * 2] + HELLO
    short = {"max_tokens": 1, "max_output_tokens": 1, "num_predict": 1, "stream": False}
    reply = ask(server, path, messages=turns, input=turns, truncate=True, **short).json()
    (notice,) = reply["notices"]
    assert str(reply["truncated_messages"]) in notice
    assert "notices" not in ask(server, path, **short).json()


def test_an_error_about_a_part_of_a_setting_is_about_that_setting():
    with pytest.raises(errors.SettingsError) as caught, errors.concerning("tools"):
        raise errors.SettingsError("A tool's name must be text.")
    assert caught.value.setting == "tools"


@pytest.fixture
def logged(caplog):
    """`logged(reply)` is the line of that request."""
    caplog.set_level(logging.INFO, "tenuto")

    def find(reply):
        start = f"{reply.headers['x-request-id']} 127.0.0.1 "
        line = eventually(lambda: next((m for m in caplog.messages if m.startswith(start)), None))
        return re.sub(r" \d+\.\d+ s", "", line.removeprefix(start))

    return find


def test_the_log_has_the_client_the_path_the_status_and_the_reason(serve, logged):
    server = serve()
    assert logged(server.post("/v1/files")) == "POST /v1/files 404: HttpError: Not Found"
    assert logged(ask(server, CHAT, top_logprobs=99)) == (
        f"POST {CHAT} 400: SettingsError: top_logprobs must be a whole number from 0 to 20 ..."
    )
    assert logged(server.http.get("/api/ps?key=PRIVATE")) == "GET /api/ps 200"
    refused = serve(api_key="secret").http.get("/api/ps", headers={"x-api-key": "PRIVATE"})
    assert logged(refused).startswith("GET /api/ps 401: HttpError: This server needs its API key")


def test_a_stream_that_fails_is_logged_with_its_reason(server, logged, monkeypatch):
    def failing(*_):
        raise errors.EngineError("It broke.")

    monkeypatch.setattr(LlamaModel, "forward", failing)
    assert logged(ask(server, CHAT, stream=True)) == f"POST {CHAT} 200: EngineError: It broke."


def test_a_bug_is_logged_with_its_place_but_not_its_values(server, logged, monkeypatch, caplog):
    monkeypatch.setattr(models, "look_up", lambda _, name: int(name))
    reply = server.post("/api/show", model="PRIVATE")
    assert logged(reply).startswith("POST /api/show 500: EngineError: Tenuto failed (ValueError)")
    assert f"{reply.headers['x-request-id']} met a bug" in caplog.text
    assert "models.py" in caplog.text and "PRIVATE" not in caplog.text


def test_the_log_holds_nothing_that_a_client_wrote_or_could_use(server, logged, caplog, tiny):
    Store().pull(tiny(), name="picky", template=REFUSER)
    private = [{"role": "user", "content": "PRIVATE"}]
    replies = [
        ask(server, CHAT, model="picky", messages=private),
        ask(server, CHAT, model="PRIVATE\n"),
        ask(server, CHAT, messages=[{"role": ["PRIVATE"], "content": "Hi"}]),
        ask(server, CHAT, messages=[{"role": "user", "content": [{"PRIVATE": 1}]}]),
        ask(server, CHAT, tool_choice="PRIVATE"),
        ask(server, RESPONSES, input=[{"type": "PRIVATE"}]),
        server.http.get(f"/api/generations/{ID}/stream"),
        server.http.put(f"/api/generations/{ID}"),
        server.http.get(f"/v1/responses/resp_{ID}"),
        server.http.get("/x%0Aforged%1B%5B2J%E2%80%A8"),
    ]
    for reply in replies:
        assert not reply.is_success
        assert logged(reply).isprintable()
    assert "PRIVATE" not in caplog.text and ID not in caplog.text


def test_a_shutdown_tells_the_id_to_its_client_and_not_to_the_log(serve, puppet, logged, caplog):
    server = serve()
    puppet.says("One is here. Two is here.")
    leave_paused(server, {"model": "tiny", "messages": HELLO, "generation_id": ID})
    with server.http.stream("GET", f"/api/generations/{ID}/stream") as reply:
        server.stop()
        assert ID in list(lines(reply))[-1]["error"]
    assert "shutting down" in logged(reply) and ID not in caplog.text
