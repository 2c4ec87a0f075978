"""A model that is laid out as Ollama's converter does it gives the answers of the plain one.

`tests/reference/ollama_builds.py` checks the same with files from Ollama itself.
"""

import inspect
import random
import re
from contextlib import closing

import gguf
import numpy as np
import pytest

import tenuto
from support.recorded import TOKENS, write_recorded
from tenuto.backend import kernels
from tenuto.backend.llama import LlamaModel
from tenuto.backend.vocabulary import read_vocabulary
from tenuto.backend.weights import Weights
from tenuto.core.errors import ModelFileError
from tenuto.core.events import ignore
from tenuto.core.model import Capacity, Span
from tenuto.formats import ollama_builds
from tenuto.formats.header import read_header
from tenuto.formats.ollama_builds import _RULES, Build, repair
from tenuto.formats.repaired_file import RepairedFile
from tenuto.memory.placement import Placement
from tenuto.store.convert import convert

HYBRID = {
    "attention.head_count_kv": [0, 0, 0, 2],
    "attention.recurrent_layers": None,
    "rope.dimension_sections": [2, 1, 1],
}
GEMMA3 = dict.fromkeys(("rope.scaling.type", "rope.scaling.factor", "rope.freq_base"))
GEMMA3 |= {"attention.layer_norm_rms_epsilon": None, "rope.global.freq_base": 1e6}
GPT_OSS = {"attn_output": "attn_out", r"sinks\.weight": "sinks", "post_attention_": "ffn_"}
# Each model's architecture, keys and tensor names in Ollama
BUILDS = {
    "qwen35": ("qwen35", HYBRID, {r"ssm_dt\.bias": "ssm_dt"}),
    "qwen35moe": ("qwen35moe", HYBRID, {r"ssm_dt\.bias": "ssm_dt"}),
    "qwen3next": ("qwen35moe", HYBRID | {"rope.dimension_sections": None}, {r"_dt\.bias": "_dt"}),
    "gemma3": ("gemma3", GEMMA3, {}),
    "gemma4-moe": ("gemma4", {}, {r"down_exps\.scale": "gate_inp.per_expert_scale"}),
    "gptoss": (
        "gptoss",
        dict.fromkeys(("expert_feed_forward_length", "rope.scaling.type")),
        GPT_OSS,
    ),
}


def as_ollamas(path, architecture, changes, renames, more=()):
    """With an encoder's tensors among the others, and for Gemma 3, a token too many."""
    reader, target = gguf.GGUFReader(path), path.with_name("blob")
    old, writer = (
        reader.fields["general.architecture"].contents(),
        gguf.GGUFWriter(target, architecture),
    )
    for key, field in list(reader.fields.items())[4:]:
        if key.removeprefix(f"{old}.") not in changes:
            value = field.contents()
            if architecture == "gemma3" and key.endswith((".tokens", ".token_type")):
                value.append("<image>" if key.endswith("tokens") else 3)
            writer.add_key_value(key.replace(old, architecture), value, *field.types)
    for key, value in changes.items():
        if value is not None:
            kinds = gguf.GGUFValueType
            kind = kinds.UINT32 if type(value) is int else kinds.get_type(value)
            writer.add_key_value(f"{architecture}.{key}", value, kind)
    for index, tensor in enumerate(reader.tensors):
        name = tensor.name
        for pattern, new in renames.items():
            name = re.sub(pattern, new, name)
        writer.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
        if index % 7 == 0:
            writer.add_tensor(f"{('v', 'mm', 'mtp')[index % 3]}.{index}", np.ones(index + 1, "f4"))
    for name, values in more:
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.fixture
def pair(tmp_path):
    def write(name):
        convert(
            write_recorded(tmp_path, name)[0].folder, plain := tmp_path / "plain", "Q8_0", ignore
        )
        return plain, name in BUILDS and as_ollamas(plain, *BUILDS[name])

    return write


