"""Everything about the GGUF except the weights' values, worked out and checked up front."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
from gguf import GGMLQuantizationType, LlamaFileType

from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.store.convert.architectures import find_architecture
from tenuto.store.convert.checkpoint import FETCH_AGAIN, SafetensorsCheckpoint, StoredTensor
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes
from tenuto.store.convert.head import head_tensors, with_head
from tenuto.store.convert.methods import gather
from tenuto.store.convert.mixes import DEFAULT_QUANTIZATION, Mix
from tenuto.store.convert.rope import read_rope
from tenuto.store.convert.selection import Selection, Tensor, in_layer, plan_tensors
from tenuto.store.convert.tensors import Source
from tenuto.store.convert.vocabulary import read_vocabulary
from tenuto.store.convert.weights import Architecture, Weight

_EMBEDDING = Weight("token_embd", "model.embed_tokens", "vocabulary hidden")
OUTPUT = Weight("output", "lm_head", "vocabulary hidden")

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_PHI3_TOKENS = {b"<unk>", b"<s>", b"</s>", b"<|endoftext|>"}


@dataclass(frozen=True)
class Conversion:
    mix: Mix
    metadata: Metadata
    tensors: list[Tensor]
    shards: list[Path]

    @property
    def file_type(self) -> LlamaFileType:
        """Where tensors keep their own types, that which most of their bytes have."""
        if not self.mix.keeps_types:
            return self.mix.file_type
        sizes = Counter[str]()
        for tensor in self.tensors:
            sizes[tensor.kind.name.replace("MXFP4", "MXFP4_MOE")] += tensor.size_bytes
        names = (f"MOSTLY_{name}" for name, _ in sizes.most_common() if name != "F32")
        return LlamaFileType[next(names, "ALL_F32")]


def make_plan(checkpoint: SafetensorsCheckpoint, quantization: str | None) -> Conversion:
    if not (config := checkpoint.read_json("config.json")):
        raise ModelFileError(f"{checkpoint.folder} has no config.json. {FETCH_AGAIN}")
    architecture, text = find_architecture(config)
    plan = plan_weights(config, checkpoint.tensors(), quantization)
    vocabulary = read_vocabulary(checkpoint, text.count("vocab_size"), architecture.tokenizer)
    metadata = (
        general(plan, vocabulary)
        | _sampling(checkpoint.read_json("generation_config.json"))
        | plan.metadata
        | vocabulary
    )
    return Conversion(plan.mix, metadata, plan.tensors, checkpoint.shards)


def plan_weights(
    config: Mapping[str, Any],
    stored: Mapping[str, StoredTensor],
    quantization: str | None,
    *,
    is_here: bool = True,
) -> Conversion:
    """All but the tokenizer. Unless the checkpoint `is_here`, this reads none of its tensors."""
    architecture, text = find_architecture(config)
    sources, sizes = gather(stored, config, is_here=is_here), Sizes.of(text)
    if sizes.layers > len(sources):
        raise ModelFileError(f"The checkpoint lacks layers; a shard may be missing. {FETCH_AGAIN}")
    rope = read_rope(text, architecture.layer_sizes(text, sizes, sizes.layers - 1))
    settings = _common_settings(text, sizes) | rope.settings | architecture.settings(text)
    tied = text.values.get("tie_word_embeddings") and f"{OUTPUT.source}.weight" not in sources
    ends = (_EMBEDDING,) if tied else (_EMBEDDING, OUTPUT)
    keeps_types = not quantization and any(s.exact_types is not None for s in sources.values())
    name = quantization or ("Q8_0" if keeps_types else DEFAULT_QUANTIZATION)
    mix = Mix(name, architecture.name, settings, ends[-1].name, keeps_types)

    outer = (_EMBEDDING, *architecture.outer, *ends[1:])
    weights = [
        *plan_tensors(outer, sources, mix, sizes),
        *_layers(architecture, text, sources, mix),
    ]
    _check_all_used(sources, weights, architecture.name)
    if head := head_tensors(architecture, config, stored, mix, is_here=is_here):
        weights, settings = weights + head, with_head(settings)
    factors = [
        Tensor(f"{role}.weight", values.shape, GGMLQuantizationType.F32, values)
        for role, values in rope.factors.items()
    ]
    metadata = {f"{architecture.name}.{key}": value for key, value in settings.items()}
    return Conversion(mix, metadata, factors + weights, [])


def _layers(
    architecture: Architecture, config: CheckpointConfig, sources: Mapping[str, Source], mix: Mix
) -> Iterator[Tensor]:
    sizes = Sizes.of(config)
    for layer in range(sizes.layers):
        weights = in_layer(architecture.layer(config, layer), "model.layers", layer)
        yield from plan_tensors(
            weights, sources, mix, architecture.layer_sizes(config, sizes, layer)
        )


def _check_all_used(stored: Mapping[str, Source], tensors: list[Tensor], architecture: str) -> None:
    used = {t.source.source_name for t in tensors if isinstance(t.source, Selection)}
    if unused := stored.keys() - used:
        raise UnsupportedModelError(
            f"The checkpoint has a tensor {min(unused):.80}, which {architecture} models with "
            "its config.json lack. Use a GGUF build of the model."
        )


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


def general(plan: Conversion, vocabulary: Metadata) -> Metadata:
    # libllama gives a model with "phi3" in its name Phi-3's way of dropping spaces after special
    # tokens, and fails if it lacks those tokens. So the name cannot be left to a folder.
    family = plan.mix.architecture
    if family == "phi3" and not _PHI3_TOKENS.issubset(vocabulary["tokenizer.ggml.tokens"]):
        family = "phi"
    parameters = sum(math.prod(tensor.shape) for tensor in plan.tensors)
    size = gguf.model_weight_count_rounded_notation(parameters)
    return {
        "general.type": "model",
        "general.name": f"{family} {size}",
        "general.size_label": size,
        "general.file_type": int(plan.file_type),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }


def _sampling(generation: Mapping[str, Any]) -> Metadata:
    """The sampling defaults from generation_config.json, without invalid values."""
    return {
        f"general.sampling.{name}": int(value) if key == "top_k" else float(value)
        for key, name in _SAMPLING.items()
        if isinstance(value := generation.get(key), int | float) and 0 <= value < 2**31
    }
