"""`tenuto.connect` against a real server, beside `tenuto.load` on the same weights."""

import asyncio
import gc
import math
import socket
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

import tenuto
from support.servers import FileServer, Registry, closed_address
from support.serving import eventually
from tenuto.api.control import Control
from tenuto.api.remote import connection
from tenuto.engine.saving.file import read_saved
from tenuto.store import Store

STORY = "It rained all day. We stayed inside. Then the sun came out."
LONG = {"max_tokens": 40, "ignore_eos": True, "seed": 1}


@pytest.fixture
def model(server):
    with tenuto.connect(server.url) as model:
        yield model


@pytest.fixture
def local(server):
    with tenuto.load("tiny") as model:
        yield model


def untimed(result):
    return replace(result, timings=None)


def state_on(server, reply):
    return server.http.get(f"/api/generations/{reply.id}").json()["state"]


@pytest.fixture
def puppet(puppet, monkeypatch):
    """A pause frees it, so a step that is held ends only once the pause is waiting for it."""
    pause = Control.pause

    def freeing(control, reason):
        pausing = pause(control, reason)
        puppet.free()
        return pausing

    monkeypatch.setattr(Control, "pause", freeing)
    return puppet


def paused_midway(model, puppet):
    puppet.allow(5)
    reply = model.complete("Once", **LONG)
    puppet.wait_until_held()
    reply.pause()
    return reply


def test_it_is_the_same_model(model, local):
    for name in ("name", "context", "defaults", "system", "exact", "kernels"):
        assert getattr(model, name) == getattr(local, name)
    for markers in (False, True):
        text = "é<|im_end|>\u2028"
        assert model.tokenize(text, markers=markers) == local.tokenize(text, markers=markers)
    assert model.detokenize(iter(model.tokenize("héllo"))) == local.detokenize(
        local.tokenize("héllo")
    )
    assert model.stats().cells > 0


@pytest.mark.parametrize(
    "ask",
    [
        lambda m: m.chat("Hi", system="Be brief.", top_logprobs=2, **LONG),
        lambda m: m.chat([tenuto.Message("critic", "Hm \ud800")], stop=iter(["zz"]), **LONG),
        lambda m: m.chat("Hi", format={"type": "boolean"}, seed=2**64 - 1, max_tokens=30),
        lambda m: m.complete(range(5, 9), logit_bias={7: -math.inf}, **LONG),
        lambda m: m.chat([{"role": r, "content": "x" * 150} for r in ["user", "ai"] * 3], **LONG),
    ],
)
def test_it_gives_the_same_answers(model, local, ask):
    there, here = list(ask(model).events()), list(ask(local).events())
    assert untimed(there[-1].result) == untimed(here[-1].result)
    for kind in (tenuto.Text, tenuto.Notice):
        assert [e for e in there if type(e) is kind] == [e for e in here if type(e) is kind]
    assert any(isinstance(event, tenuto.PromptProgress) for event in there)


def test_it_raises_the_same_errors(model, local):
    for ask in (
        lambda m: m.chat("x" * 600),
        lambda m: m.chat("Hi", temperature=-1),
        lambda m: m.chat("Hi", tempo=1),
        lambda m: m.chat([]),
        lambda m: m.chat("Hi", think=True),
        lambda m: m.chat("Hi", tool_choice="required"),
        lambda m: m.complete([10**6]),
        lambda m: m.complete([]),
        lambda m: m.detokenize([-1]),
    ):
        with pytest.raises(tenuto.TenutoError) as there:
            ask(model)
        with pytest.raises(tenuto.TenutoError) as here:
            ask(local)
        assert (there.type, there.value.args) == (here.type, here.value.args)


def test_tool_calls_arrive_with_asyncio(model, puppet):
    puppet.says('Well.<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>')

    async def ask():
        reply = model.chat("Time?", tools=iter([{"function": {"name": "clock"}}]))
        return "".join([text async for text in reply]), await reply

    text, result = asyncio.run(ask())
    assert (text, [call.name for call in result.tool_calls]) == ("Well.", ["clock"])


def test_the_server_rests_during_each_phrase(server, model, puppet):
    puppet.says(STORY)
    puppet.allow(40)
    reply = model.chat("Tell")
    phrases = [(text, reply.state, state_on(server, reply)) for text in reply.phrases(pause=True)]
    assert phrases[0] == ("It rained all day. ", "paused", "paused")
    assert "".join(phrase for phrase, *_ in phrases) == STORY


@pytest.mark.parametrize("release", ["compute", "memory"])
def test_a_paused_reply_is_saved_and_goes_on(server, model, puppet, release, home, tmp_path):
    whole = model.complete("Once", **LONG).result()
    reply = paused_midway(model, puppet)
    assert reply.pause(release) is None
    (listed,) = server.http.get("/api/generations").json()["generations"]
    assert (reply.state, listed["on_disk"]) == ("paused", release == "memory")
    reply.save(path := tmp_path / "story")
    assert 0 < len(read_saved(path).sequence.answer) < len(whole.tokens)
    assert not read_saved(path).has_state
    assert str(Store().find("tiny").path.parent).encode() not in path.read_bytes()
    reply.resume()
    assert "".join(reply) == whole.text
    assert tenuto.restore(path).result().tokens == whole.tokens


