"""Pause, resume, attach and cancel; disconnects; and what outlives the server."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import ollama
import openai
import pytest

from support.serving import HELLO, eventually, leave_paused, lines, said, sent
from tenuto.backend.llama import LlamaModel
from tenuto.core.errors import EngineError
from tenuto.core.options import Limits
from tenuto.engine.engine import Engine
from tenuto.engine.saving import paused_store
from tenuto.store import Store

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
SENTENCES = ["It is 🎉 time. ", "Dr. Who came, and went. ", "The end."]
STORY = "".join(SENTENCES)
ASK = {"model": "tiny", "messages": HELLO, "generation_id": ID}
RANDOM = {"seed": 9, "num_predict": 200, "ignore_eos": True, "temperature": 1.5}


def state(server):
    return server.http.get(OWN).json().get("state")


def rest(server, offset=0):
    return list(lines(server.http.get(f"{OWN}/stream", params={"offset": offset})))


def test_ollamas_client_hears_a_sentence_at_a_time(server, puppet):
    puppet.says(STORY)
    options = {"chunking": "sentence", "pause_after_chunk": True, "generation_id": ID}
    heard = []
    for chunk in ollama.Client(server.url).chat("tiny", HELLO, stream=True, options=options):
        if not chunk.message.content:
            continue
        heard.append(chunk.message.content)
        if len(heard) < len(SENTENCES):
            status, engine = (
                server.http.get(OWN).json(),
                server.service.residents.all[0].model.engine,
            )
            assert (status["state"], status["text"]) == ("paused", "".join(heard))
            assert engine.call(engine.stats).result().running == 0
            assert len(server.service.requests.working) == 1
        server.post(f"{OWN}/resume")
    assert heard == SENTENCES
    assert server.http.get(OWN).json() == {
        "state": "done",
        "text": STORY,
        "tokens": len(STORY.encode()),
    }


@pytest.mark.parametrize("restored", [False, True])
def test_nothing_is_computed_beyond_the_token_that_ends_a_chunk(
    server, puppet, monkeypatch, restored
):
    """Even by a model that is done with all that it may do before the server looks again."""
    submit = Engine.submit

    def overtaking(engine, job):
        submit(engine, job)
        eventually(lambda: job.pauses or job.finished)

    monkeypatch.setattr(Engine, "submit", overtaking)
    puppet.says(STORY)
    text = leave_paused(server, ASK)
    if restored:
        server.post(f"{OWN}/pause", release="memory")
        server.post(f"{OWN}/resume")
        eventually(lambda: server.http.get(OWN).json()["text"] != text)
        text = server.http.get(OWN).json()["text"]
    (tracked,) = server.service.requests.working
    control = tracked.controls[0]
    eventually(lambda: control._host.engine.step_began is None)
    assert len(control._job.sequence.answer) == len(text.encode()) + 1


@pytest.mark.parametrize("release", ["compute", "memory"])
def test_a_pause_loses_nothing_and_a_stream_can_be_attached_again(server, puppet, release):
    expected = said(lines(server.post("/api/chat", **ASK, options=RANDOM)))
    puppet.allow(20)
    with server.http.stream("POST", "/api/chat", json=ASK | {"options": RANDOM}) as reply:
        assert reply.headers["x-generation-id"] == ID
        puppet.wait_until_held()
        with ThreadPoolExecutor() as pool:
            pausing = pool.submit(server.post, f"{OWN}/pause", release=release)
            eventually(lambda: state(server) == "paused")
            assert not pausing.done()  # the step is not over
            puppet.free()
    steps, status = puppet.steps, pausing.result().json()
    assert status["state"] == state(server) == "paused"
    assert 0 < status["tokens"] <= 21
    assert puppet.steps == steps

    server.post(f"{OWN}/resume")
    assert expected[:5] + said(rest(server, 5)) == said(rest(server)) == expected
    eventually(lambda: not list(paused_store.folder().rglob("*.*")))


@pytest.mark.parametrize("offset", [0, 6, 7, 15, len(STORY), 999])
def test_an_offset_counts_code_points_in_the_first_requests_format(server, puppet, offset):
    puppet.says(STORY)
    server.post("/v1/chat/completions", **ASK, chunking="sentence")
    chunks = rest(server, offset)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == STORY[offset:]
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_heartbeats_keep_real_clients_waiting(serve, puppet):
    server = serve(heartbeat_seconds=0.01)
    puppet.says(STORY)
    extra = {"generation_id": ID, "pause_after_chunk": True, "return_progress": True}
    chunks = ollama.Client(server.url).chat("tiny", HELLO, stream=True, options=extra)
    text = next(filter(None, (chunk.message.content for chunk in chunks)))
    assert [next(chunks).message.content for _ in range(3)] == ["", "", ""]
    server.post(f"{OWN}/resume", pause_after_chunk=False)
    assert text + "".join(chunk.message.content for chunk in chunks) == STORY

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    stream = client.chat.completions.create(
        model="tiny", messages=HELLO, stream=True, extra_body=extra
    )
    with server.http.stream("GET", f"{OWN}/stream") as beside:
        beats = filter(": keep-alive".__eq__, beside.iter_lines())
        assert len([next(beats) for _ in range(3)]) == 3
        eventually(lambda: state(server) == "paused")
        server.post(f"{OWN}/resume", pause_after_chunk=False)
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == STORY


def test_progress_is_sent_on_request(server):
    ask = ASK | {"messages": [{"role": "user", "content": "x" * 200}], "num_predict": 1}
    chunks = list(lines(server.post("/api/chat", return_progress=True, **ask)))
    progress = [chunk["prompt_progress"] for chunk in chunks if "prompt_progress" in chunk]
    assert [progress[0]["processed"], progress[-1]["processed"]] == [0, progress[0]["total"]]
    assert "prompt_progress" not in server.post("/api/chat", **ask).text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("steps", [0, 12], ids=["reading", "writing"])
def test_a_disconnect_cancels_within_a_step(server, puppet, stream, steps):
    puppet.allow(steps)
    with sent(server, "/api/chat", ASK | {"stream": stream, "options": RANDOM}):
        puppet.wait_until_held()
        eventually(lambda: state(server) == "running")
    engine = server.service.residents.all[0].model.engine
    eventually(lambda: not engine._commands.empty())
    puppet.free()
    eventually(lambda: state(server) == "cancelled")
    assert puppet.steps == steps + 1
    assert not engine.call(lambda: any(r.slots for r in engine.runners.values())).result()


def test_a_disconnect_cancels_one_that_waits_for_its_model(serve, puppet, tiny):
    server = serve(max_models=1)
    Store().pull(tiny("gemma2"), name="other")
    puppet.allow(0)
    with sent(server, "/api/chat", {"model": "tiny", "messages": HELLO}):
        puppet.wait_until_held()
        with sent(server, "/api/chat", ASK | {"model": "other"}):
            eventually(lambda: server.service.residents.all[0].leaving)
            assert state(server) == "queued"
        eventually(lambda: state(server) == "cancelled")
        eventually(lambda: not server.service.residents.all[0].leaving)


@pytest.mark.parametrize("release", ["compute", "memory"])
def test_cancelling_a_paused_one_ends_its_stream_and_frees_its_id(server, puppet, release):
    puppet.says(STORY)
    first = leave_paused(server, ASK)
    server.post(f"{OWN}/pause", release=release)
    assert server.post("/api/chat", **ASK).status_code == 409
    with server.http.stream("GET", f"{OWN}/stream") as reply:
        assert server.http.delete(OWN).json()["state"] == "cancelled"
        chunks = list(lines(reply))
    assert said(chunks).startswith(first)
    assert chunks[-1]["done_reason"] == "cancelled"
    for command in ("pause", "resume"):
        assert server.post(f"{OWN}/{command}").json()["state"] == "cancelled"
    assert said(lines(server.post("/api/chat", **ASK))) == STORY


def test_another_server_resumes_from_a_shared_folder(serve, puppet, monkeypatch, tmp_path):
    monkeypatch.setenv("TENUTO_PAUSED", str(tmp_path / "shared"))
    one, two = serve(), serve()
    puppet.says(STORY)
    first = leave_paused(one, ASK | {"keep_alive": 0})
    one.post(f"{OWN}/pause", release="memory")
    eventually(lambda: not one.loaded())
    assert ID not in "".join(map(str, tmp_path.rglob("*")))
    assert two.http.get(OWN).json()["text"] == first
    (listed,) = two.http.get("/api/generations").json()["generations"]
    assert (listed["id"], listed["on_disk"]) == (ID[:6], True)

    puppet.allow(0)
    two.post(f"{OWN}/resume")
    assert one.post(f"{OWN}/resume").status_code == 409
    two.post(f"{OWN}/resume", pause_after_chunk=False)
    puppet.free()
    chunks = rest(two, len(first))
    assert (first + said(chunks), chunks[-1]["timings"]["prompt_n"]) == (STORY, 0)
    eventually(lambda: one.http.get(OWN).status_code == 404)


def test_a_resume_that_fails_keeps_the_generation(server, puppet, tiny):
    puppet.says(STORY)
    leave_paused(server, ASK)
    server.post(f"{OWN}/pause", release="memory")
    Store().remove("tiny", force=True)
    assert server.post(f"{OWN}/resume").status_code == 404
    Store().pull(tiny(), name="tiny")
    assert state(server) == "paused"
    server.post(f"{OWN}/resume", pause_after_chunk=False)
    assert said(rest(server)) == STORY


def test_a_long_pause_moves_to_disk_and_lets_the_model_go(serve, puppet):
    server = serve(limits=Limits(pause_memory_seconds=0.05), keep_alive=0)
    puppet.says(STORY)
    leave_paused(server, ASK)
    eventually(lambda: not server.loaded())
    server.post(f"{OWN}/resume", pause_after_chunk=False)
    assert said(rest(server)) == STORY


@pytest.mark.parametrize("grace", [0, 60])
def test_a_shutdown_lets_answers_end_or_puts_them_on_disk(serve, puppet, grace):
    server, ask = (
        serve(grace_seconds=grace),
        ASK | {"n": 2, "stream": True, "max_tokens": 300} | RANDOM,
    )

    def texts(chunks):
        choices = [chunk["choices"][0] for chunk in chunks if "choices" in chunk]
        return ["".join(c["delta"]["content"] for c in choices if c["index"] == n) for n in (0, 1)]

    expected = texts(list(lines(server.post("/v1/chat/completions", **ask))))
    puppet.allow(10)
    with (
        server.http.stream("POST", "/v1/chat/completions", json=ask) as reply,
        ThreadPoolExecutor() as pool,
    ):
        puppet.wait_until_held()
        pool.submit(server.stop)
        eventually(lambda: server.http.get("/health").json()["status"] == "stopping")
        assert server.post("/api/chat", model="tiny", messages=HELLO).status_code == 503
        puppet.free()
        chunks = list(lines(reply))
    if not grace:
        assert f"{OWN}/resume" in chunks[-1]["error"]["message"]
        server = serve()
        server.post(f"{OWN}/resume")
        chunks = rest(server)
    assert texts(chunks) == expected


def test_a_failure_after_the_first_byte_ends_the_stream_with_an_error(server, monkeypatch):
    forward, steps = LlamaModel.forward, iter(range(12))

    def failing(model, spans):
        if next(steps, None) is None:
            raise EngineError("It broke.")
        return forward(model, spans)

    monkeypatch.setattr(LlamaModel, "forward", failing)
    with pytest.raises(ollama.ResponseError, match="It broke"):
        list(ollama.Client(server.url).chat("tiny", HELLO, stream=True, options=RANDOM))
    assert server.post("/api/chat", **ASK, stream=False).status_code == 500
    assert state(server) == "failed"


def test_a_step_that_hangs_shows_in_health_and_fails_those_who_wait(serve, puppet):
    server = serve(stall_seconds=0.2)
    assert server.http.get("/health").json()["status"] == "ok"
    puppet.allow(0)
    assert "stopped answering" in server.post("/api/chat", **ASK, stream=False).json()["error"]
    health = server.http.get("/health")
    assert (health.status_code, health.json()["status"]) == (503, "stalled")
    puppet.free()
    eventually(lambda: server.http.get("/health").status_code == 200)


def test_a_crowd_gets_its_own_answers_or_503(serve):
    server = serve(limits=Limits(parallel=8, max_queue=40))

    def body(n):
        return {
            "model": "tiny",
            "prompt": f"Visitor {n % 20}",
            "options": RANDOM | {"num_predict": 8},
        }

    def ask(n):
        if n % 5 == 0:
            return sent(server, "/api/generate", body(n))  # and never reads
        if n % 5 == 1:
            return sent(server, "/api/generate", body(n)).close()
        return client.post("/api/generate", json=body(n))

    def text(reply):
        return "".join(chunk["response"] for chunk in lines(reply))

    expected = [text(server.post("/api/generate", **body(n))) for n in range(20)]
    many = httpx.Limits(max_connections=200)
    with (
        httpx.Client(base_url=server.url, limits=many, timeout=120) as client,
        ThreadPoolExecutor(200) as pool,
    ):
        replies = list(pool.map(ask, range(200)))
    answered = {n: r for n, r in enumerate(replies) if n % 5 > 1 and r.status_code != 503}
    assert answered
    assert all(text(reply) == expected[n % 20] for n, reply in answered.items())
    (resident,) = server.service.residents.all
    eventually(lambda: not (server.service.requests.working or resident.leases))
    for connection in replies[::5]:
        connection.close()


def test_a_full_queue_is_a_503(serve, puppet):
    server = serve(limits=Limits(parallel=1, max_queue=0))
    puppet.allow(0)
    with sent(server, "/api/chat", ASK):
        puppet.wait_until_held()
        refused = server.post("/v1/chat/completions", model="tiny", messages=HELLO)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
