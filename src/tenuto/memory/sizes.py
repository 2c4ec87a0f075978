"""Sizes that follow from a model's header: its weights, its scratch memory and its context."""

import re
from dataclasses import replace

from tenuto.core.model import Capacity
from tenuto.formats.header import Header

EXPERTS = r"ffn_(gate|up|down|gate_up)_(ch)?exps"
DEFAULT_CONTEXT = 8192  # that room is made for
LONGEST_DEFAULT_CONTEXT = 65536  # where cells take memory only as they are used
LEAST_CONTEXT = 512  # below this, a default is no use to anybody

_STEP = Capacity(0, 0)


def each_layer(header: Header, key: str) -> list[int]:
    """Its values that make sense. A file gives one for all layers, or one for each."""
    value = header.get(key)
    values = value if isinstance(value, tuple) else (value,)
    return [one for one in values if isinstance(one, int) and one > 0]


def largest(header: Header, key: str) -> int:
    return max(each_layer(header, key), default=0)


def weights_fit(header: Header, budget_bytes: int) -> bool:
    """If not, they stay in a mapping of the file, from which the system pages them in and out."""
    return header.size_bytes + 2 * scratch_bytes(header) <= budget_bytes


def without_experts(header: Header) -> Header:
    """The weights that every token needs."""
    shared = tuple(tensor for tensor in header.tensors if not re.search(EXPERTS, tensor.name))
    return replace(header, tensors=shared)


def active_bytes(header: Header) -> int:
    """Of the weights that one token reads."""
    shared_bytes = without_experts(header).size_bytes
    used = largest(header, "expert_used_count") / max(largest(header, "expert_count"), 1)
    return shared_bytes + int((header.size_bytes - shared_bytes) * min(used or 1, 1))


def shared_weights_fit(header: Header, budget_bytes: int) -> bool:
    """Whether all but the experts fit in half the budget, so that only experts need be paged."""
    shared = without_experts(header)
    return shared.size_bytes < header.size_bytes and shared.size_bytes <= budget_bytes // 2


def scratch_bytes(header: Header) -> int:
    """An estimate of one step's activations and logits."""
    width, hidden = largest(header, "embedding_length"), largest(header, "feed_forward_length")
    vocabulary = header.metadata.get("tokenizer.ggml.tokens", 0)
    return int(
        4 * (_STEP.step_tokens * (4 * width + 3 * hidden) + 2 * _STEP.step_rows * vocabulary)
    )


def trained_context(header: Header, wanted: int = DEFAULT_CONTEXT) -> int:
    """`wanted`, or the context that the model was trained for, if that is shorter."""
    return int(min(wanted, header.get("context_length") or wanted))


def has_long_rope(header: Header, context: int) -> bool:
    """Whether `context` calls for Phi-3's long-context RoPE factors."""
    return context > (short_rope_tokens(header) or context)


def short_rope_tokens(header: Header) -> int | None:
    """The longest context on the short RoPE factors, if the model has two sets."""
    has_two = any(tensor.name.startswith("rope_factors_long") for tensor in header.tensors)
    return int(header.get("rope.scaling.original_context_length", 0)) if has_two else None
