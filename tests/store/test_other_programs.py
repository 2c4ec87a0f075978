"""Ollama's registry, and the stores of Ollama and LM Studio."""

import json
import sqlite3
from contextlib import closing

import pytest

from support.ggufs import gguf_bytes, write_gguf
from support.servers import ollama_model, sha256
from tenuto.core.errors import (
    DownloadError,
    ModelFileError,
    ModelNotFoundError,
    SettingsError,
    StorageError,
    UnsupportedModelError,
)
from tenuto.store import Store

OPTIONS = {"stop": ["<end>"], "num_predict": 9, "num_ctx": 512, "num_gpu": 1, "top_p": "most"}
LAYERS = {
    "model": gguf_bytes(),
    "system": b"Be brief.",
    "params": json.dumps(OPTIONS).encode(),
    "template": b"{{ .Prompt }}",
}


def assert_layers_are_honoured(entry):
    assert entry.path.read_bytes() == LAYERS["model"]
    assert (entry.system, entry.context, entry.template) == ("Be brief.", 512, None)
    assert entry.parameters == {"stop": ["<end>"], "max_tokens": 9}


@pytest.fixture
def in_ollama(home):
    def install(name="registry.ollama.ai/library/m/1b"):
        manifest, blobs = ollama_model(**LAYERS)
        files = {f"blobs/sha256-{digest}": data for digest, data in blobs.items()}
        for relative, data in (files | {f"manifests/{name}": manifest}).items():
            path = home.parent / ".ollama/models" / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return path

    return install


@pytest.mark.parametrize("token", [None, "anonymous"])
def test_a_pull_from_the_registry(store, registry, token):
    registry.token = token
    registry.publish("library/m:1b", **LAYERS)
    store.pull("m:1b")
    assert_layers_are_honoured(store.find("m:1b"))


def test_tags_share_weights_until_the_last_is_removed(store, registry, stored_files):
    registry.publish("library/m:latest", **LAYERS)
    registry.publish("ada/poet:1b", model=LAYERS["model"])
    assert store.pull("m").path == store.pull("ollama.com/ada/poet:1b").path
    store.remove("m:latest")
    assert stored_files() == ["model.gguf"]
    store.remove("ollama.com/ada/poet:1b")
    assert stored_files() == []


def test_an_unknown_name_gets_a_suggestion(store, registry):
    with pytest.raises(
        ModelNotFoundError, match=r"no model smolm2:360m.*\nDid you mean smollm2:360m"
    ):
        store.resolve("smolm2:360m")


@pytest.mark.parametrize(
    ("layers", "error", "cause"),
    [
        ({"system": b"s"}, UnsupportedModelError, "cloud or an MLX model"),
        (LAYERS | {"adapter": b"no GGUF" * 9}, ModelFileError, "not a GGUF"),
        (LAYERS | {"params": b"{"}, ModelFileError, "params layer"),
    ],
)
def test_a_model_that_would_not_run_as_published(store, registry, layers, error, cause):
    registry.publish("library/m:latest", **layers)
    with pytest.raises(error, match=cause):
        store.pull("m")


def test_a_damaged_layer(store, registry, storage):
    registry.publish("library/m:latest", **LAYERS)
    storage.add({f"sha256:{sha256(LAYERS['system'])}": b"Be verbose."})
    with pytest.raises(DownloadError, match="system layer of m was damaged"):
        store.pull("m")


def test_a_tag_has_one_quantization(store):
    with pytest.raises(SettingsError, match="one quantization"):
        store.pull("m:1b", quant="Q4_0")


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("registry.ollama.ai/library/m/1b", "m:1b"),
        ("registry.ollama.ai/ada/poet/latest", "ada/poet"),
        ("hf.co/org/repo/Q8_0", "hf.co/org/repo"),
        ("models.test:5000/team/m/1b", "models.test:5000/team/m:1b"),
    ],
)
def test_ollamas_models_are_found_where_they_are(store, in_ollama, folder, name):
    in_ollama(folder)
    assert_layers_are_honoured(store.find(name))
    assert [store.find(entry.name) for entry in store.list()] == [store.find(name)]


def test_a_built_in_name_means_ollamas_model_only_to_a_server(store, in_ollama):
    in_ollama("registry.ollama.ai/library/smollm2/135m")
    assert store.find("smollm2:135m") is None
    assert Store(names_only=True).find("smollm2:135m").owner == "ollama"
    assert store.find("ollama.com/library/smollm2:135m").owner == "ollama"


