"""What no other build would make runnable is named for what it is, before any download."""

import json

import pytest

from support.checkpoints import write_checkpoint
from tenuto.core.errors import UnsupportedModelError

ADAPTER = {
    "adapter_config.json": b'{"peft_type": "LORA", "base_model_name_or_path": "org/base"}',
    "adapter_model.safetensors": b"weights",
}


def checkpoint(architecture):
    config = json.dumps({"architectures": [architecture]}).encode()
    return {"config.json": config, "model.safetensors": b"weights"}


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("files", "words"),
    [
        (ADAPTER, "LoRA adapter.*tenuto run org/base --adapter"),
        (ADAPTER | {"config.json": b'{"architectures": ["LlamaForCausalLM"]}'}, "LoRA adapter"),
        (ADAPTER | {"adapter_config.json": b"{"}, "tenuto run BASE --adapter"),
        (checkpoint("BertForSequenceClassification"), "reranker"),
        (checkpoint("XLMRobertaForSequenceClassification"), "reranker"),
        (checkpoint("T5ForConditionalGeneration"), "encoder-decoder"),
        (checkpoint("WhisperForConditionalGeneration"), "sound"),
        (checkpoint("CLIPModel"), "images"),
        ({"model_index.json": b"{}"}, "diffusion"),
    ],
)
def test_the_message_says_what_it_is(store, hub, tmp_path, files, words, on_hub):
    hub.publish("org/m", files)
    hub.publish("other/m-GGUF", {"m.gguf": b""}, tags=["gguf"])
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(UnsupportedModelError, match=words) as raised:
        store.pull("org/m" if on_hub else tmp_path)
    assert "GGUF" not in str(raised.value)
    assert not any(request.path.endswith(".safetensors") for request in hub.requests)


def test_a_merged_checkpoint_may_still_have_its_adapter(store, tmp_path):
    folder = write_checkpoint(tmp_path / "merged").folder
    for name, data in ADAPTER.items():
        (folder / name).write_bytes(data)
    assert store.pull(folder).name == "merged"
