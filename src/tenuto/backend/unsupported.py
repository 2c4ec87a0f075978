"""Whole, valid GGUF files that Tenuto cannot run. Getting one again would not help."""

from tenuto.core.errors import UnsupportedModelError
from tenuto.formats.header import Header

_RANK = 4  # enum llama_pooling_type
_ITS_MODEL = "Use the main model's own file, which is usually the largest in the same repository."
_DRAFT_HEADS = ("eagle3", "dflash", "gemma4-assistant")

# Ollama's converter names these otherwise than llama.cpp's, or puts these tensors in with the rest.
_OLLAMAS_ARCHITECTURES = (
    "gptoss", "olmo3", "qwen25vl", "glm4moelite", "deepseekocr", "glmocr", "nemotron_h_omni",
)  # fmt: skip
_OLLAMAS_TENSORS = ("v.", "a.", "mm.", "mtp.")
# Nothing so plain marks its builds of these, which Ollama also mends as it loads them.
_MENDED_BY_OLLAMA = (
    "gemma3", "gemma3n", "gemma4", "laguna", "lfm2", "llama4", "mistral3", "nemotron_h_moe",
    "qwen35", "qwen35moe", "qwen3next", "qwen3vl", "qwen3vlmoe",
)  # fmt: skip
_FROM_THE_HUB = (
    "Pull the same model from Hugging Face, where its repository's name ends in -GGUF: "
    "`tenuto pull ORG/NAME-GGUF`."
)


def check_is_model(header: Header, name: object) -> None:
    """Refuses the files that are published beside models, or that do another job."""
    if other := _what_else(header):
        raise UnsupportedModelError(f"{name} {other}")


def is_reranker(header: Header) -> bool:
    declared = header.get("pooling_type")
    scores = any(tensor.name.startswith("cls.") for tensor in header.tensors)
    return bool(declared == _RANK or (scores and not declared))


def as_ollamas_build(header: Header, reason: str) -> UnsupportedModelError | None:
    """For a file that llama.cpp has refused, if that is likely to be why."""
    path, architecture = header.paths[0], header.architecture
    joined = any(tensor.name.startswith(_OLLAMAS_TENSORS) for tensor in header.tensors)
    if joined or architecture in _OLLAMAS_ARCHITECTURES:
        cause = "It is laid out as Ollama's own builds are, which only Ollama reads."
    elif architecture in _MENDED_BY_OLLAMA:
        cause = f"It may be Ollama's own build of {architecture}, which only Ollama reads."
    else:
        return None
    return UnsupportedModelError(f"Cannot load {path} ({reason}). {cause} {_FROM_THE_HUB}")


def _what_else(header: Header) -> str | None:
    kind, architecture = header.metadata.get("general.type"), header.architecture
    if kind == "adapter" or "adapter.type" in header.metadata:
        return (
            "is a LoRA adapter, which changes a model and is not one. Tenuto cannot apply "
            "adapters: use a merged build, or merge it with llama.cpp's `llama-export-lora`."
        )
    if architecture == "clip":
        return f"is a projector, the part of a model that reads images or sound. {_ITS_MODEL}"
    if architecture in _DRAFT_HEADS:
        return f"is a draft head ({architecture}), which runs only inside a model. {_ITS_MODEL}"
    if architecture == "controlvector":
        return "is a control vector, which Tenuto cannot apply. Use the model that it was made for."
    if not header.tensors:
        return f"holds no weights, only a vocabulary or settings. {_ITS_MODEL}"
    if is_reranker(header):
        return (
            "is a reranker or a classifier, which Tenuto cannot run. To rank texts, compare their "
            "vectors from an embedding model such as sentence-transformers/all-MiniLM-L6-v2."
        )
    return None
