"""A LoRA adapter from PEFT, as a GGUF for one base. The base's header stands for its config."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from tenuto.core.errors import ModelFileError, UnsupportedModelError
from tenuto.core.events import Report
from tenuto.formats.adapter import cannot_apply, for_another_base
from tenuto.formats.header import Header
from tenuto.memory.sizes import largest
from tenuto.store.convert.architectures import with_same_products
from tenuto.store.convert.checkpoint import SafetensorsCheckpoint, StoredTensor
from tenuto.store.convert.config import CheckpointConfig, Sizes
from tenuto.store.convert.conversion import OUTPUT, Conversion
from tenuto.store.convert.mixes import Mix
from tenuto.store.convert.selection import Tensor, in_layer
from tenuto.store.convert.tensors import Floats, plain_name
from tenuto.store.convert.weights import Weight
from tenuto.store.convert.writer import write
from tenuto.store.purposes import ADAPTER_CONFIG

_HALF = re.compile(r"(?:base_model\.model\.)?(.*)\.lora_([AB])(?:\.default)?\.weight")
_OTHER_METHODS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_KEYS = {
    "num_hidden_layers": "block_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "linear_key_head_dim": "ssm.state_size",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}


def convert_adapter(folder: Path, target: Path, base: Header, report: Report) -> None:
    checkpoint = SafetensorsCheckpoint(folder)
    options = checkpoint.read_json(ADAPTER_CONFIG)
    _check_is_plain(options)
    if not any(folder.glob("*.safetensors")):
        raise UnsupportedModelError(
            "This adapter has no safetensors file. Save it again with PEFT's save_pretrained."
        )
    pairs, config, tensors = _pairs(checkpoint.tensors()), _config_of(base), list[Tensor]()
    shapes, unused = {tensor.name: tensor.shape for tensor in base.tensors}, set(pairs)
    for weight in _weights(base, config):
        name = f"{'' if weight.layer is None else f'blk.{weight.layer}.'}{weight.name}.weight"
        if weight.source in pairs and len(shapes.get(name, ())) == 2:
            module, a, b = pairs[weight.source]
            scale, sizes = _scale(options, module, a.shape[0]), Sizes.of(config)
            halves = _arranged(weight, sizes, _values(a), _values(b) * scale, shapes[name])
            tensors += map(_tensor, (f"{name}.lora_a", f"{name}.lora_b"), halves)
            unused.discard(weight.source)
    if unused:
        if "experts" in (name := min(unused)) or name == OUTPUT.source:
            raise cannot_apply(f"the module {name:.80}")
        raise for_another_base(f"this one has no {name:.80}")
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 0.0}
    mix = Mix("F16", base.architecture, {}, "")
    write(Conversion(mix, metadata, tensors, checkpoint.shards), target, report)


def _check_is_plain(options: Mapping[str, Any]) -> None:
    if (method := str(options.get("peft_type", "LORA"))).upper() != "LORA":
        raise cannot_apply(f"the method {method:.40}")
    if feature := next(filter(options.get, _OTHER_METHODS), None):
        raise cannot_apply(feature)
    if (start := str(options.get("init_lora_weights"))).lower().startswith(_CHANGE_THE_BASE):
        raise cannot_apply(f"init_lora_weights={start:.40}, which also changes its base")


def _pairs(stored: Mapping[str, StoredTensor]) -> dict[str, tuple[str, StoredTensor, StoredTensor]]:
    """Each module's own name and its A and B, by the name that a text model has for it."""
    halves = {}
    for name, tensor in stored.items():
        if not ((match := _HALF.fullmatch(name)) and len(tensor.shape) == 2):
            raise cannot_apply(f"the tensor {name:.120}")
        halves[match[1], match[2]] = tensor
    pairs = {}
    for module, _ in halves:
        a, b = halves.get((module, "A")), halves.get((module, "B"))
        if not (a and b and 0 < a.shape[0] == b.shape[1]):
            raise ModelFileError(f"The adapter's {module:.80} is incomplete. Save it again.")
        if not (plain := plain_name(f"{module}.weight")):
            raise cannot_apply(f"the module {module:.80}")
        pairs[plain.removesuffix(".weight")] = module, a, b
    if not pairs:
        raise ModelFileError("The adapter has no weights. Save it again.")
    return pairs


def _config_of(base: Header) -> CheckpointConfig:
    values: dict[str, Any] = {name: largest(base, key) or None for name, key in _KEYS.items()}
    names = {tensor.name for tensor in base.tensors}
    values["layer_types"] = [
        "linear_attention" if f"blk.{layer}.ssm_out.weight" in names else "full_attention"
        for layer in range(largest(base, "block_count"))
    ]
    return CheckpointConfig(values | {"vocab_size": 1, "intermediate_size": 1})  # no pick uses them


def _weights(base: Header, config: CheckpointConfig) -> Iterator[Weight]:
    architecture = with_same_products(base.architecture)
    yield OUTPUT
    for layer in range(config.count("num_hidden_layers")):
        yield from in_layer(architecture.layer(config, layer), "model.layers", layer)


def _scale(options: Mapping[str, Any], module: str, rank: int) -> float:
    alpha, patterns = options.get("lora_alpha", 8), options.get("alpha_pattern") or {}
    for pattern, own in reversed(patterns.items()) if isinstance(patterns, dict) else ():
        if not re.fullmatch(r"\^?[\w.]+", pattern):
            raise cannot_apply("a regular expression in alpha_pattern")
        alpha = own if pattern == f"^{module}" or f".{module}".endswith(f".{pattern}") else alpha
    if not isinstance(alpha, int | float) or not abs(alpha) < 1e9:
        raise ModelFileError(f"{ADAPTER_CONFIG} needs a number for lora_alpha. Correct it.")
    return alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


def _values(tensor: StoredTensor) -> Floats:
    return tensor.rows(0, tensor.shape[0])


def _arranged(
    weight: Weight, sizes: Sizes, a: Floats, b: Floats, shape: tuple[int, ...]
) -> tuple[Floats, Floats]:
    """B's rows and A's columns move as the weight's own do."""
    found = a.shape[1], b.shape[0]
    try:
        b = b[weight.pick(np.arange(len(b)), sizes)] if weight.pick else b
        a = a[:, weight.pick_columns(np.arange(a.shape[1]), sizes)] if weight.pick_columns else a
    except ValueError:
        b = b[:0]
    if (a.shape[1], b.shape[0]) != shape:
        raise for_another_base(f"its {weight.source} is {found}, and this one's is {shape}")
    return a, b


def _tensor(name: str, values: Floats) -> Tensor:
    if np.abs(values).max() > np.finfo(np.float16).max:
        return Tensor(name, values.shape, GGMLQuantizationType.F32, values)
    halved: Any = values.astype(np.float16)
    return Tensor(name, values.shape, GGMLQuantizationType.F16, halved)
