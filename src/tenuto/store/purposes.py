"""Refuses checkpoints that neither write text nor embed it, such as classifiers and adapters."""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

from tenuto.core.errors import IsAdapterError, TenutoError, UnsupportedModelError
from tenuto.core.files import MALFORMED

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_CHOOSE = "Tenuto runs models that write text, embedding models and rerankers. Choose one of those."
_ADAPTER_FILE = re.compile(r"adapter_config\.json|adapter_model\.(?:safetensors|bin)|adapters\..*")
_WHOLE_WEIGHTS = re.compile(r"(?:model|consolidated|pytorch_model)[^/]*\.(?:safetensors|bin)")
# By the names that transformers gives to its classes.
_PURPOSES = {
    r"ForSequenceClassification|ForRanking|ForRewardModel": (
        "a classifier, or a reranker that is not built on BERT or XLM-RoBERTa"
    ),
    r"ForTokenClassification|ForQuestionAnswering|ForMultipleChoice": "a classifier",
    r"^(?:U?M?T5|LongT5|M?Bart|Marian|Pegasus|M2M100)": "an encoder-decoder model",
    r"^(?:Whisper|Wav2Vec2|Hubert|SpeechT5|Vits)|ForCTC|ForAudio": "a model for sound",
    r"^(?:CLIP|Siglip|ViT|Dinov2)|ForImage|ForObjectDetection": "a model for images",
}


class OtherPurposeError(UnsupportedModelError):
    """A GGUF build of the same model would be refused too."""


def check_purpose(config: Mapping[str, Any]) -> None:
    names = config.get("architectures")
    name = str(names[0]) if names and isinstance(names, list) else ""
    for pattern, purpose in _PURPOSES.items():
        if re.search(pattern, name):
            raise OtherPurposeError(f"This checkpoint is {purpose}: {name:.60}. {_CHOOSE}")


def check_files(
    subject: str, names: Collection[str], read_adapter_config: Callable[[], Any] = dict
) -> None:
    """Refuses a diffusion model or a LoRA adapter, which the file names alone reveal."""
    if "model_index.json" in names and "config.json" not in names:
        raise OtherPurposeError(f"{subject} is a diffusion model. {_CHOOSE}")
    is_whole = "config.json" in names and any(map(_WHOLE_WEIGHTS.fullmatch, names))
    if is_whole or not any(map(_ADAPTER_FILE.fullmatch, names)):
        return
    base = "BASE"
    with suppress(TenutoError, *MALFORMED):  # a hint must not hide the error
        base = re.findall(r"^[\w./-]{1,200}$", read_adapter_config()["base_model_name_or_path"])[0]
    raise IsAdapterError.of(subject, base)
