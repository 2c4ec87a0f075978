import json
import time
from types import SimpleNamespace

import pytest

from support.checkpoints import write_checkpoint
from support.ggufs import gguf_bytes, gguf_files
from support.servers import sha256
from tenuto.core.errors import (
    DownloadError,
    ModelFileError,
    ModelNotFoundError,
    SettingsError,
    StorageError,
    UnsupportedModelError,
)
from tenuto.formats.header import read_header
from tenuto.store.builds import PREFERENCE
from tenuto.store.references import BUILT_IN

BUILDS = {f"m-{quant}.gguf": gguf_bytes(quant) for quant in ("F16", "Q8_0", "Q4_K_M", "Q4_0")}
EXL2 = {
    "config.json": json.dumps({"quantization_config": {"quant_method": "exl2"}}).encode(),
    "model.safetensors": b"weights",
}


def quantization(entry):
    return read_header(entry.path).quantization


def fetched(storage):
    """Whole, that is, and not just their headers."""
    return [r.path.rpartition("/")[2] for r in storage.requests if "Range" not in r.headers]


@pytest.fixture
def checkpoint(tmp_path):
    write_checkpoint(tmp_path, shards=2)
    return {path.name: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    ("ref", "quant", "expected"),
    [
        ("org/m", None, PREFERENCE[0]),
        ("hf.co/org/m:q4_k_m", None, "Q4_K_M"),
        ("org/m@v1", "f16", "F16"),
        ("https://huggingface.co/org/m/blob/main/m-Q8_0.gguf", None, "Q8_0"),
    ],
)
def test_only_the_build_asked_for_is_downloaded(store, hub, storage, ref, quant, expected):
    hub.publish("org/m", BUILDS)
    entry = store.pull(ref, quant=quant)
    assert entry.path.read_bytes() == BUILDS[f"m-{expected}.gguf"]
    assert fetched(storage) == [f"m-{expected}.gguf"]
    assert store.find(ref) == entry


def test_a_build_is_found_offline_however_it_was_pulled(store, hub):
    hub.publish("org/m", BUILDS)
    tagged = store.pull("org/m:Q8_0")
    assert store.find("ORG/M") == tagged
    untagged = store.pull("org/m", quant="F16")
    assert store.find("org/m:F16") == untagged
    assert store.find("org/m:Q4_0") is None


def test_an_absent_or_ambiguous_quantization_is_refused(store, hub):
    hub.publish("org/m", BUILDS)
    with pytest.raises(ModelNotFoundError, match=r"has no Q2_K\. It has: .*Q4_K_M"):
        store.pull("org/m:Q2_K")
    with pytest.raises(SettingsError, match="disagree"):
        store.pull("org/m:Q4_0", quant="Q8_0")


def test_shards_in_a_folder(store, hub):
    hub.publish("org/m", gguf_files("Q8_0/m.gguf", shards=4))
    assert len(read_header(store.pull("org/m:Q8_0").path).paths) == 4


def test_a_missing_shard_is_noticed_before_any_download(store, hub, storage):
    files = gguf_files("m.gguf", shards=3)
    del files["m-00002-of-00003.gguf"]
    hub.publish("org/m", files)
    with pytest.raises(ModelFileError, match=r"m-00002-of-00003\.gguf' is missing"):
        store.pull("org/m")
    assert not storage.requests


def test_pulling_again_fetches_only_what_has_changed(store, hub, storage, stored_files):
    hub.publish("org/m", {"m.gguf": gguf_bytes()})
    assert store.pull("org/m", template="{{ a }}") == store.pull("org/m")
    assert len(fetched(storage)) == 1
    hub.publish("org/m", {"m.gguf": gguf_bytes(seed=1)})
    entry = store.pull("org/m")
    assert (entry.path.read_bytes(), entry.template) == (gguf_bytes(seed=1), "{{ a }}")
    assert stored_files() == ["m.gguf"]


def test_a_gated_repository_needs_a_token_that_only_the_hub_sees(store, hub, storage, monkeypatch):
    hub.publish("org/m", BUILDS, token="hf_member")
    with pytest.raises(DownloadError, match=r"org/m is gated.*HF_TOKEN"):
        store.pull("org/m")
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    store.pull("org/m")
    assert {"Authorization" in request.headers for request in storage.requests} == {False}


def test_unknown_repository_and_revision(store, hub):
    hub.publish("org/m", BUILDS)
    with pytest.raises(ModelNotFoundError, match="no model org/absent"):
        store.resolve("org/absent")
    with pytest.raises(ModelNotFoundError, match="no revision v9"):
        store.resolve("org/m@v9")


