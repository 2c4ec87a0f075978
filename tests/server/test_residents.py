"""Which models are in memory, and for how long."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import ollama
import pytest

from support.checkpoints import write_bert
from support.serving import HELLO, eventually, lines
from support.tiny import write_tiny
from tenuto.backend.weights import Weights
from tenuto.core.errors import SettingsError
from tenuto.core.options import LoadOptions
from tenuto.server.durations import parse_duration
from tenuto.store import Store

BRIEF = {"messages": HELLO, "stream": False, "num_predict": 4, "max_tokens": 4, "seed": 1}


@pytest.fixture
def loads(monkeypatch):
    """The names of the files whose weights were read."""
    names, load = [], Weights._load

    def counted(weights, *arguments):
        names.append(weights.header.paths[0].stem)
        return load(weights, *arguments)

    monkeypatch.setattr(Weights, "_load", counted)
    return names


@pytest.fixture
def three(serve, tiny, tmp_path):
    for name in "abc":
        Store().pull(shutil.copy(tiny(), tmp_path / f"{name}.gguf"), name=name)


def chat(server, model, **more):
    reply = server.post("/api/chat", model=model, **BRIEF | more)
    assert reply.status_code == 200, reply.text
    return reply.json()["message"]["content"]


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        *[(-1, math.inf), ("-1", math.inf), ("-1m", math.inf), (10**400, math.inf)],
        *[(0, 0), ("0", 0), ("0s", 0), (0.5, 0.5), ("300", 300), (" 5m ", 300)],
        *[("1h30m", 5400), ("500ms", 0.5), ("1.5h", 5400), ("1m0.5s", 60.5)],
    ],
    ids=lambda value: f"{value!r:.12}",
)
def test_keep_alive_in_all_its_spellings(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize("value", ["soon", "", "5 m", "1d", "m", "5m3", True, [], math.nan])
def test_what_is_no_duration(value):
    with pytest.raises(SettingsError, match="keep_alive must be"):
        parse_duration(value)


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions"])
def test_the_latest_keep_alive_holds_on_both_apis(server, path):
    def hours_left():
        (model,) = ollama.Client(server.url).ps().models
        return round((model.expires_at - datetime.now(UTC)).total_seconds() / 3600)

    server.post(path, model="tiny", keep_alive="3h", **BRIEF)
    server.post(path, model="tiny", **BRIEF)
    assert hours_left() == 3
    server.post(path, model="tiny", keep_alive="-1", **BRIEF)
    assert hours_left() > 24 * 365
    server.post(path, model="tiny", keep_alive=0.05, **BRIEF)
    eventually(lambda: not server.service.residents.all)


def test_an_empty_request_loads_or_unloads(server):
    client = ollama.Client(server.url)
    assert (client.generate("tiny").done_reason, server.loaded()) == ("load", ["tiny"])
    assert (client.chat("tiny", keep_alive=0).done_reason, server.loaded()) == ("unload", [])


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_contexts_and_names_share_the_weights(serve, loads, tiny, kernels):
    server = serve(options=LoadOptions(context=128, kernels=kernels))
    Store().pull(tiny(), name="alias")
    long = {"messages": [{"role": "user", "content": "x" * 300}]}
    assert server.post("/api/chat", model="tiny", **long).status_code == 400
    chat(server, "tiny", num_ctx=400, **long)
    chat(server, "alias", num_ctx=64)
    assert server.post("/api/chat", model="tiny", **long).status_code == 400
    chat(server, "tiny", num_ctx=10**6)
    assert [m["context_length"] for m in server.http.get("/api/ps").json()["models"]] == [512]
    assert len(loads) == 1


def test_the_longest_idle_makes_room(serve, three, loads):
    server = serve(max_models=2)
    for name in "abac":
        chat(server, name)
    assert (sorted(server.loaded()), loads) == (["a", "c"], ["a", "b", "c"])


def test_models_that_do_not_fit_together_take_turns_within_the_budget(serve, three):
    server = serve(options=LoadOptions(memory_limit="13MB"))
    residents, expected = server.service.residents, chat(server, "a")

    def ask(name):
        text = chat(server, name)
        return text, sum(resident.model.memory_bytes for resident in residents.all.copy())

    with ThreadPoolExecutor(12) as pool:
        texts, sizes = zip(*pool.map(ask, "abc" * 8), strict=True)
    assert set(texts) == {expected}
    assert max(sizes) <= 13e6
    assert len(server.loaded()) < 3


def test_a_pool_shrinks_before_its_model_is_unloaded(serve, three, loads):
    server = serve(options=LoadOptions(memory_limit="32MB", threads=1))
    residents, expected = server.service.residents, chat(server, "a")
    before = residents.all[0].model.memory_bytes
    assert [chat(server, name) for name in "bcabc"] == [expected] * 5
    assert sorted(server.loaded()) == loads == ["a", "b", "c"]
    sizes = {resident.entry.name: resident.model.memory_bytes for resident in residents.all}
    assert sizes["a"] < before and sum(sizes.values()) <= 32e6


def test_a_model_whose_memory_would_not_help_stays(serve, three, tmp_path):
    Store().pull(write_bert(tmp_path / "bert").folder)
    server = serve(options=LoadOptions(memory_limit="13MB", threads=1))
    server.post("/api/embed", model="bert", input="a")
    for name in "ab":
        chat(server, name)
    assert sorted(server.loaded()) == ["b", "bert"]


def test_what_is_refused_is_not_loaded_and_unloads_nothing(serve, three, loads, tmp_path):
    broken = write_tiny(tmp_path / "broken.gguf", edit=lambda weights: weights.popitem())
    adapter = write_tiny(tmp_path / "adapter.gguf", keys={"general.type": "adapter"})
    for path in (broken, adapter):
        Store().pull(path, name=path.stem)
    server = serve(max_models=1)
    chat(server, "a")
    for model, more, words in [
        ("a", {"draft": "broken"}, "Cannot load"),
        ("broken", {}, "Cannot load broken"),
        ("adapter", {}, "adapter is a LoRA adapter"),
    ]:
        assert words in server.post("/api/chat", model=model, **BRIEF | more).json()["error"]
        assert server.loaded() == loads == ["a"]


def test_under_pressure_a_paused_generation_goes_to_disk_and_comes_back(serve, three, puppet):
    server, own = serve(max_models=1), "/api/generations/0123456789abcdef"
    puppet.says("One. Two.")
    ask = {"model": "a", "prompt": "Hi", "generation_id": own[-16:], "pause_after_chunk": True}
    with server.http.stream("POST", "/api/generate", json=ask) as reply:
        chunks = filter(None, (chunk["response"] for chunk in lines(reply)))
        assert next(chunks) == "One. "
        chat(server, "b")
        assert server.loaded() == ["b"]
        server.post(f"{own}/resume")
        assert list(chunks) == ["Two."]


def test_a_replaced_file_is_loaded_anew(server, tmp_path):
    path = write_tiny(tmp_path / "own.gguf")
    Store().pull(path, name="own")
    before = chat(server, "own", num_predict=32)
    write_tiny(tmp_path / "new.gguf", seed=1).replace(path)
    assert chat(server, "own", num_predict=32) != before


def test_a_file_that_aborts_llama_cpp_fails_only_its_own_request(server, puppet, tmp_path):
    crashing = write_tiny(tmp_path / "bad.gguf", keys={"llama.block_count": 100_000})
    Store().pull(crashing, name="bad")
    puppet.says("One. Two.")
    ask = {"model": "tiny", "prompt": "Hi", "pause_after_chunk": True}
    with server.http.stream("POST", "/api/generate", json=ask) as reply:
        chunks = filter(None, (chunk["response"] for chunk in lines(reply)))
        assert next(chunks) == "One. "
        failed = server.post("/api/chat", model="bad", **BRIEF)
        server.post(f"/api/generations/{reply.headers['x-generation-id']}/resume")
        assert list(chunks) == ["Two."]
    assert failed.status_code == 500
    assert failed.json()["error"].startswith("bad crashes llama.cpp")
