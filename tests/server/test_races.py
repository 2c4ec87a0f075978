"""Commands that meet each other halfway."""

import asyncio
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.serving import HELLO, eventually, leave_paused, lines, sent
from tenuto.core.options import Limits, LoadOptions
from tenuto.engine.saving import paused_store
from tenuto.server import residents
from tenuto.server.requests import paused
from tenuto.server.residents import Residents
from tenuto.store import Store

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
ASK = {"model": "tiny", "messages": HELLO, "generation_id": ID}
LONG = {"num_predict": 200, "ignore_eos": True}


@pytest.fixture
def beside():
    """Runs a call in another thread."""
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


def stalled(monkeypatch, owner, name):
    """Holds each call at its end until the gate is set. Returns that, and a list of the calls."""
    gate, calls, function = threading.Event(), [], getattr(owner, name)

    def held(*arguments):
        result = function(*arguments)
        calls.append(name)
        assert gate.wait(60)
        return result

    monkeypatch.setattr(owner, name, held)
    return gate, calls


def pause_one(server, puppet, own_id=ID):
    puppet.says("One is here. Two is here. Three is too. End.")
    return leave_paused(server, ASK | {"generation_id": own_id})


def state(server):
    return server.http.get(OWN).json()["state"]


@pytest.mark.parametrize("release", ["compute", "memory"])
def test_a_cancel_overtakes_a_pause_and_a_disconnect_does_not(server, puppet, beside, release):
    puppet.allow(10)
    with sent(server, "/api/chat", ASK | LONG):
        puppet.wait_until_held()
        pausing = beside(server.post, f"{OWN}/pause", release=release)
        eventually(lambda: state(server) == "paused")
    (tracked,) = server.service.requests.working
    eventually(lambda: not tracked._readers)
    assert state(server) == "paused"

    cancelling = beside(server.http.delete, OWN)
    eventually(lambda: state(server) != "paused")
    puppet.free()
    assert (cancelling.result().json()["state"], pausing.result().status_code) == ("cancelled", 200)
    eventually(lambda: not list(paused_store.folder().rglob("*.*")))


@pytest.mark.parametrize("release", ["compute", "memory"])
@pytest.mark.parametrize(("seconds", "ending"), [(math.inf, "done"), (0, "cancelled")])
def test_a_hang_up_that_is_noticed_just_after_a_resume_does_not_undo_it(
    server, puppet, monkeypatch, release, seconds, ending
):
    monkeypatch.setattr(
        "tenuto.server.requests.tracked.LATE_HANG_UP_SECONDS", seconds, raising=False
    )
    puppet.says("One is here. Two is here.")
    with sent(server, "/api/chat", ASK | {"pause_after_chunk": True}):
        eventually(lambda: server.http.get(OWN).json().get("state") == "paused")
        server.post(f"{OWN}/pause", release=release)
        puppet.allow(0)
        server.post(f"{OWN}/resume", pause_after_chunk=False)
    server.wait_for_hang_up(ID)
    puppet.free()
    eventually(lambda: not server.service.requests.working)
    assert state(server) == ending


def test_one_who_attaches_after_a_resume_and_hangs_up_cancels(server, puppet):
    pause_one(server, puppet)
    puppet.allow(0)
    server.post(f"{OWN}/resume", pause_after_chunk=False)
    with server.http.stream("GET", f"{OWN}/stream"):
        pass
    server.wait_for_hang_up(ID)
    puppet.free()
    eventually(lambda: not server.service.requests.working)
    assert state(server) == "cancelled"


def test_a_release_a_resume_and_an_eviction_all_end(
    serve, puppet, beside, monkeypatch, tiny, tmp_path
):
    server = serve(max_models=1)
    Store().pull(shutil.copy(tiny(), tmp_path), name="other")
    pause_one(server, puppet)
    (tracked,), (resident,) = server.service.requests.working, server.service.residents.all
    gate, calls = stalled(monkeypatch, paused, "write")
    asked = [beside(server.post, f"{OWN}/pause", release="memory")]
    eventually(lambda: calls)
    asked.append(beside(server.post, f"{OWN}/resume"))
    eventually(lambda: tracked._commanding._waiters)
    asked.append(beside(server.post, "/api/generate", model="other"))
    eventually(lambda: resident.leaving)
    gate.set()
    assert [reply.result().status_code for reply in asked] == [200] * 3