def test_no_network(store, monkeypatch):
    with pytest.raises(DownloadError, match=r"Cannot reach 127\.0\.0\.1.*smollm2:135m.*offline\.$"):
        store.resolve("smollm2:135m")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        store.resolve("smollm2:135m")


@pytest.mark.parametrize("body", [b"<html>Log in to the wifi</html>", b"[1]", b'{"sha": 1}'])
def test_an_answer_that_is_not_the_hubs(store, hub, body):
    hub.publish("org/m", BUILDS)
    hub.tamper = lambda _, reply: setattr(reply, "body", body)
    with pytest.raises(DownloadError, match="makes no sense"):
        store.pull("org/m")


def test_a_checkpoint_is_converted_and_only_the_gguf_is_kept(
    store, hub, storage, checkpoint, stored_files
):
    unwanted = dict.fromkeys(["modeling.py", "pytorch_model.bin", "consolidated.safetensors"], b"x")
    hub.publish("org/m", checkpoint | unwanted)
    assert quantization(store.resolve("org/m:q4_0")) == "Q4_0"
    assert not set(fetched(storage)) & set(unwanted)
    assert stored_files() == ["model.gguf"]


def test_a_checkpoint_waits_for_room_to_convert_it(store, hub, storage, checkpoint, monkeypatch):
    hub.publish("org/m", checkpoint)
    full = SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=1000))
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Converting needs"):
        patch.setattr("tenuto.store.convert.writer.shutil", full)
        store.pull("org/m")
    storage.requests.clear()
    store.pull("org/m")
    assert set(fetched(storage)) == {"config.json", "model.safetensors.index.json"}


def test_a_repositorys_name_is_not_taken_for_the_quantization(store, hub, checkpoint):
    hub.publish("org/m-fp16", checkpoint)
    store.pull("org/m-fp16", quant="Q4_0")
    assert quantization(store.resolve("org/m-fp16:F16")) == "F16"


def test_a_built_in_name_in_several_quantizations(store, hub, checkpoint, stored_files):
    hub.publish(BUILT_IN["smollm2:135m"], checkpoint)
    first = store.pull("smollm2:135m", quant="F16")
    assert quantization(store.pull("smollm2:135m", quant="Q4_0", name="four")) == "Q4_0"
    assert store.pull("smollm2:135m") == first
    assert quantization(store.pull("smollm2:135m", quant="Q4_0")) == "Q4_0"
    assert store.find("smollm2:135m").path == store.find("four").path
    assert len(stored_files()) == 1


@pytest.mark.parametrize(
    ("tags", "build", "build_tags"),
    [
        (["base_model:quantized:org/big"], "ada/large", ["gguf", "base_model:quantized:org/big"]),
        ([], "ada/Big-GGUF", ["gguf"]),
    ],
)
def test_a_prequantized_checkpoint_leads_to_a_gguf_build(
    store, hub, storage, tags, build, build_tags
):
    hub.publish("org/big-exl2", EXL2, tags=tags)
    hub.publish("ada/big-pirate-GGUF", BUILDS, tags=["gguf"])
    hub.publish(build, BUILDS, tags=build_tags)
    with pytest.raises(UnsupportedModelError, match=f"with exl2.*\n.*tenuto run {build}$"):
        store.pull("org/big-exl2")
    assert set(fetched(storage)) == {"config.json"}


def test_a_failed_search_does_not_hide_the_cause(store, hub):
    def refuse_search(request, reply):
        reply.status = 403 if request.path == "/api/models" else reply.status

    hub.publish("org/big-exl2", EXL2)
    hub.tamper = refuse_search
    with pytest.raises(UnsupportedModelError, match=r"with exl2.*Use a GGUF build"):
        store.pull("org/big-exl2")


def test_what_cannot_be_converted_is_refused_before_its_weights(store, hub, storage, checkpoint):
    hub.publish("org/bert", EXL2 | {"config.json": b'{"architectures": ["BertModel"]}'})
    hub.publish("org/pickle", {"config.json": checkpoint["config.json"], "model.bin": b"x"})
    hub.publish("org/m", checkpoint)
    with pytest.raises(UnsupportedModelError, match="BertModel"):
        store.pull("org/bert")
    with pytest.raises(UnsupportedModelError, match="no GGUF file or safetensors"):
        store.pull("org/pickle")
    with pytest.raises(SettingsError, match="Cannot convert to 'Q9'"):
        store.pull("org/m", quant="Q9")
    assert set(fetched(storage)) == {"config.json"}


DRAFT_HEAD = gguf_bytes("Q8_0", metadata={"general.architecture": "eagle3"})


