import json
import threading

import ollama
import openai
import pytest

from support.checkpoints import CHAT_TEMPLATE, write_checkpoint
from support.ggufs import gguf_bytes, write_gguf
from support.servers import FileServer, Registry, ollama_model, sha256
from support.serving import eventually, lines
from tenuto.store import Store


@pytest.fixture
def client(server):
    return ollama.Client(server.url, trust_env=False)


@pytest.fixture
def registry(monkeypatch):
    with FileServer() as storage, Registry(storage) as registry:
        monkeypatch.setenv("TENUTO_REGISTRY", registry.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        registry.publish("library/m:latest", model=gguf_bytes(rows=40000))
        yield registry


def names(client):
    return sorted(model.model for model in client.list().models)


def test_a_model_is_listed_and_shown_without_its_path(server, client, tiny, tmp_path):
    Store().pull(broken := write_gguf(tmp_path / "broken.gguf")[0])
    broken.write_bytes(b"GGUF")
    (model,) = client.list().models
    assert (model.model, model.size) == ("tiny:latest", tiny().stat().st_size)
    assert (model.details.family, model.details.quantization_level) == ("llama", "Q4_0")
    shown = client.show(model.model)
    assert (shown.template, shown.capabilities) == (CHAT_TEMPLATE, ["completion"])
    assert shown.modelinfo["llama.context_length"] == 512
    replies = [server.post("/api/show", model="", name=name) for name in ("tiny", "broken")]
    assert [reply.status_code for reply in replies] == [200, 500]
    for reply in (*replies, server.http.get("/api/tags")):
        assert str(tmp_path.parent) not in reply.text


def test_openais_list(server, client):
    client.copy("tiny", "org/repo")
    models = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").models
    owners = {model.id: model.owned_by for model in models.list()}
    assert owners == {"tiny:latest": "library", "org/repo:latest": "org"}
    assert models.retrieve("org/repo:latest").id == "org/repo:latest"
    with pytest.raises(openai.NotFoundError):
        models.retrieve("other")


def test_a_team_is_created_by_names_and_shown(server, tiny):
    def create(draft):
        fields = {"from": "tiny", "parameters": {"draft": draft}, "stream": False}
        return server.post("/api/create", model="duo", **fields)

    assert create(str(tiny())).status_code == 400
    assert create("tiny:latest").status_code == 200
    shown = server.post("/api/show", model="duo").json()
    assert shown["team"] == {"partners": ["tiny"], "draft": "tiny"}
    assert shown["modelfile"] == "FROM duo:latest\nPARAMETER draft tiny\n"


def test_create_copy_and_delete(server, client):
    messages = [{"role": "user", "content": "Hi"}]
    fields = {"system": "Sé.", "parameters": {"stop": ["a b"]}, "license": ["A", "B"]}
    assert client.create("mine", from_="tiny", messages=messages, **fields).status == "success"
    client.copy("mine", "twin")
    digests = {model.model: model.digest for model in client.list().models}
    assert digests["twin:latest"] == digests["mine:latest"] != digests["tiny:latest"]
    shown = server.post("/api/show", model="twin").json()
    assert (shown["system"], shown["license"], shown["messages"]) == ("Sé.", "A\nB", messages)
    assert shown["parameters"] == f'{"stop":<30} "a b"'
    assert shown["details"]["parent_model"] == "tiny:latest"
    client.generate("twin")
    assert client.delete("twin").status == "success"
    assert (names(client), server.loaded()) == (["mine:latest", "tiny:latest"], [])
    with pytest.raises(ollama.ResponseError, match=r"'twin' not found.*404"):
        client.delete("twin")


def test_create_from_an_uploaded_checkpoint(client, tmp_path):
    folder = write_checkpoint(tmp_path / "checkpoint").folder
    files = {path.name: client.create_blob(path) for path in folder.iterdir()}
    progress = list(client.create("up", files=files, quantize="q8_0", stream=True))
    assert progress[-3].completed == progress[-3].total > 0
    assert client.show("up").details.quantization_level == "Q8_0"


def test_blobs(server, home):
    path = f"/api/blobs/sha256:{sha256(b'right')}"
    assert server.http.post(path, content=b"wrong").status_code == 400
    assert (server.http.head(path).status_code, list((home / "blobs").iterdir())) == (404, [])
    assert [server.http.post(path, content=b"right").status_code for _ in "ab"] == [201, 200]
    assert server.http.head(path).status_code == 200
    assert server.http.post("/api/blobs/sha256:..", content=b"").status_code == 400


def test_pull(client, registry):
    progress = list(client.pull("m", stream=True))
    assert (progress[0].status, progress[-1].status) == ("pulling manifest", "success")
    bar = [line for line in progress if line.digest and "header" not in line.status]
    assert bar[0].status == f"pulling {bar[0].digest[7:19]}"
    assert bar[0].completed < bar[-1].completed == bar[-1].total
    assert client.pull("m").status == "success"
    assert "m:latest" in names(client)


def test_a_failure_after_the_first_line_is_the_last_line(client, registry):
    registry.storage.tamper = lambda request, reply: (
        request.is_for_header or setattr(reply, "body", reply.body[::-1])
    )
    with pytest.raises(ollama.ResponseError, match="damaged on the way"):
        list(client.pull("m", stream=True))


def test_a_disconnect_stops_a_pull(serve, registry):
    server, go_on = serve(heartbeat_seconds=0.02), threading.Event()
    registry.storage.tamper = lambda request, reply: request.is_for_header or go_on.wait(60)
    with server.http.stream("POST", "/api/pull", json={"model": "m"}) as reply:
        next(line for line in lines(reply) if "digest" in line and "header" not in line["status"])
    eventually(lambda: "/api/pull" in server.http.get("/metrics").text)
    go_on.set()
    eventually(lambda: all(thread.name != "tenuto-store" for thread in threading.enumerate()))
    assert Store().find("m") is None


def test_ollamas_own_models_are_listed_and_never_deleted(server, client, home):
    root, (manifest, blobs) = home.parent / ".ollama/models", ollama_model(model=gguf_bytes())
    files = {f"blobs/sha256-{digest}": data for digest, data in blobs.items()}
    for name, data in (files | {"manifests/registry.ollama.ai/library/o/1b": manifest}).items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_bytes(data)
    with pytest.raises(ollama.ResponseError, match=r"Remove it with Ollama.*409"):
        client.delete("o:1b")
    assert "o:1b" in names(client)


def test_refusals(server, client, tiny, registry):
    base = {"model": "new", "from": "tiny"}
    for path, body, status, words in [
        ("show", {}, 400, "model is required"),
        ("show", {"model": str(tiny())}, 400, "not accepted"),
        ("show", {"model": "other"}, 404, "'other' not found"),
        ("pull", {"model": "other"}, 404, "no model other"),
        ("pull", {"model": f"{registry.storage.url}/m.gguf"}, 400, "not accepted"),
        ("pull", {"model": f"{registry.storage.url[7:]}/library/m"}, 400, "names a registry"),
        ("copy", {"source": "other", "destination": "new"}, 404, "'other' not found"),
        ("copy", {"source": "tiny", "destination": "../new"}, 400, "cannot name"),
        ("create", {"model": "new"}, 400, "'from'"),
        ("create", base | {"from": str(tiny())}, 400, "not accepted"),
        ("create", base | {"adapters": {"a": "b"}}, 400, "A digest must be"),
        ("create", base | {"template": "{{ if .System }}"}, 400, "TEMPLATE"),
        ("create", base | {"template": "{% if %}"}, 400, "TEMPLATE"),
        ("create", base | {"template": str(tiny())}, 400, "plain text"),
        ("create", base | {"parameters": {"top_p": 9}}, 400, "top_p"),
    ]:
        reply = server.http.post(f"/api/{path}", content=json.dumps(body))
        assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text
    assert (names(client), registry.storage.requests) == (["tiny:latest"], [])