def test_a_cancelled_load_is_not_begun_again(serve, beside, monkeypatch):
    server = serve()
    gate, calls = stalled(monkeypatch, residents, "load_host")
    first = beside(server.post, "/api/chat", **ASK, stream=False)
    eventually(lambda: calls)
    server.http.delete(OWN)
    assert first.result().json()["done_reason"] == "cancelled"
    second = beside(server.post, "/api/chat", model="tiny", messages=HELLO, num_predict=1)
    eventually(lambda: len(server.service.requests.working) == 2)
    gate.set()
    assert (second.result().status_code, len(calls), server.loaded()) == (200, 1, ["tiny"])


def test_pauses_are_called_off_while_the_model_loads(serve, beside, monkeypatch):
    server = serve()
    gate, calls = stalled(monkeypatch, residents, "load_host")
    asked = beside(server.post, "/api/chat", **ASK, **LONG, pause_after_chunk=True)
    eventually(lambda: calls)
    server.post(f"{OWN}/resume", pause_after_chunk=False)
    gate.set()
    assert list(lines(asked.result()))[-1]["eval_count"] == LONG["num_predict"]


def test_a_stop_during_a_resize_waits_its_turn(serve, beside, monkeypatch):
    server = serve(options=LoadOptions(context=64), limits=Limits(parallel=1))
    server.post("/api/generate", model="tiny")
    gate, calls = stalled(monkeypatch, residents, "load_host")
    resizing = beside(server.post, "/api/generate", model="tiny", num_ctx=512)
    eventually(lambda: calls)
    server.post("/api/generate", model="tiny", keep_alive=0)
    gate.set()
    assert resizing.result().status_code == 200
    eventually(lambda: not server.service.residents.all)


def test_a_model_does_not_expire_before_whoever_loaded_it_has_it(serve, monkeypatch):
    admit, loads = Residents._admit, []

    async def admit_as_another_request_ends(self, *given):
        await admit(self, *given)
        loads.append(given)
        if len(loads) == 1:
            self._settle()
            await asyncio.sleep(0.05)

    monkeypatch.setattr(Residents, "_admit", admit_as_another_request_ends)
    server = serve(keep_alive=0)
    assert server.post("/api/chat", **ASK, num_predict=1).status_code == 200
    assert len(loads) == 1
    eventually(lambda: not server.service.residents.all)


def test_paused_generations_are_bounded_and_a_shutdown_saves_them_all(serve, puppet):
    server = serve(limits=Limits(parallel=2, max_queue=1, max_paused=2))
    assert all(pause_one(server, puppet, f"{ID}{n}") for n in range(5))
    assert server.post("/api/chat", **ASK).status_code == 503
    server.stop()
    assert len(paused.read_all()) == 5


def test_a_pause_does_not_wait_for_ever_on_a_step_that_hangs(serve, puppet):
    server = serve(stall_seconds=1)
    server.post("/api/generate", model="tiny")
    puppet.allow(0)
    with sent(server, "/api/chat", ASK):
        puppet.wait_until_held()
        assert server.post(f"{OWN}/pause", release="memory").json()["state"] == "failed"


def test_one_server_does_not_cancel_or_wait_for_ever_on_anothers(serve, puppet):
    one, two = serve(heartbeat_seconds=0.01), serve()
    pause_one(one, puppet)
    one.post(f"{OWN}/pause", release="memory")
    with one.http.stream("GET", f"{OWN}/stream") as waiting:
        puppet.allow(0)
        two.post(f"{OWN}/resume")
        assert one.http.delete(OWN).status_code == 409
        two.post(f"{OWN}/resume", pause_after_chunk=False)
        puppet.free()
        assert "ended on another server" in list(lines(waiting))[-1]["error"]
