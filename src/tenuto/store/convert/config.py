"""The numbers in config.json, checked as they are read."""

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
    gate_up: int
    heads: int
    kv_heads: int
    head: int
    q: int
    kv: int
    qkv: int
    experts: int

    @classmethod
    def of(cls, config: CheckpointConfig) -> Self:
        hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
        head = config.count("head_dim", hidden // heads)
        if head % 2:
            raise invalid("head_dim", "an even number")
        has_experts = config.values.get("num_local_experts")
        return cls(
            layers=config.count("num_hidden_layers"),
            vocabulary=config.count("vocab_size"),
            hidden=hidden,
            feed_forward=(feed_forward := config.count("intermediate_size")),
            gate_up=2 * feed_forward,
            heads=heads,
            kv_heads=(kv_heads := config.count("num_key_value_heads", heads)),
            head=head,
            q=heads * head,
            kv=kv_heads * head,
            qkv=(heads + 2 * kv_heads) * head,
            experts=config.count("num_local_experts") if has_experts else 0,
        )


def invalid(key: str, wanted: str) -> ModelFileError:
    return ModelFileError(
        f"config.json needs {wanted} for {key}. Correct it, or download it again."
    )