def test_ollamas_store_is_never_changed(store, in_ollama):
    root = in_ollama().parents[4]
    before = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    assert_layers_are_honoured(store.pull("m:1b", name="mine"))
    store.remove("mine")
    with pytest.raises(StorageError, match="Remove it with Ollama"):
        store.remove("m:1b")
    assert {path: path.stat().st_mtime_ns for path in root.rglob("*")} == before


def test_a_digest_that_is_a_path_spoils_only_its_own_model(store, in_ollama):
    in_ollama()
    manifest, notices = in_ollama("registry.ollama.ai/library/bad/latest"), []
    manifest.write_text(manifest.read_text().replace("sha256:", "sha256:../"))
    assert [entry.name for entry in store.list(notices.append)] == ["m:1b"]
    assert ["manifest of bad" in notice.text for notice in notices] == [True]


@pytest.mark.parametrize("root", [".lmstudio/models", ".cache/lm-studio/models", "chosen"])
def test_lm_studios_models_are_found_where_they_are(store, home, root):
    [path] = write_gguf(home.parent / root / "org/m-GGUF/m-Q8_0.gguf")
    write_gguf(path.with_name("mmproj-F16.gguf"))
    (home.parent / ".lmstudio").mkdir(exist_ok=True)
    (home.parent / ".lmstudio/settings.json").write_text('{"downloadsFolder": "~/chosen"}')
    assert [entry.name for entry in store.list()] == ["org/m-GGUF:Q8_0"]
    assert store.resolve("org/m-gguf").path == store.resolve("org/m-GGUF:Q8_0").path == path
    with pytest.raises(StorageError, match="LM Studio"):
        store.remove("org/m-GGUF:Q8_0")
    assert path.exists()


def write_blob(root, value):
    data = value if isinstance(value, bytes) else json.dumps(value).encode()
    (root / "blobs").mkdir(parents=True, exist_ok=True)
    (root / "blobs" / f"sha256-{sha256(data)}").write_bytes(data)
    return {"mediaType": "any", "digest": f"sha256:{sha256(data)}", "size": len(data)}


def test_a_newer_manifest_is_a_link_to_a_list_of_them(store, home, in_ollama):
    in_ollama()
    root = home.parent / ".ollama/models"
    manifest, blobs = ollama_model(model=gguf_bytes(seed=1), template=b"<{{ .Prompt }}>")
    for data in blobs.values():
        write_blob(root, data)
    own = json.loads(manifest) | {"config": write_blob(root, {"renderer": "qwen3.5"})}
    mlx = {"mediaType": "any", "digest": f"sha256:{'0' * 64}", "format": "safetensors"}
    listed = [mlx, write_blob(root, own) | {"runner": "llamacpp", "format": "gguf"}]
    (link := root / "manifests-v2/ollama.com/library/m/1b").parent.mkdir(parents=True)
    link.symlink_to(
        root / "blobs" / write_blob(root, {"manifests": listed})["digest"].replace(":", "-")
    )
    (entry,) = store.list()
    assert (entry.name, entry.path.read_bytes()) == ("m:1b", gguf_bytes(seed=1))
    assert (entry.renderer, entry.ollama_template) == ("qwen3.5", "<{{ .Prompt }}>")


def test_stores_that_their_apps_have_moved(store, home, in_ollama, monkeypatch):
    in_ollama()
    user = home.parent
    (user / ".ollama/models").rename(user / "disk")
    (settings := user / "Library/Application Support/Ollama/db.sqlite").parent.mkdir(parents=True)
    with closing(sqlite3.connect(settings)) as database:
        database.execute("CREATE TABLE settings AS SELECT ? AS models", [str(user / "disk")])
    monkeypatch.delenv("OLLAMA_MODELS")
    write_gguf(user / "studio/models/org/repo/m-Q8_0.gguf")
    (user / ".lmstudio-home-pointer").write_text(f"{user / 'studio'}\n")
    assert {"m:1b", "org/repo:Q8_0"} <= {entry.name for entry in store.list()}


def test_a_build_that_cannot_run_is_refused_before_its_weights(store, registry, storage):
    registry.publish("library/m:1b", model=gguf_bytes(metadata={"general.architecture": "glmocr"}))
    with pytest.raises(UnsupportedModelError, match=r"tenuto run ggml-org/GLM-OCR-GGUF$"):
        store.pull("m:1b")
    assert all("Range" in request.headers for request in storage.requests)


def test_a_model_that_the_registry_keeps_for_a_newer_ollama(store, registry):
    registry.tamper = lambda _, reply: setattr(reply, "status", 412)
    with pytest.raises(UnsupportedModelError, match="only to a newer Ollama"):
        store.pull("m:1b")
