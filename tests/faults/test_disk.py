"""Kills and full disks, while a generation is written."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest

import tenuto
from support.replies import notices, paused_midway
from tenuto.core import files
from tenuto.engine.saving import file, paused_store

REQUEST = {"max_tokens": 12, "ignore_eos": True, "seed": 5}

# Writes a saved generation's successor as `reply.save` or the swap does, and dies on the way.
KILLED = """
import os, sys
from pathlib import Path
from tenuto.core.options import Limits
from tenuto.engine.saving import file, paused_store

how, point, source, target = sys.argv[1:]

def die_there(frame, event, function):
    if event == "c_call" and function.__name__ == point.rstrip("+"):
        if frame.f_code.co_name in ("write_saved", "atomic_write", "replace"):
            if next(chances):
                print("here", flush=True)
                sys.stdin.read()

chances = iter([False] * point.count("+") + [True])
saved = file.read_saved(source)
arguments = saved.sequence, saved.read_state()
sys.setprofile(die_there)
if how == "save":
    file.write_saved(target, saved.origin, *arguments)
else:
    paused_store.PausedFile(lambda: saved.origin, Limits(), print, Path(target))._write(*arguments)
"""


@pytest.fixture(scope="module")
def model(tiny):
    with tenuto.load(tiny(), threads=1) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def whole(model):
    return model.chat("Hi", **REQUEST).result().tokens


def kill(*arguments):
    command = [sys.executable, "-c", KILLED, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"here"
        process.kill()


@pytest.mark.parametrize("how", ["save", "swap"])
def test_a_kill_leaves_the_earlier_file_and_its_debris_goes(model, whole, tmp_path, how):
    paused_midway(model, tokens=6, **REQUEST).save(later := tmp_path / "later")
    path = paused_midway(model, **REQUEST).pause("memory")
    earlier, points = path.read_bytes(), ["write", "write+", "fsync", "replace"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda point: kill(how, point, later, path), points))
    assert path.read_bytes() == earlier
    assert [saved.path for saved in tenuto.paused()] == [path]

    debris = set(path.parent.iterdir()) - {path}
    for draft in debris:
        os.utime(draft, (0, 0))
    other = paused_midway(model, **REQUEST).pause("memory")
    assert set(path.parent.iterdir()) == {path, other}
    assert model.restore(path).result().tokens == whole


class FullDisk:
    """Of the writes, flushes and renames, those in `failing` fail."""

    def __init__(self, monkeypatch, failing):
        self._numbers, self._failing = count(), failing
        for name in ("fsync", "replace"):
            monkeypatch.setattr(os, name, self._failable(getattr(os, name)))

        @contextmanager
        def atomic_write(*arguments, **keywords):
            with files.atomic_write(*arguments, **keywords) as draft:
                draft.write = self._failable(draft.write)
                yield draft

        monkeypatch.setattr(file, "atomic_write", atomic_write)

    def _failable(self, function):
        def call(*arguments):
            if next(self._numbers) in self._failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return function(*arguments)

        return call


@pytest.mark.parametrize("at", range(4))
def test_a_full_disk_loses_nothing(model, whole, monkeypatch, at):
    reply = paused_midway(model, tokens=6, **REQUEST)
    paused_store.folder().mkdir(parents=True)
    paused_midway(model, **REQUEST).save(path := paused_store.folder() / "story")
    earlier = path.read_bytes()
    for write in (lambda: reply.save(path), lambda: reply.pause("memory")):
        with monkeypatch.context() as patch, pytest.raises(tenuto.StorageError, match="is full"):
            FullDisk(patch, range(at, 99))
            write()
    assert [each.read_bytes() for each in path.parent.iterdir()] == [earlier]
    reply.resume()
    assert reply.result().tokens == whole


def test_a_disk_without_room_for_the_cache_still_takes_the_tokens(model, whole, monkeypatch):
    reply = paused_midway(model, **REQUEST)
    reply.control.record()  # so that nothing else is written
    FullDisk(monkeypatch, [1])
    path = reply.pause("memory")
    assert model.restore(path).result().tokens == whole
    reply.cancel()
    assert "saved without its cache" in notices(reply)
