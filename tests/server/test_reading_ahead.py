"""Prompts that are read ahead or kept over a restart, and answers that are cut off."""

import pytest

import tenuto
from support.serving import HELLO, eventually, leave_paused, lines
from support.tiny import write_tiny
from tenuto.cli import main
from tenuto.core.options import Limits, LoadOptions
from tenuto.store import Store

LONG = [{"role": "user", "content": "word " * 60}]
ID = "a-generation-of-my-own"


def timings(server, messages, **more):
    ask = {"model": "tiny", "messages": messages, "stream": False, "num_predict": 3} | more
    return server.post("/api/chat", **ask).json()["timings"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/api/chat", {"messages": LONG, "options": {"prepare": True}}),
        ("/api/generate", {"prompt": LONG[0]["content"], "prepare": True}),
        ("/v1/chat/completions", {"messages": LONG, "max_tokens": 0}),
        ("/v1/chat/completions", {"messages": LONG, "max_completion_tokens": 9, "prepare": True}),
        ("/v1/responses", {"input": LONG, "max_output_tokens": 0}),
        ("/v1/messages", {"messages": LONG, "max_tokens": 0}),
    ],
)
def test_each_api_can_read_ahead(server, path, fields):
    read = server.post(path, model="tiny", stream=False, **fields).json()["timings"]
    assert (read["prompt_n"] > 300, read["predicted_n"]) == (True, 0)
    assert timings(server, LONG)["prompt_n"] == 1


def test_a_connected_model_prepares_and_is_interrupted(server, puppet):
    puppet.says("One. Two. Three.")
    with tenuto.connect(server.url, "tiny") as model:
        assert model.prepare(LONG).result().tokens == ()
        reply = model.chat(LONG)
        assert next(reply.phrases(unit="sentence")) == "One. "
        assert reply.interrupt()["content"] == "One."


@pytest.mark.parametrize(("heard", "text"), [(None, "One fish."), (3, "One")])
def test_an_interruption_leaves_nothing_behind(server, puppet, home, heard, text):
    puppet.says("One fish. Two fish. Red fish.")
    leave_paused(server, {"model": "tiny", "messages": HELLO, "generation_id": ID})
    server.post(f"/api/generations/{ID}/pause", release="memory")
    reply = server.post(f"/api/generations/{ID}/interrupt", heard=heard)
    assert reply.json() == {"message": {"role": "assistant", "content": text}}
    assert server.http.get(f"/api/generations/{ID}").status_code == 404
    assert not [path for path in home.glob("paused/**/*") if path.is_file()]


def test_a_paused_answer_can_end_with_its_connection(server, puppet):
    puppet.says("One fish. Two fish. Red fish.")
    ask = {"model": "tiny", "messages": HELLO, "pause_after_chunk": True}
    with server.http.stream(
        "POST", "/api/chat", json=ask | {"cancel_on_disconnect": True}
    ) as reply:
        next(chunk for chunk in lines(reply) if chunk["message"]["content"])
    eventually(lambda: not server.http.get("/api/generations").json()["generations"])


def test_a_restart_forgets_no_prompt_but_clearing_does(serve, monkeypatch, capsys):
    def run(*words):
        with pytest.raises(SystemExit, match="0"):
            main(words)
        return capsys.readouterr().out

    timings(first := serve(), LONG)
    first.stop()
    second = serve()
    assert timings(second, LONG)["prompt_n"] == 1
    monkeypatch.setenv("TENUTO_HOST", second.url)
    assert "Prompt cache: 0 B in RAM, 3" in run("ps")
    run("cache", "--clear")
    assert "Prompt cache" not in run("ps") and timings(second, LONG)["cache_n"] == 0


def test_more_visitors_than_slots_all_find_their_conversations(serve, puppet):
    puppet.says("Yes")
    server = serve(limits=Limits(parallel=2))
    turns = [[{"role": "user", "content": f"{n} " * 30}] for n in range(9)]
    for messages in turns:
        timings(server, messages, num_predict=9)
    more = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"}]
    assert {timings(server, messages + more)["prompt_n"] for messages in turns} == {25}


def test_a_long_default_context_gives_way_to_another_model(serve, tmp_path):
    for name in "ab":
        keys = {"llama.context_length": 10**6}
        Store().pull(write_tiny(tmp_path / f"{name}.gguf", keys=keys), name=name)

    def contexts(server, name, **more):
        timings(server, HELLO, model=name, **more)
        return {
            m["name"][0]: m["context_length"] for m in server.http.get("/api/ps").json()["models"]
        }

    assert contexts(serve(), "a") == {"a": 65536}
    small = serve(options=LoadOptions(memory_limit="90MB", threads=1))
    assert 8192 < contexts(small, "a")["a"] < 65536
    both = contexts(small, "b")
    assert both.keys() == {"a", "b"} and min(both.values()) >= 8192
    assert contexts(small, "a").keys() == {"a", "b"}
    assert contexts(small, "b", num_ctx=28000)["b"] == 28000
