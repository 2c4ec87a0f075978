"""What loses its name can be had back, by the command that the notice gives."""

import hashlib
import json
import os
import re
import shutil
import time

import pytest

from support.checkpoints import write_checkpoint
from support.ggufs import gguf_bytes, write_gguf
from tenuto.cli import main
from tenuto.store.definition import Definition

PIRATE = Definition(system="Arr.", parameters={"top_k": 3, "stop": ["END"]})


def way_back(notices):
    """The arguments of the one `tenuto cp` that they name."""
    [words] = re.findall(r"`tenuto cp (\S+) (\S+)`", " ".join(map(str, notices)))
    return words


def age(home, days):
    for path in (home / "trash").rglob("*.json"):
        os.utime(path, (then := time.time() - days * 86400, then))


@pytest.fixture
def base(store, registry):
    registry.publish("library/base:latest", model=gguf_bytes())
    return store.pull("base")


@pytest.fixture
def upload(store):
    digest = f"sha256:{hashlib.sha256(data := gguf_bytes(seed=5)).hexdigest()}"
    with store.blobs.receiving(digest) as write:
        write(data)
    return store.create("up", {"up.gguf": digest}, Definition())


@pytest.mark.parametrize("name", ["pirate", "PIRATE:latest"])
@pytest.mark.parametrize(
    "displace",
    [
        lambda store, name, report: store.create(name, "base", Definition("Hi"), report=report),
        lambda store, name, report: store.copy("base", name, report),
        lambda store, name, report: store.pull("base", name=name, report=report),
        lambda store, name, report: store.remove(name, report),
    ],
)
def test_a_definition_comes_back(store, base, displace, name):
    pirate, notices = store.create("pirate", "base", PIRATE), []
    displace(store, name, notices.append)
    assert getattr(store.find("pirate"), "system", None) != "Arr."
    assert {entry.name.lower() for entry in store.list()} <= {"base", "pirate"}
    kept, own_name = way_back(notices)
    store.copy(kept, own_name)
    assert (store.find("pirate").system, store.find("pirate").parameters["top_k"]) == ("Arr.", 3)
    assert (store.find("pirate").path, store.find(kept)) == (pirate.path, None)


def test_the_same_model_again_displaces_nothing(store, base, home):
    notices = []
    for name in ("pirate", "pirate", "Pirate"):
        store.create(name, "base", PIRATE, report=notices.append)
    assert (notices, (home / "trash").exists()) == ([], False)


def test_weights_that_can_be_fetched_are_freed_and_fetched_again(store, base, stored_files):
    store.create("pirate", "base", PIRATE)
    store.remove("base")
    store.remove("pirate", (notices := []).append)
    assert stored_files() == []
    again = store.copy(*way_back(notices))
    assert (again.system, again.path.read_bytes()) == ("Arr.", gguf_bytes())


def test_an_upload_stays_for_a_week(store, base, upload, home):
    store.copy("base", "up", (notices := []).append)
    age(home, 6)
    store.copy("base", "other")
    assert store.find(way_back(notices)[0]).path.read_bytes() == gguf_bytes(seed=5)
    age(home, 8)
    store.copy("base", "other")
    assert (store.find(way_back(notices)[0]), upload.path.exists()) == (None, False)


def test_the_notice_says_how_to_free_the_space(store, upload, stored_files):
    store.remove("up", (notices := []).append)
    assert upload.path.exists()
    store.remove(re.search(r"`tenuto rm (\S+)`", notices[0].text)[1])
    assert stored_files() == []


def test_the_conversion_of_a_folder_that_is_gone_comes_back(store, base, tmp_path):
    folder = write_checkpoint(tmp_path / "tuned").folder
    data = store.pull(folder).path.read_bytes()
    shutil.rmtree(folder)
    store.pull("base", name="tuned", report=(notices := []).append)
    assert store.copy(*way_back(notices)).path.read_bytes() == data


def test_updates_keep_only_the_version_before(store, storage, stored_files):
    for seed in range(4):
        store.pull(storage.add({"x.gguf": gguf_bytes(seed=seed)}), report=(notices := []).append)
    assert stored_files() == ["x.gguf", "x.gguf"]
    assert store.find(way_back(notices)[0]).path.read_bytes() == gguf_bytes(seed=2)


def test_the_command_line_tells_and_lists(store, tmp_path, capsys):
    def command(*words):
        with pytest.raises(SystemExit) as ended:
            main(words)
        assert ended.value.code == 0
        return capsys.readouterr()

    store.pull(write_gguf(tmp_path / "base.gguf")[0])
    store.create("pirate", "base", PIRATE)
    kept, name = way_back([command("cp", "base", "Pirate").err])
    assert [one["name"] for one in json.loads(command("list", "--trash", "--json").out)] == [kept]
    assert kept in command("list", "--trash").out
    command("cp", kept, name)
    assert command("show", "pirate", "--system").out == "Arr.\n"
