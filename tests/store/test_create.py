import json
import os
import shutil
from dataclasses import replace

import pytest

from support.checkpoints import write_checkpoint
from support.ggufs import gguf_bytes, gguf_files, write_gguf
from support.servers import sha256
from tenuto.cli import main
from tenuto.core.errors import (
    ModelFileError,
    ModelNotFoundError,
    SettingsError,
    StorageError,
    TemplateError,
)
from tenuto.formats.header import read_header
from tenuto.store.definition import Definition

MESSAGES = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"})
GO = "{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}"


@pytest.fixture
def base(store, registry):
    layers = {"system": b"Be brief.", "params": b'{"top_k": 3, "num_ctx": 64}', "license": b"MIT"}
    messages = json.dumps(MESSAGES).encode()
    registry.publish("library/base:latest", model=gguf_bytes(), messages=messages, **layers)
    return store.pull("base")


def upload(store, files):
    digests = {name: f"sha256:{sha256(data)}" for name, data in files.items()}
    for name, data in files.items():
        with store.blobs.receiving(digests[name]) as write:
            write(data[:5])
            write(data[5:])
    return digests


def test_a_copy_shares_the_weights_and_outlives_the_original(store, base, stored_files):
    assert (base.messages, base.license) == (MESSAGES, "MIT")
    store.copy("BASE:latest", "twin:latest")
    store.remove("base")
    assert (store.list(), stored_files()) == ([replace(base, name="twin")], ["model.gguf"])
    with pytest.raises(ModelNotFoundError):
        store.copy("base", "other")


def test_a_new_model_inherits_what_it_does_not_change(store, base):
    notices, parameters = [], {"num_predict": 5.0, "num_gpu": 1}
    store.create(
        "mine", "base", Definition("Be kind.", parameters=parameters), report=notices.append
    )
    changes = {"system": "Be kind.", "parameters": {"top_k": 3, "max_tokens": 5}}
    assert store.find("mine") == replace(base, name="mine", created=True, parent="base", **changes)
    assert "num_gpu has no effect" in notices[0].text
    assert store.find("base") == base


def test_a_pull_leaves_a_created_model_as_it_is(store, base):
    store.remove("base")
    mine = store.create("mine", "base", Definition(system="Mine."))
    assert store.pull("mine") == mine
    with pytest.raises(SettingsError, match="Create it again"):
        store.pull("mine", quant="Q4_0")
    assert store.find("mine") == mine


@pytest.mark.parametrize(
    ("definition", "error"),
    [
        (Definition(parameters={"temprature": 1}), SettingsError),
        (Definition(parameters={"top_p": 2}), SettingsError),
        (Definition(parameters={"num_ctx": "big"}), SettingsError),
        (Definition(messages=[{"role": "user"}]), SettingsError),
        (Definition(template="{{ if .System }}"), TemplateError),
        (Definition(template="plain"), TemplateError),
    ],
)
def test_a_bad_definition_replaces_nothing(store, base, definition, error):
    with pytest.raises(error):
        store.create("base", "base", definition)
    assert store.find("base") == base


def test_a_go_template_is_kept_unless_it_is_ollamas_blank_one(store, base):
    assert store.create("mine", "base", Definition(template=GO)).template == GO
    assert store.create("mine", "base", Definition(template="{{ .Prompt }}")).template is None


def test_a_renderer_takes_the_place_of_the_bases_template(store, base):
    store.create("mine", "base", Definition(template=GO))
    entry = store.create("next", "mine", Definition(renderer="qwen3.5"))
    assert (entry.template, store.find("next").renderer) == (None, "qwen3.5")


@pytest.mark.parametrize("shards", [1, 2])
def test_from_an_uploaded_gguf(store, home, shards, stored_files):
    entry = store.create("up", upload(store, gguf_files("x.gguf", shards=shards)), Definition())
    assert len(read_header(entry.path).tensors) == 2 * shards
    store.remove("up")
    [(kept, _)] = store.trash.all()
    store.remove(kept.name)
    assert stored_files() == list((home / "blobs").iterdir()) == []


def test_from_an_uploaded_checkpoint(store, tmp_path, home):
    folder = write_checkpoint(tmp_path / "c", shards=2).folder
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    digests = upload(store, files | {"../../../stray.safetensors": b"x"})
    for quant in ("q8_0", "f16"):
        entry = store.create("up", digests, Definition(), quant=quant)
        assert read_header(entry.path).quantization == quant.upper()
    assert list(home.rglob("stray*")) == []


def test_another_quantization_leaves_the_base_alone(store, tmp_path):
    base = store.pull(write_checkpoint(tmp_path / "c").folder, quant="Q8_0", name="base")
    entry = store.create("small", "base", Definition(), quant="Q4_0")
    assert (read_header(entry.path).quantization, store.find("base")) == ("Q4_0", base)


def test_uploads_that_make_no_model(store, stored_files):
    digests = upload(store, {"m.gguf": gguf_bytes(), "junk": b"not a model"})
    for files, quant, error, message in [
        ({"junk": digests["junk"]}, None, ModelFileError, "GGUF"),
        (digests, None, SettingsError, "one GGUF"),
        ({"m.gguf": digests["m.gguf"]}, "Q4_0", SettingsError, "one quantization"),
        ({"m.gguf": "sha256:" + "0" * 64}, None, SettingsError, "no blob"),
        ({"m.gguf": "../models/m.json"}, None, SettingsError, "digest"),
    ]:
        with pytest.raises(error, match=message):
            store.create("up", files, Definition(), quant=quant)
    assert store.list() == [] and "model.gguf" not in stored_files()


def test_only_a_whole_and_right_upload_is_kept(store, home, monkeypatch):
    digest = f"sha256:{sha256(b'right')}"
    with pytest.raises(SettingsError, match="mismatch"), store.blobs.receiving(digest) as write:
        write(b"wrong")
    with pytest.raises(StorageError, match="too full"), store.blobs.receiving(digest) as write:
        full = shutil.disk_usage(home)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: full)
        write(b"right")
    assert list((home / "blobs").iterdir()) == []


def test_a_blob_that_nobody_uses_is_swept(store, home):
    old = upload(store, {"a": b"old"})["a"]
    os.utime(next((home / "blobs").iterdir()), (0, 0))
    new = upload(store, {"a": b"new"})["a"]
    assert (store.blobs.has(old), store.blobs.has(new)) == (False, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_commands(tmp_path, capsys, encoding):
    def run(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        return capsys.readouterr().out

    write_gguf(tmp_path / "m.gguf")
    text = 'FROM ./m.gguf\r\nSYSTEM """Sé\r\nbref."""\r\nPARAMETER stop END\r\nLICENSE MIT\r\n'
    (tmp_path / "Modelfile").write_bytes(text.encode(encoding))
    run("create", "mine", "-f", str(tmp_path / "Modelfile"))
    run("cp", "mine", "twin")
    assert run("show", "twin", "--system") == "Sé\nbref.\n"
    assert run("show", "twin", "--license") == "MIT\n"
    assert run("show", "twin", "--parameters").split() == ["stop", '"END"']
    expected = text.replace("\r", "").replace("./m.gguf", "twin")
    assert run("show", "twin", "--modelfile") == expected
