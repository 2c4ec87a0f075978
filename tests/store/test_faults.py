"""Wherever a change to the store is stopped, each name has its old model or its new one.

Doing it again then works, and what is never done again leaves nothing behind in the end.
"""

import errno
import itertools
import os
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from unittest.mock import Mock

import pytest

import tenuto
from support import faults
from support.checkpoints import write_checkpoint
from support.ggufs import gguf_bytes, gguf_files, write_gguf
from support.servers import sha256
from tenuto.core.errors import ModelFileError, ModelNotFoundError, SettingsError, StorageError
from tenuto.formats.header import read_header
from tenuto.store import Store
from tenuto.store.definition import Definition
from tenuto.store.records import Records
from tenuto.store.weights import StoredWeights

pytestmark = pytest.mark.skipif(os.name == "nt", reason="forks, and deletes files that are open")

OLD, OTHER, NEW, UPLOAD = (gguf_bytes(seed=seed) for seed in range(4))
SHARDS = gguf_files("m.gguf", shards=2)
LEAST = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
# Most of a change's steps are those of the first one here, so only every nth is tried.
STRIDES = {"registry": 1, "cp": 1, "rm": 1, "conversion": 3, "create": 4, "hub": 5, "url": 5}


@pytest.fixture(scope="module")
def killed_homes():
    """`killed_homes(change)` are copies of its home, as a kill at each step leaves it."""
    command = [sys.executable, "-m", "support.faults"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes) as victim:

        def run(change):
            pickle.dump((dict(os.environ), change.action, change.home, change.stride), victim.stdin)
            victim.stdin.flush()
            return pickle.load(victim.stdout)

        yield run


class Change:
    """An action on a store that holds the models `m` and `other`."""

    def __init__(self, action, home, stride):
        self.action = action
        self.stride = stride
        self.home = home
        self.before = models(home)
        undisturbed = shutil.copytree(home, home.with_name("undisturbed"))
        action(Store(undisturbed))
        self.after, self.files = models(undisturbed), lasting_files(undisturbed)
        assert self.after != self.before

    def check_doing_it_again(self, home):
        with suppress(ModelNotFoundError, SettingsError):  # it was all but done
            self.action(Store(home))
        assert (models(home), lasting_files(home)) == (self.after, self.files)


def models(home):
    notices = []
    entries = Store(home).list(notices.append)
    assert notices == []
    return [
        (replace(entry, path=None), [path.read_bytes() for path in read_header(entry.path).paths])
        for entry in entries
    ]


def lasting_files(home):
    found = faults.sizes(home).items()
    return {n: size for n, size in found if n.startswith(("weights/", "partial/", "locks/"))}


def debris(home):
    """What belongs to no model, after a long time and one more change."""
    for path in home.rglob("*"):
        os.utime(path, (0, 0))
    Store(home).copy("other", "other")
    keys = tuple(entry.path.parent.name for entry in Store(home).list())
    found = [*home.glob("[!t]*/*"), *home.glob("trash/*/*")]
    names = (path.name for path in found if path.suffix != ".json" or "trash" in path.parts)
    return [name for name in names if not name.startswith(keys)] + list(home.glob("partial/*"))


@pytest.fixture(params=STRIDES)
def change(request, store, registry, hub, storage, tmp_path):
    for name, weights in ("m", OLD), ("other", OTHER):
        registry.publish(f"library/{name}:latest", model=weights)
        store.pull(name)
    registry.publish("library/m:latest", model=NEW, system=b"Be new.")
    hub.publish("org/shards", SHARDS)
    folder = write_checkpoint(tmp_path / "checkpoint", **LEAST).folder
    with store.blobs.receiving(digest := f"sha256:{sha256(UPLOAD)}") as write:
        write(UPLOAD)
    actions = {
        "registry": methodcaller("pull", "m"),
        "hub": methodcaller("pull", "org/shards"),
        "url": methodcaller("pull", storage.add({"u.gguf": NEW}), name="m"),
        "conversion": methodcaller("pull", folder, name="m"),
        "cp": methodcaller("copy", "other", "m"),
        "create": methodcaller("create", "m", {"x.gguf": digest}, Definition("Be mine.")),
        "rm": methodcaller("remove", "m"),
    }
    return Change(actions[request.param], store.home, STRIDES[request.param])


