"""Headers from a hub, a registry and a URL on loopback, and from checkpoints."""

import json
import re

import pytest

from support.checkpoints import write_checkpoint
from support.ggufs import gguf_bytes, gguf_files
from support.machines import workstation
from support.servers import FileServer, Hub, Registry
from tenuto.core.errors import (
    ModelFileError,
    ModelNotFoundError,
    SettingsError,
    UnsupportedModelError,
)
from tenuto.core.events import ignore
from tenuto.core.options import LoadOptions
from tenuto.diagnose.plan.checkpoints import estimated_header
from tenuto.diagnose.plan.headers import find_subject
from tenuto.formats.header import read_header
from tenuto.memory import planner
from tenuto.memory.state_size import estimate_state
from tenuto.store import Store
from tenuto.store.convert.checkpoint import StoredTensor

LONG = {"notes": "x" * 400_000}  # more than the first request brings
ROWS = 20_000  # 2.6 MB in each tensor


@pytest.fixture
def storage(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with FileServer() as server:
        yield server


@pytest.fixture
def hub(storage, monkeypatch):
    with Hub(storage) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_somebody")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield server


def find(ref, quant=None):
    return find_subject(str(ref), quant, ignore)


def furthest_byte(storage, suffix=""):
    ranges = [r.headers["Range"] for r in storage.requests if r.path.endswith(suffix)]
    return max(int(re.fullmatch(r"bytes=\d+-(\d+)", text)[1]) for text in ranges)


def publish(hub, folder):
    hub.publish("org/model", {path.name: path.read_bytes() for path in folder.iterdir()})


def test_a_sharded_build_on_the_hub(hub, storage, home):
    shards = gguf_files("m-Q8_0.gguf", shards=2, rows=ROWS, metadata=LONG)
    hub.publish("org/model", shards | gguf_files("m-Q4_0.gguf", "Q4_0"))
    header = find("org/model:Q8_0").header
    assert (len(header.tensors), header.size_bytes) == (4, 4 * ROWS * 128)
    assert header.metadata["notes"] == LONG["notes"] and header.paths == ()
    assert furthest_byte(storage) < 2**19 and not home.exists()
    assert find("org/model").header.quantization == "Q4_0"
    with pytest.raises(ModelNotFoundError, match="It has: Q4_0, Q8_0"):
        find("org/model", "Q6_K")


@pytest.mark.parametrize("ranges", [True, False])
def test_a_url(storage, ranges):
    storage.ranges = ranges
    url = storage.add({"m.gguf": gguf_bytes(rows=ROWS, metadata=LONG)})
    assert find(url).header.size_bytes == 2 * ROWS * 128


def test_a_registry(storage, monkeypatch):
    with Registry(storage) as registry:
        monkeypatch.setenv("TENUTO_REGISTRY", registry.url)
        registry.token = "anybody"
        registry.publish("library/m:7b", model=gguf_bytes(rows=ROWS), params=b'{"num_ctx": 777}')
        subject = find("m:7b")
    assert (subject.header.size_bytes, subject.context) == (2 * ROWS * 128, 777)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"<html>" * 10**5, "is a web page"), (gguf_bytes(rows=3000)[:-9], "is cut off")],
    ids=["page", "cut"],
)
def test_a_bad_file_is_named_as_the_user_knows_it(storage, data, message):
    with pytest.raises(ModelFileError, match=rf"^m\.gguf {message}"):
        find(storage.add({"m.gguf": data}))


@pytest.mark.parametrize(
    ("family", "quant"), [("Llama", None), ("Phi3", "q8_0"), ("GraniteMoe", "Q4_0")]
)
def test_a_checkpoint_is_planned_as_it_converts(hub, storage, tmp_path, family, quant):
    folder = tmp_path / "model"
    write_checkpoint(folder, family, shards=2)
    publish(hub, folder)
    remote, local = find("org/model", quant), find(folder, quant)
    converted = read_header(Store().pull(folder, quant=quant).path)
    assert remote.obstacle is None and remote.header.size_bytes == local.header.size_bytes
    assert remote.header.size_bytes == pytest.approx(converted.size_bytes, rel=0.002)
    assert estimate_state(remote.header, "f16") == estimate_state(converted, "f16")
    assert furthest_byte(storage, ".safetensors") < 8192
    assert find(folder, "F16").header.quantization == "F16"  # whatever is stored


def test_an_architecture_that_cannot_be_converted_is_planned_all_the_same(hub, tmp_path):
    write_checkpoint(tmp_path / "model", architectures=["NewForCausalLM"])
    publish(hub, tmp_path / "model")
    for ref in ("org/model", tmp_path / "model"):
        assert "Use a GGUF build" in find(ref).obstacle


def test_a_method_that_cannot_be_converted_is_refused(hub, tmp_path):
    write_checkpoint(tmp_path / "model", quantization_config={"quant_method": "bitsandbytes"})
    publish(hub, tmp_path / "model")
    for ref in ("org/model", tmp_path / "model"):
        with pytest.raises(UnsupportedModelError, match="quantized with bitsandbytes"):
            find(ref)


def test_a_gguf_has_one_quantization(tiny):
    with pytest.raises(SettingsError, match="comes in one quantization"):
        find(tiny(), "Q8_0")


def test_experts_that_are_stored_one_by_one_and_a_recurrent_state(shape):
    config = json.loads("""{
        "model_type": "qwen3_next", "num_hidden_layers": 48, "hidden_size": 2048, "head_dim": 256,
        "num_attention_heads": 16, "num_key_value_heads": 2, "num_experts": 16,
        "num_experts_per_tok": 2, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_num_key_heads": 16}""")
    shapes = {"model.embed_tokens.weight": (151936, 2048), "mtp.layers.0.fc.weight": (9999, 2048)}
    for layer in range(48):
        mixer = "self_attn.o_proj" if layer % 4 == 3 else "linear_attn.out_proj"
        shapes[f"model.layers.{layer}.{mixer}.weight"] = (2048, 4096)
        for expert in range(16):
            shapes[f"model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"] = (512, 2048)
    stored = {name: StoredTensor(name, None, 0, "BF16", size) for name, size in shapes.items()}
    header = estimated_header(config, stored, "Q8_0")
    assert estimate_state(header, "f16") == estimate_state(shape("qwen3-next-80b"), "f16")
    work = planner.plan(header, workstation(), LoadOptions()).forecast.speed.work
    assert work.expert_bytes == 48 * 16 * 512 * 2048 * 34 // 32
    assert work.active_bytes == header.size_bytes - work.expert_bytes * 14 // 16
