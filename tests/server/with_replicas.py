"""A real server with two replicas. `test_replicas.py` runs this, and the tests go in order."""

import json
import os
import re
import secrets
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import psutil
import pytest

from support.serving import HELLO, Running, eventually, leave_paused, lines, said
from support.tiny import write_tiny
from tenuto.core.options import LoadOptions
from tenuto.store import Store

pytestmark = pytest.mark.skipif("TENUTO_TEST_APART" not in os.environ, reason="Not in a namespace")

KEY = {"authorization": "Bearer secret"}
LONG = {"ignore_eos": True, "num_predict": 2000}
PAUSING = {"ignore_eos": True, "num_predict": 300, "chunking": "token"}


@pytest.fixture(autouse=True)
def home():
    """The session's, which the replicas inherit."""


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.gguf"
    Store().pull(write_tiny(path, keys={"llama.context_length": 4096}), name="tiny")
    with Running(options=LoadOptions(threads=1)) as server:
        yield server


@pytest.fixture(scope="module")
def fleet(single):
    options = LoadOptions(threads=1, memory_limit="1GB")
    with Running(replicas=2, options=options, api_key="secret", preload=("tiny",)) as server:
        server.http.headers.update(KEY)
        yield server


def body(seed, **options):
    messages = [{"role": "user", "content": f"Question {seed}. " * 6}]
    return {
        "model": "tiny",
        "messages": messages,
        "options": {"seed": seed, "num_predict": 30} | options,
    }


def text(server, request):
    return said(lines(server.post("/api/chat", **request)))


def replicas(server):
    return server.http.get("/health").json()["replicas"]


def streaming(server, request, begun):
    """All the chunks. `begun` gets an item when there is text."""
    with server.http.stream("POST", "/api/chat", json=request) as reply:
        chunks = []
        for chunk in lines(reply):
            chunks.append(chunk)
            begun += [1] * (len(chunks) == 2)
    return chunks


def test_they_answer_as_one_server_and_second_turns_find_their_cache(fleet, single):
    def two_turns(seed):
        request = body(seed)
        request["messages"] += [{"role": "assistant", "content": (first := text(fleet, request))}]
        request["messages"] += HELLO
        return first, fleet.post("/api/chat", **request, stream=False).json()["timings"]["cache_n"]

    with ThreadPoolExecutor(8) as pool:
        firsts, cached = zip(*pool.map(two_turns, range(16)), strict=True)
    assert list(firsts) == [text(single, body(seed)) for seed in range(16)]
    assert min(cached) > 70
    written = [x for x in fleet.http.get("/metrics").text.split("\n") if 'kind="written"' in x]
    assert len([line for line in written if line.startswith("tenuto_tokens_total")]) == 2


def test_the_replicas_log_comes_out_of_the_front(fleet, caplog):
    own = fleet.post("/api/chat", **body(0), stream=False).headers["x-request-id"]
    fleet.http.get("/health")  # which brings any lines that were late
    assert any(re.match(rf"{own} tiny: \w+ after \d+ tokens", line) for line in caplog.messages)


def test_the_guard_the_errors_and_the_whole_servers_routes(fleet, single):
    assert fleet.http.post("/api/chat", headers={"authorization": ""}).status_code == 401
    assert fleet.http.get("/api/ps", headers={"origin": "https://a.invalid"}).status_code == 403
    assert fleet.http.post("/v1/completions", content=iter([b" " * 9 * 2**20])).status_code == 413
    for path, content in [
        ("/api/chat", "{"),
        ("/api/chat", '{"options": [1], "messages": 3}'),
        ("/v1/chat/completions", json.dumps({"model": "other", "messages": HELLO})),
        ("/v1/messages", "[]"),
        ("/api/generations/unknown/pause", ""),
        ("/api/nothing", ""),
    ]:
        ours, theirs = (one.http.post(path, content=content) for one in (fleet, single))
        assert (ours.status_code, ours.text) == (theirs.status_code, theirs.text)
    assert fleet.http.get("/ui").is_success and fleet.http.get("/api/tags").json()["models"]
    assert [model["replicas"] for model in fleet.http.get("/api/ps").json()["models"]] == [2]
    assert fleet.post("/api/generate", model="tiny", keep_alive=0).json()["done_reason"] == "unload"
    assert fleet.loaded() == []


