import os
import sys
import threading

import httpx
import numpy as np
import ollama
import openai
import pytest

import tenuto
from support.checkpoints import write_bert
from support.serving import eventually
from tenuto.core import compute_lock
from tenuto.core.options import LoadOptions
from tenuto.store import Store

TEXTS = ["hello world", "a b c", "x " * 100]


@pytest.fixture(autouse=True)
def bert(tmp_path):
    Store().pull(write_bert(tmp_path / "bert").folder)


def test_every_route_gives_the_librarys_vectors(server):
    with tenuto.load_embedder("bert") as model:
        expected = model.embed(TEXTS)
    vectors = pytest.approx(expected.vectors, abs=1e-6)
    first = pytest.approx(expected.vectors[0], abs=2e-3)

    client = ollama.Client(server.url, trust_env=False)
    reply = client.embed("bert", TEXTS)
    assert (np.array(reply.embeddings), reply.prompt_eval_count) == (vectors, expected.tokens)
    assert client.embeddings("bert", TEXTS[0]).embedding == first
    assert len(client.embed("bert", "a", dimensions=999).embeddings[0]) == 64
    assert client.show("bert").capabilities == ["embedding"]

    create = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings.create
    for options in ({}, {"encoding_format": "float"}):  # the client's own choice is base64
        reply = create(model="bert", input=TEXTS, **options)
        assert np.array([item.embedding for item in reply.data]) == vectors
        assert reply.usage.total_tokens == expected.tokens
    for tokens in ([2, 4, 5, 3], [[2, 4, 5, 3]]):
        assert create(model="bert", input=tokens).data[0].embedding == first
    assert len(create(model="bert", input="a", dimensions=3).data[0].embedding) == 3


@pytest.mark.parametrize("path", ["/api/embed", "/api/embeddings", "/v1/embeddings"])
def test_a_long_text_is_cut_only_on_request(server, path):
    def embed(ending, **more):
        field = "prompt" if path == "/api/embeddings" else "input"
        return server.post(path, model="bert", **{field: "x " * 46 + ending * 40}, **more)

    def differ(**more):
        first, second = (embed(ending, **more).json() for ending in ("a ", "b "))
        keys = ("embeddings", "embedding", "data")
        return any(first.get(key) != second.get(key) for key in keys), first.get("truncated")

    assert differ() == differ(truncate=None) == (True, None)
    assert differ(truncate=True) == (False, 1)
    assert embed("a ", truncate=False).status_code == 400


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of such a write")
def test_an_embedder_whose_file_was_written_to_is_loaded_anew(serve):
    server = serve(options=LoadOptions(kernels="stock"))  # which computes from the file
    before = server.post("/api/embed", model="bert", input="a").json()["embeddings"]
    former, path = server.service.residents.all[0], Store().find("bert").path
    stat = path.stat()
    path.chmod(0o600)
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert server.post("/api/embed", model="bert", input="a").json()["embeddings"] == before
    assert server.service.residents.all != [former]


def test_no_input_loads_or_unloads(server):
    assert server.post("/api/embed", model="bert").json() == {"model": "bert", "embeddings": []}
    assert len(server.loaded()) == 1
    assert server.post("/api/embeddings", model="bert", keep_alive=0).json() == {"embedding": []}
    assert server.loaded() == []
    assert server.post("/v1/embeddings", model="bert", input="a", keep_alive="0").is_success
    eventually(lambda: server.loaded() == [])


def test_refusals(server):
    for changes, status, words in [
        ({"model": "tiny"}, 400, "not an embedding model"),
        ({"model": "other"}, 404, "not found"),
        ({"input": []}, 400, "empty"),
        ({"input": [""] * 20000}, 400, "fewer"),
        ({"input": {"a": 1}}, 400, "a text or a list"),
        ({"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length"),
        ({"input": TEXTS, "truncate": False}, 400, "exceeds the context length"),
        ({"dimensions": 65}, 400, "from 1 to 64"),
        ({"encoding_format": "hex"}, 400, "encoding_format"),
    ]:
        reply = server.post("/v1/embeddings", **{"model": "bert", "input": "a"} | changes)
        assert (reply.status_code, words in reply.json()["error"]["message"]) == (status, True)
    assert len(server.loaded()) == 1


def test_a_disconnect_ends_the_work(server, monkeypatch):
    server.post("/api/embed", model="bert")
    go_on, held, steps = threading.Event(), compute_lock.held, []

    def held_late(stop_workers):
        steps.append(threading.current_thread())
        go_on.wait(60)
        return held(stop_workers)

    monkeypatch.setattr(compute_lock, "held", held_late)
    body = {"model": "bert", "input": TEXTS[2:] * 5}
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/api/embed", json=body, timeout=httpx.Timeout(60, read=1))
    eventually(lambda: not server.service.residents.all[0].leases)
    go_on.set()
    eventually(lambda: not any(thread.is_alive() for thread in steps))
    assert len(steps) <= 1