def logits(path, placement):
    with (
        closing(Weights(read_header(path), placement)) as weights,
        closing(LlamaModel(weights, Capacity(256, 256), 2)) as model,
    ):
        return model.forward([Span(0, 0, TOKENS, 1)])[0].copy()


@pytest.mark.parametrize("way", ["packed", "mapped", "partly mapped", "stock"])
@pytest.mark.parametrize("name", BUILDS)
def test_the_logits_are_the_same(pair, name, way):
    plain, blob = pair(name)
    ours = None if way == "stock" else kernels.instruction_set()
    placement = Placement(ours, mapped="mapped" in way, keeps_shared=way == "partly mapped")
    assert read_header(blob).is_repaired and not read_header(plain).is_repaired
    assert np.array_equal(logits(blob, placement), logits(plain, placement))


def test_it_runs_where_it_is_and_is_planned_without_its_encoder(pair, home):
    plain, blob = pair("qwen35")
    before = blob.read_bytes()
    with tenuto.load(blob, progress=False) as model, tenuto.load(plain, progress=False) as other:
        one, two = (m.chat("Hi", temperature=0, max_tokens=8).result() for m in (model, other))
    assert one.tokens == two.tokens and read_header(blob).tensors == read_header(plain).tensors
    assert blob.read_bytes() == before and not (home / "weights").exists()


def test_embeddinggemma_goes_through_its_dense_layers(pair):
    plain, _ = pair("gemma3-text")
    up, down = np.random.default_rng(0).normal(size=(2, 128 * 64)).astype("f4")
    keys = {"pooling_type": 1, "attention.causal": False}

    def embedded(first, second):
        dense = [("dense.0.weight", first), ("dense.1.weight", second)]
        blob = as_ollamas(plain, "gemma3", keys, {"^output_norm": "norm"}, dense)
        with tenuto.load_embedder(blob, progress=False) as model:
            return model.embed(["Hello there"]).vectors[0]

    up, down = up.reshape(128, 64), down.reshape(64, 128)
    expected = down @ up @ embedded(np.eye(128, 64, dtype="f4"), np.eye(64, 128, dtype="f4"))
    np.testing.assert_allclose(embedded(up, down), expected / np.linalg.norm(expected), atol=1e-4)


def test_tokens_beyond_the_embedding_are_dropped(pair):
    with read_vocabulary(read_header(pair("gemma3")[1])) as vocabulary:
        assert vocabulary.size == 288 and vocabulary.encode("hello", markers=False) == [259]


def test_a_file_that_is_cut_short_during_the_load(pair):
    header = read_header(blob := pair("gptoss")[1])
    blob.write_bytes(blob.read_bytes()[:-9999])
    with pytest.raises(ModelFileError, match="Cannot load"):
        Weights(header, Placement(kernels.instruction_set()))


def test_any_settings_can_be_repaired_and_written(pair):
    header, chance = read_header(plain := pair("qwen35")[0]), random.Random(0)
    keys = re.findall(r'"((?:[a-z_]+\.)*[a-z_]+)"', inspect.getsource(ollama_builds))
    values = [0, 3, 2**17, 0.5, "x", "", True, (), (0, 0, 0), (1, 2, 3), (0.5, 1.0, 2.0)]
    for _ in range(1000):
        architecture = chance.choice(list(_RULES))
        metadata = {
            f"{architecture}.{key}": chance.choice(values) for key in chance.sample(keys, 60)
        }
        spans = dict.fromkeys(metadata, header.spans["general.name"])
        tensors = {tensor.name: tensor for tensor in header.tensors}
        repair(build := Build(metadata | {"general.architecture": architecture}, spans, tensors))
        changed = type(header)(build.metadata, tuple(build.tensors.values()), (plain,), build.spans)
        with plain.open("rb") as file:
            assert RepairedFile(changed, file).size_bytes > header.size_bytes
