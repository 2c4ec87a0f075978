"""Each quantization gives the tensors that llama.cpp's quantizer gives, byte for byte."""

import pytest
from gguf import GGUFReader, LlamaFileType

from support.checkpoints import write_checkpoint
from tenuto.core.errors import SettingsError
from tenuto.store.convert import parse_quantization
from tenuto.store.convert.mixes import QUANTIZATIONS

# Rows of 256 take K-quants. Those of 32 fall back to small blocks, and those of 40 to F16.
NARROW = {"hidden_size": 256, "head_dim": 8, "intermediate_size": 32}
DEEP = {"hidden_size": 32, "intermediate_size": 256, "num_hidden_layers": 9}
CASES = [
    *(("Llama", NARROW | {"num_hidden_layers": 5}, quant) for quant in QUANTIZATIONS),
    *(("Llama", DEEP, quant) for quant in ("Q4_K_S", "Q4_K_M", "Q5_K_M")),
    ("Llama", NARROW | {"tie_word_embeddings": True}, "Q4_0"),
    ("Llama", {"intermediate_size": 40, "tie_word_embeddings": True}, "Q4_0"),
    ("Llama", {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 80}, "Q4_K_M"),
    ("Phi3", {"hidden_size": 256}, "Q4_K_M"),
    ("GraniteMoe", DEEP, "Q4_K_M"),
    ("GraniteMoe", {"num_local_experts": 8}, "Q4_K_S"),
    ("GraniteMoe", {}, "F16"),
]


def tensors(path):
    return {t.name: (t.tensor_type.name, hash(t.data.tobytes())) for t in GGUFReader(path).tensors}


@pytest.mark.parametrize(("family", "changes", "quant"), CASES)
def test_tensors_equal_llama_cpps(tmp_path, converted, family, changes, quant):
    checkpoint = write_checkpoint(tmp_path, family, **changes)
    ours = converted(checkpoint, quant)
    file_type = LlamaFileType(ours["general.file_type"])
    assert file_type.name.endswith(f"_{quant}")
    assert tensors(ours.path) == tensors(converted(checkpoint).quantized_by_llama_cpp(file_type))


def test_the_default_is_q4_k_m(tmp_path, converted):
    model = converted(write_checkpoint(tmp_path), None)
    assert model["general.file_type"] == LlamaFileType.MOSTLY_Q4_K_M


def test_names_take_any_case():
    assert list(map(parse_quantization, ["q4_k_m", "bf16", "Q5_k"])) == ["Q4_K_M", "BF16", "Q5_K_M"]


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(SettingsError, match=r"'int4'.*Q4_0.*Q8_0"):
        parse_quantization("int4")
