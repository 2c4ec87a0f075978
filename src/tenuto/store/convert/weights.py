"""How a family of models is described: a list of weights, and a few settings.

Nearly every difference between a checkpoint's layout and ggml's is a choice of rows, so a tensor
can be converted a few rows at a time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tenuto.core.errors import UnsupportedModelError
from tenuto.store.convert.config import CheckpointConfig, Metadata, Sizes
from tenuto.store.convert.tensors import Floats

Rows: TypeAlias = NDArray[np.intp]  # row numbers, shaped like a tensor without its last axis
Pick: TypeAlias = Callable[[Rows, Sizes], Rows]


@dataclass(frozen=True)
class Weight:
    """A weight, with its bias if the checkpoint has one. `shape` names attributes of `Sizes`."""

    name: str
    source: str
    shape: str
    pick: Pick | None = None  # which rows, in which order
    pick_columns: Pick | None = None
    change: Callable[[Floats], Floats] | None = None  # of each value
    suffixes: tuple[str, str] = (".weight", ".weight")  # of the name, and of the source
    transposed: bool = False  # unless it is quantized, the checkpoint swaps its last two axes
    optional: bool = False
    otherwise: "Weight | None" = None  # another form in which checkpoints have it
    layer: int | None = None


FINAL_NORM = Weight("output_norm", "model.norm", "hidden")


@dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's
    layer: Callable[[CheckpointConfig, int], Sequence[Weight]]  # the weights of one
    settings: Callable[[CheckpointConfig], Metadata] = lambda config: {}
    scalings: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    outer: Sequence[Weight] = (FINAL_NORM,)  # beside the embedding and the output
    layer_sizes: Callable[[CheckpointConfig, Sizes, int], Sizes] = lambda _, sizes, __: sizes
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that config.json omits
    required: Mapping[str, tuple[object, ...]] = field(default_factory=dict)  # those that will do
    tokenizer: Metadata = field(default_factory=dict)  # what its files do not say
    head: Sequence[Weight] = ()  # the layer of an MTP head, which a checkpoint may have


def unsupported_variant(name: str, feature: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Tenuto cannot convert {name} with {feature}. Use a GGUF build of the model."
    )


def same(*weights: Weight) -> Callable[[CheckpointConfig, int], Sequence[Weight]]:
    """For a model whose layers are all alike."""
    return lambda config, layer: weights


def plus_one(values: Floats) -> Floats:
    """Some families store the weights of a norm as their distance from 1."""
    return values + 1


def _first_half(rows: Rows, sizes: Sizes) -> Rows:
    return rows[:, : rows.shape[1] // 2]


def _second_half(rows: Rows, sizes: Sizes) -> Rows:
    return rows[:, rows.shape[1] // 2 :]


def experts(at: str, fused: str = "gate_up_proj", down: str = "down_proj") -> tuple[Weight, ...]:
    """Each expert's gate and up weights are stored apart, or else one after the other."""
    halves = (
        Weight(
            f"ffn_{name}_exps",
            f"{at}.{name}_proj",
            "experts expert hidden",
            otherwise=Weight(f"ffn_{name}_exps", f"{at}.{fused}", "experts 2*expert hidden", half),
        )
        for name, half in (("gate", _first_half), ("up", _second_half))
    )
    return (*halves, Weight("ffn_down_exps", f"{at}.{down}", "experts hidden expert"))


def expert_settings(config: CheckpointConfig) -> Metadata:
    sizes = Sizes.of(config)
    return {
        "expert_count": config.count(config.first_of("num_local_experts", "num_experts")),
        "expert_used_count": config.count(config.first_of("num_experts_per_tok", "top_k_experts")),
        "expert_feed_forward_length": sizes.expert,
    }


ATTENTION_NORM = Weight("attn_norm", "input_layernorm", "hidden")
POST_ATTENTION_NORM = Weight("post_attention_norm", "post_attention_layernorm", "hidden")
Q = Weight("attn_q", "self_attn.q_proj", "q hidden")
K = Weight("attn_k", "self_attn.k_proj", "kv hidden")
V = Weight("attn_v", "self_attn.v_proj", "kv hidden")
OUTPUT = Weight("attn_output", "self_attn.o_proj", "hidden q")
Q_NORM = Weight("attn_q_norm", "self_attn.q_norm", "head")
K_NORM = Weight("attn_k_norm", "self_attn.k_norm", "head")
COMMON = (ATTENTION_NORM, OUTPUT, Weight("ffn_norm", "post_attention_layernorm", "hidden"))
DOWN = Weight("ffn_down", "mlp.down_proj", "hidden feed_forward")
MLP = (
    Weight("ffn_gate", "mlp.gate_proj", "feed_forward hidden"),
    Weight("ffn_up", "mlp.up_proj", "feed_forward hidden"),
    DOWN,
)
