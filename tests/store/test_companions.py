"""A model's projector and its adapter come and go with it, wherever it is from."""

import json

import pytest

from support.adapters import write_adapted, write_lora
from support.ggufs import gguf_bytes
from support.servers import ollama_model
from tenuto.store.modelfile import parse_modelfile

MODEL = gguf_bytes()
CLIP = {"general.architecture": "clip", "clip.has_vision_encoder": True}
PROJECTOR, OTHER = (gguf_bytes(metadata=CLIP, seed=seed) for seed in (1, 2))
EARS = gguf_bytes(metadata={"general.architecture": "clip", "clip.has_audio_encoder": True})


def lay_out(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)


def test_a_pull_from_the_hub_fetches_the_projector_and_rm_deletes_it(store, hub, stored_files):
    hub.publish("a/eyes", {"eyes-Q8_0.gguf": MODEL, "mmproj-eyes-f16.gguf": PROJECTOR})
    assert store.pull("a/eyes").projector.read_bytes() == PROJECTOR
    store.copy("a/eyes", "second")
    store.remove("a/eyes")
    assert store.find("second").projector.read_bytes() == PROJECTOR
    store.remove("second")
    assert stored_files() == []


def test_a_second_pull_adds_a_projector_and_keeps_the_weights(store, hub):
    hub.publish("a/eyes", {"eyes-Q8_0.gguf": MODEL, "mmproj-audio.gguf": EARS})
    blind = store.pull("a/eyes")
    written = blind.path.stat().st_mtime_ns
    hub.publish("a/eyes", {"eyes-Q8_0.gguf": MODEL, "mmproj-F16.gguf": PROJECTOR})
    entry = store.pull("a/eyes")
    assert (blind.projector, entry.projector.read_bytes()) == (None, PROJECTOR)
    assert entry.path.stat().st_mtime_ns == written


def test_ollamas_layers_are_pulled_or_used_where_they_are(store, registry, home, tiny, tmp_path):
    layers = {"model": tiny().read_bytes(), "projector": PROJECTOR}
    layers["adapter"] = write_lora(tmp_path / "lora.gguf").read_bytes()
    registry.publish("library/pulled:latest", **layers)
    manifest, blobs = ollama_model(**layers)
    root = home.parent / ".ollama/models"
    lay_out(root / "manifests/registry.ollama.ai/library/there", {"latest": manifest})
    lay_out(root / "blobs", {f"sha256-{digest}": data for digest, data in blobs.items()})
    for entry, folder in ((store.pull("pulled"), home), (store.find("there"), root)):
        files = entry.path, entry.projector, entry.adapter
        assert [path.read_bytes() for path in files] == list(layers.values())
        assert all(path.is_relative_to(folder) for path in files)


def test_lm_studios_projector_is_found(store, home):
    files = {"eyes-Q8_0.gguf": MODEL, "mmproj-model-f16.gguf": PROJECTOR}
    lay_out(home.parent / ".lmstudio/models/maker/eyes-GGUF", files)
    [entry] = store.list()
    assert entry.projector.read_bytes() == PROJECTOR


@pytest.mark.parametrize(
    ("neighbours", "expected"),
    [
        ({"mmproj-F16.gguf": PROJECTOR}, PROJECTOR),
        ({"mmproj-F16.gguf": PROJECTOR, "eyes-F16.gguf": MODEL}, PROJECTOR),
        ({"mmproj-F16.gguf": PROJECTOR, "another-Q8_0.gguf": MODEL}, None),
        ({"mmproj-another-f16.gguf": OTHER, "mmproj-eyes-f16.gguf": PROJECTOR}, PROJECTOR),
        ({"mmproj-another-f16.gguf": OTHER}, None),
    ],
    ids=range(5),
)
def test_a_file_gets_only_a_projector_that_is_its_own(store, tmp_path, neighbours, expected):
    lay_out(tmp_path, {"eyes-Q8_0.gguf": MODEL} | neighbours)
    projector = store.find(tmp_path / "eyes-Q8_0.gguf").projector
    assert (projector and projector.read_bytes()) == expected


def test_a_second_from_names_a_projector():
    definition = parse_modelfile("FROM ./eyes.gguf\nFROM ./mmproj-f16.gguf\n").definition
    assert definition.projector == "./mmproj-f16.gguf"


def test_an_adapter_from_the_hub_is_fetched_once(store, hub, home, tmp_path):
    base, adapter, _ = write_adapted(tmp_path, "smollm3")
    hub.publish("a/maths", {path.name: path.read_bytes() for path in adapter.iterdir()})
    entry = store.adapted(store.pull(base), "a/maths")
    assert entry.adapter.read_bytes() == store.adapted(entry, adapter).adapter.read_bytes()
    hub.requests.clear()
    assert store.adapted(store.find("base"), "a/maths") == entry
    assert hub.requests == []


def test_only_a_record_with_an_adapter_is_closed_to_older_releases(store, home, tiny, tmp_path):
    """They would run its base, and say nothing."""
    store.adapted(store.pull(tiny(), name="base"), write_lora(tmp_path / "tuned.gguf"))
    records = {path.stem: json.loads(path.read_bytes()) for path in (home / "models").iterdir()}
    assert {name: one["version"] for name, one in records.items()} == {"base": 1, "tuned": 2}
