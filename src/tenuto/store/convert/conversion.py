"""Everything about the GGUF except the weights' values, worked out and checked up front."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from tenuto.backend.quantize import quantize
from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.store.convert.architectures import Rows, Weight, find_architecture
from tenuto.store.convert.checkpoint import FETCH_AGAIN, SafetensorsCheckpoint, StoredTensor
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes
from tenuto.store.convert.mixes import DEFAULT_QUANTIZATION, Mix
from tenuto.store.convert.rope import read_rope
from tenuto.store.convert.vocabulary import read_vocabulary

_EMBEDDING = Weight("token_embd", "model.embed_tokens", "vocabulary hidden")
_FINAL_NORM = Weight("output_norm", "model.norm", "hidden")
_OUTPUT = Weight("output", "lm_head", "vocabulary hidden")

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_PHI3_TOKENS = {b"<unk>", b"<s>", b"</s>", b"<|endoftext|>"}


@dataclass(frozen=True)
class Selection:
    """Rows of a stored tensor, in a new order."""

    stored: StoredTensor
    weight: Weight
    sizes: Sizes

    def rows(self) -> Rows:
        """The row numbers. They are not kept, since those of all experts would be large."""
        outer = self.stored.shape[:-1] or self.stored.shape  # a vector counts as a column
        return self.weight.pick(np.arange(math.prod(outer)).reshape(outer), self.sizes)

    def encode(self, rows: Rows, kind: GGMLQuantizationType) -> bytes:
        width = self.stored.shape[-1] if len(self.stored.shape) > 1 else 1
        first, last = int(rows.min()), int(rows.max())
        span = self.stored.read(first * width, (last + 1) * width)
        return quantize(span.reshape(-1, width)[rows - first], kind)


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    kind: GGMLQuantizationType
    source: Selection | NDArray[np.float32]

    @property
    def size_bytes(self) -> int:
        return math.prod(gguf.quant_shape_to_byte_shape(self.shape, self.kind))


@dataclass(frozen=True)
class Conversion:
    mix: Mix
    metadata: Metadata
    tensors: list[Tensor]
    shards: list[Path]


def make_plan(checkpoint: SafetensorsCheckpoint, quantization: str | None) -> Conversion:
    config = CheckpointConfig(checkpoint.read_json("config.json"))
    if not config.values:
        raise ModelFileError(f"{checkpoint.folder} has no config.json. {FETCH_AGAIN}")
    architecture = find_architecture(config.values)
    sizes = Sizes.of(config)
    stored = checkpoint.tensors()
    parameters = sum(tensor.size for tensor in stored.values())
    tied = config.values.get("tie_word_embeddings") and f"{_OUTPUT.source}.weight" not in stored
    name = quantization or DEFAULT_QUANTIZATION
    common, own = _common_settings(config, sizes), architecture.settings(config)
    mix = Mix(name, architecture.name, common | own, (_EMBEDDING if tied else _OUTPUT).name)

    outer = (_EMBEDDING, _FINAL_NORM) if tied else (_EMBEDDING, _FINAL_NORM, _OUTPUT)
    inner = in_layers(architecture.layer, "model.layers", sizes.layers)
    weights = list(plan_tensors(chain(outer, inner), stored, mix, sizes))
    _check_all_used(stored, weights, architecture.name)
    rope = read_rope(config, sizes)
    factors = [
        Tensor(f"{role}.weight", values.shape, GGMLQuantizationType.F32, values)
        for role, values in rope.factors.items()
    ]
    settings = common | rope.settings | own
    vocabulary = read_vocabulary(checkpoint, sizes.vocabulary)
    metadata = (
        general(mix, parameters, vocabulary)
        | _sampling(checkpoint.read_json("generation_config.json"))
        | {f"{architecture.name}.{key}": value for key, value in settings.items()}
        | vocabulary
    )
    return Conversion(mix, metadata, factors + weights, checkpoint.shards)


def in_layers(weights: Sequence[Weight], prefix: str, layers: int) -> Iterator[Weight]:
    """The weights of each layer in turn. `prefix` is the checkpoint's name for the layers."""
    for i in range(layers):
        yield from (replace(one, layer=i, source=f"{prefix}.{i}.{one.source}") for one in weights)


def plan_tensors(
    weights: Iterable[Weight],
    stored: Mapping[str, StoredTensor],
    mix: Mix,
    sizes: Sizes,
    *,
    needs_biases: bool = False,
) -> Iterator[Tensor]:
    """Each weight and its bias, once their shapes have been checked against the config."""
    for weight in weights:
        name = weight.name if weight.layer is None else f"blk.{weight.layer}.{weight.name}"
        shape = tuple(getattr(sizes, size) for size in weight.shape.split())
        for suffix, expected in (".weight", shape), (".bias", shape[:1]):
            if suffix == ".weight" or needs_biases or weight.source + suffix in stored:
                selection = Selection(take(stored, weight.source + suffix, expected), weight, sizes)
                picked = selection.rows().shape + expected[1:][-1:]
                kind = mix.type_of(weight.name, weight.layer or 0, picked)
                yield Tensor(name + suffix, picked, kind, selection)


def _check_all_used(stored: Iterable[str], tensors: list[Tensor], architecture: str) -> None:
    used = {t.source.stored.name for t in tensors if isinstance(t.source, Selection)}
    # inv_freq follows from the config.
    if unused := {name for name in stored if not name.endswith(".inv_freq")} - used:
        raise UnsupportedModelError(
            f"The checkpoint has a tensor {min(unused):.80}, which {architecture} models with "
            "its config.json lack. Use a GGUF build of the model."
        )


def take(stored: Mapping[str, StoredTensor], name: str, shape: tuple[int, ...]) -> StoredTensor:
    if name not in stored:
        raise ModelFileError(
            f"The checkpoint lacks the tensor {name}; a shard may be missing. {FETCH_AGAIN}"
        )
    if stored[name].shape != shape:
        raise ModelFileError(
            f"{name} has the shape {stored[name].shape}, and config.json calls for {shape}. "
            "Use the config.json that belongs to these weights."
        )
    return stored[name]


def _common_settings(config: CheckpointConfig, sizes: Sizes) -> Metadata:
    return {
        "block_count": sizes.layers,
        "context_length": config.count("max_position_embeddings"),
        "vocab_size": sizes.vocabulary,
        "embedding_length": sizes.hidden,
        "feed_forward_length": sizes.feed_forward,
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head,
        "attention.value_length": sizes.head,
        "attention.layer_norm_rms_epsilon": config.number("rms_norm_eps"),
    }


def general(mix: Mix, parameters: int, vocabulary: Metadata) -> Metadata:
    # libllama gives a model with "phi3" in its name Phi-3's way of dropping spaces after special
    # tokens, and fails if it lacks those tokens. So the name cannot be left to a folder.
    family = mix.architecture
    if family == "phi3" and not _PHI3_TOKENS.issubset(vocabulary["tokenizer.ggml.tokens"]):
        family = "phi"
    size = gguf.model_weight_count_rounded_notation(parameters)
    return {
        "general.type": "model",
        "general.name": f"{family} {size}",
        "general.size_label": size,
        "general.file_type": int(mix.file_type),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _sampling(generation: Mapping[str, Any]) -> Metadata:
    """The sampling defaults from generation_config.json, without invalid values."""
    return {
        f"general.sampling.{name}": int(value) if key == "top_k" else float(value)
        for key, name in _SAMPLING.items()
        if isinstance(value := generation.get(key), int | float) and 0 <= value < 2**31
    }
