from pathlib import Path

import pytest

from tenuto.core.errors import ModelNotFoundError
from tenuto.store.builds import choose, quantization_in
from tenuto.store.references import (
    BUILT_IN,
    HubName,
    OllamaName,
    Url,
    name_from_file,
    parse_reference,
)

REFERENCES = {
    "SmolLM2:135M": HubName(BUILT_IN["smollm2:135m"], alias="smollm2:135m"),
    "qwen2.5:0.5b": OllamaName("qwen2.5", "0.5b"),
    " phi3:latest\n": OllamaName("phi3"),
    "https://ollama.com/library/smollm2:135m": OllamaName("smollm2", "135m"),
    "registry.ollama.ai/ada/poet": OllamaName("poet", namespace="ada"),
    "Ollama.com/Library/phi3:LATEST": OllamaName("phi3"),
    "m.gguf:latest": OllamaName("m.gguf"),
    "org/repo": HubName("org/repo"),
    "hf.co/org/repo:Q4_K_M": HubName("org/repo", "Q4_K_M"),
    "hf.co/org/repo.gguf": HubName("org/repo.gguf"),
    "org/repo@v1:Q4_0": HubName("org/repo", "Q4_0", "v1"),
    "https://huggingface.co/org/repo/tree/main": HubName("org/repo"),
    "https://huggingface.co/org/repo/blob/v1/a/b.gguf?x=1": HubName("org/repo", "a/b.gguf", "v1"),
    "http://127.0.0.1/m.gguf?x=1": Url("http://127.0.0.1/m.gguf?x=1"),
    "/absent/model": Path("/absent/model"),
}


@pytest.mark.parametrize("text", REFERENCES)
def test_a_reference_is_understood_and_can_be_written_again(text):
    reference = parse_reference(text)
    assert reference == REFERENCES[text]
    assert parse_reference(str(reference)) == reference


@pytest.mark.parametrize("text", ["m.gguf", "models/m.gguf", "./m", "a/b/c", "org/../../x"])
def test_a_mistyped_path_is_not_taken_for_a_name(text):
    assert parse_reference(text) == Path.cwd() / text


def test_only_a_folder_with_a_model_hides_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "phi3").mkdir()
    assert parse_reference("phi3") == OllamaName("phi3")
    (tmp_path / "phi3/config.json").touch()
    assert parse_reference("phi3") == tmp_path / "phi3"


@pytest.mark.parametrize("text", ["modèle.gguf", "mode\u0300le.GGUF", "(modele).gguf.toml."])
def test_a_file_gives_its_name_however_that_is_spelled(text):
    assert name_from_file(text) == "modele"


@pytest.mark.parametrize(
    "text", ["", "~\0", "why is the sky blue?", "a:b:c", "x" * 5000, "a\0\x1b[2J"]
)
def test_nonsense_is_refused(text):
    with pytest.raises(ModelNotFoundError, match="not a model reference") as caught:
        parse_reference(text)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("llama-2-13b-chat.Q4_K_M.gguf", "Q4_K_M"),
        ("qwen2.5-0.5b-fp16.gguf", "F16"),
        ("Qwen3-UD-IQ2_XXS-00001-of-00002.gguf", "IQ2_XXS"),
        ("model_q5_k_s_imat.gguf", "Q5_K_S"),
        ("model-Q4_0_4_8.gguf", "Q4_0_4_8"),
        ("Q8_0/model.gguf", "Q8_0"),
        ("seq2seq-bf16.gguf", "BF16"),
        ("model.gguf", None),
    ],
)
def test_quantization_in_a_file_name(name, quantization):
    assert quantization_in(name) == quantization


def test_choosing_a_build():
    paths = ["mmproj-Q4_0.gguf", "m-IQ1_S.gguf", "m-BF16.gguf", "m-Q6_K.gguf", "m-UD-Q6_K.gguf"]
    assert choose(paths, None) == choose(paths, "q6_k") == "m-Q6_K.gguf"
    assert choose(paths, "UD-Q6_K") == "m-UD-Q6_K.gguf"
    assert choose(paths, "m-bf16.gguf") == "m-BF16.gguf"
    assert choose(paths, "F16") is choose(paths, "Q4_0") is choose(paths, "best") is None
