"""A paused answer outlives every orderly end of its server, and is never deleted in silence."""

import logging
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx
import pytest

from support.serving import HELLO, eventually, leave_paused, lines, said, sent
from tenuto.engine.saving import paused_store
from tenuto.server.requests import paused

ID = "an-id-of-my-own-choice"
OWN = f"/api/generations/{ID}"
STORY = "One is here. Two is here. End."
ASK = {"model": "tiny", "messages": HELLO, "generation_id": ID}

posix = pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGHUP")


@contextmanager
def program(on_sighup):
    """`tenuto serve` with a paused answer. `on_sighup` is what it inherits from its shell."""
    command = [sys.executable, "-m", "tenuto", "serve", "--port", "0"]
    before = signal.signal(signal.SIGHUP, on_sighup)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    signal.signal(signal.SIGHUP, before)
    with process:
        try:
            url = next(
                found[0] for line in process.stderr if (found := re.search(r"http\S+", line))
            )
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                server = SimpleNamespace(http=http, wait_for_hang_up=lambda _: None)
                leave_paused(server, ASK | {"chunking": "token", "ignore_eos": True})
                yield process, http
        finally:
            process.kill()


@posix
def test_a_closed_terminal_saves_what_is_paused(serve):
    with program(signal.SIG_DFL) as (process, _):
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == 0
    assert [stored.spec.id for stored in paused.read_all()] == [ID]


@posix
def test_under_nohup_it_serves_on(serve):
    with program(signal.SIG_IGN) as (process, http):
        process.send_signal(signal.SIGHUP)
        assert http.post(f"{OWN}/resume", json={"pause_after_chunk": False}).is_success
        assert list(lines(http.get(f"{OWN}/stream")))[-1]["done_reason"] == "length"
        assert http.get("/health").json()["status"] == "ok"


def test_a_shutdown_saves_beyond_the_limit_on_files(serve, puppet):
    paused_store.folder().mkdir(parents=True)
    for n in range(paused_store.MAX_FILES):
        (paused_store.folder() / f"{n}.tenuto").touch()
    puppet.says(STORY)
    leave_paused(first := serve(), ASK)
    assert first.post(f"{OWN}/pause", release="memory").status_code == 503
    first.stop()

    second = serve()
    assert second.post(f"{OWN}/resume").status_code == 200
    eventually(lambda: "Two" in second.http.get(OWN).json()["text"])
    assert second.post(f"{OWN}/pause", release="memory").status_code == 200  # it has its file
    second.post(f"{OWN}/resume", pause_after_chunk=False)
    assert said(lines(second.http.get(f"{OWN}/stream"))) == STORY


def test_a_resume_during_a_shutdown_does_not_keep_it_off_the_disk(serve, puppet):
    server = serve(grace_seconds=0)
    puppet.says(STORY)
    puppet.allow(5)
    with sent(server, "/api/chat", ASK), ThreadPoolExecutor() as pool:
        puppet.wait_until_held()
        (tracked,) = server.service.requests.working
        pool.submit(server.stop)
        eventually(lambda: tracked.state == "paused")
        resuming = pool.submit(server.post, f"{OWN}/resume")
        eventually(lambda: tracked._commanding._waiters)
        puppet.free()
    assert [stored.spec.id for stored in paused.read_all()] == [ID]
    assert resuming.result().status_code == 503


@pytest.fixture
def files(server, puppet, caplog):
    """Those of an answer that is paused on disk."""
    caplog.set_level(logging.INFO, "tenuto")
    puppet.says(STORY)
    leave_paused(server, ASK)
    server.post(f"{OWN}/pause", release="memory")
    saved, stub = *paused_store.folder().glob("*.tenuto"), *paused_store.folder().rglob("*.json")
    return saved, stub


def test_an_expiry_is_logged_at_once_and_explained_to_its_owner(server, files, caplog):
    for path in files:
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    leave_paused(server, ASK | {"generation_id": f"{ID}-2"})
    server.post(f"{OWN}-2/pause", release="memory")
    for path in files:
        assert f"Deleted {path}, which was paused over 7 days ago" in caplog.text
    assert "paused for 7 days" in server.post(f"{OWN}/resume").json()["error"]


def test_a_cancel_logs_what_it_deletes(server, files, caplog):
    server.http.delete(OWN)
    for path in files:
        assert not path.exists()
        assert f"Deleted {path}, since its generation is cancelled" in caplog.text
    assert ID not in caplog.text
