"""Many adapters on one copy of their base."""

from concurrent.futures import ThreadPoolExecutor

import ollama
import pytest

import tenuto
from support.adapters import write_adapted, write_lora
from support.serving import HELLO
from tenuto.backend.weights import Weights
from tenuto.cli import main
from tenuto.store import Store

OPTIONS = {"seed": 1, "num_predict": 40}


def solo(model, adapter):
    with tenuto.load(model, adapter=adapter) as loaded:
        return loaded.chat(HELLO, seed=1, max_tokens=40).result().text


@pytest.mark.parametrize("room_bytes", [2**28, 1])
def test_four_and_the_base_at_once_give_their_solo_answers(
    server, tiny, tmp_path, monkeypatch, room_bytes
):
    client, expected = ollama.Client(server.url), {"tiny": solo(tiny(), None)}
    for seed in range(4):
        path = write_lora(tmp_path / f"{seed}.gguf", seed)
        expected[f"tuned{seed}"] = solo(tiny(), path)
        client.create(f"tuned{seed}", from_="tiny", adapters={path.name: client.create_blob(path)})
    assert len(set(expected.values())) == 5

    loads, load = [], Weights.__init__
    monkeypatch.setattr(Weights, "__init__", lambda *given: loads.append(1) or load(*given))
    monkeypatch.setattr("tenuto.engine.adapter_turns.TURN_SECONDS", 0)
    monkeypatch.setattr("tenuto.backend.adapters.LEAST_BYTES", room_bytes)
    monkeypatch.setattr("tenuto.backend.adapters.SHARE", 10**9)
    with ThreadPoolExecutor(10) as pool:
        replies = pool.map(lambda name: client.chat(name, HELLO, options=OPTIONS), [*expected] * 2)
        assert [reply.message.content for reply in replies] == [*expected.values()] * 2
    assert len(loads) == 1


def test_a_peft_folder_in_a_modelfile_and_as_an_upload(server, tmp_path):
    base, adapter, _ = write_adapted(tmp_path, "smollm3")
    Store().pull(base, name="base")
    expected, client = solo("base", adapter), ollama.Client(server.url)
    (tmp_path / "Modelfile").write_text("FROM base\nADAPTER ./adapter\n")
    with pytest.raises(SystemExit, match="0"):
        main(["create", "from-file", "-f", str(tmp_path / "Modelfile")])
    files = {path.name: client.create_blob(path) for path in adapter.iterdir()}
    client.create("uploaded", from_="base", adapters=files)
    client.create("derived", from_="uploaded", parameters={"num_ctx": 256})
    for name in ("from-file", "uploaded", "derived", "base"):
        text = client.chat(name, HELLO, options=OPTIONS).message.content
        assert (text == expected) == (name != "base")
    with pytest.raises(ollama.ResponseError, match="another model"):
        client.create("wrong", from_="tiny", adapters=files)