def test_pause_resume_attach_and_stored_responses_reach_their_replica(fleet, single):
    requests = [body(n, **PAUSING, generation_id=secrets.token_hex(16)) for n in range(6)]
    with ThreadPoolExecutor(6) as pool:
        firsts = list(pool.map(lambda one: leave_paused(fleet, one | one["options"]), requests))
    assert fleet.http.request("DELETE", "/api/delete", json={"model": "tiny"}).status_code == 409
    for request, first in zip(requests, firsts, strict=True):
        route = f"/api/generations/{request['options']['generation_id']}"
        assert fleet.post("/api/chat", **request).status_code == 409
        assert fleet.post(f"{route}/resume", pause_after_chunk=False).is_success
        rest = said(lines(fleet.http.get(f"{route}/stream", params={"offset": len(first)})))
        assert first + rest == text(single, request)

    client = openai.OpenAI(base_url=f"{fleet.url}/v1", api_key="secret")
    for _ in range(6):
        first = client.responses.create(model="tiny", input="Hi", max_output_tokens=4)
        assert client.responses.retrieve(first.id).output_text == first.output_text
        client.responses.create(
            model="tiny", input="a", previous_response_id=first.id, max_output_tokens=1
        )


def test_a_client_that_leaves_cancels_its_answer(fleet):
    with fleet.http.stream(
        "POST", "/api/chat", json=body(0, **LONG | {"num_predict": 4000})
    ) as reply:
        route = f"/api/generations/{reply.headers['x-generation-id']}"
    eventually(lambda: fleet.http.get(route).json()["state"] not in ("queued", "running"))
    assert fleet.http.get(route).json()["state"] == "cancelled"


def test_ray_listens_only_on_loopback_and_has_no_process_that_reports(fleet):
    listening = {one.laddr.ip for one in psutil.net_connections() if one.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in listening} <= {"127.0.0.1", "::1"}
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    assert any("raylet" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_a_killed_replicas_clients_get_an_error_and_it_comes_back(fleet, single):
    requests, begun = [body(seed, **LONG) for seed in range(6)], []
    with ThreadPoolExecutor(6) as pool:
        streams = [pool.submit(streaming, fleet, request, begun) for request in requests]
        eventually(lambda: len(begun) == 6)
        children = psutil.Process().children(recursive=True)
        next(child for child in children if "ServeReplica" in "".join(child.cmdline())).kill()
    lost = [n for n, stream in enumerate(streams) if "error" in stream.result()[-1]]
    assert 0 < len(lost) < 6
    for n, (request, stream) in enumerate(zip(requests, streams, strict=True)):
        got, whole = said(stream.result()), text(single, request)
        assert got == (whole[: len(got)] if n in lost else whole)
    assert "Ask again" in streams[lost[0]].result()[-1]["error"]
    assert text(fleet, body(1)) == text(single, body(1))
    eventually(lambda: time.sleep(0.2) or replicas(fleet) == 2)


def test_a_drained_replica_hands_its_answers_on(fleet, single):
    def with_anthropic(server):
        client = anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0)
        ask = {"model": "tiny", "messages": HELLO, "max_tokens": 2000}
        with client.messages.stream(**ask, extra_body={"seed": 1, "ignore_eos": True}) as stream:
            return [block.text for block in stream.get_final_message().content]

    paused = [body(n, **PAUSING, generation_id=secrets.token_hex(16)) for n in range(4)]
    requests, begun = [body(seed, **LONG) for seed in range(4)], []
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda one: leave_paused(fleet, one | one["options"]), paused))
        streams = [pool.submit(streaming, fleet, request, begun) for request in requests]
        eventually(lambda: len(begun) == 4)
        wholes = [pool.submit(text, fleet, request | {"stream": False}) for request in requests[:2]]
        blocks = [pool.submit(with_anthropic, fleet) for _ in range(2)]
        eventually(lambda: fleet.http.get("/health").json()["running"] == 8)
        fleet.service._fleet.deploy(1)
        assert list(Path(os.environ["TENUTO_HOME"], "paused").glob("*.tenuto"))
    assert replicas(fleet) == 1
    expected = [text(single, request) for request in requests]
    assert [said(stream.result()) for stream in streams] == expected
    assert [whole.result() for whole in wholes] == expected[:2]
    assert [one.result() for one in blocks] == [with_anthropic(single)] * 2
    for request in paused:
        route = f"/api/generations/{request['options']['generation_id']}"
        assert fleet.post(f"{route}/resume", pause_after_chunk=False).is_success
        whole = said(lines(fleet.http.get(f"{route}/stream")))
        assert whole == text(
            single, request | {"options": request["options"] | {"generation_id": None}}
        )
