"""A checkpoint that cannot be converted gets one line with the cause, and leaves nothing behind."""

import numpy as np
import pytest

from support.checkpoints import write_bert, write_checkpoint, write_safetensors
from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.core.events import ignore
from tenuto.store.convert import PrequantizedError, check_config, convert

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
LLAMA = {"architectures": ["LlamaForCausalLM"]}


@pytest.fixture
def checkpoint(tmp_path):
    return write_checkpoint(tmp_path / "checkpoint")


def assert_refused(checkpoint, kind, cause):
    target = checkpoint.folder.with_name("model.gguf")
    with pytest.raises(kind, match=cause) as caught:
        convert(checkpoint.folder, target, "Q4_0", ignore)
    assert "\n" not in str(caught.value)
    assert not list(target.parent.glob("model.gguf*"))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut off"),
        ("model.safetensors", lambda data: data[:100], "cut off"),
        ("model.safetensors", lambda data: b"", "cut off"),
        ("model.safetensors", lambda data: b"<!DOCTYPE html><html></html>", "damaged"),
        ("model.safetensors", lambda data: POINTER, "git lfs pull"),
        ("tokenizer.json", lambda data: POINTER, "git lfs pull"),
        ("tokenizer.json", lambda data: data[:-9], "tokenizer.json is cut off"),
        ("tokenizer.json", lambda data: b'{"model": {"type": "BPE"}}', "damaged"),
        ("tokenizer.json", lambda data: data.replace(b'"he": 256', b'"he": 999'), "1000 tokens"),
        ("tokenizer.json", lambda data: data.replace(b'"he": 256', b'"he": 1e999'), "damaged"),
        ("tokenizer.json", lambda data: data.replace(b'"merges"', b'"merges": [], "x"'), "damaged"),
        ("config.json", lambda data: data[:-1] + b",\n}", "config.json.* not JSON at line [12]"),
        ("config.json", lambda data: b'{"\xe9": 1}', "config.json.* Save it as UTF-8"),
        ("config.json", lambda data: b"[]", "config.json is cut off or damaged"),
    ],
)
def test_a_damaged_file(checkpoint, name, damage, cause):
    path = checkpoint.folder / name
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(checkpoint, ModelFileError, cause)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_missing_file(checkpoint, name):
    (checkpoint.folder / name).unlink()
    assert_refused(checkpoint, ModelFileError, f"has (no|neither) {name.removeprefix('model')}")


def test_a_missing_shard(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "checkpoint", shards=3)
    (checkpoint.folder / "model-00002-of-00003.safetensors").unlink()
    assert_refused(checkpoint, ModelFileError, "00002-of-00003.safetensors is missing")
    (checkpoint.folder / "model.safetensors.index.json").unlink()
    assert_refused(checkpoint, ModelFileError, "a shard may be missing")


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_missing_tensor(checkpoint, name):
    del checkpoint.weights[name]
    write_safetensors(checkpoint.folder / "model.safetensors", checkpoint.weights)
    assert_refused(checkpoint, ModelFileError, f"lacks the tensor {name}")


def test_a_tensor_is_never_dropped_silently(checkpoint):
    checkpoint.edit("config.json", num_hidden_layers=1)
    assert_refused(checkpoint, UnsupportedModelError, "has a tensor model.layers.1")


def test_weights_that_are_not_numbers(checkpoint):
    checkpoint.weights["model.layers.1.mlp.up_proj.weight"][3, 5] = np.nan
    write_safetensors(checkpoint.folder / "model.safetensors", checkpoint.weights)
    assert_refused(checkpoint, ModelFileError, "up_proj.*NaN")


def test_a_word_piece_without_an_id(tmp_path):
    checkpoint = write_bert(tmp_path / "checkpoint")
    path = checkpoint.folder / "tokenizer.json"
    path.write_bytes(path.read_bytes().replace(b'"[CLS]": 2', b'"[CLS]": -1'))
    assert_refused(checkpoint, ModelFileError, "tokenizer.json is cut off or damaged")


def test_integer_weights(checkpoint):
    write_safetensors(checkpoint.folder / "model.safetensors", checkpoint.weights, "I8")
    assert_refused(checkpoint, UnsupportedModelError, "stored as I8")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": "64"}, "whole number for hidden_size"),
        ({"num_attention_heads": 0}, "whole number for num_attention_heads"),
        ({"rms_norm_eps": None}, "number for rms_norm_eps"),
        ({"rope_scaling": "yarn"}, "object for rope_scaling"),
        ({"partial_rotary_factor": 2**31}, "at most 1 for partial_rotary_factor"),
        ({"intermediate_size": 128}, r"shape \(96, 64\).*calls for \(128, 64\)"),
        ({"num_hidden_layers": 2**30}, "lacks layers"),
    ],
)
def test_a_wrong_config(checkpoint, changes, cause):
    checkpoint.edit("config.json", **changes)
    assert_refused(checkpoint, ModelFileError, cause)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel.*Qwen3"),
        ({}, "unnamed"),
        (LLAMA | {"rope_scaling": {"type": "novel"}}, "novel RoPE"),
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act gelu"),
    ],
)
def test_an_unsupported_model_is_told_from_its_config(config, cause):
    with pytest.raises(UnsupportedModelError, match=f"{cause}.*GGUF build"):
        check_config(config)


@pytest.mark.parametrize(
    ("details", "method"),
    [
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "gptq in its marlin form"),
        ({"quant_method": "awq", "version": "GEMV"}, "awq in its gemv form"),
        ({"group_size": 64, "bits": 4}, "another engine's method"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    ],
)
def test_a_quantized_checkpoint_names_its_method(details, method):
    with pytest.raises(PrequantizedError, match=method) as caught:
        check_config({"architectures": ["AnyForCausalLM"], "quantization_config": details})
    assert caught.value.method == method
