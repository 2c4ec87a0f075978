"""Removing or replacing a model costs no paused answer, and no definition."""

import re

import pytest

import tenuto
from support.servers import FileServer, Registry
from support.serving import HELLO, leave_paused, lines, said
from tenuto.cli import main
from tenuto.core.errors import StorageError
from tenuto.store import Store

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
STORY = "It is time. Then it was over. The end."


@pytest.fixture(autouse=True)
def mine(tiny, monkeypatch):
    """Weights that are Tenuto's own, and so are deleted with their last name."""
    with FileServer() as storage, Registry(storage) as registry:
        monkeypatch.setenv("TENUTO_REGISTRY", registry.url)
        registry.publish("library/mine:latest", model=tiny().read_bytes())
        return Store().pull("mine")


def pause(server, puppet, *, on_disk, **fields):
    puppet.says(STORY)
    leave_paused(server, {"model": "MINE:latest", "messages": HELLO, "generation_id": ID} | fields)
    if on_disk:
        assert server.post(f"{OWN}/pause", release="memory").status_code == 200


def resumed(server):
    assert server.post(f"{OWN}/resume", pause_after_chunk=False).status_code == 200
    return said(lines(server.http.get(f"{OWN}/stream")))


def delete(server, **body):
    return server.http.request("DELETE", "/api/delete", json=body)


def copy_back(server, reply):
    source, destination = re.search(r"`tenuto cp (\S+) (\S+)`", reply.text).groups()
    assert server.post("/api/copy", source=source, destination=destination).status_code == 200


@pytest.mark.parametrize("on_disk", [False, True])
def test_removing_is_refused_until_the_answer_ends(server, puppet, on_disk, monkeypatch, capsys):
    pause(server, puppet, on_disk=on_disk)
    refused = delete(server, model="mine")
    assert (refused.status_code, "a paused answer needs" in refused.text) == (409, True)
    monkeypatch.setenv("TENUTO_HOST", server.url)
    with pytest.raises(SystemExit) as ended:
        main(["rm", "mine"])
    assert (ended.value.code, "--force" in capsys.readouterr().err) == (1, True)
    assert resumed(server) == STORY
    assert delete(server, model="mine").status_code == 200


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("how", ["delete", "copy"])
def test_an_answer_outlives_its_models_name(server, puppet, how, on_disk, mine):
    pause(server, puppet, on_disk=on_disk)
    if how == "delete":
        reply = delete(server, model="mine", force=True)
    else:
        reply = server.post("/api/copy", source="tiny", destination="Mine")
    assert mine.path.exists()
    server.post(f"{OWN}/pause", release="memory")
    copy_back(server, reply)
    assert resumed(server) == STORY


def test_a_partner_is_needed_too(server, puppet):
    pause(server, puppet, on_disk=True, model="tiny", draft="mine")
    with pytest.raises(StorageError, match="a paused answer needs it"):
        Store().remove("mine")


def test_a_second_name_is_not_needed(server, puppet):
    pause(server, puppet, on_disk=True)
    Store().copy("mine", "twin")
    assert delete(server, model="twin").status_code == 200
    assert resumed(server) == STORY


def test_python_restores_an_answer_whose_model_was_replaced(server, puppet):
    pause(server, puppet, on_disk=True)
    Store().copy("tiny", "mine")
    [saved] = tenuto.paused()
    assert Store().find("mine").path.as_posix() != saved.origin.path
    assert tenuto.restore(saved.path).result().text == STORY


@pytest.mark.parametrize(
    ("route", "stream"), [("create", True), ("create", False), ("copy", False)]
)
def test_a_replaced_definition_comes_back_over_http(server, route, stream):
    server.post("/api/create", model="pirate", system="Arr.", **{"from": "mine"})
    body = {"model": "PIRATE", "from": "mine", "source": "mine", "destination": "PIRATE"}
    copy_back(server, server.post(f"/api/{route}", stream=stream, **body))
    assert server.post("/api/show", model="pirate").json()["system"] == "Arr."