@pytest.mark.parametrize("name", ["eagle3-m-Q8_0.gguf", "a-new-kind-Q8_0.gguf"])
def test_a_draft_head_is_told_from_the_model_by_its_header(store, hub, storage, name):
    hub.publish("org/m", {name: DRAFT_HEAD, "m-MXFP4.gguf": gguf_bytes()})
    store.pull("org/m")
    assert fetched(storage) == ["m-MXFP4.gguf"]
    with pytest.raises(ModelNotFoundError, match=r"has no Q8_0\. It has: MXFP4\.$"):
        store.pull("org/m:Q8_0")
    with pytest.raises(UnsupportedModelError, match="is a draft head"):
        store.pull(f"org/m:{name}")


def test_a_model_that_is_named_like_a_draft_head(store, hub):
    hub.publish("org/m", {"mtp-m-Q8_0.gguf": gguf_bytes()})
    assert store.pull("org/m").path.read_bytes() == gguf_bytes()


def test_an_unknown_architecture_is_refused_before_its_weights(store, hub, storage):
    hub.publish("org/m", {"m.gguf": gguf_bytes(metadata={"general.architecture": "novel"})})
    with pytest.raises(UnsupportedModelError, match="architecture 'novel'"):
        store.pull("org/m")
    assert not fetched(storage)


@pytest.fixture
def put_in_cache(tmp_path):
    """As the hub's client leaves files."""

    def put(files, commit="ab" * 20):
        root = tmp_path / "hub" / "models--org--m"
        for folder in ("blobs", "refs", f"snapshots/{commit}"):
            (root / folder).mkdir(parents=True)
        (root / "refs/main").write_text(commit)
        for name, data in files.items():
            (blob := root / "blobs" / sha256(data)).write_bytes(data)
            (root / "snapshots" / commit / name).symlink_to(blob)
        return blob

    return put


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_file_in_the_hubs_cache_is_used_if_it_is_sound(
    store, hub, storage, put_in_cache, is_damaged
):
    hub.publish("org/m", files := {"m.gguf": gguf_bytes()})
    blob = put_in_cache(files)
    if is_damaged:
        blob.write_bytes(gguf_bytes(seed=1))
    entry = store.pull("org/m")
    assert (entry.path.samefile(blob), len(fetched(storage))) == (not is_damaged, is_damaged)
    blob.unlink()
    assert entry.path.read_bytes() == gguf_bytes()


def test_a_checkpoint_in_the_hubs_cache_converts_offline(
    store, checkpoint, put_in_cache, monkeypatch
):
    blob = put_in_cache(checkpoint)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert quantization(store.pull("org/m", quant="Q4_0")) == "Q4_0"
    assert len(list(blob.parent.iterdir())) == len(checkpoint)


@pytest.mark.parametrize("headers", [{"Retry-After": "55"}, {"RateLimit": '"api";r=0;t=55'}])
@pytest.mark.parametrize("place", ["/api/models/org/m", "/resolve/"])
def test_a_pull_waits_as_long_as_the_hub_asks(store, hub, monkeypatch, headers, place):
    def limit(request, reply):
        if place in request.path and not waits:
            reply.status, reply.headers = 429, headers

    hub.publish("org/m", BUILDS)
    hub.tamper, waits, events = limit, [], []
    monkeypatch.setattr(time, "sleep", waits.append)
    store.pull("org/m", report=events.append)
    assert waits == [55] and any("Waiting 55 seconds" in str(event) for event in events)


def test_a_wait_of_hours_is_left_to_the_user(store, hub):
    hub.publish("org/m", BUILDS)
    hub.tamper = lambda _, reply: vars(reply).update(status=429, headers={"Retry-After": "7200"})
    with pytest.raises(DownloadError, match="Try again in 7200 seconds"):
        store.pull("org/m")


def test_a_file_that_is_too_large_for_a_request_comes_through_xet(store, hub, storage, monkeypatch):
    def through_xet(incomplete_path, tqdm_class, **_):
        incomplete_path.write_bytes(gguf_bytes())
        tqdm_class(total=9, desc="file").update(7)

    def with_xet(request, reply):
        if request.method == "HEAD":
            linked = {"X-Linked-Etag": sha256(gguf_bytes()), "X-Linked-Size": len(gguf_bytes())}
            xet = {"X-Xet-Hash": "0" * 64, "X-Xet-Refresh-Route": f"{hub.url}/token"}
            reply.headers |= linked | xet | {"X-Repo-Commit": hub.COMMIT}

    hub.publish("org/m", {"m.gguf": gguf_bytes()})
    hub.tamper, events = with_xet, []
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", 100)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", False)
    monkeypatch.setattr("huggingface_hub.file_download.xet_get", through_xet)
    assert store.pull("org/m", report=events.append).path.read_bytes() == gguf_bytes()
    assert not fetched(storage) and any(getattr(e, "done_bytes", 0) == 7 for e in events)
