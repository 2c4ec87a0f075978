"""The scratch memory of attention, which grows with the KV pool and with the threads."""

from dataclasses import dataclass

from tenuto.core.model import Capacity
from tenuto.formats.header import Header
from tenuto.memory.sizes import each_layer, largest

MASK_BYTES = 2 * Capacity(0, 0).step_tokens  # for each cell: 16 bits for each token of a step

# As `Workspace` in csrc/kernels/attention.h has them.
_TOKENS_AT_ONCE, _ROWS_AT_ONCE = 16, 64
_LIST_BYTES = 10  # for each cell: whether it is seen, its column and its number
_PADDING = 32  # values, by which a width or the list of cells may be rounded up


@dataclass(frozen=True, slots=True)
class AttentionScratch:
    fixed_bytes: int = 0
    cell_bytes: int = 0  # for each cell of the pool, since one step may attend to them all

    def total_bytes(self, cells: int) -> int:
        return self.fixed_bytes + cells * self.cell_bytes


def attention_scratch(header: Header, threads: int, *, ours: bool) -> AttentionScratch:
    """The mask, and if `ours` are the kernels that attend, a workspace for each thread."""
    heads = largest(header, "attention.head_count")
    if not (heads and ours):
        return AttentionScratch(0, MASK_BYTES if heads else 0)
    group = heads // min(each_layer(header, "attention.head_count_kv"), default=heads)
    rows = min(max(_ROWS_AT_ONCE, _TOKENS_AT_ONCE * group), _TOKENS_AT_ONCE * heads)
    usual = largest(header, "embedding_length") // heads
    widths = sum(largest(header, f"attention.{part}_length") or usual for part in ("key", "value"))
    cell_bytes = _LIST_BYTES + 4 * (_TOKENS_AT_ONCE + rows)  # with their biases and scores
    fixed_bytes = 4 * (_TOKENS_AT_ONCE + rows) * (widths + _PADDING) + _PADDING * cell_bytes
    return AttentionScratch(threads * fixed_bytes, threads * cell_bytes + MASK_BYTES)
