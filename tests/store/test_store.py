import json
import os
import subprocess
import sys

import pytest

from support.checkpoints import write_checkpoint
from support.ggufs import gguf_bytes, write_gguf
from tenuto.core.errors import ModelNotFoundError, SettingsError, StorageError
from tenuto.formats.header import read_header
from tenuto.store import Store


@pytest.fixture
def own_file(tmp_path):
    return write_gguf(tmp_path / "My model.gguf")[0]


@pytest.fixture
def pulled(store, registry):
    registry.publish("library/m:latest", model=gguf_bytes())
    return store.pull("m")


def test_a_file_is_used_where_it_is(store, own_file):
    for ref in (own_file, str(own_file), own_file.parent):
        assert store.resolve(ref).path == own_file
    assert not store.home.exists()


def test_a_users_file_gets_a_name_and_outlives_it(store, own_file):
    assert store.pull(own_file).name == "My-model"
    store.pull(own_file, name="mine:v1", template="{{ a }}")
    assert (store.find("Mine:V1").path, store.find("mine:v1").template) == (own_file, "{{ a }}")
    store.remove("mine:v1")
    store.remove("my-model")
    with pytest.raises(StorageError, match="not a stored name"):
        store.remove(own_file)
    assert store.list() == [] and own_file.exists()


def test_a_users_file_that_is_gone(store, own_file):
    store.pull(own_file, name="mine")
    own_file.unlink()
    for ref in ("mine", own_file):
        with pytest.raises(ModelNotFoundError, match=r"no file or folder .*My model\.gguf"):
            store.resolve(ref)


def test_a_file_has_one_quantization(store, own_file):
    assert store.pull(own_file, quant="q8_0").path == own_file
    with pytest.raises(SettingsError, match="one quantization"):
        store.pull(own_file, quant="Q4_0")


@pytest.mark.parametrize("name", ["", "../up", "two words", "m.gguf", "x" * 300])
def test_a_name_must_be_usable_as_a_reference(store, own_file, name):
    with pytest.raises(SettingsError, match="cannot name a model"):
        store.pull(own_file, name=name)


def test_a_folder_is_converted_again_when_it_changes(store, tmp_path, stored_files):
    folder = tmp_path / "tuned"
    write_checkpoint(folder)
    first = store.resolve(folder)
    assert store.find(folder) == store.find("tuned") == first
    write_checkpoint(folder, seed=1, dtype="F32")
    assert store.resolve(folder).path != first.path
    assert stored_files() == ["model.gguf"] * 2  # the first is in the trash
    store.remove("tuned")
    assert (folder / "model.safetensors").exists()


def test_one_folder_under_several_names(store, tmp_path):
    write_checkpoint(tmp_path)
    store.pull(tmp_path, quant="F16", name="half")
    store.pull(tmp_path, quant="Q4_0")
    found = [read_header(store.find(ref).path).quantization for ref in ("half", tmp_path)]
    assert found == ["F16", "Q4_0"]


def test_another_name_or_template_needs_no_network(store, pulled, registry):
    registry.requests.clear()
    store.pull("m", name="copy", template="{{ a }}")
    store.remove("m")
    assert (store.find("copy").path, store.find("copy").template) == (pulled.path, "{{ a }}")
    assert not registry.requests


def test_lost_or_damaged_weights_are_fetched_again(store, pulled):
    store.pull("m", name="copy")
    pulled.path.unlink()
    assert store.resolve("copy").path.read_bytes() == gguf_bytes()
    os.truncate(pulled.path, 100)
    assert store.pull("m").path.read_bytes() == gguf_bytes()


def test_the_home_can_be_moved(store, pulled, tmp_path):
    moved = store.home.rename(tmp_path / "moved")
    assert Store(moved).find("m").path.read_bytes() == gguf_bytes()


def test_other_things_in_the_home_are_left_alone(store, pulled):
    [theirs] = write_gguf(store.home / "weights/theirs/m.gguf")
    store.remove("m")
    assert theirs.exists() and not pulled.path.exists()


def test_a_home_that_cannot_be_written(own_file, storage):
    for ref in (own_file, storage.add({"m.gguf": gguf_bytes()})):
        with pytest.raises(StorageError, match="Cannot write"):
            Store(own_file / "home").pull(ref)


def test_removing_what_is_not_there(store, pulled):
    with pytest.raises(ModelNotFoundError, match="absent is not on this machine"):
        store.remove("absent")


def test_a_newer_format_is_refused_and_kept(store, pulled, own_file):
    record = store.home / "models/m.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"version": 3}))
    for action in (store.resolve, store.pull, store.remove, lambda m: store.pull(own_file, name=m)):
        with pytest.raises(StorageError, match="newer Tenuto"):
            action("m")
    store.pull(own_file)
    assert pulled.path.exists()


@pytest.mark.parametrize(
    "change", [None, {"path": 1}, {"name": []}, {"parameters": {"top_p": 7}}, {"version": "1"}]
)
def test_a_damaged_record_spoils_only_its_own_model(store, pulled, own_file, change):
    store.pull(own_file)
    record, notices = store.home / "models/m.json", []
    record.write_text(json.dumps(json.loads(record.read_text()) | change) if change else "{")
    assert [entry.name for entry in store.list(notices.append)] == ["My-model"]
    assert ["record of m is damaged" in notice.text for notice in notices] == [True]
    assert store.pull("m") == pulled


def test_a_model_that_is_here_needs_nothing_heavy(pulled):
    script = (
        "import sys; from tenuto.store import Store; Store().resolve('m');"
        "print({'httpx', 'huggingface_hub', 'gguf', 'numpy', 'filelock'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
