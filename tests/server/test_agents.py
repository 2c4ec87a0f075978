"""What coding agents need of /v1/responses, and `tenuto launch`."""

import json
import os
import sys

import openai
import pytest

from support.serving import lines
from tenuto.cli import main
from tenuto.core.options import LoadOptions
from tenuto.server.apis.openai.responses import stored

EMPTY = {"type": "object", "properties": {}}
FUNCTION = {"type": "function", "name": "now", "parameters": EMPTY}
GROUP = {"type": "namespace", "name": "clock", "description": "Time", "tools": [FUNCTION]}
PATCH = {"type": "custom", "name": "patch"}
PATCH["format"] = {"type": "grammar", "syntax": "regex", "definition": "[+]a{3}"}


@pytest.fixture
def client(serve):

    server = serve(options=LoadOptions(context=2048))
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def only(*tools):
    return {"type": "allowed_tools", "mode": "required", "tools": list(tools)}


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (only(GROUP), {"type": "function_call", "name": "now", "namespace": "clock"}),
        (only({"type": "function", "name": "now"}), {"name": "now", "namespace": None}),
        ({"type": "custom", "name": "patch"}, {"type": "custom_tool_call", "input": "+aaa"}),
    ],
)
def test_each_kind_of_tool_is_called_in_its_own_form_and_read_back(client, choice, expected):
    tools = [FUNCTION, GROUP, PATCH, {"type": "web_search"}]
    ask = {"model": "tiny", "tools": tools, "parallel_tool_calls": False, "temperature": 0}
    *_, last = client.responses.create(input="Hi", tool_choice=choice, stream=True, **ask)
    openai.types.responses.Response.model_validate(last.response.to_dict())
    (call,) = last.response.output
    assert {name: getattr(call, name) for name in expected} == expected
    assert any("'web_search', and was left out" in notice for notice in last.response.notices)
    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "ok"}
    whole = client.responses.create(
        input=[{"role": "user", "content": "Hi"}, call, result], max_output_tokens=5, **ask
    )
    chained = client.responses.create(
        input=[result], previous_response_id=last.response.id, max_output_tokens=5, **ask
    )
    assert (chained.output_text, chained.timings["prompt_n"]) == (whole.output_text, 1)


def test_hosted_tools_alone_are_left_out(client):
    reply = client.responses.create(
        model="tiny", input="Hi", tools=[{"type": "web_search"}], max_output_tokens=1
    )
    assert reply.notices == ["tools[0] is no function but 'web_search', and was left out."]


def test_a_response_is_kept_unless_that_is_declined_or_it_is_deleted_or_old(client, monkeypatch):
    def made(**more):
        return client.responses.create(model="tiny", input="Hi", max_output_tokens=2, **more)

    kept, declined, deleted = made(), made(store=False), made()
    assert client.responses.retrieve(kept.id).output == kept.output
    client.responses.delete(deleted.id)
    count = client.responses.input_tokens.count(
        model="tiny", input="Hi", previous_response_id=kept.id
    )
    assert count.input_tokens == made(previous_response_id=kept.id).usage.input_tokens
    for gone in (declined, deleted, kept):
        monkeypatch.setattr(stored, "MAX_CHARS", 0 if gone is kept else 2**20)
        with pytest.raises(openai.BadRequestError) as raised:
            made(previous_response_id=gone.id)
        assert raised.value.code == "previous_response_not_found"


def test_a_long_prompt_is_bridged_by_events(serve, puppet):
    puppet.allow(0)
    body = {"model": "tiny", "input": "Hi", "stream": True}
    with serve(heartbeat_seconds=0.01).http.stream("POST", "/v1/responses", json=body) as reply:
        events = lines(reply)
        assert [next(events)["type"] for _ in range(4)][1:] == ["response.in_progress"] * 3


@pytest.fixture
def launch(serve, monkeypatch, capfd):
    url = serve(api_key="s3cret").url
    monkeypatch.setenv("TENUTO_HOST", url)
    monkeypatch.setenv("TENUTO_API_KEY", "s3cret")

    def run(*words):
        with pytest.raises(SystemExit) as ended:
            main(["launch", *words])
        return url, ended.value.code, *capfd.readouterr()

    return run


@pytest.mark.parametrize("agent", ["codex", "claude", "opencode"])
def test_an_agent_gets_the_server_and_no_file_changes(launch, agent, tmp_path, monkeypatch, home):
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], {**os.environ}])); sys.exit(3)"
    (tmp_path / agent).write_text(f"#!{sys.executable}\n{script}")
    (tmp_path / agent).chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    url, status, out, err = launch(agent, "--", "-p", "a b; $c")
    words, variables = json.loads(out)
    added = json.dumps([words, [v for k, v in variables.items() if os.environ.get(k) != v]])
    assert (status, words[-2:], "context of 512" in err) == (3, ["-p", "a b; $c"], True)
    assert all(text in added for text in (url, "tiny:latest", "512")) and "s3cret" not in words
    assert [path.name for path in home.parent.iterdir()] == ["tenuto"]
    printed = launch(agent, "--print")[2]
    assert url in printed and "s3cret" not in printed and '"$TENUTO_API_KEY"' in printed


def test_an_agent_that_is_missing_or_unknown(launch, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "npm install -g @openai/codex" in launch("codex")[3]
    assert "opencode" in launch("vim")[3]