def test_a_kill_at_any_step(change, killed_homes):
    homes = killed_homes(change)
    assert len(homes) > 2
    for home in homes:
        assert models(home) in (change.before, change.after)
        assert debris(shutil.copytree(home, home.with_suffix(".given-up"))) == []
        change.check_doing_it_again(home)


def test_a_full_disk_at_any_step(change):
    seen = []
    for step in itertools.count(0, change.stride):
        home = shutil.copytree(change.home, change.home.with_name(f"full-{step}"))
        try:
            with faults.full_disk(step) as failed:
                change.action(Store(home))
        except StorageError as error:
            assert "the disk is full" in str(error)
            assert models(home) == change.before
        else:
            assert models(home) == change.after
        if not failed:
            break
        if (sizes := faults.sizes(home)) not in seen:
            seen.append(sizes)
            change.check_doing_it_again(home)
    assert seen


def test_records_that_cannot_be_listed_keep_their_weights(store, storage, monkeypatch):
    entry = store.pull(storage.add({"m.gguf": OLD}))

    def refusing(original):
        def listing(path):
            if path in (store.home / "models", str(store.home / "models")):
                raise PermissionError(errno.EACCES, "Permission denied", path)
            return original(path)

        return listing

    for name in ("scandir", "listdir"):
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    notices = []
    assert store.list(notices.append) == [] and "Permission denied" in notices[0].text
    with pytest.raises(ModelNotFoundError):
        store.remove("absent")
    assert entry.path.read_bytes() == OLD


def test_weights_that_only_lack_their_record_are_not_fetched_again(store, storage, monkeypatch):
    url = storage.add({"m.gguf": OLD})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Records, "write", Mock(side_effect=KeyboardInterrupt))
        store.pull(url)
    monkeypatch.setattr(StoredWeights, "_make", Mock(side_effect=AssertionError))
    assert store.pull(url).path.read_bytes() == OLD


def test_weights_that_are_in_use_on_windows_go_later(store, storage, monkeypatch, stored_files):
    def in_use(*_, **options):
        if options:  # only `rmtree` names a folder
            raise PermissionError(errno.EACCES, "It is being used by another process")
        unlink(*_)

    unlink, url = os.unlink, storage.add({"m.gguf": OLD})
    store.pull(url)
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", in_use)
        store.remove("m")
    assert (store.list(), stored_files()) == ([], ["m.gguf"])
    store.pull(storage.add({"n.gguf": NEW}))
    assert stored_files() == ["n.gguf"]


def test_a_loaded_model_outlives_its_name(store, registry, tiny, stored_files):
    def answer(salt):
        return model.complete("Once", temperature=0, max_tokens=4, cache_salt=salt).result().tokens

    registry.publish("library/m:latest", model=tiny().read_bytes())
    path = store.pull("m").path
    with tenuto.load("m") as model:
        before = answer("first")
        registry.publish("library/m:latest", model=NEW)
        assert store.pull("m").path.read_bytes() == NEW and not path.exists()
        assert answer("replaced") == before
        store.remove("m")
        assert (stored_files(), answer("removed")) == ([], before)


def test_a_registered_file_that_changes(store, tmp_path):
    [path] = write_gguf(tmp_path / "m.gguf")
    store.pull(path, name="mine")
    store.create("made", "mine", Definition("Be mine."))
    path.write_bytes(gguf_bytes("Q4_0"))
    assert read_header(store.resolve("made").path).quantization == "Q4_0"
    os.truncate(path, 200)
    with pytest.raises(ModelFileError, match="cut off"):
        store.pull("mine")
    path.unlink()
    with pytest.raises(SettingsError, match=r"m\.gguf is gone or damaged. Create it again"):
        store.resolve("made")
    for name in ("mine", "made"):
        store.remove(name)
    assert store.list() == []
