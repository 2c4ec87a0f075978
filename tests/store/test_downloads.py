import errno
import os
import shutil
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from support.ggufs import gguf_bytes, gguf_files
from tenuto.core.errors import DownloadError, ModelFileError, StorageError
from tenuto.formats.header import read_header

MODEL = gguf_bytes(rows=10_000)  # 2.6 MB


def break_after(size_bytes):
    return lambda _, reply: setattr(reply, "sent_bytes", size_bytes)


def give_up_at(size_bytes):
    """Sends the start of a file, and then is too busy for the rest."""

    def tamper(request, reply):
        reply.sent_bytes = size_bytes
        reply.status = 503 if request.headers.get("Range", "").endswith("-") else reply.status

    return tamper


@pytest.fixture
def interrupted(store, storage):
    """The URL of a model of which 1,000 bytes have arrived."""
    url = storage.add({"m.gguf": MODEL})
    storage.tamper = give_up_at(1000)
    with pytest.raises(DownloadError, match=r"503.*Try again"):
        store.pull(url)
    storage.tamper = break_after(None)
    assert store.list() == []
    return url


def test_a_url_is_downloaded_once_with_progress(store, storage):
    url, events = storage.add({"my model.gguf": MODEL}) + "?download=true", []
    entry = store.resolve(url, events.append)
    assert (entry.name, entry.path.read_bytes()) == ("my_model", MODEL)
    done = [event.done_bytes for event in events]
    assert done == sorted(set(done)) and len(done) > 2
    assert {event.total_bytes for event in events} == {done[-1]} == {len(MODEL)}
    storage.requests.clear()
    assert store.resolve(url) == store.resolve("my_model") == entry
    assert not storage.requests


def test_any_shards_url_brings_them_all(store, storage):
    url = storage.add(gguf_files("m.gguf", shards=3)).replace("00001", "00002")
    assert len(read_header(store.pull(url).path).paths) == 3


def test_files_of_the_same_name_do_not_replace_each_other(store, storage):
    urls = [storage.add({f"{seed}/model.gguf": gguf_bytes(seed=seed)}) for seed in (0, 1, 0)]
    assert [store.pull(url).name for url in urls] == ["model", "model-2", "model"]


def test_a_server_that_tells_no_size(store, storage):
    storage.ranges = False
    storage.tamper = lambda _, reply: reply.headers.update({"Content-Length": None})
    assert store.pull(storage.add({"m.gguf": MODEL})).path.read_bytes() == MODEL


def test_a_connection_that_keeps_breaking_still_gets_there(store, storage):
    storage.tamper = break_after(300_000)
    assert store.pull(storage.add({"m.gguf": MODEL})).path.read_bytes() == MODEL


def test_the_next_pull_goes_on_from_there(store, storage, interrupted, stored_files):
    assert store.pull(interrupted).path.read_bytes() == MODEL
    assert storage.requests[-1].headers["Range"] == "bytes=1000-"
    assert stored_files() == ["m.gguf"]


def test_a_server_that_cannot_resume(store, storage, interrupted):
    storage.ranges = False
    assert store.pull(interrupted).path.read_bytes() == MODEL


def test_two_versions_of_a_file_are_never_joined(store, storage, interrupted):
    newer = gguf_bytes(rows=10_000, seed=1)
    storage.add({"m.gguf": newer})
    assert store.pull(interrupted).path.read_bytes() == newer


def test_an_unfinished_pull_can_be_removed(store, interrupted, stored_files):
    store.remove("m")
    assert stored_files() == []


def test_an_unfinished_pull_is_kept_only_for_a_while(store, storage, interrupted, stored_files):
    other = storage.add({"other.gguf": gguf_bytes()})
    store.pull(other)
    assert "m.gguf.partial" in stored_files()
    for marker in store.home.glob("partial/*/name"):
        os.utime(marker, (0, 0))
    store.pull(other)
    assert stored_files() == ["other.gguf"]


@pytest.mark.parametrize("damaged", [MODEL[:-1] + b"?", MODEL + b"more"], ids=["changed", "long"])
def test_damage_on_the_way_is_noticed_and_not_kept(store, hub, storage, damaged):
    hub.publish("org/m", {"m.gguf": MODEL})
    storage.add({"org/m/m.gguf": damaged})
    with pytest.raises(DownloadError, match="damaged on the way"):
        store.pull("org/m")
    storage.add({"org/m/m.gguf": MODEL})
    assert store.pull("org/m").path.read_bytes() == MODEL


def test_a_web_page_is_not_stored(store, storage, stored_files):
    with pytest.raises(ModelFileError, match=r"^m\.gguf is a web page"):
        store.pull(storage.add({"m.gguf": b"<html></html>"}))
    assert (store.list(), stored_files()) == ([], [])


def test_a_wrong_address(store, storage):
    with pytest.raises(DownloadError, match=r"404 Not Found for absent\.gguf"):
        store.pull(f"{storage.url}/absent.gguf")
    with pytest.raises(DownloadError, match="not a valid"):
        store.pull("http://127.0.0.1:port/m.gguf")


def test_too_little_space_is_noticed_first(store, storage, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(StorageError, match=r"needs 2\.6 MB, and 1\.0 KB is free"):
        store.pull(storage.add({"m.gguf": MODEL}))


def test_too_little_space_costs_nothing_that_has_arrived(store, storage, interrupted, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="too full"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        store.pull(interrupted)
    assert store.pull(interrupted).path.read_bytes() == MODEL
    assert storage.requests[-1].headers["Range"] == "bytes=1000-"


def test_a_disk_that_fills_up_on_the_way(store, storage, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    url = storage.add({"m.gguf": MODEL})
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="disk is full"):
        patch.setattr(os, "fsync", full)
        store.pull(url)
    assert store.list() == []
    assert store.pull(url).path.read_bytes() == MODEL


def test_of_two_processes_one_downloads_and_one_waits(store, registry, storage):
    registry.publish("library/m:latest", model=MODEL)
    downloading, waiting = threading.Event(), threading.Event()
    storage.tamper = lambda request, _: (
        request.is_for_header or (downloading.set(), waiting.wait(30))
    )
    script = "from tenuto.store import Store; print(Store().resolve('m').path)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as other:
        assert downloading.wait(30)
        entry = store.resolve("m", lambda event: "header" in repr(event) or waiting.set())
        assert other.communicate()[0].decode().strip() == str(entry.path)
    whole = [request for request in storage.requests if "Range" not in request.headers]
    assert (len(whole), entry.path.read_bytes()) == (1, MODEL)
