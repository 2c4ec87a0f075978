"""Divides a memory budget between the weights and the KV pool."""

import re
import sys
from dataclasses import dataclass, field, replace

from tenuto.core.errors import MemoryLimitError
from tenuto.core.model import Capacity
from tenuto.core.units import format_bytes
from tenuto.formats.header import Header
from tenuto.memory.attention import AttentionScratch

EXPERTS = r"ffn_(gate|up|down|gate_up)_(ch)?exps"
DEFAULT_CONTEXT = 8192
LEAST_CONTEXT = 512  # below this, a default is no use to anybody
CELL_PADDING = 256  # libllama rounds the pool up to this

_MAX_POOL_CELLS = 2**17  # libllama's own records of the cells are resident from the start
_STEP = Capacity(0, 0)


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a model's state costs."""

    cell_bytes: int  # for each token
    slot_bytes: int  # for each conversation, however short: a recurrent model's state
    lazy: bool  # the pool takes memory only as it is used
    rewinds: bool = True  # if not, it needs checkpoints
    window: int = 0
    attention: AttentionScratch = field(default_factory=AttentionScratch)


def is_lazy(ours: bool) -> bool:
    """It is our kernels' buffers that leave a pool's unused pages to the system, and on Linux."""
    return ours and sys.platform == "linux"


def weights_fit(header: Header, budget_bytes: int) -> bool:
    """If not, they stay in a mapping of the file, from which the system pages them in and out."""
    return header.size_bytes + 2 * scratch_bytes(header) <= budget_bytes


def without_experts(header: Header) -> Header:
    """The weights that every token needs."""
    shared = tuple(tensor for tensor in header.tensors if not re.search(EXPERTS, tensor.name))
    return replace(header, tensors=shared)


def shared_weights_fit(header: Header, budget_bytes: int) -> bool:
    """For a model that does not: whether only its experts need be paged. The weights get half."""
    shared = without_experts(header)
    return shared.size_bytes < header.size_bytes and shared.size_bytes <= budget_bytes // 2


def default_context(header: Header) -> int:
    """Where memory allows it."""
    return min(header.get("context_length") or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def plan_capacity(
    header: Header, footprint: Footprint, context: int | None, budget_bytes: int, parallel: int
) -> Capacity:
    """`context` is the user's wish. Without one: the least of the model's, 8,192 and what fits."""
    weights_bytes = header.size_bytes
    if not weights_fit(header, budget_bytes):  # the file's cached pages get half
        weights_bytes = min(weights_bytes, budget_bytes // 2)
    fixed_bytes = weights_bytes + scratch_bytes(header) + footprint.attention.fixed_bytes
    cell_bytes = footprint.cell_bytes + footprint.attention.cell_bytes
    checkpoint_bytes = 0 if footprint.rewinds else max(1, (budget_bytes - fixed_bytes) // 8)
    fixed_bytes += checkpoint_bytes
    spare_bytes = budget_bytes - fixed_bytes

    slots = parallel if footprint.lazy or not footprint.slot_bytes else 1
    slots = max(1, min(slots, spare_bytes // 4 // max(footprint.slot_bytes, 1)))
    room = (spare_bytes - slots * footprint.slot_bytes) // max(cell_bytes, 1)
    room -= room % CELL_PADDING

    if context is None:
        context = min(default_context(header), max(room, LEAST_CONTEXT))
    if context > room:
        needed_bytes = fixed_bytes + footprint.slot_bytes + context * cell_bytes
        smaller = f"a context of {room} or less" if room > 0 else "a smaller model"
        raise MemoryLimitError(
            f"A context of {context} tokens needs {format_bytes(needed_bytes)} with this model, "
            f"and {format_bytes(budget_bytes)} may be used. "
            f"Choose {smaller}, or raise --memory-limit."
        )

    cells = min(room, slots * context, _MAX_POOL_CELLS) if footprint.lazy else context
    if not has_long_rope(header, context):
        cells = min(cells, _short_rope_tokens(header) or cells)
    return Capacity(
        context,
        max(context, cells),
        slots,
        step_rows=max(slots, _STEP.step_rows),
        checkpoint_bytes=checkpoint_bytes,
        window=footprint.window,
    )


def most_bytes(header: Header, footprint: Footprint, capacity: Capacity, budget_bytes: int) -> int:
    """The memory that a model takes once its pool is full."""
    pool_bytes = capacity.cells * footprint.cell_bytes + capacity.slots * footprint.slot_bytes
    pool_bytes += footprint.attention.total_bytes(capacity.cells)
    fixed_bytes = header.size_bytes + scratch_bytes(header) + capacity.checkpoint_bytes
    return min(budget_bytes, fixed_bytes + pool_bytes)


def has_long_rope(header: Header, context: int) -> bool:
    """libllama picks Phi-3's long-context RoPE by the pool's size, but the context must decide."""
    return context > (_short_rope_tokens(header) or context)


def scratch_bytes(header: Header) -> int:
    """An estimate of one step's activations and logits."""
    width = header.get("embedding_length", 0)
    hidden = header.get("feed_forward_length", 0)
    hidden = max(hidden) if isinstance(hidden, tuple) else hidden
    vocabulary = header.metadata.get("tokenizer.ggml.tokens", 0)
    return int(
        4 * (_STEP.step_tokens * (4 * width + 3 * hidden) + 2 * _STEP.step_rows * vocabulary)
    )


def _short_rope_tokens(header: Header) -> int | None:
    has_two = any(tensor.name.startswith("rope_factors_long") for tensor in header.tensors)
    return int(header.get("rope.scaling.original_context_length", 0)) if has_two else None
