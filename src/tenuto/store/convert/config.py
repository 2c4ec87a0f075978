"""The numbers in config.json, checked as they are read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

from tenuto.core.checks import INT32_MAX
from tenuto.core.errors import ModelFileError

Metadata: TypeAlias = dict[str, Any]  # GGUF keys and their values


@dataclass(frozen=True)
class CheckpointConfig:
    """Typed access to config.json. Null counts as absent; a key with no default is required."""

    values: Mapping[str, Any]

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def first_of(self, *keys: str) -> str:
        """Which of these names for one setting the file uses."""
        return next(filter(self.has, keys), keys[0])

    def attends_to_all(self, layer: int, period: int) -> bool:
        """Whether a layer has full attention. Unless all are listed, the last of each `period`."""
        if not self.has("layer_types"):
            return (layer + 1) % period == 0
        types = self.values["layer_types"]
        if not isinstance(types, list) or len(types) != self.count("num_hidden_layers"):
            raise invalid("layer_types", "a list with each layer's type")
        return bool(types[layer] == "full_attention")

    def count_or_zero(self, key: str) -> int:
        return self.count(key) if self.values.get(key) else 0

    def count(self, key: str, default: int | None = None) -> int:
        value = self.values[key] if self.has(key) else default
        if type(value) is not int or not 0 < value <= INT32_MAX:
            raise invalid(key, "a positive whole number")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.values[key] if self.has(key) else default
        if not isinstance(value, int | float) or not 0 < value < 1e38:
            raise invalid(key, "a positive number")
        return float(value)

    def numbers(self, key: str, length: int) -> list[float]:
        values = self.values.get(key)
        if not isinstance(values, list) or len(values) != length:
            raise invalid(key, f"a list of {length} numbers")
        return [CheckpointConfig({key: value}).number(key) for value in values]


@dataclass(frozen=True)
class Sizes:
    """A model's dimensions. Architectures give tensor shapes in these names."""

    layers: int
    vocabulary: int
    hidden: int
    feed_forward: int
    heads: int
    kv_heads: int
    head: int
    q: int
    kv: int
    qkv: int
    experts: int
    expert: int  # the width of one
    shared_expert: int
    layer_input: int  # of an embedding that each layer has for itself
    backbone: int  # the width of the model that an assistant guesses for
    # A delta net's:
    key_heads: int
    value_heads: int
    state: int  # the size of a head
    kernel: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.state

    @property
    def values(self) -> int:
        return self.value_heads * self.state

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    @property
    def qkvz(self) -> int:
        return self.channels + self.values

    def shape(self, names: str) -> tuple[int, ...]:
        """Such as "experts 2*expert hidden"."""
        axes = (axis.split("*") for axis in names.split())
        return tuple(
            math.prod(int(n) if n.isdigit() else getattr(self, n) for n in a) for a in axes
        )

    @classmethod
    def of(cls, config: CheckpointConfig) -> Self:
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        head = config.count("head_dim", hidden // heads)
        if head % 2:
            raise invalid("head_dim", "an even number")
        expert = config.first_of("moe_intermediate_size", "expert_intermediate_size")
        feed_forward = config.count(config.first_of("intermediate_size", expert))
        return cls(
            layers=config.count("num_hidden_layers"),
            vocabulary=config.count("vocab_size"),
            hidden=hidden,
            feed_forward=feed_forward,
            heads=heads,
            kv_heads=(kv_heads := config.count("num_key_value_heads", heads)),
            head=head,
            q=heads * head,
            kv=kv_heads * head,
            qkv=(heads + 2 * kv_heads) * head,
            experts=config.count_or_zero(config.first_of("num_local_experts", "num_experts")),
            expert=config.count(expert, feed_forward),
            shared_expert=config.count_or_zero("shared_expert_intermediate_size"),
            layer_input=config.count_or_zero("hidden_size_per_layer_input"),
            backbone=config.count_or_zero("backbone_hidden_size"),
            key_heads=config.count_or_zero("linear_num_key_heads"),
            value_heads=config.count_or_zero("linear_num_value_heads"),
            state=config.count_or_zero("linear_key_head_dim"),
            kernel=config.count_or_zero("linear_conv_kernel_dim"),
        )


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A model that also sees keeps its text model's settings one level down. Nulls are dropped."""
    inner = config.get("text_config")
    levels = (config, inner if isinstance(inner, Mapping) else {})
    return {key: value for level in levels for key, value in level.items() if value is not None}


def invalid(key: str, wanted: str) -> ModelFileError:
    return ModelFileError(
        f"config.json needs {wanted} for {key}. Correct it, or download it again."
    )
