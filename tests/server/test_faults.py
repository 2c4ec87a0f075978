"""A paused generation meets a crash, a full disk, damage, or the loss of its model."""

import errno
import gc
import json
import os
import shutil
import weakref
from pathlib import Path

import pytest

from support.serving import HELLO, eventually, leave_paused, lines, said
from tenuto.engine.saving import paused_store
from tenuto.store import Store

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
STORY = "One is here. Two is here. Three is too. End."
ASK = {"model": "tiny", "messages": HELLO, "generation_id": ID, "chunking": "sentence"}


@pytest.fixture
def paused(server, puppet):
    """A server on which `ID` is paused in memory, after its first sentence."""
    puppet.says(STORY)
    assert leave_paused(server, ASK) == "One is here. "
    return server


def release(server):
    return server.post(f"{OWN}/pause", release="memory")


def finish(server):
    assert server.post(f"{OWN}/resume", pause_after_chunk=False).status_code == 200
    text = said(lines(server.http.get(f"{OWN}/stream")))
    eventually(lambda: not server.service.requests.working)
    return text


def on_disk():
    return sorted(path.suffix for path in paused_store.folder().rglob("*.*"))


def test_a_crash_at_any_point_of_a_write_leaves_the_pause_before(
    paused, serve, monkeypatch, tmp_path
):
    """A copy of the folder is what a kill at that moment would leave."""
    release(paused)
    paused.post(f"{OWN}/resume")
    eventually(lambda: "Two" in paused.http.get(OWN).json()["text"])
    crashes = []

    def crash(_):
        crashes.append(shutil.copytree(paused_store.folder(), tmp_path / f"crash{len(crashes)}"))
        for draft in crashes[-1].rglob("*.tmp"):
            os.truncate(draft, draft.stat().st_size // 2)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", crash)
        release(paused)
    assert len(crashes) >= 2  # the generation's file, and the stub
    later = serve()
    for folder in crashes:
        monkeypatch.setenv("TENUTO_PAUSED", str(folder))
        later.service.requests._by_id.clear()
        assert later.http.get(OWN).json()["state"] == "paused"
        assert finish(later) == STORY


@pytest.mark.parametrize("kind", [".tenuto", ".json"])
def test_on_a_full_disk_it_stays_in_memory(paused, monkeypatch, tiny, kind):
    replace = Path.replace

    def full(draft, target):
        if Path(target).suffix == kind:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", full)
    assert "the disk is full" in release(paused).json()["error"]
    assert paused.http.request(
        "DELETE", "/api/delete", json={"model": "tiny", "force": True}
    ).is_success
    assert finish(paused) == STORY
    eventually(lambda: not on_disk() and not paused.loaded())


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_it_never_goes_on_with_other_weights(paused, tiny, where):
    Store().pull(tiny("gemma2"), name="other")
    Store().copy("tiny", "former")
    paused.post("/api/copy", source="other", destination="tiny")
    if where == "disk":
        release(paused)
        refused = paused.post(f"{OWN}/resume")
        assert (refused.status_code, "other weights" in refused.text) == (409, True)
        assert str(tiny().parent) not in refused.text
        paused.post("/api/copy", source="former", destination="tiny")
    assert finish(paused) == STORY


def test_a_replaced_partner_is_not_blamed_on_the_model_alone(server, tiny):
    Store().pull(tiny(kind="Q8_0"), name="small")
    Store().pull(tiny("gemma2"), name="other")
    team = {"cascade": {"small": "small"}, "chunking": "token", "ignore_eos": True}
    leave_paused(server, ASK | team | {"options": {"num_predict": 400}})
    release(server)
    server.post("/api/copy", source="other", destination="small")
    refused = server.post(f"{OWN}/resume")
    assert (refused.status_code, "or a model of its team" in refused.text) == (409, True)


def test_a_model_that_it_left_is_freed_without_a_collection(paused):
    host = weakref.ref(paused.service.residents.all[0].model)
    gc.disable()
    try:
        release(paused)
        paused.post("/api/generate", model="tiny", keep_alive=0)
        eventually(lambda: host() is None)
    finally:
        gc.enable()


def test_a_damaged_file_of_its_own_is_refused_until_it_is_cancelled(paused):
    release(paused)
    next(paused_store.folder().glob("*.tenuto")).write_bytes(b"junk")
    assert paused.post(f"{OWN}/resume").status_code == 409
    assert paused.http.delete(OWN).json()["state"] == "cancelled"
    assert not on_disk()


def test_a_stub_that_cannot_be_read_just_now_is_not_called_damaged(paused, monkeypatch):
    def exhausted(path):
        raise OSError(errno.EMFILE, "Too many open files")

    release(paused)
    paused.service.requests._by_id.clear()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", exhausted)
        assert paused.post(f"{OWN}/resume").status_code == 503
    assert finish(paused) == STORY


def test_a_damaged_stub_harms_nobody_else_and_can_be_deleted(paused):
    release(paused)
    (stub,) = paused_store.folder().rglob("*.json")
    whole = json.loads(stub.read_bytes())
    terms = [{"dialect": "?"}, {"choices": 2}, {"choices": 10**12}, {"created": "x"}, {"id": 1}]
    records = [whole | {"terms": whole["terms"] | change} for change in terms]
    records += [[], {}, whole | {"files": []}, whole | {"entries": [[1, whole["entries"][0][1]]]}]
    for data in [
        b"",
        b"\0" * 99,
        stub.read_bytes()[:99],
        *map(str.encode, map(json.dumps, records)),
    ]:
        stub.write_bytes(data)
        paused.service.requests._by_id.clear()
        assert paused.http.get("/api/generations").json() == {"generations": []}
        for reply in (paused.http.get(OWN), paused.post("/api/chat", **ASK)):
            assert (reply.status_code, "DELETE it" in reply.text) == (409, True)
        assert paused.http.delete(OWN).json()["state"] == "cancelled"
        assert on_disk() == [".tenuto"]
    assert said(lines(paused.post("/api/chat", **ASK))) == STORY


def test_a_newer_stub_is_left_alone(paused):
    release(paused)
    next(paused_store.folder().rglob("*.json")).write_text('{"version": 2}')
    refused = paused.http.delete(OWN)
    assert (refused.status_code, "Upgrade" in refused.text) == (409, True)
    assert on_disk() == [".json", ".tenuto"]


def test_a_stub_as_format_1_wrote_it_opens(paused):
    release(paused)
    (stub,), (saved,) = (
        paused_store.folder().rglob("*.json"),
        paused_store.folder().glob("*.tenuto"),
    )
    shutil.copy(Path(__file__).parents[1] / "data/stub-1.json", stub)
    saved.rename(saved.with_name(json.loads(stub.read_bytes())["files"][0][1]))
    paused.service.requests._by_id.clear()

    assert paused.http.get(OWN).json() == {"state": "paused", "text": "One is here. ", "tokens": 13}
    paused.post(f"{OWN}/resume", pause_after_chunk=False)
    chunks = [chunk["choices"][0] for chunk in lines(paused.http.get(f"{OWN}/stream"))]
    assert "".join(chunk["delta"]["content"] for chunk in chunks) == STORY
    assert any(chunk.get("logprobs", {}).get("content") for chunk in chunks)
