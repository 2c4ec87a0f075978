"""Whole, valid GGUF files that Tenuto cannot run. Getting one again would not help."""

import os
import re
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import llama_cpp

from tenuto.backend import library
from tenuto.core.errors import IsAdapterError, NotAModelError, TenutoError, UnsupportedModelError
from tenuto.formats.adapter import is_adapter
from tenuto.formats.head import has_head
from tenuto.formats.header import Header
from tenuto.formats.repaired_file import without_weights

_RANK = 4  # enum llama_pooling_type
_ITS_MODEL = "Use the main model's own file, which is usually the largest in the same repository."
_AS_DRAFT = " That can be loaded with this one as its --draft."
_DRAFT_HEADS = ("eagle3", "dflash", "gemma4-assistant")
# Ollama's builds of these cannot be repaired by their header alone.
_ON_THE_HUB = {"glmocr": "ggml-org/GLM-OCR-GGUF", "deepseekocr": "ggml-org/DeepSeek-OCR-GGUF"}


def check_is_model(header: Header, name: object) -> None:
    """Refuses the files that are published beside models, or that do another job."""
    if is_adapter(header):
        raise IsAdapterError.of(name)
    if other := _what_else(header):
        raise NotAModelError(f"{name} {other}")


def is_reranker(header: Header) -> bool:
    declared = header.get("pooling_type")
    scores = any(tensor.name.startswith("cls.") for tensor in header.tensors)
    return bool(declared == _RANK or (scores and not declared))


def check_is_no_reranker(header: Header, name: object) -> None:
    if is_reranker(header):
        raise UnsupportedModelError(
            f"{name} is a reranker, which only scores texts. "
            "Use it with tenuto.load_reranker or /v1/rerank, or choose another model."
        )


def check_architecture(header: Header, name: object) -> None:
    """Needs no weights. libllama has no list of its architectures, so it gets a file with none."""
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    with library.logged_errors() as errors, suppress(OSError), TemporaryDirectory() as folder:
        path = Path(folder, "empty.gguf")
        path.write_bytes(without_weights(header.architecture))
        llama_cpp.llama_model_load_from_file(os.fsencode(path), params)
    if unknown := unknown_architecture(header, name, " ".join(errors)):
        raise unknown


def unknown_architecture(header: Header, name: object, reason: str) -> TenutoError | None:
    """If that is the `reason` for which libllama has refused a file."""
    if not re.search("(unknown|unsupported) model architecture", reason):
        return None
    way_out = "Choose another model (`tenuto run` lists some), or look for a newer Tenuto."
    if repository := _ON_THE_HUB.get(header.architecture):
        way_out = f"Only Ollama reads this build. Use another: tenuto run {repository}"
    return UnsupportedModelError(
        f"{name} has the architecture {header.architecture!r:.60}, which this version of Tenuto "
        f"cannot run. {way_out}"
    )


def _what_else(header: Header) -> str | None:
    architecture = header.architecture
    if architecture == "clip":
        return f"is a projector, the part of a model that reads images or sound. {_ITS_MODEL}"
    names = [tensor.name for tensor in header.tensors]
    has_only_head = any(".nextn." in n for n in names) and not any("blk.0." in n for n in names)
    if architecture in _DRAFT_HEADS or has_only_head:
        way_out = _ITS_MODEL + _AS_DRAFT * has_head(header)
        return f"is a draft head ({architecture}), which runs only inside a model. {way_out}"
    if architecture == "controlvector":
        return "is a control vector, which Tenuto cannot apply. Use the model that it was made for."
    if not header.tensors:
        return f"holds no weights, only a vocabulary or settings. {_ITS_MODEL}"
    labels = next((t.shape[1:] for t in header.tensors if t.name == "cls.output.weight"), ())
    if is_reranker(header) and labels not in ((), (1,)) and "qwen3" not in architecture:
        return "is a classifier, which Tenuto cannot run. A reranker gives one score for each text."
    return None