def test_all_is_harmless_after_the_end(model, tmp_path):
    reply = model.complete("Once", **LONG)
    result = reply.result()
    reply.pause("memory"), reply.resume(), reply.cancel(), reply.save(tmp_path / "done")
    assert reply.state == "done"
    assert tenuto.restore(tmp_path / "done").result().tokens == result.tokens


@pytest.mark.parametrize("how", ["cancel", "drop", "close"])
def test_a_paused_reply_is_cancelled(server, model, puppet, how):
    reply = paused_midway(model, puppet)
    path = f"/api/generations/{reply.id}"
    if how == "drop":
        del reply
        gc.collect()
    else:
        reply.cancel() if how == "cancel" else model.close()
        assert reply.result().finish_reason == reply.state == "cancelled"
    eventually(lambda: server.http.get(path).json()["state"] == "cancelled")


def test_one_on_disk_outlives_its_client(server, model, puppet):
    reply = paused_midway(model, puppet)
    reply.pause("memory")
    path = f"/api/generations/{reply.id}"
    model.close()
    del reply
    eventually(lambda: all(thread.name != "tenuto-reply" for thread in threading.enumerate()))
    assert server.http.get(path).json()["state"] == "paused"
    with pytest.raises(tenuto.EngineError, match="closed"):
        model.chat("Hi")


def test_the_model_is_the_loaded_one_or_is_named(server, tiny):
    Store().pull(tiny(), name="other")
    with pytest.raises(tenuto.ModelNotFoundError, match="other:latest, tiny:latest"):
        tenuto.connect(server.url)
    assert tenuto.connect(f"{server.url}/v1", "other", context=64).context == 64
    assert tenuto.connect(server.url).name == "other"
    with pytest.raises(tenuto.SettingsError, match="paths and URLs"):
        tenuto.connect(server.url, str(tiny()))


def test_a_missing_model_is_pulled_by_the_server(server, tiny, monkeypatch):
    with FileServer() as storage, Registry(storage) as registry:
        monkeypatch.setenv("TENUTO_REGISTRY", registry.url)
        registry.publish("library/new:latest", model=tiny().read_bytes())
        events = []
        assert tenuto.connect(server.url, "new", progress=events.append).name == "new"
        assert any(event.task.startswith("Downloading new") for event in events)
        with pytest.raises(tenuto.ModelNotFoundError):
            tenuto.connect(server.url, "absent")
    with pytest.raises(tenuto.DownloadError, match="Cannot reach"):
        tenuto.connect(server.url, "unreachable")


def test_the_key_and_the_address_come_from_the_environment_and_no_proxy_does(serve, monkeypatch):
    monkeypatch.setenv("TENUTO_HOST", serve(api_key="sesame").url)
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, closed_address())
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(tenuto.ServerError, match="API key"):
        tenuto.connect()
    assert tenuto.connect(api_key="sesame").name == "tiny"
    monkeypatch.setenv("TENUTO_API_KEY", "sesame")
    assert tenuto.connect().name == "tiny"


def test_no_server_another_program_and_a_mute_one(monkeypatch):
    with pytest.raises(tenuto.ServerError, match="tenuto serve"):
        tenuto.connect()
    with FileServer() as other, pytest.raises(tenuto.ServerError, match="not a Tenuto server"):
        tenuto.connect(other.url)
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(connection, "CHECK_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        server = connection.Connection(f"127.0.0.1:{mute.getsockname()[1]}")
        with pytest.raises(tenuto.ServerError, match="silent"):
            server.call("POST", "/api/generations", {})


def test_a_stream_that_falls_silent_fails(serve, puppet, monkeypatch):
    model = tenuto.connect(serve(heartbeat_seconds=600).url)
    puppet.allow(0)
    monkeypatch.setattr(connection, "SILENCE_SECONDS", 0.3)
    with pytest.raises(tenuto.ServerError, match="silent"):
        model.complete("Once").result(60)


def test_a_server_that_stops_says_so(server, model, puppet):
    reply = paused_midway(model, puppet)
    server.stop()
    with pytest.raises(tenuto.LimitError, match=f"shutting down.*{reply.id}"):
        reply.result(60)
    with pytest.raises(tenuto.ServerError):
        model.chat("Hi")


def test_a_client_is_light_and_cancels_what_it_leaves_paused(server, puppet):
    puppet.says(STORY)
    puppet.allow(3)
    program = (
        "import sys, tenuto; reply = tenuto.connect(sys.argv[1]).chat('Hi'); reply.pause();"
        "print(isinstance(reply, tenuto.Reply), {'llama_cpp', 'fastapi'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", program, server.url]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("True set()\n", "")
    assert server.http.get("/api/generations").json() == {"generations": []}


FORKING = """
import os, sys, tenuto
model = tenuto.connect(sys.argv[1], "tiny")
reply = model.chat("Hi", max_tokens=400, ignore_eos=True)
reply.pause()
if not os.fork():
    for use in (model.stats, reply.pause):
        try:
            use()
        except tenuto.EngineError as error:
            print("fork" in str(error))
    model.close()
    sys.exit(print(len(tenuto.connect(sys.argv[1], "tiny").chat("Hi", max_tokens=0).result().text)))
os.wait()
reply.resume()
print(len(reply.result().tokens))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_fork_is_refused_its_parents_connection_and_makes_its_own(server):
    command = [sys.executable, "-c", FORKING, server.url]
    assert subprocess.check_output(command, text=True).split() == ["True", "True", "0", "400"]
