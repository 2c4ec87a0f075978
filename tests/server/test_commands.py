"""The commands that talk to a server: run, ps and stop."""

import io
import json
import subprocess
import sys

import pytest

import tenuto
from support.parrot import as_current
from support.servers import FileServer, closed_address
from support.serving import eventually
from tenuto.api.remote import probe
from tenuto.api.remote.connection import Connection
from tenuto.api.remote.peers import OpenAI
from tenuto.api.remote.third_party import ThirdPartyModel
from tenuto.cli import main
from tenuto.cli.chat import ChatLoop
from tenuto.cli.transcript import ChatState
from tenuto.store import Store

THINKER = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"
SHORT = ("Hi", "--max-tokens", "4", "--seed", "1")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def found(server, monkeypatch):
    monkeypatch.setenv("TENUTO_HOST", server.url)
    return server


@pytest.fixture(params=["tenuto", "ollama", "openai"])
def host(request, server, monkeypatch):
    """Without its own header, our server is taken for an Ollama."""
    if request.param == "ollama":
        monkeypatch.setattr(probe, "VERSION_HEADER", "X-Absent")
    return server.url + ("/v1" if request.param == "openai" else "")


def test_run_uses_the_server_only_for_what_it_takes(found, command, tiny):
    answers = set()
    for local in (["tiny", "--local"], ["tiny", "--threads", 1], [tiny()]):
        answers.add(json.loads(command("run", *local, *SHORT, "--json")[1])["text"])
    assert command("run", "tiny", *SHORT, "--template", "plain")[0] == 0
    assert found.loaded() == []
    there = command("run", "tiny", *SHORT, "--json", "--context", 64, "--keep-alive", -1)[1]
    assert answers == {json.loads(there)["text"]}
    assert command("ps")[1].splitlines()[1].split()[-2:] == ["64", "Forever"]


def test_run_leaves_another_program_alone(command, tiny, monkeypatch):
    Store().pull(tiny(), name="tiny")
    with FileServer() as other:
        other.files["/"] = b"Ollama is running"
        monkeypatch.setenv("TENUTO_HOST", other.url)
        assert command("run", "tiny", *SHORT)[0] == 0


def test_the_look_for_a_server_imports_no_client():
    program = (
        "import sys; from tenuto.api.remote.probe import running_server;"
        "print(running_server(), {'httpx', 'http.client'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "None set()\n"


def test_a_server_that_was_not_asked_for_names_the_way_around_it(serve, command, monkeypatch):
    monkeypatch.setenv("TENUTO_HOST", serve(api_key="sesame").url)
    status, _, err = command("run", "tiny", "Hi")
    assert (status, "TENUTO_API_KEY" in err, "--local" in err) == (1, True, True)


def test_every_kind_of_host_thinks_and_counts(host, command, puppet, tiny):
    Store().pull(tiny(), name="thinker", template=THINKER)
    puppet.says("<think>Hm\x1b.</think>Yes\u2028.")
    status, out, err = command("run", "thinker", "Hi", "--think", "--host", host)
    assert (status, out) == (0, "Yes\u2028.\n")
    assert "Hm\\x1b.\n" in err
    options = ["--think", "--host", host, "--json", "--max-tokens", 10]
    result = json.loads(command("run", "thinker", "Hi", *options)[1])
    assert (result["thinking"], result["finish_reason"]) == ("Hm\x1b", "length")
    assert (result["timings"]["predicted_n"], result["tool_calls"]) == (10, [])


def test_every_kind_of_host_follows_a_schema_and_refuses_clearly(host, command, tmp_path):
    schema = json.dumps({"enum": [{"a": 1}]})
    (file := tmp_path / "schema.json").write_text(schema)
    for given in (schema, file):
        assert json.loads(command("run", "tiny", "Hi", "--format", given, "--host", host)[1]) == {
            "a": 1
        }
    status, out, err = command("run", "tiny", "x" * 600, "--host", host)
    assert (status, out, "context holds 512" in err) == (1, "", True)


def test_a_chat_with_a_foreign_server_and_its_cancelling(server, puppet, capsys):
    model = ThirdPartyModel(Connection(server.url), OpenAI("/v1/chat/completions"), "tiny")
    puppet.says("Hello there.")
    ChatLoop(as_current(model), transcript := ChatState()).run(
        ["a", "/set max_tokens 2", "b", "/stats"]
    )
    assert [message.content for message in transcript.messages] == ["a", "Hello there.", "b", "He"]
    assert server.url in capsys.readouterr().err
    puppet.allow(3)
    reply = model.chat("Hi")
    next(iter(reply))
    reply.cancel()
    assert reply.result().finish_reason == "cancelled"
    eventually(
        lambda: not any(tracked._readers for tracked in list(server.service.requests.working))
    )


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["run", "m", "Hi", "--format", "jsno"], "json, a JSON schema, or a file"),
        (["run", "m", "Hi", "--format", "{a}"], "not JSON"),
        (["run", "m", "Hi", "--host", closed_address(), "--local"], "contradict"),
        (["run", "m", "Hi", "--host", closed_address(), "--threads", 1], "decides how"),
        (["run", "m", "Hi", "--host", "ftp://x"], "not a server's address"),
        (["ps"], "tenuto serve"),
        (["ps", "--generations"], "tenuto serve"),
        (["stop", "m"], "tenuto serve"),
    ],
)
def test_a_mistake_is_explained(command, arguments, problem):
    status, out, err = command(*arguments)
    assert (status, out, problem in err) == (1, "", True)


def test_ps_and_stop(found, command, puppet):
    model = tenuto.connect()
    puppet.allow(0)
    reply = model.chat("Hi", max_tokens=2)
    models, generations = command("ps", "--generations")[1].split("\n\n")
    assert models.splitlines()[1].startswith("tiny")
    assert generations.splitlines()[1].startswith(reply.id[:6])
    assert json.loads(command("ps", "--json")[1])["models"][0]["context_length"] == 512
    puppet.free()
    reply.result()
    assert command("stop", "tiny") == (0, "", "")
    eventually(lambda: not found.loaded())
    assert "not found" in command("stop", "absent")[2]
